"""Batches of decompositions keep within what cuSOLVER takes at once, and stay accurate."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpytorch_metric as gm
from gpytorch_metric.linalg import batched


class WithinCusolversBatches(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.split(".")[0]
        if name in ("_linalg_svd", "_linalg_eigh", "linalg_qr"):
            count, side = args[0].shape[:-2].numel(), max(args[0].shape[-2:])
            fits = {"_linalg_svd": side <= 32, "_linalg_eigh": count < 30_000, "linalg_qr": False}
            assert count == 1 or fits[name], f"{name} of {tuple(args[0].shape)}"
        return func(*args, **(kwargs or {}))


@pytest.fixture
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(batched, "largest_batched_svd", lambda device: 32)
    return WithinCusolversBatches()


@pytest.mark.parametrize(
    "space", [gm.Grassmann(40, 3), gm.Grassmann(70, 34), gm.SPD(33), gm.SpecialOrthogonal(33)], ids=repr
)
def test_distances_between_large_matrices(space, device, request):
    x = space.random(4, dtype=torch.float64).requires_grad_()
    expected = space.pairwise(x, x)
    moved = x.to(device)
    with request.getfixturevalue("as_on_a_card"):
        found = space.pairwise(moved, moved)
    assert not found.diagonal().any()
    torch.testing.assert_close(found.cpu(), expected, atol=1e-10, rtol=1e-10)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))


@pytest.mark.parametrize("condition", [1e2, 1e12])
def test_polar_factors_of_large_matrices(condition, device, as_on_a_card):
    left, right = torch.linalg.qr(torch.randn(2, 3, 40, 40, dtype=torch.float64)).Q.to(device)
    values = condition ** -torch.linspace(0, 1, 40, dtype=torch.float64, device=device)
    matrices = left * values @ right
    with as_on_a_card:
        found = batched.polar_factors(matrices)
    torch.testing.assert_close(found.mT @ found, torch.eye(40).to(found).expand_as(found), atol=1e-13, rtol=0)
    torch.testing.assert_close((found * matrices).sum((1, 2)), values.sum().expand(3), atol=1e-13, rtol=0)


@pytest.mark.parametrize("space", [gm.SPD(2), gm.SpecialOrthogonal(3), gm.Stiefel(3, 2)], ids=repr)
def test_many_random_points(space, device, as_on_a_card):
    with as_on_a_card:
        space.check_points(space.random(33_000, dtype=torch.float64, device=device))


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_gram_schmidt_on_nearly_dependent_columns(scale):
    matrices = torch.randn(5, 9, 1, dtype=torch.float64) + 1e-11 * torch.randn(5, 9, 4, dtype=torch.float64)
    basis = batched.orthonormalised(matrices * scale)
    torch.testing.assert_close(basis.mT @ basis, torch.eye(4).to(basis).expand(5, 4, 4), atol=1e-14, rtol=0)
    triangle = basis.mT @ matrices
    assert triangle.tril(-1).abs().max() < 1e-14 and (triangle.diagonal(dim1=1, dim2=2) > 0).all()
