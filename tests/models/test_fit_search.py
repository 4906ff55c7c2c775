"""The search finds the best optimum, whatever the design, the units and the earlier values."""

import math

import geoopt
import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.fitting.newton import Optimum
from gpytorch_metric.fitting.search import Search

from ..oracle import SPHERE, StockGP, SubclassGP, log_likelihood, sphere_data
from .test_fit import fitted, fresh_kernel

LINE = gm.Euclidean(1)


def bursts(count):
    """Six recordings of ten minutes, over a month."""
    recording = torch.randint(6, (count,))
    seconds = 86_400 * torch.tensor([0.0, 3, 7, 12, 20, 29]).double()[recording] + 600 * torch.rand(count)
    levels = torch.tensor([0, 1, -1, 0.5, 2, -0.5])[recording]
    return 1.7e9 + seconds[:, None], torch.sin(seconds / 40) + levels + 0.05 * torch.randn(count)


@pytest.mark.parametrize("count", [150, 400])
@pytest.mark.parametrize("kind", ["ready-made", "local", "own class", "stock", "batch"])
def test_the_signal_within_bursts_is_found(kind, count, device):
    x, y = (own.to(device) for own in bursts(count))
    batch = {"batch_shape": torch.Size([2])} if kind == "batch" else {}
    kernel = ScaleKernel(
        kernels.MaternKernel() if kind == "stock" else gm.ChordalKernel(LINE, gm.Matern(2.5), **batch),
        **batch,
    )
    if kind in ("own class", "stock"):
        model = (StockGP if kind == "stock" else SubclassGP)(
            x, y, kernel, gpytorch.likelihoods.GaussianLikelihood()
        )
    else:
        model = (gm.LocalGP if kind == "local" else gm.MetricGP)(
            x, torch.stack((y, -y)) if batch else y, kernel
        )
    assert gm.fit(model.to(device)).converged
    assert model.likelihood.noise.flatten().tolist() == pytest.approx([0.05**2] * (1 + len(batch)), rel=0.5)


def test_each_term_of_a_sum_finds_its_own_scale():
    x = 1000 * torch.rand(250, dtype=torch.float64)
    y = 3 * torch.sin(x / 150) + 0.3 * torch.sin(x / 4) + 0.03 * torch.randn(250)
    _, result = fitted(x, y, fresh_kernel(LINE, gm.Gaussian()) + fresh_kernel(LINE, gm.Gaussian()))
    short, long = sorted(result.estimates[f"kernels[{at}].lengthscale"].value for at in range(2))
    assert 4 < short < 20 and long > 150 and result.estimates["noise"].value < 0.002


@pytest.mark.parametrize("lasting", [True, False])
def test_whole_days_tell_whether_a_field_lasts(lasting):
    days = torch.arange(6.0).repeat_interleave(100).double()
    places = sphere_data(600)[0]
    y = torch.sin(3 * places[:, 0] + (0 if lasting else 2.5 * days**2)) + 0.5 * torch.randn(600)
    time = gm.MetricKernel(LINE, gm.Matern(0.5), active_dims=[3])
    kernel = ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), active_dims=[0, 1, 2]) * time)
    result = gm.fit(gm.LocalGP(torch.column_stack((places, days)), y, kernel, size=20))
    assert time.lengthscale.item() > 20 if lasting else time.lengthscale.item() < 2
    assert result.estimates["noise"].value == pytest.approx(0.25, rel=0.25)


def test_a_period_needs_no_start():
    x = 40 * torch.rand(80, dtype=torch.float64)
    y = torch.sin(2 * math.pi * x / 3.7) + 0.1 * torch.randn(80)
    assert fitted(x, y, ScaleKernel(kernels.CosineKernel()))[1].estimates[
        "period_length"
    ].value == pytest.approx(3.7 / 2, rel=0.01)


