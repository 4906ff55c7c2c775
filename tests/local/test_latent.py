"""Targets that are not Gaussian, against Markov chains and quadrature."""

import math
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, PoissonLikelihood, SoftmaxLikelihood, StudentTLikelihood
from scipy.special import softmax
from scipy.stats import nbinom, poisson

import gpytorch_metric as gm
from gpytorch_metric.fitting import heavy_tails
from gpytorch_metric.fitting import latent as latent_fit
from gpytorch_metric.solvers.neighbours import solver
from gpytorch_metric.solvers.propagation import sweeps as propagation
from gpytorch_metric.solvers.propagation.evidence import log_evidence

from ..oracle import assert_close
from .problems import PLANE, matern, plane_kernel


class LogPoisson(gpytorch.likelihoods.Likelihood):
    """A user's own."""

    def forward(self, latent):
        return torch.distributions.Poisson(latent.exp())


def student_t():
    likelihood = StudentTLikelihood().double()
    likelihood.noise, likelihood.deg_free = 0.2, 3.0
    return likelihood


#: Each with the variance of the latent function.
KINDS = {
    "bernoulli": (BernoulliLikelihood, 25.0),
    "poisson": (PoissonLikelihood, 9.0),
    "log poisson": (LogPoisson, 2.0),
    "student": (student_t, 1.0),
    "softmax": (lambda: SoftmaxLikelihood(num_classes=3, mixing_weights=False), 9.0),
}


def simulated(name, count, lengthscale=0.4):
    """Points, their targets, and the latent values behind them."""
    make, variance = KINDS[name]
    x = torch.rand(count, 2, dtype=torch.float64)
    lower = torch.linalg.cholesky(variance * matern(x, x, 1.5, lengthscale) + 1e-8 * torch.eye(count))
    latent = (lower @ torch.randn(count, 3 if name == "softmax" else 1, dtype=x.dtype)).squeeze(-1)
    return x, make()(latent).sample().double(), latent


def true_model(name, x, y, mean=0.0, **options):
    make, variance = KINDS[name]
    return gm.LatentGP(x, y, plane_kernel(1.5, 0.4, variance).to(x.device), make(), mean, **options)


def slice_sampler(likelihood, y, covariance, functions, chains=150, steps=1500):
    """Elliptical slice sampling (Murray et al., 2010). The chains shrink their brackets out of step."""
    lower, count = torch.linalg.cholesky(covariance), len(y)

    def prior():
        return lower @ torch.randn(chains, len(lower), functions).double()

    def score(latent):
        return likelihood(latent[:, :count].squeeze(-1)).log_prob(y).sum(-1)

    def uniform():
        return torch.rand(chains, dtype=torch.float64)

    state, moved, kept = 0 * prior(), torch.ones(chains, dtype=torch.bool), []
    other, (level, low, high), scores = state, torch.zeros(3, chains).double(), score(state)
    for step in range(steps):
        other, level = (
            prior().where(moved[:, None, None], other),
            (scores + uniform().log()).where(moved, level),
        )
        low = (-2 * math.pi * uniform()).where(moved, low)
        high = (low + 2 * math.pi).where(moved, high)
        angle = low + (high - low) * uniform()
        trial = state * angle.cos()[:, None, None] + other * angle.sin()[:, None, None]
        moved = (new := score(trial)) > level
        state, scores = trial.where(moved[:, None, None], state), new.where(moved, scores)
        low, high = angle.where(angle < 0, low), angle.where(angle > 0, high)
        if step > steps // 3 and step % 20 == 0:
            kept.append(state[:, count:])
    return torch.cat(kept).squeeze(-1)


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_against_a_markov_chain(name):
    x, y, _ = simulated(name, 20)
    y[1] = 1 - y[0] if name == "bernoulli" else y[1]
    y[0] += 8 * (name == "student")
    model, queries = true_model(name, x[:14], y[:14]), x[14:]
    covariance = KINDS[name][1] * matern(x, x, 1.5, 0.4)
    draws = slice_sampler(model.likelihood, y[:14], covariance, 3 if name == "softmax" else 1)
    if name in ("bernoulli", "softmax"):
        expected = model.likelihood(draws).probs.mean(0)
        assert_close(
            model.probabilities(queries)[..., 1 if name == "bernoulli" else slice(3)], expected, 0.04
        )
    else:
        found = model(queries)
        assert ((found.mean - draws.mean(0)).abs() < 0.15 * draws.std(0)).all()
        assert_close(found.stddev / draws.std(0), torch.ones_like(found.mean), 0.12)
    expected = model.likelihood(draws).log_prob(y[14:]).exp().mean(0)
    assert_close(model.log_predictive(queries, y[14:]).exp(), expected, 0.04)


