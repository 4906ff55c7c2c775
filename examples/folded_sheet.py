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
unrolled = Triangulation(turn, height)
mesh = gm.Mesh(vertices, unrolled.triangles)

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
colours = {"cmap": "RdBu_r", "vmin": -1.5, "vmax": 1.5}
rolled = figure.add_subplot(grid[:, 0], projection="3d", title="The mesh")
rolled.plot_trisurf(*vertices.T, triangles=unrolled.triangles, **colours).set_array(
    truth[unrolled.triangles].mean(1)
)
rolled.view_init(elev=55, azim=-40)
rolled.set_axis_off()
panels = [
    figure.add_subplot(grid[row, 1], title=title, xticks=[], yticks=[]) for row, title in enumerate(fields)
]
for panel, values in zip(panels, fields.values(), strict=True):
    image = panel.tripcolor(unrolled, values, shading="gouraud", **colours)
    panel.margins(0)
panels[0].plot(turn[seen], height[seen], "k.", markersize=4)
panels[-1].set_xlabel("the sheet, unrolled")
figure.colorbar(image, ax=panels)
figure.savefig("folded_sheet.png", dpi=110)
