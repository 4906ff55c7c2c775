"""The one place where a solver is chosen."""

from typing import Protocol

from torch import Tensor

from ..compute.transforms import is_transformed
from ..inference.covariances import Covariance, NoisyGram
from ..inference.protocols import Cache, Observations, StoredPosterior
from .base import Solver
from .dense.solver import DenseSolver
from .kronecker import KroneckerSolver
from .low_rank import LowRankSolver
from .plain import PlainSolver
from .sparse import SparseSolver
from .state_space.solver import StateSpaceSolver
from .table import TableSolver

# The exact solvers that need a structure, the cheapest first.
_STRUCTURED: tuple[type[Solver], ...] = (
    LowRankSolver,
    SparseSolver,
    KroneckerSolver,
    TableSolver,
    StateSpaceSolver,
)


class Approximation(Protocol):
    """What a model for large data allows in place of the dense solver."""

    #: Whether the user has asked for it, so that it runs even where a structure gives the exact answer.
    is_required: bool

    def solver(self, matrix: NoisyGram, previous: Cache | None) -> Solver:
        """Its solver, which is a dense one where that is about as fast."""


def choose_solver(
    matrix: NoisyGram,
    previous: Cache | None = None,
    approximation: Approximation | None = None,
    for_density: bool = False,
) -> Solver:
    """The cheapest exact solver, or an ``approximation`` that is allowed where only the dense one is exact.

    :param previous: What an earlier posterior left.
    :param for_density: Whether the density and its gradient are wanted, or else a posterior.
    """
    if approximation is None and is_transformed():
        return LowRankSolver.of(matrix, None, for_density) or PlainSolver(matrix)
    if approximation is None or not approximation.is_required:
        for kind in _STRUCTURED:
            if approximation is None and not for_density and matrix.size < kind.fewest_rows:
                continue
            solver = kind.of(matrix, previous, for_density)
            if solver is not None and (approximation is None or solver.is_affordable):
                return solver
    return DenseSolver(matrix, previous) if approximation is None else approximation.solver(matrix, previous)


def log_density(matrix: NoisyGram, residual: Tensor, features: Tensor | None = None) -> Tensor:
    """``Solver.log_density``, exactly."""
    return choose_solver(matrix, for_density=True).log_density(residual, features)


def condition(covariance: Covariance, observations: Observations) -> StoredPosterior:
    """Condition a process exactly on observations, or raise if they have no density."""
    matrix = NoisyGram.at_sites(covariance, observations.sites, observations.noise)
    return choose_solver(matrix).condition(observations)
