"""Calibrate a simulated magnetic sensor from its poses, with quaternions of either sign as input."""

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

TRAINING, HELD_OUT, NOISE = 300, 500, 0.05

rng = np.random.default_rng(0)
positions = rng.uniform(-0.5, 0.5, (TRAINING + HELD_OUT, 3))
orientations = Rotation.from_quat(rng.normal(size=(len(positions), 4)))
quaternions = orientations.as_quat() * rng.choice([-1, 1], (len(positions), 1))

# The sensor reads, along its own first axis, a field that bends across the room.
field = np.array([1.0, 0.0, -2.0]) + np.sin(positions[:, ::-1])
truth = torch.tensor(orientations.inv().apply(field)[:, 0])
readings = truth + torch.tensor(rng.normal(0, NOISE, len(truth)))


def report(label, x, kernel):
    model = gm.MetricGP(x[:TRAINING], readings[:TRAINING], ScaleKernel(kernel))
    gm.fit(model, progress=False)
    errors = model(x[TRAINING:]).mean - truth[TRAINING:]
    print(f"{label}: RMSE {errors.square().mean().sqrt():.3f}")


poses = gm.SpecialEuclidean(3, rotation_weight=1.0)  # a turn of one radian counts as one metre
x = poses.from_pose(positions, poses.rotations.from_quaternion(quaternions, scalar_first=False))
report("Poses on SE(3)", x, gm.ChordalKernel(poses, gm.Matern(2.5)))

euler = torch.tensor(np.hstack([positions, orientations.as_euler("xyz")]))
report("Positions and Euler angles", euler, MaternKernel(2.5, ard_num_dims=6))
