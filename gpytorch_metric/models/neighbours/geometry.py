"""Find, for a covariance, a metric ``d`` and a non-increasing ``envelope`` with ``|k| <= envelope(d)``.

Both the neighbour index and the pruned search rest on that pair. A sum or a product on several spaces
gets the l2 mix of their metrics, each in units of its lengthscale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from gpytorch import kernels
from torch import Tensor

from ... import profiles, spaces
from ...compute.norms import pairwise_l2
from ...inference.covariances import SUM, CombinedCovariance, Covariance, ForeignCovariance, ScaledCovariance
from ...kernels.extrinsic import ExtrinsicCovariance
from ...kernels.intrinsic import IntrinsicCovariance
from ...kernels.metric import AnisotropicCovariance, MetricCovariance
from ...spaces.euclidean import EmbeddedSpace, Manifold
from ...spaces.pairing import ALL_PAIRS, PairedSpace
from ...spaces.spectra.hyperbolic import HyperbolicSpectrum
from ...spaces.spectra.radial import RadialMatern
from ...spaces.spectra.round import RoundSpectrum
from ...special.spline import look_up
from ...validity import Validity

#: Beyond this many coordinates, a k-d tree is slower than a scan.
TREE_WIDTH = 20
# Their chord is never longer than their geodesic; in the first group, it also grows with it.
_RANKED_BY_CHORD = (spaces.Sphere, spaces.Circle, spaces.ProjectiveSpace, spaces.Simplex)
_BOUNDED_BY_CHORD = (spaces.Torus, spaces.SpecialOrthogonal, spaces.SpecialEuclidean, spaces.Grassmann)
# The steps per right angle in which a distance is split among this many metrics.
_ANGLE_STEPS = {1: 1, 2: 16, 3: 8, 4: 4, 5: 3, 6: 2}

#: A bound on a covariance, from a distance in each factor.
_Bound = Callable[[Sequence[Tensor]], Tensor]


class _NoGeometryError(Exception):
    """Nothing is known about how the covariance falls with distance."""


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass
class _Factor:
    """One metric, on the points that ``locate`` makes of a covariance's prepared ones."""

    #: Factors with equal keys are the same metric.
    key: Any
    inverse_lengthscale: Tensor
    locate: Callable[[Tensor], Tensor] = _unchanged
    distance: Callable[[Tensor, Tensor], Tensor] = pairwise_l2
    #: Whether the covariance is a function of this distance, and not just bounded by one.
    ranks: bool = True
    #: The hyperparameters that the metric depends on.
    settings: Sequence[Tensor] = ()
    columns: slice = field(default_factory=lambda: slice(None))


_Leaf = tuple[_Factor, Callable[[Tensor], Tensor]]


def _stretched(locate: Callable[[Tensor], Tensor], scales: Tensor, profile: Any, *settings: Tensor) -> _Leaf:
    """A profile of coordinates that each have a lengthscale."""
    factor = _Factor(
        object(), scales.new_ones(()), lambda x: locate(x) * scales.flatten(), settings=(scales, *settings)
    )
    return factor, profile


def _decreasing(profile: profiles.Profile) -> profiles.Profile:
    """The profile, if it is known to fall with distance, as all the built-in ones do."""
    if not profile.is_builtin:
        raise _NoGeometryError
    return profile


def _metric_leaf(covariance: MetricCovariance) -> _Leaf:
    space, profile = covariance.space, _decreasing(covariance.profile)
    if isinstance(covariance, AnisotropicCovariance):
        return _stretched(_unchanged, covariance.inverse_lengthscale, profile)
    scale = covariance.inverse_lengthscale.reshape(())
    factor = _Factor(space, scale, settings=covariance.parameters[1:])
    if isinstance(space, _RANKED_BY_CHORD + _BOUNDED_BY_CHORD) and space.embedding_width <= TREE_WIDTH:
        factor.key, factor.locate = space.chordal, space.embed_prepared
        factor.ranks = isinstance(space, _RANKED_BY_CHORD)
    elif not isinstance(space, EmbeddedSpace):
        factor.distance = space.prepared_pairwise
        geodesic = isinstance(space, (Manifold, PairedSpace)) and not isinstance(space, spaces.Mesh)
        if not (geodesic or isinstance(space, spaces.Graph) or space.validity == Validity.HILBERTIAN):
            if space.validity != Validity.NEGATIVE_TYPE:
                raise _NoGeometryError
            # A user's distance may break the triangle inequality. The root of one of negative type cannot.
            factor.distance = lambda x, y: space.prepared_pairwise(x, y).sqrt()
            factor.inverse_lengthscale = scale.sqrt()
            return factor, lambda root: profile(root.square() * scale)
    return factor, lambda distance: profile(distance * scale)


