"""A tracker's scans in order of time, and the steps that a late one makes it take again."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..compute.stamp import Stamp
from .filter.model import Progress
from .filter.scans import Scan
from .filter.sensors import Coverage
from .filter.state import Moment
from .scene.records import Register, Scene

# By default a scan may be late by this many of the intervals between one sensor's scans.
_LATE_INTERVALS = 10
# Sums of times round, so a scan counts as in time up to this factor beyond the limit.
_ROUNDING = 1.001


class Known(NamedTuple):
    """All that the scans up to one moment have told."""

    progress: Progress = Progress()
    #: For a ``MultiTracker``.
    scene: Scene = Scene()

    @property
    def is_blank(self) -> bool:
        """Whether no call has fixed the origin of time."""
        return self.progress.time == 0 and self.progress.model is None and not self.progress.scanned


class Arrival(NamedTuple):
    """A checked call. A prediction has no scan."""

    time: float
    scan: Scan | None
    coverage: Coverage


class Step(NamedTuple):
    before: Known
    arrival: Arrival


class Past(NamedTuple):
    """An entry of the history."""

    moment: Moment
    register: Register


class Timeline(NamedTuple):
    """All that calls change. A call replaces it whole, or not at all."""

    present: Known = Known()
    #: The last steps, before which a late scan may belong.
    steps: tuple[Step, ...] = ()
    #: An entry for every step, if the tracker keeps them.
    history: tuple[Past, ...] | None = None
    #: The hyperparameters that the tracks were made with.
    stamp: Stamp | None = None
    #: The number of steps that follow the scan which was given last, since it was late.
    later: int = 0

    @property
    def last_given(self) -> Known:
        """What was known just after the scan that was given last."""
        return self.steps[-self.later].before if self.later else self.present


def _lateness(steps: tuple[Step, ...], given: float | None) -> float:
    """By how much a scan may be late. Until a sensor has scanned twice, the last few steps are the limit."""
    if given is not None:
        return given
    last: dict[str | None, float] = {}
    gaps = []
    for _, (time, scan, coverage) in steps:
        if scan is not None:
            if time > last.get(coverage.name, math.inf):
                gaps.append(time - last[coverage.name])
            last[coverage.name] = time
    return _LATE_INTERVALS * sum(gaps) / len(gaps) if gaps else math.inf


def recent(steps: tuple[Step, ...], lateness: float | None) -> tuple[Step, ...]:
    """The steps that a late scan may still come before."""
    earliest = steps[-1].arrival.time - _ROUNDING * _lateness(steps, lateness)
    if earliest == -math.inf:
        return steps[-_LATE_INTERVALS:]
    return tuple(step for step in steps if step.arrival.time > earliest)


def rewound(timeline: Timeline, time: float, lateness: float | None) -> tuple[Known, int]:
    """What was known just before ``time``, and the number of steps since."""
    now, steps = timeline.present.progress.time, timeline.steps
    if time >= now or timeline.present.is_blank:
        return timeline.present, 0
    later = [step for step in steps if step.arrival.time > time]
    limit = _lateness(steps, lateness) if steps else 0.0
    if steps and not steps[0].before.is_blank:
        limit = min(limit, now - steps[0].before.progress.time)
    if (
        not later
        or now - time > _ROUNDING * limit
        or (time < later[0].before.progress.time and not later[0].before.is_blank)
    ):
        raise ValueError(
            f"The scan at time {time:.15g} is {now - time:.4g} before the latest, and scans may be "
            f"{limit:.4g} late. No track has changed. Drop the scan, or build the tracker with a larger "
            "lateness=."
        )
    return later[0].before, len(later)
