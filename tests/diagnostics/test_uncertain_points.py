import math

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric.diagnostics import input_noise, with_uncertain_points

from ..devices import strict_devices
from ..spaces.manifold_catalogue import MANIFOLDS
from .problems import SPHERE, matern, model_at, points_on


@pytest.mark.parametrize("space", [*MANIFOLDS, SPHERE.chordal], ids=repr)
def test_a_distance_has_slope_one(space):
    """The eikonal equation, in each space's own units. Stiefel's chord is no geodesic distance."""
    origin, x = points_on(space, 7).split((1, 6))
    model = gm.MetricGP(None, None, matern(space), mean=lambda z: 3 * space.distance(z, origin)).eval()
    found = input_noise(model, 0.5, x, space=space)
    if isinstance(space, gm.Stiefel):
        assert ((found > 0) & (found < 4.5)).all()
    elif space == SPHERE.chordal:
        assert_close(found, 4.5 * (1 - space.distance(x, origin).square() / 4))
    else:
        assert_close(found, torch.full_like(found, 4.5), rtol=1e-4, atol=0)


def test_it_is_the_variance_of_the_mean_at_shaken_points():
    earth = gm.Sphere(2, radius=6371.0)
    x, kernel = points_on(earth, 60), matern(earth)
    kernel.base_kernel.lengthscale = 5000.0
    model = gm.MetricGP(x, x[:, 0] * x[:, 1], kernel, noise=1e-3).eval()
    shaken = torch.nn.functional.normalize(x[:4] + 5 / 6371 * torch.randn(20_000, 4, 3).double(), dim=-1)
    with torch.no_grad():
        simulated = model(shaken.flatten(0, 1)).mean.view(-1, 4).var(0)
        assert_close(input_noise(model, 25.0)[:4], simulated, rtol=0.04, atol=0)


@pytest.mark.parametrize(("error", "most_before", "least_after"), [(0.02, 0.8, 0.93), (0.04, 0.6, 0.88)])
def test_the_correction_restores_the_intervals(error, most_before, least_after):
    """At 0.04, the second-order bias at the peaks, 9 * error^2 / 2, begins to show."""
    circle, coverages = gm.Circle(), []
    grid = torch.linspace(0, 2 * math.pi, 200).double()
    for _ in range(10):
        x = points_on(circle, 200)
        y = torch.sin(3 * (x[:, 0] + error * torch.randn(200))) + 0.02 * torch.randn(200)
        naive = gm.MetricGP(x, y, matern(circle), noise=0.02**2).eval()
        posteriors = [model(grid) for model in (naive, with_uncertain_points(naive, error**2))]
        coverages.append(
            [((p.mean - (3 * grid).sin()).abs() < 1.96 * p.stddev).double().mean() for p in posteriors]
        )
    before, after = torch.tensor(coverages).mean(0)
    assert before < most_before and after > least_after
    assert naive.likelihood.noise.item() == 0.02**2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_mode_of_autograd_changes_nothing(mode):
    x = points_on(SPHERE, 20)
    expected, model = input_noise(model_at(x), 0.01), model_at(x)
    with mode():
        model(x)
        assert_close(input_noise(model, 0.01), expected)
        corrected = with_uncertain_points(model, 0.01, iterations=2)
    assert_close(
        corrected.likelihood.noise, with_uncertain_points(model, 0.01, iterations=2).likelihood.noise
    )


def test_a_part_without_a_gradient_is_not_taken_for_flat():
    x, detached = points_on(SPHERE, 20), gm.ExtrinsicKernel(torch.detach, gm.Gaussian())
    for name, kernel, mean in (("mean", matern(), lambda z: z.detach()[:, 0]), ("kernel", detached, 0.0)):
        with pytest.raises(ValueError, match=f"{name} changes with the points"):
            input_noise(gm.MetricGP(x, x[:, 1], kernel, mean).eval(), 0.01, space=SPHERE)


def test_types_and_devices(device, dtype):
    model = model_at(points_on(SPHERE, 10).to(device, dtype))
    with strict_devices():
        noise = input_noise(model, 0.01)
    assert (noise.device, noise.dtype) == (device, dtype)
    assert with_uncertain_points(model, lambda x: x[:, 0].square()).likelihood.noise.dtype == dtype


def test_noise_that_came_with_observations_is_kept():
    x = points_on(SPHERE, 20)
    model = gm.MetricGP(x[:15], x[:15, 1], matern(), noise=0.01).observe(x[15:], x[15:, 1], noise=2.0)
    expected = x.new_tensor([0.01] * 15 + [2.0] * 5) + input_noise(model, 0.01)
    assert_close(with_uncertain_points(model, 0.01, iterations=1).likelihood.noise, expected)


@pytest.mark.parametrize("mean", [None, gm.Trend(["x"], offset="y")])
def test_the_new_model_reads_tables_by_name(mean):
    x = points_on(SPHERE, 20)
    table = pd.DataFrame(x.numpy(), columns=["x", "y", "z"])
    model = gm.MetricGP(table, x[:, 2], matern(), mean, noise=0.01).eval()
    assert_close(with_uncertain_points(model, 0.0)(table[["z", "x", "y"]]).mean, model(x).mean)


def test_refusals():
    with pytest.raises(ValueError, match="negative"):
        input_noise(model_at(points_on(SPHERE, 5)), -1.0)
    with pytest.raises(ValueError, match="holds no points"):
        input_noise(gm.MetricGP(None, None, matern()).eval(), 1.0)
    path = gm.Graph.from_edges([(0, 1), (1, 2)])
    with pytest.raises(NotImplementedError, match="manifold"):
        input_noise(gm.MetricGP([0, 1], [0.0, 1.0], matern(path)).eval(), 1.0)
