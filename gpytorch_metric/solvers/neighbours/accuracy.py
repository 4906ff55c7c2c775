"""How large a low-rank part has to be: it grows until more neighbours would not change the answer.

The test needs no targets, and no pass over the data. If further readings lower a conditional variance by a
small share, then that share is also the mean square by which they move the mean, in its variance, and twice
the nats that they add to a log-density.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.memory import free_bytes
from ...compute.sizes import chunk_entries, spans
from ...linalg.batched import noisy_factor
from .blocks import Blocks, Level
from .ordering import scattered
from .pivots import Features, Pivots, growing_pivots
from .pool import Pool, first_distinct
from .scales import Scales

#: The dense solver may run on up to this many rows, where neighbours and a low rank do not suffice.
MOST_DENSE_ROWS = 8192
# From one pivot in this many rows on, the dense solver is about as fast.
_ROWS_PER_PIVOT = 8
_MOST_PIVOTS = 2048
# The most features, of all rows together.
_MOST_FEATURES = 2**26
# So many arrays of all the features are held at once.
_FEATURE_COPIES = 6
# Where no rank is enough, the smallest will do whose error is within this factor of the least.
_NEAR_ENOUGH = 1.25
# Pivots gain little once twice as many leave this share of the error.
_STALLED = 0.7
# Neighbours are compared with this many times as many.
_WIDER = 3
# The designs on which they are compared.
_PROBES = 32
# The blocks of the likelihood on which they are compared.
_PROBED_BLOCKS = 32
# Every other probe is in a gap: it goes without one in this many of the neighbours in a design.
_GAP_RATIO = 3
# The wider neighbours show about this share of what all the other readings would add.
_VISIBLE_SHARE = 0.5


class Rank(NamedTuple):
    """A low-rank part, and the estimate of the error that is left."""

    pivots: Pivots
    error: float
    #: The factor on the number of neighbours.
    widening: int = 1
    #: Whether the dense solver should run in its place.
    is_dense: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the usual neighbours are all that it takes."""
        return not (self.pivots.rank or self.widening > 1 or self.is_dense)


def _has_room(entries: int, like: Tensor) -> bool:
    return entries * like.element_size() <= free_bytes(like.device)[0]


def _has_room_for_dense(pool: Pool) -> bool:
    return _has_room(2 * len(pool) ** 2, pool.points)


