import math

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from gpytorch.kernels import ScaleKernel
from scipy.optimize import minimize

import gpytorch_metric as gm
from gpytorch_metric.compute import progress

from ..oracle import SPHERE, StockGP, SubclassGP, assert_close, gram, log_likelihood, sphere_data
from ..processes import run_python


def fresh_kernel(space=SPHERE, profile=None, **options):
    return ScaleKernel(gm.ChordalKernel(space, profile or gm.Matern(1.5), **options))


def fitted(x, y, kernel=None, **options):
    model = gm.MetricGP(x, y, kernel or fresh_kernel(), **options)
    result = gm.fit(model)
    assert result.converged
    return model, result


def test_reaches_the_optimum_that_a_derivative_free_search_finds(device):
    x, y = sphere_data(80)

    def loss(position):
        lengthscale, outputscale, noise = torch.tensor(position[:3]).exp()
        matrix = gram(x, x, lengthscale, outputscale) + noise * torch.eye(80)
        return (
            -torch.distributions.MultivariateNormal(torch.full_like(y, position[3]), matrix)
            .log_prob(y)
            .item()
        )

    best = minimize(loss, [0, -1, -4, 0], method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-9})
    model, result = fitted(x.to(device), y.to(device))
    assert not model.training and not model.likelihood.training
    assert result.log_likelihood == pytest.approx(-best.fun, abs=1e-5)
    assert model.covar_module.base_kernel.lengthscale.item() == pytest.approx(math.exp(best.x[0]), rel=1e-2)


@pytest.mark.parametrize(
    ("unit", "offset", "radius"), [(1e-6, 0, 1), (1e6, 0, 6371), (1, 300, 6.371e6), (1, 0, 1e-4)]
)
@pytest.mark.parametrize("mean", [None, "linear"])
def test_any_units(unit, offset, radius, mean, dtype):
    (x, y), (test, _) = sphere_data(100, dtype=dtype), sphere_data(10, dtype=dtype)
    means = [mean and gpytorch.means.LinearMean(3) for _ in range(2)]
    expected = fitted(x, y, mean=means[0])[0](test)
    found = fitted(x, y * unit + offset, fresh_kernel(gm.Sphere(2, radius)), mean=means[1])[0](test)
    tolerance = 1e-6 if dtype == torch.float64 else 1e-3
    assert_close((found.mean - offset) / unit, expected.mean, tolerance)
    assert_close(found.stddev / unit, expected.stddev, tolerance)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: ScaleKernel(kernels.RBFKernel(ard_num_dims=3)),
        lambda: ScaleKernel(kernels.RQKernel()) + kernels.LinearKernel(),
        lambda: fresh_kernel(gm.Euclidean(3)) + fresh_kernel(gm.Euclidean(3), gm.Gaussian()),
        lambda: kernels.MaternKernel(active_dims=[0]) * fresh_kernel(gm.Euclidean(2), active_dims=[1, 2]),
    ],
)
def test_any_units_with_composite_and_stock_kernels(kernel):
    (x, y), (test, _) = sphere_data(80), sphere_data(10)
    expected = fitted(x, y, kernel())[0](test).mean
    assert_close(fitted(x * 1e4, y * 1e-5, kernel())[0](test * 1e4).mean * 1e5, expected, 1e-4)


def test_fine_structure_is_not_mistaken_for_noise():
    x = torch.rand(300, dtype=torch.float64) * 1000
    model, _ = fitted(
        x, torch.sin(x / 4) + 0.05 * torch.randn(300), fresh_kernel(gm.Euclidean(1), gm.Gaussian())
    )
    assert model.likelihood.noise.item() == pytest.approx(0.05**2, rel=0.4)


