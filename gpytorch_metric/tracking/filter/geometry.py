"""All that differs between two and three dimensions: rotations, and grids of directions."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...inputs import as_floats, require_finite
from ...spaces import SpecialOrthogonal, quaternions

# The cells of the grid of directions round a contour, and from pole to pole of a surface.
_CIRCLE_CELLS = 720
_POLAR_CELLS = 56
#: Added before a division, so that a zero weight, or a point at the centre or on the polar axis, is finite.
TINY = 1e-30


class Reading(NamedTuple):
    """A table's interpolated rows in the directions of some points, and the shape there."""

    #: ``(B, M, C)``, which the caller may overwrite.
    values: Tensor
    #: ``(B, M)``, the rows times the coefficients.
    radius: Tensor
    #: ``(B, M, dim)``, the radius's gradient along the circle or sphere, in world axes.
    slope: Tensor
    #: ``(B, M, angles)``, the radius's derivative in the orientation.
    turn: Tensor


class BodyAxes(ABC):
    """An orientation is a ``reference`` followed by a small turn ``angle``, which the filter estimates."""

    dim: int
    angles: int

    @abstractmethod
    def spread(self, n: int, like: Tensor) -> Tensor:
        """``n`` evenly spread unit vectors."""

    @abstractmethod
    def grid(self, like: Tensor) -> Tensor:
        """The unit vectors at which shapes are tabulated."""

    @abstractmethod
    def read(
        self,
        table: Tensor,
        coefficients: Tensor,
        rays: Tensor,
        angle: Tensor,
        reference: Tensor,
        first: int = 0,
    ) -> Reading:
        """Interpolate ``table`` along unit vectors ``rays`` in world axes, keeping columns from ``first``."""

    @abstractmethod
    def rotation(self, angle: Tensor, reference: Tensor) -> Tensor:
        """The matrices from body to world axes."""

    @abstractmethod
    def from_rotation(self, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """The angle and the reference of rotation matrices."""

    @abstractmethod
    def as_rotation(self, orientation: ArrayLike) -> Tensor:
        """Rotation matrices from the orientations that users give."""

    @abstractmethod
    def facing(self, nose: Tensor) -> Tensor:
        """Upright rotations whose x axis is along ``nose``."""

    @abstractmethod
    def nose(self, angle: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """The body's x axis ``(B, dim, 1)``, and its derivative in the angle."""

    @abstractmethod
    def moment(self, arm: Tensor, direction: Tensor) -> Tensor:
        """``(..., angles)``, how far a turn moves the point ``arm`` along ``direction``, all in body axes."""

    def absorb(self, angle: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """The reference after a turn, the turn's matrix and its right Jacobian; ``None`` if angles add."""
        return None

    def between(self, start: Tensor, end: Tensor) -> Tensor | float:
        """The turn from one reference to another."""
        return 0.0


class Planar(BodyAxes):
    """The angle is the whole heading, and the reference is empty."""

    dim, angles = 2, 1

    def spread(self, n: int, like: Tensor) -> Tensor:
        angles = torch.arange(n, dtype=like.dtype, device=like.device) * (2 * math.pi / n)
        return torch.stack((angles.cos(), angles.sin()), -1)

    def grid(self, like: Tensor) -> Tensor:
        directions = self.spread(_CIRCLE_CELLS, like)
        return torch.cat((directions, directions[:1]))

    def read(
        self,
        table: Tensor,
        coefficients: Tensor,
        rays: Tensor,
        angle: Tensor,
        reference: Tensor,
        first: int = 0,
    ) -> Reading:
        x, y = rays.unbind(-1)
        per_radian = _CIRCLE_CELLS / (2 * math.pi)
        place = (torch.atan2(y, x) - angle) * per_radian
        cell = place.detach().floor()
        index = cell.long() % _CIRCLE_CELLS
        # Reading the radii first saves passes over the much larger table of features.
        radii = coefficients.squeeze(-1) @ table.mT
        start, end, share = radii.gather(1, index), radii[:, 1:].gather(1, index), place - cell
        kept = table[:, first:]
        values = torch.embedding(kept, index).lerp_(torch.embedding(kept[1:], index), share.unsqueeze(-1))
        turn = ((start - end) * per_radian).unsqueeze(-1)
        return Reading(values, torch.lerp(start, end, share), turn * torch.stack((y, -x), -1), turn)

    def rotation(self, angle: Tensor, reference: Tensor) -> Tensor:
        return torch.cat(self.nose(angle, reference), -1)

    def from_rotation(self, rotation: Tensor) -> tuple[Tensor, Tensor]:
        return torch.atan2(rotation[:, 1, :1], rotation[:, 0, :1]), rotation[:, :0, :0]

    def as_rotation(self, orientation: ArrayLike) -> Tensor:
        angle = as_floats(orientation, "orientation").double()
        require_finite(angle, "orientation")
        return self.rotation(angle.unsqueeze(-1), angle)

    def facing(self, nose: Tensor) -> Tensor:
        return self.rotation(torch.atan2(nose[:, 1:], nose[:, :1]), nose)

    def nose(self, angle: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        cosine, sine = angle.cos(), angle.sin()
        return torch.stack((cosine, sine), -2), torch.stack((-sine, cosine), -2)

    def moment(self, arm: Tensor, direction: Tensor) -> Tensor:
        return arm[..., :1] * direction[..., 1:] - arm[..., 1:] * direction[..., :1]


def exponential(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The rotations of rotation vectors ``(B, 3)``, and their right Jacobians."""
    identity = torch.eye(3, dtype=vectors.dtype, device=vectors.device)
    cross = torch.linalg.cross(identity[None], vectors[:, None])
    # Below this angle the coefficients are constant, to within the rounding of the terms that they scale.
    angle = vectors.square().sum(-1).clamp_min(1e-12).sqrt()[:, None, None]
    first, second = angle.sin() / angle, 2 * ((angle / 2).sin() / angle).square()
    twice = cross @ cross
    return identity + first * cross + second * twice, identity - second * cross + (
        1 - first
    ) / angle.square() * twice


class Spatial(BodyAxes):
    """The rotation is ``reference @ Exp(angle)``, and the angle is zero between updates."""

    dim, angles = 3, 3

    def spread(self, n: int, like: Tensor) -> Tensor:
        index = torch.arange(n, dtype=like.dtype, device=like.device)
        return _direction(torch.acos(1 - (2 * index + 1) / n), index * (math.pi * (3 - math.sqrt(5))))

    def grid(self, like: Tensor) -> Tensor:
        steps = torch.arange(2 * _POLAR_CELLS + 1, dtype=like.dtype, device=like.device) * (
            math.pi / _POLAR_CELLS
        )
        return _direction(*torch.cartesian_prod(steps[: _POLAR_CELLS + 1], steps - math.pi).unbind(-1))

    def read(
        self,
        table: Tensor,
        coefficients: Tensor,
        rays: Tensor,
        angle: Tensor,
        reference: Tensor,
        first: int = 0,
    ) -> Reading:
        turned, jacobian = exponential(angle)
        rotation = reference @ turned
        body = rays @ rotation + TINY
        x, y, z = body.unbind(-1)
        from_axis, per_radian, row = torch.hypot(x, y), _POLAR_CELLS / math.pi, 2 * _POLAR_CELLS + 1
        south, east = torch.atan2(from_axis, z) * per_radian, torch.atan2(y, x) * per_radian + _POLAR_CELLS
        ring = south.detach().floor().clamp(0, _POLAR_CELLS - 1)
        sector = east.detach().floor().clamp(0, row - 2)
        index, down, across = (
            (ring * row + sector).long(),
            (south - ring)[..., None],
            (east - sector)[..., None],
        )
        corners = [torch.embedding(table[shift:], index) for shift in (0, 1, row, row + 1)]
        kept = [corner[..., first:] for corner in corners]
        values = kept[0].lerp(kept[1], across).lerp_(kept[2].lerp(kept[3], across), down)
        a, b, c, d = ((coefficients.mT @ corner.mT).mT for corner in corners)
        southward = torch.lerp(c - a, d - b, across) * per_radian
        # The floor keeps the rounding of the pole's equal rows from passing for a slope.
        eastward = torch.lerp(b - a, d - c, down) * per_radian / from_axis.clamp_min(1e-9)[..., None]
        to_east = torch.stack((-y, x, torch.zeros_like(z)), -1) / from_axis[..., None]
        slope = eastward * to_east + southward * torch.linalg.cross(to_east, body)
        radius = torch.lerp(a.lerp(b, across), c.lerp(d, across), down).squeeze(-1)
        return Reading(values, radius, slope @ rotation.mT, torch.linalg.cross(slope, body) @ jacobian)

    def rotation(self, angle: Tensor, reference: Tensor) -> Tensor:
        return reference @ exponential(angle)[0]

    def from_rotation(self, rotation: Tensor) -> tuple[Tensor, Tensor]:
        return rotation.new_zeros(len(rotation), 3), rotation

    def as_rotation(self, orientation: ArrayLike) -> Tensor:
        matrices = as_floats(orientation, "orientation").double()
        if matrices.shape[-2:] != (3, 3):
            raise ValueError(
                f"In 3-D the orientation is a 3 x 3 rotation matrix, not of shape {tuple(matrices.shape)}. "
                "Convert it with SpecialOrthogonal(3).from_quaternion or from_rotvec, and then to_matrix."
            )
        return SpecialOrthogonal(3).from_matrix(matrices).view(matrices.shape)

    def facing(self, nose: Tensor) -> Tensor:
        x, y, z = (nose + TINY).unbind(-1)
        polar, azimuth = torch.atan2(torch.hypot(x, y), z), torch.atan2(y, x)
        forward, up = _direction(polar, azimuth), _direction(polar - math.pi / 2, azimuth)
        return torch.stack((forward, torch.linalg.cross(up, forward), up), -1)

    def nose(self, angle: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        forward, left, up = reference.split(1, -1)
        return forward, torch.cat((torch.zeros_like(up), -up, left), -1)

    def moment(self, arm: Tensor, direction: Tensor) -> Tensor:
        return torch.linalg.cross(arm, direction.expand_as(arm))

    def absorb(self, angle: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        turned, jacobian = exponential(angle)
        return reference @ turned, turned, jacobian

    def between(self, start: Tensor, end: Tensor) -> Tensor:
        q = quaternions.from_rotations((start.mT @ end).flatten(-2))
        q = torch.where(q[:, :1] < 0, -q, q)
        half = torch.atan2(torch.linalg.vector_norm(q[:, 1:], dim=-1, keepdim=True), q[:, :1])
        return 2 * q[:, 1:] / torch.sinc(half / math.pi)


def _direction(polar: Tensor, azimuth: Tensor) -> Tensor:
    return torch.stack((polar.sin() * azimuth.cos(), polar.sin() * azimuth.sin(), polar.cos()), -1)
