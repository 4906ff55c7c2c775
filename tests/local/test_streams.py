"""Observations between predictions: as near to the exact GP as a fresh model is, without starting again."""

import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood

import gpytorch_metric as gm
from gpytorch_metric.solvers.neighbours import settled
from gpytorch_metric.solvers.propagation.approximation import Approximation

from ..oracle import assert_close
from .problems import plane_kernel, problem
from .test_far import draws, never_dense, root_mean_square, sum_kernel  # noqa: F401


def counted(monkeypatch, kind):
    """A list that grows by one for each new object of a class."""
    made, build = [], kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda *given, **named: made.append(1) or build(*given, **named))
    return made


@pytest.mark.parametrize("kind", [gm.LocalGP, gm.VecchiaGP])
@pytest.mark.parametrize("window", [None, 1200])
@pytest.mark.parametrize("is_sum", [False, True], ids=["neighbours", "low rank"])
def test_a_stream_with_a_trend_keeps_to_the_exact_gp(kind, window, is_sum, monkeypatch, never_dense, device):  # noqa: F811
    x, y = draws(1230)[:2] if is_sum else (part[:1230] for part in problem("gap")[:2])
    # The covariate is large in the rows that come and go, which therefore decide its coefficient.
    covariate = torch.randn(1230, dtype=torch.float64) * (0.01 + ((torch.arange(1230) - 615).abs() > 585))
    x, y = torch.column_stack((x, covariate)).to(device), (y + 3 * covariate).to(device)
    kernel = (sum_kernel() if is_sum else plane_kernel(0.5, active_dims=[0, 1])).to(device)
    rest = kernel, gm.Trend([x.shape[-1] - 1]), 0.1 if is_sum else 1e-3
    model, queries = kind(x[:1200], y[:1200], *rest, window=window), torch.cat((x[:30], x[-30:]))
    queries[:, -1] += 2
    model(queries[:1])
    builds = counted(monkeypatch, settled.Settled)
    for rows in torch.arange(1200, 1230).split([1, 1, 17, 1, 10]):
        found = model.observe(x[rows], y[rows])(queries)
    assert len(builds) == (window is not None)
    exact = gm.MetricGP(*model.train_inputs, model.train_targets, *rest).eval()(queries)
    assert root_mean_square((found.mean - exact.mean) / exact.stddev) < 0.15
    assert_close(found.stddev / exact.stddev, torch.ones_like(found.mean), 0.06)


def test_rows_settle_again_once_many_have_come(monkeypatch):
    case = problem("gap")
    model = gm.VecchiaGP(case.x[:1200], case.y[:1200], plane_kernel(0.5), 0.0, 1e-3)
    model(case.queries)
    builds = counted(monkeypatch, settled.Settled)
    for rows in torch.arange(1200, 1380).split(45):
        found = model.observe(case.x[rows], case.y[rows])(case.queries)
    assert len(builds) == 2
    fresh = gm.VecchiaGP(case.x[:1380], case.y[:1380], plane_kernel(0.5), 0.0, 1e-3)
    assert found.mean.equal(fresh(case.queries).mean)


def test_loose_rows_reach_every_result_and_no_earlier_prediction_or_fantasy():
    case = problem("gap")
    model, hole = case.model(gm.VecchiaGP), torch.full((1, 2), 0.5, dtype=torch.float64)
    earlier, twin = model(hole), model.get_fantasy_model(hole, [-2.0])
    model.observe(hole, [2.0])
    assert model(hole).mean.item() == pytest.approx(2, abs=0.02) == -twin(hole).mean.item()
    assert earlier.stddev.item() > 0.3 > 5 * model(hole).sample(torch.Size([20])).std()
    assert model(gm.Average(hole)).stddev.item() == pytest.approx(1e-3**0.5, rel=0.01)
    model.train_targets[-1] = 1.0
    assert model(hole).mean.item() == pytest.approx(1, abs=0.02)
    assert model.leave_one_out().mean[-1].item() == pytest.approx(earlier.mean.item(), abs=0.2)


