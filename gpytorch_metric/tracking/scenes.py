"""One step for many objects: which points are whose, and which tracks begin and end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from . import clustering, motion, road, silhouette, starting, stepping
from .clustering import Boxes, Flags, Floats, Horizon, Indices
from .scans import Scan
from .state import Model, Progress, State, replaced, stacked
from .stepping import Setup

# The probability that a new cluster is an object; that at which a track is reported first, and any longer;
# and that at which it ends.
_BIRTH, _CONFIRMED, REPORTED, _ENDED = 0.2, 0.9, 0.5, 0.05
# For each scan interval, the probability that an object stays; and that it is seen in the open, and if
# hidden.
_SURVIVAL, _DETECTION, _DETECTION_IF_HIDDEN = 0.99, 0.9, 0.15
# How much likelier a track's points are from an object than from clutter: their number, within these bounds.
_LEAST_EVIDENCE, _MOST_EVIDENCE = 2.0, 20.0
# The standard deviations of the predicted position within which a track looks for its points.
_GATE = 3.0
# A track without points ends once that distance is this many times its radius, or on a road 1 m if more.
_LOST = 4.0
# On a road, in metres and seconds: the gap between objects, and the usual time between scans;
_ROAD_GAP, _ROAD_INTERVAL = 0.5, 0.1
# the largest length and width of a cluster that may be a road user, and the least height;
_LONGEST, _WIDEST, _FLATTEST = 14.0, 3.2, 0.3
# and the height above the sensor from which points are of trees and roofs.
_CEILING = 1.0
# A track that is longer than this, and is part of a cluster that is too large, is on a wall.
_LONGEST_BESIDE_A_WALL = 6.0
# A vehicle gets a new shape if the sensor sees through more than this share of its box.
_SEEN_THROUGH = 0.3
# Tracks on two clusters whose velocities differ by more than this are of two objects, even if their boxes
# overlap.
_PASSING = 3.0
# Scans of the last so many seconds, and at most so many, are kept to check that a track really moves.
_RECALL_TIME, _RECALLED = 0.35, 8
# A standing object's points overlap an earlier scan by at least the first share, and less than the second
# lie where that scan saw empty space.
_OVERLAP, _ARRIVED = 0.4, 0.1
# A change of velocity from one scan to the next that no road user makes.
_LEAP = 2.0
# A road user is tracked on at most this many of its points.
_MOST_POINTS = 96


class Grouping(NamedTuple):
    """How a scan is split into clusters; see ``MultiTracker``."""

    gap: float | None
    min_points: int


class Register(NamedTuple):
    """What is known of each track beside its Gaussian, in the same order."""

    identity: Indices
    existence: Floats
    confirmed: Flags

    def of(self, rows: Indices) -> Register:
        return Register(self.identity[rows], self.existence[rows], self.confirmed[rows])


class Sweep(NamedTuple):
    """An earlier scan."""

    time: float
    cells: KDTree
    horizon: Horizon | None


class Scene(NamedTuple):
    """All that scans change. A call replaces it whole, or not at all."""

    progress: Progress
    register: Register
    #: The number of tracks that have been started.
    births: int
    #: The identity of the track that took each point of the last scan, or -1.
    labels: Indices
    #: On a road, the last few scans.
    recent: tuple[Sweep, ...] = ()


class _Sorted(NamedTuple):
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


def _host(tensor: Tensor) -> Floats:
    return tensor.cpu().numpy()


def advanced(setup: Setup, grouping: Grouping, scene: Scene, dt: float, scan: Scan) -> Scene:
    """After ``dt`` and a scan."""
    progress, on_road = scene.progress, setup.settings.on_road
    if progress.state is not None:
        progress = stepping.predicted(progress, setup.given, dt)
    elif progress.model is None and scan.points.shape[1]:
        progress = progress._replace(model=setup.model(scan.points.device), start_time=progress.time + dt)
    scene = scene._replace(progress=progress._replace(time=progress.time + dt))
    model, state = progress[:2]
    if model is None:
        return scene
    scan = scan.to(model.table.device)
    shares, (identity, existence, confirmed) = _sorted(grouping, model, state, scan), scene.register
    old, born = len(identity), shares.born
    counts = np.bincount(shares.owner + 1, minlength=old + born + 1)[1:]
    intervals = dt / (_ROAD_INTERVAL if on_road else model.interval or 1.0)
    existence = np.r_[_existence(existence, counts[:old], shares.hidden, intervals), np.full(born, _BIRTH)]
    identity = np.r_[identity, scene.births + np.arange(born)]
    confirmed, credible = np.r_[confirmed, np.zeros(born, bool)], existence > _CONFIRMED
    if counts.any():
        prior, state = _updated(setup, model, state, scan, shares, counts)
        # Radar is too sparse to match earlier scans, and measures the motion itself.
        if on_road and scan.doppler is None:
            state, borne_out = _checked_motion(model, prior, state, confirmed, shares, scene)
            credible &= borne_out
    register = Register(identity, existence, confirmed | credible)
    if state is not None:
        register, alive = _survivors(register, _boxes(model, state, 0), counts, shares.main, on_road)
        state = state.of(torch.as_tensor(alive, device=model.table.device)) if len(alive) else None
    recent, time = scene.recent, scene.progress.time
    if on_road and shares.cells is not None:
        kept = [sweep for sweep in recent[1 - _RECALLED :] if sweep.time > time - _RECALL_TIME + dt]
        recent = (*kept, Sweep(time, shares.cells, shares.horizon))
    labels = np.r_[identity, -1][shares.owner]
    return Scene(scene.progress._replace(state=state), register, scene.births + born, labels, recent)


def _updated(
    setup: Setup, model: Model, state: State | None, scan: Scan, shares: _Sorted, counts: Indices
) -> tuple[State, State]:
    """The old and the new tracks, before and after their points."""
    device, seen = model.table.device, np.flatnonzero(counts)
    if state is not None and model.settings.on_road and scan.doppler is None:
        wrong = (shares.empty > _SEEN_THROUGH) & (counts[: len(state.mean)] > 0)
        state = road.without_size_evidence(state, torch.as_tensor(wrong, device=device))
    points = _rows_of_each(shares.owner, shares.used, len(counts))[seen]
    scan, rows = scan.shared_out(torch.as_tensor(points, device=device)), torch.as_tensor(seen, device=device)
    if shares.born:
        new = starting.first_state(model, setup.given, scan.of(slice(-shares.born, None)))
        state = new if state is None else stacked([state, new])
    assert state is not None
    return state, replaced(state, rows, stepping.updated(model, setup.given, state.of(rows), scan).state)


def _sorted(grouping: Grouping, model: Model, state: State | None, scan: Scan) -> _Sorted:
    """Share out a scan among the tracks, and among new ones."""
    on_road, old = model.settings.on_road, 0 if state is None else len(state.mean)
    points, heights = _host(scan.points[0]), None if scan.heights is None else _host(scan.heights[0])
    sensor = None if scan.viewpoint is None else _host(scan.viewpoint[0, 0])
    if on_road and points.shape[1] == 3:
        points, heights = points[:, :2], points[:, 2]
    result, rows = np.full(len(points), -1), np.arange(len(points))
    if heights is not None and sensor is not None and len(sensor) == 3:
        rows = np.flatnonzero(heights < sensor[2] + _CEILING)
        points, heights = points[rows], heights[rows]
    if not len(points):
        return _Sorted(result, rows, 0, np.zeros(old), np.zeros(old), np.full(old, -1))
    variance = model.noise if scan.noise is None else scan.noise.diagonal(0, -2, -1).mean(-1).median()
    gap = grouping.gap or max(
        5 * math.sqrt(variance), _ROAD_GAP if on_road else clustering.typical_gap(points)
    )

    cells = clustering.cells(points, heights, gap)
    tree = KDTree(points[cells.lowest], balanced_tree=False)
    groups = clustering.clusters(tree, gap, sensor[:2] if on_road and sensor is not None else None)
    whole = (groups.spans[:, 0] < _LONGEST) & (groups.spans[:, 1] < _WIDEST) | (not on_road)
    owner, hidden, empty = np.full(tree.n, -1), np.zeros(old), np.zeros(old)
    horizon = None if sensor is None else Horizon.of(tree.data, sensor, gap / 2)
    if state is not None:
        boxes = _boxes(model, state, gap / 2)
        owner = clustering.owners(tree, groups, whole, boxes, gap / 2)
        if on_road:
            too_long = np.r_[2 * boxes.halves[:, 0] > _LONGEST_BESIDE_A_WALL, False]
            moving = np.r_[_host(motion.standing(model, state))[:, 0] < 0.01, False]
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
    return _Sorted(result, rows[used], born, hidden, empty, main, tree, owner, horizon)


def _has_layers(points: Floats, heights: Floats) -> bool:
    """Whether the points are not all near one plane, which may be tilted."""
    offsets, rises = points - points.mean(0), heights - heights.mean()
    slope = np.linalg.lstsq(offsets.T @ offsets, offsets.T @ rises, rcond=None)[0]
    return bool(np.ptp(rises - offsets @ slope) > _FLATTEST)


def _boxes(model: Model, state: State, slack: float) -> Boxes:
    """The tracks' boxes, with ``slack`` beyond the uncertainty of their motion; on a road, from above."""
    dim = 2 if model.settings.on_road else model.axes.dim
    ahead, behind = silhouette.extents(model, state, state.mean)[0].tensor_split(2, -1)
    rotation, halves = model.rotation(state), (ahead + behind) / 2
    centre = state.mean[:, model.position] + (rotation @ (ahead - halves).unsqueeze(-1)).squeeze(-1)
    # The kinematic columns leave out the uncertainty that the centre shares with the shape.
    error = torch.linalg.matrix_norm(state.root[:, :dim, : model.kinematic]) / math.sqrt(dim)
    gate = _host(_GATE * error)
    reach = _host(halves[:, :dim])
    middle = _host((state.mean[:, model.position] + state.anchor)[:, :dim])
    velocity = _host(state.mean[:, model.velocity][:, :dim])
    sharp = gate < slack + reach.mean(1) / 2
    return Boxes(
        _host(centre[:, :dim]), reach, middle, velocity, _host(rotation[:, :dim, :dim]), slack + gate, sharp
    )


