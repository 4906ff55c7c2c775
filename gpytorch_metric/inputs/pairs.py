"""Pair points with their targets and noise by the labels that their containers carry."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .axes import Axes
from .columns import column_names, in_order_of_targets, is_named_array
from .containers import as_tensor
from .grids import grid_axes
from .labels import aligned, aligned_vectors, axes_of


def paired(x: Any, y: Any, noise: Any = None, *, batch_shape: Sequence[int] = ()) -> tuple[Any, Any, Any]:
    """Points, targets and noise whose rows match by position.

    Labelled targets and noise are put in the order of the points' labels, and a field on a grid becomes
    one list of points and one of values. Whatever has no labels comes back as it is.

    :param batch_shape: The model's own. Data of that batch shape is a batch, and never a grid.
    :raises ValueError: If labels do not match one to one.
    """
    if is_named_array(x) and is_named_array(y):
        x = with_coordinates_last(x, y)
    axes = axes_of_points(x)
    if x is None or y is None or (not axes and isinstance(x, Tensor) and isinstance(y, Tensor)):
        return x, y, noise
    axes = axes or stacked_grid_axes(x)
    y = aligned(y, axes, "y")
    noise = aligned(noise, axes or axes_of(y)[-max(getattr(x, "ndim", 0) - 1, 1) :], "noise")
    shape = tuple(getattr(x, "shape", ())[:-1])
    if len(shape) < 2:
        return x, y, noise
    targets = as_tensor(y, "y", x.device if isinstance(x, Tensor) else None)
    if shape[:-1] == tuple(batch_shape) and targets.dim() <= len(shape):
        return x, y, noise
    if targets.shape[-len(shape) :] != shape:
        if axes and targets.dim() > 1:
            raise ValueError(
                f"x is a grid of shape {shape}, but y has shape {tuple(targets.shape)}. Give one value for "
                "each point of the grid; y may need to be transposed."
            )
        return x, y, noise
    if not axes and isinstance(y, Tensor):
        return x, y, noise
    if not axes and not is_named_array(y):
        warnings.warn(
            f"x and y are read as a batch of shape {shape[:-1]}, with one independent GP for each. For one "
            "function, flatten both: x.reshape(-1, x.shape[-1]) and y.ravel(). For a batch, pass tensors.",
            stacklevel=2,
        )
        return x, y, noise
    noise = _flat_noise(noise, shape, targets.device)
    return _flat_points(x), _flat_field(targets, shape), noise


def paired_vectors(x: Any, y: Any, noise: Any = None) -> tuple[Any, Any, Any]:
    """:func:`paired` for targets ``(..., n, T)`` that have a vector, or several tasks, at each point."""
    axes = axes_of_points(x)
    noise = in_order_of_targets(noise, y)
    are_series = all(hasattr(values, "iloc") and values.ndim == 1 for values in (x, y))
    if are_series and len(x) > 1 and not x.index.isin(y.index).any():
        # Both may be one row of a table, whose index names columns.
        return x, y, noise
    if len(axes) < 2:
        return x, aligned_vectors(y, axes, "y"), aligned_vectors(noise, axes or axes_of(y)[:1], "noise")
    shape, is_by_component = tuple(x.shape[:-1]), getattr(noise, "ndim", 0) == len(axes) + 1
    noise = (aligned_vectors if is_by_component else aligned)(noise, axes, "noise")
    targets = as_tensor(aligned_vectors(y, axes, "y"), "y", x.device if isinstance(x, Tensor) else None)
    if targets.shape[:-1] != shape:
        raise ValueError(
            f"x is a grid of shape {shape}, but y has shape {tuple(targets.shape)}. Give one vector for each "
            "point of the grid, along the last dimension."
        )
    if is_by_component and noise.shape[:-1] == shape:
        return (
            _flat_points(x),
            targets.flatten(0, -2),
            as_tensor(noise, "noise", targets.device).flatten(0, -2),
        )
    return _flat_points(x), targets.flatten(0, -2), _flat_noise(noise, shape, targets.device)


def output_names(x: Any, y: Any) -> list[str] | None:
    """The names of the several outputs in ``y``, along whichever dimension an xarray has them."""
    return column_names(aligned_vectors(y, axes_of_points(x), "y") if is_named_array(y) else y)


def axes_of_points(x: Any) -> Axes:
    """The labelled dimensions of some points, without that of their coordinates."""
    axes = axes_of(x)
    return axes[:-1] if is_named_array(x) and x.ndim > 1 else axes


def stacked_grid_axes(x: Any) -> Axes:
    """The axes of a NumPy array of stacked ``meshgrid`` coordinates; none for other points."""
    return grid_axes(as_tensor(x, "x").unbind(-1)) if isinstance(x, np.ndarray) and x.ndim > 2 else ()


def flat_average(x: Any, weights: Any) -> tuple[Any, Any]:
    """The points and weights of an average, paired by their labels. A grid becomes one list of points."""
    axes = axes_of_points(x) or stacked_grid_axes(x)
    if len(axes) < 2:
        return x, aligned(weights, axes, "weights")
    if weights is None:
        return _flat_points(x), None
    shape = tuple(x.shape[:-1])
    if is_named_array(weights) and any(axis.name in weights.dims for axis in axes):
        # Areas often depend on the latitude alone.
        absent = {
            axis.name: size for axis, size in zip(axes, shape, strict=True) if axis.name not in weights.dims
        }
        weights = weights.expand_dims(absent)
    weights = as_tensor(aligned(weights, axes, "weights"), "weights")
    sizes = weights.shape[-len(shape) :]
    if len(sizes) != len(shape) or any(
        size not in (1, full) for size, full in zip(sizes, shape, strict=True)
    ):
        raise ValueError(
            f"x is a grid of shape {shape}, but the weights have shape {tuple(weights.shape)}. Give one for "
            "each point of the grid, with a size of 1 in a dimension along which they do not change."
        )
    return _flat_points(x), weights.expand(*weights.shape[: -len(shape)], *shape).flatten(-len(shape))


def row_as_table(x: Any, y: Any, tasks: int | None) -> Any:
    """A pandas Series beside the targets of one point is a row, whose index names the columns."""
    is_row = hasattr(x, "iloc") and x.ndim == 1 and len(x) > 1 and as_tensor(y, "y").numel() == (tasks or 1)
    return x.to_frame().T if is_row else x


def with_coordinates_last(x: Any, y: Any) -> Any:
    """The one dimension of ``x`` that ``y`` lacks holds the coordinates of a point."""
    lacking = [dim for dim in x.dims if dim not in y.dims]
    if not lacking and x.ndim > 1:
        return x.expand_dims("coordinate", -1)
    return x.transpose(..., *lacking) if len(lacking) == 1 else x


def _flat_points(x: Any) -> Any:
    if column_names(x):
        return x.stack(point=x.dims[:-1], create_index=False).transpose("point", ...)
    return as_tensor(x, "x").flatten(0, -2)


def _flat_noise(noise: Any, shape: tuple[int, ...], device: torch.device) -> Any:
    dims: int = getattr(noise, "ndim", 0)
    if not (dims or isinstance(noise, (list, tuple))):
        return noise
    noise = as_tensor(noise, "noise", device)
    if noise.shape[-len(shape) :] != shape:
        raise ValueError(
            f"x is a grid of shape {shape}, but noise has shape {tuple(noise.shape)}. Give one variance for "
            "each point of the grid, or one number for all."
        )
    return _flat_field(noise, shape)


def _flat_field(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Files keep a single time or depth as a dimension, which is no batch."""
    return values.flatten(0 if values.shape[: -len(shape)].numel() == 1 else -len(shape))
