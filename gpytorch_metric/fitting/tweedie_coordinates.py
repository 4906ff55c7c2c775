"""Coordinates for a Tweedie likelihood that do not depend on the amounts' units.

The dispersion has the units of an amount to the power ``2 - p``. So unless amounts are near one, a step in
``p`` alone changes the variance by a large factor, and the optimum lies on a narrow ridge.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from torch import Tensor

from ..models.amounts import LogTweedie
from ..models.latent import LatentGP
from .coordinates import Coordinates
from .starting_values import Guess


def learns_power(likelihood: object) -> bool:
    """Whether it is a Tweedie whose dispersion and power both move, and without priors."""
    return (
        isinstance(likelihood, LogTweedie)
        and all(parameter.requires_grad for parameter in likelihood.parameters())
        and not list(likelihood.named_priors())
    )


class TweedieCoordinates(Coordinates):
    """A step in the power takes the dispersion along, so that a typical amount keeps its variance."""

    def __init__(
        self,
        model: LatentGP,
        guesses: Sequence[Guess],
        units: Mapping[int, Tensor],
        left_out: Iterable[Tensor] = (),
    ) -> None:
        super().__init__(model, guesses, units, left_out)
        likelihood, y = model.likelihood, model.train_targets.double()
        self._dispersion, self._power = self.places_of((likelihood.raw_dispersion, likelihood.raw_power))
        #: How far the logarithm of the dispersion falls as the power grows by its value at position zero.
        self._rate = (y[y > 0].log().mean().nan_to_num() * self.part_at(self._power).origin).item()

    def move_to(self, position: np.ndarray) -> None:
        position = position.copy()
        position[self._dispersion] -= self._rate * np.expm1(position[self._power])
        super().move_to(position)

    def jacobian(self) -> np.ndarray:
        slopes = np.eye(self.size)
        slopes[self._dispersion, self._power] = -self._rate * np.exp(self._position[self._power])
        return slopes

    def gradient(self, value: Tensor, keep_graph: bool = False) -> np.ndarray:
        return super().gradient(value, keep_graph) @ self.jacobian()
