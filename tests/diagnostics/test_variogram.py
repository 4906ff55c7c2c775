"""The variogram against a loop over all pairs, and against the law that the data was drawn from."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.settings import observation_nan_policy

import gpytorch_metric as gm
from gpytorch_metric.diagnostics import variogram

from ..oracle import assert_close

SPHERE = gm.Sphere(2, radius=10.0)
RING = gm.Graph.from_edges([(node, (node + 1) % 40) for node in range(40)])


def by_bin(distances, values, edges):
    """The means and counts of a matrix's upper triangle."""
    rows, columns = np.triu_indices(len(distances), 1)
    distances, values = (matrix.detach().cpu().numpy()[rows, columns] for matrix in (distances, values))
    counts, sums = (np.histogram(distances, edges, weights=weights)[0] for weights in (None, values))
    return torch.tensor(sums[counts > 0] / counts[counts > 0]), counts[counts > 0].tolist()


def halves(y):
    return (y[:, None] - y).square() / 2


@pytest.mark.parametrize(
    "space",
    [SPHERE, gm.Euclidean(30), gm.Torus(2), gm.SPD(2), gm.SpecialOrthogonal(3), gm.Hyperbolic(2), RING],
    ids=repr,
)
def test_all_pairs_on_any_space(space, device):
    x = space.random(60, dtype=torch.float64).to(device)
    x[1], y = x[0], torch.randn_like(x[:, 0])
    distances = space.pairwise(x, x)
    edges = np.linspace(0, distances.max().item() * 0.71, 7)
    found, (expected, counts) = variogram(space, x, y, bins=edges), by_bin(distances, halves(y), edges)
    assert found.pairs.tolist() == counts and found.expected is None
    assert_close(found.semivariance.cpu(), expected)
    assert_close(found.distance.cpu(), by_bin(distances, distances, edges)[0])


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP])
def test_a_model_gives_its_trend_its_space_and_its_expectation(kind, device):
    x = torch.cat((SPHERE.random(60), torch.randn(60, 1)), -1).double().to(device)
    y, noise = 1e6 + 50 * x[:, 3] + torch.randn_like(x[:, 0]), torch.rand_like(x[:, 0])
    kernel = ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), active_dims=[0, 1, 2]))
    kernel.base_kernel.lengthscale = 5.0
    y[7], kept = torch.nan, torch.arange(60, device=device) != 7
    with observation_nan_policy("mask"):
        model = kind(x, y, kernel, mean=gm.Trend([3]), noise=noise)
    edges, x, y, noise = np.linspace(1, 20, 6), x[kept], y[kept], noise[kept]
    line = np.polyval(np.polyfit(x[:, 3].cpu(), y.cpu(), 1), x[:, 3].cpu().numpy())
    found, distances = variogram(model, bins=edges), SPHERE.pairwise(x[:, :3], x[:, :3])
    assert_close(
        found.semivariance.cpu(), by_bin(distances, halves(y.cpu() - torch.tensor(line)), edges)[0], 1e-7
    )
    expected = kernel.outputscale - kernel(x).to_dense() + (noise[:, None] + noise) / 2
    assert_close(found.expected.cpu(), by_bin(distances, expected, edges)[0])


@pytest.mark.parametrize("reach", [None, 0.002])
def test_sampled_pairs_of_many_points_find_the_law(reach):
    """A Brownian path has the semivariance h / 2, and noise adds its variance."""
    x, count = torch.rand(100_000, dtype=torch.float64).sort().values, 300_000
    y = (x.diff(prepend=x[:1]).sqrt() * torch.randn_like(x)).cumsum(0) if reach else torch.randn_like(x)
    found = variogram(gm.Euclidean(1), x, y, max_distance=reach, max_pairs=count)
    assert count / 2 < found.pairs.sum() < count * 1.2
    assert (found.semivariance / (found.distance / 2 if reach else 1) - 1).abs().max() < 0.15


def test_frames_are_read_by_name_and_index():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), list(range(1, 31)), ["east", "north"])
    y = 3 * frame.north
    assert variogram(gm.Euclidean(2), frame, y[::-1], mean=gm.Trend(["north"])).variance < 1e-20
    assert variogram(gm.MetricGP(frame, y, MaternKernel(), mean=gm.Trend(["north"]))).variance < 1e-20


def test_a_product_needs_its_space_named():
    x, line = torch.cat((SPHERE.random(30), torch.rand(30, 1)), -1), gm.Euclidean(1)
    place = gm.ChordalKernel(SPHERE, gm.Matern(), active_dims=[0, 1, 2])
    model = gm.MetricGP(x, x[:, 0], place * gm.ChordalKernel(line, gm.Matern(), active_dims=[3]))
    with pytest.raises(ValueError, match="space="):
        variogram(model)
    assert_close(variogram(model, space=line).semivariance, variogram(line, x[:, 3], x[:, 0]).semivariance)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"bins": [3, 1]}, "rising"), ({"bins": [50, 60]}, "No two points"), ({"max_distance": -1}, "positive")],
)
def test_bad_bins(options, cause):
    with pytest.raises(ValueError, match=cause):
        variogram(SPHERE, SPHERE.random(10), torch.randn(10), **options)


def test_the_picture_shows_both_curves():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    x = SPHERE.random(50)
    model = gm.MetricGP(x, x[:, 0], gm.ChordalKernel(SPHERE, gm.Matern()))
    ax, found = gm.plot.variogram(model, bins=4), variogram(model, bins=4)
    assert np.allclose(ax.collections[0].get_offsets()[:, 1], found.semivariance)
    assert np.allclose(ax.lines[0].get_ydata(), found.expected)
    pyplot.close(ax.figure)
