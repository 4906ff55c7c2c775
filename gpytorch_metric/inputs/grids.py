"""Coordinates that span a grid, which is one set of points and not a batch of sets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .axes import Axes, Axis
from .columns import is_named_array
from .labels import aligned, axes_of


def broadcast_by_label(**coordinates: Any) -> tuple[dict[str, Any], Axes]:
    """Coordinates whose entries match by position, and the axes that their labels give to the points."""
    axes: dict[Any, Axis] = {}
    if all(map(is_named_array, coordinates.values())):
        # The dimensions of a whole field come first, so that the points have that field's shape.
        for values in sorted(coordinates.values(), key=lambda values: -values.ndim):
            axes |= {axis.name: axis for axis in axes_of(values) if axis.name not in axes}
        for name, values in coordinates.items():
            spanned = tuple(axis for dim, axis in axes.items() if dim in values.dims)
            absent = [dim for dim in axes if dim not in values.dims]
            coordinates[name] = aligned(values, spanned, name).expand_dims(absent).transpose(*axes)
        return coordinates, tuple(axes.values())
    first = next(filter(None, map(axes_of, coordinates.values())), ())
    return {name: aligned(values, first, name) for name, values in coordinates.items()}, first


def grid_axes(coordinates: Sequence[Tensor]) -> Axes:
    """The axes of coordinates of one shape, if each runs along one dimension, as from ``meshgrid``."""
    dims = range(coordinates[0].dim())
    if len(dims) < 2 or not coordinates[0].numel():
        return ()
    labels: dict[int, Any] = {}
    for values in coordinates:
        varying = [dim for dim in dims if not torch.equal(values, values.narrow(dim, 0, 1).expand_as(values))]
        if len(varying) > 1:
            return ()
        for dim in varying:
            line = values[tuple(slice(None) if other == dim else 0 for other in dims)]
            labels[dim] = line.detach().cpu().numpy().copy()
    return tuple(Axis(None, labels[dim]) for dim in dims) if len(labels) == len(dims) else ()
