"""geoopt's manifolds as our spaces of unit size, a change of coordinates and a unit of length."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor

from ...inputs import require_finite
from ...special.jets import Tangents
from ...special.tangent_frames import Frame
from ...validity import Validity
from ..base import BuiltinSpace, Space
from ..euclidean import Euclidean
from ..frames import Stiefel
from ..geodesics.round import lift
from ..hyperbolic import Hyperbolic
from ..pairing import MATCHING, Pairing
from ..spd import SPD, LogEuclideanSPD
from ..sphere import Sphere

# Measuring prepared points does not depend on the space's dimension; 4 is valid for every factor.
ANY_WIDTH = 4


class CurvatureError(ValueError, NanError):
    """The points do not exist at this curvature. As a ``NanError``, it makes ``fit`` take a shorter step."""


@dataclass(frozen=True)
class Factor(ABC):
    """One manifold, alone or in a product. Its numbers are tensors if they are being learned.

    :param shape: The shape of a point, which most geoopt manifolds do not know.
    """

    shape: tuple[int, ...] | None
    scale: Any = 1.0

    @property
    def width(self) -> int | None:
        return math.prod(self.shape) if self.shape else None

    @property
    def validity(self) -> Validity:
        return self.space(self.width or ANY_WIDTH).validity

    @property
    def unit(self) -> Any:
        """The length of one unit of :meth:`space`."""
        return self.scale

    @property
    def is_plain(self) -> bool:
        """Whether :meth:`space` has the same points and the same distance."""
        return self.unit == 1

    @abstractmethod
    def space(self, width: int) -> BuiltinSpace:
        """Our space for geoopt's points of this width."""

    def space_of(self, x: Tensor) -> BuiltinSpace:
        """:meth:`space` for these points of geoopt's."""
        return self.space(x.shape[-1])

    def to_ours(self, x: Tensor) -> Tensor:
        """geoopt's coordinates as points of :meth:`space`."""
        return x

    def from_ours(self, x: Tensor) -> Tensor:
        """The inverse of :meth:`to_ours`."""
        return x

    def _metric(self, chordal: bool, width: int = ANY_WIDTH) -> Space:
        return self.space(width).chordal if chordal else self.space(width)

    def prepare(self, x: Tensor, chordal: bool) -> Tensor:
        return self._metric(chordal, x.shape[-1]).prepare(self.to_ours(x))

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing, chordal: bool) -> Tensor:
        return pairing.distance(self._metric(chordal), x, y) * self.unit

    def tangent_frame(self, x: Tensor, chordal: bool) -> Frame:
        """Its axes are geoopt's own tangent vectors of length one.

        :param x: Points ``(..., D)``.
        :return: A frame, whose ``velocities`` ``(..., d, D)`` are the ``d`` directions, and whose ``vectors``
            turns slopes along them into a gradient.
        :raises ValueError: Naming the first row that is not a point.
        """
        ours = self.to_ours(x)
        velocities = self._metric(chordal, x.shape[-1]).tangent_frame(ours).velocities / self.unit
        moved = Tangents(ours.unsqueeze(-2).expand_as(velocities), velocities).pushed(self.from_ours)
        return Frame.riemannian(moved.velocities)

    def has_smooth_square(self, chordal: bool) -> bool:
        return self._metric(chordal).has_smooth_square

    def squared(self, x: Tensor, y: Tensor, chordal: bool) -> Tensor:
        """The smooth square of :meth:`measure`, for matching rows."""
        return self._metric(chordal).squared_distance(x, y) * self.unit**2


class EuclideanFactor(Factor):
    def space(self, width: int) -> BuiltinSpace:
        return Euclidean(width)


class SphereFactor(Factor):
    def space(self, width: int) -> BuiltinSpace:
        return Sphere(width - 1)


def matrix_size(width: int) -> int:
    """The size of the square matrix in a flat row."""
    size = math.isqrt(width)
    if size * size != width:
        raise ValueError(
            f"Every row here has {width} numbers, which do not make a square matrix. Flatten matrices with "
            "x.flatten(-2), and give the shape of any others with as_space(manifold, shape=(rows, columns))."
        )
    return size


class AffineInvariantFactor(Factor):
    def space(self, width: int) -> BuiltinSpace:
        return SPD(matrix_size(width))


class LogEuclideanFactor(Factor):
    def space(self, width: int) -> BuiltinSpace:
        return LogEuclideanSPD(matrix_size(width))


