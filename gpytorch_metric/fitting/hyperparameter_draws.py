"""Draws from the posterior of a model's hyperparameters, on the likelihood and the coordinates of ``fit``.

The default priors are normal in those coordinates, which are logarithms of ratios to the data's own scales.
So they have no units. The coefficients of a mean have flat priors and are integrated out, and so is a common
factor of the signal and the noise.
"""

from __future__ import annotations

import math
from functools import lru_cache

import gpytorch
import numpy as np
import torch
from scipy import special

from ..compute.progress import optional_bar
from ..inference.hyperparameters import set_raw_values
from ..inference.module_copies import independent_copy
from ..models.base import Model
from ..models.latent import LatentGP
from ..solvers.propagation.targets import is_location
from .coordinates import Coordinate, LogCoordinate, PeriodCoordinate
from .gaussian import GaussianPlan
from .importance import weighted_draws
from .latent import LatentPlan
from .newton import MOST_DENSE
from .objectives import Effort, Point

# The mean and the deviation of the prior of the logarithm of a lengthscale over the median distance.
_LENGTHSCALE = -0.7, 1.2
# The same for the kernel's variance over that of the residuals.
_SIGNAL = 0.7, 1.5
# The same for a learned noise over a tenth of the kernel's variance.
_NOISE = 0.0, 2.0
# The same for any other parameter.
_OTHER = 0.0, 1.5
# The most steps of the regression that a latent GP takes its scales from.
_START_STEPS = 200
# The common factor is integrated on these quantiles of its posterior under a flat prior.
_SHARES = (np.arange(256) + 0.5) / 256
# Multiples of this fall evenly between whole numbers.
_GOLDEN = (5**0.5 - 1) / 2


@lru_cache(maxsize=1)
def _chi_squares(degrees: int) -> np.ndarray:
    return special.chdtri(degrees, _SHARES)


def _has_prior(part: Coordinate) -> bool:
    """Whether the user has given the parameter a prior. One on a function of several is no such prior."""
    if not isinstance(part.module, gpytorch.Module):
        return False
    value = part.value(part.parameter)
    judged = (
        value_of(module) for _, module, _, value_of, _ in part.module.named_priors() if module is part.module
    )
    return any(each.shape == value.shape and torch.equal(each, value) for each in judged)


