"""Unitary matrices of determinant one, such as quantum gates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compute.norms import masked_power
from ..inputs import as_floats, keeps_labels, require_rows
from ..linalg.batched import orthonormalised
from ..special.tangent_frames import Frame, complement, matrix_basis
from ..validity import CompactSupport, Validity
from .arguments import require_count
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.orthonormal import UnitaryTurns
from .matrices import as_rows, flat_rows, orthonormal_columns, without_phase
from .pairing import PairedSpace, Pairing
from .spectra.base import Spectrum
from .spectra.groups import GroupSpectrum
from .spectra.root_systems import Unitary
from .spectra.round import Round, RoundSpectrum
from .spectra.traces import TraceSpectrum
from .sphere import half_angle
from .tolerance import tolerance


@dataclass(frozen=True)
class SpecialUnitary(PairedSpace, IsometricManifold):
    """Complex unitary matrices of determinant one, in rows of ``2 n^2`` real numbers.

    A row holds the matrix row by row, each entry as its real and its imaginary part; :meth:`from_matrix`
    makes it. The distance is the Frobenius norm of the shortest traceless logarithm of ``X* Y``, and the
    chordal distance is the Frobenius distance. ``SpecialUnitary(2)`` is a 3-sphere of radius ``sqrt 2``.

    :param n: The number of rows of a matrix, at least 2.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    n: int = 2

    chord_bounds_distance = True

    def __post_init__(self) -> None:
        require_count(self, "n", smallest=2)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.NEGATIVE_TYPE if self.n == 2 else Validity.NEITHER

    @property
    def width(self) -> int:
        return 2 * self.n**2

    @property
    def embedding_width(self) -> int:
        return 4 if self.n == 2 else self.width

    @property
    def compact_support(self) -> CompactSupport | None:
        return CompactSupport(3, math.pi * math.sqrt(2)) if self.n == 2 else None

    @keeps_labels
    def from_matrix(self, matrices: Any) -> Tensor:
        """Points from matrices.

        :param matrices: Complex or real, ``(..., n, n)``, as a tensor, an array or nested lists.
        :return: Real rows ``(..., 2 n^2)``; one matrix makes one row.
        :raises ValueError: If a matrix is not unitary, or its determinant is not one.
        """
        if not isinstance(matrices, Tensor):
            matrices = np.asanyarray(matrices)
        is_real = isinstance(matrices, Tensor) and not matrices.is_complex()
        parts = matrices.real, torch.zeros_like(matrices) if is_real else matrices.imag
        rows = torch.stack([flat_rows(part, self.n, self.n, self) for part in parts], -1).flatten(-2)
        return as_rows(self.to_matrix(rows))

    def to_matrix(self, x: Any) -> Tensor:
        """The nearest matrices of the group.

        :param x: Points ``(..., 2 n^2)``.
        :return: Complex matrices ``(..., n, n)``.
        :raises ValueError: If a row is further from the group than rounding explains.
        """
        x = as_floats(x, "the points")
        self._check_width(x, "Convert complex matrices with from_matrix. ")
        matrices = orthonormal_columns(
            Unitary(self.n).matrices(x).flatten(-2),
            self.n,
            "Pass unitary matrices, and keep learned points on the manifold with to_geoopt().",
        )
        phases = torch.linalg.det(matrices.detach()).angle()
        require_rows(
            phases.abs() <= self.n * tolerance(x),
            "the points",
            lambda index: (
                f"has determinant exp({phases[index].item():.3g}i), not 1. If its global phase does not "
                f"matter, divide the matrix by its determinant to the power 1/{self.n}."
            ),
        )
        return without_phase(matrices)

    def prepare(self, x: Tensor) -> Tensor:
        """The first row, a unit quaternion, for ``n = 2``; and else the matrix.

        :meta private:
        """
        rows = as_rows(self.to_matrix(x))
        return rows[..., :4].contiguous() if self.n == 2 else rows

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if self.n == 2:
            return 2 * math.sqrt(2) * half_angle(x, y, pairing.l2)

        def from_eigenvalues(x: Tensor, y: Tensor) -> Tensor:
            x, y = map(Unitary(self.n).matrices, pairing.align(x, y))
            steps = torch.linalg.eigvals(x.conj_physical().mT @ (y - x))
            angles = torch.atan2(steps.imag, 1 + steps.real).sort().values
            # The logarithm has no trace: whole turns in the sum come off the angles at that end.
            turns = (angles.detach().sum(-1, keepdim=True) / (2 * math.pi)).round()
            places = torch.arange(self.n, device=x.device)
            wraps = (places < -turns).to(angles) - (places >= self.n - turns).to(angles)
            return masked_power((angles + 2 * math.pi * wraps).square().sum(-1), 0.5)

        return pairing.in_tiles(from_eigenvalues, x, y, 8 * self.width)

    @property
    def has_smooth_square(self) -> bool:
        """Several angles come from eigenvalues, which have no second derivatives where they meet.

        :meta private:
        """
        return self.n == 2

    def embed_prepared(self, x: Tensor) -> Tensor:
        return x * math.sqrt(2) if self.n == 2 else x

    def tangent_frame(self, x: Tensor) -> Frame:
        skew, symmetric = (matrix_basis(self.n, x, skew=skew) for skew in (True, False))
        traces = symmetric.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
        traceless = torch.tensordot(complement(traces / math.sqrt(self.n)), symmetric, 1)
        generators = torch.cat((skew + 0j, traceless * 1j))
        return Frame.orthonormal(as_rows(self.to_matrix(x).unsqueeze(-3) @ generators))

    def spectrum(self) -> Spectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        if self.n == 2:
            return RoundSpectrum(self, Round(3, antipodal=False), radius=math.sqrt(2))
        return (TraceSpectrum if self.n == 3 else GroupSpectrum)(self, Unitary(self.n))

    def geodesics(self) -> Geodesics:
        return UnitaryTurns(self.n)

    def random(self, n: int, **options: Any) -> Tensor:
        normals = Unitary(self.n).matrices(torch.randn(n, self.width, **options))
        matrices = orthonormalised(normals)
        matrices[..., 0] /= torch.linalg.det(matrices).unsqueeze(-1)
        return as_rows(matrices)
