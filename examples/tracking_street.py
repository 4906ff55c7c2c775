"""Track a street, simulated or from your own scans. Saves street.png and street.gif.

A CSV file has the columns time (s), x and y (m), in axes fixed to the ground, and may have frame and z.
Remove the points of the ground first.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import simulated_street as street

import gpytorch_metric as gm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("points", nargs="?", help="a CSV file of whole scans; without one, a street is simulated")
parser.add_argument("--sensor", help="a CSV file of the same form, with the sensor's position at each time")
parser.add_argument("--noise", type=float, default=0.1, help="the points' standard deviation, in m")
parser.add_argument("--scans", type=int, help="stop after so many; by default 100 are simulated")
parser.add_argument("--decimal", default=".", help="the decimal mark")
parser.add_argument("--encoding", default="utf-8-sig")
options = parser.parse_args()

if options.points is None:
    rng, times = np.random.default_rng(0), 0.1 * np.arange(options.scans or 100)
    sensors, bodies = street.traffic(times, rng)
    scans = [street.scan(sensor, now, rng)[0] for sensor, now in zip(sensors, bodies, strict=True)]
else:
    form = {"decimal": options.decimal, "encoding": options.encoding}
    try:
        times, scans = (part[: options.scans] for part in gm.tracking.read_scans(options.points, **form))
        route = options.sensor and gm.tracking.read_scans(options.sensor, **form)
    except (OSError, LookupError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    sensors = [route.scans[(route.times - time).abs().argmin()][0] if route else None for time in times]

tracker, frames = gm.tracking.MultiTracker.on_road(options.noise**2), []
for points, dt, sensor in zip(scans, np.diff(times, prepend=times[0]), sensors, strict=True):
    frames.append(tracker.step(points, dt, sensor=sensor).tracks)

print(f"{len(set().union(*frames))} objects in {len(scans)} scans. Moving at the end:")
for identity, estimate in frames[-1].items():
    if (speed := estimate.velocity.norm()) > 0.5:
        length, width = estimate.box().size
        print(f"{identity:4d}: {length:4.1f} x {width:.1f} m at {speed:4.1f} m/s")

_, (still, moving) = zip(*(plt.subplots(figsize=(11, 3.6), layout="constrained") for _ in "ab"), strict=True)
shown = len(scans) * 2 // 5
gm.plot.scene(frames[shown], scans[shown], ax=still)
still.set(
    title=f"Scan {shown + 1}: outlines with their 95% bands, and the next half second",
    xlabel="x, m",
    ylabel="y, m",
)
if options.points is None:
    for body in bodies[shown]:
        still.fill(*body.corners.T, color="0.88", zorder=0)
    still.plot(*sensors[shown][:2], "k^")
    still.set(xlim=sensors[shown][0] + np.array([-14, 44]), ylim=(-8.7, 8.7))
    moving.set(xlim=(-10, 80), ylim=(-14, 14))
still.figure.savefig("street.png", dpi=120)
gm.plot.animate_scene(frames, scans, ax=moving).save("street.gif", writer="pillow", dpi=80)
