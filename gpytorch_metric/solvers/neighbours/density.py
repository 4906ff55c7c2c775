"""Vecchia's likelihood of the readings of a pool, at a rank that is enough for it."""

from __future__ import annotations

from copy import copy
from typing import NamedTuple

import torch

from ...compute.ranks import Ranks
from .accuracy import MOST_DENSE_ROWS, Rank, density_error, probed_levels, sufficient_rank
from .blocks import Blocks, Level
from .ordering import max_min_order
from .pivots import Pivots
from .pool import Pool
from .vecchia import VecchiaDensity

# The likelihood may fall short by this many nats for each row, and its optimum then hardly moves.
_NATS_PER_ROW = 1e-3
# A user who asks for fewer neighbours than this wants speed, and the likelihood may fall shorter.
_USUAL_NEIGHBOURS = 24
# Beyond this many rows a finer pass takes seconds, and is made only for an error that is as much larger.
_MANY_ROWS = 20_000
# A fit has not converged if its error is this many times the tolerance, and the share below.
_WORST_RATIO = 4
# That is a share of the nats that the neighbours find.
_WORST_SHARE = 0.01
_MOST_WIDENING = 4
# A signal is weak if the neighbours find fewer nats than this.
_WEAK_NATS = 50
# It is weak too if they miss this share of what they find.
_MISSED_SHARE = 0.03


class Verdict(NamedTuple):
    """Words for the error of a likelihood, if that is above its tolerance."""

    #: For an error that may have moved the optimum, to follow "The fit".
    shortfall: str = ""
    #: For a smaller one.
    remark: str = ""


class Densities:
    """The likelihoods of one pool under any low-rank part.

    :param together: How many rows each point has. They stay in one block, and ``neighbours`` counts points.
    :param ordered: Only about this many points need be in max-min order.
    """

    def __init__(self, pool: Pool, neighbours: int, together: int = 1, ordered: int | None = None) -> None:
        self.pool, self._neighbours, self._together, self._ordered = pool, neighbours, together, ordered
        self._tolerance = max(_NATS_PER_ROW * len(pool), 1) * max(_USUAL_NEIGHBOURS / neighbours, 1) ** 2
        self._blocks: dict[tuple[tuple[int, ...], int], Blocks] = {}
        self._orders: dict[tuple[int, ...], torch.Tensor] = {}
        self._probed: dict[Blocks, list[Level]] = {}

    def under(self, pool: Pool) -> Densities:
        """These likelihoods, with the neighbours that they have so far, under other hyperparameters."""
        twin = copy(self)
        twin.pool = pool
        return twin

    def _blocks_for(self, pivots: Pivots, widening: int) -> Blocks:
        pool = self.pool if self._together == 1 else self.pool.of_points(self.pool.points[:: self._together])
        key = tuple(sorted(pivots.leading)) if pool.has_several_metrics() else (), widening
        if key not in self._blocks:
            led = pool.led_by(pivots.leading)
            if key[0] not in self._orders:
                self._orders[key[0]] = max_min_order(led, self._ordered)[0]
            self._blocks[key] = Blocks(led, self._orders[key[0]], widening * self._neighbours)
        return self._blocks[key]

    def _in_rows(self, levels: list[Level]) -> list[Level]:
        return [level.with_rows(self._together) for level in levels]

    @torch.no_grad()
    def levels(self, pivots: Pivots, widening: int = 1, terms: int | None = None) -> list[Level]:
        """The levels of rows, with about so many terms; by default all."""
        return self._in_rows(self._blocks_for(pivots, widening).levels(terms and terms // self._together))

    def at(self, pivots: Pivots, ranks: Ranks, widening: int = 1) -> VecchiaDensity:
        """The likelihood with all its terms."""
        return VecchiaDensity([self.levels(pivots, widening)], ranks, pivots)

    @torch.no_grad()
    def error(self, pivots: Pivots, widening: int = 1) -> tuple[float, float]:
        """See ``density_error``."""
        if (blocks := self._blocks_for(pivots, widening)) not in self._probed:
            self._probed[blocks] = self._in_rows(probed_levels(blocks))
        return density_error(self.pool, pivots, self._probed[blocks])

    def may_hide_a_signal(self) -> bool:
        """Whether a signal may be weak, or beside another. Its few nats are all that tell its lengthscale."""
        none = Pivots.none(self.pool)
        lost, gained = self.error(none)
        return gained < _WEAK_NATS or lost > _MISSED_SHARE * gained or len(none.points) > 1

    def rank(self, most_dense: int = MOST_DENSE_ROWS, least: int = 0) -> Rank:
        """The low-rank part that the likelihood needs: see ``sufficient_rank``."""
        return sufficient_rank(
            self.pool,
            lambda pivots, widening: self.error(pivots, widening)[0],
            self._tolerance * max(len(self.pool) / _MANY_ROWS, 1),
            _MOST_WIDENING,
            most_dense,
            least,
        )

    def verdict(self, rank: Rank) -> Verdict:
        """What a fit that ends on this approximation has to say of it."""
        if rank.is_dense or rank.error <= self._tolerance:
            return Verdict()
        error = f"a likelihood that is an estimated {rank.error:,.0f} nats short of the exact one"
        gained = self.error(rank.pivots, rank.widening)[1]
        if rank.error <= max(_WORST_RATIO * self._tolerance, _WORST_SHARE * gained):
            return Verdict(remark=f"the fit is on {error}")
        return Verdict(
            f"ended on {error}, at a low rank of {rank.pivots.rank} and {rank.widening * self._neighbours} "
            "neighbours, so the estimates may be off; pass more neighbours, or fit fewer points"
        )
