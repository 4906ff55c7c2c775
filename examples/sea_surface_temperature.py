"""Map the sea-surface temperature of the globe from scattered cells, then stream in more of them.

The field is HadISST (Met Office Hadley Centre), as shipped inside the cartopy package.
"""

import time
from importlib.metadata import distribution

import matplotlib.pyplot as plt
import numpy as np
import torch
from gpytorch.kernels import ScaleKernel
from scipy.io import netcdf_file

import gpytorch_metric as gm

FITTED, STREAMED, HELD_OUT = 1500, 1000, 5000
PICTURE = "sea_surface_temperature.png"


def read_field():
    """Latitudes, longitudes and degrees Celsius on a 1-degree grid, with NaN on land and under ice."""
    path = distribution("cartopy").locate_file("cartopy/data/netcdf/HadISST1_SST_update.nc")
    with netcdf_file(path, mmap=False) as file:
        lat, lon, field = (file.variables[name][:].astype(float) for name in ("lat", "lon", "sst"))
    return lat, lon, np.where(np.abs(field[0]) < 100, field[0], np.nan)


def report(label, model, x, y):
    predicted = model.likelihood(model(x))
    errors = predicted.mean - y
    coverage = (errors.abs() < 1.96 * predicted.stddev).double().mean()
    print(f"{label}: held-out RMSE {errors.square().mean().sqrt():.3f} C, 95% coverage {coverage:.1%}")


def draw(lat, lon, ocean, posterior):
    figure, axes = plt.subplots(2, figsize=(9, 8), layout="constrained")
    panels = [
        ("Posterior mean", posterior.mean, "RdYlBu_r"),
        ("Standard deviation", posterior.stddev, "viridis"),
    ]
    for axis, (title, values, colours) in zip(axes, panels, strict=True):
        grid = np.full(ocean.shape, np.nan)
        grid[ocean] = values.numpy()
        top = np.nanpercentile(grid, 99.5)
        gm.plot.sphere_map(grid, ax=axis, lat=lat, lon=lon, title=title, label="°C", cmap=colours, vmax=top)
    figure.suptitle(f"Sea-surface temperature from {FITTED + STREAMED:,} of {ocean.sum():,} ocean cells")
    figure.savefig(PICTURE, dpi=110)


def main():
    lat, lon, field = read_field()
    ocean = np.isfinite(field)
    earth = gm.Sphere(2, radius=6371.0)
    x, y = earth.from_latlon(lat=lat[:, None], lon=lon[None, :])[ocean], torch.tensor(field[ocean])

    # Cells shrink towards the poles, so they are drawn by area.
    area = x[:, :2].norm(dim=-1)
    drawn = torch.multinomial(area, FITTED + STREAMED + HELD_OUT, generator=torch.Generator().manual_seed(0))
    fitted, streamed, held_out = drawn.split([FITTED, STREAMED, HELD_OUT])

    kernel = ScaleKernel(gm.ChordalKernel(earth, gm.Matern(1.5)))
    model = gm.MetricGP(x[fitted], y[fitted], kernel)
    result = gm.fit(model)
    print(f"Fit {result.message}: lengthscale {kernel.base_kernel.lengthscale.item():,.0f} km")

    with torch.no_grad():
        report(f"{FITTED:,} cells", model, x[held_out], y[held_out])
        start = time.perf_counter()
        for cell in streamed:
            model.observe(x[cell], y[cell])
        milliseconds = (time.perf_counter() - start) / STREAMED * 1e3
        print(f"Streamed {STREAMED:,} more at {milliseconds:.2f} ms per update")
        report(f"{FITTED + STREAMED:,} cells", model, x[held_out], y[held_out])
        draw(lat, lon, ocean, model(x))
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
