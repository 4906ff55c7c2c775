"""Fixed against learned smoothness, and anisotropy, on the reference data: errors on rows that were held out.

The even rows of each file are for choosing defaults, and the odd ones for reporting.
"""

import time
import warnings

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel
from harness import Table, arguments

import gpytorch_metric as gm

EARTH, TEST_POINTS = gm.Sphere(2, radius=6371.0), 2000
KERNELS = {
    "1/2": (0.5, {}),
    "3/2": (1.5, {}),
    "5/2": (2.5, {}),
    "learned": (1.5, {"learn_nu": True}),
    "learned, anisotropic": (1.5, {"learn_nu": True, "learn_anisotropy": True}),
}


def on_earth(rows):
    return EARTH, EARTH.from_latlon(lat=rows.lat_deg, lon=rows.lon_deg)


def rotations(rows):
    space = gm.SpecialOrthogonal(3)
    return space, space.from_quaternion(rows[["qw", "qx", "qy", "qz"]], scalar_first=True)


def wind_and_hour(rows):
    return gm.Torus(2, period=(360, 24)), torch.tensor(rows[["wind_dir_deg", "hour_of_day"]].to_numpy(float))


def spectra(rows):
    return gm.Functions(range(100), derivative=1), torch.tensor(rows.filter(like="absorbance").to_numpy())


DATA = {
    "Argo": ("sphere_argo2016.csv.gz", "temp100dbar_degC", on_earth),
    "ETOPO": ("sphere_etopo20.csv.gz", "elevation_m", on_earth),
    "MODIS": ("sphere_heaton_modis.csv.gz", "temp_degC", on_earth),
    "AIRS": ("sphere_airs_co2.csv.gz", "co2_ppm", on_earth),
    "wind": ("sphere_ncep_wind200.csv.gz", "east_m_s", on_earth),
    "BROAD": ("so3_broad21_magnetometer.csv", "mag_x_uT", rotations),
    "NOx": ("circle_marylebone_nox.csv.gz", "nox_ppb", wind_and_hour),
    "Tecator": ("function_tecator.csv", "fat_pct", spectra),
}


def errors(space, x, y, size, device):
    """For each kernel that the space takes: the RMSE, the coverage, the smoothness and the fit's seconds."""
    x, y = x.to(device), torch.tensor(y.to_numpy(float), device=device)
    for name, (nu, options) in KERNELS.items():
        if space is EARTH or "learn_anisotropy" not in options:
            kernel = gm.ChordalKernel(space, gm.Matern(nu), **options)
            model, start = gm.MetricGP(x[:size], y[:size], ScaleKernel(kernel)), time.process_time()
            gm.fit(model, progress=False)
            spent = time.process_time() - start
            with torch.no_grad():
                found = model.likelihood(model(x[size:]))
                misses = found.mean - y[size:]
                covered = (misses.abs() < 1.96 * found.stddev).double().mean().item()
                yield name, (misses.square().mean().sqrt().item(), covered, float(kernel.nu), spent)


if __name__ == "__main__":
    options = arguments(__doc__, sizes=[600], data=True, parts=["choose", "report"])
    warnings.simplefilter("ignore", gm.ConvergenceWarning)
    files = {name: pd.read_csv(options.data / file) for name, (file, _, _) in DATA.items()}
    for part in options.parts:
        # The halves have different seeds, or neighbouring rows would make them the same sample.
        half = int(part == "report")
        for size in options.sizes:
            print(f"\nRMSE, {part}, up to {size} training points\n")
            table, excess = Table("data", "mean alone", *KERNELS, "nu", "coverage", "time over 3/2"), []
            for name, (_, target, points) in DATA.items():
                rows = files[name][half::2].sample(frac=1, random_state=half)[: size + TEST_POINTS]
                count, y = min(size, len(rows) * 2 // 3), rows[target]
                found = dict(errors(*points(rows), y, count, options.device))
                plain = float(np.sqrt(np.mean((y[count:] - y[:count].mean()) ** 2)))
                _, covered, nu, spent = found["learned"]
                scores = [found[kernel][0] if kernel in found else "" for kernel in KERNELS]
                table.row(name, plain, *scores, nu, covered, spent / found["3/2"][3])
                excess.append(np.array(scores[:4]) / min(scores[:4]) - 1)
            for name, summary in (("mean", np.mean), ("worst", np.max)):
                table.row(f"{name} excess", "", *(f"{own:.1%}" for own in summary(excess, 0)), *[""] * 4)
