"""A drop-in ``ExactGP`` that is exact at every size, and adds and drops observations in O(n^2)."""

from __future__ import annotations

import inspect
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from ..compute.batches import fits_in
from ..inference.module_copies import independent_copy
from ..inference.noise import check_new_noise, per_point_noise
from ..inference.posterior import Cache, next_fork
from ..inputs import data, require_whole
from ..inputs.data import Inputs
from ..inputs.missing import observed_rows
from . import checkpoints
from .conditioned import ConditionedGP, task_count
from .dataset import Dataset
from .leave_one_out import LeaveOneOut, leave_one_out
from .likelihoods import PerPointNoise
from .paths import SamplePaths
from .watch import Watch


class ExactGP(ConditionedGP):
    """Subclass this in place of ``gpytorch.models.ExactGP``; ``forward`` and training stay as they are.

    :param train_inputs: Inputs ``(..., n, D)``, a tuple of such tensors, or ``None`` for a model without
        data. It may be passed as ``train_x``.
    :param train_targets: Targets ``(..., n)``, or ``(..., n, tasks)``. It may be passed as ``train_y``.
    :param likelihood: A Gaussian likelihood.
    :param window: The most observations to keep. The oldest are dropped, from the first data too.
    :param solve_dtype: The precision of the kernel and the solves, whatever the model's own.
    """

    window: int | None = None

    def __init__(
        self,
        train_inputs: Any = None,
        train_targets: Any = None,
        likelihood: Any = None,
        *,
        window: int | None = None,
        solve_dtype: torch.dtype = torch.float64,
        **aliases: Any,
    ) -> None:
        inputs, targets = aliases.pop("train_x", train_inputs), aliases.pop("train_y", train_targets)
        if solve_dtype not in (torch.float32, torch.float64):
            raise ValueError(f"solve_dtype must be torch.float64 or torch.float32, not {solve_dtype!r}.")
        if window is not None:
            require_whole(window, "window")
        if (inputs is None) != (targets is None):
            raise ValueError("Pass both inputs and targets, or None for both to start without data.")
        columns = data.column_names(inputs)
        if inputs is not None:
            inputs = data.as_inputs(data.separate_inputs(inputs, self._input_count()), None, None)
            # GPyTorch's users build a model first and switch its NaN policy on later; each use checks.
            targets = data.as_targets(targets, inputs[0], tasks=task_count(likelihood), allow_missing=True)
        super().__init__(inputs, targets, likelihood, **aliases)
        self.solve_dtype, self.window, self._columns = solve_dtype, window, columns
        self._slide(0)

    def observe(self, x: Any, y: Any, noise: Any = None, **options: Any) -> Self:
        """Add observations in place, in O(n^2) each. They are kept as data, without their graph.

        :param x: One point, or points ``(..., m, D)``.
        :param y: Their targets.
        :param noise: Their noise variances, if and only if the model has one for each point.
        :param options: Further arguments of ``forward``.
        """
        old, new = self._dataset(), self._new_data(x, y, noise)
        if old is not None and not fits_in(new.batch_shape, old.batch_shape):
            raise ValueError(
                f"Data of batch shape {tuple(new.batch_shape)} would add batches to a model of batch shape "
                f"{tuple(old.batch_shape)}. For that, use get_fantasy_model."
            )
        with self._all_or_nothing():
            trimmed = old is not None and len(new.batch_shape) > len(old.batch_shape)
            self._append(
                (new.with_batch_dims(len(old.batch_shape)) if old and trimmed else new).detached(), options
            )
        self._columns = self._columns or data.column_names(x)
        return self

    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None, **options: Any) -> Self:
        """A new model with more observations, which shares this one's factor and leaves it unchanged.

        Batch dimensions in front of the model's make a batch of models. Gradients reach the arguments.
        """
        new = self._new_data(inputs, targets, noise, batch_of_one=True)
        if self._cache is None:
            self._factorize(options)
        cache = self._cache
        model = independent_copy(self, shared=(cache, self._fork, self.train_inputs, self.train_targets))
        if cache is not None and self.train_inputs is not None:
            constant = not any(x.requires_grad for x in self.train_inputs)
            rows = self.train_inputs[0].shape[-2]
            model.__dict__["_fork"] = next_fork(
                self._fork, rows, cache.solution, new.inputs, new.noise, constant
            )
        model._append(new, options)
        if (
            cache
            and model._cache
            and model._cache.solution.lineage.origin is not cache.solution.lineage.origin
        ):
            # Our factor may be out of date, and then every sibling would make its own.
            self._factorize(options)
        return model

    def forget(self, indices: Any) -> Self:
        """Drop observations in place, in O(n^2) each.

        :param indices: Their current rows, oldest first: a number, a list, a slice or a mask.
        """
        dataset = self._dataset()
        if dataset is None:
            raise IndexError("The model holds no observations.")
        with self._all_or_nothing():
            self._drop(dataset, dataset.positions(indices))
        return self

    def leave_one_out(self, **options: Any) -> LeaveOneOut:
        """The prediction of each observation from all the others, in closed form and without a graph."""
        return leave_one_out(self, options)

    def watch(self, *points: Any, **options: Any) -> Watch:
        """A handle whose ``mean`` and ``variance`` at ``m`` points follow the model, at O(n m) per change."""
        return Watch(self, points, options)

    def sample_paths(
        self, n: int, *, features: int = 4096, generator: torch.Generator | None = None
    ) -> SamplePaths:
        """``n`` functions drawn from the current posterior, which can be evaluated anywhere.

        :param features: About how many random features carry the prior; its error falls as their root.
        """
        return SamplePaths(self, n, features, generator)

    def checkpoint(self) -> dict[str, Any]:
        """The hyperparameters and all data, for ``torch.save`` and ``torch.load(weights_only=True)``."""
        return checkpoints.save(self)

    def load_checkpoint(self, state: dict[str, Any]) -> Self:
        """Take over a ``checkpoint`` of a model that was built alike, whatever data this one holds.

        The model keeps its device and takes the checkpoint's float type. If anything does not match,
        it raises ``ValueError`` and changes nothing.
        """
        checkpoints.load(self, state)
        return self

    def set_train_data(
        self, inputs: Any = None, targets: Any = None, strict: bool = True, noise: Any = None
    ) -> None:
        """Replace the inputs, the targets or both, and with ``noise`` the per-point noise variances."""
        strict, columns = strict and self._has_data(), data.column_names(inputs)
        if inputs is not None:
            given = data.separate_inputs(inputs, self._input_count())
            inputs = data.as_inputs(
                given, self.train_inputs if strict else None, self._device(), self._columns
            )
            self._check_new_points(inputs)
        rows = inputs or self.train_inputs
        if targets is not None and rows is not None:
            targets = data.as_targets(targets, rows[0], tasks=task_count(self.likelihood))
        if noise is not None and rows is not None:
            noise = data.as_noise(noise, rows[0])
            check_new_noise(self.likelihood, noise)
        elif (
            isinstance(self.likelihood, PerPointNoise)
            and rows
            and rows[0].shape[-2] != self.likelihood.noise.shape[-1]
        ):
            check_new_noise(self.likelihood, None)
        super().set_train_data(inputs, targets, strict)
        if noise is not None:
            self.likelihood.noise_covar.noise = noise
        if inputs is not None:
            self._fork = None
            known = self._columns or []
            if len(known) != inputs[0].shape[-1] or (columns and set(columns) != set(known)):
                self._columns = columns
            if targets is not None:
                self._slide(0)

    def _check_new_points(self, inputs: Inputs) -> None:
        """Refuse inputs that are not points of the kernel's space, where the model can know that early."""

    def _input_count(self) -> int | None:
        """How many inputs ``forward`` takes, which tells a list of inputs from a list of rows."""
        if getattr(self, "train_inputs", None) is not None:
            return len(self.train_inputs or ())
        parameters = inspect.signature(self.forward).parameters.values()
        positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        return 1 if len(positional) == 1 and positional[0].kind != inspect.Parameter.VAR_POSITIONAL else None

    def _new_data(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        known, tasks = self.train_inputs, task_count(self.likelihood)
        inputs, targets = data.as_observations(
            x, y, known, self._device(), tasks, self._input_count(), batch_of_one, self._columns
        )
        noise = None if noise is None else data.as_noise(noise, inputs[0])
        check_new_noise(self.likelihood, noise)
        return Dataset(inputs, targets, noise, tasks)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        likelihood, state = self.likelihood, dict(self.__dict__)
        noise = per_point_noise(likelihood)
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(state)
            if noise is not None:
                likelihood.noise_covar.noise = noise
            raise

    def _append(self, new: Dataset, options: dict[str, Any]) -> None:
        self._slide(new.size)
        kept = new
        if self.window is not None and new.size > self.window:
            self._prior_moments(new.inputs, options)
            kept = new.select(slice(-self.window, None))
        self._store((self._dataset() or kept.select(slice(0))).followed_by(kept))
        try:
            self._factorize(options)
        except ValueError:
            # Name the row among the new points, not among all of them.
            self._prior_moments(data.like_inputs(new.inputs, self.train_inputs or ()), options)
            raise

    def _slide(self, room: int) -> None:
        """Drop the oldest observations until the window has ``room`` for more."""
        if self.window is not None and (dataset := self._dataset()) is not None:
            self._drop(dataset, list(range(min(dataset.size, dataset.size + room - self.window))))

    def _drop(self, dataset: Dataset, points: list[int]) -> None:
        if not points:
            return
        if self._cache is not None:
            solution = self._cache.solution
            rows = [row for row in _factor_rows(dataset, points) if row < solution.factor.size]
            solution = solution.without(rows) if rows else solution
            self._remember(Cache(solution) if solution.factor.size and not solution.stored else None)
        if self._fork is not None:
            self._fork = self._fork._replace(rows=self._fork.rows - bisect_left(points, self._fork.rows))
        self._store(dataset.without(points))


def _factor_rows(dataset: Dataset, points: list[int]) -> list[int]:
    """The rows of the factor that belong to some observations: one for each task that is not missing."""
    tasks = dataset.tasks or 1
    rows = [point * tasks + task for point in points for task in range(tasks)]
    observed = observed_rows(dataset.targets.flatten(-dataset.event_dims))
    if observed is None:
        return rows
    places = {row: place for place, row in enumerate(observed.tolist())}
    return [places[row] for row in rows if row in places]
