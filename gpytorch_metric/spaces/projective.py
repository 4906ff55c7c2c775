"""Lines through the origin: axes, and directions without a sign."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import rowwise_squares
from ..special.tangent_frames import Frame
from ..validity import CompactSupport, Validity
from .arguments import require_count
from .base import Space
from .euclidean import Chordal, IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.round import Lines
from .matrices import LARGEST_PROJECTOR
from .pairing import ImplicitChordal, PairedSpace, Pairing
from .spectra.round import Round, RoundSpectrum
from .sphere import Sphere, unit_vectors
from .symmetric import line_coordinates


def half_line_angle(x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
    """Half the angle between the lines that unit vectors span."""
    # The shorter chord is at most sqrt 2, where the arcsine is well conditioned.
    return (torch.minimum(pairing.l2(x, y), pairing.l2(x, -y)) / 2).asin()


@dataclass(frozen=True)
class ProjectiveSpace(PairedSpace, IsometricManifold):
    """Unit vectors in ``R^(dim + 1)``, with ``x`` and ``-x`` one point.

    The distance is the angle between the lines, and the chordal distance is its sine.

    :param dim: The dimension.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int = 2

    chord_ranks_pairs = True

    def __post_init__(self) -> None:
        require_count(self, "dim")

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.NEGATIVE_TYPE if self.dim == 1 else Validity.NEITHER

    @property
    def width(self) -> int:
        return self.dim + 1

    @property
    def embedding_width(self) -> int:
        return math.comb(self.dim + 2, 2)

    @property
    def compact_support(self) -> CompactSupport | None:
        return CompactSupport(self.dim, math.pi / 2) if self.dim <= 3 else None

    @property
    def chordal(self) -> Space:
        return Chordal(self) if self.width <= LARGEST_PROJECTOR else ImplicitChordal(self)

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x)
        return unit_vectors(x, "the points", "Divide each row by its length.")

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return 2 * half_line_angle(x, y, pairing)

    def measure_chord(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return pairing.l2(x, y) * pairing.l2(x, -y) / 2

    def squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return rowwise_squares(x, y) * rowwise_squares(x, -y) / 4

    def embed_prepared(self, x: Tensor) -> Tensor:
        return line_coordinates(x)

    def tangent_frame(self, x: Tensor) -> Frame:
        return Sphere(self.dim).tangent_frame(self.prepare(x))

    def spectrum(self) -> RoundSpectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        return RoundSpectrum(self, Round(self.dim, antipodal=True))

    def geodesics(self) -> Geodesics:
        return Lines()

    def random(self, n: int, **options: Any) -> Tensor:
        return Sphere(self.dim).random(n, **options)
