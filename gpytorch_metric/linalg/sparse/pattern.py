"""Where the factor of a sparse symmetric matrix has entries, found before any number is computed."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from ...compute.sizes import spans
from .ordering import minimum_degree, nested_dissection

# Columns are first gathered in pieces of this many, and pieces are merged up to the second number.
_PIECE, _WIDEST = 24, 256
# Visiting one more block in Python costs as much as storing this many zeros, or this share of the block.
_FREE_ZEROS, _FREE_SHARE = 300, 0.06
# Below this many multiplications, a second order costs more to find than it can save.
_WORTH_DISSECTING = 5e7
# A solve takes as many columns as have this many numbers, within these bounds.
_SOLVE_ENTRIES, _FEWEST_COLUMNS, _MOST_COLUMNS = 2**20, 48, 256


class Supernode(NamedTuple):
    """Consecutive columns of the factor that are stored as one dense block."""

    start: int
    stop: int
    #: The rows of the block: its own columns, and then the later ones that they reach.
    rows: np.ndarray
    #: The supernode that holds the first of those later rows, or -1.
    parent: int


class _Pieces(NamedTuple):
    """Connected pieces of the elimination tree, each before its parent."""

    of_node: np.ndarray
    widths: list[int]
    #: The nodes of later pieces that each reaches in the factor.
    boundaries: list[np.ndarray]
    parents: list[int]

    @property
    def work(self) -> float:
        return float(
            sum(w * (len(b) + w / 2) ** 2 for w, b in zip(self.widths, self.boundaries, strict=True))
        )


def _elimination_tree(graph: sparse.csr_array) -> list[int]:
    """The parent of each node, with ``size`` for a root. A spanning tree by latest ends has the same one."""
    size = graph.shape[0]
    lower = sparse.tril(graph, -1, "coo")
    tree = minimum_spanning_tree(
        sparse.csr_array((lower.row.astype(float), lower.coords), graph.shape)
    ).tocoo()
    later, earlier = np.maximum(*tree.coords), np.minimum(*tree.coords)
    order = np.argsort(later, kind="stable")
    parents, ancestors = [size] * size, list(range(size))
    for top, node in zip(later[order].tolist(), earlier[order].tolist(), strict=True):
        while (above := ancestors[node]) != node:
            ancestors[node], node = top, above
        parents[node] = ancestors[node] = top
    return parents


def _gather(parents: list[int]) -> np.ndarray:
    """For each node, the last node of its piece. A piece takes in children and siblings while it is small."""
    size = len(parents)
    last, open_piece, open_width = list(range(size)), [-1] * (size + 1), [0] * (size + 1)
    for node, parent in enumerate(parents):
        width = 1 + open_width[node]
        if width > 1:
            last[open_piece[node]] = node
        waiting = open_width[parent]
        if waiting and width + waiting < _PIECE:
            last[open_piece[parent]] = node
            open_piece[parent], open_width[parent] = node, width + waiting
        elif width < (waiting or _PIECE):
            open_piece[parent], open_width[parent] = node, width
    for node in reversed(range(size)):
        last[node] = last[last[node]]
    return np.array(last)


def _pieces(graph: sparse.csr_array, turns: np.ndarray) -> _Pieces:
    """The structure of the factor in this order."""
    order = np.argsort(turns)
    tree = np.array(_elimination_tree(graph[order][:, order]))
    lasts, by_turn = np.unique(_gather(tree.tolist()), return_inverse=True)
    of_node, parents = by_turn[turns], np.append(by_turn, -1)[tree[lasts]].tolist()
    size, widths = len(turns), np.bincount(of_node).tolist()
    reach = sparse.csr_array((np.ones(size), (of_node, np.arange(size)))) @ graph
    inherited: list[list[np.ndarray]] = [[] for _ in range(len(lasts) + 1)]
    boundaries = []
    for piece, parent in enumerate(parents):
        adjacent = reach.indices[reach.indptr[piece] : reach.indptr[piece + 1]]
        nodes = np.concatenate([adjacent, *inherited[piece]])
        nodes = np.sort(nodes[of_node[nodes] > piece])
        boundaries.append(nodes[np.diff(nodes, prepend=-1) > 0])
        inherited[parent].append(boundaries[-1])
    return _Pieces(of_node, widths, boundaries, parents)


def _supernodes(pieces: _Pieces, turns: np.ndarray) -> tuple[np.ndarray, list[Supernode]]:
    """Merge pieces into their parents where that stores few zeros, and number the nodes depth first."""
    widths, boundaries, parents = list(pieces.widths), pieces.boundaries, pieces.parents
    count = len(widths)
    home, below = list(range(count)), [0] * (count + 1)
    for piece, parent in enumerate(parents):
        below[piece] += pieces.widths[piece]
        below[parent] += below[piece]
        if parent >= 0 and widths[piece] + widths[parent] <= _WIDEST:
            height = widths[parent] + len(boundaries[parent])
            zeros = widths[piece] * (height - len(boundaries[piece]))
            if zeros <= _FREE_ZEROS + _FREE_SHARE * widths[piece] * height:
                home[piece], widths[parent] = parent, widths[parent] + widths[piece]
    starts, free, kept = [0] * count, [0] * (count + 1), []
    for piece in reversed(range(count)):
        above = home[parents[piece]] if parents[piece] >= 0 else -1
        home[piece] = home[home[piece]]
        if home[piece] == piece:
            free[piece], free[above] = free[above], free[above] + below[piece]
            starts[piece] = free[above] - widths[piece]
            kept.append((starts[piece], piece, above))
    order = np.lexsort((turns, np.array(starts)[home][pieces.of_node]))
    places = np.argsort(order)
    kept.sort()
    numbers = {piece: number for number, (_, piece, _) in enumerate(kept)} | {-1: -1}
    supernodes = []
    for start, piece, above in kept:
        stop = start + widths[piece]
        rows = np.concatenate((np.arange(start, stop), np.sort(places[boundaries[piece]])))
        supernodes.append(Supernode(start, stop, rows, numbers[above]))
    return order, supernodes


class SparsePattern:
    """An order of elimination and the blocks of the factor, for all matrices with the same stored entries.

    :param matrix: Any square SciPy matrix. Stored zeros count, and the pattern is made symmetric.
    """

    def __init__(self, matrix: sparse.sparray) -> None:
        self.size: int = matrix.shape[0]
        stored = sparse.coo_array(matrix)
        graph = sparse.csr_array((np.ones(stored.nnz), np.array(stored.coords, np.int32)), matrix.shape)
        graph = sparse.csr_array(graph + graph.T + sparse.eye_array(self.size))
        graph.data[:] = 1
        turns = minimum_degree(graph)
        pieces = _pieces(graph, turns)
        if pieces.work > _WORTH_DISSECTING:
            dissected = nested_dissection(graph, turns)
            if (others := _pieces(graph, dissected)).work < pieces.work:
                pieces, turns = others, dissected
        #: About how many multiplications and additions one factorisation takes.
        self.work = pieces.work
        #: The node that is eliminated at each place, and the place of each node.
        self.order, self.supernodes = _supernodes(pieces, turns)
        self.places = np.argsort(self.order)
        #: How many numbers a factor holds.
        self.entries = sum(len(rows) * (stop - start) for start, stop, rows, _ in self.supernodes)

    @cached_property
    def owners(self) -> np.ndarray:
        """The supernode of each place."""
        return np.repeat(
            np.arange(len(self.supernodes)), [node.stop - node.start for node in self.supernodes]
        )

    @cached_property
    def in_parent(self) -> list[np.ndarray]:
        """Where each supernode's later rows are among its parent's rows."""
        nodes = self.supernodes
        return [
            np.searchsorted(nodes[parent].rows, rows[stop - start :]) for start, stop, rows, parent in nodes
        ]

    @cached_property
    def _block_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A sorted key for each row of each block; where that row begins; and each block's first column."""
        starts, stops, rows, _ = zip(*self.supernodes, strict=True)
        heights = list(map(len, rows))
        widths = np.subtract(stops, starts).repeat(heights)
        keys = np.concatenate(rows) + self.size * np.arange(len(rows)).repeat(heights)
        return keys, widths.cumsum() - widths, np.array(starts)

    def spots(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which entries of a symmetric matrix the blocks hold, and where, with the blocks laid end to end."""
        (keys, offsets, starts), rows, columns = self._block_rows, self.places[rows], self.places[columns]
        owners = self.owners[columns]
        kept = np.flatnonzero(rows >= starts[owners])
        owners = owners[kept]
        return kept, offsets[keys.searchsorted(rows[kept] + self.size * owners)] + columns[kept] - starts[
            owners
        ]

    def column_spans(self, count: int) -> list[slice]:
        """How to cut up ``count`` right-hand sides."""
        return list(spans(0, count, min(max(_SOLVE_ENTRIES // self.size, _FEWEST_COLUMNS), _MOST_COLUMNS)))

    def reached_from(self, places: np.ndarray) -> list[int]:
        """The supernodes of these places and all their ancestors, in order."""
        marked = {-1}
        for number in np.unique(self.owners[places]).tolist():
            while number not in marked:
                marked.add(number)
                number = self.supernodes[number].parent
        return sorted(marked)[1:]
