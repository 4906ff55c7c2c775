import itertools
import math
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric.diagnostics import cover, dudley_metric, fill_distance

from ..devices import strict_devices
from ..memory import PeakMemory
from .problems import NOISE, SPHERE, gram, matern, model_at, points_on, posterior_covariance


def dudley_of(covariance):
    variance = covariance.diagonal()
    return (variance[:, None] + variance - 2 * covariance).clamp_min(0).sqrt()


def plain_traversal(distances, count):
    centres, radii = [0], []
    for _ in range(count):
        radius, farthest = distances[centres].amin(0).max(0)
        centres.append(int(farthest))
        radii.append(radius)
    return centres[:-1], torch.stack(radii)


def test_the_dudley_metric_of_prior_and_posterior():
    x, points = points_on(SPHERE, 30), points_on(SPHERE, 20)
    assert_close(dudley_metric(matern(), points), dudley_of(gram(points, points)))
    expected = dudley_of(posterior_covariance(x, points))
    assert_close(dudley_metric(model_at(x), points), expected)
    assert_close(dudley_metric(model_at(x), points[:7].numpy(), points[5:]), expected[:7, 5:])
    recursive = gm.RecursiveGP(matern(), x, mean=0.0, noise=NOISE).observe(x, x[:, 0])
    assert_close(dudley_metric(recursive, points), expected)


@pytest.mark.parametrize("kind", ["space", "prior", "posterior"])
def test_the_traversal_is_the_plain_one(kind):
    x, points = points_on(SPHERE, 40), points_on(SPHERE, 2500)
    source, distances = {
        "space": lambda: (SPHERE.chordal, torch.cdist(points, points)),
        "prior": lambda: (matern(), dudley_of(gram(points, points))),
        "posterior": lambda: (model_at(x), dudley_of(posterior_covariance(x, points))),
    }[kind]()
    centres, radii = plain_traversal(distances, 150)
    found = cover(source, points, 150)
    assert found.indices.tolist() == centres
    assert_close(found.radii, radii)
    until = cover(source, points, None, radius=float(radii[98:100].mean()))
    assert until.indices.tolist() == centres[:100]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("centres", [1, 4, None])
def test_brackets_hold_the_exact_numbers(seed, centres):
    torch.manual_seed(seed)
    points = points_on(SPHERE, 9)
    distances, found = SPHERE.pairwise(points, points), cover(SPHERE, points, centres)
    best = [
        min(distances[list(rows)].amin(0).max().item() for rows in itertools.combinations(range(9), count))
        for count in range(1, 10)
    ]
    for radius in np.linspace(0, 3.2, 30):
        lower, upper = found.covering_number(radius)
        assert lower <= 1 + sum(reach > radius for reach in best) <= upper
    exact = sum((best[m - 2] - best[m - 1]) * math.sqrt(math.log(m)) for m in range(2, 10))
    lower, upper = found.dudley_integral()
    assert lower <= exact <= upper + 1e-12


def test_a_cut_off_integral_adds_its_tail():
    found = cover(gm.Euclidean(1), [0.0, 8.0, 4.0, 1.0, 7.0], 2)
    assert found.radii.tolist() == [8, 4]
    assert found.dudley_integral().upper == pytest.approx(4 * math.log(2) ** 0.5 + 4 * math.log(5) ** 0.5)


def test_the_posterior_dudley_integral_falls():
    x, points = points_on(SPHERE, 1024), points_on(SPHERE, 300)
    sources = [matern(), *(model_at(x[:n]) for n in (1, 2, 3, 4, 16, 64, 256, 1024))]
    lower, upper = np.array([cover(source, points).dudley_integral() for source in sources]).T
    # Lemma 15 is about the best covers, and a greedy radius is at most twice the best.
    assert all(lower[later] <= upper[:later].min() for later in range(1, len(sources)))
    assert (upper[1:] < 1.02 * upper[:-1]).all() and (np.diff(upper[4:]) < 0).all()
    assert upper[-1] < upper[0] / 5


