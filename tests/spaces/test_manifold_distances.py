"""Distances and their gradients, against SciPy, mpmath and closed forms."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch

import gpytorch_metric as gm
from gpytorch_metric.spaces.geodesics.round import lift

from ..devices import run_custom_backwards, skip_on_the_simulator, strict_devices
from ..memory import PeakMemory
from .manifold_catalogue import MANIFOLDS

norm = np.linalg.norm
NEW = MANIFOLDS[3:]


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float64)


def random(space, n):
    return space.random(n, dtype=torch.float64)


def expected(space, x, y):
    """The distance and the chordal distance, from their textbook definitions."""
    match space:
        case gm.Torus():
            radii = np.array(space.periods) / (2 * np.pi)
            turns = np.exp(1j * (x - y) / radii)
            return norm(np.angle(turns) * radii), norm(abs(turns - 1) * radii)
        case gm.ProjectiveSpace():
            return np.arccos(abs(x @ y)), np.sqrt(1 - (x @ y) ** 2)
        case gm.SpecialOrthogonal(n=n):
            angles = np.angle(np.linalg.eigvals(x.reshape(n, n).T @ y.reshape(n, n)))
            return norm(angles) / 2**0.5, norm(x - y) / 2**0.5
        case gm.SpecialUnitary(n=n):
            a, b = (side.view(complex).reshape(n, n) for side in (x, y))
            lifts = np.angle(np.linalg.eigvals(a.conj().T @ b)) + 2 * np.pi * (
                np.argwhere(np.ones([3] * n)) - 1
            )
            return norm(lifts[abs(lifts.sum(1)) < 1], axis=1).min(), norm(a - b)
        case gm.SpecialEuclidean(n=n):
            turn = np.array(expected(space.rotations, x[n:], y[n:]))
            return np.hypot(norm(x[:n] - y[:n]), space.rotation_weight * turn)
        case gm.Hyperbolic():
            cosh = x[0] * y[0] - x[1:] @ y[1:]
            return space.radius * np.arccosh(cosh), space.radius * np.sqrt(2 * np.log(cosh))
        case gm.Grassmann(n=n, k=k):
            angles = scipy.linalg.subspace_angles(x.reshape(n, k), y.reshape(n, k))
            return norm(angles), norm(np.sin(angles))
        case gm.Stiefel():
            return norm(x - y), norm(x - y)
        case gm.Simplex():
            return 2 * np.arccos(np.sqrt(x * y).sum()), 2 * norm(x**0.5 - y**0.5)
    a, b = x.reshape(space.n, -1), y.reshape(space.n, -1)
    if isinstance(space, gm.BuresWassersteinSPD):
        root = scipy.linalg.sqrtm(a)
        squared = np.trace(a + b - 2 * scipy.linalg.sqrtm(root @ b @ root))
        return squared**0.5, norm(root - scipy.linalg.sqrtm(b))
    if isinstance(space, gm.LogCholeskySPD):
        a, b = (np.tril(f, -1) + np.diag(np.log(np.diag(f))) for f in np.linalg.cholesky([a, b]))
        return norm(a - b), norm(a - b)
    logs = norm(scipy.linalg.logm(a) - scipy.linalg.logm(b))
    return norm(np.log(scipy.linalg.eigvalsh(a, b))) if isinstance(space, gm.SPD) else logs, logs


@pytest.mark.parametrize("space", NEW, ids=repr)
def test_matches_the_definition(space, device, dtype):
    x, y = random(space, 5), random(space, 4)
    wanted = tensor([[expected(space, a, b) for b in y.numpy()] for a in x.numpy()])
    x, y = x.to(device, dtype), y.to(device, dtype)
    found = torch.stack((space.pairwise(x, y), space.chordal.pairwise(x, y)), -1)
    tolerance = 1e-10 if dtype == torch.float64 else 2e-5
    torch.testing.assert_close(found, wanted.to(found), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("space", NEW, ids=repr)
def test_equal_points_are_exactly_zero_apart_in_any_batch(space, dtype):
    x = space.random(70, dtype=dtype)
    by_columns = x.T.contiguous().T
    for metric in (space, space.chordal):
        assert not metric.pairwise(x, by_columns).diagonal().any()
        assert not any(metric.distance(x[row], x)[row] for row in (0, 1, 33, 69))


@pytest.mark.parametrize("space", NEW, ids=repr)
def test_close_points_keep_their_digits(space):
    manifold, x = space.to_geoopt(), random(space, 8)
    direction = manifold.proju(x, torch.randn_like(x) * x.abs())
    for metric in (space, space.chordal):
        coarse, fine = (
            metric.pairwise(x, manifold.retr(x, step * direction)).diagonal() / step for step in (1e-6, 1e-10)
        )
        torch.testing.assert_close(fine, coarse, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("space", NEW, ids=repr)
def test_gradients_are_slopes(space):
    x, y = random(space, 3).requires_grad_(), random(space, 2).requires_grad_()
    for metric in (space, space.chordal):
        assert torch.autograd.gradcheck(metric.pairwise, (x, y), eps=1e-7, fast_mode=True)


def rotation(n, *angles):
    blocks = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
    return tensor(scipy.linalg.block_diag(*blocks, np.eye(n - 2 * len(angles))))


@pytest.mark.parametrize("angle", [1e-12, 1e-6, math.pi - 1e-7, math.pi])
@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_rotations_near_zero_and_a_half_turn(n, angle):
    space = gm.SpecialOrthogonal(n)
    x = space.to_matrix(random(space, 10))
    found = space.distance(x.flatten(1), (x @ rotation(n, angle)).flatten(1))
    assert (found - angle).abs().max() < 1e-14


@pytest.mark.parametrize("angle", [1e-12, math.pi / 2 - 1e-9, math.pi / 2])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_subspaces_near_zero_and_a_right_angle_in_any_basis(k, angle):
    space, turns = gm.Grassmann(2 * k + 1, k), gm.SpecialOrthogonal(2 * k + 1)
    frames = turns.to_matrix(random(turns, 10))
    x, y = (m[..., : 2 * k : 2] for m in (frames, frames @ rotation(2 * k + 1, *[angle] * k)))
    y = y @ torch.linalg.qr(torch.randn(10, k, k, dtype=torch.float64)).Q
    assert (space.distance(x.flatten(1), y.flatten(1)) - angle * k**0.5).abs().max() < 1e-14


def test_torus_in_any_winding(dtype):
    torus = gm.Torus(2, period=[360, 24])
    x, y = torch.tensor([[359.0, 23.5], [360_000 + 2.0, -20.5]], dtype=dtype)
    assert torus.distance(x, y) == 5
    assert torus.distance(x, x + x.new_tensor([180, 0])) == 180


def test_far_out_in_hyperbolic_space(dtype):
    space, far = gm.Hyperbolic(2), 300 if dtype == torch.float64 else 40
    sinh = math.sinh(far)
    spatial = [[0, 0], [sinh, 0], [math.sinh(far + 1), 0], [-sinh, 0], [sinh, 1e-3], [0, 1]]
    x = lift(tensor(spatial)).to(dtype).requires_grad_()
    with mpmath.workdps(400):
        points = [mpmath.matrix(row[1:]) for row in x.tolist()]
        times = [mpmath.sqrt(1 + (p.T * p)[0]) for p in points]
        rows = list(zip(times, points, strict=True))
        wanted = [[float(mpmath.acosh(s * t - (p.T * q)[0]).real) for t, q in rows] for s, p in rows]
    found = space.pairwise(x, x)
    torch.testing.assert_close(found.double(), tensor(wanted), rtol=20 * torch.finfo(dtype).eps, atol=1e-30)
    assert torch.autograd.grad(found.sum() + space.chordal.pairwise(x, x).sum(), x)[0].isfinite().all()


def test_gradient_at_the_hyperbolic_origin(dtype):
    space = gm.Hyperbolic(2)
    origin = torch.tensor([1, 0, 0], dtype=dtype, requires_grad=True)
    space.distance(origin, lift(origin.new_tensor([3, -4]))).backward()
    torch.testing.assert_close(origin.grad, origin.new_tensor([0, -0.6, 0.8]))


@pytest.mark.parametrize("kind", [gm.SPD, gm.LogEuclideanSPD, gm.BuresWassersteinSPD])
@pytest.mark.parametrize("n", [2, 3, 4])
def test_gradients_at_repeated_eigenvalues(kind, n):
    axes = torch.linalg.qr(torch.randn(n, n, dtype=torch.float64)).Q
    spectra = tensor([[1, 1, 1, 1], [2, 2, 2, 2], [3, 3, 1, 1], [1, 4, 1, 1], [3, 3 + 1e-9, 1, 1]])[:, :n]
    x = torch.cat((spectra.diag_embed(), axes @ spectra.diag_embed() @ axes.T)).flatten(1)
    space = kind(n)
    assert torch.autograd.gradcheck(
        lambda x: space.pairwise(x, x.flip(0)).square(), x.requires_grad_(), atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("n", [2, 3, 4])
def test_affine_invariance_holds_across_units(n, dtype):
    space = gm.SPD(n)
    x = random(space, 10)
    change = torch.randn(n, n, dtype=torch.float64) / 4 + torch.eye(n)
    change = torch.logspace(-8, 8, n, dtype=torch.float64)[:, None] * change
    moved = space.from_matrix(change @ space.to_matrix(x) @ change.T).to(dtype)
    tolerance = 1e-11 if dtype == torch.float64 else 1e-3
    assert (space.pairwise(moved, moved) - space.pairwise(x, x)).abs().max() < tolerance


@pytest.mark.parametrize("n", [2, 3, 4])
def test_matrices_far_apart(n, dtype):
    space, logs = gm.SPD(n), tensor([14, -13, 1, 0])[:n]
    x = space.from_matrix(torch.stack((logs.exp(), (-logs).exp())).diag_embed()).to(dtype)
    torch.testing.assert_close(space.distance(x[0], x[1]), 2 * logs.norm().to(dtype))


@pytest.mark.parametrize(
    "space", [gm.Torus(12), gm.SPD(3), gm.Grassmann(4, 2), gm.Grassmann(25, 3).chordal], ids=repr
)
def test_tiles_give_the_same_values_and_gradients(space):
    x, weights = random(space, 270).requires_grad_(), torch.randn(270, 270, dtype=torch.float64)
    results = (space.distance(x[:, None], x), space.pairwise(x, x), space.pairwise(x, x.clone()))
    whole, *tiled = ((found, *torch.autograd.grad(found, x, weights)) for found in results)
    for found in tiled:
        torch.testing.assert_close(found, whole)


@pytest.mark.parametrize(
    "space",
    [gm.Torus(100), gm.Hyperbolic(100), gm.SPD(3), gm.SPD(10), gm.SpecialOrthogonal(10), gm.Grassmann(50, 2)],
    ids=repr,
)
def test_the_memory_of_a_tile_does_not_grow_with_the_width(space):
    x = random(space, 100).requires_grad_()
    with PeakMemory() as memory:
        space.pairwise(x, x).sum().backward()
    assert memory.peak < 10e6


@pytest.mark.parametrize("space", NEW, ids=repr)
def test_stays_on_the_device(space, device):
    if isinstance(space, gm.SpecialUnitary):
        skip_on_the_simulator(device, "complex gradients")
    x = space.random(4, dtype=torch.float64, device=device).requires_grad_()
    with strict_devices():
        for metric in (space, space.chordal):
            run_custom_backwards(metric.pairwise(x, x))
        assert space.random(2, device=device).device == device


def test_close_subspaces_of_a_large_space():
    space = gm.Grassmann(30, 2)
    x = space.from_matrix(
        torch.eye(30, 2) + torch.randn(2, 40, 30, 2, dtype=torch.float64) / 45
    ).requires_grad_()
    found = space.chordal.pairwise(x, x[0]).square()
    wanted = (space.embed(x).unsqueeze(-2) - space.embed(x[0])).square().sum(-1)
    torch.testing.assert_close(*((d, torch.autograd.grad(d.sum(), x)) for d in (found, wanted)))


@pytest.mark.parametrize("space", [gm.LogEuclideanSPD(2), gm.BuresWassersteinSPD(2)], ids=repr)
def test_a_missing_second_derivative_is_not_zero(space):
    x, y = random(space, 2)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        torch.autograd.functional.hessian(lambda x: space.distance(x, y), x)
