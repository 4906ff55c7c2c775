"""Local minimisation within bounds, in few evaluations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compute.workers import one_blas_thread
from .objectives import Objective, Point

#: With more coordinates than these, no Hessian is kept or measured.
MOST_DENSE = 32
# The first radius of the trust region, in logarithms of scales.
_FIRST_STEP = 0.8
_LONGEST_STEP = 4.0
# In nats.
_LEAST_CURVATURE = 1e-6
# Below this share of its greatest curvature, a matrix is singular after rounding.
_LEAST_CURVATURE_SHARE = 1e-13
# The largest gradient per point that L-BFGS-B stops at.
_GRADIENT_TOLERANCE = 1e-5
# The largest gradient per point that passes once rounding ends a search.
_STALLED_TOLERANCE = 1e-2
# A common factor is free if its scales are this far from their bounds, in logarithms.
_FREE_ROOM = 0.02
# A Newton step leaves about one part in this many of what it gains, if the gain is as predicted.
_NEWTON_CONTRACTION = 20
# A descent that comes this close to a known optimum is taken to end there.
_SAME_BASIN = 0.4


class Optimum(NamedTuple):
    """Where a descent ended."""

    objective: Objective
    point: Point
    steps: int = 0
    #: The Hessian of the loss, as the descent has come to know it or as measured since.
    hessian: np.ndarray | None = None
    #: Why it has not converged, if it has not.
    trouble: str = ""

    @property
    def loss(self) -> float:
        return self.point.loss

    @property
    def position(self) -> np.ndarray:
        return self.point.position


def _bounded_step(hessian: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The minimum of a convex quadratic within a box round zero, by an active set."""
    step, free = np.zeros_like(gradient), (low < 0) & (high > 0) | (gradient * (low + high) < 0)
    for _ in range(4 * len(step)):
        move = np.zeros_like(step)
        move[free] = -np.linalg.solve(hessian[free][:, free], (gradient + hessian @ step)[free])
        ends = np.where(move > 0, high, low)
        shares = np.divide(ends - step, move, out=np.full_like(move, math.inf), where=move != 0)
        if shares[first := shares.argmin()] < 1:
            step += shares[first] * move
            step[first], free[first] = ends[first], False
            continue
        step += move
        pull = (gradient + hessian @ step) * np.where(step >= high, 1, -1) * (~free & (low < high))
        if pull.max() <= 0:
            break
        free[pull.argmax()] = True
    return step


