"""`forget`, windows, leave-one-out and watched points."""

import numpy as np
import pytest
import torch

from gpytorch_metric.compute import norms

from ..devices import strict_devices
from ..memory import PeakMemory
from ..oracle import SubclassGP, assert_close, assert_refit, dense_posterior, metric_gp, sphere_data


@pytest.mark.parametrize(
    "indices",
    [0, -1, 191, 192, [5, 400, 5], slice(3), np.arange(450) % 200 == 7, torch.tensor([449, 0]), []],
    ids=repr,
)
def test_forgetting_a_few_factors_nothing(build, indices, device, factored_rows):
    (x, y), (test, _) = sphere_data(450, device=device), sphere_data(20, device=device)
    model, kept = build(x, y), torch.ones(450, dtype=torch.bool)
    kept[indices] = False
    model(test)
    factored_rows.clear()
    model.forget(indices)(test).variance.sum().backward()
    assert not factored_rows
    assert_refit(model, test, x=x[kept], y=y[kept])


@pytest.mark.parametrize("rows", [slice(100), slice(300, None), slice(None, None, 2), slice(None)], ids=repr)
@pytest.mark.parametrize("predicted", [False, True])
def test_forgetting_many(rows, predicted):
    (x, y), (test, _) = sphere_data(450), sphere_data(3)
    model, kept = metric_gp(x, y, noise=y.abs()), torch.ones(450, dtype=torch.bool)
    kept[rows] = False
    if predicted:
        model(test)
    assert_refit(model.forget(rows), test, x=x[kept], y=y[kept], noise=y[kept].abs())


def test_forgetting_in_a_batch_and_in_a_batch_of_fantasies():
    test, parent = sphere_data(3)[0], metric_gp(*sphere_data(30))
    for model in (metric_gp(*sphere_data(2, 32)), parent.get_fantasy_model(*sphere_data(4, 2))):
        model(test)
        assert_refit(model.forget([3, 31]), test)
    assert_refit(parent, test)


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda mask: list(mask.numpy()), "pandas"])
def test_every_form_of_mask(form):
    x, y = sphere_data(30)
    mask = (
        pytest.importorskip("pandas").Series(y.numpy() > 0, dtype="boolean")
        if form == "pandas"
        else form(y > 0)
    )
    assert metric_gp(x, y).forget(mask).train_targets.equal(y[y <= 0])


def test_set_train_data_keeps_to_the_window_and_needs_no_earlier_data():
    (x, y), model = sphere_data(30), SubclassGP(None, None, window=20).double().eval()
    model.set_train_data(x, y)
    assert_refit(model, x[:3], x=x[10:], y=y[10:])
    with pytest.raises(ValueError, match="Pass noise="):
        metric_gp(x, y, y.abs()).set_train_data(x[:5], y[:5], strict=False)


@pytest.mark.parametrize("indices", [10, -11, 1.5, [True, False]], ids=repr)
def test_bad_indices_lose_nothing(indices):
    x, y = sphere_data(10)
    model = metric_gp(x, y)
    with pytest.raises(IndexError, match="10"):
        model.forget(indices)
    assert_refit(model, x, x=x, y=y)


@pytest.mark.parametrize("make", [metric_gp, lambda x, y, window: SubclassGP(x, y, window=window).eval()])
def test_a_window_keeps_the_newest(make):
    (x, y), (test, _) = sphere_data(200), sphere_data(3)
    model, stop = make(x[:50], y[:50], window=40), 50
    for count in (0, 1, 1, 7, 39, 40, 60):
        fantasy = model.get_fantasy_model(x[stop : stop + count], y[stop : stop + count])
        model.observe(x[stop : stop + count], y[stop : stop + count])
        stop += count
        for each in (model, fantasy):
            assert_refit(each, test, x=x[stop - 40 : stop], y=y[stop - 40 : stop])
    with pytest.raises(ValueError, match="unit vector"):
        model.observe(2 * x[0], y[0])
    assert_refit(model, test, x=x[stop - 40 : stop], y=y[stop - 40 : stop])


def test_a_long_window_neither_drifts_nor_grows():
    (x, y), (test, _) = sphere_data(1500), sphere_data(20)
    model = metric_gp(x[:0], y[:0], noise=1e-6, window=100)
    for point, target in zip(x[:1400], y[:1400], strict=True):
        model.observe(point, target)
    with PeakMemory() as memory:
        for point, target in zip(x[1400:], y[1400:], strict=True):
            model.observe(point, target)
    assert memory.alive < 2 * 100**2 * 8
    assert_refit(model, test, 1e-8, x=x[-100:], y=y[-100:])


@pytest.mark.parametrize("batch", [(), (2,)])
def test_leave_one_out_equals_refits(batch, device):
    x, y = sphere_data(*batch, 400, device=device)
    noise = y.abs() / 10 + 1e-3
    model = metric_gp(x, y, noise)
    found = model.leave_one_out()
    for row in (0, 200, 399):
        others = torch.arange(400, device=device) != row
        mean, variance = dense_posterior(
            model, x[..., [row], :], x[..., others, :], y[..., others], noise[..., others]
        )
        assert_close(found.mean[..., [row]], mean)
        assert_close(found.variance[..., row], variance[..., 0, 0])
    assert_close(found.predictive_variance, found.variance + noise)


def assert_current(handle, model, points):
    mean, covariance = dense_posterior(model, points)
    assert_close(handle.mean, mean)
    assert_close(handle.variance, covariance.diagonal(dim1=-2, dim2=-1))


def test_watched_points_follow_every_change(build, device):
    (x, y), (points, _) = sphere_data(460, device=device), sphere_data(300, device=device)
    model = build(x[:0], y[:0])
    handle = model.watch(points)
    changes = [
        lambda: None,
        lambda: model.observe(x[:400], y[:400]),
        lambda: model.observe(x[400], y[400]).observe(x[401:450], y[401:450]),
        lambda: model.forget(0).observe(x[450], y[450]).forget([-1, 200]),
        lambda: [model.forget(0) for _ in range(30)],
        lambda: model.forget(slice(100)),
        lambda: model.train_targets.add_(1),
        lambda: setattr(model.likelihood, "noise", 0.3),
        lambda: model.get_fantasy_model(x[:2], y[:2]),
        lambda: model.float().double(),
    ]
    for change in changes:
        change()
        assert_current(handle, model, points.to(model.train_inputs[0]))


def test_an_update_of_watched_points_evaluates_one_row(monkeypatch):
    model = metric_gp(*sphere_data(400), window=401)
    handle, pairs, original = model.watch(sphere_data(1000)[0]), [], norms._from_differences

    def counting(a, b, **options):
        pairs.append(len(a) * len(b))
        return original(a, b, **options)

    monkeypatch.setattr(norms, "_from_differences", counting)
    before = handle.variance
    assert (model.observe(*sphere_data(1)), handle.variance)[1].le(before).all()
    assert (model.observe(*sphere_data(1)), handle.mean)[1].shape == (1000,)
    assert sum(pairs) == 2 * (1000 + 401)


def test_no_tensor_is_made_on_the_default_device():
    x, y = sphere_data(420)
    model = metric_gp(x, y, window=420)
    with strict_devices():
        handle = model.watch(x[:5])
        model.observe(x[:1], y[:1]).forget([200, 7])
        found = [handle.mean, model.forget(slice(100)).leave_one_out().mean, model.sample_paths(2)(x[:3])]
        model.load_checkpoint(model.checkpoint())
    assert {tensor.device for tensor in found} == {x.device}
