"""Carry the optima of a cheap objective to the model's own, through ever finer ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .axes import Axis
from .newton import Descent, descend, measured_hessian
from .objectives import FEW_OBSERVATIONS, Objective
from .search import ROUGH_TOLERANCE, Search, local_minima

#: Gives an objective that suits a position.
Stage = Callable[[np.ndarray], Objective]

# The last step promises fewer nats than this times n^2, within limits: steps on little data cost nothing.
_TOLERANCE_PER_PAIR, _LEAST_TOLERANCE, _MOST_TOLERANCE = 5e-10, 1e-6, 0.05
# From here on a pass takes seconds: the tolerance grows with n, and Hessians come from a sample of terms.
_MANY_OBSERVATIONS = 150_000
# An optimum may overtake the best if it is this many nats behind, and this many for each observation.
_RIVALRY, _RIVALRY_PER_POINT = 2.0, 0.01
_MOST_RIVALS, _MOST_REPLANS = 3, 2
# If the last stage takes more steps, or moves farther, its first Hessian is too poor for standard errors.
_NEWTON_STEPS, _HESSIAN_RANGE, _CHEAP_HESSIAN_RANGE = 5, 0.7, 0.05
_PLATEAU_CURVATURE = 0.1
# Up to this many, the last objective is cheap enough to try a lengthscale on.
_RECHECKED_OBSERVATIONS = 2000
# In logarithms, and in nats: optima that are closer than this are one.
_SAME_POSITION, _SAME_LOSS = 0.5, 0.05
# In logarithms: a kernel's scale that is nothing beside the data's, and a range that correlates no points.
_VANISHED, _BELOW_TRIALS = -6.0, 2.5
_RESTORED_SHARES = (0.5, 0.1, 0.01)


class Optimum(NamedTuple):
    """The end of a descent, with its objective and the Hessian of that or of a like one."""

    descent: Descent
    objective: Objective
    hessian: np.ndarray | None = None

    @property
    def loss(self) -> float:
        return self.descent.point.loss

    @property
    def position(self) -> np.ndarray:
        return self.descent.point.position


def _with_hessian(optimum: Optimum) -> Optimum:
    return optimum._replace(hessian=measured_hessian(optimum.objective, optimum.descent.point))


def _same_basin(better: Optimum, other: Optimum) -> bool:
    """Descents stop at different places on one flat ridge, between which the loss does not rise."""
    slack = _SAME_LOSS * better.objective.thinning
    if np.abs(other.position - better.position).max() < _SAME_POSITION or other.loss - better.loss < slack:
        return True
    if other.objective is not better.objective:
        return False
    middle = (better.position + other.position) / 2
    return better.objective.at(middle, gradient=False).loss < other.loss + slack


def _rivals(optima: Sequence[Optimum], exact: bool) -> list[Optimum]:
    """The different optima that might be the best under a finer objective."""
    first, *others = sorted(optima, key=lambda own: own.loss)
    kept, objective = [first], first.objective
    margin = 0.0 if exact else _RIVALRY * objective.thinning + _RIVALRY_PER_POINT * objective.count
    for other in others:
        # Different samples of the terms cannot be compared.
        comparable = other.objective is objective or objective.thinning == 1
        close = other.loss < (first.loss + margin if comparable else math.inf)
        if close and len(kept) < _MOST_RIVALS and not any(_same_basin(own, other) for own in kept):
            kept.append(other)
    return kept


def _descended(optimum: Optimum, stage: Stage, tolerance: float, max_steps: int, replans: int) -> Optimum:
    for _ in range(replans + 1):
        objective, (point, steps, _) = stage(optimum.position), optimum.descent
        start = point if objective is optimum.objective and len(point.gradient) else point.position
        left = max(max_steps - steps, 0) if objective is optimum.objective else max_steps
        descent = descend(objective, start, tolerance * objective.thinning, left, optimum.hessian)
        optimum = Optimum(descent._replace(steps=steps + descent.steps), objective, optimum.hessian)
        if optimum.loss == math.inf or stage(optimum.position) is objective:
            break
    return optimum


def with_signal_restored(best: Optimum, axes: Sequence[Axis]) -> Optimum:
    """Where the kernel has vanished beside the noise, an equally likely point at which it has not.

    On a few scattered points, noise and a signal of very short range are the same to the likelihood. Only
    the second leaves the model unsure of the places that it has not seen.
    """
    objective, problem = best.objective, best.objective.problem
    if not len(problem.signal) or best.position[problem.signal].max() > _VANISHED:
        return best
    for share in _RESTORED_SHARES:
        position = best.position.copy()
        position[problem.signal] = math.log(share)
        position[problem.noise] += math.log1p(-share)
        for axis in axes:
            position[axis.places] = axis.trials[0] - _BELOW_TRIALS
        point = objective.at(objective.coordinates.clip(position))
        if point.loss < best.loss + _SAME_LOSS:
            return _with_hessian(best._replace(descent=best.descent._replace(point=point)))
    return best


def _off_plateaus(best: Optimum, axes: Sequence[Axis], tolerance: float, max_steps: int) -> Optimum:
    """Try anew the lengthscales that seem not to matter: neighbours miss a weak signal under much noise."""
    objective, curvatures = best.objective, None if best.hessian is None else best.hessian.diagonal()
    for axis in axes:
        if axis.periodic or curvatures is None or curvatures[axis.places].max() > _PLATEAU_CURVATURE:
            continue
        positions = np.tile(best.position, (len(axis.trials), 1))
        positions[:, axis.places] = axis.trials
        trials = [objective.at(own, gradient=False) for own in positions]
        for trial in local_minima(trials)[:_MOST_RIVALS]:
            if trial.loss < best.loss + _RIVALRY and np.abs(trial.position - best.position).max() > 1:
                descent = descend(objective, trial.position, tolerance, max_steps, known=[best.descent.point])
                if descent.point.loss < best.loss - _SAME_LOSS:
                    best = best._replace(descent=descent._replace(steps=best.descent.steps + descent.steps))
    return best


def refine(
    search: Search, middle: Stage | None, last: Stage, searches: Callable[[Objective], Search]
) -> Optimum | None:
    """The best optimum of the last stage; or ``None`` if its objective cannot be computed near any.

    :param middle: A stage between the search's and the last, which gives the Hessian.
    :param searches: Makes a search on another objective.
    """
    objective, max_steps = search.objective, search.max_steps
    optima = [Optimum(descent, objective) for descent in search.run()]
    optima = _rivals(optima, exact=middle is None and last(optima[0].position) is objective)
    if middle is not None:
        if middle(optima[0].position) is not objective:
            optima = list(map(_with_hessian, optima))
        optima = _rivals(
            [_descended(own, middle, ROUGH_TOLERANCE, max_steps, _MOST_REPLANS) for own in optima], False
        )
        best = optima[0]
        if best.objective.thinning < objective.thinning and best.loss < math.inf:
            # A weak signal that the first sample missed has left its lengthscale on a plateau.
            found = searches(best.objective).improved(best.descent, everywhere=False)[0]
            optima[0] = best._replace(descent=found)
    tolerance = min(max(_TOLERANCE_PER_PAIR * objective.count**2, _LEAST_TOLERANCE), _MOST_TOLERANCE)
    tolerance *= max(objective.count / _MANY_OBSERVATIONS, 1)

    pairs = [(_descended(_with_hessian(own), last, tolerance, max_steps, 0), own) for own in optima]
    best, start = min(pairs, key=lambda pair: pair[0].loss)
    if best.loss == math.inf:
        return None
    if best.objective is not start.objective and objective.count <= _RECHECKED_OBSERVATIONS:
        best = _off_plateaus(best, search.axes, tolerance, max_steps)
    # On a plateau, long steps change nothing.
    allowed = _CHEAP_HESSIAN_RANGE if objective.count <= FEW_OBSERVATIONS else _HESSIAN_RANGE
    determined = best.hessian is None or best.hessian.diagonal() > _PLATEAU_CURVATURE
    moved = (np.abs(best.position - start.position) * determined).max(initial=0) > allowed
    poor = best.objective is not start.objective and best.descent.steps - start.descent.steps > _NEWTON_STEPS
    return _with_hessian(best) if (moved or poor) and objective.count <= _MANY_OBSERVATIONS else best
