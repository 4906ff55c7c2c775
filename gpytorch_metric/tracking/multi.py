"""Tracking an unknown number of objects in whole scans."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..inputs import require_choice
from .base import Filter
from .estimate import Estimate, Snapshot
from .files import saving
from .filter.geometry import Planar, Spatial
from .filter.model import Progress
from .filter.numbers import Time, as_count, as_number
from .filter.options import Hyperparameters
from .filter.scans import Sensing
from .filter.sensors import Sensor
from .filter.state import Moment, State
from .parts import scene_model
from .scene import existence, identities, scenes, smoothing
from .scene.clustering import Flags
from .scene.records import Grouping, Register
from .timeline import Arrival, Known, Timeline
from .tracker import ContourTracker, SurfaceTracker, Tracker

_TRACKERS: dict[int, type[Tracker]] = {2: ContourTracker, 3: SurfaceTracker}
_STARTS = ("objects", "position", "orientation", "velocity", "angular_velocity", "covariance")


class MultiTracker(Filter):
    """Finds, follows and drops an unknown number of objects in whole scans.

    Each scan is split into clusters. Tracks take the points near their predicted outlines, and the clusters
    that are left start new ones. All tracks are then updated as one batch of a ``Tracker``. Each has a
    probability of existence :math:`r`, and a scan multiplies its odds :math:`r / (1 - r)` by more than one if
    the track gets points, and else by the probability of a miss. This is the best hypothesis of a
    multi-Bernoulli filter, as in `Granström, Fatemi and Svensson <https://arxiv.org/abs/1605.06311>`__.

    >>> tracker = gm.tracking.MultiTracker(0.05**2)
    >>> ring = torch.view_as_real(torch.polar(torch.ones(30), torch.arange(30) * 0.21))
    >>> for time in range(5):
    ...     tracker = tracker.step(torch.cat((ring + 0.2 * time, ring - 9)))
    >>> sorted(tracker.tracks)
    [0, 1]

    :param noise: The variance of each coordinate of a point.
    :param dim: 2 for outlines, or 3 for surfaces.
    :param gap: Points that are closer than this are of one cluster. By default it follows each scan's
        density.
    :param min_points: The fewest points of a cluster that starts a track. With 1, objects of about one
        detection a scan are tracked as points.
    :param history: Keep every state, for ``smooth``.
    :param lateness: By how much a scan with ``time=`` may be earlier than the latest; by default ten of the
        intervals between one sensor's scans.
    :param options: ``Tracker``'s options that hold for all objects, such as ``template``.
    :raises TypeError: If an option describes one object's start.
    """

    def __init__(
        self,
        noise: float,
        *,
        dim: int = 2,
        gap: float | None = None,
        min_points: int = 4,
        history: bool = False,
        lateness: float | None = None,
        **options: Any,
    ) -> None:
        if refused := [name for name in _STARTS if name in options]:
            raise TypeError(f"A MultiTracker starts and ends tracks by itself, so it takes no {refused[0]}=.")
        require_choice(dim, "dim", list(_TRACKERS))
        self._setup = _TRACKERS[dim](noise, lateness=lateness, **options)._setup
        self._grouping = Grouping(
            None if gap is None else as_number(gap, "gap"), as_count(min_points, "min_points")
        )
        self._timeline = Timeline(history=() if history else None)

    @classmethod
    def on_road(
        cls,
        noise: float,
        *,
        dim: int = 2,
        gap: float | None = None,
        min_points: int = 4,
        history: bool = False,
        lateness: float | None = None,
    ) -> Self:
        """A tracker for a street, in metres and seconds, in axes fixed to the ground with z up.

        Each object is tracked as by ``ContourTracker.on_road``, with the template of its own class. The
        ground, if a scan has it, and what is over 2.75 m above it are left out. Clusters that are too large
        or too flat for a road user start no track, and walls and rails are not reported.

        :param noise: The variance of each coordinate of a point. Less than ``0.08**2`` counts as that.
        :param dim: 2 to track from above, on points ``(M, 2)`` or ``(M, 3)``; or 3 for upright surfaces.
        :param gap: Points that are closer than this on the ground are of one cluster. By default 0.5 m, or
            five standard deviations of the noise if that is more.
        :param min_points: The fewest points of a cluster that starts a track.
        :param history: Keep every state, for ``smooth``.
        :param lateness: By how many seconds a scan may be late; by default ten intervals.
        :return: The tracker.
        """
        tracker = cls(noise, dim=dim, gap=gap, min_points=min_points, history=history)
        tracker._setup = _TRACKERS[dim].on_road(noise, lateness=lateness)._setup
        return tracker

    def reset(self) -> Self:
        """Drop all tracks, after which the hyperparameters may change again.

        :return: The tracker.
        """
        self._clear()
        return self

    @property
    def tracks(self) -> dict[int, Estimate]:
        """The estimate of each confirmed object, by an identity that lasts and is never used again."""
        progress, scene = self._timeline.present
        register = scene.register
        return self._estimates(
            progress, register, register.confirmed & (register.existence > existence.REPORTED)
        )

    @property
    def labels(self) -> Tensor:
        """``(M,)``, the track, confirmed or not, of each point of the scan that was given last; or -1."""
        return torch.tensor(self._timeline.last_given.scene.labels, device=self._device() or "cpu")

    def step(
        self,
        points: ArrayLike,
        dt: float | None = None,
        *,
        time: Time | None = None,
        sensor: Sensor | ArrayLike | None = None,
        noise: ArrayLike | None = None,
        doppler: ArrayLike | None = None,
        sensor_velocity: ArrayLike | None = None,
        doppler_noise: ArrayLike | None = None,
    ) -> Self:
        """Let ``dt`` pass, and then take a whole scan. Only on a road may that hold the ground.

        :param points: ``(M, dim)`` with ``M >= 0``, or a data frame with the columns x, y and z.
        :param dt: The time since the last scan; by default 1.
        :param time: The scan's own time, in place of ``dt``: a number, or a date, which counts in seconds. A
            late scan is put in its place, and the later ones are taken again.
        :param sensor: A ``Sensor``, or its position ``(dim,)``. It tells which sides are seen, and which
            objects are hidden or out of view.
        :param noise: For this scan: a variance, or a covariance matrix ``(dim, dim)``, or either for each
            point.
        :param doppler: ``(M,)``, each point's range rate, positive away from ``sensor``; NaN where unknown.
        :param sensor_velocity: ``(dim,)``, the sensor's velocity, if it moves and ``doppler`` is relative to
            it.
        :param doppler_noise: The variance of a range rate, or one for each; by default 0.01.
        :return: The tracker.
        :raises ValueError: If a value is not finite or has the wrong shape, or the scan is too late. No
            track is changed then.
        """
        return self._take(dt, time, points, Sensing(sensor, noise, doppler, sensor_velocity, doppler_noise))

    def smooth(self) -> list[dict[int, Estimate]]:
        """Each track, given all scans so far.

        :return: For each scan in order of time, the estimates by identity. A track that was ever confirmed is
            in all of them from its first points to its last.
        :raises RuntimeError: If the tracker was built without ``history=True``.
        """
        (progress, scene), history = self._timeline.present, self._timeline.history
        if history is None:
            raise RuntimeError("Smoothing needs the earlier states. Build the tracker with history=True.")
        if progress.model is None:
            return [{} for _ in history]
        moments = [*(past.moment for past in history[1:]), Moment(progress.state, 0.0, progress.time, True)]
        registers = [*(past.register for past in history[1:]), scene.register]
        ends = {
            name: end
            for register in registers
            for name, end in zip(
                register.identity[register.confirmed], register.last_seen[register.confirmed], strict=True
            )
        }
        return [
            self._estimates(
                progress._replace(state=state, time=moment.time),
                register,
                np.array([moment.time <= ends.get(name, -np.inf) for name in register.identity], bool),
            )
            for state, moment, register in zip(
                smoothing.smooth(progress.model, moments, registers), moments, registers, strict=True
            )
        ]

    def _estimates(self, progress: Progress, register: Register, wanted: Flags) -> dict[int, Estimate]:
        if progress.model is None or progress.state is None:
            return {}
        rows, like = (
            np.flatnonzero(wanted & scene_model(self._setup.settings).reported(progress.state)),
            progress.model.table,
        )
        state, register = progress.state.of(torch.as_tensor(rows, device=like.device)), register.of(rows)
        snapshot = Snapshot(
            progress.model,
            state,
            progress.dtype or torch.float64,
            progress.time,
            like.new_tensor(register.existence),
            progress.columns,
            like.new_tensor(register.last_seen),
            progress.device,
        )
        shared: dict[Hashable, Tensor] = {}
        return {int(name): Estimate(snapshot, row, shared) for row, name in enumerate(register.identity)}

    @property
    def _kind(self) -> str:
        return "tracker of many objects"

    def _advanced(self, known: Known, dt: float, arrival: Arrival) -> tuple[Known, State | None]:
        assert arrival.scan is not None
        setup = scenes.SceneSetup(self._setup, scene_model(self._setup.settings), self._grouping)
        progress, scene, start = scenes.advanced(
            setup, *known, dt, arrival.time, arrival.scan, arrival.coverage
        )
        return Known(progress, scene), start

    def _reconciled(self, before: list[Known], after: list[Known]) -> list[Known]:
        renamed = identities.kept([known.scene for known in before], [known.scene for known in after])
        return [Known(known.progress, scene) for known, scene in zip(after, renamed, strict=True)]

    def _contents(self) -> dict[str, Any]:
        return super()._contents() | {"grouping": self._grouping._asdict()}

    def _restore(self, hyperparameters: Hyperparameters, saved: saving.Saved, device: torch.device) -> None:
        self._setup = saving.restored_setup(
            Planar() if saved["dim"] == 2 else Spatial(), hyperparameters, saved
        )
        self._grouping = Grouping(**saved["grouping"])
        self._load_timeline(saved, device)
