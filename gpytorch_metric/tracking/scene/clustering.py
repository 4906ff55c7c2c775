"""Groups of points in a whole scan, and the tracks that they belong to. Trees and graphs run on the CPU."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
# Points are merged into cells of this share of the gap between objects.
_CELL = 0.25
# A track takes the rest of a cluster if it holds at least this share of it: of its main one, and of others.
_MAIN_SHARE, _FRAGMENT_SHARE = 0.1, 0.7
# The cost of a pair outside the gate, above that of any within it.
_UNMATCHED = 1e3
# The returns of one ray's beams on an upright surface fill at most this many cells.
_CELLS_OF_A_RAY = 6
# On a grazed surface, the steps from ray to ray: the longest in gaps, the least cosine with the ray, and each
# one's share of the next.
_WIDEST_STEP, _GRAZING, _SHRINKING = 5.0, 0.9, 0.85
# A point fits that pattern to within this share of a step.
_ROOM = 0.3


class Cells(NamedTuple):
    """The occupied cells of a grid."""

    #: ``(C,)``, the rows of each cell's lowest and highest point.
    lowest: Indices
    highest: Indices
    #: ``(M,)``
    of_point: Indices


class Boxes(NamedTuple):
    """Where each track expects its object."""

    #: ``(B, dim)``
    centre: Floats
    halves: Floats
    #: ``(B, dim)``, where the middle of its points is expected.
    middle: Floats
    velocity: Floats
    #: ``(B, dim, dim)``
    rotation: Floats
    #: ``(B,)``, how far outside the box a point of the object may lie.
    margin: Floats
    #: ``(B,)``, whether the prediction is good enough to take single points from a cluster.
    sharp: Flags

    @property
    def radius(self) -> Floats:
        return np.linalg.norm(self.halves, axis=1)

    def beyond(self, tracks: Indices, points: Floats) -> Floats:
        """How far each point lies beyond the box of its track, along each of the box's axes."""
        body = np.einsum("pi,pij->pj", points - self.centre[tracks], self.rotation[tracks])
        return np.abs(body) - self.halves[tracks]

    def outside(self, tracks: Indices, points: Floats) -> Floats:
        """The distance of each point from the box of its track, below zero inside."""
        beyond = self.beyond(tracks, points)
        return np.linalg.norm(beyond.clip(min=0), axis=1) + beyond.max(1, initial=-np.inf).clip(max=0)


class Clusters(NamedTuple):
    """Connected groups of cells."""

    #: ``(C,)``
    of_cell: Indices
    #: ``(G,)``, the number of cells.
    sizes: Indices
    #: ``(G, dim)``
    centre: Floats
    #: ``(G, dim)``, along the principal axes, longest first.
    spans: Floats


def typical_gap(points: Floats) -> float:
    """A distance that bridges the gaps within objects whose points are as dense as most of these."""
    neighbours = min(5, len(points))
    return 2.5 * float(np.median(KDTree(points).query(points, [neighbours])[0])) if neighbours > 1 else 0.0


def cells(points: Floats, heights: Floats | None, gap: float) -> Cells:
    """Merge points ``(M, dim)``, so that the work that follows does not grow with their density."""
    grid = np.floor(points / (_CELL * gap))
    order = np.lexsort((*(() if heights is None else (heights,)), *grid.T))
    first = np.ones(len(points), bool)
    first[1:] = np.diff(grid[order], axis=0).any(1)
    of_point = np.empty_like(order)
    of_point[order] = first.cumsum() - 1
    return Cells(order[first], order[np.roll(first, -1)], of_point)


def limits(values: Floats, groups: Indices, count: int) -> tuple[Floats, Floats]:
    """The least and the greatest value in each group."""
    low, high = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(low, groups, values)
    np.maximum.at(high, groups, values)
    return low, high


def _components(links: Indices, count: int) -> tuple[int, Indices]:
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return connected_components(graph, directed=False)


