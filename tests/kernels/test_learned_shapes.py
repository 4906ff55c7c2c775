"""Learned smoothness, anisotropy on the sphere and the weight of rotations."""

import pickle

import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import ScaleKernel
from gpytorch.priors import GammaPrior
from scipy.special import gamma, kv

import gpytorch_metric as gm

from ..oracle import assert_close

SPHERE, POSES, LINE = gm.Sphere(2), gm.SpecialEuclidean(3, rotation_weight=0.5), gm.Euclidean(1)
WHOLE_RANGE = {"learn_nu": True, "nu_constraint": Interval(0.05, 30)}


def matern(nu, r):
    z = np.sqrt(2 * nu) * np.asarray(r)
    return torch.as_tensor(2 * (z / 2) ** nu * kv(nu, z) / gamma(nu))


def on_the_line(nu, **options):
    kernel = gm.MetricKernel(LINE, gm.Matern(1.5), **WHOLE_RANGE, **options).double()
    kernel.lengthscale, kernel.nu = 1.0, nu
    return kernel


@pytest.mark.parametrize("nu", [0.051, 0.2, 0.5, 1.0, 2.3, 5.0, 12.0, 29.9])
def test_values_and_their_slope_in_nu_match_the_bessel_function(nu, device):
    kernel, r = on_the_line(nu).to(device), torch.logspace(-7, 2.5, 200, dtype=torch.float64)
    values = kernel(r.to(device), r.new_zeros(1).to(device)).to_dense()[:, 0]
    assert (values.cpu() - matern(nu, r)).abs().max() < 2e-9
    slope = (
        torch.autograd.grad(values.sum(), kernel.raw_nu)[0] / torch.autograd.grad(kernel.nu, kernel.raw_nu)[0]
    )
    expected = (matern(nu * 1.0001, r) - matern(nu * 0.9999, r)).sum() / (2e-4 * nu)
    assert slope.item() == pytest.approx(expected.item(), rel=1e-4)
    assert kernel(r[:3].to(device)).to_dense().diagonal().tolist() == [1, 1, 1]


def test_each_batch_has_its_own_smoothness():
    kernel, (x, y) = on_the_line([0.3, 4.0], batch_shape=[2]), torch.randn(2, 300, 1, dtype=torch.float64)
    for values, r in (
        (kernel(x, y).to_dense(), (x - y.T).abs()),
        (kernel(x, y, diag=True), (x - y)[:, 0].abs()),
    ):
        assert_close(values, torch.stack([matern(0.3, r), matern(4.0, r)]), 1e-8)
    model = gm.MetricGP(x[:5], y[:5, 0].expand(2, -1), kernel, noise=1e-8).eval()
    assert_close(model.sample_paths(3)(x[:5]), y[:5, 0].expand(3, 2, -1), 1e-2)


@pytest.mark.parametrize("nu", [1.5, 2.5])
def test_second_derivatives_at_equal_and_close_points(nu):
    fixed = gm.MetricKernel(LINE, gm.Matern(nu)).double()
    fixed.lengthscale = 1.0
    for gap in (0.0, 1e-6, 0.7):
        pair = torch.zeros(1, 1, dtype=torch.float64), torch.full((1, 1), gap, dtype=torch.float64)
        found, expected = (
            torch.autograd.functional.hessian(lambda x, y, k=k: k(x, y).to_dense().sum(), pair)[0][1]
            for k in (on_the_line(nu), fixed)
        )
        assert_close(found, expected, 1e-6)


def test_the_likelihood_has_the_gradient_of_a_dense_one():
    x = SPHERE.random(420, dtype=torch.float64)
    kernel = gm.ChordalKernel(SPHERE, gm.Matern(0.8), learn_nu=True, learn_anisotropy=True).double()
    model = gm.MetricGP(x, x[:, 0].sign(), kernel, mean=0.0, noise=0.1)
    found = model.likelihood(model(x)).log_prob(model.train_targets)
    gram = torch.cat([kernel(rows, x).to_dense() for rows in x.split(100)]) + 0.1 * torch.eye(420).double()
    expected = torch.distributions.MultivariateNormal(0 * x[:, 0], gram).log_prob(model.train_targets)
    found, expected = (torch.autograd.grad(value, list(kernel.parameters())) for value in (found, expected))
    for own, other in zip(found, expected, strict=True):
        assert own.item() == pytest.approx(other.item(), rel=1e-5)


def test_a_geodesic_kernel_stays_rough():
    kernel = gm.GeodesicKernel(SPHERE, gm.Matern(0.5), learn_nu=True)
    kernel.raw_nu.data.fill_(100)
    assert kernel.nu == 0.5 and gm.check_positive_definite(kernel).status == "guaranteed"
    with pytest.raises(gm.InvalidKernelError, match="ChordalKernel"):
        kernel.register_constraint("raw_nu", Interval(0.1, 0.6))
    risky = gm.GeodesicKernel(SPHERE, gm.Matern(0.4), learn_nu=True, allow_indefinite=True)
    assert risky.why_definite() is None


