"""What is known of a scene beside the Gaussians of its tracks, and what one scan adds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ..filter.sensors import Coverage
from .clustering import Flags, Floats, Indices
from .horizon import Horizon


class Grouping(NamedTuple):
    """How a scan is split into clusters; see ``MultiTracker``."""

    gap: float | None
    min_points: int


class Cloud(NamedTuple):
    """The points of a scan that may be of objects."""

    #: ``(M,)``, their places in the scan.
    rows: Indices
    #: In the dimensions in which they are clustered.
    points: Floats
    heights: Floats | None = None


class Register(NamedTuple):
    """What is known of each track beside its Gaussian, in the same order."""

    identity: Indices
    existence: Floats
    confirmed: Flags
    #: The time of its last points.
    last_seen: Floats
    #: ``(B, S)``, the share of each sensor's last scans in which it had points.
    detected: Floats

    @classmethod
    def of_new(cls, identity: Indices, existence: float, sensors: int) -> Register:
        count = len(identity)
        return cls(
            identity,
            np.full(count, existence),
            np.zeros(count, bool),
            np.zeros(count),
            np.zeros((count, sensors)),
        )

    def of(self, rows: Indices) -> Register:
        return Register._make([field[rows] for field in self])


class Sweep(NamedTuple):
    """The occupied cells of a scan."""

    time: float
    coverage: Coverage
    cells: KDTree
    #: The identity of each cell's track, or -1.
    labels: Indices
    horizon: Horizon | None
    #: The distance within which its points were joined.
    gap: float


class Scene(NamedTuple):
    """All that scans change beside the ``Progress``."""

    register: Register = Register.of_new(np.zeros(0, np.intp), 0.0, 0)
    #: The number of identities that have been given out.
    births: int = 0
    #: The identity of the track that took each point of the last scan, or -1.
    labels: Indices = np.zeros(0, np.intp)
    #: The last few scans, where motion is tested against them.
    recent: tuple[Sweep, ...] = ()
    #: Each sensor's coverage and time at its last scan, in the order of ``Register.detected``.
    sensors: tuple[tuple[Coverage, float], ...] = ()


class Assignment(NamedTuple):
    """A scan's points, shared out."""

    #: ``(M,)``, the place of each point's track, or -1. The places of new tracks follow those of the old.
    owner: Indices
    #: The points that the filter is to use.
    used: Indices
    born: int
    #: ``(B,)``, see ``Horizon.shares``.
    covered: Floats
    hidden: Floats
    empty: Floats
    #: ``(B + born,)``, see ``clustering.main_clusters``.
    main: Indices
    #: ``(M,)``, see ``Horizon.beside_shadow``.
    cut: Flags
    #: The occupied cells, and the place of the track of each.
    cells: KDTree
    cell_owner: Indices
    horizon: Horizon | None
    gap: float
