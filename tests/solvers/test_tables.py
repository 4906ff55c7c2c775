"""The state-space and Kronecker solvers against a dense solve of the same kernel."""

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric.inference.binding import bound_at
from gpytorch_metric.inference.covariances import NoisyGram
from gpytorch_metric.inference.protocols import Observations
from gpytorch_metric.linalg.cholesky import FactorizationError
from gpytorch_metric.linalg.kalman.segment import Segment, Step
from gpytorch_metric.solvers.choice import choose_solver
from gpytorch_metric.solvers.rooted import RootedSolver
from gpytorch_metric.solvers.state_space.solver import StateSpaceSolver

from .tables import KERNELS, place, points, queries, season, table, time

# Many sites take one step at a time, and few sites take lanes.
CASES = [(name, 30, 14) for name in list(KERNELS)[:7]] + [(name, 2, 260) for name in KERNELS]
CASES += [("complete", 22, 20), ("complete of three", 5, 88)]
COMPLETE = {
    "complete": lambda: ScaleKernel(place() * time(4.0)),
    "complete of three": lambda: time(4.0) * ScaleKernel(place() * season()),
}


def close(found, expected, tolerance=1e-8):
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


class Problem:
    def __init__(self, name, sites, steps, device):
        self.is_complete = name in COMPLETE
        self.x, self.y = table(sites, steps, 1 if self.is_complete else 0.8, device)
        self.kernel = {**KERNELS, **COMPLETE}[name]().double().to(device)
        varies = self.x[:, 0] if self.is_complete else torch.rand_like(self.y)
        self.noise = (0.02 + 0.1 * varies).requires_grad_()
        self.leaves = [*self.kernel.parameters(), self.noise, self.y.requires_grad_()]

    def solver(self):
        covariance, sites, _ = bound_at(self.kernel, self.x, torch.float64)
        matrix = NoisyGram.at_sites(covariance, sites, self.noise.clone())
        solver = choose_solver(matrix, for_density=True) if self.is_complete else StateSpaceSolver(matrix)
        assert solver.name == ("kronecker" if self.is_complete else "state-space")
        return solver

    def posterior(self):
        solver = self.solver()
        return solver.condition(Observations(solver.matrix.like, solver.matrix.noise, self.y.clone()))

    def sites(self, x):
        return bound_at(self.kernel, x, torch.float64)[1]

    def gram(self):
        return self.kernel(self.x).to_dense() + self.noise.diag()

    def dense_posterior(self, x):
        cross = self.kernel(self.x, x).to_dense()
        weights = torch.linalg.solve(self.gram(), cross)
        return self.y @ weights, self.kernel(x).to_dense() - cross.mT @ weights

    def dense_density(self, residual):
        return torch.distributions.MultivariateNormal(0 * self.y.detach(), self.gram()).log_prob(residual)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def problem(request, device):
    return Problem(*request.param, device)


def test_density_and_its_gradient(problem):
    features = torch.column_stack((torch.ones_like(problem.y), problem.x[:, 0]))
    solved = torch.linalg.solve(problem.gram(), features)
    trend = features @ torch.linalg.solve(solved.mT @ features, solved.mT @ problem.y)
    found, expected = (
        problem.solver().log_density(problem.y, features),
        problem.dense_density(problem.y - trend),
    )
    close(found, expected, 1e-10)
    close(*(torch.autograd.grad(value, problem.leaves) for value in (found, expected)))


@torch.no_grad()
def test_marginals_and_covariances(problem):
    x = queries(problem.x, 300)
    posterior, (mean, covariance) = problem.posterior(), problem.dense_posterior(x)
    for rows in (slice(None), slice(3)):
        moments = posterior.moments(problem.sites(x[rows]))
        close(moments.mean(), mean[rows])
        close(moments.variance(), covariance.diagonal()[rows])
    close(moments.covariance(), covariance[:3, :3])
    close(posterior.moments(problem.sites(x).unflatten(0, (2, -1))).mean(), mean.view(2, -1))


