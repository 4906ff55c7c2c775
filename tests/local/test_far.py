"""The low-rank part beside the neighbours, against dense float64."""

import warnings

import pytest
import torch
from gpytorch.kernels import AdditiveKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood
from gpytorch.utils.warnings import NumericalWarning

import gpytorch_metric as gm
from gpytorch_metric.compute.ranks import Ranks
from gpytorch_metric.inference.binding import bound_at
from gpytorch_metric.inference.covariances import NoisyGram
from gpytorch_metric.solvers.neighbours import accuracy, solver
from gpytorch_metric.solvers.neighbours.density import Densities
from gpytorch_metric.solvers.neighbours.pivots import growing_pivots
from gpytorch_metric.solvers.neighbours.pool import Pool

from ..oracle import assert_close
from .problems import matern, plane_kernel, problem

TERMS = ([0, 1], 2.5, 0.6, 1.0), ([2], 0.5, 0.3, 0.5)


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(accuracy, "_has_room_for_dense", lambda pool: False)


def sum_kernel(terms=TERMS, known=True):
    parts = []
    for columns, nu, lengthscale, variance in terms:
        base = gm.ChordalKernel(gm.Euclidean(len(columns)), gm.Matern(nu), active_dims=columns)
        parts.append(ScaleKernel(base).double())
        if known:
            base.lengthscale, parts[-1].outputscale = lengthscale, variance
    return AdditiveKernel(*parts)


def sum_gram(x, z, terms=TERMS):
    return sum(scale * matern(x[:, at], z[:, at], nu, length) for at, nu, length, scale in terms)


def draws(count, terms=TERMS, noise=0.1, width=3):
    """Points, targets and the factor of their covariance."""
    generator = torch.Generator().manual_seed(1)
    x = torch.rand(count, width, generator=generator, dtype=torch.float64)
    lower = torch.linalg.cholesky(sum_gram(x, x, terms) + noise * torch.eye(count))
    return x, lower @ torch.randn(count, generator=generator, dtype=torch.float64), lower


def root_mean_square(values):
    return values.square().mean().sqrt().item()


def pool_of(kernel, x, noise):
    covariance = bound_at(kernel, x[:1], torch.float64)[0]
    return Pool.indexed(covariance, covariance.prepare(x), lambda: noise.expand(len(x)), closest=True)


def test_the_likelihood_and_its_gradient_approach_the_exact_ones_as_the_estimate_says(device):
    x, y = (part.to(device) for part in draws(800)[:2])
    kernel, noise = sum_kernel().to(device), x.new_tensor(0.1).requires_grad_()
    wanted = [*kernel.parameters(), noise, y.requires_grad_()]
    gram = kernel(x).to_dense() + noise * torch.eye(800, device=device)
    exact = -(y @ torch.linalg.solve(gram, y) + gram.logdet()) / 2
    with torch.no_grad():
        densities = Densities(pool_of(kernel, x, noise), 30)
        ladder = [pivots for pivots, _ in zip(growing_pivots(densities.pool), range(4), strict=False)]
    misses = []
    for pivots in (ladder[0], ladder[-1]):
        pool = pool_of(kernel, x, noise)
        density = densities.at(pivots, Ranks(False, x.device))
        found = density.whiten(NoisyGram(pool.covariance, pool.points, pool.noise.clone()), y.unsqueeze(-1))
        misses.append((exact + (found.products + found.log_determinant) / 2).item())
    assert misses[0] > 20 and 1 / 3 < densities.error(ladder[0])[0] / misses[0] < 3
    assert abs(misses[1]) < 0.3 and densities.error(ladder[-1])[0] < 0.1
    slopes = torch.autograd.grad(found.link(y.new_ones(1), 1.0), wanted)
    for slope, expected in zip(slopes, torch.autograd.grad(exact, wanted), strict=True):
        assert (slope - expected).norm() < 0.02 * expected.norm() + 0.1


@pytest.mark.parametrize("kind", [gm.LocalGP, gm.VecchiaGP])
def test_a_sum_across_spaces_is_predicted_and_left_out_as_by_the_exact_gp(kind, never_dense, device):
    x, y, lower = draws(1500)
    queries, inverse = torch.rand(60, 3, dtype=torch.float64), torch.cholesky_inverse(lower)
    cross = sum_gram(x, queries)
    covariance = sum_gram(queries, queries) - cross.T @ inverse @ cross
    model = kind(x.to(device), y.to(device), sum_kernel().to(device), 0.0, 0.1)
    found, deviations = model(queries.to(device)), covariance.diagonal().sqrt()
    assert 0.001 < root_mean_square((found.mean.cpu() - y @ inverse @ cross) / deviations) < 0.2
    assert_close(found.stddev.cpu() / deviations, torch.ones_like(deviations), 0.05)
    left_out, spread = model.leave_one_out(), inverse.diagonal().rsqrt()
    assert root_mean_square((left_out.mean.cpu() - y + inverse @ y * spread**2) / spread) < 0.1
    if kind is gm.VecchiaGP:
        assert_close(
            found.covariance_matrix.cpu() / covariance.diagonal().mean(),
            covariance / covariance.diagonal().mean(),
            0.15,
        )
        average = model(gm.Average(queries.to(device))).stddev.item()
        assert average == pytest.approx(covariance.mean().sqrt().item(), rel=0.05)
        spread = found.sample(torch.Size([200])).mean(-1).std().item()
        assert spread == pytest.approx(average, rel=0.2)


