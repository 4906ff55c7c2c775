"""Vecchia's likelihood of the readings of a pool, at a rank that is enough for it."""

from __future__ import annotations

import torch

from ...compute.ranks import Ranks
from .accuracy import MOST_DENSE_ROWS, DensityError, Rank, sufficient_rank
from .blocks import Blocks, Level
from .ordering import max_min_order
from .pivots import Pivots
from .pool import Pool
from .vecchia import VecchiaDensity

# The likelihood may fall short by this many nats for each row. Its optimum then moves by less than one.
_NATS_PER_ROW = 1e-3
# Neighbours alone will do for a single term if they miss no more than this share of what they find.
_MISSED_SHARE = 0.003


def density_tolerance(count: int) -> float:
    """The nats by which the likelihood of so many rows may fall short."""
    return max(_NATS_PER_ROW * count, 1.0)


class Densities:
    """The likelihoods of one pool under any low-rank part.

    :param together: How many rows each point has. They stay in one block, and ``neighbours`` counts points.
    :param ordered: Only about this many points need be in max-min order.
    """

    def __init__(self, pool: Pool, neighbours: int, together: int = 1, ordered: int | None = None) -> None:
        self.pool, self._neighbours, self._together, self._ordered = pool, neighbours, together, ordered
        self._blocks: dict[tuple[int, ...], Blocks] = {}
        self.error = DensityError(pool, self.blocks, together)

    @torch.no_grad()
    def blocks(self, leading: tuple[int, ...]) -> Blocks:
        """The blocks of points whose neighbours follow these terms."""
        pool = self.pool if self._together == 1 else self.pool.of_points(self.pool.points[:: self._together])
        led = pool.led_by(leading)
        if (key := leading if led.terms else ()) not in self._blocks:
            self._blocks[key] = Blocks(led, max_min_order(led, self._ordered)[0], self._neighbours)
        return self._blocks[key]

    def levels(self, pivots: Pivots, terms: int | None = None) -> list[Level]:
        """The levels of rows, with about so many terms."""
        levels = self.blocks(pivots.leading).levels(terms and terms // self._together)
        return [level.with_rows(self._together) for level in levels]

    def at(self, pivots: Pivots, ranks: Ranks) -> VecchiaDensity:
        """The likelihood with all its terms."""
        return VecchiaDensity([self.levels(pivots)], ranks, pivots)

    @torch.no_grad()
    def rank(self, most_dense: int = MOST_DENSE_ROWS, least: int = 0) -> Rank:
        """The low-rank part that the likelihood needs: see ``sufficient_rank``.

        A weak signal is small in nats, and yet all that tells its lengthscale. It shows in the share that
        the neighbours miss, unless another term hides it.
        """
        none, tolerance = Pivots.none(self.pool), density_tolerance(len(self.pool))
        error = self.error(none)
        if len(none.points) > 1 or error > _MISSED_SHARE * self.error.gain:
            least = max(least, 1)
        return sufficient_rank(
            self.pool,
            lambda pivots: self.error(pivots) if pivots.rank else error,
            tolerance,
            most_dense,
            least,
        )
