"""Fit a local GP to a million noisy measurements on the globe, and map the field.

python million_points.py
torchrun --nproc-per-node 2 million_points.py
"""

import argparse
import os

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

parser = argparse.ArgumentParser()
parser.add_argument("--points", type=int, default=1_000_000)
count = parser.parse_args().points
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"

# Every rank makes the same data: waves of many lengths, measured with noise everywhere but in one gap.
torch.manual_seed(0)
earth = gm.Sphere(2, radius=6371.0)
waves = torch.randn(24, 3, dtype=torch.float64) * torch.logspace(0, 1.7, 24)[:, None]


def field(x):
    return sum(torch.sin(x @ wave + phase) / wave.norm() ** 0.7 for phase, wave in enumerate(waves))


x = earth.random(count, dtype=torch.float64)
x = x[earth.distance(x, earth.from_latlon(lat=20.0, lon=180.0)) > 1000]
y = field(x) + 0.1 * torch.randn(len(x), dtype=torch.float64)

kernel = ScaleKernel(gm.ChordalKernel(earth, gm.Matern(1.5)))
model = gm.LocalGP(x.to(device), y.to(device), kernel, distributed=True)
gm.fit(model)

rows = int((count / 20) ** 0.5)
lat, lon = torch.linspace(-90, 90, rows).double(), torch.linspace(0, 360, 2 * rows).double()
grid = earth.from_latlon(lat=lat[:, None], lon=lon[None, :])
prediction = model(grid.to(device))

# Every rank now has the whole prediction.
if os.environ.get("RANK", "0") == "0":
    mean, deviation = prediction.mean.cpu(), prediction.stddev.cpu()
    print(f"lengthscale {kernel.base_kernel.lengthscale.item():,.0f} km")
    print(f"noise standard deviation {model.likelihood.noise.sqrt().item():.3f}")
    print(f"RMSE on {mean.numel():,} grid points {(mean - field(grid)).square().mean().sqrt():.3f}")
    figure, panels = plt.subplots(2, figsize=(8, 7.5), layout="constrained")
    for panel, values, title in zip(panels, (mean, deviation), ("Mean", "Standard deviation"), strict=True):
        figure.colorbar(panel.pcolormesh(lon, lat, values))
        panel.set(title=title, xlabel="degrees east", ylabel="degrees north", aspect="equal")
    figure.savefig("million_points.png", dpi=120)
