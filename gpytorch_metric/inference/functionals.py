"""Values, slopes and averages of one process as the rows of one Gram matrix.

A site is ``[point | velocity | kind]``. Its kind is 0 for the value at the point, -1 for the slope along the
velocity, and else the number of an average, whose points are kept apart. A bare point is a value too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.batches import along_rows, broadcast, concatenate, unexpand
from ..compute.recompute import in_pieces
from ..compute.sizes import spans, tile_entries
from ..special.jets import Tangents
from .covariances import Covariance, Features

VALUE, SLOPE = 0, -1


class Terms(NamedTuple):
    """The points ``(T, D)`` of some averages, their weights, and each one's average, in ascending order."""

    points: Tensor
    weights: Tensor
    owners: Tensor

    def of(self, averages: Tensor) -> Terms:
        """Those of some ``averages``, which are numbered anew by their places."""
        first, last = (torch.searchsorted(self.owners, averages, right=right) for right in (False, True))
        counts = last - first
        owners = torch.repeat_interleave(counts)
        rows = (last - counts.cumsum(0))[owners] + torch.arange(len(owners), device=owners.device)
        return Terms(self.points[rows], self.weights[rows], owners)

    def sums(self, values: Tensor, count: int, dim: int) -> Tensor:
        """The weighted sums of ``values``, which have an entry for each term along ``dim``."""
        values = values.movedim(dim, -1)
        total = values.new_zeros(*values.shape[:-1], count)
        return total.index_add(-1, self.owners, values * self.weights.to(values.dtype)).movedim(-1, dim)


