"""Universal kriging against its textbook system of equations."""

import geoopt
import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import quad
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.stats import multivariate_normal, norm

import gpytorch_metric as gm

from ..oracle import (
    SubclassGP,
    assert_close,
    assert_same_gradients,
    covariance_of,
    log_likelihood,
    metric_gp,
    our_kernel,
    sphere_data,
)


def covariates(x):
    return torch.stack((x[..., 2], x[..., 0] * x[..., 1]), -1)


def design(x):
    return torch.cat((torch.ones_like(x[..., :1]), covariates(x)), -1)


def trend_data(count, **options):
    x, y = sphere_data(count, **options)
    return x, y + 40 + 3 * x[:, 2]


def noisy_gram(model, x):
    return covariance_of(model)(x, x) + model.likelihood.noise * torch.eye(len(x), device=x.device)


def kriging(model, x, y, test):
    """The mean and covariance from the system with Lagrange multipliers."""
    k, rows = covariance_of(model), design(x)
    system = torch.cat(
        (torch.cat((noisy_gram(model, x), rows), 1), torch.cat((rows.T, x.new_zeros(3, 3)), 1))
    )
    right = torch.cat((k(x, test), design(test).T))
    weights = torch.linalg.solve(system, right)
    return y @ weights[: len(x)], k(test, test) - right.T @ weights


def with_trend(x, y):
    return metric_gp(x, y, mean=gm.Trend(covariates))


@pytest.mark.parametrize(
    "build", [with_trend, lambda x, y: SubclassGP(x, y, mean=gm.Trend(covariates)).eval()]
)
def test_predictions_and_their_gradients(build, device):
    (x, y), (test, _) = trend_data(40, device=device), trend_data(6, device=device)
    model = build(x[:2], y[:2]).observe(x[2:], y[2:])
    found, (mean, covariance) = model(test.requires_grad_()), kriging(model, x, y, test)
    assert_close(found.mean, mean)
    assert_close(found.covariance_matrix, covariance)
    assert_close(found[2:4].variance, covariance.diagonal()[2:4])
    assert_same_gradients(
        found.mean + found.variance, mean + covariance.diagonal(), [test, *model.parameters()]
    )


def test_fantasies_in_batches():
    (x, y), (test, _), (more, outcomes) = trend_data(30), trend_data(4), sphere_data(3, 2)
    model = with_trend(x, y)
    found = model.get_fantasy_model(more.requires_grad_(), outcomes)(test)
    for batch in range(3):
        mean, covariance = kriging(model, torch.cat((x, more[batch])), torch.cat((y, outcomes[batch])), test)
        assert_close(found.variance[batch], covariance.diagonal())
        assert_close(found.mean[batch], mean)
        assert_same_gradients(found.mean[batch], mean, [more], 1e-6)


def test_the_likelihood_and_the_coefficients_are_those_of_generalised_least_squares(device):
    x, y = trend_data(50, device=device)
    model = with_trend(x, y)
    gram, rows = noisy_gram(model, x), design(x)
    covariance = torch.linalg.inv(rows.T @ torch.linalg.solve(gram, rows))
    best = covariance @ rows.T @ torch.linalg.solve(gram, y)
    for found, expected in zip(model.current_posterior().coefficients(), (best, covariance), strict=True):
        assert_close(found, expected)
    found, expected = (
        log_likelihood(model),
        torch.distributions.MultivariateNormal(rows @ best, gram).log_prob(y) / 50,
    )
    assert_close(found, expected)
    assert_same_gradients(found, expected, list(model.parameters()))
    slopes = [
        torch.autograd.grad(value, model.likelihood.raw_noise, create_graph=True)[0]
        for value in (found, expected)
    ]
    assert_same_gradients(*slopes, list(model.parameters()))


@pytest.mark.parametrize("groups", [None, np.arange(30) % 4])
def test_leaving_out_solves_the_coefficients_again(groups):
    x, y = trend_data(30)
    model = with_trend(x, y)
    found, labels = model.leave_one_out(groups), np.arange(30) if groups is None else groups
    for row in range(0, 30, 3):
        mean, variance = kriging(model, x[labels != labels[row]], y[labels != labels[row]], x[row, None])
        assert_close(found.mean[row], mean[0])
        assert_close(found.variance[row], variance[0, 0])


