"""Read any container as a NumPy array of real numbers, with NaN for whatever it marks as missing."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

from .clocks import is_cftime, is_missing
from .columns import frame_columns

_PLAIN = {bool, int, float}
COMPLEX = "it is complex. Pass its real and imaginary parts as separate numbers"
_REMEDIES = {"c": COMPLEX, "m": "it holds durations. Divide them by a unit, such as np.timedelta64(1, 's')"}


def as_array(values: Any) -> np.ndarray:
    """The numbers in ``values``, which may share its memory. Dates become days since 1970, in UTC
    or in their own calendar.

    :raises TypeError, ValueError: If it holds anything else, or rows of unequal length.
    """
    if isinstance(values, (list, tuple)):
        if set(map(type, values)) <= _PLAIN:
            return np.array(values)
        return np.array([as_array(item) for item in values])
    if (columns := frame_columns(values)) is not None:
        # Converted as a whole, a frame turns dates into objects, or into counts of a unit that it drops.
        return np.stack([as_array(column) for column in columns], -1)
    has_zone = getattr(getattr(values, "dtype", None), "tz", None) is not None
    # Unlike `asarray`, this keeps the mask of a netCDF variable.
    given = np.asanyarray(values, dtype="M8[us]" if has_zone else None)
    array, missing = np.asarray(given), np.ma.getmask(given)
    # xarray leaves these attributes on a variable that it has not decoded.
    for name in ("_FillValue", "missing_value"):
        if name in getattr(values, "attrs", ()):
            missing = missing | np.isin(array, values.attrs[name])
    array = _real(array)
    return np.where(missing, np.nan, array) if missing.any() else array


def _real(array: np.ndarray) -> np.ndarray:
    kind = array.dtype.kind
    if kind == "M":
        # One unit for all, so that equal times give equal numbers.
        return (array.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    if kind == "O":
        items = np.array([_from_object(item) for item in array.flat])
        return items.reshape(array.shape + items.shape[1:])
    if kind not in "fiub":
        raise TypeError(_REMEDIES.get(kind, f"its type is {array.dtype}. Convert it to floats first"))
    return array


def _from_object(item: Any) -> Any:
    if is_missing(item):
        return np.nan
    if is_cftime(item):
        epoch = item.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
        return (item - epoch) / timedelta(days=1)
    if isinstance(item, datetime) and item.tzinfo is not None:
        item = item.astimezone(UTC).replace(tzinfo=None)
    if isinstance(item, date):
        return as_array(np.datetime64(item))
    if isinstance(item, (np.generic, np.ndarray, list, tuple, complex)):
        return as_array(item)
    if hasattr(item, "total_seconds"):
        raise TypeError(_REMEDIES["m"])
    if isinstance(item, Mapping):
        raise TypeError(
            "it holds a dict. Make it a table with pandas.DataFrame, or one row with pandas.Series"
        )
    if hasattr(item, "toarray"):
        raise TypeError("it is a sparse matrix. Pass its .toarray()")
    if not hasattr(item, "__float__"):
        raise TypeError(f"it holds a {type(item).__name__}. Convert it to floats first")
    return float(item)