@pytest.mark.parametrize("target", [lambda x: x[:, 0] * x[:, 1], lambda x: torch.full_like(x[:, 0], 5.0)])
def test_noise_free_data_leaves_a_model_that_takes_duplicates(target):
    x, test = sphere_data(60)[0], sphere_data(10)[0]
    model, _ = fitted(x, target(x), fresh_kernel(profile=gm.Gaussian()))
    assert_close(model.observe(x, target(x))(test).mean, target(test), 1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_an_early_fit_to_a_few_points_does_not_trap_later_ones(seed):
    torch.manual_seed(seed)
    x, y = sphere_data(120)
    model = gm.MetricGP(x[: 2 + seed], y[: 2 + seed], fresh_kernel())
    gm.fit(model)
    again = gm.fit(model.observe(x[2 + seed :], y[2 + seed :]))
    assert again.log_likelihood == pytest.approx(fitted(x, y)[1].log_likelihood, abs=1e-2)


def test_survives_a_failed_factorisation():
    x = torch.linspace(0, 1, 40, dtype=torch.float64)
    model = gm.MetricGP(x, torch.sin(3 * x), fresh_kernel(gm.Euclidean(1), gm.Gaussian()), noise=0.0)
    model.covar_module.base_kernel.lengthscale = 0.01
    before = 40 * log_likelihood(model).item()
    with pytest.warns(gm.ConvergenceWarning, match="cannot be factored"):
        result = gm.fit(model)
    assert result.failed_evaluations and not result.converged
    assert result.log_likelihood > before + 100
    assert_close(model([0.512]).mean, torch.tensor(math.sin(1.536)), 1e-3)


def test_reports_running_out_of_iterations():
    model = gm.MetricGP(*sphere_data(50), fresh_kernel())
    with pytest.warns(gm.ConvergenceWarning, match="max_iterations"):
        assert not gm.fit(model, max_iterations=1).converged
    assert gm.fit(model).converged


def test_respects_frozen_values_constraints_and_priors():
    x, y = sphere_data(60)
    frozen = fresh_kernel()
    frozen.base_kernel.lengthscale = 0.25
    frozen.base_kernel.raw_lengthscale.requires_grad_(False)
    bounded = fresh_kernel(lengthscale_constraint=gpytorch.constraints.Interval(0.01, 0.25))
    pulled = fresh_kernel(lengthscale_prior=gpytorch.priors.NormalPrior(0.25, 1e-3))
    for kernel in (frozen, bounded, pulled):
        model, _ = fitted(x, y, kernel, noise=0.02)
        assert kernel.base_kernel.lengthscale.item() == pytest.approx(0.25, abs=2e-3)
        assert model.likelihood.noise.item() == 0.02


def test_a_batch_fits_each_member():
    x, y = sphere_data(2, 60)
    y[1] *= 100
    batch = torch.Size([2])
    likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch)
    kernel = ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), batch_shape=batch), batch_shape=batch)
    model = SubclassGP(x, y, kernel, likelihood, gpytorch.means.ConstantMean(batch_shape=batch))
    expected = sum(fitted(*member)[1].log_likelihood for member in zip(x, y, strict=True))
    assert gm.fit(model).log_likelihood == pytest.approx(expected, abs=1e-3)
    ready_made = gm.MetricGP(
        x, y, ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), batch_shape=batch), batch_shape=batch)
    )
    assert gm.fit(ready_made).log_likelihood == pytest.approx(expected, abs=1e-3)


def test_a_stock_model_is_fitted_exactly():
    x, y = sphere_data(60)
    model = StockGP(x, y, fresh_kernel(), gpytorch.likelihoods.GaussianLikelihood())
    with gpytorch.settings.max_cholesky_size(0):
        assert gm.fit(model).log_likelihood == pytest.approx(fitted(x, y)[1].log_likelihood, abs=1e-4)


def test_gpytorchs_noise_floor_is_reported_where_it_binds():
    x, y = sphere_data(60)
    model = SubclassGP(x, y * 1e-4, fresh_kernel(), gpytorch.likelihoods.GaussianLikelihood())
    with pytest.warns(gm.ConvergenceWarning, match="noise_constraint"):
        assert not gm.fit(model).converged


def test_a_fit_that_raises_changes_nothing():
    x, y = sphere_data(5)
    model = gm.MetricGP(x.repeat(2, 1), y.repeat(2), fresh_kernel(), noise=0.0).eval()
    with pytest.raises(gm.FactorizationError):
        gm.fit(model)
    assert not model.training and not any(parameter.any() for parameter in model.parameters())


