"""The geodesics of a space that has its own ``exp`` and ``log``, which is all that a mean needs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .base import Geodesics

OfPair = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class GivenGeodesics(Geodesics):
    """Functions of rows. Their velocities are taken as they are."""

    given_exp: OfPair
    given_log: OfPair
    distance: OfPair
    #: Only the derivatives of a mean need this.
    given_tangent_part: OfPair

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        return self.given_exp(x, velocity)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.given_log(x, y)

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        return self.given_tangent_part(x, change)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        along, across = (self.distance(x, self.exp(x, half)) for half in ((u + v) / 2, (u - v) / 2))
        return (along.square() - across.square()).unsqueeze(-1)
