"""Boats of one detection a scan before a radar and a lidar, and a Kalman filter that knows the sources."""

import numpy as np

from gpytorch_metric.tracking import Sensor

#: The time between scans, the range, the probability of a detection, and the false detections in a scan.
SENSORS = {"radar": (1.6, 500.0, 0.9, 2.0), "lidar": (0.5, 100.0, 0.6, 0.1)}
DEVIATION = 5.0


def places(time):
    """A boat that passes close by, one that turns far off, and one at anchor."""
    turn = 0.03 * time
    return np.array([[-150 + 4 * time, 40], [200 + 120 * np.cos(turn), 120 * np.sin(turn)], [-60, -250]])


def scans(names, seed=0, duration=80.0):
    """Each scan's time, points and sensor, and the boat that each point is of, or -1."""
    rng, made = np.random.default_rng(seed), []
    for name in names:
        interval, reach, detection, clutter = SENSORS[name]
        for time in np.arange(rng.uniform(0, interval), duration, interval):
            truth = places(time)
            seen = np.flatnonzero((np.hypot(*truth.T) < reach) & (rng.uniform(size=3) < detection))
            false = rng.uniform(-0.7 * reach, 0.7 * reach, (rng.poisson(clutter), 2))
            points = np.r_[truth[seen] + rng.normal(0, DEVIATION, (len(seen), 2)), false]
            sensor = Sensor([0, 0], max_range=reach, name=name)
            made.append((time, points, sensor, np.r_[seen, np.full(len(false), -1)]))
    return sorted(made, key=lambda scan: scan[0])


def kalman_errors(made, power=0.1):
    """The distance of each boat from a constant-velocity filter on its own detections, after each scan."""
    means, covariances, now, errors = np.zeros((3, 2, 2)), np.tile(np.diag([1e8, 100.0]), (3, 1, 1)), 0.0, []
    for time, points, _, sources in made:
        dt, now = time - now, time
        move = np.array([[1, dt], [0, 1]])
        drift = power * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
        means, covariances = move @ means, move @ covariances @ move.T + drift
        for point, boat in zip(points[sources >= 0], sources[sources >= 0], strict=True):
            gain = covariances[boat, :, 0] / (covariances[boat, 0, 0] + DEVIATION**2)
            means[boat] += np.outer(gain, point - means[boat, 0])
            covariances[boat] -= np.outer(gain, covariances[boat, 0])
        errors.append(np.linalg.norm(means[:, 0] - places(time), axis=1))
    return np.array(errors)
