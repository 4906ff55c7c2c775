"""When the Kalman filter is the cheapest exact solver, and its likelihood."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from ...compute.memo import TensorMemo
from ...compute.sizes import require_memory
from ...inference.covariances import STRUCTURED_ROWS, NoisyGram
from ...inference.protocols import Cache, Observations
from ...inference.terms import has_factor
from ...linalg.kalman.filter import KalmanFilter
from ...linalg.kalman.process import Block, Process
from ..base import Whitened, linked
from ..rooted import RootedSolver, Side, is_plain, keeps_dense_factor
from ..work import AFFORDABLE_WORK, dense_work
from .posterior import StateSpaceCache, StateSpacePosterior
from .structure import Plan, cheapest_plan, is_markov

# A filter of this much work for each row is affordable at any size: neighbours take a fifth of it.
_AFFORDABLE_ROW = 1e6
# A filter that holds more numbers is not affordable.
_AFFORDABLE_NUMBERS = 2**29

_plans = TensorMemo[Plan]()


class StateSpaceSolver(RootedSolver):
    """O(n s^2) for a state of ``s`` numbers: ``nu + 1/2`` at each site, and one at each of a static term."""

    name = "state-space"

    @classmethod
    def of(cls, matrix: NoisyGram, previous: Cache | None, for_density: bool) -> Self | None:
        covariance = matrix.covariance
        if matrix.size <= STRUCTURED_ROWS or not (has_factor(covariance, is_markov) and is_plain(matrix)):
            return None
        if isinstance(previous, StateSpaceCache) and (grown := previous.grown(matrix)) is not None:
            return cls(matrix, grown)
        if keeps_dense_factor(matrix, previous):
            return None
        solver = cls(matrix)
        return solver if solver.work < dense_work(matrix.size) else None

    def __init__(self, matrix: NoisyGram, known: Callable[[], StateSpaceCache] | None = None) -> None:
        super().__init__(matrix)
        self._known = known

    @cached_property
    def plan(self) -> Plan | None:
        """How the matrix is a Markov process, if it is one."""
        matrix, is_noisy = self.matrix, bool((self.matrix.noise > 0).all())
        find = partial(cheapest_plan, matrix.covariance, matrix.points, is_noisy)
        return _plans(find, matrix.points, (matrix.covariance.definition, is_noisy))

    @property
    def work(self) -> float:
        return math.inf if self.plan is None else self.plan.work

    @property
    def is_affordable(self) -> bool:
        if self._known is not None or (plan := self.plan) is None:
            return True
        quick = plan.work <= max(AFFORDABLE_WORK, _AFFORDABLE_ROW * self.matrix.size)
        return quick and plan.numbers_held(with_gradient=True) <= _AFFORDABLE_NUMBERS

    def sides(self) -> tuple[Side, Side]:
        assert self.plan is not None
        layout, points = self.plan.layout, self.matrix.points
        terms = zip(layout.terms(self.matrix.covariance), layout.sites, strict=True)
        term, sites = max(terms, key=lambda pair: len(pair[1]) * (pair[0].time is not None))
        times, moments = self.plan.rows.times.unique(return_inverse=True)
        places = Side(term.numbers(sites, points), term.sites.matrix(sites, sites), len(sites))
        return places, Side(moments, None, len(times))

    def _filter(self, with_gradient: bool) -> tuple[list[Block], KalmanFilter]:
        matrix, plan = self.matrix, self.plan
        assert plan is not None
        require_memory(
            plan.numbers_held(with_gradient),
            matrix.like,
            f"An exact GP on {matrix.size:,} points with a state of {plan.size:,} numbers",
            "Use fewer sites or times, or VecchiaGP.",
        )
        terms = zip(plan.layout.terms(matrix.covariance), plan.layout.sites, strict=True)
        blocks = [term.block(sites) for term, sites in terms]
        return blocks, KalmanFilter.of(Process(blocks), plan.schedule, matrix.noise, with_gradient)

    def whiten(self, columns: Tensor) -> Whitened:
        noise, (blocks, kalman) = self.matrix.noise, self._filter(torch.is_grad_enabled())
        (segment,) = kalman.segments
        with torch.no_grad():
            filtered = segment.filter(columns.new_zeros(1, kalman.process.size, columns.shape[1]), columns)

        def link(coefficients: Tensor, scale: float) -> Tensor:
            with torch.no_grad():
                found = segment.gradients(filtered.times(coefficients.unsqueeze(-1) / scale**0.5))
            rates = [block.rate for block in blocks if block.rate is not None]
            return linked(
                (*(block.covariance for block in blocks), *rates, noise, columns @ coefficients),
                (*found.covariances, *found.rates, found.noise, found.residual / scale**0.5),
                columns,
            )

        return Whitened(filtered.by_row.mT @ filtered.by_row, kalman.log_determinant(), link)

    def condition(self, observations: Observations) -> StateSpacePosterior:
        with torch.no_grad():
            if self._known is not None:
                cache = self._known()
            else:
                assert self.plan is not None
                cache = StateSpaceCache.of(self.matrix, self.plan.layout, self._filter(False)[1])
        return StateSpacePosterior(self.matrix, observations, cache)
