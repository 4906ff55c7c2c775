"""Orders of elimination that keep the factor of a sparse symmetric matrix sparse."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.sparse.linalg import spilu

from ...compute.progress import progress_bar

# Dissection leaves parts of this size to minimum degree.
_SMALL_PART = 60
# Averaging over neighbours this often straightens a cut that follows counts of hops.
_SMOOTHINGS = 30


def minimum_degree(graph: sparse.csr_array) -> np.ndarray:
    """Each node's turn in SuperLU's multiple minimum degree order.

    :param graph: Symmetric, with ones for the edges and on the diagonal.
    """
    # SciPy gives the order only with a factor, so it is asked for one that drops every entry.
    dominant = sparse.csc_array(graph + sparse.diags_array(2.0 * np.diff(graph.indptr)))
    options = {"SymmetricMode": True}
    return spilu(dominant, 1.0, 1, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).perm_c


def _largest_in_each(values: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """A node of each part at which ``values`` is largest."""
    largest = np.full(parts.max() + 1, -np.inf)
    np.maximum.at(largest, parts, values)
    nodes = np.flatnonzero(values == largest[parts])
    return nodes[np.unique(parts[nodes], return_index=True)[1]]


def _separators(graph: sparse.csr_array, parts: np.ndarray) -> np.ndarray:
    """Which nodes cut each connected part in two, across the way between two of its far ends."""
    hops, nearest = [], np.zeros(len(parts))
    for _ in range(4):
        hops.append(dijkstra(graph, indices=_largest_in_each(nearest, parts), min_only=True))
        nearest = np.min(hops[1:] or hops, 0)
    _, first, second, third = hops
    heights = np.stack((first - second, first - third, second - third, first + second - 2 * third), 1)
    degrees, sizes = np.diff(graph.indptr)[:, None], np.bincount(parts)
    for _ in range(_SMOOTHINGS):
        heights = graph @ heights / degrees
    # Each height ranks the nodes part by part. A cut at a rank takes the nodes from there on that have a
    # neighbour before it, and costs its size over the product of the two sides' sizes.
    sorted_parts, count = np.repeat(np.arange(len(sizes)), sizes), len(parts)
    before = np.arange(count) - (sizes.cumsum() - sizes)[sorted_parts]
    balance = before * (sizes[sorted_parts] - before)
    cuts, scores = [], []
    for height in heights.T:
        ranks = np.empty(count, np.int32)
        ranks[np.lexsort((height, parts))] = np.arange(count)
        least = np.minimum.reduceat(ranks[graph.indices], graph.indptr[:-1])
        score = balance / np.append(1, np.cumsum(np.bincount(least, minlength=count) - 1)[:-1]).clip(1)
        best = _largest_in_each(score, sorted_parts)
        cuts.append((least < best[parts]) & (best[parts] <= ranks))
        scores.append(score[best])
    return np.array(cuts)[np.argmax(scores, 0)[parts], np.arange(count)]


def nested_dissection(graph: sparse.csr_array, turns: np.ndarray) -> np.ndarray:
    """Each node's turn when the graph is halved again and again, and every cut comes after its halves.

    On large surfaces this needs a half or a third of the arithmetic that minimum degree does.

    :param turns: The order within parts that are too small to cut.
    """
    nodes, depths = np.arange(len(turns)), np.full(len(turns), np.inf)
    with progress_bar("Ordering the nodes") as bar:
        for depth in range(2 * len(turns).bit_length()):
            parts = connected_components(graph, connection="strong")[1]
            large = np.bincount(parts)[parts] > _SMALL_PART
            if not large.any():
                break
            nodes, graph = nodes[large], graph[large][:, large]
            cut = _separators(graph, np.unique(parts[large], return_inverse=True)[1])
            depths[nodes[cut]] = depth
            nodes, graph = nodes[~cut], graph[~cut][:, ~cut]
            bar.update()
    return np.argsort(np.lexsort((turns, -depths)))
