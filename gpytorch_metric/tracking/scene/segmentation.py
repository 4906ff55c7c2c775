"""Share out a whole scan among the tracks, and find the clusters that start new ones."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from ...linalg.host_autograd import host_array
from ..filter import silhouette
from ..filter.model import Model
from ..filter.scans import Scan
from ..filter.state import State
from ..road.driving import standing
from . import clustering
from .clustering import Boxes, Floats, Indices
from .horizon import Horizon

# The standard deviations of the predicted position within which a track looks for its points.
_GATE = 3.0
# On a road, in metres: the gap between objects;
ROAD_GAP = 0.5
# the largest length and width of a cluster that may be a road user, and the least height;
LONGEST, WIDEST, _FLATTEST = 14.0, 3.2, 0.3
# and the height above the sensor from which points are of trees and roofs.
_CEILING = 1.0
# A track that is longer than this, and is part of a cluster that is too large, is on a wall.
_LONGEST_BESIDE_A_WALL = 6.0
# A road user is tracked on at most this many of its points.
_MOST_POINTS = 96


class Grouping(NamedTuple):
    """How a scan is split into clusters; see ``MultiTracker``."""

    gap: float | None
    min_points: int


class Assignment(NamedTuple):
    """A scan's points, shared out."""

    #: ``(M,)``, the place of each point's track, or -1. The places of new tracks follow those of the old.
    owner: Indices
    #: The points that the filter is to use.
    used: Indices
    born: int
    #: ``(B,)``, see ``Horizon.shares``.
    hidden: Floats
    empty: Floats
    #: ``(B + born,)``, see ``clustering.main_clusters``.
    main: Indices
    #: The occupied cells, and the place of the track of each.
    cells: KDTree | None = None
    cell_owner: Indices = np.zeros(0, np.intp)
    horizon: Horizon | None = None


def assigned(grouping: Grouping, model: Model, state: State | None, scan: Scan) -> Assignment:
    """Share out a scan among the tracks, and among new ones."""
    on_road, old = model.settings.on_road, 0 if state is None else len(state.mean)
    points, heights = (
        host_array(scan.points[0]),
        None if scan.heights is None else host_array(scan.heights[0]),
    )
    sensor = None if scan.viewpoint is None else host_array(scan.viewpoint[0, 0])
    if on_road and points.shape[1] == 3:
        points, heights = points[:, :2], points[:, 2]
    result, rows = np.full(len(points), -1), np.arange(len(points))
    if heights is not None and sensor is not None and len(sensor) == 3:
        rows = np.flatnonzero(heights < sensor[2] + _CEILING)
        points, heights = points[rows], heights[rows]
    if not len(points):
        return Assignment(result, rows, 0, np.zeros(old), np.zeros(old), np.full(old, -1))
    variance = model.noise if scan.noise is None else scan.noise.diagonal(0, -2, -1).mean(-1).median()
    gap = grouping.gap or max(
        5 * math.sqrt(variance), ROAD_GAP if on_road else clustering.typical_gap(points)
    )

    cells = clustering.cells(points, heights, gap)
    tree = KDTree(points[cells.lowest], balanced_tree=False)
    groups = clustering.clusters(tree, gap, sensor[:2] if on_road and sensor is not None else None)
    whole = (groups.spans[:, 0] < LONGEST) & (groups.spans[:, 1] < WIDEST) | (not on_road)
    owner, hidden, empty = np.full(tree.n, -1), np.zeros(old), np.zeros(old)
    horizon = None if sensor is None else Horizon.of(tree.data, sensor, gap / 2)
    if state is not None:
        boxes = expected_boxes(model, state, gap / 2)
        owner = clustering.owners(tree, groups, whole, boxes, gap / 2)
        if on_road:
            too_long = np.r_[2 * boxes.halves[:, 0] > _LONGEST_BESIDE_A_WALL, False]
            moving = np.r_[host_array(standing(model, state))[:, 0] < 0.01, False]
            owner[(too_long & ~moving)[owner] & ~whole[groups.of_cell]] = -1
        if horizon is not None:
            hidden, empty = horizon.shares(boxes)

    of_point, total = groups.of_cell[cells.of_point], len(whole)
    new = whole & (np.bincount(of_point, minlength=total) >= grouping.min_points)
    new[groups.of_cell[owner >= 0]] = False
    # Radar and a scanner with one layer do not show how tall a thing is.
    if heights is not None and scan.doppler is None and _has_layers(points, heights):
        new &= np.ptp(clustering.limits(heights, of_point, total), axis=0) > _FLATTEST
    owner = np.where(new[groups.of_cell], old + new.cumsum()[groups.of_cell] - 1, owner)
    result[rows] = owner[cells.of_point]
    used = _thinned(owner, cells, heights) if on_road else np.arange(len(points))
    born = int(new.sum())
    main = clustering.main_clusters(owner, groups, old + born)
    return Assignment(result, rows[used], born, hidden, empty, main, tree, owner, horizon)


def _has_layers(points: Floats, heights: Floats) -> bool:
    """Whether the points are not all near one plane, which may be tilted."""
    offsets, rises = points - points.mean(0), heights - heights.mean()
    slope = np.linalg.lstsq(offsets.T @ offsets, offsets.T @ rises, rcond=None)[0]
    return bool(np.ptp(rises - offsets @ slope) > _FLATTEST)


def expected_boxes(model: Model, state: State, slack: float) -> Boxes:
    """The tracks' boxes, with ``slack`` beyond the uncertainty of their motion; on a road, from above."""
    dim = 2 if model.settings.on_road else model.axes.dim
    (centre, size), rotation = silhouette.bounding_box(model, state), model.rotation(state)
    # The kinematic columns leave out the uncertainty that the centre shares with the shape.
    error = torch.linalg.matrix_norm(state.root[:, :dim, : model.kinematic]) / math.sqrt(dim)
    gate = host_array(_GATE * error)
    reach = host_array(size[:, :dim] / 2)
    middle = host_array((state.mean[:, model.position] + state.anchor)[:, :dim])
    velocity = host_array(state.mean[:, model.velocity][:, :dim])
    sharp = gate < slack + reach.mean(1) / 2
    return Boxes(
        host_array(centre[:, :dim]),
        reach,
        middle,
        velocity,
        host_array(rotation[:, :dim, :dim]),
        slack + gate,
        sharp,
    )


def _thinned(owner: Indices, cells: clustering.Cells, heights: Floats | None) -> Indices:
    """Each track's lowest point in each cell, or in some if there are many; and its highest point."""
    order = np.argsort(owner, kind="stable")
    order = order[owner[order] >= 0]
    tracks, counts = owner[order], np.bincount(owner[order])
    place = np.arange(len(order)) - (counts.cumsum() - counts)[tracks]
    share = _MOST_POINTS / counts[tracks]
    kept = cells.lowest[order[np.floor(place * share) > np.floor((place - 1) * share)]]
    if heights is None:
        return kept
    tops = cells.highest[order]
    return np.union1d(kept, tops[clustering.cheapest(tracks, -heights[tops])])
