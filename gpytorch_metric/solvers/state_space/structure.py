"""Read a covariance and its points as a Markov process: which column is time, and what the state holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.rows import distinct_rows
from ...inference.covariances import Covariance, LinearCovariance
from ...inference.terms import Factor, Product, has_factor, products
from ...linalg.kalman.process import Block
from ...linalg.kalman.schedule import Rows, Schedule, lane_count
from ..work import PYTHON_STEP

#: A larger state takes minutes for each pass.
LARGEST_STATE = 5000


def is_markov(covariance: Covariance) -> bool:
    """Whether a covariance is a half-integer Matern of one number."""
    return covariance.markov_order() is not None


def multiplied_out(covariance: Covariance) -> list[Product]:
    """Its terms, in which no Markov factor is hidden within a sum."""
    return products(covariance, partial(has_factor, is_wanted=is_markov))


class Term(NamedTuple):
    """A covariance of sites, times a linear kernel if it has one, times a Matern of time if it has one."""

    sites: Product
    linear: Factor | None
    time: Factor | None

    @staticmethod
    def of(product: Product, time_columns: Sequence[int]) -> Term:
        factors = product.factors
        time = next((f for f in factors if f.columns.start in time_columns and is_markov(f.covariance)), None)
        linear = next((factor for factor in factors if isinstance(factor.covariance, LinearCovariance)), None)
        others = tuple(factor for factor in factors if factor is not time and factor is not linear)
        return Term(Product(product.scales, others), linear, time)

    @property
    def order(self) -> int:
        """The states of one value."""
        return (self.time and self.time.covariance.markov_order()) or 1

    @property
    def width(self) -> int:
        """The values at one site: one for each feature of a linear kernel."""
        return (self.linear and self.linear.covariance.rank) or 1

    def features(self, points: Tensor) -> Tensor:
        """What prepared points weigh their site's values by, ``(n, width)``."""
        return points.new_ones(len(points), 1) if self.linear is None else points[:, self.linear.columns]

    def between_features(self, like: Tensor) -> Tensor:
        """The covariance of one site's values, up to a factor."""
        identity = torch.eye(self.width, dtype=like.dtype, device=like.device)
        return identity if self.linear is None else self.linear.covariance.between(identity, identity)

    def block(self, sites: Tensor) -> Block:
        """Its part of the state, at these distinct sites."""
        covariance = self.sites.matrix(sites, sites)
        if self.linear is not None:
            covariance = torch.kron(covariance.contiguous(), self.between_features(sites).contiguous())
        if self.time is None:
            return Block(covariance)
        rate = (2 * self.order - 1) ** 0.5 * self.time.covariance.inverse_range()
        return Block(covariance, self.order, rate)

    def numbers(self, sites: Tensor, points: Tensor) -> Tensor:
        """The place of each point's site among ``sites``, or a negative number for a new one."""
        firsts, numbers = distinct_rows(self.sites.keys(torch.cat((sites, points))))
        return firsts.where(firsts < len(sites), -1)[numbers[len(sites) :]]


@dataclass(frozen=True)
class Layout:
    """The state of a covariance's terms at some points. It depends on no hyperparameter."""

    #: The columns of the prepared points that hold the time.
    time_columns: Sequence[int]
    #: For each term, a prepared point at each of its distinct sites.
    sites: Sequence[Tensor]

    def terms(self, covariance: Covariance) -> list[Term]:
        return [Term.of(product, self.time_columns) for product in multiplied_out(covariance)]

    def times(self, points: Tensor) -> Tensor | None:
        """The time of prepared points, unless they have several."""
        times = points[:, self.time_columns]
        return times[:, 0].contiguous() if len(times.mT) == 1 or (times == times[:, :1]).all() else None

    def rows(self, terms: Sequence[Term], points: Tensor, numbers: Sequence[Tensor]) -> Rows:
        """What the points read of the state, from the number of their site in each term."""
        places, start = [], 0
        for term, sites, number in zip(terms, self.sites, numbers, strict=True):
            within = torch.arange(term.width, device=points.device)
            places.append(start + term.width * number.unsqueeze(-1) + within)
            start += len(sites) * term.width * term.order
        weighted = any(term.linear for term in terms)
        weights = torch.cat([term.features(points) for term in terms], -1) if weighted else None
        return Rows(points[:, self.time_columns[0]].clone(), torch.cat(places, -1), weights)

    def later_rows(self, terms: Sequence[Term], points: Tensor) -> Rows | None:
        """``rows`` of further points, unless one of them has a new site."""
        numbers = [term.numbers(sites, points) for term, sites in zip(terms, self.sites, strict=True)]
        if self.times(points) is None or torch.stack(numbers).min() < 0:
            return None
        return self.rows(terms, points, numbers)


@dataclass(frozen=True)
class Plan:
    """A layout with the rows of the points that it was found for."""

    layout: Layout
    rows: Rows
    size: int
    #: How many entries of the state move with time.
    moving: int
    #: Whether all rows have noise.
    is_noisy: bool

    @cached_property
    def steps(self) -> int:
        """The number of distinct times."""
        return len(self.rows.times.sort().values.unique_consecutive())

    @property
    def work(self) -> float:
        """About how long the filter takes, in the units of ``dense_work``."""
        count, size, steps = len(self.rows.times), self.size, self.steps
        lanes, width = lane_count(count, steps, size), min(count / steps, size)
        arithmetic = count * (2 * size + width) * (size + width) + 40 * steps * size**2
        return (1 if lanes == 1 else 3) * (arithmetic + 2 * PYTHON_STEP * steps / lanes) + 10 * PYTHON_STEP

    def numbers_held(self, with_gradient: bool) -> float:
        """The memory that the filter takes."""
        count, size = len(self.rows.times), self.size
        return (2 * count + 6 * size + with_gradient * self.steps * self.moving) * size

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.rows, self.size, self.is_noisy)


def cheapest_plan(covariance: Covariance, points: Tensor, is_noisy: bool) -> Plan | None:
    """The best choice of a column as the time, unless each gives too large a state."""
    terms = multiplied_out(covariance)
    columns = sorted({f.columns.start for term in terms for f in term.factors if is_markov(f.covariance)})
    choices = {tuple(other for other in columns if points[:, other].equal(points[:, c])) for c in columns}
    plans = [_plan([Term.of(term, c) for term in terms], list(c), points, is_noisy) for c in sorted(choices)]
    return min(filter(None, plans), key=lambda plan: plan.work, default=None)


def _plan(terms: Sequence[Term], time_columns: list[int], points: Tensor, is_noisy: bool) -> Plan | None:
    sites, numbers, sizes = [], [], list[int]()
    for term in terms:
        # A part of the points rules out scattered ones, however many there are.
        for part in (points[: LARGEST_STATE + 1], points)[len(points) <= 4 * LARGEST_STATE :]:
            firsts, number = distinct_rows(term.sites.keys(part))
            if sum(sizes) + (size := len(firsts) * term.width * term.order) > LARGEST_STATE:
                return None
        sites.append(points[firsts])
        numbers.append(number)
        sizes.append(size)
    layout = Layout(time_columns, sites)
    moving = sum(size for size, term in zip(sizes, terms, strict=True) if term.time)
    return Plan(layout, layout.rows(terms, points, numbers), sum(sizes), moving, is_noisy)
