"""Fingerprints, such as those of molecules, under Jaccard's distance."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compute.transforms import is_readable, is_traced
from ...validity import Validity
from ..arguments import require_count
from ..base import Space
from ..pairing import ALL_PAIRS, ImplicitChordal, PairedSpace, Pairing
from .indexed import require_indices

# Counts are spelt out as bits for a matrix product, unless that makes a row this many times as wide.
_WIDEST_SPELLING = 8


def _shared_counts(x: Tensor, y: Tensor) -> Tensor:
    """The sum of the smaller of each two counts, for all pairs of prepared points."""
    rows, columns = x[..., :-2], y[..., :-2]
    if is_readable(x) and is_readable(y) and not is_traced() and x.numel() and y.numel():
        if x[..., -2].max().maximum(y[..., -2].max()) <= 1:
            return rows @ columns.mT
        levels = torch.minimum(rows.flatten(0, -2).amax(0), columns.flatten(0, -2).amax(0))
        if levels.mean() <= _WIDEST_SPELLING:
            # The smaller of two counts is the number of levels that both reach.
            places = torch.repeat_interleave((levels.long() - 1).relu())
            steps = torch.arange(len(places), device=x.device) - torch.searchsorted(places, places) + 1
            further = (rows[..., places] > steps).to(x.dtype) @ (columns[..., places] > steps).to(x.dtype).mT
            return rows.clamp_max(1) @ columns.clamp_max(1).mT + further
    return (x[..., -1:] + y[..., -1:].mT - torch.cdist(rows, columns, p=1)) / 2


@dataclass(frozen=True)
class Tanimoto(PairedSpace):
    r"""Rows of ``dim`` bits or counts, with Jaccard's distance: one less their Tanimoto similarity.

    .. math:: d(x, y) = 1 - \sum_i \min(x_i, y_i) \Big/ \sum_i \max(x_i, y_i)

    Two rows of zeros are one point. The similarity is the chance that a random ordering of all counted items
    has the same first item in both rows, so it is positive definite. The distance is therefore of negative
    type, and ``chordal``, its square root, is Hilbertian.

    >>> gm.Tanimoto(4).distance([1, 1, 0, 1], [1, 0, 1, 1]).item()
    0.5

    :param dim: The length of a fingerprint.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int

    validity = Validity.NEGATIVE_TYPE
    size_class = "unknown"

    def __post_init__(self) -> None:
        require_count(self, "dim")

    @property
    def width(self) -> int:
        return self.dim

    @property
    def chordal(self) -> Space:
        return ImplicitChordal(self)

    def prepare(self, x: Tensor) -> Tensor:
        """The counts, then the largest, then their sum.

        :meta private:
        """
        self._check_width(x)
        require_indices(x, 2**53, "the points", "a count")
        return torch.cat((x, x.amax(-1, keepdim=True), x.sum(-1, keepdim=True)), -1).detach()

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if pairing is ALL_PAIRS:
            shared = _shared_counts(x, y)
        else:
            shared = torch.minimum(x[..., :-2], y[..., :-2]).sum(-1)
        either = torch.add(*pairing.align(x[..., -1:], y[..., -1:])).squeeze(-1) - shared
        return (either - shared) / either.clamp_min(1)

    def measure_chord(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return self.measure(x, y, pairing).sqrt()

    def squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return self.prepared_distance(x, y)

    def random(self, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return torch.randint(2, (n, self.dim), **options).to(dtype or torch.get_default_dtype())
