"""Intrinsic kernels on SO(n) above three dimensions, SU(n) and SPD(n)."""

import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy.linalg import expm
from scipy.special import kv
from scipy.stats import unitary_group

import gpytorch_metric as gm

from ..devices import skip_on_the_simulator
from ..oracle import assert_close
from . import group_oracles as oracles
from .test_intrinsic import intrinsic
from .test_random_features import largest_error

SO, SU = gm.SpecialOrthogonal, gm.SpecialUnitary
EXACT = [SO(4), SO(5), SU(2), SU(3), gm.SPD(2), gm.SPD(3)]
ALL = [*EXACT, gm.SPD(4)]


def moved(space, x):
    """The points after one random isometry."""
    if isinstance(space, gm.SPD):
        change = torch.randn(space.n, space.n).to(x) + 3 * torch.eye(space.n).to(x)
        return space.from_matrix(change @ space.to_matrix(x) @ change.mT)
    left, right = space.to_matrix(space.random(2, dtype=x.dtype, device=x.device))
    return space.from_matrix(left @ space.to_matrix(x) @ right)


def from_identity(space, logs, nu, lengthscale):
    x = space.from_matrix(np.exp(np.pad(logs, ((1, 0), (0, 0))))[:, None] * np.eye(space.n))
    return intrinsic(space, nu, lengthscale)(x[:1], x[1:]).to_dense()[0].detach().numpy()


def cluster(space, count, spread):
    centre, manifold = space.random(1, dtype=torch.float64).expand(count, -1), space.to_geoopt()
    steps = manifold.proju(centre, torch.randn_like(centre))
    return manifold.expmap(centre, steps * spread / manifold.norm(centre, steps).mean())


@pytest.mark.parametrize(
    ("space", "top"),
    [
        (SU(2), 200),
        (SO(4), 80),
        (SO(5), 80),
        (SU(3), 90),
        (SO(6), 36),
        (SU(4), 42),
        (SO(9), 26),
        (SO(10), 24),
    ],
    ids=repr,
)
def test_groups_against_weyls_series(space, top):
    rng, size = np.random.default_rng(0), space.n if isinstance(space, SU) else space.n // 2
    angles = np.outer([0.8, 1.4, 2.2, 3.0], np.linspace(0.2, 1, size)) * rng.uniform(0.95, 1.05, (4, size))
    if isinstance(space, SU):
        angles = 2 * (angles - angles.mean(1, keepdims=True))
    x = moved(space, oracles.torus_points(space, np.pad(angles, ((1, 0), (0, 0)))))
    for nu, lengthscale in ((math.inf, 0.43), (math.inf, 1.5), (6.5, 1.2)):
        found = intrinsic(space, nu, lengthscale)(x[:1], x[1:]).to_dense()[0].detach()
        np.testing.assert_allclose(found, oracles.weyl_series(space, angles, nu, lengthscale, top), atol=1e-8)


@pytest.mark.parametrize(("nu", "lengthscale"), [(0.5, 1.0), (1.5, 4.0), (math.inf, 0.3), (math.inf, 50.0)])
def test_two_by_two_matrices_are_a_line_times_a_plane(nu, lengthscale):
    logs = np.array([[0.02, -0.05], [0.3, 0.3], [1.5, -0.5], [9.0, -7.0]])
    expected = [oracles.line_times_plane(row, nu, lengthscale) for row in logs]
    np.testing.assert_allclose(from_identity(gm.SPD(2), logs, nu, lengthscale), expected, atol=2e-8)


@pytest.mark.parametrize("lengthscale", [1.5, 4.0])
def test_three_by_three_matrices_against_harish_chandras_integral(lengthscale):
    logs = np.array([[0.9, -0.2, -0.4], [0.7, 0.7, -0.8], [0.1, 0.0, 0.3]])
    expected = [oracles.spherical_integral(row, lengthscale) for row in logs]
    np.testing.assert_allclose(from_identity(gm.SPD(3), logs, math.inf, lengthscale), expected, atol=3e-8)


