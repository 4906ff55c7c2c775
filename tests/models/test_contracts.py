"""No stale answers, no dependence on settings, and float64 inside."""

import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import settings

import gpytorch_metric as gm

from ..devices import run_custom_backwards, strict_devices
from ..launches import counted
from ..oracle import (
    SPHERE,
    StockGP,
    SubclassGP,
    assert_close,
    assert_refit,
    dense_log_likelihood,
    dense_posterior,
    log_likelihood,
    metric_gp,
    our_kernel,
    sphere_data,
)
from ..processes import run_python


def optimizer_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model(sphere_data(3)[0]).mean.sum().backward()
    optimizer.step()


CHANGES = {
    "lengthscale": lambda model: setattr(model.covar_module.base_kernel, "lengthscale", 0.9),
    "outputscale data": lambda model: model.covar_module.raw_outputscale.data.add_(1e-5),
    "noise": lambda model: model.initialize(**{"likelihood.noise": 0.2}),
    "mean": lambda model: setattr(model.mean_module, "constant", 3.0),
    "constraint": lambda model: model.covar_module.register_constraint(
        "raw_outputscale", gpytorch.constraints.GreaterThan(2.0)
    ),
    "kernel": lambda model: setattr(model, "covar_module", our_kernel(0.2)),
    "optimizer": optimizer_step,
    "state_dict": lambda model: model.load_state_dict({k: v + 0.1 for k, v in model.state_dict().items()}),
    "set_train_data": lambda model: model.set_train_data(*sphere_data(12), strict=False),
    "targets": lambda model: model.set_train_data(targets=torch.randn(31, dtype=torch.float64)),
    "targets in place": lambda model: model.train_targets.data[3].add_(1),
    "points in place": lambda model: model.train_inputs[0].numpy().__setitem__(3, [0, 0, 1]),
    "float and back": lambda model: model.float().double(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("then_observe", [False, True])
def test_no_stale_answers(build, change, then_observe):
    model, test = build(*sphere_data(30)).observe(*sphere_data(1)), sphere_data(20)[0]
    before, expected = model(test), dense_posterior(model, test)[1].diagonal()
    CHANGES[change](model)
    assert_refit(model.observe(*sphere_data(2)) if then_observe else model, test)
    assert_close(before.variance, expected)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("call", ["predict", "observe", "fantasy"])
def test_no_stale_answers_without_a_graph(change, call):
    model, test = metric_gp(*sphere_data(30)).observe(*sphere_data(1)), sphere_data(20)[0]
    CHANGES[change](model)
    with torch.no_grad():
        if call != "predict":
            model = (model.observe if call == "observe" else model.get_fantasy_model)(*sphere_data(2))
        assert_refit(model, test)
        model.covar_module.base_kernel.raw_lengthscale.data = torch.ones(1, 1, dtype=torch.float64)
        assert_refit(model, test)


def test_an_update_reads_the_device_once_for_each_check():
    """The point, the target, the stamp, the space, the residual and the pivot."""
    (x, y), model = sphere_data(1), metric_gp(*sphere_data(300)).observe(*sphere_data(1))
    with counted() as counts:
        model.observe(x, y)
    assert counts.reads <= 6


def test_a_plain_attribute_of_a_stock_kernel_is_a_change_too():
    model, test = SubclassGP(*sphere_data(30), gpytorch.kernels.MaternKernel(1.5)).eval(), sphere_data(3)[0]
    model(test)
    model.covar_module.nu = 2.5
    assert_refit(model, test, covariance=lambda a, b: model.covar_module(a, b).to_dense())


def test_moving_in_mid_stream(build, device):
    model, test = build(*sphere_data(30, dtype=torch.float32)), sphere_data(5, device=device)[0]
    model.observe(*sphere_data(2, dtype=torch.float32)).to(device, torch.float64)
    assert_refit(model.observe(test[:2], test[:2, 0]), test)


def test_inference_mode_leaves_nothing_that_breaks_autograd(build):
    model, test = build(*sphere_data(30)), sphere_data(20)[0]
    with torch.inference_mode():
        model(test)
    model(test.requires_grad_()).mean.sum().backward()
    assert test.grad.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies(build, duplicate):
    model, test = build(*sphere_data(30)).get_fantasy_model(*sphere_data(2, 3)), sphere_data(5)[0]
    expected = model(test).mean
    twin = duplicate(model)
    assert_close(twin(test).mean, expected)
    assert_refit(twin.observe(test[0], 1.0), test)
    assert model(test).mean.equal(expected)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: settings.fast_pred_var(),
        lambda: settings.max_cholesky_size(0),
        lambda: settings.fast_computations(False, False, False),
        lambda: settings.lazily_evaluate_kernels(False),
        lambda: settings.skip_posterior_variances(),
        lambda: settings.detach_test_caches(False),
        lambda: settings.min_variance(double_value=10.0),
        lambda: settings.cholesky_jitter(double_value=1.0),
    ],
)
def test_settings_change_nothing(build, setting):
    model, test = build(*sphere_data(30)), sphere_data(5)[0]
    with setting():
        assert_refit(model.observe(*sphere_data(1)), test)
        assert_close(log_likelihood(model), dense_log_likelihood(model))


