"""The closest points in a metric: from k-d trees where it is Euclidean, and else from balls or a scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, spans, tile_entries
from ...compute.workers import worker_count
from ...spaces.search import TREE_WIDTH
from .balls import Balls, Pairs
from .geometry import CovarianceGeometry

# A tree is merged with the newer points once they are a share of one in this many of its own.
_MERGE_RATIO = 4
# Fewer points than this are scanned.
_FEWEST_IN_BALLS = 2048
# SciPy starts its threads anew in each call, which takes as long as about this many queries.
_QUERIES_PER_WORKER = 1024


def _scan(pairs: Pairs, queries: Tensor, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """``pairs(queries, points)``, for a few queries at a time. Each result overwrites the one before."""
    step, values = max(chunk_entries(points.device) // len(points), 1), None
    for rows in spans(0, len(queries), step):
        chunk = queries[rows]
        for columns in spans(0, len(points), tile_entries(points.device) // len(chunk)):
            tile = pairs(chunk, points[columns])
            # A fresh block each time would leave gaps, between the small results, that are never filled.
            values = tile.new_empty(len(chunk), len(points)) if values is None else values
            values[: len(chunk), columns] = tile
        assert values is not None
        yield rows, values[: len(chunk)]


def smallest(pairs: Pairs, queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``count`` smallest values of ``pairs`` for each query, in order, and the rows that have them."""
    found = [values.topk(count, largest=False) for _, values in _scan(pairs, queries, points)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


class Forest:
    """K-d trees over consecutive rows, each several times the size of the next, so that adding is cheap."""

    def __init__(self, balls: Balls | None = None) -> None:
        self.trees: list[Any] = []
        #: Forests over the columns of single factors, which are planted when a search first needs them.
        self.factors: defaultdict[int, Forest] = defaultdict(Forest)
        self._balls = balls

    def balls(self, distance: Pairs, located: Tensor) -> Balls:
        """What stands in for the trees under a metric that is not Euclidean."""
        if self._balls is None or not self._balls.still_suit(distance, located):
            self._balls = Balls(distance, located)
        return self._balls

    def covering(self, located: Tensor) -> list[Any]:
        """The trees, after adding the rows of ``located`` that they do not hold yet."""
        from scipy.spatial import KDTree

        trees, start = list(self.trees), sum(tree.n for tree in self.trees)
        if start < len(located):
            while trees and trees[-1].n <= _MERGE_RATIO * (len(located) - start):
                start -= trees.pop().n
            self.trees = [
                *trees,
                KDTree(located[start:].detach().cpu().numpy(), leafsize=16, balanced_tree=False),
            ]
        return self.trees

    def branch(self, located: Tensor) -> Forest:
        """A forest that starts with the trees of ``located``, and takes further rows without this one."""
        twin = Forest()
        twin.trees = self.covering(located)
        return twin

    def closest(self, located: Tensor, queries: Tensor | np.ndarray, count: int) -> tuple[Tensor, Tensor]:
        """On the host, the distances to the ``count`` closest rows of ``located``, and those rows."""
        on_host, found, start = queries.cpu().numpy() if isinstance(queries, Tensor) else queries, [], 0
        for tree in self.covering(located):
            workers = min(worker_count(), 1 + len(on_host) // _QUERIES_PER_WORKER)
            lengths, places = tree.query(on_host, min(count, tree.n), workers=workers)
            found.append((lengths.reshape(len(queries), -1), places.reshape(len(queries), -1) + start))
            start += tree.n
        distances, rows = (torch.from_numpy(np.hstack(parts)) for parts in zip(*found, strict=True))
        if len(found) == 1:
            return distances, rows
        distances, order = distances.topk(count, largest=False)
        return distances, rows.gather(-1, order)


class MetricIndex:
    """Searches among ``located`` points, for located queries."""

    def __init__(self, geometry: CovarianceGeometry, located: Tensor, forest: Forest) -> None:
        self.geometry, self.located, self._forest = geometry, located, forest
        self.has_trees = geometry.flat and located.shape[-1] <= TREE_WIDTH

    @cached_property
    def on_host(self) -> MetricIndex:
        """This index on the host, for located queries. It needs trees."""
        return MetricIndex(self.geometry.of_located(), self.located.cpu(), self._forest)

    def _beside_points(self, found: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return found[0].to(self.located.device), found[1].to(self.located.device)

    def _balls(self) -> Balls | None:
        if self.geometry.looked_up or len(self.located) < _FEWEST_IN_BALLS:
            return None
        return self._forest.balls(self.geometry.distance, self.located)

    def followed_by(self, located: Tensor) -> MetricIndex:
        """An index of these points and further ones, which shares this one's trees."""
        forest = self._forest.branch(self.located) if self.has_trees else Forest(self._balls())
        return MetricIndex(self.geometry, torch.cat((self.located, located)), forest)

    def closest(self, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The distances to the ``count`` closest points, in order, and their rows."""
        if self.has_trees:
            return self._beside_points(self._forest.closest(self.located, queries, count))
        distance, located = self.geometry.distance, self.located
        if (balls := self._balls()) is None or not balls.are_apart:
            return smallest(distance, queries, located, count)
        distances, rows, unsure = balls.closest(distance, located, queries, count)
        if len(unsure):
            distances[unsure], rows[unsure] = smallest(distance, queries[unsure], located, count)
        return distances, rows

    def closest_rows(self, queries: Tensor | np.ndarray, count: int) -> Tensor:
        """The rows of ``closest``. With trees, the queries may be on the host already."""
        if not self.has_trees:
            return self.closest(cast(Tensor, queries), count)[1]
        return self._forest.closest(self.located, queries, count)[1].to(self.located.device)

    def closest_in_each(self, queries: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
        """``closest`` in each factor of the metric alone. It needs trees."""
        sides = zip(self.geometry.split(self.located), self.geometry.split(queries), strict=True)
        return [
            self._beside_points(self._forest.factors[place].closest(*side, count))
            for place, side in enumerate(sides)
        ]

    def count_within(self, queries: Tensor, radii: Tensor) -> Tensor:
        """How many points lie within its radius of each query."""
        if not self.has_trees:
            scan = _scan(self.geometry.distance, queries, self.located)
            return torch.cat([(distances <= radii[rows, None]).sum(-1) for rows, distances in scan])
        balls = queries.cpu().numpy(), radii.cpu().numpy()
        counts = [
            tree.query_ball_point(*balls, return_length=True, workers=worker_count())
            for tree in self._forest.covering(self.located)
        ]
        return torch.from_numpy(sum(counts)).to(queries.device)
