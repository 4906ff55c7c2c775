"""One step for many objects: the update of all tracks, and which of them begin and end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ..filter import stepping
from ..filter.model import Model, Progress
from ..filter.scans import Scan
from ..filter.state import State, replaced, stacked
from ..filter.stepping import Setup
from . import clustering
from .clustering import Boxes, Flags, Floats, Indices
from .motion_check import Sweep, checked_motion, remembered
from .segmentation import LONGEST, ROAD_GAP, WIDEST, Assignment, Grouping, assigned, expected_boxes

# The probability that a new cluster is an object; that at which a track is reported first, and any longer;
# and that at which it ends.
_BIRTH, _CONFIRMED, REPORTED, _ENDED = 0.2, 0.9, 0.5, 0.05
# For each scan interval, the probability that an object stays; and that it is seen in the open, and if
# hidden.
_SURVIVAL, _DETECTION, _DETECTION_IF_HIDDEN = 0.99, 0.9, 0.15
# How much likelier a track's points are from an object than from clutter: their number, within these bounds.
_LEAST_EVIDENCE, _MOST_EVIDENCE = 2.0, 20.0
# A track without points ends once its gate is this many times its radius, or on a road 1 m if more.
_LOST = 4.0
# In seconds, the usual time between scans on a road.
_ROAD_INTERVAL = 0.1
# A vehicle gets a new shape if the sensor sees through more than this share of its box.
_SEEN_THROUGH = 0.3
# Tracks on two clusters whose velocities differ by more than this are of two objects, even if their boxes
# overlap.
_PASSING = 3.0


class Register(NamedTuple):
    """What is known of each track beside its Gaussian, in the same order."""

    identity: Indices
    existence: Floats
    confirmed: Flags

    def of(self, rows: Indices) -> Register:
        return Register(self.identity[rows], self.existence[rows], self.confirmed[rows])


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
    assignment, (identity, existence, confirmed) = assigned(grouping, model, state, scan), scene.register
    old, born, recent, time = len(identity), assignment.born, scene.recent, scene.progress.time
    counts = np.bincount(assignment.owner + 1, minlength=old + born + 1)[1:]
    intervals = dt / (_ROAD_INTERVAL if on_road else model.interval or 1.0)
    existence = np.r_[
        _existence(existence, counts[:old], assignment.hidden, intervals), np.full(born, _BIRTH)
    ]
    identity = np.r_[identity, scene.births + np.arange(born)]
    confirmed, credible = np.r_[confirmed, np.zeros(born, bool)], existence > _CONFIRMED
    if counts.any():
        prior, state = _updated(setup, model, state, scan, assignment, counts)
        # Radar is too sparse to match earlier scans, and measures the motion itself.
        if on_road and scan.doppler is None:
            state, borne_out = checked_motion(model, prior, state, confirmed, assignment, recent, time)
            credible &= borne_out
    register = Register(identity, existence, confirmed | credible)
    if state is not None:
        register, alive = _survivors(
            register, expected_boxes(model, state, 0), counts, assignment.main, on_road
        )
        state = state.of(torch.as_tensor(alive, device=model.table.device)) if len(alive) else None
    if on_road and assignment.cells is not None:
        recent = remembered(recent, Sweep(time, assignment.cells, assignment.horizon), dt)
    labels = np.r_[identity, -1][assignment.owner]
    return Scene(scene.progress._replace(state=state), register, scene.births + born, labels, recent)


def _updated(
    setup: Setup, model: Model, state: State | None, scan: Scan, assignment: Assignment, counts: Indices
) -> tuple[State, State]:
    """The old and the new tracks, before and after their points."""
    device, seen = model.table.device, np.flatnonzero(counts)
    if state is not None and model.settings.on_road and scan.doppler is None:
        wrong = (assignment.empty > _SEEN_THROUGH) & (counts[: len(state.mean)] > 0)
        state = state._replace(
            spans=torch.where(
                torch.as_tensor(wrong, device=device)[:, None] & model.body.has_sides(state), -1, state.spans
            )
        )
    points = _rows_of_each(assignment.owner, assignment.used, len(counts))[seen]
    scan, rows = scan.shared_out(torch.as_tensor(points, device=device)), torch.as_tensor(seen, device=device)
    if assignment.born:
        new = model.body.first_state(model, setup.given, scan.of(slice(-assignment.born, None)))
        state = new if state is None else stacked([state, new])
    assert state is not None
    return state, replaced(state, rows, stepping.updated(model, setup.given, state.of(rows), scan).state)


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
        alive &= (2 * boxes.halves < (LONGEST + ROAD_GAP, WIDEST + ROAD_GAP)).all(1)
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


def _rows_of_each(owner: Indices, used: Indices, tracks: int) -> Indices:
    """``(tracks, M)``, the rows among ``used`` of each track's points, padded with -1."""
    used = used[owner[used] >= 0]
    used = used[np.argsort(owner[used], kind="stable")]
    counts = np.bincount(owner[used], minlength=tracks)
    rows = np.full((tracks, counts.max()), -1)
    rows[np.arange(counts.max()) < counts[:, None]] = used
    return rows
