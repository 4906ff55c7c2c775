"""The same contracts and the same arguments, in every family of models."""

import contextlib
import threading
from functools import partial

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.models.base import Model
from gpytorch_metric.solvers.neighbours import solver

from ..interruptions import press_ctrl_c, run_until, stops
from ..oracle import (
    SPHERE,
    SubclassGP,
    assert_close,
    dense_posterior,
    metric_gp,
    our_kernel,
    sphere_data,
)

with torch.random.fork_rng():
    torch.manual_seed(1)
    X, Y = sphere_data(24)


def recursive(x, y, kernel, mean=None, noise=None):
    """On these points as its basis it is exact. Per-point noise goes to `observe`."""
    basis = (
        pd.DataFrame(X.numpy(), columns=x.columns) if hasattr(x, "columns") else X.to(getattr(x, "device", X))
    )
    variances = getattr(noise, "variances", noise)
    each = np.ndim(variances) > 0
    empty = gm.KnownNoise([]) if isinstance(noise, gm.KnownNoise) else []
    model = gm.RecursiveGP(kernel, basis, mean, empty if each else noise)
    return model if x is None else model.observe(x, y, variances if each else None)


#: Each takes (x, y, kernel, mean, noise), and is the exact GP on a few points.
FAMILIES = {
    "MetricGP": gm.MetricGP,
    "LocalGP": gm.LocalGP,
    "VecchiaGP": gm.VecchiaGP,
    "RecursiveGP": recursive,
}
STORING = [name for name in FAMILIES if name != "RecursiveGP"]


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def fixed(family, x=X[:18], y=Y[:18], mean=0.2, noise=0.01, **options):
    return family(x, y, our_kernel().to(getattr(x, "device", None)), mean, noise, **options).eval()


def answer(model, queries=X):
    with torch.no_grad():
        prediction = model(queries)
        return torch.stack((prediction.mean, prediction.variance))


def exact_answer(rows, noise=0.01):
    noise = torch.as_tensor(noise, dtype=X.dtype).expand(len(X))[rows]
    mean, covariance = dense_posterior(fixed(gm.MetricGP), X, X[rows], Y[rows], noise)
    return torch.stack((mean, covariance.diagonal())).detach()


def fit(model, x, y, **options):
    data = (x, y) if isinstance(model, gm.RecursiveGP) else ()
    return gm.fit(model.reset() if data else model, *data, **options)


def test_every_family_is_listed():
    public = {
        name for name in gm.__all__ if isinstance(kind := getattr(gm, name), type) and issubclass(kind, Model)
    }
    assert public - set(FAMILIES) == {"ExactGP", "LatentGP"}


def test_contracts(family, device):
    gm.testing.check_model(partial(fixed, family), X.to(device), Y.to(device))


def test_contracts_of_a_subclass_and_a_trend(device):
    gm.testing.check_model(SubclassGP, X.to(device), Y.to(device))
    gm.testing.check_model(partial(fixed, gm.MetricGP, mean=gm.Trend([2])), X.to(device), Y.to(device))


def test_the_check_finds_a_broken_contract():
    class Deaf(gm.MetricGP):
        def forget(self, indices):
            return self

    with pytest.raises(AssertionError, match="forgetting equals building"):
        gm.testing.check_model(partial(fixed, Deaf), X, Y)


@pytest.mark.parametrize("kind", ["number", "function", "per point", "known"])
def test_noise_means_the_same(family, kind):
    each = 0.01 + X[:, 0] ** 2
    noise = {"number": 0.01, "function": lambda x: 0.01 + x[..., 0] ** 2, "per point": each[:18]}
    model = fixed(family, noise=noise.get(kind, gm.KnownNoise(each[:18])))
    model.observe(X[18:], Y[18:], *([each[18:]] if kind in ("per point", "known") else []))
    total = {"number": 0.01, "known": each + np.log(2)}.get(kind, each)
    assert_close(answer(model), exact_answer(slice(None), total), 1e-7)
    options = {"noise": each} if kind in ("per point", "known") else {}
    assert_close(model.likelihood(model(X), **options).variance, answer(model)[1] + total, 1e-7)
    if options:
        with pytest.raises(ValueError, match="Pass noise="):
            model.observe(X[0], Y[0])


