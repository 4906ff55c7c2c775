"""Exact fits of gradients and of tasks that are searched on neighbours, against a direct search."""

import pytest
import torch
from gpytorch.kernels import LCMKernel, MultitaskKernel, ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.fitting import gaussian
from gpytorch_metric.fitting.coordinates import FactorCoordinate
from gpytorch_metric.models import ready_made

from ..oracle import assert_close, log_likelihood

TORUS = gm.Torus(2)


def waves(x):
    return (2 * x[..., 0]).sin() * x[..., 1].cos() + (x[..., 0] - 3 * x[..., 1]).sin() / 2


def noisy(values):
    return values + 0.1 * torch.randn_like(values)


def chordal():
    return gm.ChordalKernel(TORUS, gm.Matern(2.5))


def build(kind, device):
    torch.manual_seed(0)
    x = TORUS.random(110, dtype=torch.float64).to(device)
    if kind == "gradients":
        slopes = torch.func.grad(lambda own: waves(own).sum())(x)
        return gm.MetricGP(x, noisy(waves(x)), ScaleKernel(chordal())).observe(gm.Gradient(x), noisy(slopes))
    y = noisy(torch.stack((waves(x), waves(x) + x[:, 0].cos(), waves(x + 1)), -1))
    return gm.MetricGP(
        x, 100 * y, (LCMKernel([chordal()], 3) if kind == "lcm" else MultitaskKernel(chordal(), 3))
    )


@pytest.mark.parametrize("kind", ["gradients", "multitask", "lcm"])
def test_neighbours_lead_to_the_exact_optimum(kind, device, monkeypatch):
    expected = gm.fit(build(kind, device))
    monkeypatch.setattr(gaussian, "_FEW_SLOPES", 0)
    monkeypatch.setattr(ready_made, "_POINTS_PER_PAIR", 0)
    found = gm.fit(model := build(kind, device))
    assert found.converged and found.surrogate_evaluations and not expected.surrogate_evaluations
    assert found.log_likelihood > expected.log_likelihood - 0.05
    assert log_likelihood(model).item() * 330 == pytest.approx(found.log_likelihood, abs=1e-6)


def test_a_factor_of_tasks_grows_by_ratios_and_passes_through_zero():
    tasks = MultitaskKernel(chordal(), 3, rank=2).double().task_covar_module
    part, first = FactorCoordinate(tasks, "covar_factor"), tasks.covar_factor.detach().clone()
    assert_close(part.raw(torch.zeros_like(first)), first)
    assert (part.raw(-8 * first.sign()) / first < -100).all()
    position = (4 * torch.randn_like(first)).requires_grad_()
    raw, weights = part.raw(position), torch.randn_like(first)
    tasks.covar_factor.data.copy_(raw)
    assert_close(
        part.pull_back(weights, position.detach().numpy()), torch.autograd.grad(raw, position, weights)[0]
    )


@pytest.mark.parametrize(("radius", "total"), [(0.05, 1.0), (0.05, 30.0), (2.0, 1.0)])
def test_small_averages_are_searched_at_their_centres(radius, total, device, monkeypatch):
    def fitted():
        torch.manual_seed(0)
        x = (6 * torch.rand(270, 1, 2) + radius * torch.randn(270, 2, 2)).double().to(device)
        weights = total * torch.tensor([0.3, 0.7]).to(x)
        y = total * noisy(waves(x) @ weights / total)
        kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(2), gm.Matern(2.5)))
        return gm.fit(gm.MetricGP(gm.Average(x, weights), y, kernel))

    found = fitted()
    monkeypatch.setattr(gaussian, "at_centres", lambda data: None)
    expected = fitted()
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)
    assert (found.evaluations < expected.evaluations / 2) == (radius < 1)
