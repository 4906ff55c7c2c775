"""The part of ``ExactGP`` that turns ``forward`` and the training data into a posterior."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from torch import Tensor

from ..compute.batches import broadcast, concatenate, unexpand
from ..compute.precision import safe_dtype
from ..inference.distribution import exact_normal
from ..inference.gpytorch_internals import task_noise
from ..inference.moments import Moments, PosteriorMoments, PriorMoments
from ..inference.noise import per_point_noise, training_noise
from ..inference.posterior import Cache, Fork, Posterior, without_repeats
from ..inference.solution import Observations, Slack, leading
from ..inputs import data
from ..inputs.data import Inputs
from ..inputs.missing import observed_rows
from .dataset import Dataset
from .priors import Prior, UnsupportedPriorError, read_prior


class ConditionedGP(gpytorch.models.ExactGP):
    """Exact priors and posteriors, from a cache that is checked by value at every call."""

    train_inputs: Inputs | None
    train_targets: Tensor
    # Defaults on the class serve subclasses that call GPyTorch's constructor directly, as BoTorch's do.
    solve_dtype = torch.float64
    _cache: Cache | None = None
    _fork: Fork | None = None
    _columns: list[str] | None = None

    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The prior in training mode; in evaluation mode, the posterior of the latent function."""
        given, test = self._test_inputs(inputs)
        if self.training:
            self._require_training_inputs(test)
            # Training changes the hyperparameters, and needs the factor's memory.
            self._remember(None)
        conditioned = self._has_data() and not self.training and gpytorch.settings.prior_mode.off()
        try:
            mean, moments, prior = (self._predict if conditioned else self._prior_moments)(test, options)
        except UnsupportedPriorError as unsupported:
            return super().__call__(*test, **options) if conditioned else unsupported.prior

        batches = [x.shape[:-2] for x in (*test, *(self.train_inputs or ()))] if conditioned else []
        distribution = exact_normal(
            mean, moments, broadcast(*batches), self._output_dtype(given), prior.tasks
        )
        distribution.inputs, distribution.at_training_inputs = test, self.training
        return distribution

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        self._remember(None)
        return super()._apply(fn, *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        # A saved model holds its data, from which the factor is rebuilt, and none of the classes behind it.
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("_cache", "_fork")
        }

    def _remember(self, cache: Cache | None) -> None:
        self.__dict__["_cache"] = cache

    def _has_data(self) -> bool:
        return self.train_inputs is not None and self.train_inputs[0].shape[-2] > 0

    def _dataset(self) -> Dataset | None:
        if self.train_inputs is None:
            return None
        noise = per_point_noise(self.likelihood)
        return Dataset(tuple(self.train_inputs), self.train_targets, noise, task_count(self.likelihood))

    def _store(self, dataset: Dataset) -> None:
        self.__dict__.update(train_inputs=dataset.inputs, prediction_strategy=None)
        self.train_targets = dataset.targets
        if dataset.noise is not None:
            self.likelihood.noise_covar.noise = dataset.noise

    def _device(self) -> torch.device | None:
        tensors = self.train_inputs or self.parameters()
        return next((tensor.device for tensor in tensors), None)

    def _test_inputs(self, inputs: Any) -> tuple[Inputs, Inputs]:
        """The inputs as they were given, and in the float types of the training inputs."""
        given = data.as_inputs(inputs, self.train_inputs, self._device(), self._columns)
        return given, given if self.train_inputs is None else data.like_inputs(given, self.train_inputs)

    def _own_inputs(self, inputs: Any) -> Any:
        """Points as ``model(x)`` takes them, for a subclass whose users give others."""
        return inputs

    def _user_outputs(self, mean: Tensor, variance: Tensor | None = None) -> tuple[Tensor, Any]:
        """Values and variances of ``model(x)``, in the units of the targets that the user gave."""
        return mean, variance

    def _output_dtype(self, given: Inputs) -> torch.dtype:
        if given[0].is_floating_point():
            return given[0].dtype
        tensors = self.parameters() if self.train_inputs is None else [self.train_targets]
        return next((tensor.dtype for tensor in tensors), self.solve_dtype)

    def _require_training_inputs(self, inputs: Inputs) -> None:
        known = self.train_inputs
        if known is None or (
            gpytorch.settings.debug.on()
            and not all(x is old or x.equal(old) for x, old in zip(inputs, known, strict=True))
        ):
            raise RuntimeError(
                "You must train on the training inputs! The model is in training mode; to predict, call "
                "model.eval() first."
            )

    def _prior(self, inputs: Inputs, options: dict[str, Any], noisy_points: int = 0) -> Prior:
        """The prior at ``inputs``, of which the first ``noisy_points`` are to be conditioned on."""
        return read_prior(self, inputs, safe_dtype(self.solve_dtype, inputs[0].device), options, noisy_points)

    def _prior_moments(self, inputs: Inputs, options: dict[str, Any]) -> tuple[Tensor, Moments, Prior]:
        prior = self._prior(inputs, options)
        return prior.mean, PriorMoments(prior.covariance, prior.covariance.prepare(prior.points)), prior

    def _at_test_points(self, test: Inputs, options: dict[str, Any]) -> tuple[Prior, Tensor, Tensor]:
        """The prior at the training inputs and then ``test``; the latter's prepared points and prior mean."""
        train = self.train_inputs or ()
        count = train[0].shape[-2]
        data.common_batch(train[0].shape[:-2], test[0].shape[:-2])
        joint = tuple(concatenate(pair, -2, 2) for pair in zip(train, test, strict=True))
        prior = self._prior(joint, options, count)
        rows = count * (prior.tasks or 1)
        points = prior.points_of(test[0]) if prior.direct else prior.points[..., rows:, :]
        return prior, prior.covariance.prepare(points), prior.mean[..., rows:]

    def _predict(self, test: Inputs, options: dict[str, Any]) -> tuple[Tensor, Moments, Prior]:
        prior, points, mean = self._at_test_points(test, options)
        posterior = self._posterior(prior)
        moments = PosteriorMoments(
            posterior, PriorMoments(prior.covariance, points), points, posterior.cross_covariances
        )
        return mean + moments.mean(), moments, prior

    def _flat_targets(self, tasks: int | None) -> Tensor:
        targets, x = self.train_targets, (self.train_inputs or ())[0]
        if tasks != task_count(self.likelihood):
            raise TypeError(
                "A multitask prior and a MultitaskGaussianLikelihood of as many tasks go together."
            )
        if targets.dim() < (2 if tasks else 1) or targets.shape[-2 if tasks else -1] != x.shape[-2]:
            data.as_targets(targets, x, tasks=tasks)
        return targets.flatten(-2) if tasks else targets

    def _posterior(self, prior: Prior, forked: bool = True) -> Posterior:
        """Condition on the training data a prior whose first rows are at the training inputs."""
        train, fork = self.train_inputs or (), self._fork if forked else None
        targets = self._flat_targets(prior.tasks)
        rows = targets.shape[-1]
        if prior.tasks is None:
            noise = training_noise(self.likelihood, train)
        else:
            noise = task_noise(self.likelihood).diagonal(dim1=-2, dim2=-1).tile(rows // prior.tasks)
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
        posterior = Posterior(
            prior.covariance, observations, self._cache, slack, fork, observed_rows(targets)
        )
        self._remember(posterior.cache)
        return posterior

    def _training_prior(self, options: dict[str, Any]) -> Prior:
        inputs = tuple(self.train_inputs or ())
        return self._prior(inputs, options, inputs[0].shape[-2])

    @torch.no_grad()
    def _factorize(self, options: dict[str, Any]) -> None:
        """Bring the factor up to date with the data and the hyperparameters."""
        if self._has_data():
            try:
                self._posterior(self._training_prior(options)).check()
            except UnsupportedPriorError:
                self._remember(None)


def task_count(likelihood: Any) -> int | None:
    """The number of outputs at each point, where the likelihood is a multitask one."""
    return likelihood.num_tasks if isinstance(likelihood, MultitaskGaussianLikelihood) else None
