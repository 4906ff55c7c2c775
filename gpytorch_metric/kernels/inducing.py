"""Keep GPyTorch's learned inducing points on the manifolds of the kernels that read them.

GPyTorch wraps them in a plain parameter, which any optimiser pushes off. It has no hook after a step, but
looks the parameter up before each use. So the first kernel to meet such points makes that look-up project.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..compute.host import float64_device
from ..compute.stamp import Stamp
from ..compute.transforms import is_transformed
from ..inference.covariances import Covariance, Factors
from ..inference.gpytorch_internals import inducing_owners, module_tables, set_parameter_table
from ..spaces.base import point_set

_NAME = "inducing_points"


class ProjectingTable(dict[str, Any]):
    """A module's parameters, of which the inducing points are on their manifolds whenever they are read."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        #: The geoopt manifold of each group of columns.
        self.manifolds: dict[tuple[int, ...], Any] = {}
        #: The kernels whose columns are among those.
        self.kernels: WeakSet[nn.Module] = WeakSet()
        self._projected: Stamp | None = None

    @torch.no_grad()
    def _project(self) -> None:
        points = self.get(_NAME)
        if type(points) is not nn.Parameter or is_transformed():
            return
        if self._projected is None or not self._projected.holds([points]):
            # A step that has diverged is left for the kernel to name.
            for columns, manifold in self.manifolds.items() if points.isfinite().all() else ():
                nearest = manifold.projx(
                    points[..., list(columns)].to(float64_device(points.device)).double()
                )
                points.data[..., list(columns)] = nearest.to(points.dtype).to(points.device)
            self._projected = Stamp([points])

    def __getitem__(self, name: str) -> Any:
        self._project()
        return super().__getitem__(name)

    def items(self) -> Any:
        self._project()
        return super().items()

    def __deepcopy__(self, memo: dict[int, Any]) -> ProjectingTable:
        twin = ProjectingTable(copy.deepcopy(dict(self.items()), memo))
        twin.manifolds = dict(self.manifolds)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A saved module is GPyTorch's own again, until a kernel meets its points.
        return dict, (list(self.items()),)


def _columns_among(x: Tensor, points: Tensor) -> list[int] | None:
    """Which columns of the inducing ``points`` the first rows of ``x`` are, if they are no others."""
    x, points = (side.detach().reshape(-1, *side.shape[-2:])[0] for side in (x, points.to(x.device)))
    if len(x) < len(points):
        return None
    columns: list[int] = []
    for equal in (x[: len(points), :, None] == points[:, None, :]).all(0).tolist():
        if not (free := [place for place, same in enumerate(equal) if same and place not in columns]):
            return None
        columns.append(free[0])
    return columns


def _manifolds(factors: Factors) -> dict[tuple[int, ...], Any]:
    found = {}
    for columns, space in factors:
        if not space.is_flat:
            with suppress(NotImplementedError):
                found[tuple(columns)] = point_set(space).to_geoopt()  # type: ignore[arg-type]
    return found


def hold_inducing_points(kernel: nn.Module, covariance: Covariance, x: Tensor) -> None:
    """If ``x`` begins with the learned inducing points of a caller, keep those on the kernel's manifolds."""
    for owner in inducing_owners():
        table = module_tables(owner)[1]
        is_known = isinstance(table, ProjectingTable) and kernel in table.kernels
        if is_known or type(points := table.get(_NAME)) is not nn.Parameter or not x.numel():
            continue
        if (columns := _columns_among(x, points)) is not None:
            if not isinstance(table, ProjectingTable):
                set_parameter_table(owner, table := ProjectingTable(table))
            table.manifolds |= _manifolds(covariance.factors(columns))
            table.kernels.add(kernel)
