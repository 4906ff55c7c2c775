"""Fits to records, units and covariates that real tables hold."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MultitaskKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, LaplaceLikelihood, Likelihood, PoissonLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood

import gpytorch_metric as gm

PLANE, GLOBE = gm.Euclidean(2), gm.Sphere(2)


def scaled(nu=1.5, **options):
    return ScaleKernel(gm.ChordalKernel(PLANE, gm.Matern(nu), **options))


def field(x):
    return (5 * x[:, 0]).sin() * (4 * x[:, 1]).cos()


def points(count):
    return torch.rand(count, 2, dtype=torch.float64)


def error(model, x, truth):
    with torch.no_grad():
        return (model(x).mean - truth).square().mean().sqrt().item()


@pytest.mark.parametrize(("moved", "misread"), [(1e-12, 0), (1e-5, 0), (0, 1e-4), (1e-6, 1e-4)])
def test_copies_up_to_rounding_do_not_take_the_noise_away(moved, misread, device):
    torch.manual_seed(0)
    x, queries = points(80), points(200).to(device)
    y = field(x) + 0.3 * torch.randn(80)
    clean = gm.MetricGP(x.to(device), y.to(device), scaled())
    x = torch.cat((x, x[:40] + moved * torch.randn(40, 2)))
    copied = gm.MetricGP(
        x.to(device), torch.cat((y, y[:40] + misread * torch.randn(40))).to(device), scaled()
    )
    gm.fit(clean)
    assert "copies of other records" in gm.fit(copied).message
    assert error(copied, queries, field(queries)) < 1.25 * error(clean, queries, field(queries))


def test_records_that_are_alike_by_chance_are_no_copies():
    torch.manual_seed(0)
    x = points(30)
    x = torch.cat((x, x[:3] + 1e-4))
    result = gm.fit(gm.MetricGP(x, field(x), scaled(2.5)))
    assert result.converged and "copies" not in result.message


@pytest.mark.parametrize("likelihood", [gm.LogGamma, gm.LogTweedie, gm.Censored])
def test_copies_leave_a_latent_fit_as_it_is_without_them(likelihood):
    torch.manual_seed(0)
    x = points(40)
    y = field(x) + 0.3 * torch.randn(40)
    y = {
        gm.LogGamma: y.exp(),
        gm.LogTweedie: y.exp() * (y > -0.3),
        gm.Censored: torch.stack((y.where(y > -0.3, -math.inf), y.clamp_min(-0.3)), -1),
    }[likelihood]
    clean = gm.LatentGP(x, y, scaled(), likelihood())
    copied = gm.LatentGP(torch.cat((x, x[:20] + 1e-9)), torch.cat((y, y[:20])), scaled(), likelihood())
    gm.fit(clean)
    assert "20 copies of other records" in gm.fit(copied).message
    assert all(map(torch.allclose, copied.parameters(), clean.parameters()))


@pytest.mark.parametrize(("count", "noise"), [(6, 0.3), (60, 1e-3)], ids=["replicates", "little noise"])
def test_latent_records_that_are_alike_by_chance_are_no_copies(count, noise):
    torch.manual_seed(0)
    x = torch.linspace(0, 1, count, dtype=torch.float64).repeat(2)
    y = (3 * x).sin() + noise * torch.randn(2 * count)
    y[count] = y[0]
    kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(2.5)))
    assert "copies" not in gm.fit(gm.LatentGP(x, y.exp(), kernel, gm.LogGamma())).message


def test_a_tweedie_fit_does_not_depend_on_the_unit(device):
    torch.manual_seed(0)
    x = points(50).to(device)
    y = (field(x) + 0.5 * torch.randn(50).to(x)).exp() * (torch.rand(50).to(x) > 0.3)
    plain, small = (gm.fit(gm.LatentGP(x, unit * y, scaled(), gm.LogTweedie())) for unit in (1, 1e-9))
    assert small.evaluations == plain.evaluations
    power, power_error = plain.estimates["power"]
    assert small.estimates["power"] == pytest.approx((power, power_error), rel=1e-3)
    # In such a unit, nearly all the error of the dispersion is that of the power.
    dispersion, spread = small.estimates["dispersion"]
    assert dispersion == pytest.approx(plain.estimates["dispersion"].value * 1e-9 ** (2 - power), rel=1e-3)
    value, own_error = plain.estimates["dispersion"]
    assert spread / dispersion == pytest.approx(math.log(1e9) * power_error, abs=own_error / value)


@pytest.mark.parametrize(("lone", "count"), [("a", 4), ("c", 400)])
def test_a_level_with_one_count(lone, count, device):
    """Under a flat prior its rate is gamma-distributed, and the other rows learn nothing from it."""
    torch.manual_seed(0)
    x = points(40)
    table = pd.DataFrame(x.numpy(), columns=["x", "y"]).assign(soil=[lone, *"bbd" * 13])
    y = torch.poisson(5 * field(x).exp()).index_fill(0, torch.tensor(0), count)
    kernel = scaled(active_dims=[0, 1])
    model = gm.LatentGP(table, y, kernel, gm.LogPoisson(), gm.Trend(["soil"])).to(device)
    assert gm.fit(model).converged
    found, shape = model(table), torch.tensor(float(count))
    assert found.mean[0].item() == pytest.approx(shape.digamma().item(), abs=0.01)
    assert found.variance[0].item() == pytest.approx(shape.polygamma(1).item(), rel=0.01)
    rest = gm.LatentGP(table[1:], y[1:], kernel, gm.LogPoisson(), gm.Trend(["soil"])).to(device).eval()
    assert error(rest, table[1:], found.mean[1:]) < 2e-3


def test_copies_of_several_tasks():
    torch.manual_seed(0)
    x = points(50)
    y = torch.stack((field(x), -field(x)), -1) + 0.3 * torch.randn(50, 2)
    kernel = MultitaskKernel(gm.ChordalKernel(PLANE, gm.Matern(1.5)), 2)
    model = gm.MetricGP(torch.cat((x, x[:30] + 1e-9)), torch.cat((y, y[:30])), kernel)
    gm.fit(model)
    assert model.likelihood.task_noises.min() > 0.02


@pytest.mark.parametrize("lengthscale", [None, 0.4])
def test_a_laplace_fit_does_not_depend_on_the_zero_or_the_unit(lengthscale):
    torch.manual_seed(0)
    x, queries, errors = points(50), points(200), []
    y = field(x) + 0.05 * torch.randn(50) + 6 * (torch.arange(50) < 2)
    for zero, unit in ((0, 1), (101_325, 700)):
        kernel = scaled().double()
        if lengthscale:
            kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, unit**2
        model = gm.LatentGP(x, zero + unit * y, kernel, LaplaceLikelihood())
        gm.fit(model)
        errors.append(error(model, queries, zero + unit * field(queries)) / unit)
    assert errors[1] == pytest.approx(errors[0], rel=0.05) and errors[0] < 0.3


@pytest.mark.parametrize(("likelihood", "level"), [(gm.LogPoisson, 3), (PoissonLikelihood, 300)])
@pytest.mark.parametrize("empty", ["a", "c"])
def test_a_level_with_only_zeros_gets_a_low_rate(likelihood, level, empty, device):
    torch.manual_seed(0)
    x, year = points(90), np.where(np.arange(90) < 8, empty, np.where(np.arange(90) % 2, "b", "d"))
    table, rates = pd.DataFrame(x.numpy(), columns=["x", "y"]).assign(year=year), level * (field(x) / 2).exp()
    counts = torch.poisson(rates) * (torch.arange(90) >= 8)
    model = gm.LatentGP(table, counts, scaled(active_dims=[0, 1]), likelihood(), gm.Trend(["year"])).to(
        device
    )
    assert gm.fit(model).converged
    found = model.likelihood.forward(model(table).mean).mean.cpu()
    assert found[:8].max() < 0.3
    assert (found[8:] / rates[8:]).log().square().mean().sqrt() < 0.35


@pytest.mark.parametrize("kind", ["binomial", "censored", "tweedie"])
def test_a_level_that_is_never_detected(kind):
    torch.manual_seed(0)
    x, empty = points(60), torch.arange(60) < 8
    if kind == "binomial":
        successes = torch.binomial(torch.full((60,), 20.0).double(), field(x).sigmoid()) * ~empty
        likelihood, y, limit = gm.Binomial(), torch.stack((successes, torch.full((60,), 20.0)), -1), -3
    elif kind == "censored":
        likelihood, y, limit = gm.Censored(), 1e3 * (field(x) + 0.1 * torch.randn(60)).repeat(2, 1).T, -1500
        y[empty] = y.new_tensor([-math.inf, limit])
    else:
        likelihood, y, limit = gm.LogTweedie(), 5 * (field(x) + 0.3 * torch.randn(60)).exp() * ~empty, -1
    x = torch.column_stack((x, empty))
    model = gm.LatentGP(x, y, scaled(active_dims=[0, 1]), likelihood, gm.Trend([2]))
    assert gm.fit(model).converged
    assert 20 * limit < model(x[empty]).mean.mean() < limit


def test_targets_of_two_columns_are_explained():
    with pytest.raises(ValueError, match="successes and trials"):
        gm.LatentGP(points(3), [1, 0, 2], scaled(), gm.Binomial())
    with pytest.raises(ValueError, match=r"Row 1 .* open bound is -inf"):
        gm.LatentGP(points(2), [[1, 1], [math.nan, 0]], scaled(), gm.Censored())


def test_a_covariate_that_separates_the_classes():
    torch.manual_seed(0)
    x = torch.column_stack((points(260), 1000 + 50 * torch.randn(260)))
    y = (x[:, 2] > 1010).double()
    model = gm.LatentGP(x[:60], y[:60], scaled(active_dims=[0, 1]), BernoulliLikelihood(), gm.Trend([2]))
    assert gm.fit(model).converged
    assert (model.probabilities(x[60:]).argmax(-1) == y[60:]).double().mean() > 0.92
    assert model.log_predictive(x[60:], y[60:]).mean() > -0.2


def test_each_partial_derivative_learns_a_noise_in_its_own_unit(device):
    torch.manual_seed(0)
    x = points(25).to(device)
    slopes = torch.func.grad(lambda at: field(at).sum())(x) + 0.3 * torch.randn(25, 2).to(device)
    y, found = field(x) + 0.1 * torch.randn(25).to(device), []
    for units in x.new_tensor([[1, 1], [1000, 1]]):
        model = gm.MetricGP(x * units, y, scaled(2.5, ard_num_dims=2))
        gm.fit(model.observe(gm.Gradient(x * units), slopes / units))
        found.append(model.gradient_likelihood.noise * units**2)
    assert torch.allclose(*found, rtol=0.02) and (found[0] > 0.02).all() and (found[0] < 0.3).all()
    latent = model(gm.Gradient(x[:3] * units))
    added = model.likelihood(latent).variance - latent.variance
    assert torch.allclose(added, model.gradient_likelihood.noise.expand(3, 2))
    fresh = gm.MetricGP(None, None, scaled(2.5, ard_num_dims=2)).load_checkpoint(model.checkpoint())
    assert torch.allclose(fresh.to(device).eval()(x * units).mean, model(x * units).mean)


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP])
@pytest.mark.parametrize("kind", ["globe", "plane", "tasks"])
def test_an_error_bar_for_each_component(kind, family, device):
    torch.manual_seed(0)
    x = (GLOBE.random(17, dtype=torch.float64) if kind == "globe" else points(17)).to(device)
    axes = torch.eye(2).to(x).expand(17, 2, 2)
    if kind == "globe":
        axes = torch.stack([GLOBE.from_east_north(x, east=one, north=1 - one) for one in (1.0, 0.0)], -2)
    kernel = gm.VectorFieldKernel(GLOBE if kind == "globe" else PLANE)
    kernel = (MultitaskKernel(scaled(), 2) if kind == "tasks" else kernel).to(x)
    readings, noise = torch.randn(17, 2).to(x), torch.rand(17, 2).to(x) ** 3
    y, noise[12] = (readings.unsqueeze(-1) * axes).sum(-2), 0.2
    model = family(x[:10], y[:10], kernel, mean=0.0, noise=noise[:10]).observe(
        x[10:12], y[10:12], noise[10:12]
    )
    model.observe(x[12], y[12], 0.2).observe(x[13], y[13], noise[13]).forget([0])
    file = io.BytesIO()
    torch.save(model, file)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False).load_checkpoint(model.checkpoint())

    reading, whole = torch.block_diag(*axes[1:14]), kernel(x[1:]).to_dense().detach()
    held = reading.shape[-1]
    gram = reading @ whole[:held, :held] @ reading.T + noise[1:14].flatten().diag()
    expected = whole[held:, :held] @ reading.T @ torch.linalg.solve(gram, readings[1:14].flatten())
    latent = model(x[14:])
    assert torch.allclose(latent.mean.flatten(), expected, atol=1e-8)
    if family is gm.MetricGP:
        added = model.likelihood(latent, noise=noise[14:]).variance - latent.variance
        assert torch.allclose(added, (noise[14:, :, None] * axes[14:] ** 2).sum(-2))
        density = torch.distributions.MultivariateNormal(0 * gram[0], gram).log_prob(readings[1:14].flatten())
        prior = model.train()(*model.train_inputs)
        found = ExactMarginalLogLikelihood(model.likelihood, model)(prior, model.train_targets)
        assert found.item() * prior.event_shape.numel() == pytest.approx(density.item())
    assert gm.fit(model).converged


def test_error_bars_on_the_globe_are_not_those_of_three_coordinates():
    x = GLOBE.random(5)
    with pytest.raises(ValueError, match="east and north"):
        gm.MetricGP(x, 0 * x, gm.VectorFieldKernel(GLOBE), noise=torch.ones(5, 3))


def test_the_table_gives_a_parameter_as_its_module_does():
    class Noise(Likelihood):
        def __init__(self):
            super().__init__()
            self.raw_sd, self.raw_shift = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))

        @property
        def sd(self):
            return self.raw_sd.exp()

        def forward(self, f, *args, **kwargs):
            return torch.distributions.Normal(f + self.raw_shift, self.sd)

    torch.manual_seed(0)
    x, likelihood = points(60), Noise()
    estimates = gm.fit(gm.LatentGP(x, field(x) + 0.3 * torch.randn(60), scaled(), likelihood, 0.0)).estimates
    assert estimates["sd"].value == pytest.approx(likelihood.sd.item())
    assert 0.05 < estimates["sd"].standard_error / likelihood.sd.item() < 0.3
    assert estimates["raw_shift"].value == pytest.approx(likelihood.raw_shift.item())


def test_the_table_gives_the_variances_and_correlations_of_tasks():
    torch.manual_seed(0)
    x, kernel = points(40), MultitaskKernel(gm.ChordalKernel(PLANE, gm.Matern(2.5)), 2)
    y = torch.stack((field(x), 10 * (field(x.flip(-1)) - field(x))), -1) + 0.1 * torch.randn(40, 2)
    estimates = gm.fit(gm.MetricGP(x, y, kernel)).estimates
    matrix = kernel.task_covar_module.covar_matrix.to_dense()
    correlation, spread = estimates["task_correlation[0, 1]"]
    assert correlation == pytest.approx((matrix[0, 1] / matrix.diagonal().prod().sqrt()).item())
    assert correlation < 0 and 0.02 < spread < 0.5
    assert estimates["task_variance[1]"].value == pytest.approx(matrix[1, 1].item())
    assert math.isfinite(estimates["task_variance[1]"].standard_error)
    assert not any("factor" in name for name in estimates)
