"""``exp``, ``log`` and ``mean``, against the distances, SciPy and geoopt."""

import math

import geoopt
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

from .manifold_catalogue import MANIFOLDS
from .test_geoopt import CASES, Taxicab
from .test_manifold_distances import random, tensor

SPACES = [
    *(space for space in MANIFOLDS if space.width < 30),
    gm.Stiefel(7, 2),
    gm.Stiefel(3, 1),
    *(gm.as_space(manifold, shape) for manifold, shape, _ in CASES if shape in ((14,), (4,), (2,))),
]
ONE_OF_EACH = [
    gm.Torus(2),
    gm.Sphere(2, radius=3.0),
    gm.Hyperbolic(2),
    gm.Simplex(3),
    gm.SpecialEuclidean(3, rotation_weight=2.0),
    gm.SpecialOrthogonal(4),
    gm.SpecialUnitary(2),
    gm.Grassmann(4, 2),
    gm.Stiefel(5, 2),
    gm.SPD(2),
    gm.LogEuclideanSPD(2),
    gm.LogCholeskySPD(2),
    gm.BuresWassersteinSPD(2),
]
#: These go through a matrix logarithm or root, which has one derivative under ordinary autograd.
ONE_DERIVATIVE = (gm.SPD, gm.LogEuclideanSPD, gm.BuresWassersteinSPD)


def close(found, expected, tolerance=1e-9):
    found, expected = torch.broadcast_tensors(found, torch.as_tensor(expected).to(found))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def clustered(space, count):
    x = random(space, count)
    return space.exp(x[:1], space.log(x[:1], x) / 4).detach()


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_log_is_the_gradient_of_the_squared_distance(space):
    x, y = random(space, 20).chunk(2)
    vectors = space.log(x, y)
    close(space.distance(space.exp(x, vectors), y), 0)
    if isinstance(space, torch.nn.Module):
        return
    frame = space.tangent_frame(x)
    if isinstance(space, gm.Stiefel):
        assert (frame.components(vectors).norm(dim=-1) >= space.distance(x, y)).all()
        return
    (slopes,) = torch.autograd.grad(space.distance(x.requires_grad_(), y).square().sum() / 2, x)
    close(vectors, -frame.vectors((frame.velocities * slopes.unsqueeze(-2)).sum(-1)), 1e-7)


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_no_nearby_point_beats_the_mean(space):
    x, weights = clustered(space, 12).view(2, 6, -1), torch.rand(2, 6, dtype=torch.float64)
    mean = space.mean(x, weights).detach().unsqueeze(-2)
    close((weights.unsqueeze(-1) * space.log(mean, x)).sum(-2), 0)
    if not isinstance(space, gm.Stiefel):
        rivals = space.exp(mean, space.log(mean, x) / 1000)
        costs = (space.pairwise(torch.cat((mean, rivals), -2), x).square() * weights.unsqueeze(-2)).sum(-1)
        assert (costs.argmin(-1) == 0).all()


@pytest.mark.parametrize("space", ONE_OF_EACH, ids=repr)
def test_float_types_devices_and_shapes(space, dtype, device):
    wide = clustered(space, 6)
    x = wide.to(device, dtype)
    vectors = space.log(x[:2, None], x)
    results = vectors, space.exp(x[:2, None], vectors), space.mean(x, torch.ones(3, 6, device=device))
    assert [each.shape[:-1] for each in results] == [(2, 6), (2, 6), (3,)]
    assert {(each.dtype, each.device) for each in results} == {(dtype, device)}
    close(vectors.cpu(), space.log(wide[:2, None], wide), 1e-4)
    assert space.log(x[0], x[1]).shape == space.exp(x[0], vectors[0, 1]).shape == (space.width,)
    assert space.log(x[:0], x[:0]).shape == (0, space.width)
    close(space.distance(space.mean(x[:1]), x[0]), 0, 1e-5)


