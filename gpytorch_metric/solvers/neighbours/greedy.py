"""Designs by greedy variance reduction: Proposition 1 of Sung, Gramacy and Haaland."""

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, require_memory, spans
from ...linalg.selection import GreedySelection, reductions
from .pool import Pool

# Gains are compared without their lowest bits, and then the lowest row wins. Rounding differs with the
# number of candidates, and would otherwise decide between the equally good points of a grid.
_LOW_BITS = 2**28 - 1
_TAKEN = -(2**63)


def queries_per_search(candidates: int, size: int, device: torch.device) -> int:
    """How many searches to run at once."""
    return max(2 * chunk_entries(device) // (candidates * size), 1)


def greedy_designs(pool: Pool, queries: Tensor, size: int, start: int, candidates: Tensor | None) -> Tensor:
    """The rows ``(Q, size)`` that each query picks in turn from its ``candidates``, or from all points.

    :param start: This many picks go to the most correlated candidates, whatever they gain.
    """
    count = len(pool) if candidates is None else candidates.shape[-1]
    purpose = f"A greedy search for {size} of {count:,} points"
    require_memory(count * (size + 8), queries, purpose, "Pass fewer candidates, or a smaller size.")
    designs = queries.new_empty(len(queries), size, dtype=torch.long)
    for part in spans(0, len(queries), queries_per_search(count, size, queries.device)):
        designs[part] = _search(
            pool, queries[part], size, start, None if candidates is None else candidates[part]
        )
    return designs


def _search(pool: Pool, queries: Tensor, size: int, start: int, rows: Tensor | None) -> Tensor:
    if rows is None:
        rows = torch.arange(len(pool), device=queries.device).expand(len(queries), -1)
        points, noise = pool.points, pool.noise
    else:
        points, noise = pool.at(rows), pool.noise[rows]

    def with_candidates(others: Tensor) -> Tensor:
        return pool.covariance.between(others if points.dim() == 2 else others.unsqueeze(-2), points).reshape(
            rows.shape
        )

    prior = pool.covariance.variance(points)
    variance = prior.expand(rows.shape).clone(memory_format=torch.contiguous_format)
    cross = with_candidates(queries).unsqueeze(-2).clone()
    likeness = reductions(cross, variance, variance.new_zeros(()), prior)
    search = GreedySelection(variance, noise, prior, size, cross)
    precedence = _LOW_BITS - (rows & _LOW_BITS)
    picks: list[Tensor] = []
    while True:
        gains = likeness.clone() if len(picks) < start else search.gains()
        # Floats of at least zero are ordered as their bits are.
        keys = gains.view(torch.int64).bitwise_and_(~_LOW_BITS).bitwise_or_(precedence)
        best = keys.max(-1, keepdim=True).indices
        picks.append(rows.gather(-1, best))
        if len(picks) == size:
            return torch.cat(picks, -1)
        precedence.scatter_(-1, best, _TAKEN)
        search.pick(best, with_candidates(pool.points[picks[-1].squeeze(-1)]))
