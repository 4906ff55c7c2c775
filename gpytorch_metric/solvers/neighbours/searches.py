"""The ways to choose a design, behind one call."""

from functools import cached_property

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries
from ...inputs import require_choice, require_whole
from .features import FeatureSearch
from .greedy import greedy_designs
from .max_distance import pruned_designs
from .pool import Pool
from .scales import Scales

SEARCHES = ("multiscale", "nearest", "greedy", "max_distance", "features")
_CANDIDATES_PER_PICK = 8
# A search through all points takes long enough for each query to move a progress bar.
_SLOW_QUERIES = 64


def check_search(search: str, size: int, candidates: int | str | None, start: int) -> None:
    """Refuse settings that do not go together."""
    require_whole(size, "size")
    require_whole(start, "start", smallest=0)
    require_choice(search, "search", SEARCHES)
    if candidates is not None and search not in ("greedy", "features"):
        raise ValueError(f'search={search!r} takes no candidates. Leave them out, or use search="greedy".')
    if candidates not in (None, "all"):
        require_whole(candidates, 'candidates, unless it is "all",', size)


class Search:
    """Chooses ``size`` points of a pool for each query.

    :param scales: For ``"multiscale"``, those of the pool.
    """

    def __init__(
        self,
        pool: Pool,
        name: str,
        size: int,
        candidates: int | str | None = None,
        start: int = 0,
        seed: int = 0,
        scales: Scales | None = None,
    ) -> None:
        self.start, self.scales = start, scales
        self.pool, self.name, self.size, self.seed = pool, name, min(size, len(pool)), seed
        wanted = len(pool) if candidates == "all" else int(candidates or _CANDIDATES_PER_PICK * size)
        self.candidates = self.size if name in ("multiscale", "nearest") else min(wanted, len(pool))
        self.takes_all = self.size == len(pool)

    @property
    def queries_per_chunk(self) -> int:
        entries = chunk_entries(self.pool.points.device)
        if self.takes_all:
            return max(entries // self.size, self.size)
        if self.name in ("max_distance", "features") or self.candidates == len(self.pool):
            return _SLOW_QUERIES
        return max(entries // (32 * self.candidates), 1)

    @cached_property
    def _features(self) -> FeatureSearch:
        return FeatureSearch(self.pool, self.seed)

    @torch.no_grad()
    def __call__(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The rows ``(Q, size)`` for prepared queries, and how many points each search examined."""
        pool, size, count = self.pool, self.size, self.candidates
        examined = queries.new_full((len(queries),), count, dtype=torch.long)
        if self.takes_all:
            return torch.arange(size, device=queries.device).expand(len(queries), -1), examined
        if self.scales is not None:
            return self.scales.designs(queries, size), examined
        if self.name == "nearest":
            return pool.most_correlated(queries, size), examined
        if self.name == "max_distance":
            return pruned_designs(pool, queries, size, self.start)
        if count == len(pool):
            rows = None
        elif self.name == "features":
            rows = self._features.survivors(queries, size, count)
        else:
            rows = pool.most_correlated(queries, count)
        return greedy_designs(pool, queries, size, self.start, rows), examined
