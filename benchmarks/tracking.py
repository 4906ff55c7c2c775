"""The trackers on simulated objects, against PyRecEst, and on recorded lidar scans.

PyRecEst 2.4.2 is no dependency, and brings astropy with it. Install it in a folder of its own with
`pip install --target FOLDER pyrecest==2.4.2` and put that on PYTHONPATH. Without it, its columns are empty.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from harness import Table, machine, seconds

import gpytorch_metric as gm

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.tracking import kitti, roads, scenes
from tests.tracking.scenes import NOISE, SHAPES

SEEDS = range(5)
HAS_PEER = importlib.util.find_spec("pyrecest") is not None


class Ours:
    def __init__(self, device, dim=2, **options):
        kind = gm.tracking.ContourTracker if dim == 2 else gm.tracking.SurfaceTracker
        self.tracker, self.device = kind(NOISE, **options), device

    def step(self, points, dt):
        self.tracker.step(torch.as_tensor(points, device=self.device), dt)

    def outline(self, n):
        return self.tracker.outline(n).cpu()

    def contains(self, points):
        return self.tracker.contains(points).cpu()


class PeerContour:
    """Started from the true position, heading and speed."""

    def __init__(self, first):
        from pyrecest.filters import FullSCGPTracker

        self.tracker = FullSCGPTracker(
            50,
            kinematic_state=np.array([*first.position, 0, 1, 0]),
            kernel_params=(4, np.pi / 8),
            kinematic_covariance=np.diag([0.1, 0.1, 1e-4, 0.25, 1e-3]),
            shape_state=np.full(50, np.linalg.norm(first.points - first.position, axis=1).mean()),
            sys_noise=np.diag([0.03, 0.03, 0.01, 0.03, 0.03]) ** 2,
            extent_forgetting_rate=1e-4,
            measurement_noise=NOISE * np.eye(2),
        )

    def step(self, points, dt):
        if dt:
            self.tracker.predict(dt)
        self.tracker.update(points)

    def outline(self, n):
        return self.tracker.get_contour_points(n)


class PeerSurface:
    def __init__(self, order):
        from pyrecest.filters import SphericalHarmonicsEOTTracker

        self.tracker = SphericalHarmonicsEOTTracker(order, coefficient_covariance=0.3)

    def step(self, points, dt):
        self.tracker.predict()
        self.tracker.update(points.T, NOISE * np.eye(points.size))

    def contains(self, points):
        offsets = points - self.tracker.center
        return np.linalg.norm(offsets, axis=1) <= self.tracker.evaluate_radius(offsets.T)


def step_ms(tracker, scans, device, dt=1.0):
    """The median over the scans."""
    return 1e3 * statistics.median(seconds(lambda p=points: tracker.step(p, dt), device) for points in scans)


def speed(options):
    device = options.device
    table = Table("Tracker", "Points", "Ours, ms a scan", "Peer, ms", "Ratio")
    for count, peer_scans in ((20, 30), (200, 6), (2000, 0)):
        runs = [scenes.manoeuvre("rectangle", count, seed) for seed in SEEDS]
        ours = np.mean([step_ms(Ours(device), [f.points for f in run], device) for run in runs])
        cells = ["", ""]
        if HAS_PEER and peer_scans:
            peer = np.mean(
                [step_ms(PeerContour(r[0]), [f.points for f in r[:peer_scans]], device) for r in runs]
            )
            cells = [peer, peer / ours]
        table.row("2-D", count, ours, *cells)
    runs = [[frame.points for frame in scenes.tumble(200, seed)] for seed in SEEDS]
    ours = np.mean([step_ms(Ours(device, 3), run, device, 0.1) for run in runs])
    table.row("3-D", 200, ours, "", "")
    # The peer has no motion model, so both get a static body.
    static = [[frame.points for frame in scenes.tumble(200, seed, moving=False, scans=8)] for seed in SEEDS]
    ours = np.mean([step_ms(Ours(device, 3), run, device, 0.1) for run in static])
    for order in (4, 6) if HAS_PEER else ():
        peer = np.mean([step_ms(PeerSurface(order), run, device) for run in static])
        table.row(f"3-D, static, peer of order {order}", 200, ours, peer, peer / ours)

    print()
    table = Table("Points", "One alone, ms a scan", "Each of 100 in a batch", "Share")
    for count in (20, 200):
        runs = [[frame.points for frame in scenes.manoeuvre("rectangle", count, seed)] for seed in range(100)]
        alone = np.mean([step_ms(Ours(device), runs[seed], device) for seed in SEEDS])
        each = step_ms(Ours(device, objects=100), np.stack(runs, 1), device) / 100
        table.row(count, alone, each, each / alone)


def accuracy(options):
    def row(label, **scene):
        cells = []
        for shape in options.shapes:
            runs = [scenes.manoeuvre(shape, seed=seed, **scene) for seed in SEEDS]
            interior = float(scene.get("filled", False))
            ours = np.mean([scenes.mean_iou(Ours(options.device, interior=interior), run) for run in runs])
            cells.append(f"{ours:.3f}")
            if HAS_PEER and not interior:
                cells[-1] += f" ({np.mean([scenes.mean_iou(PeerContour(run[0]), run) for run in runs]):.3f})"
        table.row(label, *cells)

    table = Table("IoU: ours (peer)", *options.shapes)
    row("20 points")
    row("200 points", count=200)
    row("20 points and 20% clutter", clutter=0.2)
    row("20 points, 60 degrees off the nose", drift=np.pi / 3)
    row("20 points from the interior", filled=True)
    row("200 points from the interior", filled=True, count=200)


def volume(options):
    table = Table("Volume IoU, 60 scans of 200 points", "Ours", "Peer of order 6")
    for moving in (True, False):
        runs = [scenes.tumble(200, seed, moving=moving) for seed in SEEDS]
        ours = np.mean([scenes.mean_iou(Ours(options.device, 3), run, 0.1) for run in runs])
        peer = (
            np.mean([scenes.mean_iou(PeerSurface(6), run) for run in runs]) if HAS_PEER and not moving else ""
        )
        table.row("Moving and turning" if moving else "Static", ours, peer)


def uncertainty(options):
    table = Table("100 runs", "Points", "Velocity NEES", "Band's coverage")
    for shape in options.shapes:
        for count in (20, 200):
            runs = [scenes.manoeuvre(shape, count, seed) for seed in range(100)]
            tracker = gm.tracking.ContourTracker(NOISE, objects=100)
            table.row(shape, count, *scenes.calibration(tracker, runs, options.device))


def rates(options):
    table = Table("Velocity RMSE, m/s", *(f"{rate} Hz" for rate in scenes.RATES))
    for label, turn_rate in (("Straight", 0.0), ("Turning at 0.2 rad/s", 0.2)):
        table.row(
            label, *(scenes.velocity_error(rate, turn_rate, 20, options.device) for rate in scenes.RATES)
        )


OBJECT_SCORES = {
    "iou": "IoU",
    "velocity_rmse": "Velocity RMSE",
    "centre_nees": "Centre NEES",
    "coverage": "Band's coverage",
}
SCENE_SCORES = ("Recall", "Switches", "False movers a scan", "IoU", "Velocity RMSE")


def simulated_road(options):
    table = Table("Simulated lidar, no priors", *OBJECT_SCORES.values())
    for name in roads.DRIVES:
        runs = [roads.lidar_run(name, seed) for seed in (1, 2)]
        scores = [
            roads.lidar_scores(gm.tracking.ContourTracker.on_road(0.03**2), run, options.device)
            for run in runs
        ]
        table.row(name, *pd.DataFrame(scores).mean()[list(OBJECT_SCORES)])
    print()
    trackers = (gm.tracking.MultiTracker.on_road(0.03**2) for _ in SEEDS[:3])
    scores = [
        roads.street_scores(tracker, 3 + seed, device=options.device) for seed, tracker in enumerate(trackers)
    ]
    Table("", *SCENE_SCORES).row("Simulated street", *pd.DataFrame(scores).mean())


def radar(options):
    path = roads.radar_path() if options.data is None else kitti.radar_path(options.data)
    table = Table("Radar, 3 points a scan at 20 Hz", "Points from", "Velocity RMSE", "Velocity NEES", "IoU")
    kind = gm.tracking.ContourTracker
    for label, make, doppler in (
        ("on_road", kind.on_road, True),
        ("on_road, no Doppler", kind.on_road, False),
        ("Defaults", kind, True),
    ):
        for near_side in (True, False):
            scores = [
                roads.radar_scores(make(0.3**2), path, seed, doppler, near_side=near_side)
                for seed in SEEDS[:3]
            ]
            means = pd.DataFrame(scores).mean()[["velocity_rmse", "velocity_nees", "iou"]]
            table.row(label, "the near side" if near_side else "all sides", *means)


def lidar(options):
    table = Table("KITTI objects", "Priors", *OBJECT_SCORES.values(), "IoU in 3-D", "IoU of the smallest box")
    for priors in kitti.PRIORS:
        scores = pd.DataFrame(
            {
                name: kitti.object_scores(options.data, name, priors, 2, options.device)
                | {"volume": kitti.object_scores(options.data, name, priors, 3, options.device)["iou"]}
                | {"baseline": kitti.smallest_box_iou(options.data, name)}
                for names in kitti.HALVES.values()
                for name in names
            }
        ).T[[*OBJECT_SCORES, "volume", "baseline"]]
        for label, names in (*kitti.HALVES.items(), ("all 13", scores.index)):
            own = scores.loc[list(names)]
            table.row(label, priors, *own.mean().mask(own.columns == "centre_nees", own.median()))


def whole_scans(options):
    table = Table("KITTI scans", *SCENE_SCORES, "Mean ms", "Longest ms")
    for label, forward, backwards in (
        ("Forward view", True, False),
        ("The same, backwards in time", True, True),
        ("Whole sweeps", False, False),
    ):
        scores, times = kitti.scene_scores(options.data, forward, backwards, options.device)
        table.row(label, *scores.values(), 1e3 * times.mean(), 1e3 * times.max())


def _recorded_sweeps(folder):
    """Twenty sweeps of PandaSet's roof lidar with the ground, in voxels, within 50 m."""
    poses = pd.read_csv(folder / "panda002_sensor.csv")
    with np.load(folder / "panda002_raw_delta.npz") as file:
        frames, _, counts = file["index"].T
        clouds = np.split((file["xyz"].cumsum(1).T + 0.5) * 0.15, counts.cumsum()[:-1])
    places = poses.loc[frames, ["x", "y", "z"]].to_numpy() + np.array([0, 0, 1.85])
    return [(c[np.hypot(*(c - p)[:, :2].T) < 50], p) for c, p in zip(clouds, places, strict=True)]


