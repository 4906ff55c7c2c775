"""The solver for any covariance, by one Cholesky factor."""

import torch
from torch import Tensor

from ...compute.recompute import needing_gradients
from ...inference.protocols import Observations, StoredPosterior
from ...linalg.cholesky import CholeskyFactor, require_factor_memory
from ...linalg.gaussian import log_density, matrix_gradients
from ..base import Solver, Whitened, linked
from .forks import Fork, split_at
from .posterior import DenseCache, DensePosterior
from .solution import Slack, StructuredRoot, solve


class DenseSolver(Solver):
    """O(n^3), and O(n^2) for each new row. It alone takes forks."""

    name = "dense"
    #: What counts as rounding, and where fantasies begin. A caller may set them before ``condition``.
    slack = Slack()
    fork: Fork | None = None
    #: A subclass's way to a root of the matrix, in place of a Cholesky factor.
    structured_root: StructuredRoot | None = None

    def whiten(self, columns: Tensor, restricted: bool = False) -> Whitened:
        """:param restricted: Whether to integrate out the coefficients of all columns but the last: REML.

        That adds the term ``log det F' K^-1 F``, whose gradient is that of the squares of a basis of ``F``.
        """
        matrix = self.matrix
        sources = needing_gradients(matrix.sources)
        require_factor_memory(matrix.size, matrix.batch_shape, matrix.like, triangles=2 if sources else 1)
        with torch.no_grad():
            factor = CholeskyFactor(matrix.batch_shape).extended(matrix)
        whitened, log_determinant = factor.solve(columns), factor.log_determinant()
        basis = whitened[:, :0]
        if restricted:
            basis, upper = torch.linalg.qr(whitened[:, :-1])
            log_determinant = log_determinant + 2 * upper.diagonal().abs().log().sum()

        def link(coefficients: Tensor, scale: float) -> Tensor:
            with torch.no_grad():
                residuals = whitened @ coefficients.unsqueeze(-1) / scale**0.5
                solved = factor.solve_transposed(torch.cat((residuals, basis), -1))
                in_sources = matrix_gradients(matrix, factor, solved, solved.new_ones(()), sources)
            in_residuals = solved[:, 0] / -(scale**0.5)
            return linked((*sources, columns @ coefficients), (*in_sources, in_residuals), solved)

        return Whitened(whitened.mT @ whitened, log_determinant, link)

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        return log_density(self.matrix, residual, features)

    def condition(self, observations: Observations) -> StoredPosterior:
        covariance, known = (
            self.matrix.covariance,
            self.previous if isinstance(self.previous, DenseCache) else None,
        )
        split = split_at(observations, self.fork, self.slack)
        solution = solve(
            covariance, split[0], known.solution if known else None, self.slack, self.structured_root
        )
        return DensePosterior(covariance, observations, solution, split, known, self.slack)
