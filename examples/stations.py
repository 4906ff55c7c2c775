"""Fill the gaps of a table of stations by times, and forecast it. Without a table, one is simulated.

python examples/stations.py readings.csv --value celsius --time date --ahead 12
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from gpytorch.kernels import LinearKernel, ScaleKernel

import gpytorch_metric as gm

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("table", type=Path, nargs="?", help="a CSV file with a row for each reading")
parser.add_argument("--value", default="value", help="the column to fill and forecast")
parser.add_argument("--lat", default="lat", help="the column of latitudes, in degrees")
parser.add_argument("--lon", default="lon", help="the column of longitudes, in degrees")
parser.add_argument("--time", default="time", help="the column of ISO dates or times")
parser.add_argument("--period", type=float, default=365.25, help="the length of the seasonal cycle, in days")
parser.add_argument("--ahead", type=int, default=12, help="how many steps to forecast")
parser.add_argument("--output", type=Path, default="stations_filled.csv")
parser.add_argument("--picture", type=Path, default="stations.png")
options = parser.parse_args()
earth = gm.Sphere(2, radius=6371.0)


def simulated(stations=30, months=96):
    """Each station has its own level and seasons, and is out for a year. All share the weather."""
    rng = np.random.default_rng(0)
    lat, lon = rng.uniform(37, 41, stations), rng.uniform(-109, -102, stations)
    degrees, steps = np.hypot(lat - lat[:, None], lon - lon[:, None]), np.arange(months)
    near, wide = (np.linalg.cholesky(np.exp(-degrees / reach)) for reach in (1, 10))
    lasting = np.linalg.cholesky(np.exp(-abs(steps - steps[:, None]) / 2))
    level, swing = near @ rng.normal(size=(2, stations, 1))
    values = 15 + 2 * level - (12 + swing) * np.cos(steps * np.pi / 6)
    values += 2 * wide @ rng.normal(size=values.shape) @ lasting.T + 0.3 * rng.normal(size=values.shape)
    values[abs(steps - rng.integers(6, months - 6, (stations, 1)) + 0.5) < 6] = np.nan
    dates = np.tile(pd.date_range("2010-01", periods=months, freq="MS"), stations)
    return pd.DataFrame(
        {"lat": lat.repeat(months), "lon": lon.repeat(months), "time": dates, "value": values.ravel()}
    )


def points(rows):
    """The place in columns 0 to 2, the day in column 3, and the season's sine and cosine."""
    days = (rows.time - pd.Timestamp("2000")) / pd.Timedelta(days=1)
    angles = 2 * np.pi * days / options.period
    return np.column_stack(
        (earth.from_latlon(lat=rows.lat, lon=rows.lon), days, np.sin(angles), np.cos(angles))
    )


def place():
    return gm.ChordalKernel(earth, gm.Exponential(), active_dims=[0, 1, 2])


try:
    names = {options.lat: "lat", options.lon: "lon", options.time: "time", options.value: "value"}
    table = (
        pd.read_csv(options.table, usecols=list(names)).rename(columns=names)
        if options.table
        else simulated()
    )
    table["time"] = pd.to_datetime(table.time, format="ISO8601", utc=True).dt.tz_localize(None)
    readings = table.dropna()

    # A station's level, its seasons, and weather that is shared and passes.
    weather = place() * gm.ChordalKernel(gm.Euclidean(1), gm.Exponential(), active_dims=[3])
    kernel = ScaleKernel(place()) + place() * LinearKernel(active_dims=[4, 5]) + ScaleKernel(weather)
    model = gm.MetricGP(points(readings), readings.value.to_numpy(), kernel, mean=gm.Trend([4, 5]))
    result = gm.fit(model)
except (OSError, ValueError, MemoryError) as error:
    parser.error(f"{options.table}: {error}")
scores = model.leave_one_out()
print(f"{result}\nThe {result.solver} solver took {len(readings):,} readings. Ranges are in km and days.")
print(f"Each reading from all others: RMSE {scores.rmse:.3g}, 95% intervals cover {scores.coverage:.1%}")

times = pd.DatetimeIndex(table.time.dropna().unique()).sort_values()
step = times.diff().median()
if pd.isna(step):
    parser.error(f"{options.table}: all readings have one time. Use examples/kriging.py to map them.")
step = pd.DateOffset(months=1) if 28 <= step.days <= 31 else step
times = times.append(pd.date_range(times[-1], periods=options.ahead + 1, freq=step)[1:])
filled = readings[["lat", "lon"]].drop_duplicates().merge(times.to_frame(name="time"), how="cross")
prediction = model.likelihood(model(points(filled)))
filled["mean"], filled["stddev"] = prediction.mean.detach(), prediction.stddev.detach()
filled = filled.merge(readings, how="left")
filled.to_csv(options.output, index=False)

figure, axes = plt.subplots(3, figsize=(10, 7), sharex=True, layout="constrained")
for ax, ((lat, lon), station) in zip(axes, filled.groupby(["lat", "lon"]), strict=False):
    bounds = (station["mean"] + 1.96 * sign * station.stddev for sign in (-1, 1))
    ax.fill_between(station.time, *bounds, alpha=0.3, linewidth=0, label="95% interval")
    ax.plot(station.time, station["mean"], linewidth=1, label="filled and forecast")
    ax.plot(station.time, station.value, "k.", markersize=4, label="readings")
    ax.set_title(f"Station at latitude {lat:.2f}, longitude {lon:.2f}", loc="left")
    ax.set_ylabel(options.value, parse_math=False)
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
figure.savefig(options.picture, dpi=110)
print(f"Saved {options.output} and {options.picture}")
