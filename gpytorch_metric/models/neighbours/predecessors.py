"""For points in an order, the most correlated of those that come before them."""

import math
from functools import partial

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, spans
from ...compute.workers import share
from .pool import Pool

# Each stretch of the order is searched among the points up to its end, which is this many times its start.
_GROWTH = 1.5


def _before(pool: Pool, count: int, queries: Tensor, limits: Tensor) -> Tensor:
    """The ``count`` most correlated rows below each query's limit. Most rows are below all the limits."""
    found = limits.new_full((len(limits), count), -1)
    pending, width = torch.arange(len(limits), device=limits.device), math.ceil(_GROWTH * count) + 1
    while len(pending):
        width = min(width, len(pool))
        rows = pool.most_correlated(queries[pending], width)
        later = rows >= limits[pending].unsqueeze(-1)
        first = later.argsort(dim=-1, stable=True)[:, :count]
        found[pending, : first.shape[-1]] = rows.masked_fill(later, -1).gather(-1, first)
        pending = pending[(later.sum(-1) > width - count) & (width < len(pool))]
        width *= 2
    return found


def predecessors(
    pool: Pool, order: Tensor, count: int, places: Tensor | None = None, limits: Tensor | None = None
) -> Tensor:
    """The places in ``order`` of each point's ``count`` most correlated predecessors, the best first.

    :param order: Rows of the pool.
    :param places: The places in the order to search for, ``(N,)``; by default all.
    :param limits: For each of them, the place before which its predecessors lie; by default its own.
    :return: ``(N, count)``, filled up with -1 where there are fewer predecessors.
    """
    places = torch.arange(len(order), device=order.device) if places is None else places
    limits = places if limits is None else limits
    found = places.new_full((len(places), count), -1)
    stop = int(limits.max()) if len(limits) else 0
    while stop:
        start = int(stop / _GROWTH) if stop > 4 * count else 0
        own = ((limits > start) & (limits <= stop)).nonzero().squeeze(-1)
        if len(own):
            search = partial(_before, pool.subset(order[:stop]), count)
            # The first chunk plants the trees, which the others then share.
            step = chunk_entries(order.device) // (32 * count)
            first, *parts = (own[part] for part in spans(0, len(own), step))

            def work(part: Tensor, search: partial[Tensor] = search) -> Tensor:
                return search(pool.at(order[places[part]]), limits[part])

            found[first] = work(first)
            for part, rows in zip(
                parts, share(work, parts, order.device, not pool.covariance.opaque), strict=True
            ):
                found[part] = rows
        stop = start
    return found
