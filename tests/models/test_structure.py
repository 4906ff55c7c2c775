"""The exact shortcuts that GPyTorch has for linear and Kronecker kernels, against dense algebra."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultitaskMultivariateNormal

import gpytorch_metric as gm

from ..memory import PeakMemory
from ..oracle import (
    StockGP,
    SubclassGP,
    assert_close,
    assert_refit,
    assert_same_gradients,
    covariance_of,
    dense_log_likelihood,
    dense_posterior,
    log_likelihood,
    our_kernel,
    sphere_data,
)


def linear_kernel():
    return kernels.ScaleKernel(kernels.LinearKernel(ard_num_dims=3)) + kernels.LinearKernel(active_dims=[1])


def test_a_linear_kernel_equals_dense_algebra(device):
    (x, y), (test, _) = sphere_data(300, device=device), sphere_data(4, device=device)
    model = SubclassGP(x[:298], y[:298], linear_kernel()).eval().observe(x[298:], y[298:])
    dense = {"covariance": lambda a, b: model.covar_module(a, b).to_dense()}
    assert_refit(model, test, **dense)
    mean, covariance = dense_posterior(model, test.requires_grad_(), **dense)
    inputs = [test, *model.parameters()]
    assert_same_gradients(model(test).mean + model(test).variance, mean + covariance.diagonal(), inputs)
    assert_refit(model.get_fantasy_model(*sphere_data(2, 1, device=device)), test, **dense)
    left_out = model.leave_one_out()
    mean, variance = dense_posterior(model, x[:1], x[1:], y[1:], **dense)
    assert_close(torch.stack((left_out.mean[0], left_out.variance[0])), torch.cat((mean, variance[0])))
    found, expected = log_likelihood(model), dense_log_likelihood(model, **dense)
    assert_close(found, expected)
    assert_same_gradients(found, expected, inputs[1:])


def test_a_linear_kernel_with_a_trend_equals_its_dense_form():
    (x, y), (test, _) = sphere_data(300), sphere_data(4)
    linear = kernels.LinearKernel(active_dims=[0, 1])
    constant = kernels.ConstantKernel().double()
    constant.constant = torch.ones((), dtype=torch.float64)
    ours, dense = (
        gm.MetricGP(x, y, kernel, gm.Trend([2]), 0.1).eval() for kernel in (linear, linear * constant)
    )
    assert_close(ours(test).covariance_matrix, dense(test).covariance_matrix)
    assert_close(ours(test).mean, dense(test).mean)
    assert_close(ours.leave_one_out().mean, dense.leave_one_out().mean)
    assert_close(log_likelihood(ours), log_likelihood(dense))


def test_a_linear_kernel_takes_linear_memory():
    x, y = sphere_data(200_000)
    with PeakMemory() as memory:
        model = gm.MetricGP(x, y, kernels.LinearKernel(), mean=0.0, noise=0.5).eval()
        found = model(x[:3]).mean
        log_likelihood(model).backward()
    ridge = torch.linalg.solve(x.T @ x + 0.5 / np.log(2) * torch.eye(3), x.T @ y)
    assert_close(found, x[:3] @ ridge)
    assert memory.peak < 100 * 8 * len(x)


class Tasks(gm.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(y.shape[-1]))
        self.covar_module = kernels.MultitaskKernel(our_kernel(), y.shape[-1], rank=2)
        self.to(x).likelihood.raw_task_noises.data.normal_(-2)

    def forward(self, x):
        mean = x.new_zeros(*x.shape[:-1], self.covar_module.num_tasks)
        return MultitaskMultivariateNormal(mean, self.covar_module(x))

    def gram(self, a, b):
        tasks = self.covar_module.task_covar_module
        points = covariance_of(type("Model", (), {"covar_module": self.covar_module.data_covar_module}))(a, b)
        return torch.kron(points, tasks.covar_factor @ tasks.covar_factor.T + tasks.var.diag())

    def noisy_gram(self):
        (x,), likelihood = self.train_inputs, self.likelihood
        return self.gram(x, x) + (likelihood.task_noises + likelihood.noise).repeat(len(x)).diag()

    def expected(self, test):
        cross = self.gram(self.train_inputs[0], test)
        solved = torch.linalg.solve(self.noisy_gram(), cross)
        return self.train_targets.flatten() @ solved, (self.gram(test, test) - cross.T @ solved).diagonal()


@pytest.mark.parametrize(("count", "tasks"), [(70, 4), (9, 40)])
def test_kronecker_structure_equals_dense_algebra(count, tasks, device, factored_rows):
    (x, _), (test, _) = sphere_data(count + 2, device=device), sphere_data(3, device=device)
    y = torch.randn(count + 2, tasks, dtype=x.dtype).to(device)
    model = Tasks(x[:count], y[:count]).eval()
    inputs, watch = [*model.parameters(), test.requires_grad_()], model.watch(test)
    found, (mean, variance) = model(test), model.expected(test)
    assert_same_gradients((found.mean + found.variance).flatten(), mean + variance, inputs)
    precision = torch.linalg.inv(model.noisy_gram()).diagonal()
    assert_close(model.leave_one_out().predictive_variance.flatten(), 1 / precision)
    density = log_likelihood(model) * y[:count].numel()
    assert not factored_rows
    normal = torch.distributions.MultivariateNormal(0 * y[:count].flatten(), model.noisy_gram())
    expected = normal.log_prob(y[:count].flatten())
    assert_close(density, expected)
    assert_same_gradients(density, expected, inputs[:-1])
    slopes = [torch.autograd.grad(value, inputs[0], create_graph=True)[0] for value in (density, expected)]
    assert_same_gradients(*slopes, inputs[:-1])
    for change in (lambda: None, lambda: model.observe(x[-2:], y[-2:]), lambda: model.forget(1)):
        model.eval()(test)
        change()
        for answer in (model(test), watch):
            assert_close(
                torch.stack((answer.mean, answer.variance)).flatten(1), torch.stack(model.expected(test))
            )


def test_an_overridden_test_prior_is_honoured():
    class Shifted:
        def _get_test_prior_mean_and_covariances(self, *arguments, **options):
            mean, *rest = super()._get_test_prior_mean_and_covariances(*arguments, **options)
            return mean + 100, *rest

    (x, y), (test, _) = sphere_data(30), sphere_data(3)
    ours, stock = (type("Own", (Shifted, base), {})(x, y).eval() for base in (SubclassGP, StockGP))
    assert_close(ours(test).mean, stock(test).mean)
    ours.observe(test[0], 1.0).covar_module.outputscale = 3.0
    assert_close(ours.watch(test).mean, dense_posterior(ours, test)[0] + 100)
    with pytest.raises(NotImplementedError, match="test points"):
        ours.sample_paths(2)


def test_an_overridden_training_prior_is_honoured():
    class Shifted:
        def _get_train_prior_distribution(self, *arguments, **options):
            prior = super()._get_train_prior_distribution(*arguments, **options)
            return type(prior)(prior.mean + 1, prior.lazy_covariance_matrix)

    (x, y), (test, _) = sphere_data(30), sphere_data(3)
    model = type("Own", (Shifted, SubclassGP), {})(x, y).eval()
    assert_refit(model, test, y=y - 1)


@torch.no_grad()
def test_a_grid_keeps_its_fast_fantasies():
    x = torch.linspace(0, 1, 40, dtype=torch.float64).unsqueeze(-1)
    answers = []
    for kind in (SubclassGP, StockGP):
        kernel = kernels.GridInterpolationKernel(kernels.RBFKernel(), 20, grid_bounds=[(0, 1)])
        model = kind(x[::2], x[::2, 0].sin(), kernel).eval()
        model(x[:3])
        fantasy = model.get_fantasy_model(x[1::2], x[1::2, 0].sin())
        assert fantasy.prediction_strategy.uses_wiski
        answers.append(fantasy(x[:3]).mean)
    assert_close(*answers, 1e-6)


def test_a_cast_that_changes_nothing_keeps_the_factor(build, factored_rows):
    (x, y), (test, _) = sphere_data(50), sphere_data(3)
    model = build(x, y)
    expected = model(test).mean
    factored_rows.clear()
    assert model.to(test).double()(test).mean.equal(expected)
    assert not factored_rows
    assert model.float()(test.float()).mean.dtype == torch.float32
    assert factored_rows == [50]
