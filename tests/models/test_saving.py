import io
import pickle
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..oracle import (
    SPHERE,
    StockGP,
    SubclassGP,
    assert_close,
    assert_refit,
    log_likelihood,
    metric_gp,
    our_kernel,
    sphere_data,
)
from .test_outputs import Multitask, task_data

SAVED = Path(__file__).parent.parent / "saved"


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def fresh_kernel(space=SPHERE, nu=1.5):
    return ScaleKernel(gm.ChordalKernel(space, gm.Matern(nu)))


@pytest.mark.parametrize("size", [None, 7])
def test_a_stream_resumes_in_a_fresh_model(size, dtype, device):
    (x, y), noise = sphere_data(60, dtype=dtype), torch.rand(60, dtype=dtype)
    model = metric_gp(x[:30], y[:30], noise[:30], window=45).observe(x[30:50], y[30:50], noise[30:50])
    state = model.checkpoint()
    model.train_targets.zero_()
    data = (None, None) if size is None else sphere_data(size, dtype=torch.float32)
    fresh = gm.MetricGP(*data, fresh_kernel(), noise=torch.ones(size or 0)).to(device)
    x, y, noise = x.to(device), y.to(device), noise.to(device)
    fresh.load_checkpoint(through_disk(state)).observe(x[50:], y[50:], noise[50:])
    assert fresh.train_inputs[0].equal(x[15:]) and fresh.covar_module.outputscale.dtype == dtype
    assert_close(fresh.covar_module.base_kernel.lengthscale, torch.tensor(0.5, device=device), 1e-6)
    assert_refit(fresh, x[:5], 1e-5, x=x[15:], y=y[15:], noise=noise[15:])


def test_other_kinds_of_model():
    test = sphere_data(4)[0]
    pairs = [
        (SubclassGP(*sphere_data(20)).get_fantasy_model(*sphere_data(3, 2)), SubclassGP(None, None)),
        (Multitask(*task_data(20), "lcm"), Multitask(*task_data(3), "lcm")),
        (gm.MetricGP(None, None, our_kernel()), gm.MetricGP(*sphere_data(3), fresh_kernel())),
        (
            gm.RecursiveGP(our_kernel(), sphere_data(30)[0], forgetting=0.1).observe(*sphere_data(9)),
            gm.RecursiveGP(fresh_kernel(), SPHERE.random(5)),
        ),
    ]
    for model, fresh in pairs:
        twins = [
            fresh.load_checkpoint(through_disk(model.eval().checkpoint())),
            pickle.loads(pickle.dumps(model)),
        ]
        target = torch.ones(2) if isinstance(model, Multitask) else 1.0
        time = {"dt": 1} if isinstance(model, gm.RecursiveGP) else {}
        expected = model.observe(test[0], target, **time)(test)
        for twin in twins:
            assert_close(twin.observe(test[0], target, **time)(test).mean, expected.mean)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": fresh_kernel(nu=2.5)}, "kernel has other values"),
        ({"kernel": fresh_kernel(gm.Sphere(2, 6371.0))}, "kernel has other values"),
        ({"kernel": gm.ChordalKernel(SPHERE, gm.Matern(1.5))}, "raw_outputscale"),
        ({"kernel": fresh_kernel(), "noise": torch.ones(5)}, "for each point"),
        ({"kernel": fresh_kernel(), "noise": lambda x: x[:, 0] ** 2 + 1}, "noise has other values"),
        ({"kernel": fresh_kernel(), "mean": 0.0}, "constant"),
    ],
)
def test_a_state_that_does_not_match_is_refused_whole(options, message):
    def noise(x):
        return x[:, 1] ** 2 + 0.1

    state, test = metric_gp(*sphere_data(20), noise).checkpoint(), sphere_data(3)[0]
    model = gm.MetricGP(*sphere_data(5), **{"noise": noise, **options}).eval()
    before = model(test).mean
    with pytest.raises(ValueError, match=f"(?s)does not match.*{message}"):
        model.load_checkpoint(state)
    assert model(test).mean.equal(before)


@pytest.mark.parametrize("seed", range(5))
def test_another_smoothness_is_caught_at_a_short_lengthscale(seed):
    torch.manual_seed(seed)
    state = gm.MetricGP(*sphere_data(2000), our_kernel(0.01, nu=2.5)).checkpoint()
    with pytest.raises(ValueError, match="kernel has other values"):
        gm.MetricGP(None, None, fresh_kernel()).load_checkpoint(state)


def test_a_trained_model_with_inducing_points():
    def sparse(x, y):
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        return SubclassGP(
            x, y, gpytorch.kernels.InducingPointKernel(our_kernel(), x[:4].clone(), likelihood), likelihood
        )

    model, test = sparse(*sphere_data(30)), sphere_data(3)[0]
    log_likelihood(model).backward()
    expected = model.eval()(test).mean
    assert_close(sparse(*sphere_data(5)).load_checkpoint(model.checkpoint())(test).mean, expected)
    with pytest.raises(NotImplementedError, match="pointwise"):
        model.leave_one_out()


def test_other_things_are_not_taken_for_checkpoints():
    model = metric_gp(*sphere_data(5))
    state = model.checkpoint()
    wrong = {
        "load_state_dict": model.state_dict(),
        "Upgrade": {**state, "format_version": 2},
        "lacks 'targets'": {name: value for name, value in state.items() if name != "targets"},
        "rows": {**state, "targets": state["targets"][:3]},
        "recursive": gm.RecursiveGP(our_kernel(), SPHERE.random(3)).checkpoint(),
    }
    for message, candidate in wrong.items():
        with pytest.raises(ValueError, match=message):
            model.load_checkpoint(candidate)


def test_a_stock_models_state_dict_loads():
    (x, y), (test, _) = sphere_data(20), sphere_data(3)
    stock, ours = StockGP(x, y).eval(), gm.MetricGP(x, y, fresh_kernel()).eval()
    ours.load_state_dict(stock.state_dict())
    assert_close(ours(test).mean, stock(test).mean)


def test_files_of_format_1_still_open():
    saved = torch.load(SAVED / "format_1.pt", weights_only=True)
    exact = gm.MetricGP(None, None, fresh_kernel(), noise=[]).load_checkpoint(saved["exact"])
    recursive = gm.RecursiveGP(fresh_kernel(), SPHERE.random(1), noise=1.0).load_checkpoint(
        saved["recursive"]
    )
    pickled = pickle.loads((SAVED / "format_1.pickle").read_bytes())
    for model in (exact, recursive, *pickled):
        found = model.observe(saved["test"][0], 1.0, noise=0.1)(saved["test"])
        assert_close(found.mean, saved["mean"])
        assert_close(found.variance, saved["variance"])
