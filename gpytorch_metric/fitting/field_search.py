"""Fisher scoring for the weights of fields, together with a model's other hyperparameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from ..compute.stamp import Stamp
from ..inference.covariances import Covariance
from ..solvers.neighbours.blocks import Level, grouped_terms, term_count
from ..solvers.neighbours.ordering import max_min_order
from ..solvers.neighbours.pool import Pool
from .field_modes import Field, FieldModes, Varying
from .information import Direction, Terms
from .objectives import Problem
from .shrinkage import Posterior, Shrinkage

_NEIGHBOURS = 16
# The fields are learned from at most this many terms of the likelihood.
_MOST_TERMS = 24_000
# The deviation of a field before any is learned, in logarithms.
_FIRST_STRENGTH = 0.5
# The other hyperparameters get a prior of this deviation about their stationary values, in logarithms.
_LEASH = 2.0
# The step of differences, in logarithms.
_DIFFERENCE = 1e-4
# The most that one step changes the logarithm of a field or of a scale.
_LONGEST_STEP = 4.0
# A step that gains fewer nats than this is the last. Predictions change by far less than the fields do.
_TOLERANCE = 4.0
# On large data, so is one that gains fewer than this for each term.
_TOLERANCE_PER_TERM = 1e-3
_MOST_HALVINGS = 5
# Heavy tails weigh the likelihood down by at most this. Beyond it, they are the variation that is sought.
_MOST_TEMPERATURE = 3.0


class Readings(NamedTuple):
    """Gaussian readings of a model's latent functions, which share a covariance. They follow its values."""

    covariance: Callable[[], Covariance]
    #: What that is a function of, and the training point that each row belongs to.
    sites: Tensor
    owners: Tensor
    #: For each function, the noise variances.
    noises: Callable[[], Sequence[Tensor]]
    #: For each function, the features of its mean and then its residuals.
    columns: Callable[[], Sequence[Tensor]]


class _State(NamedTuple):
    """The likelihood at some numbers, with what its derivatives need."""

    numbers: np.ndarray
    log_prior: float
    covariance: Covariance
    points: Tensor
    noises: list[Tensor]
    terms: list[Terms]

    def temperature(self) -> float:
        """How many times as much the scores of variances scatter as they would under normal errors."""
        # Functions whose errors go together, as the coordinates of a rotation do, raise it too.
        squares = torch.stack([terms.errors for terms in self.terms]).square().sum(0)
        scatter = (squares / squares.mean() - 1).square().mean().nan_to_num().item() * len(self.terms) / 2
        return min(max(scatter, 1), _MOST_TEMPERATURE)


def _blocks(readings: Readings) -> tuple[list[Level], Tensor]:
    """Blocks of neighbours under the present covariance, numbered among the rows in use; and those rows."""
    covariance = readings.covariance()
    points = covariance.prepare(readings.sites)
    pool = Pool.indexed(covariance, points, lambda: readings.noises()[0], closest=True)
    levels = grouped_terms(pool, max_min_order(pool, _MOST_TERMS)[0], _NEIGHBOURS, _MOST_TERMS)
    rows = torch.cat([level.rows.flatten() for level in levels]).unique()
    return [level._replace(rows=torch.searchsorted(rows, level.rows)) for level in levels], rows


