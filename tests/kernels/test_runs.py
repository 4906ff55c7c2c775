"""Rows that share a point, whose distances are computed once, against the same rows in no order."""

import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.compute.rows import run_length
from gpytorch_metric.kernels.vector_field import field_sites
from gpytorch_metric.special.jets import Tangents

from ..oracle import assert_close


def test_run_lengths():
    rows = torch.tensor([0.0, 0, 1, 1, 1, 1, 2, 2]).unsqueeze(-1)
    assert [run_length(own) for own in (rows, rows[1:], rows[2:6], rows[:7], rows[:1])] == [2, 1, 4, 1, 1]
    assert run_length(torch.stack((rows, rows.roll(1)))) == 1


def assert_free_of_order(pairs, kernel, x, y):
    rows, columns = torch.randperm(x.shape[-2]), torch.randperm(y.shape[-2])
    found = pairs(x, y)[..., rows, :][..., columns]
    expected, weights = pairs(x[..., rows, :], y[..., columns, :]), torch.randn_like(found)
    assert_close(found, expected)
    slopes = (torch.autograd.grad(own, list(kernel.parameters()), weights) for own in (found, expected))
    for own, other in zip(*slopes, strict=True):
        assert_close(own, other)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("space", [gm.Sphere(2), gm.Torus(3), gm.SpecialOrthogonal(3)], ids=repr)
def test_vector_fields(space, batch):
    kernel, points = gm.VectorFieldKernel(space, batch_shape=batch).double(), space.random(70).double()
    sites = field_sites(points, space.tangent_frame(points).velocities)
    x = kernel.covariance(torch.float64).prepare(sites)
    for y in (x[: len(x) // 2], x[1:]):
        assert_free_of_order(lambda x, y: kernel.covariance(torch.float64).between(x, y), kernel, x, y)


@pytest.mark.parametrize("part", ["value", "left", "right", "both"])
@pytest.mark.parametrize("options", [{"ard_num_dims": 3}, {"learn_nu": True, "batch_shape": (2,)}], ids=str)
def test_slopes(part, options):
    kernel = gm.ChordalKernel(gm.Euclidean(3), gm.Matern(2.5), **options).double()
    x, y = (torch.randn(50, 3).double().repeat_interleave(count, 0) for count in (3, 2))
    x, y = (torch.cat((own, torch.randn_like(own)), -1) for own in (x, y))

    def pairs(x, y):
        jet = kernel.covariance(torch.float64).jet(*(Tangents(*own.chunk(2, -1)) for own in (x, y)))
        return getattr(jet, part)

    assert_free_of_order(pairs, kernel, x, y)
