"""A function of two points with its derivatives along a direction at each, and the rules for those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.batches import broadcast
from ..compute.norms import pairwise_squares
from ..compute.recompute import hidden_sources
from .squares import OfPairs, Radial


class Tangents(NamedTuple):
    """Points, each with a velocity in the same coordinates: both ``(..., N, D)``."""

    points: Tensor
    velocities: Tensor

    def columns(self, columns: slice | list[int]) -> Tangents:
        return Tangents(self.points[..., columns], self.velocities[..., columns])

    def split(self, widths: list[int]) -> list[Tangents]:
        return list(map(Tangents, self.points.split(widths, -1), self.velocities.split(widths, -1)))

    def pushed(self, function: Callable[[Tensor], Tensor]) -> Tangents:
        """The images under a function of each row, and their velocities."""
        tracking = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracking):
            points, velocities = self.points.clone(), self.velocities.clone()
            with torch.enable_grad():
                times = points.new_zeros(*points.shape[:-1], 1, requires_grad=True)
                images = function(torch.addcmul(points, times, velocities))
                tracking = tracking and bool(hidden_sources(images, [times]))
                # A backward pass is linear in its input, so that its own backward pass is a forward one.
                probe = torch.zeros_like(images, requires_grad=True)
                pulled = _derivative(images * probe, times, True)
                return Tangents(images if tracking else images.detach(), _derivative(pulled, probe, tracking))


def _derivative(values: Tensor, variable: Tensor, tracking: bool) -> Tensor:
    """That of each of the ``values`` in its own entry of ``variable``."""
    if not values.requires_grad:
        return torch.zeros_like(variable)
    (found,) = torch.autograd.grad(
        values.sum(), variable, retain_graph=True, create_graph=tracking, allow_unused=True
    )
    return torch.zeros_like(variable) if found is None else found


@dataclass(frozen=True)
class Jet:
    """For all pairs, ``(..., N, M)``: a value, its derivative as either point moves, and as both do."""

    value: Tensor
    left: Tensor
    right: Tensor
    both: Tensor

    def __add__(self, other: Jet) -> Jet:
        return Jet(*map(torch.add, vars(self).values(), vars(other).values()))

    def __mul__(self, other: Jet | Tensor | float) -> Jet:
        if not isinstance(other, Jet):
            return Jet(*(part * other for part in vars(self).values()))
        both = torch.addcmul(self.both * other.value, self.value, other.both)
        return Jet(
            self.value * other.value,
            torch.addcmul(self.left * other.value, self.value, other.left),
            torch.addcmul(self.right * other.value, self.value, other.right),
            both.addcmul(self.left, other.right).addcmul(self.right, other.left),
        )

    def weighted(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The covariances of slopes plus values times weights, ``(..., N, 1)`` and ``(..., 1, M)``."""
        return self.both.addcmul(self.left, columns).addcmul(self.right.addcmul(self.value, columns), rows)

    def then(self, radial: Radial) -> Jet:
        """The chain rule, for the jet of a squared distance."""
        roots = self.value.detach().sqrt()
        slope, both = self._chained(radial, roots)
        return Jet(radial(self.value, roots), slope * self.left, slope * self.right, both)

    def mixed(self, radial: Radial) -> Tensor:
        """``then(radial).both`` alone."""
        return self._chained(radial, self.value.detach().sqrt())[1]

    def _chained(self, radial: Radial, roots: Tensor) -> tuple[Tensor, Tensor]:
        slope, bend = radial.derivative(self.value, roots), radial.derivative.derivative(self.value, roots)
        return slope, torch.addcmul(slope * self.both, bend * self.left, self.right)


def squared_chord_jet(x: Tangents, y: Tangents) -> Jet:
    """That of ``|x - y|^2``."""
    # Far from the origin, the products would cancel.
    origin = x.points[..., :1, :].detach() if x.points.shape[-2] else 0
    rows, columns, u, v = x.points - origin, y.points - origin, 2 * x.velocities, 2 * y.velocities
    left = (rows * u).sum(-1, keepdim=True) - u @ columns.mT
    right = (columns * v).sum(-1).unsqueeze(-2) - rows @ v.mT
    return Jet(pairwise_squares(x.points, y.points), left, right, u @ -y.velocities.mT)


def product_jet(x: Tangents, y: Tangents) -> Jet:
    """That of ``x . y``."""
    return Jet(*(rows @ columns.mT for columns in y for rows in x))


def autograd_jet(matching: OfPairs, x: Tangents, y: Tangents, batch_shape: tuple[int, ...] = ()) -> Jet:
    """That of any function of matching rows, ``(..., P, D) -> (..., P)``, with right second derivatives.

    :param batch_shape: The batch shape that the function adds to those of the points.
    """
    tracking = torch.is_grad_enabled()
    pairs = x.points.shape[-2], y.points.shape[-2]
    shape = (*broadcast(x.points.shape[:-2], y.points.shape[:-2], batch_shape), *pairs)
    with torch.inference_mode(False), torch.set_grad_enabled(tracking):
        rows, columns = [part.clone().unsqueeze(-2) for part in x], [part.clone().unsqueeze(-3) for part in y]
        with torch.enable_grad():
            # Each pair has two times of its own, so that one backward pass serves all pairs.
            times = [x.points.new_zeros(shape, requires_grad=True) for _ in range(2)]
            moved = (
                torch.addcmul(points, own.unsqueeze(-1), velocities).flatten(-3, -2)
                for own, (points, velocities) in zip(times, (rows, columns), strict=True)
            )
            value = matching(*moved).unflatten(-1, pairs)
            tracking = tracking and bool(hidden_sources(value, times))
            left = _derivative(value, times[0], True)
            parts = value, left, _derivative(value, times[1], tracking), _derivative(left, times[1], tracking)
    return Jet(*(part if tracking else part.detach() for part in parts))