@torch.no_grad()
def test_leaving_out(problem):
    posterior, inverse = problem.posterior(), problem.gram().inverse()
    errors, variance, _ = posterior.leave_out(problem.y.unsqueeze(-1), None)
    close(variance, 1 / inverse.diagonal())
    close(errors[:, 0], inverse @ problem.y * variance)
    groups = torch.arange(len(inverse), device=inverse.device) % 3
    errors = posterior.leave_out(problem.y.unsqueeze(-1), groups).errors
    close(errors[::3, 0], torch.linalg.solve(inverse[::3, ::3], inverse[::3] @ problem.y))


@pytest.mark.parametrize("case", [("offsets", 30, 14), ("series", 2, 260), ("complete", 22, 20)])
def test_gradients_of_predictions_and_second_derivatives(case, device):
    problem = Problem(*case, device)
    for x in (queries(problem.x, 90), queries(problem.x, 3).requires_grad_()):
        moments, (mean, covariance) = (
            problem.posterior().moments(problem.sites(x)),
            problem.dense_posterior(x),
        )
        values = moments.mean().sum() + moments.variance().sum(), mean.sum() + covariance.trace()
        close(*(torch.autograd.grad(value, problem.leaves + [x] * x.requires_grad) for value in values))

    def curvature(density):
        slopes = torch.autograd.grad(density, problem.leaves, create_graph=True)
        return torch.autograd.grad(slopes[0].sum(), problem.leaves)

    close(curvature(problem.solver().log_density(problem.y)), curvature(problem.dense_density(problem.y)))
    batch = torch.stack((problem.y, 2 * problem.y))
    close(problem.solver().log_density(batch), problem.dense_density(batch))


@pytest.mark.parametrize("case", [("series", 2, 260), ("complete", 22, 20)])
def test_the_mean_has_second_derivatives_in_its_points(case):
    problem = Problem(*case, torch.device("cpu"))
    x, curvatures = queries(problem.x, 3).requires_grad_(), []
    for mean in (problem.posterior().moments(problem.sites(x)).mean(), problem.dense_posterior(x)[0]):
        (slopes,) = torch.autograd.grad(mean.sum(), x, create_graph=True)
        curvatures.append(torch.autograd.grad(slopes[:, -1].sum(), x))
    close(*curvatures)


@pytest.mark.parametrize("case", [("harmonics", 6, 60), ("series", 1, 400)])
@torch.no_grad()
def test_samples_have_the_posterior_covariance(case, device):
    problem = Problem(*case, device)
    places = torch.cat((problem.x[:1, :2].cpu(), torch.rand(1, 2, dtype=torch.float64))).repeat(300, 1)
    x = points(places, torch.linspace(-5, 70, 300).double().repeat_interleave(2)).to(device)
    moments = problem.posterior().moments(problem.sites(x))
    draws = torch.cat([moments.sample(40) for _ in range(10)])
    covariance = problem.dense_posterior(x)[1]
    values, vectors = torch.linalg.eigh(covariance)
    white = draws @ vectors[:, -250:] / values[-250:].sqrt()
    assert white.square().mean().item() == pytest.approx(1, abs=0.02)
    assert (white.mT @ white / 400 - torch.eye(250, device=device)).abs().max() < 0.3


def test_series_without_noise_and_in_unix_time():
    problem = Problem("series", 1, 400, "cpu")
    problem.x = points(torch.zeros(600, 2), 1.7e9 + 3.0 * torch.arange(600).double())
    problem.y, problem.noise = torch.randn(600).double(), torch.zeros(600).double()
    close(problem.solver().log_density(problem.y), problem.dense_density(problem.y), 1e-10)
    problem.x[77] = problem.x[76]
    with pytest.raises(FactorizationError, match=r"row 7[0-9]"):
        problem.solver().log_density(problem.y)


@torch.no_grad()
def test_a_smooth_series_with_little_noise_loses_no_more_digits_than_a_dense_factor():
    problem = Problem("series", 1, 900, "cpu")
    problem.kernel, problem.noise = time(2.5, 500.0), torch.full_like(problem.y, 1e-9)
    problem.y = torch.linalg.cholesky(problem.gram()) @ torch.randn_like(problem.y)
    assert (problem.solver().log_density(problem.y) - problem.dense_density(problem.y)).abs() < 1e-3


