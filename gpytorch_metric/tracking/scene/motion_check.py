"""Test the motion of road users against the last few scans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ...linalg.host_autograd import host_array
from ..filter.model import Model
from ..filter.state import State
from . import clustering
from .clustering import Flags, Floats, Indices
from .horizon import Horizon
from .segmentation import ROAD_GAP, Assignment

# Scans of the last so many seconds, and at most so many, are kept to check that a track really moves.
_RECALL_TIME, _RECALLED = 0.35, 8
# A standing object's points overlap an earlier scan by at least the first share, and less than the second
# lie where that scan saw empty space.
_OVERLAP, _ARRIVED = 0.4, 0.1
# A change of velocity from one scan to the next that no road user makes.
_LEAP = 2.0


class Sweep(NamedTuple):
    """An earlier scan."""

    time: float
    cells: KDTree
    horizon: Horizon | None


def _matches(
    points: Floats, tracks: Indices, velocity: Floats, recent: Sequence[Sweep], time: float
) -> tuple[Floats, Floats, Floats]:
    """The share of each track's points that match earlier scans at rest, in motion, and that were empty."""
    count, width = len(velocity), ROAD_GAP / 4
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


def checked_motion(
    model: Model,
    prior: State,
    state: State,
    confirmed: Flags,
    assignment: Assignment,
    recent: Sequence[Sweep],
    time: float,
) -> tuple[State, Flags]:
    """Test each moving track against the earlier scans.

    The part of a wall or a hedge that is in view moves with the sensor, and the filter alone would follow it.
    So a track stops if its points match those scans better at rest, and may leap only if they match in
    motion.

    :return: The state, and whether each track's motion is borne out.
    """
    assert assignment.cells is not None
    before, velocity = (host_array(own.mean[:, model.velocity][:, :2]) for own in (prior, state))
    fast = np.linalg.norm(velocity, axis=1) * _RECALL_TIME > ROAD_GAP / 2
    rows = np.flatnonzero(np.r_[fast, False][assignment.cell_owner])
    still, moved, arrived = _matches(
        assignment.cells.data[rows], assignment.cell_owner[rows], velocity, recent, time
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
    return checked, (not recent) | ~fast | halted | (moved > _OVERLAP / 2)


def remembered(recent: Sequence[Sweep], latest: Sweep, dt: float) -> tuple[Sweep, ...]:
    """The scans that the next one is compared with, if it comes after ``dt`` too."""
    kept = [sweep for sweep in recent[1 - _RECALLED :] if sweep.time > latest.time - _RECALL_TIME + dt]
    return (*kept, latest)
