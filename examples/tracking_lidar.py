"""Track one road user from above, from a CSV of its lidar points. Saves lidar_track.png.

The file has the columns time (s), x and y (m), in axes fixed to the ground, and may have frame and z.
"""

import argparse

import matplotlib.pyplot as plt

import gpytorch_metric as gm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("points", help="the CSV file")
parser.add_argument("--sensor", help="a CSV file of the same form, with the sensor's position at each time")
parser.add_argument("--noise", type=float, default=0.1, help="the points' standard deviation, in m")
parser.add_argument("--decimal", default=".", help="the decimal mark")
parser.add_argument("--encoding", default="utf-8-sig")
options = parser.parse_args()
form = {"decimal": options.decimal, "encoding": options.encoding}
try:
    recording = gm.tracking.read_scans(options.points, **form)
    route = options.sensor and gm.tracking.read_scans(options.sensor, **form)
except (OSError, LookupError, ValueError) as error:
    parser.exit(1, f"{error}\n")

tracker, scans, estimates = gm.tracking.ContourTracker.on_road(options.noise**2), recording.scans, []
for points, time, dt in zip(scans, recording.times, recording.dt, strict=True):
    sensor = route.scans[(route.times - time).abs().argmin()][0] if route else None
    if tracker.step(points, dt, sensor=sensor).started:
        estimates.append(tracker.estimate)

scans = scans[-len(estimates) :]
length, width = tracker.box().size.tolist()
print(f"{len(scans)} scans, {sum(map(len, scans))} points, {recording.dt.sum():.1f} s")
print(f"At the end: {length:.2f} x {width:.2f} m, at {tracker.velocity.norm():.2f} m/s")

_, (whole, last) = plt.subplots(1, 2, figsize=(13, 4), width_ratios=(3, 1), layout="constrained")
gm.plot.track(estimates, scans, every=max(len(scans) // 10, 1), ax=whole).set(xlabel="x, m", ylabel="y, m")
gm.plot.contour(tracker, scans[-1], ax=last).set_title("The last scan")
plt.savefig("lidar_track.png", dpi=120)
