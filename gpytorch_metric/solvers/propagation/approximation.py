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
from ..dense.solver import DenseSolver
from ..neighbours.accuracy import DesignError, sufficient_rank
from ..neighbours.cells import Cells, fine_cells
from ..neighbours.density import Densities, Verdict
from ..neighbours.left_out import BlockDesigns, with_far_part
from ..neighbours.local import NeighbourRegression
from ..neighbours.pivots import Features, without_weights
from ..neighbours.pool import Pool
from ..neighbours.scales import Scales
from ..neighbours.settled import Settled
from ..neighbours.vecchia import VecchiaDensity
from .evidence import log_evidence
from .separation import separation_prior
from .sweeps import Normals, matching_sites, propagate
from .targets import class_count, on_latent_scale

# The sites settle this far before the neighbours are chosen for good.
_ROUGH_TOLERANCE = 0.15
# In posterior deviations. A site hardly depends on its cavity, so this is wider than for a prediction.
_CAVITY_TOLERANCE = 0.3
# Each sweep takes a factor, so the dense solver stands in on no more rows than this.
_MOST_DENSE_SWEEPS = 2000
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
    #: The features of a trend, and their names.
    features: tuple[Tensor, list[str]] | None

    def rows(self, rows: Tensor | slice) -> LatentData:
        features = self.features and (self.features[0][rows], self.features[1])
        taken = self.points[rows], self.likelihood, self.targets[rows], self.offsets[rows], features
        return LatentData(self.pool.subset(rows), *taken)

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
    """Who is conditioned on whom, and the pivots. They stay fixed while sites and hyperparameters settle."""

    def __init__(self, pool: Pool, sites: Normals, size: int, neighbours: int, sees_far: bool) -> None:
        # A site that says little now may say more later, so none counts as weaker than the mean.
        precisions = sites.variance.amin(-1).reciprocal()
        self._pool = pool = pool.with_noise(precisions.maximum(precisions.mean()).reciprocal())
        self._neighbours, self._alone = neighbours, Ranks(False, precisions.device)
        settled = Settled(pool, 0, size, sees_far=False)
        self.rank = settled.rank
        if sees_far:
            error_of = DesignError(settled.centres, size)
            self.rank = sufficient_rank(pool, error_of, _CAVITY_TOLERANCE**2, most_dense=_MOST_DENSE_SWEEPS)
        leading = self.rank.pivots.leading
        scales = Scales.of(settled.centres.led_by(leading))
        self.blocks = BlockDesigns(pool.led_by(leading), settled.cells, scales, size, _KEPT_VALUES)
        self._remainder: tuple[Covariance, Pool] | None = None

    def remainder(self, pool: Pool) -> Pool:
        """A pool less the low-rank part. All sweeps under one covariance share it."""
        if self._remainder is None or self._remainder[0] is not pool.covariance:
            self._remainder = (
                pool.covariance,
                pool.less(Features(pool.covariance, self.rank.pivots)(pool.points)),
            )
        return self._remainder[1].with_noise(pool.noise)

    @cached_property
    def of_rows(self) -> VecchiaDensity:
        return Densities(self._pool, self._neighbours).at(self.rank.pivots, self._alone)

    @cached_property
    @torch.no_grad()
    def of_cells(self) -> tuple[Cells, VecchiaDensity | None, Verdict]:
        """Fine cells; their likelihood, unless that is the dense one; and its error."""
        cells = fine_cells(self._pool)
        densities = Densities(cells.centres_of(self._pool), self._neighbours)
        rank = densities.rank(_MOST_DENSE_SWEEPS, densities.may_hide_a_signal())
        return (
            cells,
            None if rank.is_dense else densities.at(rank.pivots, self._alone, rank.widening),
            densities.verdict(rank),
        )


