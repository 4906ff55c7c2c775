"""The exact posterior inside a stock ``gpytorch.models.ExactGP``, through ``Kernel.prediction_strategy``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import to_dense, to_linear_operator
from linear_operator.operators import LinearOperator
from torch import Tensor

from ..compute.batches import broadcast, unexpand
from ..compute.host import reads_in_float64
from ..inference.binding import bind
from ..inference.covariances import NoisyGram
from ..inference.moments import OperatorMoments, PosteriorMoments
from ..inference.noise import check_new_noise, training_noise
from ..inference.protocols import Cache, Observations
from ..inputs.missing import observed_rows
from ..solvers.dense.forks import Fork, next_fork
from ..solvers.dense.posterior import DensePosterior
from ..solvers.dense.solution import Slack
from ..solvers.dense.solver import DenseSolver
from .distribution import ExactCovariance

_DTYPE = torch.float64


class ExactStrategy:
    """Predictions from a Cholesky factor at every size, and fantasies that extend it."""

    def __init__(
        self,
        train_inputs: Sequence[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
        cache: Cache | None = None,
        fork: Fork | None = None,
    ) -> None:
        self.train_inputs, self.train_prior_dist = train_inputs, train_prior_dist
        self.train_labels, self.likelihood = train_labels, likelihood
        self.train_shape = train_prior_dist.event_shape
        self.num_train = self.train_shape.numel()
        self.cache, self.fork, self.observed = cache, fork, observed_rows(train_labels)
        with torch.no_grad():
            self.detached = self._posterior()

    def _posterior(self) -> DensePosterior:
        gram = self.train_prior_dist.lazy_covariance_matrix
        points = unexpand(gram.x1, 2).to(_DTYPE, copy=True)
        noise = training_noise(self.likelihood, self.train_inputs)
        residual = self.train_labels.to(_DTYPE) - unexpand(self.train_prior_dist.mean, 1)
        observations = Observations(points, noise.to(_DTYPE, copy=True), residual)
        slack = Slack(noise=Slack.of(noise.dtype))
        fork = self.fork
        if self.observed is not None:
            observations, fork = observations.rows(self.observed), fork and fork.among(self.observed)
        # GPyTorch hands over the cross-covariances as a matrix, which only the dense solver takes.
        solver = DenseSolver(NoisyGram.at_sites(bind(gram.kernel, points), *observations[:2]), self.cache)
        solver.slack, solver.fork = slack, fork
        posterior = cast(DensePosterior, solver.condition(observations))
        self.cache = posterior.cache
        return posterior

    def exact_prediction(
        self,
        test_mean: Tensor,
        test_test_covar: Tensor | LinearOperator,
        test_train_covar: Tensor | LinearOperator,
    ) -> tuple[Tensor, LinearOperator]:
        """The posterior mean and covariance, from the prior's blocks."""
        posterior = self.detached if gpytorch.settings.detach_test_caches.on() else self._posterior()
        observed = slice(None) if self.observed is None else self.observed
        moments = PosteriorMoments(
            posterior,
            OperatorMoments(to_linear_operator(test_test_covar), _DTYPE),
            to_dense(test_train_covar).to(_DTYPE).view(test_train_covar.shape),
            lambda rows: posterior.split_rows(rows[..., observed].mT),
        )
        mean = (test_mean + moments.mean()).to(test_mean.dtype)
        return mean, ExactCovariance(moments, broadcast(mean.shape, moments.shape), test_mean.dtype)

    def get_fantasy_strategy(
        self,
        inputs: Sequence[Tensor],
        targets: Tensor,
        full_inputs: Sequence[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **options: Any,
    ) -> ExactStrategy:
        """The strategy for the training data and the fantasies together."""
        noise = options.get("noise")
        check_new_noise(self.likelihood, noise)
        gram = self.train_prior_dist.lazy_covariance_matrix
        fork = next_fork(
            self.fork, self.num_train, self.detached.solution, inputs, noise, not gram.x1.requires_grad
        )
        likelihood = self.likelihood.get_fantasy_likelihood(**options)
        return ExactStrategy(full_inputs, full_output, full_targets, likelihood, self.cache, fork)

    def __reduce__(self) -> tuple[Any, ...]:
        # As with GPyTorch's own strategies, a copied model starts without one and builds it again.
        return type(None), ()


@reads_in_float64
def prediction_strategy(
    train_inputs: Sequence[Tensor],
    train_prior_dist: MultivariateNormal,
    train_labels: Tensor,
    likelihood: Likelihood,
    cache: Cache | None = None,
) -> Any:
    """Our strategy, or GPyTorch's for what only that one handles."""
    gram = train_prior_dist.lazy_covariance_matrix
    special = (
        isinstance(train_prior_dist, MultitaskMultivariateNormal)
        or gpytorch.settings.observation_nan_policy.value() == "fill"
        or gram.last_dim_is_batch
        or gram.params
    )
    if special:
        return DefaultPredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood)
    return ExactStrategy(train_inputs, train_prior_dist, train_labels, likelihood, cache)
