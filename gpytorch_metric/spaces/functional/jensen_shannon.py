"""Histograms, with the root of the Jensen-Shannon divergence."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compute.norms import masked_power
from ...inputs import keeps_labels, require_rows
from ...validity import Validity
from ..arguments import require_count
from ..discrete.indexed import host_floats
from ..simplex import Simplex
from .functions import require_increasing
from .ragged import stacked, weighted_samples
from .samples import RememberingSpace, all_pairs


def _x_log_x(x: Tensor) -> Tensor:
    return x * x.masked_fill(x == 0, 1).log()


@dataclass(frozen=True)
class JensenShannon(RememberingSpace):
    """Rows of ``bins`` probabilities, with the root of their Jensen-Shannon divergence in nats.

    :param bins: The number of probabilities in a point.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    bins: int

    validity = Validity.HILBERTIAN

    def __post_init__(self) -> None:
        require_count(self, "bins", smallest=2)

    @property
    def width(self) -> int:
        return self.bins

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x)
        return Simplex(self.bins).prepare(x).square()

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        total = x + y
        t = (x - y) / total.masked_fill(total == 0, 1)
        close = t.abs() < 0.5
        # A bin gives (1 + t) log(1 + t) + (1 - t) log(1 - t), whose terms cancel where t is small.
        small = t.where(close, 0)
        near = 2 * small * small.atanh() + (-small * small).log1p()
        terms = near.where(close, _x_log_x(1 + t) + _x_log_x(1 - t))
        return masked_power((total * terms).sum(-1) / 4, 0.5)

    def _all_distances(self, x: Tensor, y: Tensor) -> Tensor:
        return all_pairs(self.prepared_distance, x, y, self.bins)

    def random(self, n: int, **options: Any) -> Tensor:
        return Simplex(self.bins).random(n, **options)

    @keeps_labels
    def from_counts(self, counts: Any) -> Tensor:
        """Points from counts, percentages or any other weights.

        :param counts: ``(..., bins)``. Each row is divided by its sum.
        :return: Points ``(..., bins)``.
        :raises ValueError: For a negative count, or a row of zeros.
        """
        return Simplex(self.bins).from_counts(counts)

    @keeps_labels
    def from_samples(self, samples: Any, weights: Any = None, *, edges: Any) -> Tensor:
        """The histograms of samples.

        :param samples: A list of arrays ``(n_i,)``, one for each distribution.
        :param weights: A matching list of arrays, in any units; equal by default.
        :param edges: The ``bins + 1`` edges. As in NumPy, only the last bin includes its upper edge.
        :return: Points ``(len(samples), bins)``.
        :raises ValueError: If there are not ``bins + 1`` rising edges, or a sample lies outside them.
        """
        edges = host_floats(edges, "edges")
        require_increasing(edges, "edges")
        if len(edges) != self.bins + 1:
            raise ValueError(f"{self!r} needs {self.bins + 1} edges, not {len(edges)}.")
        rows = []
        for index, (masses, locations) in enumerate(weighted_samples(samples, weights, 1)):
            values, bounds = locations[:, 0].contiguous(), edges.to(locations)
            require_rows(
                (values >= bounds[0]) & (values <= bounds[-1]),
                f"samples[{index}]",
                lambda _: f"lies outside the edges, {edges[0]:g} to {edges[-1]:g}. Widen them, or clip it.",
            )
            places = torch.bucketize(values, bounds[1:-1], right=True)
            rows.append(masses.new_zeros(self.bins).index_add(0, places, masses).to(values.dtype))
        return stacked(rows, self.bins)
