"""The posterior converges on any space, if every open set is sampled again and again; and not otherwise.

Each true function is a sum of kernel functions, so it lies in the RKHS, as Theorems 3 and 8 of Koepernik
and Pfaff ask.
"""

import argparse
import math

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

NOISE, PICTURE = 0.04, "consistency.png"
CIRCLE, SPHERE, ROTATIONS = gm.Circle(), gm.Sphere(2), gm.SpecialOrthogonal(3)
NORMALS, LINE = gm.DiagonalGaussianWasserstein(1), gm.Euclidean(1)


def uniform_on(space):
    return lambda n, generator: space.random(n, generator=generator, dtype=torch.float64)


def normal_distributions(n, generator):
    """Means from -1 to 1 and standard deviations from 0.5 to 1.5: a compact family."""
    unit = torch.rand(n, 2, generator=generator, dtype=torch.float64)
    return torch.stack((2 * unit[:, 0] - 1, unit[:, 1] + 0.5), -1)


def north_of_30_south(n, generator):
    north, east = torch.rand(2, n, generator=generator, dtype=torch.float64)
    return SPHERE.from_latlon(lat=torch.asin(1.5 * north - 0.5).rad2deg(), lon=360 * east)


def island_once(n, generator):
    """The point 2, and from then on only points of [0, 1]. That is dense in their union."""
    x = torch.rand(n, 1, generator=generator, dtype=torch.float64)
    x[0] = 2.0
    return x


def matern(space, lengthscale):
    kernel = ScaleKernel(gm.ChordalKernel(space, gm.Matern(2.5))).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, 1.0
    return kernel


def function_in_the_rkhs(kernel, centres, generator):
    weights = torch.randn(len(centres), generator=generator, dtype=torch.float64) / math.sqrt(len(centres))
    return lambda x: kernel(x, centres).to_dense() @ weights


def cases():
    """The space, the lengthscale, a sampler of the whole set, and the sampler that is used."""
    ring = gm.Graph.from_edges([(node, (node + step) % 24) for node in range(24) for step in (1, 5)])
    return {
        "Circle": (CIRCLE, 0.7, uniform_on(CIRCLE), None),
        "Sphere": (SPHERE, 1.0, uniform_on(SPHERE), None),
        "Rotations, SO(3)": (ROTATIONS, 1.5, uniform_on(ROTATIONS), None),
        "Normal distributions, Wasserstein-2": (NORMALS, 1.0, normal_distributions, normal_distributions),
        "A finite space: a graph of 24 nodes": (ring, 1.0, uniform_on(ring), None),
        "Failure: a region never sampled": (SPHERE, 0.7, uniform_on(SPHERE), north_of_30_south),
        "Failure: an isolated point sampled once": (LINE, 0.3, island_once, island_once),
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2000, help="observations in each run")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--points", type=int, default=2000, help="evaluation points")
    options = parser.parse_args()

    generator = torch.Generator().manual_seed(0)
    figure, panels = plt.subplots(2, 4, figsize=(15, 7.5), layout="constrained")
    *curves, last = panels.flat
    for panel, (title, (space, lengthscale, everywhere, sampler)) in zip(
        curves, cases().items(), strict=True
    ):
        kernel = matern(space, lengthscale)
        truth = function_in_the_rkhs(kernel, everywhere(20, generator), generator)
        sizes = {"n": options.n, "runs": options.runs, "points": everywhere(options.points, generator)}
        study = gm.diagnostics.convergence_study(
            space, kernel, truth, sampler, NOISE, generator=generator, **sizes
        )
        print(f"{title}. {study}")
        gm.plot.convergence(study, ax=panel, title=title).set_ylim(1e-4, 3)

    x = north_of_30_south(options.n, generator)
    model = gm.MetricGP(x, torch.zeros_like(x[:, 0]), matern(SPHERE, 0.7), noise=NOISE).eval()
    title = "The region that is never sampled"
    gm.plot.globe(model, "stddev", ax=last, lat=-45, samples=True, title=title, label="standard deviation")
    holes = gm.diagnostics.fill_distance(SPHERE, x, uniform_on(SPHERE)(options.points, generator))
    lat, _ = SPHERE.to_latlon(holes.points[0])
    print(f"Emptiest place: latitude {lat:.0f}, {math.degrees(holes.distance):.0f} degrees from a sample")

    figure.savefig(PICTURE, dpi=100)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
