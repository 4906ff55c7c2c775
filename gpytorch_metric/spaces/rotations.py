"""Rotations in any dimension."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import is_readable
from ..inputs import as_floats, keeps_labels, require_rows
from ..inputs.columns import names_of
from ..linalg.batched import orthonormalised, singular_values
from ..special.tangent_frames import Frame, matrix_basis
from ..validity import CompactSupport, Validity
from . import quaternions
from .arguments import finite_rows, finite_turns, require_count
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.orthonormal import Turns
from .matrices import flat_rows, orthonormal_columns
from .pairing import PairedSpace, Pairing
from .projective import half_line_angle
from .spectra.base import Spectrum
from .spectra.groups import GroupSpectrum
from .spectra.root_systems import Orthogonal
from .spectra.round import Round, RoundSpectrum
from .sphere import half_angle, unit_vectors


@dataclass(frozen=True)
class SpecialOrthogonal(PairedSpace, IsometricManifold):
    r"""Rotation matrices, row-major, in rows of ``n * n`` numbers.

    The distance is the angle of the rotation from one to the other; for ``n > 3``, the l2 norm of its
    angles. The chordal distance is the Frobenius distance over ``sqrt 2``.

    That is :math:`d(X, Y) = \lVert \log(X^\top Y) \rVert_F / \sqrt 2`. The group is curved for ``n > 2``, so
    a smooth kernel must be chordal or intrinsic: see `Feragen, Lauze and Hauberg (2015)
    <https://arxiv.org/abs/1411.0296>`__.

    >>> rotations = gm.SpecialOrthogonal(3)
    >>> x, y = rotations.from_rotvec([[0.0, 0.0, 0.2], [0.0, 0.0, 0.7]])
    >>> round(rotations.distance(x, y).item(), 3)
    0.5

    :param n: The size of the matrices.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    n: int = 3

    chord_bounds_distance = True

    def __post_init__(self) -> None:
        require_count(self, "n", smallest=2)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.NEGATIVE_TYPE if self.n == 2 else Validity.NEITHER

    @property
    def width(self) -> int:
        return self.n**2

    @property
    def embedding_width(self) -> int:
        return 2 if self.n == 2 else self.n**2

    @property
    def compact_support(self) -> CompactSupport | None:
        return CompactSupport(math.comb(self.n, 2), math.pi) if self.n <= 3 else None

    def to_matrix(self, x: Any) -> Tensor:
        """The nearest rotation matrices.

        :param x: Points ``(..., D)``.
        :return: Matrices ``(..., n, n)``.
        :raises ValueError: Naming the first row that is not a point.
        """
        x = as_floats(x, "the points")
        self._check_width(x, "Convert rotations with from_matrix, from_quaternion or from_rotvec. ")
        matrices = orthonormal_columns(
            x, self.n, "Remove any scale or shear, and keep learned points on the manifold with to_geoopt()."
        )
        if is_readable(x):
            require_rows(
                torch.linalg.det(matrices.detach()) > 0,
                "the points",
                lambda _: "is a reflection, with determinant -1, not a rotation. Negate one of its axes.",
            )
        return matrices

    def prepare(self, x: Tensor) -> Tensor:
        """The cosine and sine for ``n = 2``, a unit quaternion for ``n = 3``, and else the matrix.

        :meta private:
        """
        matrices = self.to_matrix(x)
        if self.n == 2:
            return matrices[..., 0].contiguous()
        return quaternions.from_rotations(matrices.flatten(-2)) if self.n == 3 else matrices.flatten(-2)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if self.n == 2:
            return 2 * half_angle(x, y, pairing.l2)
        if self.n == 3:
            return 4 * half_line_angle(x, y, pairing)

        def from_singular_values(x: Tensor, y: Tensor) -> Tensor:
            x, y = (side.unflatten(-1, (self.n, self.n)) for side in pairing.align(x, y))
            # Those of X -+ Y are twice the sines and cosines of the half angles, each angle twice.
            halves = torch.atan2(singular_values(x - y), singular_values(x + y).flip(-1))
            return torch.linalg.vector_norm(halves, dim=-1) * math.sqrt(2)

        return pairing.in_tiles(from_singular_values, x, y, 8 * self.width)

    @property
    def has_smooth_square(self) -> bool:
        """Several angles come from singular values, which have no derivatives where they meet.

        :meta private:
        """
        return self.n <= 3

    def embed_prepared(self, x: Tensor) -> Tensor:
        if self.n == 2:
            return x
        return (quaternions.to_rotations(x) if self.n == 3 else x) * math.sqrt(0.5)

    def embed_checked(self, x: Tensor) -> Tensor:
        return self.prepare(x) if self.n == 2 else self.to_matrix(x).flatten(-2) * math.sqrt(0.5)

    def tangent_frame(self, x: Tensor) -> Frame:
        axes = self.to_matrix(x).unsqueeze(-3) @ matrix_basis(self.n, x, skew=True)
        return Frame.orthonormal(axes.flatten(-2), math.sqrt(0.5))

    def spectrum(self) -> Spectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        if self.n > 3:
            return GroupSpectrum(self, Orthogonal(self.n))
        if self.n == 2:
            return RoundSpectrum(self, Round(1, antipodal=False))
        # A rotation turns by twice the angle between its quaternions.
        return RoundSpectrum(self, Round(3, antipodal=True), radius=2.0)

    def geodesics(self) -> Geodesics:
        return Turns(self.n, math.sqrt(0.5))

    def random(self, n: int, **options: Any) -> Tensor:
        matrices = orthonormalised(torch.randn(n, self.n, self.n, **options))
        matrices[..., 0] *= torch.linalg.det(matrices).sign().unsqueeze(-1)
        return matrices.flatten(-2)

    @keeps_labels
    def from_matrix(self, matrices: Any) -> Tensor:
        """Points from rotation matrices.

        :param matrices: ``(..., n, n)``
        :return: Points ``(..., n * n)``.
        :raises ValueError: For another shape, or a matrix that is not a rotation, such as a reflection.
        """
        return self.to_matrix(flat_rows(matrices, self.n, self.n, self)).flatten(-2)

    @keeps_labels
    def from_quaternion(self, q: Any, *, scalar_first: bool) -> Tensor:
        """Points from unit quaternions of either sign: ``(w, x, y, z)``, or else ``(x, y, z, w)``.

        :param q: Quaternions ``(..., 4)``.
        :param scalar_first: Whether a quaternion's scalar part comes first, or last.
        :return: Points ``(..., 9)``.
        :raises ValueError: If ``n`` is not 3, a quaternion's length is not one, or the names of a table's
            columns show another order.
        """
        self._require_size(3, "Quaternions")
        quaternions.require_order(names_of(q), scalar_first)
        q = finite_rows(q, "the quaternions", 4)
        q = unit_vectors(q, "the quaternions", "Divide each by its length.")
        return quaternions.to_rotations(quaternions.with_scalar_first(q, scalar_first))

    def to_quaternion(self, x: Any, *, scalar_first: bool) -> Tensor:
        """Unit quaternions, with a scalar part of at least zero.

        :param x: Points ``(..., D)``.
        :param scalar_first: Whether a quaternion's scalar part comes first, or last.
        :return: Quaternions ``(..., 4)``.
        :raises ValueError: If ``n`` is not 3, or a row is not a rotation.
        """
        self._require_size(3, "Quaternions")
        q = self.prepare(x)
        q = torch.where(q[..., :1] < 0, -q, q)
        return q if scalar_first else q.roll(-1, -1)

    @keeps_labels
    def from_rotvec(self, vectors: Any) -> Tensor:
        """Points from rotation vectors: the axis times the angle in radians.

        :param vectors: ``(..., 3)``
        :return: Points ``(..., 9)``.
        :raises ValueError: If ``n`` is not 3, for another shape, or for an angle too large to be one.
        """
        self._require_size(3, "Rotation vectors")
        vectors = finite_turns(vectors, "the rotation vectors", 3)
        return quaternions.to_rotations(quaternions.from_rotation_vectors(vectors))

    @keeps_labels
    def from_angle(self, angles: Any) -> Tensor:
        """Rotations of the plane from anticlockwise angles.

        :param angles: ``(...)``, in radians and in any winding.
        :return: Points ``(..., 4)``.
        :raises ValueError: If ``n`` is not 2, or an angle is not finite.
        """
        self._require_size(2, "Single angles")
        angles = torch.atleast_1d(as_floats(angles, "the angles")).unsqueeze(-1)
        angles = finite_turns(angles, "the angles", 1)
        return torch.cat((angles.cos(), -angles.sin(), angles.sin(), angles.cos()), -1)

    def _require_size(self, n: int, form: str) -> None:
        if self.n != n:
            raise ValueError(f"{form} describe rotations in {n} dimensions, not {self.n}. Use from_matrix.")
