"""Find, for a covariance, a metric ``d`` and a non-increasing ``envelope`` with ``|k| <= envelope(d)``.

Both the neighbour index and the pruned search rest on that pair. A sum or a product on several spaces
gets the l2 mix of their metrics, each in units of its lengthscale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import reduce
from itertools import chain, product

import torch
from gpytorch import kernels
from torch import Tensor

from ... import profiles
from ...compute.norms import pairwise_l2
from ...inference.covariances import SUM, CombinedCovariance, Covariance, ForeignCovariance, ScaledCovariance
from ...inference.envelopes import Envelope, stretched_envelope
from ...inference.functionals import FunctionalCovariance
from ...inference.modulated import ModulatedCovariance
from ...inference.tasks import TaskCovariance
from .terms import Term

# The steps per right angle in which a distance is split among this many metrics.
_ANGLE_STEPS = {1: 1, 2: 16, 3: 8, 4: 4, 5: 3, 6: 2}

#: A bound on a covariance, from a distance in each factor.
_Bound = Callable[[Sequence[Tensor]], Tensor]
#: For each term of a covariance that is multiplied out, the places of the factors that it depends on.
_Terms = list[frozenset[int]]


class _NoEnvelopeError(Exception):
    """Nothing is known about how the covariance falls with distance."""


@dataclass
class _Factor:
    """One metric, on some columns of the prepared points."""

    #: The selections of the user's columns that lead to its points.
    source: tuple[list[int], ...]
    columns: slice
    envelope: Envelope
    #: Whether every covariance on this metric is a function of it.
    ranks: bool = True

    def locate(self, points: Tensor) -> Tensor:
        selected, embed = points[..., self.columns], self.envelope.embed
        return selected if embed is None else embed(selected)


def _stock_envelope(kernel: kernels.Kernel) -> Envelope | None:
    """GPyTorch's kernels cannot offer their own."""
    profile: profiles.Profile
    if type(kernel) is kernels.RBFKernel:
        profile = profiles.Gaussian()
    elif type(kernel) is kernels.MaternKernel:
        profile = profiles.Matern(kernel.nu)
    elif type(kernel) is kernels.RQKernel:
        profile = profiles.RationalQuadratic(kernel.alpha.item())
    else:
        return None
    scales = kernel.lengthscale.reciprocal()
    if scales.numel() > 1:
        return stretched_envelope(profile, scales)
    scale = scales.reshape(())
    return Envelope("coordinates", lambda distances: profile(distances * scale), scale)


def _read(
    covariance: Covariance, prepared: slice, source: tuple[list[int], ...], factors: list[_Factor]
) -> tuple[_Bound, _Terms]:
    """The bound and the terms of a covariance, whose metrics are added to ``factors``.

    :param prepared: Its columns of the whole's prepared points.
    :param source: The selections of columns that lead to its points.
    """
    if isinstance(covariance, Term):
        return _read(covariance.base, covariance.columns, source, factors)
    if isinstance(covariance, ScaledCovariance):
        base, terms = _read(covariance.base, prepared, source, factors)
        return lambda distances: base(distances) * covariance.scale, terms
    if isinstance(covariance, CombinedCovariance):
        parts, start = [], prepared.start
        for part, columns, width in zip(covariance.parts, covariance.columns, covariance.widths, strict=True):
            selections = source if columns is None else (*source, columns)
            parts.append(_read(part, slice(start, start + width), selections, factors))
            start += width
        bounds, each = zip(*parts, strict=True)
        products = (frozenset(chain(*choice)) for choice in product(*each))
        terms = list(dict.fromkeys(chain(*each) if covariance.combine is SUM else products))
        return lambda distances: reduce(covariance.combine, (bound(distances) for bound in bounds)), terms
    if isinstance(covariance, FunctionalCovariance):
        # Slopes are as near as their points. The bound is only the values', but will do for neighbours.
        points = slice(prepared.start, prepared.start + covariance.prepared_width)
        return _read(covariance.base, points, source, factors)
    if isinstance(covariance, ModulatedCovariance):
        selection = source if covariance.columns is None else (*source, covariance.columns)
        base, terms = _read(covariance.base, slice(prepared.start, prepared.stop - 1), selection, factors)
        return lambda distances: base(distances) * covariance.peak, terms
    if isinstance(covariance, TaskCovariance):
        return lambda distances: covariance.values.max().expand_as(distances[0]), [frozenset()]
    stock = covariance.kernel if isinstance(covariance, ForeignCovariance) else None
    if stock is not None and type(stock) is kernels.ConstantKernel:
        return lambda distances: stock.constant.expand_as(distances[0]), [frozenset()]
    envelope = covariance.envelope() if stock is None else _stock_envelope(stock)
    if envelope is None:
        raise _NoEnvelopeError
    keys = [(known.source, known.envelope.key) for known in factors]
    if (source, envelope.key) not in keys:
        factors.append(_Factor(source, prepared, envelope))
    place = [*keys, (source, envelope.key)].index((source, envelope.key))
    factors[place].ranks &= envelope.ranks
    return lambda distances: envelope.bound(distances[place]), [frozenset([place])]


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