def test_a_missing_target_among_the_first_data(family):
    targets = Y.index_fill(0, torch.tensor(0), torch.nan)
    with pytest.raises(ValueError, match="Row 0 of y"):
        fixed(family, X, targets)
    with gpytorch.settings.observation_nan_policy("mask"):
        assert_close(answer(fixed(family, X, targets)), exact_answer(slice(1, None)), 1e-7)


def test_frames_are_read_by_name(family):
    table = pd.DataFrame(X.numpy(), columns=list("abc"))
    model = family(table[:18], Y[:18].numpy(), our_kernel(), 0.2, 0.01)
    model.observe(table[list("cab")][18:], pd.Series(Y.numpy())[18:][::-1])
    assert_close(answer(model, table[list("bca")]), exact_answer(slice(None)), 1e-7)


@pytest.mark.parametrize("known", [0, 9])
@pytest.mark.parametrize("name", STORING)
def test_a_fantasy_learns_the_names_of_its_first_table(name, known):
    table = pd.DataFrame(X.numpy(), columns=list("abc"))
    parent = fixed(FAMILIES[name], *((X[:known], Y[:known]) if known else (None, None)))
    fantasy = parent.get_fantasy_model(table[known:], Y[known:])
    assert_close(answer(fantasy, table[list("bca")]), exact_answer(slice(None)), 1e-7)
    assert not parent.column_names()


@pytest.mark.parametrize("name", STORING)
def test_a_watch_of_a_table_follows_the_order_of_the_models_columns(name):
    table, model = pd.DataFrame(X.numpy(), columns=list("abc")), fixed(FAMILIES[name], None, None)
    watch = model.watch(watched := table[list("cab")].copy())
    watched.iloc[:] = 0.0
    model.observe(table, Y)
    assert_close(watch.mean, exact_answer(slice(None))[0], 1e-7)
    model.load_checkpoint(fixed(FAMILIES[name], table[list("bca")][:18], Y[:18]).checkpoint())
    assert_close(watch.mean, exact_answer(slice(18))[0], 1e-7)


@pytest.mark.parametrize("name", STORING)
def test_another_likelihood_takes_the_place_of_the_variances_of_each_point(name):
    model = fixed(FAMILIES[name], noise=torch.linspace(0.1, 0.5, 18, dtype=X.dtype))
    answer(model)
    model.likelihood = fixed(FAMILIES[name]).likelihood
    assert_close(answer(model), exact_answer(slice(18)), 1e-7)


@pytest.mark.parametrize("name", STORING)
def test_assigned_points_do_not_take_over_the_index(name):
    targets = pd.Series(Y.numpy(), [f"row {row}" for row in range(len(Y))])
    model = fixed(FAMILIES[name], X, targets)
    model.train_inputs, model.train_targets = (X.flip(0),), Y.flip(0)
    assert_close(model.forget(targets[::-1] > 0).train_targets, Y[Y <= 0].flip(0))


@pytest.mark.parametrize("name", STORING)
def test_a_labelled_grid_is_no_mask_to_forget_by(name):
    model, mask = fixed(FAMILIES[name], X, Y), pd.DataFrame((Y > 0).view(4, 6).numpy())
    with pytest.raises(ValueError, match="labelled grid"):
        model.forget(pytest.importorskip("xarray").DataArray(mask).T)
    assert_close(model.forget(mask.to_numpy()).train_targets, Y[Y <= 0])


