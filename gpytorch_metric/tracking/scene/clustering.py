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
# A track takes the rest of its main cluster if it holds at least this share of it.
_MAIN_SHARE = 0.1
# A track takes any other cluster if this share of it lies within its length.
_FRAGMENT_SHARE = 0.7
# A track is new while its probability of existence is below this.
_ESTABLISHED = 0.98
# The cost of a pair outside the gate, above that of any within it.
_UNMATCHED = 1e3
# The returns of one ray's beams on an upright surface fill at most this many cells.
_CELLS_OF_A_RAY = 6
# The longest step from ray to ray on a grazed surface, in gaps.
_WIDEST_STEP = 5.0
# The least cosine between such a step and the ray.
_GRAZING = 0.9
# A point fits that pattern to within this share of a step.
_ROOM = 0.3


class Cells(NamedTuple):
    """The occupied cells of a grid."""

    #: ``(C,)``, the rows of each cell's lowest and highest point.
    lowest: Indices
    highest: Indices
    #: ``(M,)``
    of_point: Indices


class Rates(NamedTuple):
    """Range rates over the ground, which tell neighbours that move apart."""

    #: ``(M,)``, NaN where unknown.
    values: Floats
    #: ``(M, dim)``, unit vectors from the sensor.
    rays: Floats
    #: The most by which two neighbouring points of one object differ.
    tolerance: float

    def of(self, rows: Indices) -> "Rates":
        return Rates(self.values[rows], self.rays[rows], self.tolerance)

    def differ(self, first: Indices, second: Indices) -> Flags:
        return abs(self.values[first] - self.values[second]) > self.tolerance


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
    #: ``(B,)``, how far the velocity may be off.
    speed_margin: Floats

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

    def suit(self, tracks: Indices, rates: Rates | None, rows: Indices) -> Flags:
        """Whether each track may move as the range rate of its row says."""
        if rates is None:
            return np.ones(len(rows), bool)
        expected = np.einsum("pi,pi->p", self.velocity[tracks], rates.rays[rows])
        return ~(abs(rates.values[rows] - expected) > rates.tolerance + self.speed_margin[tracks])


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
    #: ``(C,)``, how far each cell lies from its cluster's middle along the shortest of those axes.
    aside: Floats


def typical_gap(points: Floats) -> float:
    """A distance that bridges the gaps within objects whose points are as dense as most of these."""
    neighbours = min(5, len(points))
    return 2.5 * float(np.median(KDTree(points).query(points, [neighbours])[0])) if neighbours > 1 else 0.0


def cells(points: Floats, heights: Floats | None, rates: Rates | None, gap: float) -> Cells:
    """Merge points ``(M, dim)``, so that the work that follows does not grow with their density."""
    grid = np.floor(points / (_CELL * gap))
    if rates is not None:
        grid = np.c_[grid, np.nan_to_num(np.round(rates.values / rates.tolerance))]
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
    """Pairs of cells on one surface, which the rays graze and so meet at ever wider steps.

    A cluster's near end is linked to the three points before it, if even steps of the ray along one line lead
    from each to the next, over nothing in between, and the cluster keeps to that line.
    """
    rows = cheapest(labels, np.square(tree.data - sensor).sum(1))
    distances, near = tree.query(
        tree.data[rows], 2 * _CELLS_OF_A_RAY + 1, distance_upper_bound=_WIDEST_STEP * gap
    )
    near = near.clip(max=tree.n - 1)
    steps, sight = tree.data[rows, None] - tree.data[near], tree.data[rows] - sensor
    away = np.einsum("pki,pi->pk", steps, sight) / np.linalg.norm(sight, axis=1, keepdims=True).clip(min=gap)
    same = labels[near] == labels[rows, None]
    behind = (away > _GRAZING * distances) & ~same
    found = np.flatnonzero(behind.any(1))
    pick = found, behind[found].argmax(1)
    aside = (
        abs((steps[found] @ (steps[pick][:, ::-1, None] * [[1], [-1]]))[..., 0]) / distances[pick][:, None]
    )
    regular = ~(same[found] & np.isfinite(distances[found]) & (aside > gap / 2)).any(1)
    chain, steps = [rows[found], near[pick]], steps[pick]
    # Clutter often fits one step, and seldom two.
    for _ in range(2):
        last, length = tree.data[chain[-1]], np.linalg.norm(steps, axis=1, keepdims=True)
        # Along a line, the inverse of the range changes evenly with the bearing.
        distance = np.linalg.norm(last - sensor, axis=1, keepdims=True).clip(min=gap)
        expected = steps * distance / (distance + 2 * length)
        room, (miss, earlier) = _ROOM * length[:, 0], tree.query(last - expected)
        regular &= (miss < room) & (tree.query(last - expected / 2)[0] > room)
        chain, steps = [*chain, earlier], last - tree.data[earlier]
    return np.concatenate([np.c_[chain[0], other][regular] for other in chain[1:]])


def clusters(tree: KDTree, gap: float, rates: Rates | None, sensor: Floats | None) -> Clusters:
    """Join the points of a tree that are closer than ``gap``, or follow each other along a grazed surface."""
    points = tree.data

    def moving_alike(links: Indices) -> Indices:
        return links if rates is None else links[~rates.differ(*links.T)]

    total, labels = _components(moving_alike(tree.query_pairs(gap, output_type="ndarray")), tree.n)
    if sensor is not None:
        total, merged = _components(labels[moving_alike(_grazing_links(tree, labels, gap, sensor))], total)
        labels = merged[labels]
    return described(points, labels)


