"""Models on the sphere, and their posteriors by dense algebra."""

import math

import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

SPHERE = gm.Sphere(2)
LENGTHSCALE, SCALE, NOISE = 0.75, 2.0, 0.0625


def points_on(space, n):
    return space.random(n, dtype=torch.float64)


def matern(space=SPHERE, scale=SCALE):
    kernel = ScaleKernel(gm.ChordalKernel(space, gm.Matern(1.5))).double()
    kernel.base_kernel.lengthscale = LENGTHSCALE
    kernel.outputscale = torch.tensor(scale, dtype=torch.float64)
    return kernel


def gram(x, z):
    r = (x[:, None] - z).norm(dim=-1) * math.sqrt(3) / LENGTHSCALE
    return SCALE * (1 + r) * torch.exp(-r)


def model_at(x, y=None, noise=NOISE):
    return gm.MetricGP(x, x[:, 0] if y is None else y, matern(), mean=0.0, noise=noise).eval()


def weights(x, points, noise=NOISE):
    """The posterior mean is ``y @ weights``."""
    return torch.linalg.solve(gram(x, x) + torch.diag(noise * torch.ones_like(x[:, 0])), gram(x, points))


def posterior_covariance(x, points, noise=NOISE):
    return gram(points, points) - gram(points, x) @ weights(x, points, noise)


def rkhs_function(count=10):
    """A sum of kernel functions, its norm, and their centres."""
    centres, coefficients = points_on(SPHERE, count), torch.randn(count, dtype=torch.float64)
    norm = (coefficients @ gram(centres, centres) @ coefficients).sqrt().item()
    return lambda x: gram(x, centres) @ coefficients, norm, centres
