"""Second derivatives at equal points are the limits of those beside them."""

import geoopt
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.autograd.functional import hessian

import gpytorch_metric as gm

from ..devices import skip_on_the_simulator
from ..oracle import assert_close, metric_gp, sphere_data


class Cauchy(gm.Profile):
    requires, curvature = gm.Validity.HILBERTIAN, -2.0

    def __call__(self, r):
        return 1 / (1 + r**2)


SMOOTH = [
    Cauchy(),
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


@pytest.mark.parametrize("profile", SMOOTH, ids=lambda profile: type(profile).__name__)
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


def product_of_geoopt():
    return geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.PoincareBall(0.5), 2))


KERNELS = {
    "chordal sphere": lambda: gm.ChordalKernel(gm.Sphere(2, 3.0), gm.Matern(2.5)),
    "chordal, tabulated": lambda: gm.ChordalKernel(gm.Circle(), gm.Matern(3.2)),
    "chordal hyperbolic": lambda: gm.ChordalKernel(gm.Hyperbolic(2, 2.0), gm.Matern(2.5)),
    "chordal lines": lambda: gm.ChordalKernel(gm.ProjectiveSpace(24), gm.Gaussian()),
    "chordal subspaces": lambda: gm.ChordalKernel(gm.Grassmann(25, 2), gm.Gaussian()),
    "chordal product": lambda: gm.ChordalKernel(product_of_geoopt(), gm.Matern(2.5)),
    "learned curvature": lambda: gm.ChordalKernel(
        gm.as_space(geoopt.PoincareBall(0.5, learnable=True), shape=2), gm.Matern(2.5)
    ),
    "geodesic sphere": lambda: gm.GeodesicKernel(gm.Sphere(2), gm.Wendland(4)),
    "geodesic circle": lambda: gm.GeodesicKernel(gm.Circle(), gm.Wendland(4)),
    "geodesic torus": lambda: gm.GeodesicKernel(gm.Torus(2), gm.Wendland(4)),
    "geodesic rotations": lambda: gm.GeodesicKernel(gm.SpecialOrthogonal(3), gm.Wendland(4)),
    "geodesic poses": lambda: gm.GeodesicKernel(gm.SpecialEuclidean(2), gm.Wendland(4)),
    "geodesic simplex": lambda: gm.GeodesicKernel(gm.Simplex(3), gm.Wendland(4)),
    "extrinsic": lambda: gm.ExtrinsicKernel(torch.sin, gm.Matern(2.5), domain=gm.Euclidean(2)),
    "intrinsic sphere": lambda: gm.IntrinsicMaternKernel(gm.Sphere(2, 2.0), 2.5),
    "heat on the circle": lambda: gm.IntrinsicMaternKernel(gm.Circle(), float("inf")),
    "intrinsic torus": lambda: gm.IntrinsicMaternKernel(gm.Torus(2), 2.5),
    "intrinsic long torus": lambda: gm.IntrinsicMaternKernel(gm.Torus(2, (3.0, 20.0)), 2.5),
    "intrinsic rotations": lambda: gm.IntrinsicMaternKernel(gm.SpecialOrthogonal(3), 3.0),
    "intrinsic SO(5)": lambda: gm.IntrinsicMaternKernel(gm.SpecialOrthogonal(5), 2.5),
    "intrinsic SU(3)": lambda: gm.IntrinsicMaternKernel(gm.SpecialUnitary(3), 2.5),
    "intrinsic SPD(2)": lambda: gm.IntrinsicMaternKernel(gm.SPD(2), 2.5),
    "intrinsic SPD(3)": lambda: gm.IntrinsicMaternKernel(gm.SPD(3), 2.5),
    "intrinsic hyperbolic": lambda: gm.IntrinsicMaternKernel(gm.Hyperbolic(3, 2.0), 2.5),
}


def along_lines(kernel, x, y, diag=False):
    """The kernel as its two points move along straight lines, which stay within rounding of the space."""
    u, v = 0.3 * torch.randn(2, *x.shape, dtype=x.dtype, device=x.device)
    if isinstance(kernel.space, gm.Hyperbolic):
        u[..., 0], v[..., 0] = ((side * x)[..., 1:].sum(-1) / x[..., 0] for side in (u, v))
    return lambda t: kernel(x + t[0] * u, y + t[1] * v, diag=diag).to_dense().sum()


def second_differences(function, like, step=3e-4):
    def entry(a, b):
        return (function(a + b) - function(a - b) - function(b - a) + function(-a - b)) / step**2

    halves = torch.eye(2).to(like) * step / 2
    return torch.stack([torch.stack([entry(a, b) for b in halves]) for a in halves]).detach()


