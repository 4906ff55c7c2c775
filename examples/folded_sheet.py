"""Regression on a triangle mesh: a sheet that is rolled up, so that distant parts of it nearly touch.

The intrinsic kernel follows the surface. A kernel of the position in space leaks between the layers.
"""

import matplotlib.pyplot as plt
import numpy as np
from gpytorch.kernels import ScaleKernel
from matplotlib.tri import Triangulation

import gpytorch_metric as gm

turn, height = (grid.ravel() for grid in np.meshgrid(np.linspace(0, 4 * np.pi, 100), np.linspace(0, 2, 12)))
radius = 1 + 0.025 * turn
vertices = np.column_stack((radius * np.cos(turn), radius * np.sin(turn), height))
mesh = gm.Mesh(vertices, Triangulation(turn, height).triangles)

rng = np.random.default_rng(0)
truth = np.sin(1.5 * turn) + 0.5 * np.cos(2 * height + 0.5 * turn)
seen = rng.choice(mesh.size, 80, replace=False)
y = truth[seen] + 0.05 * rng.standard_normal(len(seen))

fields = {"Truth and observed vertices": truth}
for name, kernel in {
    "Intrinsic Matern": gm.IntrinsicMaternKernel(mesh, nu=2.5),
    "Matern of the position": gm.ChordalKernel(mesh, gm.Matern(2.5)),
}.items():
    model = gm.MetricGP(seen, y, ScaleKernel(kernel))
    gm.fit(model)
    mean = model(np.arange(mesh.size)).mean.detach().numpy()
    title = f"{name}: RMSE {np.sqrt(np.mean((mean - truth) ** 2)):.3f}"
    fields[title] = mean
    print(title)

figure = plt.figure(figsize=(11, 4.5), layout="constrained")
grid = figure.add_gridspec(3, 2, width_ratios=(1, 2))
style = {"cmap": "RdBu_r", "vmin": -1.5, "vmax": 1.5, "colorbar": False}
rolled = figure.add_subplot(grid[:, 0], projection="3d", elev=55, azim=-40)
gm.plot.mesh(mesh, truth, ax=rolled, title="The mesh", **style)
flat, panels = np.column_stack((turn, height)), [figure.add_subplot(grid[row, 1]) for row in range(3)]
for panel, (title, values), marks in zip(panels, fields.items(), (seen, False, False), strict=True):
    gm.plot.mesh(mesh, values, ax=panel, positions=flat, samples=marks, title=title, **style)
panels[-1].set_xlabel("the sheet, unrolled")
figure.colorbar(panels[0].collections[0], ax=panels)
figure.savefig("folded_sheet.png", dpi=110)
