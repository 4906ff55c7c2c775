"""The names of a table's columns, and tables read by those names."""

from collections.abc import Sequence
from typing import Any

import numpy as np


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
    is_row = hasattr(x, "iloc") and x.ndim == 1
    given = _distinct_names(x.index) if is_row else column_names(x)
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


def in_model_order(x: Any, model: Any) -> Any:
    """A table in the order of the columns that ``model`` was given, if those had names."""
    return in_column_order(x, model.column_names() if hasattr(model, "column_names") else None)