def _matches(
    points: Floats, tracks: Indices, velocity: Floats, recent: Sequence[Sweep], time: float
) -> tuple[Floats, Floats, Floats]:
    """The share of each track's points that match earlier scans at rest, in motion, and that were empty."""
    count, width = len(velocity), _ROAD_GAP / 4
    still, moved, arrived = np.zeros((3, count))
    for then, earlier, horizon in (*recent[:1], *recent[-1:]):
        still += clustering.overlap(earlier, points, tracks, count, width) / 2
        back = points - velocity[tracks] * (time - then)
        moved += clustering.overlap(earlier, back, tracks, count, width) / 2
        if horizon is not None:
            clearance = horizon.clearance(points)
            empty = (clearance > 2 * width) & (clearance < np.inf)
            arrived = np.maximum(arrived, np.bincount(tracks, empty, count))
    return still, moved, arrived / np.bincount(tracks, minlength=count).clip(min=1)


def _checked_motion(
    model: Model, prior: State, state: State, confirmed: Flags, shares: _Sorted, scene: Scene
) -> tuple[State, Flags]:
    """Test each moving track against the earlier scans.

    The part of a wall or a hedge that is in view moves with the sensor, and the filter alone would follow it.
    So a track stops if its points match those scans better at rest, and may leap only if they match in
    motion.

    :return: The state, and whether each track's motion is borne out.
    """
    assert shares.cells is not None
    before, velocity = (_host(own.mean[:, model.velocity][:, :2]) for own in (prior, state))
    fast = np.linalg.norm(velocity, axis=1) * _RECALL_TIME > _ROAD_GAP / 2
    rows = np.flatnonzero(np.r_[fast, False][shares.cell_owner])
    still, moved, arrived = _matches(
        shares.cells.data[rows], shares.cell_owner[rows], velocity, scene.recent, scene.progress.time
    )
    halted = (still > np.maximum(_OVERLAP, moved)) & (arrived < _ARRIVED)
    leapt = confirmed & (np.linalg.norm(velocity - before, axis=1) > _LEAP) & fast & (moved < _OVERLAP)
    rates = slice(model.pose, model.kinematic)
    going, kept = (state.mean.new_tensor(~flags)[:, None] for flags in (halted, leapt))
    new_rates = prior.mean[:, rates].lerp(state.mean[:, rates], kept) * going
    checked = state._replace(
        mean=state.mean.slice_scatter(new_rates, 1, rates.start, rates.stop),
        agility=model.least_agility.lerp(state.agility, going),
        corrections=state.corrections * going,
    )
    return checked, (not scene.recent) | ~fast | halted | (moved > _OVERLAP / 2)


