"""What all models share: how they read points, answer a call, take observations and are saved."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ..compute.batches import broadcast, unexpand
from ..inference.module_copies import independent_copy
from ..inference.moments import Moments
from ..inference.protocols import Posterior
from ..inputs import data, paired
from ..inputs.columns import in_output_order
from ..inputs.containers import device_of
from ..inputs.data import Inputs
from ..inputs.labels import axes_of
from ..inputs.pairs import axes_of_points, paired_vectors, row_labels
from ..predictions.distribution import ExactCovariance, ExactNormal, Prediction, exact_normal
from ..predictions.tangent import tangent_normal
from . import checkpoints
from .dataset import Dataset
from .likelihoods import NoiseFunction, task_count
from .means import Trend
from .priors import Prior
from .transaction import change_hyperparameters, lock_of

# Results keep the type of the queries unless it would round the mean by this share of the prior's spread.
_RESULT_ROUNDING = 1e-3


class Query(NamedTuple):
    """A model at some points."""

    #: The prior at those points.
    prior: Prior
    #: ``None`` where the model has no data, or is asked for its prior.
    posterior: Posterior | None
    #: That of the results.
    dtype: torch.dtype

    def moments(self) -> tuple[Tensor, Moments]:
        """The mean and the second moments."""
        if self.posterior is None:
            return self.prior.mean, self.prior.moments()
        moments = self.posterior.moments(self.prior.sites)
        return self.prior.mean + moments.mean(), moments


def _moments_along(components: Prior, posterior: Posterior | None, weights: Tensor) -> Moments:
    """Those of weighted sums of tangent vectors' ``components``."""
    prior = components.combined(weights)
    return prior.moments() if posterior is None else posterior.moments(prior.sites)


