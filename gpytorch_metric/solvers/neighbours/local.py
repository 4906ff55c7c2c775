"""The posterior of a local GP: at each site, the exact one given that site's design."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...inference.moments import ConditionalMoments, Moments
from ...inference.protocols import LeftOut, Observations, StoredPosterior
from ..choice import condition
from .cells import Cells, cells_for_designs
from .left_out import BlockDesigns, with_far_part
from .lengthscales import LocalLengthscales
from .predictor import Predictor
from .searches import Search
from .storage import Memory
from .training import Split, TrainingPoints

# Up to this many groups are each left out of a posterior of their own.
_MOST_REBUILDS = 32


class DesignSettings(NamedTuple):
    """The arguments of ``LocalGP`` that say how a design is chosen."""

    search: str
    size: int
    candidates: int | str | None = None
    start: int = 0
    seed: int = 0


class MarginalMoments(ConditionalMoments):
    """Means and variances, computed when they are first asked for, and no covariances."""

    def __init__(self, posterior: LocalPosterior, sites: Tensor) -> None:
        self._posterior, self._sites, self.shape = posterior, sites, sites.shape[:-1]
        self.like = sites.new_empty(0, dtype=torch.float64)

    @cached_property
    def _both(self) -> Tensor:
        return self._posterior.predict(self._posterior.observations.residual.unsqueeze(-1), self._sites)

    def mean(self) -> Tensor:
        return self._both[..., 0]

    def variance(self) -> Tensor:
        known = self._posterior.known_variance(self._sites)
        return self._both[..., 1] if known is None else known

    def covariance(self) -> Tensor:
        raise NotImplementedError("A LocalGP has no covariance between points. Use a VecchiaGP.")

    def at(self, rows: slice) -> Moments:
        return MarginalMoments(self._posterior, self._sites[..., rows, :])


class NeighbourRegression(NamedTuple):
    """A ``Regression`` from two functions."""

    means: Callable[[Tensor], Tensor]
    information: Callable[[], Tensor]

    def __call__(self, sites: Tensor) -> Tensor:
        return self.means(sites)


class LocalPosterior(StoredPosterior):
    """Predictions that are differentiable in the sites at fixed designs.

    :param sees_far: Whether a low-rank part may join the designs, which must be ``"multiscale"``.
    """

    #: It takes sites of any float type a chunk at a time, so the model need not copy them.
    reads_in_chunks = True

    def __init__(
        self,
        training: TrainingPoints,
        observations: Observations,
        settings: DesignSettings,
        refit: LocalLengthscales | None = None,
        sees_far: bool = False,
    ) -> None:
        self.training, self.observations, self.settings, self.refit = training, observations, settings, refit
        self.covariance = training.pool.covariance
        self._merges, self._exact = settings.search == "multiscale", len(training.pool) <= settings.size
        self.sees_far = sees_far and not self._exact
        self._latest: tuple[Tensor, Tensor] | None = None

    @cached_property
    def split(self) -> Split:
        """The training points, settled and loose."""
        return self.training.split(self.settings.size, self.sees_far)

    @property
    def needs_dense(self) -> bool:
        """Whether the designs fall short at any rank that is faster than the dense solver."""
        return self.sees_far and self.split.settled.rank.is_dense

    def _predictor(self, search: Search, rows: Tensor, noise: Tensor) -> Predictor:
        return Predictor(search, rows, noise, self.training.ranks, self.training.progress, self.refit)

    def _with_readings(self, residuals: Tensor, widening: int = 1) -> tuple[Predictor, Tensor]:
        """The predictor from designs alone, and its readings of the residuals."""
        pool, residuals = self.training.pool, residuals.detach()
        if not self._merges or self._exact:
            rows = torch.arange(len(pool), device=residuals.device)
            return self._predictor(Search(pool, *self.settings), rows, self.observations.noise), residuals
        rows, noise, values, scales = self.split.readings(residuals)
        settings = self.settings._replace(size=widening * self.settings.size)
        return self._predictor(Search(scales.pool, *settings, scales), rows, noise), values

    def predict(self, residuals: Tensor, sites: Tensor, together: int = 1) -> Tensor:
        """At each site, the mean for each column of ``residuals``, and then the variance.

        :param together: How many consecutive sites share a design.
        """
        far = self.split.far_part(residuals) if self.sees_far else None
        predictor, values = self._with_readings(
            residuals, self.split.settled.rank.widening if self.sees_far else 1
        )
        return replace(predictor, together=together, far=far)(sites, values)

    def loose_means(self, residuals: Tensor, sites: Tensor) -> Tensor:
        """The means from designs alone, for residuals that are zero in the settled rows."""
        rows, noise, values, scales = self.split.readings(residuals, loose_only=True)
        found = self._predictor(Search(scales.pool, *self.settings, scales), rows, noise)(sites, values)
        self._latest = sites, found[..., -1]
        return found[..., :-1]

    def moments(self, sites: Tensor) -> MarginalMoments:
        return MarginalMoments(self, sites)

    def designs(self, sites: Tensor) -> Tensor:
        """For each site its design's rows, then how many were examined, and the lengthscale's factor."""
        predictor, values = self._with_readings(self.observations.residual.unsqueeze(-1))
        return predictor.designs(sites, values)

    def information(self, residuals: Tensor) -> Tensor:
        """``residuals' B^-1 residuals`` for the noisy Gram matrix ``B``."""
        if self._exact:
            return condition(self.covariance, self.observations).regression(residuals).information()
        return self.split.information(residuals)

    def regression(self, residuals: Tensor) -> NeighbourRegression:
        def means(sites: Tensor) -> Tensor:
            found = self.predict(residuals, sites)
            # A trend asks for the variance at the same sites next, which would repeat all the work.
            self._latest = sites, found[..., -1]
            return found[..., :-1]

        return NeighbourRegression(means, partial(self.information, residuals))

    def known_variance(self, sites: Tensor) -> Tensor | None:
        """The variance at these sites, if a regression has just found it."""
        latest = self._latest
        return latest[1] if latest is not None and latest[0].is_set_to(sites) else None

    @torch.no_grad()
    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        if self._exact and not self.refit:
            return condition(self.covariance, self.observations).leave_out(residuals, groups)
        pool, size = self.training.pool, self.settings.size
        if groups is None and self._merges and not self.refit:
            split = self.split.whole()
            settled, far = split.settled, split.far_part(residuals)
            blocks = BlockDesigns(
                settled.led(pool), settled.cells, settled.scales, settled.rank.widening * size
            )
            columns = torch.cat((settled.features, residuals), -1)
            found = blocks.leave_out(pool.less(settled.features), columns)
            return found if far is None else with_far_part(found, far.lower, far.means)
        groups = torch.arange(len(pool), device=residuals.device) if groups is None else groups
        moments = self._without_groups(residuals, groups)
        return LeftOut(residuals - moments[:, :-1], moments[:, -1] + pool.noise)

    def _without_groups(self, residuals: Tensor, groups: Tensor) -> Tensor:
        """Each point's prediction from the readings of the other groups."""
        pool, size = self.training.pool, self.settings.size
        found = residuals.new_zeros(len(pool), residuals.shape[-1] + 1)
        found[:, -1] = self.covariance.variance(pool.points)
        sizes = groups.bincount()
        small = torch.zeros_like(sizes, dtype=torch.bool)
        if len(sizes) > _MOST_REBUILDS:
            # A group of few readings is passed over in a longer list of neighbours.
            cells = cells_for_designs(pool, size, groups) if self._merges else Cells.of_single_rows(pool)
            search, owners = Search(pool.subset(cells.centres), "nearest", size), groups[cells.centres]
            noise, values, _ = cells.readings(self.observations.noise, residuals)
            predictor = self._predictor(search, cells.centres, noise)
            counts = owners.bincount()
            small = counts <= size
            longest = int(counts.where(small, 0).max())
            size = min(size, len(owners) - longest)
            for part in small[groups].nonzero()[:, 0].split(search.queries_per_chunk) if longest else ():
                chosen = search.pool.most_correlated(pool.at(part), size + longest)
                order = (owners[chosen] == groups[part, None]).argsort(dim=-1, stable=True)
                found[part] = predictor.krige(pool.at(part), chosen.gather(-1, order[:, :size]), values)
        for group in (~small & (sizes < len(pool))).nonzero()[:, 0].tolist():
            inside, others = groups == group, (groups != group).nonzero()[:, 0]
            training = replace(self.training, pool=pool.subset(others), memory=Memory({}, []))
            observations = self.observations.rows(others)
            rest = LocalPosterior(training, observations, self.settings, self.refit, self.sees_far)
            found[inside] = rest.predict(residuals[others], self.observations.sites[inside])
        return found
