"""Checks on the numbers that define a space."""

import math
from numbers import Integral, Real
from typing import Any


def require_count(space: object, name: str, smallest: int = 1) -> None:
    """Refuse an attribute that is not a whole number of at least ``smallest``."""
    value: Any = getattr(space, name)
    if not isinstance(value, Integral) or int(value) < smallest:
        raise ValueError(
            f"{type(space).__name__} needs a whole number of at least {smallest} as {name}, not {value!r}."
        )


def require_length(space: object, name: str) -> None:
    """Refuse an attribute that is not a positive, finite number."""
    value: Any = getattr(space, name)
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{type(space).__name__} needs a positive, finite number as {name}, not {value!r}.")