def test_gaps_in_a_pickle_of_an_earlier_release_stay_gaps():
    state = fixed(gm.MetricGP).__getstate__()
    del state["_held_data"]
    gapped, model = Y.index_fill(0, torch.tensor(0), torch.nan), gm.MetricGP.__new__(gm.MetricGP)
    model.__setstate__(state | {"train_inputs": (X,), "_train_targets": gapped})
    assert_close(answer(model), exact_answer(slice(1, None)), 1e-7)


def test_an_empty_model_learns_from_its_first_observation(family, device):
    kernel = our_kernel().to(device)
    model = (
        family(None, None, kernel, 0.2, 0.01)
        if family is not recursive
        else gm.RecursiveGP(kernel, X.to(device), 0.2, 0.01)
    )
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert not model.train().observe(X.numpy(), Y.numpy()).training
    assert_close(answer(model, X.to(device)).cpu(), exact_answer(slice(None)), 1e-7)


@pytest.mark.parametrize("name", STORING)
def test_a_window_keeps_the_newest(name):
    model = fixed(FAMILIES[name], window=10)
    assert_close(answer(model), exact_answer(slice(8, 18)), 1e-7)
    assert_close(answer(model.observe(X[18:], Y[18:])), exact_answer(slice(14, None)), 1e-7)
    assert_close(answer(model.observe(X, Y)), exact_answer(slice(14, None)), 1e-7)


@pytest.mark.parametrize("name", STORING)
@pytest.mark.parametrize("groups", [None, list("aabcccdddddddddeffgghhha")])
def test_leaving_out_equals_a_refit(name, groups, device):
    result = fixed(FAMILIES[name], X.to(device), Y.to(device)).leave_one_out(groups)
    labels = np.arange(24) if groups is None else np.array(groups)
    for row, label in enumerate(labels):
        mean, variance = exact_answer(torch.from_numpy(labels != label))[:, row]
        assert_close(
            torch.stack([own[row].cpu() for own in result]),
            torch.stack((mean, variance, variance + 0.01)),
            1e-7,
        )


def interrupted(build, action, count):
    """For some lines, a model on which `action` was stopped there."""
    for stop in stops(partial(action, build()), count):
        model = build()
        with contextlib.suppress(KeyboardInterrupt):
            run_until(partial(action, model), stop, press_ctrl_c)
        yield stop, model


@pytest.mark.parametrize("call", ["observe", "load_checkpoint", "forget"])
def test_ctrl_c_leaves_the_old_model_or_the_new(family, call):
    if call == "forget" and family is recursive:
        pytest.skip("it keeps no data")
    noise = torch.full_like(Y, 0.01)
    arguments, rows = {
        "observe": ((X[18:], Y[18:], noise[18:]), slice(None)),
        "load_checkpoint": ((fixed(family, X, Y, noise=noise).checkpoint(),), slice(None)),
        "forget": ((0,), slice(1, 18)),
    }[call]
    allowed = [exact_answer(slice(18)), exact_answer(rows)]
    build = partial(fixed, family, noise=noise[:18])
    for stop, model in interrupted(build, lambda model: getattr(model, call)(*arguments), 15):
        assert any(answer(model).allclose(option) for option in allowed), stop


def test_a_writer_waits_for_another(family):
    for stop in stops(partial(fixed(family, X[:22], Y[:22]).observe, X[22], Y[22]), 6)[::2]:
        model = fixed(family, X[:22], Y[:22])
        other = threading.Thread(target=model.observe, args=(X[23], Y[23]))
        run_until(
            partial(model.observe, X[22], Y[22]), stop, lambda other=other: (other.start(), other.join(0.01))
        )
        if other.ident is None:
            other.start()
        other.join()
        assert_close(answer(model), exact_answer(slice(None)), 1e-7)