class CovarianceGeometry:
    """A metric on located points, and the envelope of a covariance in it."""

    _takes_located = False

    def __init__(self, factors: list[_Factor], bound: _Bound, example: Tensor, terms: _Terms) -> None:
        self._factors, self._bound = factors, bound
        # A lone metric keeps its own units, so that its index outlives a change of lengthscale.
        self._scales = [factor.envelope.inverse_lengthscale for factor in factors] if len(factors) > 1 else []
        self._widths = [part.shape[-1] for part in self._locate_each(example)]
        #: Whether the metric is the Euclidean one of the located points.
        self.flat = all(factor.envelope.distance is pairwise_l2 for factor in factors)
        #: Whether some points are indices, as in a graph, where each new source of distances is a search.
        self.looked_up = any(
            width == 1 and factor.envelope.distance is not pairwise_l2
            for factor, width in zip(factors, self._widths, strict=True)
        )
        #: Whether all terms and factors are functions of one metric.
        self.has_one_metric = len(factors) == 1
        #: Whether the closer of two points is always the more correlated.
        self.ranks = self.has_one_metric and factors[0].ranks
        #: Whether points can be well correlated by being close in just some of several factors.
        self.additive = any(0 < len(term) < len(factors) for term in terms)
        #: The hyperparameters that the metric depends on.
        self.settings = [
            *self._scales,
            *(tensor for factor in factors for tensor in factor.envelope.settings),
        ]

    def of_located(self) -> CovarianceGeometry:
        """This metric, for points that are located already."""
        twin = copy(self)
        twin._takes_located = True
        return twin

    def _locate_each(self, points: Tensor) -> list[Tensor]:
        return [factor.locate(points) for factor in self._factors]

    def locate(self, points: Tensor) -> Tensor:
        """Prepared points ``(N, D)`` in the form that ``distance`` takes."""
        if self._takes_located:
            return points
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
            return self._factors[0].envelope.distance(x, y)
        sides = self._factors, self._scales, self.split(x), self.split(y)
        parts = (factor.envelope.distance(a, b) * scale for factor, scale, a, b in zip(*sides, strict=True))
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


def geometry_of(covariance: Covariance, example: Tensor) -> CovarianceGeometry | None:
    """The metric of a covariance whose parts all have envelopes, given some of its prepared points."""
    factors: list[_Factor] = []
    try:
        bound, terms = _read(covariance, slice(0, example.shape[-1]), (), factors)
    except _NoEnvelopeError:
        return None
    return CovarianceGeometry(factors, bound, example, terms) if len(factors) in _ANGLE_STEPS else None
