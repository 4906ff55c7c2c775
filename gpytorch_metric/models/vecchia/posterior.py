"""The joint posterior for large data. On little data it is the exact one."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...compute.ranks import Ranks
from ...compute.sizes import require_memory
from ...inference.conditioning import condition
from ...inference.covariances import Covariance
from ...inference.moments import ConditionalMoments, Moments
from ...inference.protocols import LeftOut, Observations, Regression, StoredPosterior
from ..local.posterior import DesignSettings, LocalPosterior, NeighbourRegression
from ..local.predictor import Predictor
from ..local.searches import Search
from ..local.storage import Storage
from ..local.training import TrainingPoints, fine_cells
from ..neighbours.cells import Cells
from ..neighbours.pool import Pool
from .field import ExtendedField, LatentField

# Up to this many observations the marginals are exact; up to the second number, if neighbours take a scan
# or, as under a sum across spaces, tell less.
_EXACT_OBSERVATIONS, _EXACT_WITHOUT_TREES = 1000, 2000
# Up to this many queries, covariances and draws are exact too.
_EXACT_QUERIES = 3000
# The designs of means and of variances hold these multiples of the number of neighbours.
_MEAN_DESIGN, _VARIANCE_DESIGN = 3, 4


def _is_sparse(pool: Pool) -> bool:
    return pool.covariance.sparse_precision(None) is not None


def is_solved_exactly(pool: Pool) -> bool:
    """Whether the exact posterior is about as fast as any: on little data, and on graphs and meshes."""
    suited = pool.index is not None and pool.index.has_trees and not pool.index.geometry.additive
    return len(pool) <= (_EXACT_OBSERVATIONS if suited else _EXACT_WITHOUT_TREES) or _is_sparse(pool)


class VecchiaPosterior(StoredPosterior):
    """Means, covariances and draws from the latent field, and marginal variances from local designs."""

    def __init__(self, training: TrainingPoints, observations: Observations, neighbours: int) -> None:
        self.training, self.observations, self.neighbours = training, observations, neighbours
        self.covariance, self.is_exact = training.pool.covariance, is_solved_exactly(training.pool)

    def __reduce__(self) -> tuple[object, ...]:
        # Trees and factors are built again when they are needed.
        return _rebuilt, (self.covariance, self.observations, self.neighbours, self.training.neighbours)

    @cached_property
    def marginal(self) -> StoredPosterior:
        """A posterior that has the variances."""
        if not self.is_exact:
            settings = DesignSettings("multiscale", _VARIANCE_DESIGN * self.neighbours)
            return LocalPosterior(self.training, self.observations, settings)
        own = Observations(*(part.clone() for part in self.observations))
        cache = self.training.memory.recall(
            "factor", None, [own.noise], lambda: condition(self.covariance, own).cache
        )
        return condition(self.covariance, own, cache)

    @cached_property
    def _parts(self) -> tuple[Cells, LatentField]:
        pool = self.training.pool

        def build() -> tuple[Cells, LatentField]:
            cells = fine_cells(pool)
            noise = cells.readings(pool.noise, pool.points[:, :0]).noise
            centres = pool.subset(cells.centres).with_noise(noise)
            return cells, LatentField(centres, self.neighbours, self.training.ranks())

        return self.training.memory.recall("field", self.neighbours, [pool.noise], build)

    def means(self, residuals: Tensor, sites: Tensor) -> Tensor:
        """The means ``(..., m, k)`` for columns of residuals: their latent values, interpolated."""
        index = self.training.pool.index
        # Under a sum across spaces, neighbours do not screen off the other latent values. The field's means
        # would then be farther off than the variances say, which those of the variances' own designs are not.
        if self.is_exact or (index is not None and index.geometry.additive):
            return self.marginal.regression(residuals)(sites)
        (cells, field), training = self._parts, self.training
        noise = training.pool.noise

        def solve() -> Tensor:
            return field.means(cells.readings(noise, residuals).values)

        latent = training.memory.recall(
            f"{residuals.shape[-1]} means", self.neighbours, [noise, residuals], solve
        )
        search = Search(field.ordered, "multiscale", _MEAN_DESIGN * self.neighbours, scales=field.scales)
        rows = cells.centres[field.order]
        return Predictor(search, rows, field.nuggets, training.ranks, training.progress)(sites, latent)[
            ..., :-1
        ]

    @torch.no_grad()
    def extended(self, sites: Tensor) -> ExtendedField:
        """The field at sites ``(m, D)``."""
        queries = self.training.pool.of_points(self.covariance.prepare(sites.detach().double()))
        return ExtendedField(self._parts[1], queries, self.training.ranks(sites.detach()))

    def moments(self, sites: Tensor) -> ConditionalMoments:
        if self.is_exact and (sites.shape[-2] <= _EXACT_QUERIES or _is_sparse(self.training.pool)):
            return self.marginal.moments(sites.double().clone())
        return VecchiaMoments(self, sites.double().clone())

    def regression(self, residuals: Tensor) -> Regression:
        information = self.marginal.regression(residuals).information
        return NeighbourRegression(lambda sites: self.means(residuals, sites.double()), information)

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        return self.marginal.leave_out(residuals, groups)


def _rebuilt(
    covariance: Covariance, observations: Observations, neighbours: int, fit_neighbours: int
) -> VecchiaPosterior:
    storage, alone = Storage(), Ranks(False, observations.sites.device)
    pool = storage.pool(covariance, None, observations.sites, lambda: observations.noise)
    training = TrainingPoints(pool, storage.memory(pool), lambda *_: alone, fit_neighbours, False)
    return VecchiaPosterior(training, observations, neighbours)


class VecchiaMoments(ConditionalMoments):
    """Each of the moments is computed when it is first asked for."""

    def __init__(self, posterior: VecchiaPosterior, sites: Tensor) -> None:
        self._posterior, self.like, self.shape = posterior, sites, sites.shape[:-1]
        self._marginals = posterior.marginal.moments(sites)

    def __reduce__(self) -> tuple[object, ...]:
        return VecchiaMoments, (self._posterior, self.like)

    def mean(self) -> Tensor:
        return self._posterior.means(self._posterior.observations.residual.unsqueeze(-1), self.like)[..., 0]

    def variance(self) -> Tensor:
        return self._marginals.variance()

    def at(self, rows: slice) -> Moments:
        return VecchiaMoments(self._posterior, self.like[..., rows, :])

    @cached_property
    def _fields(self) -> list[ExtendedField]:
        """One for each batch."""
        return [self._posterior.extended(sites) for sites in self.like.reshape(-1, *self.like.shape[-2:])]

    def _require_no_gradient(self) -> None:
        if torch.is_grad_enabled() and self.like.requires_grad:
            raise NotImplementedError(
                "On large data, covariances and joint samples are not differentiable in the points. Detach "
                "the points, or differentiate .mean and .variance."
            )

    def times(self, columns: Tensor) -> Tensor:
        self._require_no_gradient()
        products = torch.stack([field.times(columns.detach()) for field in self._fields])
        return products.view(*self.shape, -1)

    def covariance(self) -> Tensor:
        count = self.shape[-1]
        if not self.shape.numel():
            return self.like.new_empty(*self.shape, count)
        remedy = "Use .variance, .sample() or gm.Average, which need no such matrix."
        require_memory(
            4 * self.shape.numel() * count, self.like, f"The covariance of {count:,} points", remedy
        )
        matrix = self.times(torch.eye(count, dtype=self.like.dtype, device=self.like.device))
        # The two approximations of the variances differ slightly, and users expect just one.
        factors = (self.variance() / matrix.diagonal(dim1=-2, dim2=-1)).sqrt()
        return (matrix + matrix.mT) / 2 * factors.unsqueeze(-1) * factors.unsqueeze(-2)

    def sample(self, count: int) -> Tensor | None:
        if not self.shape.numel():
            return None
        self._require_no_gradient()
        return torch.stack([field.sample(count) for field in self._fields], 1).view(count, *self.shape)
