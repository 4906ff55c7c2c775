"""The joint posterior on more points than are solved exactly."""

import pickle

import gpytorch
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.linalg import autoregression
from gpytorch_metric.solvers.neighbours import joint, solver

from ..oracle import SPHERE, assert_close, our_kernel, sphere_data
from .problems import NAMES, matern, plane_kernel, problem


@pytest.fixture
def never_exact(monkeypatch):
    monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", 0)
    monkeypatch.setattr(solver, "_DENSE_WITHOUT_TREES", 0)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_near_the_exact_gp(name, device):
    case = problem(name)
    model, queries = case.model(gm.VecchiaGP, device), case.queries.to(device)
    found = model(queries)
    assert case.error(found.mean) < 0.3
    assert_close(found.stddev.cpu() / case.stddev, torch.ones_like(case.mean), 0.1)
    matrix = found.covariance_matrix.cpu()
    assert_close(matrix.diagonal(), found.variance.cpu())
    misses = (matrix - case.covariance) / case.stddev / case.stddev[:, None]
    assert misses.square().mean().sqrt() < 0.025
    correlations = matrix / (matrix.diagonal() * matrix.diagonal()[:, None]).sqrt()
    assert_close(correlations, case.covariance / case.stddev / case.stddev[:, None], 0.05)

    weights = torch.stack((torch.ones(60), case.queries[:, 0] < 0.5, case.queries[:, 1] ** 3)).double()
    averages = model(gm.Average(queries, weights.to(device)))
    weights = weights / weights.sum(-1, keepdim=True)
    errors = (weights @ case.covariance @ weights.T).diagonal().sqrt()
    assert_close(averages.stddev.cpu() / errors, torch.ones_like(errors), 0.04)
    assert_close(averages.mean.cpu(), weights @ found.mean.cpu())


def test_an_average_over_a_gap_under_a_smooth_kernel():
    x, axis = problem("gap").x, torch.linspace(0.25, 0.75, 36, dtype=torch.float64)
    grid, kernel = torch.cartesian_prod(axis, axis), plane_kernel(2.5, 0.3)
    found = gm.VecchiaGP(x, x[:, 0], kernel, 0.0, 1e-3)(gm.Average(grid))
    cross, noisy = matern(x, grid, 2.5, 0.3).mean(-1), matern(x, x, 2.5, 0.3) + 1e-3 * torch.eye(len(x))
    exact = matern(grid, grid, 2.5, 0.3).mean() - cross @ torch.linalg.solve(noisy, cross)
    assert found.stddev.item() == pytest.approx(exact.sqrt().item(), rel=0.06)


def test_with_all_neighbours_it_is_the_exact_gp(never_exact, device):
    (x, y), queries = sphere_data(40, device=device), sphere_data(2, 5, device=device)[0]
    found, exact = (
        kind(x, y, our_kernel().to(device), gm.Trend([0]), 0.01, **options).eval()(queries)
        for kind, options in ((gm.VecchiaGP, {"neighbours": 50}), (gm.MetricGP, {}))
    )
    assert_close(found.mean, exact.mean, 1e-4)
    assert_close(found.covariance_matrix, exact.covariance_matrix, 1e-4)


@pytest.mark.parametrize("mean", [0.0, gm.Trend([0])], ids=["known", "trend"])
def test_draws_have_the_posterior_covariance(mean, never_exact, device):
    case = problem("noisy")
    model = gm.VecchiaGP(case.x[:60].to(device), case.y[:60].to(device), plane_kernel().to(device), mean, 0.3)
    found = model.likelihood(model(2 * case.queries[:6].to(device)))
    draws = found.sample(torch.Size([2, 600])).flatten(0, 1)
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(found.covariance_matrix), (draws - found.mean).T, upper=False
    )
    assert_close((white @ white.T).cpu() / len(draws), torch.eye(6, dtype=torch.float64), 0.15)


def test_a_whole_map_is_simulated_from_few_points():
    case, axis = problem("gap"), torch.linspace(0, 1, 70, dtype=torch.float64)
    model, grid = (
        gm.VecchiaGP(case.x[:30], case.y[:30], plane_kernel(0.5), 0.0, 1e-3),
        torch.cartesian_prod(axis, axis),
    )
    found = model(grid)
    torch.manual_seed(3)
    draws = found.sample(torch.Size([24]))
    assert ((draws - found.mean) / found.stddev).square().mean().item() == pytest.approx(1, abs=0.2)
    steps = (draws - found.mean).view(24, 70, 70).diff(dim=1).square().mean()
    assert steps.item() == pytest.approx(2 - 2 * matern(grid[:1], grid[1:2], 0.5, 0.5).item(), rel=0.1)
    torch.manual_seed(3)
    assert found.sample(torch.Size([24])).equal(draws)


