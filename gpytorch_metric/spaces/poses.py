"""Rigid motions: a position and an orientation."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import masked_power, rowwise_squares
from ..inputs import as_floats, as_matching_floats, keeps_labels, require_rows
from ..inputs.columns import names_of
from ..special.tangent_frames import Frame
from ..validity import CompactSupport, Validity
from . import quaternions
from .arguments import finite_rows, require_count, require_length
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics, ProductGeodesics
from .geodesics.flat import Straight
from .geodesics.orthonormal import Turns
from .matrices import flat_rows
from .pairing import PairedSpace, Pairing
from .rotations import SpecialOrthogonal
from .tolerance import TOLERANCE, tolerance


@dataclass(frozen=True)
class SpecialEuclidean(PairedSpace, IsometricManifold):
    """Poses: ``n`` coordinates of position, then a row-major rotation matrix.

    The distance is ``sqrt(|shift|^2 + (rotation_weight * angle)^2)``; the chordal distance has the
    rotations' chord in place of the angle. Random points have standard normal positions.

    :param n: The dimension of the space that is moved.
    :param rotation_weight: The shift that counts as much as a turn of one radian.
    :raises ValueError: If ``n`` is too small or not a whole number, or the weight is not above zero.
    """

    n: int = 3
    rotation_weight: float = 1.0

    validity = Validity.NEITHER
    chord_bounds_distance = True

    def __post_init__(self) -> None:
        require_count(self, "n", smallest=2)
        require_length(self, "rotation_weight")

    @property
    def rotations(self) -> SpecialOrthogonal:
        """The space of the orientations."""
        return SpecialOrthogonal(self.n)

    @property
    def width(self) -> int:
        return self.n + self.n**2

    @property
    def embedding_width(self) -> int:
        return self.n + self.rotations.embedding_width

    @property
    def compact_support(self) -> CompactSupport | None:
        return CompactSupport(3, math.pi * self.rotation_weight) if self.n == 2 else None

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self._check_width(x, "Convert poses with from_pose, from_matrix or from_dual_quaternion. ")
        self._check_finite_rows(x)
        return x[..., : self.n], x[..., self.n :]

    def prepare(self, x: Tensor) -> Tensor:
        position, rotation = self._split(x)
        return torch.cat((position, self.rotations.prepare(rotation)), -1)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        shift = pairing.l2(x[..., : self.n], y[..., : self.n])
        angle = self.rotations.measure(x[..., self.n :], y[..., self.n :], pairing)
        return masked_power(torch.addcmul(shift * shift, angle, angle, value=self.rotation_weight**2), 0.5)

    @property
    def has_smooth_square(self) -> bool:
        return self.rotations.has_smooth_square

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        turn = self.rotations.squared_distance(x[..., self.n :], y[..., self.n :])
        return rowwise_squares(x[..., : self.n], y[..., : self.n]) + turn * self.rotation_weight**2

    def embed_prepared(self, x: Tensor) -> Tensor:
        rotation = self.rotations.embed_prepared(x[..., self.n :])
        return torch.cat((x[..., : self.n], rotation * self.rotation_weight), -1)

    def embed_checked(self, x: Tensor) -> Tensor:
        position, rotation = self._split(x)
        return torch.cat((position, self.rotations.embed_checked(rotation) * self.rotation_weight), -1)

    def tangent_frame(self, x: Tensor) -> Frame:
        position, rotation = self._split(x)
        turns = self.rotations.tangent_frame(rotation)
        turns = turns._replace(velocities=turns.velocities / self.rotation_weight)
        parts = (range(self.n), Frame.flat(position)), (range(self.n, self.width), turns)
        return Frame.of_product(parts, self.width)

    def geodesics(self) -> Geodesics:
        turns = Turns(self.n, self.rotation_weight * math.sqrt(0.5))
        return ProductGeodesics((Straight(), turns), (self.n, self.n**2))

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.cat((torch.randn(n, self.n, **options), self.rotations.random(n, **options)), -1)

    @keeps_labels
    def from_pose(self, position: Any, rotation: Any) -> Tensor:
        """Points from positions and rotations.

        :param position: ``(..., n)``, where the body's origin is.
        :param rotation: Matrices ``(..., n, n)``, or points of :attr:`rotations`.
        :return: Points ``(..., n + n * n)``.
        :raises ValueError: If the two do not broadcast, or a matrix is not a rotation.
        """
        position, rotation = as_matching_floats(position=position, rotation=rotation)
        position = finite_rows(position, "the positions", self.n)
        if rotation.shape[-2:] == (self.n, self.n):
            rotation = rotation.flatten(-2)
        rotation = self.rotations.to_matrix(torch.atleast_2d(rotation)).flatten(-2)
        try:
            rows = torch.broadcast_shapes(position.shape[:-1], rotation.shape[:-1])
        except RuntimeError:
            raise ValueError(
                f"There are {tuple(position.shape[:-1])} positions and {tuple(rotation.shape[:-1])} "
                "rotations. Give one of each per pose."
            ) from None
        return torch.cat((position.expand(*rows, -1), rotation.expand(*rows, -1)), -1)

    def to_pose(self, x: Any) -> tuple[Tensor, Tensor]:
        """The two parts of poses.

        :param x: Points ``(..., D)``.
        :return: Positions ``(..., n)`` and rotation matrices ``(..., n, n)``.
        :raises ValueError: Naming the first row that is not a point.
        """
        position, rotation = self._split(as_floats(x, "the points"))
        return position, self.rotations.to_matrix(rotation)

    @keeps_labels
    def from_matrix(self, matrices: Any) -> Tensor:
        """Points from homogeneous matrices, with the position in the last column.

        :param matrices: ``(..., n + 1, n + 1)``
        :return: Points ``(..., n + n * n)``.
        :raises ValueError: For another shape, or a matrix that is not a rigid motion.
        """
        size = self.n + 1
        matrices = flat_rows(matrices, size, size, self).unflatten(-1, (size, size))
        last = matrices[..., -1, :]
        require_rows(
            ((last - torch.eye(size, dtype=last.dtype, device=last.device)[-1]).abs() <= TOLERANCE).all(-1),
            "the matrices",
            lambda index: (
                f"ends in the row {last[index].tolist()}, but a rigid motion ends in [0, ..., 0, 1]. "
                "If that row holds the position, transpose the matrices."
            ),
        )
        return self.from_pose(matrices[..., :-1, -1], matrices[..., :-1, :-1])

    def to_matrix(self, x: Any) -> Tensor:
        """The homogeneous matrices of poses.

        :param x: Points ``(..., D)``.
        :return: Matrices ``(..., n + 1, n + 1)``.
        :raises ValueError: Naming the first row that is not a point.
        """
        position, rotation = self.to_pose(x)
        matrices = torch.nn.functional.pad(torch.cat((rotation, position.unsqueeze(-1)), -1), (0, 0, 0, 1))
        matrices[..., -1, -1] = 1
        return matrices

    @keeps_labels
    def from_dual_quaternion(self, q: Any, *, scalar_first: bool) -> Tensor:
        """Points in three dimensions from unit dual quaternions of either sign.

        :param q: ``(..., 8)``: the rotation's quaternion ``r``, and then ``position r / 2``.
        :param scalar_first: Whether a quaternion's scalar part comes first, or last.
        :return: Points ``(..., 12)``.
        :raises ValueError: If ``n`` is not 3, or a row is not a unit dual quaternion.
        """
        quaternions.require_order((names_of(q) or ())[:4], scalar_first)
        q = finite_rows(q, "the dual quaternions", 8)
        rotation = self.rotations.from_quaternion(q[..., :4], scalar_first=scalar_first)
        real, dual = (quaternions.with_scalar_first(part, scalar_first) for part in q.chunk(2, -1))
        overlap = (real * dual).sum(-1)
        require_rows(
            overlap.abs() <= tolerance(q) * (1 + torch.linalg.vector_norm(dual, dim=-1)),
            "the dual quaternions",
            lambda index: (
                f"is not a rigid motion: its two parts must be orthogonal, but their product is "
                f"{overlap[index].item():.3g}. For a quaternion and a position, use from_pose."
            ),
        )
        along = real[..., :1] * dual[..., 1:] - dual[..., :1] * real[..., 1:]
        position = along + torch.linalg.cross(real[..., 1:], dual[..., 1:])
        return torch.cat((2 * position / real.square().sum(-1, keepdim=True), rotation), -1)
