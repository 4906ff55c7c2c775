"""A sparse factor of ``M``, made to serve for ``M + sum a a' / noise`` by a few dense vectors.

Each observation takes the square of one vector off the inverse: its covariance with all nodes, over its own
deviation. Every solve then reads those vectors, so after a while a new factor is cheaper.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...compute.sizes import spans
from .factor import SparseFactor

# The vectors may hold this many times the numbers of the factor.
_MEMORY_RATIO = 3
# So many vectors are always allowed.
_FEW_VECTORS = 64
# Vectors are kept in panels of this many, which later factors share.
_PANEL = 16
# An observation that divides a variance by more would leave it fewer than eight digits.
_LARGEST_GAIN = 1e8


class _Observation(NamedTuple):
    nodes: np.ndarray
    weights: np.ndarray
    noise: float
    #: Its variance given all earlier ones, with the noise.
    variance: float


class UpdatedFactor:
    """It offers what a ``SparseFactor`` does, and is immutable too."""

    def __init__(
        self, base: SparseFactor, panels: tuple[np.ndarray, ...] = (), added: tuple[_Observation, ...] = ()
    ) -> None:
        self.base, self.pattern, self._panels, self._added = base, base.pattern, panels, added

    @staticmethod
    def of(
        factor: SparseFactor | UpdatedFactor, nodes: np.ndarray, weights: np.ndarray, noise: np.ndarray
    ) -> UpdatedFactor | None:
        """The factor with observations of sums of ``nodes`` ``(k, S)``, unless a new one is called for."""
        updated = factor if isinstance(factor, UpdatedFactor) else UpdatedFactor(factor)
        size, count = factor.pattern.size, len(nodes)
        if len(updated._added) + count > max(_FEW_VECTORS, _MEMORY_RATIO * factor.pattern.entries / size):
            return None
        sums = np.zeros((size, count))
        np.add.at(sums, (nodes, np.arange(count)[:, None]), weights)
        for covariance, *row in zip(updated.base.solve(sums).T, nodes, weights, noise, strict=True):
            updated = updated._with(covariance, *row)
        return updated if updated._largest_gain < _LARGEST_GAIN else None

    def _with(
        self, covariance: np.ndarray, nodes: np.ndarray, weights: np.ndarray, noise: float
    ) -> UpdatedFactor:
        for panel in self._panels:
            covariance = covariance - panel[:, nodes] @ weights @ panel
        variance = max(covariance[nodes] @ weights, 0) + noise
        panels, last = self._panels, covariance[None] / math.sqrt(variance)
        if panels and len(panels[-1]) < _PANEL:
            panels, last = panels[:-1], np.concatenate((panels[-1], last))
        observation = _Observation(nodes, weights, noise, variance)
        return UpdatedFactor(self.base, (*panels, last), (*self._added, observation))

    @property
    def _largest_gain(self) -> float:
        return max(row.variance / row.noise for row in self._added)

    @property
    def rounding(self) -> float:
        return max(self.base.rounding, 100 * np.finfo(float).eps * self._largest_gain)

    @property
    def log_determinant(self) -> float:
        return self.base.log_determinant + sum(math.log(row.variance / row.noise) for row in self._added)

    def _at(self, nodes: np.ndarray) -> np.ndarray:
        return np.concatenate([panel[:, nodes] for panel in self._panels])

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        solution = self.base.solve(rhs)
        for panel in self._panels:
            solution -= panel.T @ (panel @ rhs)
        return solution

    def sample(self, white: np.ndarray) -> np.ndarray:
        """By the square root of each update, which needs no further random numbers."""
        draws = self.base.sample(white).reshape(len(white), -1)
        vectors = (vector for panel in self._panels for vector in panel)
        for vector, (nodes, weights, noise, variance) in zip(vectors, self._added, strict=True):
            draws -= np.outer(vector, weights @ draws[nodes] / (math.sqrt(variance) + math.sqrt(noise)))
        return draws.reshape(white.shape)

    def inverse_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.base.inverse_block(rows, columns) - self._at(rows).T @ self._at(columns)

    def inverse_among(self, nodes: np.ndarray) -> np.ndarray:
        vectors = self._at(nodes)
        return self.base.inverse_among(nodes) - vectors.T @ vectors

    def selected_inverse(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        found = self.base.selected_inverse(rows, columns)
        for part in spans(0, len(rows), 2**16):
            for panel in self._panels:
                found[part] -= np.einsum("ij,ij->j", panel[:, rows[part]], panel[:, columns[part]])
        return found