@pytest.mark.parametrize(
    ("name", "y", "mean", "variance"),
    [
        ("log poisson", 0, 2, 25),
        ("log poisson", 20_000, -1, 0.5),
        ("poisson", 300, 0, 4),
        ("student", 0.3, 0, 400),
        ("student", 300, 0, 1),
    ],
)
@torch.no_grad()
def test_the_evidence_of_a_target_far_from_its_cavity(name, y, mean, variance):
    likelihood, grid = KINDS[name][0](), torch.linspace(-150, 150, 200_001, dtype=torch.float64)
    y, mean, variance = torch.tensor([y, mean, variance], dtype=torch.float64).unbind()
    terms = likelihood.forward(grid).log_prob(y) + torch.distributions.Normal(mean, variance.sqrt()).log_prob(
        grid
    )
    found = log_evidence(likelihood, y.view(1), mean.view(1, 1), variance.view(1, 1))
    assert found.item() == pytest.approx(terms.logsumexp(0).item() + math.log(0.0015), abs=2e-3)


@pytest.mark.parametrize("name", KINDS)
def test_the_local_path_is_near_the_exact_one(name, monkeypatch, device):
    x, y, _ = (part.to(device) for part in simulated(name, 330))
    exact = true_model(name, x[30:], y[30:])
    expected, scores = exact(x[:30]), exact.leave_one_out().log_probability
    monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", 0)
    model = true_model(name, x[30:], y[30:])
    found = model(x[:30])
    errors = (found.mean - expected.mean) / expected.stddev
    # What all classes have in common changes no probability.
    errors = errors - errors.mean(-1, keepdim=True) if name == "softmax" else errors
    assert errors.square().mean().sqrt() < 0.15
    assert_close(found.stddev / expected.stddev, torch.ones_like(found.mean), 0.1)
    assert model.leave_one_out().log_probability.mean().item() == pytest.approx(
        scores.mean().item(), abs=0.02
    )
    assert model.likelihood(found).sample().shape[-1] == 30 and found.sample().device == device


@pytest.mark.parametrize("name", KINDS)
def test_a_fit_predicts_as_the_true_model_does(name):
    x, y, _ = simulated(name, 350)
    model = gm.LatentGP(
        x[:150], y[:150], ScaleKernel(gm.ChordalKernel(PLANE, gm.Matern(1.5))), KINDS[name][0]()
    )
    result = gm.fit(model)
    lengthscale, error = result.estimates["lengthscale"]
    assert result.converged and abs(math.log(lengthscale / 0.4)) < 3 * error / lengthscale < 2.5
    scores = [
        own.log_predictive(x[150:], y[150:]).mean() for own in (model, true_model(name, x[:150], y[:150]))
    ]
    assert scores[0] > scores[1] - 0.05


