"""A network's output under autocast is a point, to the precision of its type."""

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.nn.functional import normalize

import gpytorch_metric as gm

from .manifold_catalogue import MANIFOLDS

HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


def rotation_head(z):
    first = normalize(z[:, :3], dim=-1)
    third = normalize(torch.linalg.cross(first, z[:, 3:6] + 2 * first.roll(1, -1).flip(-1)), dim=-1)
    return torch.stack((first, torch.linalg.cross(third, first), third), -1).flatten(-2)


def covariance_head(z):
    factors = z.view(-1, 3, 3)
    return (factors @ factors.mT + torch.eye(3).to(z)).flatten(-2)


HEADS = {
    gm.Sphere(8): lambda z: normalize(z, dim=-1),
    gm.Simplex(9): lambda z: z.softmax(-1),
    gm.SpecialOrthogonal(3): rotation_head,
    gm.SPD(3): covariance_head,
    gm.Hyperbolic(9): lambda z: torch.cat(((1 + z.square().sum(-1, keepdim=True)).sqrt(), z), -1),
}


@HALVES
@pytest.mark.parametrize("space", HEADS, ids=repr)
def test_a_network_trains_through_a_kernel_and_a_model(space, half):
    network, inputs = torch.nn.Linear(4, 9), torch.randn(40, 4)
    kernel, exact = ScaleKernel(gm.ChordalKernel(space, gm.Matern(2.5))), HEADS[space](network(inputs))
    model = gm.MetricGP(exact.detach(), inputs[:, 0], kernel, noise=0.1).eval()
    with torch.autocast("cpu", half):
        points = HEADS[space](network(inputs))
        gram, mean = kernel(points).to_dense(), model(points).mean
    tolerance = 10 * torch.finfo(half).eps
    torch.testing.assert_close(gram.float(), kernel(exact).to_dense(), atol=tolerance, rtol=0)
    torch.testing.assert_close(mean.float(), model(exact).mean, atol=3 * tolerance, rtol=0)
    (gradient,) = torch.autograd.grad(gram.sum() + mean.sum(), network.weight)
    assert gradient.isfinite().all() and gradient.any()
    assert model.observe(points.detach(), inputs[:, 0])(exact).mean.isfinite().all()


@HALVES
@pytest.mark.parametrize("space", [space for space in MANIFOLDS if not space.is_flat], ids=repr)
def test_rounded_points_are_projected(space, half):
    x = space.random(20)
    rounded = x.to(half)
    tolerance = 20 * torch.finfo(half).eps * space.pairwise(x, x).max()
    assert (space.distance(rounded, x) < tolerance).all()
    with torch.autocast("cpu", half):
        assert (space.distance(space.mean(rounded[:1]), x[0]) < tolerance).all()
        if hasattr(space, "to_matrix"):
            space.check_points(space.from_matrix(space.to_matrix(rounded)))


def test_the_tolerance_is_that_of_the_type():
    x = gm.Sphere(2).random(10)
    for points in (1.01 * x, (1.01 * x).half(), (1.05 * x).bfloat16()):
        with pytest.raises(ValueError, match="unit vector"):
            gm.Sphere(2).check_points(points)
