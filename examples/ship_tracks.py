"""The ocean's mean temperature with its error bar, from noisy readings along tracks; and where it is warm.

The field is HadISST (Met Office Hadley Centre), as shipped inside the cartopy package.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood
from sea_surface_temperature import read_field

import gpytorch_metric as gm

NOISE, WARM = 1.0, 20.0

torch.manual_seed(0)
lat, lon, field = read_field()
earth, (lats, lons) = gm.Sphere(2, radius=6371.0), np.meshgrid(lat, lon, indexing="ij")
cells, ocean = earth.from_latlon(lat=lats, lon=lons), np.isfinite(field)

# Ships sail 16 great circles, and read every cell that they cross.
poles = earth.random(16, dtype=torch.float64)
crossed = ocean & ((cells @ poles.T).abs().amin(-1) < 0.008).numpy()
x, y = cells[crossed], torch.tensor(field[crossed]) + NOISE * torch.randn(int(crossed.sum()))

model = gm.VecchiaGP(x, y, ScaleKernel(gm.ChordalKernel(earth, gm.Matern(1.5))))
gm.fit(model)

lat, lon, field, cells, ocean = lat[::3], lon[::3], field[::3, ::3], cells[::3, ::3], ocean[::3, ::3]
grid, areas = cells[ocean], np.cos(np.radians(lats[::3, ::3][ocean]))
mean = model(gm.Average(grid, weights=areas))
print(f"{len(y):,} readings, whose plain mean is {y.mean():.2f} C")
print(f"ocean mean {mean.mean.item():.2f} +- {mean.stddev.item():.2f} C")
print(f"true mean {np.average(field[ocean], weights=areas):.2f} C")

# Suppose that the ships had only noted, at every tenth cell, whether the water felt warm.
kernel = ScaleKernel(gm.ChordalKernel(earth, gm.Matern(1.5)))
classifier = gm.LatentGP(x[::10], y[::10] > WARM, kernel, BernoulliLikelihood())
gm.fit(classifier)
chances = classifier.probabilities(grid)[:, 1]
print(f"warm or not: {np.mean((chances.numpy() > 0.5) == (field[ocean] > WARM)):.1%} right")

latent = model(grid)
panels = {
    "Posterior mean, °C": (latent.mean, "RdYlBu_r"),
    "Standard deviation, °C": (latent.stddev, "viridis"),
    "One simulation less the mean, °C": (latent.sample() - latent.mean, "cividis"),
    f"Probability of more than {WARM:g} °C, from labels": (chances, "magma"),
}
figure, axes = plt.subplots(2, 2, figsize=(13, 6.5), layout="constrained")
for axis, (title, (values, colours)) in zip(axes.flat, panels.items(), strict=True):
    image = np.full(ocean.shape, np.nan)
    image[ocean] = values.numpy()
    gm.plot.sphere_map(image, ax=axis, lat=lat, lon=lon, title=title, cmap=colours)
figure.savefig("ship_tracks.png", dpi=100)