def test_progress_is_shown_on_long_fits_only(capsys, monkeypatch):
    fitted(*sphere_data(10))
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    assert "Fitting" not in capsys.readouterr().err
    fitted(*sphere_data(10))
    assert "Fitting" in capsys.readouterr().err


def test_the_environment_hides_the_bars_of_fits_and_predictions(monkeypatch):
    script = """
import sys, gpytorch, gpytorch_metric as gm
sys.stderr, gm.compute.progress._DELAY_SECONDS = sys.stdout, 0
x = gm.Sphere(2).random(20)
model = gm.LocalGP(x, x[:, 0], gpytorch.kernels.ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5))))
gm.fit(model)
model(x)
"""
    monkeypatch.setenv("TQDM_DISABLE", "1")
    shown = run_python("-c", script)
    assert "Fitting" not in shown and "Predicting" not in shown


def test_argo(data_folder):
    table = np.genfromtxt(data_folder / "sphere_argo2016.csv.gz", delimiter=",", names=True)
    earth = gm.Sphere(2, radius=6371.0)
    x, y = (
        earth.from_latlon(lat=table["lat_deg"], lon=table["lon_deg"]),
        torch.tensor(table["temp100dbar_degC"]),
    )
    model, _ = fitted(x[1::16], y[1::16], fresh_kernel(earth, gm.Matern(0.5)))
    predicted = model.likelihood(model(x[8::16]))
    errors = predicted.mean - y[8::16]
    assert errors.square().mean().sqrt() <= 1.62
    assert 0.93 <= (errors.abs() < 1.96 * predicted.stddev).double().mean() <= 0.97


def test_a_weak_signal_is_not_lost_to_a_kernel_that_imitates_the_noise(data_folder):
    nodes = np.genfromtxt(
        data_folder / "graph_pems_nodes.csv", delimiter=",", names=True, dtype=None, encoding="utf-8"
    )
    train = nodes[nodes["split"] == "train"]
    x = SPHERE.from_latlon(lat=train["lat_deg"], lon=train["lon_deg"])
    model = gm.MetricGP(x, train["speed_mph"], ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5))))
    # The other optimum, with next to no noise and no correlation, is at -1066.76.
    assert gm.fit(model).log_likelihood == pytest.approx(-1064.347, abs=1e-2)


def test_outputs_in_different_units_fit_as_they_do_alone():
    x, y = sphere_data(3, 50)
    y = y * torch.tensor([[900], [2e-3], [5]]) + torch.tensor([[101325], [8e-3], [280]])
    batch = torch.Size([3])
    kernel = ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), batch_shape=batch), batch_shape=batch)
    expected = sum(fitted(*member)[1].log_likelihood for member in zip(x, y, strict=True))
    assert fitted(x, y, kernel)[1].log_likelihood == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="batch_shape"):
        fitted(x, y)


def test_a_kernel_without_a_scale_is_refused_where_it_would_miss_the_signal():
    x, y = sphere_data(40)
    with pytest.raises(ValueError, match="ScaleKernel"):
        fitted(x, 100 * y, gm.ChordalKernel(SPHERE, gm.Matern(1.5)))
    fitted(x, y / y.std(), gm.ChordalKernel(SPHERE, gm.Matern(1.5)))


def test_shared_hyperparameters_fit_outputs_whose_spread_is_accounted_for():
    x, y = sphere_data(2, 30)
    fitted(x, torch.stack((y[0], torch.full_like(y[1], 1e-3))))
    sizes = torch.tensor([[0], [500]])
    fitted(x, y + sizes * x[..., 0], mean=lambda points: sizes * points[..., 0])


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP])
def test_copied_records_do_not_make_the_noise_vanish(kind):
    x, y = sphere_data(80)
    rows = [*range(80), *range(30)]
    plain, copied = (
        gm.fit(kind(x[own], y[own], ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))))
        for own in (slice(None), rows)
    )
    assert 0.25 <= copied.estimates["noise"][0] / plain.estimates["noise"][0] < 1.05
    assert "30 copies" in copied.message
