"""What a sensor could see in one scan, which tells hidden objects from absent ones."""

from typing import NamedTuple

import numpy as np

from ..filter.sensors import Coverage
from .clustering import Boxes, Flags, Floats, Indices, limits

# The number of bearings at which a scan's nearest return is kept.
_BEARINGS = 720
# A shadow cuts an object off if it begins within this many bearings of its last point.
_BESIDE = 2


def _bearings(offsets: Floats) -> Floats:
    return np.arctan2(offsets[:, 1], offsets[:, 0]) * (_BEARINGS / (2 * np.pi))


class Horizon(NamedTuple):
    """How far a sensor saw at each bearing."""

    sensor: Floats
    #: Infinite where there was no return.
    ranges: Floats

    @classmethod
    def of(cls, points: Floats, sensor: Floats, width: float) -> "Horizon":
        """From points that each stand for a cell of this width."""
        offsets = points[:, :2] - sensor[:2]
        bearings, ranges = _bearings(offsets), np.linalg.norm(offsets, axis=1)
        half = width / ranges.clip(min=width) * (_BEARINGS / (4 * np.pi))
        bins = np.floor(bearings + half * np.linspace(-1, 1, 5)[:, None]).astype(np.intp) % _BEARINGS
        return cls(sensor[:2], limits(np.tile(ranges, 5), bins.ravel(), _BEARINGS)[0])

    def clearance(self, points: Floats) -> Floats:
        """How far the sensor saw beyond each point; below zero if something hid it."""
        offsets = points[:, :2] - self.sensor
        bins = np.floor(_bearings(offsets)).astype(np.intp) % _BEARINGS
        return self.ranges[bins] - np.linalg.norm(offsets, axis=1)

    def shares(self, boxes: Boxes, coverage: Coverage) -> tuple[Floats, Floats, Floats]:
        """The shares of each box that are in the field, behind other things, and seen through."""
        steps = np.linspace(-0.7, 0.7, 3)
        body = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * boxes.halves[:, None, :2]
        samples = boxes.centre[:, None, :2] + body @ boxes.rotation[:, :2, :2].transpose(0, 2, 1)
        clearance, covered = (
            values.reshape(len(samples), -1)
            for values in (
                self.clearance(samples.reshape(-1, 2)),
                self.covers(samples.reshape(-1, 2), coverage),
            )
        )
        depth = boxes.halves[:, :2].min(1, keepdims=True)
        return (
            covered.mean(1),
            (clearance < -depth).mean(1),
            ((clearance > depth) & (clearance < np.inf)).mean(1),
        )

    def covers(self, points: Floats, coverage: Coverage) -> Flags:
        """Which points lie within the sensor's field and range."""
        x, y = (points[:, :2] - self.sensor).T
        return coverage.depth(np.arctan2(y, x), np.hypot(x, y)) > 0

    def slivers(self, points: Floats, owner: Indices, width: float) -> Flags:
        """Which clusters are narrower than ``width`` across the line of sight, and beside a nearer thing."""
        offsets, count = points[:, :2] - self.sensor, owner.max(initial=-1) + 1
        x, y = (np.bincount(owner, each)[owner] for each in offsets.T)
        across = (offsets[:, 1] * x - offsets[:, 0] * y) / np.hypot(x, y).clip(min=width)
        thin = np.ptp(limits(across, owner, count), axis=0) < width
        rows = np.flatnonzero(thin[owner])
        return np.bincount(owner[rows], self.beside_shadow(points[rows], owner[rows], width), count) > 0

    def beside_shadow(self, points: Floats, owner: Indices, width: float) -> Flags:
        """Which points are their object's last to the left or the right, with a nearer thing beyond."""
        offsets, count = points[:, :2] - self.sensor, owner.max(initial=-1) + 1
        bearings, ranges = _bearings(offsets), np.linalg.norm(offsets, axis=1)
        reference, cut = limits(bearings, owner, count)[0][owner], np.zeros(len(points), bool)
        turns = (bearings - reference + _BEARINGS / 2) % _BEARINGS - _BEARINGS / 2
        reach = width / ranges.clip(min=width) * (_BEARINGS / (2 * np.pi))
        for side, last in zip((-1, 1), limits(turns, owner, count), strict=True):
            beyond = reference + last[owner] + side * (reach / 2 + np.arange(1, _BESIDE + 1)[:, None])
            nearest = self.ranges[np.floor(beyond).astype(np.intp) % _BEARINGS].min(0)
            cut |= (abs(turns - last[owner]) < reach) & (nearest < ranges - 4 * width)
        return cut
