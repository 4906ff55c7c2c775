"""Refuse bad values, and say which row is at fault."""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import is_readable

#: What netCDF writes into a cell that has no value, and what NumPy's masked arrays and CMIP's files do.
_FILL_VALUES = (9.969209968386869e36, 1e20)


def require_whole(value: Any, name: str, smallest: int = 1) -> None:
    """Refuse what is not a whole number of at least ``smallest``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < smallest:
        raise ValueError(f"{name} must be a whole number of at least {smallest}, not {value!r}.")


def require_choice(value: object, name: str, choices: Sequence[object]) -> None:
    """Refuse what is not one of the ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_level(level: object) -> None:
    """Refuse anything but a probability strictly between 0 and 1."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a probability between 0 and 1, such as 0.95, not {level!r}.")


def require_rows(good: Tensor, name: str, describe: Callable[[tuple[int, ...]], str]) -> None:
    """Raise a ``ValueError`` that names the first row that is not ``good``.

    :param good: One truth value per row, after any batch dimensions.
    :param describe: Gives the cause and the remedy for the row at an index.
    """
    if not is_readable(good) or good.all():
        return
    bad = (~good).nonzero()
    index = tuple(bad[0].tolist())
    # A lone point is a row too; a lone number is not.
    place = f"Row {index[-1] if index else 0} of {name}" if index or name.startswith("the ") else name
    batch = f" (batch {list(index[:-1])})" if len(index) > 1 else ""
    others = f" {len(bad):,} rows have this fault." if len(bad) > 1 else ""
    raise ValueError(f"{place}{batch} {describe(index)}{others}")


def require_finite(values: Tensor, name: str, row_dims: int = 0, columns: Sequence[str] = ()) -> None:
    """Refuse NaN, infinity and the usual fill values. A row is made of the last ``row_dims`` dimensions.

    :param columns: The names of a table's columns, of which the error then shows those at fault.
    """
    # One sum is much cheaper than a mask, and is this small only if no term is one of those.
    if not is_readable(values) or abs(values.sum().item()) < min(_FILL_VALUES) / 2:
        return

    def require(good: Tensor, fault: str, remedy: str) -> None:
        def describe(index: tuple[int, ...]) -> str:
            if not columns or values[index].shape != (len(columns),):
                return f"{fault}: {values[index].tolist()}. {remedy}"
            cells = zip(columns, values[index].tolist(), good[index].tolist(), strict=True)
            faulty = ", ".join(f"{value} in column {column!r}" for column, value, ok in cells if not ok)
            return f"{fault}: {faulty}. {remedy} Leave out any column that the model does not read."

        require_rows(good.flatten(-row_dims).all(-1) if row_dims else good, name, describe)

    require(values.isfinite(), "is not finite", "Drop that row, or fill in its missing value.")
    sizes = values.detach().abs()
    fills = torch.isin(sizes.float(), torch.tensor(_FILL_VALUES, dtype=torch.float32, device=sizes.device))
    # Among numbers of its own size, it is data.
    apart = sizes > 1e6 * sizes.masked_fill(fills, 0).max()
    require(~(fills & apart), "holds a file's fill value", "It marks a missing value. Drop that row.")
