"""Columns of points: their names in a table, tables read by those names, and selections of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor


def at_columns(x: Tensor, columns: list[int] | None) -> Tensor:
    """Some columns of the points; for ``None``, the very same tensor."""
    return x if columns is None else x[..., columns]


def _distinct_names(labels: Any) -> list[str] | None:
    names = list(labels)
    named = names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return list(map(str, names)) if named else None


def is_named_array(values: Any) -> bool:
    """Whether this is an xarray ``DataArray``."""
    return hasattr(values, "dims") and hasattr(values, "indexes") and hasattr(values, "dtype")


def column_names(x: Any) -> list[str] | None:
    """The names of the columns of a data frame or an xarray, if they tell the columns apart."""
    if is_named_array(x):
        return _distinct_names(x.indexes.get(x.dims[-1], ())) if x.ndim > 1 else None
    # An Arrow table's `columns` are the values.
    return _distinct_names(x.column_names if hasattr(type(x), "column_names") else getattr(x, "columns", ()))


def frame_columns(x: Any) -> list[Any] | None:
    """The columns of a data frame that has to be converted one column at a time."""
    if not hasattr(x, "columns"):
        return None
    if hasattr(x, "iloc"):
        numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in x.dtypes)
        return None if numeric else [column for _, column in x.items()]
    return [x[name] for name in column_names(x) or ()] or None


def places_by_name(wanted: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """Where each of the ``wanted`` names is. Case and padding count only where they tell columns apart."""
    loose_wanted, loose_given = ([name.strip().casefold() for name in names] for names in (wanted, given))
    return [
        given.index(name)
        if name in given
        else loose_given.index(loose)
        if loose_given.count(loose) == loose_wanted.count(loose) == 1
        else None
        for name, loose in zip(wanted, loose_wanted, strict=True)
    ]


def in_column_order(x: Any, names: Sequence[str] | None, name: str = "x") -> Any:
    """The columns ``names`` of a table or of one of its rows, in that order; anything else as it is.

    :raises ValueError: If the table has names, and lacks some of these.
    """
    if not names:
        return x
    if is_named_array(x):
        for dim, index in x.indexes.items():
            places = places_by_name(names, _distinct_names(index) or ())
            if dim in x.dims and None not in places:
                return x.isel({dim: places}).transpose(..., dim)
    given = names_of(x)
    if not given or given == list(names):
        return x
    places = places_by_name(names, given)
    if len(chosen := [given[place] for place in places if place is not None]) == len(names):
        return x.select(chosen) if hasattr(type(x), "select") else x[chosen]
    if not chosen and not column_names(x) and not len(given) == len(names) > 1:
        # This series is a column, whose index names rows.
        return x
    lacking = [wanted for wanted, place in zip(names, places, strict=True) if place is None]
    raise ValueError(
        f"{name} has the columns {given}, and lacks the columns {lacking}, which the model's data has. "
        "Rename or add them, or pass .to_numpy() to read columns by position."
    )


def in_output_order(y: Any, outputs: Sequence[str] | None, x: Any, coordinates: Sequence[str] | None) -> Any:
    """A table of vectors or tasks, or one of its rows, with the columns in a model's order.

    :param outputs: The names that the model's first such table had.
    :param coordinates: The names of the points' columns, if ``y`` holds vectors at the points ``x``.
    :raises ValueError: If ``x`` is in another order than the model's, and ``y`` does not tell its own.
    """
    given = names_of(y) or []
    coordinates = list(coordinates or ())
    if given and None not in (places := places_by_name(given, coordinates)):
        return in_column_order(y, [name for place, name in enumerate(coordinates) if place in places], "y")
    shared = [place for place in places_by_name(names_of(x) or (), coordinates) if place is not None]
    is_named = given and outputs and None not in places_by_name(outputs, given)
    if y is not None and not is_named and shared != sorted(shared):
        raise ValueError(
            f"x has the columns {names_of(x)}, and the model's points have {coordinates}, so the "
            "order of the vectors' coordinates in y is unclear. Put both in the model's order, or give y "
            "the same column names as x."
        )
    return in_column_order(y, outputs, "y")


def in_order_if_named(values: Any, names: Sequence[str] | None) -> Any:
    """``in_column_order`` for a table that has all these ``names``. Any other stays as it is."""
    is_named = names and None not in places_by_name(names, names_of(values) or ())
    return in_column_order(values, names) if is_named else values


def in_order_of_targets(noise: Any, y: Any) -> Any:
    """A table of variances with its columns in the order of the targets', if it has the same ones."""
    are_frames = all(hasattr(table, "iloc") and table.ndim == 2 for table in (noise, y))
    if are_frames and set(noise.columns) == set(y.columns):
        return noise[y.columns]
    return in_order_if_named(noise, column_names(y))


def names_of(x: Any) -> list[str] | None:
    """The names of the columns of a table or of one of its rows."""
    return _distinct_names(x.index) if hasattr(x, "iloc") and x.ndim == 1 else column_names(x)