def _intrinsic_leaf(covariance: IntrinsicCovariance) -> _Leaf:
    matern, spectrum = covariance.matern, covariance.spectrum
    if not (isinstance(matern, RadialMatern) and isinstance(spectrum, (RoundSpectrum, HyperbolicSpectrum))):
        raise _NoGeometryError
    factor = _Factor(spectrum, spectrum.radius / covariance.weights.lengthscale)
    lines = spaces.ProjectiveSpace(spectrum.geometry.dimension)
    antipodal = isinstance(spectrum, RoundSpectrum) and spectrum.geometry.antipodal
    if antipodal and lines.embedding_width <= TREE_WIDTH:
        factor.locate = lines.embed_prepared
    elif antipodal or isinstance(spectrum, HyperbolicSpectrum):
        factor.distance = lambda x, y: spectrum.measure(x, y, ALL_PAIRS)
    return factor, lambda distance: look_up(distance.contiguous(), matern.tables[0], matern.grid).abs()


def _stock_leaf(kernel: kernels.Kernel) -> _Leaf:
    profile: profiles.Profile
    if type(kernel) is kernels.RBFKernel:
        profile = profiles.Gaussian()
    elif type(kernel) is kernels.MaternKernel:
        profile = profiles.Matern(kernel.nu)
    elif type(kernel) is kernels.RQKernel:
        profile = profiles.RationalQuadratic(kernel.alpha.item())
    else:
        raise _NoGeometryError
    scales = kernel.lengthscale.reciprocal()
    if scales.numel() > 1:
        return _stretched(_unchanged, scales, profile)
    return _Factor("coordinates", scales.reshape(())), lambda distance: profile(distance * scales.reshape(()))


def _leaf(covariance: Covariance) -> _Leaf:
    if isinstance(covariance, MetricCovariance):
        return _metric_leaf(covariance)
    if isinstance(covariance, IntrinsicCovariance):
        return _intrinsic_leaf(covariance)
    if isinstance(covariance, ExtrinsicCovariance):
        flat, locate = covariance.flat, covariance.embedding.coordinates
        return _stretched(locate, flat.inverse_lengthscale, _decreasing(flat.profile), *covariance.parameters)
    if isinstance(covariance, ForeignCovariance):
        return _stock_leaf(covariance.kernel)
    raise _NoGeometryError


def _read(covariance: Covariance, prepared: slice, source: tuple[Any, ...], factors: list[_Factor]) -> _Bound:
    """The bound of a covariance, whose metrics are added to ``factors``.

    :param prepared: Its columns of the whole's prepared points.
    :param source: The selections of columns that lead to its points.
    """
    if isinstance(covariance, ScaledCovariance):
        base = _read(covariance.base, prepared, source, factors)
        return lambda distances: base(distances) * covariance.scale
    if isinstance(covariance, CombinedCovariance):
        bounds, start = [], prepared.start
        for part, columns, width in zip(covariance.parts, covariance.columns, covariance.widths, strict=True):
            own = source if columns is None else (*source, columns)
            bounds.append(_read(part, slice(start, start + width), own, factors))
            start += width
        return lambda distances: reduce(covariance.combine, (bound(distances) for bound in bounds))
    if isinstance(covariance, ForeignCovariance) and type(covariance.kernel) is kernels.ConstantKernel:
        return lambda distances: covariance.kernel.constant.expand_as(distances[0])
    factor, profile = _leaf(covariance)
    factor.key, factor.columns = (source, factor.key), prepared
    place = next((place for place, known in enumerate(factors) if known.key == factor.key), len(factors))
    if place == len(factors):
        factors.append(factor)
    factors[place].ranks &= factor.ranks
    return lambda distances: profile(distances[place])


