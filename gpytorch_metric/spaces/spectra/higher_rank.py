"""Heat kernels that are a Gaussian of the distance times a smooth function of more than the distance."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...compute.norms import masked_power
from ...compute.recompute import needing_gradients
from ...compute.sizes import keep_freed_tiles
from ...special.jets import Jet, Tangents, autograd_jet
from ...special.squares import NoDerivativeError, once_differentiable
from ..pairing import MATCHING, Pairing
from .radial import ROUGH, MixedSpectrum, RadialMatern


def on_pairs(
    function: Callable[..., Tensor], parts: Sequence[Tensor], pairing: Pairing, same: bool
) -> Tensor:
    """A symmetric ``function`` of flat pairs, from ``parts`` whose last dimensions are the pairing's.

    :param same: Whether both sides are the same points, so that one triangle gives all.
    """
    if pairing is MATCHING:
        return function(*parts)
    pairs, flat = parts[0].shape[-2:], [part.flatten(-2) for part in parts]
    if not same:
        return function(*flat).unflatten(-1, pairs)
    rows, columns = torch.triu_indices(*pairs, device=flat[0].device)
    upper, places = rows * pairs[0] + columns, rows.new_empty(pairs.numel())
    order = torch.arange(len(upper), device=upper.device)
    places.index_copy_(0, upper, order).index_copy_(0, columns * pairs[0] + rows, order)
    values = function(*(part.gather(-1, upper.expand(*part.shape[:-1], -1)) for part in flat))
    return values.gather(-1, places.expand(*values.shape[:-1], -1)).unflatten(-1, pairs)


@dataclass(frozen=True)
class HigherRankMatern(RadialMatern):
    """The first table holds mixtures of the Gaussians. Pairs are flat, ``(..., P)``, and in float64."""

    spectrum: MixedSpectrum  # type: ignore[assignment]

    @abstractmethod
    def evaluate(self, x: Tensor, y: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        """The kernel at each pair, and a smooth measure of the pair that is zero only at equal points."""

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        keep_freed_tiles()
        wide = x.double()
        values, squares = self.evaluate(wide, wide if y is x else y.double(), pairing)
        if needing_gradients((x, y)) and not self._radial.is_smooth:
            values = once_differentiable(values, masked_power(squares, 0.5), x, y, pairing.l2, ROUGH)
        return values.to(x.dtype)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        if not self._radial.is_smooth:
            raise NoDerivativeError(f"A gradient was asked for, but {ROUGH}")
        return autograd_jet(partial(self.values, pairing=MATCHING), x, y, self.weights.lengthscale.shape)
