"""What a local GP keeps between calls: room to append to, prepared points, and what follows from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...compute.batches import unexpand
from ...inference.covariances import Covariance
from ...inputs.columns import at_columns
from ..neighbours.geometry import CovarianceGeometry, geometry_of
from ..neighbours.index import Forest, MetricIndex
from ..neighbours.pool import Pool

Kept = TypeVar("Kept")

_GROWTH = 1.25
# The rows that show whether a user's own space or embedding has changed.
_SAMPLE_ROWS = 32


def _same(old: Sequence[Tensor], new: Sequence[Tensor]) -> bool:
    """Whether all values are equal, by one read of the device."""
    if [(own.shape, own.device) for own in old] != [(own.shape, own.device) for own in new]:
        return False
    # A noise that all points share is compared just once.
    verdicts = [(unexpand(a, 0) == unexpand(b, 0)).all() for a, b in zip(old, new, strict=True)]
    return not verdicts or bool(reduce(torch.logical_and, verdicts))


class Memory(NamedTuple):
    """Results that hold for as long as the covariance does, and points are only appended."""

    #: Each result with the settings and the tensors that it was built from.
    kept: dict[str, tuple[object, list[Tensor], Any]]
    #: Those that define the covariance.
    values: list[Tensor]
    prefix: str = ""

    def within(self, name: str) -> Memory:
        """A part of this memory whose names clash with no others."""
        return self._replace(prefix=f"{self.prefix}{name}/")

    @torch.no_grad()
    def recall(
        self, name: str, settings: object, tensors: Sequence[Tensor], build: Callable[[], Kept]
    ) -> Kept:
        """The result of ``build``, which is called only if something differs from the last time."""
        name, values = self.prefix + name, [*self.values, *tensors]
        known = self.kept.get(name)
        if known is None or known[0] != settings or not _same(known[1], values):
            self.kept.pop(name, None)
            with torch.inference_mode(False), torch.no_grad():
                known = self.kept[name] = (
                    settings,
                    [unexpand(own, 0).clone().expand_as(own) for own in values],
                    build(),
                )
        return known[2]


class Storage:
    """A cache. A copy or a pickle of it is empty, and it notices when what it was made from has changed."""

    def __init__(self) -> None:
        #: Each with the number of its rows that have been handed out, which are never written again.
        self._rooms: dict[str, tuple[Tensor, int]] = {}
        self._x: Tensor | None = None
        self._version = 0
        self._definition: Any = None
        self._first_rows: list[Tensor] = []
        self._points: Tensor | None = None
        self._settings: list[Tensor] = []
        self._located: Tensor | None = None
        self._forest = Forest()
        self._kept: dict[str, tuple[object, list[Tensor], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, ()

    @torch.inference_mode(False)
    @torch.no_grad()
    def appended(self, name: str, old: Tensor, new: Tensor) -> Tensor:
        """``torch.cat((old, new))``, without a copy of ``old`` if that was the last result for ``name``."""
        (room, used), total = self._rooms.get(name, (None, 0)), len(old) + len(new)
        if room is None or room.data_ptr() != old.data_ptr() or used != len(old) or len(room) < total:
            room = old.new_empty(int(total * _GROWTH), *old.shape[1:])
            room[: len(old)] = old
        room[len(old) : total] = new
        self._rooms[name] = room, total
        return room[:total]

    def extend_inputs(self, x: Tensor, new: Tensor) -> Tensor:
        """More inputs, for which all that is known about ``x`` stays valid."""
        known = self._holds(x)
        longer = self.appended("x", x, new)
        if known:
            self._x, self._version = longer, longer._version
        return longer

    def _holds(self, x: Tensor) -> bool:
        return x is self._x and (x.is_inference() or x._version == self._version)

    @torch.no_grad()
    def pool(
        self,
        covariance: Covariance,
        columns: list[int] | None,
        x: Tensor,
        noise: Callable[[], Tensor],
        sites: Callable[[Tensor], Tensor] | None = None,
    ) -> Pool:
        """The points ``x`` under the current hyperparameters.

        :param sites: Gives the rows of some points, if each has several.
        """

        def rows(points: Tensor) -> Tensor:
            return covariance.prepare(
                at_columns(points if sites is None else sites(points), columns).double()
            )

        definition, first_rows = (covariance.definition, columns), rows(x[:_SAMPLE_ROWS])
        each = len(first_rows) // len(x[:_SAMPLE_ROWS])
        valid = self._holds(x) and definition == self._definition and _same(self._first_rows, [first_rows])
        if self._points is None or not valid:
            self._points, self._located, self._kept = rows(x), None, {}
            self._x, self._version = x, 0 if x.is_inference() else x._version
            self._definition, self._first_rows = definition, [first_rows.clone()]
        elif len(self._points) < each * len(x):
            new = rows(x[len(self._points) // each :])
            self._points = self.appended("points", self._points, new)
        geometry = geometry_of(covariance, first_rows)
        index = None if geometry is None else self._index(geometry, self._points)
        return Pool(covariance, self._points, noise, index)

    def memory(self, pool: Pool) -> Memory:
        """Where to keep what is computed from the latest ``pool``."""
        covariance = pool.covariance
        sample = [covariance.sample(pool.points[:_SAMPLE_ROWS])] if covariance.opaque else []
        return Memory(self._kept, [*covariance.parameters, *sample])

    def _index(self, geometry: CovarianceGeometry, points: Tensor) -> MetricIndex:
        settings = [*geometry.settings, geometry.locate(points[:_SAMPLE_ROWS])]
        if self._located is None or not _same(self._settings, settings):
            self._located, self._forest = geometry.locate(points), Forest()
            self._settings = [tensor.clone() for tensor in settings]
        elif len(self._located) < len(points):
            new = geometry.locate(points[len(self._located) :])
            self._located = self.appended("located", self._located, new)
        return MetricIndex(geometry, self._located, self._forest)
