"""Great circles, on spheres and on the spaces that are made of them; and their hyperbolic twins."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compute.norms import masked_power
from ...inputs import require_rows
from .base import Geodesics

# Below this square, a series stands in for a function of its root, which has no derivative at zero.
_SMALL_SQUARE = 1e-3
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(6)]
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
_ARCSINE = [math.comb(2 * k, k) / (4**k * (2 * k + 1)) for k in range(6)]
# Closer to the antipode than this, rounding decides the direction.
_ANTIPODAL = 1e-13


def _of_root(
    squares: Tensor, function: Callable[[Tensor], Tensor], series: Sequence[float], sign: int = 1
) -> Tensor:
    """An even ``function`` of the root. The ``series`` is in powers of ``sign`` times the square."""
    small = squares < _SMALL_SQUARE
    powers, total = sign * squares.where(small, 0), torch.zeros_like(squares)
    for coefficient in reversed(series):
        total = total * powers + coefficient
    return total.where(small, function(squares.masked_fill(small, _SMALL_SQUARE).sqrt()))


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


@dataclass(frozen=True)
class GreatCircles(Geodesics):
    """On unit vectors. The way to an antipode leads through the first axis that is furthest from both."""

    unit: float = 1.0

    def project(self, x: Tensor) -> Tensor:
        return x / _dot(x, x).sqrt()

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        return change - x * _dot(x, change)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        squares = _dot(velocity, velocity)
        sinc = _of_root(squares, lambda angle: angle.sin() / angle, _SINC)
        return x * _of_root(squares, torch.cos, _COSINE) + velocity * sinc

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        cosine = _dot(x, y)
        behind = cosine < 0
        # The shorter chord keeps the digits that a projection of `y` itself would cancel.
        across = self.tangent_part(x, y - x.where(~behind, -x))
        squares = _dot(across, across)
        near = _of_root(squares, lambda sine: sine.atan2(cosine) / sine, _ARCSINE)
        axis = torch.arange(x.shape[-1], device=x.device) == x.abs().argmin(-1, keepdim=True)
        way = across.where(behind & (squares > _ANTIPODAL**2), self.tangent_part(x, axis.to(x.dtype)))
        return torch.where(
            behind, self.project(way) * masked_power(squares, 0.5).atan2(cosine), across * near
        )


class Lines(GreatCircles):
    """On unit vectors without a sign. At a right angle, the way leads to the vector as it was given."""

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return super().log(x, y.where(_dot(x, y) >= 0, -y))


class Probabilities(Geodesics):
    """The great circles of their roots, which are mirrored where a bin empties."""

    roots = GreatCircles()

    def project(self, x: Tensor) -> Tensor:
        return x / x.sum(-1, keepdim=True)

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        change = change.where(x > 0, 0)
        return change - x * change.sum(-1, keepdim=True)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        return self.roots.exp(masked_power(x, 0.5), velocity * masked_power(x, -0.5) / 2).square()

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        require_rows(
            ((x > 0) | (y <= 0)).all(-1),
            "x",
            lambda _: (
                "has an empty bin that is not empty in y, and no tangent vector fills it. Add a small count "
                "to every bin."
            ),
        )
        start = masked_power(x, 0.5)
        return 2 * start * self.roots.log(start, masked_power(y, 0.5))

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.roots.mean(masked_power(x, 0.5), weights).square()


def lift(spatial: Tensor) -> Tensor:
    """The points of the hyperboloid above spatial coordinates."""
    return torch.cat(((1 + spatial.square().sum(-1, keepdim=True)).sqrt(), spatial), -1)


@dataclass(frozen=True)
class Hyperbolas(Geodesics):
    """On the hyperboloid. Its Minkowski products would cancel far from the origin, so none is formed."""

    unit: float = 1.0

    def project(self, x: Tensor) -> Tensor:
        return lift(x[..., 1:])

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        x, change = torch.broadcast_tensors(x, change)
        return torch.cat((_dot(x[..., 1:], change[..., 1:]) / x[..., :1], change[..., 1:]), -1)

    def _at_origin(self, x: Tensor, velocity: Tensor) -> Tensor:
        """A velocity after the boost that takes ``x`` to the origin, where the metric is Euclidean."""
        return velocity[..., 1:] - x[..., 1:] * velocity[..., :1] / (1 + x[..., :1])

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return _dot(self._at_origin(x, u), self._at_origin(x, v))

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        squares = self.inner(x, velocity, velocity)
        sinhc = _of_root(squares, lambda length: length.sinh() / length, _SINC, -1)
        return self.project(x * _of_root(squares, torch.cosh, _COSINE, -1) + velocity * sinhc)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        x_scale, y_scale = 1 + x[..., :1], 1 + y[..., :1]
        in_ball = x[..., 1:] / x_scale - y[..., 1:] / y_scale
        excess = _dot(in_ball, in_ball) * x_scale * y_scale / 2  # cosh(d) - 1
        ratio = _of_root(excess * (excess + 2), lambda sinh: sinh.asinh() / sinh, _ARCSINE, -1)
        return self.tangent_part(x, (y - x - x * excess) * ratio)