@pytest.mark.parametrize("window", [None, 1400])
def test_new_labels_need_no_propagation(window, monkeypatch, device):
    x, y = (part[:1430].to(device) for part in problem("noisy")[:2])

    def latent(x, y):
        return gm.LatentGP(
            x, y, plane_kernel().to(device), BernoulliLikelihood(), gm.Trend([0]), window=window
        )

    model, labels = latent(x[:1400], y[:1400] > 0), torch.ones_like(y[1400:])
    before, new = model(x[:1] / 10), x[1400:] / 10
    propagations = counted(monkeypatch, Approximation)
    for rows in torch.arange(30).split([1, 1, 20, 8]):
        found = model.observe(new[rows], labels[rows])(x[:1] / 10)
    assert not propagations
    fresh = latent(*model.train_inputs, model.train_targets)(x[:1] / 10)
    assert (found.mean - fresh.mean).abs() < 0.25 * fresh.stddev < 0.15 * (fresh.mean - before.mean)
    assert_close(found.stddev / fresh.stddev, torch.ones_like(found.mean), 0.06)


def counts(device, x=None, y=None, window=None):
    """A model of 1,100 small counts in the unit square, after any others."""
    square = torch.rand(1100, 2, dtype=torch.float64, generator=torch.manual_seed(0))
    small = torch.poisson((5 * square[:, 0]).sin().exp())
    x, y = (square, small) if x is None else (torch.cat((x, square)), torch.cat((y, small)))
    model = gm.LatentGP(
        x.to(device), y.to(device), plane_kernel(1.5, 0.2).to(device), gm.LogPoisson(), 0.0, window=window
    )
    model(x[:1].to(device))
    return model


def assert_as_by_quadrature(found, *targets):
    """For counts at one point with a standard normal prior."""
    f = torch.linspace(3, 8, 5001, dtype=torch.float64)
    density = (sum(targets) * f - len(targets) * f.exp() - f**2 / 2).softmax(0)
    deviation = (density @ (f - density @ f) ** 2).sqrt().item()
    assert found.mean.item() == pytest.approx((density @ f).item(), abs=0.1 * deviation)
    assert found.stddev.item() == pytest.approx(deviation, rel=0.05)


def test_new_counts_that_conflict_are_matched_again_without_the_old_ones(monkeypatch, device):
    model, far = counts(device), torch.full((1, 2), 5.0, dtype=torch.float64, device=device)
    propagations = counted(monkeypatch, Approximation)
    model.observe(far, [100.0])(far)
    assert_as_by_quadrature(model.observe(far, [1000.0])(far), 100, 1000)
    assert not propagations


def test_a_count_is_matched_again_when_the_one_that_it_conflicts_with_leaves(device):
    far = torch.full((2, 2), 5.0, dtype=torch.float64)
    model = counts(device, far, far.new_tensor([1000, 100]), window=1102)
    assert_as_by_quadrature(model.observe([[0.5, 0.5]], [1.0])(far[:1].to(device)), 100)


@pytest.mark.parametrize("new", [[40.0], [40.0] * 17], ids=["one", "a crowd"])
def test_counts_that_conflict_with_the_old_ones_give_a_fresh_model(new, device):
    model, at = counts(device), torch.full((len(new), 2), 0.5, dtype=torch.float64)
    found = model.observe(at.to(device), new)(at[:1].to(device))
    fresh = counts(device, at, at.new_tensor(new))(at[:1].to(device))
    assert (found.mean - fresh.mean).abs() < 0.25 * fresh.stddev


@pytest.mark.parametrize("is_sum", [False, True], ids=["neighbours", "low rank"])
def test_what_is_built_in_inference_mode_serves_a_gradient(is_sum, never_dense):  # noqa: F811
    x, y = draws(1100)[:2] if is_sum else (part[:1100] for part in problem("gap")[:2])
    model = gm.VecchiaGP(x[5:], y[5:], sum_kernel() if is_sum else plane_kernel(0.5), gm.Trend([0]), 0.1)
    with torch.inference_mode():
        model(x[:1])
        model.observe(x[:5], y[:5])(x[:1])
    queries = (x[:2] + 0.001).requires_grad_()
    assert torch.autograd.gradcheck(lambda at: (model(at).mean, model(at).variance), queries, fast_mode=True)
