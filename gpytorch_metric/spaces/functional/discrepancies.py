"""Distances between the mean embeddings of distributions."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...compute.norms import masked_power, pairwise_l2
from ...compute.sizes import require_memory
from ...validity import Validity
from ..arguments import require_count, require_length
from .exponential_integral import exponential_integral
from .samples import SampleSpace, all_pairs, matching_pairs

# A squared distance is a difference of three sums. Below this share of them, only rounding is left.
_RESOLUTION = 16 * torch.finfo(torch.float64).eps
_TEMPORARIES = 8


@dataclass(frozen=True)
class Discrepancy(SampleSpace):
    """``d^2 = 2 E g(X - Y) - E g(X - X') - E g(Y - Y')``, for a conditionally negative definite ``g``.

    The expectations include each sample paired with itself: without that, ``d^2`` could be negative.
    """

    validity = Validity.HILBERTIAN

    def __post_init__(self) -> None:
        require_count(self, "dim")
        require_count(self, "size")

    @abstractmethod
    def _variogram(self, r: Tensor) -> Tensor:
        """``g`` at the distances ``r``. For a kernel it is ``k(0) - k(r)``, which keeps more digits."""

    def _expectation(self, x: Tensor, y: Tensor) -> Tensor:
        size = self.size
        gaps = pairwise_l2(*(side[..., size:].unflatten(-1, (size, self.dim)) for side in (x, y)))
        return ((self._variogram(gaps) * y[..., None, :size]).sum(-1) * x[..., :size]).sum(-1)

    def _distances(self, x: Tensor, y: Tensor, every_pair: bool) -> Tensor:
        dtype, x, y = x.dtype, x.double(), y.double()
        require_memory(
            _TEMPORARIES * self.size**2,
            x,
            f"Comparing two sets of {self.size:,} samples",
            "Thin the samples, or use SlicedWasserstein.",
        )
        depth = self.size * max(self.size, self.dim)
        matching = partial(matching_pairs, self._expectation, depth=depth)
        within_x, within_y = matching(x, x), matching(y, y)
        if every_pair:
            between = all_pairs(self._expectation, x, y, depth)
            within_x, within_y = within_x.unsqueeze(-1), within_y.unsqueeze(-2)
        else:
            between = matching(x, y)
        squares = (between - within_x) + (between - within_y)
        return masked_power(squares.masked_fill(squares <= _RESOLUTION * between, 0), 0.5).to(dtype)

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self._distances(x, y, every_pair=False)

    def _all_distances(self, x: Tensor, y: Tensor) -> Tensor:
        return self._distances(x, y, every_pair=True)


@dataclass(frozen=True)
class EnergyDistance(Discrepancy):
    """Distributions on ``R^dim``, with the root of ``2 E|X - Y| - E|X - X'| - E|Y - Y'|``.

    It is a maximum mean discrepancy that needs no bandwidth.

    :param dim: The dimension of the space that the distributions are on.
    :param size: The most samples that one distribution has.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    def _variogram(self, r: Tensor) -> Tensor:
        return r


@dataclass(frozen=True)
class MMD(Discrepancy):
    """Distributions on ``R^dim``, with the maximum mean discrepancy.

    :param dim: The dimension of the space that the distributions are on.
    :param size: The most samples that one distribution has.
    :param bandwidth: The lengthscale of the kernel between samples, in their units.
    :param profile: That kernel's profile, such as ``Matern(1.5)``; the Gaussian by default.
    :raises ValueError: If a number is not above zero, or the profile is not valid in ``dim`` dimensions.
    """

    bandwidth: float
    profile: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_length(self, "bandwidth")
        valid = (
            getattr(self.profile, "requires", None) or getattr(self.profile, "max_dimension", 0) >= self.dim
        )
        if self.profile is not None and (not valid or isinstance(self.profile, type)):
            raise ValueError(
                f"MMD needs a profile valid on R^{self.dim}, such as Matern(1.5), not {self.profile!r}."
            )

    @property
    def is_proven(self) -> bool:
        return self.profile is None or getattr(self.profile, "is_builtin", False)

    def _variogram(self, r: Tensor) -> Tensor:
        r = r / self.bandwidth
        return -torch.expm1(r * r / -2) if self.profile is None else 1 - self.profile(r)


@dataclass(frozen=True)
class CramerVonMises(Discrepancy):
    """Distributions on ``R^dim``, with the root of the modified Cramer-von Mises distance.

    That is the squared L2 distance between the masses in Gaussian windows, over all window positions and all
    widths ``b`` up to ``max_width``, with weight ``b^(1 - dim)``. This is its exact form, valid for every
    ``max_width``: the squared MMD of ``pi^(dim / 2) B^2 E_2(r^2 / (4 B^2)) / 2``.

    :param dim: The dimension of the space that the distributions are on.
    :param size: The most samples that one distribution has.
    :param max_width: ``B``, in the units of the samples. Make it at least their range.
    :raises ValueError: If a number is not above zero.
    """

    max_width: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_length(self, "max_width")

    def _variogram(self, r: Tensor) -> Tensor:
        u = (r / (2 * self.max_width)) ** 2
        # 1 - E_2(u) as a sum of positive terms; u E_1(u) is zero at zero.
        complement = u * exponential_integral(u.masked_fill(u == 0, 1)) - torch.expm1(-u)
        return complement * (math.pi ** (self.dim / 2) * self.max_width**2 / 2)
