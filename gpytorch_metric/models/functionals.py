"""The part of ``ExactGP`` that observes and predicts gradients and averages, on the factor of the values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..compute.batches import concatenate, unexpand
from ..inference.functionals import SLOPE, FunctionalCovariance, Functionals, Terms
from ..inference.gpytorch_internals import overrides_prior
from ..inference.noise import check_new_noise, per_point_noise
from ..inputs import Average, Gradient, data
from ..inputs.data import Inputs
from ..inputs.pairs import paired_vectors
from ..kernels.invariant import InvariantKernel
from ..predictions.distribution import Prediction
from ..solvers.dense.posterior import DenseCache
from ..special.followed import require_followed
from ..special.jets import Tangents
from ..special.tangent_frames import Frame
from . import checkpoints
from .base import Query
from .dataset import Dataset
from .kind_noises import KIND_LIKELIHOODS, KindNoises
from .likelihoods import task_count
from .measurements import average_data, frame_at, gradient_data
from .priors import Prior, Rows, Tangent, UnsupportedPriorError
from .transaction import lock_of

_INDIRECT = (
    "Gradients and averages need a model with one output, whose forward calls one pointwise kernel on x as "
    "it is. Put a transform of the points in an ExtrinsicKernel, and add or multiply kernels, not matrices."
)


class FunctionalGP(KindNoises):
    """A row of ``train_inputs`` and ``train_targets`` is a value, one slope of a gradient or an average."""

    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The prior in training mode; in evaluation mode, the posterior of the latent function.

        :param inputs: Points ``(..., m, D)``, one argument for each input of ``forward``; or a ``Gradient``
            or an ``Average``.
        :param options: Further arguments of ``forward``.
        :return: A distribution of event shape ``(m,)``; ``(m, tasks)``; or ``(m, D)`` for vectors.
        :raises RuntimeError: In training mode, for other points than the training inputs.
        """
        if len(inputs) != 1 or not isinstance(inputs[0], (Gradient, Average)):
            return super().__call__(*inputs, **options)
        return self._predict_functional(inputs[0], options)

    def _predict_functional(self, functional: Gradient | Average, options: dict[str, Any]) -> Prediction:
        with lock_of(self):
            if isinstance(functional, Gradient):
                (given,), (x,) = self._read_queries((functional.x,))
                prior, rows, asked = self._gradient_prior(x, options)
            else:
                given, weights = self._read_average(functional)
                (x,) = data.like_inputs((given,), self._known_inputs() or (given,))
                rows, asked = Functionals.averages(x, weights)
                prior = self._measured(rows, asked, options)
            if self.training and gpytorch.settings.prior_mode.off():
                self._require_training_inputs((rows,))
            conditioned = self._is_conditioned() and gpytorch.settings.prior_mode.off()
            query = self._answer(prior, given, x, options, conditioned, True)
            batches = [own.shape[:-2] for own in (rows, *(self.train_inputs or ()))] if conditioned else []
            prediction = self._prediction(query, data.common_batch(*batches), asked)
        # No one point stands for an average in a noise function.
        prediction.inputs = (x.clone(),) if isinstance(functional, Gradient) else None
        return prediction

    def _direct_prior(self, x: Tensor, options: dict[str, Any]) -> Prior:
        if task_count(self.likelihood) or self._input_count() not in (None, 1) or overrides_prior(self):
            raise TypeError(_INDIRECT)
        tracking = torch.is_grad_enabled()
        try:
            # Derivatives in the points may take autograd, which cannot use what inference mode has made.
            with torch.inference_mode(False), torch.set_grad_enabled(tracking):
                prior = self._prior((x.view_as(x),), options)
        except UnsupportedPriorError:
            raise TypeError(_INDIRECT) from None
        if not prior.direct:
            raise TypeError(_INDIRECT)
        return prior

    def _measured(
        self, x: Tensor, functionals: Functionals, options: dict[str, Any], is_training: bool = False
    ) -> Prior:
        """The prior of what some rows measure, with a covariance that knows the training rows too."""

        def levels(points: Tensor) -> Tensor:
            return _levels(plain if points is x else self._direct_prior(points, options))

        x = unexpand(x, 2)
        plain = self._direct_prior(x, options)
        if self.train_functionals is not None and not is_training:
            functionals = functionals.after(self.train_functionals)
        measured, seen = functionals.of(levels, x), functionals.on_columns(plain.columns)
        return plain._replace(
            mean=measured[..., 0],
            covariance=FunctionalCovariance(plain.covariance, seen.terms, plain.points.dtype),
            points=seen.sites(plain.points),
            direct=False,
            exact_points=True,
            features=None if plain.features is None else measured[..., 1:],
        )

    def _gradient_prior(self, x: Tensor, options: dict[str, Any]) -> tuple[Prior, Tensor, Functionals]:
        """The prior of the gradient's components, and their rows."""
        frame = self._gradient_frame(x, x, options)
        rows, slopes = Functionals.slopes(x, frame.velocities)
        components = self._measured(rows, slopes, options)
        _require_slopes(components)
        return components._replace(tangent=Tangent(frame, components)), rows, slopes

    @torch.no_grad()
    def _require_followed(self, plain: Prior, moving: Tangents, options: dict[str, Any]) -> None:
        """Refuse functions of the user's whose slopes autograd would take for zero."""
        require_followed(lambda x: _levels(self._direct_prior(x, options)), moving, "the mean or its trend")
        if any(isinstance(part, InvariantKernel) and part.matrices is None for part in self.modules()):
            seen = moving if plain.columns is None else moving.columns(plain.columns)
            seen = Tangents(*(own.to(plain.points.dtype) for own in seen))
            require_followed(plain.covariance.prepare, seen, "each symmetry of an InvariantKernel")

    def _gradient_frame(self, given: Tensor, own: Tensor, options: dict[str, Any]) -> Frame:
        """The frames at the ``given`` points, which are ``own`` in the model's float type."""
        plain = self._direct_prior(own, options)
        frame = frame_at(plain.covariance, plain.columns, given)
        points, velocities = torch.broadcast_tensors(own.unsqueeze(-2), frame.velocities.to(own.dtype))
        self._require_followed(plain, Tangents(points, velocities), options)
        return frame

    def _read_average(self, average: Average) -> tuple[Tensor, Tensor]:
        return average.read(lambda x: self.read_points(x)[0])

    def _answer(
        self,
        prior: Prior,
        given: Tensor,
        own: Tensor,
        options: dict[str, Any],
        conditioned: bool,
        forked: bool,
    ) -> Query:
        posterior = self._posterior_under(prior.covariance, options, forked) if conditioned else None
        return Query(prior, posterior, self._result_dtype(given, own, prior))

    def _ask(
        self, given: Inputs, test: Inputs, options: dict[str, Any], conditioned: bool, forked: bool
    ) -> Query:
        if self.train_functionals is None:
            return super()._ask(given, test, options, conditioned, forked)
        # Only a call forks, and one in training mode is on the training rows.
        if self.training and forked and test[0].shape[-2] == self.train_targets.shape[-1]:
            prior = self._training_prior(options)
        else:
            prior = self._measured(test[0], Functionals.values(test[0]), options)
        return self._answer(prior, given[0], test[0], options, conditioned, forked)

    def _training_prior(self, options: dict[str, Any]) -> Prior:
        if self.train_functionals is None:
            return super()._training_prior(options)
        return self._measured((self.train_inputs or ())[0], self.train_functionals, options, is_training=True)

    def training_rows(self) -> Rows | None:
        dataset = self._dataset()
        if dataset is None or not (
            dataset.functionals or any(hasattr(self, name) for name in KIND_LIKELIHOODS)
        ):
            return super().training_rows()
        held = dataset.measures()
        prior = partial(self._training_prior, {})
        return Rows(
            self.train_targets,
            prior,
            lambda: prior().covariance,
            partial(self._training_noise, None),
            slopes=None if dataset.functionals is None else held.kinds == SLOPE,
            noises=self._noise_groups(held),
        )

    def _read_observations(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        if isinstance(x, Gradient):
            points, y, noise = paired_vectors(x.x, self._in_output_order(x.x, y, True), noise)
            (points,) = self.read_points(points)
            (own,) = data.like_inputs((points,), self._known_inputs() or (points,))
            held = self.train_functionals
            earlier = None if held is None else self.train_targets.masked_select(held.kinds == SLOPE)
            new = gradient_data(points, self._gradient_frame(points, own, {}), y, noise, earlier)
        elif isinstance(x, Average):
            new = average_data(*self._read_average(x), y, noise)
        else:
            return super()._read_observations(x, y, noise, batch_of_one)
        new = new if new.size else new.select(slice(0))
        if per_point_noise(self.likelihood) is not None:
            check_new_noise(self.likelihood, new.noise)
        elif new.noise is not None and new.size:
            return new._replace(noise=None, functionals=new.measures()._replace(noise=new.noise.double()))
        elif isinstance(x, Average) and hasattr(self.likelihood, "function"):
            raise ValueError("This model's noise is a function of one point. Pass noise= for an Average.")
        return new

    def _dataset(self) -> Dataset | None:
        dataset = super()._dataset()
        if dataset is None or self.train_functionals is None:
            return dataset
        return dataset._replace(functionals=self.train_functionals)

    def _store(self, dataset: Dataset) -> None:
        if dataset.functionals is not None:
            self._extend_noise(dataset)
        if (dataset.functionals is None) != (self.train_functionals is None):
            self._remember(_relaid(self._cache, wide=dataset.functionals is not None))
        if dataset.functionals is not self.train_functionals:
            self.__dict__["train_functionals"] = dataset.functionals
        super()._store(dataset)

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
            super()._apply(fn, *arguments, **options)
            if self.train_functionals is not None:
                self.train_functionals = self.train_functionals.mapped(lambda own: own.to(self.data_device()))
        return self

    def _saved_state(self) -> dict[str, Any]:
        if self.train_functionals is None:
            return super()._saved_state()
        held = self.train_functionals.mapped(checkpoints.stored)
        return {**super()._saved_state(), "functionals": {**held._asdict(), "terms": held.terms._asdict()}}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        self.train_functionals = None
        super()._load_state(state, device)
        if saved := state.get("functionals"):
            held = Functionals(**{**saved, "terms": Terms(**saved["terms"])})
            self.train_functionals = held.mapped(lambda own: own.to(device, copy=True))


def _levels(prior: Prior) -> Tensor:
    """The mean, and any features of a trend, as columns."""
    mean = prior.mean.unsqueeze(-1).to(prior.points.dtype)
    return mean if prior.features is None else concatenate((mean, prior.features.to(mean.dtype)), -1, 2)


@torch.no_grad()
def _require_slopes(prior: Prior) -> None:
    """Refuse a kernel without derivatives now, and not when a lazy result is first read."""
    prior.covariance.variance(prior.covariance.prepare(prior.points[..., -1:, :]))


def _relaid(cache: Any, wide: bool) -> DenseCache | None:
    """The same factor of values, whose sites gain or lose their zero velocity and kind."""
    if not isinstance(cache, DenseCache):
        return None

    def relaid(rows: Tensor) -> Tensor:
        width = rows.shape[-1]
        return torch.nn.functional.pad(rows, (0, width + 1)) if wide else rows[..., : width // 2].contiguous()

    solution = cache.solution
    observations = solution.observations._replace(sites=relaid(solution.observations.sites))
    return DenseCache(
        replace(solution, observations=observations, prepared_points=relaid(solution.prepared_points))
    )
