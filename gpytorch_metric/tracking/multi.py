"""Tracking an unknown number of objects in whole scans."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from torch import Tensor

from ..inputs import require_choice
from .base import Filter
from .estimate import Estimate, Snapshot
from .files import saving
from .filter import stepping
from .filter.geometry import Planar, Spatial
from .filter.model import Progress
from .filter.options import Hyperparameters, as_count, as_number
from .filter.scans import Sensing
from .scene import scenes
from .scene.horizon import Horizon
from .scene.motion_check import Sweep
from .scene.scenes import Register, Scene
from .scene.segmentation import Grouping
from .tracker import ContourTracker, SurfaceTracker, Tracker

_TRACKERS: dict[int, type[Tracker]] = {2: ContourTracker, 3: SurfaceTracker}
_STARTS = ("objects", "position", "orientation", "velocity", "angular_velocity", "covariance", "history")


def _saved(array: np.ndarray) -> Tensor:
    return torch.tensor(array, device="cpu")


def _loaded(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().copy()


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
    :param min_points: The fewest points of a cluster that starts a track.
    :param options: Those of ``Tracker`` that hold for all objects, such as ``template`` and ``acceleration``.
    :raises TypeError: If an option describes one object's start.
    """

    def __init__(
        self, noise: float, *, dim: int = 2, gap: float | None = None, min_points: int = 4, **options: Any
    ) -> None:
        if refused := [name for name in _STARTS if name in options]:
            raise TypeError(f"A MultiTracker starts and ends tracks by itself, so it takes no {refused[0]}=.")
        require_choice(dim, "dim", list(_TRACKERS))
        self._setup = _TRACKERS[dim](noise, **options)._setup
        self._grouping = Grouping(
            None if gap is None else as_number(gap, "gap"), as_count(min_points, "min_points")
        )
        self.reset()

    @classmethod
    def on_road(cls, noise: float, *, dim: int = 2, gap: float | None = None, min_points: int = 4) -> Self:
        """A tracker for a street, in metres and seconds, in axes fixed to the ground with z up.

        Each object is tracked as by ``ContourTracker.on_road``, with the template of its own class. Clusters
        that are too large or too flat for a road user start no track, and points over 1 m above the sensor
        are left out.

        :param noise: The variance of each coordinate of a point. Less than ``0.08**2`` counts as that.
        :param dim: 2 to track from above, on points ``(M, 2)`` or ``(M, 3)``; or 3 for upright surfaces.
        :param gap: Points that are closer than this on the ground are of one cluster. By default 0.5 m, or
            five standard deviations of the noise if that is more.
        :param min_points: The fewest points of a cluster that starts a track.
        :return: The tracker.
        """
        tracker = cls(noise, dim=dim, gap=gap, min_points=min_points)
        tracker._setup = _TRACKERS[dim].on_road(noise)._setup
        return tracker

    def reset(self) -> Self:
        """Drop all tracks, after which the hyperparameters may change again.

        :return: The tracker.
        """
        none = np.zeros(0, np.intp)
        self._scene = Scene(Progress(), Register(none, np.zeros(0), np.zeros(0, bool)), 0, none)
        self._frozen = []
        return self

    @property
    def tracks(self) -> dict[int, Estimate]:
        """The estimate of each confirmed object, by an identity that lasts and is never used again."""
        progress, register = self._scene[:2]
        rows = np.flatnonzero(register.confirmed & (register.existence > scenes.REPORTED))
        if progress.model is None or progress.state is None or not len(rows):
            return {}
        like = progress.model.table
        state = progress.state.of(torch.as_tensor(rows, device=like.device))
        existence, dtype = like.new_tensor(register.existence[rows]), progress.dtype or torch.float64
        snapshot = Snapshot(progress.model, state, dtype, progress.time, existence, progress.columns)
        shared: dict[Hashable, Tensor] = {}
        return {
            int(name): Estimate(snapshot, row, shared) for row, name in enumerate(register.identity[rows])
        }

    @property
    def labels(self) -> Tensor:
        """``(M,)``, the identity of the track, confirmed or not, of each point of the last scan; or -1."""
        return torch.tensor(self._scene.labels, device=self._device() or "cpu")

    def step(
        self,
        points: ArrayLike,
        dt: float = 1.0,
        *,
        sensor: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        doppler: ArrayLike | None = None,
        sensor_velocity: ArrayLike | None = None,
        doppler_noise: ArrayLike | None = None,
    ) -> Self:
        """Let ``dt`` pass, and then take a whole scan without the ground.

        :param points: ``(M, dim)`` with ``M >= 0``, or a data frame with the columns x, y and z.
        :param dt: The time since the last scan.
        :param sensor: ``(dim,)``, the sensor's position. It tells which sides are seen, and which objects are
            hidden.
        :param noise: For this scan: a variance, or a covariance matrix ``(dim, dim)``, or either for each
            point.
        :param doppler: ``(M,)``, each point's range rate, positive away from ``sensor``; NaN where unknown.
        :param sensor_velocity: ``(dim,)``, the sensor's velocity, if it moves and ``doppler`` is relative to
            it.
        :param doppler_noise: The variance of a range rate, or one for each; by default 0.01.
        :return: The tracker.
        :raises ValueError: If a value is not finite or has the wrong shape. No track is changed then.
        """
        self._require_unchanged()
        dt, sensing = (
            as_number(dt, "dt", zero=True),
            Sensing(sensor, noise, doppler, sensor_velocity, doppler_noise),
        )
        with self._without_gradients():
            progress, scan = stepping.read(self._setup, self._progress, points, sensing)
            scene = scenes.advanced(
                self._setup, self._grouping, self._scene._replace(progress=progress), dt, scan
            )
        if self._progress.model is None:
            self._freeze()
        self._scene = scene
        return self

    @property
    def _progress(self) -> Progress:  # type: ignore[override]
        return self._scene.progress

    @property
    def _kind(self) -> str:
        return "tracker of many objects"

    def _contents(self) -> dict[str, Any]:
        progress, register, births, labels, recent = self._scene
        return saving.contents(self._setup, progress, None) | {
            "dim": self._setup.axes.dim,
            "grouping": self._grouping._asdict(),
            "register": {name: _saved(values) for name, values in register._asdict().items()},
            "births": births,
            "recent": [
                (time, _saved(cells.data), [*map(_saved, horizon or ())]) for time, cells, horizon in recent
            ],
            "labels": _saved(labels),
        }

    def _restore(self, hyperparameters: Hyperparameters, saved: saving.Saved, device: torch.device) -> None:
        register = Register(**{name: _loaded(values) for name, values in saved["register"].items()})
        axes = Planar() if saved["dim"] == 2 else Spatial()
        setup, progress, _ = saving.restored(axes, hyperparameters, saved, device, len(register.identity))
        if {len(field) for field in register} != {0 if progress.state is None else len(progress.state.mean)}:
            raise ValueError("its register does not list its tracks")
        recent = tuple(
            Sweep(time, KDTree(_loaded(cells)), Horizon(*map(_loaded, horizon)) if horizon else None)
            for time, cells, horizon in saved["recent"]
        )
        self._setup, self._grouping = setup, Grouping(**saved["grouping"])
        self._scene = Scene(progress, register, saved["births"], _loaded(saved["labels"]), recent)
        self._freeze()
