"""The part of ``ExactGP`` that turns ``forward`` and the training data into a posterior."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from torch import Tensor

from ..compute.batches import broadcast, concatenate, unexpand
from ..compute.precision import safe_dtype
from ..inference.binding import is_pointwise
from ..inference.covariances import Covariance
from ..inference.gpytorch_internals import overrides_prior, training_prior_of
from ..inference.protocols import Cache, Observations, StoredPosterior
from ..inference.trend import TrendPosterior
from ..inputs import data
from ..inputs.data import Inputs
from ..inputs.missing import observed_rows
from ..predictions.distribution import Prediction
from ..predictions.strategy import prediction_strategy
from ..solvers.choice import condition
from ..solvers.dense.forks import Fork, without_repeats
from ..solvers.dense.solution import Slack, agree, leading
from .base import Model, Query
from .dataset import Dataset
from .likelihoods import task_count
from .priors import Prior, UnsupportedPriorError, read_prior
from .stored import StoredModel
from .transaction import lock_of


class ConditionedGP(StoredModel, gpytorch.models.ExactGP):
    """Exact priors and posteriors, from a cache that is checked by value at every call."""

    _cache: Cache | None = None
    _fork: Fork | None = None
    prediction_strategy: DefaultPredictionStrategy | None
    #: What GPyTorch's ``prediction_strategy`` was made from, where the model needs one.
    _strategy_values: Sequence[Tensor] = ()

    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        if self.training:
            self._require_training_inputs(inputs)
            # Training changes the hyperparameters, and needs the factor's memory.
            self._remember(None)
        try:
            return super().__call__(*inputs, **options)
        except UnsupportedPriorError as unsupported:
            if not self._is_conditioned() or gpytorch.settings.prior_mode.on():
                return unsupported.prior
        with lock_of(self):
            if overrides_prior(self):
                self._renew_strategy(options)
            return super(Model, self).__call__(*self._read_queries(inputs)[1], **options)

    def _renew_strategy(self, options: dict[str, Any]) -> None:
        """Have GPyTorch's own call use an exact solve of the current values, where the kernel allows it."""
        inputs, known = list(self.train_inputs or ()), self._strategy_values
        noise = getattr(self.likelihood, "noise", self.train_targets)
        values = [*inputs, self.train_targets, noise, *self.parameters(), *self.buffers()]
        if self.prediction_strategy and len(known) == len(values) and all(map(agree, known, values)):
            return
        self.prediction_strategy, self._strategy_values = None, [value.detach().clone() for value in values]
        if not is_pointwise(self):
            return
        prior = training_prior_of(self, inputs, options)
        if type(prior.lazy_covariance_matrix) is LazyEvaluatedKernelTensor:
            strategy = prediction_strategy(inputs, prior, self.train_targets, self.likelihood, self._cache)
            self.prediction_strategy = strategy
            self._remember(getattr(strategy, "cache", None))

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        # BoTorch's analytic acquisition functions cast their model, to what it is, at every call.
        probes = (
            own.new_empty(0) for own in (*(self.train_inputs or ()), *self.parameters(), *self.buffers())
        )
        if any(fn(probe) is not probe for probe in probes):
            self.__dict__.update(_cache=None, prediction_strategy=None)
        return super()._apply(fn, *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        # A saved model holds its data, from which the factor is rebuilt, and none of the classes behind it.
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_cache", "_fork", "_strategy_values")
        }

    def _remember(self, cache: Cache | None) -> None:
        self.__dict__["_cache"] = cache

    def _is_conditioned(self) -> bool:
        return not self.training and self._has_data()

    def _store(self, dataset: Dataset) -> None:
        self.__dict__["prediction_strategy"] = None
        super()._store(dataset)

    def _prediction(self, query: Query, batch_shape: torch.Size) -> Prediction:
        prediction = super()._prediction(query, batch_shape)
        prediction.at_training_inputs = self.training
        return prediction

    def _require_training_inputs(self, inputs: Any) -> None:
        known = self.train_inputs
        if known is not None and (
            gpytorch.settings.debug.off() or list(map(id, inputs)) == list(map(id, known))
        ):
            return
        if known is None or not all(map(torch.equal, self._read_queries(inputs)[1], known)):
            raise RuntimeError(
                "You must train on the training inputs! The model is in training mode; to predict, call "
                "model.eval() first."
            )

    def _prior(self, inputs: Inputs, options: dict[str, Any], noisy_points: int = 0) -> Prior:
        """The prior at ``inputs``, of which the first ``noisy_points`` are to be conditioned on."""
        prior = read_prior(
            self, inputs, safe_dtype(self.solve_dtype, inputs[0].device), options, noisy_points
        )
        return self._with_trend(prior, inputs[0])

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        if overrides_prior(self):
            raise UnsupportedPriorError(None)
        train = self.train_inputs or ()
        count = train[0].shape[-2]
        data.common_batch(train[0].shape[:-2], test[0].shape[:-2])
        joint = tuple(concatenate(pair, -2, 2) for pair in zip(train, test, strict=True))
        prior = self._prior(joint, options, count)
        rows = count * (prior.tasks or 1)
        own = prior._replace(
            mean=prior.mean[..., rows:],
            points=prior.points_of(test[0]) if prior.direct else prior.points[..., rows:, :],
            features=None if prior.features is None else prior.features[..., rows:, :].to(prior.points.dtype),
        )
        return own, self._posterior(prior, forked)

    def _flat_targets(self, tasks: int | None) -> Tensor:
        targets, x = self.train_targets, (self.train_inputs or ())[0]
        if tasks != task_count(self.likelihood):
            raise TypeError(
                "A multitask prior and a MultitaskGaussianLikelihood of as many tasks go together."
            )
        if targets.dim() < (2 if tasks else 1) or targets.shape[-2 if tasks else -1] != x.shape[-2]:
            data.as_targets(targets, x, tasks=tasks)
        return targets.flatten(-2) if tasks else targets

    def _posterior_under(
        self, covariance: Covariance, options: dict[str, Any], forked: bool
    ) -> StoredPosterior:
        """The posterior for queries whose prior was made apart from that of the training data."""
        return self._posterior(self._training_prior(options)._replace(covariance=covariance), forked)

    def _posterior(self, prior: Prior, forked: bool = True) -> StoredPosterior:
        """Condition on the training data a prior whose first rows are at the training inputs."""
        train, fork = self.train_inputs or (), self._fork if forked else None
        targets = self._flat_targets(prior.tasks)
        rows = targets.shape[-1]
        noise = self._training_noise(prior.tasks)
        if prior.direct:
            slack = Slack(noise=Slack.of(noise.dtype))
            own = unexpand(train[0], 2)
            points = prior.points if own.shape == prior.points.shape else prior.points_of(own)
        else:
            slack = Slack(0.0 if prior.exact_points else Slack.of(prior.mean.dtype), Slack.of(noise.dtype))
            own_batch = broadcast(*(unexpand(x, 2).shape[:-2] for x in train))
            points = without_repeats(prior.points[..., :rows, :], own_batch, 2, slack.points)
            fork = fork and fork._replace(constant_inputs=False)
        residual = targets.to(points.dtype) - leading(unexpand(prior.mean, 1), -1, rows)
        observations = Observations(points, noise.to(points.dtype, copy=True), residual)
        if fork is not None and prior.tasks:
            fork = fork._replace(rows=fork.rows * prior.tasks)
        observed = observed_rows(targets)
        try:
            posterior = condition(prior.covariance, observations, self._cache, slack, fork, observed)
        except ValueError:
            # The targets may have gaps, and the call be outside the policy that skips them.
            data.as_targets(self.train_targets, train[0], tasks=task_count(self.likelihood))
            raise
        self._remember(posterior.cache)
        if prior.features is None:
            return posterior
        own_batch = unexpand(train[0], 2).shape[:-2]
        features = without_repeats(prior.features[..., :rows, :], own_batch, 2, Slack.of(prior.mean.dtype))
        features = features if observed is None else features[..., observed, :]
        return TrendPosterior(posterior, features.to(points.dtype), prior.feature_names)

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        return self._posterior(self._training_prior(options), forked=False)

    def _training_prior(self, options: dict[str, Any]) -> Prior:
        inputs = tuple(self.train_inputs or ())
        return self._prior(inputs, options, inputs[0].shape[-2])

    @torch.no_grad()
    def _factorize(self, options: dict[str, Any]) -> None:
        """Bring the factor up to date with the data and the hyperparameters."""
        if self._has_data():
            try:
                self._posterior(self._training_prior(options))
            except UnsupportedPriorError:
                self._remember(None)
