"""Shares, censored readings and amounts, against Markov chains on densities from SciPy."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.means import ConstantMean
from scipy import special, stats

import gpytorch_metric as gm

from ..oracle import assert_close
from .problems import PLANE, matern, plane_kernel
from .test_latent import slice_sampler


def tweedie_density(y, latent, dispersion=1.5, power=1.4, most=40):
    """By its definition: a Poisson number of gamma-distributed amounts."""
    counts, mean = np.arange(1, most).reshape(-1, *[1] * np.ndim(latent)), np.exp(latent)
    expected, shapes = mean ** (2 - power) / (dispersion * (2 - power)), counts * (2 - power) / (power - 1)
    scale, amount = dispersion * (power - 1) * mean ** (power - 1), np.where(y > 0, y, 1)
    poisson = counts * np.log(expected) - expected - special.gammaln(counts + 1)
    gamma = shapes * np.log(amount / scale) - amount / scale - special.gammaln(shapes) - np.log(amount)
    return np.where(y > 0, special.logsumexp(poisson + gamma, 0), -expected)


def censored_density(y, latent):
    lower, upper = ((bound - latent) / 0.3 for bound in y.T)
    inside = np.log(np.maximum(special.ndtr(upper) - special.ndtr(lower), 1e-300))
    return np.where(y[:, 0] == y[:, 1], -(lower**2) / 2 - np.log(0.3 * math.sqrt(2 * math.pi)), inside)


def shares(latent):
    trials = torch.randint(0, 12, latent.shape).double()
    return torch.stack((torch.binomial(trials, latent.sigmoid()), trials), -1)


def bounds(latent):
    """Readings that are exact, rounded down to a whole number, below a limit or above one."""
    y = latent + 0.3 * torch.randn_like(latent)
    pairs = torch.stack((y, y), -1)
    pairs[::3] = torch.stack((y.floor(), y.floor() + 1), -1)[::3]
    pairs[y < -0.5], pairs[y > 1.2] = y.new_tensor([-math.inf, -0.5]), y.new_tensor([1.2, math.inf])
    return pairs


def having(likelihood, **values):
    for name, value in values.items():
        setattr(likelihood.double(), name, value)
    return likelihood


#: A class, its true parameters, targets for latent values, and their log-density.
KINDS = {
    "binomial": (
        gm.Binomial,
        {},
        shares,
        lambda y, f: stats.binom.logpmf(y[:, 0], y[:, 1], special.expit(f)),
    ),
    "censored": (gm.Censored, {"noise": 0.09}, bounds, censored_density),
    "gamma": (
        gm.LogGamma,
        {"dispersion": 0.5},
        lambda f: f.exp() * torch.distributions.Gamma(2.0, 2.0).sample(f.shape),
        lambda y, f: stats.gamma.logpdf(y, 2, scale=np.exp(f) / 2),
    ),
    "tweedie": (
        gm.LogTweedie,
        {"dispersion": 1.5, "power": 1.4},
        lambda f: having(gm.LogTweedie(), dispersion=1.5, power=1.4)(f).sample(),
        lambda y, f: tweedie_density(y, f, most=18),
    ),
}


def simulated(name, count):
    x = torch.rand(count, 2, dtype=torch.float64)
    lower = torch.linalg.cholesky(matern(x, x, 1.5, 0.4) + 1e-8 * torch.eye(count))
    latent = lower @ torch.randn(count, dtype=x.dtype)
    return x, KINDS[name][2](latent), latent


def true_model(name, x, y):
    kind, values, *_ = KINDS[name]
    return gm.LatentGP(x, y, plane_kernel(1.5, 0.4, 1.0), having(kind(), **values), 0.0)


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_against_a_markov_chain(name):
    x, y, _ = simulated(name, 18)
    model, density = true_model(name, x[:12], y[:12]), KINDS[name][3]

    def oracle(latent):
        return SimpleNamespace(log_prob=lambda y: torch.from_numpy(density(y.numpy(), latent.numpy())))

    draws = slice_sampler(oracle, y[:12], matern(x, x, 1.5, 0.4), 1, steps=1000)
    latent = model(x[12:])
    assert ((latent.mean - draws.mean(0)).abs() < 0.12 * draws.std(0)).all()
    assert_close(latent.stddev / draws.std(0), torch.ones(6).double(), 0.07)
    expected = oracle(draws).log_prob(y[12:]).logsumexp(0) - math.log(len(draws))
    assert_close(model.log_predictive(x[12:], y[12:]), expected, 0.12)


@pytest.mark.parametrize(("dispersion", "power"), [(1.5, 1.4), (0.01, 1.9), (0.05, 1.05), (20.0, 1.6)])
def test_tweedie_density(dispersion, power):
    y, latent = np.array([0, 1e-4, 0.7, 3, 40]), np.log([0.5, 0.01, 1, 3, 38])
    found = having(gm.LogTweedie(), dispersion=dispersion, power=power)(torch.tensor(latent)).log_prob(
        torch.tensor(y)
    )
    assert np.allclose(found.detach(), tweedie_density(y, latent, dispersion, power, 3000), atol=1e-6)


@pytest.mark.parametrize("name", KINDS)
def test_fit_in_any_units(name, device):
    x, y, latent = (part.to(device) for part in simulated(name, 150))
    kind, values, *_ = KINDS[name]
    unit = 1.0 if name == "binomial" else 1e5
    model = gm.LatentGP(x, unit * y, ScaleKernel(gm.ChordalKernel(PLANE, gm.Matern(1.5))), kind())
    informed = true_model(name, x, y).to(device)
    informed.mean_module = ConstantMean().to(x)
    estimates = gm.fit(informed).estimates
    assert gm.fit(model).converged
    found = model(x)
    mean, deviation = (
        (found.mean / unit, found.stddev / unit)
        if name == "censored"
        else (found.mean - math.log(unit), found.stddev)
    )
    assert ((mean - informed(x).mean).abs() < 0.1 * deviation).all()
    assert ((mean - latent).abs() < 1.96 * deviation).double().mean() > 0.8
    for parameter, value in values.items():
        assert abs(estimates[parameter].value - value) < 3 * estimates[parameter].standard_error < 2 * value


@pytest.mark.parametrize("name", ["binomial", "censored"])
def test_two_columns_are_observed_and_saved(name):
    x, y, _ = simulated(name, 20)
    table = pd.DataFrame(y.numpy(), columns=["first", "second"])
    model = true_model(name, x[:15], table[:15]).observe(x[15], y[15].tolist())
    model.observe(x[16:], table[16:][["second", "first"]]).forget(0)
    expected = true_model(name, x[1:], y[1:])
    loaded = true_model(name, None, None).load_checkpoint(model.checkpoint())
    assert_close(loaded(x).mean, expected(x).mean, 1e-9)
    assert model.leave_one_out().log_probability.shape == (19,)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("binomial", [5, 3], "5 successes in 3 trials"),
        ("binomial", [0.5, 1], "whole numbers"),
        ("binomial", [1, math.inf], "not finite"),
        ("censored", [2, 1], "lower bound comes first"),
        ("censored", [math.inf, math.inf], "lower bound comes first"),
        ("censored", [math.nan, 1], "not finite"),
        ("gamma", 0, "use LogTweedie"),
        ("gamma", -1, "above zero"),
        ("tweedie", -1, "zero or more"),
    ],
)
def test_bad_targets_are_named_by_row(name, bad, message):
    x, y, _ = simulated(name, 8)
    model, wrong = true_model(name, x, y), y.clone()
    wrong[4] = torch.tensor(bad)
    for call in (lambda: true_model(name, x, wrong), lambda: model.observe(x, wrong)):
        with pytest.raises(ValueError, match=f"Row 4 of y .*{message}"):
            call()
    assert len(model.train_targets) == 8
