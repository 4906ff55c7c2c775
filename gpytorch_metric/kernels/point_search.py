"""Move points along their manifold until they refute a kernel that random points do not."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..spaces import Space
from .base import SpaceKernel
from .counterexamples import LENGTHSCALE_FACTORS, KernelUnderTest, Trial

_STRETCHED_POINTS, _STRETCHES = 128, (1.0, 3.0, 7.0)
_DESCENDING_POINTS, _ROUNDS, _STEPS, _RATE = 24, 6, 20, 0.1
# Multiples of the median distance.
_SHORT, _LONG = 0.25, 16.0


def _stretched(space: Space, manifold: Any, points: Tensor) -> Iterator[Tensor]:
    """The points ever further from the first one: negative curvature shows only at long distances."""
    moving = points[1:_STRETCHED_POINTS].clone().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(space.distance(points[:1], moving).square().sum() / 2, moving)
    outwards = manifold.egrad2rgrad(moving.detach(), gradient)
    for stretch in _STRETCHES:
        yield manifold.projx(manifold.expmap(moving.detach(), outwards * stretch))


def _indefiniteness(tested: KernelUnderTest, points: Tensor) -> Tensor:
    """The lowest ratio of a contrast's variance at a long lengthscale to that at a short one.

    The smallest eigenvalue itself would lead two points to merge, which makes it zero and proves nothing.
    """
    typical, grams = tested.typical_lengthscales(points.detach()), []
    for factor in (_SHORT, _LONG):
        tested.set_lengthscales([value * factor for value in typical])
        grams.append(tested.gram(points))
    short, long = grams
    identity = torch.eye(short.shape[-1], dtype=short.dtype, device=short.device)
    lower = torch.linalg.cholesky(
        short + 1e-3 * short.detach().abs().max() * identity if tested.scaled else identity
    )
    half = torch.linalg.solve_triangular(
        lower, long + 1e-3 * _SHORT / _LONG * long.detach().abs().max() * identity, upper=False
    )
    return torch.linalg.eigvalsh(torch.linalg.solve_triangular(lower, half.mT, upper=False)).min()


def _descended(tested: KernelUnderTest, manifold: Any, points: Tensor) -> Iterator[Tensor]:
    import geoopt

    moving = geoopt.ManifoldParameter(points[:_DESCENDING_POINTS].clone(), manifold=manifold)
    optimiser = geoopt.optim.RiemannianAdam([moving], lr=_RATE)
    for _ in range(_ROUNDS):
        for _ in range(_STEPS):
            with torch.enable_grad():
                (moving.grad,) = torch.autograd.grad(_indefiniteness(tested, moving), moving)
            optimiser.step()
        yield moving.detach().clone()


def moved_trials(tested: KernelUnderTest, points: Tensor) -> list[Trial]:
    """Trials on moved points, of which one refutes the kernel; or none."""
    spaces = [
        part.space for part, columns in tested.parts if isinstance(part, SpaceKernel) and columns is None
    ]
    try:
        manifold = spaces[0].to_geoopt().to(points.device)
    except (IndexError, NotImplementedError):
        return []
    for candidates in (_stretched(spaces[0], manifold, points), _descended(tested, manifold, points)):
        # A search ends where the points leave the range that the space can represent.
        with suppress(ValueError, NotImplementedError, NotPSDError, torch.linalg.LinAlgError):
            for moved in candidates:
                if any(trial.refutes for trial in tested.scan(moved, LENGTHSCALE_FACTORS[-7::3])):
                    return tested.scan(moved)
    return []
