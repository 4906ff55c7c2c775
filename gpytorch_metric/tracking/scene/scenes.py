"""One step for many objects: the update of all tracks, and which of them begin and end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ...linalg.host_autograd import host_array
from ..filter import starting, stepping
from ..filter.model import Model, Progress
from ..filter.scans import Scan
from ..filter.sensors import Coverage
from ..filter.state import State, replaced, stacked
from ..filter.stepping import Setup
from . import clustering, existence, point_objects
from .clustering import Flags, Floats, Indices
from .open_scene import OpenScene
from .point_objects import PointBody
from .records import Assignment, Grouping, Register, Scene, Sweep
from .segmentation import assigned, expected_boxes, is_point

# A track without points ends once its gate is this many times its radius.
_LOST = 4.0
# That factor for a point object, whose radius is only the noise.
_LOST_POINT = 10.0
# The intervals for which a new track waits for a sensor that looks its way.
_PATIENCE = 12
# The number of sensors that are told apart. A further one takes the place of the one longest unheard.
_MOST_SENSORS = 32


class SceneSetup(NamedTuple):
    """All of a ``MultiTracker`` that scans do not change."""

    tracks: Setup
    place: OpenScene
    grouping: Grouping


def _with_sensor(scene: Scene, coverage: Coverage, time: float) -> tuple[Scene, int, float | None]:
    """The scene with this scan among its sensors; the sensor's place; and the time since its last scan."""
    sensors, detected = list(scene.sensors), scene.register.detected
    index = next((k for k, (known, _) in enumerate(sensors) if known.is_of_sensor(coverage)), len(sensors))
    since = time - sensors[index][1] if index < len(sensors) else None
    if index == _MOST_SENSORS:
        index = int(np.argmin([last for _, last in sensors]))
    sensors[index : index + 1] = [(coverage, time)]
    detected = np.pad(detected, ((0, 0), (0, len(sensors) - detected.shape[1])))
    return (
        scene._replace(sensors=tuple(sensors), register=scene.register._replace(detected=detected)),
        index,
        since,
    )


def advanced(
    setup: SceneSetup,
    progress: Progress,
    scene: Scene,
    dt: float,
    time: float,
    scan: Scan,
    coverage: Coverage,
) -> tuple[Progress, Scene, State | None]:
    """After ``dt``, which ends at ``time``, and a scan. The last result is the state that was moved on."""
    place, start = setup.place, progress.state
    scene, sensor, since = _with_sensor(scene, coverage, time)
    if progress.model is not None and progress.state is not None:
        # The time between two sensors' scans is no interval.
        progress = starting.with_interval(progress, setup.tracks.given, since or 0.0)
        start, progress = progress.state, stepping.predicted(progress, dt)
    elif progress.model is None and scan.points.shape[1]:
        progress = progress._replace(model=setup.tracks.model(scan.points.device), start_time=time)
    progress = progress._replace(time=time, scanned=True)
    model, state = progress[:2]
    if model is None:
        return progress, scene, start

    scan, cloud = place.cloud(scan.to(model.table.device))
    register, interval = scene.register, place.interval(model)
    assignment = assigned(place, setup.grouping, model, state, register.existence, scan, cloud, coverage)
    old, born = len(register.identity), assignment.born
    counts = np.bincount(assignment.owner + 1, minlength=old + born + 1)[1:]
    hits, points = np.zeros(len(counts)), np.zeros(0, bool) if state is None else is_point(place, state)
    prior = state
    if counts.any():
        prior, state, hits = _updated(setup, model, state, register.confirmed, scan, assignment, counts)
    exposure = 1.0 if since is None else since / interval
    register = existence.updated(register, hits[:old], points, assignment, sensor, dt / interval, exposure)
    register = existence.with_births(register, scene.births + np.arange(born), sensor)
    register = register._replace(last_seen=np.where(counts > 0, time, register.last_seen))
    names = np.r_[register.identity, -1]
    now = Sweep(
        time, coverage, assignment.cells, names[assignment.cell_owner], assignment.horizon, assignment.gap
    )
    if state is not None and prior is not None:
        state = place.compared(model, prior, state, scan, assignment, register.identity, now, scene.recent)
        decided = place.decided(model, state, register.identity, now, scene.recent)
        credible = (register.existence > existence.CONFIRMED) & decided
        register = register._replace(confirmed=register.confirmed | credible)
        unlooked = (np.r_[assignment.covered, np.ones(born)] == 0) & (
            time - register.last_seen < _PATIENCE * interval
        )
        register, state, names[:-1] = _survivors(
            place, model, state, register, unlooked, counts, assignment.main
        )
        now = now._replace(labels=names[assignment.cell_owner])
    scene = Scene(
        register,
        scene.births + born,
        names[assignment.owner],
        place.remembered(scene.recent, now),
        scene.sensors,
    )
    return progress._replace(state=state), scene, start


