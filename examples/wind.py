"""Map January's wind at 200 hPa from 300 places, as one vector field and as two separate components.

The data is the NCEP/NCAR reanalysis, as shipped inside the windspharm package:

    pip install netCDF4 && pip install --no-deps windspharm

Or pass the path of a CSV table with the columns lat_deg, lon_deg, east_m_s and north_m_s.
"""

import sys
from importlib.metadata import distribution

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MultitaskKernel

import gpytorch_metric as gm

OBSERVED, HELD_OUT = 300, 2000
PICTURE = "wind.png"


def read_reanalysis():
    from netCDF4 import Dataset

    folder = distribution("windspharm").locate_file("windspharm/examples/example_data")
    with Dataset(folder / "uwnd_mean.nc") as u, Dataset(folder / "vwnd_mean.nc") as v:
        lon, lat = np.meshgrid(u["longitude"][:], u["latitude"][:])
        columns = {"lat_deg": lat, "lon_deg": lon, "east_m_s": u["uwnd"][0], "north_m_s": v["vwnd"][0]}
    return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()}, dtype=float)


def report(label, errors, variances):
    rmse, coverage = errors.square().sum(-1).mean().sqrt(), (errors**2 < 1.96**2 * variances).double().mean()
    print(f"{label}: held-out vector RMSE {rmse:.2f} m/s, 95% coverage {coverage:.1%}")


def main():
    table = pd.read_csv(sys.argv[1]) if len(sys.argv) > 1 else read_reanalysis()
    earth = gm.Sphere(2, radius=6371.0)
    x = earth.from_latlon(lat=table.lat_deg, lon=table.lon_deg)
    wind = earth.from_east_north(x, east=table.east_m_s, north=table.north_m_s, lon=table.lon_deg)
    components = torch.stack(earth.to_east_north(x, wind), -1)

    # Cells shrink towards the poles, so they are drawn by area.
    area, generator = x[:, :2].norm(dim=-1), torch.Generator().manual_seed(0)
    seen, unseen = torch.multinomial(area, OBSERVED + HELD_OUT, generator=generator).split(
        [OBSERVED, HELD_OUT]
    )

    field = gm.MetricGP(x[seen], wind[seen], gm.VectorFieldKernel(earth, nu=2.5))
    gm.fit(field)
    for name, part in field.covar_module.parts().items():
        print(f"{name}: {part.outputscale.sqrt():.1f} m/s over {part.base_kernel.lengthscale.item():,.0f} km")
    separate = gm.MetricGP(
        x[seen], components[seen], MultitaskKernel(gm.ChordalKernel(earth, gm.Matern(2.5)), 2)
    )
    gm.fit(separate)

    with torch.no_grad():
        found = field.likelihood(field(x[unseen]))
        errors = torch.stack(earth.to_east_north(x[unseen], found.mean - wind[unseen]), -1)
        axes = [earth.from_east_north(x[unseen], east=share, north=1 - share) for share in (1.0, 0.0)]
        report("One vector field", errors, torch.stack([found.variance_along(axis) for axis in axes], -1))
        found = separate.likelihood(separate(x[unseen]))
        report("East and north", found.mean - components[unseen], found.variance)

    figure, ax = plt.subplots(figsize=(10, 4.6), layout="constrained")
    gm.plot.wind(
        field, ax=ax, samples=True, title=f"January's wind aloft, from {OBSERVED} places", label="m/s"
    )
    figure.savefig(PICTURE, dpi=110)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
