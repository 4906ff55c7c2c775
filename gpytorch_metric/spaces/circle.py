"""Angles, times of day and anything else that repeats."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import signed_arc
from ..validity import CompactSupport, Validity
from .arguments import require_length
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.flat import Periodic
from .spectra.round import CircleSpectrum, Round


@dataclass(frozen=True)
class Circle(IsometricManifold):
    r"""One number per point, in any winding. The distance is the shorter arc, in the period's units.

    The distance of :math:`x` and :math:`y` at the period :math:`p` is :math:`d = \min_k |x - y + k p|`, and
    the chordal distance is :math:`(p / \pi) \sin(\pi d / p)`. For the intrinsic kernel, see `Borovitskiy et
    al. (2020) <https://arxiv.org/abs/2006.10160>`__.

    >>> gm.Circle(period=24).distance([23.0], [1.0]).item()
    2.0

    :param period: The length of one turn, such as 360 for degrees or 24 for hours.
    :raises ValueError: If ``period`` is not above zero.
    """

    period: float = 2 * math.pi

    validity = Validity.NEGATIVE_TYPE
    is_flat = True
    chord_ranks_pairs = True

    def __post_init__(self) -> None:
        require_length(self, "period")

    @property
    def width(self) -> int:
        return 1

    @property
    def embedding_width(self) -> int:
        return 2

    @property
    def compact_support(self) -> CompactSupport:
        return CompactSupport(1, self.period / 2)

    def prepare(self, x: Tensor) -> Tensor:
        self._check_finite_rows(x)
        # `fmod` is exact, but a period rounded to float32 would drift with every winding.
        return torch.fmod(x.double(), self.period).to(x.dtype)

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return signed_arc(x[..., 0], y[..., 0], self.period).abs()

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return signed_arc(x[..., 0], y[..., 0], self.period).square()

    def embed_prepared(self, x: Tensor) -> Tensor:
        radius = self.period / (2 * math.pi)
        angle = x / radius
        return torch.cat((angle.cos(), angle.sin()), -1) * radius

    def spectrum(self) -> CircleSpectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        return CircleSpectrum(self, Round(1, antipodal=False), self.period / (2 * math.pi))

    def geodesics(self) -> Geodesics:
        return Periodic((self.period,))

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.rand(n, 1, **options) * self.period
