"""Regions, sequential choices, Thompson sampling and devices. Run apart, as cases.py is."""

import math

import botorch
import geoopt
import pytest
import torch
from botorch.acquisition import PosteriorMean, UpperConfidenceBound, qLogExpectedImprovement
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.botorch import optimize_acqf

from ..oracle import SPHERE, assert_close, our_kernel, sphere_data

QUICK = {"raw_samples": 64, "num_restarts": 3, "steps": 30}
LINE = gm.Euclidean(1)


def fitted(x, y, kernel):
    model = gm.botorch.SingleTaskGP(x, y, covar_module=ScaleKernel(kernel))
    gm.fit(model, progress=False)
    return model


def place_and_time():
    return gm.ChordalKernel(SPHERE, gm.Matern(2.5), active_dims=[0, 1, 2]) * gm.ChordalKernel(
        LINE, gm.Matern(2.5), active_dims=[3]
    )


@pytest.fixture(scope="module")
def rising():
    """Highest at the north pole, and at the end of the time, which is in thousands."""
    torch.manual_seed(0)
    x = torch.cat((SPHERE.random(60, dtype=torch.float64), 1000 * torch.rand(60, 1, dtype=torch.float64)), -1)
    return PosteriorMean(fitted(x, x[:, 2] + x[:, 3] / 1000, place_and_time()))


@pytest.mark.parametrize(
    ("space", "bounds"),
    [
        ([SPHERE, LINE], [[200.0], [700.0]]),
        (SPHERE, [[-1, -1, -1, 200], [1, 1, 1, 700]]),
        (geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Euclidean(1), 1)), (200, 700)),
    ],
    ids=["list", "all columns", "geoopt"],
)
def test_sphere_times_interval(space, bounds, rising):
    (point,), _ = optimize_acqf(rising, space, bounds=bounds, **QUICK)
    assert point[3] == 700 and point[2] > 0.995 and point[:3].norm().item() == pytest.approx(1)


def test_bounds_cut_a_manifold_and_fix_a_column(rising):
    bounds = [[-math.inf, 0.6, -math.inf, 300], [math.inf, math.inf, math.inf, 300]]
    (point,), _ = optimize_acqf(rising, [SPHERE, LINE], bounds=bounds, **QUICK)
    assert point[1] >= 0.6 and point[2] > 0.79 and point[3] == 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": SPHERE}, "4 columns.*pass a list"),
        ({"bounds": [[0, 0], [1, 1]]}, "all 4 columns or for the 1 Euclidean"),
        ({"bounds": [[1], [0]]}, "at most its upper"),
        ({"bounds": [[math.nan], [0]]}, "at most its upper"),
        ({"bounds": [[2, -1, -1, 0], [3, 1, 1, 1]]}, "No point was found"),
        ({"radius": 0}, "above 0"),
    ],
)
def test_a_wrong_region_is_refused(options, message, rising):
    with pytest.raises(ValueError, match=message):
        optimize_acqf(rising, **{"space": [SPHERE, LINE], **options}, **QUICK)


@pytest.mark.parametrize(
    "space", [gm.Hyperbolic(3), gm.SPD(2), gm.BuresWassersteinSPD(2), gm.SpecialEuclidean(2)], ids=repr
)
def test_exploration_stays_near_the_data(space):
    torch.manual_seed(4)
    x = space.random(9, dtype=torch.float64)
    model = fitted(
        x[1:], (-space.distance(x[1:], x[0]).square() / 2).exp(), gm.ChordalKernel(space, gm.Matern(2.5))
    )
    diameter = space.pairwise(x, x).max()
    for _ in range(4):
        point, value = optimize_acqf(UpperConfidenceBound(model, 100.0), space, **QUICK)
        assert value.isfinite() and space.pairwise(point, x).min() < 1.5 * diameter
        model.observe(point, (-space.distance(point, x[0]).square() / 2).exp())


def test_the_ascent_stops_when_it_has_arrived():
    x = SPHERE.random(20, dtype=torch.float64)
    acquisition, calls = PosteriorMean(fitted(x, x[:, 2], gm.ChordalKernel(SPHERE, gm.Matern(2.5)))), []
    acquisition.register_forward_hook(lambda *_: calls.append(1))
    point, _ = optimize_acqf(acquisition, SPHERE)
    assert len(calls) < 20
    (slope,) = torch.autograd.grad(acquisition(point.requires_grad_()).sum(), point)
    assert slope.norm() < 1e-3


def test_a_maximum_at_a_corner_of_the_simplex_is_reached():
    simplex = gm.Simplex(3)
    x = simplex.random(20, dtype=torch.float64)
    y = x[:, 1] - x[:, 0].sqrt() - x[:, 2].sqrt()
    acquisition = PosteriorMean(fitted(x, y, gm.ChordalKernel(simplex, gm.Matern(2.5))))
    assert optimize_acqf(acquisition, simplex)[0].tolist() == [[0.0, 1.0, 0.0]]


def test_the_ball_follows_the_data_and_takes_a_radius():
    x = 1e6 + torch.linspace(0, 1, 11, dtype=torch.float64)[:, None]
    acquisition = PosteriorMean(fitted(x, x[:, 0] - 1e6, gm.ChordalKernel(LINE, gm.Matern(2.5))))
    for options, expected in (({}, 1.0), ({"radius": 0.2}, 0.7), ({"candidates": x[-1:] + 0.25}, 1.25)):
        assert optimize_acqf(acquisition, LINE, **options, **QUICK)[0].item() - 1e6 == pytest.approx(
            expected, 1e-2
        )
    assert optimize_acqf(acquisition, LINE, radius=math.inf, **QUICK)[0] > 1e6 + 1.05