@pytest.mark.parametrize("space", ONE_OF_EACH, ids=repr)
@pytest.mark.parametrize("spread", [0, 1], ids=["equal", "apart"])
def test_derivatives_are_right_or_refused(space, spread):
    x = clustered(space, 4)
    x[1] = x[1] if spread else x[0]
    ways, probe = space.log(x, x.roll(1, 0)), torch.randn_like(x)

    def value(time):
        moved = space.exp(x, time * ways)
        weights = 1 + time * torch.arange(4)
        parts = space.log(moved[0], moved[1]), space.exp(moved[0], space.log(moved[0], moved[1]) / 2)
        return (torch.stack((*parts, space.mean(moved, weights), moved[3])) * probe).sum()

    time, step = torch.zeros((), dtype=torch.float64, requires_grad=True), 1e-3
    before, middle, after = (value(tensor(k * step)) for k in (-1, 0, 1))
    (slope,) = torch.autograd.grad(value(time), time, create_graph=True)
    close(slope, (after - before) / (2 * step), 1e-4)
    if isinstance(space, ONE_DERIVATIVE):
        with pytest.raises(NotImplementedError, match="derivatives"):
            torch.autograd.grad(slope, time)
    else:
        close(torch.autograd.grad(slope, time)[0], (after - 2 * middle + before) / step**2, 1e-3)


@pytest.mark.parametrize("space", ONE_OF_EACH, ids=repr)
def test_forward_mode_undoes_itself(space):
    x, y = clustered(space, 2)
    vector = space.log(x, y)
    _, slope = torch.func.jvp(lambda v: space.log(x, space.exp(x, v)), (vector,), (vector,))
    close(slope, vector, 1e-8)


def test_a_third_derivative_is_refused():
    space, time = gm.Sphere(2), torch.zeros((), dtype=torch.float64, requires_grad=True)
    value = space.mean(clustered(space, 3), 1 + time * torch.arange(3))[0]
    for _ in range(2):
        (value,) = torch.autograd.grad(value, time, create_graph=True)
    with pytest.raises(NotImplementedError, match="only 2 derivatives"):
        torch.autograd.grad(value, time)


def turned(n, *angles):
    planes = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
    return tensor(scipy.linalg.block_diag(*planes, np.eye(n - 2 * len(angles))))


def at_the_cut_locus(short):
    """Pairs that lack so much of being joined by several shortest geodesics."""
    half, quarter = math.pi - short, math.pi / 2 - short
    yield gm.Circle(24.0), tensor([30.0]), tensor([18.0 + short])
    for space, angle in ((gm.Sphere(3), half), (gm.ProjectiveSpace(3), quarter)):
        basis = random(gm.SpecialOrthogonal(4), 1).view(4, 4)
        yield space, basis[0], basis[0] * math.cos(angle) + basis[1] * math.sin(angle)
    for n, *angles in ((2, half), (3, half), (4, half, half), (5, half, 1.0), (7, half, -half, half)):
        space = gm.SpecialOrthogonal(n)
        for left, right in (random(space, 2).view(2, n, n), torch.eye(n).double().expand(2, n, n)):
            yield space, (left @ right).flatten(), (left @ turned(n, *angles) @ right).flatten()
    third = 2 * math.pi / 3
    for angles in ([half, -half], [third + short, third, third - short], [half, -half, 0.0]):
        space, phases = gm.SpecialUnitary(len(angles)), np.diag(np.exp(1j * np.array(angles)))
        left = space.to_matrix(random(space, 1))[0].numpy()
        yield space, space.from_matrix(left)[0], space.from_matrix(left @ phases)[0]
    basis = random(gm.SpecialOrthogonal(5), 1).view(5, 5)
    for angles in ((quarter, quarter), (quarter, 0.3)):
        yield gm.Grassmann(5, 2), basis[:, :3:2].flatten(), (basis @ turned(5, *angles))[:, :3:2].flatten()


