"""The sparse solver on a long chain, whose eigenvectors are cosines, and as it takes observations."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric.compute import sizes
from gpytorch_metric.linalg.sparse.factor import SparseFactor

NODES = 2500


@pytest.fixture(scope="module")
def chain():
    return gm.Graph.from_edges(np.c_[np.arange(NODES - 1), np.arange(1, NODES)])


def matern(space, nu, lengthscale):
    kernel = gm.IntrinsicMaternKernel(space, nu=nu).double()
    kernel.lengthscale = lengthscale
    return kernel


def log_likelihood_by_cosines(nodes, y, nu, lengthscale, noise):
    """By QR, since the Gram matrix itself would round the noise away."""
    waves = torch.arange(NODES, dtype=torch.float64) * math.pi / NODES
    weights = (1 + 2 * (waves / 2).sin() ** 2 * lengthscale**2 / nu) ** -nu
    features = (
        torch.outer(waves, nodes + 0.5).cos() * (weights / weights.sum() * (1 + (waves > 0))).sqrt()[:, None]
    )
    upper = torch.linalg.qr(torch.cat((features, noise**0.5 * torch.eye(len(y), dtype=y.dtype)))).R
    whitened = torch.linalg.solve_triangular(upper.mT, y[:, None], upper=False)
    return (
        -(whitened.square().sum() + upper.diagonal().square().log().sum() + len(y) * math.log(2 * math.pi))
        / 2
    )


@pytest.mark.parametrize("nu, lengthscale, noise", [(3, 800, 1e-6), (3, 5000, 1e-12), (2, 20_000, 1e-6)])
def test_likelihood_of_a_smooth_field(chain, nu, lengthscale, noise):
    nodes = torch.randperm(NODES)[:400].double()
    y = (3 * math.pi * nodes / NODES).cos() + noise**0.5 * torch.randn(400).double()
    model = gm.MetricGP(nodes, y, kernel := matern(chain, nu, lengthscale), mean=0.0, noise=noise).train()
    found = model.likelihood(model(*model.train_inputs)).log_prob(y)
    expected = log_likelihood_by_cosines(nodes, y, nu, kernel.lengthscale.squeeze(), noise)
    assert found.item() == pytest.approx(expected.item(), abs=0.01)
    assert_close(
        *(torch.autograd.grad(each, kernel.raw_lengthscale) for each in (found, expected)),
        rtol=1e-3,
        atol=1e-6,
    )


@pytest.mark.parametrize("noise", [1e-2, 1e-7])
def test_observations_share_a_factor(chain, noise, monkeypatch):
    nodes, kernel = torch.randint(NODES, (400,)).double(), matern(chain, 2, 40.0)
    y, at = (nodes / 50).sin(), torch.cat((nodes[-6:], torch.arange(0.0, NODES, 2)))
    model = gm.MetricGP(nodes[:300], y[:300], kernel, mean=0.0, noise=noise).eval()
    model(at)
    factors, original = [], SparseFactor.__init__
    monkeypatch.setattr(SparseFactor, "__init__", lambda *given: factors.append(1) or original(*given))
    for rows in torch.arange(300, 400).split(3):
        model.observe(nodes[rows], y[rows])(at)
    assert len(factors) == 1
    fresh = gm.MetricGP(nodes, y, kernel, mean=0.0, noise=noise).eval()
    results = []
    for each in (model, fresh):
        found = each(at)
        slope = torch.autograd.grad(found.mean.sum() + found.variance.sum(), kernel.raw_lengthscale)
        results.append(
            [found.mean, found.variance, each(at[:20]).covariance_matrix, slope, each.leave_one_out()]
        )
    assert_close(*results, rtol=1e-5, atol=1e-10)
    with torch.no_grad():
        shares = (model(at).sample([200]) - results[1][0]).square().mean(0) / results[1][1]
    assert shares.mean().item() == pytest.approx(1, abs=0.05) and shares.max() < 1.6


def test_fit_of_a_field_without_noise_reports_the_true_likelihood(chain):
    nodes = torch.randperm(NODES)[:400].double()
    y = (math.pi * nodes / NODES).cos() + (3 * math.pi * nodes / NODES).cos() / 2
    model = gm.MetricGP(nodes, y, kernel := matern(chain, 3, 100.0), mean=0.0)
    result = gm.fit(model, progress=False)
    expected = log_likelihood_by_cosines(
        nodes, y, 3, kernel.lengthscale.item(), model.likelihood.noise.item()
    )
    assert result.log_likelihood == pytest.approx(expected.item(), abs=0.1)


def test_a_model_takes_more_readings_than_a_dense_factor_has_room_for(chain, monkeypatch):
    monkeypatch.setattr(sizes, "free_bytes", lambda _: (2e8, "in this test"))
    nodes, kernel = torch.arange(NODES).double(), matern(chain, 2, 40.0)
    y = (nodes / 50).sin()
    # Four readings of a node tell as much as one with a quarter of their noise.
    many = gm.MetricGP(nodes.repeat(4), y.repeat(4), kernel, mean=0.0, noise=0.4).eval()(nodes[:9])
    once = gm.MetricGP(nodes, y, kernel, mean=0.0, noise=0.1).eval()(nodes[:9])
    assert_close((many.mean, many.variance), (once.mean, once.variance))