class HyperparameterPosterior:
    """Making one draws from it, and moves the ``model``'s values about.

    :param wanted: How many independent draws the weighted ones are to be worth.
    :raises ValueError: For too many hyperparameters.
    :raises FactorizationError: If the covariance is singular at every draw.
    """

    def __init__(self, model: Model, wanted: int) -> None:
        effort = Effort(_START_STEPS, optional_bar(False, "Sampling", "draws"))
        self._plan = LatentPlan(model, effort) if isinstance(model, LatentGP) else GaussianPlan(model, effort)
        self._problem, self._coordinates = self._plan.problem, self._plan.problem.coordinates
        if self._coordinates.size > MOST_DENSE:
            raise ValueError(
                f"The model has {self._coordinates.size} hyperparameters, and at most {MOST_DENSE} can be "
                "averaged over. Fit it, and hold the others with requires_grad_(False)."
            )
        route = next(self._plan.routes())
        self._objective = route.stages[-1](self._coordinates.start) if route.stages else route.first
        self._given = [part for part in self._coordinates.parts if _has_prior(part)]
        self._centre, self._root = self._default_prior()
        #: The coordinates that the importance sampling draws; and the common factor's, if that is integrated.
        self._drawn = np.ones(self._coordinates.size, bool)
        if self._objective.scales is not None:
            self._drawn[self._problem.signal[0]] = False
        self._has_default = np.ones_like(self._drawn)
        for part in self._given:
            self._has_default[part.places] = False
        self._points: list[Point] = []
        if (draws := weighted_draws(self._log_likelihood, int(self._drawn.sum()), wanted)) is None:
            raise self._problem.error
        self._weights, self.is_enough = draws

    def _default_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Its mean, and the matrix that makes its deviations of standard normal numbers."""
        problem, coordinates = self._problem, self._coordinates
        laws = np.tile(_OTHER, (coordinates.size, 1))
        for part in coordinates.parts:
            laws[part.places] = _LENGTHSCALE if part.name == "raw_lengthscale" else _OTHER
            if isinstance(part, PeriodCoordinate):
                laws[part.places, 0] = coordinates.start[part.places]
        signal, noise, shift = problem.signal, problem.noise, np.zeros(1)
        if isinstance(plan := self._plan, LatentPlan) and plan.structure:
            scale = coordinates.scale_of(getattr(plan.model.likelihood, "raw_noise", torch.empty(0)))
            if scale and is_location(plan.model.likelihood):
                # This noise starts at a regression's, which a few points may well put at zero.
                signal, noise = coordinates.places_of(plan.structure.signal), scale.places
                shift = scale.position_of(plan.structure.variance / 10)
        laws[signal], laws[noise] = _SIGNAL, _NOISE
        laws[noise, 0] += shift + (_SIGNAL[0] if len(signal) else 0)
        root = np.diag(np.minimum(laws[:, 1], (coordinates.upper - coordinates.lower) / 2))
        if len(signal):
            # The first variance carries the other variances with it.
            first = signal[0]
            root[np.concatenate((signal, noise)), first] = root[first, first]
        return coordinates.clip(laws[:, 0]), root

    def _log_likelihood(self, numbers: np.ndarray) -> float:
        """All but the standard normal density of the ``numbers``. The point that they make is kept."""
        coordinates, objective = self._coordinates, self._objective
        standard = np.zeros(coordinates.size)
        standard[self._drawn] = numbers
        position = self._centre + self._root @ standard
        is_inside = np.array_equal(position, coordinates.clip(position))
        point = objective.at(position, gradient=False) if is_inside else Point(position, math.inf)
        self._points.append(point)
        if point.loss == math.inf or point.on_floor:
            return -math.inf
        value = point.log_likelihood + np.square(standard[~self._has_default]).sum() / 2
        # The restricted likelihood has integrated the coefficients out already.
        if point.coefficients is not None and objective.count == self._problem.count:
            value -= np.linalg.slogdet(point.coefficients.precision)[1] / 2
        if objective.scales is not None:
            value += np.logaddexp.reduce(self._factors(point)[1])
        for part in self._given:
            if isinstance(part, LogCoordinate):
                # The user's prior is a density of the value, and not of the position.
                value += part.slope(part.value_at(part.shaped(position[part.places]))).log().sum().item()
        return value

    def _factors(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """Some common factors on a point's variances, and the logarithms of their weights."""
        rank = 0 if point.coefficients is None else len(point.coefficients.values)
        # Under a flat prior on its logarithm, the common factor is an inverse chi-square.
        factors = self._objective.count / _chi_squares(max(self._problem.count - rank, 1))
        first = self._problem.signal[0]
        offsets = point.position[first] + np.log(factors) - self._centre[first]
        return factors, -np.square(offsets / self._root[first, first]) / 2

    def _scaled(self, point: Point, share: float) -> Point:
        """A point at a quantile of its common factor."""
        factors, logs = self._factors(point)
        factor = factors[np.searchsorted(special.softmax(logs).cumsum(), share)]
        position, coefficients = point.position.copy(), point.coefficients
        position[self._objective.scales] += math.log(factor)
        coefficients = coefficients and coefficients._replace(precision=coefficients.precision / factor)
        return point._replace(position=self._coordinates.clip(position), coefficients=coefficients)

    @torch.no_grad()
    def members(self, count: int) -> list[Model]:
        """Copies of the model at so many equally weighted draws."""
        model, signal = self._problem.model.eval().requires_grad_(False), self._problem.signal
        # Taken in the order of their variances, even steps through the weights spread the draws evenly.
        order = np.argsort([point.position[signal].sum() for point in self._points], kind="stable")
        shares = (np.arange(count) + 0.5) / count
        chosen = order[np.searchsorted(self._weights[order].cumsum(), shares)]
        # A Trend carries the uncertainty of its coefficients. Those of another mean are drawn.
        linear = self._plan.linear if isinstance(self._plan, GaussianPlan) else None
        starts = [parameter.clone() for parameter in linear.parameters] if linear else []
        normals = np.tile(special.ndtri(shares), (linear.rank if linear else 0, 1))
        normals = np.random.default_rng(0).permuted(normals / (special.ndtri(shares).std() or 1), axis=1)
        members = []
        # Each quantile of the common factor serves once, and like draws get unlike ones.
        quantiles = shares[(np.arange(count) * _GOLDEN % 1).argsort().argsort()]
        for row, normal, quantile in zip(chosen, normals.T, quantiles, strict=True):
            point = self._points[row]
            point = point if self._objective.scales is None else self._scaled(point, quantile)
            self._coordinates.move_to(point.position)
            if linear and starts and point.coefficients:
                values, precision = point.coefficients
                set_raw_values(linear.parameters, starts)
                linear.move(values + np.linalg.solve(np.linalg.cholesky(precision).T, normal))
            members.append(independent_copy(model))
        return members