def _grazing_links(tree: KDTree, labels: Indices, gap: float, sensor: Floats) -> Indices:
    """Pairs of clusters on one surface, which the rays graze and so meet at ever wider steps.

    A cluster of one ray's returns is linked to the three points before it, if steps of about the same length
    and direction lead from each to the next, over nothing in between.
    """
    sizes = np.bincount(labels)
    rows = np.flatnonzero(sizes[labels] <= _CELLS_OF_A_RAY)
    if not len(rows):
        return np.zeros((0, 2), np.intp)
    distances, near = tree.query(
        tree.data[rows], 2 * _CELLS_OF_A_RAY + 1, distance_upper_bound=_WIDEST_STEP * gap
    )
    near = near.clip(max=tree.n - 1)
    steps, sight = tree.data[rows, None] - tree.data[near], tree.data[rows] - sensor
    away = np.einsum("pki,pi->pk", steps, sight) / np.linalg.norm(sight, axis=1, keepdims=True).clip(min=gap)
    behind = (away > _GRAZING * distances) & (labels[near] != labels[rows, None])
    found = np.flatnonzero(behind.any(1))
    pick = found, behind[found].argmax(1)
    chain, steps, regular = [rows[found], near[pick]], steps[pick], np.ones(len(found), bool)
    # Clutter often fits one step, and seldom two.
    for _ in range(2):
        last, expected = tree.data[chain[-1]], _SHRINKING * steps
        room, (miss, earlier) = _ROOM * np.linalg.norm(steps, axis=1), tree.query(last - expected)
        regular &= (miss < room) & (tree.query(last - expected / 2)[0] > room)
        chain, steps = [*chain, earlier], last - tree.data[earlier]
    return labels[np.concatenate([np.c_[chain[0], other][regular] for other in chain[1:]])]


def clusters(tree: KDTree, gap: float, sensor: Floats | None = None) -> Clusters:
    """Join the points of a tree that are closer than ``gap``, or follow each other along a grazed surface."""
    points = tree.data
    total, labels = _components(tree.query_pairs(gap, output_type="ndarray"), tree.n)
    if sensor is not None:
        total, merged = _components(_grazing_links(tree, labels, gap, sensor), total)
        labels = merged[labels]
    count, dim = np.bincount(labels, minlength=total), points.shape[1]

    def summed(columns: Floats) -> Floats:
        return np.stack([np.bincount(labels, column, total) for column in columns.T], -1)

    centre = summed(points) / count[:, None]
    offsets = points - centre[labels]
    scatter = summed((offsets[:, :, None] * offsets[:, None]).reshape(-1, dim * dim)).reshape(-1, dim, dim)
    along = np.einsum("pi,pij->jp", offsets, np.linalg.eigh(scatter).eigenvectors[labels])
    spans = np.stack([np.ptp(limits(values, labels, total), axis=0) for values in along[::-1]], -1)
    return Clusters(labels, count, centre, spans)


def cheapest(rows: Indices, costs: Floats | Indices) -> Indices:
    """The place of the lowest cost of each distinct row."""
    order = np.lexsort((costs, rows))
    return order[np.unique(rows[order], return_index=True)[1]]


def _claims(tree: KDTree, groups: Clusters, whole: Flags, boxes: Boxes) -> Indices:
    """The track of each cell, as far as the tracks with sharp predictions tell; or -1."""
    points, labels, owner = tree.data, groups.of_cell, np.full(tree.n, -1)
    sharp = np.flatnonzero(boxes.sharp)
    if not len(sharp):
        return owner
    nearby = tree.query_ball_point(
        boxes.centre[sharp], (boxes.radius + boxes.margin)[sharp], return_sorted=False
    )
    tracks, rows = np.repeat(sharp, list(map(len, nearby))), np.concatenate(nearby).astype(np.intp)
    outside = boxes.outside(tracks, points[rows])
    # A point in two boxes goes to the smaller, in which it is likelier.
    best = cheapest(rows, outside.clip(min=0) + 0.01 * boxes.radius[tracks])
    best = best[outside[best] < boxes.margin[tracks[best]]]
    tracks, rows = tracks[best], rows[best]

    # A track keeps its main cluster, which may lie partly outside its box, so that the box can grow. Of any
    # other cluster, most must lie within the box's length, or else a parked car would annex the next one.
    pairs, pair, held = np.unique(tracks * len(whole) + labels[rows], return_inverse=True, return_counts=True)
    holder, cluster = np.divmod(pairs, len(whole))
    main = np.isin(np.arange(len(pairs)), cheapest(holder, -held))
    within = np.bincount(pair, boxes.beyond(tracks, points[rows])[:, 0] < 0, len(pairs))
    valid = np.where(
        main,
        held >= _MAIN_SHARE * groups.sizes[cluster] * whole[cluster],
        within >= _FRAGMENT_SHARE * groups.sizes[cluster],
    )
    owner[rows[valid[pair]]] = tracks[valid[pair]]

    # The rest of a cluster goes to the nearest of the tracks that hold a part of it.
    taken = (whole & np.isin(np.arange(len(whole)), cluster[valid]))[labels]
    holders, rest = np.flatnonzero(taken & (owner >= 0)), np.flatnonzero(taken & (owner < 0))
    if len(rest):
        owner[rest] = owner[holders[KDTree(points[holders], balanced_tree=False).query(points[rest])[1]]]
    return owner


