"""Optimal transport on the line, where it is a distance between quantile functions, and along slices."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...compute.norms import masked_power
from ...inputs import keeps_labels, require_rows
from ...linalg.batched import orthonormalised
from ...validity import Validity
from ..arguments import require_count
from ..base import Space
from ..euclidean import EmbeddedSpace
from .ragged import stacked, weighted_samples
from .samples import SampleSpace, all_pairs, matching_pairs, random_clouds


def _steps(weights: Tensor, locations: Tensor) -> tuple[Tensor, Tensor]:
    """A quantile function: the level at which each step ends, the last exactly one, and its height."""
    heights, order = locations.sort(stable=True)
    levels = weights.expand_as(locations).gather(-1, order).cumsum(-1)
    return levels / levels[..., -1:], heights


@dataclass(frozen=True)
class Wasserstein1D(SampleSpace):
    """Distributions on the line, with the exact Wasserstein distance of order ``p``, 1 or 2.

    :param size: The most samples that one distribution has.
    :param p: The order.
    :raises ValueError: For another order, or a size that is not a whole number above zero.
    """

    dim: int = field(default=1, init=False, repr=False)
    p: int = 2

    def __post_init__(self) -> None:
        require_count(self, "size")
        if self.p not in (1, 2):
            raise ValueError(
                f"Wasserstein1D takes p=1 or p=2, not {self.p!r}. Higher orders admit no kernel."
            )

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.HILBERTIAN if self.p == 2 else Validity.NEGATIVE_TYPE

    @cached_property
    def chordal(self) -> Space:
        """The distance of order 2."""
        return self if self.p == 2 else Wasserstein1D(self.size)

    def prepare(self, x: Tensor) -> Tensor:
        return torch.cat(_steps(*super().prepare(x).split(self.size, -1)), -1)

    def _transport(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = torch.broadcast_tensors(x, y)
        (x_levels, x_heights), (y_levels, y_heights) = x.split(self.size, -1), y.split(self.size, -1)
        levels, order = torch.cat((x_levels, y_levels), -1).sort(stable=True)
        # Count each quantile function's jumps before each interval. Intervals past the last jump are empty.
        is_x = (order < self.size).long()
        x_step = is_x.cumsum(-1) - is_x
        y_step = torch.arange(2 * self.size, device=x.device) - x_step
        last = self.size - 1
        gaps = x_heights.gather(-1, x_step.clamp_max(last)) - y_heights.gather(-1, y_step.clamp_max(last))
        return masked_power((pad(levels, (1, 0)).diff() * gaps.abs() ** self.p).sum(-1), 1 / self.p)

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return matching_pairs(self._transport, x, y, self.width)

    def _all_distances(self, x: Tensor, y: Tensor) -> Tensor:
        return all_pairs(self._transport, x, y, self.width)


def _spread_directions(dim: int, count: int) -> Tensor:
    """Unit rows whose outer products average to a multiple of the identity, so that shifts are exact."""
    if dim <= 2:
        angles = torch.arange(count, dtype=torch.float64, device="cpu") * (math.pi / count)
        return torch.stack((angles.cos(), angles.sin()), -1)[:, :dim]
    generator = torch.Generator().manual_seed(0)
    frames = torch.randn(count // dim, dim, dim, generator=generator, dtype=torch.float64, device="cpu")
    return orthonormalised(frames).flatten(0, 1)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class SlicedWasserstein(EmbeddedSpace):
    """Distributions on ``R^dim``, with the root mean square of the Wasserstein-2 distances along slices.

    A point holds, for each direction, the mean of each of ``quantiles`` equal shares of the projected
    distribution. So samples may have any size, and the cost of a distance does not depend on it. A slice's
    distance is exact for equal weights and sizes that divide ``quantiles``, and otherwise a little short.

    :param dim: The dimension of the space that the distributions are on.
    :param directions: How many slices, rounded up to a multiple of ``dim``. The line has one.
    :param quantiles: The resolution of each slice.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int
    #: The unit vector of each slice. All pairs share them, which is what makes the metric Hilbertian.
    directions: Tensor
    quantiles: int

    size_class = "discretised"

    def __init__(self, dim: int, directions: int = 16, quantiles: int = 64) -> None:
        vars(self).update(dim=dim, directions=directions, quantiles=quantiles)
        for name in ("dim", "directions", "quantiles"):
            require_count(self, name)
        count = 1 if dim == 1 else -(-directions // dim) * dim
        vars(self).update(directions=_spread_directions(dim, count))

    @property
    def width(self) -> int:
        return len(self.directions) * self.quantiles

    @property
    def embedding_width(self) -> int:
        return self.width

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x, "Convert samples with from_samples. ")
        self._check_finite_rows(x)
        slices = x.detach().unflatten(-1, (-1, self.quantiles))
        require_rows(
            (slices.diff() >= 0).flatten(-2).all(-1),
            "the points",
            lambda _: "does not hold increasing quantiles. Convert samples with from_samples.",
        )
        return x / math.sqrt(self.width)

    def _shares(self, weights: Tensor, locations: Tensor) -> Tensor:
        projected = self.directions.to(locations.device) @ locations.double().T
        levels, heights = _steps(weights, projected)
        # Integrals from the lowest sample keep their digits, however far that is from the origin.
        lowest, heights = heights[:, :1], heights - heights[:, :1]
        integrals = (pad(levels, (1, 0)).diff() * heights).cumsum(-1)
        cuts = torch.arange(1, self.quantiles + 1, dtype=levels.dtype, device=levels.device) / self.quantiles
        step = torch.searchsorted(levels.contiguous(), cuts.repeat(len(levels), 1))
        at_cuts = integrals.gather(-1, step) - (levels.gather(-1, step) - cuts) * heights.gather(-1, step)
        # Quantiles rise in exact arithmetic; the sort undoes swaps from rounding.
        means = (pad(at_cuts, (1, 0)).diff() * self.quantiles).sort().values
        return (lowest + means).flatten().to(locations.dtype)

    @keeps_labels
    def from_samples(self, samples: Any, weights: Any = None) -> Tensor:
        """Points from samples of any sizes.

        :param samples: A list of arrays ``(n_i, dim)``, one for each distribution.
        :param weights: A matching list of arrays ``(n_i,)``, in any units; equal by default.
        :return: Points ``(len(samples), D)``.
        :raises ValueError: Naming the distribution with a wrong shape or bad weights.
        """
        return stacked(
            [self._shares(*each) for each in weighted_samples(samples, weights, self.dim)], self.width
        )

    def random(self, n: int, **options: Any) -> Tensor:
        clouds = random_clouds(n, self.quantiles, self.dim, **options)
        return (self.directions.to(clouds) @ clouds.mT).sort().values.flatten(-2)

    def __repr__(self) -> str:
        return f"SlicedWasserstein({self.dim}, directions={len(self.directions)}, quantiles={self.quantiles})"
