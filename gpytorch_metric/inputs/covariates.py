"""Covariates as users name them: a function of the points, or a list of their columns."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from .checks import require_finite
from .containers import as_floats


def chosen_columns(columns: Any, taker: str) -> list[str | int]:
    """The names and numbers in a list of columns, for the argument or class called ``taker``."""
    chosen = [columns] if isinstance(columns, str) else columns
    if not hasattr(chosen, "__iter__") or not all(isinstance(column, (str, Integral)) for column in chosen):
        raise TypeError(
            f"{taker} takes a function of the points, or a list of the names or numbers of their columns. "
            "To use a covariate's values, make it a column of x."
        )
    return [column if isinstance(column, str) else int(column) for column in chosen]


def place_of(column: str | int, names: Sequence[str], width: int, owner: str) -> int:
    """Where the covariate of an ``owner`` is, in points of this ``width`` with these ``names``."""
    if isinstance(column, int) and -width <= column < width:
        return column
    if isinstance(column, str) and column in names:
        return names.index(column)
    have = f"the columns {list(names)}" if names else f"{width} columns without names"
    raise ValueError(
        f"The {owner}'s covariate {column!r} is missing: the points have {have}. Pass a data frame that "
        "holds it, or name a column by its number."
    )


def covariates_at(function: Callable[[Tensor], Any], x: Tensor, owner: str) -> Tensor:
    """What the function of an ``owner`` gives for points ``(..., n, D)``, as ``(..., n, p)``."""
    values = as_floats(function(x), f"the result of the {owner}'s function", x.device)
    values = values.unsqueeze(-1) if values.shape == x.shape[:-1] else values
    if values.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"For points of shape {tuple(x.shape)}, the {owner}'s function returned shape "
            f"{tuple(values.shape)}. It must return a row of covariates for each point."
        )
    require_finite(values, f"the {owner}'s covariates", row_dims=1)
    return values
