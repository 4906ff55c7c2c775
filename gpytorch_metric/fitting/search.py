"""The global search: every lengthscale is tried from the closest points' distance to the farthest's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ..special.sampling import kronecker_sequence
from .axes import Axis, axes_of
from .coordinates import LogCoordinate
from .newton import MOST_DENSE, Optimum, descend
from .objectives import Objective, Point
from .starting_values import Guess

# A search that is not thorough makes this many trials.
_LIGHT_TRIALS = 5
# It leaves out this share of the range at each end.
_DIAGONAL_MARGIN = 0.15
# A multiple of a period fits too, with a shorter lengthscale. So these multiples of the best are tried.
_HARMONICS = (1 / 7, 1 / 5, 1 / 3, 1 / 2, 2, 3, 7)
# The combinations that are tried, for each of several lengthscales.
_COMBINATIONS = 16
# The descents from the best trials, for each lengthscale.
_DESCENTS = 2
# The lengthscales of a kernel's coordinates are tried together, and also one by one up to this many.
_MOST_SINGLY = 6
# A trial is followed if it is within this many nats of the best optimum.
_PROMISE = 4.0
# It may be this many more nats behind for each term.
_PROMISE_PER_TERM = 0.04
# The least distance between starts, in logarithms.
_APART = 1.2
# The most rounds over all lengthscales.
_ROUNDS = 3
# A round that gains fewer nats than this is the last.
_WORTH = 0.2
# A set value this far from the data's scale, in logarithms, may be on a plateau.
_FAR = 4.0
# A term whose scale is this far below the data's, in logarithms, plays no part in a descent.
_ABSENT = 16.0


def local_minima(points: Sequence[Point]) -> list[Point]:
    """The trials of a row that are better than both their neighbours, the best first."""
    losses = [math.inf, *(point.loss for point in points), math.inf]
    lowest = [point for at, point in enumerate(points) if losses[at] > point.loss <= losses[at + 2]]
    return sorted(lowest, key=lambda point: point.loss)


def _diagonal(axes: Sequence[Axis]) -> np.ndarray:
    """Shares of the axes that rise together, about a decade apart at most."""
    most = max(len(axis.trials) for axis in axes)
    shares = np.linspace(_DIAGONAL_MARGIN, 1 - _DIAGONAL_MARGIN, max(min(most, _LIGHT_TRIALS), most // 2))
    # Terms of a sum that start alike stay alike.
    lags = _DIAGONAL_MARGIN * (np.cumsum([bool(len(axis.amplitude)) for axis in axes]) - 1)
    return np.clip(shares[:, None] - lags, 0, 1)


class Search:
    """The local optima of an objective that are worth knowing.

    :param thorough: False makes one pass over the lengthscales and one descent, for a costly objective.
    """

    def __init__(self, objective: Objective, guesses: Sequence[Guess], thorough: bool) -> None:
        self.objective, self.coordinates, self._guesses = objective, objective.coordinates, guesses
        self.thorough = thorough and self.coordinates.size <= MOST_DENSE
        self.found: list[Optimum] = []
        self.axes = axes_of(guesses, self.coordinates)
        self._base, self._is_set = self.coordinates.start.copy(), False
        searched = {*objective.problem.signal, *objective.problem.noise}
        searched.update(place for axis in self.axes for place in (*axis.places, *axis.amplitude))
        for guess in guesses:
            if (part := self.coordinates.scale_of(guess.parameter)) is None:
                continue
            self._is_set |= guess.starts_at_zero and not guess.unset
            far = np.abs(part.start).max() > _FAR and guess.name != "raw_period_length"
            if far or part.places[0] in searched or not guess.starts_at_zero:
                self._base[part.places] = 0

    def run(self) -> list[Optimum]:
        """The optima, the best first. There are none if the objective can be computed nowhere."""
        if not self._guesses:
            self._descend(self.coordinates.start)
            return self.found
        starts = self._first_trials()
        if self._is_set:
            # Earlier values are a candidate, though never the only one.
            starts.append(self.objective.at(self.coordinates.start, gradient=False))
        starts.sort(key=lambda point: point.loss)
        self._follow(starts if self.thorough else starts[:1])
        if self.coordinates.size > MOST_DENSE and any(len(axis.places) > _MOST_SINGLY for axis in self.axes):
            # For the lengthscales of many coordinates, the best common one is not always the best start.
            self._descend(self._base)
        return self.improved(self.found[0]) if self.thorough and self.found else self.found

    def _with(self, position: np.ndarray, *changes: tuple[np.ndarray, np.ndarray | float]) -> np.ndarray:
        position = position.copy()
        for places, values in changes:
            position[places] = values
        return self.coordinates.clip(position)

    def _along(self, axis: Axis, position: np.ndarray) -> list[Point]:
        return [self.objective.screen(self._with(position, (axis.places, trial))) for trial in axis.trials]

    def _first_trials(self) -> list[Point]:
        base, axes = self._base, [axis for axis in self.axes if not axis.periodic]
        for period in (axis for axis in self.axes if axis.periodic):
            base = self._with(base, (period.detail, period.plain))
            best = min(self._along(period, base), key=lambda point: point.loss)
            base = self._with(base, (period.places, best.position[period.places]))
        if not axes:
            return [self.objective.screen(base)]
        if self.thorough and len(axes) == 1:
            return local_minima(self._along(axes[0], base))
        middle = np.full(len(axes), 0.5)
        rows = kronecker_sequence(_COMBINATIONS * len(axes), middle) if self.thorough else _diagonal(axes)
        trials = []
        for row in rows:
            changes = ((axis.places, axis.at(share)) for axis, share in zip(axes, row, strict=True))
            trials.append(self.objective.screen(self._with(base, *changes)))
        starts: list[Point] = []
        places = np.concatenate([axis.places for axis in axes])
        for trial in sorted(trials, key=lambda point: point.loss):
            if all(np.abs(trial.position - start.position)[places].max() > _APART for start in starts):
                starts.append(trial)
        return starts[: _DESCENTS * len(axes)]

    def _follow(self, starts: Sequence[Point]) -> None:
        objective = self.objective
        promise = _PROMISE * objective.thinning + _PROMISE_PER_TERM * objective.count
        for start in starts:
            if start.loss < (self.found[0].loss + promise if self.found else math.inf):
                self._descend(start.position)

    def _optimum(self, start: np.ndarray, known: Sequence[Optimum] = ()) -> Optimum:
        objective = self.objective
        return descend(
            objective, start, objective.tolerance(False), objective.problem.effort.max_steps, known=known
        )

    def _descend(self, start: np.ndarray) -> None:
        end = self._optimum(start, self.found)
        if end.loss < math.inf and not any(end is known for known in self.found):
            self.found.append(end)
            self.found.sort(key=lambda optimum: optimum.loss)

    def _is_on_plateau(self, axis: Axis, position: np.ndarray) -> bool:
        """Whether a lengthscale is where the likelihood hardly depends on it."""
        values = position[axis.places]
        scales = axis.amplitude if len(axis.amplitude) else self.objective.problem.signal
        outside = (values < axis.trials[0]).any() or (values > axis.trials[-1] + _FAR).any()
        return bool(outside or (position[scales] < -_FAR).any())

    def improved(self, best: Optimum) -> list[Optimum]:
        """Try each lengthscale anew beside the others' best values, until that gains nothing.

        A search that is not thorough tries only those that are on a plateau.
        """
        self.found = self.found or [best]
        axes = [axis for axis in self.axes if not axis.periodic]
        for axis in axes[:]:
            if 1 < len(axis.places) <= _MOST_SINGLY:
                axes += [
                    axis._replace(places=axis.places[[at]], trials=axis.trials[:, [at]])
                    for at in range(len(axis.places))
                ]
        for _ in range(_ROUNDS):
            before = self.found[0].loss
            if self.thorough:
                self._follow(self._exchanges(self.found[0].position))
                for period in (axis for axis in self.axes if axis.periodic):
                    if len(self.axes) > 1:
                        self._follow(self._other_periods(period, self.found[0].position))
                    self._follow(self._harmonics(period, self.found[0].position))
            for axis in axes:
                position, has_others = self.found[0].position, len(axes) > 1 or len(self.axes) > 1
                if has_others if self.thorough else self._is_on_plateau(axis, position):
                    self._follow(self._alternatives(axis, position))
            if before - self.found[0].loss < _WORTH * self.objective.thinning:
                break
        return self.found

    def _exchanges(self, position: np.ndarray) -> list[Point]:
        """Trials in which two terms of a sum trade their lengthscales and scales, and so their roles."""
        terms = [(axis.places, axis.amplitude) for axis in self.axes if len(axis.amplitude)]
        trials = []
        for one, other in combinations(map(np.concatenate, terms), 2):
            if len(one) == len(other) and one[-1] != other[-1]:
                exchanged = self._with(position, (one, position[other]), (other, position[one]))
                trials.append(self.objective.screen(exchanged))
        return sorted(trials, key=lambda point: point.loss)[:_DESCENTS]

    def _harmonics(self, axis: Axis, position: np.ndarray) -> list[Point]:
        """The best multiples and fractions of a period, beside the others' best values."""
        part = self.coordinates.part_at(axis.places[0])
        assert isinstance(part, LogCoordinate)
        period = part.value_at(part.shaped(position[axis.places]))
        # The lengthscale of GPyTorch's periodic kernel is a square, and a share of the period.
        trials = [
            self._with(
                position,
                (axis.places, part.position_of(period * multiple)),
                (axis.detail, position[axis.detail] - 2 * math.log(multiple)),
            )
            for multiple in _HARMONICS
        ]
        # Shorter periods are aliases, where the times are evenly spaced.
        trials = [trial for trial in trials if (trial[axis.places] > axis.trials[0] - 1).all()]
        fresh = [trial for trial in trials if np.abs(trial - position)[axis.places].max() > 1]
        return sorted(map(self.objective.screen, fresh), key=lambda point: point.loss)[:_DESCENTS]

    def _other_periods(self, axis: Axis, position: np.ndarray) -> list[Point]:
        """The best of a period's trials, beside the values that suit the other terms without it.

        Under a wrong period a term vanishes, or it stands in for a range that the others then neglect.
        """
        if len(axis.amplitude):
            alone = self._with(position, (axis.amplitude, -_ABSENT))
            position = self._optimum(alone).position
        plain = self._with(
            position, (axis.detail, axis.plain), (axis.amplitude, self._revived(axis, position)[0])
        )
        return local_minima(self._along(axis, plain))[:_DESCENTS]

    def _revived(self, axis: Axis, position: np.ndarray) -> tuple[float, ...]:
        """Scales at which to try a term of a sum. One that has vanished would tell nothing."""
        others = [place for other in self.axes for place in other.amplitude if place not in axis.amplitude]
        top = position[others].max() if others else 0.0
        noise = position[self.objective.problem.noise].max(initial=top - 6) - 1
        return (top - 1, noise) if noise < top - 3 else (top - 1,)

    def _alternatives(self, axis: Axis, position: np.ndarray) -> list[Point]:
        """The best trials of one lengthscale, but for the valley that it is in."""
        starts, signal = [position], self.objective.problem.signal
        if len(axis.amplitude):
            starts = [
                self._with(position, (axis.amplitude, scale)) for scale in self._revived(axis, position)
            ]
        elif (position[signal] < -_FAR).any():
            starts = [self._with(position, (signal, 0.0))]
        rows = zip(*(self._along(axis, start) for start in starts), strict=True)
        lowest = local_minima([min(row, key=lambda point: point.loss) for row in rows])
        lost = self._is_on_plateau(axis, position)
        fresh = [
            trial for trial in lowest if lost or np.abs(trial.position - position)[axis.places].max() > 1
        ]
        return fresh[:_DESCENTS]