class Functionals(NamedTuple):
    """What each of some rows measures at or around its point."""

    #: ``(..., n, D)``, and zero but for slopes.
    velocities: Tensor
    #: Whole numbers, ``(..., n)``.
    kinds: Tensor
    terms: Terms
    #: The noise variances that came with the rows, ``(..., n)``; NaN where the model sets them.
    noise: Tensor

    @staticmethod
    def values(x: Tensor) -> Functionals:
        """The values at the points ``x``."""
        count, width = x.shape[-2:]
        zeros, whole = x.new_zeros(count, width, dtype=torch.float64), x.new_zeros(count, dtype=torch.long)
        return Functionals(zeros, whole, Terms(zeros[:0], zeros[:0, 0], whole[:0]), zeros[:, 0] + torch.nan)

    @staticmethod
    def slopes(x: Tensor, velocities: Tensor) -> tuple[Tensor, Functionals]:
        """Each row's point, and the slopes along ``velocities`` ``(..., n, d, D)``, point by point."""
        rows = x.repeat_interleave(velocities.shape[-2], -2)
        blank = Functionals.values(rows)
        return rows, blank._replace(velocities=velocities.flatten(-3, -2), kinds=blank.kinds + SLOPE)

    @staticmethod
    def averages(x: Tensor, weights: Tensor) -> tuple[Tensor, Functionals]:
        """Each row's heaviest point, and the averages of ``x`` ``(..., k, m, D)`` that ``weights`` give."""
        rows = x.take_along_dim(weights.abs().argmax(-1)[..., None, None], -2).squeeze(-2)
        kinds = torch.arange(1, rows.shape[:-1].numel() + 1, device=x.device).view(rows.shape[:-1])
        used = weights != 0
        terms = Terms(x[used].double(), weights[used], kinds.unsqueeze(-1).expand_as(used)[used])
        return rows, Functionals.values(rows)._replace(kinds=unexpand(kinds, 1), terms=terms)

    def after(self, earlier: Functionals) -> Functionals:
        """The same rows, with the ``earlier`` terms in front of their own."""
        shift = earlier.terms.owners[-1:].sum()
        own = self.terms._replace(owners=self.terms.owners + shift)
        terms = Terms(*map(torch.cat, zip(earlier.terms, own, strict=True)))
        return self._replace(kinds=self.kinds + shift * (self.kinds > VALUE), terms=terms)

    def followed_by(self, new: Functionals) -> Functionals:
        new = new.after(self)
        kinds, noise = (
            concatenate(pair, -1, 1) for pair in ((self.kinds, new.kinds), (self.noise, new.noise))
        )
        return Functionals(concatenate((self.velocities, new.velocities), -2, 2), kinds, new.terms, noise)

    def select(self, rows: slice | Tensor) -> Functionals | None:
        """Some of the rows, or ``None`` if those are all values."""
        kinds = self.kinds[..., rows]
        if not kinds.any():
            return None
        kept = torch.isin(self.terms.owners, kinds)
        terms = Terms(*(own[kept] for own in self.terms))
        return Functionals(self.velocities[..., rows, :], kinds, terms, self.noise[..., rows])

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Functionals:
        """The same with every tensor passed through ``function``."""
        terms = Terms(*map(function, self.terms))
        return Functionals(function(self.velocities), function(self.kinds), terms, function(self.noise))

    def on_columns(self, columns: list[int] | None) -> Functionals:
        """As a kernel with these ``active_dims`` sees them."""
        if columns is None:
            return self
        terms = self.terms._replace(points=self.terms.points[:, columns])
        return self._replace(velocities=self.velocities[..., columns], terms=terms)

    def sites(self, points: Tensor) -> Tensor:
        parts = points, self.velocities.to(points.dtype), self.kinds.unsqueeze(-1).to(points.dtype)
        return concatenate(parts, -1, 2)

    def of(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """What each row measures of a ``function`` from points ``(..., n, D)`` to numbers ``(..., n, c)``."""
        kinds = self.kinds.unsqueeze(-1)
        if (kinds == SLOPE).any():
            moving = Tangents(*torch.broadcast_tensors(x, self.velocities.to(x.dtype)))
            values, slopes = moving.pushed(function)
            values = slopes.where(kinds == SLOPE, values)
        else:
            values = function(x)
        if not (kinds > 0).any():
            return values
        averages, places = self.kinds.unique(return_inverse=True)
        terms = self.terms.of(averages)
        sums = terms.sums(function(terms.points.to(x.dtype)), len(averages), -2)
        return _taken(sums, places.unsqueeze(-1), -2).where(kinds > 0, values)


def _taken(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """``take_along_dim``, for any two batch shapes that broadcast."""
    rank = max(values.dim(), places.dim())
    return values[(None,) * (rank - values.dim())].take_along_dim(
        places[(None,) * (rank - places.dim())], dim
    )


class FunctionalCovariance(Covariance):
    """The covariance of sites. Between values it is ``base``, whose factor therefore serves it too.

    :param terms: Those of all the averages that sites may name.
    """

    def __init__(self, base: Covariance, terms: Terms, dtype: torch.dtype) -> None:
        self.base, self.width = base, terms.points.shape[-1]
        self.parameters, self.definition = base.parameters, base.definition
        self.opaque, self.batch_shape = base.opaque, base.batch_shape
        points, weights = base.prepare(terms.points.to(dtype)), terms.weights.to(dtype, copy=True)
        self.terms = Terms(points.view_as(points), weights, terms.owners)
        self.prepared_width = points.shape[-1]

    @property
    def sources(self) -> Sequence[Tensor]:
        return (*self.parameters, self.terms.points, self.terms.weights)

    def prepare(self, points: Tensor) -> Tensor:
        if points.shape[-1] == self.width:
            return self.base.prepare(points)
        points, velocities, kinds = points.split((self.width, self.width, 1), -1)
        if (kinds == SLOPE).any():
            return torch.cat((*Tangents(points, velocities).pushed(self.base.prepare), kinds), -1)
        points = self.base.prepare(points)
        return torch.cat((points, torch.zeros_like(points), kinds), -1)

    def _padded(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (0, 2 * self.prepared_width + 1 - x.shape[-1]))

    def _rows(self, x: Tensor) -> _Rows:
        width, x = self.prepared_width, self._padded(x) if x.shape[-1] == self.prepared_width else x
        return _Rows(Tangents(x[..., :width], x[..., width:-1]), x.detach()[..., -1:])

    def _at_points(self, x: _Rows, y: _Rows) -> Tensor:
        """The covariances of values and slopes, with zeros for averages."""
        if not (x.has_slopes or y.has_slopes):
            return y.of_values(x.of_values(self.base.between(x.tangents.points, y.tangents.points)).mT).mT
        # A row that is no slope has no velocity, so only the values need a mask.
        jet, terms = self.base.jet(x.tangents, y.tangents), []
        if x.has_slopes and y.has_slopes:
            terms.append(jet.both)
        if x.has_slopes and (y.has_values or not y.has_slopes):
            terms.append(y.of_values(jet.left.mT).mT)
        if y.has_slopes and (x.has_values or not x.has_slopes):
            terms.append(x.of_values(jet.right))
        if x.has_values and y.has_values:
            terms.append(y.of_values(x.of_values(jet.value).mT).mT)
        return reduce(torch.add, terms)

    def _with_averages(self, x: Tensor, terms: Terms, count: int) -> Tensor:
        """Those of values and slopes with ``count`` averages, in pieces that each fit in a tile."""
        x, points, weights = (own.view_as(own) for own in (x, terms.points, terms.weights))
        columns, terms = self._rows(points), terms._replace(weights=weights)

        def piece(rows: slice) -> Tensor:
            return terms.sums(self._at_points(self._rows(x[..., rows, :]), columns), count, -1)

        step = tile_entries(x.device) // (broadcast(x.shape[:-2], self.batch_shape).numel() * len(points))
        if self.opaque:
            return concatenate([piece(rows) for rows in spans(0, x.shape[-2], step)], -2, 2)
        return in_pieces(piece, x.shape[-2], step, -2, (x, points, weights, *self.parameters))

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-1] == y.shape[-1] == self.prepared_width:
            return self.base.between(x, y)
        rows, columns = self._rows(x), self._rows(y)
        values = self._at_points(rows, columns)
        if not values.numel():
            return values
        if rows.has_averages:
            own = self.terms.of(rows.averages)
            values = values + rows.spread(self._with_averages(y, own, len(rows.averages)).mT)
        if columns.has_averages:
            terms, count = self.terms.of(columns.averages), len(columns.averages)
            crosses = self._with_averages(x, terms, count)
            if rows.has_averages:
                both = own.sums(self._with_averages(own.points, terms, count), len(rows.averages), -2)
                crosses = crosses + rows.spread(both)
            values = values + columns.spread(crosses.mT).mT
        return values

    def variance(self, x: Tensor) -> Tensor:
        rows = self._rows(x)
        if not (rows.has_slopes or rows.has_averages):
            return self.base.variance(rows.tangents.points)

        def at_points(x: Tensor, y: Tensor) -> Tensor:
            return self._at_points(self._rows(x), self._rows(y))

        variances = along_rows(at_points, x, x, len(self.batch_shape))
        if not rows.has_averages:
            return variances
        # The terms of this many averages fill about one tile.
        side = tile_entries(x.device) ** 0.5 * len(rows.averages) / len(self.terms.of(rows.averages).owners)
        own = torch.cat([self._variances(some) for some in rows.averages.split(max(int(side), 1))], -1)
        return variances + rows.spread(own.unsqueeze(-1)).squeeze(-1)

    def _variances(self, averages: Tensor) -> Tensor:
        terms, count = self.terms.of(averages), len(averages)
        matrix = terms.sums(self._with_averages(terms.points, terms, count), count, -2)
        return matrix.diagonal(dim1=-2, dim2=-1)

    def sample(self, x: Tensor) -> Tensor:
        return self.base.sample(x[..., : self.prepared_width])

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        """What each site measures of the base's features."""
        base = self.base.random_features(count, generator, prepared_like[..., : self.prepared_width])

        def features(x: Tensor) -> Tensor:
            rows = self._rows(x)
            (points, velocities), kinds = rows.tangents, rows.kinds.squeeze(-1).long()
            return Functionals(velocities, kinds, self.terms, points.new_zeros(0)).of(base, points)

        return features


class _Rows:
    """Prepared sites, taken apart. ``kinds`` has shape ``(..., n, 1)``."""

    def __init__(self, tangents: Tangents, kinds: Tensor) -> None:
        self.tangents, self.kinds = tangents, unexpand(kinds, 2)
        self._is_value = self.kinds == VALUE
        found = torch.stack([own.any() for own in (self._is_value, self.kinds == SLOPE, self.kinds > VALUE)])
        self.has_values, self.has_slopes, self.has_averages = found.tolist()

    def of_values(self, matrix: Tensor) -> Tensor:
        """``matrix``, with zeros in the rows of the sites that are no values."""
        return matrix * self._is_value if self.has_slopes or self.has_averages else matrix

    @cached_property
    def averages(self) -> Tensor:
        """The distinct averages among the rows."""
        return self.kinds[self.kinds > VALUE].long().unique()

    def spread(self, values: Tensor) -> Tensor:
        """From a row of ``values`` for each of the ``averages`` to one for each site; zero for the others."""
        places = torch.searchsorted(self.averages, self.kinds.long())
        return _taken(values, places, -2) * (self.kinds > VALUE)