class StiefelFactor(Factor):
    def space(self, width: int) -> BuiltinSpace:
        return Stiefel(*self.shape) if self.shape else Stiefel(width, 1)

    def prepare(self, x: Tensor, chordal: bool) -> Tensor:
        return self.space_of(x).prepare(x)

    def space_of(self, x: Tensor) -> BuiltinSpace:
        if self.shape or not x.numel():
            return super().space_of(x)
        require_finite(x, "the points", row_dims=1)
        # Each column has unit length, so a point's squared length counts them.
        width, columns = x.shape[-1], round(x.detach().square().sum(-1).median().item())
        if not columns or width % columns or columns**2 > width:
            raise ValueError(
                f"These rows of {width} numbers are not matrices with orthonormal columns. Flatten matrices "
                "with x.flatten(-2); as_space(manifold, shape=(n, k)) will name the row at fault."
            )
        return Stiefel(width // columns, columns)


@dataclass(frozen=True)
class LorentzFactor(Factor):
    """The hyperboloid ``t^2 - |x|^2 = k``."""

    k: Any = 1.0

    @property
    def unit(self) -> Any:
        return self.scale * self.k**0.5

    @property
    def is_plain(self) -> bool:
        return self.scale == self.k == 1

    def space(self, width: int) -> BuiltinSpace:
        return Hyperbolic(width - 1)

    def to_ours(self, x: Tensor) -> Tensor:
        if not self.k > 0:
            raise CurvatureError(
                f"geoopt.Lorentz needs a positive k, not {self.k:g}. Train in smaller steps."
            )
        x = x / self.k**0.5
        # A learned k moves the hyperboloid away from the data, so recompute the first coordinate.
        return lift(x[..., 1:]) if isinstance(self.k, Tensor) else x

    def from_ours(self, x: Tensor) -> Tensor:
        return x * self.k**0.5


@dataclass(frozen=True)
class StereographicFactor(Factor):
    """The stereographic projection of the space of curvature ``k``, of either sign or zero."""

    k: Any = 0.0

    @property
    def validity(self) -> Validity:
        # Training may change the sign, and this is the class that holds for both.
        return Validity.NEGATIVE_TYPE if isinstance(self.k, Tensor) else super().validity

    @property
    def unit(self) -> Any:
        return self.scale * (2 if self.k == 0 else abs(self.k) ** -0.5)

    @property
    def is_plain(self) -> bool:
        return False

    def space(self, width: int) -> BuiltinSpace:
        return Euclidean(width) if self.k == 0 else Sphere(width) if self.k > 0 else Hyperbolic(width)

    def to_ours(self, x: Tensor) -> Tensor:
        if self.k == 0:
            return x
        require_finite(x, "the points", row_dims=1)
        unit = x.double().contiguous() * abs(self.k) ** 0.5
        if self.k < 0:
            try:
                lifted = Hyperbolic(x.shape[-1]).from_poincare(unit)
            except ValueError as error:
                raise CurvatureError(
                    f"{error} At curvature {self.k:g} the radius is {(-self.k) ** -0.5:g}."
                ) from None
            return lifted.view(*x.shape[:-1], x.shape[-1] + 1).to(x.dtype)
        squared = unit.square().sum(-1, keepdim=True)
        return (torch.cat((1 - squared, 2 * unit), -1) / (1 + squared)).to(x.dtype)

    def from_ours(self, x: Tensor) -> Tensor:
        return x if self.k == 0 else x[..., 1:] / ((1 + x[..., :1]) * abs(self.k) ** 0.5)

    def _leaving_zero(self, x: Tensor, y: Tensor, pairing: Pairing, chordal: bool) -> Tensor | None:
        """At a learned curvature of zero, a factor of one with the gradient that lets it leave zero."""
        if not (isinstance(self.k, Tensor) and self.k == 0):
            return None
        lengths = pairing.align(x.square().sum(-1, keepdim=True), y.square().sum(-1, keepdim=True))
        bend = 0 if chordal else pairing.squared_l2(x, y) / 6
        return 1 + self.k * (bend - torch.add(*lengths).squeeze(-1) / 2)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing, chordal: bool) -> Tensor:
        distances, one = super().measure(x, y, pairing, chordal), self._leaving_zero(x, y, pairing, chordal)
        return distances if one is None else distances * one

    def squared(self, x: Tensor, y: Tensor, chordal: bool) -> Tensor:
        squares, one = super().squared(x, y, chordal), self._leaving_zero(x, y, MATCHING, chordal)
        return squares if one is None else squares * one.square()
