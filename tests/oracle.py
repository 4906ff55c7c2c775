"""Dense float64 references that share no code with the library."""

import math

import gpytorch
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

SPHERE = gm.Sphere(2)


def sphere_data(*shape, dtype=torch.float64, device="cpu"):
    x = torch.nn.functional.normalize(torch.randn(*shape, 3, dtype=torch.float64), dim=-1)
    y = torch.sin(3 * x[..., 0]) * x[..., 1] + 0.1 * torch.randn(shape, dtype=torch.float64)
    return x.to(device, dtype), y.to(device, dtype)


def our_kernel(lengthscale=0.5, nu=1.5, **options):
    kernel = ScaleKernel(
        gm.ChordalKernel(SPHERE, gm.Matern(nu), **options), batch_shape=options.get("batch_shape")
    )
    kernel.double().base_kernel.lengthscale = lengthscale
    return kernel


def gram(x, z, lengthscale, outputscale):
    x, z = (torch.nn.functional.normalize(side.double(), dim=-1) for side in (x, z))
    r = (
        ((x.unsqueeze(-2) - z.unsqueeze(-3)).square().sum(-1) + 1e-40).sqrt()
        * math.sqrt(3)
        / lengthscale.double()
    )
    return outputscale.double()[..., None, None] * (1 + r) * torch.exp(-r)


def covariance_of(model):
    scale = model.covar_module
    return lambda x, z: gram(x, z, scale.base_kernel.lengthscale, scale.outputscale)


def noise_of(model, x):
    function = getattr(model.likelihood, "function", None)
    noise = model.likelihood.noise if function is None else function(x)
    return noise.double() * torch.ones(x.shape[-2], dtype=torch.float64, device=x.device)


def dense_posterior(model, test, x=None, y=None, noise=None, covariance=None):
    """The mean and covariance of a refit; by default on the model's own data."""
    x, y = model.train_inputs[0] if x is None else x, model.train_targets if y is None else y
    covariance = covariance or covariance_of(model)
    noisy = covariance(x, x) + torch.diag_embed(noise_of(model, x) if noise is None else noise.double())
    cross = covariance(x, test)
    solved = torch.cholesky_solve(cross, torch.linalg.cholesky(noisy))
    residual = y.double() - model.mean_module(x).double()
    mean = model.mean_module(test).double() + (solved.mT @ residual.unsqueeze(-1)).squeeze(-1)
    return mean, covariance(test, test) - cross.mT @ solved


def dense_log_likelihood(model, covariance=None):
    x, y = model.train_inputs[0], model.train_targets
    noisy = (covariance or covariance_of(model))(x, x) + torch.diag_embed(noise_of(model, x))
    normal = torch.distributions.MultivariateNormal(
        model.mean_module(x).double(), scale_tril=torch.linalg.cholesky(noisy)
    )
    return normal.log_prob(y.double()) / y.shape[-1]


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(
        found.double(), expected.double().expand_as(found), atol=tolerance, rtol=tolerance
    )


def assert_refit(model, test, tolerance=1e-9, **reference):
    """The model's prediction equals a dense refit."""
    mean, covariance = dense_posterior(model, test, **reference)
    found = model(test)
    assert_close(found.mean, mean, tolerance)
    assert_close(found.variance, covariance.diagonal(dim1=-2, dim2=-1), tolerance)
    assert_close(found.covariance_matrix, covariance, tolerance)


def assert_same_gradients(found, expected, inputs, tolerance=1e-7):
    weights = torch.randn_like(found)
    pairs = (
        torch.autograd.grad((value * weights).sum(), inputs, retain_graph=True, materialize_grads=True)
        for value in (found, expected)
    )
    for ours, reference in zip(*pairs, strict=True):
        assert_close(ours, reference, tolerance)


def metric_gp(x, y, noise=None, **options):
    model = gm.MetricGP(x, y, our_kernel(), noise=noise, **options)
    if noise is None:
        model.likelihood.noise = 0.01
    return model.eval()


class Parts:
    """The model that GPyTorch's tutorials write, on either base class."""

    def __init__(self, x, y, kernel=None, likelihood=None, mean=None, **options):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood(), **options)
        self.mean_module = mean or gpytorch.means.ConstantMean()
        self.covar_module = our_kernel() if kernel is None else kernel
        if x is not None:
            self.to(y)
        if likelihood is None:
            self.likelihood.noise = 0.01

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class SubclassGP(Parts, gm.ExactGP):
    pass


class StockGP(Parts, gpytorch.models.ExactGP):
    pass


def log_likelihood(model):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return mll(model.train()(*model.train_inputs), model.train_targets)
