"""What a local GP keeps between calls: room to append to, prepared points, and what follows from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...compute.stamp import Stamp
from ...inference.covariances import Covariance
from ...inference.protocols import Cache
from ...inputs.columns import at_columns
from .geometry import CovarianceGeometry, geometry_of
from .index import Forest, MetricIndex
from .pool import Pool

Kept = TypeVar("Kept")

_GROWTH = 1.25
# The rows that show whether a user's own space or embedding has changed.
_SAMPLE_ROWS = 32


class Memory(NamedTuple):
    """Results that hold for as long as the covariance does, and points are only appended."""

    #: Each result with what it was built from.
    kept: dict[str, tuple[Stamp, Any]]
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
        if known is None or not known[0].holds(values, settings):
            self.kept.pop(name, None)
            with torch.inference_mode(False), torch.no_grad():
                known = self.kept[name] = Stamp(values, settings), build()
        return known[1]

    def last_cache(self) -> Cache | None:
        """What the last posterior left. Its solver checks how much of that still holds."""
        return self.kept.get(f"{self.prefix}cache", (None, None))[1]

    def keep_cache(self, cache: Cache | None) -> None:
        """Keep what a posterior leaves for the next."""
        self.kept[f"{self.prefix}cache"] = Stamp(()), cache


class Storage:
    """A cache. A copy or a pickle of it is empty, and it notices when what it was made from has changed."""

    def __init__(self) -> None:
        #: Each with the number of its rows that have been handed out, which are never written again.
        self._rooms: dict[str, tuple[Tensor, int]] = {}
        #: The prepared points, and the inputs that they are of.
        self._points: tuple[Stamp, Tensor] | None = None
        #: Their places in the index.
        self._located: tuple[Stamp, Tensor] | None = None
        self._forest = Forest()
        self._kept: dict[str, tuple[Stamp, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, ()

    def branched(self) -> Storage:
        """What a copy of the model starts with. It shares the results so far, and no room to append to."""
        twin = Storage()
        twin._points, twin._located, twin._kept = self._points, self._located, dict(self._kept)
        twin._forest.trees = list(self._forest.trees)
        return twin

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
        stamp, points = self._points or (None, first_rows)
        known = x[:0] if stamp is None else stamp.tensors[0]
        if stamp is None or not stamp.holds((x[: len(known)], first_rows), definition):
            points = rows(x)
            self._points = (
                Stamp((x, first_rows), definition),
                points.clone() if points.is_set_to(x) else points,
            )
            self._located, self._kept = None, {}
        elif len(new := x[len(known) :]):
            inputs = self.appended("inputs", known, new), first_rows.clone()
            self._points = Stamp(inputs, definition, copy=False), self.appended("points", points, rows(new))
        points = self._points[1]  # type: ignore[index]
        geometry = geometry_of(covariance, first_rows)
        index = None if geometry is None else self._index(geometry, points)
        return Pool(covariance, points, noise, index)

    def memory(self, pool: Pool) -> Memory:
        """Where to keep what is computed from the latest ``pool``."""
        covariance = pool.covariance
        sample = [covariance.sample(pool.points[:_SAMPLE_ROWS])] if covariance.opaque else []
        return Memory(self._kept, [*covariance.parameters, *sample])

    def _index(self, geometry: CovarianceGeometry, points: Tensor) -> MetricIndex:
        settings = [*geometry.settings, geometry.locate(points[:_SAMPLE_ROWS])]
        if self._located is None or not self._located[0].holds(settings):
            self._located, self._forest = (Stamp(settings), geometry.locate(points)), Forest()
        stamp, located = self._located
        if len(located) < len(points):
            located = self.appended("located", located, geometry.locate(points[len(located) :]))
            self._located = stamp, located
        return MetricIndex(geometry, located, self._forest)
