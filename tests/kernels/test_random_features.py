import math

import numpy as np
import pytest
import torch

import gpytorch_metric as gm

from ..devices import strict_devices

SPHERE = gm.Sphere(2)
PROFILES = [
    gm.Gaussian(),
    gm.Exponential(),
    gm.Matern(0.2),
    gm.Matern(2.5),
    gm.PoweredExponential(0.7),
    gm.PoweredExponential(2),
    gm.RationalQuadratic(0.5),
    gm.Askey(),
    gm.Spherical(),
    gm.Wendland(4),
]
SPACES = [
    gm.Circle(5.0),
    gm.Sphere(2, radius=1.5),
    gm.Sphere(4),
    gm.ProjectiveSpace(2),
    gm.SpecialOrthogonal(3),
    gm.Torus(1, 3.0),
    gm.Torus(2, (3.0, 12.0)),
    gm.Torus(3),
    gm.Hyperbolic(2),
    gm.Hyperbolic(3, radius=0.8),
    gm.HammingGraph(3, 3),
]


def largest_error(kernel, x, count):
    covariance = kernel.to(x).covariance(x.dtype)
    points = covariance.prepare(x)
    features = covariance.random_features(count, torch.Generator().manual_seed(count), points)(points)
    assert features.shape[:-1] == (*kernel.batch_shape, len(x))
    return (features @ features.mT - covariance.between(points, points)).abs().max().item()


def assert_converges(kernel, space, device):
    x = space.random(10, dtype=torch.float64, device=device)
    few, many = (largest_error(kernel, x, count) for count in (100, 100_000))
    assert many < min(0.025, few / 5)


@pytest.mark.parametrize("profile", PROFILES, ids=repr)
def test_fourier_features(profile, device):
    kernel = gm.ChordalKernel(SPHERE, profile, ard_num_dims=3, batch_shape=[2])
    kernel.lengthscale = [[[0.7, 1.5, 3.0]], [[2.0, 2.0, 2.0]]]
    assert_converges(kernel, SPHERE, device)


@pytest.mark.parametrize("nu", [1.5, math.inf])
@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_intrinsic_features(space, nu, device):
    kernel = gm.IntrinsicMaternKernel(space, nu, batch_shape=[2])
    kernel.lengthscale = [[[0.5]], [[1.5]]]
    assert_converges(kernel, space, device)


@pytest.mark.parametrize("space", [gm.Circle(), gm.Torus(2), SPHERE], ids=repr)
def test_features_resolve_short_rough_kernels(space):
    x = space.to_geoopt().projx(space.random(1, dtype=torch.float64) + 0.005 * torch.randn(8, space.width))
    kernel = gm.IntrinsicMaternKernel(space, 0.5)
    kernel.lengthscale = 0.01
    assert largest_error(kernel, x, 400_000) < (0.1 if space is SPHERE else 0.01)


@pytest.mark.parametrize(
    ("kernel", "lengthscale", "tolerance"),
    [
        (gm.IntrinsicMaternKernel(SPHERE, 1.5), 0.85, 0.05),
        (gm.IntrinsicMaternKernel(SPHERE, math.inf), 0.7, 0.15),
        (gm.IntrinsicMaternKernel(gm.SpecialOrthogonal(3), 1.5), 7, 0.15),
        (gm.IntrinsicMaternKernel(gm.Torus(2), 2.5), 3, 0.15),
        (gm.IntrinsicMaternKernel(gm.Hyperbolic(2), 1.5), 2, 0.05),
        (gm.IntrinsicMaternKernel(gm.Hypercube(20), 2.5), 8, 0.15),
        (gm.ChordalKernel(SPHERE, gm.Matern(2.5)), 2, 0.05),
        (gm.ChordalKernel(SPHERE, gm.Gaussian()), 0.7, 0.05),
        (gm.ChordalKernel(SPHERE, gm.Wendland(4)), 5, 0.05),
        (gm.ChordalKernel(SPHERE, gm.RationalQuadratic(1.0)), 1, 0.15),
        (gm.ChordalKernel(SPHERE, gm.PoweredExponential(1.8)), 5, 0.15),
    ],
    ids=lambda value: getattr(value, "extra_repr", lambda: None)(),
)
def test_features_hold_the_variance_that_data_leave(kernel, lengthscale, tolerance):
    kernel.double().requires_grad_(False).lengthscale = lengthscale
    covariance = kernel.covariance(torch.float64)
    points = covariance.prepare(kernel.space.random(200, dtype=torch.float64))
    gram = covariance.between(points, points)
    gains = torch.linalg.solve(gram[:150, :150] + 1e-6 * torch.eye(150), gram[:150, 150:])
    misfits = torch.cat((-gains.T, torch.eye(50)), 1)
    exact = (misfits @ gram * misfits).sum(1)
    drawn = [
        (misfits @ covariance.random_features(4096, None, points)(points)).square().sum(1) for _ in "1234"
    ]
    assert (torch.stack(drawn) / exact - 1).square().mean().sqrt() < tolerance


def test_a_profile_of_ones_own_gives_its_frequencies():
    class Wide(gm.Gaussian):
        def __call__(self, r):
            return super().__call__(r / 2)

        def frequencies(self, count, dim, rng):
            return super().frequencies(count, dim, rng) / 2

    assert_converges(gm.ChordalKernel(SPHERE, Wide()), SPHERE, "cpu")


def test_graph_features_are_exact(device):
    graph = gm.Graph(weights=np.diag(np.arange(1.0, 9), 1) + np.diag(np.arange(1.0, 9), -1))
    x = graph.random(9, dtype=torch.float64, device=device)
    assert largest_error(gm.IntrinsicMaternKernel(graph, batch_shape=[2]), x, 4) < 1e-13


def test_extrinsic_and_invariant_features(device):
    extrinsic = gm.ExtrinsicKernel(torch.nn.Linear(3, 5), gm.Matern(1.5))
    assert_converges(gm.InvariantKernel(extrinsic, -torch.eye(3)), SPHERE, device)


@pytest.mark.parametrize(
    "kernel",
    [
        gm.ChordalKernel(SPHERE, gm.Gaussian()),
        *(gm.IntrinsicMaternKernel(space, math.inf) for space in SPACES[:-1]),
    ],
    ids=lambda kernel: repr(kernel.space),
)
def test_features_are_a_fixed_differentiable_function(kernel, dtype, device):
    x = kernel.space.random(3, dtype=dtype, device=device)
    covariance = kernel.to(x).covariance(dtype)
    points = covariance.prepare(x)
    with strict_devices():
        first, again = (
            covariance.random_features(10, torch.Generator().manual_seed(1), points) for _ in "12"
        )
        values = first(points)
    assert values.shape == (3, 10) and values.dtype == dtype and not values.requires_grad
    torch.testing.assert_close(again(points.expand(2, -1, -1))[1], values)
    if dtype == torch.float64:
        assert torch.autograd.gradcheck(lambda x: first(covariance.prepare(x)), x.requires_grad_())


def test_a_geodesic_kernel_names_the_kernels_that_have_features():
    with pytest.raises(NotImplementedError, match=r"IntrinsicMaternKernel.*ChordalKernel"):
        largest_error(gm.GeodesicKernel(SPHERE, gm.Exponential()), SPHERE.random(3), 10)