class Model(gpytorch.models.GP):
    """The base of every model. A family says how it is conditioned, and what it keeps of its data."""

    #: What checkpoints call the family.
    checkpoint_kind: ClassVar[str]
    likelihood: Likelihood
    # Defaults on the class serve subclasses that call GPyTorch's constructor directly, as BoTorch's do.
    solve_dtype = torch.float64
    _columns: list[str] | None = None
    #: The same for targets with several outputs, or for gradients.
    _target_columns: list[str] | None = None

    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The posterior of the latent function, or its prior under ``gpytorch.settings.prior_mode``.

        :param inputs: Points ``(..., m, D)``; one argument for each input of ``forward``.
        :param options: Further arguments of ``forward``.
        :return: A distribution of event shape ``(m,)``, or ``(m, tasks)``.
        :raises ValueError: For a point off its space, one that is not finite, or a wrong width.
        """
        with lock_of(self):
            given, test = self._read_queries(inputs)
            conditioned = self._is_conditioned() and gpytorch.settings.prior_mode.off()
            on_grid = self._is_grid(inputs)
            query, known = self._ask(given, test, options, conditioned, True), self._known_inputs() or ()
            whole_grid = self._whole_grid(given[0], test[0], options, query) if on_grid else None
        batch_shape = broadcast(*(x.shape[:-2] for x in (*test, *known))) if conditioned else torch.Size()
        prediction = self._prediction(query, batch_shape)
        if whole_grid and isinstance(prediction, ExactNormal):
            prediction.lazy_covariance_matrix.whole_grid = whole_grid
        prediction.axes = axes_of_points(inputs[0])
        # A noise function reads the points later, when the caller may have reused their memory.
        kept = isinstance(self.likelihood, NoiseFunction)
        prediction.inputs = tuple(x.clone() for x in test) if kept else test
        return prediction

    def query_at(self, *inputs: Any, conditioned: bool = True, **options: Any) -> Query:
        """What a call rests on, in any mode. Features of models build on this, and on ``read_points``.

        :param inputs: Points, as for a call.
        :param conditioned: Whether the posterior is wanted, or the prior alone.
        :param options: Further arguments of ``forward``.
        :meta private:
        """
        with lock_of(self):
            return self._ask(*self._read_queries(inputs), options, conditioned and self._has_data(), False)

    def read_points(self, *inputs: Any) -> Inputs:
        """Points in any container as checked tensors ``(..., m, D)``, with a data frame read by name.

        :param inputs: The points, one entry for each input of ``forward``.
        :meta private:
        """
        self._is_grid(inputs)
        return data.as_inputs(inputs, self._known_inputs(), self.data_device(), self._columns)

    def column_names(self) -> list[str] | None:
        """The names of the points' columns, if the model has met them in a data frame.

        :meta private:
        """
        return self._columns

    def data_device(self) -> torch.device | None:
        """Where the data is, or else the hyperparameters.

        :meta private:
        """
        known = self._known_inputs()
        return known[0].device if known else device_of(self)

    def model_inputs(self, inputs: Any) -> Any:
        """Points as a call takes them, for a subclass whose users give others.

        :param inputs: The points, one entry for each input of ``forward``.
        :meta private:
        """
        return inputs

    def user_outputs(self, mean: Tensor, variance: Tensor | None = None) -> tuple[Tensor, Any]:
        """Values and variances of a call, in the units of the targets that the user gave.

        :param mean: Means or values, as a call gives them.
        :param variance: Their variances, if there are any.
        :meta private:
        """
        return mean, variance

    def checkpoint(self) -> dict[str, Any]:
        """The hyperparameters and the data, for ``torch.save`` and ``torch.load(weights_only=True)``.

        :return: A dictionary of tensors on the CPU, lists and numbers.
        :raises RuntimeError: If a hyperparameter of a ``RecursiveGP`` has changed since it began to stream.
        """
        with lock_of(self):
            state = {**checkpoints.header(self.checkpoint_kind, self), "columns": self._columns}
            state |= {"target_columns": self._target_columns} if self._target_columns else {}
            state |= self._saved_state() | checkpoints.fingerprint(self, self._fingerprint_inputs())
        return checkpoints.sealed(state)

    def load_checkpoint(self, state: Mapping[str, Any]) -> Self:
        """Take over a ``checkpoint`` of a model that was built alike, whatever data this one holds.

        :param state: The checkpoint, on any device. The model keeps its own, and takes its float type.
        :return: This model.
        :raises ValueError: If the checkpoint is damaged or of another model. Nothing has then changed.
        """

        def load() -> None:
            self._columns, self._target_columns = state.get("columns"), state.get("target_columns")
            self._load_state(state, self.data_device())
            checkpoints.require_same_fingerprint(state, self, self._fingerprint_inputs())
            self.train(state["training"])

        change_hyperparameters(self, lambda: checkpoints.load_checked(state, self.checkpoint_kind, load))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mean_module" and isinstance(value, Trend):
            value.is_loose = False
        super().__setattr__(name, value)
        named = name in ("mean_module", "_columns") and self._columns is not None
        if named and isinstance(trend := getattr(self, "mean_module", None), Trend):
            # Its offset is read by name within `forward`.
            trend.with_columns(self._columns)

    def __copy__(self) -> Self:
        """A model with these very hyperparameters and its own data, of which the likelihood holds a part."""
        return copy.deepcopy(self, {id(parameter): parameter for parameter in self.parameters()})

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
            self._require_sharp_cast(fn)
            return super()._apply(fn, *arguments, **options)

    def _require_sharp_cast(self, cast: Callable[[Tensor], Tensor]) -> None:
        for x in self._known_inputs() or ():
            data.like_inputs((x,), (cast(x[..., :0, :]),))

    def _read_queries(self, inputs: Any) -> tuple[Inputs, Inputs]:
        """The points as they were given, and in the model's float types."""
        given, known = self.read_points(*inputs), self._known_inputs()
        return given, given if known is None else data.like_inputs(given, known)

    def _paired(self, x: Any, y: Any, noise: Any) -> tuple[Any, Any, Any]:
        if task_count(self.likelihood):
            return paired_vectors(x, self._in_output_order(x, y, self._holds_vectors()), noise)
        # A kernel takes long to find its batch shape, and only points with batches have a use for it.
        batched = getattr(x, "ndim", 3) > 2
        return paired(x, y, noise, batch_shape=self._output_batch() if batched else ())

    def _name_targets(self, y: Any, is_gradient: bool = False) -> None:
        """Have later tables of several outputs read in the order of the first."""
        if self._target_columns is None and (is_gradient or task_count(self.likelihood)):
            self._target_columns = data.column_names(y)

    def _in_output_order(self, x: Any, y: Any, are_vectors: bool) -> Any:
        return in_output_order(y, self._target_columns, x, self._columns if are_vectors else None)

    def _read_observations(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        x, y, noise = self._paired(x, y, noise)
        known, tasks = self._known_inputs(), task_count(self.likelihood)
        inputs, targets = data.as_observations(
            x,
            y,
            known,
            self.data_device(),
            tasks,
            self._input_count(),
            batch_of_one,
            self._columns,
            self._output_batch,
        )
        if noise is not None:
            noise = data.in_output_rows(noise, inputs[0], self._output_batch, "noise")
            noise = data.as_noise(noise, inputs[0])
        return Dataset(inputs, targets, noise, tasks, labels=row_labels(x, y, inputs[0].shape[-2]))

    def _ask(
        self, given: Inputs, test: Inputs, options: dict[str, Any], conditioned: bool, forked: bool
    ) -> Query:
        prior, posterior = (
            self._query(test, options, forked) if conditioned else (self._prior(test, options), None)
        )
        return Query(prior, posterior, self._result_dtype(given[0], test[0], prior))

    def _is_grid(self, inputs: Any) -> bool:
        """Whether the points are one set, although GPyTorch's shapes take their rows for batches.

        :raises ValueError: If those rows would meet the batches of a model that has one set of points.
        """
        if len(inputs) != 1 or not isinstance(x := inputs[0], Tensor) or x.dim() < 3 or not axes_of(x):
            return False
        if any(unexpand(own, 2).shape[:-2].numel() > 1 for own in self._known_inputs() or ()):
            return False
        batch = self._batch_shape()
        if batch[2 - x.dim() :].numel() > 1:
            raise ValueError(
                f"x is a grid of shape {tuple(x.shape[:-1])}, whose rows would be paired with the model's "
                f"batch of shape {tuple(batch)}. Pass x.reshape(-1, {x.shape[-1]}), and reshape the results."
            )
        return batch.numel() == 1

    def _whole_grid(
        self, given: Tensor, own: Tensor, options: dict[str, Any], rows: Query
    ) -> Callable[[], ExactCovariance]:
        """Gives the covariance of all points of a grid, under the model as it is now."""
        flat = (given.flatten(0, -2),), (own.flatten(0, -2),), options, rows.posterior is not None, True
        if rows.prior.covariance.stored:
            # Such a query forms the whole matrix, so it waits until that is wanted.
            twin = independent_copy(self, shared=(getattr(rows.posterior, "cache", None),))
            return lambda: twin._covariance_of(twin._ask(*flat))
        return partial(self._covariance_of, self._ask(*flat))

    def _covariance_of(self, query: Query) -> ExactCovariance:
        return self._prediction(query, torch.Size()).lazy_covariance_matrix

    def _result_dtype(self, given: Tensor, own: Tensor, prior: Prior) -> torch.dtype:
        if not given.is_floating_point():
            return own.dtype if own.is_floating_point() else next(self.parameters(), prior.points).dtype
        if given.element_size() < own.element_size() and own.numel():
            with torch.no_grad():
                sample = prior.covariance.prepare(prior.points[..., :16, :].to(self.solve_dtype))
                spread = prior.covariance.variance(sample).max().sqrt()
                if self._level(prior) * torch.finfo(given.dtype).eps > _RESULT_ROUNDING * spread:
                    return own.dtype
        return given.dtype

    def _level(self, prior: Prior) -> Tensor:
        """About how large predicted means are."""
        return prior.mean.abs().max()

    def _with_trend(self, prior: Prior, x: Tensor) -> Prior:
        trend = getattr(self, "mean_module", None)
        if not isinstance(trend, Trend):
            return prior
        if prior.tasks:
            raise TypeError("A Trend is for one output. For several, give the kernel a batch_shape.")
        features = trend.with_columns(self._columns).features(x)
        return prior._replace(features=features, feature_names=trend.names(features.shape[-1]))

    # What a family supplies, or may change.

    def _known_inputs(self) -> Inputs | None:
        """Points that show the width, float type and device of each input."""
        raise NotImplementedError

    def _has_data(self) -> bool:
        raise NotImplementedError

    def _prior(self, inputs: Inputs, options: dict[str, Any]) -> Prior:
        raise NotImplementedError

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, Posterior]:
        """The prior at ``test`` and the posterior, for a model with data.

        :param forked: Whether fantasies may be conditioned on apart from the other observations.
        """
        raise NotImplementedError

    def _saved_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        raise NotImplementedError

    def _fingerprint_inputs(self) -> Inputs | None:
        return self._known_inputs() if self._has_data() else None

    def _is_conditioned(self) -> bool:
        return self._has_data()

    def _holds_vectors(self) -> bool:
        return False

    def _input_count(self) -> int | None:
        return 1

    def _output_batch(self) -> torch.Size:
        return torch.Size()

    def _batch_shape(self) -> torch.Size:
        return self._output_batch()

    def _prediction(self, query: Query, batch_shape: torch.Size) -> Prediction:
        if (tangent := query.prior.tangent) is None:
            return exact_normal(*query.moments(), batch_shape, query.dtype, query.prior.tasks)
        prior = tangent.components._replace(covariance=query.prior.covariance)
        mean, moments = query._replace(prior=prior).moments()
        along = partial(_moments_along, prior, query.posterior)
        return tangent_normal(
            exact_normal(mean, moments, batch_shape, query.dtype, None), mean, tangent.frame, along
        )
