"""Run by tests/test_botorch.py in a process of its own: importing BoTorch changes GPyTorch's settings."""

import botorch
import geoopt
import gpytorch
import pandas as pd
import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    PosteriorMean,
    qKnowledgeGradient,
    qLogNoisyExpectedImprovement,
)
from botorch.models.transforms import Log, Normalize
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpytorch_metric as gm

from ..oracle import SPHERE, assert_close, assert_refit, our_kernel, sphere_data
from ..saved.case import assert_answers_as_saved, saved_files
from ..saved.with_botorch import CASES as SAVED


def twins(outputs=1, known_noise=False, transform=False, count=25):
    """Our model, and BoTorch's with the equal stock kernel."""
    x, y = sphere_data(count)
    y = torch.stack([50 + 9 * y, x[:, 0]], -1)[:, :outputs]
    batch = torch.Size([outputs] if outputs > 1 else [])
    space = gm.Euclidean(3) if transform else SPHERE
    kernels = gm.ChordalKernel(space, gm.Matern(1.5), batch_shape=batch), MaternKernel(1.5, batch_shape=batch)
    noise = torch.rand_like(y) / 10 + 0.01 if known_noise else None
    return [
        kind(
            x,
            y,
            noise,
            covar_module=ScaleKernel(kernel, batch_shape=batch),
            input_transform=Normalize(3) if transform else None,
        )
        for kind, kernel in zip((gm.botorch.SingleTaskGP, botorch.models.SingleTaskGP), kernels, strict=True)
    ]


def assert_same_posterior(ours, stock, test):
    found, expected = (model.posterior(test, observation_noise=True) for model in (ours, stock))
    assert found.mean.shape == expected.mean.shape
    assert_close(found.mean, expected.mean, 1e-7)
    assert_close(found.variance, expected.variance, 1e-7)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("known_noise", [False, True])
@pytest.mark.parametrize("transform", [False, True])
def test_equals_botorchs_model(outputs, known_noise, transform):
    models, test, new = twins(outputs, known_noise, transform), sphere_data(3, 4)[0], sphere_data(3, 2)[0]
    assert_same_posterior(*models, test)
    assert models[0].posterior(test).rsample(torch.Size([5])).shape == (5, 3, 4, outputs)
    fantasies = [model.fantasize(new, SobolQMCNormalSampler(torch.Size([4]), seed=1)) for model in models]
    assert fantasies[0].batch_shape == (4, 3)
    assert_same_posterior(*fantasies, test)
    assert models[0].fantasize(new[:, :0], SobolQMCNormalSampler(torch.Size([4]))).batch_shape == (4, 3)

    outcomes = torch.randn(2, outputs, dtype=torch.float64)
    noise = torch.full_like(outcomes, 0.2) if known_noise else None
    scaled = {"noise": models[1].outcome_transform(outcomes, noise)[1]} if known_noise else {}
    grown = [model.condition_on_observations(new[0], outcomes, **scaled) for model in models]
    assert_same_posterior(*grown, test)
    assert_same_posterior(models[0].observe(new[0], outcomes, noise), grown[1], test)
    assert_same_posterior(models[0].forget([-1, -2]).train(), models[1], test)


def test_fit_gpytorch_mll_and_our_fit_agree():
    models, test = twins(), sphere_data(5)[0]
    for model in models:
        botorch.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    expected = models[1].posterior(test).mean
    assert_close(models[0].posterior(test).mean, expected, 1e-4)
    assert gm.fit(models[0]).converged
    assert_close(models[0].posterior(test).mean, expected, 1e-3)


ACQUISITIONS = {
    "LogEI": lambda model: LogExpectedImprovement(model, best_f=53.0),
    "qLogNEI": lambda model: qLogNoisyExpectedImprovement(
        model, model.train_inputs[0], SobolQMCNormalSampler(torch.Size([32]), seed=0), prune_baseline=False
    ),
    "qKG": lambda model: qKnowledgeGradient(model, 4, SobolQMCNormalSampler(torch.Size([4]), seed=0)),
}


@pytest.mark.parametrize(("name", "q"), [("LogEI", 1), ("qLogNEI", 2), ("qKG", 6)])
def test_acquisition_values_and_gradients(name, q):
    ours, stock = map(ACQUISITIONS[name], twins())
    x = sphere_data(2, q)[0].requires_grad_()
    assert_close(ours(x), stock(x), 1e-6)
    assert torch.autograd.gradcheck(ours, x, atol=1e-5)


def test_botorchs_own_model_takes_our_kernel():
    (x, y), (test, _) = sphere_data(30), sphere_data(2, 6)
    model = botorch.models.SingleTaskGP(x, y[:, None], covar_module=our_kernel(), outcome_transform=None)
    model.posterior(test)
    assert_refit(model.fantasize(test[:, :2], SobolQMCNormalSampler(torch.Size([3]))), test)
    ours = gm.botorch.SingleTaskGP(x, y, covar_module=our_kernel(), outcome_transform=None)
    assert_close(*(ACQUISITIONS["qKG"](each)(test) for each in (model, ours)))


