"""Our kernels inside GPyTorch's own models."""

import copy
import pickle
import unittest

import gpytorch
import pytest
import torch
from gpytorch.test.model_test_case import VariationalModelTestCase

import gpytorch_metric as gm

from ..oracle import (
    SPHERE,
    StockGP,
    assert_close,
    assert_refit,
    assert_same_gradients,
    dense_posterior,
    our_kernel,
    sphere_data,
)


@pytest.mark.parametrize("fast_variances", [False, True])
def test_exact_predictions_and_cheap_fantasies(fast_variances, device, factored_rows):
    (x, y), (test, _) = sphere_data(905, device=device), sphere_data(20, device=device)
    model = StockGP(x[:900], y[:900]).eval()
    with gpytorch.settings.fast_pred_var(fast_variances):
        model(test)
        for row in range(900, 905):
            model = model.get_fantasy_model(x[row : row + 1], y[row : row + 1])
            model(test).variance.sum().backward()
        assert sum(factored_rows) == 905
        assert_refit(model, test)
        assert_refit(model, sphere_data(3, 2, device=device)[0])


def test_a_bare_kernel_with_active_dims():
    (x, y), (test, _) = sphere_data(30), sphere_data(4)
    model = StockGP(x, y, gm.ChordalKernel(gm.Euclidean(2), gm.Gaussian(), active_dims=[0, 2])).eval()
    model(test)
    fantasy = model.get_fantasy_model(*sphere_data(2))
    assert_refit(fantasy, test, covariance=lambda a, b: model.covar_module(a, b).to_dense())


@pytest.mark.parametrize(("points", "targets"), [((), (4,)), ((3,), (3,)), ((3,), (4, 3))])
def test_batches_of_fantasies_with_gradients(points, targets, factored_rows):
    model, test = StockGP(*sphere_data(40)).eval(), sphere_data(5)[0]
    new = [sphere_data(*points, 2)[0].requires_grad_(), torch.randn(*targets, 2).double().requires_grad_()]
    with gpytorch.settings.detach_test_caches(False):
        model(test)
        fantasy = model.get_fantasy_model(*new)
        found = fantasy(test)
    assert max(factored_rows) == 40
    mean, covariance = dense_posterior(fantasy, test)
    assert_refit(fantasy, test)
    assert_same_gradients(found.mean + found.variance, mean + covariance.diagonal(dim1=-2, dim2=-1), new)


def test_fixed_noise_and_float32():
    (x, y), noise = sphere_data(40, dtype=torch.float32), torch.rand(40)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise[:35])
    model = StockGP(x[:35], y[:35], likelihood=likelihood).eval()
    model(x[:3])
    fantasy = model.get_fantasy_model(x[35:], y[35:], noise=noise[35:])
    assert fantasy(x[:3]).variance.dtype == torch.float32
    assert_refit(fantasy, x[:3], 1e-5, noise=noise)


def test_masked_targets():
    (x, y), seen = sphere_data(40), torch.arange(40) % 5 > 0
    targets = y.where(seen, torch.nan)
    model = StockGP(x[:30], targets[:30]).eval()
    with gpytorch.settings.observation_nan_policy("mask"):
        model(x[:6])
        assert_refit(model.get_fantasy_model(x[30:], targets[30:]), x[:6], x=x[seen], y=y[seen])


def test_copies_after_predicting():
    model, test = StockGP(*sphere_data(30)).eval(), sphere_data(4)[0]
    expected = model(test).mean
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(test).mean, expected)


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(
            gpytorch.variational.VariationalStrategy(
                self, inducing, distribution, learn_inducing_locations=False
            )
        )
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), our_kernel().float()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class TestGPyTorchVariationalCase(VariationalModelTestCase, unittest.TestCase):
    def create_model(self, train_x, train_y, likelihood):
        return VariationalGP(SPHERE.random(8))

    def create_test_data(self):
        return SPHERE.random(50)

    def create_likelihood_and_labels(self):
        return gpytorch.likelihoods.GaussianLikelihood(), torch.randn(50) + 2

    def create_batch_test_data(self, batch_shape=(3,)):
        return sphere_data(*batch_shape, 50, dtype=torch.float32)[0]

    def create_batch_likelihood_and_labels(self, batch_shape=(3,)):
        return gpytorch.likelihoods.GaussianLikelihood(), torch.randn(*batch_shape, 50) + 2
