"""Work that runs on the host, since its device has no float64 or would wait for its launches."""

import copy
import pickle
import threading
from contextlib import contextmanager

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpytorch_metric as gm
from gpytorch_metric.compute import host, sizes
from gpytorch_metric.solvers.neighbours.blocks import grouped_terms
from gpytorch_metric.solvers.neighbours.ordering import max_min_order

from .launches import counted_on_device
from .oracle import assert_close, sphere_data

CPU = torch.device("cpu")
SPHERE = gm.Sphere(2)
DEFAULT_HOST_ROWS = sizes.MOST_HOST_ROWS


class WithoutFloat64(TorchDispatchMode):
    """Refuses float64 off the CPU, as MPS does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs, result)):
            if isinstance(leaf, torch.Tensor) and not leaf.is_cpu and leaf.dtype == torch.float64:
                raise TypeError(f"This device has no float64, which {func} needs.")
        return result


@pytest.fixture
def card(device):
    if device == CPU:
        pytest.skip("the host is the reference")
    return device


@pytest.fixture
def same_without_float64(card, monkeypatch):
    """Checks that ``job(device)`` gives the tensors that it gives on the CPU, in float32 on the device."""
    monkeypatch.setattr(host, "_WITH_FLOAT64", frozenset({"cpu"}))

    @contextmanager
    def refusing():
        host.refuses_float64.cache_clear()
        try:
            with WithoutFloat64():
                yield
        finally:
            host.refuses_float64.cache_clear()

    def check(job, tolerance=1e-5):
        torch.manual_seed(0)
        expected = job(CPU)
        torch.manual_seed(0)
        with refusing():
            found = job(card)
        for ours, reference in zip(found, expected, strict=True):
            assert ours.device == card
            assert_close(ours.detach().cpu().double(), reference.detach().double(), tolerance)

    return check


def data(n, device):
    return (part.to(device) for part in sphere_data(n, dtype=torch.float32))


def kernel():
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))


def moments(prediction):
    return [prediction.mean, prediction.variance]


def trained(model, x, y, steps=3):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = -objective(model(x), y)
        loss.backward()
        optimizer.step()
    return [loss, *model.eval().parameters(), *(parameter.grad for parameter in model.parameters())]


FAMILIES = {
    "exact": lambda x, y: gm.MetricGP(x, y, kernel()),
    "trend": lambda x, y: gm.MetricGP(x, y, kernel(), gm.Trend(), noise=0.01),
    "known noise": lambda x, y: gm.MetricGP(x, y, kernel(), noise=gm.KnownNoise(0.01 + 0 * y)),
    "local": lambda x, y: gm.LocalGP(x, y, kernel(), size=20, search="nearest"),
    "vecchia": lambda x, y: gm.VecchiaGP(x, y, kernel()),
    "latent": lambda x, y: gm.LatentGP(x, y, kernel(), gpytorch.likelihoods.StudentTLikelihood()),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_without_float64_a_model_fits_observes_and_is_saved(family, same_without_float64):
    def job(device):
        x, y = data(40, device)
        noise = {"noise": 0.01 + 0 * y[30:35]} if family == "known noise" else {}
        model, test = FAMILIES[family](x[:30], y[:30]), x[35:].clone().requires_grad_()
        gm.fit(model, max_iterations=50)
        watch = model.watch(x[35:])
        fantasy = model.get_fantasy_model(x[30:35], y[30:35], **noise)
        prediction = model.observe(x[30:35], y[30:35], **noise).forget([0])(test)
        slope = torch.autograd.grad(prediction.mean.sum(), test)[0]
        loaded = FAMILIES[family](x[:5], y[:5]).load_checkpoint(model.checkpoint())
        return [
            *moments(prediction),
            *moments(watch),
            *moments(fantasy(test)),
            *moments(loaded(test)),
            model.response(test, **noise).quantile(0.9),
            model.leave_one_out().mean,
            slope,
            model.train_targets,
            *model.parameters(),
        ]

    same_without_float64(job)


def test_without_float64_a_prediction_is_a_distribution_like_any_other(same_without_float64):
    def job(device):
        x, y = data(30, device)
        model = gm.MetricGP(x[:25], y[:25], kernel()).eval()
        model.covar_module.base_kernel.lengthscale, model.likelihood.noise = 0.7, 0.02
        prediction = model(x[25:])
        assert isinstance(prediction, gpytorch.distributions.MultivariateNormal)
        assert prediction.sample(torch.Size([2])).shape == (2, 5)
        assert model.leave_one_out().rmse < 1
        return [
            prediction.covariance_matrix,
            prediction.lazy_covariance_matrix @ y[25:],
            prediction.rsample(base_samples=y[25:]),
            model.likelihood(prediction).log_prob(y[25:]),
            *prediction.confidence_region(),
            *moments(prediction[1:3] * 2 + 1),
            *moments(copy.deepcopy(model)(np.array([[0.0, 0.0, 1.0]]))),
            model.sample_paths(2, features=64)(x[25:]),
            SPHERE.pairwise(x, x),
        ]

    same_without_float64(job)


def test_without_float64_an_update_extends_the_factor(same_without_float64, monkeypatch):
    sides, factor = [], torch.linalg.cholesky_ex

    def job(device):
        x, y = data(40, device)
        model = gm.MetricGP(x[:39], y[:39], kernel()).eval()
        model(x[:2])
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "cholesky_ex", lambda a, **k: sides.append(len(a)) or factor(a, **k))
            return moments(model.observe(x[39:], y[39:])(x[:2]))

    same_without_float64(job)
    assert max(sides, default=1) == 1


@pytest.mark.parametrize("base", [gm.ExactGP, gpytorch.models.ExactGP, None], ids=["ours", "stock", "ready"])
def test_without_float64_a_user_trains_with_adam(base, same_without_float64):
    class Model(base or object):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def job(device):
        x, y = data(30, device)
        model = Model(x[:25], y[:25]).to(device) if base else gm.MetricGP(x[:25], y[:25], kernel())
        results = [each.clone() for each in trained(model, x[:25], y[:25])]
        results += moments(model.likelihood(model(x[25:])))
        results += moments(model.get_fantasy_model(x[25:28], y[25:28])(x[28:]))
        gm.fit(model)
        return results + moments(model(x[25:]))

    same_without_float64(job, 1e-3)


def test_without_float64_learned_inducing_points_stay_on_their_manifold(same_without_float64):
    class Model(gpytorch.models.ApproximateGP):
        def __init__(self, points):
            weights = gpytorch.variational.DeltaVariationalDistribution(len(points), mean_init_std=0.0)
            super().__init__(gpytorch.variational.VariationalStrategy(self, points, weights))
            self.covar_module = kernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.covar_module(x))

    def job(device):
        x, _ = data(12, device)
        model = Model(x[:4].cpu()).to(device)
        with gpytorch.settings.linalg_dtypes(torch.float32):
            model(x[4:])
            model.variational_strategy.inducing_points.data *= 1.5
            return [model(x[4:]).variance, model.variational_strategy.inducing_points]

    same_without_float64(job, 1e-4)


def test_without_float64_the_other_models_work(same_without_float64):
    def job(device):
        x, y = data(24, device)
        recursive = gm.RecursiveGP(kernel(), x[:12], noise=0.01).observe(x[:20], y[:20])
        valued = gm.ManifoldValuedGP(x[:20], x[:20].flip(-1), kernel(), SPHERE).observe(x[20], x[20].flip(-1))
        slopes = gm.MetricGP(x[:20], y[:20], kernel()).observe(gm.Average(x[20:]), y[20:].mean())
        return [
            *moments(recursive(x[20:])),
            valued(x[21:]).mean,
            *moments(slopes(gm.Gradient(x[20:]))),
            *moments(gm.FullyBayesian(gm.MetricGP(x[:10], y[:10], kernel()), draws=2)(x[20:])),
        ]

    same_without_float64(job)


def test_without_float64_kernels_of_fields_and_symmetries_work(same_without_float64):
    def job(device):
        x, _ = data(6, device)
        kernels = gm.VectorFieldKernel(SPHERE), gm.InvariantKernel(kernel(), -torch.eye(3).to(device))
        return [each.to(device)(x).to_dense() for each in kernels]

    same_without_float64(job)


def test_without_float64_diagnostics_work(same_without_float64):
    def job(device):
        x, y = data(20, device)
        model, checks = gm.MetricGP(x, y, kernel()).eval(), gm.diagnostics
        numbers = checks.posterior_mean_norm(model), len(str(checks.check_assumptions(model)))
        return [
            x.new_tensor(numbers),
            checks.dudley_metric(model, x),
            checks.credible_band(model, x).upper,
            checks.pointwise_bound(model, x, 1.0).upper,
            checks.with_uncertain_points(model, 0.001, iterations=1)(x).variance,
        ]

    same_without_float64(job)


def test_without_float64_a_refused_call_changes_nothing(same_without_float64):
    def job(device):
        x, y = data(20, device)
        given = kernel()
        with pytest.raises(ValueError, match=r"norm|length|sphere"):
            gm.MetricGP(2 * x, y, given)
        assert given.raw_outputscale.is_cpu
        model = gm.MetricGP(x, y, given).eval()
        with pytest.raises(ValueError, match=r"norm|length|sphere"):
            model.observe(2 * x, y)
        return [*moments(model(x)), *model.train_inputs, given.raw_outputscale]

    same_without_float64(job)


def test_without_float64_one_thread_observes_while_another_fits(same_without_float64):
    def job(device):
        x, y = data(20, device)
        waiting, others = threading.Event(), []

        def observe():
            waiting.set()
            model.observe(x[19:], y[19:])

        def mean(points):
            if others and others[0].ident is None:
                others[0].start()
                waiting.wait()
            return 0 * points[..., 0]

        model = gm.MetricGP(x[:19], y[:19], kernel(), mean)
        others.append(threading.Thread(target=observe, daemon=True))
        gm.fit(model)
        others[0].join(60)
        return [model.train_targets, *moments(model(x))]

    same_without_float64(job)


def tracked(device, dtype=torch.float32):
    angles = torch.linspace(0, 6.2, 30, dtype=dtype)
    ring = torch.stack((angles.cos(), angles.sin()), -1).to(device)
    one, many = gm.tracking.ContourTracker(0.01, history=True), gm.tracking.MultiTracker(0.01)
    sensor = gm.tracking.Sensor(ring[0] * 20, velocity=0 * ring[0])
    for time in range(5):
        one.step(ring + 0.1 * time, noise=0.01 + 0 * ring[:, 0])
        many.step(ring + 0.1 * time, sensor=sensor)
    (estimate,) = many.tracks.values()
    return [
        *(one.position, one.outline(8), one.log_likelihood, one.weights, one.contains(ring / 2)),
        *(one.smooth()[1].velocity, one.mesh(5)[1], one.assign(ring), one.score([ring, ring])),
        *(estimate.centroid, estimate.existence, many.labels),
        pickle.loads(pickle.dumps(one)).to(device).predict(1.0).position,
    ]


def test_without_float64_trackers_work(same_without_float64):
    same_without_float64(tracked)


def test_trackers_and_sensors_give_their_results_on_the_device(card):
    for ours, reference in zip(tracked(card, torch.float64), tracked(CPU, torch.float64), strict=True):
        assert ours.device == card
        assert ours.cpu().equal(reference)


def test_a_tracker_of_a_few_objects_steps_on_the_host(card):
    scan = torch.nn.functional.normalize(torch.randn(30, 2, dtype=torch.float64), dim=-1)
    ours, reference = (gm.tracking.ContourTracker(0.01).step(scan.to(each)) for each in (card, CPU))
    moved = (scan + 0.1).to(card)
    with counted_on_device() as counts:
        position = ours.step(moved).position
    assert counts.launches + counts.copies <= 3
    assert position.device == card
    assert position.cpu().equal(reference.step(scan + 0.1).position)


def test_a_large_batch_of_objects_steps_on_the_device(card):
    count = sizes.MOST_HOST_OBJECTS + 1
    scans = torch.nn.functional.normalize(torch.randn(count, 12, 2, dtype=torch.float64), dim=-1)
    ours, reference = (gm.tracking.ContourTracker(0.01, objects=count, basis=8) for _ in range(2))
    with counted_on_device() as counts:
        ours.step(scans.to(card)).step(scans.to(card) + 0.1)
    assert counts.launches > 100
    assert_close(ours.position.cpu(), reference.step(scans).step(scans + 0.1).position, 1e-6)


@pytest.mark.parametrize("family", ["exact", "trend", "vecchia"])
def test_a_small_fit_runs_on_the_host(family, card, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_HOST_ROWS", DEFAULT_HOST_ROWS)
    x, y = sphere_data(60)
    ours, reference = (FAMILIES[family](x.to(each), y.to(each)).eval() for each in (card, CPU))
    before, points = list(ours.parameters()), ours.train_inputs[0]
    ours(points).mean.sum()
    with counted_on_device() as counts:
        result = gm.fit(ours)
    assert counts.launches + counts.copies < 60
    assert result.log_likelihood == gm.fit(reference).log_likelihood
    assert ours.train_inputs[0] is points
    assert all(a is b and a.device == card for a, b in zip(before, ours.parameters(), strict=True))
    assert_close(ours(points).variance.cpu(), reference(x).variance, 1e-9)


def test_a_small_fit_stays_where_a_function_of_the_user_is(card, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_HOST_ROWS", DEFAULT_HOST_ROWS)
    x, y = sphere_data(40)

    def likelihood(device):
        slopes = x.new_ones(3).to(device)
        model = gm.MetricGP(x.to(device), y.to(device), kernel(), lambda points: points @ slopes)
        return gm.fit(model).log_likelihood

    assert likelihood(card) == pytest.approx(likelihood(CPU), abs=1e-6)


def test_the_estimators_stay_on_the_device_of_their_kernel(device):
    x, y = (part.numpy() for part in sphere_data(20))
    ours, reference = (gm.sklearn.GPRegressor(kernel().to(each), optimize=False) for each in (device, CPU))
    for regressor in (ours, reference):
        regressor.fit(x, y)
    assert ours.kernel_.raw_outputscale.device == ours.model_.train_targets.device == device
    for read in (lambda r: r.predict(x), lambda r: r.predict(x, True)[1], lambda r: r.sample_y(x[:4], 2)):
        np.testing.assert_allclose(read(ours), read(reference), atol=1e-8)
    ours, reference = (gm.sklearn.GPClassifier(kernel().to(each)).fit(x, y > 0) for each in (device, CPU))
    assert ours.kernel_.raw_outputscale.device == device
    np.testing.assert_allclose(ours.predict_proba(x), reference.predict_proba(x), atol=1e-3)


def test_neighbours_are_ordered_and_searched_in_a_few_copies(card):
    x, y = sphere_data(1500)

    def levels(device):
        pool = gm.VecchiaGP(x.to(device), y.to(device), kernel()).pool()
        with counted_on_device() as counts:
            found = grouped_terms(pool, max_min_order(pool)[0], 10)
        return [level.rows for level in found], counts

    (expected, _), (found, counts) = map(levels, (CPU, card))
    assert counts.reads + counts.copies <= 8
    assert all(a.device == card and a.cpu().equal(b) for a, b in zip(found, expected, strict=True))
