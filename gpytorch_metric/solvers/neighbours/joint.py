"""The joint posterior for large data. On little data it is the exact one."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, require_memory
from ...inference.moments import ConditionalMoments, Moments
from ...inference.protocols import LeftOut, Observations, Regression, StoredPosterior
from .cells import Cells, fine_cells
from .field import ExtendedField, LatentField
from .local import DesignSettings, LocalPosterior, NeighbourRegression
from .predictor import Predictor
from .searches import Search
from .settled import Settled
from .training import Split, TrainingPoints

# Up to this many queries, covariances and draws are exact too.
_EXACT_QUERIES = 3000
# The design that interpolates the latent values holds this multiple of the number of neighbours.
_MEAN_DESIGN = 3
# The design of a variance holds this multiple.
_VARIANCE_DESIGN = 4
# A point's variance matters to a weighted sum in which it has at least this share of the weight.
_HEAVY_SHARE = 1 / 16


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
    def local(self) -> LocalPosterior:
        """The posterior from designs and the low-rank part."""
        settings = DesignSettings("multiscale", _VARIANCE_DESIGN * self.neighbours)
        return LocalPosterior(self.training, self.observations, settings, sees_far=True)

    @property
    def marginal(self) -> StoredPosterior:
        """A posterior that has the variances."""
        return self.exact or self.local

    def _field(self, settled: Settled) -> tuple[Cells, LatentField]:
        """Fine cells of the settled rows, and the field of the remainder at their centres."""

        def build() -> tuple[Cells, LatentField]:
            pool = settled.pool
            cells = fine_cells(pool)
            centres = settled.led(cells.centres_of(pool)).less(settled.features[cells.centres])
            return cells, LatentField(centres, self.neighbours, self.training.ranks())

        return settled.kept("field", build)

    def _field_means(self, split: Split, residuals: Tensor, sites: Tensor) -> Tensor:
        """The latent values at the settled rows, interpolated, and corrected by the loose rows."""
        settled, training, loose = split.settled, self.training, split.loose_rows
        (cells, field), (basis, coordinates, memory) = (
            self._field(settled),
            settled.span(residuals[split.settled_rows]),
        )
        latent = memory.recall(
            "latent", None, (), lambda: field.means(cells.readings(settled.pool.noise, basis).values)
        )
        search = Search(field.ordered, "multiscale", _MEAN_DESIGN * self.neighbours, scales=field.scales)
        rows = cells.centres[field.order] + split.settled_rows.start
        interpolate = Predictor(search, rows, field.nuggets, training.ranks, training.progress)
        means = interpolate(sites, latent)[..., :-1] @ coordinates
        if not len(loose):
            return means

        def at_loose(place: int) -> tuple[Tensor]:
            return (interpolate(self.observations.sites[loose[place:]], latent)[:, :-1],)

        # The mean is linear in the targets, and readings that equal their prediction would change nothing.
        surprises = torch.zeros_like(residuals)
        expected = split.for_loose_rows(f"{basis.shape[-1]} means", latent, at_loose).values[0]
        surprises[loose] = residuals[loose] - expected @ coordinates
        return means + self.local.loose_means(surprises, sites)

    def means(self, residuals: Tensor, sites: Tensor) -> Tensor:
        """The means ``(..., m, k)`` for columns of residuals.

        Where neighbours suffice, one solve on the field reaches farther than the designs. Elsewhere that is
        the low-rank part's job, and the designs are what its rank was tested on.
        """
        if self.exact or not self.local.split.settled.rank.is_plain:
            return self.marginal.regression(residuals)(sites)
        return self._field_means(self.local.split, residuals.detach(), sites)

    @torch.no_grad()
    def extended(self, sites: Tensor) -> ExtendedField:
        """The field at sites ``(m, D)``."""
        split = self.local.split.whole()
        field, far = self._field(split.settled)[1], split.far_part(self.observations.residual.unsqueeze(-1))
        points = self.covariance.prepare(sites.detach().double())
        queries = field.ordered.of_points(torch.cat((points, split.settled.features_of(points)), -1))
        lower = points.new_empty(0, 0) if far is None else far.lower
        return ExtendedField(field, queries, self.training.ranks(sites.detach()), lower)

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

    def _field_times(self, columns: Tensor) -> Tensor:
        self._require_no_gradient()
        products = torch.stack([field.times(columns.detach()) for field in self._fields])
        return products.view(*self.shape, -1)

    def times(self, columns: Tensor) -> Tensor:
        """The field gives the correlations, and the designs give the variances.

        The field's variances take a solve for each point. They are close to the designs', so they are only
        scaled to those at the points that weigh much in a column.
        """
        self._require_no_gradient()
        weights = columns.detach().abs()
        heavy = ((weights > 0) & (weights >= _HEAVY_SHARE * weights.sum(0))).any(-1).nonzero().squeeze(-1)
        factors = columns.new_ones(self.shape)
        for rows in (
            heavy.split(max(chunk_entries(columns.device) // self.shape.numel(), 1)) if len(heavy) else ()
        ):
            units = (torch.arange(len(columns), device=rows.device).unsqueeze(-1) == rows).to(columns.dtype)
            wanted = self._posterior.marginal.moments(self.like[..., rows, :]).variance()
            factors[..., rows] = (wanted / (self._field_times(units) * units).sum(-2)).sqrt()
        each = zip(self._fields, factors.view(-1, len(columns), 1), strict=True)
        products = [field.times(columns.detach() * scales) * scales for field, scales in each]
        return torch.stack(products).view(*self.shape, -1)

    def covariance(self) -> Tensor:
        count = self.shape[-1]
        if not self.shape.numel():
            return self.like.new_empty(*self.shape, count)
        remedy = "Use .variance, .sample() or gm.Average, which need no such matrix."
        require_memory(
            4 * self.shape.numel() * count, self.like, f"The covariance of {count:,} points", remedy
        )
        matrix = self._field_times(torch.eye(count, dtype=self.like.dtype, device=self.like.device))
        # The two approximations of the variances differ slightly, and users expect just one.
        factors = (self.variance() / matrix.diagonal(dim1=-2, dim2=-1)).sqrt()
        return (matrix + matrix.mT) / 2 * factors.unsqueeze(-1) * factors.unsqueeze(-2)

    def sample(self, count: int) -> Tensor | None:
        if not self.shape.numel():
            return None
        self._require_no_gradient()
        return torch.stack([field.sample(count) for field in self._fields], 1).view(count, *self.shape)
