"""Road users before a simulated lidar or radar, and their scores, for the tests and the benchmarks."""

from collections import Counter

import numpy as np
import shapely
import torch

from examples import simulated_street as street
from examples.simulated_street import xy

from .scenes import area_iou, on_contour

TIMES = 0.1 * np.arange(60)
_CORNER = 0.6 * ((TIMES > 2) & (TIMES < 4.6))
#: Kind, start, heading, speed and turn rate; and the speed of the sensor along x.
DRIVES = {
    "parked car": (("car", 30 - 4j, 0.05, 0, 0), 8),
    "car parked across": (("car", 30 + 6j, 1.5, 0, 0), 6),
    "car ahead": (("car", 15, 0, 14, 0), 13),
    "oncoming car": (("car", 38 + 3.5j, np.pi, 11, 0), 2),
    "car on a motorway": (("car", -25 + 3.5j, 0, 36, 0), 27),
    "car that brakes hard": (("car", 12, 0, np.interp(TIMES, [2, 4], [14, 0]), 0), 8),
    "car that pulls away": (("car", 10, 0, np.interp(TIMES, [2, 6], [0, 12]), 0), 0),
    "turning van": (("van", 20 - 18j, np.pi / 2, 7, -_CORNER), 1),
    "crossing car": (("car", 15 - 25j, np.pi / 2, 9, 0), 0),
    "overtaken bus": (("bus", 25 - 3.5j, 0, 5, 0), 12),
    "cyclist": (("cyclist", 8 - 3j, 0, 5, _CORNER / 2), 3),
    "pedestrian": (("pedestrian", 12 - 5j, np.pi / 2, 1.3, _CORNER), 0),
}


def lidar_run(name, seed=0):
    """Each scan's points, the sensor's position and the true body."""
    rng, (plan, speed) = np.random.default_rng(seed), DRIVES[name]
    sensors = np.c_[speed * TIMES, 0 * TIMES, street.SENSOR_HEIGHT + 0 * TIMES]
    bodies = street.drive(*plan, TIMES, rng)
    return [(street.scan(s, [b], rng, 50)[0], s, b) for s, b in zip(sensors, bodies, strict=True)]


def judged(estimate, corners, velocity):
    """The IoU, the velocity's squared error, the NEES of centroid and velocity, and the band's coverage."""
    error = np.r_[estimate.centroid.cpu()[:2], estimate.velocity.cpu()[:2]] - np.r_[corners.mean(0), velocity]
    covariance = estimate.centroid_covariance.cpu().numpy()
    nees = [
        error[part] @ np.linalg.solve(covariance[part, part], error[part]) for part in (np.s_[:2], np.s_[2:])
    ]
    rays = shapely.linestrings(torch.stack(estimate.band(60), 1).cpu().numpy())
    coverage = shapely.intersects(rays, shapely.LinearRing(corners)).mean()
    return area_iou(estimate.outline(90).cpu(), corners), error[2:] @ error[2:], *nees, coverage


def summary(rows, settling=3):
    """Means over one object's scans. Velocities are judged once three scans have passed."""
    iou, squares, centre_nees, velocity_nees, coverage = np.array(rows).T
    return {
        "iou": iou.mean(),
        "velocity_rmse": squares[settling:].mean() ** 0.5,
        "centre_nees": centre_nees.mean(),
        "velocity_nees": velocity_nees[settling:].mean(),
        "coverage": coverage.mean(),
    }


def lidar_scores(tracker, run, device="cpu"):
    rows = []
    for points, sensor, body in run:
        tracker.step(torch.as_tensor(points, device=device), 0.1, sensor=sensor)
        rows.append(judged(tracker, body.corners, xy(body.velocity)))
    return summary(rows)


def radar_scan(corners, velocity, spin, sensor, sensor_velocity, rng, count=3, near_side=True):
    """The arguments of ``step``. The deviations are 0.15 m, 1.5 degrees and 0.1 m/s."""
    points, centre = on_contour(corners, 20 * count, rng), corners.mean(0)
    if near_side:
        rays = shapely.linestrings(np.stack((0 * points + sensor, points + 1e-3 * (sensor - points)), 1))
        points = points[~shapely.intersects(rays, shapely.Polygon(corners))]
    sight, arms = (points[:count] - sensor) @ [1, 1j], (points[:count] - centre) @ [1, 1j]
    relative = (velocity - sensor_velocity) @ [1, 1j] + 1j * spin * arms
    rates = (relative * sight.conj()).real / abs(sight) + rng.normal(0, 0.1, len(sight))
    ranges, bearing = abs(sight) + rng.normal(0, 0.15, len(sight)), np.radians(1.5)
    rays = np.exp(1j * (np.angle(sight) + rng.normal(0, bearing, len(sight))))
    roots = np.stack((0.15 * xy(rays), xy(1j * rays * ranges * bearing)), -1)
    return {
        "points": sensor + xy(ranges * rays),
        "sensor": sensor,
        "noise": roots @ roots.transpose(0, 2, 1),
        "doppler": rates,
        "sensor_velocity": sensor_velocity,
        "doppler_noise": 0.1**2,
    }


