"""A street with traffic, and a lidar that drives along it. Places on the ground are complex numbers."""

from typing import NamedTuple

import numpy as np

SIZES = {
    "pedestrian": (0.75, 0.65, 1.75),
    "cyclist": (1.8, 0.65, 1.75),
    "car": (4.3, 1.8, 1.5),
    "van": (5.3, 2.0, 2.2),
    "bus": (11.5, 2.5, 3.1),
    "lorry": (16.5, 2.5, 3.8),
    "wall": (40.0, 0.3, 3.0),
}
# Each kind is built of boxes: centre along the length, length, width, bottom and top, as shares of its size.
_BLOCK = [(0, 1, 1, 0.1, 1)]
_PARTS = {
    "pedestrian": [(0, 0.35, 0.7, 0.45, 1), (0.25, 0.2, 0.3, 0, 0.5), (-0.25, 0.2, 0.3, 0, 0.5)],
    "cyclist": [(0, 1, 0.12, 0, 0.45), (-0.05, 0.3, 0.8, 0.3, 1)],
    "car": [(0, 1, 0.8, 0.15, 0.5), (0, 0.92, 1, 0.15, 0.6), (-0.08, 0.5, 0.85, 0.6, 1)],
}
NOISE = 0.03**2
SENSOR_HEIGHT, GROUND = 1.75, 0.25


class Body(NamedTuple):
    kind: str
    size: np.ndarray
    centre: complex
    heading: float
    velocity: complex

    @property
    def corners(self):
        corners = (
            np.array([1, -1, -1, 1]) * self.size[0] / 2 + np.array([1j, 1j, -1j, -1j]) * self.size[1] / 2
        )
        return xy(self.centre + corners * np.exp(1j * self.heading))


class Hill(NamedTuple):
    """A road that is level up to x = ``foot``, and then rises."""

    foot: float = 0.0
    grade: float = 0.0

    def height(self, x):
        return self.grade * np.maximum(x - self.foot, 0)


def xy(places):
    return np.stack((np.real(places), np.imag(places)), -1)


def drive(kind, start, heading, speed, turn_rate, times, rng):
    """One body for each time. The speed and the turn rate are numbers, or have a value for each time."""
    size, steps = SIZES[kind] * rng.uniform(0.92, 1.08, 3), np.diff(times, prepend=times[0])
    headings = heading + np.cumsum(turn_rate * steps)
    velocities = speed * np.exp(1j * headings)
    centres = start + np.cumsum((velocities + np.r_[velocities[0], velocities[:-1]]) / 2 * steps)
    return [Body(kind, size, *state) for state in zip(centres, headings, velocities, strict=True)]


def traffic(times, rng):
    """The sensor's position at each time, and the bodies then, always in the same order."""
    stop_and_go = np.interp(times, [0, 2, 4.5, 6, 10], [9, 9, 0, 0, 10])
    turning = -0.5 * ((times > 3) & (times < 3 + np.pi))
    plans = [
        ("car", 24, 0, stop_and_go + 2, 0),
        ("car", 36 + 3.5j, np.pi, 12, 0),
        ("bus", 105 + 3.5j, np.pi, 9, 0),
        ("van", 150 + 3.5j, np.pi, 11, 0),
        ("car", 52 + 3.5j, np.pi, 5, turning),
        ("cyclist", 8 - 2.3j, 0, 5, 0),
        ("pedestrian", 14 - 7.5j, 0, 1.4, 0),
        ("pedestrian", 26 + 7.5j, np.pi, 1.2, 0),
        ("pedestrian", 50 - 7.5j, 0, 0, 0),
        ("wall", 20 - 10j, 0, 0, 0),
        ("wall", 65 + 10j, 0, 0, 0),
        *((kind, x - 4.8j, 0, 0, 0) for kind, x in (("car", 12), ("car", 18), ("van", 30), ("car", 55))),
    ]
    paths = [drive(kind, start + rng.uniform(-0.5, 0.5), *rest, times, rng) for kind, start, *rest in plans]
    return np.c_[4 * times, 0 * times, SENSOR_HEIGHT + 0 * times], list(zip(*paths, strict=True))


def scan(sensor, bodies, rng, reach=40.0, bearings=900, beams=24, hill=None, field_of_view=2 * np.pi):
    """A sweep's points ``(M, 3)``, and the number of the body that each is on.

    With a ``hill``, the sweep has the ground too, whose number is -1. The field is centred on the x axis.
    """
    rays = np.exp(2j * np.pi * (np.arange(bearings) + rng.uniform()) / bearings)
    rays = rays[abs(np.angle(rays)) <= field_of_view / 2]
    foot, grade = hill or Hill()
    slopes = np.tan(np.radians(np.linspace(-14, 2 if hill is None else 6, beams)))
    ranges, sources = np.full((len(rays), beams), np.inf), np.full((len(rays), beams), -1)
    for rise in () if hill is None else (0, grade):
        way = (rise * (sensor[0] - foot) - sensor[2]) / (slopes - rise * rays.real[:, None])
        ranges = np.where(way > 0, np.minimum(way, ranges), ranges)
    for number, body in enumerate(bodies):
        turn, (length, width, height) = np.exp(-1j * body.heading), body.size
        tilt = grade * (body.centre.real > foot)
        eye = sensor[2] - tilt * (sensor[0] - foot)
        for ahead, long, wide, bottom, top in _PARTS.get(body.kind, _BLOCK):
            origin = xy((complex(*sensor[:2]) - body.centre) * turn - ahead * length)
            sides = np.array([-0.5, 0.5])[:, None, None] * (long * length, wide * width)
            crossings = (sides - origin) / xy(rays * turn)
            enters, leaves = crossings.min(0).max(-1), crossings.max(0).min(-1)
            hit = np.flatnonzero((enters < leaves) & (enters > 0))
            levels = (np.array([bottom, top])[:, None, None] * height - eye) / (
                slopes - tilt * rays.real[hit, None]
            )
            near = np.maximum(enters[hit, None], levels.min(0))
            nearer = near < np.minimum(np.minimum(leaves[hit, None], levels.max(0)), ranges[hit])
            ranges[hit], sources[hit] = (
                np.where(nearer, near, ranges[hit]),
                np.where(nearer, number, sources[hit]),
            )
    bearing, beam = np.nonzero(ranges < reach)
    points = sensor + ranges[bearing, beam, None] * np.c_[xy(rays[bearing]), slopes[beam]]
    points += rng.normal(0, NOISE**0.5, points.shape)
    kept = (points[:, 2] > GROUND) | (hill is not None)
    return points[kept], sources[bearing, beam][kept]
