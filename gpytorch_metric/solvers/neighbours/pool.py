"""The training points as a search sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...compute.rows import rows_at
from ...compute.sizes import chunk_entries, spans
from ...inference.covariances import Covariance
from .geometry import geometry_of
from .index import Forest, MetricIndex, smallest
from .terms import Remainder, terms_of

# How many times more points are ranked, each time that the closest might not hold the most correlated.
_WIDENING = 3
# Ranking more than one in this many points is slower than a scan.
_SCAN_RATIO = 8


def _in_ball(index: MetricIndex, located: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The rows of the ``width`` closest points, and the most that any other's covariance can be."""
    distances, rows = index.closest(located, width)
    return rows, index.geometry.envelope(distances[:, -1:]).squeeze(-1)


def _in_any_factor(index: MetricIndex, located: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """``_in_ball`` for each factor alone. Under a sum, the best points lie along axes, not in a ball."""
    distances, rows = zip(*index.closest_in_each(located, width), strict=True)
    others = index.geometry.envelope_of_each([each[:, -1:] for each in distances])
    return torch.cat(rows, -1).sort().values, others.squeeze(-1)


def first_distinct(candidates: Tensor, count: int) -> Tensor:
    """The first ``count`` different values in each row, leaving out -1."""
    values, places = candidates.sort(stable=True)
    unwanted = (values.diff(prepend=values[:, :1] - 1) == 0) | (values < 0)
    return candidates.gather(-1, unwanted.scatter(-1, places, unwanted).argsort(stable=True)[:, :count])


@dataclass
class Pool:
    """Prepared points with their noise variances, a covariance, and an index if that has a geometry."""

    covariance: Covariance
    points: Tensor
    find_noise: Callable[[], Tensor]
    index: MetricIndex | None
    #: The same points under some terms of the covariance, which then take turns to name a query's
    #: neighbours. The index is the first one's.
    terms: tuple[Pool, ...] = ()

    @staticmethod
    def indexed(covariance: Covariance, points: Tensor, noise: Callable[[], Tensor], closest: bool) -> Pool:
        """A pool with a new index.

        :param closest: Whether the closest points will do, without proof that they are the most correlated.
        """
        if (geometry := geometry_of(covariance, points[:1])) is None:
            return Pool(covariance, points, noise, None)
        geometry.ranks |= closest
        return Pool(covariance, points, noise, MetricIndex(geometry, geometry.locate(points), Forest()))

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def noise(self) -> Tensor:
        """The variance of each point. It may take a pass over them all, which not every search needs."""
        return self.find_noise()

    def at(self, rows: Tensor) -> Tensor:
        """The points in some rows, of any shape."""
        return rows_at(self.points, rows)

    def subset(self, rows: Tensor | slice) -> Pool:
        """Some of the points, with an index of their own."""
        return self.of_points(
            self.points[rows] if isinstance(rows, slice) else self.at(rows), lambda: self.noise[rows]
        )

    def _with_terms(self, points: Tensor, noise: Callable[[], Tensor], terms: Sequence[Pool]) -> Pool:
        return Pool(self.covariance, points, noise, terms[0].index, tuple(terms))

    def has_several_metrics(self) -> bool:
        """Whether the covariance is a sum whose terms may disagree on which points are near."""
        is_sum = len(terms_of(self.covariance, self.points.shape[-1])) > 1
        return is_sum and not (self.index and self.index.geometry.has_one_metric)

    def led_by(self, places: Sequence[int]) -> Pool:
        """These points, with neighbours that follow some terms of the covariance alone.

        Under place plus time, the most correlated points would all be of one place and tell nothing of the
        day; and of a term that a low-rank part explains, they have nothing to tell.
        """
        if not self.has_several_metrics():
            return self
        terms = terms_of(self.covariance, self.points.shape[-1])
        closest = bool(self.index and self.index.geometry.ranks)
        pools = [Pool.indexed(terms[place], self.points, self.find_noise, closest) for place in places]
        return self._with_terms(self.points, self.find_noise, pools)

    def less(self, features: Tensor) -> Pool:
        """This pool under what ``features`` leave of the covariance. Its points end in the features."""
        if not features.shape[-1]:
            return self
        remainder = Remainder(self.covariance, self.points.shape[-1])
        terms = self.terms or (replace(self, covariance=remainder.whole),)
        return Pool(remainder, torch.cat((self.points, features), -1), self.find_noise, self.index, terms)

    def of_points(self, points: Tensor, find_noise: Callable[[], Tensor] | None = None) -> Pool:
        """Other prepared points under the same covariance; by default without noise."""
        find_noise = find_noise or (lambda: points.new_zeros(len(points)))
        if self.terms:
            plain = points[:, : self.terms[0].points.shape[-1]]
            return self._with_terms(points, find_noise, [term.of_points(plain) for term in self.terms])
        index = self.index and MetricIndex(self.index.geometry, self.index.geometry.locate(points), Forest())
        return Pool(self.covariance, points, find_noise, index)

    def followed_by(self, later: Pool) -> Pool:
        """These points and those of another pool with the same covariance."""
        points, noise = torch.cat((self.points, later.points)), lambda: torch.cat((self.noise, later.noise))
        if self.terms:
            return self._with_terms(points, noise, list(map(Pool.followed_by, self.terms, later.terms)))
        index = self.index and later.index and self.index.followed_by(later.index.located)
        return Pool(self.covariance, points, noise, index)

    def with_noise(self, noise: Tensor) -> Pool:
        """This pool's points and trees under other noise variances."""
        return replace(self, find_noise=lambda: noise)

    def for_searches(self, by_distance: bool = False) -> Pool:
        """These points where whole searches should run: on the host, if its k-d trees alone decide them.

        Such a pool serves searches only. From a card, each of their many rounds would copy to and fro.

        :param by_distance: Whether the closest points are sought, and not the most correlated.
        """
        index = self.index
        if self.points.is_cpu or not (index and index.has_trees):
            return self
        if not by_distance and (self.terms[1:] or not index.geometry.ranks):
            return self
        return Pool(self.covariance, index.on_host.located, lambda: self.noise.cpu(), index.on_host)

    def most_correlated(self, queries: Tensor, count: int) -> Tensor:
        """The rows of the ``count`` points that are most correlated with each query, in that order."""
        if self.terms:
            plain = queries[:, : self.terms[0].points.shape[-1]]
            each = [term.most_correlated(plain, count) for term in self.terms]
            return first_distinct(torch.stack(each, -1).flatten(1), count) if each[1:] else each[0]
        index = self.index
        if index and index.geometry.ranks:
            return index.closest_rows(index.geometry.locate(queries), count)
        rows = queries.new_empty(len(queries), count, dtype=torch.long)
        pending, width = torch.arange(len(queries), device=queries.device), _WIDENING * count
        while index and index.has_trees and len(pending) and width * _SCAN_RATIO <= len(self):
            for shortlist in (_in_ball, _in_any_factor) if index.geometry.additive else (_in_ball,):
                step, unsure = chunk_entries(queries.device) // (width * queries.shape[-1]), [pending[:0]]
                for part in spans(0, len(pending), step):
                    batch = pending[part]
                    listed, others = shortlist(index, index.geometry.locate(queries[batch]), width)
                    rows[batch], least = self._best_of(queries[batch], listed, count)
                    unsure.append(batch[~(least >= others)])
                pending = torch.cat(unsure)
            width *= _WIDENING
        if len(pending):
            rows[pending] = smallest(self._unlikeness, queries[pending], self.points, count)[1]
        return rows

    def _best_of(self, queries: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The most correlated of ``rows``, in which repeats are adjacent, and the last one's covariance."""
        values = self.covariance.between(queries.unsqueeze(-2), self.at(rows)).squeeze(-2)
        values = values.masked_fill(rows.diff(prepend=rows[:, :1] - 1) == 0, -torch.inf)
        values, order = values.sort(descending=True, stable=True)
        return rows.gather(-1, order[:, :count]), values[:, count - 1]

    def _unlikeness(self, queries: Tensor, points: Tensor) -> Tensor:
        deviations = self.covariance.variance(points).sqrt()
        return self.covariance.between(queries, points).abs() / -deviations.where(deviations > 0, 1)