@pytest.mark.parametrize(("n", "tolerance"), [(3, 0.01), (4, 0.04), (5, 0.05)])
@pytest.mark.parametrize(("nu", "lengthscale"), [(1.5, 1.0), (math.inf, 2.0)])
def test_positive_matrices_against_a_sampled_integral(n, tolerance, nu, lengthscale):
    logs = np.random.default_rng(0).normal(size=(4, n)) * [[0.1], [0.3], [0.6], [0.9]]
    expected = oracles.sampled_spherical_integral(logs, nu, lengthscale, 50_000)
    np.testing.assert_allclose(from_identity(gm.SPD(n), logs, nu, lengthscale), expected, atol=tolerance)


@pytest.mark.parametrize("space", EXACT, ids=repr)
@pytest.mark.parametrize("nu", [0.5, 2.5])
def test_short_lengthscales_give_the_flat_matern_kernel(space, nu):
    for lengthscale in (1e-4, 1e-7):
        x = cluster(space, 6, lengthscale)
        r = space.pairwise(x[:1], x[1:]).numpy() * math.sqrt(2 * nu) / lengthscale
        found = intrinsic(space, nu, lengthscale)(x[:1], x[1:]).to_dense().detach()
        np.testing.assert_allclose(found, 2 ** (1 - nu) / math.gamma(nu) * r**nu * kv(nu, r), atol=1e-7)


@pytest.mark.parametrize("space", ALL, ids=repr)
def test_gram_matrices_are_positive_definite_and_invariant(space, device):
    x = torch.cat((space.random(20, dtype=torch.float64), cluster(space, 20, 0.3), cluster(space, 5, 1e-6)))
    x = torch.cat((x, x[:2])).to(device)
    for nu, lengthscale in ((0.5, 0.3), (2.5, 1.0), (math.inf, 5.0)):
        kernel = intrinsic(space, nu, lengthscale).to(device)
        gram = kernel(x).to_dense()
        assert torch.linalg.eigvalsh(gram)[0] > -1e-8
        assert_close(gram.diagonal(), x.new_ones(()), 1e-12)
        assert_close(kernel(x, x.flip(0), diag=True), gram.flip(1).diagonal(), 1e-12)
        if space in EXACT:
            assert_close(kernel(moved(space, x)).to_dense(), gram, 1e-9)


@pytest.mark.parametrize("space", [SO(5), SU(3), gm.SPD(3), gm.SPD(4)], ids=repr)
def test_batches_tiles_and_gradients(space, monkeypatch):
    kernel = intrinsic(space, 1.5, [[[0.6]], [[1.7]]], batch_shape=[2], learn_nu=True)
    x = cluster(space, 12, 0.7).view(3, 1, 4, -1).requires_grad_()
    weights, sources = torch.randn(3, 2, 4, 4).double(), [x, *kernel.parameters()]

    def total():
        return (kernel(x).to_dense() * weights).sum()

    gradients = torch.autograd.grad(total(), sources)
    assert_close(kernel(x).to_dense()[2, 1], intrinsic(space, 1.5, 1.7)(x[2, 0]).to_dense(), 1e-8)
    for source, gradient in zip(sources, gradients, strict=True):
        step, ends = 1e-6 * torch.randn_like(source), []
        for factor in (1, -2, 1):
            source.data += factor * step
            ends.append(total())
        assert ((ends[0] - ends[1]) / 2).item() == pytest.approx((gradient * step).sum().item(), rel=1e-4)
    for module in ("groups", "positive_waves"):
        monkeypatch.setattr(f"gpytorch_metric.spaces.spectra.{module}.chunk_entries", lambda device: 5000)
    torch.testing.assert_close(torch.autograd.grad(total(), sources), gradients)


