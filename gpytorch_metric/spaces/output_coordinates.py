"""Coordinates in which points are modelled as outputs, and the way from any coordinates back to a point.

Each is global, and linear under the rotations of its space, so that no base point or sign is ever chosen.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ..linalg.batched import eigh
from ..linalg.implicit import with_derivatives
from ..linalg.orthogonal import nearest_orthogonal
from ..special.tangent_frames import matrix_basis
from .base import Space
from .circle import Circle
from .euclidean import Euclidean
from .geodesics.positive import Charted, LogCholesky, LogEuclidean
from .poses import SpecialEuclidean
from .projective import ProjectiveSpace
from .rotations import SpecialOrthogonal
from .spd import LogCholeskySPD, PositiveMatrices
from .sphere import Sphere
from .torus import Torus


@dataclass(frozen=True)
class OutputCoordinates(ABC):
    """Coordinates for some columns of a point, all in one unit. Both ways are in float64."""

    #: What a fit's table calls these columns.
    name: str
    #: The number of columns, of coordinates, and of dimensions.
    width: int
    count: int
    dim: int

    @abstractmethod
    def embed(self, points: Tensor) -> Tensor:
        """``(..., count)`` from ``(..., width)``."""

    @abstractmethod
    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        """The points with the nearest coordinates, that are still points when rounded to ``dtype``."""

    def magnification(self, coordinates: Tensor, points: Tensor) -> Tensor:
        """``(...)``: how far the nearest ``points`` move, for each unit that their coordinates do."""
        return torch.ones_like(coordinates[..., 0])


class Plain(OutputCoordinates):
    """The columns themselves."""

    def embed(self, points: Tensor) -> Tensor:
        return points

    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        return coordinates


@dataclass(frozen=True)
class Logarithms(OutputCoordinates):
    """A chart of the positive definite matrices that fills a vector space."""

    chart: Charted

    def embed(self, points: Tensor) -> Tensor:
        images = self.chart.to_chart(self.chart.project(points))
        return images.flatten(-2) @ self._basis(points).mT

    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        size = math.isqrt(self.width)
        points = self.chart.from_chart((coordinates @ self._basis(coordinates)).unflatten(-1, (size, size)))
        # Rounding would make a very thin matrix indefinite, so its diagonal grows by more than that.
        rounding = 4 * size * max(torch.finfo(dtype).eps, 16 * torch.finfo(torch.float64).eps)
        return points * (1 + rounding * torch.eye(size, dtype=points.dtype, device=points.device).flatten())

    def _basis(self, like: Tensor) -> Tensor:
        """Orthonormal rows ``(count, width)`` that span the chart's symmetric or triangular images."""
        size = math.isqrt(self.width)
        basis = matrix_basis(size, like, skew=False)
        return (basis.tril().ceil() if isinstance(self.chart, LogCholesky) else basis).flatten(-2)


@dataclass(frozen=True)
class OnASphere(OutputCoordinates):
    """An isometric embedding of a compact manifold, in a sphere about the origin."""

    #: Distances are this many times angles.
    radius: float

    def magnification(self, coordinates: Tensor, points: Tensor) -> Tensor:
        """Coordinates at half the sphere's radius turn their point twice as fast."""
        images = self.embed(points)
        depth = (coordinates * images).sum(-1) / images.square().sum(-1)
        return depth.clamp_min(torch.finfo(torch.float32).eps).reciprocal()


def _directions(vectors: Tensor) -> Tensor:
    """Unit vectors. All are equally near to zero, which gets the first axis."""
    first = torch.arange(vectors.shape[-1], device=vectors.device) == 0
    vectors = vectors.where(vectors.any(-1, keepdim=True), first.to(vectors.dtype))
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


class Directions(OnASphere):
    """The entries of unit vectors."""

    def embed(self, points: Tensor) -> Tensor:
        return _directions(points) * self.radius

    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        return _directions(coordinates)


class Angles(OnASphere):
    """The cosine and sine. Angles come back within the first period."""

    def embed(self, points: Tensor) -> Tensor:
        angles = points / self.radius
        return torch.cat((angles.cos(), angles.sin()), -1) * self.radius

    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        cosine, sine = _directions(coordinates).split(1, -1)
        return sine.atan2(cosine).remainder(2 * math.pi) * self.radius


class RotationMatrices(OnASphere):
    """The entries of rotation matrices."""

    def embed(self, points: Tensor) -> Tensor:
        return points * (self.radius * math.sqrt(0.5))

    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        matrices = coordinates.unflatten(-1, (math.isqrt(self.width), -1))
        return nearest_orthogonal(matrices, proper=True).flatten(-2)


class Projectors(OnASphere):
    """The entries of the projectors on lines, less their trace."""

    def embed(self, points: Tensor) -> Tensor:
        identity = torch.eye(self.width, dtype=points.dtype, device=points.device)
        projectors = points.unsqueeze(-1) * points.unsqueeze(-2) - identity / self.width
        return projectors.flatten(-2) * math.sqrt(0.5)

    def nearest(self, coordinates: Tensor, dtype: torch.dtype) -> Tensor:
        matrices = coordinates.unflatten(-1, (self.width, -1))
        matrices = matrices + matrices.mT
        values, axes = eigh(matrices.detach())
        gaps = (values[..., -1:] - values).unsqueeze(-1)
        gaps = gaps.masked_fill(gaps <= 0, torch.inf)

        def correction(line: Tensor) -> Tensor:
            image = matrices @ line
            return axes @ (axes.mT @ (image - line * (line.mT @ image) / (line.mT @ line)) / gaps)

        # A line has no sign, so it gets the one that makes its largest entry positive.
        line = axes[..., -1:]
        line = line * line.take_along_dim(line.abs().argmax(-2, keepdim=True), -2).sign()
        return _directions(with_derivatives(line, correction, matrices).squeeze(-1))


def _rotations(n: int, weight: float) -> RotationMatrices:
    return RotationMatrices("rotation", n * n, n * n, math.comb(n, 2), weight)


def output_coordinates(space: Space) -> list[OutputCoordinates]:
    """The coordinates of a space, for each run of its columns that has a unit of its own."""
    match space:
        case Euclidean(dim=dim):
            return [Plain("position", dim, dim, dim)]
        case Circle() | Torus():
            periods = space.periods if isinstance(space, Torus) else (space.period,)
            return [Angles(f"angle {i}", 1, 2, 1, period / (2 * math.pi)) for i, period in enumerate(periods)]
        case Sphere(dim=dim, radius=radius):
            return [Directions("direction", dim + 1, dim + 1, dim, radius)]
        case ProjectiveSpace(dim=dim):
            return [Projectors("line", dim + 1, (dim + 1) ** 2, dim, 1.0)]
        case SpecialOrthogonal(n=n):
            return [_rotations(n, 1.0)]
        case SpecialEuclidean(n=n, rotation_weight=weight):
            return [Plain("position", n, n, n), _rotations(n, weight)]
        case PositiveMatrices(width=width, embedding_width=count):
            chart = LogCholesky() if isinstance(space, LogCholeskySPD) else LogEuclidean()
            return [Logarithms("matrix", width, count, count, chart)]
    raise TypeError(
        f"Outputs on {space!r} cannot be modelled. The spaces of outputs are Circle, Torus, Sphere, "
        "ProjectiveSpace, SpecialOrthogonal, SpecialEuclidean, Euclidean and those of SPD matrices."
    )