def test_scores():
    x, y = sphere_data(20)
    found = metric_gp(x, y).leave_one_out()
    errors, spreads = (y - found.mean).numpy(), found.predictive_variance.sqrt().numpy()
    areas = [
        quad(lambda t, s=s: norm.cdf(t / s) ** 2, -20, e)[0]
        + quad(lambda t, s=s: norm.sf(t / s) ** 2, e, 20)[0]
        for e, s in zip(errors, spreads, strict=True)
    ]
    assert found.crps == pytest.approx(np.mean(areas))
    assert found.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert found.coverage == np.mean(norm.sf(abs(errors) / spreads) >= 0.025)


def test_watches_paths_and_designs_carry_the_trend():
    (x, y), (test, _) = trend_data(12), trend_data(5)
    model = with_trend(x[:10], y[:10])
    watch = model.watch(test)
    mean, covariance = kriging(model.observe(x[10:], y[10:]), x, y, test)
    assert_close(watch.mean, mean)
    assert_close(watch.variance, covariance.diagonal())
    values = model.sample_paths(3000, features=2048)(test)
    assert_close(values.mean(0) - 40, mean - 40, 0.08)
    torch.testing.assert_close(values.var(0), covariance.diagonal(), rtol=0.15, atol=0)
    gains = covariance.square().mean(0) / (covariance.diagonal() + 0.01)
    assert_close(gm.design.variance_reduction(model, test), gains)


def test_missing_targets():
    (x, y), (test, _) = trend_data(20), trend_data(3)
    with gpytorch.settings.observation_nan_policy("mask"):
        model = with_trend(x, y.index_fill(0, torch.tensor(0), torch.nan))
        assert_close(model(test).mean, kriging(model, x[1:], y[1:], test)[0])
        assert_close(20 * log_likelihood(model), 19 * log_likelihood(with_trend(x[1:], y[1:])))


def table_model(table, y, features):
    return gm.MetricGP(table, y, our_kernel(active_dims=[0, 1, 2]), gm.Trend(features), 0.01).eval()


def test_named_covariates_in_any_units():
    x, y = trend_data(40)
    table = pd.DataFrame(x.numpy(), columns=list("xyz")).assign(
        day=np.random.default_rng(0).uniform(0, 30, 40)
    )
    unix = table.assign(day=1.7e9 + 86_400 * table["day"])
    days, seconds = (table_model(own[5:], y[5:], ["day", 2])(own[:5].iloc[:, ::-1]) for own in (table, unix))
    assert_close(seconds.mean, days.mean)
    assert_close(seconds.variance, days.variance)


def test_bad_covariates_and_groups_are_named():
    x, y = trend_data(20)
    table = pd.DataFrame(x.numpy(), columns=list("xyz"))
    table = table.assign(kelvin=table["z"] + 273.15, coast=np.arange(20) < 5)
    model = table_model(table, y, ["coast"])
    for message, call in {
        "kelvin is a combination of intercept, z": lambda: gm.fit(table_model(table, y, ["z", "kelvin"])),
        "'height' is missing": lambda: table_model(table, y, ["height"])(table),
        "coast": lambda: model(table.drop(columns="coast")),
        "Row 3 of x": lambda: model(table.assign(coast=np.where(np.arange(20) == 3, np.nan, 1))),
        "2 observations cannot determine": lambda: with_trend(x[:2], y[:2])(x),
        "20 observations": lambda: model.leave_one_out([1, 2]),
        "Row 19 of groups": lambda: model.leave_one_out(["a"] * 19 + [None]),
        "Without row 0 and its group": lambda: model.leave_one_out(np.arange(20) // 5),
        "its trend has other": lambda: table_model(table, y, ["z"]).load_checkpoint(model.checkpoint()),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_fit_of_several_passes_maximises_the_likelihood_in_each():
    """A parameter on a manifold takes several passes, and the trend's estimates are read between them."""

    class SingleIndex(gm.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean_module = gm.Trend()
            self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
            self.axis = geoopt.ManifoldParameter(torch.tensor([1.0, 0, 0]), geoopt.Sphere())

        def forward(self, x):
            covariance = self.covar_module(x @ self.axis[:, None])
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), covariance)

    x, axis = torch.randn(60, 3).double(), torch.tensor([0.8, 0.6, 0]).double()
    y = (x @ axis).sin() + 2 + 0.1 * torch.randn(60)
    result = gm.fit(model := SingleIndex(x, y).double())
    with torch.no_grad():
        gram = model.forward(x).covariance_matrix + model.likelihood.noise * torch.eye(60)
    intercept = torch.full_like(y, result.estimates["intercept"].value)
    expected = torch.distributions.MultivariateNormal(intercept, gram).log_prob(y)
    assert result.log_likelihood == pytest.approx(expected.item(), abs=1e-6)
    assert (model.axis @ axis).abs() > 0.99


@pytest.mark.parametrize("offset", ["known", 3, lambda x: x[..., 3]])
@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP, gm.VecchiaGP])
def test_an_offset_is_taken_off_the_targets(family, offset):
    x, y = trend_data(40)
    known = 50 * torch.randn(40, dtype=x.dtype)
    table = pd.DataFrame(x.numpy(), columns=list("xyz")).assign(known=known.numpy())

    def build(points, targets, **options):
        kernel = gpytorch.kernels.ScaleKernel(
            gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5), active_dims=[0, 1, 2])
        )
        return family(points, targets, kernel, gm.Trend(["z"], **options))

    model = build(None, None, offset=offset).observe(table[:35], (y + known)[:35])
    plain = build(table[:35], y[:35])
    assert gm.fit(model).log_likelihood == pytest.approx(gm.fit(plain).log_likelihood, abs=1e-5)
    loaded = build(None, None, offset=offset).load_checkpoint(model.checkpoint())
    assert_close(loaded(table[35:]).mean, plain(table[35:]).mean + known[35:], 1e-4)
    assert_close(model.leave_one_out().mean, plain.leave_one_out().mean + known[:35], 1e-4)
    assert_close(*(gm.diagnostics.variogram(own).semivariance for own in (model, plain)))
    with pytest.raises(ValueError, match="mean"):
        build(None, None).load_checkpoint(model.checkpoint())


