"""For points in an order, the most correlated of those that come before them."""

import math
from itertools import chain

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, tile_entries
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
    :param limits: For each of them, the place before which its predecessors lie; by default its place.
    :return: ``(N, count)``, filled up with -1 where there are fewer predecessors.
    """
    home, pool = order.device, pool.for_searches()
    order = order.to(device := pool.points.device)
    places = torch.arange(len(order), device=device) if places is None else places.to(device)
    limits = places if limits is None else limits.to(device)
    found = places.new_full((len(places), count), -1)
    stop = int(limits.max()) if len(limits) else 0
    stretches = []
    while stop:
        start = int(stop / _GROWTH) if stop > 4 * count else 0
        if len(within := ((limits > start) & (limits <= stop)).nonzero().squeeze(-1)):
            stretches.append((stop, within))
        stop = start

    def search(job: tuple[Pool, Tensor]) -> Tensor:
        earlier, chunk = job
        return _before(earlier, count, pool.at(order[places[chunk]]), limits[chunk])

    def planted(stretch: tuple[int, Tensor]) -> list[tuple[Pool, Tensor]]:
        """The chunks of a stretch, with the trees that they share. One query plants those."""
        earlier, within = pool.subset(order[: stretch[0]]), stretch[1]
        if len(chunks := within.split(max(chunk_entries(order.device) // (32 * count), 1))) > 1:
            search((earlier, within[:1]))
        return [(earlier, chunk) for chunk in chunks]

    # On little work, workers mostly wait for each other's hold on the interpreter.
    safe = not pool.covariance.opaque and found.numel() > tile_entries(order.device)
    jobs = list(chain.from_iterable(share(planted, stretches, order.device, safe)))
    for (_, chunk), rows in zip(jobs, share(search, jobs, order.device, safe), strict=True):
        found[chunk] = rows
    return found.to(home)
