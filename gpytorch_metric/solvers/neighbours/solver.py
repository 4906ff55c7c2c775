"""Neighbours as a solver, and the two ways in which a model allows it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...inference.covariances import NoisyGram
from ...inference.protocols import Cache, Observations, StoredPosterior
from ..base import Solver, Whitened
from ..choice import Approximation, choose_solver
from ..dense.solver import DenseSolver
from .density import Densities
from .joint import VecchiaPosterior
from .lengthscales import LocalLengthscales
from .local import DesignSettings, LocalPosterior
from .training import TrainingPoints

# Up to this many observations, the dense solver is about as fast as a joint posterior from neighbours.
_DENSE_OBSERVATIONS = 1000
# Where neighbours take a scan, it is about as fast up to this many.
_DENSE_WITHOUT_TREES = 2000


class NeighbourSolver(Solver):
    """Vecchia's likelihood, and a ``posterior`` from neighbours."""

    name, is_exact = "neighbours", False

    def __init__(
        self,
        matrix: NoisyGram,
        training: TrainingPoints,
        posterior: Callable[[Observations], StoredPosterior],
    ) -> None:
        super().__init__(matrix)
        self.training, self._posterior = training, posterior

    def whiten(self, columns: Tensor) -> Whitened:
        training = self.training
        densities = Densities(training.pool, training.neighbours)
        rank = densities.rank(most_dense=0, least=densities.may_hide_a_signal())
        return densities.at(rank.pivots, training.ranks(), rank.widening).whiten(self.matrix, columns)

    def condition(self, observations: Observations) -> StoredPosterior:
        return self._posterior(observations)


class _DenseMarginals(DenseSolver):
    """The exact posterior, whose joint draws at very many sites still come from neighbours."""

    def __init__(self, matrix: NoisyGram, previous: Cache | None, allowed: JointNeighbours) -> None:
        super().__init__(matrix, previous)
        self.allowed = allowed

    def condition(self, observations: Observations) -> StoredPosterior:
        exact = super().condition(observations)
        return VecchiaPosterior(self.allowed.training, observations, self.allowed.neighbours, exact)


@dataclass
class Neighbours(Approximation):
    """Training points whose neighbours may stand in for the dense solver."""

    training: TrainingPoints

    def chosen_solver(self) -> Solver:
        """The solver for these points, as ``choose_solver`` finds it."""
        pool, memory = self.training.pool, self.training.memory
        return choose_solver(NoisyGram(pool.covariance, pool.points, pool.noise), memory.last_cache(), self)

    def condition(self, observations: Observations) -> StoredPosterior:
        """The posterior by that solver."""
        return self._conditioned(self.chosen_solver(), observations)

    def _conditioned(self, solver: Solver, observations: Observations) -> StoredPosterior:
        if solver.is_exact:
            # An exact solver keeps the tensors that it is given, to compare the next ones with.
            observations = Observations(*(part.clone() for part in observations))
        posterior = solver.condition(observations)
        self.training.memory.keep_cache(posterior.cache)
        return posterior


@dataclass
class JointNeighbours(Neighbours):
    """One joint posterior, in which each latent value has this many ``neighbours``."""

    neighbours: int
    is_required: bool = False

    def solver(self, matrix: NoisyGram, previous: Cache | None) -> Solver:
        index = self.training.pool.index
        dense = _DenseMarginals(matrix, previous, self)
        if matrix.size <= (_DENSE_OBSERVATIONS if index and index.has_trees else _DENSE_WITHOUT_TREES):
            return dense

        def posterior(observations: Observations) -> StoredPosterior:
            joint = VecchiaPosterior(self.training, observations, self.neighbours)
            return self._conditioned(dense, observations) if joint.local.needs_dense else joint

        return NeighbourSolver(matrix, self.training, posterior)


@dataclass
class LocalNeighbours(Neighbours):
    """A design for each query, and marginal predictions."""

    settings: DesignSettings
    refit: LocalLengthscales | None = None
    is_required: bool = False

    def solver(self, matrix: NoisyGram, previous: Cache | None) -> Solver:
        if matrix.size <= self.settings.size and self.refit is None:
            return DenseSolver(matrix, previous)
        return NeighbourSolver(matrix, self.training, self.posterior)

    def posterior(self, observations: Observations) -> StoredPosterior:
        """The posterior from designs; or the dense one, where they and a low rank fall short."""
        local, pool = self.local_posterior(observations), self.training.pool
        if not local.needs_dense:
            return local
        matrix = NoisyGram(pool.covariance, pool.points, pool.noise)
        return self._conditioned(DenseSolver(matrix, self.training.memory.last_cache()), observations)

    def local_posterior(self, observations: Observations) -> LocalPosterior:
        """The posterior from designs, whichever solver is the cheapest."""
        return LocalPosterior(self.training, observations, self.settings, self.refit, not self.is_required)
