"""What a container says about its rows: a pandas index, or xarray's dimensions and coordinates."""

import sys
import warnings
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .columns import is_named_array

P = ParamSpec("P")


class Axis(NamedTuple):
    """One dimension of a container."""

    name: Hashable | None
    #: A pandas index, or an array of coordinates, or ``None``.
    labels: Any


Axes = tuple[Axis, ...]

# Kept beside the tensors and not on them, so that points stay plain tensors in every other respect.
_AXES_OF_POINTS = WeakIdKeyDictionary()


def labelled(points: Tensor, axes: Axes) -> Tensor:
    """``points``, which from now on have these ``axes`` before their last dimension."""
    if axes and len(axes) == points.dim() - 1:
        _AXES_OF_POINTS[points] = axes
    return points


def axes_of(values: Any) -> Axes:
    """The labelled dimensions of a container, from its first; none for a plain one."""
    if isinstance(values, Tensor):
        return _AXES_OF_POINTS.get(values, ())
    if hasattr(values, "iloc"):
        return (Axis(None, values.index),)
    if is_named_array(values):
        return tuple(Axis(dim, values.indexes.get(dim)) for dim in values.dims)
    return ()


def _is_default(index: Any) -> bool:
    """Whether this is the index that pandas gives to rows that have none."""
    return hasattr(index, "step") and (index.start, index.step) == (0, 1)


def _places(wanted: Any, index: Any, name: str) -> np.ndarray | None:
    """Where each of the ``wanted`` labels stands in ``index``, or ``None`` to pair rows by position."""
    if wanted is None or index is None or len(wanted) != len(index) or index.equals(wanted):
        return None
    found = index.isin(wanted) if index.nlevels == getattr(wanted, "nlevels", 1) else np.zeros(1, bool)
    has_default = _is_default(wanted) or _is_default(index)
    if found.all() and index.is_unique:
        if has_default:
            warnings.warn(
                f"The index of {name} is in another order than that of the points, and rows are paired by "
                "index. If one of the two was reset, pass .to_numpy() to pair them by position.",
                stacklevel=2,
            )
        return index.get_indexer(wanted)
    if has_default or not found.any() or isinstance(wanted, np.ndarray):
        return None
    fault = "repeats labels, in another order" if found.all() else f"has the label {index[~found][0]!r}"
    raise ValueError(
        f"The index of {name} differs from that of the points: it {fault}. Take both from one table, or "
        "pass .to_numpy() to pair rows by position."
    )


def _holds(index: Any, axis: Axis) -> bool:
    """Whether an index has the labels of ``axis``, in any order."""
    if index is None or axis.labels is None or len(index) != len(axis.labels) or index.nlevels > 1:
        return False
    return bool(index.isin(axis.labels).all())


def _dimensions(axes: Axes, values: Any) -> list[Hashable]:
    """The dimensions of an xarray that stand for ``axes``: by name, by coordinates, or else its last."""

    def stands_for(dim: Hashable, axis: Axis) -> bool:
        return dim == axis.name if axis.name in values.dims else _holds(values.indexes.get(dim), axis)

    matches = [[dim for dim in values.dims if stands_for(dim, axis)] for axis in axes]
    sure = [own[0] if len(own) == 1 and matches.count(own) == 1 else None for own in matches]
    others = [dim for dim in values.dims if dim not in sure]
    others = others[max(len(others) - sure.count(None), 0) :]
    return [others.pop(0) if dim is None else dim for dim in sure] if len(axes) <= values.ndim else []


def aligned(values: Any, axes: Axes, name: str) -> Any:
    """A labelled container in the order of ``axes``; any other as it is.

    :raises ValueError: If the labels of the two overlap, and do not match one to one.
    """
    if len(axes) == 1 and hasattr(values, "iloc"):
        places = _places(axes[0].labels, values.index, name)
        return values if places is None else values.iloc[places]
    if len(axes) == 2 and hasattr(values, "iloc") and values.ndim == 2:
        values = values.T if _holds(values.columns, axes[0]) and not _holds(values.index, axes[0]) else values
        return aligned(aligned(values, axes[:1], name).T, axes[1:], name).T
    if axes and isinstance(values, (list, tuple)) and values and axes_of(values[0]):
        return [aligned(output, axes, name) for output in values]
    if isinstance(values, Tensor) and len(axes) == len(own := axes_of(values)) == 1:
        places = _places(axes[0].labels, own[0].labels, name)
        return values if places is None else values[places.tolist()]
    if not axes or not is_named_array(values):
        return values
    dims = _dimensions(axes, values)
    for dim, axis in zip(dims, axes, strict=False):
        places = _places(axis.labels, values.indexes.get(dim), name)
        values = values if places is None else values.isel({dim: places})
    return values.transpose(..., *dims) if len(dims) > 1 else values


def at_rows(values: Any, labels: np.ndarray | None, name: str) -> Any:
    """A labelled column at the rows that have these ``labels``. It may hold further rows."""
    axes = axes_of(values)
    if labels is None or isinstance(values, Tensor) or len(axes) != 1 or (index := axes[0].labels) is None:
        return values
    pandas = sys.modules["pandas"]
    counted = labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))
    wanted = pandas.RangeIndex(len(labels)) if counted else pandas.Index(list(labels))
    if len(index) > len(wanted) and index.is_unique and wanted.is_unique:
        places = index.get_indexer(wanted)
        return getattr(values, "iloc", values)[places] if (places >= 0).all() else values
    return aligned(values, (Axis(None, wanted),), name)


def keeps_labels(converter: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make a converter pair the rows of its arguments by their labels, which its points then remember."""

    @wraps(converter)
    def convert(*given: Any, **named: Any) -> Tensor:
        first = next((values for values in (*given, *named.values()) if axes_of(values)), None)
        axes = axes_of(first)[:1]

        def ordered(values: Any, name: str) -> Any:
            return values if values is first else aligned(values, axes, name)

        call: Callable[..., Tensor] = converter
        points = call(
            *(ordered(values, "an argument") for values in given),
            **{name: ordered(values, name) for name, values in named.items()},
        )
        return labelled(points, axes) if first is not None and len(first) == len(points) else points

    return convert
