"""The loss of a latent GP: minus the marginal likelihood of expectation propagation."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..inference.binding import bound_at
from ..models.latent import LatentGP
from ..solvers.propagation.approximation import LatentData
from .newton import MOST_DENSE
from .objectives import Objective, Point, Problem

# Local sites are too rough for short differences of the gradient. Steps are this many standard errors long,
# within limits in logarithms of scales.
_DIFFERENCE_ERRORS, _SHORTEST_DIFFERENCE, _LONGEST_DIFFERENCE = 1.5, 0.05, 0.7
# About the curvature that each observation gives a well-determined parameter.
_USUAL_INFORMATION = 0.02


class LatentObjective(Objective):
    """The loss is the integral of the gradient from the best point so far.

    Where cavities are local or sites are clipped, the value is less accurate than the gradient, and a line
    search on it would stall before the gradient is zero.
    """

    def __init__(
        self, problem: Problem, model: LatentGP, start: np.ndarray, rows: Tensor | None = None
    ) -> None:
        super().__init__(problem)
        self._model, self._rows, self._best = model, rows, Point(start, math.inf)
        self.count = self.count if rows is None else len(rows)
        self.coordinates.move_to(start)
        with torch.no_grad():
            self.approximation, self._tolerance = model.approximation(self._data())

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
        loss = -value.item()
        if math.isfinite(best.loss + loss):
            loss = best.loss + (best.gradient + gradient) @ (position - best.position) / 2
        point = Point(position, loss, gradient, value.item())
        self._best = point if loss < best.loss else best
        return point

    def rough_hessian(self) -> np.ndarray:
        """That of parameters which the data determines well."""
        return np.eye(self.coordinates.size) * self.count * _USUAL_INFORMATION

    def hessian(self, point: Point, guess: np.ndarray | None) -> np.ndarray | None:
        """From differences of the gradient along the axes of a ``guess``, if there are few coordinates."""
        coordinates, exact = self.coordinates, self.approximation.is_exact
        if not 0 < coordinates.size <= MOST_DENSE:
            return None
        if guess is None and not exact:
            guess = self.hessian(point, self.rough_hessian())
        values, axes = np.linalg.eigh(np.eye(coordinates.size) if guess is None or exact else guess)
        lengths = _DIFFERENCE_ERRORS / np.sqrt(np.maximum(np.abs(values), 1e-9))
        lengths = lengths.clip(_SHORTEST_DIFFERENCE, _SHORTEST_DIFFERENCE if exact else _LONGEST_DIFFERENCE)
        steps, changes, best, sites = [], [], self._best, self.approximation.sites
        for move in (axes * lengths).T:
            sides = (coordinates.clip(point.position + sign * move) - point.position for sign in (1, -1))
            steps.append(max(sides, key=lambda step: round(np.linalg.norm(step), 9)))
            moved = self.at(point.position + steps[-1])
            self._best, self.approximation.sites = best, sites
            if moved.loss == math.inf:
                return None
            changes.append(moved.gradient - point.gradient)
        curvatures, inverse = np.inner(steps, changes), np.linalg.pinv(steps)
        return inverse @ (curvatures + curvatures.T) @ inverse.T / 2
