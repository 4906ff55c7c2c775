"""Simulated objects and scores, in NumPy and SciPy, for the tests and the benchmarks."""

from typing import NamedTuple

import numpy as np
import torch
from matplotlib.path import Path
from scipy.spatial.transform import Rotation

NOISE = 0.01
_ARM = [(2.5, -0.6), (2.5, 0.6), (0.6, 0.6), (0.6, 2), (-0.6, 2), (-0.6, 0.6)]
SHAPES = {
    "rectangle": np.array([(2.5, -1), (2.5, 1), (-2.5, 1), (-2.5, -1)]),
    "cross": np.array([*_ARM, *-np.array(_ARM)]),
    "triangle": np.array([(3, 0), (-1.5, 2), (-1.5, -2)]),
}
BOX = np.array([4, 2, 1.5])


class Frame(NamedTuple):
    points: np.ndarray
    position: np.ndarray
    rotation: np.ndarray
    velocity: np.ndarray
    corners: np.ndarray | None = None
    spin: float = 0.0


def turned(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def on_contour(corners, count, rng):
    closed = np.concatenate((corners, corners[:1]))
    lengths = np.r_[0, np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum()]
    along = rng.uniform(0, lengths[-1], count)
    return np.stack([np.interp(along, lengths, column) for column in closed.T], -1)


def manoeuvre(shape="rectangle", count=20, seed=0, *, clutter=0.0, drift=0.0, filled=False, scans=60):
    """One scan a second at 1 m/s, `drift` radians off the nose, with a left and a right turn."""
    rng, corners = np.random.default_rng(seed), SHAPES[shape]
    low, high = corners.min(0), corners.max(0)
    position, heading, frames = np.zeros(2), 0.0, []
    for scan in range(scans):
        rate = 0.1 * (15 <= scan < 30) - 0.1 * (40 <= scan < 55)
        if scan:
            position = position + turned(heading + rate / 2 + drift)[:, 0] * np.sinc(rate / 2 / np.pi)
            heading += rate
        body = on_contour(corners, count, rng)
        if filled:
            body = rng.uniform(low, high, (10 * count, 2))
            body = body[Path(corners).contains_points(body)][:count]
        body = body + rng.normal(0, NOISE**0.5, body.shape)
        stray = (low + high) / 2 + rng.uniform(-1, 1, (round(clutter * count), 2)) * (high - low)
        rotation = turned(heading)
        points = np.concatenate((body, stray)) @ rotation.T + position
        frames.append(
            Frame(
                points,
                position,
                rotation,
                turned(heading + drift)[:, 0],
                corners @ rotation.T + position,
                rate,
            )
        )
    return frames


def tumble(count=200, seed=0, *, moving=True, scans=60, dt=0.1):
    """The box at 2 m/s, turning at about 0.6 rad/s about an axis that itself moves."""
    rng, rotation, position, frames = np.random.default_rng(seed), Rotation.identity(), np.zeros(3), []
    areas = BOX.prod() / BOX
    for scan in range(scans):
        phase = 0.3 * scan * dt
        velocity = 2.0 * moving * np.array([np.cos(phase), np.sin(phase), 0.1])
        if scan:
            rotation = rotation * Rotation.from_rotvec(
                moving * dt * np.array([0.3 * np.cos(phase), 0.2, 0.5])
            )
            position = position + velocity * dt
        body = rng.uniform(-0.5, 0.5, (count, 3))
        body[np.arange(count), rng.choice(3, count, p=areas / areas.sum())] = rng.choice([-0.5, 0.5], count)
        points = rotation.apply(body * BOX) + position + rng.normal(0, NOISE**0.5, body.shape)
        frames.append(Frame(points, position, rotation.as_matrix(), velocity))
    return frames


def area_iou(first, second):
    from shapely import Polygon, make_valid

    a, b = (make_valid(Polygon(np.asarray(corners) - second[0])) for corners in (first, second))
    return a.intersection(b).area / a.union(b).area


def volume_iou(contains, position, rotation, sides=BOX, samples=20_000):
    """Against a box, from points in 1.6 times that box."""
    from scipy.stats.qmc import Halton

    body = (Halton(3, seed=0).random(samples) - 0.5) * 1.6
    truth, found = (np.abs(body) <= 0.5).all(1), np.asarray(contains(body * sides @ rotation.T + position))
    return (truth & found).sum() / (truth | found).sum()


def mean_iou(tracker, frames, dt=1.0, skip=10, **options):
    scores = []
    for index, frame in enumerate(frames):
        tracker.step(frame.points, dt if index else 0.0, **options)
        if index >= skip and frame.corners is not None:
            scores.append(area_iou(tracker.outline(180), frame.corners))
        elif index >= skip and index % 10 == 9:
            scores.append(volume_iou(tracker.contains, frame.position, frame.rotation))
    return float(np.mean(scores))


def calibration(tracker, runs, device="cpu", skip=10):
    """The mean NEES of the velocity, and the band's coverage, for a batch of runs."""
    nees, coverage = [], []
    for index, frames in enumerate(zip(*runs, strict=True)):
        tracker.step(torch.as_tensor(np.stack([frame.points for frame in frames]), device=device))
        if index < skip:
            continue
        positions, velocities, covariances, inners, outers = (
            x.cpu().numpy()
            for x in (tracker.position, tracker.velocity, tracker.velocity_covariance, *tracker.band(90))
        )
        for frame, position, velocity, covariance, inner, outer in zip(
            frames, positions, velocities, covariances, inners, outers, strict=True
        ):
            # The true velocity of the body's point that the tracker measures its radii from.
            error = velocity - frame.velocity - frame.spin * turned(np.pi / 2) @ (position - frame.position)
            nees.append(error @ np.linalg.solve(covariance, error))
            contour = Path(frame.corners)
            coverage.append((contour.contains_points(inner) & ~contour.contains_points(outer)).mean())
    return float(np.mean(nees)), float(np.mean(coverage))


RATES = (1, 5, 20, 100)


def velocity_error(rate, turn_rate=0.0, runs=4, device="cpu"):
    """The RMSE over the last 75 of 150 scans of 3 noisy points, from an ellipse at 6 m/s."""
    from gpytorch_metric.tracking import ContourTracker

    rng, tracker, errors = np.random.default_rng(0), ContourTracker(0.3**2, objects=runs), []
    for time in np.arange(150) / rate:
        nose, angles = np.exp(1j * turn_rate * time), rng.uniform(0, 2 * np.pi, (runs, 3))
        centre = 6 * time * np.sinc(turn_rate * time / 2 / np.pi) * np.exp(0.5j * turn_rate * time)
        points = centre + nose * (2 * np.cos(angles) + 1j * np.sin(angles))
        points = np.stack((points.real, points.imag), -1) + rng.normal(0, 0.3, (runs, 3, 2))
        tracker.step(torch.as_tensor(points, device=device), 1 / rate)
        errors.append(tracker.velocity.cpu().numpy() @ [1, 1j] - 6 * nose)
    return float(np.mean(np.abs(errors[75:]) ** 2) ** 0.5)
