"""The labelled objects and the whole scans of KITTI's tracking sequence 0, for tests and the benchmark."""

import time
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from scipy.signal import savgol_filter
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

from . import roads, scenes

#: Settings were chosen on the first half, on the van and the parked car, and on simulations.
HALVES = {
    "first half": ("car10", "car13", "car4", "car7", "cyclist1", "pedestrian2", "van8"),
    "second half": ("car11", "car14", "car5", "car9", "pedestrian12", "van3"),
}
PRIORS = ("no priors", "class size", "size and first heading")
CLASS_SIZES = {"car": (4.2, 1.8), "van": (4.8, 1.9), "cyclist": (1.8, 0.6), "pedestrian": (0.8, 0.6)}
NOISE = 0.01
# KITTI labels only what the camera sees: this far, and within this angle of the car's axis.
_RANGE, _HALF_VIEW = 38.0, 0.7


@cache
def _table(folder, name):
    return pd.read_csv(next(folder.glob(f"kitti0000_{name}.csv*")))


def _corners(label):
    half = np.sign(scenes.SHAPES["rectangle"]) * (label.length, label.width) / 2
    return half @ scenes.turned(label.yaw).T + (label.x, label.y)


def _velocities(labels):
    """The slope of a line through the 11 nearest labelled centres."""
    if len(labels) < 3:
        return np.full((len(labels), 2), np.nan)
    window = min(11, len(labels) - 1 + len(labels) % 2)
    return savgol_filter(labels[["x", "y"]].to_numpy(), window, 1, deriv=1, delta=0.1, axis=0)


def run(folder, name):
    """Each scan's points, the sensor's position, the label and the true velocity."""
    points, truth = _table(folder, f"{name}_points"), _table(folder, f"{name}_truth")
    sensors = _table(folder, "sensor").set_index("frame")[["x", "y", "z"]]
    xyz = points[["x", "y", "z"]].to_numpy()
    return [
        (xyz[points.frame == label.frame], sensors.loc[label.frame].to_numpy(), label, velocity)
        for label, velocity in zip(truth.itertuples(), _velocities(truth), strict=True)
    ]


def object_scores(folder, name, priors, dim=2, device="cpu", noise=NOISE):
    scans, rows = run(folder, name), []
    known = (CLASS_SIZES[name.removeprefix("parked_").rstrip("0123456789")], scans[0][2].yaw)
    kind = gm.tracking.ContourTracker if dim == 2 else gm.tracking.SurfaceTracker
    tracker = kind.on_road(noise, *known[: PRIORS.index(priors)])
    for points, sensor, label, velocity in scans:
        tracker.step(torch.tensor(points, device=device), 0.1, sensor=sensor)
        if dim == 2:
            rows.append(roads.judged(tracker, _corners(label), velocity))
            continue
        box = (label.x, label.y, label.z), Rotation.from_euler("z", label.yaw).as_matrix()
        sides = np.array([label.length, label.width, label.height])
        rows.append(scenes.volume_iou(lambda x: tracker.contains(x).cpu(), *box, sides, 2000))
    return roads.summary(rows) if dim == 2 else {"iou": np.mean(rows)}


def smallest_box_iou(folder, name):
    """The simplest baseline: the smallest box round each scan's points."""
    from shapely import MultiPoint

    boxes = [
        (MultiPoint(points[:, :2]).minimum_rotated_rectangle, label)
        for points, _, label, _ in run(folder, name)
    ]
    return np.mean(
        [scenes.area_iou(box.buffer(0.01).exterior.coords, _corners(label)) for box, label in boxes]
    )


def radar_path(folder):
    """The van's path at 20 Hz, as ``roads.radar_path`` gives one. The labels' jitter is smoothed out."""
    truth, sensors = _table(folder, "van_truth"), _table(folder, "sensor")
    columns = np.c_[truth[["x", "y"]], np.unwrap(truth.yaw), sensors[["x", "y"]]]
    steps = np.arange(len(columns))
    columns = np.stack([np.interp(np.arange(0, steps[-1], 0.5), steps, column) for column in columns.T], -1)
    columns = savgol_filter(columns, 31, 2, axis=0)
    rates, label = np.gradient(columns, 0.05, axis=0), next(truth.itertuples())
    return [
        (_corners(label._replace(x=now[0], y=now[1], yaw=now[2])), rate[:2], rate[2], now[3:], rate[3:])
        for now, rate in zip(columns, rates, strict=True)
    ]


def _bearing(points, sensor, rotation):
    local = (points[..., :2] - sensor[:2]) @ rotation[:2, :2]
    return np.abs(np.arctan2(local[..., 1], local[..., 0]))


def _in_view(sensor, rotation, centre):
    return _bearing(centre, sensor, rotation) < _HALF_VIEW and np.linalg.norm(centre - sensor[:2]) < _RANGE


@cache
def sweeps(folder, forward=True):
    """Each scan, within 50 degrees of the car's axis if ``forward``; and the sensor's pose."""
    with np.load(folder / "kitti0000_scans_delta.npz") as file:
        clouds = np.split((file["xyz"].cumsum(1).T + 0.5) * 0.15, file["counts"].cumsum()[:-1])
    path = _table(folder, "sensor")
    rotations = Rotation.from_quat(path[["qx", "qy", "qz", "qw"]].to_numpy(copy=True)).as_matrix()
    result = []
    for cloud, *pose in zip(clouds, path[["x", "y", "z"]].to_numpy(), rotations, strict=True):
        points = cloud @ pose[1].T + pose[0]
        result.append((points[_bearing(points, *pose) < np.radians(50)] if forward else points, *pose))
    return result


def scene_scores(folder, forward=True, backwards=False, device="cpu", noise=NOISE):
    """The scores of a ``MultiTracker``, and the seconds that each step took. The drive may run backwards."""
    labels, objects = _table(folder, "all_boxes"), [{} for _ in sweeps(folder, forward)]
    for name, own in labels.groupby("name"):
        for label, velocity in zip(own.itertuples(), _velocities(own) * (-1) ** backwards, strict=True):
            seen = _in_view(*sweeps(folder, forward)[label.frame][1:], np.array([label.x, label.y]))
            objects[label.frame][name] = (_corners(label), velocity, bool(seen and label.points >= 10))
    tracker, score, seconds = gm.tracking.MultiTracker.on_road(noise), roads.SceneScore(), []
    for (points, *pose), truth in list(zip(sweeps(folder, forward), objects, strict=True))[
        :: (-1) ** backwards
    ]:
        start = time.perf_counter()
        tracks = tracker.step(torch.tensor(points, device=device), 0.1, sensor=pose[0]).tracks
        seconds.append(time.perf_counter() - start)
        score.add(tracks, truth, partial(_in_view, *pose))
    return score.result(), np.array(seconds)
