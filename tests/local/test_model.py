import copy
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.compute import progress
from gpytorch_metric.solvers.neighbours.searches import SEARCHES

from ..devices import strict_devices
from ..memory import PeakMemory
from ..oracle import SPHERE, assert_close, dense_posterior, gram, noise_of, our_kernel, sphere_data
from .references import local_gp


def noise_function(x):
    return 0.01 + 0.1 * x[..., 0] ** 2


def assert_exact_on_designs(model, queries, tolerance=1e-9):
    (x,), y, found = model.train_inputs, model.train_targets, model(queries)
    for place, rows in enumerate(model.designs(queries).indices):
        mean, variance = dense_posterior(
            model, queries[place, None], x[rows], y[rows], noise_of(model, x)[rows]
        )
        assert_close(found.mean[place], mean[0], tolerance)
        assert_close(found.variance[place], variance[0, 0], tolerance)


@pytest.mark.parametrize("search", [name for name in SEARCHES if name != "multiscale"])
@pytest.mark.parametrize("kind", ["learned", "fixed", "per point", "function"])
def test_a_prediction_is_the_exact_gp_on_its_design(search, kind, device, dtype):
    x, y = sphere_data(405, dtype=dtype, device=device)
    noise = {"learned": None, "fixed": 0.01, "per point": noise_function(x[5:]), "function": noise_function}
    model = local_gp(x[5:], y[5:], noise[kind], size=9, search=search, mean=lambda x: x[..., 2])
    assert_exact_on_designs(model, x[:5], 1e-9 if dtype == torch.float64 else 1e-5)
    found = model(x[:5])
    assert (found.mean.dtype, found.variance.dtype, found.mean.device) == (dtype, dtype, device)


@pytest.mark.parametrize("search", SEARCHES)
def test_a_size_above_n_is_the_exact_gp(search):
    (x, y), queries = sphere_data(40), sphere_data(7)[0]
    found = local_gp(x, y, size=100, search=search)(queries)
    exact = gm.MetricGP(x, y, our_kernel(), noise=0.01).eval()(queries)
    assert_close(found.mean, exact.mean)
    assert_close(found.variance, exact.variance)


@pytest.mark.parametrize("search", SEARCHES)
def test_new_tensors_take_the_device_of_the_data(search):
    x, y = sphere_data(600)
    model = local_gp(x, y, None, 0.05, size=5, search=search, local_lengthscale=search == "nearest")
    with strict_devices():
        assert model.observe(x[:3], y[:3])(x[:4]).mean.device == x.device


def test_nothing_joint_is_made_up():
    x, y = sphere_data(50)
    model = local_gp(x, y, size=5)
    for prediction in (model(x[:3]), model.likelihood(model(x[:3])), model(x)[:3], model(x[:3]) + 1.0):
        for joint in (
            lambda p: p.covariance_matrix,
            lambda p: p.sample(),
            lambda p: p.rsample(torch.Size([2])),
            lambda p: p.sample(base_samples=y[:3]),
            lambda p: p.log_prob(y[:3]),
            lambda p: p.entropy(),
            lambda p: p.lazy_covariance_matrix @ y[:3],
        ):
            with pytest.raises(NotImplementedError, match="no covariance between points"):
                joint(prediction)
    assert model(x[:3]).marginals().log_prob(y[:3]).shape == (3,)
    assert_close(model(x[0]).covariance_matrix, model(x[0]).variance)


def test_the_likelihood_adds_noise_in_any_units():
    x, y = sphere_data(50)
    model = local_gp(x, 1e-9 * y, lambda x: 1e-18 * noise_function(x), size=5)
    model.covar_module.outputscale = torch.tensor(1e-18, dtype=torch.float64)
    latent = model(x[:4])
    assert_close(1e18 * (model.likelihood(latent).variance - latent.variance), noise_function(x[:4]))
    model = local_gp(x, y, noise_function(x), size=5)
    assert_close(model.likelihood(model(x), noise=0.5).variance, model(x).variance + 0.5)
    with pytest.raises(ValueError, match="noise="):
        model.likelihood(model(x))


