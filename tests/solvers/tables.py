"""Seeded tables of sites by times, with kernels of each structure that the exact solvers take.

A point is two coordinates of a place, a time, and the sine and cosine of its season.
"""

import math

import torch
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel, ScaleKernel

import gpytorch_metric as gm


def with_lengthscale(kernel, lengthscale):
    kernel = kernel.double()
    kernel.lengthscale = lengthscale
    return kernel


def place(profile=None, lengthscale=0.6):
    kernel = gm.ChordalKernel(gm.Euclidean(2), profile or gm.Matern(1.5), active_dims=[0, 1])
    return with_lengthscale(kernel, lengthscale)


def time(nu=0.5, lengthscale=4.0):
    return with_lengthscale(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(nu), active_dims=[2]), lengthscale)


def season():
    return with_lengthscale(gm.ChordalKernel(gm.Euclidean(2), gm.Gaussian(), active_dims=[3, 4]), 1.0)


KERNELS = {
    "product": lambda: ScaleKernel(place() * time()),
    "smooth": lambda: ScaleKernel(place(gm.Gaussian(), 1.5) * time(2.5)),
    "offsets": lambda: ScaleKernel(place(lengthscale=0.1)) + ScaleKernel(place() * time(1.5)),
    "harmonics": lambda: ScaleKernel(place() * time()) + place() * LinearKernel(active_dims=[3, 4]),
    "seasons": lambda: ScaleKernel(place() * time()) + ScaleKernel(place() * season()),
    "two times": lambda: place() * (ScaleKernel(time()) + ScaleKernel(time(1.5, 30.0))) + time(0.5, 2.0),
    "stock": lambda: ScaleKernel(RBFKernel(active_dims=[0, 1]) * MaternKernel(1.5, active_dims=[2])),
    "series": lambda: ScaleKernel(time(1.5)),
    "smoothest series": lambda: ScaleKernel(time(7.5)),
}


def points(places, times):
    """Each of the places at its time."""
    angles = times.floor() % 4 * (math.pi / 2)
    return torch.column_stack((places, times, angles.sin(), angles.cos()))


def table(sites, steps, kept=0.8, device="cpu"):
    """Points in random order at uneven times, and targets. Unless all are ``kept``, some come twice."""
    places = torch.rand(sites, 2, dtype=torch.float64)
    times = (2 * torch.rand(steps, dtype=torch.float64)).cumsum(0)
    x = points(places.repeat(steps, 1), times.repeat_interleave(sites))
    x = x[torch.randperm(len(x))[: round(kept * len(x))]]
    x = x if kept == 1 else torch.cat((x, x[:10], x[:1].expand(5, -1)))
    y = (x[:, 2] / 3 + 3 * x[:, 0]).sin() + x[:, 1] + 0.3 * torch.randn(len(x), dtype=torch.float64)
    return x.to(device), y.to(device)


def queries(x, count):
    """Observed points, known places at other times, and new places, from before the first time to beyond."""
    known = x.cpu()[torch.randint(len(x), (count,))]
    times = (1.2 * torch.rand(count, dtype=torch.float64) - 0.1) * known[:, 2].max()
    kinds = torch.arange(count) % 3
    places = known[:, :2].where(kinds.unsqueeze(-1) < 2, torch.rand(count, 2, dtype=torch.float64))
    return points(places, known[:, 2].where(kinds == 0, times)).to(x.device)
