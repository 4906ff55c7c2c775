"""Krige each of many sites from its own design, in chunks that workers and ranks share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...compute.progress import optional_bar
from ...compute.ranks import Ranks
from ...compute.sizes import require_memory, spans
from ...compute.workers import share
from ...inference.chunks import require_points
from . import kriging
from .kriging import FarPart, Neighbourhoods
from .lengthscales import LocalLengthscales
from .searches import Search


@dataclass(frozen=True)
class Predictor:
    """Predictions from the readings of a search's pool, differentiable in the sites at fixed designs."""

    search: Search
    #: The row of the training data at which each reading is.
    rows: Tensor
    noise: Tensor
    #: Gives the processes that share the work on some sites.
    ranks: Callable[[Tensor], Ranks]
    progress: bool
    refit: LocalLengthscales | None = None
    #: How many consecutive sites share a design.
    together: int = 1
    #: A low-rank part, given the values that are passed.
    far: FarPart | None = None

    def __call__(self, sites: Tensor, values: Tensor) -> Tensor:
        """At each site, the mean for each column of the readings' ``values``, and then the variance."""

        def predict(queries: Tensor) -> Tensor:
            chosen = self.search(queries.detach()[:: self.together])[0]
            return self.krige(queries, chosen, values, self.search.takes_all)

        return self._for_each(sites, values.shape[-1] + 1, predict)

    def designs(self, sites: Tensor, values: Tensor) -> Tensor:
        """For each site its design's rows, then how many were examined, and the lengthscale's factor."""

        def describe(queries: Tensor) -> Tensor:
            chosen, examined = self.search(queries)
            factors = queries.new_ones(len(queries))
            if self.refit:
                for part, data in self._tiles(chosen, values, self.search.takes_all):
                    factors[part] = self.refit.factors(data)
            return torch.column_stack((self.rows[chosen], examined, factors))

        return self._for_each(sites, self.search.size + 2, describe)

    def krige(self, queries: Tensor, chosen: Tensor, values: Tensor, shared: bool = False) -> Tensor:
        """Predict prepared queries from given designs; or all from the first, if ``shared``."""
        plain = partial(kriging.posterior, self.search.pool.covariance, far=self.far)
        posterior = self.refit.posterior if self.refit else plain
        grouped = queries.unflatten(0, (len(chosen), -1))
        moments = [
            posterior(data, grouped[part].reshape(len(data.rows), -1, queries.shape[-1])).flatten(0, 1)
            for part, data in self._tiles(chosen, values, shared)
        ]
        return torch.cat(moments)

    def _tiles(self, chosen: Tensor, values: Tensor, shared: bool) -> Iterator[tuple[slice, Neighbourhoods]]:
        step = len(chosen) if shared else kriging.designs_per_tile(chosen.shape[-1], chosen.device)
        for part in spans(0, len(chosen), step):
            at = chosen[:1] if shared else chosen[part]
            yield part, Neighbourhoods(self.rows[at], self.search.pool.at(at), self.noise[at], values[at])

    def _for_each(self, sites: Tensor, width: int, work: Callable[[Tensor], Tensor]) -> Tensor:
        """``width`` numbers for each site, from ``work`` on chunks of prepared ones."""
        ranks, search, flat = self.ranks(sites), self.search, sites.flatten(0, -2)
        covariance = search.pool.covariance
        require_points(covariance, sites)

        def chunk(part: slice) -> Tensor:
            return work(covariance.prepare(flat[part].double()))

        def this_ranks_share() -> Tensor:
            require_memory(4 * search.size**2, search.pool.points, "A design", "Pass a smaller size.")
            results, each = flat.new_zeros(len(flat), width, dtype=torch.float64), self.together
            mine = ranks.share(len(flat) // each)
            parts = list(spans(each * mine.start, each * mine.stop, each * search.queries_per_chunk))
            if len(parts) > 1:
                # This plants the trees, which the workers then share.
                search(covariance.prepare(flat[:1].detach().double()))
            if search.takes_all:
                # One large matrix makes good use of torch's own threads.
                found = map(chunk, parts)
            else:
                found = share(chunk, parts, flat.device, not (covariance.opaque or self.refit))  # type: ignore[assignment]
            with optional_bar(
                self.progress and not ranks.rank, "Predicting", "points", mine.stop - mine.start
            ) as bar:
                for part, values in zip(parts, found, strict=True):
                    results[part] = values
                    bar.update(len(values) // each)
            return results

        return ranks.total(this_ranks_share).unflatten(0, sites.shape[:-1])
