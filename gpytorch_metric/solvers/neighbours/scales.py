"""Designs that hold a query's nearest points, and a few from ever thinner samples of the others.

In a gap, or between two tracks, all the nearest points lie on one side. A sample that is thin enough has its
nearest on every side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .index import MetricIndex
from .ordering import hashed_uniforms
from .pool import Pool, first_distinct

# The first sample holds one in this many points, each next one at most that share of it, and the last a few.
_FIRST_THINNING, _LEAST_RATIO, _FEWEST = 16, 4, 8
_MOST_SAMPLES = 5


class _Sample(NamedTuple):
    thinning: float
    rows: Tensor
    pool: Pool


class Scales(NamedTuple):
    """A pool, and nested samples of it."""

    pool: Pool
    samples: list[_Sample]
    #: One in this many places of a design goes to the samples.
    far_ratio: int = 4

    @classmethod
    def of(cls, pool: Pool, in_order: bool = False) -> Scales:
        """With random samples; or with its beginnings, which are more even, if the pool is ``in_order``."""
        count, device = len(pool), pool.points.device
        uniforms = (
            torch.arange(count, device=device) / count if in_order else hashed_uniforms(0, count, device)
        )
        reach = count / (_FIRST_THINNING * _FEWEST)
        ratio, samples = max(reach ** (1 / (_MOST_SAMPLES - 0.5)), _LEAST_RATIO), []
        for step in (ratio**level for level in range(_MOST_SAMPLES) if ratio**level <= reach):
            if len(rows := (uniforms * (_FIRST_THINNING * step) < 1).nonzero().squeeze(-1)):
                samples.append(_Sample(_FIRST_THINNING * step, rows, pool.subset(rows)))
        return cls(pool, samples)

    def followed_by(self, later: Pool) -> Scales:
        """With further points, at the cost of trees for those alone."""
        count, samples = len(self.pool), []
        uniforms = hashed_uniforms(count, count + len(later), later.points.device)
        for thinning, rows, pool in self.samples:
            if len(new := (uniforms * thinning < 1).nonzero().squeeze(-1)):
                rows, pool = torch.cat((rows, new + count)), pool.followed_by(later.subset(new))
            samples.append(_Sample(thinning, rows, pool))
        return self._replace(pool=self.pool.followed_by(later), samples=samples)

    def _search(self, queries: Tensor) -> Callable[[Pool, int], Tensor]:
        """``most_correlated`` in any of the pools, with one copy of the queries to the host for all trees."""
        index = self.pool.index
        if self.pool.terms[1:] or not (index and index.has_trees and index.geometry.ranks):
            return lambda pool, count: pool.most_correlated(queries, count)
        on_host = index.geometry.locate(queries).cpu().numpy()
        return lambda pool, count: cast(MetricIndex, pool.index).closest_rows(on_host, count)

    def _far(self, search: Callable[[Pool, int], Tensor], size: int) -> list[Tensor]:
        count = size // self.far_ratio // max(len(self.samples), 1)
        return [rows[search(pool, min(count, len(rows)))] for _, rows, pool in self.samples if count]

    def far(self, queries: Tensor, size: int) -> list[Tensor]:
        """The rows that each sample gives to designs of this size."""
        return self._far(self._search(queries), size)

    def designs(self, queries: Tensor, size: int) -> Tensor:
        """``size`` distinct rows for each prepared query, the most telling first."""
        search = self._search(queries)
        near, sure = search(self.pool, size), size - size // self.far_ratio
        return first_distinct(torch.cat((near[:, :sure], *self._far(search, size), near[:, sure:]), -1), size)