@pytest.mark.parametrize("name", KERNELS)
def test_hessians_match_differences_at_and_near_equal_points(name, device):
    if name in ("geodesic circle", "intrinsic SU(3)"):
        skip_on_the_simulator(device, "second derivatives of abs, or complex gradients")
    kernel = KERNELS[name]().to(device, torch.float64)
    kernel.lengthscale = 1.5
    x = kernel.space.random(2, dtype=torch.float64, device=device)
    for gap, diag in [(0, False), (0, True), (1e-15, False), (1e-8, False)]:
        function = along_lines(kernel, x, x + gap * torch.randn_like(x), diag)
        found = hessian(function, x.new_zeros(2))
        torch.testing.assert_close(found, second_differences(function, x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name, x, y",
    [
        ("chordal hyperbolic", [1.0, 0, 0], [1.0, 0, 0]),
        ("chordal hyperbolic", [1.0, 0, 0], [1.25, 0.75, 0]),
        ("chordal hyperbolic", [1.25, 0.75, 0], [2.6, 2.4, 0]),
        ("intrinsic hyperbolic", [1.0, 0, 0, 0], [1.0, 0, 0, 0]),
        ("geodesic poses", [1.0, 2, 1, 0, 0, 1], [1.0, 2, 0.8, -0.6, 0.6, 0.8]),
        ("chordal product", [1.0, 0, 0, 0.1, 0.2], [1.0, 0, 0, 0.3, 0.2]),
        ("intrinsic sphere", [1.0, 0, 0], [-1.0, 0, 0]),
    ],
)
def test_hessians_are_right_where_only_some_coordinates_agree(name, x, y):
    x, y = torch.tensor([[x], [y]], dtype=torch.float64)
    kernel = KERNELS[name]().double()
    kernel.lengthscale = 1.5
    function = along_lines(kernel, x, y)
    assert_close(hessian(function, x.new_zeros(2)), second_differences(function, x), 1e-5)


def slope_covariance(kernel, x, y):
    x, y = (torch.tensor([[side]], dtype=torch.float64, requires_grad=True) for side in (x, y))
    (slope,) = torch.autograd.grad(kernel(x, y).to_dense().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), y, create_graph=True)[0].sum()


@pytest.mark.parametrize("nu", [1.1, 1.5, 2.5, 6.0])
@pytest.mark.parametrize("lengthscale", [0.01, 1.0, 5.0])
def test_slopes_on_the_circle_match_the_sum_over_windings(nu, lengthscale):
    from scipy.special import gamma, kv

    def matern(order, z):
        z = np.maximum(z, 1e-30)
        return 2 * (z / 2) ** order * kv(order, z) / gamma(nu)

    rate = np.sqrt(2 * nu) / lengthscale
    kernel = gm.IntrinsicMaternKernel(gm.Circle(), nu).double()
    kernel.lengthscale = lengthscale
    windings = 2 * np.pi * np.arange(-60, 61)
    for gap in lengthscale * np.array([0, 1e-4, 0.05, 0.5]):
        z = rate * abs(gap + windings)
        slopes = np.where(z > 0, matern(nu - 1, z), 1 / (nu - 1)) / 2 - z**2 * matern(nu - 2, z) / 4
        expected = rate**2 * slopes.sum() / matern(nu, rate * abs(windings)).sum()
        found = slope_covariance(kernel, 0.0, gap).item()
        assert found == pytest.approx(expected, abs=1e-8 * rate**2 / (nu - 1))


def test_an_intrinsic_slope_has_gradients_in_the_hyperparameters():
    kernel = gm.IntrinsicMaternKernel(gm.Circle(), 2.5, learn_nu=True).double()
    found = torch.autograd.grad(slope_covariance(kernel, 0.3, 0.3), list(kernel.parameters()))
    for parameter, gradient in zip(kernel.parameters(), found, strict=True):
        parameter.data += 1e-4
        above = slope_covariance(kernel, 0.3, 0.3)
        parameter.data -= 2e-4
        assert_close(gradient.sum(), (above - slope_covariance(kernel, 0.3, 0.3)) / 2e-4, 1e-5)
        parameter.data += 1e-4


@pytest.mark.parametrize(
    "kernel, cause",
    [
        (gm.GeodesicKernel(gm.Circle(), gm.Exponential()), "too rough"),
        (gm.ChordalKernel(gm.Circle(), gm.Matern(1.0)), "too rough"),
        (gm.IntrinsicMaternKernel(gm.Circle(), 0.5), "too rough"),
        (
            gm.MetricKernel(
                gm.MetricSpace(lambda x, y: (x - y).abs().sum(-1), gm.Validity.HILBERTIAN), gm.Gaussian()
            ),
            "no known derivatives",
        ),
    ],
)
def test_a_second_derivative_that_is_not_there_raises(kernel, cause):
    kernel = kernel.double()
    with pytest.raises(ValueError, match=cause):
        slope_covariance(kernel, 0.3, 0.3)
    assert slope_covariance(kernel, 0.3, 0.5).isfinite()

    # The diagonal of a Gram matrix is constant, however rough the kernel.
    x = torch.tensor([[0.3], [0.9]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: kernel(x).to_dense(), x, atol=1e-4)
