"""Probabilities over a fixed set of bins: histograms, proportions, compositions."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..compute.norms import masked_power
from ..inputs import keeps_labels, require_rows
from ..special.tangent_frames import Frame, complement
from ..validity import CompactSupport, Validity
from .arguments import finite_rows, require_count
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.round import Probabilities
from .pairing import PairedSpace, Pairing
from .sphere import Sphere
from .tolerance import tolerance

# What rounding to five decimals can do to each bin.
_ROUNDING = 5e-6


def _totals(x: Tensor, name: str) -> Tensor:
    """The sum of each row, none of which may have a negative entry."""
    require_rows(
        (x >= 0).all(-1),
        name,
        lambda index: (
            f"has the negative entry {x[index].min().item():.3g}, but weights must be at least zero. "
            "If that is rounding, clip it to zero."
        ),
    )
    return x.contiguous().sum(-1, keepdim=True)


@dataclass(frozen=True)
class Simplex(PairedSpace, IsometricManifold):
    """Rows of ``bins`` probabilities, with the Fisher-Rao distance ``2 acos(sum(sqrt(p q)))``.

    The chordal distance is ``2 |sqrt(p) - sqrt(q)|``, a multiple of Hellinger's. Bins may be empty; the
    gradient in an empty bin, which is infinite, is taken as zero.

    :param bins: The number of probabilities in a point.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    bins: int

    chord_ranks_pairs = True

    def __post_init__(self) -> None:
        require_count(self, "bins", smallest=2)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.HILBERTIAN if self.bins == 2 else Validity.NEGATIVE_TYPE

    @property
    def width(self) -> int:
        return self.bins

    @property
    def embedding_width(self) -> int:
        return self.bins

    @property
    def compact_support(self) -> CompactSupport | None:
        return Sphere(self.bins - 1, radius=2.0).compact_support

    def prepare(self, x: Tensor) -> Tensor:
        self._check_finite_rows(x)
        totals = _totals(x, "the points")
        require_rows(
            (totals.squeeze(-1) - 1).abs() <= tolerance(x).clamp_min(_ROUNDING * self.bins),
            "the points",
            lambda index: (
                f"sums to {totals[index].item():.6g}, but probabilities must sum to 1. Convert counts or "
                "percentages with from_counts."
            ),
        )
        return masked_power(x / totals, 0.5)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        # Roots are at most a right angle apart, where the arcsine is well conditioned.
        return 4 * (pairing.l2(x, y) / 2).asin()

    def embed_prepared(self, x: Tensor) -> Tensor:
        return 2 * x

    def tangent_frame(self, x: Tensor) -> Frame:
        roots = self.prepare(x)
        require_rows(
            (roots > 0).all(-1),
            "the points",
            lambda _: "has an empty bin, where there is no tangent space. Add a small count to every bin.",
        )
        return Frame.riemannian(complement(roots.unsqueeze(-1)) * roots.unsqueeze(-2))

    def geodesics(self) -> Geodesics:
        return Probabilities()

    def random(self, n: int, **options: Any) -> Tensor:
        """Uniform in the Fisher-Rao volume, which is the Dirichlet distribution with parameter 1/2.

        :param n: How many.
        :param options: As for :meth:`Space.random`.
        :return: Points ``(n, D)``.
        """
        return Sphere(self.bins - 1).random(n, **options).square()

    @keeps_labels
    def from_counts(self, counts: Any) -> Tensor:
        """Points from counts, percentages or any other weights.

        :param counts: ``(..., bins)``. Each row is divided by its sum.
        :return: Points ``(..., bins)``.
        :raises ValueError: For a negative count, or a row of zeros.
        """
        counts = finite_rows(counts, "the counts", self.bins)
        totals = _totals(counts, "the counts")
        require_rows(totals.squeeze(-1) > 0, "the counts", lambda _: "is all zero. Drop that row.")
        return counts / totals
