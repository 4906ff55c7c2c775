"""Orthonormal frames, and the subspaces that they span."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import masked_power
from ..compute.recompute import in_pieces
from ..compute.sizes import tile_entries
from ..inputs import as_floats, keeps_labels, require_finite, require_rows
from ..linalg.batched import in_batches, orthonormalised, singular_values
from ..special.tangent_frames import Frame, complement, matrix_basis
from ..validity import CompactSupport, Validity
from .arguments import require_count
from .base import BuiltinSpace, Space
from .euclidean import Chordal, EmbeddedSpace, IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.orthonormal import FrameTurns, Subspaces
from .geodesics.round import GreatCircles
from .matrices import (
    FROM_MATRIX,
    LARGEST_PROJECTOR,
    flat_rows,
    orthonormal_columns,
)
from .pairing import ALL_PAIRS, MATCHING, ImplicitChordal, PairedSpace, Pairing
from .projective import ProjectiveSpace
from .symmetric import symmetric_coordinates

# A squared chord from a matrix product is recomputed if it lost more than five bits to cancellation.
_LEAST_REMAINDER = 2**-5


@dataclass(frozen=True)
class Frames(BuiltinSpace):
    """A space whose points are ``n x k`` matrices with orthonormal columns, row-major."""

    n: int
    k: int

    def __post_init__(self) -> None:
        require_count(self, "k")
        require_count(self, "n", smallest=self.k)

    @property
    def width(self) -> int:
        return self.n * self.k

    def to_matrix(self, x: Any) -> Tensor:
        """The nearest matrices with orthonormal columns.

        :param x: Points ``(..., D)``.
        :return: Matrices ``(..., n, k)``.
        :raises ValueError: Naming the first row that is not a point.
        """
        x = as_floats(x, "the points")
        self._check_width(x, FROM_MATRIX)
        remedy = "Orthonormalise them, as Grassmann's from_matrix does; rows are read as row-major matrices."
        return orthonormal_columns(x, self.k, remedy)

    def prepare(self, x: Tensor) -> Tensor:
        return self.to_matrix(x).flatten(-2)

    def _tilts(self, matrices: Tensor) -> Tensor:
        """An orthonormal basis of the changes that move one column out of the span of all, as flat rows."""
        outside = complement(matrices)
        identity = torch.eye(self.k, dtype=matrices.dtype, device=matrices.device)
        return torch.einsum("...an,bk->...abnk", outside, identity).flatten(-4, -3).flatten(-2)

    def random(self, n: int, **options: Any) -> Tensor:
        return orthonormalised(torch.randn(n, self.n, self.k, **options)).flatten(-2)


@dataclass(frozen=True)
class Stiefel(Frames, EmbeddedSpace):
    """``k`` orthonormal vectors in ``R^n``, with the Frobenius distance: the geodesic has no closed form.

    :param n: The length of each vector.
    :param k: The number of vectors.
    :raises ValueError: If a size is not a whole number, or ``k`` does not fit into ``n``.
    """

    @property
    def embedding_width(self) -> int:
        return self.width

    def tangent_frame(self, x: Tensor) -> Frame:
        matrices = self.to_matrix(x)
        turns = matrices.unsqueeze(-3) @ matrix_basis(self.k, x, skew=True)
        return Frame.orthonormal(torch.cat((turns.flatten(-2), self._tilts(matrices)), -2))

    def geodesics(self) -> Geodesics:
        return GreatCircles() if self.k == 1 < self.n else FrameTurns(self.k)

    @keeps_labels
    def from_matrix(self, matrices: Any) -> Tensor:
        """Points from matrices with orthonormal columns.

        :param matrices: ``(..., n, k)``
        :return: Points ``(..., n * k)``.
        :raises ValueError: For another shape, or columns that are not orthonormal.
        """
        return self.prepare(flat_rows(matrices, self.n, self.k, self))


def _sines(residuals: Tensor) -> Tensor:
    """The singular values of ``n x k`` matrices in descending order, accurate as squares."""
    if residuals.shape[-1] != 2:
        return masked_power(in_batches(torch.linalg.eigvalsh, residuals.mT @ residuals).flip(-1), 0.5)
    first, second = residuals.unbind(-1)
    a, b, c = (first * first).sum(-1), (first * second).sum(-1), (second * second).sum(-1)
    gap = masked_power((a - c) ** 2 + 4 * b * b, 0.5)
    return masked_power(torch.stack((a + c + gap, a + c - gap), -1) / 2, 0.5)


def _cosines(overlaps: Tensor) -> Tensor:
    """The singular values of ``k x k`` matrices in ascending order."""
    if overlaps.shape[-1] != 2:
        return singular_values(overlaps).flip(-1)
    a, b, c, d = overlaps.flatten(-2).unbind(-1)
    turn = masked_power((a + d) ** 2 + (b - c) ** 2, 0.5)
    mirror = masked_power((a - d) ** 2 + (b + c) ** 2, 0.5)
    return torch.stack(((turn - mirror).abs(), turn + mirror), -1) / 2


@dataclass(frozen=True)
class Grassmann(Frames, PairedSpace, IsometricManifold):
    """``k``-dimensional subspaces of ``R^n``, each given by any of its orthonormal bases.

    The distance is the l2 norm of the principal angles, and the chordal distance that of their sines.

    :param n: The dimension of the surrounding space.
    :param k: The dimension of each subspace.
    :raises ValueError: If a size is not a whole number, or ``k`` does not fit into ``n``.
    """

    chord_bounds_distance = True

    def __post_init__(self) -> None:
        require_count(self, "k")
        require_count(self, "n", smallest=self.k + 1)

    @property
    def _lines(self) -> ProjectiveSpace:
        return ProjectiveSpace(self.n - 1)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.NEGATIVE_TYPE if self.n == 2 else Validity.NEITHER

    @property
    def embedding_width(self) -> int:
        return self._lines.embedding_width

    @property
    def compact_support(self) -> CompactSupport | None:
        return self._lines.compact_support if self.k in (1, self.n - 1) else None

    @property
    def chordal(self) -> Space:
        return Chordal(self) if self.n <= LARGEST_PROJECTOR else ImplicitChordal(self)

    def prepare(self, x: Tensor) -> Tensor:
        """The vectors of the basis, one after another.

        :meta private:
        """
        return self.to_matrix(x).mT.flatten(-2)

    def _decompose(self, x: Tensor, y: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        """``X'Y``, and the part of ``Y`` outside the span of ``X``, which is exactly zero at ``Y = X``."""
        x, y = (side.unflatten(-1, (self.k, self.n)).mT for side in pairing.align(x, y))
        step = y - x
        inside = x.mT @ step
        return inside + torch.eye(self.k, dtype=x.dtype, device=x.device), step - x @ inside

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if self.k == 1:
            return self._lines.measure(x, y, pairing)

        def angles(x: Tensor, y: Tensor) -> Tensor:
            overlaps, residuals = self._decompose(x, y, pairing)
            return torch.linalg.vector_norm(torch.atan2(_sines(residuals), _cosines(overlaps)), dim=-1)

        return pairing.in_tiles(angles, x, y, 8 * self.width)

    def measure_chord(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if self.k == 1:
            return self._lines.measure_chord(x, y, pairing)
        # Finding the close pairs would make a GPU wait for its host in every tile.
        if pairing is ALL_PAIRS and x.is_cpu:
            return pairing.in_tiles(self._chords_from_products, x, y, 2 * self.k**2)
        return pairing.in_tiles(partial(self._chords, pairing=pairing), x, y, 8 * self.width)

    def _chords(self, x: Tensor, y: Tensor, pairing: Pairing = MATCHING) -> Tensor:
        return torch.linalg.matrix_norm(self._decompose(x, y, pairing)[1])

    def squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return self._decompose(x, y, MATCHING)[1].square().sum((-2, -1))

    @property
    def has_smooth_square(self) -> bool:
        """Several principal angles come from singular values, which have no derivatives where they meet.

        :meta private:
        """
        return self.k == 1

    def _chords_from_products(self, x: Tensor, y: Tensor) -> Tensor:
        """``sqrt(k - |X'Y|^2)`` from one matrix product, and from residuals where that cancels."""
        rows, columns = (side.unflatten(-1, (self.k, self.n)).flatten(-3, -2) for side in (x, y))
        overlaps = (rows @ columns.mT).square().unflatten(-2, (x.shape[-2], self.k)).sum(-2)
        squares = self.k - overlaps.unflatten(-1, (y.shape[-2], self.k)).sum(-1)
        close = (squares < self.k * _LEAST_REMAINDER).nonzero()
        x, y = (side.expand(*squares.shape[:-2], -1, -1) for side in (x, y))

        def recompute(part: slice) -> Tensor:
            *batch, row, column = close[part].unbind(-1)
            return self._chords(x[*batch, row], y[*batch, column])

        exact = in_pieces(recompute, len(close), tile_entries(x.device) // self.width, 0, (x, y))
        return masked_power(squares, 0.5).index_put(close.unbind(-1), exact)

    def tangent_frame(self, x: Tensor) -> Frame:
        return Frame.orthonormal(self._tilts(self.to_matrix(x)))

    def geodesics(self) -> Geodesics:
        return Subspaces(self.k)

    def embed_prepared(self, x: Tensor) -> Tensor:
        vectors = x.unflatten(-1, (self.k, self.n))
        return symmetric_coordinates(vectors.mT @ vectors) * math.sqrt(0.5)

    @keeps_labels
    def from_matrix(self, matrices: Any) -> Tensor:
        """Points from any matrices whose columns span the subspaces.

        :param matrices: ``(..., n, k)``
        :return: Points ``(..., n * k)``.
        :raises ValueError: For another shape, or columns that are not independent.
        """
        rows = flat_rows(matrices, self.n, self.k, self)
        require_finite(rows, "the matrices", row_dims=1)
        matrices = rows.unflatten(-1, (self.n, self.k))
        columns = torch.nn.functional.normalize(matrices.detach(), dim=-2, eps=torch.finfo(rows.dtype).tiny)
        require_rows(
            torch.linalg.matrix_rank(columns) == self.k,
            "the matrices",
            lambda _: f"has dependent columns, which span fewer than {self.k} dimensions. Use a smaller k.",
        )
        return orthonormalised(matrices).flatten(-2)
