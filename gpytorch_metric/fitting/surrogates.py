"""Vecchia likelihoods on more or fewer terms, whose neighbours follow the hyperparameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from ..compute.workers import one_thread
from ..solvers.neighbours.accuracy import MOST_DENSE_ROWS, Rank
from ..solvers.neighbours.blocks import Level, grouped_terms, sampled
from ..solvers.neighbours.density import Densities
from ..solvers.neighbours.ordering import Separations, scattered
from ..solvers.neighbours.pivots import Pivots, pivots_for_any_scale
from ..solvers.neighbours.pool import Pool
from ..solvers.neighbours.vecchia import Density, VecchiaDensity
from .axes import Axis
from .objectives import Objective, Problem
from .regression import Regression

#: The most terms that are evaluated by default.
MOST_TERMS = 1_000_000
#: The most terms where neighbours take a scan, and not a tree.
MOST_SCANNED_TERMS = 20_000
# Neighbours are found again once some distances have changed by this factor more than others.
_STALE_RATIO = 2.0
# That is judged on this many near rows and as many far ones.
_COMPARED_ROWS = 32
# A low-rank part serves within this distance of where it was chosen, in logarithms.
_RANK_RANGE = 1.5
# With more metrics than this, neighbours that follow just one of them are of no use.
_MOST_STRETCHED = 4


@dataclass
class _Plan:
    densities: Densities
    #: No low-rank part, and the terms that the neighbours follow.
    plain: Pivots
    levels: list[Level]
    #: Some rows, and their distances in each metric when the neighbours were found.
    rows: torch.Tensor
    distances: list[torch.Tensor]
    objectives: dict[int, Objective] = field(default_factory=dict)


def _distances(pool: Pool, leading: Sequence[int], rows: torch.Tensor) -> list[torch.Tensor]:
    """The distances among some rows, in the metric of each term that the neighbours follow."""
    distinct, places = rows.unique(return_inverse=True)
    led = pool.subset(distinct).led_by(sorted(leading))
    return [Separations(term).between(places, places) for term in led.terms or (led,)]


def _are_alike(now: torch.Tensor, before: torch.Tensor) -> bool:
    ratios = (now / before)[before > 0]
    return not len(ratios) or bool(ratios.quantile(0.97) <= _STALE_RATIO * ratios.quantile(0.03))


class Surrogates:
    """Makes objectives that suit a position.

    :param objective: Makes one for a density.
    :param limited: Whether to keep at most ``MOST_TERMS``.
    :param together: How many rows each point has. They stay in one block, and ``neighbours`` counts points.
    """

    def __init__(
        self,
        problem: Problem,
        data: Regression,
        objective: Callable[[Density], Objective],
        neighbours: int,
        limited: bool,
        together: int,
    ) -> None:
        self.problem, self.data, self._objective = problem, data, objective
        self.neighbours, self.ranks, self.together = neighbours, problem.ranks, together
        self._plans: list[_Plan] = []
        self._far: Callable[[np.ndarray], Objective] | None = None
        self._least_rank = 0
        #: The latest sufficient objective, with the position that it was chosen at.
        self._last: tuple[np.ndarray, Objective] | None = None
        index = self._pool(problem.coordinates.start).index
        self._has_trees = bool(index and index.has_trees)
        #: Whether the neighbours are the same at every position.
        self.fixed = bool(index and not index.geometry.settings)
        most = MOST_TERMS if self._has_trees else MOST_SCANNED_TERMS
        #: How many terms the finest objective has.
        self.terms = min(problem.count, most) if limited else problem.count

    @torch.no_grad()
    def _pool(self, position: np.ndarray, step: int = 1) -> Pool:
        """Every ``step``-th row, under the hyperparameters of a position."""
        self.problem.coordinates.move_to(position)
        self.ranks.agree_on(self.problem.model.parameters())
        noise = self.data.noise()[::step].clone()
        # Any earlier points make a valid likelihood, so the closest need not be proved the most correlated.
        return Pool.indexed(self.data.covariance(), self.data.points[::step], lambda: noise, closest=True)

    @torch.no_grad()
    @one_thread()
    def _plan(self, position: np.ndarray) -> _Plan:
        if self.fixed and self._plans:
            return self._plans[0]
        pool = self._pool(position)
        plain = Pivots.none(pool)
        for plan in self._plans:
            is_led_alike = set(plain.leading) == set(plan.plain.leading)
            if is_led_alike and all(
                map(_are_alike, _distances(pool, plain.leading, plan.rows), plan.distances)
            ):
                return plan
        points = self.terms // self.together
        ordered = points if self._has_trees else min(points, MOST_SCANNED_TERMS // 4)
        densities = Densities(pool, self.neighbours, self.together, ordered)
        head, *rest = levels = densities.levels(plain, terms=self.terms)
        near = [level.rows[:2, -_COMPARED_ROWS:] for level in rest] or [head.rows[:, :_COMPARED_ROWS]]
        far = head.rows[:, :: max(head.members // _COMPARED_ROWS, 1)].expand(sum(map(len, near)), -1)
        rows = torch.cat((torch.cat(near), far), -1)
        self._plans.append(_Plan(densities, plain, levels, rows, _distances(pool, plain.leading, rows)))
        return self._plans[-1]

    def at(self, position: np.ndarray, terms: int) -> Objective:
        """The objective on about so many terms. It is the same object for as long as its neighbours do."""
        plan = self._plan(position)
        if terms not in plan.objectives:
            plan.objectives[terms] = self._objective(
                VecchiaDensity([sampled(plan.levels, terms)], self.ranks)
            )
        return plan.objectives[terms]

    def _typical(self, axes: Sequence[Axis]) -> np.ndarray:
        position = self.problem.coordinates.start.copy()
        for axis in axes:
            position[axis.places] = 0
        return position

    @torch.no_grad()
    def far(self, position: np.ndarray, axes: Sequence[Axis], terms: int) -> Objective:
        """An objective whose low-rank part suits any lengthscale, where the neighbours may hide a signal.

        Elsewhere it is the one ``at`` so many terms.
        """
        if self._far is None:
            densities = self._plan(position).densities.under(self._pool(position))
            self._far = partial(self.at, terms=terms)
            if self.terms == self.problem.count and densities.may_hide_a_signal():
                pivots = pivots_for_any_scale(self._pool(self._typical(axes)), densities.pool)
                objective = self._objective(densities.at(pivots, self.ranks))
                self._far, self._least_rank = lambda _: objective, 1
        return self._far(position)

    @torch.no_grad()
    def sufficient(self, position: np.ndarray, exact: Objective | None) -> Objective:
        """The objective on all terms, with a low-rank part that is large enough near this position.

        :param exact: Stands in where no such part is faster.
        """
        if self._last is not None:
            start, objective = self._last
            if objective is exact or np.abs(position - start).max(initial=0) < _RANK_RANGE:
                return objective
        densities = self._plan(position).densities.under(self._pool(position))
        if self.terms < self.problem.count:
            plain = self._plan(position).plain
            rank = Rank(plain, densities.error(plain)[0])
        else:
            rank = densities.rank(0 if exact is None else MOST_DENSE_ROWS, self._least_rank)
        if rank.is_plain:
            objective = self.at(position, self.terms)
        elif rank.is_dense and exact is not None:
            objective = exact
        else:
            objective = self._objective(densities.at(rank.pivots, self.ranks, rank.widening))
        (objective.shortfall, objective.remark), self._last = densities.verdict(rank), (position, objective)
        return objective

    def for_all_scales(self, axes: Sequence[Axis], terms: int) -> Objective:
        """An objective whose neighbours favour no lengthscale.

        Those that are chosen under one ratio of lengthscales hide the others: all are from one day, or from
        one station. So each metric in turn decides some of the terms.
        """
        typical = self._typical(axes)
        shortest = [(place, axis.trials[0, at]) for axis in axes for at, place in enumerate(axis.places)]
        if self.fixed or not 1 < len(shortest) <= _MOST_STRETCHED:
            return self.at(typical, terms)
        positions = [
            typical,
            *(np.where(np.arange(len(typical)) == at, low, typical) for at, low in shortest),
        ]
        order = scattered(self.problem.count // self.together, self.data.points.device)
        each = 2 * terms // (len(positions) * self.together)
        with one_thread():
            pools = (self._pool(position, self.together) for position in positions)
            plans = [grouped_terms(pool, order, self.neighbours, each) for pool in pools]
        in_rows = [[level.with_rows(self.together) for level in levels] for levels in plans]
        return self._objective(VecchiaDensity(in_rows, self.ranks))
