"""Predictions and likelihoods equal dense algebra, with their gradients."""

import unittest

import gpytorch
import pytest
import torch
from gpytorch.test.model_test_case import BaseModelTestCase

import gpytorch_metric as gm
from gpytorch_metric.inference import moments

from ..oracle import (
    SubclassGP,
    assert_close,
    assert_refit,
    assert_same_gradients,
    dense_log_likelihood,
    dense_posterior,
    log_likelihood,
    metric_gp,
    our_kernel,
    sphere_data,
)


def noise_function(x):
    return 0.01 + 0.05 * x[..., 2] ** 2


@pytest.mark.parametrize("n", [1, 7, 385, 900])
def test_exact_at_every_size(build, n, device):
    model = build(*sphere_data(n, device=device))
    for count in (1, 40):
        assert_refit(model, sphere_data(count, device=device)[0])
    assert_close(log_likelihood(model), dense_log_likelihood(model))


@pytest.mark.parametrize("noise", [None, 0.02, "each", noise_function])
@pytest.mark.parametrize("mean", [None, 0.7, lambda x: x[..., 0] ** 2, "linear"])
def test_every_kind_of_noise_and_mean(noise, mean, device):
    (x, y), (test, _) = sphere_data(50, device=device), sphere_data(50, device=device)
    variances = noise_function(x) if noise == "each" else noise
    model = metric_gp(x, y, variances, mean=gpytorch.means.LinearMean(3) if mean == "linear" else mean)
    assert_refit(model, test)
    latent = model(test)
    noisy = model.likelihood(latent, **({"noise": noise_function(test)} if noise == "each" else {}))
    expected = {None: 0.01, 0.02: 0.02}.get(noise, noise_function(test))
    assert_close(noisy.variance - latent.variance, torch.as_tensor(expected, dtype=x.dtype, device=device))
    assert_close(log_likelihood(model), dense_log_likelihood(model))


def test_repeats_at_one_point_follow_the_closed_form():
    x, y = sphere_data(1)[0].expand(25, 3), torch.randn(25, dtype=torch.float64)
    model = metric_gp(x, y, noise=0.3, mean=0.5)
    prior, found = model.covar_module.outputscale, model(x[:1])
    assert_close(found.variance, prior * 0.3 / (25 * prior + 0.3))
    assert_close(found.mean, 0.5 + 25 * prior * (y.mean() - 0.5) / (25 * prior + 0.3))


@pytest.mark.parametrize("n", [30, 500])
def test_likelihood_gradients(build, n, device):
    x, y = (tensor.requires_grad_() for tensor in sphere_data(n, device=device))
    model = build(x, y)
    assert_same_gradients(log_likelihood(model), dense_log_likelihood(model), [x, y, *model.parameters()])


def test_likelihood_has_second_derivatives(build):
    model = build(*sphere_data(30))
    parameters = list(model.parameters())

    def slopes(value):
        return torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters, create_graph=True)])

    assert_same_gradients(slopes(log_likelihood(model)), slopes(dense_log_likelihood(model)), parameters)


