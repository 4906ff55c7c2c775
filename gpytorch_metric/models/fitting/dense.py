"""The exact Gaussian density, for a matrix that is too large to be one block of Vecchia's."""

import torch
from torch import Tensor

from ...compute.ranks import Ranks
from ...compute.recompute import needing_gradients
from ...inference.covariances import NoisyGram
from ...linalg.cholesky import CholeskyFactor, require_factor_memory
from ...linalg.gaussian import matrix_gradients
from ...linalg.kronecker import KroneckerGram, KroneckerRoot
from ..neighbours.vecchia import Whitened, linked


def _by_tasks(gram: KroneckerGram, columns: Tensor) -> Whitened:
    root = KroneckerRoot(gram)
    whitened = root.solve(columns)

    def link(coefficients: Tensor, scale: float) -> Tensor:
        return gram.log_density(columns @ coefficients / scale**0.5, root)

    return Whitened(whitened.mT @ whitened, root.log_determinant(), link)


class DenseDensity:
    """A ``Density`` by one Cholesky factor, or for several tasks by two sets of eigenvectors."""

    thinning = 1.0

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        if (gram := matrix.covariance.kronecker(matrix.points, matrix.noise)) is not None:
            return _by_tasks(gram, columns)
        sources = needing_gradients(matrix.sources)
        require_factor_memory(matrix.size, matrix.batch_shape, matrix.like, triangles=2 if sources else 1)
        with torch.no_grad():
            factor = CholeskyFactor(matrix.batch_shape).extended(matrix)
        whitened = factor.solve(columns)
        further, log_determinant = self._integrated(whitened)

        def link(coefficients: Tensor, scale: float) -> Tensor:
            with torch.no_grad():
                residuals = whitened @ coefficients.unsqueeze(-1) / scale**0.5
                solved = factor.solve_transposed(torch.cat((residuals, further), -1))
                in_sources = matrix_gradients(matrix, factor, solved, solved.new_ones(()), sources)
            in_residuals = solved[:, 0] / -(scale**0.5)
            return linked((*sources, columns @ coefficients), (*in_sources, in_residuals), solved)

        return Whitened(whitened.mT @ whitened, factor.log_determinant() + log_determinant, link)

    def _integrated(self, whitened: Tensor) -> tuple[Tensor, Tensor | float]:
        """An orthonormal basis of the whitened features that are integrated out, and what that adds."""
        return whitened[:, :0], 0.0


class RestrictedDensity(DenseDensity):
    """That of what the features leave of the residuals, which are the last column: REML.

    It has the further term ``log det F' K^-1 F``, whose gradient is that of the squares of such a basis.
    """

    def _integrated(self, whitened: Tensor) -> tuple[Tensor, Tensor | float]:
        basis, upper = torch.linalg.qr(whitened[:, :-1].detach())
        return basis, 2 * upper.diagonal().abs().log().sum()
