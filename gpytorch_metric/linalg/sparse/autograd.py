"""A sparse factor whose results are tensors, with first derivatives in the matrix's entries."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...compute.progress import progress_bar
from ...compute.sizes import spans
from ...compute.stamp import Stamp
from ..host_autograd import from_host, host_array
from .factor import COMPLEX_STEP, SparseFactor
from .pattern import SparsePattern
from .updates import UpdatedFactor

# A solution is refined until the bound on its relative error is below this.
_REFINED = 1e-8


def entries(rows: np.ndarray, columns: np.ndarray, values: Tensor) -> list[Tensor]:
    """A matrix's entries as a ``Stamp`` takes them."""
    return [*(torch.as_tensor(side, device=values.device) for side in (rows, columns)), values]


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
        factor: SparseFactor | UpdatedFactor | None = None,
    ) -> None:
        self.rows, self.columns, self.values = rows, columns, values
        self.factor = factor or SparseFactor(self._matrix(pattern.size), pattern)

    def _matrix(self, size: int) -> sparse.coo_array:
        return sparse.coo_array((host_array(self.values), (self.rows, self.columns)), (size, size))

    @property
    def is_updated(self) -> bool:
        """Whether the factor is an earlier one with updates."""
        return isinstance(self.factor, UpdatedFactor)

    def detached(self) -> FactoredMatrix:
        return FactoredMatrix(self.rows, self.columns, self.values.detach(), self.factor.pattern, self.factor)

    def stamp(self) -> Stamp:
        """What the factor was made from; compare it with ``entries`` of another matrix."""
        return Stamp(entries(self.rows, self.columns, self.values), copy=False)

    def sample(self, white: Tensor) -> Tensor:
        """Draws with the inverse as their covariance, from standard normal ones ``(N, ...)``."""

        def refuse(gradient: np.ndarray) -> list[np.ndarray]:
            raise NotImplementedError(
                "Samples at this many nodes are not differentiable in the hyperparameters. Sample at fewer."
            )

        return from_host(self.factor.sample(host_array(white)), refuse, self.values)

    def log_determinant(self) -> Tensor:
        factor, rows, columns = self.factor, self.rows, self.columns
        return from_host(
            factor.log_determinant,
            lambda weight: [weight * factor.selected_inverse(rows, columns)],
            self.values,
        )

    def solve(self, rhs: Tensor, times: Callable[[Tensor], Tensor]) -> Tensor:
        """``matrix^-1 rhs``, for ``rhs`` of shape ``(N, k)``.

        :param times: Multiplies by the matrix without the rounding of its entries, to refine the solution.
        """
        factor, rows, columns = self.factor, self.rows, self.columns
        solution, error = factor.solve(host_array(rhs)), factor.rounding
        while error > _REFINED:
            with torch.no_grad():
                solution += factor.solve(host_array(rhs - times(rhs.new_tensor(solution))))
            error *= factor.rounding

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            adjoint = factor.solve(gradient)
            return [-_products(adjoint, solution, rows, columns), adjoint]

        return from_host(solution, pullback, self.values, rhs)

    def inverse_block(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """The inverse at all pairs of distinct ``rows`` and distinct ``columns``."""
        if len(rows) < len(columns):
            return self.inverse_block(columns, rows).mT
        factor, size = self.factor, self.factor.pattern.size
        parts = factor.pattern.column_spans(len(columns))
        if np.array_equal(rows, columns):
            block = factor.inverse_among(rows)
        else:
            block = np.empty((len(rows), len(columns)))
            with progress_bar("Solving", len(parts)) as bar:
                for part in parts:
                    block[:, part] = factor.inverse_block(rows, columns[part])
                    bar.update()

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            entries = np.zeros(len(self.rows))
            for part in parts:
                spread = np.zeros((size, part.stop - part.start))
                spread[rows] = gradient[:, part]
                whole = factor.inverse_block(np.arange(size), columns[part])
                entries -= _products(factor.solve(spread), whole, self.rows, self.columns)
            return [entries]

        return from_host(block, pullback, self.values)

    def selected_inverse(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """The inverse at matching ``rows`` and ``columns``, which must lie within the pattern."""
        pattern = self.factor.pattern

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            # The inverse of `P + i step G` has the imaginary part `-step P^-1 G P^-1`.
            matrix = self._matrix(pattern.size)
            direction = sparse.coo_array((gradient / 2, (rows, columns)), matrix.shape)
            step = COMPLEX_STEP * matrix.diagonal().min() / (abs(gradient).max(initial=0) or 1)
            moved = SparseFactor(matrix + 1j * step * (direction + direction.T), pattern)
            return [moved.selected_inverse(self.rows, self.columns).imag / step]

        return from_host(self.factor.selected_inverse(rows, columns), pullback, self.values)


def _products(left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """``left @ right.T`` at matching rows and columns."""
    parts = spans(0, len(rows), 2**20 // left.shape[1])
    return np.concatenate([np.einsum("ij,ij->i", left[rows[part]], right[columns[part]]) for part in parts])
