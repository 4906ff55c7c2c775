import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric import diagnostics

from ..devices import strict_devices
from .problems import NOISE, SCALE, SPHERE, gram, matern, model_at, points_on, rkhs_function, weights


def errors_of_prior_draws(x, points, draws):
    """The whole experiment: draw a function, observe it with noise, and subtract the posterior mean."""
    both = torch.cat((x, points))
    f = torch.randn(draws, len(both), dtype=x.dtype) @ torch.linalg.cholesky(gram(both, both)).mT
    y = f[:, : len(x)] + NOISE**0.5 * torch.randn(draws, len(x), dtype=x.dtype)
    return (f[:, len(x) :] - y @ weights(x, points)).abs()


@pytest.mark.parametrize(("n", "size"), [(1, 200), (60, 1), (60, 200), (400, 200)])
def test_bounds_and_band_hold_for_prior_draws(n, size):
    x, points = points_on(SPHERE, n), points_on(SPHERE, size)
    model, errors = model_at(x), errors_of_prior_draws(x, points, 4000)
    largest, bounds = errors.amax(1), diagnostics.uniform_bounds(model, points)
    assert largest.mean() <= bounds.expected == min(bounds.dudley, bounds.union) < 2.5 * largest.mean()
    for bound in (bounds.markov, bounds.concentration, bounds.union_tail):
        # On one point the union bound is exact, so allow three standard errors of the simulation.
        assert (largest <= bound).double().mean() >= (0.94 if size == 1 else 0.95)
    assert bounds.bound < 1.3 * largest.quantile(0.95)

    band, sidak = (diagnostics.credible_band(model, points, draws=draws) for draws in (10_000, None))
    assert 0.93 <= (errors <= band.half_width).all(1).double().mean() <= 0.97
    assert (errors <= sidak.half_width).all(1).double().mean() >= 0.94
    assert_close((band.lower + band.upper) / 2, model(points).mean)
    assert all(
        "drawn from the prior" in c and "not on the continuum" in c for c in (bounds.covers, band.covers)
    )
    assert f"{bounds.bound:.3g}" in str(bounds)


def test_closed_forms_for_independent_points():
    kernel, points = gm.MetricKernel(gm.Euclidean(1), gm.Gaussian()), 100.0 * torch.arange(50).double()
    bounds = diagnostics.uniform_bounds(kernel, points, 0.9)
    assert bounds.dudley == pytest.approx(1 + 8 * 2**0.5 * math.sqrt(2 * math.log(50)))
    assert bounds.markov == pytest.approx(10 * bounds.dudley)
    assert bounds.union == pytest.approx(math.sqrt(2 * math.log(100)))
    assert bounds.union_tail == pytest.approx(stats.norm.isf(0.1 / 100))
    exact = stats.norm.ppf((1 + 0.9 ** (1 / 50)) / 2)
    assert diagnostics.credible_band(kernel, points, 0.9, draws=None).multiplier == pytest.approx(exact)
    assert diagnostics.credible_band(kernel, points, 0.9).multiplier == pytest.approx(exact, rel=0.01)


def test_points_without_variance_and_repeats():
    x = points_on(SPHERE, 10)
    model = model_at(x, noise=0.0)
    assert diagnostics.uniform_bounds(model, x).bound < 1e-6
    assert diagnostics.credible_band(model, x).half_width.max() < 1e-6
    assert diagnostics.pointwise_bound(model, x, 1.0).half_width.max() < 1e-6
    repeated = diagnostics.credible_band(matern(), x[:1].repeat(30, 1))
    assert repeated.multiplier == pytest.approx(1.96, abs=0.06)


def test_the_bound_for_a_fixed_function():
    (function, norm, _), x, points = rkhs_function(), points_on(SPHERE, 80), points_on(SPHERE, 100)
    noise = 0.01 + 0.2 * x[:, 2].square()
    model, w = model_at(x, noise=noise), weights(x, points, noise)
    errors = (function(x) + noise.sqrt() * torch.randn(4000, 80).double()) @ w - function(points)
    bound = diagnostics.pointwise_bound(model, points, norm)
    assert_close(bound.noise_stddev.square(), noise @ w.square())
    # The worst function at t is k(t, .) - sum w_i k(x_i, .), scaled; its bias is its squared norm.
    worst = SCALE - 2 * (w * gram(x, points)).sum(0) + (w * (gram(x, x) @ w)).sum(0)
    assert_close(bound.bias, norm * worst.sqrt())
    assert ((function(x) @ w - function(points)).abs() <= bound.bias).all()
    assert (errors.square().mean(0).sqrt() <= bound.rmse).all()
    assert (errors.abs() <= bound.half_width).double().mean(0).min() >= 0.95
    everywhere = diagnostics.pointwise_bound(model, points, norm, simultaneous=True)
    assert (errors.abs() <= everywhere.half_width).all(1).double().mean() >= 0.95
    assert (
        "fixed function" in bound.covers and "separately" in bound.covers and "at once" in everywhere.covers
    )


