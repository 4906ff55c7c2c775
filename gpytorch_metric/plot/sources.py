"""Read what is to be drawn from a model, a function of the points, or plain values."""

from typing import Any

import numpy as np
import torch
from gpytorch.models import GP

from ..diagnostics.process import device_of, point_set, predict, space_of
from .canvas import array

_QUANTITIES = ("mean", "stddev", "variance")


def manifold_of(source: Any, given: Any, kind: type, default: Any) -> Any:
    """The ``given`` space, or else that of a model's kernel, or else the default."""
    space = space_of(source) if given is None else given
    space = default if space is None else point_set(space)
    if not isinstance(space, kind) or space.width != default.width:  # type: ignore[attr-defined]
        raise ValueError(f"This picture is of a space like {default!r}, but got {space!r}.")
    return space


@torch.no_grad()
def values_at(source: Any, points: torch.Tensor, quantity: str = "mean") -> np.ndarray:
    """One number for each of the points ``(..., D)``. NaN is allowed, and is left blank."""
    if quantity not in _QUANTITIES:
        raise ValueError(f"quantity must be one of {_QUANTITIES}, not {quantity!r}.")
    shape, rows = points.shape[:-1], points.flatten(0, -2).to(device_of(source))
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
    if isinstance(samples, bool):
        inputs = getattr(source, "train_inputs", None) if samples else None
        samples = inputs[0] if inputs else np.empty(0)
    points = array(samples, "samples")
    if points.size and points.shape[1:] != (width,) and not (points.ndim == 1 and width == 1):
        raise ValueError(f"samples must have shape (n, {width}), not {points.shape}.")
    return points.reshape(-1, width)
