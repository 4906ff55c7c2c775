"""Sparse autoregressions ``x = W x + e``, and their posterior under independent noise, on the host.

Each unknown depends on a few earlier ones, so ``I - W`` is a sparse triangular root of the precision. The
posterior's own factor would fill in, so it is solved by conjugate gradients.
"""

import numpy as np
from scipy import sparse

from .cholesky import FactorizationError

_MOST_ITERATIONS = 2000
# Below this share of its first value, the error's energy is rounding.
_ROUNDING = 1e-26


def _depths(weights: sparse.csr_array) -> np.ndarray:
    """The longest chain of dependencies that ends at each unknown."""
    depths, start = np.ones(weights.shape[0], np.int32), 0
    while start < len(depths):
        stop = min(start + start // 32 + 32, len(depths))
        ends = weights.indptr[start : stop + 1]
        earlier, filled = weights.indices[ends[0] : ends[-1]], np.flatnonzero(np.diff(ends))
        rows, firsts = start + filled, ends[filled] - ends[0]
        while not np.array_equal(new := np.maximum.reduceat(depths[earlier], firsts) + 1, depths[rows]):
            depths[rows] = new
        start = stop
    return depths


def weight_matrix(columns: np.ndarray, weights: np.ndarray, width: int) -> sparse.csr_array:
    """Rows of ``weights`` at ``columns``, both ``(n, m)``. Negative columns are filling."""
    used = columns >= 0
    starts = np.append(0, used.sum(1).cumsum()).astype(np.int32)
    return sparse.csr_array((weights[used], columns[used].astype(np.int32), starts), (len(columns), width))


class Autoregression:
    """The prior in which each unknown is a weighted sum of earlier ones, plus an innovation.

    :param weights: ``W``, strictly lower triangular, ``(n, n)``.
    :param variances: Those of the innovations, ``(n,)``.
    """

    def __init__(self, weights: sparse.csr_array, variances: np.ndarray) -> None:
        self.weights, self.variances = weights, variances[:, None]
        depths, transposed = _depths(weights), sparse.csr_array(self.weights.T)
        levels = np.split(np.argsort(depths, kind="stable"), np.bincount(depths).cumsum()[1:-1])
        #: Unknowns of equal depth, which do not depend on each other, with their rows and columns of ``W``.
        self.levels = [(rows, self.weights[rows], transposed[rows]) for rows in levels]

    def forward(self, innovations: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
        """``(I - gains W)^-1 innovations``, for columns ``(n, k)`` and gains ``(n, 1)``."""
        values = innovations.copy()
        for rows, weights, _ in self.levels:
            values[rows] += weights @ values if gains is None else gains[rows] * (weights @ values)
        return values

    def backward(self, loads: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
        """The transpose of ``forward``."""
        values, passed = loads.copy(), np.zeros_like(loads)
        for rows, _, transposed in reversed(self.levels):
            values[rows] = solved = values[rows] + transposed @ passed
            passed[rows] = solved if gains is None else gains[rows] * solved
        return values

    def unmix(self, loads: np.ndarray) -> np.ndarray:
        """``(I - W)' loads``."""
        return loads - self.weights.T @ loads

    def precision_times(self, values: np.ndarray) -> np.ndarray:
        return self.unmix((values - self.weights @ values) / self.variances)


class NoisyAutoregression:
    """An autoregression given a reading of each unknown, with the ``precisions`` ``(n,)``."""

    def __init__(self, prior: Autoregression, precisions: np.ndarray) -> None:
        self.prior, self.precisions = prior, precisions[:, None]
        # The preconditioner eliminates the unknowns from the last on, as a factorisation would. What each has
        # learned passes to its predecessors as independent readings, so nothing fills in or turns negative.
        weights, variances = prior.weights, prior.variances[:, 0]
        magnitudes = abs(weights).sum(1)
        shares = weights.sum(1) ** 2 / np.where(magnitudes > 0, magnitudes, 1)
        gathered, passed = precisions.copy(), np.zeros_like(precisions)
        for rows, _, transposed in reversed(prior.levels):
            gathered[rows] += abs(transposed) @ passed
            passed[rows] = shares[rows] / (variances[rows] + 1 / gathered[rows])
        self._gains = 1 / (1 + prior.variances * gathered[:, None])

    def _precondition(self, loads: np.ndarray) -> np.ndarray:
        prior, gains = self.prior, self._gains
        return prior.forward(prior.backward(loads, gains) * (gains * prior.variances), gains)

    def solve(self, loads: np.ndarray, absolute: float = 0.0, relative: float = 0.0) -> np.ndarray:
        """The posterior covariance times ``loads``, ``(n, k)``.

        :param absolute: The error that may remain in any weighted sum, in its standard deviations.
        :param relative: The same as a share of the solution's own size in those units.
        :raises FactorizationError: If the iteration does not get there.
        """
        solution, residual = np.zeros_like(loads), loads.copy()
        direction = self._precondition(residual)
        energy = _dots(residual, direction)
        goal = np.maximum(absolute**2, max(relative**2, _ROUNDING) * energy)
        for _ in range(_MOST_ITERATIONS):
            if (done := energy <= goal).all():
                return solution
            image = self.prior.precision_times(direction) + self.precisions * direction
            step = np.divide(energy, _dots(direction, image), out=np.zeros_like(energy), where=~done)
            solution += step * direction
            residual -= step * image
            corrected, earlier = self._precondition(residual), energy
            energy = _dots(residual, corrected)
            direction *= np.divide(energy, earlier, out=np.zeros_like(energy), where=~done)
            direction += corrected
        raise FactorizationError(
            f"Conjugate gradients did not converge in {_MOST_ITERATIONS} steps: the kernel is too smooth for "
            "so little noise. Use a rougher one, such as Matern(2.5), or a larger noise."
        )

    def loads_of_draws(self, white: np.ndarray) -> np.ndarray:
        """Loads whose solutions have the posterior covariance, from standard normal draws ``(2, n, k)``."""
        return (
            self.prior.unmix(white[0] / np.sqrt(self.prior.variances)) + np.sqrt(self.precisions) * white[1]
        )


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", first, second)
