from functools import partial

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.solvers.neighbours import index as index_module
from gpytorch_metric.solvers.neighbours import pool as pool_module

from ..oracle import SPHERE, assert_close, sphere_data
from ..spaces.manifold_catalogue import MANIFOLDS
from ..spaces.metric_catalogue import METRICS, points_of
from .references import assert_most_correlated, dense, local_gp, with_lengthscale

nearest_gp = partial(gm.LocalGP, search="nearest")
SMALL_SPACES = [space for space in (*MANIFOLDS, *METRICS) if getattr(space, "size", 0) < 1000]


def space_kernel(lengthscale=0.3):
    return with_lengthscale(gm.GeodesicKernel(SPHERE, gm.Exponential(), active_dims=(0, 1, 2)), lengthscale)


def time_kernel(lengthscale=2.0):
    return with_lengthscale(gpytorch.kernels.MaternKernel(1.5, active_dims=(3,)), lengthscale)


class Wavy(gm.Profile):
    def __call__(self, r):
        return torch.sinc(r)


def anisotropic():
    kernel = gm.MetricKernel(gm.Euclidean(4), gm.Matern(1.5), ard_num_dims=4)
    return with_lengthscale(kernel, [0.1, 0.3, 1.0, 5.0])


KERNELS = {
    "product": lambda: ScaleKernel(space_kernel() * time_kernel()),
    "sum": lambda: ScaleKernel(space_kernel()) + time_kernel(),
    "two ranges": lambda: space_kernel(0.1) + space_kernel(1.0) + gpytorch.kernels.ConstantKernel(),
    "sum with a product": lambda: space_kernel() + space_kernel(0.1) * time_kernel(),
    "anisotropic": anisotropic,
    "stock": lambda: gpytorch.kernels.RQKernel(ard_num_dims=4),
    "intrinsic": lambda: gm.IntrinsicMaternKernel(SPHERE, 1.5, active_dims=(0, 1, 2)) * time_kernel(),
    "extrinsic": lambda: gm.ExtrinsicKernel(torch.nn.Linear(4, 2), gm.Matern(1.5)),
    "periodic": lambda: space_kernel() * gpytorch.kernels.PeriodicKernel(active_dims=(3,)),
    "own profile": lambda: gm.MetricKernel(gm.Euclidean(1), Wavy(), allow_indefinite=True, active_dims=(3,)),
}


def space_time(count):
    x, y = sphere_data(count)
    return torch.cat((x, 10 * torch.rand(count, 1, dtype=x.dtype)), -1), y


def assert_envelope_holds(model, queries):
    pool = model.pool()
    if pool.index:
        geometry = pool.index.geometry
        distances = geometry.distance(pool.index.located[:20], pool.index.located)
        x = model.train_inputs[0]
        assert (dense(model.covar_module, x[:20], x).abs() <= geometry.envelope(distances) + 1e-7).all()
    assert_most_correlated(model, queries)


@pytest.mark.parametrize("space", SMALL_SPACES, ids=repr)
def test_every_space(space):
    x = points_of(space, 130)
    kernel = gm.MetricKernel(space, gm.Exponential(), allow_indefinite=True)
    assert_envelope_holds(nearest_gp(x[5:], torch.zeros(125), kernel, size=4), x[:5])


@pytest.mark.parametrize(
    "space",
    [SPHERE, gm.Circle(24), gm.SpecialOrthogonal(3), gm.Hyperbolic(2), gm.Torus(2), METRICS[0]],
    ids=repr,
)
def test_intrinsic_kernels(space):
    x = points_of(space, 200)
    model = nearest_gp(x[5:], torch.zeros(195), gm.IntrinsicMaternKernel(space, 1.5), size=6)
    assert_envelope_holds(model, x[:5])
    assert (model(x[:5]).variance > 0).all()


@pytest.mark.parametrize("name", KERNELS)
def test_sums_and_products(name):
    x, y = space_time(3000)
    assert_envelope_holds(nearest_gp(x[40:], y[40:], KERNELS[name](), size=8), x[:40])