@pytest.mark.parametrize(
    ("space", "profile", "options", "cause"),
    [
        (SPHERE, gm.Gaussian(), {"learn_nu": True}, "Matern"),
        (SPHERE, gm.Matern(), {"nu_prior": GammaPrior(1, 1)}, "learn_nu=True"),
        (SPHERE, gm.Matern(), {"learn_nu": True, "nu_constraint": GreaterThan(0.5)}, "Interval within"),
        (gm.Sphere(3), gm.Matern(), {"learn_anisotropy": True}, r"Sphere\(2\)"),
        (SPHERE, gm.Matern(), {"learn_rotation_weight": True}, "SpecialEuclidean"),
        (SPHERE, gm.Matern(), {"learn_anisotropy": True, "ard_num_dims": 3}, "ard_num_dims"),
    ],
)
def test_bad_options(space, profile, options, cause):
    with pytest.raises(ValueError, match=cause):
        gm.ChordalKernel(space, profile, **options)


def test_anisotropy_is_the_ratio_of_ranges_at_the_equator_and_ignores_longitude(device):
    kernel = gm.ChordalKernel(SPHERE, gm.Exponential(), learn_anisotropy=True).double().to(device)
    kernel.anisotropy = 3.0
    for lon in (0.0, 123.0):
        x = SPHERE.from_latlon(lat=[0, 0, 0.01], lon=[lon, lon + 0.03, lon]).to(device)
        _, east, north = kernel(x).to_dense()[0].log().tolist()
        assert east == pytest.approx(north, rel=1e-6)
    assert gm.check_positive_definite(kernel).status == "guaranteed"


def test_a_learned_rotation_weight_is_that_of_the_space():
    kernel = gm.ChordalKernel(POSES, gm.Matern(1.5), learn_rotation_weight=True).double()
    assert kernel.rotation_weight.item() == pytest.approx(0.5)
    kernel.rotation_weight, x = 2.0, POSES.random(20, dtype=torch.float64)
    fixed = gm.ChordalKernel(gm.SpecialEuclidean(3, 2.0), gm.Matern(1.5)).double()
    assert_close(kernel(x).to_dense(), fixed(x).to_dense())


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP])
def test_models_follow_the_new_parameters_and_keep_them(kind):
    def build():
        priors = {"nu_prior": GammaPrior(2, 1), "weight_prior": GammaPrior(2, 1)}
        kernel = gm.ChordalKernel(SPHERE, gm.Matern(), learn_nu=True, learn_anisotropy=True, **priors)
        return kind(x, x[:, 0], kernel, noise=0.01).eval()

    x, new = SPHERE.random(90, dtype=torch.float64).split(80)
    model = build()
    with torch.no_grad():
        for name, value in (("nu", 0.7), ("anisotropy", 4.0)):
            before = model(new).variance
            setattr(model.covar_module, name, value)
            assert not torch.allclose(model(new).variance, before)
        for twin in (pickle.loads(pickle.dumps(model)), build().load_checkpoint(model.checkpoint())):
            assert_close(twin(new).variance, model(new).variance)


def fitted(kind, x, truth, kernel):
    y = torch.linalg.cholesky(
        truth.double()(x).to_dense().detach() + 1e-4 * torch.eye(len(x))
    ) @ torch.randn_like(x[:, 0])
    gm.fit(kind(x, y, ScaleKernel(kernel)), progress=False)
    return kernel


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP])
def test_a_fit_recovers_smoothness_and_anisotropy(kind):
    truth = gm.ChordalKernel(SPHERE, gm.Matern(1.0), learn_anisotropy=True)
    truth.lengthscale, truth.anisotropy = 1.0, 3.0
    kernel = gm.ChordalKernel(SPHERE, gm.Matern(2.5), learn_nu=True, learn_anisotropy=True)
    fitted(kind, SPHERE.random(400, dtype=torch.float64), truth, kernel)
    assert 0.75 < kernel.nu < 1.4 and 2.3 < kernel.anisotropy < 3.9


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_a_fit_recovers_the_rotation_weight_in_any_units(unit):
    poses = gm.SpecialEuclidean(2)
    x = poses.random(200, dtype=torch.float64)
    x[:, :2] *= unit
    truth = gm.ChordalKernel(gm.SpecialEuclidean(2, 2 * unit), gm.Matern(2.5))
    truth.lengthscale = 3 * unit
    kernel = fitted(
        gm.MetricGP, x, truth, gm.ChordalKernel(poses, gm.Matern(2.5), learn_rotation_weight=True)
    )
    assert 1.6 < kernel.rotation_weight / unit < 2.5
