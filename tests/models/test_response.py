"""The distribution of a new reading, against SciPy's distributions on a fine grid of latent values."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.kernels import MultitaskKernel, ScaleKernel
from scipy import integrate, special, stats

import gpytorch_metric as gm

from ..oracle import assert_close


def line_kernel(variance=1.0):
    kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(1.5))).double()
    kernel.outputscale = variance
    return kernel


def having(likelihood, **values):
    for name, value in values.items():
        setattr(likelihood.double(), name, value)
    return likelihood


def tweedie_cdf(t, f, dispersion=2.0, power=1.4):
    counts, mean = np.arange(1, 150)[:, None], np.exp(f)
    expected = mean ** (2 - power) / (dispersion * (2 - power))
    sums = stats.gamma.cdf(
        t, counts * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mean ** (power - 1)
    )
    return (t >= 0) * (np.exp(-expected) + (stats.poisson.pmf(counts, expected) * sums).sum(0))


#: A likelihood, the latent mean and variance, and the distribution function of a reading given that value.
CASES = {
    "poisson": (gm.LogPoisson, 1.0, 1.5, lambda t, f: stats.poisson.cdf(t, np.exp(f))),
    "large counts": (gm.LogPoisson, 9.0, 0.1, lambda t, f: stats.poisson.cdf(t, np.exp(f))),
    "negative binomial": (
        lambda: having(gm.LogNegativeBinomial(), dispersion=0.5),
        1.0,
        0.5,
        lambda t, f: stats.nbinom.cdf(t, 2, 2 / (2 + np.exp(f))),
    ),
    "binomial": (gm.Binomial, 0.5, 2.0, lambda t, f: stats.binom.cdf(t, 30, special.expit(f))),
    "bernoulli": (
        likelihoods.BernoulliLikelihood,
        0.5,
        2.0,
        lambda t, f: stats.bernoulli.cdf(t, special.ndtr(f)),
    ),
    "gamma": (
        lambda: having(gm.LogGamma(), dispersion=2.0),
        -12.0,
        1.0,
        lambda t, f: stats.gamma.cdf(t, 0.5, scale=2 * np.exp(f)),
    ),
    "tweedie": (lambda: having(gm.LogTweedie(), dispersion=2.0, power=1.4), 0.5, 1.0, tweedie_cdf),
    "student": (
        lambda: having(likelihoods.StudentTLikelihood(), noise=0.01, deg_free=5.0),
        1e3,
        1.0,
        lambda t, f: stats.t.cdf(t, 5, f, 0.1),
    ),
    "censored": (
        lambda: having(gm.Censored(), noise=0.25),
        -3.0,
        1.0,
        lambda t, f: stats.norm.cdf(t, f, 0.5),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_a_fine_grid(name, device):
    make, mean, variance, given = CASES[name]
    model = gm.LatentGP(None, None, line_kernel(variance), make().double(), mean=mean).to(
        device, torch.float64
    )
    x = torch.zeros(1, 1, dtype=torch.float64, device=device)
    response = model.response(x, **({"trials": 30} if name == "binomial" else {}))
    nodes = np.linspace(-6, 6, 201 if name == "tweedie" else 1201)

    def cdf(t):
        return given(t, mean + variance**0.5 * nodes) @ special.softmax(-(nodes**2) / 2)

    levels = [0.02, 0.5, 0.9]
    for level, quantile in zip(levels, response.quantile(levels)[:, 0].tolist(), strict=True):
        assert cdf(np.nextafter(quantile, -np.inf)) - 3e-4 < level < cdf(quantile) + 3e-4
        assert response.probability_above(quantile).item() == pytest.approx(1 - cdf(quantile), abs=3e-4)
    draws = response.sample(100_000)[:, 0].sort().values
    assert abs(draws.mean() - response.mean) < 0.015 * response.stddev
    assert draws.std().item() == pytest.approx(response.stddev.item(), rel=0.1)
    spread = (draws * torch.linspace(-1, 1, len(draws), dtype=x.dtype, device=device)).mean()
    for y in (draws[90_000], draws[0] - 3 * response.stddev[0]):
        assert response.crps(y).item() == pytest.approx(((draws - y).abs().mean() - spread).item(), rel=0.02)


def test_counts_have_exact_moments_and_scores():
    response = gm.LatentGP(None, None, line_kernel(4.0), gm.LogPoisson(), mean=-1.0).response(np.zeros(1))
    mean = np.exp(1.0)
    assert response.mean.item() == pytest.approx(mean, rel=1e-9)
    assert response.variance.item() == pytest.approx(mean + mean**2 * np.expm1(4.0), rel=1e-9)
    nodes, counts = np.linspace(-7, 7, 401), np.arange(1500)
    cdf = stats.poisson.cdf(counts[:, None], np.exp(2 * nodes - 1)) @ special.softmax(-(nodes**2) / 2)
    assert response.crps(3).item() == pytest.approx(np.square(cdf - (counts >= 3)).sum(), rel=1e-3)


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP, gm.VecchiaGP, gm.RecursiveGP])
def test_gaussian_models(kind, device, dtype):
    x = torch.linspace(0, 3, 12, dtype=dtype, device=device)[:, None]
    kernel, y = line_kernel().to(device, dtype), x[:, 0].sin()
    model = (
        kind(kernel, x, noise=0.3).observe(x, y) if kind is gm.RecursiveGP else kind(x, y, kernel, noise=0.3)
    )
    was_training, response = model.training, model.response(x[:3] + 0.1)
    assert model.training == was_training and response.mean.dtype == dtype
    latent = model.eval()(x[:3] + 0.1)
    law = stats.norm(latent.mean.detach().cpu(), (latent.variance + 0.3).sqrt().detach().cpu())
    assert np.allclose(response.quantile(0.975).cpu(), law.ppf(0.975), atol=1e-5)
    assert np.allclose(response.probability_above([0.0, 1.0, 2.0]).cpu(), law.sf([0, 1, 2]), atol=1e-5)
    below, above = (
        integrate.quad(lambda t: law.cdf(t)[0] ** 2, -9, 1),
        integrate.quad(lambda t: law.sf(t)[0] ** 2, 1, 9),
    )
    assert response.crps(1.0)[0].item() == pytest.approx(below[0] + above[0], abs=1e-5)
    assert response.sample((4, 2)).shape == (4, 2, 3)


def test_error_bars_tasks_and_classes():
    x = torch.linspace(0, 3, 9, dtype=torch.float64)
    model = gm.MetricGP(x, x.sin(), line_kernel(), noise=gm.KnownNoise(0.1 + 0 * x)).eval()
    expected = model(x + 0.1).variance + model.likelihood.second_noise + 0.5
    assert_close(model.response(x + 0.1, noise=0.5).variance, expected, 1e-10)
    with pytest.raises(ValueError, match="noise="):
        model.response(x + 0.1)
    tasks = gm.MetricGP(x, torch.stack((x.sin(), x), -1), MultitaskKernel(line_kernel(), 2)).eval()
    assert_close(tasks.response(x[:3]).variance, tasks.likelihood(tasks(x[:3])).variance, 1e-10)
    assert tasks.response(x[:3]).quantile([0.1, 0.5, 0.6, 0.9]).shape == (4, 3, 2)
    softmax = likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    classes = gm.LatentGP(x, torch.arange(9) // 3, line_kernel(), softmax)
    assert_close(classes.response(x).probability_above(1), classes.probabilities(x)[:, 2], 1e-10)


def test_labels_and_bad_input():
    table = pd.DataFrame({"t": [0.0, 1.0, 2.0]}, index=list("abc"))
    y = pd.Series([1.0, 5.0, -2.0], index=table.index)
    response = gm.MetricGP(table, y, line_kernel()).response(table)
    assert_close(response.crps(y[::-1]), response.crps(y.to_numpy()), 0)
    with pytest.raises(ValueError, match="between 0 and 1"):
        response.quantile(95)
    with pytest.raises(ValueError, match="Row 1 of y is NaN"):
        response.crps([0.0, np.nan, 1.0])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        response.probability_above([0.0, 1.0])
    with pytest.raises(ValueError, match="whole numbers"):
        gm.LatentGP(None, None, line_kernel(), gm.Binomial()).response([0.0], trials=2.5)
