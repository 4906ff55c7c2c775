"""What a sensor could see in one scan, which tells hidden objects from absent ones."""

from typing import NamedTuple

import numpy as np

from .clustering import Boxes, Floats, limits

# The number of bearings at which a scan's nearest return is kept.
_BEARINGS = 720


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

    def shares(self, boxes: Boxes) -> tuple[Floats, Floats]:
        """The share of each box that lies behind other things, and the share that the sensor saw through."""
        steps = np.linspace(-0.7, 0.7, 3)
        body = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * boxes.halves[:, None, :2]
        samples = boxes.centre[:, None, :2] + body @ boxes.rotation[:, :2, :2].transpose(0, 2, 1)
        clearance = self.clearance(samples.reshape(-1, 2)).reshape(len(samples), -1)
        depth = boxes.halves[:, :2].min(1, keepdims=True)
        return (clearance < -depth).mean(1), ((clearance > depth) & (clearance < np.inf)).mean(1)