@pytest.mark.parametrize(("cycles", "slope"), [(10, 0), (400, 0), (40, 30)])
def test_a_period_is_not_taken_for_its_multiple_however_many_cycles_there_are(cycles, slope, device):
    days = 7 * cycles * torch.rand(150, dtype=torch.float64)
    phase = 2 * math.pi * days / 7
    y = phase.sin() + (2 * phase).cos() / 2 + slope * (days / days.max()) ** 2 + 0.2 * torch.randn(150)
    kernel = ScaleKernel(kernels.PeriodicKernel())
    kernel = kernel + ScaleKernel(kernels.RBFKernel()) if slope else kernel
    result = gm.fit(gm.MetricGP(days.to(device), y.to(device), kernel))
    period, error = result.estimates["kernels[0].period_length" if slope else "period_length"]
    # Cramer and Rao's bound for the frequency of this wave, whose slope has a mean square of one.
    least = (12 * result.estimates["noise"].value / 150) ** 0.5 * 7 / (2 * math.pi * cycles)
    assert result.converged and period == pytest.approx(7, abs=5 * least)
    assert error == pytest.approx(least, rel=0.35)


@pytest.mark.parametrize(("rows", "period"), [(slice(26_000, 26_600), 1.0), (slice(33_000, 33_720, 3), 7.0)])
def test_the_cycle_of_traffic_is_found_under_the_weather(rows, period, data_folder):
    table = pd.read_csv(data_folder / "circle_marylebone_nox.csv.gz", parse_dates=["time_utc"])
    table = table[table.nox_ppb > 0].iloc[rows]

    def fit(cycle):
        kernel = ScaleKernel(cycle) + ScaleKernel(gm.ChordalKernel(LINE, gm.Matern(1.5)))
        return fitted(table.time_utc, np.log(table.nox_ppb), kernel)[1]

    held = kernels.PeriodicKernel().initialize(period_length=period)
    held.raw_period_length.requires_grad_(False)
    found = fit(kernels.PeriodicKernel())
    assert found.estimates["kernels[0].period_length"].value == pytest.approx(period, rel=0.01)
    assert found.log_likelihood > fit(held).log_likelihood - 0.1


def test_a_period_from_an_early_fit_does_not_bind():
    x = 100 * torch.rand(100, dtype=torch.float64)
    y = torch.sin(2 * x) + torch.sin(x / 3) / 2 + 0.1 * torch.randn(100)
    model = gm.MetricGP(x[:4], y[:4], ScaleKernel(kernels.CosineKernel()))
    gm.fit(model)
    model.observe(x[4:], y[4:])
    assert gm.fit(model).estimates["period_length"].value == pytest.approx(math.pi / 2, rel=0.01)


@pytest.mark.parametrize("start", [0.9, 30.0, 1e4])
def test_a_period_that_is_set_far_off_is_left(start):
    x = 100 * torch.rand(100, dtype=torch.float64)
    y = torch.sin(2 * math.pi * x / 7) + 0.2 * torch.randn(100)
    kernel = ScaleKernel(kernels.PeriodicKernel().initialize(period_length=start))
    result = fitted(x, y, kernel)[1]
    assert result.estimates["period_length"].value == pytest.approx(7, rel=0.01)
    assert kernel.base_kernel.period_length.item() == pytest.approx(7, rel=0.01)
    assert "beat those that were set" in result.message


def test_a_period_that_is_set_stays_if_no_other_is_clearly_better():
    x = torch.linspace(0, 36 * math.pi, 120, dtype=torch.float64)
    y = 1.01 * torch.sin(2 * x) + torch.sin(x / 3) + 0.02 * torch.randn(120)
    for period in (math.pi / 2, 3 * math.pi):
        result = fitted(x, y, ScaleKernel(kernels.CosineKernel().initialize(period_length=1.001 * period)))[1]
        assert result.estimates["period_length"].value == pytest.approx(period, rel=0.05)