def test_shapes_arrays_and_frames():
    x, y = sphere_data(60)
    model, expected = local_gp(pd.DataFrame(x.numpy()), pd.Series(y.numpy()), size=5), local_gp(x, y, size=5)
    assert_close(model(x[:6].numpy().reshape(2, 3, 3)).mean, expected(x[:6]).mean.view(2, 3))
    assert model.designs(x[:6].view(2, 3, 3)).indices.shape == (2, 3, 5)
    assert model(x[:0]).variance.shape == (0,)
    assert model(x[0].tolist()).confidence_region()[0].shape == (1,)


def test_gradients_reach_the_queries():
    x, y = sphere_data(100)
    model, queries = local_gp(x[3:], y[3:], size=8), x[:3].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda q: (model(q).mean, model(q).variance), queries)


@pytest.mark.parametrize("local_lengthscale", [False, True])
def test_no_partial_gradient_reaches_the_hyperparameters(local_lengthscale):
    x, y = sphere_data(100)
    model = local_gp(x, y, None, size=8, mean=gpytorch.means.LinearMean(3))
    model.local_lengthscale, queries = local_lengthscale, x[:3].clone().requires_grad_()
    model(queries).confidence_region()[1].sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.autograd.gradcheck(lambda q: model(q).mean, queries, fast_mode=True)


def test_a_mean_function_sees_the_queries_in_chunks():
    rows = []
    model = local_gp(*sphere_data(2), mean=lambda x: rows.append(len(x)) or x[..., 0])
    queries = sphere_data(50_000)[0]
    assert_close(model(queries).mean[-3:], model(queries[-3:]).mean)
    assert max(rows) < 50_000


@pytest.mark.parametrize("search", ["multiscale", "nearest", "max_distance"])
def test_observing_equals_building_afresh(search):
    (x, y), queries = sphere_data(900), sphere_data(20)[0]
    noise, settings = noise_function(x), {"lengthscale": 0.05, "size": 6, "search": search}
    model, start = local_gp(x[:3], y[:3], noise[:3], **settings), 3
    for stop in (4, 40, 700, 701, 703, 720, 721, 721, 900):
        model.observe(x[start:stop], y[start:stop], noise[start:stop])
        fresh, start = local_gp(x[:stop], y[:stop], noise[:stop], **settings), stop
        assert model.designs(queries).indices.equal(fresh.designs(queries).indices)
        assert_close(model(queries).mean, fresh(queries).mean)


def test_observing_indexes_only_recent_points(monkeypatch):
    from scipy import spatial

    x, y = sphere_data(2050)
    model, sizes, tree = local_gp(x[:2000], y[:2000], size=5, search="nearest"), [], spatial.KDTree
    model(x[0])
    monkeypatch.setattr(
        spatial, "KDTree", lambda rows, **named: sizes.append(len(rows)) or tree(rows, **named)
    )
    for row in range(2000, 2050):
        model.covar_module.base_kernel.lengthscale = row / 4000
        assert model.observe(x[row], y[row]).designs(x[row]).indices[0, 0] == row
    assert len(sizes) == 50 and max(sizes) <= 50


def test_no_change_leaves_a_stale_answer():
    (x, y), queries = sphere_data(200), sphere_data(3)[0]
    model = local_gp(x, y, None, size=6)
    for change in (
        lambda: model.covar_module.base_kernel.raw_lengthscale.data.add_(1),
        lambda: model.train_inputs[0][100:].neg_(),
        lambda: model.train_targets.mul_(2),
        lambda: model.load_state_dict(local_gp(x, y, None, 0.1).state_dict()),
        lambda: model.float().double(),
    ):
        model(queries)
        change()
        assert_exact_on_designs(model, queries)


