"""The training points of one moment, and all that is computed from them without the targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compute.ranks import Ranks
from ...inference.covariances import NoisyGram
from .blocks import grouped_terms
from .cells import Cells, merged_cells
from .ordering import max_min_order
from .pool import Pool
from .scales import Scales
from .storage import Memory
from .vecchia import VecchiaDensity

# Merging costs a few percent of the posterior's standard deviation at this tolerance, and next to nothing at
# the second, which is for solves on all the cells at once.
_DESIGN_TOLERANCE, _FINE_TOLERANCE = 0.25, 0.03
_FEWEST_CELLS, _FEWEST_FINE_CELLS = 256, 2000
# Up to the last 2^-this of the rows are merged on their own, so that adding one seldom changes the others.
_RECENT_BITS = 8
# The newest rows wait unmerged until they could fill one in this many places of a design.
_UNMERGED_RATIO = 8


def cells_for_designs(pool: Pool, size: int, groups: Tensor | None = None) -> Cells:
    """The cells among which designs of this size are chosen."""
    return merged_cells(pool, _DESIGN_TOLERANCE, max(2 * size, _FEWEST_CELLS), groups)


def fine_cells(pool: Pool) -> Cells:
    """The cells that stand for all the readings in a joint posterior or a likelihood."""
    return merged_cells(pool, _FINE_TOLERANCE, _FEWEST_FINE_CELLS)


def vecchia_density(pool: Pool, neighbours: int, ranks: Ranks) -> VecchiaDensity:
    """Vecchia's likelihood of readings at all the points of a pool."""
    return VecchiaDensity([grouped_terms(pool, max_min_order(pool)[0], neighbours)], ranks)


@dataclass(frozen=True)
class TrainingPoints:
    """A pool with the memory of what earlier calls computed from it."""

    pool: Pool
    memory: Memory
    #: Gives the processes that share a job, which may be on some sites.
    ranks: Callable[..., Ranks]
    #: Those of each term of Vecchia's likelihood.
    neighbours: int
    progress: bool

    def merged(self, size: int) -> tuple[Cells, Scales]:
        """The cells for designs of this size, and the scales of their centres."""
        settled, recent, scales = self._merged_in_parts(size)
        return settled if recent is None else settled.followed_by(recent), scales

    def readings(self, size: int, values: Tensor) -> tuple[Tensor, Tensor, Tensor, Scales]:
        """Those cells' central rows, noise and means of ``values`` ``(n, k)``, and the scales."""
        (settled, recent, scales), noise = self._merged_in_parts(size), self.pool.noise
        count = len(settled.labels)
        first = noise[:count], values[:count]
        found = (
            settled.centres,
            *self.memory.recall(
                f"{values.shape[-1]} readings",
                (size, len(settled.centres)),
                first,
                lambda: [own.clone() for own in settled.readings(*first)[:2]],
            ),
        )
        if recent is not None:
            later = recent.centres + count, *recent.readings(noise[count:], values[count:])[:2]
            found = tuple(map(torch.cat, zip(found, later, strict=True)))
        rows, variances, means = found
        return rows, variances, means, scales

    def _merged_in_parts(self, size: int) -> tuple[Cells, Cells | None, Scales]:
        """The cells of the settled rows, those of any recent ones, and the scales of both."""
        pool, count = self.pool, len(self.pool)
        if count <= size:
            return Cells.of_single_rows(pool), None, Scales(pool, [])
        settled = count - count % 2 ** max(count.bit_length() - 1 - _RECENT_BITS, 0)

        def part(start: int, stop: int) -> Pool:
            return pool.subset(torch.arange(start, stop, device=pool.points.device))

        def of_settled() -> tuple[Cells, Scales]:
            cells = cells_for_designs(part(0, settled), size)
            return cells, Scales.of(pool.subset(cells.centres))

        def of_all() -> tuple[Cells, Cells | None, Scales]:
            cells, scales = self.memory.recall("settled cells", size, [pool.noise[:settled]], of_settled)
            if settled == count:
                return cells, None, scales
            later, stop = part(settled, count), count - (count - settled) % max(size // _UNMERGED_RATIO, 1)
            recent = self.memory.recall(
                "recent cells",
                settled,
                [pool.noise[settled:stop]],
                lambda: merged_cells(part(settled, stop), _DESIGN_TOLERANCE) if stop > settled else None,
            )
            newest = Cells.of_single_rows(part(stop, count))
            recent = newest if recent is None else recent.followed_by(newest)
            return cells, recent, scales.followed_by(later.subset(recent.centres))

        return self.memory.recall("cells", size, [pool.noise], of_all)

    def information(self, residuals: Tensor) -> Tensor:
        """``residuals' B^-1 residuals`` under Vecchia's approximation of the noisy Gram matrix ``B``."""
        pool = self.pool

        def compute() -> Tensor:
            matrix = NoisyGram(pool.covariance, pool.points, pool.noise)
            return vecchia_density(pool, self.neighbours, self.ranks()).whiten(matrix, residuals).products

        return self.memory.recall("information", self.neighbours, [pool.noise, residuals], compute)