@pytest.mark.parametrize("short", [0, 1e-14, 1e-11, 1e-8, 1e-4])
def test_the_cut_locus_gets_one_of_the_shortest_geodesics(short):
    for space, x, y in at_the_cut_locus(short):
        vector = space.log(x, y)
        close(vector.norm(), space.distance(x, y))
        close(space.distance(space.exp(x, vector), y), 0)
        assert vector.equal(space.log(x, y))


def test_frames_at_and_past_the_cut_locus():
    space = gm.Stiefel(4, 2)
    x = random(space, 3)
    close(space.exp(x, space.log(x, -x)), -x)
    with pytest.raises(ValueError, match=r"Row 0 of y .*opposite orientation"):
        gm.Stiefel(2, 2).log([1.0, 0, 0, 1], [[1.0, 0, 0, -1]])
    gm.testing.check_space(gm.Stiefel(2, 2))


def test_rotations_and_covariances_against_scipy():
    rotations, vectors = gm.SpecialOrthogonal(3), Rotation.random(5, rng=0).as_rotvec()
    found = rotations.log(torch.eye(3).double().flatten(), rotations.from_rotvec(vectors))
    close(found[:, [7, 2, 3]] * math.sqrt(2), vectors)
    a, b = (x := random(gm.SPD(3), 2)).view(2, 3, 3).numpy()
    geometric = a @ scipy.linalg.sqrtm(np.linalg.solve(a, b))
    close(gm.SPD(3).mean(x), geometric.ravel())
    logarithmic = scipy.linalg.expm((scipy.linalg.logm(a) + scipy.linalg.logm(b)) / 2)
    close(gm.LogEuclideanSPD(3).mean(x), logarithmic.ravel())
    normals = gm.GaussianWasserstein(1)
    close(normals.mean(normals.from_moments(mean=[0.0, 2.0], covariance=[1.0, 9.0])), [1.0, 4.0])


@pytest.mark.parametrize("space", [gm.Hyperbolic(3), gm.SPD(3), gm.Sphere(2), gm.Simplex(3)], ids=repr)
def test_mean_of_points_that_lie_far_apart(space):
    x = random(space, 50)
    if isinstance(space, (gm.Hyperbolic, gm.SPD)):
        x = space.exp(x[:1], 4 * space.log(x[:1], x))
    mean = space.mean(x)
    close(space.distance(space.exp(mean, space.log(mean, x).mean(0)), mean), 0, 1e-6)
    assert space.distance(mean, x).square().sum() <= space.pairwise(x, x).square().sum(-1).min()


def test_mean_on_a_circle_is_the_global_minimum():
    space = gm.Circle(360.0)
    x, weights = 1000 * torch.randn(30, 7, 1).double(), torch.rand(30, 7).double()
    rivals = torch.cat((space.mean(x, weights)[:, None], torch.arange(360.0).expand(30, -1)[..., None]), 1)
    assert ((space.pairwise(rivals, x).square() * weights[:, None]).sum(-1).argmin(-1) == 0).all()


def test_weights_follow_their_labels():
    x = pd.DataFrame({"hour": [23.0, 3.0]}, index=["a", "b"])
    close(gm.Circle(24.0).mean(x, pd.Series({"b": 3.0, "a": 1.0})), 2)


