"""A user's own functions and classes. Saved files name them: never move or rename one."""

import gpytorch
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm


def manhattan(x, y):
    return (x - y).abs().sum(-1)


def differing_letters(a, b):
    return len(set(a) ^ set(b))


def slope(x):
    return 0.5 * x[..., 0]


def uneven_noise(x):
    return 0.05 + 0.1 * x[..., 1] ** 2


class Manhattan(gm.Space):
    validity = gm.Validity.NEGATIVE_TYPE

    def distance(self, x, y):
        return manhattan(x, y)


class Cauchy(gm.Profile):
    requires = gm.Validity.HILBERTIAN

    def __call__(self, r):
        return 1 / (1 + r.square())


class WeightedManhattan(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_weights = torch.nn.Parameter(torch.tensor([0.1, -0.2, 0.3], dtype=torch.float64))

    def forward(self, x, y):
        return ((x - y).abs() * self.log_weights.exp()).sum(-1)


class OwnGP(gm.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class StockGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))

    forward = OwnGP.forward


class MultitaskGP(gm.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
        self.mean_module = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 2)
        self.covar_module = gpytorch.kernels.MultitaskKernel(
            gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)), 2
        )

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))
