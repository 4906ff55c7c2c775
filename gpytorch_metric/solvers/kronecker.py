"""The exact solver for several tasks at the same points, by two sets of eigenvectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from torch import Tensor

from ..inference.covariances import NoisyGram
from ..inference.protocols import Cache
from ..linalg.kronecker import KroneckerGram, KroneckerRoot
from .base import Whitened
from .dense.posterior import DenseCache
from .dense.solver import DenseSolver

# With up to this many tasks, a Cholesky factor takes new points faster than the eigenvectors are found again.
_STREAMED_TASKS = 6


def _is_streaming(matrix: NoisyGram, previous: Cache | None) -> bool:
    """Whether the model has grown under these hyperparameters, and so is likely to go on."""
    if not (isinstance(previous, DenseCache) and previous.solution.is_under(matrix.covariance)):
        return False
    factor = previous.solution.factor
    if isinstance(factor, KroneckerRoot):
        return factor.size < matrix.size and len(factor.task_values) <= _STREAMED_TASKS
    return factor.size <= matrix.size


class KroneckerSolver(DenseSolver):
    """Its root solves as a Cholesky factor does, so it shares the dense posterior."""

    name = "kronecker"

    @classmethod
    def of(cls, matrix: NoisyGram, previous: Cache | None, for_density: bool) -> Self | None:
        factors = matrix.covariance.kronecker(matrix)
        return None if factors is None or _is_streaming(matrix, previous) else cls(matrix, previous, factors)

    def __init__(
        self, matrix: NoisyGram, previous: Cache | None, factors: Callable[[], KroneckerGram]
    ) -> None:
        super().__init__(matrix, previous)
        self._factors, self.structured_root = factors, _root

    def whiten(self, columns: Tensor, restricted: bool = False) -> Whitened:
        if restricted:
            return super().whiten(columns, restricted)
        gram = self._factors()
        root = KroneckerRoot(gram)
        whitened = root.solve(columns)

        def link(coefficients: Tensor, scale: float) -> Tensor:
            return gram.log_density(columns @ coefficients / scale**0.5, root)

        return Whitened(whitened.mT @ whitened, root.log_determinant(), link)

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        plain = features is None and residual.dim() == 1
        return self._factors().log_density(residual) if plain else super().log_density(residual, features)


def _root(matrix: NoisyGram) -> KroneckerRoot | None:
    factors = matrix.covariance.kronecker(matrix)
    return None if factors is None else KroneckerRoot(factors())
