"""What a model remembers of its points' columns, so that it reads later tables as it read the first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from .arrays import as_array
from .clocks import clock_of, is_missing, require_same_clock
from .columns import column_names, frame_columns, in_column_order, places_by_name
from .containers import as_tensor
from .levels import Levels


@dataclass(frozen=True)
class Schema(Sequence[str]):
    """The names of the columns, which are its items, and what each column holds. It never changes."""

    names: tuple[str, ...] = ()
    #: By place, the kind of dates in a column. ``None`` without data, and in models from before release 0.3.
    clocks: Mapping[int, str] | None = None
    #: For each column its levels, if it is categorical or text; empty if no column is.
    levels: tuple[Levels | None, ...] = ()
    #: The places of those columns whose levels each have an effect in a ``Trend``.
    factors: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: Any) -> Any:
        return self.names[place]

    def __deepcopy__(self, memo: dict[int, Any]) -> Schema:
        return self

    @classmethod
    def of(cls, x: Any) -> Schema:
        """The schema of a model's first points, in any container."""
        if x is None:
            return cls()
        named, columns = cls(tuple(column_names(x) or ())), _columns_of(x, None)
        levels = tuple(map(Levels.of, columns))
        return cls(named.names, named._clocks_in(columns), levels if any(levels) else ())

    def after(self, x: Any, is_first: bool) -> Schema:
        """The schema of a model that goes on to observe ``x``, which ``is_first`` if it holds no data yet."""
        if not is_first:
            names = None if self.names or isinstance(x, Tensor) else column_names(x)
            return replace(self, names=tuple(names)) if names else self
        fresh = Schema.of(in_column_order(x, self.names))
        return Schema(self.names or fresh.names, self.clocks or fresh.clocks, fresh.levels or self.levels)

    def replaced_by(self, x: Any, width: int | None) -> Schema:
        """The schema of a model whose points, of that ``width``, all give way to ``x``."""
        names = column_names(x) or ()
        if self.names and names and (len(names) == width or None not in places_by_name(self.names, names)):
            return replace(Schema.of(in_column_order(x, self.names)), names=self.names)
        if (fresh := Schema.of(x)) != Schema(clocks={}):
            return fresh
        # Plain numbers of the same width may stand for the same dates and levels.
        shape = as_tensor(x, "x").shape
        return self if (shape[-1] if len(shape) > 1 else 1) == width else fresh

    def seen_in(self, x: Tensor) -> Schema:
        """This schema, for a model whose data is now the points ``x``."""
        levels = (
            known.seen_in(x[..., place]) if known and place in self.factors else known
            for place, known in enumerate(self.levels)
        )
        return replace(self, levels=tuple(levels))

    @property
    def texts(self) -> dict[int, Levels]:
        """By place, the levels of the columns that hold text."""
        return {place: levels for place, levels in enumerate(self.levels) if levels and levels.is_text}

    def read(self, x: Any, width: int | None = None) -> Any:
        """Points with their columns in this order, and with numbers in place of text.

        :param width: The width of the model's points, which tells one flat row from one column.
        :raises ValueError: For other names, another kind of dates, or text that is no level.
        """
        if isinstance(x, Tensor):
            return x
        x = in_column_order(x, self.names)
        texts = self.texts
        columns = _columns_of(x, width, numeric_tables=bool(texts))
        if self.clocks is not None:
            for place, clock in self._clocks_in(columns).items():
                require_same_clock(clock, self.clocks.get(place), f"Column {self.label(place)} of x")
        if not texts or len(columns) != len(self.levels):
            return x
        for place, levels in texts.items():
            columns[place] = levels.encoded(columns[place], self.label(place))
        return np.stack([as_array(column) for column in columns], -1)

    def require_levels(self, x: Tensor, declared: bool = False) -> None:
        """Refuse text that no trend reads, and points at a level that has no effect.

        :param declared: Whether a level will do that the column's type declares, and no data holds yet.
        """
        for place, levels in enumerate(self.levels):
            if levels and place in self.factors:
                levels.require(x[..., place], self.label(place), declared)
            elif levels and levels.is_text:
                raise TypeError(
                    f"x must hold real numbers, but column {self.label(place)} holds text. Convert it to "
                    "floats, leave it out, or name it in a Trend for an effect of each level."
                )

    def label(self, place: int) -> str:
        """What errors call a column."""
        return repr(self.names[place]) if place < len(self.names) else str(place)

    def _clocks_in(self, columns: list[Any]) -> dict[int, str]:
        clocks = (
            clock_of(column, f"Column {self.label(place)} of x") for place, column in enumerate(columns)
        )
        return {place: clock for place, clock in enumerate(clocks) if clock is not None}

    def saved(self) -> dict[str, Any]:
        """The keys of a checkpoint, in lists and numbers."""
        state: dict[str, Any] = {"columns": list(self.names) or None}
        if self.clocks is not None:
            state["dates"] = dict(self.clocks)
        if self.levels:
            state["levels"] = [levels and levels.saved() for levels in self.levels]
        return state

    @classmethod
    def loaded(cls, state: Mapping[str, Any]) -> Schema:
        """The inverse of ``saved``."""
        levels = tuple(entry and Levels.loaded(entry) for entry in state.get("levels", ()))
        clocks = state.get("dates")
        return cls(tuple(state.get("columns") or ()), None if clocks is None else dict(clocks), levels)


def in_model_order(x: Any, model: Any) -> Any:
    """Points as ``model`` reads them, if it has a schema."""
    return model.column_names().read(x) if hasattr(model, "column_names") else x


def _columns_of(x: Any, width: int | None, numeric_tables: bool = False) -> list[Any]:
    """The columns of some points, each in a container of its own; none if their type is one of numbers.

    :param numeric_tables: Whether to give those of a pandas table of numbers too.
    """
    if isinstance(x, Tensor):
        return []
    if hasattr(x, "columns"):
        is_wanted = numeric_tables and hasattr(x, "iloc")
        return [column for _, column in x.items()] if is_wanted else frame_columns(x) or []
    if isinstance(dtype := getattr(x, "dtype", None), np.dtype) and dtype.kind in "fiub":
        return []
    if isinstance(x, (list, tuple)):
        if x and isinstance(x[0], (list, tuple, np.ndarray)):
            return list(zip(*x, strict=False)) if all(hasattr(row, "__len__") for row in x) else []
    elif np.ndim(x) != 1:
        return list(np.moveaxis(np.asarray(x), -1, 0)) if np.ndim(x) else [[x]]
    is_row = _is_mixed(x) if width is None else width > 1 and len(x) == width
    return [[item] for item in x] if is_row else [x]


def _is_mixed(flat: Any) -> bool:
    """Whether it holds numbers beside dates or text, as one row may and one column does not."""
    if not isinstance(flat, (list, tuple)) and getattr(flat, "dtype", None) != np.dtype(object):
        return False
    are_numbers = {
        isinstance(item, Real)
        for item in flat
        if not is_missing(item) and (not isinstance(item, float) or item == item)
    }
    return len(are_numbers) > 1