def _survivors(
    register: Register, boxes: Boxes, counts: Indices, main: Indices, on_road: bool
) -> tuple[Register, Indices]:
    """The tracks that go on, and their places.

    Of two on one object, that with more points goes on, under the other's identity if only that is confirmed.
    """
    identity, existence, confirmed = (
        register.identity.copy(),
        register.existence.copy(),
        register.confirmed.copy(),
    )
    alive = (existence > _ENDED) & (
        (counts > 0) | (boxes.margin < _LOST * boxes.radius.clip(min=float(on_road)))
    )
    if on_road:
        alive &= (2 * boxes.halves < (_LONGEST + _ROAD_GAP, _WIDEST + _ROAD_GAP)).all(1)
    for lower, higher in zip(*clustering.duplicates(boxes, existence + counts), strict=True):
        passing = np.linalg.norm(boxes.velocity[lower] - boxes.velocity[higher]) > _PASSING
        apart = on_road and passing and confirmed[lower] and main[lower] not in (-1, main[higher])
        if alive[lower] and alive[higher] and not apart:
            alive[lower] = False
            if confirmed[lower] and not confirmed[higher]:
                identity[higher], confirmed[higher] = identity[lower], True
            existence[higher] = max(existence[higher], existence[lower])
    rows = np.flatnonzero(alive)
    return Register(identity, existence, confirmed).of(rows), rows


def _existence(before: Floats, counts: Indices, hidden: Floats, intervals: float) -> Floats:
    """The Bernoulli filter's step, after a time of ``intervals`` usual steps between scans."""
    prior = before * _SURVIVAL**intervals
    detection = _DETECTION + (_DETECTION_IF_HIDDEN - _DETECTION) * hidden
    # A scan just after another may be from a sensor that looks elsewhere, so a miss in it counts less.
    ratio = np.where(
        counts > 0, counts.clip(_LEAST_EVIDENCE, _MOST_EVIDENCE), (1 - detection) ** min(intervals, 1)
    )
    return prior * ratio / (prior * ratio + 1 - prior)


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


def _rows_of_each(owner: Indices, used: Indices, tracks: int) -> Indices:
    """``(tracks, M)``, the rows among ``used`` of each track's points, padded with -1."""
    used = used[owner[used] >= 0]
    used = used[np.argsort(owner[used], kind="stable")]
    counts = np.bincount(owner[used], minlength=tracks)
    rows = np.full((tracks, counts.max()), -1)
    rows[np.arange(counts.max()) < counts[:, None]] = used
    return rows