@pytest.mark.parametrize(
    "kernel",
    [
        gm.ChordalKernel(SPHERE, gm.Gaussian()),
        gm.IntrinsicMaternKernel(SPHERE, 2.5),
        gpytorch.kernels.LinearKernel(),
    ],
    ids=["smooth", "intrinsic", "low rank"],
)
def test_nearly_singular_kernels_and_repeated_queries(kernel, never_exact):
    x, y = sphere_data(300)
    queries = torch.cat((x[:5], x[:5], sphere_data(5)[0]))
    found, exact = (kind(x, y, kernel, 0.0, 0.01).eval()(queries) for kind in (gm.VecchiaGP, gm.MetricGP))
    assert ((found.mean - exact.mean).abs() < 0.7 * exact.stddev).all()
    draws = found.sample()
    assert ((draws[:5] - draws[5:10]).abs() < 0.01 * exact.stddev[:5]).all()


def test_without_noise_it_interpolates(never_exact):
    x, y = sphere_data(200)
    found = gm.VecchiaGP(x, y, our_kernel(nu=0.5), noise=0.0)(x[:9])
    assert_close(found.mean, y[:9], 1e-6)
    assert_close(found.sample(), y[:9], 1e-3)


def test_contracts(never_exact, device):
    x, y = sphere_data(40, device=device)
    gm.testing.check_model(
        lambda x, y: gm.VecchiaGP(x, y, our_kernel().to(device), 0.2, 0.01, neighbours=30),
        x,
        y,
        tolerance=1e-4,
    )


def test_known_noise_a_fit_and_a_pickle():
    case, known = problem("gap"), torch.rand(1500, dtype=torch.float64) ** 2
    y = case.y + (known + 0.1).sqrt() * torch.randn(1500)
    model = gm.VecchiaGP(case.x.float(), y.float(), plane_kernel(0.5), noise=gm.KnownNoise(known))
    nugget, error = gm.fit(model).estimates["nugget"]
    assert abs(nugget - 0.101) < 3 * error < 0.06
    average = gm.Average(case.queries.float())
    assert pickle.loads(pickle.dumps(model))(average).mean.equal(model(average).mean)
    assert model(average).variance.dtype == torch.float32


def test_a_prediction_can_be_pickled_and_rescaled(monkeypatch):
    case = problem("noisy")
    found = case.model(gm.VecchiaGP)(case.queries)
    assert pickle.loads(pickle.dumps(found)).variance.equal(found.variance)
    monkeypatch.delattr(joint.VecchiaMoments, "covariance")
    torch.manual_seed(1)
    draws = found.sample()
    torch.manual_seed(1)
    assert_close(((found * 6 + 10) / 2).sample(), draws * 3 + 5)


def test_averages_in_batches_and_of_the_prior():
    x, y = sphere_data(30)
    model, points = gm.VecchiaGP(x, y, our_kernel(), noise=0.01), x[:24].view(2, 3, 4, 3)
    exact = gm.MetricGP(x, y, our_kernel(), noise=0.01).eval()
    for prior in (False, True):
        with gpytorch.settings.prior_mode(prior):
            found, expected = model(gm.Average(points)), exact(gm.Average(points))
        assert_close(found.mean, expected.mean)
        assert_close(found.covariance_matrix, expected.covariance_matrix)


def test_marginals_are_differentiable_and_draws_say_that_they_are_not(never_exact):
    x, y = sphere_data(100)
    model, queries = (
        gm.VecchiaGP(x[2:], y[2:], our_kernel(), noise=0.01, neighbours=5),
        x[:2].requires_grad_(),
    )
    assert torch.autograd.gradcheck(lambda q: (model(q).mean, model(q).variance), queries, fast_mode=True)
    with pytest.raises(NotImplementedError, match="not differentiable"):
        model(queries).rsample()
    assert model(queries).sample().shape == (2,) and model(x[:0]).sample().shape == (0,)


def test_a_solve_that_does_not_converge_raises(monkeypatch):
    case = problem("gap")
    monkeypatch.setattr(autoregression, "_MOST_ITERATIONS", 1)
    with pytest.raises(gm.FactorizationError, match="did not converge"):
        case.model(gm.VecchiaGP)(case.queries)


def test_what_it_does_not_take():
    x, y = sphere_data(20)
    with pytest.raises(ValueError, match="neighbours must be"):
        gm.VecchiaGP(x, y, our_kernel(), neighbours=0)
    with pytest.raises(TypeError, match="MetricGP"):
        gm.VecchiaGP(x, y, our_kernel()).observe(gm.Average(x), 1.0)
