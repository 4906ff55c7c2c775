"""What all models share: their data, the call, observing, forgetting, fantasies and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ..compute.batches import broadcast, fits_in, unexpand
from ..compute.host import device_without_float64, moved_to_host, reads_in_float64, writes_in_float64
from ..compute.recompute import needing_gradients
from ..compute.transforms import derivative_order, is_transformed
from ..inference.module_copies import independent_copy
from ..inference.moments import ConditionalMoments, Moments
from ..inference.noise import as_variances, check_new_noise, per_point_noise, require_variances
from ..inference.protocols import Posterior, StoredPosterior
from ..inference.rows import Functionals
from ..inference.target_kinds import target_width
from ..inputs import Average, Gradient, data, paired, require_whole
from ..inputs.columns import in_order_if_named, in_output_order
from ..inputs.containers import device_of
from ..inputs.data import Inputs
from ..inputs.labels import axes_of
from ..inputs.missing import has_missing
from ..inputs.pairs import axes_of_points, output_names, paired_vectors, row_as_table
from ..inputs.query_labels import QueryLabels
from ..inputs.rows import at_rows, row_labels
from ..inputs.schema import Schema
from ..predictions.distribution import ExactCovariance, ExactNormal, Prediction, exact_normal
from ..predictions.response import NormalResponse, Response
from ..predictions.tangent import tangent_normal
from ..saved.models import as_schema, with_one_dataset
from ..saved.posteriors import Saveable
from . import checkpoints
from .columns import introduce_columns
from .dataset import Dataset
from .freezing import freeze
from .frozen import FrozenGP
from .functionals import averages_of_values
from .leave_one_out import LeaveOneOut, leave_one_out
from .likelihoods import (
    FixedNoise,
    IndependentNoise,
    LearnedNoise,
    NoiseFunction,
    VaryingNoise,
    target_columns,
    task_count,
)
from .means import Trend
from .paths import SamplePaths
from .priors import Prior, Query, Rows
from .row_noise import given_noise, match_kind_likelihoods, row_noise
from .transaction import change_data, change_hyperparameters, lock_of
from .watch import Watch

# Results keep the type of the queries unless it would round the mean by this share of the prior's spread.
_RESULT_ROUNDING = 1e-3
_NO_DATA = Dataset(None, None)  # type: ignore[arg-type]
_UNSAVED = ("_cache", "_fork", "_strategy_stamp")


def _saveable(query: Query) -> Query:
    prior, posterior, dtype = query
    return (
        query
        if posterior is None or isinstance(posterior, Saveable)
        else Query(prior, Saveable(posterior), dtype)
    )


def _moments_along(components: Prior, posterior: Posterior | None, weights: Tensor) -> Moments:
    """The moments of weighted sums of tangent vectors' ``components``."""
    prior = components.combined(weights)
    return prior.moments() if posterior is None else posterior.moments(prior.sites)


