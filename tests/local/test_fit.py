import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.compute.ranks import Ranks
from gpytorch_metric.fitting import surrogates
from gpytorch_metric.inference.binding import bound_at
from gpytorch_metric.inference.covariances import NoisyGram
from gpytorch_metric.solvers.neighbours import vecchia
from gpytorch_metric.solvers.neighbours.blocks import grouped_terms, sampled, term_count
from gpytorch_metric.solvers.neighbours.ordering import max_min_order

from ..devices import strict_devices
from ..oracle import SPHERE, assert_close, covariance_of, dense_log_likelihood, our_kernel, sphere_data
from .references import dense, local_gp
from .test_neighbours import space_kernel, space_time, time_kernel


def fresh_kernel():
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))


def levels_of(model, neighbours):
    return grouped_terms(model.pool(), max_min_order(model.pool())[0], neighbours)


def draw(kernel, x, noise):
    lower = torch.linalg.cholesky(dense(kernel, x, x) + noise * torch.eye(len(x)))
    return lower @ torch.randn(len(x), dtype=x.dtype)


def fitted(x, y, kernel=None, **settings):
    model = gm.LocalGP(x, y, kernel or fresh_kernel(), **settings)
    assert gm.fit(model).converged and not model.training
    return model


@pytest.mark.parametrize("kept_tiles", [0, 10])
def test_value_and_gradient_equal_a_plain_product_of_conditionals(device, kept_tiles, monkeypatch):
    monkeypatch.setattr(vecchia, "_KEPT_TILES", kept_tiles)
    x, y = sphere_data(150, device=device)
    model = local_gp(x, y, None, size=10, mean=gpytorch.means.LinearMean(3))
    levels, residual, noise = (
        sampled(levels_of(model, 6), 100),
        y - model.mean_module(x),
        model.likelihood.noise,
    )

    def joint(rows):
        noisy = 3 * (covariance_of(model)(x[rows], x[rows]) + noise * torch.eye(len(rows)).to(x))
        return torch.distributions.MultivariateNormal(0 * y[rows], noisy).log_prob(residual[rows])

    expected = sum(
        level.weight * (joint(rows) - (joint(rows[: -level.members]) if len(rows) > level.members else 0))
        for level in levels
        for rows in level.rows
    )
    covariance = bound_at(model.covar_module, x, torch.float64)[0]
    matrix = NoisyGram(covariance, covariance.prepare(x), noise.expand(150).clone())
    found = vecchia.VecchiaDensity([levels], Ranks(False, device)).whiten(matrix, residual[:, None])
    assert_close(-(found.products[0, 0] / 3 + found.log_determinant + 150 * np.log(6 * np.pi)) / 2, expected)
    parameters = list(model.parameters())
    slopes = (
        torch.autograd.grad(v, parameters, retain_graph=True)
        for v in (found.link(y.new_ones(1), 3), expected)
    )
    for ours, plain in zip(*slopes, strict=True):
        assert_close(ours, plain, 1e-8)


@pytest.mark.parametrize(("count", "repeats"), [(5, 1), (143, 1), (144, 1), (3001, 1), (20, 40)])
def test_the_terms_multiply_to_one_joint_density(count, repeats):
    x = sphere_data(count)[0].repeat(repeats, 1)
    levels, known = levels_of(local_gp(x, x[:, 0]), 30), set()
    for level in levels:
        for rows in level.rows.tolist():
            assert len(set(rows)) == len(rows) and known >= set(rows[: -level.members])
            known |= set(rows[-level.members :])
    assert len(known) == term_count(levels) == len(x)
    sample = sampled(levels, 500)
    assert sum(level.weight * level.members * len(level.rows) for level in sample) == pytest.approx(len(x))
    assert term_count(sample) == pytest.approx(min(500, len(x)), abs=32)


def test_new_tensors_take_the_device_of_the_data():
    model = local_gp(*sphere_data(300))
    with strict_devices():
        assert gm.fit(model).converged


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
    assert 600 * dense_log_likelihood(fitted(x, y, fit_terms=300)) > best - 0.5


def test_the_result_depends_on_neither_the_seed_nor_the_sample_nor_the_units():
    x, y = sphere_data(1500)
    state = torch.get_rng_state()
    first, *others = (
        gm.fit(gm.LocalGP(x, unit * y, fresh_kernel(), **settings)).log_likelihood + 1500 * np.log(unit)
        for unit, settings in ((1, {}), (1, {"seed": 1}), (1e-7, {}), (1, {"fit_terms": 200}))
    )
    # The value is the exact one, which has a slope at the optimum of the neighbours.
    assert others == pytest.approx([first] * 3, abs=0.03) and torch.get_rng_state().equal(state)


def test_useless_covariates_gain_what_they_should():
    x, y = sphere_data(3000)
    x = torch.cat((x, torch.randn(3000, 5)), -1)
    plain, more = (
        gm.fit(gm.LocalGP(x, y, our_kernel(active_dims=[0, 1, 2]), mean=gm.Trend(columns), fit_terms=300))
        for columns in ([], [3, 4, 5, 6, 7])
    )
    gain = more.log_likelihood - plain.log_likelihood
    squares = sum((value / error) ** 2 for name, (value, error) in more.estimates.items() if "column" in name)
    assert 0 < gain < 10.3 and gain == pytest.approx(squares / 2, abs=0.1)
    assert more.aic - plain.aic == pytest.approx(10 - 2 * gain)


def test_past_the_limit_a_weighted_sample_stands_for_all_terms(monkeypatch):
    x, y = sphere_data(6000)
    whole = gm.fit(gm.LocalGP(x, y, fresh_kernel(), fit_neighbours=10))
    monkeypatch.setattr(surrogates, "MOST_TERMS", 2000)
    part = gm.fit(gm.LocalGP(x, y, fresh_kernel(), fit_neighbours=10))
    assert "of its 6,000 terms" in part.message and "terms" not in whole.message
    assert part.log_likelihood == pytest.approx(whole.log_likelihood, abs=0.05 * 6000)
    (value, error), (best, least) = part.estimates["noise"], whole.estimates["noise"]
    assert abs(value - best) < 3 * error and 1.4 * least < error < 2.5 * least
    assert "terms" not in gm.fit(gm.LocalGP(x, y, fresh_kernel(), fit_neighbours=10, fit_terms=None)).message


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
