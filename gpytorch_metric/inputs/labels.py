"""What a container says about its rows: a pandas index, or xarray's dimensions and coordinates."""

from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, ParamSpec

from torch import Tensor

from .axes import Axes, Axis, LabelledPoints, labelled
from .columns import is_named_array
from .matching import holds, places_of

P = ParamSpec("P")

# Arguments of converters that describe the space, and have no row for each point.
_NOT_BY_ROW = ("alphabet", "edges")


def axes_of(values: Any) -> Axes:
    """The labelled dimensions of a container, from its first; none for a plain one."""
    if isinstance(values, Tensor):
        return values.axes if isinstance(values, LabelledPoints) else ()
    if hasattr(values, "iloc"):
        return (Axis(None, values.index),)
    if is_named_array(values):
        return tuple(Axis(dim, values.indexes.get(dim)) for dim in values.dims)
    return ()


def _dimensions(axes: Axes, given: Axes, from_first: bool = False) -> list[int]:
    """The places of the ``given`` axes that stand for ``axes``: by name, by coordinates, or else the last.

    :param from_first: Whether to fall back on the first ones.
    """
    names: set[Hashable] = {axis.name for axis in given} - {None}

    def stands_for(candidate: Axis, axis: Axis) -> bool:
        return candidate.name == axis.name if axis.name in names else holds(candidate.labels, axis)

    if len(axes) > len(given):
        return []
    if len(given) == 1:
        return [0]
    matches = [[dim for dim, candidate in enumerate(given) if stands_for(candidate, axis)] for axis in axes]
    sure = [dims[0] if len(dims) == 1 and matches.count(dims) == 1 else None for dims in matches]
    others = [dim for dim in range(len(given)) if dim not in sure]
    others = others if from_first else others[max(len(others) - sure.count(None), 0) :]
    return [others.pop(0) if dim is None else dim for dim in sure]


def _in_order(values: Any, axes: Axes, given: Axes, dims: Iterable[int], name: str) -> Any:
    """``values``, which have the ``given`` axes, with each of ``dims`` in the order of one of ``axes``."""
    for dim, axis in zip(dims, axes, strict=False):
        if (places := places_of(axis, given[dim], name, on_grid=len(axes) > 1)) is not None:
            values = (values.iloc if hasattr(values, "iloc") else values)[(*[slice(None)] * dim, places)]
    return values


def aligned(values: Any, axes: Axes, name: str) -> Any:
    """A labelled container in the order of ``axes``; any other as it is.

    :raises ValueError: If the labels of the two do not match one to one.
    """
    if axes and isinstance(values, (list, tuple)) and values and axes_of(values[0]):
        return [aligned(output, axes, name) for output in values]
    if not axes or not (given := axes_of(values)):
        return values
    is_table = hasattr(values, "iloc")
    if is_table and len(axes) == values.ndim == 2:
        given = (*given, Axis(None, values.columns))
    dims = _dimensions(axes, given)
    values = _in_order(values, axes, given, dims, name)
    order = [*(dim for dim in range(len(given)) if dim not in dims), *dims]
    if len(dims) < 2 or order == sorted(order):
        return values
    if isinstance(values, Tensor):
        return values.permute(*order, -1)
    return values.T if is_table else values.transpose(*(values.dims[dim] for dim in order))


def aligned_vectors(values: Any, axes: Axes, name: str) -> Any:
    """``aligned`` for a container with a vector at each point, whose components stay last."""
    if not (axes and is_named_array(values) and values.ndim == len(axes) + 1):
        return aligned(values, axes, name) if len(axes) < 2 or isinstance(values, Tensor) else values
    # With nothing to tell its dimensions by, an xarray has the components last, as any array does.
    dims = _dimensions(axes, axes_of(values), from_first=True)
    values = values.transpose(*(values.dims[dim] for dim in dims), ...)
    return _in_order(values, axes, axes_of(values), range(len(axes)), name)


def keeps_labels(converter: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make a converter pair the rows of its arguments by their labels, which its points then remember."""

    @wraps(converter)
    def convert(*given: Any, **named: Any) -> Tensor:
        by_row = {name: values for name, values in named.items() if name not in _NOT_BY_ROW}
        first = next((values for values in (*given, *by_row.values()) if axes_of(values)), None)
        axes = axes_of(first)

        def ordered(values: Any, name: str) -> Any:
            return values if values is first else aligned(values, axes[:1], name)

        call: Callable[..., Tensor] = converter
        points = call(
            *(ordered(values, "an argument") for values in given),
            **named | {name: ordered(values, name) for name, values in by_row.items()},
        )
        leading = tuple(getattr(first, "shape", ())[: points.dim() - 1])
        # Further arguments were paired along the first dimension alone.
        is_alone = sum(bool(axes_of(values)) for values in (*given, *by_row.values())) == 1
        kept = axes[: points.dim() - 1 if is_alone else 1]
        return labelled(points, kept) if leading == points.shape[:-1] else points

    return convert
