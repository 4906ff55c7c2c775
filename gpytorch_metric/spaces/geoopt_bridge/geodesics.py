"""Our geodesics in the coordinates of geoopt's manifolds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...special.jets import Tangents
from ..geodesics.base import Geodesics
from ..geodesics.flat import Straight
from .factors import Factor, StereographicFactor


@dataclass(frozen=True)
class ConvertedGeodesics(Geodesics):
    """On one factor. Its tangent vectors are velocities, as geoopt's are."""

    factor: Factor

    def _ours(self, x: Tensor) -> tuple[Geodesics, Tensor]:
        geodesics = self.factor.space_of(x).geodesics()
        return geodesics, geodesics.project(self.factor.to_ours(x))

    def _to_ours(self, x: Tensor, velocity: Tensor) -> Tensor:
        return Tangents(*torch.broadcast_tensors(x, velocity)).pushed(self.factor.to_ours).velocities

    def _from_ours(self, x: Tensor, velocity: Tensor) -> Tensor:
        return Tangents(*torch.broadcast_tensors(x, velocity)).pushed(self.factor.from_ours).velocities

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        geodesics, start = self._ours(x)
        return self._from_ours(start, geodesics.tangent_part(start, self._to_ours(x, change)))

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        geodesics, start = self._ours(x)
        return self.factor.from_ours(geodesics.exp(start, self._to_ours(x, velocity)))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        geodesics, start = self._ours(x)
        return self._from_ours(start, geodesics.log(start, self._ours(y)[1]))

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        geodesics, points = self._ours(x)
        return self.factor.from_ours(geodesics.mean(points, weights))


@dataclass(frozen=True)
class NearlyStraight(Straight):
    """The lines at a learned curvature of zero, with the gradient that lets it leave zero."""

    k: Tensor

    def _bend(self, x: Tensor, step: Tensor) -> Tensor:
        return self.k * (2 * self.inner(x, x, step) * step + self.inner(x, step, step) * (step / 3 - x))

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        return x + velocity + self._bend(x, velocity)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x - self._bend(x, y - x)

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        centre = super().mean(x, weights)
        return centre + super().mean(self.log(centre, x), weights)


def geodesics_of(factor: Factor) -> Geodesics:
    """The geodesics of a factor at its present curvature."""
    if isinstance(factor, StereographicFactor) and isinstance(factor.k, Tensor) and factor.k == 0:
        return NearlyStraight(factor.k)
    return ConvertedGeodesics(factor)
