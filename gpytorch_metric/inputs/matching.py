"""Find the rows of one index in another, however the two write the same labels."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from .axes import Axis

# A rounded coordinate differs from the true one by at most this share of the largest coordinate.
_ROUNDING_OF_SIZE = 1e-4
# It also differs by at most this share of the smallest step between coordinates.
_ROUNDING_OF_STEP = 0.1
# Longitudes that differ by this many degrees are one meridian.
_FULL_TURN = 360.0


def places_of(wanted: Axis, given: Axis, name: str, on_grid: bool = False) -> np.ndarray | None:
    """Where each of the ``wanted`` labels stands among the ``given``, or ``None`` to pair rows by position.

    :raises ValueError: If both have labels of their own, and those do not match one to one.
    """
    if wanted.labels is None or given.labels is None or len(wanted.labels) != len(given.labels):
        return None
    target, index = _index(wanted.labels), _index(given.labels)
    if index.dtype == target.dtype and index.equals(target):
        return None
    target, index = comparable(target, index, on_grid)
    if index.equals(target):
        return None
    found = _found(index, target)
    has_default = is_default(wanted.labels) or is_default(given.labels)
    if found.all() and index.is_unique:
        if wanted.is_doubtful or given.is_doubtful:
            raise ValueError(
                f"The index of {name} is in another order than that of the points, and these were changed in "
                "place since they got it. Convert them again, or pass .to_numpy() to pair rows by position."
            )
        if has_default:
            warnings.warn(
                f"The index of {name} is in another order than that of the points, and rows are paired by "
                "index. If one of the two was reset, pass .to_numpy() to pair them by position.",
                stacklevel=2,
            )
        return index.get_indexer(target)
    counts_rows = _counts_rows(target) or _counts_rows(index)
    # Plain coordinates may be in other units than the field's, which only most of them matching rules out.
    is_plain = isinstance(wanted.labels, np.ndarray) or isinstance(given.labels, np.ndarray)
    if has_default or (counts_rows and (is_plain or not found.any())) or (is_plain and found.mean() <= 0.5):
        return None
    fault = (
        "repeats labels, in another order"
        if found.all()
        else f"has the label {_index(given.labels)[~found].tolist()[0]!r}, which the points lack"
    )
    raise ValueError(
        f"The index of {name} differs from that of the points: it {fault}. Take both from one table, or "
        "pass .to_numpy() to pair rows by position."
    )


def holds(labels: Any, axis: Axis) -> bool:
    """Whether these are the labels of one ``axis`` of a grid, in any order."""
    if labels is None or axis.labels is None or len(labels) != len(axis.labels):
        return False
    target, index = comparable(axis.labels, labels, on_grid=True)
    return bool(_found(index, target).all())


def comparable(wanted: Any, given: Any, on_grid: bool = False) -> tuple[Any, Any]:
    """Both as pandas indexes, in which a label that is written in two ways is written in one."""
    import pandas

    wanted, given = _index(wanted), _index(given)
    if wanted.nlevels != given.nlevels:
        return wanted, given
    if wanted.nlevels > 1:
        if len(set(given.names)) == given.nlevels and set(given.names) == set(wanted.names):
            given = given.reorder_levels(wanted.names)
        levels = [
            comparable(wanted.get_level_values(level), given.get_level_values(level))
            for level in range(wanted.nlevels)
        ]
        wanted, given = map(pandas.MultiIndex.from_arrays, zip(*levels, strict=True))
        return wanted, given
    wanted, given = _parsed(wanted, given), _parsed(given, wanted)
    kinds = {wanted.dtype.kind, given.dtype.kind}
    if kinds <= set("fiu") and (on_grid or "f" in kinds):
        return _without_rounding(wanted, given, (0.0, _FULL_TURN, -_FULL_TURN) if on_grid else (0.0,))
    return wanted, given


def _index(labels: Any) -> Any:
    import pandas

    return pandas.Index(labels) if isinstance(labels, np.ndarray) else labels


def _found(index: Any, target: Any) -> np.ndarray:
    return index.isin(target) if index.nlevels == target.nlevels else np.zeros(len(index), bool)


def is_default(index: Any) -> bool:
    """Whether this is the index that pandas gives to rows that have none."""
    return hasattr(index, "step") and (index.start, index.step) == (0, 1)


def _counts_rows(index: Any) -> bool:
    return index.dtype.kind in "fiu" and np.array_equal(index, np.arange(len(index)))


def _parsed(index: Any, other: Any) -> Any:
    """Text as numbers or dates, if the ``other`` index holds those and all of it can be read so."""
    import pandas

    if index.dtype.kind == "O":
        with suppress(TypeError, ValueError):
            if other.dtype.kind in "fiu":
                return pandas.to_numeric(index.astype(object))
            if other.dtype.kind == "M":
                return pandas.to_datetime(index.astype(object), format="ISO8601")
    return index


def _without_rounding(wanted: Any, given: Any, shifts: tuple[float, ...]) -> tuple[Any, Any]:
    """Both in float64, with each given number that is a wanted one, after some shift, replaced by it."""
    exact, numbers = (index.to_numpy(np.float64, na_value=np.nan) for index in (wanted, given))
    known, snapped = np.unique(exact[np.isfinite(exact)]), numbers
    size, step = np.abs(known).max(initial=0), np.diff(known).min(initial=np.inf)
    tolerance = min(_ROUNDING_OF_SIZE * size, _ROUNDING_OF_STEP * step)
    for shift in reversed(shifts) if len(known) else ():
        nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, numbers + shift)]
        snapped = np.where(np.abs(nearest - numbers - shift) <= tolerance, nearest, snapped)
    return _index(exact), _index(snapped)
