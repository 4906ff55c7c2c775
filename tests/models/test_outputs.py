"""Several outputs, and missing targets, against the dense joint normal."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, means
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.settings import max_cholesky_size, observation_nan_policy

import gpytorch_metric as gm

from ..oracle import (
    SPHERE,
    SubclassGP,
    assert_close,
    assert_refit,
    assert_same_gradients,
    dense_log_likelihood,
    log_likelihood,
    metric_gp,
    our_kernel,
    sphere_data,
)

TASKS = 2


class Multitask(gm.ExactGP):
    def __init__(self, x, y, style, rank=0, **options):
        noise = {"rank": rank, "noise_constraint": gpytorch.constraints.Positive()}
        super().__init__(x, y, MultitaskGaussianLikelihood(TASKS, **noise), **options)
        self.style, self.mean_module = style, means.MultitaskMean(means.ConstantMean(), TASKS)
        own = gm.ChordalKernel(SPHERE, gm.Matern(1.5))
        self.covar_module = {
            "kronecker": lambda: kernels.MultitaskKernel(own, TASKS),
            "lcm": lambda: kernels.LCMKernel([own, kernels.RBFKernel()], TASKS),
            "scaled": lambda: kernels.ScaleKernel(kernels.MultitaskKernel(own, TASKS)),
            "batch": lambda: our_kernel(torch.tensor([[[0.4]], [[0.9]]]), batch_shape=[TASKS]),
            "list": lambda: torch.nn.ModuleList([our_kernel(0.4), our_kernel(0.9)]),
        }[style]()
        self.to(y)

    def forward(self, x):
        mean = self.mean_module(x)
        if self.style == "batch":
            return MultitaskMultivariateNormal.from_batch_mvn(
                MultivariateNormal(mean.mT, self.covar_module(x))
            )
        if self.style == "list":
            parts = [
                MultivariateNormal(mean[:, task], kernel(x)) for task, kernel in enumerate(self.covar_module)
            ]
            return MultitaskMultivariateNormal.from_independent_mvns(parts)
        return MultitaskMultivariateNormal(mean, self.covar_module(x))


def task_data(n, device="cpu"):
    x, y = sphere_data(n, device=device)
    return x, torch.stack([y, x[:, 2] - y + 0.1 * torch.randn_like(y)], -1)


def interleaved(distribution):
    matrix, count = distribution.covariance_matrix, len(distribution.mean)
    order = torch.arange(count * TASKS).view(TASKS, count).T.flatten()
    return matrix if distribution._interleaved else matrix[order][:, order]


def dense(model, x, y, test):
    """The posterior's flat mean and covariance, and the log-likelihood, from GPyTorch's dense prior."""
    prior, seen = model.forward(torch.cat([x, test])), (~y.isnan()).flatten().nonzero().squeeze(-1)
    mean, joint, rows = prior.mean.flatten(), interleaved(prior), y.numel()
    noisy = interleaved(model.likelihood(prior))[seen][:, seen]
    solved = torch.linalg.solve(noisy, joint[seen, rows:])
    density = torch.distributions.MultivariateNormal(mean[seen], noisy).log_prob(y.flatten()[seen]) / rows
    posterior_mean = mean[rows:] + solved.T @ (y.flatten() - mean[:rows])[seen]
    return posterior_mean, joint[rows:, rows:] - joint[rows:, seen] @ solved, density


def assert_dense(model, x, y, test):
    found, (mean, covariance, _) = model.eval()(test), dense(model, x, y, test)
    assert found.mean.shape == found.variance.shape == (len(test), TASKS)
    assert_close(found.mean.flatten(), mean)
    assert_close(found.variance.flatten(), covariance.diagonal())
    assert_close(found.covariance_matrix, covariance)
    assert_same_gradients(found.mean.flatten(), mean, list(model.parameters()))


@pytest.mark.parametrize("style", ["kronecker", "lcm", "scaled", "batch", "list"])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("missing", [False, True])
def test_multitask_models_equal_a_refit(style, rank, missing, device):
    (x, y), (test, _) = task_data(40, device), task_data(12, device)
    if missing:
        y[[3, 31, 36], [0, 1, 0]] = torch.nan
    model = Multitask(x[:30], y[:30], style, rank)
    with max_cholesky_size(0), observation_nan_policy("mask" if missing else "ignore"):
        found = log_likelihood(model)
        handle = model.eval().watch(test)
        fantasy = model.get_fantasy_model(x[30:33], y[30:33]).observe(x[33], y[33])
        model.observe(x[30:], y[30:]).forget([0, 3])
        kept = [row for row in range(40) if row not in (0, 3)]
        assert_dense(fantasy, x[:34], y[:34], test)
        assert_dense(model, x[kept], y[kept], test)
        assert_close(handle.mean, model(test).mean)
        assert model.likelihood(model(test)).rsample().shape == (12, TASKS)
    expected = dense(model, x[:30], y[:30], test)[2]
    assert_close(found, expected)
    assert_same_gradients(found, expected, list(model.parameters()))


@pytest.mark.parametrize("style", ["kronecker", "lcm", "batch"])
def test_multitask_updates_factor_only_the_new_rows(style, factored_rows):
    (x, y), (test, _) = task_data(200), task_data(3)
    model = Multitask(x[:190], y[:190], style, window=195).eval()
    for row in range(190, 200):
        model.observe(x[row], y[row])(test)
    assert sum(factored_rows) == 200 * TASKS
    assert_dense(model, x[5:], y[5:], test)


def test_a_batch_of_multitask_fantasies():
    (x, y), (test, _) = task_data(36), task_data(3)
    model = Multitask(x[:30], y[:30], "kronecker").eval()
    found = model.get_fantasy_model(x[30:].view(2, 3, 3), y[30:].view(2, 3, TASKS))(test)
    assert_close(found.mean[0].flatten(), dense(model, x[:33], y[:33], test)[0])


@pytest.mark.parametrize("style", ["kronecker", "batch"])
def test_multitask_fits_in_any_units(style):
    (x, y), (test, truth) = task_data(80), task_data(50)
    for unit in (1, 1e5):
        model = Multitask(x, y * unit, style)
        assert gm.fit(model).converged
        assert (model(test).mean / unit - truth).square().mean().sqrt() < 0.2


def test_masked_targets_are_exact_beyond_800_points():
    (x, y), (test, _) = sphere_data(950), sphere_data(5)
    seen = torch.rand(950) > 0.1
    model, complete = SubclassGP(x, y.where(seen, torch.nan)), metric_gp(x[seen], y[seen])
    complete.load_state_dict(model.state_dict())
    with observation_nan_policy("mask"):
        assert_close(log_likelihood(model) * 950, dense_log_likelihood(complete) * seen.sum())
        assert_refit(model.eval(), test, x=x[seen], y=y[seen])
        assert_close(model.leave_one_out().mean[seen], complete.leave_one_out().mean)
    for use in (lambda: model(test), lambda: log_likelihood(model), lambda: gm.fit(model)):
        with pytest.raises(ValueError, match=r"Row \d+ .* not finite"):
            use()


def test_a_masked_fit_equals_one_without_those_rows():
    x, y = sphere_data(60)
    complete = gm.MetricGP(x[5:], y[5:], our_kernel())
    with observation_nan_policy("mask"):
        masked = gm.fit(gm.MetricGP(x, y.where(torch.arange(60) >= 5, torch.nan), our_kernel()))
    assert masked.log_likelihood == pytest.approx(gm.fit(complete).log_likelihood, abs=1e-5)


def test_a_fit_reports_a_task_whose_noise_lies_under_gpytorchs_floor():
    x, y = task_data(30)
    model = Multitask(x, y * torch.tensor([1, 1e-3]), "lcm")
    model.likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2).double()
    with pytest.warns(gm.ConvergenceWarning, match="noise_constraint"):
        assert not gm.fit(model).converged
