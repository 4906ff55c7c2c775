"""Track a street, simulated or from your own scans. Saves street.png and street.gif.

The simulation has a hill, a lorry, and two lidars whose sweeps hold the ground and arrive out of order.
A CSV file has the columns time (s), x and y (m), in axes fixed to the ground, and may have frame and z.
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
    rng, times, hill = np.random.default_rng(0), 0.1 * np.arange(options.scans or 100), street.Hill(42, 0.08)
    # The forward lidar fires half way between the roof's sweeps.
    moments = np.sort(np.r_[times, times[1:] - 0.05])
    places, bodies = street.traffic(moments, rng)
    lorry = street.drive("lorry", 84 + 3.5j, np.pi, 9, 0, moments, rng)
    bodies = [(*others, body) for others, body in zip(bodies, lorry, strict=True)]
    roof = [gm.tracking.Sensor(place, max_range=40, name="roof") for place in places]
    ahead = [gm.tracking.Sensor(place, 0.0, 1.0, 60, name="forward") for place in places - [0, 0, 0.5]]

    def sweep(sensor, now, bearings):
        view = {"hill": hill, "field_of_view": sensor.field_of_view}
        return street.scan(sensor.position.numpy(), now, rng, sensor.max_range, bearings, 32, **view)[0]

    late = [(sweep(ahead[k], bodies[k], 1800), moments[k], ahead[k]) for k in range(1, len(moments), 2)]
    sensors, bodies = roof[::2], bodies[::2]
    scans = [sweep(sensor, now, 900) for sensor, now in zip(sensors, bodies, strict=True)]
else:
    form = {"decimal": options.decimal, "encoding": options.encoding}
    try:
        times, scans = (part[: options.scans] for part in gm.tracking.read_scans(options.points, **form))
        route = options.sensor and gm.tracking.read_scans(options.sensor, **form)
    except (OSError, LookupError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    sensors = [route.scans[(route.times - time).abs().argmin()][0] if route else None for time in times]
    late = []

tracker, frames = gm.tracking.MultiTracker.on_road(options.noise**2), []
for index, (points, time, sensor) in enumerate(zip(scans, times, sensors, strict=True)):
    tracker.step(points, time=time, sensor=sensor)
    if late and index:
        points, time, sensor = late[index - 1]
        tracker.step(points, time=time, sensor=sensor)
    frames.append(tracker.tracks)

print(f"{len(set().union(*frames))} objects in {len(scans)} scans. Moving at the end:")
for identity, estimate in frames[-1].items():
    if (speed := estimate.velocity.norm()) > 0.5:
        length, width = estimate.box().size
        print(f"{identity:4d}: {estimate.category.name}, {length:4.1f} x {width:.1f} m at {speed:4.1f} m/s")

_, (still, moving) = zip(*(plt.subplots(figsize=(11, 3.6), layout="constrained") for _ in "ab"), strict=True)
shown = len(scans) * 7 // 10
still.plot(*np.asarray(scans[shown])[:, :2].T, ".", color="0.7", markersize=0.6)
gm.plot.scene(frames[shown], ax=still)
still.set(
    title=f"Scan {shown + 1}: outlines with their 95% bands, and the next half second",
    xlabel="x, m",
    ylabel="y, m",
)
if options.points is None:
    for body in bodies[shown]:
        still.fill(*body.corners.T, color="0.88", zorder=0)
    still.plot(*sensors[shown].position[:2], "k^")
    still.set(xlim=sensors[shown].position[0].item() + np.array([-14, 44]), ylim=(-8.7, 8.7))
    still.axvline(hill.foot, color="0.3", linestyle=":", linewidth=0.8)
    still.text(hill.foot + 0.3, -8.2, "a hill of 8% from here", fontsize=8)
    moving.set(xlim=(-10, 80), ylim=(-14, 14))
still.figure.savefig("street.png", dpi=120)
gm.plot.animate_scene(frames, scans, ax=moving).save("street.gif", writer="pillow", dpi=80)
