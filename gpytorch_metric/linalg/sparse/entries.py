"""Entries of a function of a sparse matrix, computed for whole sets of nodes and kept for later tiles.

Models ask for a covariance matrix tile by tile, but a solve gives a whole column, and is fast only beside
many others. So the sets of nodes that tiles are cut from are remembered, and the first tile pays for all.
"""

import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ...compute.memory import free_bytes
from ...compute.sizes import require_host_memory, spans
from .expansions import Expansion

_SETS_KEPT, _SMALLEST_SET = 32, 8
# A table of all terms is made at once up to this many numbers, and else when it proves to be of use.
_SMALL_TABLE = 2**25
# The share of the free memory that one table may take.
_TABLE_SHARE = 0.4
# Columns are kept at every node if they have no more numbers than this, and are forgotten past it.
_WHOLE_COLUMNS = 2**26
# Starting a pass over the terms costs about as much as this many columns.
_PASS_COLUMNS = 8
_GATHER_ENTRIES = 2**18


def _holds(nodes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Which of ``wanted`` are among the sorted ``nodes``."""
    if not len(nodes):
        return np.zeros(wanted.shape, bool)
    return nodes.take(nodes.searchsorted(wanted), mode="clip") == wanted


class NodeSets:
    """The sets of nodes that were used last."""

    def __init__(self) -> None:
        self.sets: list[np.ndarray] = []

    def add(self, nodes: np.ndarray) -> None:
        nodes = np.unique(nodes)
        if len(nodes) >= _SMALLEST_SET:
            self.sets = [nodes, *(old for old in self.sets if not np.array_equal(old, nodes))][:_SETS_KEPT]

    def around(self, nodes: np.ndarray) -> np.ndarray:
        """The smallest set that holds ``nodes``. A few nodes that none holds are a set of their own."""
        nodes = np.unique(nodes)
        found = min((kept for kept in self.sets if _holds(kept, nodes).all()), key=len, default=nodes)
        self.add(found)
        return found


class _Table(NamedTuple):
    """Every term at the pairs of ``nodes``, with a row for each entry of the lower triangle."""

    nodes: np.ndarray
    terms: np.ndarray

    def rows(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        i, j = self.nodes.searchsorted(i), self.nodes.searchsorted(j)
        larger = np.maximum(i, j)
        return larger * (larger + 1) // 2 + np.minimum(i, j)


class _Columns(NamedTuple):
    """The sums for one set of coefficients ``(B, K)``, as ``(B, targets, sources)``."""

    coefficients: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    values: np.ndarray

    def missing(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return sources[~_holds(self.sources, sources)] if _holds(self.targets, targets).all() else sources


class Entries:
    """Entries of the sums of one expansion's terms.

    Coefficients are ``(B, K)``. ``which`` picks one of the ``B`` sums for each pair of nodes ``i`` and ``j``,
    and the three broadcast.
    """

    def __init__(self, expansion: Expansion, node_sets: NodeSets, neighbours: np.ndarray) -> None:
        self.expansion, self.node_sets, self.neighbours = expansion, node_sets, neighbours
        self._tables: list[_Table] = []
        self._columns: _Columns | None = None
        #: The columns solved for since the coefficients changed.
        self._spent = 0
        self._lock = threading.RLock()

    def sums(self, which: np.ndarray, i: np.ndarray, j: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """The sum at each pair."""
        shape = np.broadcast_shapes(which.shape, i.shape, j.shape)
        if 0 in shape:
            return np.zeros(shape)
        with self._lock:
            source = self._source(i, j, coefficients)
        if isinstance(source, _Columns):
            if source.missing(i, j).size:
                i, j = j, i
            return source.values[which, source.targets.searchsorted(j), source.sources.searchsorted(i)]
        rows = source.rows(i, j).ravel()
        parts = spans(0, len(rows), _GATHER_ENTRIES // self.expansion.count)
        found = np.concatenate([source.terms.take(rows[part], 0) @ coefficients.T for part in parts])
        if len(coefficients) == 1:
            return found.reshape(shape)
        return found[np.arange(len(rows)).reshape(np.broadcast_shapes(i.shape, j.shape)), which]

    def adjoint(
        self, which: np.ndarray, i: np.ndarray, j: np.ndarray, count: int, weights: np.ndarray
    ) -> np.ndarray:
        """The gradient of ``(weights * sums).sum()`` in ``count`` sets of coefficients."""
        totals = np.zeros((count, self.expansion.count))
        if not weights.size:
            return totals
        shape = weights.shape
        weights = np.stack([(weights * (which == number)).ravel() for number in range(count)])
        with self._lock:
            table = self._known_table(i, j) or self._new_table(i, j, reused=True)
        if table is not None:
            rows = np.broadcast_to(table.rows(i, j), shape).ravel()
            for part in spans(0, len(rows), _GATHER_ENTRIES // self.expansion.count):
                totals += weights[:, part] @ table.terms.take(rows[part], 0)
            return totals
        sides = (np.unique(np.broadcast_to(side, shape).ravel(), return_inverse=True) for side in (i, j))
        (sources, columns), (targets, rows) = sorted(sides, key=lambda side: len(side[0]))
        spread = np.zeros((count, len(targets), len(sources)))
        np.add.at(spread, (np.arange(count)[:, None], rows, columns), weights)
        for term, span, values in self.expansion.pieces(targets, sources):
            totals[:, term] += np.einsum("bij,ij->b", spread[..., span], values)
        return totals

    def _known_table(self, i: np.ndarray, j: np.ndarray) -> _Table | None:
        return next(
            (
                table
                for table in self._tables
                if _holds(table.nodes, i).all() and _holds(table.nodes, j).all()
            ),
            None,
        )

    def _new_table(self, i: np.ndarray, j: np.ndarray, reused: bool) -> _Table | None:
        """A table for a tile of a Gram matrix, if it is small, or needed more than once and fits."""
        nodes = self.node_sets.around(i)
        size, count = len(nodes), self.expansion.count
        entries = size * (size + 1) // 2 * count
        fits = entries <= _SMALL_TABLE or (
            reused and 8 * entries <= _TABLE_SHARE * free_bytes(torch.device("cpu"))[0]
        )
        if not (fits and np.array_equal(nodes, self.node_sets.around(j))):
            return None
        # The largest is kept beside the latest, since it is most likely that of the training points.
        self._tables = sorted(self._tables, key=lambda table: -len(table.nodes))[:1]
        terms, rows = np.empty((entries // count, count)), np.arange(size)[:, None]
        last = None
        for term, span, values in self.expansion.pieces(nodes, nodes):
            if span != last:
                columns = np.arange(span.start, span.stop)
                last, lower = span, rows >= columns
                spots = (rows * (rows + 1) // 2 + columns)[lower]
            terms[spots, term] = values[lower]
        self._tables.append(_Table(nodes, terms))
        return self._tables[-1]

    def _source(self, i: np.ndarray, j: np.ndarray, coefficients: np.ndarray) -> _Table | _Columns:
        if table := self._known_table(i, j):
            return table
        old = self._columns
        reused = old is not None and not (old.missing(i, j).size and old.missing(j, i).size)
        if old is not None and np.array_equal(old.coefficients, coefficients):
            if reused:
                return old
        else:
            old, self._columns, self._spent = None, None, 0
        if table := self._new_table(i, j, reused):
            return table
        self._columns = self._with_columns(
            old, self.node_sets.around(i), self.node_sets.around(j), coefficients
        )
        return self._columns

    def _with_columns(
        self, old: _Columns | None, first: np.ndarray, second: np.ndarray, coefficients: np.ndarray
    ) -> _Columns:
        sides = [
            (one if old is None else old.missing(one, other), one, other)
            for one, other in ((first, second), (second, first))
        ]
        cheap, dear = sorted(sides, key=lambda side: len(side[0]))
        # Many small queries against one training set would never make it the cheaper side.
        missing, sources, targets = dear if len(dear[0]) <= self._spent else cheap
        self._spent = 0 if missing is dear[0] else self._spent + len(missing) + _PASS_COLUMNS
        size, batches = self.expansion.size, len(coefficients)
        if old is not None and old.values.size < _WHOLE_COLUMNS + len(old.targets) * len(sources):
            old, targets = (old, old.targets) if _holds(old.targets, targets).all() else (None, targets)
        else:
            old = None
        if old is None:
            missing = sources
            if np.array_equal(sources, targets):
                targets = sources
            elif batches * size * len(sources) <= _WHOLE_COLUMNS:
                targets = np.arange(size)
        require_host_memory(
            len(targets) * len(sources) * (batches + 5 * (targets is missing)),
            f"The kernel between {len(sources):,} and {len(targets):,} nodes",
            "Pass fewer nodes, or use MetricGP with a whole nu, which needs no such matrix.",
        )
        pieces = self.expansion.pieces(targets, missing)
        values = self.expansion.sum_of(pieces, coefficients, (len(targets), len(missing)))
        if old is not None:
            places = old.sources.searchsorted(missing)
            missing, values = (
                np.insert(old.sources, places, missing),
                np.insert(old.values, places, values, -1),
            )
        return _Columns(coefficients.copy(), missing, targets, values)

    def nearby(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Every term ``(..., K)`` at nodes that are equal or neighbours."""
        expansion, size = self.expansion, self.expansion.size
        with self._lock:
            if expansion.diagonals is not None and np.array_equal(i, j):
                return expansion.diagonals[i]
            if table := self._known_table(i, j):
                return table.terms[table.rows(i, j)]
            keys, known, terms = self._nearby
            rows = keys.searchsorted(np.maximum(i, j) * size + np.minimum(i, j))
            if len(missing := np.unique(rows[~known[rows]])):
                if expansion.diagonals is not None:
                    missing = np.arange(len(keys))
                terms[missing], known[missing] = expansion.selected(*np.divmod(keys[missing], size)), True
            return terms[rows]

    @cached_property
    def _nearby(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size = self.expansion.size
        keys = np.union1d(
            np.arange(size) * (size + 1), self.neighbours.max(0) * size + self.neighbours.min(0)
        )
        return keys, np.zeros(len(keys), bool), np.empty((len(keys), self.expansion.count))