def test_a_lengthscale_that_neighbours_leave_on_a_plateau_is_tried_on_the_exact_likelihood(monkeypatch):
    x = 40 * torch.rand(300, dtype=torch.float64)
    y = torch.sin(x) + 0.5 * torch.randn(300)
    best, run = fitted(x, y, ScaleKernel(kernels.RBFKernel()))[1], Search.run

    def stuck(search):
        # As if the neighbours had seen no signal: the range correlates no two points.
        (axis,), position = search.axes, run(search)[0].point.position.copy()
        position[axis.places] = axis.trials[0] - 9
        return [Optimum(search.objective, search.objective.at(position))]

    monkeypatch.setattr(Search, "run", stuck)
    result = fitted(x, y, ScaleKernel(kernels.RBFKernel()))[1]
    assert result.log_likelihood == pytest.approx(best.log_likelihood, abs=0.01)


def test_a_uniform_prior_is_a_range():
    x, y = sphere_data(60)
    free = fitted(x, y)[1].estimates["lengthscale"].value
    for high, expected in ((2 * free, free), (free / 2, free / 2)):
        kernel = fresh_kernel()
        prior = gpytorch.priors.UniformPrior(free / 10, high)
        kernel.base_kernel.register_prior("lengthscale_prior", prior, "lengthscale")
        result = fitted(x, y, kernel)[1]
        assert result.converged and result.estimates["lengthscale"].value == pytest.approx(expected, rel=0.01)
    assert "lengthscale is on its upper bound" in result.message


def test_trials_that_a_prior_excludes_are_passed_over():
    x, y = sphere_data(60)
    free, kernel = fitted(x, y)[1].estimates["lengthscale"].value, fresh_kernel()
    prior = gpytorch.priors.UniformPrior(free**2 / 25, 25 * free**2)
    kernel.base_kernel.register_prior("square", prior, lambda own: own.lengthscale**2)
    assert fitted(x, y, kernel)[1].estimates["lengthscale"].value == pytest.approx(free, rel=0.01)


@pytest.mark.parametrize(("lengthscale", "noise"), [(1e-9, 1e-12), (1e9, 1e6)])
def test_earlier_values_on_a_plateau_are_left(lengthscale, noise):
    x, y = sphere_data(60)
    model = gm.MetricGP(x, y, fresh_kernel())
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise = lengthscale, noise
    assert gm.fit(model).log_likelihood == pytest.approx(fitted(x, y)[1].log_likelihood, abs=1e-4)


class Latitude(torch.nn.Module):
    def __init__(self, bent):
        super().__init__()
        self.weights, self.rate = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.ones(()), bent)

    def forward(self, x):
        return self.weights[0] + self.weights[1] * torch.exp(self.rate * x[..., 2])


@pytest.mark.parametrize("bent", [False, True])
@pytest.mark.parametrize("count", [100, 300])
def test_a_mean_module_fits_any_offset_and_reports_the_models_own_likelihood(bent, count):
    x, y = sphere_data(count)
    y = y + 5 * torch.exp(1.5 * x[:, 2])
    model, kelvin = fitted(x, 1e3 * (y + 273.15), mean=Latitude(bent))
    assert kelvin.log_likelihood == pytest.approx(count * log_likelihood(model).item(), abs=1e-6)
    celsius = fitted(x, y, mean=Latitude(bent))[1]
    assert kelvin.log_likelihood + count * math.log(1e3) == pytest.approx(celsius.log_likelihood, abs=0.01)


def test_a_large_fit_takes_few_exact_evaluations_and_ends_at_the_exact_optimum():
    x, y = sphere_data(700)
    model, result = fitted(x, y + torch.sin(12 * x[:, 2]))
    assert result.evaluations <= 5 < result.surrogate_evaluations
    value = 700 * log_likelihood(model)
    assert result.log_likelihood == pytest.approx(value.item(), abs=1e-6)
    assert (
        max(slope.abs().max() for slope in torch.autograd.grad(value, [model.covar_module.raw_outputscale]))
        < 0.05
    )