def _updated(
    setup: SceneSetup,
    model: Model,
    state: State | None,
    confirmed: Flags,
    scan: Scan,
    assignment: Assignment,
    counts: Indices,
) -> tuple[State, State, Floats]:
    """The old and the new tracks before and after their points, and the evidence of those points."""
    place, given, old = setup.place, setup.tracks.given, len(confirmed)
    points = _rows_of_each(assignment.owner, assignment.used, len(counts))
    cut = torch.as_tensor(assignment.cut[None], device=model.table.device)
    scan = scan._replace(cut=cut if scan.cut is None else cut | scan.cut)

    def rows_and_scan(tracks: Flags) -> tuple[torch.Tensor, Scan]:
        rows = torch.as_tensor(np.flatnonzero(tracks), device=cut.device)
        return rows, scan.shared_out(torch.as_tensor(points[tracks], device=cut.device))

    is_new, seen = np.arange(len(counts)) >= old, counts > 0
    unresolved, point_model = is_new & (counts < place.resolved), model.with_body(PointBody())
    if state is not None:
        unresolved[:old] = is_point(place, state)
        state = place.refuted(state, assignment.empty * seen[:old], scan)
    if assignment.born:
        new = model.body.first_state(model, given, rows_and_scan(is_new)[1])
        state = new if state is None else stacked([state, new])
    assert state is not None
    if (tracks := is_new & unresolved).any():
        rows, part = rows_and_scan(tracks)
        state = replaced(state, rows, point_model.body.first_state(point_model, given, part))
    if (tracks := unresolved & (counts >= 2 * place.resolved)).any():
        rows, part = rows_and_scan(tracks)
        state, unresolved = (
            replaced(state, rows, starting.restarted(model, given, state.of(rows), part)),
            unresolved & ~tracks,
        )

    prior, hits = state, existence.evidence(counts) * seen
    if (tracks := seen & unresolved).any():
        rows, part = rows_and_scan(tracks)
        explained = np.r_[confirmed, np.zeros(assignment.born, bool)]
        clutter = point_objects.log_clutter(
            assignment.cells.data, assignment.cell_owner, explained, host_array(part.points[:, 0])
        )
        hits[tracks] = existence.point_evidence(
            point_objects.log_densities(model, state.of(rows), part), clutter
        )
        state = replaced(state, rows, stepping.updated(point_model, given, state.of(rows), part).state)
    if (tracks := seen & ~unresolved).any():
        rows, part = rows_and_scan(tracks)
        state = replaced(state, rows, stepping.updated(model, given, state.of(rows), part).state)
    return prior, state, hits


def _survivors(
    place: OpenScene,
    model: Model,
    state: State,
    register: Register,
    unlooked: Flags,
    counts: Indices,
    main: Indices,
) -> tuple[Register, State | None, Indices]:
    """The tracks that go on, and the identity that the points of each earlier one have now.

    Of two on one object, that with more points goes on, under the other's identity if only that is confirmed.

    :param unlooked: The tracks outside the field of this scan, which a slower sensor may yet find again.
    """
    register, boxes = (
        register.of(np.arange(len(counts))),
        expected_boxes(place, model, state, 0),
    )
    identity, probability, confirmed = register[:3]
    # The gate of a new track is as wide as its unknown speed makes it.
    points = is_point(place, state)
    widest = np.where(points, _LOST_POINT, _LOST) * boxes.radius.clip(min=place.least_radius)
    found = (counts > 0) | ((points | unlooked) & ~confirmed) | (boxes.margin < widest)
    alive, starts = (probability > existence.ENDED) & found & place.possible(boxes), state.starts.clone()
    doubted = place.doubted(model, state, boxes)
    heirs = np.arange(len(counts))
    pairs = clustering.duplicates(boxes, probability + counts)
    for lower, higher, differ in zip(*pairs, place.are_two(state, boxes, *pairs), strict=True):
        apart = (differ or doubted[higher]) and confirmed[lower] and main[lower] not in (-1, main[higher])
        if alive[lower] and alive[higher] and not apart:
            alive[lower], heirs[heirs == lower] = False, higher
            if confirmed[lower] and not confirmed[higher]:
                identity[higher], confirmed[higher] = identity[lower], True
                # To the smoother, the identity has a new body frame.
                starts[higher] += starts[lower]
            probability[higher] = max(probability[higher], probability[lower])
    rows = np.flatnonzero(alive)
    kept = state._replace(starts=starts).of(torch.as_tensor(rows, device=starts.device))
    return register.of(rows), kept if len(rows) else None, identity[heirs]


def _rows_of_each(owner: Indices, used: Indices, tracks: int) -> Indices:
    """``(tracks, M)``, the rows among ``used`` of each track's points, padded with -1."""
    used = used[owner[used] >= 0]
    used = used[np.argsort(owner[used], kind="stable")]
    counts = np.bincount(owner[used], minlength=tracks)
    rows = np.full((tracks, counts.max()), -1)
    rows[np.arange(counts.max()) < counts[:, None]] = used
    return rows
