"""The exact posterior of a kernel with a sparse precision matrix, at any number of observations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..compute.batches import broadcast
from ..inputs import require_finite
from ..linalg.held_out import errors_in_groups
from ..linalg.sparse_gram import SparseGram, sparse_gram
from ..linalg.sparse_precision import values_at
from .covariances import Covariance
from .moments import Blocks, ConditionalMoments, Moments
from .protocols import Cache, LeftOut, Observations, StoredPosterior

if TYPE_CHECKING:
    from ..linalg.sparse_autograd import FactoredMatrix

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
    """One sparse factor gives the mean and the variance at every node. Any change factorises anew."""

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
        weights = (residuals - values_at(points, gram.fields(residuals))) / noise.unsqueeze(-1)

        def precision(rows: Tensor) -> Tensor:
            own = noise[rows]
            blocks = torch.stack([gram.covariance(points[group], points[group]) for group in rows])
            return (own.diag_embed() - blocks) / (own.unsqueeze(-1) * own.unsqueeze(-2))

        diagonal = (noise - gram.variance(points)) / noise.square()
        found = errors_in_groups(weights, groups, torch.Size(), lambda: diagonal, precision)
        return LeftOut(*(each.to(residuals.dtype) for each in found))


def sparse_posterior(
    covariance: Covariance, observations: Observations, previous: Cache | None
) -> SparsePosterior | None:
    """The posterior through the covariance's sparse precision, if it has one that serves."""
    if (prior := covariance.sparse_precision(None)) is None:
        return None
    known = previous.matrix if isinstance(previous, SparseCache) else None
    gram = sparse_gram(prior, covariance.prepare(observations.sites), observations.noise, known)
    return None if gram is None else SparsePosterior(covariance, observations, gram)
