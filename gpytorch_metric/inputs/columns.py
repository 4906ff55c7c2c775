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


def in_column_order(x: Any, names: Sequence[str] | None, name: str = "x") -> Any:
    """The columns ``names`` of a table or of one of its rows, in that order; anything else as it is.

    :raises ValueError: If the table has some of the names in other places, and lacks the rest.
    """
    if not names:
        return x
    if is_named_array(x):
        for dim, index in x.indexes.items():
            if dim in x.dims and set(names) <= set(_distinct_names(index) or ()):
                return x.sel({dim: list(names)}).transpose(..., dim)
    given = _names_of(x)
    if not given or given == list(names):
        return x
    if set(names) <= set(given):
        return x.select(list(names)) if hasattr(type(x), "select") else x[list(names)]
    if len(given) < len(names) and set(given) & set(names):
        lacking = [own for own in names if own not in given]
        raise ValueError(f"{name} lacks the columns {lacking}, which the model's data has. Add them.")
    if len(given) == len(names) and any(a in names and a != b for a, b in zip(given, names, strict=True)):
        raise ValueError(
            f"{name} has the columns {given}, and the model's data has {list(names)}. Rename or reorder them."
        )
    return x


def in_output_order(y: Any, outputs: Sequence[str] | None, x: Any, coordinates: Sequence[str] | None) -> Any:
    """A table of vectors or tasks, or one of its rows, with the columns in a model's order.

    :param outputs: The names that the model's first such table had.
    :param coordinates: Those of the model's points, if ``y`` holds vectors at the points ``x``.
    :raises ValueError: If ``x`` is in another order than the model's, and ``y`` does not tell its own.
    """
    given = _names_of(y) or []
    if given and coordinates and set(given) <= set(coordinates):
        return in_column_order(y, [name for name in coordinates if name in given], "y")
    shared = [name for name in _names_of(x) or () if name in (coordinates or ())]
    is_named = given and outputs and set(outputs) <= set(given)
    if y is not None and not is_named and shared != [name for name in coordinates or () if name in shared]:
        raise ValueError(
            f"x has the columns {shared}, and the model's points have {list(coordinates or ())}, so the "
            "order of the vectors' coordinates in y is unclear. Put both in the model's order, or give y "
            "the same column names as x."
        )
    return in_column_order(y, outputs, "y")


def _names_of(x: Any) -> list[str] | None:
    """The names of the columns of a table or of one of its rows."""
    return _distinct_names(x.index) if hasattr(x, "iloc") and x.ndim == 1 else column_names(x)


def in_model_order(x: Any, model: Any) -> Any:
    """A table in the order of the columns that ``model`` was given, if those had names."""
    return in_column_order(x, model.column_names() if hasattr(model, "column_names") else None)