def radar_path(scans=200):
    """Corners, velocity, spin, and the sensor's position and velocity at 20 Hz, 15 m behind a weaving van."""
    times = 0.05 * np.arange(scans)
    spins = 0.3 * np.sin(0.7 * times)
    bodies = street.drive("van", 15, 0, 6 + 2 * np.sin(0.5 * times), spins, times, np.random.default_rng(0))
    sensors = xy([body.centre - 15 * np.exp(0.7j * body.heading) for body in bodies])
    parts = bodies, spins, sensors, np.gradient(sensors, times, axis=0)
    return [(body.corners, xy(body.velocity), *rest) for body, *rest in zip(*parts, strict=True)]


def radar_scores(tracker, path, seed=0, doppler=True, **options):
    rng, rows = np.random.default_rng(seed), []
    for moment in path:
        scan = radar_scan(*moment, rng, **options)
        tracker.step(dt=0.05, **(scan if doppler else scan | {"doppler": None}))
        rows.append(judged(tracker, *moment[:2]))
    return summary(rows, settling=10)


class SceneScore:
    """Matches each true object with a track whose centre is within 0.5 m of its box, scan by scan."""

    def __init__(self):
        self.counts, self.matches, self.last = Counter(), [], {}

    def add(self, tracks, objects, in_view=lambda centre: True):
        """`objects` maps a name to its corners, its velocity, and whether it is seen well enough to count."""
        from scipy.optimize import linear_sum_assignment

        names, centres = list(tracks), [track.centroid.cpu().numpy() for track in tracks.values()]
        costs = np.full((len(objects), len(names)), 1e4)
        for row, (name, (corners, *_)) in enumerate(objects.items()):
            near = (
                shapely.distance(shapely.Polygon(corners), shapely.points(np.reshape(centres, (-1, 2)))) < 0.5
            )
            for column in np.flatnonzero(near):
                another = self.last.get(name) != names[column]
                costs[row, column] = np.linalg.norm(centres[column] - corners.mean(0)) + 100 * another
        pairs = {row: c for row, c in zip(*linear_sum_assignment(costs), strict=True) if costs[row, c] < 1e4}
        self.counts["scans"] += 1
        for row, (name, (corners, velocity, counts)) in enumerate(objects.items()):
            self.counts["objects"] += counts
            if counts and row in pairs:
                identity = names[pairs[row]]
                self.counts["switches"] += self.last.get(name, identity) != identity
                self.last[name], track = identity, tracks[identity]
                error = track.velocity.cpu().numpy() - velocity
                self.matches.append((area_iou(track.outline(90).cpu(), corners), error @ error))
        for column in set(range(len(names))) - set(pairs.values()):
            if in_view(centres[column]) and costs[:, column].min(initial=1e4) == 1e4:
                self.counts["false movers"] += bool(tracks[names[column]].velocity.norm() > 1.5)

    def result(self):
        iou, squares = np.nanmean(self.matches, 0)
        return {
            "recall": len(self.matches) / self.counts["objects"],
            "switches": self.counts["switches"],
            "false_movers": self.counts["false movers"] / self.counts["scans"],
            "iou": iou,
            "velocity_rmse": squares**0.5,
        }


def street_scores(tracker, seed=0, scans=100, device="cpu"):
    rng, score = np.random.default_rng(seed), SceneScore()
    for sensor, bodies in zip(*street.traffic(0.1 * np.arange(scans), rng), strict=True):
        points, sources = street.scan(sensor, bodies, rng)
        tracker.step(torch.as_tensor(points, device=device), 0.1, sensor=sensor)
        seen = np.bincount(sources, minlength=len(bodies)) >= 10
        users = {k: (b.corners, xy(b.velocity), seen[k]) for k, b in enumerate(bodies) if b.kind != "wall"}
        score.add(tracker.tracks, users)
    return score.result()