def pieces(tree: KDTree, gap: float, kinds: Flags) -> Indices:
    """The piece of each point, when those of one kind are joined within ``gap``."""
    links = tree.query_pairs(gap, output_type="ndarray")
    return _components(links[kinds[links[:, 0]] == kinds[links[:, 1]]], tree.n)[1]


def described(points: Floats, labels: Indices) -> Clusters:
    """The clusters that ``labels`` put the points in."""
    count, dim = np.bincount(labels), points.shape[1]
    total = len(count)

    def summed(columns: Floats) -> Floats:
        return np.stack([np.bincount(labels, column, total) for column in columns.T], -1)

    centre = summed(points) / count[:, None]
    offsets = points - centre[labels]
    scatter = summed((offsets[:, :, None] * offsets[:, None]).reshape(-1, dim * dim)).reshape(-1, dim, dim)
    along = np.einsum("pi,pij->jp", offsets, np.linalg.eigh(scatter).eigenvectors[labels])
    spans = np.stack([np.ptp(limits(values, labels, total), axis=0) for values in along[::-1]], -1)
    return Clusters(labels, count, centre, spans, along[0])


def cheapest(rows: Indices, costs: Floats | Indices) -> Indices:
    """The place of the lowest cost of each distinct row."""
    order = np.lexsort((costs, rows))
    return order[np.unique(rows[order], return_index=True)[1]]


def _claims(
    tree: KDTree, groups: Clusters, whole: Flags, boxes: Boxes, rates: Rates | None, slack: float
) -> Indices:
    """The track of each cell, as far as the tracks with sharp predictions tell; or -1."""
    points, labels, owner = tree.data, groups.of_cell, np.full(tree.n, -1)
    sharp = np.flatnonzero(boxes.sharp)
    if not len(sharp):
        return owner
    nearby = tree.query_ball_point(
        boxes.centre[sharp], (boxes.radius + boxes.margin)[sharp], return_sorted=False
    )
    tracks, rows = np.repeat(sharp, list(map(len, nearby))), np.concatenate(nearby).astype(np.intp)
    outside, suits = boxes.outside(tracks, points[rows]), boxes.suit(tracks, rates, rows)
    # Within the box, another range rate is that of a wheel or a limb.
    outside[~suits & (outside > 0)] = np.inf
    # A point in two boxes goes to the smaller, in which it is likelier.
    best = cheapest(rows, outside.clip(min=0) + 0.01 * boxes.radius[tracks])
    best = best[outside[best] < boxes.margin[tracks[best]]]
    tracks, rows, suits = tracks[best], rows[best], suits[best]

    # A track keeps its main cluster, which may lie partly outside its box, so that the box can grow. Of any
    # other cluster, most must lie within the box's length, or else a parked car would annex the next one.
    pairs, pair = np.unique(tracks * len(whole) + labels[rows], return_inverse=True)
    held = np.bincount(pair, suits, len(pairs))
    holder, cluster = np.divmod(pairs, len(whole))
    # Cells count less the more of their cluster lies elsewhere, or a wall would outweigh a person before it.
    overlap = held * np.sqrt(held / groups.sizes[cluster])
    main = np.isin(np.arange(len(pairs)), cheapest(holder, -overlap)) & (held > 0)
    beyond = boxes.beyond(tracks, points[rows])
    within = np.bincount(pair, (beyond[:, 0] < 0) & (beyond[:, 1] < slack), len(pairs))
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
        # A further coordinate puts each cluster out of the others' reach.
        apart = np.c_[points, labels * 2 * groups.spans[whole].max() * tree.m]
        owner[rest] = owner[holders[KDTree(apart[holders], balanced_tree=False).query(apart[rest])[1]]]
    return owner


def owners(
    tree: KDTree,
    groups: Clusters,
    whole: Flags,
    boxes: Boxes,
    rates: Rates | None,
    slack: float,
    trust: Floats,
) -> Indices:
    """The track of each cell, or -1.

    :param whole: Which clusters are small enough to be single objects.
    :param slack: How far outside a box that is in the right place a point of its object may lie.
    :param trust: The probability that each track exists.
    """
    owner, labels = _claims(tree, groups, whole, boxes, rates, slack), groups.of_cell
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
    costs = costs - np.log(groups.sizes[candidates] * trust[tracks])
    typical = np.unique(labels, return_index=True)[1][candidates]
    costs = np.where((outside < 1) & boxes.suit(tracks, rates, typical), costs, _UNMATCHED)
    costs = costs.reshape(len(unmatched), len(free))
    rows, columns = linear_sum_assignment(costs)
    matched, of_cluster = costs[rows, columns] < _UNMATCHED, np.full(len(whole), -1)
    found, main = unmatched[rows[matched]], free[columns[matched]]
    if len(found):
        # With its box moved on to that cluster, a track also takes the fragments in it, such as a roof.
        tracks, candidates = np.repeat(found, len(free)), np.tile(free, len(found))
        shift = np.repeat(groups.centre[main] - boxes.middle[found], len(free), 0)
        outside = boxes.outside(tracks, groups.centre[candidates] - shift).reshape(len(found), len(free))
        # A new track may have been matched with such a fragment, and then takes the part before it.
        shift = groups.centre[candidates] - boxes.middle[tracks]
        before = boxes.outside(tracks, np.repeat(groups.centre[main], len(free), 0) - shift).reshape(
            outside.shape
        )
        outside = np.where(trust[found, None] < _ESTABLISHED, np.minimum(outside, before), outside)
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
