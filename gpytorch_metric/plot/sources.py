"""Read what is to be drawn from a model, a function of the points, or plain values."""

from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import GP

from ..diagnostics.process import observed_points, space_of
from ..inputs import device_of, require_choice
from ..inputs.data import points_for
from ..kernels.base import SpaceKernel
from ..kernels.theorems import parts_with_columns
from ..models.predictions import predict
from ..spaces import Circle, Torus
from ..spaces.base import point_set
from .canvas import array

_QUANTITIES = ("mean", "stddev", "variance")


def require_like(space: Any, example: Any) -> None:
    """Refuse a space of another kind or dimension than ``example``. An unknown one passes."""
    if space is not None and not (
        isinstance(point_set(space), type(example)) and space.width == example.width
    ):
        raise ValueError(f"This picture is of a space like {example!r}, but got {space!r}.")


def _periods(space: Any) -> tuple[float, ...]:
    space = point_set(space)
    return (space.period,) if isinstance(space, Circle) else space.periods if isinstance(space, Torus) else ()


def periods_of(source: Any, given: Any, default: Circle | Torus) -> tuple[float, ...]:
    """The period of each column: from the ``given`` space, a model's kernel, or else a function's default."""
    space = space_of(source) if given is None else given
    if space is not None or not isinstance(source, GP):
        require_like(space, default)
        return _periods(default if space is None else space)
    kernel = getattr(source, "covar_module", None)
    found = {
        pair
        for part, columns in (parts_with_columns(kernel) if isinstance(kernel, Kernel) else ())
        if isinstance(part, SpaceKernel)
        for pair in zip(columns or range(default.width), _periods(part.space), strict=False)
    }
    if sorted(column for column, _ in found) != list(range(default.width)):
        raise ValueError(
            f"The model's kernel does not name one period for each coordinate. Pass space=, like {default!r}."
        )
    return tuple(period for _, period in sorted(found))


@torch.no_grad()
def values_at(source: Any, points: torch.Tensor, quantity: str = "mean") -> np.ndarray:
    """One number for each of the points ``(..., D)``. NaN is allowed, and is left blank."""
    require_choice(quantity, "quantity", _QUANTITIES)
    shape, rows = points.shape[:-1], points.flatten(0, -2).to(device_of(source))
    if isinstance(source, Kernel):
        raise TypeError(
            "A kernel has no values to draw. Pass a model, such as MetricGP(x, y, kernel).eval()."
        )
    if isinstance(source, GP):
        source = getattr(predict(source, rows), quantity)
    values = array(source(rows) if callable(source) else source)
    if values.shape not in (shape, (len(rows),), (len(rows), 1)):
        raise ValueError(
            f"Expected one value for each point, in shape {tuple(shape)}, but got {values.shape}."
        )
    if not np.isfinite(values).any():
        raise ValueError("None of the values is a finite number, so there is nothing to draw.")
    return values.reshape(shape)


def sample_points(source: Any, samples: Any, width: int) -> np.ndarray:
    """The points to mark, ``(n, width)``: a model's own for ``True``, none for ``False``, or those given."""
    if samples is None or isinstance(samples, (bool, np.bool_)):
        observed = observed_points(source) if samples else None
        samples = np.empty(0) if observed is None else observed
    points = array(points_for(source, samples, "samples"))
    if points.size and points.shape[1:] != (width,) and not (points.ndim == 1 and width == 1):
        raise ValueError(f"samples must have shape (n, {width}), not {points.shape}.")
    return points.reshape(-1, width)
