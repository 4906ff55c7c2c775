"""Flat space, and every space whose metric is the flat one after an embedding."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import pairwise_l2, pairwise_squares, rowwise_l2, rowwise_squares, smooth_square
from ..compute.precision import in_safe_dtype
from ..inputs import as_floats
from ..special.tangent_frames import Frame
from ..validity import CompactSupport, Validity
from .arguments import require_count
from .base import BuiltinSpace, Space
from .geodesics.base import Geodesics
from .geodesics.flat import Straight
from .search import TREE_WIDTH, SearchMetric


class EmbeddedSpace(BuiltinSpace):
    """A space whose prepared points are Euclidean coordinates."""

    validity = Validity.HILBERTIAN

    @property
    @abstractmethod
    def embedding_width(self) -> int:
        """The number of coordinates of an embedded point."""

    @property
    def compact_support(self) -> CompactSupport:
        return CompactSupport(self.embedding_width, math.inf)

    def embed(self, x: Any) -> Tensor:
        return in_safe_dtype(self.prepare, self.as_rows(as_floats(x, "the points")))

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return rowwise_l2(x, y)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return pairwise_l2(x, y)

    def search_metric(self) -> SearchMetric:
        return SearchMetric(self)

    @property
    def has_smooth_square(self) -> bool:
        return True

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return rowwise_squares(x, y)

    def squared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return pairwise_squares(x, y)


@dataclass(frozen=True)
class Euclidean(EmbeddedSpace):
    r"""``R^dim`` with the l2 distance. Random points are standard normal.

    With :math:`d(x, y) = \lVert x - y \rVert`, the kernels are those of section 4.2 of `Rasmussen and
    Williams (2006) <https://gaussianprocess.org/gpml/>`__.

    >>> gm.Euclidean(2).distance([0.0, 0.0], [3.0, 4.0]).item()
    5.0

    :param dim: The dimension.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int

    is_flat = True

    def __post_init__(self) -> None:
        require_count(self, "dim")

    @property
    def width(self) -> int:
        return self.dim

    @property
    def embedding_width(self) -> int:
        return self.dim

    def prepare(self, x: Tensor) -> Tensor:
        self._check_finite_rows(x)
        return x

    def geodesics(self) -> Geodesics:
        return Straight()

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.randn(n, self.dim, **options)


class Manifold(BuiltinSpace):
    """A space with a geodesic metric, and an embedding that gives it a chordal one."""

    obeys_triangle_inequality = True
    #: Whether the chord is never longer than the geodesic, so that a k-d tree can shortlist neighbours.
    chord_bounds_distance = False
    #: Whether, beyond that, the chord grows with the geodesic.
    chord_ranks_pairs = False

    @property
    @abstractmethod
    def embedding_width(self) -> int:
        """The number of coordinates of an embedded point."""

    @abstractmethod
    def embed_prepared(self, x: Tensor) -> Tensor:
        """:meth:`embed` for the results of :meth:`prepare`.

        :meta private:
        """

    def embed_checked(self, x: Tensor) -> Tensor:
        """Check points and embed them, by a shorter way than through :meth:`prepare` if there is one.

        :meta private:
        """
        return self.embed_prepared(self.prepare(x))

    def embed(self, x: Any) -> Tensor:
        return Chordal(self).embed(x)

    @property
    def chordal(self) -> Space:
        return Chordal(self)

    def search_metric(self) -> SearchMetric | None:
        if (self.chord_bounds_distance or self.chord_ranks_pairs) and self.embedding_width <= TREE_WIDTH:
            return SearchMetric(self.chordal, embed=self.embed_prepared, ranks=self.chord_ranks_pairs)
        return super().search_metric()


class IsometricManifold(Manifold):
    """A manifold whose embedding keeps the lengths of curves."""

    @property
    def has_smooth_square(self) -> bool:
        return True

    def squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return rowwise_squares(self.embed_prepared(x), self.embed_prepared(y))

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return smooth_square(self.prepared_distance(x, y), self.squared_chord(x, y))


@dataclass(frozen=True, repr=False)
class Chordal(EmbeddedSpace):
    """The points of ``manifold``, with the straight-line distance between their embeddings."""

    manifold: Manifold

    @property
    def width(self) -> int | None:
        return self.manifold.width

    @property
    def embedding_width(self) -> int:
        return self.manifold.embedding_width

    def prepare(self, x: Tensor) -> Tensor:
        return self.manifold.embed_checked(x)

    @property
    def is_flat(self) -> bool:  # type: ignore[override]
        return self.manifold.is_flat

    def tangent_frame(self, x: Tensor) -> Frame:
        return self.manifold.tangent_frame(x)

    def geodesics(self) -> Geodesics:
        return self.manifold.geodesics()

    def random(self, n: int, **options: Any) -> Tensor:
        return self.manifold.random(n, **options)

    def __repr__(self) -> str:
        return f"{self.manifold!r}.chordal"