@pytest.mark.filterwarnings("ignore::gpytorch_metric.ConvergenceWarning")
@pytest.mark.parametrize("change", ["fit", "cast", "load_checkpoint"])
def test_a_fitted_model_keeps_its_values_when_its_kernel_is_used_again(family, change):
    kernel = our_kernel()
    first = family(X, Y, kernel)
    fit(first, X, Y)
    before = answer(first)
    if change == "fit":
        second = gm.MetricGP(X, 1e-3 * X[:, 1] + 1e-4 * Y, kernel)
        gm.fit(second)
        assert second.covar_module is kernel
    elif change == "cast":
        gm.MetricGP(X.float(), Y.float(), kernel)
    else:
        gm.MetricGP(None, None, kernel).load_checkpoint(metric_gp(X, Y).checkpoint())
    assert answer(first).equal(before)


@pytest.mark.filterwarnings("ignore::gpytorch_metric.ConvergenceWarning")
def test_fitting_in_and_after_inference_mode(family):
    def build():
        return family(X, Y, ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5))))

    expected, outside = fit(build(), X, Y).log_likelihood, build()
    with torch.inference_mode():
        inside = build()
        assert fit(outside, X, Y).log_likelihood == pytest.approx(expected)
    assert fit(inside, X, Y).log_likelihood == pytest.approx(expected)


@pytest.mark.parametrize(
    ("saved", "other", "cause"),
    [
        ({"mean": lambda x: 1e5 + x[..., 0]}, {"mean": lambda x: 1e5 + 0 * x[..., 0]}, "mean"),
        (
            {"noise": lambda x: 1 + 9.0 * (x[..., 0] == X[20, 0])},
            {"noise": lambda x: 1 + 0 * x[..., 0]},
            "noise",
        ),
    ],
)
def test_a_checkpoint_of_another_function_is_refused(family, saved, other, cause):
    with pytest.raises(ValueError, match=f"its {cause} has other values"):
        fixed(family, **other).load_checkpoint(fixed(family, X, Y, **saved).checkpoint())


def test_float32_never_rounds_away_a_signal(family):
    model = fixed(family, X, Y + 5e6, mean=5e6 + 0.2)
    assert_close(answer(model, X.float())[0] - 5e6, exact_answer(slice(None))[0], 1e-5)
    assert fixed(family)(X.float()).mean.dtype == torch.float32
    if family is not recursive:
        with pytest.raises(ValueError, match="float32 would round"):
            model.float()
        assert model.train_targets.dtype == model.covar_module.outputscale.dtype == torch.float64
        with pytest.raises(ValueError, match="float32 would round"):
            fixed(family, X.float(), torch.full((24,), 5e6)).observe(X, Y + 5e6)
        with pytest.raises(ValueError, match="float32 would round"):
            fixed(family, X.float(), torch.full((24,), 4e6)).observe(X, Y + 5e6)


def test_fantasies_and_their_parent_go_separate_ways(family, device):
    x, y = X.to(device), Y.to(device)
    model = fixed(family, x[:18], y[:18])
    answer(model, x)
    first, second = (model.get_fantasy_model(x[rows], y[rows]) for rows in ([18], [19]))
    model.observe(x[20:], y[20:])
    for each, rows in ((first, [18]), (second, [19]), (model, [20, 21, 22, 23])):
        assert_close(answer(each, x).cpu(), exact_answer([*range(18), *rows]), 1e-7)


@pytest.mark.parametrize("name", ["LocalGP", "VecchiaGP", "RecursiveGP"])
def test_a_fantasy_that_would_lose_a_gradient_is_refused(name):
    with pytest.raises(NotImplementedError, match="Detach it, or use MetricGP"):
        fixed(FAMILIES[name]).get_fantasy_model(X[18:].clone().requires_grad_(), Y[18:])


def test_sample_paths_have_the_posterior_moments(family, device):
    model = fixed(family, X[:18].to(device), Y[:18].to(device))
    values, (mean, variance) = model.sample_paths(3000)(X.to(device)).cpu(), exact_answer(slice(18))
    assert ((values.mean(0) - mean).abs() < 0.1 * variance.sqrt()).all()
    assert ((values.var(0) / variance - 1).abs() < 0.25).all()


