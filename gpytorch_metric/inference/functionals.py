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
        """The terms of some ``averages``, which are numbered anew by their places."""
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


def measured(
    function: Callable[[Tensor], Tensor], x: Tensor, velocities: Tensor, kinds: Tensor, terms: Terms
) -> Tensor:
    """What each row measures of a ``function`` from points ``(..., n, D)`` to numbers ``(..., n, c)``."""
    column = kinds.unsqueeze(-1)
    if (column == SLOPE).any():
        moving = Tangents(*torch.broadcast_tensors(x, velocities.to(x.dtype)))
        values, slopes = moving.pushed(function)
        values = slopes.where(column == SLOPE, values)
    else:
        values = function(x)
    if not (column > 0).any():
        return values
    averages, places = kinds.unique(return_inverse=True)
    terms = terms.of(averages)
    sums = terms.sums(function(terms.points.to(x.dtype)), len(averages), -2)
    return _taken(sums, places.unsqueeze(-1), -2).where(column > 0, values)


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
        self.base, self.given_terms, self.width = base, terms, terms.points.shape[-1]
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
        """The covariances of values and slopes with ``count`` averages, in pieces that each fit in a tile."""
        x, points, weights = (part.view_as(part) for part in (x, terms.points, terms.weights))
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
        of_rows = self.terms.of(rows.averages) if rows.has_averages else None
        if of_rows is not None and (columns.has_values or columns.has_slopes):
            values = values + rows.spread(self._with_averages(y, of_rows, len(rows.averages)).mT)
        if columns.has_averages:
            terms, count = self.terms.of(columns.averages), len(columns.averages)
            if rows.has_values or rows.has_slopes:
                values = values + columns.spread(self._with_averages(x, terms, count).mT).mT
            if of_rows is not None:
                both = of_rows.sums(self._with_averages(of_rows.points, terms, count), len(rows.averages), -2)
                values = values + columns.spread(rows.spread(both).mT).mT
        return values

    def with_values(self, sites: Tensor) -> Callable[[Tensor], Tensor]:
        """``between`` these sites and the base's prepared points, as a function that reads no number."""
        rows = self._rows(self.prepare(sites))
        averages = self.terms.of(rows.averages) if rows.has_averages else None
        owners = (rows.kinds == rows.averages).to(sites.dtype)

        def between(y: Tensor) -> Tensor:
            if rows.has_slopes:
                jet = self.base.jet(rows.tangents, Tangents(y, torch.zeros_like(y)))
                values = rows.of_values(jet.value) + jet.left
            else:
                values = rows.of_values(self.base.between(rows.tangents.points, y))
            if averages is None:
                return values
            sums = averages.sums(self.base.between(averages.points, y), len(rows.averages), -2)
            return values + owners @ sums

        return between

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
        of_averages = torch.cat(
            [self._variances(some) for some in rows.averages.split(max(int(side), 1))], -1
        )
        return variances + rows.spread(of_averages.unsqueeze(-1)).squeeze(-1)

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
            return measured(base, points, velocities, kinds, self.terms)

        return features


class _Rows:
    """Prepared sites, taken apart. ``kinds`` has shape ``(..., n, 1)``."""

    def __init__(self, tangents: Tangents, kinds: Tensor) -> None:
        self.tangents, self.kinds = tangents, unexpand(kinds, 2)
        self._is_value = self.kinds == VALUE
        found = torch.stack(
            [kind.any() for kind in (self._is_value, self.kinds == SLOPE, self.kinds > VALUE)]
        )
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
