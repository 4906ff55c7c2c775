"""Several quantities that repeat, such as wind direction and hour of the day."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import masked_power, signed_arc
from ..compute.recompute import needing_gradients
from ..validity import CompactSupport, Validity
from .arguments import require_count, require_positive
from .circle import Circle
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.flat import Periodic
from .pairing import PairedSpace, Pairing
from .spectra.rectangle import LONGEST_ASPECT, RectangleSpectrum
from .spectra.round import CircleSpectrum
from .spectra.torus import TorusSpectrum


@dataclass(frozen=True)
class Torus(PairedSpace, IsometricManifold):
    r"""``dim`` numbers per point, each in any winding. The distance is the l2 norm of the shorter arcs.

    With the periods :math:`p_i`, that is :math:`d(x, y)^2 = \sum_i \min_k (x_i - y_i + k p_i)^2`. For the
    intrinsic kernel, see `Borovitskiy et al. (2020) <https://arxiv.org/abs/2006.10160>`__.

    >>> wind_and_hour = gm.Torus(2, period=(360, 24))
    >>> wind_and_hour.distance([359.0, 23.0], [2.0, 3.0]).item()
    5.0

    :param dim: The number of periodic coordinates.
    :param period: One period for all coordinates, or one for each.
    :raises ValueError: If there is neither one period nor one for each coordinate, or one is not above zero.
    """

    dim: int = 2
    period: float | tuple[float, ...] = 2 * math.pi

    chord_bounds_distance = True

    is_flat = True

    def __post_init__(self) -> None:
        require_count(self, "dim")
        period: Any = self.period.tolist() if hasattr(self.period, "tolist") else self.period
        object.__setattr__(self, "period", tuple(period) if isinstance(period, Iterable) else period)
        if len(self.periods) != self.dim:
            raise ValueError(f"Torus({self.dim}) needs one period or {self.dim}, not {self.period!r}.")
        for period in self.periods:
            require_positive(self, "period", period)

    @property
    def periods(self) -> tuple[float, ...]:
        """The period of each coordinate."""
        return self.period if isinstance(self.period, tuple) else (self.period,) * self.dim

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.NEGATIVE_TYPE if self.dim == 1 else Validity.NEITHER

    @property
    def width(self) -> int:
        return self.dim

    @property
    def embedding_width(self) -> int:
        return 2 * self.dim

    @property
    def compact_support(self) -> CompactSupport:
        return CompactSupport(self.dim, min(self.periods) / 2)

    def prepare(self, x: Tensor) -> Tensor:
        self._check_finite_rows(x)
        wide = x.double()
        return torch.fmod(wide, wide.new_tensor(self.periods)).to(x.dtype)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        def squared(x: Tensor, y: Tensor) -> Tensor:
            arcs = map(signed_arc, *pairing.columns(x, y), self.periods)
            total = next(arcs).square()
            for arc in arcs:
                total = torch.addcmul(total, arc, arc)
            return total

        # Each coordinate's arcs are freed at once, unless a gradient needs them.
        depth = self.dim if needing_gradients((x, y)) else 1
        return masked_power(pairing.in_tiles(squared, x, y, depth), 0.5)

    def embed_prepared(self, x: Tensor) -> Tensor:
        radii = x.new_tensor(self.periods) / (2 * math.pi)
        angles = x / radii
        return torch.stack((angles.cos() * radii, angles.sin() * radii), -1).flatten(-2)

    def spectrum(self) -> TorusSpectrum | CircleSpectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        if self.dim == 1:
            return replace(Circle(*self.periods).spectrum(), space=self)
        squat = self.dim == 2 and max(self.periods) <= LONGEST_ASPECT * min(self.periods)
        return (RectangleSpectrum if squat else TorusSpectrum)(self, self.periods)

    def geodesics(self) -> Geodesics:
        return Periodic(self.periods)

    def random(self, n: int, **options: Any) -> Tensor:
        fractions = torch.rand(n, self.dim, **options)
        return fractions * fractions.new_tensor(self.periods)
