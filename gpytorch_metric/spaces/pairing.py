"""Write a metric once, for matching rows and for all pairs."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..compute.norms import pairwise_l2, pairwise_squares, rowwise_l2, rowwise_squares
from ..compute.recompute import tiled_pairs
from ..special.tangent_frames import Frame
from ..validity import Validity
from .base import BuiltinSpace, Space
from .geodesics.base import Geodesics

# A tile holds this many numbers for each pair before it is cut up further.
_DEPTH_OF_A_TILE = 8


class Pairing:
    """Pairs each row of ``x`` with the matching row of ``y``."""

    l2 = staticmethod(rowwise_l2)
    squared_l2 = staticmethod(rowwise_squares)

    def distance(self, space: Space, x: Tensor, y: Tensor) -> Tensor:
        """The distance within each pair of prepared points of another space."""
        return space.prepared_distance(x, y)

    def squared(self, space: Space, x: Tensor, y: Tensor) -> Tensor:
        """Its square, where that is smooth."""
        return space.squared_distance(x, y)

    def align(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the rows that broadcast to one row for each pair."""
        return x, y

    def columns(self, x: Tensor, y: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The columns of the aligned rows, each contiguous so that arithmetic on them is vectorised."""
        x, y = self.align(x, y)
        return x.movedim(-1, 0).contiguous().unbind(), y.movedim(-1, 0).contiguous().unbind()

    def in_tiles(
        self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, depth: int
    ) -> Tensor:
        """``function(x, y)`` in bounded memory, where it holds ``depth`` numbers for each pair."""
        return function(x, y)


class AllPairs(Pairing):
    """Pairs each row of ``x`` with every row of ``y``."""

    l2 = staticmethod(pairwise_l2)
    squared_l2 = staticmethod(pairwise_squares)

    def distance(self, space: Space, x: Tensor, y: Tensor) -> Tensor:
        return space.prepared_pairwise(x, y)

    def squared(self, space: Space, x: Tensor, y: Tensor) -> Tensor:
        return space.squared_pairwise(x, y)

    def align(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x.unsqueeze(-2), y.unsqueeze(-3)

    def in_tiles(
        self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, depth: int
    ) -> Tensor:
        if depth <= _DEPTH_OF_A_TILE:
            return function(x, y)
        return tiled_pairs(function, x, y, depth=-(-depth // _DEPTH_OF_A_TILE), sources=())


MATCHING, ALL_PAIRS = Pairing(), AllPairs()


class PairedSpace(BuiltinSpace):
    """A space whose metric is written in terms of a :class:`Pairing`."""

    obeys_triangle_inequality = True

    @abstractmethod
    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The distance within each pair of prepared points.

        :param x: Prepared points.
        :param y: More prepared points.
        :param pairing: Whether all pairs are meant, or matching rows.
        :meta private:
        """

    def measure_chord(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The chordal distance within each pair, where :class:`ImplicitChordal` is the chordal form.

        :param x: Prepared points.
        :param y: More prepared points.
        :param pairing: Whether all pairs are meant, or matching rows.
        :meta private:
        """
        raise NotImplementedError

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self.measure(x, y, MATCHING)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self.measure(x, y, ALL_PAIRS)


@dataclass(frozen=True, repr=False)
class ImplicitChordal(PairedSpace):
    """The chordal form of a manifold whose embedding has too many coordinates to write down."""

    manifold: PairedSpace

    validity = Validity.HILBERTIAN

    @property
    def width(self) -> int | None:
        return self.manifold.width

    def prepare(self, x: Tensor) -> Tensor:
        return self.manifold.prepare(x)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return self.manifold.measure_chord(x, y, pairing)

    @property
    def has_smooth_square(self) -> bool:
        return True

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self.manifold.squared_chord(x, y)

    def tangent_frame(self, x: Tensor) -> Frame:
        return self.manifold.tangent_frame(x)

    def geodesics(self) -> Geodesics:
        return self.manifold.geodesics()

    def random(self, n: int, **options: Any) -> Tensor:
        return self.manifold.random(n, **options)

    def __repr__(self) -> str:
        return f"{self.manifold!r}.chordal"
