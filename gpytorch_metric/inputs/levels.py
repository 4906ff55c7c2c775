"""The levels of a categorical or text column, and the numbers that stand for them in points."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import as_array
from .checks import require_rows

# An error lists at most this many levels.
_MOST_LISTED = 12


class Levels(NamedTuple):
    """A level that is a number stands for itself, so that arrays need no codes; any other, for its place."""

    names: tuple[str, ...]
    numbers: tuple[float, ...]
    is_text: bool
    #: The places of the levels that the model's data holds. A categorical type may declare further ones.
    seen: tuple[int, ...]

    @classmethod
    def of(cls, column: Any) -> Levels | None:
        """The levels of a column of any container, or ``None`` if it holds plain numbers or dates."""
        if (labels := _labels_in(column)) is None:
            return None
        names, is_text = tuple(map(str, labels)), True
        numbers = tuple(map(float, range(len(names))))
        with suppress(ValueError):
            parsed = tuple(map(float, names))
            numbers = parsed if len(set(parsed)) == len(parsed) and np.isfinite(parsed).all() else numbers
        with suppress(TypeError):
            numbers, is_text = tuple(as_array(labels).astype(float).tolist()), False
        return cls(names, numbers, is_text, tuple(range(len(names))))

    def encoded(self, column: Any, name: str) -> np.ndarray:
        """The numbers for a column of text, with NaN where it has none.

        :raises ValueError: Naming the row of an unknown level.
        """
        import pandas

        items = np.asarray(column, dtype=object)
        codes, labels = pandas.factorize(items.ravel())
        places = {level: place for place, level in enumerate(self.names)}
        # A missing entry has the code -1, and so gets the place of the NaN after the numbers.
        found = np.array([*(places.get(str(label), -1) for label in labels), len(places)])[codes]
        found = found.reshape(items.shape)
        require_rows(torch.from_numpy(found >= 0), "x", lambda row: self._unseen(str(items[row]), name))
        return np.array([*self.numbers, np.nan])[found]

    def seen_in(self, column: Tensor) -> Levels:
        """These levels, of which the data now holds those in ``column``."""
        present = torch.isin(column.new_tensor(self.numbers), column.detach().unique())
        return self._replace(seen=tuple(present.nonzero().flatten().tolist()))

    def require(self, column: Tensor, name: str, declared: bool) -> None:
        """Refuse a number that is no level of the data's, or with ``declared``, none of the column's type."""
        allowed = column.new_tensor(self.numbers, dtype=None if column.is_floating_point() else torch.float64)
        known = torch.isin(column.detach(), allowed if declared else allowed[list(self.seen)])

        def describe(row: tuple[int, ...]) -> str:
            number = column[row].item()
            return self._unseen(
                dict(zip(self.numbers, self.names, strict=True)).get(number, f"{number:g}"), name
            )

        require_rows(known, "x", describe)

    def saved(self) -> dict[str, Any]:
        """An entry of a checkpoint. Which levels are seen follows from the data."""
        return {"names": list(self.names), "numbers": list(self.numbers), "text": self.is_text}

    @classmethod
    def loaded(cls, entry: dict[str, Any]) -> Levels:
        """The inverse of ``saved``."""
        return cls(tuple(entry["names"]), tuple(entry["numbers"]), entry["text"], ())

    def _unseen(self, level: str, name: str) -> str:
        listed = [self.names[place] for place in self.seen[:_MOST_LISTED]]
        more = " and more" * (len(self.seen) > _MOST_LISTED)
        return (
            f"has the level {level!r} in column {name}, where the model's data has {listed}{more}. Check "
            "its spelling. To observe a new level, declare it among the categories of the first table."
        )


def _labels_in(column: Any) -> list[Any] | None:
    """The categories that a column's type declares, or else its distinct entries, if those are labels."""
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    # Polars' Categorical shares its categories with unrelated columns, and has them in no series.
    categories: Any = getattr(dtype, "categories", None)
    if hasattr(categories, "to_list"):
        return categories.to_list()
    is_dictionary = hasattr(getattr(dtype, "pyarrow_dtype", dtype), "index_type")
    if not isinstance(column, (list, tuple)):
        column = np.asarray(column).ravel()
        if column.dtype.kind not in "OUT" and not is_dictionary:
            return None
        column = column.tolist()
    if not is_dictionary and not any(issubclass(kind, str) for kind in set(map(type, column))):
        return None
    import pandas

    distinct = pandas.factorize(np.array(column, dtype=object))[1].tolist()
    return sorted(distinct) if is_dictionary else sorted(set(map(str, distinct)))
