"""Distributions that are kept as their weighted samples."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...compute.memo import PairMemo
from ...compute.recompute import in_pieces, tiled_pairs
from ...compute.sizes import tile_entries
from ...inputs import keeps_labels
from ..discrete.indexed import CachingSpace
from .ragged import normalised, stacked, weighted_samples

#: A symmetric function of two sets of rows, which broadcast.
Comparison = Callable[[Tensor, Tensor], Tensor]


def all_pairs(compare: Comparison, x: Tensor, y: Tensor, depth: int) -> Tensor:
    """``compare`` for all pairs of rows, cut up along both sides because one pair takes ``depth`` numbers."""

    def block(columns: Tensor, rows: Tensor) -> Tensor:
        return compare(columns.unsqueeze(-2), rows.unsqueeze(-3))

    def strip(rows: Tensor, columns: Tensor) -> Tensor:
        return tiled_pairs(block, columns, rows, depth=depth, sources=()).mT

    return tiled_pairs(strip, x, y, depth=depth, sources=())


def matching_pairs(compare: Comparison, x: Tensor, y: Tensor, depth: int) -> Tensor:
    """``compare`` for matching rows, a few at a time."""
    x, y = torch.broadcast_tensors(x, y)
    left, right = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
    step = tile_entries(x.device) // depth
    flat = in_pieces(lambda part: compare(left[part], right[part]), left.shape[0], step, 0, (left, right))
    return flat.reshape(x.shape[:-1])


class RememberingSpace(CachingSpace):
    """A space whose distances cost far more than a kernel value, so that a fit should find them only once."""

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self._memo(self._all_distances, x, y)

    @abstractmethod
    def _all_distances(self, x: Tensor, y: Tensor) -> Tensor: ...

    @cached_property
    def _memo(self) -> PairMemo:
        return PairMemo()


@dataclass(frozen=True)
class SampleSpace(RememberingSpace):
    """A point is ``size`` weights, then as many locations in ``R^dim``. Spare places have weight zero."""

    dim: int
    size: int

    size_class = "discretised"

    @property
    def width(self) -> int:
        return self.size * (self.dim + 1)

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x, "Convert samples with from_samples. ")
        self._check_finite_rows(x)
        return torch.cat((normalised(x[..., : self.size], "the points"), x[..., self.size :]), -1)

    @keeps_labels
    def from_samples(self, samples: Any, weights: Any = None) -> Tensor:
        """Points from samples.

        :param samples: A list of arrays ``(n_i, dim)``, one for each distribution, with ``n_i <= size``.
        :param weights: A matching list of arrays ``(n_i,)``, in any units; equal by default.
        :return: Points ``(len(samples), D)``.
        :raises ValueError: Naming the distribution with a wrong shape, bad weights or too many samples.
        """
        rows = []
        for index, (masses, locations) in enumerate(weighted_samples(samples, weights, self.dim)):
            spare = self.size - len(masses)
            if spare < 0:
                raise ValueError(
                    f"Row {index} of samples has {len(masses):,} samples, more than {self!r} has room for. "
                    "Build the space with a larger size, or thin the samples."
                )
            locations = torch.cat((locations, locations[:1].expand(spare, -1)))
            rows.append(torch.cat((pad(masses, (0, spare)).to(locations.dtype), locations.flatten())))
        return stacked(rows, self.width)

    def random(self, n: int, **options: Any) -> Tensor:
        weights = 1 - torch.rand(n, self.size, **options)
        locations = random_clouds(n, self.size, self.dim, **options)
        return torch.cat((weights / weights.sum(-1, keepdim=True), locations.flatten(-2)), -1)


def random_clouds(n: int, size: int, dim: int, **options: Any) -> Tensor:
    """``size`` samples from each of ``n`` normal distributions with random means and spreads."""
    means, spreads = torch.randn(n, 1, dim, **options), torch.rand(n, 1, dim, **options)
    return means + spreads * torch.randn(n, size, dim, **options)
