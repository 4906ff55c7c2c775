"""Models that keep their observations, and so can drop them or leave them out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.models import ExactGP as StockExactGP
from torch import Tensor

from ..compute.batches import fits_in
from ..inference.binding import is_pointwise
from ..inference.gpytorch_internals import overrides_prior, task_noise
from ..inference.noise import check_new_noise, per_point_noise, require_variances, training_noise
from ..inference.protocols import StoredPosterior
from ..inputs import Average, Gradient, data, require_whole
from ..inputs.data import Inputs
from ..inputs.labels import at_rows
from . import checkpoints
from .base import Model
from .dataset import Dataset
from .leave_one_out import LeaveOneOut, leave_one_out
from .likelihoods import FixedNoise, LearnedNoise, NoiseFunction, task_count
from .priors import Prior, Rows
from .transaction import change_data, lock_of


class StoredModel(Model):
    """Holds ``train_inputs``, ``train_targets`` and the likelihood's per-point noise, as in GPyTorch."""

    train_inputs: Inputs | None
    train_targets: Tensor
    #: The most observations to keep.
    window: int | None = None
    _row_labels: np.ndarray | None = None
    #: The variances that came with some observations in place of the likelihood's, and NaN for the others.
    _given_noise: Tensor | None = None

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

        def change() -> None:
            old, new = self._dataset(), self._read_observations(x, y, noise)
            if old is not None and new.batch_shape:
                if not fits_in(new.batch_shape, old.batch_shape):
                    raise ValueError(
                        f"Data of batch shape {tuple(new.batch_shape)} would add batches to a model of batch "
                        f"shape {tuple(old.batch_shape)}. For that, use get_fantasy_model."
                    )
                if len(new.batch_shape) > len(old.batch_shape):
                    new = new.with_batch_dims(len(old.batch_shape))
            table = x.x if isinstance(x, (Average, Gradient)) else x
            if self._columns is None and (names := data.column_names(table)) is not None:
                self._columns = names
            self._name_targets(y, isinstance(x, Gradient))
            self._append(new.detached(), options)
            self._observed()

        change_data(self, change)
        return self

    def forget(self, indices: Any) -> Self:
        """Drop observations in place, without a refit.

        :param indices: Their current rows in ``train_targets``: a number, a list, a slice or a mask.
        :return: This model.
        :raises IndexError: If there is no such row.
        """

        def change() -> None:
            if (dataset := self._dataset()) is None:
                raise IndexError("The model holds no observations.")
            self._drop(dataset, dataset.positions(indices))

        change_data(self, change)
        return self

    def leave_one_out(self, groups: Any = None, **options: Any) -> LeaveOneOut:
        """Predict each observation from all the others, at the current hyperparameters and without a graph.

        :param groups: A label for each observation, such as its station or block. Each group is then left
            out as a whole, which is the honest test where observations come in clusters. A pandas
            Series is paired by its index, if the data came with one.
        :param options: Further arguments of ``forward``.
        :return: Means and variances of the targets' shape, with the scores ``rmse``, ``crps``, ``coverage``.
        :raises ValueError: If the model has no data, or there is not one label for each observation.
        """
        with lock_of(self), torch.no_grad():
            dataset, posterior = self._dataset(), self.current_posterior(**options)
        if dataset is None or posterior is None:
            raise ValueError("The model holds no observations to leave out. Add some with observe.")
        return self._leave_out(posterior, dataset, at_rows(groups, dataset.labels, "groups"))

    def _leave_out(self, posterior: StoredPosterior, dataset: Dataset, groups: Any) -> LeaveOneOut:
        return leave_one_out(posterior, dataset, groups, self.user_outputs)

    def current_posterior(self, **options: Any) -> StoredPosterior | None:
        """The posterior of the function less its prior mean, or ``None`` if the model holds no data.

        :param options: Further arguments of ``forward``.
        :meta private:
        """
        with lock_of(self):
            return self._training_posterior(options) if self._has_data() else None

    def training_rows(self) -> Rows | None:
        """The data as ``fit`` reads it, or ``None`` where that is ``train_targets`` under ``forward``.

        :meta private:
        """
        return None

    def noise_of_observations(self) -> Tensor:
        """The variance of each observation, ``(..., n)``, for a model with one output.

        :meta private:
        """
        return self._training_noise(None)

    def rows_with_given_noise(self) -> Tensor | None:
        """Which observations came with a variance in place of the likelihood's, if any did.

        :meta private:
        """
        return None if self._given_noise is None else ~self._given_noise.isnan()

    def named_like(self, other: StoredModel) -> Self:
        """This model, with the names of the columns and rows that its data has in another.

        :param other: A model of the same data.
        :meta private:
        """
        self._columns, self._target_columns = other._columns, other._target_columns
        self._row_labels = other._row_labels
        return self

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        raise NotImplementedError

    def _training_noise(self, tasks: int | None) -> Tensor:
        """One variance for each flat target, where each point has so many."""
        train = self.train_inputs or ()
        if isinstance(self.likelihood, MultitaskGaussianLikelihood):
            return task_noise(self.likelihood).diagonal(dim1=-2, dim2=-1).tile(train[0].shape[-2])
        noise = self._with_given_noise(training_noise(self.likelihood, train))
        return noise if tasks is None else noise.repeat_interleave(tasks, -1)

    def _with_given_noise(self, noise: Tensor) -> Tensor:
        if (given := self._given_noise) is None:
            return noise
        if given.shape[-1] != noise.shape[-1]:
            raise ValueError(
                f"The model holds noise for {given.shape[-1]} observations, but {noise.shape[-1]} points. "
                "Change its data by observe, forget or set_train_data."
            )
        return noise.where(given.isnan(), given)

    def _check_new_noise(self, noise: Tensor | None) -> None:
        """Refuse the ``noise`` of new observations, or its absence, unless the model can keep to it."""
        shared = type(self.likelihood) in (LearnedNoise, FixedNoise, NoiseFunction)
        if noise is not None and shared and not task_count(self.likelihood) and self._solves_itself():
            require_variances(noise, "noise")
        else:
            check_new_noise(self.likelihood, noise)

    def _solves_itself(self) -> bool:
        """Whether no prediction is left to GPyTorch, which would ask the likelihood for the noise."""
        return is_pointwise(self) and not (isinstance(self, StockExactGP) and overrides_prior(self))

    def _store_noise(self, noise: Tensor | None) -> None:
        if per_point_noise(self.likelihood) is None:
            self.__dict__["_given_noise"] = None if noise is None or noise.isnan().all() else noise
        elif noise is not None:
            self.likelihood.noise_covar.noise = noise

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
            super()._apply(fn, *arguments, **options)
            if self._given_noise is not None:
                self._given_noise = fn(self._given_noise)
        return self

    def _in_components(self, dataset: Dataset) -> Dataset:
        """The data with the targets that are conditioned on: for tangent vectors, their components."""
        return dataset

    def _observed(self) -> None:
        """The last step of ``observe``."""

    def _set_window(self, window: int | None) -> None:
        if window is not None:
            require_whole(window, "window")
        self.window = window

    def _known_inputs(self) -> Inputs | None:
        return self.train_inputs

    def _has_data(self) -> bool:
        return self.train_inputs is not None and self.train_inputs[0].shape[-2] > 0

    def _level(self, prior: Prior) -> Tensor:
        return self.train_targets.nan_to_num().abs().max() if self._has_data() else super()._level(prior)

    def _require_sharp_cast(self, cast: Callable[[Tensor], Tensor]) -> None:
        super()._require_sharp_cast(cast)
        if self.train_inputs is not None:
            data.like_targets(self.train_targets, cast(self.train_targets.new_empty(0)))

    def _dataset(self) -> Dataset | None:
        if self.train_inputs is None:
            return None
        noise = per_point_noise(self.likelihood) if self._given_noise is None else self._given_noise
        inputs, labels = tuple(self.train_inputs), self._row_labels
        # GPyTorch's users may assign other data.
        labels = labels if labels is not None and len(labels) == inputs[0].shape[-2] else None
        return Dataset(inputs, self.train_targets, noise, task_count(self.likelihood), labels=labels)

    def _batch_shape(self) -> torch.Size:
        dataset = self._dataset()
        return data.common_batch(super()._batch_shape(), () if dataset is None else dataset.batch_shape)

    def _store(self, dataset: Dataset) -> None:
        self.__dict__.update(train_inputs=dataset.inputs, _row_labels=dataset.labels)
        # A module's own assignment first searches its parameters, buffers and children.
        object.__setattr__(self, "train_targets", dataset.targets)
        self._store_noise(dataset.noise)

    def _read_observations(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        new = super()._read_observations(x, y, noise, batch_of_one)
        self._check_new_noise(new.noise)
        return new

    def _append(self, new: Dataset, options: dict[str, Any]) -> None:
        self._slide(new.size)
        if self.window is not None and new.size > self.window:
            self._check_points(new.inputs, options)
            new = new.select(slice(-self.window, None))
        self._extend(self._dataset() or new.select(slice(0)), new, options)

    def _extend(self, old: Dataset, new: Dataset, options: dict[str, Any]) -> None:
        """Store both, or raise if the new observations cannot be conditioned on."""
        raise NotImplementedError

    def _check_points(self, inputs: Inputs, options: dict[str, Any]) -> None:
        self._prior(inputs, options).moments()

    def _slide(self, room: int) -> None:
        """Drop the oldest observations until the window has ``room`` for more."""
        if self.window is not None and (dataset := self._dataset()) is not None:
            self._drop(dataset, list(range(min(dataset.size, dataset.size + room - self.window))))

    def _drop(self, dataset: Dataset, rows: list[int]) -> None:
        if rows:
            self._store(dataset.without(rows))

    def _saved_state(self) -> dict[str, Any]:
        state = {**checkpoints.stored_data(self._dataset()), "window": self.window}
        return state if self._given_noise is None else {**state, "noise": None, "given_noise": state["noise"]}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        noise, tasks, window = (
            per_point_noise(self.likelihood),
            task_count(self.likelihood),
            state.get("window"),
        )
        if state["inputs"] is not None and (noise is None) != (state["noise"] is None):
            raise ValueError(
                "one of the two has a noise variance for each point, as noise=[] gives an empty model, "
                "and the other has not"
            )
        if self.window not in (None, window):
            raise ValueError(f"its window is {window}, and the model's {self.window}")
        checkpoints.load_hyperparameters(self, state)
        self.window, self._given_noise = window, None
        if state["inputs"] is None:
            self.train_inputs = self.train_targets = None  # type: ignore[assignment]
            if noise is not None:
                self.likelihood.noise_covar.noise = noise.new_empty(0)
            return
        *inputs, targets = (tensor.to(device, copy=True) for tensor in (*state["inputs"], state["targets"]))
        data.as_targets(targets, inputs[0], tasks=tasks, allow_missing=True)
        noise = state.get("given_noise") if noise is None else state["noise"]
        noise = None if noise is None else noise.to(device, copy=True)
        self._store(Dataset(tuple(inputs), targets, noise, tasks))
        if noise is not None:
            self._with_given_noise(training_noise(self.likelihood, inputs))
