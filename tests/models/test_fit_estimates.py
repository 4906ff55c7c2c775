import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, ScaleKernel

import gpytorch_metric as gm

from ..oracle import gram, sphere_data
from .test_fit import fitted, fresh_kernel


def drawn(count, noise=0.1):
    x = sphere_data(count)[0]
    lower = torch.linalg.cholesky(gram(x, x, *torch.tensor([0.3, 1.0])) + noise * torch.eye(count))
    return x, 3 + 2 * x[:, 2] + lower @ torch.randn(count, dtype=x.dtype)


@pytest.mark.parametrize(
    ("kind", "count", "error"), [(gm.MetricGP, 150, 0.03), (gm.MetricGP, 400, 0.1), (gm.LocalGP, 400, 0.1)]
)
@pytest.mark.parametrize("known", [0.0, 0.03])
def test_standard_errors_are_those_of_the_observed_information(kind, count, error, known, device):
    x, y = drawn(count)
    noise = gm.KnownNoise(np.full(count, 1e4 * known)) if known else None
    space = gm.Sphere(2, radius=50.0)
    result = gm.fit(kind(x.to(device), 100 * y.to(device), fresh_kernel(space), gm.Trend([2]), noise))
    names = ["lengthscale", "outputscale", "nugget" if known else "noise", "intercept", "column 2"]
    assert set(result.estimates) == set(names)
    values, errors = torch.tensor([result.estimates[name] for name in names], dtype=x.dtype).T

    def loss(own):
        matrix = gram(x, x, own[0] / 50, own[1]) + (own[2] + 1e4 * known) * torch.eye(count)
        return -torch.distributions.MultivariateNormal(own[3] + own[4] * x[:, 2], matrix).log_prob(100 * y)

    expected = torch.autograd.functional.hessian(loss, values).inverse().diagonal().sqrt()
    assert errors.tolist() == pytest.approx(expected.tolist(), rel=error)
    assert result.aic == pytest.approx(10 + 2 * loss(values).item(), abs=4 if kind is gm.LocalGP else 1e-6)


def test_the_table_names_columns_and_keeps_them_on_one_line():
    x, y = drawn(60)
    frame = pd.DataFrame(
        torch.column_stack((x, torch.randn(60, 2))).numpy(), columns=[*"xyz", "noise", "a\nb"]
    )
    _, result = fitted(frame, y, fresh_kernel(active_dims=[0, 1, 2]), mean=gm.Trend(["noise", "a\nb"]))
    lines = str(result).splitlines()
    assert [line.split("  ")[0] for line in lines[:-2]] == [
        "parameter", "noise", "outputscale", "lengthscale", "intercept", "noise (mean)", "'a\\nb'",
    ]  # fmt: skip
    assert f"aic {result.aic:.3f}" in lines[-2] and pickle.loads(pickle.dumps(result)) == result


def test_collinear_covariates_are_named():
    x, y = drawn(30)
    with pytest.raises(ValueError, match="collinear"):
        fitted(x, y, mean=gm.Trend(lambda points: torch.stack((points[..., 0], 2 * points[..., 0] + 1), -1)))


def test_a_result_without_estimates_loads_and_prints():
    old = gm.FitResult.__new__(gm.FitResult)
    fields = {"converged": True, "log_likelihood": 1.0, "iterations": 2, "evaluations": 3}
    old.__setstate__(fields | {"failed_evaluations": 0, "message": "converged"})
    assert old.estimates == {} and math.isnan(old.aic) and str(old).endswith("converged")


def test_the_result_names_the_solver_of_the_last_step():
    torch.manual_seed(0)
    x = torch.rand(1100, 2, dtype=torch.float64)
    y = (6 * x[:, 0]).sin() + 0.1 * torch.randn(1100)

    def solver(family, count, kernel=None):
        kernel = kernel or ScaleKernel(gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5)))
        return gm.fit(family(x[:count], y[:count], kernel)).solver

    assert solver(gm.MetricGP, 30) == solver(gm.VecchiaGP, 300) == "dense"
    assert solver(gm.VecchiaGP, 1100) == "neighbours"
    assert (
        solver(gm.MetricGP, 1100, LinearKernel()) == solver(gm.VecchiaGP, 1100, LinearKernel()) == "low-rank"
    )
