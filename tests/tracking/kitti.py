"""The van and the parked car of KITTI's tracking sequence 0, for a test and the benchmark."""

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

from . import scenes

TRACKS = ("van", "parked_car")
#: The last takes the size of a typical car, and nothing from the labels.
STARTS = (
    "from the first box",
    "from the first pose only",
    "self-started",
    "self-started with a car template",
)
TYPICAL_CAR = (4.2, 1.8, 1.6)
NOISE = 0.01
VEHICLE = {"symmetry": "mirror", "interior": 0.5, "motion": "nose"}


def mean_iou(folder, name, dim, start, device="cpu", **changes):
    """Over all scans."""
    recording = gm.tracking.read_scans(folder / f"kitti0000_{name}_points.csv")
    truth = pd.read_csv(folder / f"kitti0000_{name}_truth.csv", index_col="frame")
    sensors = pd.read_csv(folder / "kitti0000_sensor.csv", index_col="frame").loc[
        truth.index, ["x", "y", "z"]
    ]
    centres, sides = truth[["x", "y", "z"]].to_numpy(), truth[["length", "width", "height"]].to_numpy()[0]
    rotations = Rotation.from_euler("z", truth[["yaw"]].to_numpy(copy=True)).as_matrix()
    pose = {"position": centres[0, :dim], "orientation": truth.yaw.iloc[0] if dim == 2 else rotations[0]}
    known = (
        {**pose, "template": gm.tracking.box(*sides[:dim])},
        pose,
        {},
        {"template": gm.tracking.box(*TYPICAL_CAR[:dim])},
    )
    kind = gm.tracking.ContourTracker if dim == 2 else gm.tracking.SurfaceTracker
    tracker = kind(**{"noise": NOISE, **VEHICLE, **known[STARTS.index(start)], **changes})
    scores = []
    for points, dt, sensor, centre, rotation in zip(
        recording.scans, recording.dt, sensors.to_numpy(), centres, rotations, strict=True
    ):
        tracker.step(points[:, :dim].to(device), dt, sensor=sensor[:dim])
        if dim == 2:
            corners = np.sign(scenes.SHAPES["rectangle"]) * sides[:2] / 2 @ rotation[:2, :2].T + centre[:2]
            scores.append(scenes.area_iou(tracker.outline(180).cpu(), corners))
        else:
            scores.append(
                scenes.volume_iou(lambda x: tracker.contains(x).cpu(), centre, rotation, sides, 4000)
            )
    return float(np.mean(scores))
