"""A prediction of points of a manifold, from normal distributions of their coordinates."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from gpytorch.distributions import MultivariateNormal
from scipy.special import chdtri
from torch import Tensor

from ..inputs import as_floats, require_level
from ..inputs.axes import Axes
from ..inputs.columns import in_column_order
from ..inputs.labels import aligned_vectors
from ..spaces import Space
from ..spaces.output_coordinates import OutputCoordinates
from ..special.jets import Tangents
from ..special.tangent_frames import Frame

# A variance of exactly zero, as at an observation without noise, would leave a region without a shape.
_LEAST_VARIANCE = 1e-100


def coordinate_scale(coordinates: OutputCoordinates) -> float:
    """The factor on the coordinates under which their model's variances are those of a tangent direction.

    The likelihood spreads the squared errors evenly over ``count`` coordinates. They lie in ``dim``
    directions, so each of those has ``count / dim`` times the variance of a coordinate.
    """
    return math.sqrt(coordinates.count / coordinates.dim)


def tangent_maps(
    parts: Sequence[OutputCoordinates], points: Tensor, frame: Frame
) -> list[tuple[Tensor, Tensor]]:
    """Two maps ``(m, d, count)`` for each part: from errors of its coordinates to components, and back."""
    moving = Tangents(points.unsqueeze(-2).expand_as(frame.velocities), frame.velocities)
    columns = moving.split([part.width for part in parts])
    slopes = [each.pushed(part.embed).velocities for part, each in zip(parts, columns, strict=True)]
    gram = torch.stack([slope @ slope.mT for slope in slopes]).sum(0)
    return [(torch.linalg.solve(gram, slope), slope) for slope in slopes]


class PredictedPart(NamedTuple):
    """The prediction for some columns of the points."""

    coordinates: OutputCoordinates
    #: Of the scaled coordinates: a batch ``(count, m)`` whose members have one covariance.
    normal: MultivariateNormal
    #: ``(count, count)``: the covariance of the coordinates' errors, up to a factor.
    error_shape: Tensor


class ManifoldNormal:
    """What a :class:`ManifoldValuedGP` predicts: a point, and a normal distribution in its tangent space."""

    #: The labels of the inputs, and the names of the outputs' columns, by which tables of points are read.
    _axes: Axes = ()
    _columns: Sequence[str] | None = None

    def __init__(self, _space: Space, _parts: Sequence[PredictedPart], _shape: torch.Size) -> None:
        self._space, self._parts, self._shape = _space, _parts, _shape
        self._dtype = _parts[0].normal.mean.dtype
        self._centres = [part.normal.mean.mT.double() / coordinate_scale(part.coordinates) for part in _parts]
        self._points = self._nearest(self._centres)

    @property
    def mean(self) -> Tensor:
        """The predicted points ``(..., m, D)``."""
        return self._shaped(torch.cat(self._points, -1))

    @property
    def covariance(self) -> Tensor:
        """``(..., m, D, D)``: the covariance of ``space.log(mean, point)``. Its rank is the dimension."""
        axes = self._frame.axes
        return self._shaped((axes.mT @ self._in_frame @ axes).flatten(-2)).unflatten(-1, (axes.shape[-1], -1))

    @property
    def stddev(self) -> Tensor:
        """``(..., m)``: the root of the expected squared distance from the mean."""
        variances = self._in_frame.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
        return self._shaped(variances.sqrt()).squeeze(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws, with their gradients. Each is one function of the inputs.

        :param sample_shape: The shape of the draws.
        :return: Points ``(*sample_shape, ..., m, D)``.
        """
        draws = []
        for part, centre, (_, factor) in zip(self._parts, self._centres, self._errors, strict=True):
            errors = (part.normal.rsample(torch.Size(sample_shape)) - part.normal.mean).mT.double()
            mixed = errors @ torch.linalg.cholesky(part.error_shape).mT
            draws.append(centre + mixed * factor.sqrt().unsqueeze(-1))
        return self._shaped(torch.cat(self._nearest(draws), -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws. Each is one function of the inputs.

        :param sample_shape: The shape of the draws.
        :return: Points ``(*sample_shape, ..., m, D)``.
        """
        return self.rsample(sample_shape).detach()

    def contains(self, points: Any, level: float = 0.95) -> Tensor:
        """Whether points lie in the regions of that probability: the ellipsoids of :attr:`covariance`.

        :param points: ``(..., m, D)``, after any dimensions for samples. A table is paired with the inputs by
            its index, and read by the names of the model's outputs.
        :param level: The probability of each region.
        :return: Truth values ``(..., m)``.
        :raises ValueError: For a row that is not a point, or a level that is not between 0 and 1.
        """
        require_level(level)
        mean = torch.cat(self._points, -1).detach().unflatten(0, self._shape)
        points = in_column_order(points, self._columns, "the points")
        points = aligned_vectors(points, self._axes, "the points")
        points = as_floats(points, "the points", mean.device).detach().double()
        if self._space.width == 1 and points.shape[-len(self._shape) :] == self._shape != (1,):
            points = points.unsqueeze(-1)
        factors = torch.linalg.cholesky(self._in_frame.detach())
        whitener = torch.linalg.solve_triangular(factors, self._frame.duals.detach(), upper=False)
        scores = whitener.unflatten(0, self._shape) @ self._space.log(mean, points).unsqueeze(-1)
        return scores.square().sum((-2, -1)) <= chdtri(factors.shape[-1], 1 - level)

    def with_labels(self, axes: Axes, columns: Sequence[str] | None) -> Self:
        """This prediction, now for inputs with these ``axes`` and outputs with these ``columns``.

        :meta private:
        """
        self._axes, self._columns = axes, columns
        return self

    def _nearest(self, coordinates: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self._parts, coordinates, strict=True)
        return [part.coordinates.nearest(values, self._dtype) for part, values in pairs]

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-2, self._shape).to(self._dtype)

    @cached_property
    def _frame(self) -> Frame:
        return self._space.tangent_frame(torch.cat(self._points, -1))

    @cached_property
    def _errors(self) -> list[tuple[Tensor, Tensor]]:
        """For each part, its map to the frame, and the factor ``(m,)`` that scales its ``error_shape``.

        The scaled shape has a mean variance of one along the space.
        """
        coordinates = [part.coordinates for part in self._parts]
        maps = tangent_maps(coordinates, torch.cat(self._points, -1), self._frame)
        return [
            (to_frame, part.coordinates.dim / (to_frame @ part.error_shape * slopes).sum((-2, -1)))
            for part, (to_frame, slopes) in zip(self._parts, maps, strict=True)
        ]

    @cached_property
    def _in_frame(self) -> Tensor:
        """The covariance ``(m, d, d)`` of the components, to first order in the errors."""
        terms = []
        for part, centre, point, (to_frame, factor) in zip(
            self._parts, self._centres, self._points, self._errors, strict=True
        ):
            variance = part.normal.variance[0].double().clamp_min(_LEAST_VARIANCE)
            variance = variance * factor * part.coordinates.magnification(centre, point).square()
            terms.append(variance[:, None, None] * (to_frame @ part.error_shape @ to_frame.mT))
        return torch.stack(terms).sum(0)
