"""The trial values of each lengthscale and period, from the scales of the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .coordinates import Coordinates
from .starting_values import Guess

# Trial lengthscales are about this factor apart.
_TRIAL_RATIO = 3.0
# They reach this factor past the distances on either side.
_OVERHANG = 1.5
# Beside another lengthscale, one that correlates all points or none can still be the best.
_OVERHANG_AMONG_SEVERAL = 4.0
_MOST_TRIALS = 24
# A period's optimum is narrow, so its trials are even in frequency: this many for each cycle in the data.
_TRIALS_PER_CYCLE = 3
_MOST_PERIODS = 300
# Beside the peaks of a periodogram, only this many of the longest periods need such trials.
_LONG_PERIODS = 30
# Periods are tried under this lengthscale of a periodic kernel, which is GPyTorch's default.
_PLAIN_DETAIL = math.log(2)


class Axis(NamedTuple):
    """Lengthscales that are tried together."""

    places: np.ndarray
    #: Their positions in each trial, ``(trials, places)``.
    trials: np.ndarray
    #: The places of the scale of their term, in a sum.
    amplitude: np.ndarray
    periodic: bool
    #: For a period, the places of its kernel's lengthscale, which says how much detail a cycle has.
    detail: np.ndarray
    #: Their positions for a cycle with little detail.
    plain: np.ndarray

    def at(self, share: float) -> np.ndarray:
        """The positions at a share of the way from the first trial to the last."""
        return self.trials[0] + share * (self.trials[-1] - self.trials[0])


def _axis(guess: Guess, coordinates: Coordinates, overhang: float) -> Axis | None:
    part, periodic = coordinates.scale_of(guess.parameter), guess.name == "raw_period_length"
    if part is None or guess.span is None or (periodic and not guess.open_period):
        return None
    shortest, longest = guess.span
    if periodic:
        most = _MOST_PERIODS if guess.candidates is None else _LONG_PERIODS
        periods = [(longest * _TRIALS_PER_CYCLE / (2 + at)).maximum(shortest) for at in range(most)]
        periods += [] if guess.candidates is None else list(guess.candidates)
        trials = np.unique(np.nan_to_num([part.position_of(period) for period in periods]), axis=0)
    else:
        ends = shortest / overhang, longest * overhang
        low, high = (np.nan_to_num(part.position_of(end)) for end in ends)
        count = min(math.ceil((high - low).max() / math.log(_TRIAL_RATIO)) + 1, _MOST_TRIALS)
        trials = np.linspace(low, high, count)
    amplitude = coordinates.places_of([] if guess.amplitude is None else [guess.amplitude])
    has_detail = periodic and guess.module.has_lengthscale
    if (detail := coordinates.scale_of(guess.module.raw_lengthscale) if has_detail else None) is None:
        return Axis(part.places, trials, amplitude, periodic, np.empty(0, int), np.empty(0))
    plain = detail.position_of(detail.origin.new_tensor(_PLAIN_DETAIL))
    return Axis(part.places, trials, amplitude, periodic, detail.places, plain)


def axes_of(guesses: Sequence[Guess], coordinates: Coordinates) -> list[Axis]:
    """The lengthscales and periods that are searched."""
    several = sum(guess.span is not None for guess in guesses) > 1
    overhang = _OVERHANG_AMONG_SEVERAL if several else _OVERHANG
    return [axis for guess in guesses if (axis := _axis(guess, coordinates, overhang))]
