"""Group the terms of Vecchia's likelihood: near points share their neighbours, and so one factorisation.

The order is cut into ever larger levels, and each level into compact blocks. A block is conditioned
on points of the coarser levels and of the blocks before it, so the terms still multiply to one joint density.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, spans, tile_entries
from ...compute.workers import share
from .balls import compact_blocks
from .ordering import Separations, scattered
from .pool import Pool
from .predecessors import predecessors

# A block's neighbours are this many times as many as its own points.
_NEIGHBOURS_PER_POINT = 3
# The first points have no coarser level to lean on. This many blocks' worth are taken jointly.
_HEAD_BLOCKS = 8
# Each level multiplies the number of points by this. At 2, half of a grid is conditioned on a checkerboard.
_GROWTH = 6
# A level's share of a sample goes with this power of its size: only the coarse terms tell of long ranges.
_LEVEL_POWER = 0.6
# A block's neighbours are chosen among this many of each of its points, and all those of its centre.
_OWN_NEIGHBOURS = 8


class Level(NamedTuple):
    """Some blocks of one level."""

    #: Rows of the data, ``(blocks, size)``: the neighbours, and then the block's own points.
    rows: Tensor
    #: How many of a block's rows are its own.
    own: int
    #: How many blocks the whole level has. Those that are here stand for them all.
    total: int

    @property
    def weight(self) -> float:
        return self.total / len(self.rows)

    def with_rows(self, count: int) -> Level:
        """The same blocks, where each point has ``count`` rows in turn."""
        if count == 1:
            return self
        rows = self.rows.unsqueeze(-1) * count + torch.arange(count, device=self.rows.device)
        return Level(rows.flatten(-2), self.own * count, self.total)


def term_count(levels: Sequence[Level]) -> int:
    """How many points' terms are present."""
    return sum(len(level.rows) * level.own for level in levels)


def _quotas(totals: Sequence[int], wanted: float) -> list[int]:
    """How many blocks to take of each level, from the smallest to the largest, for ``wanted`` in all."""
    quotas = {}
    waiting = sorted(range(len(totals)), key=totals.__getitem__)
    for place, level in enumerate(waiting):
        share = totals[level] ** _LEVEL_POWER / sum(
            totals[later] ** _LEVEL_POWER for later in waiting[place:]
        )
        quotas[level] = min(totals[level], max(math.ceil(wanted * share), 1))
        wanted -= quotas[level]
    return [quotas[level] for level in range(len(totals))]


def sampled(levels: Sequence[Level], terms: int) -> list[Level]:
    """About ``terms`` of the terms. A level's blocks are in a scattered order, so its first are a sample."""
    head, *rest = levels
    if not rest or terms >= term_count(levels):
        return list(levels)
    quotas = _quotas([level.total for level in rest], (terms - head.own) / rest[0].own)
    return [head, *(level._replace(rows=level.rows[:n]) for level, n in zip(rest, quotas, strict=True))]


def first_distinct(candidates: Tensor, count: int) -> Tensor:
    """The first ``count`` different values in each row, leaving out -1."""
    values, places = candidates.sort(stable=True)
    unwanted = (values.diff(prepend=values[:, :1] - 1) == 0) | (values < 0)
    return candidates.gather(-1, unwanted.scatter(-1, places, unwanted).argsort(stable=True)[:, :count])


def _neighbours(pool: Pool, order: Tensor, starts: Tensor, size: int) -> Tensor:
    """The rows that the blocks at ``starts`` in the order are conditioned on."""
    count, found = _NEIGHBOURS_PER_POINT * size, []
    each, separations = min(count, _OWN_NEIGHBOURS), Separations(pool)

    def in_chunks(work: Callable[[Tensor], Tensor], blocks: Tensor) -> Tensor:
        chunks = blocks.split(max(4 * tile_entries(order.device) // size**2, 1))
        return torch.cat(list(share(work, chunks, order.device, not pool.covariance.opaque)))

    for part in spans(0, len(starts), 4 * chunk_entries(order.device) // (size * each)):
        start = starts[part]
        places = start.unsqueeze(-1) + torch.arange(size, device=order.device)
        central = start + in_chunks(separations.medoids, order[places])
        nearest = predecessors(pool, order, each, places.flatten(), start.repeat_interleave(size))
        # Each point's nearest come first, then each one's second nearest, and so on.
        nearest = nearest.unflatten(0, places.shape).mT.flatten(1)
        around = predecessors(pool, order, count, central, start)
        found.append(order[in_chunks(partial(first_distinct, count=count), torch.cat((nearest, around), -1))])
    return torch.cat(found)


@torch.no_grad()
def grouped_terms(pool: Pool, order: Tensor, neighbours: int, terms: int | None = None) -> list[Level]:
    """The levels of blocks for an order of the pool's rows. The first is one block without neighbours.

    :param neighbours: Blocks are about as accurate as single points with this many neighbours each.
    :param terms: About how many points' terms to keep; by default all.
    """
    count, size = len(order), neighbours // 2 + 1
    head = count - max(count // size - _HEAD_BLOCKS, 0) * size
    levels = [Level(order[:head].sort().values.unsqueeze(0), head, 1)]
    if head == count:
        return levels
    stops = [count]
    while (coarser := (stops[0] // _GROWTH - head) // size) >= _HEAD_BLOCKS // 2:
        stops.insert(0, head + coarser * size)
    stretches = [slice(*ends) for ends in pairwise([head, *stops])]
    blocks = compact_blocks(Separations(pool).between, [order[stretch] for stretch in stretches], size)
    blocks = blocks[scattered(len(blocks), order.device)]
    level_of = torch.bucketize(order.argsort()[blocks[:, 0]], order.new_tensor(stops), right=True)
    order = torch.cat((order[:head], blocks[level_of.argsort(stable=True)].flatten()))

    totals = [(stretch.stop - stretch.start) // size for stretch in stretches]
    quotas = totals if terms is None or terms >= count else _quotas(totals, (terms - head) / size)
    sides = zip(stretches, quotas, strict=True)
    starts = torch.cat([own.start + size * torch.arange(n, device=order.device) for own, n in sides])
    members = order[starts.unsqueeze(-1) + torch.arange(size, device=order.device)]
    rows = torch.cat((_neighbours(pool, order, starts, size), members), -1)
    return levels + [Level(own, size, total) for own, total in zip(rows.split(quotas), totals, strict=True)]
