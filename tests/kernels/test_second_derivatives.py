"""Second derivatives at equal points are the limits of those beside them."""

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.autograd.functional import hessian

import gpytorch_metric as gm

from ..oracle import assert_close, metric_gp, sphere_data

SMOOTH = [
    gm.Gaussian(),
    gm.Matern(1.5),
    gm.Matern(2.5),
    gm.Matern(3.2),
    gm.Matern(float("inf")),
    gm.PoweredExponential(2),
    gm.RationalQuadratic(0.7),
    gm.Wendland(2),
    gm.Wendland(4, 5),
]


@pytest.mark.parametrize("profile", SMOOTH, ids=repr)
@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"ard_num_dims": 2, "batch_shape": [2]}], ids=["plain", "anisotropic"]
)
def test_the_covariance_of_a_gradient(profile, diag, options, device):
    kernel = gm.MetricKernel(gm.Euclidean(2), profile, **options).to(device, torch.float64)
    kernel.lengthscale = 1 + torch.rand_like(kernel.lengthscale)
    x = torch.randn(3, 2, dtype=torch.float64, device=device)

    def total(rows, columns):
        return kernel(rows, columns, diag=diag).to_dense().sum()

    torch.testing.assert_close(
        hessian(total, (x, x.clone())), hessian(total, (x, x + 1e-5)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("moment", ["mean", "variance"])
def test_the_hessian_of_a_prediction_at_a_training_point(moment):
    model = metric_gp(*sphere_data(30)).eval().requires_grad_(False)
    point = model.train_inputs[0][:1].clone()

    def value(x):
        return getattr(model(x), moment).sum()

    assert_close(hessian(value, point), hessian(value, point + 1e-6 * torch.randn(3)), 1e-3)


@pytest.mark.parametrize("diag", [False, True])
def test_the_variance_of_a_slope_has_gradients_in_the_hyperparameters(diag):
    kernel = ScaleKernel(gm.MetricKernel(gm.Euclidean(1), gm.Gaussian())).double()
    x, y = (torch.ones(1, 1, dtype=torch.float64, requires_grad=True) for _ in range(2))
    (slope,) = torch.autograd.grad(kernel(x, y, diag=diag).to_dense().sum(), x, create_graph=True)
    (found,) = torch.autograd.grad(slope.sum(), y, create_graph=True)
    expected = kernel.outputscale / kernel.base_kernel.lengthscale**2
    torch.testing.assert_close(
        *(torch.autograd.grad(v.sum(), list(kernel.parameters())) for v in (found, expected))
    )
