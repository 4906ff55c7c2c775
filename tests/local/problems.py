"""Data that is not spread evenly or is very noisy, with its exact posterior."""

from functools import cache
from typing import NamedTuple

import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

PLANE = gm.Euclidean(2)


def plane_kernel(nu=1.5, lengthscale=0.5, outputscale=1.0, **options):
    kernel = ScaleKernel(gm.ChordalKernel(PLANE, gm.Matern(nu), **options)).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, outputscale
    return kernel


def matern(x, z, nu, lengthscale):
    r = torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist") * (2 * nu) ** 0.5 / lengthscale
    return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * torch.exp(-r)


class Problem(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    queries: torch.Tensor
    nu: float
    noise: float
    #: The exact posterior at the queries.
    mean: torch.Tensor
    covariance: torch.Tensor

    def model(self, kind, device="cpu", **options):
        kernel = plane_kernel(self.nu).to(device)
        return kind(self.x.to(device), self.y.to(device), kernel, 0.0, self.noise, **options)

    @property
    def stddev(self):
        return self.covariance.diagonal().sqrt()

    def error(self, mean):
        """The distance from the exact mean, in its standard deviations."""
        return ((mean.cpu() - self.mean) / self.stddev).square().mean().sqrt()


NAMES = ("stations", "smooth tracks", "rough tracks", "noisy", "gap")


@cache
def problem(name):
    """1,500 draws from the model itself."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(4000, 2, generator=generator, dtype=torch.float64)
    tracks = torch.cartesian_prod(torch.linspace(0, 1, 5), torch.linspace(0, 1, 300)).double()
    x, nu, noise = {
        "stations": (uniform[:20].repeat(75, 1), 2.5, 0.01),
        "smooth tracks": (tracks, 2.5, 0.01),
        "rough tracks": (tracks, 0.5, 1e-4),
        "noisy": (uniform[:1500], 1.5, 4.0),
        "gap": (uniform[(uniform - 0.5).norm(dim=-1) > 0.35][:1500], 0.5, 1e-3),
    }[name]
    queries = 0.1 + 0.8 * uniform[-60:]
    lower = torch.linalg.cholesky(matern(x, x, nu, 0.5) + noise * torch.eye(len(x), dtype=x.dtype))
    white = torch.randn(len(x), generator=generator, dtype=x.dtype)
    cross = torch.linalg.solve_triangular(lower, matern(x, queries, nu, 0.5), upper=False)
    covariance = matern(queries, queries, nu, 0.5) - cross.T @ cross
    return Problem(x, lower @ white, queries, nu, noise, white @ cross, covariance)
