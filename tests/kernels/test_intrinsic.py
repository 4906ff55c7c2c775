"""Intrinsic kernels on continuous spaces, and the Matern profile at any smoothness."""

import copy
import math
import pickle
from functools import cache

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.func import functional_call

import gpytorch_metric as gm

from ..devices import run_custom_backwards, strict_devices
from . import series

LENGTHSCALES = (0.005, 0.03, 0.2, 0.7, 1.5, 10.0)
SMOOTHNESSES = (0.5, 0.8, 1.5, 2.5, 7.0, math.inf)
ANGLES = np.concatenate(([0], np.geomspace(2e-3, 1, 14), np.linspace(1.2, 3.13, 10)))
SPHERE = gm.Sphere(2)
SPACES = [
    gm.Circle(24.0),
    SPHERE,
    gm.Torus(2, (3.0, 20.0)),
    gm.Torus(2, (5.0, 4.0)),
    gm.ProjectiveSpace(2),
    gm.SpecialOrthogonal(3),
    gm.Hyperbolic(2),
    gm.Hyperbolic(3, radius=2.0),
]
# The targets are 1e-7 and 1e-5.
TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-5}


def intrinsic(space, nu, lengthscale, **options):
    kernel = gm.IntrinsicMaternKernel(space, nu, **options).double()
    kernel.lengthscale = lengthscale
    return kernel


def on_a_geodesic(dimension, first, second):
    return np.pad(np.stack((first, second), 1), ((0, 0), (0, dimension - 1)))


def on_a_sphere(dimension, angles=ANGLES):
    return on_a_geodesic(dimension, np.cos(angles), np.sin(angles))


@cache
def sphere_series(dimension):
    return series.SphereSeries(dimension, ANGLES, 80_000 if dimension < 10 else 3000)


def assert_accurate(space, points, oracle, device, lengthscales=LENGTHSCALES, smoothnesses=SMOOTHNESSES):
    """The kernel between the first point and all points, in both float types."""
    points = torch.as_tensor(points, device=device)
    for nu in smoothnesses:
        for lengthscale in lengthscales:
            expected = oracle(lengthscale, nu)
            for dtype, tolerance in TOLERANCE.items():
                kernel, x = intrinsic(space, nu, lengthscale).to(device, dtype), points.to(dtype)
                found = kernel.forward(x[:1], x).detach()[0]
                assert found.dtype == dtype
                assert abs(found.cpu().numpy() - expected).max() < tolerance, (nu, lengthscale, dtype)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_spheres_and_projective_spaces(dimension, device):
    oracle, points = sphere_series(dimension), on_a_sphere(dimension)
    assert_accurate(gm.Sphere(dimension), points, oracle, device)
    assert_accurate(gm.ProjectiveSpace(dimension), points, lambda *both: oracle(*both, stride=2), device)


@pytest.mark.parametrize("dimension", [10, 50])
def test_high_dimensions_and_smoothnesses(dimension, device):
    oracle, points = sphere_series(dimension), on_a_sphere(dimension)
    assert_accurate(
        gm.Sphere(dimension), points, oracle, device, (0.02, 0.2, 0.5, 2), (12, 1e4, 1e9, math.inf)
    )


def test_the_circle_against_image_sums(device):
    gaps = np.append(0, np.geomspace(1e-12, 3.1, 60))[:, None]

    def oracle(lengthscale, nu):
        return series.torus(gaps, [2 * math.pi], lengthscale, nu)

    assert_accurate(gm.Circle(), gaps, oracle, device, (1e-9, 1e-6, 1e-3, *LENGTHSCALES))
    rotations = gm.SpecialOrthogonal(2)
    assert_accurate(rotations, rotations.from_angle(gaps[:, 0]), oracle, device, (0.1, 2))


def test_rotations_against_their_characters(device):
    space, angles = gm.SpecialOrthogonal(3), 2 * ANGLES[:17]
    points = space.from_rotvec(np.outer(angles, [1.0, 0, 0]))
    degrees = np.arange(40_000.0)
    characters = np.sin(np.outer(degrees + 0.5, angles[1:])) / np.sin(angles[1:] / 2)

    def by_characters(lengthscale, nu):
        weights = series.weight(degrees * (degrees + 1), lengthscale, nu, 3) * (2 * degrees + 1)
        return np.append(1, weights @ characters / (weights @ (2 * degrees + 1)))

    assert_accurate(space, points, by_characters, device, smoothnesses=(2.5, 7.0, math.inf))
    assert_accurate(space, points, lambda scale, nu: sphere_series(3)(scale / 2, nu, stride=2)[:17], device)