@pytest.mark.parametrize("exact", [True, False])
def test_a_trend_in_counts(exact, monkeypatch):
    monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", 1000 * exact)
    x, _, latent = simulated("log poisson", 250)
    x = torch.column_stack((x, 1e3 * torch.randn(250)))
    y = torch.poisson((latent + 1 + 5e-4 * x[:, 2]).exp())
    model = gm.LatentGP(x, y, plane_kernel(active_dims=[0, 1]), LogPoisson(), gm.Trend([2]))
    slope, error = list(gm.fit(model).estimates.values())[-1]
    assert abs(slope - 5e-4) < 3 * error < 3e-4


def exposed_counts(count, rate, dispersion):
    """Places with the logarithm of their exposure, their counts, and the logarithm of the counts' mean."""
    x, _, latent = simulated("log poisson", count)
    table = pd.DataFrame(x.numpy(), columns=["east", "north"]).assign(traffic=14 + torch.randn(count).numpy())
    truth = math.log(rate) + torch.tensor(table.traffic.to_numpy()) + latent / 2
    extra = torch.distributions.Gamma(1 / dispersion, 1 / dispersion).sample((count,))
    return table, torch.poisson(truth.exp() * extra), truth


@pytest.mark.parametrize("rate", [2e-7, 1e-3])
def test_overdispersed_counts_with_an_exposure(rate):
    table, y, truth = exposed_counts(300, rate, 0.3)
    kernel, mean = plane_kernel(active_dims=[0, 1]), gm.Trend(offset="traffic")
    model = gm.LatentGP(table[:220], y[:220], kernel, gm.LogNegativeBinomial(), mean)
    result, found = gm.fit(model), model(table[220:])
    assert result.converged and ((found.mean - truth[220:]).abs() < 1.96 * found.stddev).double().mean() > 0.8
    assert (found.mean - truth[220:]).std() < 0.5
    assert_close(
        model(table[220:].assign(traffic=0.0)).mean, found.mean - torch.tensor(table.traffic[220:].values)
    )
    if rate > 1e-4:
        assert result.estimates["dispersion"].value == pytest.approx(0.3, rel=0.3)


def test_rare_counts_settle_under_a_weak_kernel_and_a_far_offset():
    table, y, _ = exposed_counts(300, 1e-7, 0.3)
    kernel, likelihood = plane_kernel(1.5, 1e-3, 1e-6, active_dims=[0, 1]), gm.LogNegativeBinomial()
    likelihood.dispersion = 0.7
    model = gm.LatentGP(table, y, kernel, likelihood, gm.Trend(offset="traffic")).eval()
    levels = np.linspace(-18, -13, 2001)[:, None]
    means = np.exp(levels + table.traffic.to_numpy())
    weights = softmax(nbinom.logpmf(y.numpy(), 1 / 0.7, 1 / (1 + 0.7 * means)).sum(-1))
    found = model(table[:1].assign(traffic=0.0))
    assert found.mean.item() == pytest.approx(weights @ levels[:, 0], abs=0.01)


def test_the_count_likelihoods_equal_scipys(device):
    latent, y = torch.linspace(-3, 9, 7).double(), torch.tensor([0.0, 2, 0, 30, 100, 900, 9000]).double()
    wide = gm.LogNegativeBinomial().double().to(device)
    wide.dispersion = 0.4
    for likelihood, expected in (
        (gm.LogPoisson(), poisson.logpmf(y, latent.exp())),
        (wide, nbinom.logpmf(y, 2.5, 1 / (1 + 0.4 * latent.exp()))),
    ):
        assert_close(likelihood(latent.to(device)).log_prob(y.to(device)).cpu(), torch.tensor(expected))
    with pytest.raises(ValueError, match="use LogPoisson"):
        wide.dispersion = 0.0


def test_the_stock_negative_binomial_has_a_gradient_under_a_wide_cavity():
    likelihood = gpytorch.likelihoods.NegativeBinomialLikelihood().double()
    y, mean = torch.tensor([0.0, 3.0, 2000.0]).double(), torch.full((3, 1), 1000.0).double()
    total = log_evidence(likelihood, y, mean, 4 * mean.square()).sum()
    assert torch.autograd.grad(total, likelihood.raw_probs)[0].isfinite().all()