def _attempts(pool: Pool, error_of: Callable[[Pivots, int], float], most_widening: int) -> Iterator[Rank]:
    """Ever finer approximations. Where pivots gain little, as under a product, the neighbours grow too."""
    count, widening, before = len(pool), 1, math.inf
    most = min(count // _ROWS_PER_PIVOT, _MOST_PIVOTS, _MOST_FEATURES // count)
    for pivots in growing_pivots(pool):
        error = error_of(pivots, widening)
        yield Rank(pivots, error, widening)
        following = pivots.rank + pivots.next_growth
        is_last = following > most or not _has_room(_FEATURE_COPIES * count * following, pool.points)
        while (is_last or error > _STALLED * before) and widening < most_widening:
            widening *= 2
            error = error_of(pivots, widening)
            yield Rank(pivots, error, widening)
        if is_last:
            return
        before = error


@torch.no_grad()
def sufficient_rank(
    pool: Pool,
    error_of: Callable[[Pivots, int], float],
    tolerance: float,
    most_widening: int = 1,
    most_dense: int = MOST_DENSE_ROWS,
    least: int = 0,
) -> Rank:
    """The smallest low-rank part whose error is within the tolerance, or else the best that can be had.

    :param error_of: Gives the error for some pivots and a factor on the number of neighbours.
    :param most_dense: On up to this many rows, the dense solver is better than a part that falls short.
    :param least: The least rank that will do, if any larger one can be had.
    """
    tried = []
    for rank in _attempts(pool, error_of, most_widening):
        if rank.error <= tolerance and rank.pivots.rank >= least:
            return rank
        tried.append(rank)
    tried = [rank for rank in tried if rank.pivots.rank >= least] or tried
    enough = max(_NEAR_ENOUGH * min(rank.error for rank in tried), tolerance)
    best = next(rank for rank in tried if rank.error <= enough)
    is_dense = best.error > tolerance and len(pool) <= most_dense and _has_room_for_dense(pool)
    return best._replace(is_dense=is_dense)


def _variances(pool: Pool, pivots: Pivots, rows: Tensor, noise: Tensor, narrow: int, members: int) -> Tensor:
    """What the low-rank part leaves of the variances of the last ``members`` of each set of ``rows``.

    :param rows: ``(B, s)``, in which -1 is filling.
    :return: ``(2, B, members)``: given the first ``narrow`` rows, and given all before them. A matrix that
        cannot be factored gives NaN.
    """
    size, found = rows.shape[-1], []
    distinct, places = rows.clamp_min(0).unique(return_inverse=True)
    points = pool.at(distinct)
    features = Features(pool.covariance, pivots)(points)
    few = torch.cat([torch.arange(*ends, device=rows.device) for ends in ((narrow,), (size - members, size))])
    for part in spans(0, len(rows), chunk_entries(rows.device) // (8 * size**2)):
        used, near, among = rows[part] >= 0, features[places[part]], points[places[part]]
        gram = pool.covariance.between(among, among).baddbmm(near, near.mT, alpha=-1)
        if not used.all():
            gram = gram * (used.unsqueeze(-1) & used.unsqueeze(-2))
        diagonal = noise[part].where(used, 1)
        factors = noisy_factor(gram[:, few[:, None], few], diagonal[:, few]), noisy_factor(gram, diagonal)
        last = [
            lower.diagonal(dim1=-2, dim2=-1)[:, -members:].where(sound.all(-1, True), torch.nan)
            for lower, sound in factors
        ]
        found.append(torch.stack(last).square())
    return torch.cat(found, 1)


class DesignError:
    """The mean squared distance of local means from the exact ones, in posterior variances.

    :param pool: The readings that designs of this ``size`` are chosen from.
    """

    def __init__(self, pool: Pool, size: int) -> None:
        self._pool, self._size, self._rows = pool, size, cache(partial(_probed_designs, pool))
        self._without_pivots: Tensor | None = None

    def __call__(self, pivots: Pivots, widening: int) -> float:
        pool, size = self._pool, widening * self._size
        if len(pool) <= size + size // _GAP_RATIO + 1:
            return 0.0
        rows = self._rows(pivots.leading, size)
        noise = pool.noise[rows]
        narrow, wide = _variances(pool, pivots, rows, noise, size, 1)[..., 0]
        latent = (wide - noise[:, -1]).clamp_min(0)
        if self._without_pivots is None:
            self._without_pivots = latent
        # The weights add their mean leverage to the variance, which cannot exceed that without them.
        whole = (latent + wide * pivots.rank / len(pool)).minimum(self._without_pivots)
        missed = (narrow - wide).clamp_min(0) / _VISIBLE_SHARE
        if pool.has_several_metrics():
            # Each term's neighbours reach less far, and none see the terms that they do not follow.
            missed = missed * len(pivots.leading) + pivots.neglected
        return (missed / whole.where(whole > 0, torch.nan)).nanmean().nan_to_num().item()


def _probed_designs(pool: Pool, leading: tuple[int, ...], size: int) -> Tensor:
    """For each probe its design, the further rows of a wider one, and its own row."""
    scales, probes = Scales.of(pool.led_by(leading)), scattered(len(pool), pool.points.device, 1)[:_PROBES]
    gap = size // _GAP_RATIO + 1
    queries, wide = pool.at(probes), min(_WIDER * size, len(pool) - gap)
    hidden = scales.pool.most_correlated(queries, gap)
    hidden[::2] = probes[::2, None]
    hidden[:, -1] = hidden[:, -1].where((hidden == probes[:, None]).any(-1), probes)
    lists = torch.cat([scales.designs(queries, count + gap) for count in (size, wide)], -1)
    lists = lists.masked_fill((lists.unsqueeze(-1) == hidden.unsqueeze(-2)).any(-1), -1)
    return torch.column_stack((first_distinct(lists, wide), probes))


def probed_levels(blocks: Blocks) -> list[Level]:
    """Some blocks, with wider neighbours."""
    return blocks.levels(blocks.head + _PROBED_BLOCKS * blocks.size, _WIDER)[1:]


def density_error(pool: Pool, pivots: Pivots, levels: Sequence[Level]) -> tuple[float, float]:
    """The nats by which Vecchia's log-likelihood is expected to fall short of the exact one.

    :param levels: From ``probed_levels``.
    :return: Those nats, and the nats that it gains over independent readings.
    """
    if not levels:
        return 0.0, math.inf
    rows, members = torch.cat([level.rows for level in levels]), levels[0].members
    weights = torch.cat([pool.points.new_full((len(level.rows),), level.weight) for level in levels])
    noise = pool.noise[rows.clamp_min(0)]
    narrow, wide = _variances(pool, pivots, rows, noise, (rows.shape[-1] - members) // _WIDER, members)
    alone = pool.covariance.variance(pool.at(rows[:, -members:])) + noise[:, -members:]
    lost, gained = (torch.stack((narrow / wide, alone / narrow)).log().nansum(-1) @ weights / 2).tolist()
    return max(lost, 0.0) / _VISIBLE_SHARE, gained