@pytest.mark.parametrize(
    "periods", [(5.0,), (2 * math.pi, 2 * math.pi), (24.0, 7.0), (4.0, 100.0), (15.0, 20.0, 25.0)]
)
def test_tori(periods, device):
    gaps = np.random.default_rng(0).random((10, len(periods))) * np.geomspace(1e-4, 1, 10)[:, None] * periods
    gaps[0], gaps[1] = 0, np.array(periods) / 2
    assert_accurate(
        gm.Torus(len(periods), periods), gaps, lambda *both: series.torus(gaps, periods, *both), device
    )


@pytest.mark.parametrize("periods", [(6.0, 6.0), (6.0, 6.5), (9.0, 6.0), (6.0, 24.0)])
def test_tori_of_two_similar_periods_are_accurate_between_their_fitted_points(periods):
    gaps = np.random.default_rng(0).random((300, 2)) * periods
    gaps[0], gaps[1], gaps[2] = 0, (periods[0] / 2, 0), (0, periods[1] / 2)

    def oracle(lengthscale, nu):
        return series.torus(gaps, periods, lengthscale, nu)

    assert_accurate(gm.Torus(2, periods), gaps, oracle, "cpu", np.geomspace(0.3, 1.5, 15), (math.inf,))


def test_geoopt_manifolds_of_known_dimension(device):
    import geoopt

    ball, sphere = geoopt.PoincareBall(c=0.25).double(), geoopt.Scaled(geoopt.Sphere(), 2.0)
    for manifold, width in ((ball, 3), (geoopt.Lorentz(4.0).double(), 4), (sphere, 4)):
        space = gm.as_space(manifold, shape=width)
        x = space.random(6, dtype=torch.float64)
        angles = manifold.dist(x[:1], x[1:]).numpy() / 2
        if manifold is sphere:
            expected = series.SphereSeries(3, angles, 3000)(0.75, 2.5)
        else:
            expected = series.hyperbolic_3(angles, 0.75, 2.5)
        kernel, x = pickle.loads(pickle.dumps(intrinsic(space, 2.5, 1.5))).to(device), x.to(device)
        np.testing.assert_allclose(kernel(x[:1], x[1:]).to_dense().detach().cpu()[0], expected, atol=1e-7)
        model = gm.MetricGP(x, x[:, 1], kernel, noise=1e-8).eval()
        torch.testing.assert_close(model.sample_paths(1)(x)[0], x[:, 1], atol=1e-3, rtol=0)
    for manifold, message in (
        (ball, r"as_space\(manifold, shape="),
        (geoopt.PoincareBall(learnable=True), "learnable=False"),
        (geoopt.Stiefel(), "only spheres and hyperbolic"),
    ):
        with pytest.raises(ValueError, match=message):
            gm.IntrinsicMaternKernel(manifold)


@pytest.mark.parametrize(("dimension", "oracle"), [(2, series.hyperbolic_2), (3, series.hyperbolic_3)])
def test_hyperbolic_closed_forms(dimension, oracle, device):
    distances = np.append(0, np.geomspace(1e-7, 35, 30))
    points = on_a_geodesic(dimension, np.cosh(distances), np.sinh(distances))
    space = gm.Hyperbolic(dimension)
    assert_accurate(space, points, lambda *both: oracle(distances, *both), device, (*LENGTHSCALES, 1e6))


@pytest.mark.parametrize("dimension", [2, 5, 8])
def test_hyperbolic_spectral_integrals(dimension, device):
    distances = np.linspace(0, 2, 5)
    points = on_a_geodesic(dimension, np.cosh(distances), np.sinh(distances))

    def oracle(lengthscale, nu):
        return series.hyperbolic(dimension, distances, lengthscale, nu)

    assert_accurate(gm.Hyperbolic(dimension), points, oracle, device, (0.5, 2), (12, math.inf))


