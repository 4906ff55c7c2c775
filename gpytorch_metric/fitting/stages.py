"""Carry the optima of a cheap objective to the model's own, through ever finer ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .axes import Axis
from .newton import Optimum, descend, measured_hessian
from .objectives import FEW_OBSERVATIONS, MANY_OBSERVATIONS, Objective
from .search import Search
from .starting_values import Guess

#: Gives an objective that suits a position: the same object, for as long as that does.
Stage = Callable[[np.ndarray], Objective]

# An optimum may overtake the best under a finer objective if it is this many nats behind.
_RIVALRY = 2.0
# It may be this many more nats behind for each observation.
_RIVALRY_PER_POINT = 0.01
_MOST_RIVALS = 3
# How often a stage may replace its objective because a descent has left the place that it suited.
_MOST_REPLANS = 2
# After more steps than this, an earlier objective's Hessian is too poor for standard errors.
_NEWTON_STEPS = 5
# A Hessian serves for standard errors within this distance of where it was measured, in logarithms.
_HESSIAN_RANGE = 0.7
# That distance where a new Hessian costs little.
_CHEAP_HESSIAN_RANGE = 0.05
# A coordinate with less curvature than this, in nats, is on a plateau.
_PLATEAU_CURVATURE = 0.1
#: Up to this many observations, the last objective is cheap enough to try a lengthscale on.
RECHECKED_OBSERVATIONS = 2000
# Optima that are closer than this, in logarithms, are one.
_SAME_POSITION = 0.5
# Optima whose losses differ by less than this, in nats, are one.
_SAME_LOSS = 0.05
# A kernel's scale this far below the data's, in logarithms, has vanished.
_VANISHED = -6.0
# A lengthscale this far below the shortest trial, in logarithms, correlates no points.
_BELOW_TRIALS = 2.5
# The shares of the variance that a vanished kernel is offered.
_RESTORED_SHARES = (0.5, 0.1, 0.01)


class Route(NamedTuple):
    """The objectives of one search, from the cheapest to the model's own."""

    first: Objective
    #: The scales to try on ``first``. Without any, one descent starts from the current values.
    guesses: Sequence[Guess] = ()
    thorough: bool = False
    #: The finer objectives. The one before the last gives the Hessian for the last steps.
    stages: Sequence[Stage] = ()
    #: Whether that Hessian is too rough for standard errors, however few those steps are.
    remeasures: bool = False
    #: Whether the current values are the optimum of a like objective, so ``first`` gives only the Hessian.
    is_close: bool = False


def follow(route: Route) -> Optimum | None:
    """The best optimum of the last objective; or ``None`` if that cannot be computed near any."""
    first, search = route.first, Search(route.first, route.guesses, route.thorough)
    optima = [Optimum(first, first.at(first.coordinates.start))] if route.is_close else search.run()
    if not optima or optima[0].loss == math.inf:
        return None
    *middle, last = route.stages or [lambda _: first]
    optima = _rivals(optima) if route.stages else optima[:1]
    for stage in middle:
        if stage(optima[0].position) is not optima[0].objective:
            optima = _rivals([_descended(_with_hessian(each), stage, False) for each in optima])
            optima[0] = _off_plateaus(optima[0], route.guesses)
    starts = list(map(_with_hessian, optima))
    best, start = min(
        ((_descended(each, last, True), each) for each in starts), key=lambda pair: pair[0].loss
    )
    if best.loss == math.inf:
        return None
    if best.objective is not start.objective and first.count <= RECHECKED_OBSERVATIONS:
        best = _descended(_off_plateaus(best, route.guesses), last, True)
    best = _with_signal_restored(best, search.axes)
    is_stale = (route.remeasures or _has_left(start, best)) and first.count <= MANY_OBSERVATIONS
    return _with_hessian(best) if is_stale else best._replace(hessian=start.hessian)


def _with_hessian(optimum: Optimum) -> Optimum:
    return optimum._replace(hessian=measured_hessian(optimum))


def _has_left(start: Optimum, end: Optimum) -> bool:
    """Whether the Hessian at the start is too poor for the standard errors at the end."""
    if end.objective is not start.objective and end.steps - start.steps > _NEWTON_STEPS:
        return True
    # On a plateau, long steps change nothing.
    determined = start.hessian is None or start.hessian.diagonal() > _PLATEAU_CURVATURE
    distance = (np.abs(end.position - start.position) * determined).max(initial=0)
    return distance > (_CHEAP_HESSIAN_RANGE if end.objective.count <= FEW_OBSERVATIONS else _HESSIAN_RANGE)


def _same_basin(better: Optimum, other: Optimum) -> bool:
    is_near = np.abs(other.position - better.position).max() < _SAME_POSITION
    return is_near or other.loss - better.loss < _SAME_LOSS * better.objective.thinning


def _rivals(optima: Sequence[Optimum]) -> list[Optimum]:
    """The different optima that might be the best under a finer objective."""
    best, *others = sorted(optima, key=lambda optimum: optimum.loss)
    kept, objective = [best], best.objective
    margin = _RIVALRY * objective.thinning + _RIVALRY_PER_POINT * objective.count
    for other in others:
        # Different samples of the terms cannot be compared.
        comparable = other.objective is objective or objective.thinning == 1
        close = other.loss < (best.loss + margin if comparable else math.inf)
        if close and len(kept) < _MOST_RIVALS and not any(_same_basin(rival, other) for rival in kept):
            kept.append(other)
    return kept


def _descended(optimum: Optimum, stage: Stage, final: bool) -> Optimum:
    for _ in range(_MOST_REPLANS + 1):
        objective, before = stage(optimum.position), optimum
        is_same = objective is before.objective
        start = before.point if is_same and len(before.point.gradient) else before.position
        left = max(objective.problem.effort.max_steps - before.steps * is_same, 0)
        hessian = (
            None if before.hessian is None else before.hessian * objective.count / before.objective.count
        )
        if hessian is not None and not is_same:
            # On a plateau, a slope that differs by little would send the step far.
            hessian = hessian + _PLATEAU_CURVATURE * np.eye(len(hessian))
        optimum = descend(objective, start, objective.tolerance(final), left, hessian)
        optimum = optimum._replace(steps=before.steps + optimum.steps)
        if optimum.loss == math.inf or stage(optimum.position) is objective:
            break
    return optimum


def _off_plateaus(best: Optimum, guesses: Sequence[Guess]) -> Optimum:
    """A weak signal that a rougher objective missed has left its lengthscale on a plateau. Try that anew."""
    return Search(best.objective, guesses, False).improved(best)[0] if best.loss < math.inf else best


def _with_signal_restored(best: Optimum, axes: Sequence[Axis]) -> Optimum:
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
            return _with_hessian(best._replace(point=point))
    return best
