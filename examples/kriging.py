"""Krige a table of measurements on the globe: variogram, trend, estimates, blocked validation and a map.

It fits a stationary field, and one whose deviation, lengthscale and noise may vary from place to place.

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
    models = {}
    for name, scaled in (("Stationary", ScaleKernel), ("Varying", gm.NonstationaryKernel)):
        kernel = scaled(gm.ChordalKernel(earth, gm.Matern(1.5), learn_nu=True, learn_anisotropy=True))
        noise = gm.VaryingNoise() if name == "Varying" else None
        noise = gm.KnownNoise(table[options.error] ** 2) if options.error else noise
        models[name] = gm.MetricGP(x, table[options.value], kernel, mean=trend, noise=noise)
        print(f"{name}:\n{gm.fit(models[name])}\n")
    print("The covariates are latitude and its square; the lengthscale is in km, east-west.")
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
for left_out, groups in (("single points", None), (f"blocks of {side:.2g} degrees", blocks)):
    print(f"Leaving out {left_out}:")
    for name, model in models.items():
        scores = model.leave_one_out(groups)
        print(f"  {name:<10}  RMSE {scores.rmse:.3g}, CRPS {scores.crps:.3g}, coverage {scores.coverage:.1%}")

figure, axes = plt.subplot_mosaic("vms;fMS", figsize=(16, 7), layout="constrained")
gm.plot.variogram(models["Stationary"], ax=axes["v"], title="Residuals of the trend").set_xlabel(
    "distance, km"
)
# A larger deviation and a shorter lengthscale look alike, and the fit may take either.
kernel = models["Varying"].covar_module
fields = {"deviation": kernel.deviation(x), "lengthscale": kernel.lengthscale_at(x)}
if not options.error:
    fields["noise"] = models["Varying"].likelihood.noise_at(x).sqrt()
shown = max(fields, key=lambda name: fields[name].log().std().item())
gm.plot.field(models["Varying"], shown, ax=axes["f"], title=f"Varying: the learned {shown}")
grid = {"lat": np.linspace(lat.min(), lat.max(), 70), "lon": np.linspace(lon.min(), lon.max(), 140)}
places = earth.from_latlon(lat=grid["lat"][:, None], lon=grid["lon"][None, :])
with torch.no_grad():
    maps = {name: model(places) for name, model in models.items()}
    for keys, quantity, title, colours in (
        ("mM", "mean", "mean", "viridis"),
        ("sS", "stddev", "standard deviation", "magma"),
    ):
        values = {name: getattr(prediction, quantity) for name, prediction in maps.items()}
        # Both models share a scale.
        low, high = np.quantile(torch.stack(list(values.values())), [0.01, 0.99])
        for key, name in zip(keys, models, strict=True):
            style = {"title": f"{name}: {title}", "label": options.value, "cmap": colours}
            gm.plot.sphere_map(values[name], ax=axes[key], vmin=low, vmax=high, **style, **grid)
figure.savefig(options.picture, dpi=120)
print(f"Saved {options.picture}")
