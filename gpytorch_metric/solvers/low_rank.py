"""The exact posterior of a kernel with few features, such as a linear one, in the space of its weights."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from ..compute.batches import broadcast, column_squares, inner
from ..inference.covariances import STRUCTURED_ROWS, Covariance, NoisyGram
from ..inference.moments import Blocks, ConditionalMoments, Moments
from ..inference.protocols import Cache, LeftOut, Observations, StoredPosterior
from ..inputs import require_finite
from ..linalg.low_rank import LowRankGram
from .base import Solver, Whitened
from .dense.solver import DenseSolver

# With fewer observations for each feature, the dense solver is as fast.
_ROWS_PER_FEATURE = 4


def has_few_features(covariance: Covariance, noise: Tensor) -> bool:
    """Whether observations with this noise are solved for faster through ``covariance.root``."""
    rank = covariance.rank
    many = rank is not None and noise.shape[-1] > max(_ROWS_PER_FEATURE * rank, STRUCTURED_ROWS)
    return many and bool((noise > 0).all())


class WeightMoments(ConditionalMoments):
    """A ``mean`` and the covariance ``spread' spread``."""

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        self._mean, self.spread, self.like = mean, spread, spread
        self.shape = broadcast(mean.shape, spread.shape[:-2] + spread.shape[-1:])

    def mean(self) -> Tensor:
        return self._mean

    def variance(self) -> Tensor:
        return column_squares(self.spread)

    def covariance(self) -> Tensor:
        return inner(self.spread, self.spread)

    def blocks(self) -> Blocks:
        return lambda rows, columns: inner(self.spread[..., rows], self.spread[..., columns])

    def at(self, rows: slice) -> Moments:
        return WeightMoments(self._mean[..., rows], self.spread[..., rows])


class WeightRegression:
    """The ``Regression`` of a ``LowRankPosterior``."""

    def __init__(self, posterior: LowRankPosterior, residuals: Tensor) -> None:
        self.covariance, (self.weights, self.whitened) = (
            posterior.covariance,
            posterior.gram.regress(residuals),
        )

    def __call__(self, sites: Tensor) -> Tensor:
        return self.covariance.root(self.covariance.prepare(sites)) @ self.weights

    def information(self) -> Tensor:
        return inner(self.whitened, self.whitened)


class LowRankSolver(Solver):
    """O(n d^2) for a covariance with ``d`` features. It is too cheap to keep anything between calls."""

    name = "low-rank"

    @classmethod
    def of(cls, matrix: NoisyGram, previous: Cache | None, for_density: bool) -> Self | None:
        return cls(matrix) if has_few_features(matrix.covariance, matrix.noise) else None

    def _gram(self) -> LowRankGram:
        return LowRankGram(self.matrix.covariance.root(self.matrix.points), self.matrix.noise)

    def whiten(self, columns: Tensor) -> Whitened:
        gram = self._gram()
        whitened = gram.regress(columns)[1]
        return Whitened.under_autograd(inner(whitened, whitened), gram.log_determinant())

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        return self._gram().log_density(residual, features)

    def condition(self, observations: Observations) -> LowRankPosterior:
        return LowRankPosterior(self.matrix.covariance, observations, self._gram())


class LowRankPosterior(StoredPosterior):
    """Bayesian linear regression on the covariance's features."""

    def __init__(self, covariance: Covariance, observations: Observations, gram: LowRankGram) -> None:
        require_finite(observations.residual, "the targets minus the prior mean")
        self.covariance, self.observations, self.gram = covariance, observations, gram

    def moments(self, sites: Tensor) -> WeightMoments:
        root = self.covariance.root(self.covariance.prepare(sites))
        weights = self.gram.regress(self.observations.residual.unsqueeze(-1))[0]
        return WeightMoments((root @ weights).squeeze(-1), self.gram.spread(root))

    def regression(self, residuals: Tensor) -> WeightRegression:
        return WeightRegression(self, residuals)

    @torch.no_grad()
    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        if groups is not None:
            matrix = NoisyGram.at_sites(self.covariance, *self.observations[:2])
            return DenseSolver(matrix).condition(self.observations).leave_out(residuals, groups)
        noise, kept = self.observations.noise, 1 - self.gram.leverages()
        whitened = self.gram.regress(residuals)[1][..., : noise.shape[-1], :] * kept.rsqrt().unsqueeze(-1)
        variance = noise / kept
        return LeftOut(whitened * variance.sqrt().unsqueeze(-1), variance, whitened)
