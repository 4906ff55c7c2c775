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
from .pool import Pool, first_distinct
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
_NEAREST_OF_EACH = 8


class Level(NamedTuple):
    """Some blocks of one level."""

    #: Rows of the data, ``(blocks, size)``: the neighbours, and then the block's own points.
    rows: Tensor
    #: How many of a block's rows are its members, and not its neighbours.
    members: int
    #: How many blocks the whole level has. Those that are here stand for them all.
    total: int

    @property
    def weight(self) -> float:
        return self.total / len(self.rows)

    def with_rows(self, count: int) -> Level:
        """These blocks, where each point has ``count`` rows in turn."""
        if count == 1:
            return self
        rows = self.rows.unsqueeze(-1) * count + torch.arange(count, device=self.rows.device)
        return Level(rows.flatten(-2), self.members * count, self.total)


def term_count(levels: Sequence[Level]) -> int:
    """How many points' terms are present."""
    return sum(len(level.rows) * level.members for level in levels)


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
    quotas = _quotas([level.total for level in rest], (terms - head.members) / rest[0].members)
    return [head, *(level._replace(rows=level.rows[:n]) for level, n in zip(rest, quotas, strict=True))]


def _neighbours(pool: Pool, order: Tensor, starts: Tensor, size: int, widening: int) -> Tensor:
    """The rows that the blocks at ``starts`` in the order are conditioned on, filled up with -1."""
    count, found = widening * _NEIGHBOURS_PER_POINT * size, []
    each, separations = min(count, widening * _NEAREST_OF_EACH), Separations(pool)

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
        found.append(in_chunks(partial(first_distinct, count=count), torch.cat((nearest, around), -1)))
    # Where there are too few earlier points, the list ends in repeats.
    chosen = torch.cat(found)
    return order[chosen].where(torch.arange(count, device=order.device) < starts.unsqueeze(-1), -1)


class Blocks:
    """An order of a pool's rows, cut into levels of blocks.

    :param neighbours: Blocks are about as accurate as single points with this many neighbours each.
    """

    @torch.no_grad()
    def __init__(self, pool: Pool, order: Tensor, neighbours: int) -> None:
        self._home, pool = order.device, pool.for_searches()
        order = order.to(pool.points.device)
        count, size = len(order), neighbours // 2 + 1
        head = count - max(count // size - _HEAD_BLOCKS, 0) * size
        self._pool, self._order, self.size, self.head = pool, order, size, head
        self._stretches: list[slice] = []
        if head == count:
            return
        stops = [count]
        while (coarser := (stops[0] // _GROWTH - head) // size) >= _HEAD_BLOCKS // 2:
            stops.insert(0, head + coarser * size)
        self._stretches = [slice(*ends) for ends in pairwise([head, *stops])]
        blocks = compact_blocks(Separations(pool).between, [order[rows] for rows in self._stretches], size)
        blocks = blocks[scattered(len(blocks), order.device)]
        level_of = torch.bucketize(order.argsort()[blocks[:, 0]], order.new_tensor(stops), right=True)
        self._order = torch.cat((order[:head], blocks[level_of.argsort(stable=True)].flatten()))

    @torch.no_grad()
    def levels(self, terms: int | None = None, widening: int = 1) -> list[Level]:
        """The levels with their neighbours. The first is one block without any.

        :param terms: About how many points' terms to keep; by default all.
        :param widening: A factor on the number of neighbours. The usual ones come first, and -1 fills up.
        """
        order, size, head = self._order, self.size, self.head
        levels = [Level(order[:head].sort().values.unsqueeze(0).to(self._home), head, 1)]
        if not self._stretches:
            return levels
        totals = [(stretch.stop - stretch.start) // size for stretch in self._stretches]
        quotas = totals if terms is None or terms >= len(order) else _quotas(totals, (terms - head) / size)
        sides = zip(self._stretches, quotas, strict=True)
        starts = torch.cat([rows.start + size * torch.arange(n, device=order.device) for rows, n in sides])
        members = order[starts.unsqueeze(-1) + torch.arange(size, device=order.device)]
        rows = torch.cat((_neighbours(self._pool, order, starts, size, widening), members), -1).to(self._home)
        return levels + [Level(part, size, n) for part, n in zip(rows.split(quotas), totals, strict=True)]


def grouped_terms(pool: Pool, order: Tensor, neighbours: int, terms: int | None = None) -> list[Level]:
    """``Blocks.levels`` at once."""
    return Blocks(pool, order, neighbours).levels(terms)
