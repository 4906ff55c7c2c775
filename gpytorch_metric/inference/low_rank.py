"""The exact posterior of a kernel with few features, such as a linear one, in the space of its weights."""

from __future__ import annotations

import torch
from torch import Tensor

from ..compute.batches import broadcast, column_squares, inner
from ..inputs import require_finite
from ..linalg.low_rank import LowRankGram
from .covariances import Covariance
from .dense import DensePosterior
from .moments import Blocks, ConditionalMoments, Moments
from .protocols import LeftOut, Observations, StoredPosterior
from .solution import Slack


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


class LowRankPosterior(StoredPosterior):
    """It costs so little that it keeps nothing between calls."""

    def __init__(self, covariance: Covariance, observations: Observations) -> None:
        require_finite(observations.residual, "the targets minus the prior mean")
        self.covariance, self.observations = covariance, observations
        self.gram = LowRankGram(covariance.root(covariance.prepare(observations.sites)), observations.noise)

    def moments(self, sites: Tensor) -> WeightMoments:
        root = self.covariance.root(self.covariance.prepare(sites))
        weights = self.gram.regress(self.observations.residual.unsqueeze(-1))[0]
        return WeightMoments((root @ weights).squeeze(-1), self.gram.spread(root))

    def regression(self, residuals: Tensor) -> WeightRegression:
        return WeightRegression(self, residuals)

    @torch.no_grad()
    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        if groups is not None:
            return DensePosterior(self.covariance, self.observations, None, Slack()).leave_out(
                residuals, groups
            )
        noise, kept = self.observations.noise, 1 - self.gram.leverages()
        whitened = self.gram.regress(residuals)[1][..., : noise.shape[-1], :] * kept.rsqrt().unsqueeze(-1)
        variance = noise / kept
        return LeftOut(whitened * variance.sqrt().unsqueeze(-1), variance, whitened)