def test_a_kernel_that_takes_no_batches_is_fitted_exactly():
    class Unbatched(kernels.Kernel):
        has_lengthscale = True

        def forward(self, x1, x2, diag=False, **_):
            values = torch.exp(-torch.cdist(x1.view(len(x1), 3), x2.view(len(x2), 3)) / self.lengthscale)
            return values.diagonal() if diag else values

    x, y = sphere_data(300)
    expected = fitted(x, y, fresh_kernel(profile=gm.Exponential()))[1].log_likelihood
    assert fitted(x, y, ScaleKernel(Unbatched()))[1].log_likelihood == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP])
def test_one_site_leaves_other_places_uncertain(kind):
    x, y = sphere_data(1)[0].repeat(12, 1), 5 + torch.randn(12, dtype=torch.float64)
    result = gm.fit(model := kind(x, y, fresh_kernel()))
    assert "one site" in result.message and result.estimates["outputscale"].standard_error == math.inf
    assert model(-x[:1]).stddev > 0.5 * y.std()
    assert result.estimates["noise"].value == pytest.approx(y.var().item(), rel=0.1)


@pytest.mark.parametrize("y", [[7.0], [7.0, 7.0, 7.0], [0.0, 0.0, 0.0]])
@pytest.mark.parametrize("mean", [None, gm.Trend()])
def test_equal_targets_leave_other_places_uncertain(y, mean, dtype):
    x = sphere_data(20, dtype=dtype)[0]
    model, result = fitted(x[: len(y)], torch.tensor(y, dtype=dtype), mean=mean)
    assert "does not determine" in result.message and model(x[3:]).stddev.max() > 0.1
    assert model(x).mean.tolist() == pytest.approx([y[0]] * 20, abs=1e-5)


@pytest.mark.parametrize("noise", [None, 1.0])
def test_a_few_scattered_targets_do_not_make_the_model_certain(noise):
    for _ in range(6):
        x = sphere_data(30)[0]
        model, _ = fitted(x[:3], y := torch.randn(3, dtype=torch.float64), noise=noise)
        assert model(x[3:]).stddev.max() > 0.02 * y.std()


def test_a_parameter_on_its_bound_is_named():
    x, y = sphere_data(60)
    _, result = fitted(x, y, fresh_kernel(lengthscale_constraint=gpytorch.constraints.Interval(0.01, 0.25)))
    assert "lengthscale is on its upper bound" in result.message
    assert math.isnan(result.estimates["lengthscale"].standard_error)
    assert "noise is on its lower bound" in fitted(x, x[:, 0], fresh_kernel(profile=gm.Gaussian()))[1].message


@pytest.mark.parametrize(
    "options",
    [{"noise": 1.0}, {"noise": np.ones(40)}, {"noise": gm.KnownNoise(np.ones(40))}, {"mean": gm.Trend([2])}],
)
def test_a_missing_scale_kernel_is_noticed(options):
    x, y = sphere_data(40)
    with pytest.raises(ValueError, match="ScaleKernel"):
        fitted(x, 100 * y, gm.ChordalKernel(SPHERE, gm.Matern(1.5)), **options)


def test_a_missing_scale_kernel_is_pointed_out_in_a_users_class_and_for_tiny_targets():
    (x, y), kernel = sphere_data(40), gm.ChordalKernel(SPHERE, gm.Matern(1.5))
    for model in (
        SubclassGP(x, 100 * y, kernel, gpytorch.likelihoods.GaussianLikelihood()),
        gm.MetricGP(x, y / 1e3, kernel),
    ):
        with pytest.warns(UserWarning, match="ScaleKernel") as caught:
            gm.fit(model)
        assert caught[0].filename == __file__


def test_a_manifold_parameter_crosses_its_manifold_and_stays_on_it():
    class Pole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            start = torch.tensor([0.8, 0.0, -0.6], dtype=torch.float64)
            self.pole = geoopt.ManifoldParameter(start, manifold=SPHERE.to_geoopt())

        def forward(self, x):
            return 5 * x @ self.pole

    x = sphere_data(80)[0]
    fitted(x, 5 * x[:, 2] + 0.05 * torch.randn(80), mean=(mean := Pole()))
    assert mean.pole.norm().item() == pytest.approx(1, abs=1e-12) and mean.pole[2] > 0.999
