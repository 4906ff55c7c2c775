"""Averages over hyperparameters, against grids and Markov chains on dense formulas."""

import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.priors import GammaPrior, UniformPrior
from scipy import special, stats

import gpytorch_metric as gm

from ..oracle import assert_close


def kernel(width=2, **options):
    return ScaleKernel(gm.ChordalKernel(gm.Euclidean(width), gm.Matern(1.5), **options))


def readings(count, width=2):
    x = torch.rand(count, width, dtype=torch.float64)
    return x, (5 * x[:, 0]).sin() + x[:, -1] + 0.15 * torch.randn(count, dtype=x.dtype)


def dense(x, y, queries, lengthscales, signal, noise):
    """The log-likelihood and a reading's moments at many settings, with a flat prior on the mean."""
    points = torch.cat((x, queries)) / lengthscales.unsqueeze(-2)
    r = 3**0.5 * torch.cdist(points, points[:, : len(x)])
    gram, cross = (signal[:, None, None] * (1 + r) * (-r).exp()).split([len(x), len(queries)], 1)
    inverse = torch.linalg.inv(gram + noise[:, None, None] * torch.eye(len(x)))
    precision, weights = inverse.sum((1, 2)), cross @ inverse
    level = (inverse @ y).sum(-1) / precision
    residual = (y - level[:, None]).unsqueeze(-1)
    score = (inverse.logdet() - precision.log() - (residual.mT @ inverse @ residual).flatten()) / 2
    variance = (
        (signal + noise)[:, None]
        - (weights * cross).sum(-1)
        + (1 - weights.sum(-1)) ** 2 / precision[:, None]
    )
    return score, level[:, None] + (weights @ residual).squeeze(-1), variance


def assert_matches(model, queries, weights, means, variances, tolerance):
    mean = weights @ means
    deviation, response = (weights @ (variances + (means - mean).square())).sqrt(), model.response(queries)
    assert ((response.mean - mean).abs() < tolerance * deviation).all()
    assert (response.stddev / deviation).log().square().mean().sqrt() < 0.7 * tolerance
    below = weights @ torch.special.ndtr((response.quantile(0.975) - means) / variances.sqrt())
    assert ((below - 0.975).abs() < tolerance / 8).all()


@pytest.mark.parametrize("given", [None, "lengthscale", "noise"])
def test_against_draws_from_the_prior(given):
    """The documented priors, or the user's for one parameter, weighed by the dense likelihood."""
    (x, y), queries = readings(10), torch.rand(5, 2, dtype=torch.float64)
    uniforms = stats.qmc.Sobol(3, seed=1).random(2**13)
    normals = torch.from_numpy(special.ndtri(uniforms))
    lengthscales = torch.pdist(x).median() * (1.2 * normals[:, :1] - 0.7).exp()
    signal = y.var(correction=0) * (1.5 * normals[:, 1] + 0.7).exp()
    noise = 0.1 * signal * (2 * normals[:, 2]).exp()
    model = gm.MetricGP(
        x, y, kernel(lengthscale_prior=GammaPrior(2.0, 20.0) if given == "lengthscale" else None)
    )
    if given == "lengthscale":
        lengthscales = torch.from_numpy(stats.gamma.ppf(uniforms[:, :1], 2, scale=1 / 20))
    if given == "noise":
        model.likelihood.noise_covar.register_prior("noise_prior", UniformPrior(0.3, 0.5), "noise")
        noise = torch.from_numpy(0.3 + 0.2 * uniforms[:, 2])
    score, *moments = dense(x, y, queries, lengthscales, signal, noise)
    assert_matches(gm.FullyBayesian(model, draws=200), queries, score.softmax(0), *moments, 0.06)


def test_many_lengthscales_against_a_markov_chain():
    (x, y), queries = readings(25, 4), torch.rand(5, 4, dtype=torch.float64)
    medians = torch.stack([2 * torch.pdist(column[:, None]).median() for column in x.T])

    def at(normals):
        signal = y.var(correction=0) * (1.5 * normals[:, 4] + 0.7).exp()
        lengthscales, noise = (
            medians * (1.2 * normals[:, :4] - 0.7).exp(),
            0.1 * signal * (2 * normals[:, 5]).exp(),
        )
        score, *moments = dense(x, y, queries, lengthscales, signal, noise)
        return score - normals.square().sum(-1) / 2, *moments

    state, kept = torch.zeros(60, 6, dtype=x.dtype), []
    score = at(state)[0]
    for step in range(300):
        trial = state + 0.4 * torch.randn_like(state)
        moved = (new := at(trial)[0]) - score > torch.rand(len(state)).log()
        state, score = trial.where(moved[:, None], state), new.where(moved, score)
        kept += [state] * (step >= 100 and step % 10 == 0)
    _, means, variances = at(torch.cat(kept))
    model = gm.FullyBayesian(gm.MetricGP(x, y, kernel(4, ard_num_dims=4)), draws=64)
    assert_matches(model, queries, torch.ones_like(means[:, 0]).softmax(0), means, variances, 0.12)