def test_an_average_is_that_of_the_joint_posterior_or_refused(family):
    if family is gm.LocalGP:
        with pytest.raises(TypeError, match="VecchiaGP"):
            fixed(family)(gm.Average(X))
        return
    found, joint = fixed(family)(gm.Average(X)), fixed(gm.MetricGP)(X)
    assert_close(found.mean, joint.mean.mean(0, True), 1e-7)
    assert_close(found.variance, joint.covariance_matrix.mean().view(1), 1e-7)


@pytest.mark.parametrize("call", [lambda model: model.forget(0), lambda model: model.leave_one_out()])
def test_a_model_without_data_says_which_keep_theirs(call):
    with pytest.raises(TypeError, match=r"keeps no observations.*MetricGP"):
        call(fixed(recursive))


@pytest.mark.filterwarnings("ignore::gpytorch_metric.ConvergenceWarning")
@pytest.mark.parametrize("name", STORING)
def test_gaps_stay_gaps_outside_the_masking_policy(name):
    with gpytorch.settings.observation_nan_policy("mask"):
        model = fixed(FAMILIES[name], X[:20], Y[:20].index_fill(0, torch.tensor(0), torch.nan))
    model.observe(X[20:], Y[20:])
    assert_close(answer(model), exact_answer(slice(1, None)), 1e-7)
    assert_close(answer(fixed(FAMILIES[name]).load_checkpoint(model.checkpoint())), answer(model), 1e-7)
    whole = fixed(FAMILIES[name], X[1:], Y[1:])
    assert model.leave_one_out().rmse == pytest.approx(whole.leave_one_out().rmse)
    assert gm.fit(model).log_likelihood == pytest.approx(gm.fit(whole).log_likelihood, abs=0.01)
    with pytest.raises(ValueError, match="Row 0 of y"):
        model.observe(X[0], torch.nan)


def latent(x, y):
    return gm.LatentGP(x, y, our_kernel(), gpytorch.likelihoods.StudentTLikelihood().double(), 0.2)


def on_a_coarse_basis(x, y):
    return gm.RecursiveGP(our_kernel(), X, 0.2, 0.01).observe(x, y)


@pytest.mark.parametrize(
    ("build", "count", "tolerance"),
    [
        (partial(fixed, gm.LocalGP, size=30), 700, 0.02),
        (partial(fixed, gm.VecchiaGP, neighbours=12), 260, 0.02),
        (latent, 60, 2e-3),
        (on_a_coarse_basis, 200, 1e-7),
    ],
    ids=["LocalGP", "VecchiaGP", "LatentGP", "RecursiveGP"],
)
def test_contracts_where_a_family_is_approximate(build, count, tolerance, monkeypatch):
    monkeypatch.setattr(solver, "_DENSE_OBSERVATIONS", 0)
    gm.testing.check_model(build, *sphere_data(count), tolerance=tolerance)


def test_a_latent_model_draws_functions_of_one_latent_function_only():
    model = latent(X[:18], Y[:18])
    values, (mean, variance) = model.sample_paths(3000)(X), answer(model)
    assert ((values.mean(0) - mean).abs() < 0.1 * variance.sqrt()).all()
    assert ((values.var(0) / variance - 1).abs() < 0.25).all()
    likelihood = gpytorch.likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    classes = gm.LatentGP(X, torch.arange(24) % 3, our_kernel(), likelihood)
    assert classes.watch(X).mean.equal(classes(X).mean)
    with pytest.raises(TypeError, match=r"one for each class.*model\(x\).sample"):
        classes.sample_paths(2)


@pytest.mark.parametrize("name", ["MetricGP", "LocalGP", "VecchiaGP", "LatentGP", "RecursiveGP"])
def test_a_family_has_at_most_three_bases(name):
    bases = [kind for kind in getattr(gm, name).__mro__[1:] if kind.__module__.startswith("gpytorch_metric.")]
    assert len(bases) <= 3