def test_empty_bins():
    space, x = gm.Simplex(3), tensor([[0.5, 0.5, 0], [0.1, 0.9, 0], [0, 0, 1]])
    close(space.exp(x[0], space.log(x[0], x[1])), x[1])
    close(space.mean(x[::2]), [0.25, 0.25, 0.5])
    with pytest.raises(ValueError, match=r"Row 2 of x has an empty bin"):
        space.log(x[0], x)
    gm.testing.check_space(space, torch.cat((x, random(space, 3))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda space, x: space.exp(x, x), "Row 0 of v is not tangent"),
        (lambda space, x: space.exp(x, x[:, :2]), "a row of 3 numbers"),
        (lambda space, x: space.exp(x, x * math.nan), "Row 0 of v"),
        (lambda space, x: space.log(x, 2 * x), "unit vector"),
        (lambda space, x: space.log(x, x[:2]), "for each point or one for all"),
        (lambda space, x: space.mean(x[:0]), "at least one point"),
        (lambda space, x: space.mean(x, [1, 1]), "one weight for each point"),
        (lambda space, x: space.mean(x, [1, -1, 1]), "Row 1 of weights is negative"),
        (lambda space, x: space.mean(x, [0, 0, 0]), "sums to zero"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(gm.Sphere(2), random(gm.Sphere(2), 3))


def test_a_space_without_geodesics_says_so():
    for space in (gm.Hypercube(3), gm.Tanimoto(3).chordal):
        with pytest.raises(TypeError, match="no geodesics"):
            space.mean(torch.eye(3))


class PositiveNumbers(gm.Space):
    is_flat = True

    def distance(self, x, y):
        return (x / y).log().abs().sum(-1)

    def exp(self, x, v):
        return x * v.exp()

    def log(self, x, y):
        return (y / x).log()


class Overshooting(PositiveNumbers):
    def log(self, x, y):
        return y - x


def test_your_own_space_gets_a_mean_and_a_check():
    x = (torch.rand(8, 1).double() + 0.1).requires_grad_()
    mean, expected = PositiveNumbers().mean(x), x.log().mean(0).exp()
    close(mean, expected)
    close(*(torch.autograd.grad(value.sum(), x)[0] for value in (mean, expected)))
    gm.testing.check_space(PositiveNumbers(), x, skip="gradients")
    with pytest.raises(AssertionError, match=r"geodesics: From exp\(x, log"):
        gm.testing.check_space(Overshooting(), x, skip="gradients")
    close(gm.as_space(Taxicab(1)).log(x[0], x[1]), x[1] - x[0])


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (geoopt.Sphere(), (3,)),
        (geoopt.Lorentz(2.5), (4,)),
        (geoopt.PoincareBall(0.3), (3,)),
        (geoopt.SphereProjection(0.7), (2,)),
        (geoopt.SymmetricPositiveDefinite(), (3, 3)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_geoopts_manifolds_keep_their_own_maps(manifold, shape):
    x, y = random(gm.as_space(manifold, shape), 10).chunk(2)
    expected = manifold.logmap(x.unflatten(-1, shape), y.unflatten(-1, shape)).flatten(1)
    close(gm.as_space(manifold).log(x, y), expected, 1e-4)


@pytest.mark.parametrize("curvature", [-0.5, 0.0, 0.5])
def test_gradient_in_a_learned_curvature(curvature):
    x = torch.rand(5, 2).double() - 0.5

    def value(manifold):
        space = gm.as_space(manifold)
        return (space.log(x[0], x[1]) + 2 * space.exp(x[2], x[3]) + 3 * space.mean(x)).sum()

    manifold = geoopt.Stereographic(tensor(curvature), learnable=True)
    before, after = (value(geoopt.Stereographic(tensor(curvature + step))) for step in (-1e-4, 1e-4))
    close(torch.autograd.grad(value(manifold), manifold.k)[0], (after - before) / 2e-4, 1e-5)


@pytest.mark.parametrize("space", ONE_OF_EACH, ids=repr)
def test_behind_to_geoopt(space):
    manifold, x = space.to_geoopt(), clustered(space, 4)
    velocities = manifold.logmap(x[:1], x)
    manifold.assert_check_vector_on_tangent(x[:1].expand_as(x), velocities)
    close(manifold.expmap(x[:1], velocities / 3), space.exp(x[:1], space.log(x[:1], x) / 3))
    close(manifold.mean(x), space.mean(x))