def test_no_units_and_no_trace(device, dtype):
    x, y = (part.to(device, dtype) for part in readings(12))
    model, queries = gm.MetricGP(x, y, kernel()), x[:4] + 0.05
    before, state = pickle.dumps(model.state_dict()), torch.get_rng_state()
    plain = gm.FullyBayesian(model)(queries)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in pickle.loads(before).items())
    scaled = gm.FullyBayesian(gm.MetricGP(1e3 * x, 1e-4 * (y + 7), kernel()))(1e3 * queries)
    assert_close(1e4 * scaled.mean - 7, plain.mean, 1e-3)
    assert_close(1e4 * scaled.stddev, plain.stddev, 1e-3)


def test_observing_is_starting_afresh():
    x, y = readings(12)
    model = gm.FullyBayesian(gm.MetricGP(None, None, kernel().double()))
    assert_close(model(x).mean, 0 * y, 0)
    for rows in (slice(1), slice(1, 2), slice(2, None)):
        assert model.observe(x[rows], y[rows])(x).variance.isfinite().all()
    with pytest.raises(ValueError, match="Row 0 of y"):
        model.observe(x[0], np.nan)
    fresh = gm.FullyBayesian(gm.MetricGP(x, y, kernel()))
    for other in (model, pickle.loads(pickle.dumps(model))):
        assert_close(other(x + 0.1).variance, fresh(x + 0.1).variance, 1e-8)


def test_exact_readings_of_a_censored_model_get_the_regressions_intervals():
    # A fit to these ends at no noise.
    x = torch.tensor([6, 11, 18, 22, 23, 46, 50, 56, 58, 71], dtype=torch.float64)[:, None]
    y = (x[:, 0] / 20).sin()
    censored = gm.LatentGP(x, torch.stack((y, y), -1), kernel(1), gm.Censored())
    found, expected = (
        gm.FullyBayesian(model).response(x).stddev for model in (censored, gm.MetricGP(x, y, kernel(1)))
    )
    assert (found / expected).log().abs().max() < 0.3


def test_a_derivative_may_be_the_first_call():
    x, y = readings(8)
    model = gm.FullyBayesian(gm.MetricGP(x, y, kernel()), draws=4)
    slopes = torch.func.jacrev(lambda rows: model(rows).mean)(x[:2] / 2)
    frozen = [torch.func.jacrev(member.freeze().mean)(x[:2] / 2) for member in model.members()]
    assert_close(slopes, torch.stack(frozen).mean(0), 1e-8)
    with pytest.raises(TypeError, match="members"):
        model.freeze()


def test_samples_have_the_moments():
    x, y = readings(10)
    prediction = gm.FullyBayesian(gm.MetricGP(x, y, kernel(), mean=gm.Trend([1])))(x[:3] + 0.1)
    errors = (prediction.sample(40_000) - prediction.mean) / prediction.stddev
    assert_close(
        errors.T @ errors / len(errors),
        prediction.covariance_matrix / prediction.stddev.outer(prediction.stddev),
        0.05,
    )


def test_other_models():
    x, y = readings(15)
    held = kernel()
    held.base_kernel.raw_lengthscale.requires_grad_(False)
    members = gm.FullyBayesian(gm.LocalGP(x, y, held, noise=0.02)).members()
    assert len({member.covar_module.base_kernel.lengthscale.item() for member in members}) == 1
    assert len({member.covar_module.outputscale.item() for member in members}) > 8
    counts = gm.FullyBayesian(gm.LatentGP(x, (20 * y.exp()).round(), kernel(), gm.LogPoisson()), draws=6)
    low, high = counts.response(x).quantile([0.025, 0.975])
    assert ((low <= 20 * y.exp()) & (20 * y.exp() <= high) & (low % 1 == 0)).all()
    with pytest.raises(TypeError, match="keeps its data"):
        gm.FullyBayesian(gm.RecursiveGP(kernel(), x))


def test_regressor_widens_its_deviations_on_small_data():
    pytest.importorskip("sklearn")
    x, y = readings(9)
    regressor, queries = gm.sklearn.GPRegressor(kernel()).fit(x.numpy(), y.numpy()), x.numpy() + 0.2
    mean, deviation = regressor.predict(queries, return_std=True, noisy=True)
    averaged = gm.FullyBayesian(gm.MetricGP(x, y, kernel())).response(queries)
    assert np.array_equal(mean, regressor.predict(queries))
    assert np.allclose(
        deviation**2, averaged.variance.numpy() + (averaged.mean.numpy() - mean) ** 2, rtol=1e-3
    )
    assert np.allclose(regressor.predict(queries, return_cov=True, noisy=True)[1].diagonal(), deviation**2)


def test_another_noise_for_a_reading_is_seen():
    x, y = readings(10, 1)
    model = gm.FullyBayesian(gm.MetricGP(x, y, kernel(1)), draws=4).observe([[0.5]], [3.0], noise=1e-4)
    assert model([[0.5]]).mean > 2.9
    model.model.forget(-1)
    model.observe([[0.5]], [3.0], noise=100.0)
    assert_close(model([[0.5]]).mean, gm.FullyBayesian(model.model, draws=4)([[0.5]]).mean)
