"""Checks on the numbers that define a space, and on the arguments of its converters."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs import as_floats, require_finite, require_rows, require_whole

# An angle that its float type rounds by this many radians has no correct digit left.
_LARGEST_ROUNDING = 0.1


def require_count(space: object, name: str, smallest: int = 1) -> None:
    """Refuse an attribute that is not a whole number of at least ``smallest``."""
    require_whole(getattr(space, name), f"{type(space).__name__}'s {name}", smallest)


def require_length(space: object, name: str) -> None:
    """Refuse an attribute that is not a positive, finite number."""
    require_positive(space, name, getattr(space, name))


def require_positive(space: object, name: str, value: Any) -> None:
    """Refuse a value that is not a positive, finite number."""
    # NumPy's durations count as numbers, of nanoseconds.
    if not isinstance(value, Real) or isinstance(value, np.timedelta64) or not 0 < float(value) < math.inf:
        raise ValueError(f"{type(space).__name__} needs a positive, finite number as {name}, not {value!r}.")


def finite_rows(values: Any, name: str, width: int) -> Tensor:
    """A converter's argument as finite rows of ``width`` numbers."""
    values = torch.atleast_2d(as_floats(values, name))
    if values.shape[-1] != width:
        raise ValueError(f"{name} must have shape (..., {width}), not {tuple(values.shape)}.")
    require_finite(values, name, row_dims=1)
    return values


def finite_turns(values: Any, name: str, width: int) -> Tensor:
    """``finite_rows`` for angles in radians, which any winding would turn a file's fill value into."""
    values = finite_rows(values, name, width)
    require_rows(
        (values.abs() < _LARGEST_ROUNDING / torch.finfo(values.dtype).eps).all(-1),
        name,
        lambda index: (
            f"is {values[index].tolist()}, too large for an angle. If it marks a missing one, drop it."
        ),
    )
    return values