def _updated(hessian: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """BFGS with Powell's damping, which keeps the matrix positive definite."""
    expected = hessian @ step
    predicted, found = step @ expected, step @ change
    if not predicted > 0:
        return hessian
    if found < 0.2 * predicted:
        change = expected + (change - expected) * 0.8 * predicted / (predicted - found)
    return _definite(
        hessian - np.outer(expected, expected) / predicted + np.outer(change, change) / (step @ change)
    )


def _definite(hessian: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(hessian)
    least = max(_LEAST_CURVATURE, _LEAST_CURVATURE_SHARE * np.abs(values).max())
    return vectors * np.maximum(np.abs(values), least) @ vectors.T


def _verdict(end: Optimum, out_of_steps: bool) -> Optimum:
    """The end of a search that no small predicted gain has stopped."""
    objective, problem = end.objective, end.objective.problem
    downhill = objective.coordinates.clip(end.position - end.point.gradient / objective.count)
    slope = np.abs(downhill - end.position).max()
    if slope <= (_GRADIENT_TOLERANCE if out_of_steps else _STALLED_TOLERANCE):
        return end
    if out_of_steps:
        return end._replace(trouble="ran out of iterations; call fit again, or raise max_iterations")
    cause = f", before values that cannot be factored ({problem.error})" if problem.failures else ""
    return end._replace(trouble=f"stalled with a gradient of {slope:.2g} per point{cause}")


def measured_hessian(optimum: Optimum) -> np.ndarray | None:
    """The Hessian of the loss from differences of its gradient, if there are few coordinates."""
    objective, position = optimum.objective, optimum.position
    coordinates, scales = objective.coordinates, objective.scales
    if not 0 < coordinates.size <= MOST_DENSE or optimum.loss == math.inf:
        return None
    point = optimum.point if len(optimum.point.gradient) else objective.at(position)
    moves, room = (
        objective.differences(optimum.hessian),
        np.minimum(position - coordinates.lower, coordinates.upper - position),
    )
    # Along a common factor that is solved for, the curvature is n / 2, which saves an evaluation.
    solved = scales is not None and room[scales].min() > _FREE_ROOM
    steps, changes = [], []
    for move in np.delete(moves, scales[0], 0) if scales is not None and solved else moves:
        ends = (coordinates.clip(point.position + sign * move) for sign in (1, -1))
        end = max(ends, key=lambda side: round(np.linalg.norm(side - point.position), 9))
        moved = objective.beside(end, rescale=solved)
        if moved.loss + point.loss == math.inf:
            return None
        steps.append(moved.position - point.position)
        changes.append(moved.gradient - point.gradient)
    curvatures = np.zeros_like(moves)
    curvatures[: len(steps), : len(steps)] = np.inner(steps, changes)
    if solved:
        steps.append(np.eye(len(moves))[scales].sum(0))
        curvatures[-1, -1] = objective.count / 2
    inverse = np.linalg.pinv(steps)
    return inverse @ (curvatures + curvatures.T) @ inverse.T / 2


def _best_share(before: Point, after: Point) -> float:
    """The share of a step at which the cubic through the losses and slopes at its ends is least."""
    if after.loss == math.inf:
        return 0.25
    step = after.position - before.position
    first, last, rise = before.gradient @ step, after.gradient @ step, after.loss - before.loss
    shares = np.linspace(0.1, 0.7, 13)
    cubic = ((first + last - 2 * rise) * shares + 3 * rise - 2 * first - last) * shares**2 + first * shares
    return shares[cubic.argmin()]


def descend(
    objective: Objective,
    start: np.ndarray | Point,
    tolerance: float,
    max_steps: int,
    hessian: np.ndarray | None = None,
    known: Sequence[Optimum] = (),
) -> Optimum:
    """Take quasi-Newton steps within a trust region until they promise less than ``tolerance`` nats.

    :param hessian: That of a like objective near its optimum, which makes the first steps Newton's.
    :param known: Optima that need not be found again.
    """
    coordinates = objective.coordinates
    point = start if isinstance(start, Point) else objective.at(start, rescale=coordinates.size <= MOST_DENSE)
    if point.loss == math.inf or not coordinates.size:
        return Optimum(objective, point)
    if coordinates.size > MOST_DENSE:
        return _limited_memory(objective, point, max_steps)
    measured, radius = hessian is not None, _FIRST_STEP
    # Too little curvature costs a step or two, where too much would end the search early.
    hessian = np.diag(np.maximum(np.abs(point.gradient), 0.3)) if hessian is None else _definite(hessian)
    for steps in range(max_steps + 1):
        low, high = coordinates.lower - point.position, coordinates.upper - point.position
        step = _bounded_step(hessian, point.gradient, np.maximum(low, -radius), np.minimum(high, radius))
        gain, length = -step @ (point.gradient + hessian @ step / 2), np.abs(step).max()
        if gain < tolerance:
            end = Optimum(objective, point, steps, hessian)
            return end if radius > 0.1 else _verdict(end, False)
        if steps == max_steps:
            break
        if measured and length < 0.5 * radius and gain < _NEWTON_CONTRACTION * tolerance:
            last = objective.at(coordinates.clip(point.position + step), gradient=False)
            if last.loss < point.loss and (point.loss - last.loss - gain) ** 2 < tolerance * gain:
                return Optimum(objective, last, steps + 1, hessian)
            measured = False
        trial = objective.at(coordinates.clip(point.position + step))
        agreement = (point.loss - trial.loss) / gain
        if trial.loss < math.inf:
            hessian = _updated(hessian, trial.position - point.position, trial.gradient - point.gradient)
        if agreement < 0.1:
            radius = length * _best_share(point, trial)
        elif agreement > 0.6 and length > 0.99 * radius:
            radius = min(2 * radius, _LONGEST_STEP)
        if agreement > 0:
            point = trial
        for optimum in known:
            if optimum.loss <= point.loss and np.abs(optimum.position - point.position).max() < _SAME_BASIN:
                return optimum
    return _verdict(Optimum(objective, point, max_steps, hessian), True)


def _limited_memory(objective: Objective, start: Point, max_steps: int) -> Optimum:
    # SciPy's optimisers take longer to import than the rest of this library.
    from scipy.optimize import Bounds, minimize

    best, count = start, objective.count

    def loss_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = (
            best if np.array_equal(position, best.position) else objective.at(position.copy(), rescale=False)
        )
        best = point if point.loss < best.loss else best
        if point.loss < math.inf:
            return (point.loss - start.loss) / count, point.gradient / count
        # L-BFGS-B gives up at infinity. The far side of a parabola makes it halve the step instead.
        rise = 1e-3 * abs(best.gradient @ (position - best.position))
        return (best.loss + rise - start.loss) / count, -best.gradient / count

    options = {"maxiter": max_steps, "gtol": _GRADIENT_TOLERANCE, "ftol": 1e-10, "maxcor": 20}
    bounds = Bounds(objective.coordinates.lower, objective.coordinates.upper)
    # Torch may share any other BLAS than that of the wheels, and evaluates the loss in here.
    with one_blas_thread("libscipy_openblas"):
        result = minimize(
            loss_and_gradient, start.position, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return _verdict(Optimum(objective, best, result.nit), result.status == 1)
