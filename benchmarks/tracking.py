"""The trackers on simulated objects, against PyRecEst, and on recorded lidar scans.

PyRecEst 2.4.2 is no dependency, and brings astropy with it. Install it in a folder of its own with
`pip install --target FOLDER pyrecest==2.4.2` and put that on PYTHONPATH. Without it, its columns are empty.
"""

import argparse
import importlib.util
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from harness import Table, machine, seconds

import gpytorch_metric as gm

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.tracking import kitti, scenes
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
    for order in (4, 6) if HAS_PEER else ():
        static = [
            [frame.points for frame in scenes.tumble(200, seed, moving=False, scans=3)] for seed in SEEDS
        ]
        peer = np.mean([step_ms(PeerSurface(order), run, device) for run in static])
        table.row(f"3-D, peer of order {order}", 200, ours, peer, peer / ours)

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
    table = Table("Volume IoU, 200 points", "Ours", "Peer of order 6")
    for moving in (True, False):
        runs = [scenes.tumble(200, seed, moving=moving) for seed in SEEDS]
        ours = np.mean([scenes.mean_iou(Ours(options.device, 3), run, 0.1) for run in runs])
        peer = (
            np.mean([scenes.mean_iou(PeerSurface(6), run[:20]) for run in runs])
            if HAS_PEER and not moving
            else ""
        )
        table.row("Moving and turning" if moving else "Static", ours, peer)


def uncertainty(options):
    table = Table(
        "100 runs", "Points", "Velocity NEES", "Band's coverage", "NEES, matched", "Coverage, matched"
    )
    for shape in options.shapes:
        for count in (20, 200):
            runs, cells = [scenes.manoeuvre(shape, count, seed) for seed in range(100)], []
            # Matched is the scenario's root mean square acceleration along one axis.
            for acceleration in (None, 0.05):
                tracker = gm.tracking.ContourTracker(NOISE, objects=100, acceleration=acceleration)
                cells += scenes.calibration(tracker, runs, options.device)
            table.row(shape, count, *cells)


def lidar(options):
    if options.data is None:
        print("Pass --data for the KITTI tracks.")
        return
    table = Table("Mean IoU", *kitti.TRACKS)
    for dim in (2, 3):
        for start in kitti.STARTS:
            scores = [kitti.mean_iou(options.data, name, dim, start, options.device) for name in kitti.TRACKS]
            table.row(f"{'From above' if dim == 2 else 'In 3-D'}, {start}", *scores)


PARTS = {part.__name__: part for part in (speed, accuracy, volume, uncertainty, lidar)}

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
        PARTS[name](options)