@pytest.mark.parametrize("size", [1000, 2000, 20_000])
@pytest.mark.parametrize(
    ("space", "dimension"),
    [(gm.Circle(), 1), (SPHERE, 2), (gm.SpecialOrthogonal(3), 3), (gm.SquareRoot(gm.Circle()), 2)],
    ids=repr,
)
def test_dimension(space, dimension, size):
    assert cover(space, points_on(space, size), min(size // 8, 1000)).dimension() == pytest.approx(
        dimension, abs=0.3
    )


def test_dimension_where_the_correction_was_not_tuned():
    cantor = 2 * torch.randint(2, (2000, 25)).double() @ 3.0 ** -torch.arange(1, 26).double()
    assert cover(gm.Euclidean(1), cantor, 250).dimension() == pytest.approx(math.log(2, 3), abs=0.05)
    for space, dimension in ((gm.ProjectiveSpace(2), 2), (gm.Torus(2, period=(1.0, 10.0)), 2)):
        assert cover(space, points_on(space, 2000), 250).dimension() == pytest.approx(dimension, abs=0.2)


def test_repeats_change_nothing():
    points = points_on(SPHERE, 500)
    for source in (SPHERE, matern(), model_at(points[:9]), matern(scale=1e-20)):
        once, thrice = cover(source, points), cover(source, points.repeat(3, 1))
        assert len(thrice.indices) == 500 and thrice.radii[-1] == 0
        assert thrice.dimension() == pytest.approx(once.dimension())
        assert cover(source, points[:1].repeat(5, 1)).dudley_integral() == (0, 0)


def test_fill_distance_finds_separate_holes():
    degrees = np.arange(360.0)
    samples = degrees[~(((degrees > 20) & (degrees < 120)) | ((degrees > 200) & (degrees < 260)))]
    fill = fill_distance(gm.Circle(360), samples, degrees, places=2)
    assert fill.distance == 50 and fill.points.tolist() == [[70], [230]] and fill.gaps.tolist() == [50, 30]
    full = fill_distance(gm.Circle(360), degrees, degrees)
    assert full.distance == 0 and not len(full.indices)


def test_a_second_visit_shows_an_isolated_point():
    samples, points = [5.0, 0.0, 0.0, 1.0, 1.0], [0.0, 1.0, 5.0]
    assert fill_distance(gm.Euclidean(1), samples, points).distance == 0
    fill = fill_distance(gm.Euclidean(1), samples, points, visits=2)
    assert fill.distance == 4 and fill.indices.tolist() == [2]


def test_components_are_infinitely_far_apart():
    apart = gm.Graph.from_edges([(0, 1), (2, 3), (3, 4)])
    for space in (apart, gm.SquareRoot(apart)):
        assert cover(space, range(5)).radii.isinf().tolist() == [True, False, False, False, False]
        assert fill_distance(space, [0], range(5)).distance == math.inf


def test_memory_is_linear():
    points = points_on(SPHERE, 50_000)
    with PeakMemory() as memory:
        cover(matern(), points, 200)
    assert memory.peak < 30 * 8 * len(points)


def test_a_posterior_keeps_one_number_for_each_observation_and_point(monkeypatch):
    monkeypatch.setattr("gpytorch_metric.inference.moments.chunk_entries", lambda _: 2**16)
    model, points = model_at(points_on(SPHERE, 200)), points_on(SPHERE, 20_000)
    with PeakMemory() as memory:
        cover(model, points, 5)
    assert memory.peak < 1.3 * 8 * 200 * len(points)


def test_types_and_devices(device, dtype):
    points = points_on(SPHERE, 60).to(device, dtype)
    model = model_at(points[:10])
    with strict_devices():
        found = [cover(source, points).radii for source in (SPHERE, model.covar_module, model)]
        found += [fill_distance(SPHERE, points[:5], points).gaps, dudley_metric(model, points)]
    assert {(tensor.device, tensor.dtype) for tensor in found} == {(device, dtype)}
    assert pickle.loads(pickle.dumps(cover(SPHERE, points))).size == 60


def test_a_stock_kernel():
    points = torch.randn(50, 2, dtype=torch.float64)
    kernel = gpytorch.kernels.RBFKernel().double()
    assert_close(
        cover(kernel, points, 20).radii, plain_traversal(dudley_of(kernel(points).to_dense()), 20)[1]
    )


def test_refusals():
    points, apart = points_on(SPHERE, 50), gm.Graph.from_edges([(0, 1), (2, 3)])
    broken = gm.MetricSpace(lambda x, y: (x - y).sum(-1).sqrt(), width=3)
    for match, call in {
        "empty": lambda: cover(SPHERE, points[:0]),
        "samples is empty": lambda: fill_distance(SPHERE, [], points),
        "Row 1 of samples": lambda: fill_distance(gm.Circle(), [0.0, math.nan], [0.0, 1.0]),
        "no batch": lambda: cover(SPHERE, points.expand(2, -1, -1)),
        "unit vector": lambda: cover(SPHERE, 2 * points),
        "centres must": lambda: cover(SPHERE, points, 0),
        "radius must": lambda: cover(SPHERE, points).covering_number(math.nan),
        "distinct points": lambda: cover(SPHERE, points[:1].repeat(1000, 1)).dimension(),
        "rising counts": lambda: cover(SPHERE, points).dimension((5, 80)),
        "does not fall": lambda: cover(gm.Euclidean(30), torch.eye(30)).dimension((2, 20)),
        "infinitely far": lambda: cover(apart, range(4)).dudley_integral(),
        "as many samples": lambda: fill_distance(SPHERE, points[:2], points, visits=3),
        "same space": lambda: fill_distance(SPHERE, points[:, :2], points),
        "NaN|not a number": lambda: cover(broken, points),
        "batches": lambda: cover(gm.ChordalKernel(SPHERE, gm.Gaussian(), batch_shape=[2]), points),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
    with pytest.raises(RuntimeError, match="training mode"):
        cover(model_at(points).train(), points)
