"""Learn a tumbling body's orientation over time, from noisy quaternions of either sign."""

import numpy as np
from gpytorch.kernels import ScaleKernel
from scipy.spatial.transform import Rotation, Slerp

import gpytorch_metric as gm

rng = np.random.default_rng(0)
NOISE, RANDOM_WALK = np.radians(3), rng.normal(0, 0.005, (3000, 3)).cumsum(0)


def tumbling(time):
    shaking = RANDOM_WALK[(100 * time).astype(int)]
    return Rotation.from_euler("zyx", np.stack((0.8 * time, np.sin(time), 0.3 * time), -1) + shaking)


time = np.sort(rng.uniform(0, 30, 200))
readings = tumbling(time) * Rotation.from_rotvec(rng.normal(0, NOISE, (200, 3)))
quaternions = readings.as_quat() * rng.choice([-1, 1], (200, 1))

rotations = gm.SpecialOrthogonal(3)
points = rotations.from_quaternion(quaternions, scalar_first=False)
# A smooth motion, and the shaking that a real one has on top of it.
smooth, rough = (ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(nu))) for nu in (2.5, 0.5))
model = gm.ManifoldValuedGP(time, points, smooth + rough, rotations)
print(gm.fit(model, progress=False))

between = np.linspace(time[0], time[-1], 1000)
truth, prediction = rotations.from_matrix(tumbling(between).as_matrix()), model(between)
slerp = rotations.from_matrix(Slerp(time, readings)(between).as_matrix())
for label, guess in (("The GP", prediction.mean), ("Slerp", slerp)):
    print(f"{label}: RMSE {rotations.distance(guess, truth).square().mean().sqrt().rad2deg():.2f} degrees")
coverage = prediction.contains(truth, level=0.95).double().mean()
print(f"The 95% regions hold {coverage:.0%} of the true orientations")
