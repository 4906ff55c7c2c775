"""`observe` and `get_fantasy_model`."""

import gc
import weakref

import gpytorch
import pytest
import torch

import gpytorch_metric as gm

from ..oracle import (
    SubclassGP,
    assert_close,
    assert_refit,
    assert_same_gradients,
    dense_posterior,
    metric_gp,
    our_kernel,
    sphere_data,
)


def factor_tensors(model):
    return model._cache.solution.factor.tensors()


@pytest.mark.parametrize("start", [0, 1, 390])
@pytest.mark.parametrize("method", ["observe", "get_fantasy_model"])
def test_points_and_blocks_factor_only_the_new_rows(build, start, method, device, factored_rows):
    (x, y), (test, _) = sphere_data(start + 460, device=device), sphere_data(5, device=device)
    model, stop = build(x[:start], y[:start]), start
    for count in (1, 1, 0, 7, 1, 250, 1, 199):
        model = getattr(model, method)(x[stop : stop + count], y[stop : stop + count])
        stop += count
        model(test).variance.sum().backward()
    assert sum(factored_rows) == stop
    assert_refit(model, test, x=x, y=y)


@pytest.mark.parametrize(
    "make", [lambda: gm.MetricGP(None, None, our_kernel()), lambda: SubclassGP(None, None)]
)
def test_from_no_data_at_all(make, dtype):
    (x, y), model = sphere_data(5, dtype=dtype), make().to(dtype).eval()
    assert_close(model(x).variance, model.covar_module.outputscale, 1e-6)
    for point, target in zip(x, y, strict=True):
        model.observe(point, target)
    assert_refit(model, x, 1e-5, x=x, y=y)


def test_the_first_observation_decides_the_float_type():
    x, y = sphere_data(3)
    model = gm.MetricGP(torch.empty(0, 3), torch.empty(0), our_kernel()).observe(x, y)
    assert model.train_inputs[0].equal(x)
    assert model.covar_module.outputscale.dtype == torch.float64


def test_five_thousand_single_updates_do_not_drift():
    (x, y), (test, _) = sphere_data(5000), sphere_data(50)
    model = metric_gp(x[:0], y[:0])
    for point, target in zip(x, y, strict=True):
        model.observe(point, target)
    with torch.no_grad():
        assert_refit(model, test, 1e-8, x=x, y=y)
    assert len(model._cache.solution.factor.panels) < 50


@pytest.mark.parametrize(
    ("points", "targets"), [((), (4,)), ((3,), (3,)), ((3,), (4, 3)), ((2, 3), (2, 3)), ((1,), (4, 1))]
)
def test_batches_of_fantasies_share_the_parents_factor(build, points, targets, device, factored_rows):
    (x, y), (test, _) = sphere_data(400, device=device), sphere_data(20, device=device)
    parent = build(x, y)
    parent(test)
    factored_rows.clear()
    model = parent
    for _ in range(2):
        model = model.get_fantasy_model(
            sphere_data(*points, 2, device=device)[0], y.new_empty(*targets, 2).normal_()
        )
        assert model(test).variance.shape == (*targets, 20)
    assert max(factored_rows) <= 4 * torch.Size(points).numel()
    assert factor_tensors(model)[0] is factor_tensors(parent)[0]
    assert model.train_inputs[0].shape == (*targets, 404, 3)
    assert_refit(model, test)
    assert_refit(model, sphere_data(*targets, 2, device=device)[0])
    assert_refit(model.observe(test[0], 0.3), test)
    model.likelihood.noise = 0.2
    assert_refit(model, test)


def test_fantasies_of_a_batched_model():
    model = gm.MetricGP(
        *sphere_data(2, 30), our_kernel(torch.tensor([[[0.4]], [[0.9]]]), batch_shape=[2])
    ).eval()
    model.observe(*sphere_data(2, 3))
    assert_refit(model.get_fantasy_model(*sphere_data(5, 2, 3)), sphere_data(4)[0])


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("count", [2, 140])
def test_gradients_reach_the_fantasies(build, batch, count, device):
    (x, y), (test, _) = sphere_data(40, device=device), sphere_data(4, device=device)
    new = [tensor.requires_grad_() for tensor in sphere_data(*batch, count, device=device)]
    model = build(x, y).get_fantasy_model(*new)
    found, (mean, covariance) = model(test.requires_grad_()), dense_posterior(model, test)
    inputs = [*new, test, *model.parameters()]
    assert_same_gradients(found.mean, mean, inputs)
    assert_same_gradients(found.variance, covariance.diagonal(dim1=-2, dim2=-1), inputs)


