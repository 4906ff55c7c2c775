"""The loss of a latent GP: minus the marginal likelihood of expectation propagation."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..inference.binding import bound_at
from ..inference.covariances import NoisyGram
from ..models.latent import LatentGP
from ..solvers.choice import choose_solver
from ..solvers.neighbours.solver import NeighbourSolver
from ..solvers.propagation.approximation import LatentData
from .objectives import Objective, Point, Problem

# Local sites are too rough for short differences of the gradient, so these are this many standard errors.
_DIFFERENCE_ERRORS = 1.5
# The shortest difference, in logarithms of scales. Exact sites take no longer one.
_SHORTEST_DIFFERENCE = 0.05
_LONGEST_DIFFERENCE = 0.7
# The last step promises fewer nats than this times n^2. The approximations err by more.
_TOLERANCE_PER_PAIR = 4e-9
_LEAST_TOLERANCE = 1e-3
_MOST_TOLERANCE = 3.0


class LatentObjective(Objective):
    """The loss is the integral of the gradient from the best point so far.

    Where cavities are local or sites are clipped, the value is less accurate than the gradient, and a line
    search on it would stall before the gradient is zero.
    """

    def __init__(
        self, problem: Problem, model: LatentGP, start: np.ndarray, rows: Tensor | None = None
    ) -> None:
        super().__init__(problem)
        self.start, self._model, self._rows, self._best = start, model, rows, Point(start, math.inf)
        self.count = self.count if rows is None else len(rows)
        self.coordinates.move_to(start)
        with torch.no_grad():
            self.approximation, self._tolerance = model.approximation(self._data())
        self.shortfall, self.remark = self.approximation.verdict

    def _data(self) -> LatentData:
        held = self._model.latent_data()
        return held if self._rows is None else held.rows(self._rows)

    @torch.enable_grad()
    def _evaluate(self, position: np.ndarray, rescale: bool) -> Point:
        model, best = self._model, self._best
        held, (x,) = self._data(), model.train_inputs or ()
        self.approximation.settle(held, self._tolerance)
        value = self.approximation.log_likelihood(held, bound_at(model.covar_module, x[:1], torch.float64)[0])
        value = value if (log_prior := self.problem.log_prior()) is None else value + log_prior
        gradient = self.coordinates.gradient(-value)
        loss = -(likelihood := value.item())
        if math.isfinite(best.loss + loss):
            loss = best.loss + (best.gradient + gradient) @ (position - best.position) / 2
        point = Point(position, loss, gradient, likelihood)
        self._best = point if loss < best.loss else best
        return point

    def solver(self) -> str:
        if not self.approximation.is_exact:
            return NeighbourSolver.name
        pool, noise = self._data().pool, self.approximation.sites.variance[:, 0]
        return choose_solver(NoisyGram(pool.covariance, pool.points, noise), for_density=True).name

    def tolerance(self, final: bool) -> float:
        return min(max(_TOLERANCE_PER_PAIR * self.count**2, _LEAST_TOLERANCE), _MOST_TOLERANCE)

    def differences(self, guess: np.ndarray | None) -> np.ndarray:
        if guess is None or self.approximation.is_exact:
            return _SHORTEST_DIFFERENCE * np.eye(self.coordinates.size)
        values, axes = np.linalg.eigh(guess)
        lengths = _DIFFERENCE_ERRORS / np.sqrt(np.maximum(np.abs(values), 1e-9))
        return (axes * lengths.clip(_SHORTEST_DIFFERENCE, _LONGEST_DIFFERENCE)).T

    def beside(self, position: np.ndarray, rescale: bool) -> Point:
        best, sites = self._best, self.approximation.sites
        point = self.at(position)
        self._best, self.approximation.sites = best, sites
        return point
