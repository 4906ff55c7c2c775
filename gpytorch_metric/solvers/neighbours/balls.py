"""The closest points in a metric without coordinates: the triangle inequality rules out whole balls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ...compute.rows import rows_at
from ...compute.sizes import chunk_entries, spans

#: Distances between all pairs of two sets, with batches.
Pairs = Callable[[Tensor, Tensor], Tensor]

_BALL_SIZE = 32
# A query looks at this many balls more than its neighbours would fill, and then at this many times as many.
_SPARE_BALLS, _WIDENING = 6, 3
# Gathering more than one in this many points is slower than a scan.
_SCAN_RATIO = 6
_PROBES = 32


def compact_blocks(between: Pairs, levels: list[Tensor], size: int) -> Tensor:
    """Cut sets of rows in two, across their longest extent, until they are blocks ``(..., size)``.

    :param between: The distances between rows.
    """
    groups: defaultdict[int, list[Tensor]] = defaultdict(list)
    for rows in levels:
        groups[len(rows)].append(rows.unsqueeze(0))
    while (length := max(groups)) > size:
        rows = torch.cat(groups.pop(length))
        distances = between(rows[:, :1], rows).squeeze(-2)
        one, other = (
            distances := between(rows.gather(-1, distances.argmax(-1, True)), rows).squeeze(-2)
            for _ in range(2)
        )
        rows = rows.gather(-1, (one.square() - other.square()).argsort(stable=True))
        half = length // size // 2 * size
        groups[half].append(rows[:, :half])
        groups[length - half].append(rows[:, half:])
    return torch.cat(groups[size])


class Balls:
    """The first points in balls of equal count. Any later ones are candidates for every query."""

    def __init__(self, distance: Pairs, points: Tensor) -> None:
        def between(rows: Tensor, others: Tensor) -> Tensor:
            return distance(rows_at(points, rows), rows_at(points, others))

        rows = torch.arange(len(points) // _BALL_SIZE * _BALL_SIZE, device=points.device)
        self.members = compact_blocks(between, [rows], _BALL_SIZE)
        step = chunk_entries(points.device) // (8 * _BALL_SIZE**2)
        reaches = torch.cat([between(rows, rows).amax(-1) for rows in self.members.split(step)])
        self.radii, central = reaches.min(-1)
        self.centres = rows_at(points, self.members.gather(-1, central.unsqueeze(-1)).squeeze(-1))
        self._sample = distance(self.centres[:1], self.centres)
        probes = self.centres[:: max(len(self.centres) // _PROBES, 1)]
        #: Whether the balls rule out enough to pay. In many dimensions they all overlap.
        self.are_apart = 2 * len(self.closest(distance, points, probes, _BALL_SIZE // 4)[2]) < len(probes)

    def still_suit(self, distance: Pairs, points: Tensor) -> bool:
        """Whether few points have come since, and a user's own distance is as it was."""
        later = len(points) - self.members.numel()
        return later < 16 * _BALL_SIZE and distance(self.centres[:1], self.centres).equal(self._sample)

    def closest(
        self, distance: Pairs, points: Tensor, queries: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The distances to the ``count`` closest points and their rows; and the queries that need a scan."""
        found = queries.new_empty(len(queries), count)
        rows, pending = (
            torch.empty_like(found, dtype=torch.long),
            torch.arange(len(found), device=found.device),
        )
        later = torch.arange(self.members.numel(), len(points), device=points.device)
        width = 2 * count // _BALL_SIZE + _SPARE_BALLS
        while len(pending) and width * _SCAN_RATIO <= len(self.centres):
            entries = len(self.centres) + (width * _BALL_SIZE + len(later)) * points.shape[-1]
            unsure = []
            for part in spans(0, len(pending), chunk_entries(points.device) // (4 * entries)):
                chunk = queries[pending[part]]
                least = (distance(chunk, self.centres) - self.radii).nan_to_num(-torch.inf)
                least, balls = least.topk(width + 1, largest=False)
                listed = torch.cat(
                    (rows_at(self.members, balls[:, :-1]).flatten(1), later.expand(len(chunk), -1)), -1
                )
                best = (
                    distance(chunk.unsqueeze(-2), rows_at(points, listed))
                    .squeeze(-2)
                    .topk(count, largest=False)
                )
                found[pending[part]], rows[pending[part]] = best.values, listed.gather(-1, best.indices)
                unsure.append(best.values[:, -1] > least[:, -1].clamp_min(0))
            pending, width = pending[torch.cat(unsure)], width * _WIDENING
        return found, rows, pending
