"""The exact Gaussian density, by whichever solver suits the hyperparameters of the moment."""

from torch import Tensor

from ..compute.ranks import Ranks
from ..inference.covariances import NoisyGram
from ..solvers.base import Whitened
from ..solvers.choice import choose_solver
from ..solvers.dense.solver import DenseSolver


class ExactDensity:
    """A ``Density`` that approximates nothing.

    :param restricted: Whether to integrate out the coefficients of all columns but the last: REML.
    """

    thinning = 1.0
    #: The name of the solver that ran last.
    solver = DenseSolver.name

    def __init__(self, ranks: Ranks, restricted: bool = False) -> None:
        self.ranks, self.restricted = ranks, restricted

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        if self.restricted:
            return DenseSolver(matrix).whiten(columns, restricted=True)
        solver = choose_solver(matrix, for_density=True)
        self.solver = solver.name
        return solver.whiten(columns)
