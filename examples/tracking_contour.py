"""Track a manoeuvring cross through clutter. Saves contour_track.png and contour_track.gif."""

import matplotlib.pyplot as plt
import numpy as np

import gpytorch_metric as gm

rng = np.random.default_rng(0)
half = np.array([(2.5, -0.6), (2.5, 0.6), (0.6, 0.6), (0.6, 2), (-0.6, 2), (-0.6, 0.6)]) @ [1, 1j]
corners = np.r_[half, -half, half[0]]
lengths = np.r_[0, np.abs(np.diff(corners)).cumsum()]
heading = np.exp(1j * np.cumsum(np.repeat([0, 0.1, 0, -0.1], [12, 12, 6, 12])))
path = np.cumsum(heading)

tracker = gm.tracking.ContourTracker(noise=0.1**2, history=True)
scans, filtered = [], []
for position, turn in zip(path, heading, strict=True):
    body = np.interp(rng.uniform(0, lengths[-1], 20), lengths, corners) + rng.normal(0, 0.1, (20, 2)) @ [
        1,
        1j,
    ]
    points = position + turn * np.r_[body, rng.uniform(-5, 5, (4, 2)) @ [1, 1j]]
    scans.append(np.c_[points.real, points.imag])
    filtered.append(tracker.step(scans[-1], dt=1.0).estimate)

figure, axes = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained", sharey=True)
for ax, title, estimates in zip(
    axes, ("As the scans arrive", "Smoothed"), (filtered, tracker.smooth()), strict=True
):
    gm.plot.track(estimates, scans, every=8, ax=ax).set(title=f"{title}, with the 95% band", xlabel="x, m")
    for truth in (path[:, None] + heading[:, None] * corners)[::-8]:
        ax.plot(truth.real, truth.imag, color="C3", linewidth=0.6)
    error = np.array([estimate.centroid.numpy() for estimate in estimates]) @ [1, 1j] - path
    print(f"{title}: the centroid is off by {np.sqrt(np.mean(np.abs(error) ** 2)):.2f} m")
axes[0].set_ylabel("y, m (the truth is red)")
figure.savefig("contour_track.png", dpi=120)
gm.plot.animate_track(filtered, scans, interval=150).save("contour_track.gif", writer="pillow", dpi=80)