@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("in_points", [False, True])
def test_prediction_gradients(build, count, chunked, in_points, device, monkeypatch):
    if chunked:
        monkeypatch.setattr(moments, "chunk_entries", lambda device: 400 * count // 3)
    (x, y), (test, _) = sphere_data(400, device=device), sphere_data(count, device=device)
    test[0] = x[0]
    points = [tensor.requires_grad_() for tensor in (x, y, test)] if in_points else []
    model = build(x, y)
    model(test)
    found, (mean, covariance) = model(test), dense_posterior(model, test)
    inputs = [*points, *model.parameters()]
    assert_same_gradients(found.mean, mean, inputs)
    assert_same_gradients(found.variance, covariance.diagonal(), inputs)
    assert_same_gradients(found.covariance_matrix, covariance, inputs)


@pytest.mark.parametrize("count", [2, 30])
def test_a_slope_in_the_points_is_differentiable_again(count):
    model, test = metric_gp(*sphere_data(40)), sphere_data(count)[0].requires_grad_()
    found, (mean, covariance) = model(test), dense_posterior(model, test)
    values = (found.mean + found.variance, mean + covariance.diagonal())
    slopes = [torch.autograd.grad(value.sum(), test, create_graph=True)[0] for value in values]
    assert_same_gradients(*slopes, [test, *model.parameters()], tolerance=1e-6)


def test_second_derivatives_of_predictions_in_hyperparameters_are_refused():
    model = metric_gp(*sphere_data(20))
    with pytest.raises(NotImplementedError, match="only once"):
        torch.autograd.grad(model(sphere_data(2)[0]).mean.sum(), list(model.parameters()), create_graph=True)


@pytest.mark.parametrize(
    ("data", "kernel", "test"),
    [
        ((2,), (), ()),
        ((), (2,), ()),
        ((), (), (4,)),
        ((2,), (2,), (3, 1)),
        ((), (2,), (3, 2)),
        ((1,), (), ()),
    ],
)
def test_batches(data, kernel, test, device):
    lengthscales = torch.rand(*kernel, 1, 1) + 0.3
    model = gm.MetricGP(
        *sphere_data(*data, 30, device=device), our_kernel(lengthscales, batch_shape=kernel)
    ).eval()
    points = sphere_data(*test, 5, device=device)[0].requires_grad_()
    assert_refit(model, points)
    assert model(points).batch_shape == torch.broadcast_shapes(data, kernel, test)
    mean, covariance = dense_posterior(model, points)
    assert_same_gradients(model(points).mean, mean, [points, *model.parameters()])
    assert_same_gradients(model(points).covariance_matrix, covariance, [points, *model.parameters()])
    assert_same_gradients(log_likelihood(model), dense_log_likelihood(model), list(model.parameters()))


def test_batches_of_targets_share_one_factor(factored_rows):
    model = metric_gp(sphere_data(30)[0], torch.randn(4, 30, dtype=torch.float64))
    found = log_likelihood(model)
    assert factored_rows == [30]
    assert_same_gradients(found, dense_log_likelihood(model), list(model.parameters()))
    assert_refit(model.eval(), sphere_data(20)[0])


def test_batched_test_points_share_one_factor(build, factored_rows):
    build(*sphere_data(30))(sphere_data(50, 2)[0]).variance.sum().backward()
    assert factored_rows == [30]


def test_empty_sets(build):
    (x, y), (test, _) = sphere_data(10), sphere_data(4)
    assert build(x, y)(test[:0]).variance.shape == (0,)
    assert_refit(build(x[:0], y[:0]), test)


def test_prior_mode(build):
    model, test = build(*sphere_data(10)), sphere_data(4)[0]
    with gpytorch.settings.prior_mode():
        assert_close(model(test).covariance_matrix, model.covar_module(test).to_dense())


def test_the_posterior_is_an_ordinary_distribution(device):
    model, test = metric_gp(*sphere_data(30, device=device)), sphere_data(6, device=device)[0]
    found, (mean, covariance) = model(test), dense_posterior(model, test)
    value = torch.randn(3, 6, dtype=test.dtype, device=device)
    dense = torch.distributions.MultivariateNormal(mean, covariance)
    assert_close(found.log_prob(value), dense.log_prob(value), 1e-7)
    assert_close(found[1:4].covariance_matrix, covariance[1:4, 1:4])
    assert_close(found[torch.tensor([4, 0])].variance, covariance.diagonal()[[4, 0]])
    assert_close((found * 2 + 1).variance, 4 * covariance.diagonal())
    assert_close(found.expand([2]).unsqueeze(0).covariance_matrix, covariance)
    assert_close(found.confidence_region()[1], mean + 2 * covariance.diagonal().sqrt())
    assert_close(found.entropy(), dense.entropy())
    assert_close(found.lazy_covariance_matrix @ value.T, covariance @ value.T)
    assert_close(found.rsample(base_samples=value), mean + value @ dense.scale_tril.T)


def test_samples_at_repeated_points_are_exact_and_differentiable():
    model, test = metric_gp(*sphere_data(30)), sphere_data(3)[0].repeat(3, 1).requires_grad_()
    samples = model(test).rsample(torch.Size([40_000]))
    assert_close(samples[:, :3], samples[:, 3:6], 1e-6)
    assert_close(samples.T.cov(), dense_posterior(model, test)[1], 5e-3)
    assert torch.autograd.grad(samples.square().mean(), test)[0].isfinite().all()


class TestGPyTorchModelCase(BaseModelTestCase, unittest.TestCase):
    def create_model(self, train_x, train_y, likelihood):
        return SubclassGP(train_x, train_y, likelihood=likelihood)

    def create_test_data(self):
        return sphere_data(50, dtype=torch.float32)[0]

    def create_likelihood_and_labels(self):
        return gpytorch.likelihoods.GaussianLikelihood(), torch.randn(50)

    def create_batch_test_data(self, batch_shape=(3,)):
        return sphere_data(*batch_shape, 50, dtype=torch.float32)[0]

    def create_batch_likelihood_and_labels(self, batch_shape=(3,)):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=torch.Size(batch_shape))
        return likelihood, torch.randn(*batch_shape, 50)


def test_the_confidence_region_has_gradients():
    model, test = metric_gp(*sphere_data(20)).eval(), sphere_data(3)[0].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: model(x).confidence_region(), test)