def test_without_data_the_bound_is_cauchy_schwarz():
    model = gm.MetricGP(None, None, matern()).eval()
    bound = diagnostics.pointwise_bound(model, points_on(SPHERE, 3), 3.0)
    assert bound.half_width.tolist() == pytest.approx([3 * SCALE**0.5] * 3)
    assert diagnostics.posterior_mean_norm(model) == 0


@pytest.mark.parametrize("noise", [NOISE, 1e12])
def test_the_norm_of_the_posterior_mean(noise):
    x, y = points_on(SPHERE, 40), torch.randn(40).double()
    alpha = torch.linalg.solve(gram(x, x) + noise * torch.eye(40).double(), y - 3)
    model = gm.MetricGP(x, y, matern(), mean=3.0, noise=noise)
    expected = (alpha @ gram(x, x) @ alpha).sqrt().item()
    assert diagnostics.posterior_mean_norm(model) == pytest.approx(expected, rel=1e-7, abs=0)


def test_norm_bounds_rise_to_the_norm(dtype):
    (function, norm, centres), x = rkhs_function(), points_on(SPHERE, 300)
    points = torch.cat((x, x[:20], centres))
    found = diagnostics.rkhs_norm(matern(), points.to(dtype), (function(points) + 2).to(dtype), mean=2.0)
    assert (found.bounds.diff() >= 0).all() and found.growth < 1.05
    assert norm * (1 - 1e-4) < found.lower_bound <= norm
    first = function(x[:25])
    exact = (first @ torch.linalg.solve(gram(x[:25], x[:25]), first)).sqrt()
    assert found.bounds[24].item() == pytest.approx(exact.item(), rel=1e-4)


@pytest.mark.parametrize("offset", [300.0, 1e4, 1e5])
def test_rounded_values_about_a_large_mean_still_give_a_lower_bound(offset):
    x = points_on(SPHERE, 300)
    values = (gram(x, x[:1])[:, 0] / SCALE**0.5 + offset).float()
    assert 0.7 < diagnostics.rkhs_norm(matern(), x.flip(0), values.flip(0), mean=offset).lower_bound <= 1


def test_a_jump_is_not_in_the_rkhs():
    assert diagnostics.rkhs_norm(matern(), points_on(SPHERE, 600), lambda x: x[:, 0].sign()).growth > 1.5


@pytest.mark.parametrize(
    "build",
    [lambda: gm.ChordalKernel(SPHERE, gm.Gaussian()), lambda: gm.IntrinsicMaternKernel(SPHERE, math.inf)],
)
def test_a_singular_gram_matrix_still_gives_a_lower_bound(build):
    kernel, x = build().double(), points_on(SPHERE, 600)
    found = diagnostics.rkhs_norm(kernel, x[1:], lambda z: kernel(z, x[:1]).to_dense())
    assert 0.999 < found.lower_bound <= 1 + 1e-8


def test_types_and_devices(device, dtype):
    x = points_on(SPHERE, 30).to(device, dtype)
    model = model_at(x[:10])
    with strict_devices():
        found = [
            diagnostics.credible_band(model, x, draws=200).upper,
            diagnostics.pointwise_bound(model, x, 1.0).rmse,
            diagnostics.rkhs_norm(model.covar_module, x, x[:, 0]).bounds,
        ]
        assert diagnostics.uniform_bounds(model, x).bound > 0 < diagnostics.posterior_mean_norm(model)
    assert {(tensor.device, tensor.dtype) for tensor in found} == {(device, dtype)}


def test_refusals():
    x = points_on(SPHERE, 100)
    model = model_at(x)
    for match, call in {
        "empty": lambda: diagnostics.uniform_bounds(model, x[:0]),
        "level": lambda: diagnostics.credible_band(model, x, 95),
        "at least 10000": lambda: diagnostics.credible_band(model, x, 0.999, draws=100),
        "draws=None": lambda: diagnostics.credible_band(model, x.repeat(101, 1)),
        "norm must": lambda: diagnostics.pointwise_bound(model, x, math.inf),
        "Row 3": lambda: diagnostics.rkhs_norm(matern(), x, 1 / (torch.arange(100) - 3)),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
    with pytest.raises(TypeError, match="MetricGP"):
        diagnostics.posterior_mean_norm(gm.RecursiveGP(matern(), x))
    with pytest.raises(TypeError, match="from below"):
        diagnostics.pointwise_bound(model, x, diagnostics.rkhs_norm(matern(), x, x[:, 0]))
    indefinite = gm.GeodesicKernel(SPHERE, gm.Gaussian(), allow_indefinite=True)
    indefinite.lengthscale = 3.0
    with pytest.raises(gm.FactorizationError, match="no RKHS"):
        diagnostics.rkhs_norm(indefinite, x, x[:, 0])