@pytest.mark.parametrize(
    ("unit", "scaled", "stretch"),
    [
        (SPHERE, gm.Sphere(2, radius=6371.0), 1),
        (gm.Hyperbolic(2), gm.Hyperbolic(2, radius=6371.0), 1),
        (gm.Circle(1.0), gm.Circle(6371.0), 6371),
        (gm.Torus(2, 1.0), gm.Torus(2, 6371.0), 6371),
    ],
    ids=["sphere", "hyperbolic", "circle", "torus"],
)
def test_lengthscales_have_the_units_of_the_space(unit, scaled, stretch):
    x = unit.random(20, dtype=torch.float64)
    found = intrinsic(scaled, 1.5, 0.3 * 6371)(x * stretch).to_dense()
    torch.testing.assert_close(found, intrinsic(unit, 1.5, 0.3)(x).to_dense(), atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    "space", [gm.Circle(), SPHERE, gm.Torus(2), gm.SpecialOrthogonal(3), gm.Hyperbolic(2)], ids=repr
)
def test_gram_matrices_are_positive_definite_on_clustered_points(space):
    x = space.random(1000, dtype=torch.float64)
    shares = torch.logspace(-9, -1, 700, dtype=torch.float64).unsqueeze(-1)
    x[300:] = space.to_geoopt().projx(x[torch.arange(700) % 3] * (1 - shares) + x[300:] * shares)
    for nu, lengthscale in ((0.5, 0.005), (2.5, 10.0), (math.inf, 0.05), (math.inf, 1.0)):
        with torch.no_grad():
            gram = intrinsic(space, nu, lengthscale)(x).to_dense()
        assert torch.linalg.cholesky_ex(gram + 1e-7 * torch.eye(1000)).info == 0, (nu, lengthscale)


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_gradients_match_differences_and_are_finite_at_equal_points(space, device):
    kernel = intrinsic(space, 1.7, 0.9, learn_nu=True).to(device)
    x = space.random(4, dtype=torch.float64, device=device).requires_grad_()

    def gram(raw_lengthscale, raw_nu, x):
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return functional_call(
                kernel, {"raw_lengthscale": raw_lengthscale, "raw_nu": raw_nu}, (x,)
            ).to_dense()

    inputs = (kernel.raw_lengthscale, kernel.raw_nu, x)
    assert torch.autograd.gradcheck(gram, inputs, atol=1e-6, eps=1e-5)
    assert torch.autograd.gradgradcheck(lambda *raw: gram(*raw, x.detach()), inputs[:2], atol=1e-6)
    for nu in (0.5, math.inf):
        kernel = intrinsic(space, nu, 0.9).to(device)
        gradients = torch.autograd.grad(kernel(x.repeat(2, 1)).to_dense().sum(), (x, kernel.raw_lengthscale))
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("space", [*SPACES, gm.HammingGraph(5, 3), gm.Graph(weights=1 - np.eye(6))], ids=repr)
def test_batches_equal_their_members(space, dtype, device):
    lengthscales, smoothnesses = [4e-4, 0.5, 3.0], [0.7, 40.0, 2.5]
    kernel = intrinsic(space, 1.5, torch.tensor(lengthscales).view(3, 1, 1), learn_nu=True, batch_shape=[3])
    kernel.nu = smoothnesses
    kernel = copy.deepcopy(pickle.loads(pickle.dumps(kernel))).to(device, dtype)
    x, y = space.random(12, dtype=dtype, device=device).view(2, 2, 1, 3, -1)
    members = [intrinsic(space, *pair).to(device) for pair in zip(smoothnesses, lengthscales, strict=True)]
    expected = torch.cat([member(x, y).to_dense() for member in members], 1)
    with strict_devices():
        found = kernel.forward(x, y)
        run_custom_backwards(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(kernel(x, y, diag=True), expected.diagonal(dim1=-2, dim2=-1))
    torch.testing.assert_close(kernel[1](x, y).to_dense(), expected[:, 1:2])
    torch.testing.assert_close(
        torch.autograd.grad(found.sum(), kernel.raw_lengthscale)[0][2],
        torch.autograd.grad(expected.sum(), members[2].raw_lengthscale)[0].to(dtype),
    )


def test_a_table_built_in_inference_mode_can_be_trained_with():
    space = gm.Sphere(6)
    kernel, x = intrinsic(space, 1.5, 0.5), space.random(5)
    with torch.inference_mode():
        kernel(x).to_dense()
    kernel(x).to_dense().sum().backward()
    assert kernel.raw_lengthscale.grad > 0


def test_a_fit_recovers_the_hyperparameters_and_updates_equal_a_dense_solve(device):
    earth = gm.Sphere(2, radius=6371.0)
    x = earth.random(400, dtype=torch.float64, device=device)
    with torch.no_grad():
        y = torch.linalg.cholesky(intrinsic(earth, 1.2, 3000.0).to(device)(x).to_dense()) @ torch.randn_like(
            x[:, 0]
        )
    kernel = gm.IntrinsicMaternKernel(earth, 2.5, learn_nu=True)
    model = gm.MetricGP(x[:390], y[:390], ScaleKernel(kernel), mean=0.0, noise=1e-6)
    assert gm.fit(model).converged
    assert 0.9 < kernel.nu < 1.6 and 2000 < kernel.lengthscale < 4500
    model.observe(x[390:], y[390:])
    for nu in (kernel.nu.item(), 0.9):
        kernel.nu = nu
        gram, cross = model.covar_module(x).to_dense(), model.covar_module(-x[:9], x).to_dense()
        expected = cross @ torch.linalg.solve(gram + 1e-6 * torch.eye(400).to(x), y)
        torch.testing.assert_close(model(-x[:9]).mean, expected)


def test_a_prior_on_nu_counts():
    prior = gpytorch.priors.GammaPrior(2.0, 1.0)
    kernel = pickle.loads(pickle.dumps(gm.IntrinsicMaternKernel(SPHERE, 2, learn_nu=True, nu_prior=prior)))
    ((_, module, _, value, _),) = kernel.named_priors()
    assert value(module).item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": gm.Simplex(3)}, r"no intrinsic kernel.*ChordalKernel\(Simplex"),
        ({"space": gm.Euclidean(2)}, r"MetricKernel\(Euclidean"),
        ({"space": gm.SpecialOrthogonal(12)}, "ChordalKernel"),
        ({"space": gm.Sphere(51)}, "dimension 50.*ChordalKernel"),
        ({"space": gm.Hyperbolic(17)}, "16 dimensions"),
        ({"nu": 0}, "PoweredExponential"),
        ({"nu": 0.3}, "at least 0.5"),
        ({"nu": math.nan}, "at least 0.5"),
        ({"nu": math.inf, "learn_nu": True}, "finite"),
        ({"learn_nu": True, "nu_constraint": gpytorch.constraints.Positive()}, "above 0.5"),
        ({"eigenpairs": 10}, "does not apply"),
        ({"ard_num_dims": 3}, "one lengthscale"),
    ],
)
def test_refusals_name_the_alternative(arguments, message):
    with pytest.raises(ValueError, match=message):
        gm.IntrinsicMaternKernel(**{"space": SPHERE, **arguments})