def test_an_offset_of_values_is_refused():
    with pytest.raises(TypeError, match="make them a column"):
        gm.Trend(offset=np.ones(5))


def test_the_plain_likelihood_is_reported_where_the_data_looks_like_noise():
    # On these points the signal vanishes, and the fit ends by sharing the variance with it again.
    generator = torch.Generator().manual_seed(43)
    x = torch.rand(14, 4, dtype=torch.float64, generator=generator)
    y = x[:, 2:].sum(-1) + 0.3 * torch.randn(14, dtype=torch.float64, generator=generator)
    place = gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5), active_dims=[0, 1])
    result = gm.fit(gm.MetricGP(x, y, gpytorch.kernels.ScaleKernel(place), gm.Trend([2, 3])))
    noise, scale, length, *coefficients = (value for value, _ in result.estimates.values())
    gaps = 3**0.5 * torch.cdist(x[:, :2], x[:, :2]).numpy() / length
    level = np.column_stack((np.ones(14), x[:, 2:])) @ coefficients
    expected = multivariate_normal(level, scale * (1 + gaps) * np.exp(-gaps) + noise * np.eye(14)).logpdf(y)
    assert scale > 0.005 * noise
    assert (result.log_likelihood, result.aic) == pytest.approx((expected, 12 - 2 * expected))


@pytest.mark.parametrize(("family", "count"), [(gm.MetricGP, 60), (gm.MetricGP, 270), (gm.LocalGP, 270)])
def test_many_covariates_are_fitted_by_the_likelihood_of_their_contrasts(family, count, device):
    x = torch.randn(count, 16, dtype=torch.float64)
    y = x[:, 0].mul(2).sin() + 0.3 * x[:, 1:].sum(-1) + 0.3 * torch.randn(count)
    kernel = gpytorch.kernels.ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(1.5), active_dims=[0]))
    result = gm.fit(family(x.to(device), y.to(device), kernel.to(device), gm.Trend(range(1, 16))))
    features, targets = np.column_stack((np.ones(count), x[:, 1:])), y.numpy()
    contrasts, gaps = null_space(features.T), 3**0.5 * (x[:, :1] - x[:, 0]).abs().numpy()

    def gram(logs):
        noise, scale, length = np.exp(logs)
        return scale * (1 + gaps / length) * np.exp(-gaps / length) + noise * np.eye(count)

    def loss(logs):
        return -multivariate_normal(cov=contrasts.T @ gram(logs) @ contrasts).logpdf(targets @ contrasts)

    found = np.log([result.estimates[name].value for name in ("noise", "outputscale", "lengthscale")])
    assert result.converged and loss(found) < minimize(loss, np.log([0.1, 1, 1])).fun + 1e-3
    solved = np.linalg.solve(gram(found), features)
    level = features @ np.linalg.solve(features.T @ solved, solved.T @ targets)
    assert result.log_likelihood == pytest.approx(multivariate_normal(level, gram(found)).logpdf(targets))
