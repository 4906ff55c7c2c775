"""Each fault is named with its row, and the model stays as it was."""

import math

import gpytorch
import numpy as np
import pytest
import torch

import gpytorch_metric as gm

from ..oracle import SPHERE, SubclassGP, assert_refit, log_likelihood, metric_gp, our_kernel, sphere_data


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor[2] = value
    return tensor


FAULTS = {
    "nan point": (lambda x, y: (spoiled(x, math.nan), y), "Row 2 of x is not finite.*Drop"),
    "infinite target": (lambda x, y: (x, spoiled(y, math.inf)), "Row 2 of y is not finite.*Drop"),
    "masked target": (lambda x, y: (x, np.ma.array(y, mask=np.arange(5) == 2)), "Row 2 of y is not finite"),
    "too long": (lambda x, y: (spoiled(x, 1.1 * x[2]), y), "Row 2 .* has length 1.1.*Divide"),
    "degrees": (lambda x, y: (torch.stack(SPHERE.to_latlon(x), -1), y), "row.* has 2.*shape \\(n, 3\\)"),
    "lengths": (lambda x, y: (x, y[:4]), "x has 5 rows, but y has shape \\(4,\\), so row 4"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", ["observe", "get_fantasy_model"])
@pytest.mark.parametrize("predicted", [False, True])
def test_new_observations(build, fault, method, predicted):
    (x, y), (test, _) = sphere_data(20), sphere_data(3)
    model = build(x, y)
    if predicted:
        model(test)
    spoil, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*spoil(*sphere_data(5)))
    assert_refit(model, test, x=x, y=y)


@pytest.mark.parametrize("fault", FAULTS)
def test_training_data(fault):
    spoil, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        gm.MetricGP(*spoil(*sphere_data(5)), our_kernel())
    x, y = sphere_data(20)
    model = metric_gp(x, y)
    with pytest.raises(ValueError, match=message):
        model.set_train_data(*spoil(*sphere_data(5)), strict=False)
    assert_refit(model, x[:3], x=x, y=y)


@pytest.mark.parametrize("fault", ["nan point", "too long", "degrees"])
def test_test_points(build, fault):
    spoil, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        build(*sphere_data(20))(spoil(*sphere_data(5))[0])


def test_rounded_unit_vectors_are_ordinary(build):
    x, y = sphere_data(30)
    assert_refit(build(x.round(decimals=5), y).observe(x[:3].float(), y[:3]), x[:4].round(decimals=5))


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (-0.1, "noise is negative"),
        (math.nan, "not finite"),
        ([0.1, 0.1, -0.1, 0.1, 0.1], "Row 2 of noise is negative.*variance"),
        ([0.1, 0.1], "x has 5 rows, but noise"),
        (lambda x: spoiled(x[:, 0].abs(), -1), "Row 2 of the result of the noise function is negative"),
        (lambda x: x[0], "one number for each row"),
    ],
)
def test_bad_noise(noise, message):
    with pytest.raises(ValueError, match=message):
        gm.MetricGP(*sphere_data(5), our_kernel(), noise=noise)


def test_per_point_noise_must_be_given_and_a_stock_likelihood_takes_none():
    x, y = sphere_data(5)
    model = metric_gp(x, y, noise=y.abs())
    with pytest.raises(ValueError, match="noise="):
        model.likelihood(model(x))
    with pytest.raises(ValueError, match="Pass noise="):
        model.observe(x, y)
    with pytest.raises(ValueError, match="Row 2 of noise is negative"):
        model.observe(x, y, noise=spoiled(y.abs(), -1))
    assert_refit(model, x, x=x, y=y, noise=y.abs())
    with pytest.raises(ValueError, match="would be ignored"):
        SubclassGP(x, y).observe(x, y, noise=0.1)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_duplicate_without_noise_loses_nothing(batch):
    x, y = sphere_data(10)
    model = metric_gp(x, y, noise=torch.zeros(10))
    with pytest.raises(gm.FactorizationError, match=r"row 10.*duplicate"):
        (model.get_fantasy_model if batch else model.observe)(x[3].expand(*batch, 1, 3), y[:1], noise=0.0)
    assert_refit(model, sphere_data(3)[0], x=x, y=y, noise=torch.zeros(10))


def test_an_interrupted_update_loses_nothing(monkeypatch):
    x, y = sphere_data(10)
    model = metric_gp(x, y)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.linalg, "cholesky_ex", interrupt)
        model.observe(x, y)
    assert_refit(model, x, x=x, y=y)


def test_observe_does_not_make_a_batch():
    with pytest.raises(ValueError, match="use get_fantasy_model"):
        metric_gp(*sphere_data(5)).observe(*sphere_data(2, 3))


def test_predicting_in_training_mode_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"model\.eval\(\)"):
        metric_gp(*sphere_data(5)).train()(sphere_data(5)[0])


def test_a_size_that_cannot_fit_is_refused_before_any_work(factored_rows):
    x, y = (tensor.repeat_interleave(1000, 0) for tensor in sphere_data(2000))
    with pytest.raises(MemoryError, match="2,000,000 points needs"):
        gm.MetricGP(x, y, our_kernel())
    model, small = SubclassGP(x, y), metric_gp(x[:1], y[:1])
    for attempt in (lambda: log_likelihood(model), lambda: model.eval()(x[:1]), lambda: small.observe(x, y)):
        with pytest.raises(MemoryError, match="GB are free"):
            attempt()
    with pytest.raises(MemoryError, match="joint covariance"):
        small(x).sample()
    assert sum(factored_rows) <= 1


def test_an_error_in_a_lazy_kernel_keeps_active_dims():
    kernel = gpytorch.kernels.ScaleKernel(gm.ChordalKernel(SPHERE, gm.Gaussian(), active_dims=[1, 2, 3]))
    with pytest.raises(ValueError, match="unit vector"):
        kernel(torch.ones(2, 4)).to_dense()
    assert kernel.active_dims.tolist() == [1, 2, 3]


@pytest.mark.parametrize("unit", ["ns", "h"])
def test_a_duration_is_not_taken_for_a_number(unit):
    (x, y), hour = sphere_data(3), np.timedelta64(1, "h").astype(f"m8[{unit}]")
    model = gm.RecursiveGP(our_kernel(), x, forgetting=0.1).observe(x, y)
    with pytest.raises(TypeError, match="Divide them by a unit"):
        model.observe(x, y, dt=hour)
    assert model.count == 3
    with pytest.raises(ValueError, match="finite number as period"):
        gm.Circle(hour)
