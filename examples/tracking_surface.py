"""Track a tumbling box of unknown shape. Saves surface_track.png."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

rng = np.random.default_rng(0)
sides, velocity, spin = np.array([4, 2, 1.5]), np.array([2, 0.5, 0.2]), np.array([0.3, 0.2, 0.5])
tracker = gm.tracking.SurfaceTracker(noise=0.05**2, acceleration=0.2, angular_acceleration=0.1)
figure = plt.figure(figsize=(13, 3.6), layout="constrained")
shown = [0, 4, 14, 59]

for scan in range(60):
    body = rng.uniform(-0.5, 0.5, (200, 3))
    body[range(200), rng.choice(3, 200, p=1 / sides / sum(1 / sides))] = rng.choice([-0.5, 0.5], 200)
    time = 0.1 * scan
    points = Rotation.from_rotvec(spin * time).apply(body * sides) + velocity * time
    points += rng.normal(0, 0.05, points.shape)
    tracker.step(points, dt=0.1)
    if scan in shown:
        ax = figure.add_subplot(1, len(shown), shown.index(scan) + 1, projection="3d")
        gm.plot.surface(tracker, points, ax=ax).set_title(f"Scan {scan + 1}")
        ax.locator_params(nbins=3)

print("velocity", tracker.velocity.numpy().round(2), "truth", velocity)
print("angular velocity", (tracker.rotation @ tracker.angular_velocity).numpy().round(2), "truth", spin)
figure.savefig("surface_track.png", dpi=120)