def raw_sweeps(options):
    rng, hill = np.random.default_rng(0), roads.street.Hill(20, 0.08)
    moments = zip(*roads.street.traffic(0.1 * np.arange(20), rng), strict=True)
    runs = {
        "Simulated hill": [(roads.street.scan(*now, rng, 60, 1800, 64, hill)[0], now[0]) for now in moments]
    }
    if options.data is not None:
        runs["PandaSet"] = _recorded_sweeps(options.data)
    table = Table("Sweeps with the ground", "Points", "Mean ms", "Longest ms")
    for label, sweeps in runs.items():
        tracker, times = gm.tracking.MultiTracker.on_road(0.1**2), []
        for index, (points, place) in enumerate(sweeps):
            scan, sensor = torch.tensor(points, device=options.device), gm.tracking.Sensor(place, name="roof")
            times.append(seconds(partial(tracker.step, scan, time=index / 10, sensor=sensor), options.device))
        table.row(label, len(points), 1e3 * np.mean(times[1:]), 1e3 * max(times[1:]))


def endurance(options):
    """The simulated street again and again, so that all its objects keep leaving and entering."""
    rng, tracker = np.random.default_rng(0), gm.tracking.MultiTracker.on_road(0.03**2)
    sensors, bodies = roads.street.traffic(0.1 * np.arange(100), rng)
    scans = [
        torch.tensor(roads.street.scan(*now, rng)[0], device=options.device)
        for now in zip(sensors, bodies, strict=True)
    ]
    table = Table("Scans so far", "Mean CPU ms", "Resident MB", "Highest identity")
    for block in range(1, 6):
        steps = [partial(tracker.step, scans[k % 100], 0.1, sensor=sensors[k % 100]) for k in range(2000)]
        start = time.process_time()
        for step in steps:
            step()
        mean = (time.process_time() - start) / len(steps)
        table.row(2000 * block, 1e3 * mean, psutil.Process().memory_info().rss / 1e6, max(tracker.tracks))


SIMULATED = (speed, accuracy, volume, uncertainty, rates, simulated_road, radar, raw_sweeps, endurance)
RECORDED = (lidar, whole_scans)
PARTS = {part.__name__: part for part in SIMULATED + RECORDED}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--data", type=Path, help="the folder with the data files")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    print(f"{machine(options.device)}; torch {torch.__version__}")
    if not HAS_PEER:
        print("PyRecEst is not installed, so the peer is skipped. See --help.")
    for name in options.parts:
        print()
        if options.data is None and PARTS[name] in RECORDED:
            print(f"Pass --data for the part {name}.")
        else:
            PARTS[name](options)
