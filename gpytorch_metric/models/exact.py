"""A drop-in ``ExactGP`` that is exact at every size, and adds and drops observations in O(n^2)."""

from __future__ import annotations

import inspect
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, Self

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models.exact_prediction_strategies import InterpolatedPredictionStrategy

from ..inference.module_copies import independent_copy
from ..inference.noise import check_new_noise
from ..inputs import data, paired
from ..inputs.data import Inputs
from ..inputs.labels import at_rows
from ..inputs.missing import observed_rows
from ..inputs.pairs import row_labels
from ..solvers.dense.forks import next_fork
from ..solvers.dense.posterior import DenseCache
from .conditioned import ConditionedGP
from .dataset import Dataset
from .likelihoods import PerPointNoise, task_count
from .paths import SamplePaths
from .steady import SteadyGP
from .transaction import change_data, lock_of
from .watch import Watch


class ExactGP(SteadyGP):
    r"""Subclass this in place of ``gpytorch.models.ExactGP``; ``forward`` and training stay as they are.

    Its posterior is that of :class:`MetricGP`, with the mean
    :math:`m(x) + k(x, X) (K + \Sigma)^{-1} (y - m(X))`: equations (2) and (3) of `Koepernik and Pfaff (2021),
    JMLR 22(244) <https://jmlr.org/papers/v22/>`__. It is exact at every size, whatever GPyTorch's solver
    settings.

    >>> class MyGP(gm.ExactGP):
    ...     def __init__(self, x, y):
    ...         super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
    ...         self.kernel = ScaleKernel(gpytorch.kernels.RBFKernel())
    ...
    ...     def forward(self, x):
    ...         return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))
    >>> x = torch.rand(20, 2)
    >>> model = MyGP(x, x.sum(-1)).eval().observe([0.5, 0.5], 1.0)
    >>> model(x[:3]).mean.shape
    torch.Size([3])

    :param train_inputs: Inputs ``(..., n, D)``, a tuple of such tensors, or ``None`` for a model without
        data. It may be passed as ``train_x``.
    :param train_targets: Targets ``(..., n)``, or ``(..., n, tasks)``. It may be passed as ``train_y``.
    :param likelihood: A Gaussian likelihood.
    :param window: The most observations to keep. The oldest are dropped, from the first data too.
    :param solve_dtype: The precision of the kernel and the solves, whatever the model's own.
    :param aliases: ``train_x`` and ``train_y``.
    :raises ValueError: For data that is not finite or whose shapes differ, or another ``solve_dtype`` than
        float32 or float64.
    :raises FactorizationError: In a call, if the covariance is singular. No jitter is added.
    """

    checkpoint_kind = "exact"

    def __init__(
        self,
        train_inputs: Any = None,
        train_targets: Any = None,
        likelihood: Likelihood | None = None,
        *,
        window: int | None = None,
        solve_dtype: torch.dtype = torch.float64,
        **aliases: Any,
    ) -> None:
        inputs, targets = aliases.pop("train_x", train_inputs), aliases.pop("train_y", train_targets)
        if solve_dtype not in (torch.float32, torch.float64):
            raise ValueError(f"solve_dtype must be torch.float64 or torch.float32, not {solve_dtype!r}.")
        if (inputs is None) != (targets is None):
            raise ValueError("Pass both inputs and targets, or None for both to start without data.")
        inputs, targets, _ = paired(inputs, targets)
        columns, tables = data.column_names(inputs), (inputs, targets)
        if inputs is not None:
            inputs = data.as_inputs(data.separate_inputs(inputs, self._input_count()), None, None)
            # GPyTorch's users build a model first and switch its NaN policy on later; each use checks.
            targets = data.as_targets(targets, inputs[0], tasks=task_count(likelihood), allow_missing=True)
        super().__init__(inputs, targets, likelihood, **aliases)
        self.solve_dtype, self._columns = solve_dtype, columns
        self._row_labels = None if inputs is None else row_labels(*tables, inputs[0].shape[-2])
        self._name_targets(tables[1])
        self._set_window(window)
        self._slide(0)

    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None, **options: Any) -> Self:
        """A new model with more observations, which shares this one's factor and leaves it unchanged.

        :param inputs: Points ``(..., m, D)``. Batch dimensions in front of the model's make a batch of
            models. Gradients reach them.
        :param targets: Their targets ``(..., m)``, likewise.
        :param noise: Their noise variances, as for ``observe``.
        :param options: Further arguments of ``forward``.
        :return: A model of this class, in O(n^2) for each new point.
        """
        with lock_of(self):
            new = self._read_observations(inputs, targets, noise, batch_of_one=True)
            if isinstance(self.prediction_strategy, InterpolatedPredictionStrategy):
                # GPyTorch updates a grid in constant time, but ruins the model that it copies if that fails.
                twin = independent_copy(self, shared=(self.prediction_strategy,))
                known_noise = {} if new.noise is None else {"noise": new.noise}
                stock = super(ConditionedGP, twin).get_fantasy_model
                return stock(list(new.inputs), new.targets, **known_noise, **options)
            if self._cache is None:
                self._factorize(options)
            cache, known = self._cache, self.train_inputs
            model = self._twin()
            if not isinstance(cache, DenseCache) or known is None:
                model._append(new, options)
                return model
            constant = not any(x.requires_grad for x in known)
            model.__dict__["_fork"] = next_fork(
                self._fork, known[0].shape[-2], cache.solution, new.inputs, new.noise, constant
            )
            model._append(new, options)
            grown = model._cache
            if isinstance(grown, DenseCache) and not grown.solution.descends_from(cache.solution):
                # Our factor may be out of date, and then every sibling would make its own.
                self._factorize(options)
            return model

    def watch(self, *points: Any, **options: Any) -> Watch:
        """A handle whose ``mean`` and ``variance`` follow the model, at O(n m) per change.

        :param points: The points ``(..., m, D)``, as for a call.
        :param options: Further arguments of ``forward``.
        :return: A :class:`Watch`, with results ``(..., m)``.
        """
        return Watch(self, points, options)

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

    def set_train_data(
        self, inputs: Any = None, targets: Any = None, strict: bool = True, noise: Any = None
    ) -> None:
        """Replace the data, as in GPyTorch.

        :param inputs: New points, or ``None`` to keep them.
        :param targets: New targets, or ``None`` to keep them.
        :param strict: Whether shapes, float types and devices must stay as they are.
        :param noise: New variances, as for ``observe``.
        """
        change_data(self, lambda: self._replace_data(*self._paired(inputs, targets, noise), strict))

    def _replace_data(self, inputs: Any, targets: Any, noise: Any, strict: bool) -> None:
        strict, columns = strict and self._has_data(), data.column_names(inputs)
        tables = inputs, targets
        if inputs is None:
            targets, noise = (
                at_rows(targets, self._row_labels, "y"),
                at_rows(noise, self._row_labels, "noise"),
            )
        else:
            given = data.separate_inputs(inputs, self._input_count())
            inputs = data.as_inputs(
                given, self.train_inputs if strict else None, self.data_device(), self._columns
            )
            self._check_new_points(inputs)
            if self.train_functionals is not None and (strict or targets is None):
                raise ValueError(
                    "This model holds gradients or averages, which new points would turn into values. To "
                    "replace all its data by values, pass inputs, targets and strict=False."
                )
        rows = inputs or self.train_inputs
        if targets is not None and rows is not None:
            targets = data.as_targets(targets, rows[0], tasks=task_count(self.likelihood))
        if noise is not None and rows is not None:
            noise = data.as_noise(noise, rows[0])
            self._check_new_noise(noise)
        elif (
            isinstance(self.likelihood, PerPointNoise)
            and rows
            and rows[0].shape[-2] != self.likelihood.noise.shape[-1]
        ):
            check_new_noise(self.likelihood, None)
        super().set_train_data(inputs, targets, strict)
        if noise is not None or inputs is not None:
            self._store_noise(noise)
        if inputs is not None:
            self._fork = self.train_functionals = None
            self._row_labels = row_labels(*tables, inputs[0].shape[-2])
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

    def _extend(self, old: Dataset, new: Dataset, options: dict[str, Any]) -> None:
        if not options and self._extend_steadily(old, new):
            return
        self._store(old.followed_by(new))
        try:
            self._factorize(options)
        except ValueError:
            # Name the row among the new points, not among all of them.
            self._check_points(data.like_inputs(new.inputs, old.inputs), options)
            raise

    def _drop(self, dataset: Dataset, rows: list[int]) -> None:
        if rows and self._cache is not None:
            self._remember(self._cache.without(_factor_rows(self._in_components(dataset), rows)))
        if self._fork is not None:
            self._fork = self._fork._replace(rows=self._fork.rows - bisect_left(rows, self._fork.rows))
        super()._drop(dataset, rows)

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        self.__dict__.update(_cache=None, _fork=None)
        super(ExactGP, self.train())._load_state(state, device)


def _factor_rows(dataset: Dataset, points: list[int]) -> list[int]:
    """The rows of the factor that belong to some observations: one for each task that is not missing."""
    tasks = dataset.tasks or 1
    rows = [point * tasks + task for point in points for task in range(tasks)]
    observed = observed_rows(dataset.targets.flatten(-dataset.event_dims))
    if observed is None:
        return rows
    places = {row: place for place, row in enumerate(observed.tolist())}
    return [places[row] for row in rows if row in places]
