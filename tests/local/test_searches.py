import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.solvers.neighbours.max_distance import GainBound

from ..oracle import SPHERE, our_kernel, sphere_data
from ..spaces.metric_catalogue import manhattan
from .references import gains, greedy_design, local_gp, with_lengthscale
from .test_neighbours import KERNELS, space_kernel, space_time, time_kernel


def varying_noise(count):
    return 10 ** (-6 + 5 * torch.rand(count, dtype=torch.float64))


def assert_exhaustive(x, kernel, noise, queries, size, start=0):
    """Returns the share of the points that the pruned search examined."""
    model = gm.LocalGP(
        x, torch.zeros(len(x)), kernel, noise=noise, size=size, search="max_distance", start=start
    )
    pruned = model.designs(queries)
    model.search, model.candidates = "greedy", "all"
    assert pruned.indices.equal(model.designs(queries).indices)
    return pruned.examined.double().mean() / len(x)


def test_greedy_equals_dense_solves_and_the_design_module():
    (x, y), noise, queries = sphere_data(150), varying_noise(150), sphere_data(3)[0]
    model = local_gp(x, y, noise, size=8, search="greedy", candidates="all")
    designs = model.designs(queries).indices.tolist()
    assert designs == [greedy_design(model.covar_module, x, noise, query, 8) for query in queries]
    prior = gm.MetricGP(None, None, our_kernel(), noise=1.0).double().eval()
    assert (
        gm.design.by_variance_reduction(prior, x, 8, queries[0], noise=noise).indices.tolist() == designs[0]
    )


def test_greedy_among_the_nearest():
    (x, y), noise, query = sphere_data(300), varying_noise(300), sphere_data(1)[0][0]
    model = local_gp(x, y, noise, size=8, search="greedy", candidates=20)
    near = (x @ query).topk(20).indices
    found = model.designs(query)
    assert found.indices[0].equal(near[greedy_design(model.covar_module, x[near], noise[near], query, 8)])
    assert found.examined.tolist() == [20]


def test_a_design_can_start_from_the_nearest():
    (x, y), noise, query = sphere_data(300), varying_noise(300), sphere_data(1)[0][0]
    model = local_gp(x, y, noise, size=4, search="greedy", candidates="all", start=3)
    near = (x @ query).topk(3).indices.tolist()
    last = int(gains(model.covar_module, x, noise, query, near).argmax())
    assert model.designs(query).indices.tolist() == [[*near, last]]


SPACES = [
    (gm.Euclidean(2), gm.Gaussian(), 0.05),
    (gm.Euclidean(1), gm.Wendland(), 0.03),
    (SPHERE.chordal, gm.Matern(2.5), 0.05),
    (SPHERE, gm.Exponential(), 0.03),
    (gm.SpecialEuclidean(2).chordal, gm.Exponential(), 0.04),
    (gm.Torus(2), gm.Askey(), 0.2),
    (gm.Hyperbolic(2), gm.Exponential(), 0.02),
    (gm.MetricSpace(manhattan, gm.Validity.NEGATIVE_TYPE, width=2), gm.Exponential(), 0.01),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("space", "profile", "lengthscale"), SPACES, ids=repr)
def test_max_distance_is_exhaustive_search(space, profile, lengthscale, seed):
    torch.manual_seed(seed)
    x = (gm.Euclidean(2) if isinstance(space, gm.MetricSpace) else space).random(4012, dtype=torch.float64)
    kernel = ScaleKernel(with_lengthscale(gm.MetricKernel(space, profile), lengthscale * (1 + seed / 2)))
    kernel.double().outputscale = 3.0**seed
    assert (
        assert_exhaustive(x[12:], kernel, varying_noise(4000), x[:12], size=6 + 3 * seed, start=2 * seed)
        < 0.7
    )


@pytest.mark.parametrize("noise", [0.0, 1e-2])
def test_max_distance_breaks_the_ties_of_a_grid_alike(noise):
    x = torch.cartesian_prod(*[torch.arange(60, dtype=torch.float64)] * 2)
    kernel = with_lengthscale(gm.MetricKernel(gm.Euclidean(2), gm.Matern(2.5)), 1.0)
    assert assert_exhaustive(x, kernel, noise, x[::150] + 0.5, size=15) < 0.5


@pytest.mark.parametrize("name", KERNELS)
def test_max_distance_with_any_kernel(name):
    x = space_time(1000)[0]
    assert_exhaustive(x[5:], KERNELS[name](), varying_noise(995), x[:5], size=5, start=2)


def test_max_distance_prunes_a_product():
    x = space_time(6000)[0]
    assert assert_exhaustive(x[8:], space_kernel(0.03) * time_kernel(0.5), 0.01, x[:8], size=5) < 0.5


@pytest.mark.parametrize("lengthscale", [0.03, 0.1, 1.0])
def test_no_point_gains_more_than_the_bound(lengthscale):
    (x, y), noise, query = sphere_data(1000), varying_noise(1000), sphere_data(1)[0]
    model = local_gp(x, y, noise, lengthscale, size=10, search="max_distance")
    pool, design = model.pool(), model.designs(query).indices
    bound = GainBound(pool, pool.index, query.expand(1000, -1), design.expand(1000, -1), 0, noise.min())
    bounds = bound((x - query).norm(dim=-1, keepdim=True))
    for step in range(10):
        true = gains(model.covar_module, x, noise, query[0], design[0, :step].tolist())
        assert (true <= bounds[:, step] * (1 + 1e-9)).all()
        torch.testing.assert_close(bound.gains[0, step], true.max(), rtol=1e-6, atol=0)


def test_features_find_the_far_points_that_the_nearest_miss():
    x, queries = torch.rand(3000, 2, dtype=torch.float64), torch.rand(10, 2, dtype=torch.float64)
    kernel = with_lengthscale(gm.MetricKernel(gm.Euclidean(2), gm.Gaussian()), 0.3)
    # Only a few points are precise.
    noise = torch.where(torch.arange(3000) % 50 == 0, 1e-6, 1e-1)

    def variance(**settings):
        return gm.LocalGP(x, x[:, 0], kernel, noise=noise, size=12, **settings)(queries).variance

    features = variance(search="features")
    torch.testing.assert_close(features, variance(search="greedy", candidates="all"), rtol=1e-3, atol=0)
    assert (features / variance(search="greedy")).median() < 0.1


def test_features_fall_back_on_the_nearest_at_a_short_lengthscale():
    (x, y), queries = sphere_data(3000), sphere_data(10)[0]
    found, best = (
        local_gp(x, y, 0.01, 0.03, size=10, search=search)(queries).variance
        for search in ("features", "max_distance")
    )
    torch.testing.assert_close(found, best, rtol=1e-3, atol=0)
