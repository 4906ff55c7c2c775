"""The max-min order: each point is about the farthest from all those before it (Guinness, 2018)."""

import torch
from torch import Tensor

from ...compute.rows import rows_at
from .index import Forest, MetricIndex, smallest
from .pool import Pool

# Points wait until the chosen ones are one in this many of them, which spares the early rounds most queries.
_CANDIDATES_PER_CHOICE, _FIRST_CANDIDATES = 6, 1024
# Two points of one round must be this share of their distance to the earlier rounds apart.
_SEPARATION = 0.6
_RIVALS = 6


class Separations:
    """Distances among the points of a pool: in its metric, or else from their correlations."""

    def __init__(self, pool: Pool) -> None:
        self._covariance, self._geometry = pool.covariance, pool.index and pool.index.geometry
        self._points = pool.index.located if pool.index else pool.points

    def __len__(self) -> int:
        return len(self._points)

    def _pairs(self, x: Tensor, y: Tensor) -> Tensor:
        if self._geometry:
            return self._geometry.distance(x, y)
        tiny, covariance = torch.finfo(x.dtype).tiny, self._covariance
        scales = covariance.variance(x).sqrt().unsqueeze(-1) * covariance.variance(y).sqrt().unsqueeze(-2)
        correlations = covariance.between(x, y).abs() / scales.clamp_min(tiny)
        return correlations.clamp(tiny, 1).log().neg().sqrt()

    def between(self, rows: Tensor, others: Tensor) -> Tensor:
        """The distances, ``(..., N, M)``, between rows ``(..., N)`` and rows ``(..., M)``."""
        return self._pairs(rows_at(self._points, rows), rows_at(self._points, others))

    def medoids(self, rows: Tensor) -> Tensor:
        """For sets of rows ``(..., N)``, the place of the one with the least sum of squared distances."""
        return self.between(rows, rows).square().sum(-1).argmin(-1)

    def closest(self, rows: Tensor, among: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each row, the distances to the ``count`` closest of ``among``, and their places in it."""
        queries, points = rows_at(self._points, rows), rows_at(self._points, among)
        if self._geometry:
            return MetricIndex(self._geometry, points, Forest()).closest(queries, count)
        return smallest(self._pairs, queries, points, count)


def scattered(count: int, device: torch.device, seed: int = 0) -> Tensor:
    """A fixed permutation whose every beginning is spread over all the rows, whatever their period."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)


def hashed_uniforms(start: int, stop: int, device: torch.device) -> Tensor:
    """A number in [0, 1) for each of these rows, which has no period and depends on no other row."""
    bits = torch.arange(start + 1, stop + 1, device=device)
    for _ in range(3):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return bits.double() / 2**32


def _proposals(gaps: Tensor, cells: Tensor, chosen: int) -> Tensor:
    """The farthest candidate in each chosen point's cell, and the farthest of all; the farthest first."""
    farthest = gaps.new_zeros(chosen).scatter_reduce_(0, cells, gaps, "amax")
    ties = (gaps == farthest[cells]).nonzero().squeeze(-1)
    first = cells.new_full((chosen,), len(gaps)).scatter_reduce_(0, cells[ties], ties, "amin")
    wanted = gaps.new_zeros(len(gaps) + 1, dtype=torch.bool).index_fill_(0, first, True)[:-1]
    # In many dimensions most cells hold no other point, so they alone would add one point a round.
    wanted.index_fill_(0, gaps.topk(min(chosen, len(gaps)), sorted=False).indices, True)
    places = (wanted & (gaps > 0)).nonzero().squeeze(-1)
    return places[gaps[places].argsort(descending=True, stable=True)]


def _apart(separations: Separations, rows: Tensor, gaps: Tensor) -> Tensor:
    """The places of those proposals, the farthest first, that are not close to an earlier one that stays."""
    distances, rivals = separations.closest(rows, rows, min(_RIVALS, len(rows)))
    earlier = rivals < torch.arange(len(rows), device=rows.device).unsqueeze(-1)
    close = distances < _SEPARATION * gaps.unsqueeze(-1)
    clashes = earlier & close
    sure = ~clashes.any(-1)
    # One whose rivals are all ruled out may stay too.
    possible = ~(clashes & sure[rivals]).any(-1)
    kept = (possible & ~(clashes & possible[rivals]).any(-1)).nonzero().squeeze(-1)
    if len(kept) < len(rows) and close[kept, -1].any():
        # These may have more rivals than were looked at.
        return kept[_apart(separations, rows[kept], gaps[kept])]
    return kept


def max_min_order(pool: Pool, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows of a pool from coarse to fine, and about how far each is from those before it.

    Points are chosen in rounds, so the order is max-min up to a factor in the distances. It is the same at
    every call. Repeated points come last, at distance zero; the first distance is infinite.

    :param limit: Stop once about this many are in order. The others follow, at the distances known by then.
    """
    order, spacings = _max_min_order(pool.for_searches(by_distance=True), limit)
    return order.to(pool.points.device), spacings.to(pool.points.device)


def _max_min_order(pool: Pool, limit: int | None) -> tuple[Tensor, Tensor]:
    separations, device = Separations(pool), pool.points.device
    waiting = scattered(len(pool), device)
    central = int(separations.medoids(waiting[:256]))
    chosen, waiting = waiting[central : central + 1], torch.cat((waiting[:central], waiting[central + 1 :]))
    spacings = pool.points.new_full((1,), torch.inf)
    rows, cells, gaps = waiting[:0], waiting[:0], spacings[:0]
    while len(chosen) < (limit or len(pool)):
        room = max(_FIRST_CANDIDATES, _CANDIDATES_PER_CHOICE * len(chosen)) - int((gaps > 0).sum())
        if len(waiting) and room > 0:
            # Repeated points take no room, so as many again may join.
            room = max(room, int((gaps == 0).sum()))
            new, waiting = waiting[:room].sort().values, waiting[room:]
            distances, nearest = separations.closest(new, chosen, 1)
            rows, cells = torch.cat((rows, new)), torch.cat((cells, nearest[:, 0]))
            gaps = torch.cat((gaps, distances[:, 0]))
        places = _proposals(gaps, cells, len(chosen))
        if not len(places):
            if len(waiting):
                continue
            break
        places = places[_apart(separations, rows[places], gaps[places])]
        new, spacings = rows[places], torch.cat((spacings, gaps[places]))
        left = torch.ones_like(rows, dtype=torch.bool).index_fill_(0, places, False)
        rows, cells, gaps = rows[left], cells[left], gaps[left]
        if len(rows):
            distances, nearest = (part[:, 0] for part in separations.closest(rows, new, 1))
            cells, gaps = (nearest + len(chosen)).where(distances < gaps, cells), gaps.minimum(distances)
        chosen = torch.cat((chosen, new))
    spacings = torch.cat((spacings, gaps, gaps.new_zeros(len(waiting))))
    spacings[1 : len(chosen)], order = spacings[1 : len(chosen)].sort(descending=True, stable=True)
    return torch.cat((chosen[:1], chosen[1:][order], rows, waiting)), spacings
