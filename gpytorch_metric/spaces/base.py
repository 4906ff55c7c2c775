"""What every space provides, and the defaults that make a user's own space short."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import singledispatch
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..compute.host import reads_in_float64
from ..compute.mirrored import mirrored_pairs
from ..compute.precision import in_safe_dtype
from ..compute.recompute import tiled_pairs
from ..inputs import as_matching_floats, require_finite
from ..special.tangent_frames import Frame
from ..validity import CompactSupport, Validity
from .geodesics.arguments import require_matching, shares, tangent_velocities
from .geodesics.base import Geodesics
from .geodesics.given import GivenGeodesics
from .search import SearchMetric


class Space(ABC):
    """One set with one metric. Points are flat rows, ``(..., N, D)``.

    A subclass must give :meth:`distance`. Everything else is optional.
    """

    #: The class of the metric, which decides the profiles that are valid on it.
    validity: Validity = Validity.UNKNOWN
    #: Whether each coordinate is a distance along one of several perpendicular directions.
    is_flat = False
    #: Whether the distance is known to obey the triangle inequality, whatever its ``validity``.
    obeys_triangle_inequality = False
    # "finite", "finite-dimensional", "discretised" for rows that stand for functions, or "unknown".
    size_class = "unknown"

    @property
    def is_proven(self) -> bool:
        """Whether this library vouches for ``validity``. A class that the user declares gets tested.

        :meta private:
        """
        return False

    @property
    def width(self) -> int | None:
        """The number ``D`` of coordinates in a point, if it is fixed."""
        return None

    @property
    def compact_support(self) -> CompactSupport | None:
        """Which compactly supported profiles are valid, if any are known to be."""
        return None

    @property
    def chordal(self) -> Space:
        """This space's points with the distance after an embedding in Hilbert space."""
        if self.validity == Validity.HILBERTIAN:
            return self
        raise NotImplementedError(
            f"{self!r} has no chordal form. Give its class a `chordal` property, or use MetricKernel."
        )

    @abstractmethod
    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Distances between matching points, with broadcasting.

        :param x: Points ``(..., D)``.
        :param y: Points ``(..., D)`` that broadcast with them.
        :return: Distances ``(...)``.
        :raises ValueError: In a built-in space, naming the first row that is not one of its points.
        """

    def pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        """Distances between all pairs.

        :param x: Points ``(..., N, D)``.
        :param y: Points ``(..., M, D)``.
        :return: Distances ``(..., N, M)``.
        :raises ValueError: In a built-in space, naming the first row that is not one of its points.
        """
        return tiled_pairs(
            lambda rows, columns: self.distance(rows.unsqueeze(-2), columns.unsqueeze(-3)),
            x,
            y,
            depth=x.shape[-1],
        )

    def check_points(self, x: Tensor) -> None:
        """Check that each row is a point of this space.

        :param x: Points ``(..., D)``.
        :raises ValueError: Naming the first row that is not.
        """
        self._check_width(x)
        require_finite(x, "the points", row_dims=1)

    def embed(self, x: Tensor) -> Tensor:
        """Coordinates whose Euclidean distance is the chordal distance.

        :param x: Points ``(..., D)``.
        :return: Coordinates ``(..., E)``.
        :raises NotImplementedError: If the space has no embedding in finitely many coordinates.
        """
        raise NotImplementedError(f"{self!r} has no embedding in finitely many coordinates.")

    def random(
        self,
        n: int,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """``n`` random points, uniform where the space has a uniform distribution.

        :param n: How many.
        :param generator: The source of randomness; by default torch's own.
        :param dtype: The float type; by default torch's.
        :param device: Where to put them.
        :return: Points ``(n, D)``.
        :raises NotImplementedError: If the space has no random points.
        """
        raise NotImplementedError(f"{self!r} has no random points.")

    @reads_in_float64
    def exp(self, x: Any, v: Any) -> Tensor:
        """Follow the geodesic from each point along a tangent vector, as far as that is long.

        >>> gm.Circle(period=24).exp([23.0], [0.5]).item()
        23.5

        :param x: Points ``(..., D)``.
        :param v: Tangent vectors ``(..., D)`` that broadcast with them, written as for :class:`Gradient`.
        :return: Points ``(..., D)``.
        :raises ValueError: Naming the first row that is not a point, or not tangent at its point.
        :raises TypeError: If the space is not a manifold.
        """
        geodesics, (x, v) = self.geodesics(), as_matching_floats(x=x, v=v)
        start = self._on_geodesics(geodesics, x)
        velocities = tangent_velocities(geodesics, start, self._with_coordinates(v))
        return geodesics.exp(start, velocities).to(x.dtype)

    @reads_in_float64
    def log(self, x: Any, y: Any) -> Tensor:
        """The tangent vectors at ``x`` that :meth:`exp` takes to ``y`` by a shortest geodesic.

        Where several are shortest, as between antipodes, it is one of them, and the same at every call.

        >>> gm.Circle(period=24).log([23.0], [1.0]).item()
        2.0

        :param x: Points ``(..., D)``.
        :param y: Points ``(..., D)`` that broadcast with them.
        :return: Tangent vectors ``(..., D)``, each as long as its geodesic.
        :raises ValueError: Naming the first row that is not a point, or that no geodesic is found to.
        :raises TypeError: If the space is not a manifold.
        """
        geodesics, (x, y) = self.geodesics(), as_matching_floats(x=x, y=y)
        start, end = self._on_geodesics(geodesics, x), self._on_geodesics(geodesics, y)
        require_matching(start, end, "y")
        return (geodesics.log(start, end) * geodesics.units(start)).to(x.dtype)

    @reads_in_float64
    def mean(self, x: Any, weights: Any = None) -> Tensor:
        """The Frechet mean: the point with the least weighted sum of squared geodesic distances.

        Points that spread over half of a sphere or of another positively curved space may have several
        local minima. This is the one reached from the most central of 16 of the points.

        >>> gm.Circle(period=24).mean([23.0, 3.0]).item()
        1.0

        :param x: Points ``(..., n, D)``.
        :param weights: ``(..., n)``, at least zero and in any units; equal by default.
        :return: One point ``(..., D)`` for each batch.
        :raises ValueError: Naming the first row that is not a point or a weight, or if there is none.
        :raises TypeError: If the space is not a manifold.
        """
        geodesics, (given,) = self.geodesics(), as_matching_floats(x=x)
        points = torch.atleast_2d(self._on_geodesics(geodesics, given))
        points, weights = torch.broadcast_tensors(points, shares(weights, x, points))
        return geodesics.mean(points, weights[..., :1]).squeeze(-2).to(given.dtype)

    def geodesics(self) -> Geodesics:
        """What ``exp``, ``log`` and ``mean`` compute with.

        :meta private:
        """
        if type(self).exp is Space.exp or type(self).log is Space.log:
            raise TypeError(
                f"{self!r} has no geodesics, so no exp, log or mean. Use a manifold such as Sphere, or give "
                "your own space both an exp and a log."
            )

        def tangent_part(x: Tensor, change: Tensor) -> Tensor:
            frame = self.tangent_frame(x)
            return frame.vectors(frame.components(change))

        return GivenGeodesics(self.exp, self.log, self.distance, tangent_part)

    def _with_coordinates(self, x: Tensor) -> Tensor:
        """Rows, where a flat tensor is one number for each point if points have one."""
        return x.unsqueeze(-1) if not x.dim() or (self.width == 1 and x.dim() == 1 and len(x) != 1) else x

    def _on_geodesics(self, geodesics: Geodesics, x: Tensor) -> Tensor:
        """Checked points in float64, without the rounding that took them off the space."""
        x = self._with_coordinates(x)
        self.check_points(torch.atleast_2d(x.detach()))
        return geodesics.project(x.double())

    def to_geoopt(self) -> Any:
        """A geoopt manifold of the same flat rows, with this space's distance, geodesics and mean.

        :return: The manifold, for a ``geoopt.ManifoldParameter``.
        """
        return geoopt_manifold(self)

    def prepare(self, x: Tensor) -> Tensor:
        """Check points and do the work that each needs only once, however many pairs it is part of.

        :meta private:
        """
        self.check_points(x)
        return x

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        """:meth:`distance` between the results of :meth:`prepare`.

        :meta private:
        """
        return self.distance(x, y)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        """:meth:`pairwise` between the results of :meth:`prepare`.

        :meta private:
        """
        return self.pairwise(x, y)

    def search_metric(self) -> SearchMetric | None:
        """The metric in which neighbours of prepared points are sought, if the space has a sound one.

        :meta private:
        """
        if self.obeys_triangle_inequality or self.validity == Validity.HILBERTIAN:
            return SearchMetric(self, self.prepared_pairwise)
        if self.validity == Validity.NEGATIVE_TYPE:
            # A user's distance may break the triangle inequality. The root of one of negative type cannot.
            return SearchMetric(self, lambda x, y: self.prepared_pairwise(x, y).sqrt(), is_root=True)
        return None

    @property
    def has_smooth_square(self) -> bool:
        """Whether :meth:`squared_distance` is known.

        :meta private:
        """
        return False

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        """The square of :meth:`prepared_distance`, with right second derivatives at equal points too.

        :meta private:
        """
        raise NotImplementedError

    def squared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        """:meth:`squared_distance` between all pairs.

        :meta private:
        """
        return self.squared_distance(x.unsqueeze(-2), y.unsqueeze(-3))

    def tangent_frame(self, x: Tensor) -> Frame:
        """An orthonormal basis of the tangent space at each point.

        :param x: Points ``(..., D)``.
        :return: A frame, whose ``velocities`` ``(..., d, D)`` are the ``d`` directions, and whose ``vectors``
            turns slopes along them into a gradient.
        :raises ValueError: Naming the first row that is not a point.
        :raises TypeError: If the space is not a manifold.
        """
        if not self.is_flat:
            raise TypeError(
                f"{self!r} has no tangent vectors, so no gradients or vector fields. Use a manifold such as "
                "Sphere or Euclidean, or ExtrinsicKernel with an embedding of plain coordinates."
            )
        return Frame.flat(x)

    def quarter_turns(self, x: Tensor, velocities: Tensor) -> list[Tensor]:
        """The velocities after a quarter turn in the tangent plane, or in each plane of two flat axes.

        :meta private:
        """
        axes = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return [
            velocities[..., a, None] * axes[b] - velocities[..., b, None] * axes[a]
            for a, b in combinations(range(len(axes)), 2)
        ]

    @property
    def turn_count(self) -> int:
        """How many :meth:`quarter_turns` there are; zero where the space has no rule for them.

        :meta private:
        """
        return math.comb(self.width or 0, 2) if self.is_flat else 0

    def _check_width(self, x: Tensor, remedy: str = "") -> None:
        if self.width is not None and x.shape[-1:] != (self.width,):
            raise ValueError(
                f"A point of {self!r} is a row of {self.width} numbers, but every row here has "
                f"{x.shape[-1] if x.dim() else 0}: the points have shape {tuple(x.shape)}. {remedy}"
                f"Pass shape (n, {self.width}), or pick columns with the kernel's active_dims."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class BuiltinSpace(Space):
    """A space of this library: immutable, and with its metric written on prepared points."""

    size_class = "finite-dimensional"

    @property
    def is_proven(self) -> bool:
        return True

    @abstractmethod
    def prepare(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor: ...

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self.prepared_distance(x.unsqueeze(-2), y.unsqueeze(-3))

    def squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        """:meth:`squared_distance` for the chordal distance, between this space's prepared points.

        :meta private:
        """
        raise NotImplementedError

    @reads_in_float64
    def distance(self, x: Any, y: Any) -> Tensor:
        def prepared(side: Tensor) -> Tensor:
            # A product of matrices may round differently outside a batch, and equal points must stay equal.
            return self.prepare(side) if side.dim() > 1 else self.prepare(side.reshape(1, -1))[0]

        def matching(*sides: Tensor) -> Tensor:
            return self.prepared_distance(*map(prepared, sides))

        return in_safe_dtype(matching, *as_matching_floats(x=x, y=y))

    @reads_in_float64
    def pairwise(self, x: Any, y: Any) -> Tensor:
        def prepared(points: Tensor) -> Tensor:
            return self.prepare(self.as_rows(points))

        def among(points: Tensor) -> Tensor:
            return mirrored_pairs(self.prepared_pairwise, prepared(points))

        def between(rows: Tensor, columns: Tensor) -> Tensor:
            return tiled_pairs(self.prepared_pairwise, prepared(rows), prepared(columns), sources=())

        if x is y:
            return in_safe_dtype(among, *as_matching_floats(x=x))
        return in_safe_dtype(between, *as_matching_floats(x=x, y=y))

    def check_points(self, x: Any) -> None:
        in_safe_dtype(self.prepare, self.as_rows(as_matching_floats(x=x)[0]))

    def as_rows(self, x: Tensor) -> Tensor:
        """Read a flat tensor as one number per point where points have one, and as one point elsewhere.

        :meta private:
        """
        return x if x.dim() > 1 else x.reshape(-1, 1) if self.width == 1 else x.reshape(1, -1)

    def _check_finite_rows(self, x: Tensor) -> None:
        Space.check_points(self, x)

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("gpytorch_metric.") and {"distance", "pairwise"} & set(vars(cls)):
            raise TypeError(
                f"{cls.__name__} changes the metric of a built-in space, whose guarantees would not carry "
                "over. Subclass gpytorch_metric.Space instead."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> BuiltinSpace:
        return self


def point_set(space: Space) -> Space:
    """The manifold that a chordal space takes its points from, or else the space itself."""
    manifold = getattr(space, "manifold", None)
    return manifold if isinstance(manifold, Space) else space


@singledispatch
def geoopt_manifold(space: object) -> Any:
    """The geoopt manifold of a space. The bridge, which knows the concrete spaces, registers the rule."""
    raise NotImplementedError(f"{space!r} has no geoopt manifold.")
