"""The training points as a search sees them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...compute.rows import rows_at
from ...compute.sizes import chunk_entries, spans
from ...inference.covariances import Covariance
from .index import Forest, MetricIndex, smallest

# How many times more points are ranked, each time that the closest might not hold the most correlated.
_WIDENING = 3
# Ranking more than one in this many points is slower than a scan.
_SCAN_RATIO = 8


def _in_ball(index: MetricIndex, located: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The rows of the ``width`` closest points, and the most that any other's covariance can be."""
    distances, rows = index.closest(located, width)
    return rows, index.geometry.envelope(distances[:, -1:]).squeeze(-1)


def _in_any_factor(index: MetricIndex, located: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The same for the closest in each factor. Under a sum, the best points lie along axes, not in a ball."""
    distances, rows = zip(*index.closest_in_each(located, width), strict=True)
    others = index.geometry.envelope_of_each([own[:, -1:] for own in distances])
    return torch.cat(rows, -1).sort().values, others.squeeze(-1)


@dataclass
class Pool:
    """Prepared points with their noise variances, a covariance, and an index if that has a geometry."""

    covariance: Covariance
    points: Tensor
    find_noise: Callable[[], Tensor]
    index: MetricIndex | None

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def noise(self) -> Tensor:
        """The variance of each point. It may take a pass over them all, which not every search needs."""
        return self.find_noise()

    def at(self, rows: Tensor) -> Tensor:
        """The points in some rows, of any shape."""
        return rows_at(self.points, rows)

    def subset(self, rows: Tensor) -> Pool:
        """Some of the points, with an index of their own."""
        return self.of_points(self.at(rows), lambda: self.noise[rows])

    def of_points(self, points: Tensor, find_noise: Callable[[], Tensor] | None = None) -> Pool:
        """Other prepared points under the same covariance; by default without noise."""
        index = self.index and MetricIndex(self.index.geometry, self.index.geometry.locate(points), Forest())
        return Pool(self.covariance, points, find_noise or (lambda: points.new_zeros(len(points))), index)

    def followed_by(self, later: Pool) -> Pool:
        """These points and those of another pool with the same covariance."""
        index = self.index and later.index and self.index.followed_by(later.index.located)
        points = torch.cat((self.points, later.points))
        return Pool(self.covariance, points, lambda: torch.cat((self.noise, later.noise)), index)

    def with_noise(self, noise: Tensor) -> Pool:
        """The same points and trees under other noise variances."""
        return Pool(self.covariance, self.points, lambda: noise, self.index)

    def most_correlated(self, queries: Tensor, count: int) -> Tensor:
        """The rows of the ``count`` points that are most correlated with each query, in that order."""
        index = self.index
        if index and index.geometry.ranks:
            return index.closest(index.geometry.locate(queries), count)[1]
        rows = queries.new_empty(len(queries), count, dtype=torch.long)
        pending, width = torch.arange(len(queries), device=queries.device), _WIDENING * count
        while index and index.has_trees and len(pending) and width * _SCAN_RATIO <= len(self):
            for shortlist in (_in_ball, _in_any_factor) if index.geometry.additive else (_in_ball,):
                step, unsure = chunk_entries(queries.device) // (width * queries.shape[-1]), [pending[:0]]
                for part in spans(0, len(pending), step):
                    own = pending[part]
                    listed, others = shortlist(index, index.geometry.locate(queries[own]), width)
                    rows[own], least = self._best_of(queries[own], listed, count)
                    unsure.append(own[~(least >= others)])
                pending = torch.cat(unsure)
            width *= _WIDENING
        if len(pending):
            rows[pending] = smallest(self._unlikeness, queries[pending], self.points, count)[1]
        return rows

    def _best_of(self, queries: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The most correlated of ``rows``, in which repeats are adjacent, and the last one's covariance."""
        values = self.covariance.between(queries.unsqueeze(-2), self.at(rows)).squeeze(-2)
        values = values.masked_fill(rows.diff(prepend=rows[:, :1] - 1) == 0, -torch.inf)
        values, order = values.sort(descending=True, stable=True)
        return rows.gather(-1, order[:, :count]), values[:, count - 1]

    def _unlikeness(self, queries: Tensor, points: Tensor) -> Tensor:
        deviations = self.covariance.variance(points).sqrt()
        return self.covariance.between(queries, points).abs() / -deviations.where(deviations > 0, 1)