@pytest.mark.parametrize("nu", [1.5, math.inf])
@pytest.mark.parametrize("space", ALL, ids=repr)
def test_features(space, nu, device):
    kernel = intrinsic(space, nu, [[[0.7]], [[1.5]]], batch_shape=[2])
    assert largest_error(kernel, cluster(space, 8, 0.8).to(device), 8000) < 0.12


@pytest.mark.parametrize("space", [SO(4), SU(3), gm.SPD(3), gm.SPD(4)], ids=repr)
def test_fit_update_and_gradient_observations(space, device):
    if isinstance(space, SU):
        skip_on_the_simulator(device, "complex gradients")
    x = cluster(space, 70, 0.7).to(device)
    y = (-space.chordal.distance(x[:1], x).square()).exp()
    model = gm.MetricGP(x[:40], y[:40], ScaleKernel(gm.IntrinsicMaternKernel(space, 2.5)), noise=1e-6)
    gm.fit(model, progress=False)
    model.observe(x[40:60], y[40:60])
    assert (model(x[60:]).mean - y[60:]).square().mean().sqrt() < 0.8 * y.std()

    point = x[-1:].clone().requires_grad_()
    frame = space.tangent_frame(point.detach())
    slopes = (frame.velocities * torch.autograd.grad(model(point).mean.sum(), point)[0].unsqueeze(-2)).sum(-1)
    assert_close(frame.components(model(gm.Gradient(x[-1:])).mean), slopes, 1e-5)


def test_what_is_out_of_reach_is_refused():
    far = gm.SPD(4).from_matrix(np.diag([1e4, 1, 1, 1e-4]))
    with pytest.raises(ValueError, match=r"from the nearest multiple of the identity.*Cholesky"):
        gm.IntrinsicMaternKernel(gm.SPD(4))(far).to_dense()
    with pytest.raises(gm.UnresolvedLengthscaleError, match="Too few waves"):
        intrinsic(gm.SPD(4), 2.5, 1e-5)(gm.SPD(4).random(2)).to_dense()
    x = SO(4).random(2, dtype=torch.float64)
    with pytest.raises(ValueError, match="too rough"):
        torch.autograd.functional.hessian(lambda z: intrinsic(SO(4), 0.5, 1.0)(x, z).to_dense().sum(), x)


@pytest.mark.parametrize("n", [2, 3, 5])
def test_unitary_distances_are_those_of_the_shortest_traceless_logarithm(n):
    space, rng = SU(n), np.random.default_rng(0)
    angles = rng.uniform(-4, 4, (40, n)) * np.append(np.geomspace(1e-9, 1, 10), np.ones(30))[:, None]
    angles -= angles.mean(1, keepdims=True)
    basis = unitary_group.rvs(n, random_state=rng)
    x = space.from_matrix([expm(1j * basis * row @ basis.conj().T) for row in angles])
    turns = np.stack(np.meshgrid(*[[-1, 0, 1]] * n), -1).reshape(-1, n)
    lengths = np.linalg.norm(angles[:, None] + 2 * np.pi * turns[turns.sum(1) == 0], axis=-1).min(1)
    np.testing.assert_allclose(
        space.distance(space.from_matrix(np.eye(n)), x), lengths, atol=1e-14, rtol=1e-9
    )


def test_unitary_matrices_in_any_container_and_wrong_ones():
    space, gate = SU(2), np.array([[1j, 1j], [1j, -1j]]) / 2**0.5
    for given in (gate, gate.tolist(), torch.tensor(gate), torch.tensor(gate.conj()).conj()):
        np.testing.assert_allclose(space.to_matrix(space.from_matrix(given))[0], gate, atol=1e-15)
    assert space.from_matrix(gate.astype(np.complex64)).dtype == torch.float32
    assert space.from_matrix(torch.eye(2)).tolist() == [[1, 0, 0, 0, 0, 0, 1, 0]]
    for wrong, message in ((gate / 1j, "global phase"), (2 * gate, "unitary"), (np.eye(3), "shape")):
        with pytest.raises(ValueError, match=message):
            space.from_matrix(wrong)