@pytest.mark.parametrize("name", ["noisy", "smooth tracks"])
def test_an_average_of_one_point_is_that_point(name):
    case = problem(name)
    model, points = case.model(gm.VecchiaGP), case.queries[:3]
    assert_close(model(gm.Average(points[:, None])).variance, model(points).variance, 1e-6)
    weights = torch.stack((torch.ones(60), torch.arange(60) == 0)).double()
    assert_close(model(gm.Average(case.queries, weights)).variance[1], model(points).variance[0], 1e-6)


def test_the_rank_stays_zero_where_neighbours_suffice():
    case = problem("gap")
    auto, plain = (case.model(gm.LocalGP, search=search)(case.queries) for search in ("auto", "multiscale"))
    assert_close(auto.mean, plain.mean)
    with torch.no_grad():
        densities = Densities(pool_of(plane_kernel(0.5), case.x, case.x.new_tensor(case.noise)), 30)
    assert densities.rank().is_plain and not densities.may_hide_a_signal()


def test_a_weak_wide_signal_is_found():
    generator = torch.Generator().manual_seed(2)
    x = torch.rand(9000, 2, generator=generator, dtype=torch.float64)
    signal = 0.1 * (torch.sin(6 * x[:, 0]) + x[:, 1])
    model = gm.VecchiaGP(
        x,
        signal + torch.randn(9000, generator=generator),
        ScaleKernel(gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5))),
    )
    assert gm.fit(model).converged
    assert root_mean_square(model(x[:300]).mean - signal[:300]) < 0.55 * signal.std()


def test_rare_events_keep_their_map():
    generator = torch.Generator().manual_seed(2)
    x = torch.rand(2500, 2, generator=generator, dtype=torch.float64)
    truth = 0.5 * (torch.sin(6 * x[:, 0]) + x[:, 1]) - 2.4
    kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5)))
    model = gm.LatentGP(x, truth + torch.randn(2500, generator=generator) > 0, kernel, BernoulliLikelihood())
    gm.fit(model)
    assert root_mean_square(model(x[:300]).mean - truth[:300]) < 0.75 * truth.std()


def test_propagation_under_a_sum_is_near_the_exact_one(monkeypatch, never_dense):
    x, y, _ = draws(1100, noise=1.0)
    found = gm.LatentGP(x, y > 0, sum_kernel(), BernoulliLikelihood(), 0.0).leave_one_out()
    monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", 1100)
    exact = gm.LatentGP(x, y > 0, sum_kernel(), BernoulliLikelihood(), 0.0).leave_one_out()
    assert 0 < root_mean_square((found.mean - exact.mean) / exact.variance.sqrt()) < 0.15
    assert_close(found.variance / exact.variance, torch.ones_like(y), 0.15)


def test_conflicting_counts_have_their_true_deviation():
    f = torch.linspace(5, 8, 6001, dtype=torch.float64)
    density = (1100 * f - 2 * f.exp() - f**2 / 50).softmax(0)
    x = torch.zeros(2, 2, dtype=torch.float64)
    found = gm.LatentGP(x, [100, 1000], plane_kernel(outputscale=25.0), gm.LogPoisson(), 0.0)(x[:1])
    assert found.variance.item() == pytest.approx((density @ (f - density @ f) ** 2).item(), rel=0.02)


ROUGH = ([0, 1], 0.5, 0.3, 1.0), ([2, 3], 0.5, 0.3, 1.0)


def test_where_no_low_rank_will_do_the_dense_solver_runs():
    x, y, lower = draws(1100, ROUGH, 0.01, width=4)
    model = gm.VecchiaGP(x, y, sum_kernel(ROUGH), 0.0, 0.01)
    assert_close(
        model(x[:9] / 2).mean, sum_gram(x[:9] / 2, x, ROUGH) @ torch.cholesky_inverse(lower) @ y, 1e-8
    )
    model.covar_module.requires_grad_(False)
    result = gm.fit(model)
    exact = torch.distributions.MultivariateNormal(0 * y, scale_tril=lower).log_prob(y)
    assert result.solver == "dense" and result.log_likelihood == pytest.approx(exact.item(), abs=1e-6)


def test_without_room_for_that_the_error_is_reported(never_dense):
    x, y, _ = draws(1100, ROUGH, 0.01, width=4)
    model, queries = gm.VecchiaGP(x, y, sum_kernel(ROUGH), 0.0, 0.01), torch.rand(100, 4, dtype=torch.float64)
    with pytest.warns(NumericalWarning, match="standard deviations from the exact") as caught:
        found = model(queries)
    exact = gm.MetricGP(x, y, sum_kernel(ROUGH), 0.0, 0.01).eval()(queries)
    claimed = float(str(caught[0].message).split()[4])
    assert 0.4 < claimed / root_mean_square((found.mean - exact.mean) / exact.stddev) < 2.5
    model.covar_module.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gm.ConvergenceWarning)
        result = gm.fit(model)
    assert not result.converged and "nats short of the exact one" in result.message