def test_gradients_reach_the_fantasies_after_the_data_has_shrunk():
    (x, y), (test, _), (new, targets) = sphere_data(30), sphere_data(4), sphere_data(5)
    parent = metric_gp(x, y)
    parent(test)
    parent.set_train_data(x[:28], y[:28], strict=False)
    model = parent.get_fantasy_model(new.requires_grad_(), targets)
    for rows in ([], [0, 1, 2], [0, 1], [-1]):
        assert_same_gradients(model.forget(rows)(test).mean, dense_posterior(model, test)[0], [new])


def test_one_row_of_a_table_and_a_list_of_rows():
    x, y = sphere_data(6)
    model = gm.MetricGP(None, None, our_kernel()).eval().observe(list(x[:3]), y[:3])
    model.observe(x[3:4], y[3:4, None]).observe(x[None, 4:5], y[None, 4:5])
    model = model.get_fantasy_model(x[5:].numpy(), y[5:, None].numpy())
    assert model.train_inputs[0].equal(x) and model.train_targets.equal(y)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_per_point_noise(batch, device):
    (x, y), (test, _) = sphere_data(30, device=device), sphere_data(4, device=device)
    noise, more = y.abs() * 1e-7, torch.rand(*batch, 4, dtype=y.dtype, device=device)
    model = metric_gp(x[:29], y[:29], noise[:29]).observe(x[29], y[29], noise=noise[29].item())
    fantasy = model.get_fantasy_model(test, y[:4], noise=more)
    assert_refit(fantasy, x[:3], noise=torch.cat([noise.expand(*batch, 30), more], -1))
    assert_refit(model, test, noise=noise)


def test_gpytorchs_fixed_noise_with_learned_noise_on_top():
    (x, y), noise = sphere_data(40), torch.rand(40, dtype=torch.float64)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise[:35], learn_additional_noise=True)
    model = (
        SubclassGP(x[:35], y[:35], likelihood=likelihood)
        .eval()
        .get_fantasy_model(x[35:], y[35:], noise=noise[35:])
    )
    assert_refit(model, x[:4], noise=noise + likelihood.second_noise)


def test_parents_and_siblings_are_independent(build):
    (x, y), (test, _) = sphere_data(50), sphere_data(4)
    parent = build(x[:40], y[:40])
    first, second = (parent.get_fantasy_model(x[rows], y[rows]) for rows in (slice(40, 43), slice(43, 46)))
    before = second(test).mean
    for model in (parent, first):
        model.observe(x[46:], y[46:])
        model.covar_module.base_kernel.lengthscale = 0.9
        model.likelihood.noise = 0.3
        model.train_targets.add_(1)
        assert_refit(model, test)
        model.float()
    assert second(test).mean.equal(before)
    assert not {id(module) for module in parent.modules()} & {id(module) for module in second.modules()}


def test_siblings_share_a_renewed_factor(factored_rows):
    model, new = metric_gp(*sphere_data(50)), sphere_data(1)
    model(new[0])
    model.likelihood.noise = 0.5
    for _ in range(10):
        model.get_fantasy_model(*new)
    assert sum(rows > 1 for rows in factored_rows) <= 3


def test_a_kernel_that_holds_a_computed_tensor_can_be_fantasised():
    model = metric_gp(*sphere_data(10))
    model.covar_module.note = model.covar_module.outputscale * 2
    assert_refit(model.get_fantasy_model(*sphere_data(2)), sphere_data(3)[0])


def test_dropped_models_and_predictions_are_freed_at_once():
    model, references = metric_gp(*sphere_data(20)).get_fantasy_model(*sphere_data(1)), []
    model(sphere_data(2)[0])
    gc.disable()
    try:
        for _ in range(5):
            references += [weakref.ref(model), weakref.ref(model._cache.solution)]
            model = model.get_fantasy_model(*sphere_data(1))
            model(sphere_data(2)[0]).variance.sum().backward()
        assert not any(reference() for reference in references)
    finally:
        gc.enable()
