"""How large a low-rank part has to be: it grows until more neighbours would not change the answer.

The test needs no targets, and no pass over the data. If further readings lower a conditional variance by a
small share, then that share is also the mean square by which they move the mean, in its variance, and twice
the nats that they add to a log-density.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.memory import free_bytes
from ...compute.sizes import chunk_entries, spans
from ...linalg.batched import noisy_factor
from .blocks import Blocks
from .ordering import scattered
from .pivots import Features, Pivots, growing_pivots
from .pool import Pool, first_distinct
from .scales import Scales

#: The dense solver may run on up to this many rows, where neighbours and a low rank do not suffice.
MOST_DENSE_ROWS = 8192
# From one pivot in this many rows on, the dense solver is about as fast.
_ROWS_PER_PIVOT = 8
_MOST_PIVOTS = 2048
# The most features, of all rows together.
_MOST_FEATURES = 2**26
# So many arrays of all the features are held at once.
_FEATURE_COPIES = 6
# Where no rank is enough, the smallest will do whose error is within this factor of the least.
_NEAR_ENOUGH = 1.25
# Neighbours are compared with this many times as many.
_WIDER_DESIGNS = 3
_WIDER_BLOCKS = 6
# The designs and the terms of the likelihood on which they are compared.
_PROBES = 32
_PROBED_TERMS = 640
# Every other probe is in a gap: it goes without this many of its neighbours.
_GAP = 8
# The wider neighbours show about this share of what all the other readings would add.
_VISIBLE_SHARE = 0.5


class Rank(NamedTuple):
    """A low-rank part, and the estimate of the error that is left."""

    pivots: Pivots
    error: float
    #: Whether the dense solver should run in its place.
    is_dense: bool = False


def _has_room(entries: int, like: Tensor) -> bool:
    return entries * like.element_size() <= free_bytes(like.device)[0]


@torch.no_grad()
def sufficient_rank(
    pool: Pool,
    error_of: Callable[[Pivots], float],
    tolerance: float,
    most_dense: int = MOST_DENSE_ROWS,
    least: int = 0,
) -> Rank:
    """The smallest low-rank part whose error is within the tolerance, or else the best that can be had.

    :param most_dense: On up to this many rows, the dense solver is better than a part that falls short.
    :param least: The least rank that will do, if any larger one can be had.
    """
    count, tried = len(pool), []
    most = min(count // _ROWS_PER_PIVOT, _MOST_PIVOTS, _MOST_FEATURES // count)
    for pivots in growing_pivots(pool):
        if tried and not _has_room(_FEATURE_COPIES * count * pivots.rank, pool.points):
            break
        tried.append(Rank(pivots, error_of(pivots)))
        if (tried[-1].error <= tolerance and pivots.rank >= least) or pivots.rank + pivots.next_growth > most:
            break
    if tried[-1].error <= tolerance:
        return tried[-1]
    tried = [rank for rank in tried if rank.pivots.rank >= least] or tried
    best = next(rank for rank in tried if rank.error <= _NEAR_ENOUGH * min(other.error for other in tried))
    fits = count <= most_dense and _has_room(2 * count**2, pool.points)
    return best._replace(is_dense=fits)


def _variances(pool: Pool, pivots: Pivots, rows: Tensor, noise: Tensor, narrow: int, members: int) -> Tensor:
    """What the low-rank part leaves of the variances of the last ``members`` of each set of ``rows``.

    :param rows: ``(B, s)``, in which -1 is filling.
    :return: ``(2, B, members)``: given the first ``narrow`` rows, and given all before them. A matrix that
        cannot be factored gives NaN.
    """
    size, found = rows.shape[-1], []
    distinct, places = rows.clamp_min(0).unique(return_inverse=True)
    points = pool.at(distinct)
    features = Features(pool.covariance, pivots)(points)
    few = torch.cat([torch.arange(*ends, device=rows.device) for ends in ((narrow,), (size - members, size))])
    for part in spans(0, len(rows), chunk_entries(rows.device) // (8 * size**2)):
        used, near, among = rows[part] >= 0, features[places[part]], points[places[part]]
        gram = pool.covariance.between(among, among).baddbmm(near, near.mT, alpha=-1)
        if not used.all():
            gram = gram * (used.unsqueeze(-1) & used.unsqueeze(-2))
        diagonal = noise[part].where(used, 1)
        factors = noisy_factor(gram[:, few[:, None], few], diagonal[:, few]), noisy_factor(gram, diagonal)
        last = [
            lower.diagonal(dim1=-2, dim2=-1)[:, -members:].where(sound.all(-1, True), torch.nan)
            for lower, sound in factors
        ]
        found.append(torch.stack(last).square())
    return torch.cat(found, 1)


class DesignError:
    """The root mean square distance of local means from the exact ones, in posterior standard deviations.

    :param pool: The readings that designs of this ``size`` are chosen from.
    """

    def __init__(self, pool: Pool, size: int) -> None:
        self._pool, self._size = pool, size
        self._designs: dict[tuple[int, ...], Tensor] = {}
        self._without_pivots: Tensor | None = None

    def _rows(self, leading: tuple[int, ...]) -> Tensor:
        """For each probe its design, the further rows of the wider one, and its own row."""
        pool, size = self._pool, self._size
        scales, probes = (
            Scales.of(pool.led_by(leading)),
            scattered(len(pool), pool.points.device, 1)[:_PROBES],
        )
        queries, wide = pool.at(probes), min(_WIDER_DESIGNS * size, len(pool) - _GAP)
        hidden = scales.pool.most_correlated(queries, _GAP)
        hidden[::2] = hidden[::2, :1]
        lists = torch.cat([scales.designs(queries, count + _GAP) for count in (size, wide)], -1)
        lists = lists.masked_fill((lists.unsqueeze(-1) == hidden.unsqueeze(-2)).any(-1), -1)
        return torch.column_stack((first_distinct(lists, wide), probes))

    def __call__(self, pivots: Pivots) -> float:
        pool = self._pool
        if len(pool) <= self._size + _GAP:
            return 0.0
        if pivots.leading not in self._designs:
            self._designs[pivots.leading] = self._rows(pivots.leading)
        rows = self._designs[pivots.leading]
        noise = pool.noise[rows]
        narrow, wide = _variances(pool, pivots, rows, noise, self._size, 1)[..., 0]
        latent = (wide - noise[:, -1]).clamp_min(0)
        if self._without_pivots is None:
            self._without_pivots = latent
        # The weights add their mean leverage to the variance, which cannot exceed that without them.
        whole = (latent + wide * pivots.rank / len(pool)).minimum(self._without_pivots)
        excess = ((narrow - wide) / whole.where(whole > 0, torch.nan)).clamp_min(0).nanmean().nan_to_num()
        return math.sqrt(excess.item() / _VISIBLE_SHARE)


class DensityError:
    """The nats by which Vecchia's log-likelihood is expected to fall short of the exact one.

    :param blocks_of: Gives the blocks whose neighbours follow some terms of the covariance.
    :param together: How many of the pool's rows each point of those blocks has.
    """

    def __init__(self, pool: Pool, blocks_of: Callable[[tuple[int, ...]], Blocks], together: int = 1) -> None:
        self._pool, self._blocks_of, self._together = pool, blocks_of, together
        self._samples: dict[tuple[int, ...], tuple[Tensor, Tensor, int] | None] = {}
        #: The nats that the last call's neighbours gained over independent readings.
        self.gain = 0.0

    def _sample(self, leading: tuple[int, ...]) -> tuple[Tensor, Tensor, int] | None:
        """Some blocks with wider neighbours, how many each stands for, and the number of their members."""
        wide = self._blocks_of(leading).levels(_PROBED_TERMS // self._together, _WIDER_BLOCKS)[1:]
        if not (levels := [level.with_rows(self._together) for level in wide]):
            return None
        weights = [self._pool.points.new_full((len(level.rows),), level.weight) for level in levels]
        return torch.cat([level.rows for level in levels]), torch.cat(weights), levels[0].members

    def __call__(self, pivots: Pivots) -> float:
        if pivots.leading not in self._samples:
            self._samples[pivots.leading] = self._sample(pivots.leading)
        if (sample := self._samples[pivots.leading]) is None:
            return 0.0
        (rows, weights, members), pool = sample, self._pool
        noise = pool.noise[rows.clamp_min(0)]
        narrow, wide = _variances(
            pool, pivots, rows, noise, (rows.shape[-1] - members) // _WIDER_BLOCKS, members
        )
        alone = pool.covariance.variance(pool.at(rows[:, -members:])) + noise[:, -members:]
        self.gain, lost = (
            torch.stack((alone / narrow, narrow / wide)).log().nansum(-1) @ weights / 2
        ).tolist()
        return max(lost, 0.0) / _VISIBLE_SHARE
