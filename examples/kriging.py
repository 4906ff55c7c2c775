"""Krige a table of measurements on the globe: variogram, trend, estimates, blocked validation and a map.

python examples/kriging.py readings.csv --value celsius --lat latitude --lon longitude
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("table", type=Path, help="a CSV file whose first line names the columns")
parser.add_argument("--value", required=True, help="the column to map")
parser.add_argument("--lat", default="lat", help="the column of latitudes, in degrees")
parser.add_argument("--lon", default="lon", help="the column of longitudes, in degrees")
parser.add_argument("--error", help="a column of reported standard errors")
parser.add_argument("--separator", default=",", help="what stands between the columns")
parser.add_argument("--decimal", default=".", help="the decimal mark")
parser.add_argument("--points", type=int, default=2000, help="the most rows to use, drawn at random")
parser.add_argument("--picture", type=Path, default="kriging.png")
options = parser.parse_args()

names = [name for name in (options.lat, options.lon, options.value, options.error) if name]
try:
    style = {"sep": options.separator, "decimal": options.decimal, "skipinitialspace": True}
    table = pd.read_csv(options.table, usecols=names, dtype=float, **style).dropna()
    table = table.sample(min(options.points, len(table)), random_state=0)
    earth = gm.Sphere(2, radius=6371.0)
    x = earth.from_latlon(lat=table[options.lat], lon=table[options.lon])

    # A quadratic trend in latitude, and a Matern field whose smoothness and anisotropy are learned.
    trend = gm.Trend(lambda x: torch.stack([earth.to_latlon(x)[0] ** power for power in (1, 2)], -1))
    kernel = ScaleKernel(gm.ChordalKernel(earth, gm.Matern(1.5), learn_nu=True, learn_anisotropy=True))
    noise = gm.KnownNoise(table[options.error] ** 2) if options.error else None
    model = gm.MetricGP(x, table[options.value], kernel, mean=trend, noise=noise)
    print(gm.fit(model), "\nThe covariates are latitude and its square; the lengthscale is in km, east-west.")
except (OSError, ValueError, MemoryError) as error:
    parser.error(f"{options.table}: {error}")

# Longitudes about the middle of the data, so that a region across the date line stays in one piece.
lat, lon = (degrees.numpy() for degrees in earth.to_latlon(x))
if np.ptp(lon % 360) < np.ptp(lon) - 90:
    lon = lon % 360

# Near neighbours flatter a model. Leaving out whole blocks shows how it does across gaps.
side = max(np.ptp(lat), np.ptp(lon)) / 18
blocks = np.unique(np.stack([lat, lon], 1) // side, axis=0, return_inverse=True)[1].ravel()
print(f"\n{len(table):,} rows, with a standard deviation of {table[options.value].std():.3g}")
for name, groups in (("single points", None), (f"blocks of {side:.2g} degrees", blocks)):
    scores = model.leave_one_out(groups)
    print(
        f"Leaving out {name}: RMSE {scores.rmse:.3g}, CRPS {scores.crps:.3g}, coverage {scores.coverage:.1%}"
    )

figure, axes = plt.subplot_mosaic("vm;vs", figsize=(12, 6.5), width_ratios=(2, 3), layout="constrained")
gm.plot.variogram(model, ax=axes["v"], title="Residuals of the trend").set_xlabel("distance, km")
grid = {"lat": np.linspace(lat.min(), lat.max(), 70), "lon": np.linspace(lon.min(), lon.max(), 140)}
gm.plot.sphere_map(model, ax=axes["m"], title="Mean", label=options.value, **grid)
gm.plot.sphere_map(
    model, "stddev", ax=axes["s"], title="Standard deviation", samples=True, cmap="magma", **grid
)
figure.savefig(options.picture, dpi=120)
print(f"Saved {options.picture}")