@pytest.mark.parametrize("kind", ["even", "uneven", "forecast"])
def test_sums_across_spaces_need_no_scan(kind, monkeypatch):
    (x, y), queries = space_time(20_000), space_time(30)[0]
    kernel = {
        "even": space_kernel() + time_kernel(0.2),
        "uneven": space_kernel() + ScaleKernel(time_kernel(0.2)),
        "forecast": space_kernel() + space_kernel(0.1) * time_kernel(0.5),
    }[kind]
    if kind == "uneven":
        kernel.kernels[1].outputscale = 0.02
    queries[:, 3] += 12 * (kind == "forecast")
    model = nearest_gp(x[:-50], y[:-50], kernel, size=8)
    monkeypatch.delattr(pool_module, "smallest")
    assert_most_correlated(model, queries)
    assert_most_correlated(model.observe(queries, y[:30]), queries)


def test_date_line_and_poles():
    x = SPHERE.from_latlon(lat=[0, 0, 0, 89.9, 89.9, 88.0], lon=[179.9, -179.8, 178, 0, 180, 90])
    queries = SPHERE.from_latlon(lat=[0.0, 89.95], lon=[-179.99, 170])
    assert local_gp(x, torch.zeros(6), size=2).designs(queries).indices.tolist() == [[0, 1], [4, 3]]


@pytest.mark.parametrize("make", [gm.ChordalKernel, gm.GeodesicKernel])
def test_a_quaternion_and_its_negative_are_one_point(make):
    space = gm.ProjectiveSpace(3)
    x, y = space.random(500, dtype=torch.float64), torch.randn(500)
    model = nearest_gp(x, y, make(space, gm.Exponential(), allow_indefinite=True), size=5)
    assert model.designs(-x[:20]).indices[:, 0].tolist() == list(range(20))
    assert_close(model(-x[:20]).mean, model(x[:20]).mean)


@pytest.mark.parametrize("search", ["nearest", "greedy", "max_distance", "features"])
def test_duplicates_are_each_used_once(search):
    x, y = sphere_data(4)
    model = local_gp(x.repeat(200, 1), y.repeat(200), size=10, search=search)
    rows = model.designs(x).indices
    assert (rows % 4 == torch.arange(4)[:, None]).all() and (rows.sort().values.diff() > 0).all()
    assert_close(model(x).variance, 1 / (1 / model.covar_module.outputscale + 10 / 0.01))


def test_the_index_follows_the_hyperparameters():
    x, y = space_time(1500)
    kernel = space_kernel() * time_kernel()
    model = nearest_gp(x[20:], y[20:], kernel, size=5)
    before = model.designs(x[:20]).indices
    kernel.kernels[1].lengthscale = 0.01
    assert_most_correlated(model, x[:20])
    assert not model.designs(x[:20]).indices.equal(before)


@pytest.mark.parametrize(
    ("space", "prunes"), [(gm.Hyperbolic(2), True), (gm.SPD(2), True), (gm.Euclidean(40), False)], ids=repr
)
def test_balls_find_the_closest_points_without_a_scan(space, prunes, device, monkeypatch):
    x = space.random(9000, dtype=torch.float64).to(device)
    x[100:200] = x[0]
    kernel = gm.MetricKernel(space, gm.Exponential(), allow_indefinite=True)
    model = nearest_gp(x[:8900], x[:8900, 1], kernel, size=12)
    scanned, scan = [], index_module.smallest
    monkeypatch.setattr(
        index_module, "smallest", lambda *given: scanned.append(len(given[1])) or scan(*given)
    )
    queries = torch.cat((x[:1], x[-99:]))
    for count in (8900, 8950):
        distances = space.pairwise(queries, x[:count])
        found = distances.gather(-1, model.designs(queries).indices)
        assert_close(found, distances.topk(12, largest=False).values)
        model.observe(x[count : count + 50], x[count : count + 50, 1])
    assert (sum(scanned) < 100) == prunes
