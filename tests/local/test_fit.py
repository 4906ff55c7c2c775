import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from tqdm import tqdm

import gpytorch_metric as gm
from gpytorch_metric.models.fitting.vecchia import VecchiaObjective, sampled_terms

from ..devices import strict_devices
from ..oracle import SPHERE, assert_close, covariance_of, dense_log_likelihood, our_kernel, sphere_data
from .references import dense, local_gp
from .test_neighbours import space_kernel, space_time, time_kernel


def fresh_kernel():
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))


def objective_of(model):
    objective = VecchiaObjective(model, [], tqdm(disable=True), model.ranks())
    objective.adapt()
    return objective


def draw(kernel, x, noise):
    lower = torch.linalg.cholesky(dense(kernel, x, x) + noise * torch.eye(len(x)))
    return lower @ torch.randn(len(x), dtype=x.dtype)


def fitted(x, y, kernel=None, **settings):
    model = gm.LocalGP(x, y, kernel or fresh_kernel(), **settings)
    assert gm.fit(model).converged and not model.training
    return model


def test_value_and_gradient_equal_a_plain_product_of_conditionals(device):
    x, y = sphere_data(90, device=device)
    model = local_gp(x, y, None, size=10, fit_neighbours=6, mean=gpytorch.means.LinearMean(3))
    objective, expected = objective_of(model), 0
    x, residual = x[objective.order], (y - model.mean_module(x))[objective.order]

    def joint(rows):
        noisy = covariance_of(model)(x[rows], x[rows]) + model.likelihood.noise * torch.eye(len(rows)).to(x)
        return torch.distributions.MultivariateNormal(0 * y[rows], noisy).log_prob(residual[rows])

    for place in range(90):
        earlier = (x[:place] @ x[place]).topk(min(place, 6)).indices.tolist()
        expected = expected + joint([*earlier, place]) - (joint(earlier) if earlier else 0)
    found = objective.evaluate()[0][0] * 90
    assert_close(found, expected)
    for ours, plain in zip(
        *(torch.autograd.grad(v, list(model.parameters())) for v in (found, expected)), strict=True
    ):
        assert_close(ours, plain, 1e-8)


def test_new_tensors_take_the_device_of_the_data():
    model = local_gp(*sphere_data(200), fit_terms=50)
    with strict_devices():
        assert objective_of(model).evaluate()[0].isfinite()


def test_a_size_above_n_fits_as_the_exact_gp_does():
    x, y = sphere_data(80)
    prior = gpytorch.priors.LogNormalPrior(0.0, 0.3)
    local, exact = (kind(x, y, our_kernel(lengthscale_prior=prior)) for kind in (gm.LocalGP, gm.MetricGP))
    local.size = 80
    assert gm.fit(local).log_likelihood == pytest.approx(gm.fit(exact).log_likelihood, abs=1e-6)


def test_the_optimum_is_close_to_the_exact_one():
    x = sphere_data(600)[0]
    y = 5 + draw(our_kernel(0.3), x, 0.02)
    exact = gm.MetricGP(x, y, fresh_kernel())
    best = gm.fit(exact).log_likelihood
    assert 600 * dense_log_likelihood(fitted(x, y)) > best - 0.5
    assert 600 * dense_log_likelihood(fitted(x, y, fit_terms=300)) > best - 6


def test_the_sample_follows_the_seed_and_not_the_units():
    x, y = sphere_data(1000)
    state = torch.get_rng_state()
    first, again, scaled, other = (
        fitted(x, unit * y, fit_terms=150, fit_neighbours=10, seed=seed).likelihood.noise.item() / unit**2
        for unit, seed in ((1, 0), (1, 0), (1e-7, 0), (1, 1))
    )
    assert first == again != other and scaled == pytest.approx(first, rel=1e-3)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("count", [31, 32, 100, 250, 251, 8000, 8031, 8100, 10**6])
def test_the_sample_holds_all_the_earliest_terms_once(count):
    strata = list(sampled_terms(count, 31, 8000))
    assert all(stop // 2 <= places.min() and places.max() < stop for places, stop in strata)
    places = [place for own, _ in strata for place in own.tolist()]
    assert places[:219] == list(range(31, min(count, 250)))
    assert len(set(places)) == len(places) == pytest.approx(min(count - 31, 8000), rel=0.03)
    assert sum(len(own) for own, _ in sampled_terms(count, 31, count)) == count - 31


def test_neighbours_follow_the_lengthscales_of_a_product():
    x = space_time(700)[0]
    y = draw(space_kernel(2.0) * time_kernel(0.1), x, 0.01)
    space, time = space_kernel(0.1), time_kernel(5.0)
    fitted(x, y, ScaleKernel(space * time), fit_neighbours=10)
    assert time.lengthscale.item() == pytest.approx(0.1, rel=0.3)
    assert space.lengthscale.item() == pytest.approx(2.0, rel=0.4)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: gm.IntrinsicMaternKernel(SPHERE, 1.5),
        lambda: gm.MetricKernel(gm.SquareRoot(SPHERE), gm.Gaussian()),
        lambda: gpytorch.kernels.RBFKernel(ard_num_dims=3),
    ],
)
def test_other_kernels_with_noise_for_each_point(kernel, dtype):
    x, y = sphere_data(450, dtype=dtype)
    model = fitted(x[50:], y[50:], ScaleKernel(kernel()), noise=np.full(400, 0.01), fit_neighbours=10)
    assert (model(x[:50]).mean - y[:50]).square().mean().sqrt() < 0.15


def test_noise_free_duplicates_can_be_fitted_only_with_learned_noise():
    x = sphere_data(150)[0].repeat(2, 1)
    model = gm.LocalGP(x, x[:, 0], fresh_kernel(), fit_neighbours=10)
    gm.fit(model)
    assert_close(model(x).mean, x[:, 0], 1e-3)
    model = gm.LocalGP(x, x[:, 0], fresh_kernel(), noise=0.0)
    with pytest.raises(gm.FactorizationError, match="a duplicate"):
        gm.fit(model)
    assert not any(parameter.any() for parameter in model.parameters())


def test_argo(data_folder):
    table = np.genfromtxt(data_folder / "sphere_argo2016.csv.gz", delimiter=",", names=True)
    x, y = SPHERE.from_latlon(lat=table["lat_deg"], lon=table["lon_deg"]), table["temp100dbar_degC"]
    test = np.arange(len(y)) % 5 == 0
    model = fitted(x[~test], y[~test], ScaleKernel(gm.ChordalKernel(SPHERE, gm.Exponential())))
    prediction = model.likelihood(model(x[test]))
    errors = prediction.mean - torch.tensor(y[test])
    assert errors.square().mean().sqrt() <= 1.18
    assert 0.93 <= (errors.abs() <= 1.96 * prediction.stddev).double().mean() <= 0.97
