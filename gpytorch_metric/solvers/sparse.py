"""The exact posterior of a kernel with a sparse precision matrix, at any number of observations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from ..compute.batches import broadcast
from ..inference.covariances import Covariance, NoisyGram
from ..inference.moments import Blocks, ConditionalMoments, Moments
from ..inference.protocols import Cache, LeftOut, Observations, StoredPosterior
from ..inputs import require_finite
from ..linalg.held_out import errors_in_groups
from ..linalg.sparse.gram import SparseGram, sparse_gram
from ..linalg.sparse.precision import values_at
from .base import Solver, Whitened

if TYPE_CHECKING:
    from ..linalg.sparse.autograd import FactoredMatrix

_FEW_POINTS = 1000


@dataclass(frozen=True)
class SparseCache(Cache):
    matrix: FactoredMatrix


class SparseMoments(ConditionalMoments):
    """The posterior at prepared ``points``, whose mean at all nodes is ``field`` ``(..., nodes, 1)``."""

    def __init__(self, gram: SparseGram, points: Tensor, field: Tensor) -> None:
        self.gram, self.points, self.field, self.like = gram, points.double(), field, points
        self.shape = broadcast(points.shape[:-2], field.shape[:-2]) + points.shape[-2:-1]

    def mean(self) -> Tensor:
        return values_at(self.points, self.field).squeeze(-1).to(self.like.dtype)

    def variance(self) -> Tensor:
        return self.gram.variance(self.points).to(self.like.dtype)

    def covariance(self) -> Tensor:
        return self.blocks()(slice(None), slice(None))

    def blocks(self) -> Blocks:
        gram, points, dtype = self.gram, self.points, self.like.dtype
        return lambda rows, columns: gram.covariance(points[..., rows, :], points[..., columns, :]).to(dtype)

    def sample(self, count: int) -> Tensor | None:
        # A root of the covariance is differentiable, and fast enough for few points.
        if self.shape[-1] <= _FEW_POINTS:
            return None
        return self.gram.draws(self.points, (*self.shape[:-1], count)).movedim(-1, 0).to(self.like.dtype)

    def at(self, rows: slice) -> Moments:
        return SparseMoments(self.gram, self.like[..., rows, :], self.field)


class SparseRegression:
    """The ``Regression`` of a ``SparsePosterior``."""

    def __init__(self, posterior: SparsePosterior, residuals: Tensor) -> None:
        self.covariance, self.gram, self.residuals = posterior.covariance, posterior.gram, residuals
        self.fields = self.gram.fields(residuals)

    def __call__(self, sites: Tensor) -> Tensor:
        return values_at(self.covariance.prepare(sites), self.fields).to(self.residuals.dtype)

    def information(self) -> Tensor:
        return self.gram.information(self.residuals, self.fields).to(self.residuals.dtype)


class SparsePosterior(StoredPosterior):
    """One sparse factor gives the mean and the variance at every node."""

    def __init__(self, covariance: Covariance, observations: Observations, gram: SparseGram) -> None:
        require_finite(observations.residual, "the targets minus the prior mean")
        self.covariance, self.observations, self.gram = covariance, observations, gram
        self.cache = SparseCache(gram.matrix.detached())

    def moments(self, sites: Tensor) -> SparseMoments:
        field = self.gram.fields(self.observations.residual.unsqueeze(-1))
        return SparseMoments(self.gram, self.covariance.prepare(sites), field)

    def regression(self, residuals: Tensor) -> SparseRegression:
        return SparseRegression(self, residuals)

    @torch.no_grad()
    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        """By blocks of ``B^-1 = W - W C W``, where ``C`` is the posterior covariance at the observations."""
        gram = self.gram
        points, noise = gram.points, gram.noise
        if gram.matrix.is_updated:
            # The differences below need every digit of the variances.
            gram = SparseGram(gram.prior, points, noise)
        weights = (residuals - values_at(points, gram.fields(residuals))) / noise.unsqueeze(-1)

        def precision(rows: Tensor) -> Tensor:
            variances = noise[rows]
            blocks = torch.stack([gram.covariance(points[group], points[group]) for group in rows])
            return (variances.diag_embed() - blocks) / (variances.unsqueeze(-1) * variances.unsqueeze(-2))

        diagonal = (noise - gram.variance(points)) / noise.square()
        found = errors_in_groups(weights, groups, torch.Size(), lambda: diagonal, precision)
        return LeftOut(*(each.to(residuals.dtype) for each in found))


class SparseSolver(Solver):
    """For the intrinsic kernels of large graphs and meshes."""

    name = "sparse"

    @classmethod
    def of(cls, matrix: NoisyGram, previous: Cache | None, for_density: bool) -> Self | None:
        if (prior := matrix.covariance.sparse_precision(matrix.size if for_density else None)) is None:
            return None
        known = previous.matrix if isinstance(previous, SparseCache) else None
        gram = sparse_gram(prior, matrix.points, matrix.noise, known)
        return None if gram is None else cls(matrix, gram)

    def __init__(self, matrix: NoisyGram, gram: SparseGram) -> None:
        super().__init__(matrix)
        self.gram = gram

    def whiten(self, columns: Tensor) -> Whitened:
        with torch.no_grad():
            fields = self.gram.fields(columns)
        return Whitened.under_autograd(self.gram.information(columns, fields), self.gram.log_determinant())

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        return self.gram.log_density(residual, features).to(residual.dtype)

    def condition(self, observations: Observations) -> SparsePosterior:
        return SparsePosterior(self.matrix.covariance, observations, self.gram)
