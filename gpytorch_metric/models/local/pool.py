"""The training points as a search sees them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ...inference.covariances import Covariance
from ...linalg.sizes import chunk_entries, spans
from .index import Forest, MetricIndex, smallest

# How many times more points are ranked, each time that the closest might not hold the most correlated.
_WIDENING = 3
# Ranking more than one in this many points is slower than a scan.
_SCAN_RATIO = 8


@dataclass
class Pool:
    """Prepared points with their noise variances, a covariance, and an index if that has a geometry."""

    covariance: Covariance
    points: Tensor
    noise: Tensor
    index: MetricIndex | None

    def __len__(self) -> int:
        return len(self.points)

    def at(self, rows: Tensor) -> Tensor:
        """``points[rows]``, in half the time."""
        return self.points.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def subset(self, rows: Tensor) -> Pool:
        """Some of the points, with an index of their own."""
        points = self.at(rows)
        index = self.index and MetricIndex(self.index.geometry, self.index.geometry.locate(points), Forest())
        return Pool(self.covariance, points, self.noise[rows], index)

    def most_correlated(self, queries: Tensor, count: int) -> Tensor:
        """The rows of the ``count`` points that are most correlated with each query, in that order."""
        index = self.index
        if index and index.geometry.ranks:
            return index.closest(index.geometry.locate(queries), count)[1]
        rows = queries.new_empty(len(queries), count, dtype=torch.long)
        pending, width = torch.arange(len(queries), device=queries.device), _WIDENING * count
        while index and index.has_trees and len(pending) and width * _SCAN_RATIO <= len(self):
            step, unsure = chunk_entries(queries.device) // (width * queries.shape[-1]), []
            for part in spans(0, len(pending), step):
                own = pending[part]
                rows[own], sure = self._best_of_closest(index, queries[own], count, width)
                unsure.append(own[~sure])
            pending, width = torch.cat(unsure), _WIDENING * width
        if len(pending):
            rows[pending] = smallest(self._unlikeness, queries[pending], self.points, count)[1]
        return rows

    def _best_of_closest(
        self, index: MetricIndex, queries: Tensor, count: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """The most correlated of the ``width`` closest points, and whether no other can beat them."""
        distances, rows = index.closest(index.geometry.locate(queries), width)
        values = self.covariance.between(queries.unsqueeze(-2), self.at(rows)).squeeze(-2)
        values, order = values.sort(descending=True, stable=True)
        sure = values[:, count - 1] >= index.geometry.envelope(distances[:, -1:]).squeeze(-1)
        return rows.gather(-1, order[:, :count]), sure

    def _unlikeness(self, queries: Tensor, points: Tensor) -> Tensor:
        deviations = self.covariance.variance(points).sqrt()
        return self.covariance.between(queries, points).abs() / -deviations.where(deviations > 0, 1)
