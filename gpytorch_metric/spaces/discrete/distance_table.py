"""Distances on a large finite set, found one source at a time and kept for the next call."""

import threading
from collections.abc import Callable

import numpy as np

from ...compute.sizes import spans

#: ``search(sources, targets)`` gives their distances, at a cost that is mostly per source.
Search = Callable[[np.ndarray, np.ndarray], np.ndarray]

# The table starts afresh rather than grow past this many numbers: 1 GB.
_BUDGET = 2**27
# One search may hold a number for every point of the set and every source.
_SEARCH_ENTRIES = 2**22


class DistanceTable:
    """A row for each source searched so far, and a column for each point announced so far."""

    def __init__(self, size: int, search: Search) -> None:
        self.size, self.search = size, search
        self.targets = np.empty(0, np.int64)
        self.column = np.full(size, -1)
        self.lock = threading.RLock()
        self._forget_rows()

    def _forget_rows(self) -> None:
        self.values, self.rows_used = np.empty((0, 0)), 0
        self.row = np.full(self.size, -1)
        self.filled = np.zeros(self.size, np.int64)
        self.credit = np.zeros(self.size)

    def announce(self, points: np.ndarray) -> None:
        """Have later searches keep their distances to ``points``."""
        with self.lock:
            new = np.unique(points[self.column[points] < 0])
            if len(new):
                self.column[new] = len(self.targets) + np.arange(len(new))
                self.targets = np.concatenate((self.targets, new))

    def lookup(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The distances between two arrays of indices, which broadcast."""
        if not (x.size and y.size):
            return np.empty(np.broadcast_shapes(x.shape, y.shape))
        if x.shape == y.shape and (x == y).any():
            # The diagonal of a kernel needs no search.
            distances, differ = np.zeros(x.shape), x != y
            distances[differ] = self.lookup(x[differ], y[differ])
            return distances
        with self.lock:
            self.announce(x)
            self.announce(y)
            from_x, from_y = self._unsearched(x, y), self._unsearched(y, x)
            if self._price(from_y) < self._price(from_x):
                x, y, from_x, from_y = y, x, from_y, from_x
            if len(from_x):
                # Tile after tile of a few new points against the same many would never make the many the
                # cheaper side. Crediting them with what was spent instead at most doubles the best cost.
                self.credit[from_y] += len(from_x) / max(len(from_y), 1)
                if not self._make_room(from_x):
                    self._forget_rows()
                    from_x = np.unique(x)
                    if not self._make_room(from_x):
                        targets = np.unique(y)
                        found = self._search(from_x, targets)
                        return found[np.searchsorted(from_x, x), np.searchsorted(targets, y)]
                self.values[self.row[from_x], : len(self.targets)] = self._search(from_x, self.targets)
                self.filled[from_x], self.credit[from_x] = len(self.targets), 0
            return self.values[self.row[x], self.column[y]]

    def _unsearched(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.unique(sources[self.filled[sources] <= self.column[targets].max()])

    def _price(self, sources: np.ndarray) -> float:
        return len(sources) - self.credit[sources].sum() if len(sources) else -np.inf

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        parts = spans(0, len(sources), _SEARCH_ENTRIES // self.size)
        return np.concatenate([self.search(sources[part], targets) for part in parts])

    def _make_room(self, sources: np.ndarray) -> bool:
        new = sources[self.row[sources] < 0]
        height, width = self.values.shape
        rows = self.rows_used + len(new)
        columns = width if len(self.targets) <= width else min(max(len(self.targets), 2 * width), self.size)
        if rows * columns > _BUDGET:
            return False
        if rows > height or columns > width:
            grown = np.empty((min(2 * rows, self.size, _BUDGET // columns), columns))
            grown[: self.rows_used, :width] = self.values[: self.rows_used]
            self.values = grown
        self.row[new] = np.arange(self.rows_used, rows)
        self.rows_used = rows
        return True
