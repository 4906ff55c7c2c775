"""The Gaussian pseudo-observations that stand for a latent GP's targets, and their marginal likelihood."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import NamedTuple, NoReturn

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ...compute.ranks import Ranks
from ...inference.covariances import Covariance, NoisyGram
from ...inference.protocols import LeftOut, Observations, StoredPosterior
from ...inference.trend import CoefficientAloneError, TrendPosterior, standardizer
from ...special.normal import log_normal
from ..choice import condition, log_density
from ..neighbours.cells import Cells
from ..neighbours.left_out import BlockDesigns
from ..neighbours.local import NeighbourRegression
from ..neighbours.pool import Pool
from ..neighbours.scales import Scales
from ..neighbours.training import cells_for_designs, fine_cells, vecchia_density
from ..neighbours.vecchia import VecchiaDensity
from .evidence import log_evidence
from .separation import separation_prior
from .sweeps import Normals, matching_sites, propagate
from .targets import class_count, on_latent_scale

# The sites settle this far before the neighbours are chosen for good.
_ROUGH_TOLERANCE = 0.15
_KEPT_VALUES = 2**25


class LatentData(NamedTuple):
    """A latent GP at one moment, in float64."""

    pool: Pool
    #: The points as the covariance takes them, unprepared.
    points: Tensor
    likelihood: Likelihood
    targets: Tensor
    #: The prior mean of each latent function, ``(n, C)``.
    offsets: Tensor
    #: Those of a trend, and their names.
    features: tuple[Tensor, list[str]] | None

    def rows(self, rows: Tensor) -> LatentData:
        features = self.features and (self.features[0][rows], self.features[1])
        own = self.points[rows], self.likelihood, self.targets[rows], self.offsets[rows], features
        return LatentData(self.pool.subset(rows), *own)

    def with_trend(self, posterior: StoredPosterior) -> StoredPosterior:
        """A posterior of pseudo-observations, with the trend if there is one."""
        if self.features is None:
            return posterior
        prior = separation_prior(self.likelihood, self.targets, *self.features)
        return TrendPosterior(posterior, *self.features, prior)

    def rough_mean(self) -> Tensor:
        """The prior mean with a first guess at the trend. Far from the targets, the sites would overshoot."""
        offsets = self.offsets.detach()
        if self.features is None or class_count(self.likelihood) or (self.targets == self.targets[0]).all():
            return offsets
        basis = self.features[0] @ standardizer(*self.features)
        rest = on_latent_scale(self.likelihood, self.targets, offsets[:, 0]) - offsets[:, 0]
        return offsets + (basis @ (rest @ basis)).unsqueeze(-1)

    def observations(self, sites: Normals, function: int) -> Observations:
        """The pseudo-observations of one latent function."""
        residual = sites.mean[:, function] - self.offsets[:, function].detach()
        return Observations(self.points, sites.variance[:, function].contiguous(), residual)


class _Neighbours:
    """Who is conditioned on whom. It stays fixed while the sites and the hyperparameters settle."""

    def __init__(self, pool: Pool, sites: Normals, size: int, neighbours: int) -> None:
        # A site that says little now may say more later, so none counts as weaker than the mean.
        precisions = sites.variance.amin(-1).reciprocal()
        self._pool = pool = pool.with_noise(precisions.maximum(precisions.mean()).reciprocal())
        self._neighbours, self._alone = neighbours, Ranks(False, precisions.device)
        cells = cells_for_designs(pool, size)
        self.blocks = BlockDesigns(pool, cells, Scales.of(pool.subset(cells.centres)), size, _KEPT_VALUES)

    @cached_property
    def of_rows(self) -> VecchiaDensity:
        return vecchia_density(self._pool, self._neighbours, self._alone)

    @cached_property
    def of_cells(self) -> tuple[Cells, VecchiaDensity]:
        cells = fine_cells(self._pool)
        return cells, vecchia_density(self._pool.subset(cells.centres), self._neighbours, self._alone)


class _BlockPosterior(StoredPosterior):
    """As much of a posterior as cavities take."""

    def __init__(self, neighbours: _Neighbours, pool: Pool, observations: Observations) -> None:
        self._neighbours, self._pool = neighbours, pool.with_noise(observations.noise)
        self.covariance, self.observations = pool.covariance, observations

    def moments(self, sites: Tensor) -> NoReturn:
        raise NotImplementedError("Blocks predict at the training points alone.")

    def regression(self, residuals: Tensor) -> NeighbourRegression:
        matrix, density = (
            NoisyGram(self.covariance, self._pool.points, self._pool.noise),
            self._neighbours.of_rows,
        )
        return NeighbourRegression(self.moments, lambda: density.whiten(matrix, residuals).products)

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        return self._neighbours.blocks.leave_out(self._pool, residuals)


class Approximation:
    """Sites that follow a model's hyperparameters, each time from where they last settled.

    :param size: The readings that each cavity is predicted from, or ``None`` for all, by the exact posterior.
    :param neighbours: Those of each term of Vecchia's likelihood.
    """

    def __init__(self, data: LatentData, size: int | None, neighbours: int) -> None:
        self._neighbour_count, self.is_exact = neighbours, size is None
        self._neighbours: _Neighbours | None = None
        with torch.no_grad():
            variance = data.pool.covariance.variance(data.pool.points).unsqueeze(-1).expand_as(data.offsets)
            self.cavities = Normals(data.rough_mean(), variance)
            self.sites = matching_sites(data.likelihood, data.targets, self.cavities)
        if size is not None:
            self._choose_neighbours(data, size)
            self.settle(data, _ROUGH_TOLERANCE)
            self._choose_neighbours(data, size)

    @torch.no_grad()
    def _choose_neighbours(self, data: LatentData, size: int) -> None:
        self._neighbours = _Neighbours(data.pool, self.sites, size, self._neighbour_count)

    def settle(self, data: LatentData, tolerance: float) -> None:
        """Propagate to convergence, or raise and keep the sites as they were."""
        cavities_of = partial(self._cavities, data)
        self.sites, self.cavities = propagate(
            data.likelihood, data.targets, data.offsets, cavities_of, self.sites, tolerance
        )

    def _posterior(self, data: LatentData, observations: Observations) -> StoredPosterior:
        posterior = (
            condition(data.pool.covariance, observations)
            if self._neighbours is None
            else _BlockPosterior(self._neighbours, data.pool, observations)
        )
        return data.with_trend(posterior)

    def _cavities(self, data: LatentData, sites: Normals) -> Normals:
        own = [data.observations(sites, function) for function in range(sites.mean.shape[-1])]
        try:
            found = [self._posterior(data, one).leave_out(one.residual.unsqueeze(-1), None) for one in own]
        except CoefficientAloneError as error:
            raise ValueError(
                "One target alone determines a coefficient of the trend, so the others cannot predict it. "
                "Leave that covariate out, or merge its level with another."
            ) from error
        variance = torch.stack([one.variance for one in found], -1) - sites.variance
        # Beside a site's own variance, the cavity's may be lost in rounding.
        mean = sites.mean - torch.cat([one.errors for one in found], -1)
        return Normals(mean, variance.maximum(1e-13 * sites.variance))

    def log_likelihood(self, data: LatentData, covariance: Covariance) -> Tensor:
        """The log marginal likelihood at settled sites, where its gradient is that at fixed ones.

        :param covariance: The same as the pool's, with its graph.
        """
        sites, cavities = self.sites, self.cavities
        total = log_evidence(data.likelihood, data.targets, *cavities).sum()
        total = (
            total
            - log_normal((sites.mean - cavities.mean).square(), cavities.variance + sites.variance).sum()
        )
        errors = sites.mean - cavities.times(sites).mean - (data.offsets - data.offsets.detach())
        for function in range(sites.mean.shape[-1]):
            observations = data.observations(sites, function)
            residual = sites.mean[:, function] - data.offsets[:, function]
            if isinstance(posterior := self._posterior(data, observations), TrendPosterior):
                with torch.no_grad():
                    coefficients = posterior.coefficients()[0]
                residual = residual - posterior.features @ coefficients
                if posterior.prior is not None:
                    total = total - (posterior.prior @ coefficients).square().sum() / 2
            total = total + self._log_density(
                covariance, data.pool, observations.noise, residual, errors[:, function]
            )
        return total

    def _log_density(
        self, covariance: Covariance, pool: Pool, noise: Tensor, residual: Tensor, errors: Tensor
    ) -> Tensor:
        """That of one function's pseudo-observations, whose ``errors`` are about the posterior mean."""
        if self._neighbours is None:
            return log_density(NoisyGram(covariance, pool.points, noise), residual)
        cells, density = self._neighbours.of_cells
        cell_noise, means, _ = cells.readings(noise, torch.stack((residual, errors), -1))
        found = density.whiten(NoisyGram(covariance, pool.at(cells.centres), cell_noise), means[:, :1])
        between = -(found.products[0, 0] + found.log_determinant + len(means) * math.log(2 * math.pi)) / 2
        if torch.is_grad_enabled():
            between = between + (link := found.link(noise.new_ones(1), 1.0)) - link.detach()
        within = log_normal(errors.square(), noise).sum() - log_normal(means[:, 1].square(), cell_noise).sum()
        return between + within
