"""What the dates in a column are reckoned in. Days since 1970 are comparable only under one clock."""

import sys
from datetime import date
from typing import Any

import numpy as np

NAIVE = "dates without a time zone"
ZONED = "dates with a time zone"
# From 1582 on, these calendars of netCDF files are the one that NumPy and pandas use.
_USUAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def is_missing(item: Any) -> bool:
    """Whether an object is Python's or pandas' mark for a missing value."""
    pandas = sys.modules.get("pandas")
    return item is None or (pandas is not None and (item is pandas.NA or item is pandas.NaT))


def is_cftime(item: Any) -> bool:
    return hasattr(item, "calendar") and hasattr(item, "has_year_zero")


def clock_of(column: Any, name: str) -> str | None:
    """The words for the kind of dates in a column of any container, or ``None`` if it holds none.

    :raises ValueError: If it holds several kinds.
    """
    # Arrow's arrays have a `type`, and polars' types a `time_zone`.
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    if getattr(dtype, "tz", None) is not None or getattr(dtype, "time_zone", None) is not None:
        return ZONED
    if not isinstance(column, (list, tuple)):
        column = np.asarray(column).ravel()
        if column.dtype.kind != "O":
            return NAIVE if column.dtype.kind == "M" else None
    dates = {
        kind for kind in set(map(type, column)) if issubclass(kind, (date, np.datetime64)) or is_cftime(kind)
    }
    clocks = (
        {_clock(item) for item in column if type(item) in dates and not is_missing(item)} if dates else set()
    )
    if len(clocks) > 1:
        raise ValueError(f"{name} mixes {' and '.join(sorted(clocks))}. Convert them to one kind.")
    return next(iter(clocks), None)


def _clock(item: Any) -> str:
    if is_cftime(item):
        return NAIVE if item.calendar in _USUAL_CALENDARS else f"dates of the calendar {item.calendar!r}"
    return NAIVE if getattr(item, "tzinfo", None) is None else ZONED


def require_same_clock(given: str, known: str | None, name: str) -> None:
    """Refuse dates that are reckoned otherwise than the model's, or where that has plain numbers."""
    if given == known:
        return
    if known is None:
        remedy = "Pass numbers in the same unit, or build the model on dates."
    elif {given, known} == {NAIVE, ZONED}:
        remedy = "Give both a zone or neither, as with pandas' tz_localize."
    else:
        remedy = "Convert them to that calendar."
    raise ValueError(
        f"{name} holds {given}, but the model's data has {known or 'plain numbers'} there. {remedy}"
    )
