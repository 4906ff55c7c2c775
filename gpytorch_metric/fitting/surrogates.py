"""Vecchia likelihoods on more or fewer terms, whose neighbours follow the hyperparameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..compute.workers import one_thread
from ..solvers.neighbours.blocks import Level, grouped_terms, sampled
from ..solvers.neighbours.geometry import geometry_of
from ..solvers.neighbours.index import Forest, MetricIndex
from ..solvers.neighbours.ordering import Separations, max_min_order, scattered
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
# With more metrics than this, neighbours that follow just one of them are of no use.
_MOST_STRETCHED = 4


@dataclass
class _Plan:
    levels: list[Level]
    #: Some rows, and their distances when the neighbours were found.
    rows: torch.Tensor
    distances: torch.Tensor
    objectives: dict[int, Objective] = field(default_factory=dict)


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
        index = self._pool(problem.coordinates.start).index
        self._has_trees = bool(index and index.has_trees)
        #: Whether the neighbours are the same at every position.
        self.fixed = bool(index and not index.geometry.settings)
        most = MOST_TERMS if self._has_trees else MOST_SCANNED_TERMS
        #: How many terms the finest objective has.
        self.terms = min(problem.count, most) if limited else problem.count

    @torch.no_grad()
    def _pool(self, position: np.ndarray) -> Pool:
        self.problem.coordinates.move_to(position)
        self.ranks.agree_on(self.problem.model.parameters())
        covariance, points = self.data.covariance(), self.data.points[:: self.together]
        geometry = geometry_of(covariance, points[:1])
        pool = Pool(covariance, points, lambda: self.data.noise()[:: self.together], None)
        if geometry is None:
            return pool
        # Any earlier points make a valid likelihood, so the closest need not be proved the most correlated.
        geometry.ranks = True
        return replace(pool, index=MetricIndex(geometry, geometry.locate(points), Forest()))

    def _of_levels(self, plans: Sequence[Sequence[Level]]) -> Objective:
        in_rows = [[level.with_rows(self.together) for level in levels] for levels in plans]
        return self._objective(VecchiaDensity(in_rows, self.ranks))

    @torch.no_grad()
    def _plan(self, position: np.ndarray) -> _Plan:
        if self.fixed and self._plans:
            return self._plans[0]
        pool = self._pool(position)
        for plan in self._plans:
            now = Separations(pool).between(plan.rows, plan.rows)
            ratios = (now / plan.distances)[plan.distances > 0]
            if not len(ratios) or ratios.quantile(0.97) <= _STALE_RATIO * ratios.quantile(0.03):
                return plan
        terms = self.terms // self.together
        order = max_min_order(pool, terms if self._has_trees else min(terms, MOST_SCANNED_TERMS // 4))[0]
        levels = grouped_terms(pool, order, self.neighbours, terms)
        rows = torch.cat([level.rows[:2, -32:] for level in levels[1:]] or [levels[0].rows[:, :32]])
        rows = torch.cat((rows, order[: rows.shape[-1]].expand_as(rows)), -1) if len(levels) > 1 else rows
        self._plans.append(_Plan(levels, rows, Separations(pool).between(rows, rows)))
        return self._plans[-1]

    def at(self, position: np.ndarray, terms: int) -> Objective:
        """The objective on about so many terms. It is the same object for as long as its neighbours do."""
        with one_thread():
            plan = self._plan(position)
        if terms not in plan.objectives:
            plan.objectives[terms] = self._of_levels([sampled(plan.levels, terms // self.together)])
        return plan.objectives[terms]

    def for_all_scales(self, axes: Sequence[Axis], terms: int) -> Objective:
        """An objective whose neighbours favour no lengthscale.

        Those that are chosen under one ratio of lengthscales hide the others: all are from one day, or from
        one station. So each metric in turn decides some of the terms.
        """
        typical = self.problem.coordinates.start.copy()
        for axis in axes:
            typical[axis.places] = 0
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
            plans = [
                grouped_terms(self._pool(position), order, self.neighbours, each) for position in positions
            ]
        return self._of_levels(plans)
