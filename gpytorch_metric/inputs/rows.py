"""The labels of a model's rows, and later columns or fields read by them."""

import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from .axes import Axes, Axis
from .columns import is_named_array
from .labels import aligned, aligned_vectors, axes_of
from .matching import comparable, is_default, places_of
from .pairs import axes_of_points, stacked_grid_axes, with_coordinates_last


def row_labels(x: Any, y: Any, count: int) -> np.ndarray | None:
    """The index of ``count`` observations as the user gave them: that of the points, or else of the targets.

    The cells of a grid have a record each, with a field for each coordinate.
    """
    if count == 1 and hasattr(x, "iloc") and x.ndim == 1 and len(x) > 1:
        # One row of a table has its label as its name.
        return None if x.name is None else np.array(x.to_frame().columns)
    if is_named_array(x) and is_named_array(y) and (set(x.dims) != set(y.dims) or x.size == count):
        x = with_coordinates_last(x, y)
    axes, shape = axes_of_points(x) or stacked_grid_axes(x), tuple(getattr(x, "shape", ())[:-1])
    grid = axes or axes_of(y)[-len(shape) :]
    if len(grid) == len(shape) > 1 and math.prod(shape) == count:
        return None if any(axis.is_doubtful for axis in grid) else _cells(grid, shape)
    axes = axes or axes_of(y)
    if len(axes) != 1 or axes[0].labels is None or axes[0].is_doubtful or len(axes[0].labels) != count:
        return None
    return np.array(axes[0].labels)


def _cells(axes: Axes, shape: tuple[int, ...]) -> np.ndarray | None:
    lines = [
        np.arange(size) if axis.labels is None else np.asarray(axis.labels)
        for axis, size in zip(axes, shape, strict=True)
    ]
    if tuple(map(len, lines)) != shape:
        return None
    names = [str(dim if axis.name is None else axis.name) for dim, axis in enumerate(axes)]
    cells = np.empty(shape, [(name, line.dtype) for name, line in zip(names, lines, strict=True)])
    for name, values in zip(names, np.meshgrid(*lines, indexing="ij", sparse=True), strict=True):
        cells[name] = values
    return cells.ravel()


def are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two sets of rows have labels of one kind."""
    if first.dtype.names or second.dtype.names:
        return first.dtype == second.dtype
    return first.dtype.kind == second.dtype.kind


def _as_index(labels: np.ndarray) -> Any:
    import pandas

    if names := labels.dtype.names:
        return pandas.MultiIndex.from_arrays([labels[name] for name in names], names=names)
    counted = labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))
    return pandas.RangeIndex(len(labels)) if counted else pandas.Index(list(labels))


def reordering(old: np.ndarray | None, new: np.ndarray | None) -> np.ndarray | None:
    """Where each of the ``new`` labels stands among the ``old``, if they are those in another order."""
    if old is not None and new is not None:
        with suppress(ValueError):
            return places_of(Axis(None, _as_index(new)), Axis(None, _as_index(old)), "the model's rows")
    return None


def at_rows(values: Any, labels: np.ndarray | None, name: str, has_outputs: bool = False) -> Any:
    """A labelled column or field at the rows that have these ``labels``. It may hold further rows.

    :param has_outputs: Whether each row has several outputs, and not one in each member of a batch.
    :raises ValueError: If it lacks one of the labels, or has one twice.
    """
    first = values[0] if isinstance(values, (list, tuple)) and values else values
    if labels is None or isinstance(first, Tensor) or not axes_of(first):
        return values
    wanted = _as_index(labels)
    if labels.dtype.names and is_named_array(values):
        values = _by_cell(values, wanted, name, has_outputs)
    axes = axes_of(values)
    if len(axes) != 1 or (index := axes[0].labels) is None or len(index) <= len(wanted):
        return (aligned_vectors if has_outputs else aligned)(values, (Axis(None, wanted),), name)
    return getattr(values, "iloc", values)[_among_more(wanted, index, name)]


def _by_cell(field: Any, cells: Any, name: str, has_outputs: bool) -> Any:
    """An xarray with one dimension for all ``cells`` of a grid, before any for the outputs."""
    dims = cells.nlevels
    field = field.squeeze(drop=True) if field.ndim > dims + has_outputs else field
    is_stacked = any(index.nlevels > 1 for index in field.indexes.values())
    if is_stacked or field.ndim < 2 or (has_outputs and field.shape[:-1] == cells.shape):
        return field
    if field.ndim not in (dims, dims + has_outputs):
        raise ValueError(
            f"{name} has the dimensions {field.dims}, and the model's grid has {dims}. Pass one field on "
            "that grid, or pass the grid again beside it."
        )
    return field.stack(cell=field.dims[:dims]).transpose("cell", ...)


def _among_more(wanted: Any, given: Any, name: str) -> np.ndarray:
    """Where the ``wanted`` labels stand in a longer index."""
    target, index = comparable(wanted, given)
    # Tables that each count from zero repeat their labels, which then name no rows of a joined table.
    is_clear = index.is_unique and (target.is_unique or not is_default(given))
    places = index.get_indexer(target) if is_clear and index.nlevels == target.nlevels else np.array([-1])
    if (places < 0).any():
        fault = f"it lacks the label {wanted[places.argmin()]!r}" if is_clear else "labels are repeated"
        raise ValueError(
            f"{name} has {len(given)} rows for the model's {len(wanted)}, and its index cannot pick those: "
            f"{fault}. Pass one entry for each row of model.train_targets."
        )
    if is_default(wanted):
        warnings.warn(
            f"{name} has {len(given)} rows, of which the model's {len(wanted)} are picked by their index 0, "
            "1, 2, ... If that was reset, these are the wrong ones: pass just the model's rows.",
            stacklevel=2,
        )
    return places
