"""The posterior of a Kalman filter: marginals from the smoother, at any sites and times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ...compute.rows import distinct_rows
from ...compute.sizes import chunk_entries, require_memory
from ...inference.covariances import NoisyGram
from ...inference.protocols import Cache, Observations
from ...linalg.kalman.draws import block_draws
from ...linalg.kalman.filter import KalmanFilter
from ...linalg.kalman.smoother import Queries, explained_variances, first_segment, smoothed_means
from ..rooted import MatrixStamp, RootedPosterior, RootedRegression
from ..work import KERNEL_ENTRY, dense_work
from .structure import Layout, Term

# The factor that predicts a new site from the known ones has this share of their variance on its diagonal.
_NUGGET = 1e-13
# Kriging weights whose squares add up to more would amplify the state's rounding beyond 1e-9.
_LARGEST_WEIGHTS = 1e6
# One pass of the smoother takes this many chunks of queries.
_CHUNKS_PER_PASS = 8
# Up to this many points are sampled through a root of their covariance, which is differentiable.
_FEW_POINTS = 500


@dataclass(frozen=True)
class StateSpaceCache(Cache):
    """A filter, with the matrix that it is the root of."""

    stamp: MatrixStamp
    layout: Layout
    kalman: KalmanFilter
    #: By term, the Cholesky factor of its sites' covariance, once a new site has been asked for.
    site_factors: dict[int, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(matrix: NoisyGram, layout: Layout, kalman: KalmanFilter) -> StateSpaceCache:
        return StateSpaceCache(MatrixStamp(matrix), layout, kalman)

    def grown(self, matrix: NoisyGram) -> Callable[[], StateSpaceCache] | None:
        """What gives the cache of ``matrix``, if that is this one's with further rows at the same sites."""
        if not self.stamp.begins(matrix):
            return None
        if matrix.size == self.kalman.size:
            return lambda: self
        added = matrix.points_at(slice(self.kalman.size, None))
        if (rows := self.layout.later_rows(self.layout.terms(matrix.covariance), added)) is None:
            return None
        return lambda: replace(
            self, stamp=MatrixStamp(matrix), kalman=self.kalman.extended(rows, matrix.noise)
        )


class StateSpacePosterior(RootedPosterior):
    """A forecast reads only the last state, and other queries only the rows that are later than they are."""

    cache: StateSpaceCache

    def __init__(self, matrix: NoisyGram, observations: Observations, cache: StateSpaceCache) -> None:
        super().__init__(matrix, observations, cache.kalman)
        self.cache, self.kalman, self.layout = cache, cache.kalman, cache.layout

    @cached_property
    def _terms(self) -> list[Term]:
        return self.layout.terms(self.covariance)

    def whitened(self, columns: Tensor) -> Tensor:
        return self.kalman.innovations(columns).whitened if columns.dim() == 2 else super().whitened(columns)

    def quick_means(self, points: Tensor, columns: Tensor) -> Tensor | None:
        per_pair = KERNEL_ENTRY * len(self._terms) + 2 * columns.shape[1]
        return self._smoothed(
            points, per_pair, lambda part: smoothed_means(self.kalman, part, self.kalman.innovations(columns))
        )

    def quick_explained(self, points: Tensor) -> Tensor | None:
        per_pair = (KERNEL_ENTRY * len(self._terms) + 3 * self.kalman.process.size) / 2
        return self._smoothed(points, per_pair, lambda part: explained_variances(self.kalman, part))

    def _smoothed(
        self, points: Tensor, per_pair: float, smooth: Callable[[Queries], Tensor]
    ) -> Tensor | None:
        """``smooth`` of all points, unless work ``per_pair`` of a point and an observation is less."""
        kalman, size = self.kalman, self.kalman.process.size
        if (times := self.layout.times(points)) is None:
            return None
        visited = kalman.segments[first_segment(kalman, float(times.min())) :]
        if (
            2 * size**2 * sum(segment.schedule.count for segment in visited)
            > per_pair * len(points) * self.size
        ):
            return None
        found = []
        for part in points.split(max(_CHUNKS_PER_PASS * chunk_entries(points.device) // size, 1)):
            if (queries := self._queries(part)) is None:
                return None
            found.append(smooth(queries))
        return torch.cat(found)

    def _queries(self, points: Tensor) -> Queries | None:
        """The points in terms of the state, unless the known sites tell a new one too unstably."""
        weights, crosses = [], []
        for number, (term, block) in enumerate(zip(self._terms, self.kalman.process.blocks, strict=True)):
            sites, features = self.layout.sites[number], term.features(points)
            firsts, places = distinct_rows(term.sites.keys(points))
            cross, known = term.sites.matrix(points[firsts], sites), term.numbers(sites, points[firsts])
            kriging = (known.unsqueeze(-1) == torch.arange(len(sites), device=sites.device)).to(sites.dtype)
            if (new := known < 0).any():
                kriging[new] = torch.cholesky_solve(cross[new].mT, self._site_factor(number)).mT
                if not kriging.square().sum(-1).max() <= _LARGEST_WEIGHTS:
                    return None
            values = (kriging[places].unsqueeze(-1) * features.unsqueeze(1)).flatten(1)
            weights += [values, values.new_zeros(len(points), (block.order - 1) * values.shape[1])]
            cross = (
                cross[places].unsqueeze(-1) * (features @ term.between_features(sites)).unsqueeze(1)
            ).flatten(1)
            crosses += [cross * share for share in block.stationary()[0]]
        return Queries(points[:, self.layout.time_columns[0]], torch.cat(weights, -1), torch.cat(crosses, -1))

    def _site_factor(self, number: int) -> Tensor:
        factors, sites = self.cache.site_factors, self.layout.sites[number]
        if number not in factors:
            covariance = self._terms[number].sites.matrix(sites, sites)
            lower, failed_at = torch.linalg.cholesky_ex(covariance + (_NUGGET * covariance.diagonal()).diag())
            factors[number] = lower.masked_fill(failed_at > 0, torch.nan)
        return factors[number]

    def quick_draws(self, points: Tensor, count: int) -> Tensor | None:
        """By Matheron's rule: a draw from the prior, less the posterior mean of its noisy readings."""
        if len(points) <= _FEW_POINTS or self.layout.times(points) is None:
            return None
        joint = torch.cat((self.matrix.points, points))
        times, moments = joint[:, self.layout.time_columns[0]].unique(return_inverse=True)
        sites = [distinct_rows(term.sites.keys(joint)) for term in self._terms]
        sizes = [len(firsts) * term.width for term, (firsts, _) in zip(self._terms, sites, strict=True)]
        work = sum(
            3 * dense_work(size) + len(times) * count * size * (2 * size + KERNEL_ENTRY) for size in sizes
        )
        if work > dense_work(len(points)) + self.size * len(points) * (len(points) + KERNEL_ENTRY):
            return None
        states = max(size * term.order for size, term in zip(sizes, self._terms, strict=True))
        held = (5 * len(times) * states + 4 * len(joint)) * count
        require_memory(held, points, f"Drawing {count:,} samples", "Draw fewer at a time.")
        draws = points.new_zeros(len(joint), count)
        for term, (firsts, numbers) in zip(self._terms, sites, strict=True):
            values = block_draws(term.block(joint[firsts]), times, count).unflatten(1, (-1, term.width))
            draws += (values[moments, numbers] * term.features(joint).unsqueeze(-1)).sum(1)
        seen, asked = draws.split([self.size, len(points)])
        readings = seen + self.matrix.noise.sqrt().unsqueeze(-1) * torch.randn_like(seen)
        return asked - RootedRegression(self, readings).at(points)
