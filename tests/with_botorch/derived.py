"""BoTorch with averaged hyperparameters, responses, frozen models, inducing points and tables."""

from functools import partial

import botorch
import gpytorch
import pytest
import torch
from botorch import acquisition
from botorch.models import transforms
from scipy import special

import gpytorch_metric as gm

from ..functions.problems import chordal
from ..models.test_fully_bayesian import kernel, readings
from ..models.test_inducing_points import off_sphere
from ..models.test_labelled_arguments import TASKS, X, plain, reversed_table
from ..oracle import SPHERE, assert_close


@pytest.mark.parametrize("standardised", [False, True])
def test_acquisition_functions_take_averaged_hyperparameters(standardised):
    (x, y), queries = readings(8), torch.rand(3, 1, 2, dtype=torch.float64)
    inner = (
        gm.botorch.SingleTaskGP(x, 9 * y, covar_module=kernel())
        if standardised
        else gm.MetricGP(x, 9 * y, kernel())
    )
    model, best = gm.FullyBayesian(inner, draws=8), 9 * y.median()
    posterior = model.posterior(queries)
    assert_close(
        model.posterior(queries, observation_noise=True).mixture_variance[..., 0],
        model.response(queries).variance,
        1e-8,
    )
    gains, deviations = posterior.mean - best, posterior.variance.sqrt()
    scores = (gains / deviations).detach()
    expected = (
        (gains * torch.special.ndtr(scores) + deviations * (-(scores**2) / 2).exp() / (2 * torch.pi) ** 0.5)
        .mean(1)
        .flatten()
    )
    analytic = acquisition.LogExpectedImprovement(model, best)
    assert_close(analytic(queries).exp(), expected, 1e-6)
    assert_close(acquisition.qLogExpectedImprovement(model, best)(queries).exp(), expected, 0.03)
    assert acquisition.qLogNoisyExpectedImprovement(model, x, cache_root=False)(queries).shape == (3,)
    assert torch.autograd.gradcheck(analytic, queries[:1].requires_grad_(), atol=1e-4)


def test_response_through_an_outcome_transform():
    x, y = readings(10)
    model = gm.botorch.SingleTaskGP(
        x, y.exp(), covar_module=kernel(), outcome_transform=transforms.Log()
    ).eval()
    logs = model.likelihood(model(x[:3] + 0.1))
    assert_close(
        model.response(x[:3] + 0.1).quantile(special.ndtr(-2)), (logs.mean - 2 * logs.stddev).exp(), 1e-8
    )
    known = gm.botorch.SingleTaskGP(x, 9 * y, 0.5 + 0 * y, covar_module=kernel())
    assert_close(known.response(x, noise=2.0).variance, known.posterior(x).variance[:, 0] + 2, 1e-8)
    with pytest.raises(ValueError, match="Pass noise="):
        known.response(x)


def test_a_frozen_model_keeps_its_units():
    x = 10 * torch.rand(12, 2, dtype=torch.float64)
    build = partial(gm.botorch.SingleTaskGP, x, 100 + x**2, input_transform=transforms.Normalize(2))
    batched = chordal(space=gm.Euclidean(2), batch_shape=[2])
    model = build(covar_module=batched)
    found, posterior = model.freeze()(x[:3] + 1), model.posterior(x[:3] + 1)
    assert_close(torch.stack(found).mT, torch.stack((posterior.mean, posterior.variance)), 1e-9)
    with pytest.raises(TypeError, match="not linear"):
        build(covar_module=batched, outcome_transform=transforms.Log()).freeze()


def test_inducing_points_stay_on_the_sphere():
    x = SPHERE.random(60, dtype=torch.float64)
    smooth = gm.ChordalKernel(SPHERE, gm.Matern(2.5))
    model = botorch.models.SingleTaskVariationalGP(
        x, x[:, 2:], covar_module=gpytorch.kernels.ScaleKernel(smooth), inducing_points=10
    )
    mll = gpytorch.mlls.VariationalELBO(model.likelihood, model.model, num_data=60)
    botorch.fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 60}})
    assert off_sphere(model.model.variational_strategy.inducing_points) < 1e-14
    assert (model.posterior(x).mean - x[:, 2:]).abs().max() < 0.2


def test_outcomes_are_read_by_name():
    noise = TASKS**2 + 0.01
    model = gm.botorch.SingleTaskGP(
        X,
        TASKS,
        reversed_table(noise),
        covar_module=gm.ChordalKernel(SPHERE, gm.Matern(1.5), batch_shape=[2]),
        outcome_transform=None,
    )
    model.observe(X, reversed_table(TASKS), reversed_table(noise))
    assert_close(model.train_targets, plain(TASKS).T.repeat(1, 2))
    assert_close(model.likelihood.noise, plain(noise).T.repeat(1, 2))
