"""Fields as sums of smooth modes, whose coefficients have independent priors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..kernels.smooth_fields import SmoothFields
from ..solvers.neighbours.ordering import scattered

# A field has a bump for each so many terms of the likelihood.
_TERMS_PER_BUMP = 80
_FEWEST_BUMPS = 6
_MOST_BUMPS = 100
# The weights of two bumps are correlated over this share of the median distance between centres.
_RANGE = 0.5


class Varying(NamedTuple):
    """Fields, the kernel whose spaces they are on, and the training points as they get them."""

    fields: SmoothFields
    kernel: Kernel
    x: Tensor


class Field(NamedTuple):
    """One field as a linear function of its coefficients."""

    fields: SmoothFields
    column: int
    #: Where its coefficients are among all: those of the modes, and then those of the covariates.
    places: slice
    #: From them to its weights, and to its values at the rows in use.
    weights: Tensor
    design: Tensor

    @property
    def name(self) -> str:
        return self.fields.names[self.column]

    @property
    def is_noise(self) -> bool:
        return self.name == "noise"

    @property
    def smooth_places(self) -> slice:
        return slice(self.places.start, self.places.start + len(self.fields.centres) - 1)


def _modes(bumps: Tensor, distances: Tensor) -> Tensor:
    """Weights in columns, whose sum under standard normal coefficients is a field of about unit variance.

    Its mean over the data is zero, since a constant belongs to the stationary parameter.
    """
    if len(distances) == 1:
        return distances[:, :0]
    values, vectors = torch.linalg.eigh((distances / (-_RANGE * distances[distances > 0].median())).exp())
    # On some metrics this correlation is indefinite, and its positive part serves.
    roots = vectors * values.clamp_min(0).sqrt()
    directions, lengths, _ = torch.linalg.svd(roots - (bumps @ roots).mean(0))
    modes = (directions * lengths)[:, :-1]
    return modes / (bumps @ modes).square().sum(-1).mean().sqrt()


class FieldModes:
    """The fields of a model as functions of some numbers. Making it places their bumps.

    Where readings are large, so are their errors. So the deviation and the noise have a part in common,
    beside one each.

    :param owners: The training point of each row in use.
    :param terms: How many terms the likelihood has.
    :param start: How many other numbers come first.
    """

    def __init__(self, varying: Sequence[Varying], owners: Tensor, terms: int, start: int) -> None:
        self.fields: list[Field] = []
        self._start = size = start
        for fields, kernel, x in varying:
            count = min(max(terms // _TERMS_PER_BUMP, _FEWEST_BUMPS), _MOST_BUMPS)
            fields.place(x[scattered(len(x), x.device)], kernel, count)
            basis, count = fields.basis(x[owners].double()), len(fields.centres)
            slopes = basis.new_ones(basis.shape[-1] - count).diag()
            weights = torch.block_diag(_modes(basis[:, :count], fields.centre_distances()), slopes)
            for column in range(len(fields.names)):
                places = slice(size, size := size + weights.shape[-1])
                self.fields.append(Field(fields, column, places, weights, basis @ weights))
        groups = [
            part
            for field in self.fields
            for part in (field.smooth_places, slice(field.smooth_places.stop, field.places.stop))
        ]
        #: From the numbers to the other parameters' and each field's coefficients.
        self.mixing = np.eye(size)
        named = {field.name: field for field in reversed(self.fields)}
        deviation, noise = named.get("deviation"), named.get("noise")
        if deviation and noise and torch.equal(deviation.fields.centres, noise.fields.centres):
            # The noise is a variance.
            common = self.mixing[:, deviation.smooth_places] + 2 * self.mixing[:, noise.smooth_places]
            self.mixing = np.column_stack((self.mixing, common))
        self.size = self.mixing.shape[-1]
        #: The places of the numbers that share a prior.
        self.groups = [part for part in (*groups, slice(size, self.size)) if part.stop > part.start]

    def write(self, numbers: np.ndarray) -> None:
        """Set the fields' weights."""
        coefficients = self.fields[0].weights.new_tensor(self.mixing @ numbers)
        for field in self.fields:
            field.fields.weights[:, field.column] = field.weights @ coefficients[field.places]

    def largest_change(self, step: np.ndarray) -> float:
        """The most that a step in the numbers changes one of the others, or a field at a row."""
        coefficients = self.fields[0].weights.new_tensor(self.mixing @ step)
        changes = [field.design @ coefficients[field.places] for field in self.fields]
        return torch.cat((coefficients[: self._start], *changes)).abs().max().item()
