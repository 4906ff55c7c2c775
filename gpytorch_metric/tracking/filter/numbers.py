"""Single numbers that users give, checked."""

import math
import numbers
from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ...inputs import as_floats

#: A number, or a date.
Time = float | Tensor | datetime | np.datetime64


def as_number(value: ArrayLike | timedelta, name: str, *, zero: bool = False) -> float:
    if isinstance(value, timedelta):
        raise TypeError(f"{name} must be a number, not {value!r}. Give its total_seconds().")
    if isinstance(value, float):
        number = float(value)
    else:
        tensor = as_floats(value, name)
        number = tensor.item() if tensor.numel() == 1 else math.nan
    if not (0 <= number < math.inf and (zero or number > 0)):
        raise ValueError(
            f"{name} must be one finite number {'of at least' if zero else 'above'} zero, not {value!r}."
        )
    return number


def as_count(value: object, name: str) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    return int(value)


def as_share(value: object, name: str) -> float:
    if not (isinstance(value, numbers.Real | Tensor) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} is a share of the points, from 0 to 1, not {value!r}.")
    return float(value)


def as_time(value: Time) -> float:
    """A number as it is, and a date as seconds since 1970. A date without a zone counts as UTC."""
    if isinstance(value, np.datetime64):
        number = float((value - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    elif isinstance(value, datetime):
        number = (value.replace(tzinfo=value.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)).total_seconds()
    else:
        tensor = as_floats(value, "time")
        number = tensor.item() if tensor.numel() == 1 else math.nan
    if not math.isfinite(number):
        raise ValueError(f"time must be one finite number or date, not {value!r}.")
    return number