def test_import_loads_no_extras_and_a_fresh_process_is_exact():
    run_python(
        "-c",
        """
import sys, gpytorch, torch
def state():
    flags = [getattr(gpytorch.settings, name) for name in gpytorch.settings.__all__]
    values = [(getattr(f, "_state", None), getattr(f, "_global_value", None)) for f in flags]
    return values, torch.get_default_dtype()
before = state()
from tests.oracle import *
model = SubclassGP(*sphere_data(900)).eval().observe(*sphere_data(5))
assert_refit(model, sphere_data(5)[0])
assert_close(log_likelihood(model), dense_log_likelihood(model))
assert state() == before
assert not {"botorch", "matplotlib", "pandas", "geoopt"} & set(sys.modules)
""",
    )


def smooth_model(x, y, noise, **options):
    kernel = our_kernel(2.0, nu=2.5)
    return gm.MetricGP(x, y, kernel, noise=noise, **options).eval()


def test_a_float32_model_is_as_good_as_its_data(device):
    (x, y), (test, _) = (sphere_data(n, dtype=torch.float32, device=device) for n in (600, 20))
    single = smooth_model(x, y, 1e-6)
    found, expected = single(test), copy.deepcopy(single).double()(test.double())
    assert found.mean.dtype == found.variance.dtype == found.sample().dtype == torch.float32
    torch.testing.assert_close(found.variance.double(), expected.variance, rtol=1e-5, atol=0)
    assert_close(found.mean, expected.mean, 1e-5)
    assert single(test.double()).mean.dtype == torch.float64
    assert log_likelihood(single).dtype == torch.float32


def test_float32_throughout_works_or_raises(device):
    (x, y), (test, _) = (sphere_data(n, dtype=torch.float32, device=device) for n in (600, 20))
    model = metric_gp(x, y, solve_dtype=torch.float32)
    assert_refit(model, test, 1e-3)
    assert model._cache.solution.whitened.dtype == torch.float32
    with pytest.raises(gm.FactorizationError, match=r"solve in torch\.float64"):
        smooth_model(x, y, 1e-6, solve_dtype=torch.float32)(test)


def test_small_units_have_no_floor():
    (x, y), (test, _) = sphere_data(30), sphere_data(5)
    usual, small = metric_gp(x, y, 1e-3), metric_gp(x, y * 1e-8, torch.full((30,), 1e-19, dtype=y.dtype))
    small.covar_module.outputscale = usual.covar_module.outputscale * 1e-16
    assert_close(small(test).variance * 1e16, usual(test).variance)


def test_arrays_and_lists_are_ordinary_input():
    pd = pytest.importorskip("pandas")
    (x, y), (test, _) = sphere_data(30), sphere_data(5)
    frame = pd.DataFrame(np.c_[x, y], columns=list("abct"), index=np.arange(30)[::-1])
    model = metric_gp(frame[["a", "b", "c"]][:20], frame["t"][:20].astype(">f8").to_numpy())
    model.observe(x.numpy()[20:25], frame[["t"]][20:25]).observe(x[25].tolist(), y[25].item())
    model.observe(x[26:].tolist(), y[26:].tolist())
    assert_close(model(test.numpy()).mean, dense_posterior(model, test, x, y)[0])


def test_unix_times_are_not_rounded_to_the_targets_type():
    times = 1_700_000_000 + 10 * np.arange(20)
    model = gm.MetricGP(times, torch.randn(20), gm.ChordalKernel(gm.Euclidean(1), gm.Gaussian()))
    assert model.train_inputs[0].flatten().tolist() == times.tolist()


def test_whole_numbers_on_a_circle():
    model = gm.MetricGP(
        [1, 7, 13, 23], [3, 1, 4, 1], gm.ChordalKernel(gm.Circle(24), gm.Gaussian()), noise=0
    ).eval()
    assert_close(model.observe(5, 9)([25, 5, -1]).mean, torch.tensor([3, 9, 1]))


@pytest.mark.parametrize("noise", [None, 0.1, "each", lambda x: x[..., 0] ** 2 + 0.1])
def test_no_tensor_is_made_on_the_default_device(noise, dtype):
    (x, y), (test, _) = sphere_data(420, dtype=dtype), sphere_data(200, dtype=dtype)
    kernel = our_kernel() + gm.GeodesicKernel(SPHERE, gm.Exponential()) * gpytorch.kernels.RBFKernel()
    model = gm.MetricGP(x, y, kernel, noise=y.abs() + 0.1 if noise == "each" else noise)
    extra = {"noise": 0.1} if noise == "each" else {}
    test.requires_grad_()
    with strict_devices():
        names = run_custom_backwards(log_likelihood(model))
        model.eval().observe(x[:2], y[:2], **extra)
        fantasy = model.get_fantasy_model(test[:4].view(2, 2, 3), y[:4].view(2, 2), **extra)
        for found in (model(test), model(x[:2]), fantasy(test), model.likelihood(model(x[:5]), **extra)):
            names |= run_custom_backwards(found.mean + found.variance + found.rsample())
    custom = ("LogDensity", "Recomputed", "TriangularSolve", "MatrixChange", "PairwiseDistance")
    assert names >= {f"{name}Backward" for name in custom}


def test_fit_and_stock_models_make_no_tensor_on_the_default_device():
    (x, y), (test, _) = sphere_data(30), sphere_data(4)
    model, stock = (
        gm.MetricGP(x, y, gpytorch.kernels.ScaleKernel(gm.ChordalKernel(SPHERE, gm.Gaussian()))),
        StockGP(x, y).eval(),
    )
    with strict_devices():
        assert gm.fit(model).converged
        stock(test)
        assert stock.get_fantasy_model(test, y[:4])(test).variance.device == x.device


def test_the_device_check_catches_a_stray_tensor():
    x = torch.ones(3)
    with pytest.raises(AssertionError, match="mixes"), strict_devices():
        x.add_(torch.ones(3))