def owners(tree: KDTree, groups: Clusters, whole: Flags, boxes: Boxes, slack: float) -> Indices:
    """The track of each cell, or -1.

    :param whole: Which clusters are small enough to be single objects.
    :param slack: How far outside a box that is in the right place a point of its object may lie.
    """
    owner, labels = _claims(tree, groups, whole, boxes), groups.of_cell
    taken = np.isin(np.arange(len(whole)), labels[owner >= 0])
    # New, hidden and swerving objects are matched one to one with the clusters that are left.
    unmatched, free = np.setdiff1d(np.arange(len(boxes.sharp)), owner), np.flatnonzero(whole & ~taken)
    tracks, candidates = np.repeat(unmatched, len(free)), np.tile(free, len(unmatched))
    outside = boxes.outside(tracks, groups.centre[candidates]).clip(min=0) / boxes.margin[tracks]
    apart = np.linalg.norm(groups.centre[candidates] - boxes.middle[tracks], axis=1)
    # Minus the log-density of a Gaussian, so that a vague track does not outbid a sure one.
    deviation = (boxes.radius + boxes.margin)[tracks] / 3
    costs = np.square(apart / deviation) / 2 + tree.m * np.log(deviation / deviation.min(initial=np.inf))
    # A fragment is less likely to be the object than its main part.
    costs = np.where(outside < 1, costs - np.log(groups.sizes[candidates]), _UNMATCHED)
    costs = costs.reshape(len(unmatched), len(free))
    rows, columns = linear_sum_assignment(costs)
    matched, of_cluster = costs[rows, columns] < _UNMATCHED, np.full(len(whole), -1)
    found, main = unmatched[rows[matched]], free[columns[matched]]
    if len(found):
        # With its box moved on to that cluster, a track also takes the fragments in it, such as a roof.
        tracks, candidates = np.repeat(found, len(free)), np.tile(free, len(found))
        shift = np.repeat(groups.centre[main] - boxes.middle[found], len(free), 0)
        outside = boxes.outside(tracks, groups.centre[candidates] - shift).reshape(len(found), len(free))
        of_cluster[free] = np.where(outside.min(0) < slack, found[outside.argmin(0)], -1)
        of_cluster[main] = found
    return np.maximum(owner, of_cluster[labels])


def main_clusters(owner: Indices, groups: Clusters, tracks: int) -> Indices:
    """The cluster in which each track has most cells, or -1."""
    pairs, held = np.unique((owner * len(groups.sizes) + groups.of_cell)[owner >= 0], return_counts=True)
    holder, cluster = np.divmod(pairs, len(groups.sizes))
    best, main = cheapest(holder, -held), np.full(tracks, -1)
    main[holder[best]] = cluster[best]
    return main


def duplicates(boxes: Boxes, rank: Floats) -> tuple[Indices, Indices]:
    """Pairs of tracks of which one has its centre in the other's box: those of lower rank, and the others."""
    pairs = KDTree(boxes.centre).query_pairs(boxes.radius.max(), output_type="ndarray")
    first, second = pairs.T
    inside = (
        np.minimum(boxes.outside(first, boxes.centre[second]), boxes.outside(second, boxes.centre[first])) < 0
    )
    lower, higher = np.where(rank[first] < rank[second], pairs.T, pairs.T[::-1])[:, inside]
    return lower, higher


def overlap(earlier: KDTree, points: Floats, tracks: Indices, count: int, width: float) -> Floats:
    """About the share of each track's points that are within ``width`` of an earlier scan."""
    distances = earlier.query(points, distance_upper_bound=3 * width)[0]
    closeness = np.exp(-0.5 * np.square(distances / width))
    return np.bincount(tracks, closeness, count) / np.bincount(tracks, minlength=count).clip(min=1)
