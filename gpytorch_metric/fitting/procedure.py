"""The one driver of ``fit``: it follows a model's plan to the best optimum, and reports that."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from .estimates import bound_sides, entries, parameter_names, tabulate, trend_estimates
from .objectives import Point, Problem
from .result import Estimate, FitResult
from .stages import Optimum, Route, follow
from .starting_values import Guess

_GPYTORCH_NOISE_FLOOR = 1e-4


class Plan(ABC):
    """The likelihoods on which a model is fitted. Making a plan moves the model to its starting values."""

    problem: Problem
    #: The data's scales.
    guesses: Sequence[Guess] = ()
    #: The scales that the data says nothing about, which keep their values.
    held: Sequence[Guess] = ()
    why_held = ""

    @abstractmethod
    def routes(self) -> Iterator[Route]:
        """Ways to the optimum. The next is taken only if a likelihood of the last can be computed nowhere."""

    def reported(self, best: Optimum) -> Point:
        """The point whose likelihood the result gives."""
        return best.point

    def solved_for(self, point: Point) -> tuple[list[tuple[str, Estimate]], int]:
        """Settle the coefficients that are no part of a position. Gives them, and how many count as free."""
        coefficients = list(trend_estimates(self.problem.model))
        return coefficients, len(coefficients)


def maximise(plan: Plan) -> FitResult:
    """Move the hyperparameters to the best optimum."""
    problem = plan.problem
    if (best := next(filter(None, map(follow, plan.routes())), None)) is None:
        raise problem.error
    point = plan.reported(best)
    problem.coordinates.move_to(point.position)
    result = _result(plan, best, point)
    problem.ranks.agree_on(problem.model.parameters())
    for guess in plan.guesses:
        guess.remember()
    return result


def _result(plan: Plan, best: Optimum, point: Point) -> FitResult:
    problem, objective, names = plan.problem, best.objective, parameter_names(plan.problem.model)
    sides = bound_sides(problem.coordinates, point.position)
    if point.on_floor:
        sides[problem.noise[point.position[problem.noise].argmin()]] = -1
    estimates, notes = tabulate(problem.model, problem.coordinates, best.hessian, sides)
    for guess in plan.held:
        value = guess.module.constraint_for_parameter_name(guess.name).transform(guess.parameter.detach())
        estimates.update(entries(names[id(guess.parameter)], value, [math.inf] * value.numel()))
    if plan.held:
        listed = ", ".join(names[id(guess.parameter)] for guess in plan.held)
        notes.append(f"{plan.why_held}, so the data does not determine {listed}")
    coefficients, count = plan.solved_for(point)
    for name, estimate in coefficients:
        estimates[f"{name} (mean)" if name in estimates else name] = estimate
    count, log_likelihood = count + problem.coordinates.size, point.log_likelihood
    if (thinning := objective.thinning) > 1:
        terms = round(problem.count / thinning)
        notes.append(f"the likelihood is estimated from {terms:,} of its {problem.count:,} terms")
        # Each parameter gains half a nat on the sample, which the weights have multiplied.
        log_likelihood -= (thinning - 1) * count / 2
        estimates = {
            name: Estimate(value, error * thinning**0.5) for name, (value, error) in estimates.items()
        }
    notes += [objective.remark] * bool(objective.remark)
    trouble = best.trouble or objective.shortfall or _floor_trouble(plan, sides)
    return FitResult(
        converged=not trouble,
        log_likelihood=log_likelihood,
        iterations=best.steps,
        evaluations=objective.evaluations,
        failed_evaluations=problem.failures,
        message="; ".join([trouble or ("converged" if count else "nothing to fit"), *notes]),
        estimates=estimates,
        aic=2 * (count - log_likelihood + problem.log_prior_value()),
        surrogate_evaluations=problem.evaluations - objective.evaluations,
        solver=objective.solver(),
    )


def _floor_trouble(plan: Plan, sides: np.ndarray) -> str:
    for guess in plan.guesses:
        part = plan.problem.coordinates.scale_of(guess.parameter)
        if part is None or part.constraint is None or guess.name not in ("raw_noise", "raw_task_noises"):
            continue
        floor = part.constraint.lower_bound.max().item()
        binds = (sides[part.places] < 0).any() and (guess.value < 10 * floor).any()
        if binds and math.isclose(floor, _GPYTORCH_NOISE_FLOOR, rel_tol=1e-6):
            return (
                f"ended on GPyTorch's least noise variance, {_GPYTORCH_NOISE_FLOOR:g}, which is large "
                "for data in these units; build the likelihood with "
                "noise_constraint=gpytorch.constraints.Positive(), or use MetricGP"
            )
    return ""
