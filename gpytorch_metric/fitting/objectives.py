"""What ``fit`` minimises: minus the log-likelihood and the log-priors, as a function of a position."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from tqdm.auto import tqdm

from ..compute.ranks import Ranks
from ..compute.workers import one_thread
from .coordinates import Coordinates

# The least learned noise as a share of the prior variance. Above it, duplicates can always be added.
_LEAST_NOISE = 1e-9
# The least learned noise in roundings of the solve.
_LEAST_NOISE_ROUNDINGS = 2e3
# What the noise and the signal are multiplied by, from their guesses, to try a lengthscale.
_SHARES = ((1.0, 1.0), (8.0, 0.2), (0.01, 1.0))
#: Up to this many observations, an evaluation takes little more than the calls that it makes.
FEW_OBSERVATIONS = 256
#: From here on a pass takes seconds: the tolerance grows with n, and Hessians come from a sample of terms.
MANY_OBSERVATIONS = 150_000
# Optima are told apart to about this, in nats for each term that a sampled one stands for.
_ROUGH_TOLERANCE = 0.01
# The last step promises fewer nats than this times n^2, since steps on little data cost nothing.
_TOLERANCE_PER_PAIR = 5e-10
_LEAST_TOLERANCE = 1e-6
_MOST_TOLERANCE = 0.05
# The step of differences of the gradient, in logarithms of scales.
_DIFFERENCE = 2e-3


class Effort(NamedTuple):
    """What limits the work of a fit, and shows it."""

    #: The most steps of each descent.
    max_steps: int
    bar: tqdm


class Coefficients(NamedTuple):
    """The coefficients of the whitened features of a mean, which are solved for."""

    values: np.ndarray
    precision: np.ndarray


class Point(NamedTuple):
    """The objective at a position. Where it cannot be computed, the loss is infinite."""

    position: np.ndarray
    loss: float
    #: Empty where it was not asked for.
    gradient: np.ndarray = np.empty(0)
    #: With the log-priors.
    log_likelihood: float = math.nan
    coefficients: Coefficients | None = None
    #: Whether the noise is held up by its floor.
    on_floor: bool = False


@dataclass
class Problem:
    """What all the objectives of one fit share."""

    model: gpytorch.Module
    coordinates: Coordinates
    #: The number of observations.
    count: int
    effort: Effort
    ranks: Ranks
    #: The places of the scales that together multiply the kernel.
    signal: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    #: The places of the learned noise variances.
    noise: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    evaluations: int = 0
    failures: int = 0
    #: The last reason why a loss could not be computed.
    error: Exception = field(default_factory=NotPSDError)
    least_noise: float = field(init=False)

    def __post_init__(self) -> None:
        rounding = torch.finfo(getattr(self.model, "solve_dtype", torch.float64)).eps
        self.least_noise = max(_LEAST_NOISE, _LEAST_NOISE_ROUNDINGS * rounding)
        self._priors = list(self.model.named_priors())

    def log_prior(self) -> Tensor | None:
        """The log-density of the model's priors, if it has any."""
        terms = []
        for name, module, prior, value_of, _ in self._priors:
            value = value_of(module)
            try:
                terms.append(prior.log_prob(value).sum())
            except ValueError as error:
                raise NanError(f"The prior {name} excludes the values that were tried. {error}") from None
        return torch.stack(terms).sum() if terms else None

    @torch.no_grad()
    def log_prior_value(self) -> float:
        """The log-density of the priors as a number, which is zero without any."""
        return float(self.log_prior() or 0)

    def learned_noise(self) -> Tensor:
        """The current values at the places ``noise``."""
        part = self.coordinates.part_at(self.noise[0])
        return part.value(part.parameter)

    def barrier(self, noise: Tensor, variance: Tensor) -> Tensor:
        """Zero, until noise-free data drives a learned noise towards the rounding of the prior variance."""
        return self.count * (self.least_noise * variance.double() / noise).clamp_min(1).log().square().mean()


class Objective(ABC):
    """A loss in nats."""

    #: How many times as many terms it stands for as it evaluates.
    thinning = 1.0
    #: Whether it is made of operations that are too small to split among threads.
    small_operations = False
    #: The places of the scales whose best common factor is solved for, if there are any.
    scales: np.ndarray | None = None
    #: How far an approximation is from its tolerance, if it is, as words that follow "The fit". A fit that
    #: ends on it has not converged.
    shortfall = ""
    #: Words for a smaller error, which the result's message adds.
    remark = ""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.coordinates, self.count = problem, problem.coordinates, problem.count
        self.evaluations = 0

    @abstractmethod
    def _evaluate(self, position: np.ndarray, rescale: bool) -> Point:
        """The point, with its gradient if autograd is on. The model is at ``position``."""

    @abstractmethod
    def solver(self) -> str:
        """The name of the solver at the model's current values."""

    def tolerance(self, final: bool) -> float:
        """The gain in nats that is not worth a step, in the ``final`` descent or in an earlier one."""
        if not final:
            return _ROUGH_TOLERANCE * self.thinning
        tolerance = min(max(_TOLERANCE_PER_PAIR * self.count**2, _LEAST_TOLERANCE), _MOST_TOLERANCE)
        return tolerance * max(self.count / MANY_OBSERVATIONS, 1) * self.thinning

    def differences(self, guess: np.ndarray | None) -> np.ndarray:
        """The steps, in rows, along which to measure the Hessian, from a ``guess`` at it."""
        return _DIFFERENCE * np.eye(self.coordinates.size)

    def beside(self, position: np.ndarray, rescale: bool) -> Point:
        """The point at the end of such a step, which later evaluations do not build on."""
        return self.at(position, rescale=rescale)

    def _attempt(self, position: np.ndarray, gradient: bool, evaluate: Callable[[], Point]) -> Point:
        self.evaluations += 1
        self.problem.evaluations += 1
        self.coordinates.move_to(position)
        try:
            with torch.set_grad_enabled(gradient), one_thread() if self.small_operations else nullcontext():
                point = evaluate()
            if not math.isfinite(point.loss):
                raise NanError(
                    "The log-likelihood is not finite. Check the hyperparameters and their priors."
                )
            if not np.isfinite(point.gradient).all():
                raise NanError(
                    "The gradient of the log-likelihood is not finite. Check the kernel and the mean."
                )
        except (NotPSDError, NanError) as error:
            self.problem.failures, self.problem.error = self.problem.failures + 1, error.with_traceback(None)
            return Point(position, math.inf)
        self.problem.effort.bar.update()
        return point

    def at(self, position: np.ndarray, gradient: bool = True, rescale: bool = True) -> Point:
        """The objective at a position.

        :param rescale: Whether the point may move to the best common factor of the signal and the noise.
        """
        return self._attempt(position, gradient, lambda: self._evaluate(position, rescale))

    def screen(self, position: np.ndarray) -> Point:
        """About the best point that has this position's lengthscales, without its gradient."""
        problem, trials = self.problem, []
        for noise, signal in _SHARES[: (2 + (self.count <= FEW_OBSERVATIONS)) if len(problem.noise) else 1]:
            trial = position.copy()
            trial[problem.noise] = math.log(noise)
            trial[problem.signal] += math.log(signal)
            trials.append(self.at(self.coordinates.clip(trial), gradient=False))
        return min(trials, key=lambda point: point.loss)