@pytest.mark.parametrize("space", [SPHERE, gm.Torus(2), gm.Hypercube(30)], ids=repr)
def test_extreme_hyperparameters_reach_their_limits(space):
    x = space.random(4, dtype=torch.float64)
    for nu in (0.5, 1e11, 1e300):
        torch.testing.assert_close(intrinsic(space, nu, 2e-12)(x).to_dense(), torch.eye(4).double())
        torch.testing.assert_close(intrinsic(space, nu, 1e90)(x).to_dense(), torch.ones(4, 4).double())
    torch.testing.assert_close(*(intrinsic(space, nu, 2.0)(x).to_dense() for nu in (1e11, math.inf)))


def test_hyperparameters_at_rest_give_the_same_values_as_under_autograd(device):
    kernel, x = intrinsic(SPHERE, 1.5, 0.5, learn_nu=True).to(device), SPHERE.random(5, device=device)
    for nu, lengthscale in ((1.5, 0.5), (2.5, 0.5), (2.5, 0.7), (1.5, 0.5)):
        kernel.nu, kernel.lengthscale = nu, lengthscale
        with torch.no_grad(), strict_devices():
            remembered = kernel.forward(x, x)
        assert remembered.equal(kernel(x).to_dense())


def test_a_lengthscale_out_of_range_is_refused():
    with pytest.raises(gm.UnresolvedLengthscaleError, match="from 1e-12"):
        intrinsic(SPHERE, 1.5, 1e-13)(SPHERE.random(3)).to_dense()


@pytest.mark.parametrize("nu", [0.02, 0.3, 0.75, 1, 2, 16.5, 19.9, 20.1, 300])
def test_the_matern_profile_at_any_smoothness(nu, dtype, device):
    import mpmath

    def exact(r):
        z = mpmath.sqrt(2 * nu) * r
        return 2 * (z / 2) ** nu * mpmath.besselk(nu, z) / mpmath.gamma(nu)

    r = torch.tensor([0, math.inf, 1e-12, 1e-6, 1e-3, 0.1, 0.5, 1, 2, 5, 20], dtype=dtype, device=device)
    with strict_devices():
        found = gm.Matern(nu)(r.requires_grad_())
    assert found[:2].tolist() == [1, 0] and found.dtype == dtype
    tolerance = 1e-9 if dtype == torch.float64 else 2e-6
    assert found[2:].tolist() == pytest.approx(
        [float(exact(value)) for value in r[2:].tolist()], abs=tolerance
    )
    (slopes,) = torch.autograd.grad(found.sum(), r)
    assert slopes.isfinite().all()
    assert slopes[7].item() == pytest.approx(float(mpmath.diff(exact, 1, h=1e-5)), abs=1e-6)
