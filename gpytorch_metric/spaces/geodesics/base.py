"""What the geodesics of every manifold provide, and the mean that follows from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compute.transforms import refuse_trace
from ...linalg.implicit import is_followed, with_derivatives
from ...special.jets import Tangents

# How many of the points compete to be the start of the search for their mean.
_CANDIDATES = 16
_MOST_STEPS = 500
# The search ends at a step this small, as a share of the points' spread.
_CONVERGED = 1e-12
# The share of a squared spread that rounding may add to it.
_ROUNDING = 1e-12
# The longest step of the search, in multiples of the mean logarithm.
_LARGEST_RATE = 20.0


class Geodesics(ABC):
    """The geodesics of one metric, on float64 rows that broadcast.

    A velocity is the rate at which a row changes. The tangent vector that users write is ``unit`` times that,
    so that its length is a distance.
    """

    unit: float = 1.0

    @abstractmethod
    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        """Where the geodesic from ``x`` with a tangent ``velocity`` is at time one."""

    @abstractmethod
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The velocity at ``x`` of a shortest geodesic that is at ``y`` at time one."""

    def project(self, x: Tensor) -> Tensor:
        """Rows that are points up to rounding, as points."""
        return x

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        """A linear projection of any ``change`` of a row on the velocities at ``x``."""
        return change

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The metric's product ``(..., 1)`` of two velocities, up to a constant factor."""
        return (u * v).sum(-1, keepdim=True)

    def units(self, like: Tensor) -> Tensor:
        """The ``unit`` of each coordinate."""
        return like.new_full(like.shape[-1:], self.unit)

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        """A Frechet mean ``(..., 1, D)`` of points ``(..., n, D)``. Weights ``(..., n, 1)`` sum to one."""
        refuse_trace("the search for a mean")
        centre = self._descend(x.detach(), weights.detach())
        if not is_followed(x, weights):
            return centre

        def moved(offset: Tensor) -> Tensor:
            return self.exp(centre, self.tangent_part(centre, offset))

        def pull(offset: Tensor, x: Tensor = x, weights: Tensor = weights) -> Tensor:
            return self.tangent_part(centre, weighted_sum(self.log(moved(offset), x), weights))

        axes = coordinate_axes(centre)
        slopes = Tangents(0 * axes, axes).pushed(lambda offset: pull(offset, x.detach(), weights.detach()))
        # The pull does not change across the manifold. Its slope is taken as one there.
        jacobian = axes - self.tangent_part(centre, axes) - slopes.velocities.detach()
        inverse = torch.linalg.inv(jacobian.squeeze(-2).movedim(0, -2))
        return moved(with_derivatives(0 * centre, lambda offset: pull(offset) @ inverse, x, weights))

    def _pull(self, centre: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The mean logarithm of the points at a ``centre``, and their mean squared distance from it."""
        logs = self.log(centre, x)
        return weighted_sum(logs, weights), weighted_sum(self.inner(centre, logs, logs), weights)

    def _descend(self, x: Tensor, weights: Tensor) -> Tensor:
        """Barzilai and Borwein's descent. Karcher's whole steps diverge where the curvature is negative."""
        shares = torch.linspace(0.5, _CANDIDATES - 0.5, _CANDIDATES, dtype=x.dtype, device=x.device)
        rows = (weights.cumsum(-2) < shares / _CANDIDATES).sum(-2)
        starts = x.take_along_dim(rows.unsqueeze(-1), -2)
        spreads = torch.cat([self._pull(start, x, weights)[1] for start in starts.split(1, -2)], -2)
        centre = starts.take_along_dim(spreads.argmin(-2, keepdim=True), -2)
        pull, spread = self._pull(centre, x, weights)
        rate = torch.ones_like(spread)
        for _ in range(_MOST_STEPS):
            slope = self.inner(centre, pull, pull)
            moving = rate.square() * slope > _CONVERGED**2 * spread
            if not moving.any():
                break
            trial = self.project(self.exp(centre, rate * pull))
            next_pull, next_spread = self._pull(trial, x, weights)
            next_slope = -self.inner(trial, next_pull, self.log(trial, centre)) / rate
            better = moving & (next_spread <= spread * (1 + _ROUNDING)) & (next_slope.abs() != slope)
            secant = rate * slope / (slope - next_slope).clamp_min(rate * slope / _LARGEST_RATE)
            centre, pull = trial.where(better, centre), next_pull.where(better, pull)
            spread, rate = next_spread.where(better, spread), secant.where(better, rate / 4)
        return centre


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """The sum ``(..., 1, D)`` of rows ``(..., n, D)`` with weights ``(..., n, 1)``."""
    return (rows * weights).sum(-2, keepdim=True)


def coordinate_axes(x: Tensor) -> Tensor:
    """``(D, ..., D)``: a step along each coordinate, for each row of ``x``."""
    axes = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return axes.expand(*x.shape[:-1], -1, -1).movedim(-2, 0)


@dataclass(frozen=True)
class ProductGeodesics(Geodesics):
    """Several manifolds side by side, each with its number of columns."""

    factors: Sequence[Geodesics]
    widths: Sequence[int]

    def _split(self, *rows: Tensor) -> Iterator[tuple]:
        return zip(self.factors, *(side.split(list(self.widths), -1) for side in rows), strict=True)

    def _each(self, method: str, *rows: Tensor) -> Tensor:
        return torch.cat([getattr(factor, method)(*parts) for factor, *parts in self._split(*rows)], -1)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        return self._each("exp", x, velocity)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._each("log", x, y)

    def project(self, x: Tensor) -> Tensor:
        return self._each("project", x)

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        return self._each("tangent_part", *torch.broadcast_tensors(x, change))

    def units(self, like: Tensor) -> Tensor:
        return self._each("units", like)

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([factor.mean(part, weights) for factor, part in self._split(x)], -1)
