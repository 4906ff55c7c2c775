"""Share out a whole scan among the tracks, and find the clusters that start new ones."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.spatial import KDTree

from ...linalg.host_autograd import host_array
from ..filter import doppler, silhouette
from ..filter.model import Model
from ..filter.scans import Scan
from ..filter.sensors import Coverage
from ..filter.state import State
from . import clustering
from .clustering import Boxes, Flags, Floats, Rates
from .horizon import Horizon
from .open_scene import OpenScene
from .records import Assignment, Cloud, Grouping

# The standard deviations of the prediction within which a track looks for its points.
_GATE = 3.0
# The standard deviations of the noise over which neighbouring points of one object may lie apart.
_NOISE_GAP = 5.0


def is_point(place: OpenScene, state: State) -> Flags:
    """Which tracks have had too few points a scan to show a shape."""
    return host_array(state.hits[:, 0]) < place.resolved


def expected_boxes(place: OpenScene, model: Model, state: State, slack: float, noise: float = 0.0) -> Boxes:
    """The tracks' boxes, with ``slack`` beyond the uncertainty of their motion.

    :param noise: The variance of the scan's points, by which the one detection of a point object is off.
    """
    dim, points = place.dim(model), is_point(place, state)
    (centre, size), rotation = silhouette.bounding_box(model, state), model.rotation(state)
    # The kinematic columns leave out the uncertainty that the centre shares with the shape.
    error, speed_error = (
        host_array(torch.linalg.matrix_norm(state.root[:, part, : model.kinematic][:, :dim])) / math.sqrt(dim)
        for part in (model.position, model.velocity)
    )
    gate, reach = _GATE * np.sqrt(error**2 + points * noise), host_array(size[:, :dim] / 2)
    return Boxes(
        host_array(centre[:, :dim]),
        reach,
        host_array((state.mean[:, model.position] + state.anchor)[:, :dim]),
        host_array(state.mean[:, model.velocity][:, :dim]),
        host_array(rotation[:, :dim, :dim]),
        slack * ~points + gate,
        (gate < slack + reach.mean(1) / 2) & ~points,
        _GATE * speed_error,
    )


def _rates(scan: Scan, cloud: Cloud, spread: float) -> Rates | None:
    if scan.doppler is None or scan.doppler_noise is None or not len(cloud.rows):
        return None
    rays, rates = doppler.over_ground(scan)
    tolerance = spread + _NOISE_GAP * math.sqrt(scan.doppler_noise.median())
    return Rates(host_array(rates[0]), host_array(rays[0, :, : cloud.points.shape[1]]), tolerance).of(
        cloud.rows
    )


def assigned(
    place: OpenScene,
    grouping: Grouping,
    model: Model,
    state: State | None,
    existence: Floats,
    scan: Scan,
    cloud: Cloud,
    coverage: Coverage,
) -> Assignment:
    """Share out a scan among the tracks, and among new ones."""
    (rows, points, heights), old, count = cloud, len(existence), scan.points.shape[1]
    sensor = None if scan.viewpoint is None else host_array(scan.viewpoint[0, 0])
    noise = float(
        model.noise if scan.noise is None or not count else scan.noise.diagonal(0, -2, -1).mean(-1).median()
    )
    gap = grouping.gap or max(_NOISE_GAP * math.sqrt(noise), place.gap(cloud, grouping))
    rates = _rates(scan, cloud, place.rate_spread(model, gap))
    cells = clustering.cells(points, heights, rates, gap)
    tree, rates = KDTree(points[cells.lowest], balanced_tree=False), rates and rates.of(cells.lowest)
    horizon = None if sensor is None else Horizon.of(tree.data, sensor, gap / 2)
    boxes = None if state is None else expected_boxes(place, model, state, gap / 2, noise)
    shares = (np.ones(old), np.zeros(old), np.zeros(old))
    if horizon is not None and boxes is not None:
        shares = horizon.shares(boxes, coverage)
    result, cut, owner = np.full(count, -1), np.zeros(count, bool), np.full(tree.n, -1)
    if not len(points):
        return Assignment(result, rows, 0, *shares, np.full(old, -1), cut, tree, owner, horizon, gap)

    grazing = sensor[:2] if place.has_flat_sides and sensor is not None else None
    groups = clustering.clusters(tree, gap, rates, grazing)
    groups = place.split(groups, tree, cells, cloud, gap)
    single = place.single(groups, state, boxes)
    # A strip beside a nearer thing, such as one ray on a grazed side, shows too little to start a track.
    slivers = np.zeros(len(single), bool)
    if horizon is not None and place.has_flat_sides:
        slivers = horizon.slivers(tree.data, groups.of_cell, gap / 2)
    if state is not None and boxes is not None:
        owner = clustering.owners(tree, groups, single, boxes, rates, gap / 2, existence)
        doubted = np.r_[place.doubted(model, state, boxes), False]
        owner[doubted[owner] & ~single[groups.of_cell]] = -1
        further = doubted[owner] & (groups.of_cell != clustering.main_clusters(owner, groups, old + 1)[owner])
        # One ray's returns on a grazed side are no other object.
        further &= groups.spans[groups.of_cell, 1] > gap / 2
        shares[2][owner[further]], owner[further] = 1.0, -1
    of_point, total = groups.of_cell[cells.of_point], len(single)
    new = single & ~slivers & (np.bincount(of_point, minlength=total) >= grouping.min_points)
    new &= place.solid(cloud, scan, of_point, total)
    new[groups.of_cell[owner >= 0]] = False
    owner = np.where(new[groups.of_cell], old + new.cumsum()[groups.of_cell] - 1, owner)
    result[rows], born = owner[cells.of_point], int(new.sum())
    if horizon is not None:
        beside = np.zeros(tree.n, bool)
        beside[owner >= 0] = horizon.beside_shadow(tree.data[owner >= 0], owner[owner >= 0], gap / 2)
        cut[rows] = beside[cells.of_point]
    main = clustering.main_clusters(owner, groups, old + born)
    return Assignment(
        result, rows[place.used(owner, cells, cloud)], born, *shares, main, cut, tree, owner, horizon, gap
    )