class _BlockPosterior(StoredPosterior):
    """As much of a posterior as cavities take."""

    def __init__(self, neighbours: _Neighbours, pool: Pool, observations: Observations) -> None:
        self._neighbours, self._pool = neighbours, pool.with_noise(observations.noise)
        self.covariance, self.observations = pool.covariance, observations
        self._remainder = neighbours.remainder(self._pool)
        self._features = self._remainder.points[:, pool.points.shape[-1] :]
        self._latest: tuple[Tensor, tuple[Tensor, Tensor, Tensor]] | None = None

    def moments(self, sites: Tensor) -> NoReturn:
        raise NotImplementedError("Blocks predict at the training points alone.")

    def _solved(self, residuals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``without_weights`` for these columns. A trend asks twice for the same."""
        if self._latest is None or self._latest[0] is not residuals:
            pool, rank = self._pool, self._features.shape[-1]
            matrix, joint = (
                NoisyGram(self.covariance, pool.points, pool.noise),
                torch.cat((self._features, residuals), -1),
            )
            products = self._neighbours.of_rows.remainder_products(matrix, joint, rank)
            self._latest = residuals, without_weights(products, rank)
        return self._latest[1]

    def regression(self, residuals: Tensor) -> NeighbourRegression:
        return NeighbourRegression(self.moments, lambda: self._solved(residuals)[0])

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        found = self._neighbours.blocks.leave_out(self._remainder, torch.cat((self._features, residuals), -1))
        return with_far_part(found, *self._solved(residuals)[1:]) if self._features.shape[-1] else found


class Approximation:
    """Sites that follow a model's hyperparameters, each time from where they last settled.

    :param size: The readings that each cavity is predicted from, or ``None`` for all, by the exact posterior.
    :param neighbours: The neighbours of each term of Vecchia's likelihood.
    """

    def __init__(self, data: LatentData, size: int | None, neighbours: int) -> None:
        self._neighbour_count, self.is_exact = neighbours, size is None
        self._neighbours: _Neighbours | None = None
        with torch.no_grad():
            variance = data.pool.covariance.variance(data.pool.points).unsqueeze(-1).expand_as(data.offsets)
            self.cavities = Normals(data.rough_mean(), variance)
            self.sites = matching_sites(data.likelihood, data.targets, self.cavities)
        if size is not None:
            self._choose_neighbours(data, size, sees_far=False)
            self.settle(data, _ROUGH_TOLERANCE)
            self._choose_neighbours(data, size, sees_far=True)

    @torch.no_grad()
    def _choose_neighbours(self, data: LatentData, size: int, sees_far: bool) -> None:
        neighbours = _Neighbours(data.pool, self.sites, size, self._neighbour_count, sees_far)
        self._neighbours, self.is_exact = (
            None if neighbours.rank.is_dense else neighbours,
            neighbours.rank.is_dense,
        )

    @property
    def verdict(self) -> Verdict:
        """Words for the error of ``log_likelihood``, if that is too large."""
        return Verdict() if self._neighbours is None else self._neighbours.of_cells[2]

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
        each = [data.observations(sites, function) for function in range(sites.mean.shape[-1])]
        try:
            found = [self._posterior(data, one).leave_out(one.residual.unsqueeze(-1), None) for one in each]
        except CoefficientAloneError as error:
            raise ValueError(
                "One target alone determines a coefficient of the trend, so the others cannot predict it. "
                "Observe more points, or use fewer covariates."
            ) from error
        variance = torch.stack([one.variance for one in found], -1) - sites.variance
        # Beside a site's own variance, the cavity's may be lost in rounding.
        mean = sites.mean - torch.cat([one.errors for one in found], -1)
        return Normals(mean, variance.maximum(1e-13 * sites.variance))

    def log_likelihood(self, data: LatentData, covariance: Covariance) -> Tensor:
        """The log marginal likelihood at settled sites, where its gradient is that at fixed ones.

        :param covariance: The pool's, with its graph.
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
        """For one function's pseudo-observations, whose ``errors`` are about the posterior mean."""
        if self._neighbours is None:
            return log_density(NoisyGram(covariance, pool.points, noise), residual)
        cells, density, _ = self._neighbours.of_cells
        cell_noise, means, _ = cells.readings(noise, torch.stack((residual, errors), -1))
        matrix = NoisyGram(covariance, pool.at(cells.centres), cell_noise)
        found = (
            DenseSolver(matrix).whiten(means[:, :1])
            if density is None
            else density.whiten(matrix, means[:, :1])
        )
        between = -(found.products[0, 0] + found.log_determinant + len(means) * math.log(2 * math.pi)) / 2
        if torch.is_grad_enabled():
            between = between + (link := found.link(noise.new_ones(1), 1.0)) - link.detach()
        within = log_normal(errors.square(), noise).sum() - log_normal(means[:, 1].square(), cell_noise).sum()
        return between + within