def solver_of(kernel, x, noise=0.1):
    covariance, sites, _ = bound_at(kernel.double(), x, torch.float64)
    return choose_solver(NoisyGram.at_sites(covariance, sites, noise + 0 * x[..., 0])).name


def test_the_cheapest_solver_is_chosen():
    gaps, complete = table(50, 60)[0], table(50, 60, kept=1)[0]
    assert solver_of(KERNELS["offsets"](), gaps) == "state-space"
    assert solver_of(KERNELS["product"](), complete) == "kronecker"
    assert solver_of(KERNELS["product"](), complete, 0.1 + torch.rand(3000)) == "state-space"
    assert solver_of(KERNELS["product"](), table(2, 1500, kept=1)[0]) == "state-space"
    assert solver_of(KERNELS["product"](), gaps[:1000]) == "dense"
    assert solver_of(KERNELS["product"](), gaps.expand(2, -1, -1)) == "dense"
    assert solver_of(KERNELS["product"](), torch.rand(3000, 5).double()) == "dense"
    assert solver_of(place() * time(1.0), gaps) == "dense"


class Stations(gm.ExactGP):
    def __init__(self, x, y, kernel, mean, noise):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood().double())
        self.kernel, self.likelihood.noise = kernel, torch.tensor(noise, dtype=torch.float64)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))


@torch.no_grad()
def kriged(kernel, x, y, at, features=None):
    """The dense mean and variance under a noise of 0.1, with a trend in ``features`` if there is one."""
    lower = torch.linalg.cholesky(kernel(x).to_dense() + 0.1 * torch.eye(len(x)).double())
    cross = kernel(x, at).to_dense()
    weights = torch.cholesky_solve(cross, lower)
    variance = kernel(at, diag=True) - (weights * cross).sum(0)
    if features is not None:
        solved, missing = torch.cholesky_solve(features(x), lower), features(at).mT - features(x).mT @ weights
        shares = torch.linalg.solve(features(x).mT @ solved, missing)
        weights, variance = weights + solved @ shares, variance + (missing * shares).sum(0)
    return y @ weights, variance


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.VecchiaGP, Stations])
@torch.no_grad()
def test_a_new_time_takes_one_step(kind, monkeypatch):
    (x, y), kernel = table(20, 150), KERNELS["offsets"]().double()
    order = x[:, 2].argsort()
    x, y, has_trend = x[order], y[order], kind is not Stations
    counts = x[:, 2].unique_consecutive(return_counts=True)[1][-20:].tolist()
    known, trend = len(x) - sum(counts), gm.Trend(lambda x: x[..., :3]) if has_trend else None
    model = kind(x[:known], y[:known], kernel, trend, 0.1).eval()
    ahead = points(torch.cat((x[:3, :2], torch.rand(2, 2))), x[-1, 2] + torch.arange(5.0))
    model(ahead).variance  # noqa: B018
    steps, original = [], Step.filter
    monkeypatch.setattr(Step, "filter", lambda *given: steps.append(1) or original(*given))
    monkeypatch.setattr(Segment, "information_at_ends", None)
    for added in zip(x[known:].split(counts), y[known:].split(counts), strict=True):
        forecast = model.observe(*added)(ahead)
        found = forecast.mean, forecast.variance
    assert len(steps) <= 2 * (20 + 16)
    monkeypatch.undo()
    features = (lambda x: torch.column_stack((1 + 0 * x[:, 0], x[:, :3]))) if has_trend else None
    at = torch.cat((ahead, queries(x, 200), x[-100:]))
    mean, variance = kriged(kernel, x, y, at, features)
    close(found, (mean[:5], variance[:5]))
    for rows in (slice(None), slice(-100, None)):
        close((model(at[rows]).mean, model(at[rows]).variance), (mean[rows], variance[rows]))