def _has_sum(covariance: Covariance) -> bool:
    if isinstance(covariance, ScaledCovariance):
        return _has_sum(covariance.base)
    if isinstance(covariance, CombinedCovariance):
        return covariance.combine is SUM or any(map(_has_sum, covariance.parts))
    return False


def _least_splits(count: int, steps: int) -> list[tuple[float, ...]]:
    """Points such that every non-negative unit vector is, in each coordinate, at least one of them."""
    if count == 1:
        return [(1.0,)]
    angles = [step * math.pi / (2 * steps) for step in range(steps)]
    return [
        (math.sin(angle), *(math.sin(opposite) * share for share in rest))
        for angle, opposite in zip(angles, reversed(angles), strict=True)
        for rest in _least_splits(count - 1, steps)
    ]


class Geometry:
    """A metric on located points, and the envelope of a covariance in it."""

    def __init__(self, factors: list[_Factor], bound: _Bound, example: Tensor, has_sum: bool) -> None:
        self._factors, self._bound = factors, bound
        # A lone metric keeps its own units, so that its index outlives a change of lengthscale.
        self._scales = [factor.inverse_lengthscale for factor in factors] if len(factors) > 1 else []
        self._widths = [part.shape[-1] for part in self._locate_each(example)]
        #: Whether the metric is the Euclidean one of the located points.
        self.flat = all(factor.distance is pairwise_l2 for factor in factors)
        #: Whether the closer of two points is always the more correlated.
        self.ranks = len(factors) == 1 and factors[0].ranks
        #: Whether points can be well correlated by being close in just one of several factors.
        self.additive = has_sum and len(factors) > 1
        #: The hyperparameters that the metric depends on.
        self.settings = [*self._scales, *(tensor for factor in factors for tensor in factor.settings)]

    def _locate_each(self, points: Tensor) -> list[Tensor]:
        return [factor.locate(points[..., factor.columns]) for factor in self._factors]

    def locate(self, points: Tensor) -> Tensor:
        """Prepared points ``(N, D)`` in the form that ``distance`` takes."""
        parts = self._locate_each(points)
        if self.flat and self._scales:
            parts = list(map(torch.mul, parts, self._scales))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def split(self, located: Tensor) -> Sequence[Tensor]:
        """Each factor's columns of located points."""
        return located.split(self._widths, -1)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Distances between all pairs of located points."""
        if self.flat or not self._scales:
            return self._factors[0].distance(x, y)
        sides = self._factors, self._scales, self.split(x), self.split(y)
        parts = (factor.distance(a, b) * scale for factor, scale, a, b in zip(*sides, strict=True))
        return reduce(torch.hypot, parts)

    def envelope(self, distances: Tensor) -> Tensor:
        """The most that the covariance can be at this distance or beyond. At zero, it is the variance."""
        if not self._scales:
            return self._bound([distances])
        count = len(self._scales)
        splits = distances.new_tensor(_least_splits(count, _ANGLE_STEPS[count])) / torch.stack(self._scales)
        return self._bound([distances.unsqueeze(-1) * shares for shares in splits.T]).amax(-1)

    def envelope_of_each(self, distances: Sequence[Tensor]) -> Tensor:
        """The most that the covariance can be at or beyond a distance in each part of a flat ``split``."""
        return self._bound(list(map(torch.div, distances, self._scales)))


def geometry_of(covariance: Covariance, example: Tensor) -> Geometry | None:
    """The geometry of a covariance if it has a known one, given some of its prepared points."""
    factors: list[_Factor] = []
    try:
        bound = _read(covariance, slice(0, example.shape[-1]), (), factors)
    except _NoGeometryError:
        return None
    return Geometry(factors, bound, example, _has_sum(covariance)) if len(factors) in _ANGLE_STEPS else None