@pytest.mark.parametrize("rare_covariate", [False, True])
def test_a_fit_that_starts_on_patches_equals_the_exact_one(rare_covariate, monkeypatch):
    monkeypatch.setattr(latent_fit, "_PATCH_SIZE", 4)
    x, y, _ = simulated("log poisson", 260)
    covariate = torch.isin(torch.arange(260), y[:200].topk(2).indices) if rare_covariate else torch.randn(260)
    x, scores = torch.column_stack((x, covariate)), []
    for limit in (0, 1000):
        monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", limit)
        kernel = ScaleKernel(gm.ChordalKernel(PLANE, gm.Matern(1.5), active_dims=[0, 1]))
        model = gm.LatentGP(x[:200], y[:200], kernel, LogPoisson(), gm.Trend([2]))
        result = gm.fit(model)
        assert result.converged and (limit or rare_covariate or result.surrogate_evaluations > 0)
        scores.append(model.log_predictive(x[200:], y[200:]).mean().item())
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


def test_the_marginal_likelihood_is_that_of_the_orthant():
    from scipy.stats import multivariate_normal

    x, y, _ = simulated("bernoulli", 8)
    signs = (2 * y - 1).numpy()
    covariance = (25 * matern(x, x, 1.5, 0.4).numpy() + np.eye(8)) * np.outer(signs, signs)
    expected = math.log(multivariate_normal(cov=covariance, seed=0).cdf(np.zeros(8)))
    model = true_model("bernoulli", x, y).requires_grad_(False)
    assert gm.fit(model).log_likelihood == pytest.approx(expected, abs=0.1)


def test_classes_on_a_large_graph():
    count = 2100
    ring = torch.arange(count)
    graph = gm.Graph.from_edges(torch.stack((ring, (ring + 1) % count), -1))
    y, x = (ring // 150 % 2).double(), graph.all_points().double()
    kernel = ScaleKernel(gm.IntrinsicMaternKernel(graph, 1)).double()
    kernel.base_kernel.lengthscale = 60.0
    model = gm.LatentGP(x[::2], y[::2], kernel, BernoulliLikelihood())
    assert (model.probabilities(x[1::2]).argmax(-1) == y[1::2]).double().mean() > 0.98


@pytest.mark.parametrize("share", [0.03, 0.2])
def test_outliers_do_not_smooth_a_field_with_true_extremes(share, monkeypatch):
    torch.manual_seed(0)
    x = torch.rand(1000, 2, dtype=torch.float64)
    field = (0.7 * torch.linalg.cholesky(matern(x, x, 0.5, 0.3)) @ torch.randn(1000).double()).exp()
    y = field[:300] + 0.03 * torch.randn(300) + (torch.rand(300) < share) * 8 * torch.randn(300)

    def fitted():
        kernel = ScaleKernel(gm.ChordalKernel(PLANE, gm.Exponential()))
        model = gm.LatentGP(x[:300], y, kernel, StudentTLikelihood())
        result = gm.fit(model)
        assert result.estimates["lengthscale"].value == pytest.approx(kernel.base_kernel.lengthscale.item())
        return result.message, (model(x[300:]).mean - field[300:]).norm().item()

    message, error = fitted()
    monkeypatch.setattr(heavy_tails, "_FEWEST_DEGREES", 0)
    if share < 0.05:
        assert "gross errors" in message and error < 0.99 * fitted()[1]
    else:
        # Lighter tails would not bear so many.
        assert (message, error) == fitted()


def test_contracts(device):
    x, y, _ = (part.to(device) for part in simulated("student", 16))
    gm.testing.check_model(lambda x, y: true_model("student", x, y), x, y)


@pytest.mark.parametrize("name", ["bernoulli", "softmax"])
def test_labels_in_any_type_and_saving(name):
    x, y, _ = simulated(name, 30)
    expected = true_model(name, x, y).probabilities(x)
    labels = y.numpy().astype(bool if name == "bernoulli" else int)
    make, variance = KINDS[name]
    model = gm.LatentGP(x[:20].float().numpy(), labels[:20], plane_kernel(1.5, 0.4, variance), make(), 0.0)
    model.observe(x[20:].float(), labels[20:])
    empty = gm.LatentGP(None, None, plane_kernel(), make(), 0.0)
    for twin in (model, pickle.loads(pickle.dumps(model)), empty.load_checkpoint(model.checkpoint())):
        assert_close(twin.probabilities(x), expected, 1e-4)
    with gpytorch.settings.prior_mode():
        assert_close(model.probabilities(x), torch.full_like(expected, 1 / expected.shape[-1]), 1e-5)


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("bernoulli", -1, "Row 3 of y is -1, but BernoulliLikelihood takes the class labels 0 and 1"),
        ("bernoulli", 0.5, "class labels 0 and 1"),
        ("softmax", 3, "class labels from 0 to 2"),
        ("poisson", -1, "counts"),
        ("log poisson", 2.5, "counts"),
        ("student", math.inf, "Row 3 of y"),
    ],
)
def test_a_target_that_the_likelihood_cannot_give(name, bad, cause):
    x, y, _ = simulated(name, 20)
    model, spoiled = true_model(name, x, y), y.index_fill(0, torch.tensor(3), bad)
    for use in (lambda *data: true_model(name, *data), model.observe, model.log_predictive):
        with pytest.raises(ValueError, match=cause):
            use(x, spoiled)
    assert model.train_targets.equal(y)


