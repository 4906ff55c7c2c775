"""Heat kernels that are a Gaussian of the distance times a smooth function of more than the distance."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...compute.norms import masked_power
from ...compute.recompute import needing_gradients
from ...special.jets import Jet, Tangents, autograd_jet
from ...special.squares import NoDerivativeError, once_differentiable
from ..pairing import MATCHING, Pairing
from .radial import ROUGH, MixedSpectrum, RadialMatern


@dataclass(frozen=True)
class HigherRankMatern(RadialMatern):
    """The first table holds mixtures of the Gaussians. Pairs are flat, ``(..., P)``, and in float64."""

    spectrum: MixedSpectrum  # type: ignore[assignment]

    @abstractmethod
    def evaluate(self, x: Tensor, y: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        """The kernel at each pair, and a smooth measure of the pair that is zero only at equal points."""

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        wide = x.double()
        values, squares = self.evaluate(wide, wide if y is x else y.double(), pairing)
        if needing_gradients((x, y)) and not self._radial.is_smooth:
            values = once_differentiable(values, masked_power(squares, 0.5), x, y, pairing.l2, ROUGH)
        return values.to(x.dtype)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        if not self._radial.is_smooth:
            raise NoDerivativeError(f"A gradient was asked for, but {ROUGH}")
        return autograd_jet(partial(self.values, pairing=MATCHING), x, y, self.weights.lengthscale.shape)
