"""What makes a covariance function of this library an ordinary GPyTorch kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..compute.batches import broadcast
from ..compute.host import reads_in_float64
from ..compute.precision import safe_dtype
from ..compute.sizes import require_memory
from ..compute.transforms import is_transformed, may_differentiate
from ..inference.binding import UNPLACED, active_columns
from ..inference.covariances import Covariance
from ..inference.gpytorch_internals import module_tables, own_batch_shape, restore_active_dims
from ..inference.hyperparameters import set_checked
from ..inputs import as_floats
from ..inputs.axes import unlabelled
from ..inputs.columns import column_names, in_column_order
from ..predictions.strategy import prediction_strategy
from .inducing import hold_inducing_points
from .named_columns import place_columns

_GPYTORCH_OPTIONS = set(inspect.signature(gpytorch.kernels.Kernel.__init__).parameters) - {"self", "kwargs"}


def _are_same_points(x: Tensor, y: Tensor) -> bool:
    """GPyTorch cuts its rows and columns from one tensor separately, so equal sides are rarely one object."""
    return x is y or (not (may_differentiate(x) or y.requires_grad) and x.dtype == y.dtype and x.is_set_to(y))


def _read(name: str, kernel: gpytorch.kernels.Kernel) -> Tensor:
    return getattr(kernel, name)


def _write(name: str, kernel: gpytorch.kernels.Kernel, value: Tensor) -> None:
    setattr(kernel, name, value)


class CovarianceKernel(gpytorch.kernels.Kernel):
    """A kernel whose values come from :meth:`covariance`."""

    #: The precision that ``forward`` computes in before it rounds, if not that of the points.
    working_dtype: torch.dtype | None = None
    #: The ``active_dims``, if they were given by name.
    active_names: tuple[str, ...] = ()

    def __init__(self, **options: Any) -> None:
        # GPyTorch swallows keywords that it does not know, misspelt ones included.
        if unknown := set(options) - _GPYTORCH_OPTIONS:
            raise TypeError(
                f"{type(self).__name__} got unknown arguments {sorted(unknown)}. Besides its own it takes "
                f"{sorted(_GPYTORCH_OPTIONS)}. Set a lengthscale afterwards, with kernel.lengthscale = value."
            )
        if options.get("batch_shape") is not None:
            options["batch_shape"] = torch.Size(options["batch_shape"])
        columns: Any = options.get("active_dims")
        columns = [columns] if isinstance(columns, str) else columns
        is_listed = isinstance(columns, Iterable) and not isinstance(columns, Tensor)
        names = tuple(str(column) for column in columns if isinstance(column, str)) if is_listed else ()
        if names:
            if len(names) != len(columns):
                raise TypeError(
                    f"active_dims takes the names of columns or their numbers, not both: {columns!r}."
                )
            options["active_dims"] = [UNPLACED] * len(names)
        super().__init__(**options)
        if names:
            self.active_names = names

    def covariance(self, dtype: torch.dtype) -> Covariance:
        """The covariance function at the current hyperparameters.

        :param dtype: The float type to compute in.
        :meta private:
        """
        raise NotImplementedError

    def covariance_at(self, points: Tensor) -> Covariance:
        """:meth:`covariance`, for a kernel that must know the width of the points too.

        :param points: Any number of points, in the float type to compute in.
        :meta private:
        """
        return self.covariance(points.dtype)

    def why_definite(self) -> str | None:
        """The theorem that makes the kernel positive definite at every reachable value, if one does.

        :meta private:
        """
        return None

    def _any_parameter(self) -> Tensor:
        return next(self.parameters(), torch.empty(0))

    def as_covariance(self, points: Tensor) -> Covariance | None:
        """:meth:`covariance_at`, unless a subclass computes something else in its ``forward``.

        :param points: Any number of points, in the float type to compute in.
        :meta private:
        """
        return self.covariance_at(points) if type(self).forward is CovarianceKernel.forward else None

    @property
    def batch_shape(self) -> torch.Size:
        """As in GPyTorch, which walks all modules for it, several times in each call."""
        wraps = any(
            isinstance(child, (gpytorch.kernels.Kernel, torch.nn.ModuleList))
            for child in module_tables(self)[0].values()
        )
        return super().batch_shape if wraps else own_batch_shape(self)

    @batch_shape.setter
    def batch_shape(self, shape: torch.Size) -> None:
        gpytorch.kernels.Kernel.batch_shape.fset(self, shape)

    @property
    def is_stationary(self) -> bool:
        """False: GPyTorch takes it to mean a function of ``x - y``, with Toeplitz structure on grids."""
        return False

    @reads_in_float64
    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor:
        try:
            if last_dim_is_batch:
                raise ValueError(
                    "The coordinates of a point are not a batch here. Leave out last_dim_is_batch."
                )
            dtype = torch.promote_types(x1.dtype, x2.dtype)
            dtype = dtype if dtype.is_floating_point else self._any_parameter().dtype
            working = self.working_dtype or safe_dtype(dtype, x1.device)
            covariance = self.covariance_at(x1[..., :0, :].to(working))
            x = covariance.prepare(x1.to(working))
            if x1.requires_grad and not (is_transformed() or torch.compiler.is_compiling()):
                hold_inducing_points(self, covariance, x1)
            y = x if _are_same_points(x1, x2) else covariance.prepare(x2.to(working))
            if working != dtype and not diag:
                # The matrix is held in both types at once.
                pairs = (
                    broadcast(x.shape[:-2], y.shape[:-2], self.batch_shape).numel()
                    * x.shape[-2]
                    * y.shape[-2]
                )
                require_memory(1.5 * pairs, x, "This kernel matrix", "Pass fewer points at a time.")
            return (covariance.along(x, y) if diag else covariance.matrix(x, y)).to(dtype)
        except BaseException:
            restore_active_dims()
            raise

    def __call__(self, x1: Any, x2: Any = None, diag: bool = False, **options: Any) -> Any:
        sides = [x if x is None else self._read_points(x) for x in (x1, x2)]
        if diag and self.batch_shape:
            # GPyTorch takes an n x n result for a whole matrix, even where the batch has size n.
            sides = [
                x
                if x is None or x.dim() < 2
                else x.expand(*broadcast(x.shape[:-2], self.batch_shape), -1, -1)
                for x in sides
            ]
        return super().__call__(*sides, diag=diag, **options)

    def _read_points(self, x: Any) -> Tensor:
        if self.active_names:
            if not hasattr(self, "table_names") and (names := column_names(x)):
                place_columns(self, names)
            # This refuses a kernel that has met no names.
            active_columns(self)
            x = in_column_order(x, getattr(self, "table_names", None))
        if isinstance(x, Tensor):
            return unlabelled(x)
        return as_floats(x, "the points", self._any_parameter().device)

    def prediction_strategy(self, *arguments: Any, **named: Any) -> Any:
        return prediction_strategy(*arguments, **named)

    def __getitem__(self, index: Any) -> CovarianceKernel:
        return self._keeping_active_dims(lambda: super(CovarianceKernel, self).__getitem__(index))

    def expand_batch(self, *sizes: Any) -> CovarianceKernel:
        return self._keeping_active_dims(lambda: super(CovarianceKernel, self).expand_batch(*sizes))

    def _keeping_active_dims(self, rebatch: Callable[[], CovarianceKernel]) -> CovarianceKernel:
        """GPyTorch indexes and expands every buffer, although this one has no batch dimensions."""
        active_dims: Tensor | None = self.active_dims  # type: ignore[has-type]
        self.active_dims = None
        try:
            kernel = rebatch()
        finally:
            self.active_dims = active_dims
        kernel.active_dims = active_dims
        return kernel


class SpaceKernel(CovarianceKernel):
    """A kernel on a ``space``, with a lengthscale."""

    has_lengthscale = True

    def distances(self, points: Tensor) -> Tensor:
        """Distances between points in the lengthscale's units, from which a fit takes its starting value.

        :param points: Points ``(N, D)``.
        :meta private:
        """
        return self.space.pairwise(points, points)

    def natural_values(self, points: Tensor) -> dict[str, Tensor]:
        """By raw name, values of other parameters that suit these points. :meth:`distances` assumes them.

        :param points: Points ``(N, D)``.
        :meta private:
        """
        return {}

    @property
    def lengthscale(self) -> Tensor:
        """The lengthscale, in the units of the space's distance."""
        return self.raw_lengthscale_constraint.transform(self.raw_lengthscale)

    @lengthscale.setter
    def lengthscale(self, value: Any) -> None:
        set_checked(self, "lengthscale", value)

    def _register_positive(self, name: str, start: float, constraint: Interval, prior: Prior | None) -> None:
        """Add a learned number, with one value for each batch, behind the property ``name``."""
        self.register_parameter(
            f"raw_{name}", torch.nn.Parameter(self.raw_lengthscale.new_zeros(self.batch_shape))
        )
        self.register_constraint(f"raw_{name}", constraint)
        set_checked(self, name, start)
        if prior is not None:
            self.register_prior(f"{name}_prior", prior, partial(_read, name), partial(_write, name))

    def _any_parameter(self) -> Tensor:
        return self.raw_lengthscale

    def _allow_ard_on_embedding(self, width: int | None) -> None:
        # GPyTorch would compare the count with the width of the points, not that of their embedding.
        if self.ard_num_dims != width:  # type: ignore[has-type]
            self.ard_num_dims = None
