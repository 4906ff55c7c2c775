"""A drop-in ``ExactGP`` that is exact at every size and takes new observations in O(n^2)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, MultitaskGaussianLikelihood
from torch import Tensor

from ..inference.distribution import ExactCovariance, ExactNormal
from ..inference.module_copies import independent_copy
from ..inference.moments import Moments, PosteriorMoments, PriorMoments
from ..inference.noise import check_new_noise, training_noise
from ..inference.posterior import Cache, Fork, Posterior, next_fork, without_repeats
from ..inference.solution import Observations, Slack, leading
from ..linalg.batches import broadcast, concatenate, fits_in, unexpand
from . import data
from .data import Inputs
from .priors import Prior, UnsupportedPriorError, read_prior
from .stock_path import cholesky_only, with_exact_density


class ExactGP(gpytorch.models.ExactGP):
    """Subclass this in place of ``gpytorch.models.ExactGP``; ``forward`` and training stay as they are.

    :param train_x: Inputs ``(..., n, D)``, a tuple of such tensors, or ``None`` for a model without data.
    :param train_y: Targets ``(..., n)``.
    :param likelihood: A Gaussian likelihood.
    :param solve_dtype: The precision of the kernel and the solves, whatever the model's own.
    """

    train_inputs: Inputs | None
    train_targets: Tensor
    # Defaults on the class keep models loadable that were saved without these attributes.
    solve_dtype = torch.float64
    _cache: Cache | None = None
    _fork: Fork | None = None

    def __init__(
        self,
        train_inputs: Any = None,
        train_targets: Any = None,
        likelihood: Any = None,
        *,
        solve_dtype: torch.dtype = torch.float64,
        **aliases: Any,
    ) -> None:
        train_inputs, train_targets = (
            aliases.pop("train_x", train_inputs),
            aliases.pop("train_y", train_targets),
        )
        if solve_dtype not in (torch.float32, torch.float64):
            raise ValueError(f"solve_dtype must be torch.float64 or torch.float32, not {solve_dtype!r}.")
        if (train_inputs is None) != (train_targets is None):
            raise ValueError("Pass both inputs and targets, or None for both to start without data.")
        if train_inputs is not None:
            train_inputs = data.as_inputs(data.separate_inputs(train_inputs, None), None, None)
            train_targets = data.as_targets(train_targets, train_inputs[0], tasks=_tasks(likelihood))
        super().__init__(train_inputs, train_targets, likelihood, **aliases)
        self.solve_dtype = solve_dtype

    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The prior in training mode; in evaluation mode, the posterior of the latent function."""
        given = data.as_inputs(inputs, self.train_inputs, self._device())
        test = given if self.train_inputs is None else data.like_inputs(given, self.train_inputs)
        if self.training:
            self._require_training_inputs(test)
            # Training changes the hyperparameters, and needs the factor's memory.
            self._remember(None)
        has_data = self.train_inputs is not None and self.train_inputs[0].shape[-2] > 0
        conditioned = has_data and not self.training and gpytorch.settings.prior_mode.off()
        try:
            mean, moments = (
                self._predict(test, options) if conditioned else self._prior_moments(test, options)
            )
        except UnsupportedPriorError as unsupported:
            return with_exact_density(
                self._stock_prediction(test, options) if conditioned else unsupported.prior
            )

        dtype = given[0].dtype if given[0].is_floating_point() else self._target_dtype()
        batches = [x.shape[:-2] for x in (*test, *(self.train_inputs or ()))] if conditioned else []
        shape = broadcast(mean.shape[:-1], moments.shape[:-1], *batches) + mean.shape[-1:]
        distribution = ExactNormal(mean.to(dtype).expand(shape), ExactCovariance(moments, shape, dtype))
        distribution.inputs, distribution.at_training_inputs = test, self.training
        return distribution

    def observe(self, x: Any, y: Any, noise: Any = None, **options: Any) -> Self:
        """Add observations in place, in O(n^2) each. They are kept as data, without their graph.

        :param x: One point, or points ``(..., m, D)``.
        :param y: Their targets.
        :param noise: Their noise variances, if and only if the model has one for each point.
        :param options: Further arguments of ``forward``.
        """
        inputs, targets, noise = self._new_data(x, y, noise)
        if self.train_inputs is not None:
            event = 2 if _tasks(self.likelihood) else 1
            own = broadcast(self.train_inputs[0].shape[:-2], self.train_targets.shape[:-event])
            if not fits_in(data.common_batch(inputs[0].shape[:-2], targets.shape[:-event]), own):
                raise ValueError(
                    f"x of shape {tuple(inputs[0].shape)} and y of shape {tuple(targets.shape)} would add "
                    f"batches to a model of batch shape {tuple(own)}. For that, use get_fantasy_model."
                )
        with self._all_or_nothing():
            detached = tuple(tensor.detach() for tensor in inputs)
            self._append(detached, targets.detach(), None if noise is None else noise.detach(), options)
        return self

    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None, **options: Any) -> Self:
        """A new model with more observations, which shares this one's factor and leaves it unchanged.

        Batch dimensions in front of the model's make a batch of models. Gradients reach the arguments.
        """
        inputs, targets, noise = self._new_data(inputs, targets, noise)
        if self._cache is None and self.train_inputs is not None:
            self._factorize(options)
        model = independent_copy(
            self, shared=(self._cache, self._fork, self.train_inputs, self.train_targets)
        )
        if self._cache is not None and self.train_inputs is not None:
            constant = not any(x.requires_grad for x in self.train_inputs)
            model._fork = next_fork(self._fork, self._cache.solution, inputs, noise, constant)
        model._append(inputs, targets, noise, options)
        if self._cache is not None and model._cache is not None and model._cache.solution.from_scratch:
            # Our factor was out of date. Without it, the next fantasy renews it for all its siblings.
            self._remember(self._cache if model._cache.solution is self._cache.solution else None)
        return model

    def set_train_data(
        self, inputs: Any = None, targets: Any = None, strict: bool = True, noise: Any = None
    ) -> None:
        """Replace the inputs, the targets or both, and with ``noise`` the per-point noise variances."""
        if inputs is not None:
            count = None if self.train_inputs is None else len(self.train_inputs)
            given = data.separate_inputs(inputs, count if strict else None)
            inputs = data.as_inputs(given, self.train_inputs if strict else None, self._device())
            self._check_new_points(inputs)
        rows = inputs or self.train_inputs
        if targets is not None and rows is not None:
            targets = data.as_targets(targets, rows[0], tasks=_tasks(self.likelihood))
        if noise is not None and rows is not None:
            noise = data.as_noise(noise, rows[0])
            check_new_noise(self.likelihood, noise)
        super().set_train_data(inputs, targets, strict)
        if noise is not None:
            self.likelihood.noise_covar.noise = noise
        if inputs is not None:
            self._fork = None

    def _check_new_points(self, inputs: Inputs) -> None:
        """Refuse inputs that are not points of the kernel's space, where the model can know that early."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        self._remember(None)
        return super()._apply(fn, *arguments, **options)

    def _remember(self, cache: Cache | None) -> None:
        self.__dict__["_cache"] = cache

    def _device(self) -> torch.device | None:
        tensors = self.train_inputs or self.parameters()
        return next((tensor.device for tensor in tensors), None)

    def _target_dtype(self) -> torch.dtype:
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

    def _prior(self, inputs: Inputs, options: dict[str, Any]) -> Prior:
        return read_prior(self, inputs, self.solve_dtype, options)

    def _prior_moments(self, inputs: Inputs, options: dict[str, Any]) -> tuple[Tensor, Moments]:
        prior = self._prior(inputs, options)
        return prior.mean, PriorMoments(prior.covariance, prior.covariance.prepare(prior.points))

    def _predict(self, test: Inputs, options: dict[str, Any]) -> tuple[Tensor, Moments]:
        train = self.train_inputs or ()
        count = train[0].shape[-2]
        data.common_batch(train[0].shape[:-2], test[0].shape[:-2])
        prior = self._prior(
            tuple(concatenate(pair, -2, 2) for pair in zip(train, test, strict=True)), options
        )
        points = prior.covariance.prepare(
            prior.points_of(test[0]) if prior.direct else prior.points[..., count:, :]
        )
        posterior = self._posterior(prior)
        moments = PosteriorMoments(
            posterior, PriorMoments(prior.covariance, points), points, posterior.cross_covariances
        )
        return prior.mean[..., count:] + moments.mean(), moments

    def _posterior(self, prior: Prior) -> Posterior:
        """Condition on the training data a prior whose first rows are at the training inputs."""
        train, fork = self.train_inputs or (), self._fork
        count = train[0].shape[-2]
        if self.train_targets.shape[-1] != count:
            data.as_targets(self.train_targets, train[0])
        noise = training_noise(self.likelihood, train)
        if prior.direct:
            slack = Slack(noise=Slack.of(noise.dtype))
            own = unexpand(train[0], 2)
            points = prior.points if own.shape == prior.points.shape else prior.points_of(own)
        else:
            slack = Slack(
                0.0 if prior.covariance.stored else Slack.of(prior.mean.dtype), Slack.of(noise.dtype)
            )
            own_batch = broadcast(*(unexpand(x, 2).shape[:-2] for x in train))
            points = without_repeats(prior.points[..., :count, :], own_batch, 2, slack.points)
            fork = fork and fork._replace(constant_inputs=False)
        residual = self.train_targets.to(points.dtype) - leading(unexpand(prior.mean, 1), -1, count)
        observations = Observations(points, noise.to(points.dtype, copy=True), residual)
        posterior = Posterior(prior.covariance, observations, self._cache, slack, fork)
        self._remember(posterior.cache)
        return posterior

    @torch.no_grad()
    def _factorize(self, options: dict[str, Any]) -> None:
        """Bring the factor up to date with the data and the hyperparameters."""
        if self.train_inputs is not None and self.train_inputs[0].shape[-2]:
            try:
                self._posterior(self._prior(self.train_inputs, options)).check()
            except UnsupportedPriorError:
                self._remember(None)

    def _stock_prediction(self, test: Inputs, options: dict[str, Any]) -> MultivariateNormal:
        if not _tasks(self.likelihood):
            return super().__call__(*test, **options)
        # GPyTorch's cache would outlive a change of hyperparameters.
        self.prediction_strategy = None
        with cholesky_only():
            return super().__call__(*test, **options)

    def _new_data(self, x: Any, y: Any, noise: Any) -> tuple[Inputs, Tensor, Tensor | None]:
        known = self.train_inputs
        given = data.separate_inputs(x, None if known is None else len(known))
        inputs = data.as_inputs(given, known, self._device())
        if known is None and inputs[0].shape[-1] == 1 and data.is_one_number(y):
            inputs = tuple(column.mT for column in inputs)
        targets = data.as_targets(y, inputs[0], tasks=_tasks(self.likelihood))
        noise = None if noise is None else data.as_noise(noise, inputs[0])
        check_new_noise(self.likelihood, noise)
        return inputs, targets, noise

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        per_point = isinstance(self.likelihood, FixedNoiseGaussianLikelihood)
        state, noise = dict(vars(self)), self.likelihood.noise_covar.noise if per_point else None
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(state)
            if per_point:
                self.likelihood.noise_covar.noise = noise
            raise

    def _append(self, inputs: Inputs, targets: Tensor, noise: Tensor | None, options: dict[str, Any]) -> None:
        event = 2 if _tasks(self.likelihood) else 1
        known = self.train_inputs or tuple(x[..., :0, :] for x in inputs)
        old_targets = targets.narrow(-event, 0, 0) if self.train_inputs is None else self.train_targets
        batch_shape = data.common_batch(
            *(x.shape[:-2] for x in (*known, *inputs)), old_targets.shape[:-event], targets.shape[:-event]
        )
        inputs = data.like_inputs(inputs, known)
        joined = (concatenate((unexpand(old, 2), new), -2, 2) for old, new in zip(known, inputs, strict=True))
        self.train_inputs = tuple(x.expand(*batch_shape, -1, -1) if batch_shape else x for x in joined)
        all_targets = concatenate((old_targets, targets.to(old_targets.dtype)), -event, event)
        self.train_targets = all_targets.expand(*batch_shape, *all_targets.shape[-event:])
        if noise is not None:
            holder = self.likelihood.noise_covar
            holder.noise = concatenate((holder.noise, noise.to(holder.noise.dtype)), -1, 1)
        self.prediction_strategy = None
        try:
            self._factorize(options)
        except ValueError:
            # Name the row among the new points, not among all of them.
            self._prior_moments(inputs, options)
            raise


def _tasks(likelihood: Any) -> int | None:
    return likelihood.num_tasks if isinstance(likelihood, MultitaskGaussianLikelihood) else None