class FieldSearch:
    """Its numbers are a move of the problem's coordinates from their start, and then the fields' modes.

    Making one places the bumps.
    """

    def __init__(self, varying: Sequence[Varying], readings: Readings, problem: Problem) -> None:
        self._readings, self._problem, self._coordinates = readings, problem, problem.coordinates
        self._levels, self._rows = _blocks(readings)
        self._sites, size = readings.sites[self._rows], self._coordinates.size
        self.modes = FieldModes(varying, readings.owners[self._rows], term_count(self._levels), size)
        precisions = np.full(self.modes.size, _FIRST_STRENGTH**-2)
        precisions[:size] = _LEASH**-2
        self._shrinkage = Shrinkage(self.modes.groups, precisions)
        self._effects = list(map(self._effect_of_constant, self.modes.fields))
        self.steps = 0
        #: How many of the fields' numbers the data has determined.
        self.freedom = 0.0

    def _effect_of_constant(self, field: Field) -> Tensor:
        """The logarithms of a unit field's factors: on each row's noise, or on each prepared column."""

        def observed() -> Tensor:
            if field.is_noise:
                return self._noises()[0]
            return self._readings.covariance().prepare(self._sites).abs().sum(0)

        before, weights = observed(), field.fields.weights
        weights[: len(field.fields.centres), field.column] = 1
        after = observed()
        weights.zero_()
        return (after / before).where(before > 0, 1).log()

    def _position(self, numbers: np.ndarray) -> np.ndarray:
        return self._coordinates.clip(self._coordinates.start + numbers[: self._coordinates.size])

    def _set(self, numbers: np.ndarray) -> None:
        self._coordinates.move_to(self._position(numbers))
        self.modes.write(numbers)

    def _noises(self) -> list[Tensor]:
        return [noise[self._rows] for noise in self._readings.noises()]

    def _at(self, numbers: np.ndarray) -> _State:
        self._set(numbers)
        covariance, noises = self._readings.covariance(), self._noises()
        points, sides = covariance.prepare(self._sites), zip(noises, self._readings.columns(), strict=True)
        terms = [
            Terms(self._levels, covariance, points, noise, columns[self._rows]) for noise, columns in sides
        ]
        self._problem.effort.bar.update()
        return _State(numbers, self._problem.log_prior_value(), covariance, points, noises, terms)

    def _derivatives(self, state: _State) -> tuple[np.ndarray, np.ndarray]:
        """The score of the likelihood and of the user's priors, and the information of the first."""
        coordinates, position = self._coordinates, self._position(state.numbers)
        each: list[list[Direction]] = [[] for _ in state.terms]
        prior_slopes, stamp = np.zeros(self.modes.size), Stamp(state.covariance.parameters)
        self._set(state.numbers)
        for place in range(coordinates.size):
            step = _DIFFERENCE if position[place] + _DIFFERENCE < coordinates.upper[place] else -_DIFFERENCE
            coordinates.move_to(position + step * (np.arange(coordinates.size) == place))
            covariance, rate = self._readings.covariance(), 0.5 / step
            moved = None if stamp.holds(covariance.parameters) else covariance
            noises = self._noises() if moved is None else state.noises
            for directions, noise, before in zip(each, noises, state.noises, strict=True):
                directions.append(Direction(moved, state.points, rate, (noise - before) * rate, None))
            prior_slopes[place] = (self._problem.log_prior_value() - state.log_prior) / step
        for field, effect in zip(self.modes.fields, self._effects, strict=True):
            for directions, noise in zip(each, state.noises, strict=True):
                if field.is_noise:
                    directions.append(Direction(None, state.points, 0.0, noise * effect / 2, field.design))
                else:
                    shifted = state.points * (effect * _DIFFERENCE).exp()
                    directions.append(
                        Direction(state.covariance, shifted, 1 / _DIFFERENCE, None, field.design)
                    )
        found = map(Terms.score_and_information, state.terms, each)
        score, information = (torch.stack(parts).sum(0).cpu().numpy() for parts in zip(*found, strict=True))
        mixing = self.modes.mixing
        return mixing.T @ score + prior_slopes, mixing.T @ information @ mixing

    def _loss(self, state: _State, temperature: float) -> float:
        """In nats of the plain likelihood."""
        log_likelihood = sum(terms.log_likelihood for terms in state.terms)
        return temperature * self._shrinkage.penalty(state.numbers) - log_likelihood - state.log_prior

    def _better(self, state: _State, step: np.ndarray, temperature: float) -> _State:
        """The state after as much of a step as lowers the loss."""
        step = step * min(_LONGEST_STEP / max(self.modes.largest_change(step), 1e-300), 1)
        for halvings in range(_MOST_HALVINGS):
            try:
                trial = self._at(state.numbers + step / 2**halvings)
            except (NotPSDError, NanError):
                continue
            if self._loss(trial, temperature) < self._loss(state, temperature):
                return trial
        return state

    def _lacks_evidence(self, pull: np.ndarray, information: np.ndarray) -> bool:
        trial = Shrinkage(self._shrinkage.groups, self._shrinkage.precisions)
        return not trial.pruned(pull, information, trial.learn(pull, information, 2)).groups

    def run(self) -> bool:
        """Leave the model at the optimum, and say whether any field varies there.

        :raises FactorizationError: If the blocks are singular where a descent starts.
        """
        state = self._at(np.zeros(self.modes.size))
        tolerance = max(_TOLERANCE, _TOLERANCE_PER_TERM * term_count(self._levels))
        while self._shrinkage.groups and self.steps < self._problem.effort.max_steps:
            self.steps += 1
            (score, information), temperature = self._derivatives(state), state.temperature()
            pull = score + information @ state.numbers
            if self.steps == 1 and self._lacks_evidence(pull, information):
                return False
            pull, information = pull / temperature, information / temperature
            posterior = self._shrinkage.learn(pull, information, 2)
            before, state = state, self._better(state, posterior.mean - state.numbers, temperature)
            self.freedom = sum(map(posterior.determined, self._shrinkage.groups))
            if self._loss(before, temperature) - self._loss(state, temperature) > tolerance:
                continue
            kept = self._shrinkage.pruned(pull, information, posterior)
            if kept.groups == self._shrinkage.groups:
                break
            self._shrinkage, state = kept, self._at(Posterior(pull, information, kept.precisions).mean)
        self._set(state.numbers)
        return bool(self._shrinkage.groups and self.steps)
