"""What a local GP keeps between calls: room to append to, prepared points, and what follows from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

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
# Nothing is worth keeping once more than one in this many rows have gone.
_DROPPED_RATIO = 16


def _dropped(known: Tensor, x: Tensor) -> int:
    """How many of the ``known`` rows have gone from the front, if the others begin ``x``; or else zero."""
    if known.shape[1:] != x.shape[1:] or known.dtype != x.dtype or known.device != x.device:
        return 0
    head, searched = x[:_SAMPLE_ROWS], known[: len(known) // _DROPPED_RATIO]
    if known[: len(head)].equal(head):
        return 0
    for gone in (searched == x[0]).all(-1).nonzero().flatten().tolist():
        if known[gone : gone + len(head)].equal(head) and known[gone:].equal(x[: len(known) - gone]):
            return gone
    return 0


class Memory(NamedTuple):
    """Results that hold for as long as the covariance does, and rows come at the end and go at the front."""

    #: Each result with what it was built from.
    kept: dict[str, tuple[Stamp, Any]]
    #: The values that define the covariance.
    values: list[Tensor]
    prefix: str = ""
    #: How many rows have been dropped from the front, which is the number of the first among all so far.
    first: int = 0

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

    def latest(self, name: str) -> Any:
        """What was last kept under this name, or ``None`` if the covariance has changed since."""
        known = self.kept.get(self.prefix + name)
        return known[1] if known is not None and known[0].holds(self.values) else None

    def keep(self, name: str, result: Kept) -> Kept:
        """Keep a result that tells by itself which rows it holds for."""
        self.kept[self.prefix + name] = Stamp(self.values), result
        return result

    def last_cache(self) -> Cache | None:
        """What the last posterior left. Its solver checks how much of that still holds."""
        stamp, cache = self.kept.get(f"{self.prefix}cache", (None, None))
        if stamp is None or cache is None or stamp.settings == self.first:
            return cache
        gone = self.first - cast(int, stamp.settings)
        cache = cache.without(range(gone)) if gone > 0 else None
        self.keep_cache(cache)
        return cache

    def keep_cache(self, cache: Cache | None) -> None:
        """Keep what a posterior leaves for the next."""
        self.kept[f"{self.prefix}cache"] = Stamp((), self.first), cache


class Storage:
    """A cache. A copy or a pickle of it is empty, and it notices when what it was made from has changed."""

    def __init__(self) -> None:
        #: Each with the number of its rows that have been handed out, which are never written again.
        self._rooms: dict[str, tuple[Tensor, int]] = {}
        #: The prepared points, and the inputs that they are of.
        self._points: tuple[Stamp, Tensor] | None = None
        #: Their places in the index.
        self._located: tuple[Stamp, Tensor] | None = None
        self._forest, self._first = Forest(), 0
        self._kept: dict[str, tuple[Stamp, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, ()

    def branched(self) -> Storage:
        """What a copy of the model starts with. It shares the results so far, and no room to append to."""
        twin = Storage()
        twin._points, twin._located, twin._kept = self._points, self._located, dict(self._kept)
        twin._forest.trees, twin._first = list(self._forest.trees), self._first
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
        if stamp is not None and (gone := _dropped(known, x)):
            rows_gone = gone * (len(points) // len(known))
            known, points = known[gone:], points[rows_gone:]
            stamp = Stamp((known, points[: len(first_rows)]), stamp.settings, copy=False)
            self._points, self._located, self._first = (stamp, points), None, self._first + rows_gone
        if stamp is None or not stamp.holds((x[: len(known)], first_rows), definition):
            points = rows(x)
            self._points = (
                Stamp((x, first_rows), definition),
                points.clone() if points.is_set_to(x) else points,
            )
            self._located, self._kept, self._first = None, {}, 0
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
        return Memory(self._kept, [*covariance.parameters, *sample], first=self._first)

    def _index(self, geometry: CovarianceGeometry, points: Tensor) -> MetricIndex:
        settings = [*geometry.settings, geometry.locate(points[:_SAMPLE_ROWS])]
        if self._located is None or not self._located[0].holds(settings):
            self._located, self._forest = (Stamp(settings), geometry.locate(points)), Forest()
        stamp, located = self._located
        if len(located) < len(points):
            located = self.appended("located", located, geometry.locate(points[len(located) :]))
            self._located = stamp, located
        return MetricIndex(geometry, located, self._forest)