@torch.no_grad()
def test_no_change_leaves_a_stale_answer():
    (x, y), kernel = table(3, 900), KERNELS["stock"]().double()
    model, at = gm.MetricGP(x, y, kernel, mean=0.0, noise=0.1).eval(), queries(x, 30)
    changes = [
        lambda: model.observe(points(x[:1, :2], x[:1, 2] + 0.1), y[:1]),
        lambda: model.observe(points(torch.rand(1, 2), x[:, 2].max().view(1) + 1), y[:1]),
        lambda: kernel.base_kernel.kernels[1].raw_lengthscale.data.add_(1),
        lambda: model.train_targets.mul_(2) if model.forget([3, 4]) else None,
    ]
    for change in changes:
        model(at).mean  # noqa: B018
        change()
        close(
            (model(at).mean, model(at).variance), kriged(kernel, *model.train_inputs, model.train_targets, at)
        )


def test_a_long_series_needs_no_dense_factor():
    times = torch.arange(300_000, dtype=torch.float64)
    kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Exponential()))
    model = gm.MetricGP(times.unsqueeze(-1), (times / 9).sin(), kernel, mean=0.0, noise=0.1).eval()
    with torch.no_grad():
        found = model(times[1000:1100].unsqueeze(-1) + 0.5)
        near = times[900:1200].unsqueeze(-1)
        close((found.mean, found.variance), kriged(kernel, near, (near[:, 0] / 9).sin(), near[100:200] + 0.5))


@pytest.mark.parametrize("kept", [0.8, 1])
def test_other_calls_answer_as_the_dense_solver_does(kept, monkeypatch):
    (x, y), kernel = table(20, 30, kept), ScaleKernel(place() * time(1.5)).double()
    at = queries(x, 12)

    def answers():
        model = gm.MetricGP(x, y, kernel, mean=gm.Trend([0]), noise=0.1).eval()
        joint = gm.VecchiaGP(x, y, kernel, mean=gm.Trend([0]), noise=0.1)
        watch, paths = model.watch(at), model.sample_paths(2, generator=torch.Generator().manual_seed(0))
        found = [
            model(gm.Gradient(at)),
            model(gm.Average(at)),
            joint(gm.Average(at)),
            model(at.view(3, 4, -1)),
        ]
        found += [
            model.get_fantasy_model(at[:2], y[:6].view(3, 2))(at),
            model.observe(at[:1], y[:1])(at),
            watch,
        ]
        slopes = torch.func.vmap(torch.func.grad(lambda point: model(point[None]).mean[0]))(at)
        return [(each.mean, each.variance) for each in found], paths(at), slopes, model.leave_one_out()

    monkeypatch.setattr(RootedSolver, "fewest_rows", 0)
    monkeypatch.setattr("gpytorch_metric.solvers.state_space.solver.dense_work", lambda _: 1e20)
    found = answers()
    monkeypatch.setattr("gpytorch_metric.solvers.choice._STRUCTURED", ())
    close(found, answers())


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.VecchiaGP, gm.LocalGP])
@pytest.mark.parametrize(("kept", "solver"), [(0.8, "state-space"), (1, "kronecker")])
def test_fit_ends_on_the_exact_likelihood(kind, kept, solver):
    x, y = table(4, 280, kept) if kept < 1 else table(20, 30, kept)
    kernel = ScaleKernel(place() * time(1.5)).double()
    result = gm.fit(model := kind(x, y, kernel), progress=False)
    gram = kernel(x).to_dense() + model.likelihood.noise * torch.eye(len(x))
    density = torch.distributions.MultivariateNormal(model.mean_module(x), gram).log_prob(y)
    assert result.solver == solver and result.log_likelihood == pytest.approx(density.item(), abs=1e-6)
    assert torch.autograd.grad(density, model.likelihood.raw_noise)[0].abs() < 1


def test_a_search_on_part_of_a_table_ends_at_the_optimum_of_the_whole(monkeypatch):
    x, y = table(70, 50)
    model = gm.MetricGP(x, y, ScaleKernel(place() * time()))
    monkeypatch.setattr("gpytorch_metric.fitting.subtables._WHOLE_WORK", 0)
    result = gm.fit(model, progress=False)
    assert result.solver == "state-space" and result.evaluations < 25 < result.surrogate_evaluations
    density = model.likelihood(model.train()(x)).log_prob(y)
    assert result.log_likelihood == pytest.approx(density.item())
    assert max(slope.abs() for slope in torch.autograd.grad(density, list(model.parameters()))) < 3
