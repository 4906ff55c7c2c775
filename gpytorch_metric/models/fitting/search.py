"""The search for the best hyperparameters: where it starts, how it moves and how it ended."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from linear_operator.utils.errors import NanError
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from ..optimization import FitResult
from .coordinates import Coordinates
from .objectives import Objective
from .starting_values import Guess

# Multiples of the typical distance. From too long a lengthscale, fine structure is mistaken for noise.
_LENGTHSCALE_TRIALS = (1.0, 0.3, 0.1, 0.03, 0.01)
# The largest gradient of the log-likelihood per point, in log-scales, that the optimiser stops at.
_GRADIENT_TOLERANCE = 1e-5
# The largest one that counts as converged when rounding, not the tolerance, has ended the search.
_STALLED_TOLERANCE = 1e-2
_GPYTORCH_NOISE_FLOOR = 1e-4
# A scale this many powers of ten from the data's may be on a plateau, and is left for this gain per point.
_PLATEAU_DECADES, _PLATEAU_GAIN, _RESTARTS = 2, 1e-6, 3


@torch.no_grad()
def _choose_start(guesses: list[Guess], objective: Objective) -> None:
    unset = [guess for guess in guesses if guess.unset]

    def start_at(reach: float, noisy: bool) -> None:
        for guess in unset:
            guess.apply(reach if guess.is_lengthscale else guess.factor_if_noisy if noisy else 1.0)

    def loss_at(start: tuple[float, bool]) -> float:
        start_at(*start)
        return objective.or_infinity(lambda: objective().item())

    start_at(1.0, noisy=False)
    objective.adapt()
    if not any(guess.is_lengthscale for guess in unset):
        return
    losses = {(reach, False): loss_at((reach, False)) for reach in _LENGTHSCALE_TRIALS}
    shortest = _LENGTHSCALE_TRIALS[-1]
    if losses[shortest, False] == min(losses.values()) and any(noise.unset for noise in objective.noises):
        # The kernel may be standing in for noise, and would then hide a weak signal of longer range.
        losses |= {(reach, True): loss_at((reach, True)) for reach in _LENGTHSCALE_TRIALS}
    start_at(*min(losses, key=losses.__getitem__))


@torch.no_grad()
def _leave_plateau(guesses: list[Guess], objective: Objective) -> bool:
    """Move scales that lie far from the data's back towards them, if that is better, and say so.

    In logarithms the likelihood is flat where a scale is negligible, whether or not it should grow. A
    model that was first fitted to a few points would otherwise keep a noise of zero for good.
    """
    far = [(guess, ratio) for guess in guesses if abs(ratio := guess.log_ratio()) > _PLATEAU_DECADES]
    moves = [[(guess, 0.0) for guess, _ in far]] if len(far) > 1 else []
    for guess, ratio in far:
        moves += [
            [(guess, math.copysign(decades, ratio))] for decades in range(0, min(int(abs(ratio)), 6), 2)
        ]
    if not moves:
        return False
    reached = [(guess.parameter, guess.parameter.clone()) for guess, _ in far]

    def loss_after(move: list[tuple[Guess, float]]) -> float:
        for parameter, value in reached:
            parameter.copy_(value)
        for guess, decades in move:
            guess.apply(10**decades)
        return objective.or_infinity(lambda: objective().item())

    best = min([[], *moves], key=lambda move: loss_after(move) + _PLATEAU_GAIN * bool(move))
    loss_after(best)
    return bool(best)


@cache
def _scipy_blas() -> Any:
    """SciPy's own BLAS, whose threads would spin after each small step on the cores that torch needs."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


def _minimize(coordinates: Coordinates, objective: Objective, max_iterations: int) -> FitResult:
    # SciPy's optimisers take longer to import than the rest of this library.
    from scipy.optimize import Bounds, minimize

    lower, upper = coordinates.bounds()
    best_loss, best_position, best_gradient = math.inf, np.zeros_like(lower), np.zeros_like(lower)
    likelihood = math.nan
    gradient = best_gradient

    def evaluate(position: np.ndarray) -> float:
        nonlocal best_loss, best_position, best_gradient, gradient, likelihood
        coordinates.move_to(position)
        loss = objective()
        gradient = coordinates.gradient(loss)
        if not np.isfinite(gradient).all():
            raise NanError("The gradient of the log-likelihood is not finite. Check the kernel and the mean.")
        if loss.item() < best_loss:
            best_loss, best_position, best_gradient = loss.item(), position.copy(), gradient
            likelihood = objective.log_likelihood
        return loss.item()

    def loss_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
        if np.array_equal(position, best_position):
            return best_loss, best_gradient
        loss = objective.or_infinity(lambda: evaluate(position))
        if loss < math.inf:
            return loss, gradient
        # L-BFGS-B gives up at infinity. The far side of a parabola makes it halve the step instead.
        return best_loss + 1e-3 * abs(best_gradient @ (position - best_position)), -best_gradient

    # A start that cannot be factored is the user's to mend, so its error passes.
    evaluate(best_position)
    options = {"maxiter": max_iterations, "gtol": _GRADIENT_TOLERANCE, "ftol": 1e-10, "maxcor": 20}
    with _scipy_blas().limit(limits=1):
        result = minimize(
            loss_and_gradient,
            best_position,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(lower, upper),
            options=options,
        )
    coordinates.move_to(best_position)
    slope = np.abs(np.clip(best_position - best_gradient, lower, upper) - best_position).max()
    out_of_steps = result.status == 1
    converged = bool(slope <= (_GRADIENT_TOLERANCE if out_of_steps else _STALLED_TOLERANCE))
    if converged:
        message = "converged"
    elif out_of_steps:
        message = f"stopped after {result.nit} iterations; call fit again, or raise max_iterations"
    else:
        message = f"stalled with a gradient of {slope:.2g} per point"
        if objective.failures:
            message += f", before values that cannot be factored ({objective.last_failure})"
    return FitResult(converged, likelihood, result.nit, objective.evaluations, objective.failures, message)


def optimize(objective: Objective, guesses: list[Guess], max_iterations: int) -> FitResult:
    """Move the hyperparameters of the objective's model to its optimum."""
    model = objective.model
    _choose_start(guesses, objective)
    coordinates = Coordinates(model, guesses)
    if not coordinates.parts:
        objective()
        return FitResult(True, objective.log_likelihood, 0, 1, 0, "nothing to fit")
    result = _minimize(coordinates, objective, max_iterations)
    for _ in range(_RESTARTS):
        if not (result.converged and (_leave_plateau(guesses, objective) or objective.adapt())):
            break
        again = _minimize(Coordinates(model, guesses), objective, max_iterations)
        result = replace(again, iterations=result.iterations + again.iterations)
    if any(
        _held_by_default_floor(guess) for guess in guesses if guess.name in ("raw_noise", "raw_task_noises")
    ):
        message = (
            f"ended on GPyTorch's least noise variance, {_GPYTORCH_NOISE_FLOOR:g}, which is large for data "
            "in these units; build the likelihood with noise_constraint=gpytorch.constraints.Positive(), "
            "or use MetricGP"
        )
        return replace(result, converged=False, message=message)
    return result


def _held_by_default_floor(noise: Guess) -> bool:
    constraint = noise.module.constraint_for_parameter_name(noise.name)
    floor = constraint.lower_bound.max().item()
    is_default = noise.parameter.requires_grad and math.isclose(floor, _GPYTORCH_NOISE_FLOOR, rel_tol=1e-6)
    return is_default and bool(
        ((constraint.transform(noise.parameter) < 1.1 * floor) & (noise.value < 10 * floor)).any()
    )
