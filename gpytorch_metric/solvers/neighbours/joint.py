"""The joint posterior for large data. On little data it is the exact one."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...compute.sizes import require_memory
from ...inference.moments import ConditionalMoments, Moments
from ...inference.protocols import LeftOut, Observations, Regression, StoredPosterior
from .cells import Cells
from .field import ExtendedField, LatentField
from .local import DesignSettings, LocalPosterior, NeighbourRegression
from .predictor import Predictor
from .searches import Search
from .training import TrainingPoints, fine_cells

# Up to this many queries, covariances and draws are exact too.
_EXACT_QUERIES = 3000
# The designs of means and of variances hold these multiples of the number of neighbours.
_MEAN_DESIGN, _VARIANCE_DESIGN = 3, 4


class VecchiaPosterior(StoredPosterior):
    """Means, covariances and draws from the latent field, and marginal variances from local designs.

    :param exact: The dense posterior, on little data. It then gives all but the draws at very many sites.
    """

    def __init__(
        self,
        training: TrainingPoints,
        observations: Observations,
        neighbours: int,
        exact: StoredPosterior | None = None,
    ) -> None:
        self.training, self.observations, self.neighbours = training, observations, neighbours
        self.covariance, self.exact, self.cache = (
            training.pool.covariance,
            exact,
            exact.cache if exact else None,
        )

    @cached_property
    def marginal(self) -> StoredPosterior:
        """A posterior that has the variances."""
        settings = DesignSettings("multiscale", _VARIANCE_DESIGN * self.neighbours)
        return self.exact or LocalPosterior(self.training, self.observations, settings)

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
        if self.exact or (index is not None and index.geometry.additive):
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
        if self.exact and sites.shape[-2] <= _EXACT_QUERIES:
            return self.marginal.moments(sites.double().clone())
        return VecchiaMoments(self, sites.double().clone())

    def regression(self, residuals: Tensor) -> Regression:
        information = self.marginal.regression(residuals).information
        return NeighbourRegression(lambda sites: self.means(residuals, sites.double()), information)

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        return self.marginal.leave_out(residuals, groups)


class VecchiaMoments(ConditionalMoments):
    """Each of the moments is computed when it is first asked for."""

    def __init__(self, posterior: VecchiaPosterior, sites: Tensor) -> None:
        self._posterior, self.like, self.shape = posterior, sites, sites.shape[:-1]
        self._marginals = posterior.marginal.moments(sites)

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