class Model(gpytorch.models.GP):
    """The base of every model. A family says how its prior is made, and which solvers it allows."""

    #: What checkpoints call the family.
    checkpoint_kind: ClassVar[str]
    #: Whether it keeps its observations, and so can drop them or leave them out.
    keeps_data: ClassVar[bool] = True
    #: Whether ``torch.func``, forward mode and traces can follow its predictions, and it can be frozen.
    takes_transforms: ClassVar[bool] = False
    likelihood: Likelihood
    # Defaults on the class serve subclasses that call GPyTorch's constructor directly, as BoTorch's do.
    solve_dtype = torch.float64
    #: The most observations to keep.
    window: int | None = None
    _columns = Schema()
    #: The names of the targets' columns, for several outputs or for gradients.
    _target_columns: list[str] | None = None
    #: GPyTorch's users assign inputs and targets one at a time, so read this through ``_dataset``.
    _held_data = _NO_DATA
    #: What the solver has left for the next call. It checks for itself how much of that still holds.
    _cache: Any = None

    @property
    def train_inputs(self) -> Inputs | None:
        """The points of the observations, ``(..., n, D)`` for each input of ``forward``."""
        return self._held_data.inputs

    @train_inputs.setter
    def train_inputs(self, inputs: Inputs | None) -> None:
        self._assign(inputs=None if inputs is None else tuple(inputs), labels=None)

    @property
    def train_targets(self) -> Tensor:
        """Their targets, ``(..., n)`` or ``(..., n, tasks)``."""
        return self._held_data.targets

    @train_targets.setter
    def train_targets(self, targets: Tensor | None) -> None:
        if not (targets is None or isinstance(targets, Tensor)):
            raise TypeError(
                f"train_targets takes a tensor in the order of the model's rows, and not a "
                f"{type(targets).__name__}. An exact model's set_train_data(targets=) takes any container."
            )
        self._assign_targets(targets)

    @property
    def train_functionals(self) -> Functionals | None:
        """What the rows measure, or ``None`` while all are values.

        :meta private:
        """
        return self._held_data.functionals

    @train_functionals.setter
    def train_functionals(self, functionals: Functionals | None) -> None:
        self._assign(functionals=functionals)

    @reads_in_float64
    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The posterior of the latent function, or its prior under ``gpytorch.settings.prior_mode``.

        :param inputs: Points ``(..., m, D)``, one argument for each input of ``forward``; or a ``Gradient``
            or an ``Average``, where the model takes those.
        :param options: Further arguments of ``forward``.
        :return: A distribution of event shape ``(m,)``; ``(m, tasks)``; or ``(m, D)`` for vectors.
        :raises ValueError: For a point off its space, one that is not finite, or a wrong width.
        """
        self._require_no_transform()
        with lock_of(self):
            conditioned = self._is_conditioned() and gpytorch.settings.prior_mode.off()
            if len(inputs) == 1 and isinstance(inputs[0], (Gradient, Average)):
                prediction = self._predict_functional(inputs[0], options, conditioned)
                return prediction.with_labels(self._labels_of(inputs[0]))
            given, test = self._read_queries(inputs)
            on_grid = self._is_grid(inputs)
            query, known = self._ask(given, test, options, conditioned, True), self._known_inputs() or ()
            whole_grid = self._whole_grid(given[0], test[0], options, query) if on_grid else None
        batch_shape = broadcast(*(x.shape[:-2] for x in (*test, *known))) if conditioned else torch.Size()
        prediction = self._prediction(query, batch_shape)
        if whole_grid and isinstance(prediction, ExactNormal):
            prediction.lazy_covariance_matrix.whole_grid = whole_grid
        prediction.with_labels(self._labels_of(inputs[0]))
        # A noise function reads the points later, when the caller may have reused their memory.
        kept = isinstance(self.likelihood, NoiseFunction)
        prediction.inputs = tuple(x.clone() for x in test) if kept else test
        return prediction

    def observe(self, x: Any, y: Any, noise: Any = None, **options: Any) -> Self:
        """Add observations in place, without a refit. They are kept as data, without their graph.

        :param x: One point, or points ``(..., m, D)``.
        :param y: Their targets ``(..., m)``.
        :param noise: Their noise variances, in place of the model's; under ``KnownNoise``, the known part.
            A model with one for each point needs them.
        :param options: Further arguments of ``forward``.
        :return: This model.
        :raises ValueError: For data that the constructor would refuse. Nothing has then changed.
        """
        change_data(self, self._observe, x, y, noise, options)
        return self

    def forget(self, indices: Any) -> Self:
        """Drop observations in place, without a refit.

        :param indices: Their current rows in ``train_targets``: a number, a list, a slice or a mask.
        :return: This model.
        :raises IndexError: If there is no such row.
        """

        def change(rows: Any) -> None:
            if (dataset := self._kept_data()) is None:
                raise IndexError("The model holds no observations.")
            self._drop(dataset, dataset.positions(rows))

        change_data(self, change, indices)
        return self

    @writes_in_float64
    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None, **options: Any) -> Self:
        """A new model with more observations. This one is unchanged.

        :param inputs: One point, or points ``(m, D)``.
        :param targets: Their targets ``(m,)``.
        :param noise: Their noise variances, as for ``observe``.
        :param options: Further arguments of ``observe``.
        :return: A model of this class.
        :raises NotImplementedError: If gradients would have to reach the new data, which takes ``MetricGP``.
        """
        if needing_gradients(part for part in (inputs, targets, noise) if isinstance(part, Tensor)):
            raise NotImplementedError(
                f"The fantasies of a {type(self).__name__} are not differentiable in their data. Detach it, "
                "or use MetricGP."
            )
        with lock_of(self):
            twin = self._twin()
        return twin.observe(inputs, targets, noise, **options)

    @reads_in_float64
    def response(self, *inputs: Any, **options: Any) -> Response:
        """The distribution of a new reading at each point, noise included, in the targets' units.

        :param inputs: Points ``(..., m, D)``, as for a call.
        :param options: ``noise``, the readings' variances, where the model has one for each point or they
            are to differ from its own; ``trials`` under a ``Binomial``; and further arguments of ``forward``.
        :return: A :class:`Response`, with ``mean``, ``variance``, ``quantile``, ``probability_above``,
            ``crps`` and ``sample``.
        :raises ValueError: For points that a call refuses, or if ``noise`` is needed and missing.
        :raises TypeError: Under a derivative of ``torch.func``, which would be zero.
        """
        if derivative_order():
            raise TypeError(
                "A response has no derivatives. Take those of model(x), or of model.likelihood(model(x))."
            )
        with lock_of(self), torch.no_grad():
            if not self._is_conditioned() and self._has_data():
                return self._twin().eval().response(*inputs, **options)
            given = {name: options.pop(name) for name in ("noise", "trials") if name in options}
            labels = self._labels_of(inputs[0])
            if "noise" in given:
                given["noise"] = labels.noise(given["noise"])
            latent = self(*self.model_inputs(inputs), **options)
            response = self._response_to(latent, **given)
        response.dtype, response.labels = latent.mean.dtype, labels
        return response

    def watch(self, *points: Any, **options: Any) -> Watch:
        """A handle whose ``mean`` and ``variance`` follow the model; an exact one at O(n m) per change.

        :param points: The points ``(..., m, D)``, as for a call.
        :param options: Further arguments of ``forward``.
        :return: A :class:`Watch`, with results ``(..., m)``.
        """
        return Watch(self, points, options)

    @writes_in_float64
    def sample_paths(
        self, n: int, *, features: int = 4096, generator: torch.Generator | None = None
    ) -> SamplePaths:
        """``n`` functions drawn from the current posterior, which can be evaluated anywhere.

        :param n: How many functions.
        :param features: About how many random features carry the prior; its error falls as their root.
        :param generator: The source of randomness; by default torch's own.
        :return: A :class:`SamplePaths`, which maps points ``(..., m, D)`` to values ``(n, ..., m)``.
        :raises NotImplementedError: If the kernel has no random features, as a geodesic one on a curved
            space.
        """
        return SamplePaths(self, n, features, generator)

    def freeze(self) -> FrozenGP:
        """The current posterior as a plain function, for ``torch.func``, ``torch.compile`` and export.

        :return: A :class:`FrozenGP`, which maps points ``(..., m, D)`` to the mean and the variance. It is
            on the CPU if the model's device has no float64.
        :raises TypeError: Unless this is an exact model or a ``RecursiveGP``, of torch operations alone.
        """
        with moved_to_host(device_without_float64([self]), self), lock_of(self):
            return freeze(self)

    @reads_in_float64
    def leave_one_out(self, groups: Any = None, **options: Any) -> LeaveOneOut:
        """Predict each observation from all the others, at the current hyperparameters and without a graph.

        :param groups: A label for each observation, such as its station or block. Each group is then left
            out as a whole, which is the honest test where observations come in clusters. A pandas
            Series or a field on the model's grid is paired by its labels, if the data came with some.
        :param options: Further arguments of ``forward``.
        :return: Means and variances of the targets' shape, with the scores ``rmse``, ``crps``, ``coverage``.
        :raises ValueError: If the model has no data, or there is not one label for each observation.
        """
        with lock_of(self), torch.no_grad():
            dataset, posterior = self._kept_data(), self.current_posterior(**options)
        if dataset is None or posterior is None:
            raise ValueError("The model holds no observations to leave out. Add some with observe.")
        return self._leave_out(posterior, dataset, at_rows(groups, dataset.labels, "groups"))

    def query_at(self, *inputs: Any, conditioned: bool = True, **options: Any) -> Query:
        """What a call rests on, in any mode. Features of models build on this, and on ``read_points``.

        :param inputs: Points, as for a call.
        :param conditioned: Whether the posterior is wanted, or the prior alone.
        :param options: Further arguments of ``forward``.
        :meta private:
        """
        self._require_no_transform()
        with lock_of(self):
            return self._ask(*self._read_queries(inputs), options, conditioned and self._has_data(), False)

    def current_posterior(self, **options: Any) -> StoredPosterior | None:
        """The posterior of the function less its prior mean, or ``None`` if the model holds no data.

        :param options: Further arguments of ``forward``.
        :meta private:
        """
        with lock_of(self):
            return self._training_posterior(options) if self._has_data() else None

    @reads_in_float64
    def marginals_at(
        self, inputs: Any, options: dict[str, Any], earlier: ConditionalMoments | None
    ) -> tuple[Tensor, Tensor, ConditionalMoments | None]:
        """The mean and the variance in any mode, and what makes the next call at these points cheaper.

        :param inputs: Points, as for a call.
        :param options: Further arguments of ``forward``.
        :param earlier: The last such result, which this call may use up.
        :meta private:
        """
        prediction = self._prediction(self.query_at(*inputs, **options), torch.Size())
        return prediction.mean.clone(), prediction.variance, None

    def is_made_of_parts(self) -> bool:
        """Whether the prior is that of a ``mean_module`` and a ``covar_module``, on the points as they are.

        :meta private:
        """
        return False

    def training_rows(self) -> Rows | None:
        """The data as ``fit`` reads it, or ``None`` where that is ``train_targets`` under ``forward``.

        :meta private:
        """
        return None

    def noise_of_observations(self) -> Tensor:
        """The variance of each observation, ``(..., n)``, for a model with one output.

        :meta private:
        """
        return row_noise(self, self._dataset() or self._held_data)

    def rows_with_given_noise(self) -> Tensor | None:
        """Which observations came with a variance in place of the likelihood's, if any did.

        :meta private:
        """
        given = given_noise(self, self._held_data)
        return None if given is None else ~given.isnan()

    def has_gaps(self) -> bool:
        """Whether NaN targets came under GPyTorch's policy to skip them, and so are missing for good.

        :meta private:
        """
        return self._held_data.has_gaps

    def named_like(self, other: Model) -> Self:
        """This model, with the names of the columns and rows that its data has in another.

        :param other: A model of the same data.
        :meta private:
        """
        self._columns, self._target_columns = other._columns, other._target_columns
        self._assign(labels=other._held_data.labels)
        return self

    def meet_columns(self, x: Any, y: Any = None) -> None:
        """Learn what new data tells of the columns, before it is read.

        :param x: The points, or a ``Gradient`` or an ``Average``.
        :param y: Their targets, whose number tells one row of a table from one column.
        :meta private:
        """
        table = x.x if isinstance(x, (Average, Gradient)) else x
        if not self._columns.names and y is not None:
            table = row_as_table(table, y, task_count(self.likelihood))
        if (schema := self._columns.after(table, not self._has_data())) is not self._columns:
            self._columns = schema

    @reads_in_float64
    def read_points(self, *inputs: Any) -> Inputs:
        """Points in any container as checked tensors ``(..., m, D)``, with a data frame read by name.

        :param inputs: The points, one entry for each input of ``forward``.
        :meta private:
        """
        self._is_grid(inputs)
        return data.as_inputs(inputs, self._known_inputs(), self.data_device(), self._columns)

    def column_names(self) -> Schema:
        """The names of the points' columns, if the model has met them in a data frame, and what each holds.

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
        with moved_to_host(device_without_float64([self]), self), lock_of(self):
            state = checkpoints.header(self.checkpoint_kind, self) | self._columns.saved()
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
            self._columns, self._target_columns = Schema.loaded(state), state.get("target_columns")
            with moved_to_host(device_without_float64([self]), self):
                self._load_state(state, self.data_device())
                checkpoints.require_same_fingerprint(state, self, self._fingerprint_inputs())
            self.train(state["training"])

        change_hyperparameters(self, lambda: checkpoints.load_checked(state, self.checkpoint_kind, load))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mean_module" and isinstance(value, Trend):
            value.is_loose = False
        had_variances = name == "likelihood" and per_point_noise(getattr(self, name, None)) is not None
        super().__setattr__(name, value)
        if had_variances and per_point_noise(value) is None:
            # The dataset's variances were the former likelihood's, and would pass for given ones.
            self._assign(noise=None)
        if name == "_columns" or isinstance(value, torch.nn.Module):
            self._know_columns(introduce_columns(self, self._columns))

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        """As in torch. Kernels that name their columns go on reading those of this model's table.

        :meta private:
        """
        result = super().load_state_dict(*arguments, **options)
        self._know_columns(introduce_columns(self, self._columns))
        return result

    def __copy__(self) -> Self:
        """A model with these very hyperparameters and its own data, of which the likelihood holds a part."""
        return copy.deepcopy(self, {id(parameter): parameter for parameter in self.parameters()})

    def __getstate__(self) -> dict[str, Any]:
        # A saved model holds its data, from which the solver starts again, and none of the solver's classes.
        state = {name: value for name, value in super().__getstate__().items() if name not in _UNSAVED}
        return state | {"_held_data": self._held_data._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = with_one_dataset(state)
        super().__setstate__(
            state
            | {"_held_data": Dataset(**state["_held_data"]), "_columns": as_schema(state.get("_columns"))}
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
            known, dataset = self._known_inputs() or (), self._dataset()
            for x in known:
                data.like_inputs((x,), (fn(x[..., :0, :]),))
            if dataset is not None:
                data.like_targets(dataset.targets, fn(dataset.targets.new_empty(0)))
            # BoTorch's analytic acquisition functions cast their model, to what it is, at every call.
            probes = (tensor.new_empty(0) for tensor in (*known, *self.parameters(), *self.buffers()))
            if any(fn(probe) is not probe for probe in probes):
                self.__dict__["_cache"] = None
                self._clear_cache()
            super()._apply(fn, *arguments, **options)
            if dataset is not None:
                # Velocities and weights keep their precision, and only follow the device.
                cast = dataset._replace(functionals=None).mapped(fn)
                rows = dataset.functionals and dataset.functionals.mapped(
                    lambda part: part.to(cast.targets.device)
                )
                self.__dict__["_held_data"] = cast._replace(functionals=rows)
        return self

    def _assign(self, **fields: Any) -> None:
        self.__dict__["_held_data"] = self._held_data._replace(**fields)

    def _assign_targets(self, targets: Tensor | None) -> None:
        has_gaps = self._held_data.has_gaps or (targets is not None and has_missing(targets))
        self._assign(targets=targets, has_gaps=has_gaps)

    def _dataset(self) -> Dataset | None:
        """The observations, with whatever the user has assigned to them or to the likelihood."""
        held = self._held_data
        if held.inputs is None:
            return None
        noise, tasks = per_point_noise(likelihood := self.likelihood), target_columns(likelihood)
        if held.tasks != tasks or (noise is not None and noise is not held.noise):
            held = held._replace(noise=held.noise if noise is None else noise, tasks=tasks)
        return held if held.labels is None or len(held.labels) == held.size else held._replace(labels=None)

    def _kept_data(self) -> Dataset | None:
        if not self.keeps_data:
            raise TypeError(
                f"A {type(self).__name__} keeps no observations to drop or to leave out. Use a MetricGP or "
                "a LocalGP, with window= to bound their number."
            )
        return self._dataset()

    def _store(self, dataset: Dataset) -> None:
        if per_point_noise(self.likelihood) is not None:
            if dataset.noise is not None:
                self.likelihood.noise_covar.noise = dataset.noise
        elif dataset.noise is not None and dataset.noise.isnan().all():
            dataset = dataset._replace(noise=None)
        self.__dict__["_held_data"] = dataset
        self._know_columns(self._columns)

    def _know_columns(self, schema: Schema) -> None:
        """Keep the schema, with an effect for just those levels that the data holds."""
        inputs = self._held_data.inputs
        self.__dict__["_columns"] = schema.seen_in(inputs[0]) if schema.factors and inputs else schema

    def _take_in(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        """Read new observations, and remember what they tell of the columns of points and of targets."""
        self.meet_columns(x, y)
        new = self._read_observations(x, y, noise, batch_of_one)
        self._name_targets(x, y)
        return new

    def _observe(self, x: Any, y: Any, noise: Any, options: dict[str, Any]) -> None:
        old, new = self._dataset(), self._take_in(x, y, noise)
        if old is not None and new.batch_shape:
            if not fits_in(new.batch_shape, old.batch_shape):
                raise ValueError(
                    f"Data of batch shape {tuple(new.batch_shape)} would add batches to a model of batch "
                    f"shape {tuple(old.batch_shape)}. For that, use get_fantasy_model."
                )
            if len(new.batch_shape) > len(old.batch_shape):
                new = new.with_batch_dims(len(old.batch_shape))
        if self._has_data():
            self._extend(*self._with_room(new.mapped(Tensor.detach), options), options)
        else:
            self._begin(new.mapped(Tensor.detach), options)
        self._observed()

    def _with_room(self, new: Dataset, options: dict[str, Any]) -> tuple[Dataset, Dataset]:
        """The old and the new observations that fit in the window together."""
        self._slide(new.size)
        if self.window is not None and new.size > self.window:
            self._check_points(new.inputs, options)
            new = new.select(slice(-self.window, None))
        return self._dataset() or new.select(slice(0)), new

    def _slide(self, room: int) -> None:
        """Drop the oldest observations until the window has ``room`` for more."""
        if self.window is not None and (dataset := self._dataset()) is not None:
            self._drop(dataset, list(range(min(dataset.size, dataset.size + room - self.window))))

    def _set_window(self, window: int | None) -> None:
        if window is not None:
            require_whole(window, "window")
        self.window = window

    def _require_no_transform(self) -> None:
        if not self.takes_transforms and is_transformed():
            raise TypeError(
                f"A {type(self).__name__} chooses neighbours for each point, which a trace would freeze and "
                "torch.func and forward mode cannot follow. Differentiate it with torch.autograd.grad, or "
                "use a MetricGP or a RecursiveGP, which also have freeze()."
            )

    def _read_queries(self, inputs: Any) -> tuple[Inputs, Inputs]:
        """The points as they were given, and in the model's float types."""
        given, known = self.read_points(*inputs), self._known_inputs()
        return given, given if known is None else data.like_inputs(given, known)

    def _paired(self, x: Any, y: Any, noise: Any) -> tuple[Any, Any, Any]:
        if target_columns(self.likelihood):
            noise = in_order_if_named(noise, self._target_columns)
            return paired_vectors(x, self._in_output_order(x, y, self._holds_vectors()), noise)
        # A kernel takes long to find its batch shape, and only points with batches have a use for it.
        batched = getattr(x, "ndim", 3) > 2
        return paired(x, y, noise, batch_shape=self._output_batch() if batched else ())

    def _labels_of(self, x: Any) -> QueryLabels:
        """The labels of a prediction at points, of a ``Gradient`` or of an ``Average``."""
        if isinstance(x, Gradient):
            return QueryLabels(axes_of_points(x.x), tuple(self._target_columns or ()), self._columns.names)
        if not task_count(self.likelihood):
            return QueryLabels(axes_of_points(x))
        coordinates = self._columns.names if self._holds_vectors() else ()
        return QueryLabels(axes_of_points(x), tuple(self._target_columns or ()), coordinates)

    def _name_targets(self, x: Any, y: Any) -> None:
        """Have later tables of several outputs read in the order of the first."""
        if self._target_columns is None and (isinstance(x, Gradient) or target_columns(self.likelihood)):
            self._target_columns = output_names(x.x if isinstance(x, Gradient) else x, y)

    def _in_output_order(self, x: Any, y: Any, are_vectors: bool) -> Any:
        return in_output_order(y, self._target_columns, x, self._columns if are_vectors else None)

    def _read_observations(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        tables = x, y
        x, y, noise = self._paired(x, y, noise)
        known, tasks = self._known_inputs(), target_columns(self.likelihood)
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
            allow_infinite=target_width(self.likelihood) is not None,
        )
        if noise is not None:
            noise = data.in_output_rows(noise, inputs[0], self._output_batch, "noise")
            noise = self._read_noise(noise, inputs[0])
        self._check_new_noise(noise)
        labels, has_gaps = row_labels(*tables, inputs[0].shape[-2]), has_missing(targets)
        return Dataset(inputs, targets, noise, tasks, None, labels, has_gaps)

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
        if any(unexpand(known, 2).shape[:-2].numel() > 1 for known in self._known_inputs() or ()):
            return False
        batch = self._batch_shape()
        if batch[2 - x.dim() :].numel() > 1:
            raise ValueError(
                f"x is a grid of shape {tuple(x.shape[:-1])}, whose rows would be paired with the model's "
                f"batch of shape {tuple(batch)}. Pass x.reshape(-1, {x.shape[-1]}), and reshape the results."
            )
        return batch.numel() == 1

    def _whole_grid(
        self, given: Tensor, test: Tensor, options: dict[str, Any], rows: Query
    ) -> Callable[[], ExactCovariance]:
        """Gives the covariance of all points of a grid, under the model as it is now."""
        flat = (given.flatten(0, -2),), (test.flatten(0, -2),), options, rows.posterior is not None, True
        if rows.prior.covariance.stored:
            # Such a query forms the whole matrix, so it waits until that is wanted.
            twin = self._twin()
            return lambda: twin._covariance_of(twin._ask(*flat))
        return partial(self._covariance_of, _saveable(self._ask(*flat)))

    def _covariance_of(self, query: Query) -> ExactCovariance:
        return self._prediction(query, torch.Size()).lazy_covariance_matrix

    def _result_dtype(self, given: Tensor, test: Tensor, prior: Prior) -> torch.dtype:
        if not given.is_floating_point():
            return test.dtype if test.is_floating_point() else next(self.parameters(), prior.points).dtype
        if given.element_size() < test.element_size() and test.numel():
            with torch.no_grad():
                sample = prior.covariance.prepare(prior.points[..., :16, :].to(self.solve_dtype))
                spread = prior.covariance.variance(sample).max().sqrt()
                if self._level(prior) * torch.finfo(given.dtype).eps > _RESULT_ROUNDING * spread:
                    return test.dtype
        return given.dtype

    def _level(self, prior: Prior) -> Tensor:
        """About how large predicted means are."""
        has_targets = self.keeps_data and self._has_data()
        return (self.train_targets.nan_to_num() if has_targets else prior.mean).abs().max()

    def _with_trend(self, prior: Prior, x: Tensor) -> Prior:
        trend = getattr(self, "mean_module", None)
        if not isinstance(trend, Trend):
            return prior
        if prior.tasks:
            raise TypeError("A Trend is for one output. For several, give the kernel a batch_shape.")
        features = trend.with_columns(self._columns).features(x)
        return prior._replace(features=features, feature_names=trend.names(features.shape[-1]))

    # What a family supplies, or may change.

    def _prior(self, inputs: Inputs, options: dict[str, Any]) -> Prior:
        raise NotImplementedError

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, Posterior]:
        """The prior at ``test`` and the posterior, for a model with data.

        :param forked: Whether fantasies may be conditioned on apart from the other observations.
        """
        raise NotImplementedError

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        raise NotImplementedError

    def _extend(self, old: Dataset, new: Dataset, options: dict[str, Any]) -> None:
        """Store both, or raise if the new observations cannot be conditioned on."""
        raise NotImplementedError

    def _begin(self, first: Dataset, options: dict[str, Any]) -> None:
        """Take the first observations."""
        self._extend(*self._with_room(first, options), options)

    def _drop(self, dataset: Dataset, rows: list[int]) -> None:
        if rows:
            self._store(dataset.without(rows))

    def _response_to(self, latent: Prediction, noise: Any = None) -> Response:
        """The response where a call has given ``latent``."""
        mean, variance = self.user_outputs(*self._noisy_moments(latent, noise))
        return NormalResponse(mean.double(), variance.double())

    def _noisy_moments(self, latent: Prediction, noise: Any) -> tuple[Tensor, Tensor]:
        """The means and variances of new readings, in the units of a call."""
        inputs = latent.inputs or ()
        if not isinstance(self.likelihood, IndependentNoise):
            # GPyTorch would take the noise of the training points, or none.
            if noise is None:
                check_new_noise(self.likelihood, None)
            noise = None if noise is None else as_variances(noise, inputs[0])
        noisy = self.likelihood(latent, *inputs, **({} if noise is None else {"noise": noise}))
        return noisy.mean, noisy.variance

    def _observed(self) -> None:
        """The last step of ``observe``."""

    def _twin(self) -> Self:
        """A copy that shares the data and the solver's cache, which nothing writes to."""
        return independent_copy(self, (self._held_data, self._cache))

    def _predict_functional(
        self, functional: Gradient | Average, options: dict[str, Any], conditioned: bool
    ) -> Prediction:
        if isinstance(functional, Gradient):
            raise TypeError(
                f"A {type(self).__name__} takes no Gradient. Use MetricGP, or differentiate the mean of a "
                "prediction in its points."
            )
        query_at = partial(self.query_at, conditioned=conditioned, **options)
        return averages_of_values(query_at, *functional.read(lambda x: self.read_points(x)[0]))

    def _leave_out(self, posterior: StoredPosterior, dataset: Dataset, groups: Any) -> LeaveOneOut:
        return leave_one_out(posterior, dataset, groups, self.user_outputs)

    def _check_points(self, inputs: Inputs, options: dict[str, Any]) -> None:
        self._prior(inputs, options).moments()

    def _read_noise(self, noise: Any, x: Tensor) -> Tensor:
        """A variance for each point, or for each of its outputs in turn."""
        return data.as_noise(noise, x)

    def _check_new_noise(self, noise: Tensor | None) -> None:
        """Refuse the ``noise`` of new observations, or its absence, unless the model can keep to it."""
        shared = type(self.likelihood) in (LearnedNoise, FixedNoise, NoiseFunction, VaryingNoise)
        if noise is not None and shared and not task_count(self.likelihood) and self._solves_itself():
            require_variances(noise, "noise")
        else:
            check_new_noise(self.likelihood, noise)

    def _solves_itself(self) -> bool:
        """Whether no prediction is left to GPyTorch, which would ask the likelihood for the noise."""
        return True

    def _in_components(self, dataset: Dataset) -> Dataset:
        """The data with the targets that are conditioned on: for tangent vectors, their components."""
        return dataset

    def _known_inputs(self) -> Inputs | None:
        """Points that show the width, float type and device of each input."""
        return self._held_data.inputs

    def _has_data(self) -> bool:
        return self._held_data.inputs is not None and self._held_data.size > 0

    def _saved_state(self) -> dict[str, Any]:
        return {**checkpoints.stored_data(self._dataset(), self.likelihood), "window": self.window}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        dataset, window = checkpoints.loaded_data(state, self.likelihood, device), state.get("window")
        if self.window not in (None, window):
            raise ValueError(f"its window is {window}, and the model's {self.window}")
        match_kind_likelihoods(self, state["state_dict"])
        checkpoints.load_hyperparameters(self, state)
        self.__dict__.update(window=window, _cache=None)
        noise = per_point_noise(self.likelihood)
        self._store(dataset or _NO_DATA._replace(noise=None if noise is None else noise.new_empty(0)))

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
        dataset = self._dataset()
        return data.common_batch(self._output_batch(), () if dataset is None else dataset.batch_shape)

    def _prediction(self, query: Query, batch_shape: torch.Size) -> Prediction:
        query = _saveable(query)
        if (tangent := query.prior.tangent) is None:
            return exact_normal(*query.moments(), batch_shape, query.dtype, query.prior.tasks)
        prior = tangent.components._replace(covariance=query.prior.covariance)
        mean, moments = query._replace(prior=prior).moments()
        along = partial(_moments_along, prior, query.posterior)
        return tangent_normal(
            exact_normal(mean, moments, batch_shape, query.dtype, None), mean, tangent.frame, along
        )