@pytest.mark.parametrize("space", [SPHERE, gm.SpecialOrthogonal(3), gm.Circle(24)], ids=repr)
def test_the_optimiser_stays_on_the_manifold_and_beats_a_dense_search(space):
    x = space.random(40, dtype=torch.float64)
    y = -(space.chordal.distance(x, space.random(1, dtype=torch.float64)) ** 2)
    model = gm.botorch.SingleTaskGP(
        x, y * 1e-6, covar_module=ScaleKernel(gm.ChordalKernel(space, gm.Matern(2.5)))
    )
    gm.fit(model)
    acquisition = PosteriorMean(model)
    point, value = gm.botorch.optimize_acqf(acquisition, space, raw_samples=64, num_restarts=4)
    space.check_points(point)
    assert point.shape == (1, x.shape[1]) and value.item() == pytest.approx(acquisition(point).item())
    assert value >= model.posterior(space.random(20_000, dtype=torch.float64)[:, None]).mean.max() - 1e-11


@pytest.mark.parametrize("name", ["qLogNEI", "qKG"])
def test_the_optimiser_takes_sets_of_points(name):
    points, _ = gm.botorch.optimize_acqf(ACQUISITIONS[name](twins()[0]), SPHERE, 2, 2, 16, steps=5)
    assert_close(points.norm(dim=-1), torch.ones(2))


def test_a_checkpoint_carries_the_transforms():
    for transform in (False, True):
        (model, stock), (fresh, _) = twins(transform=transform), twins(transform=transform, count=4)
        fresh.load_checkpoint(model.eval().checkpoint())
        assert_same_posterior(fresh, stock, sphere_data(3)[0])
        assert_same_posterior(fresh.train(), stock, sphere_data(3)[0])


def test_fit_gpytorch_mll_works_in_kilometres_and_takes_options():
    (x, y), (test, _) = sphere_data(60), sphere_data(20)
    means = []
    for radius, options in ((6371, {}), (1, {"optimizer_kwargs": {"options": {"maxiter": 500}}})):
        kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2, radius), gm.Matern(1.5)))
        model = gm.botorch.SingleTaskGP(x, y, covar_module=kernel)
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        assert not botorch.fit_gpytorch_mll(mll, **options).training
        means.append(model.posterior(test).mean)
    assert_close(*means, 1e-3)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_watch_paths_and_leave_one_out_are_in_the_users_units(outputs, transform, training):
    (model, stock), test = twins(outputs, transform=transform), sphere_data(4)[0]
    first = model.train_inputs[0].flatten(0, -2)[:1]
    expected = stock.posterior(test)
    watch = model.train(training).watch(test)
    assert_close(watch.mean, expected.mean.mT.squeeze(0), 1e-7)
    assert_close(watch.variance, expected.variance.mT.squeeze(0), 1e-7)
    errors = model.sample_paths(400, features=256)(test).mean(0) - watch.mean
    assert (errors.abs() < 0.25 * watch.variance.sqrt()).all()
    left_out = model.leave_one_out()
    refit = model.eval().forget(0).posterior(first, observation_noise=True)
    assert_close(left_out.mean[..., 0].flatten(), refit.mean.flatten(), 1e-7)
    assert_close(left_out.predictive_variance[..., 0].flatten(), refit.variance.flatten(), 1e-7)


@pytest.mark.parametrize(
    ("space", "unit"),
    [
        (gm.Sphere(8, 1e-3), 1),
        (gm.Sphere(8, 1e3), 1),
        (gm.SPD(2), 1e-4),
        (gm.Euclidean(2), 1e5),
        (geoopt.Sphere(), 1),
        (geoopt.PoincareBall(), 1),
    ],
    ids=repr,
)
def test_the_optimiser_works_in_any_units(space, unit):
    own = gm.as_space(space, 3)
    x = own.random(61, dtype=torch.float64) * unit
    y = -(own.chordal.distance(x[1:], x[0]) ** 2)
    kernel = ScaleKernel(gm.ChordalKernel(space, gm.Matern(2.5)))
    model = gm.botorch.SingleTaskGP(x[1:], y, covar_module=kernel)
    gm.fit(model)
    _, value = gm.botorch.optimize_acqf(PosteriorMean(model), space, raw_samples=64, num_restarts=4)
    assert value >= model.posterior(x[:1]).mean - 1e-5 * y.std()


def test_watch_has_the_moments_of_a_log_normal():
    (x, y), (test, _) = sphere_data(8), sphere_data(4)
    model = gm.botorch.SingleTaskGP(x, y.exp(), covar_module=our_kernel(), outcome_transform=Log())
    expected, watch = model.posterior(test), model.watch(test)
    assert_close(watch.mean, expected.mean.flatten(), 1e-7)
    assert_close(watch.variance, expected.variance.flatten(), 1e-7)


@pytest.mark.parametrize("identifier", saved_files(SAVED))
def test_answers_are_as_saved(identifier):
    assert_answers_as_saved(identifier, SAVED)


def normalised_model(y=None):
    x = torch.linspace(0, 0.5, 8, dtype=torch.float64).unsqueeze(-1)
    kernel = gpytorch.kernels.RBFKernel()
    return gm.botorch.SingleTaskGP(
        x, x.sin() if y is None else y, covar_module=kernel, input_transform=Normalize(1)
    )


def test_a_watch_teaches_the_input_transform_nothing():
    model, test = normalised_model(), torch.tensor([[0.2], [0.9]], dtype=torch.float64)
    expected = normalised_model().posterior(test).mean.flatten()
    assert_close(model.watch(test).mean, expected)
    assert_close(model.posterior(test).mean.flatten(), expected)


def test_the_index_outlasts_an_input_transform():
    y = pd.Series(range(8), list("abcdefgh"), dtype=float)
    model = normalised_model(y).eval().train().eval()
    kept = model.train_targets[2:]
    assert_close(model.forget(y[::-1] < 2).train_targets, kept)