@pytest.mark.parametrize("space", [gm.Circle(), gm.Circle().chordal], ids=repr)
def test_a_circle_is_searched_all_round_under_either_metric(space):
    x = torch.linspace(0.9, 1.1, 5, dtype=torch.float64)[:, None]
    model = gm.botorch.SingleTaskGP(x, x[:, 0] * 0, covar_module=gm.ChordalKernel(space, gm.Matern(2.5)))
    model.covar_module.lengthscale = 2.0
    found = optimize_acqf(UpperConfidenceBound(model, 4.0), space, **QUICK)[0]
    assert found.item() % (2 * math.pi) == pytest.approx(1 + math.pi, abs=0.05)


def test_one_observation_is_enough():
    space = gm.Hyperbolic(2)
    x = space.random(1, dtype=torch.float64)
    model = gm.botorch.SingleTaskGP(x, x[:, 0], covar_module=gm.ChordalKernel(space, gm.Matern(2.5)))
    assert 0.5 < space.distance(optimize_acqf(UpperConfidenceBound(model, 4.0), space, **QUICK)[0], x) < 3


def test_points_one_by_one(device):
    x, y = sphere_data(12, device=device)
    model = gm.botorch.SingleTaskGP(x, y, covar_module=our_kernel())
    acquisition = qLogExpectedImprovement(model, y.max(), X_pending=x[:1])
    points, values = optimize_acqf(acquisition, SPHERE, 3, sequential=True, **QUICK | {"steps": 8})
    assert points.device == device and acquisition.X_pending.equal(x[:1])
    assert torch.pdist(points.cpu()).min() > 0.05 and (values.diff() > 0).all()
    assert_close(values[-1], acquisition(points)[0], 0.05)


@pytest.mark.parametrize("space", [gm.SpecialUnitary(3), gm.SpecialOrthogonal(4)], ids=repr)
def test_the_optimiser_climbs_on_a_group(space):
    x = space.random(41, dtype=torch.float64)
    model = fitted(x[1:], -space.chordal.distance(x[1:], x[0]).square(), gm.IntrinsicMaternKernel(space))
    point, value = optimize_acqf(PosteriorMean(model), space, **QUICK)
    assert value >= model.posterior(x[:1]).mean and space.distance(point, x[0]) < 1


KERNELS = {
    "chordal": our_kernel,
    "active columns": lambda: ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(2.5), active_dims=[0, 1, 2])),
    "intrinsic": lambda: gm.IntrinsicMaternKernel(SPHERE, 1.5),
    "sum": lambda: our_kernel() + gm.ChordalKernel(LINE, gm.Gaussian(), active_dims=[2]),
    "product": lambda: ScaleKernel(our_kernel() * gm.ChordalKernel(LINE, gm.Matern(2.5), active_dims=[2])),
    "two outputs": lambda: gm.ChordalKernel(SPHERE, gm.Matern(2.5), batch_shape=[2]),
}


@pytest.mark.parametrize(
    "kind", [gm.botorch.SingleTaskGP, botorch.models.SingleTaskGP], ids=["ours", "stock"]
)
@pytest.mark.parametrize("name", KERNELS)
def test_botorchs_paths_have_the_posteriors_moments(name, kind, device):
    (x, y), (test, _), kernel = sphere_data(12, device=device), sphere_data(5, device=device), KERNELS[name]()
    outcomes = torch.stack((50 + 9 * y, x[:, 1]), -1)[:, : kernel.batch_shape.numel()]
    model = kind(
        x, outcomes, covar_module=kernel, **({"outcome_transform": None} if kernel.batch_shape else {})
    )
    with torch.no_grad():
        draws, expected = draw_matheron_paths(model.eval(), torch.Size([512]))(test), model.posterior(test)
    deviations = expected.variance.mT.sqrt().squeeze(0)
    assert ((draws.mean(0) - expected.mean.mT.squeeze(0)).abs() < 0.2 * deviations).all()
    assert ((draws.std(0) / deviations - 1).abs() < 0.2).all()


@pytest.mark.parametrize("sequential", [False, True])
def test_thompson_sampling(sequential, device):
    x = sphere_data(60, device=device)[0]
    model = fitted(x, x[:, 0] + 0.05 * torch.randn_like(x[:, 0]), gm.ChordalKernel(SPHERE, gm.Matern(2.5)))
    points, _ = optimize_acqf(PathwiseThompsonSampling(model), SPHERE, 3, sequential=sequential, **QUICK)
    assert (points[:, 0] > 0.9).all() and torch.pdist(points.cpu()).min() > 1e-3


def test_the_model_on_a_device_equals_that_on_the_cpu(device):
    (x, y), (test, _), found = sphere_data(20), sphere_data(2, 3), []
    for place in ("cpu", device):
        model = fitted(x[:15].to(place), y[:15].to(place), gm.ChordalKernel(SPHERE, gm.Matern(2.5)))
        model.observe(x[15:].numpy(), y[15:].numpy()).forget(0)
        model.load_checkpoint(model.checkpoint())
        grown = model.condition_on_observations(test[0].to(place), y[:3, None].to(place))
        found.append(grown.posterior(test[1].to(place)).mean.cpu())
    assert_close(*found, 1e-4)