def test_other_refusals(monkeypatch):
    x, y, _ = simulated("bernoulli", 20)
    for name in ("bernoulli", "softmax"):
        with pytest.raises(ValueError, match="only one class"):
            true_model(name, x, 0 * y + 1)
    with pytest.raises(ValueError, match="use MetricGP or VecchiaGP with KnownNoise"):
        true_model("bernoulli", x, y).observe(x[:1], y[:1], noise=0.1)
    with pytest.raises(ValueError, match="Every target is 0"):
        gm.fit(true_model("poisson", x, 0 * y))
    for likelihood, remedy in (
        (gpytorch.likelihoods.GaussianLikelihood(), "MetricGP"),
        (SoftmaxLikelihood(2, 2), "mixing_weights=False"),
        (BernoulliLikelihood, "Expected a GPyTorch likelihood"),
    ):
        with pytest.raises(TypeError, match=remedy):
            gm.LatentGP(x, y, plane_kernel(), likelihood)
    with pytest.raises(ValueError, match="One target alone"):
        true_model("poisson", x[:1], y[:1] + 1, gm.Trend())(x)
    monkeypatch.setattr(propagation, "_MOST_SWEEPS", 2)
    model = true_model("bernoulli", x, y)
    for use in (lambda: model(x), lambda: gm.fit(model)):
        with pytest.raises(gm.FactorizationError, match="did not converge"):
            use()


def test_sharp_classes_of_long_range_settle_in_few_sweeps_from_neighbours(monkeypatch):
    rotations = gm.SpecialOrthogonal(3)
    x = rotations.random(1300, dtype=torch.float64)
    y = (x[:, :3] + 0.1 * torch.randn(1300, 3)).argmax(-1)

    def probabilities():
        kernel = ScaleKernel(gm.ChordalKernel(rotations, gm.Matern(1.5))).double()
        kernel.outputscale, kernel.base_kernel.lengthscale = 50.0, 1.5
        return gm.LatentGP(x[100:], y[100:], kernel, KINDS["softmax"][0]()).eval().probabilities(x[:100])

    monkeypatch.setattr(propagation, "_MOST_SWEEPS", 40)
    found = probabilities()
    monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", 2000)
    assert (found - probabilities()).abs().mean() < 0.02
