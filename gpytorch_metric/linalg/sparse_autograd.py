"""A sparse factor whose results are tensors, with first derivatives in the matrix's entries."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.autograd.function import once_differentiable

from .sparse_factor import SparseFactor
from .sparse_pattern import SparsePattern

#: From the gradient of a result to those of its sources, on the host.
Pullback = Callable[[np.ndarray], Sequence[np.ndarray]]

# The imaginary step of a derivative, relative to the matrix: its square is far below rounding.
_COMPLEX_STEP = 1e-30


class _FromHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: np.ndarray, pullback: Pullback, *sources: Tensor) -> Tensor:
        ctx.pullback = pullback
        return torch.tensor(result, dtype=sources[0].dtype, device=sources[0].device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient.new_tensor(own) for own in ctx.pullback(_on_host(gradient)))


def from_host(result: np.ndarray | float, pullback: Pullback, *sources: Tensor) -> Tensor:
    """``result`` as a tensor like the first source, differentiable once in all of them."""
    return _FromHost.apply(result, pullback, *sources)


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class FactoredMatrix:
    """The positive definite matrix with ``values`` at ``rows`` and ``columns``. Repeats add up.

    Both triangles are given. The work is done on the host in float64, whatever the tensors' device.

    :param pattern: The analysis of these entries, or of more.
    :param factor: The factor of these very values, if it is known.
    """

    def __init__(
        self,
        rows: np.ndarray,
        columns: np.ndarray,
        values: Tensor,
        pattern: SparsePattern,
        factor: SparseFactor | None = None,
    ) -> None:
        self.rows, self.columns, self.values = rows, columns, values
        self.factor = factor or SparseFactor(self._matrix(pattern.size), pattern)

    def _matrix(self, size: int) -> sparse.coo_array:
        return sparse.coo_array((_on_host(self.values), (self.rows, self.columns)), (size, size))

    def log_determinant(self) -> Tensor:
        factor, rows, columns = self.factor, self.rows, self.columns
        return from_host(
            factor.log_determinant,
            lambda weight: [weight * factor.selected_inverse(rows, columns)],
            self.values,
        )

    def solve(self, rhs: Tensor) -> Tensor:
        """``matrix^-1 rhs``, for ``rhs`` of shape ``(N, k)``."""
        factor, rows, columns = self.factor, self.rows, self.columns
        solution = factor.solve(_on_host(rhs))

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            adjoint, entries = factor.solve(gradient), np.zeros(len(rows))
            for left, right in zip(adjoint.T, solution.T, strict=True):
                entries -= left[rows] * right[columns]
            return [entries, adjoint]

        return from_host(solution, pullback, self.values, rhs)

    def selected_inverse(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """The inverse at matching ``rows`` and ``columns``, which must lie within the pattern."""
        pattern = self.factor.pattern

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            # The inverse of `P + i step G` has the imaginary part `-step P^-1 G P^-1`.
            matrix = self._matrix(pattern.size)
            direction = sparse.coo_array((gradient / 2, (rows, columns)), matrix.shape)
            step = _COMPLEX_STEP * matrix.diagonal().min() / (abs(gradient).max(initial=0) or 1)
            moved = SparseFactor(matrix + 1j * step * (direction + direction.T), pattern)
            return [moved.selected_inverse(self.rows, self.columns).imag / step]

        return from_host(self.factor.selected_inverse(rows, columns), pullback, self.values)
