"""The posterior of a local GP: at each site, the exact one given that site's design."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from torch import Tensor
from tqdm.auto import tqdm

from ...compute.batches import unexpand
from ...compute.ranks import Ranks
from ...compute.sizes import require_memory, spans
from ...inference.covariances import Covariance
from ...inference.moments import ConditionalMoments, Moments
from ...inference.noise import training_noise
from ...inference.protocols import LeftOut, Observations, Regression, StoredPosterior
from ..likelihoods import NoiseFunction
from ..ready_made import in_chunks, require_points
from . import kriging
from .kriging import Neighbourhoods
from .lengthscales import LocalLengthscales
from .searches import Search

_PROGRESS_DELAY_SECONDS = 2.0


class LocalData(NamedTuple):
    """A model's observations, whose noise and prior mean are computed only for the rows in use."""

    x: Tensor
    targets: Tensor
    known_noise: Tensor | None
    mean: Mean
    likelihood: Likelihood

    def noise_at(self, rows: Tensor | slice) -> Tensor:
        """The variances of some rows, which are flat."""
        if self.known_noise is not None:
            return (self.known_noise[rows] + self.likelihood.second_noise).double()
        x = self.x[rows]
        if isinstance(self.likelihood, NoiseFunction):
            return in_chunks(lambda part: training_noise(self.likelihood, (part,)), x).double()
        return unexpand(training_noise(self.likelihood, (x,)), 0).double().expand(len(x))

    @torch.no_grad()
    def noise(self) -> Tensor:
        return self.noise_at(slice(None))

    def neighbourhoods(self, points: Tensor, rows: Tensor) -> Neighbourhoods:
        """The data in some ``rows``, given all prepared ``points``."""
        flat = rows.flatten()
        residual = self.targets[rows].double() - self.mean(self.x[flat]).reshape(rows.shape)
        return Neighbourhoods(rows, points[rows], self.noise_at(flat).reshape(rows.shape), residual)


class MarginalMoments(ConditionalMoments):
    """Means and variances, as the two columns of ``both``, and no covariances."""

    def __init__(self, both: Tensor) -> None:
        self.both, self.like, self.shape = both, both, both.shape[:-1]

    def mean(self) -> Tensor:
        return self.both[..., 0]

    def variance(self) -> Tensor:
        return self.both[..., 1]

    def covariance(self) -> Tensor:
        raise NotImplementedError("A LocalGP has no covariance between points.")

    def at(self, rows: slice) -> Moments:
        return MarginalMoments(self.both[..., rows, :])


class LocalPosterior(StoredPosterior):
    """Predictions that are differentiable in the sites at fixed designs.

    :param ranks: Gives the processes that share the work on some sites.
    """

    cache = None

    def __init__(
        self,
        data: LocalData,
        search: Search,
        refit: LocalLengthscales | None,
        ranks: Callable[[Tensor], Ranks],
        progress: bool,
    ) -> None:
        self.data, self.search, self.refit, self.ranks, self.progress = data, search, refit, ranks, progress

    @property
    def covariance(self) -> Covariance:
        return self.search.pool.covariance

    @cached_property
    @torch.no_grad()
    def observations(self) -> Observations:
        data = self.data
        return Observations(
            data.x, self.search.pool.noise, data.targets.double() - in_chunks(data.mean, data.x)
        )

    def moments(self, sites: Tensor) -> MarginalMoments:
        return MarginalMoments(self._for_each(sites, 2, self._predict))

    def designs(self, sites: Tensor) -> Tensor:
        """For each site its design's rows, then how many were examined, and the lengthscale's factor."""
        return self._for_each(sites, self.search.size + 2, self._describe)

    def regression(self, residuals: Tensor) -> Regression:
        raise NotImplementedError("A LocalGP takes no Trend yet.")

    @torch.no_grad()
    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        """Each design is of the most correlated points outside the group."""
        pool, (_, noise, residual) = self.search.pool, self.observations
        own = torch.arange(len(pool), device=noise.device)
        groups = own if groups is None else groups
        sizes, moments = groups.bincount(), noise.new_zeros(len(pool), 2)
        moments[:, 1] = self.covariance.variance(pool.points)
        small = sizes <= min(self.search.size, len(pool) - self.search.size)
        for part in own[small[groups]].split(self.search.queries_per_chunk) if small.any() else ():
            rows = pool.most_correlated(pool.points[part], self.search.size + int(sizes[small].max()))
            order = (groups[rows] == groups[part, None]).argsort(dim=-1, stable=True)
            moments[part] = self._krige(
                pool.points[part], rows.gather(-1, order[:, : self.search.size]), False
            )
        for group in (~small & (sizes < len(pool))).nonzero().flatten().tolist():
            others = own[groups != group]
            rest, size = pool.subset(others), min(self.search.size, len(others))
            for part in own[groups == group].split(self.search.queries_per_chunk):
                rows = others[rest.most_correlated(pool.points[part], size)]
                moments[part] = self._krige(pool.points[part], rows, size == len(others))
        return LeftOut((residual - moments[:, 0]).unsqueeze(-1), moments[:, 1] + noise)

    def _for_each(self, sites: Tensor, width: int, work: Callable[[Tensor], Tensor]) -> Tensor:
        """``width`` numbers for each site, from ``work`` on chunks of prepared ones."""
        ranks, search, flat = self.ranks(sites), self.search, sites.flatten(0, -2)
        require_points(self.covariance, sites)

        def own_share() -> Tensor:
            require_memory(4 * search.size**2, search.pool.points, "A design", "Pass a smaller size.")
            results = flat.new_zeros(len(flat), width, dtype=torch.float64)
            for part in self._chunks(ranks, len(flat), search.queries_per_chunk):
                results[part] = work(self.covariance.prepare(flat[part].double()))
            return results

        return ranks.total(own_share).unflatten(0, sites.shape[:-1])

    def _chunks(self, ranks: Ranks, count: int, step: int) -> Iterator[slice]:
        own = ranks.share(count)
        with tqdm(
            total=own.stop - own.start,
            desc="Predicting",
            unit=" points",
            delay=_PROGRESS_DELAY_SECONDS,
            leave=False,
            disable=not self.progress or ranks.rank > 0,
        ) as bar:
            for part in spans(own.start, own.stop, step):
                yield part
                bar.update(part.stop - part.start)

    def _tiles(self, rows: Tensor, shared: bool) -> Iterator[tuple[slice, Neighbourhoods]]:
        """The data of some designs at a time; or of just one, if all are ``shared``."""
        step = len(rows) if shared else kriging.designs_per_tile(rows.shape[-1], rows.device)
        for part in spans(0, len(rows), step):
            with torch.no_grad():
                own = self.data.neighbourhoods(self.search.pool.points, rows[:1] if shared else rows[part])
            yield part, own

    def _krige(self, queries: Tensor, rows: Tensor, shared: bool) -> Tensor:
        posterior = self.refit.posterior if self.refit else partial(kriging.posterior, self.covariance)
        moments = [
            posterior(own, queries[part].unflatten(0, (len(own.rows), -1))).flatten(0, 1)
            for part, own in self._tiles(rows, shared)
        ]
        return torch.cat(moments)

    def _predict(self, queries: Tensor) -> Tensor:
        return self._krige(queries, self.search(queries.detach())[0], self.search.takes_all)

    def _describe(self, queries: Tensor) -> Tensor:
        rows, examined = self.search(queries)
        factors = queries.new_ones(len(queries))
        if self.refit:
            for part, own in self._tiles(rows, self.search.takes_all):
                factors[part] = self.refit.factors(own)
        return torch.column_stack((rows, examined, factors))