def test_copies_are_independent():
    x, y = sphere_data(100)
    model = local_gp(x[:50], y[:50], size=5).observe(x[50], y[50])
    expected = pickle.loads(pickle.dumps(model(x)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(x).mean, expected.mean)
        assert len(twin.observe(x[60], y[60]).train_targets) == 52
    assert_close(model(x).variance, expected.variance)


def test_going_back_to_earlier_data_overwrites_nothing():
    x, y = sphere_data(60)
    model = local_gp(x[:50], y[:50], size=5).observe(x[50], y[50])
    twin = copy.copy(model)
    model.observe(x[51], y[51])
    twin.observe(x[52], y[52])
    for own, rows in ((model, list(range(52))), (twin, [*range(51), 52])):
        assert own.train_inputs[0].equal(x[rows]) and own.train_targets.equal(y[rows])
        assert_exact_on_designs(own, x[51:53])


def test_a_prediction_can_be_scaled_and_shifted():
    x, y = sphere_data(50)
    found = local_gp(x, y, size=5)(x[:6].view(2, 3, 3))
    for changed, mean, variance in (
        (found * -3 + 1.0, 1 - 3 * found.mean, 9 * found.variance),
        (found / 2, found.mean / 2, found.variance / 4),
    ):
        assert_close(changed.mean, mean)
        assert_close(changed.variance, variance)
        with pytest.raises(NotImplementedError, match="no covariance between points"):
            changed.sample()


def test_a_sum_of_predictions_is_not_taken_for_independent():
    x, y = sphere_data(50)
    found = local_gp(x, y, size=5)(x[:3])
    for first, second in ((found, found), (found[:1], found[1:2])):
        with pytest.raises(NotImplementedError, match="no covariance between points"):
            first + second


def test_prior_mode_gives_the_prior():
    x, y = sphere_data(50)
    model = local_gp(x, y, noise_function, size=5)
    with gpytorch.settings.prior_mode():
        found = model.likelihood(model(x[:4]))
    prior = gram(x[:4], x[:4], torch.tensor(0.5), model.covar_module.outputscale)
    assert_close(found.covariance_matrix, prior + noise_function(x[:4]).diag())


def test_a_prediction_outlives_the_memory_of_its_queries():
    x, y = sphere_data(50)
    model, queries = local_gp(x, y, noise_function, size=5), x[:4].clone()
    latent = model(queries)
    queries.copy_(x[4:8])
    assert_close(model.likelihood(latent).variance - latent.variance, noise_function(x[:4]))


def test_a_noise_function_sees_the_points_in_chunks():
    def counted(x):
        rows.append(len(x))
        return noise_function(x)

    (x, y), rows = sphere_data(50_000), []
    model = local_gp(x, y, counted, size=2)
    model.observe(x[0], y[0])(x[1])
    assert max(rows) < 50_000


def test_memory_does_not_grow_with_the_queries():
    model, peaks = local_gp(*sphere_data(500), size=20), []
    for count in (14_000, 42_000):
        queries = sphere_data(count)[0]
        with PeakMemory() as memory:
            model(queries)
        peaks.append(memory.peak)
    assert peaks[1] - peaks[0] <= 28_000 * 8 * 5


def test_progress(capsys, monkeypatch):
    x, y = sphere_data(20)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    local_gp(x, y, size=10, progress=False)(x)
    assert not capsys.readouterr().err
    local_gp(x, y, size=10)(x)
    assert "Predicting" in capsys.readouterr().err


def test_local_lengthscales_maximise_each_designs_likelihood():
    x = sphere_data(1500)[0]
    y = torch.sin(torch.where(x[:, 2] > 0, 15, 2) * x[:, 0])
    queries = SPHERE.from_latlon(lat=[60.0, -60.0], lon=[20.0, 20.0])
    model = local_gp(x, y, 1e-4, size=30, mean=0.0, local_lengthscale=True)
    designs, found, scale = model.designs(queries), model(queries), model.covar_module.outputscale.detach()
    trials = 0.5 * 2 ** (torch.arange(-32, 33, dtype=torch.float64) / 8)
    for place, (rows, _, factor) in enumerate(zip(*designs, strict=True)):
        grams = gram(x[rows], x[rows], trials[:, None, None], scale) + 1e-4 * torch.eye(30)
        best = trials[torch.distributions.MultivariateNormal(0 * y[rows], grams).log_prob(y[rows]).argmax()]
        assert_close(0.5 * factor, best)
        exact = gm.MetricGP(x[rows], y[rows], our_kernel(best), 0.0, 1e-4).eval()(queries[place])
        assert_close(found.mean[place], exact.mean[0])
    assert designs.lengthscale_factors[1] > 5 * designs.lengthscale_factors[0]


def spoiled(values, row, value):
    return values.index_fill(0, torch.tensor(row), value)


X, Y = sphere_data(12)


@pytest.mark.parametrize(
    "use",
    [
        lambda make: make(spoiled(X, 3, np.nan), Y),
        lambda make: make(spoiled(X, 3, 1.0), Y),
        lambda make: make(X[:, :2], Y),
        lambda make: make(X, spoiled(Y, 4, np.inf)),
        lambda make: make(X, Y[:-1]),
        lambda make: make(X, Y, noise=-1.0),
        lambda make: make(X, Y, noise=spoiled(Y.abs(), 2, -1)),
        lambda make: make(X, Y, noise=lambda x: x),
        lambda make: make(X, Y, mean=Y),
        lambda make: make(X, Y)(X[:, :2]),
        lambda make: make(X, Y)(spoiled(X, 5, np.nan)),
        lambda make: make(X, Y).observe(spoiled(X, 5, 1.0), Y),
        lambda make: make(X, Y).observe(X, Y, noise=-0.1),
        lambda make: make(X, Y, noise=Y.abs()).observe(X, Y),
        lambda make: make(X[[0, 1, 1]], Y[:3], noise=0.0)(X).mean,
    ],
)
def test_bad_input_gets_the_exact_models_error(use):
    errors = []
    for kind in (gm.MetricGP, gm.LocalGP):
        with pytest.raises((ValueError, gm.FactorizationError)) as caught:
            use(lambda x, y, kind=kind, **named: kind(x, y, our_kernel(), **named).eval())
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_a_bad_query_is_named_among_all():
    with pytest.raises(ValueError, match="Row 29999 of"):
        local_gp(X, Y)(spoiled(sphere_data(30_000)[0], 29_999, 1.0))


def test_refused_points_leave_the_kernel_as_it_was():
    kernel = our_kernel().double()
    with pytest.raises(ValueError, match="Row 2"):
        gm.LocalGP(spoiled(X, 2, 1.0).float(), Y.float(), kernel)
    assert kernel.outputscale.dtype == torch.float64 and kernel.training


def test_a_seed_may_come_from_numpy():
    x, y = sphere_data(300)
    models = [local_gp(x, y, size=5, search="features", fit_terms=20, seed=seed) for seed in (3, np.int64(3))]
    assert gm.fit(models[0]) == gm.fit(models[1])
    assert models[0](X).mean.equal(models[1](X).mean)


def test_a_refused_observation_changes_nothing():
    model = local_gp(X, Y, Y.abs(), size=4)
    before = model(X).mean
    with pytest.raises(ValueError, match="Row 2"):
        model.observe(spoiled(X, 2, 1.0), Y, noise=0.1)
    assert model(X).mean.equal(before) and len(model.likelihood.noise) == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 0}, "size must be"),
        ({"size": 2.5}, "size must be"),
        ({"search": "alc"}, "search must be one of"),
        ({"candidates": 100}, "takes no candidates"),
        ({"search": "greedy", "candidates": 10}, "at least 120"),
        ({"fit_terms": 0}, "fit_terms"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        local_gp(X, Y, **settings)


def test_batches_are_refused():
    with pytest.raises(ValueError, match="no batch"):
        local_gp(*sphere_data(2, 10))
    with pytest.raises(TypeError, match="without batches"):
        gm.LocalGP(X, Y, ScaleKernel(our_kernel(), batch_shape=torch.Size([2])))
