"""The default design, against the exact GP."""

from functools import partial

import gpytorch
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.solvers.neighbours.cells import merged_cells

from ..oracle import assert_close, our_kernel, sphere_data
from .problems import NAMES, plane_kernel, problem


@pytest.mark.parametrize("name", NAMES)
def test_it_is_near_the_exact_gp(name, device):
    case = problem(name)
    found = case.model(gm.LocalGP, device)(case.queries.to(device))
    assert case.error(found.mean) < 0.3
    assert_close(found.stddev.cpu() / case.stddev, torch.ones_like(case.mean), 0.1)


@pytest.mark.parametrize("name", ["stations", "smooth tracks"])
def test_the_nearest_points_are_not(name):
    case = problem(name)
    assert case.error(case.model(gm.LocalGP, search="nearest")(case.queries).mean) > 1


def test_repeats_are_merged_exactly():
    case = problem("stations")
    x, noise = case.x[:1024], 0.01 + 0.1 * torch.rand(1024, dtype=torch.float64)
    noise[3] = 0
    found, exact = (
        kind(x, case.y[:1024], plane_kernel(), 0.0, noise).eval()(case.queries)
        for kind in (gm.LocalGP, gm.MetricGP)
    )
    assert_close(found.mean, exact.mean, 1e-8)
    assert_close(found.variance, exact.variance, 1e-8)


def test_cells_do_not_depend_on_units():
    case = problem("noisy")
    cells = [
        merged_cells(gm.LocalGP(case.x * a, case.y, plane_kernel(1.5, a / 2, b), noise=4 * b).pool(), 0.25)
        for a, b in ((1.0, 1.0), (3e6, 7e-9))
    ]
    assert 30 < len(cells[0].centres) < 300 and cells[0].labels.equal(cells[1].labels)


def test_a_kernel_without_an_envelope_merges_too():
    case = problem("stations")
    found, exact = (
        kind(case.x, case.y, plane_kernel() * gpytorch.kernels.PeriodicKernel(), 0.0, 0.01).eval()(
            case.queries
        )
        for kind in (gm.LocalGP, gm.MetricGP)
    )
    assert_close(found.mean, exact.mean, 1e-7)


def test_no_change_leaves_stale_cells():
    case = problem("noisy")
    model = gm.LocalGP(case.x, case.y, plane_kernel())
    for change in (
        lambda: model.covar_module.base_kernel.raw_lengthscale.data.sub_(1),
        lambda: model.likelihood.noise_covar.raw_noise.data.sub_(2),
        lambda: model.mean_module.raw_constant.data.add_(1),
        lambda: model.train_inputs[0][100:].mul_(0.5),
        lambda: model.train_targets.mul_(2),
        lambda: model.forget(slice(50)),
    ):
        model(case.queries[:3])
        change()
        fresh = gm.LocalGP(None, None, plane_kernel()).load_checkpoint(model.checkpoint())
        assert model(case.queries[:3]).mean.equal(fresh(case.queries[:3]).mean)


def test_workers_give_the_same_predictions():
    case, threads, found = problem("gap"), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            found.append(case.model(gm.LocalGP, size=40)(case.x.repeat(3, 1) + 0.01).mean)
    finally:
        torch.set_num_threads(threads)
    assert_close(*found)


@pytest.mark.parametrize("kind", [gm.LocalGP, gm.VecchiaGP])
@pytest.mark.parametrize("name", ["noisy", "rough tracks"])
def test_a_trend_has_its_exact_coefficients_and_error(kind, name, device):
    case = problem(name)
    x, queries = (
        torch.column_stack((own, torch.randn(len(own)))).to(device) for own in (case.x, 3 * case.queries)
    )
    y = case.y.to(device) + 100 + 3 * x[:, 0] - 2 * x[:, 2]
    kernel = partial(plane_kernel, case.nu, active_dims=[0, 1])
    model, exact = (
        own(x, y, kernel().to(device), gm.Trend([0, 2]), case.noise).eval() for own in (kind, gm.MetricGP)
    )
    (values, covariance), (true_values, true_covariance) = (
        own.current_posterior().coefficients() for own in (model, exact)
    )
    errors = true_covariance.diagonal().sqrt()
    assert ((values - true_values).abs() < 0.5 * errors).all()
    assert_close(covariance.diagonal().sqrt() / errors, torch.ones_like(errors), 0.2)
    found, expected = model(queries), exact(queries)
    assert ((found.mean - expected.mean).abs() < 0.6 * expected.stddev).all()
    assert_close(found.stddev / expected.stddev, torch.ones_like(found.mean), 0.2)


@pytest.mark.parametrize("name", ["stations", "noisy", "rough tracks"])
@pytest.mark.parametrize("groups", [None, "stations", "stretches"])
def test_leaving_out_is_near_the_exact_gp(name, groups, device):
    case, rows = problem(name), torch.arange(1500)
    labels = {None: None, "stations": rows % 20, "stretches": rows // 300}[groups]
    found, exact = (case.model(kind, device).leave_one_out(labels) for kind in (gm.LocalGP, gm.MetricGP))
    assert ((found.mean - exact.mean).square() / exact.variance).mean().sqrt() < 0.45
    assert (found.variance / exact.variance).mean().sqrt().item() == pytest.approx(1, abs=0.1)


def test_leaving_out_equals_a_refit_on_the_nearest():
    x, y = sphere_data(200)
    build = partial(gm.LocalGP, kernel=our_kernel(), noise=0.01, size=8, search="nearest")
    found = build(x, y).leave_one_out()
    assert_close(found.mean[0], build(x[1:], y[1:])(x[0]).mean[0])
