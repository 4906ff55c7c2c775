"""The training points of one moment: those that are settled, and a few loose ones at either end.

New rows are loose until there are enough of them to pay for settling all rows again. So are the oldest of a
model that drops rows from the front, as a window does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compute.ranks import Ranks
from ...compute.rows import rows_at
from ...compute.sizes import spans
from .cells import Cells, cells_for_designs
from .kriging import FarPart, designs_per_tile, last_whitening_rows
from .pivots import without_weights
from .pool import Pool
from .scales import Scales
from .settled import Settled
from .storage import Memory
from .terms import Remainder

# New rows may be one in this many. Half as many of the oldest are loose, where those are dropped.
_LOOSE_RATIO = 16
_MOST_LOOSE = 4096
# Fewer rows than this settle again at once, which costs little.
_FEWEST_SETTLED = 1000
# The rows at the very ends are not merged until they could fill one in this many places of a design.
_UNMERGED_RATIO = 8


def most_loose(count: int) -> int:
    """How many new rows may wait beside ``count`` settled ones."""
    return min(count // _LOOSE_RATIO, _MOST_LOOSE) if count >= _FEWEST_SETTLED else 0


@dataclass(frozen=True)
class TrainingPoints:
    """A pool with the memory of what earlier calls computed from it."""

    pool: Pool
    memory: Memory
    #: Gives the processes that share a job, which may be on some sites.
    ranks: Callable[..., Ranks]
    #: The neighbours of each term of Vecchia's likelihood.
    neighbours: int
    progress: bool

    @torch.no_grad()
    def split(self, size: int, sees_far: bool, may_be_loose: bool = True) -> Split:
        """The rows, of which those that were settled before still are if they can be. See ``Settled``."""
        pool, first, count = self.pool, self.memory.first, len(self.pool)
        known, margin = self.memory.latest("settled"), 0
        if known is not None and (known.size, known.sees_far) == (size, sees_far):
            start, stop = known.start - first, known.stop - first
            room = most_loose(len(known.pool)) if may_be_loose else 0
            is_near = 0 <= start <= room and 0 <= count - stop <= room
            if is_near and known.pool.noise.equal(pool.noise[start:stop]):
                return Split(self, known)
            margin = most_loose(count) // 2 if start < 0 and stop < count and may_be_loose else 0
        self.memory.keep("settled", None)
        with torch.inference_mode(False), torch.no_grad():
            noise = pool.noise[margin:].clone()
            settled = Settled(
                pool.of_points(pool.points[margin:], lambda: noise), first + margin, size, sees_far
            )
        return Split(self, self.memory.keep("settled", settled))


class _Carried(NamedTuple):
    """Results for each loose row, with what they were made from."""

    key: object
    #: The rows' numbers among all that the model has had.
    numbers: Tensor
    noise: Tensor
    values: tuple[Tensor, ...]
    total: Tensor | None


class _Terms(NamedTuple):
    """For each loose row, its term of Vecchia's likelihood."""

    #: The numbers of the rows that the term's whitened error is a weighted sum of, and the weights.
    numbers: Tensor
    weights: Tensor
    #: The whitened errors of the features.
    errors: Tensor


class Split:
    """Designs and likelihoods of all the rows, at a cost that grows with the loose ones alone."""

    def __init__(self, training: TrainingPoints, settled: Settled) -> None:
        self.training, self.settled, self.pool = training, settled, training.pool
        first, device = training.memory.first, self.pool.points.device
        self.settled_rows = rows = slice(settled.start - first, settled.stop - first)
        ends = (0, rows.start), (rows.stop, len(self.pool))
        with torch.inference_mode(False):
            self.loose_rows = torch.cat([torch.arange(*end, device=device) for end in ends])

    def whole(self) -> Split:
        """A split without loose rows, for work that takes a pass over all rows in any case."""
        if not len(self.loose_rows):
            return self
        training = replace(self.training, memory=self.training.memory.within("whole"))
        return training.split(self.settled.size, self.settled.sees_far, may_be_loose=False)

    def _recall(self, name: str, tensors: list[Tensor], build: Callable[[], Any]) -> Any:
        settings = self.settled, self.training.memory.first, len(self.pool), self.training.neighbours
        return self.training.memory.recall(
            name, settings, [self.pool.noise[self.loose_rows], *tensors], build
        )

    @torch.inference_mode(False)
    @torch.no_grad()
    def for_loose_rows(
        self, name: str, key: object, compute: Callable[[int], tuple[Tensor, ...]], summed: bool = False
    ) -> _Carried:
        """Results for each loose row, of which only the new ones are computed.

        :param key: What else they depend on, compared by identity.
        :param compute: Gives them for the loose rows from some place on.
        :param summed: Whether the ``total`` is the last result's ``E' E``.
        """
        memory = self.training.memory
        numbers, noise = self.loose_rows + memory.first, self.pool.noise[self.loose_rows]
        known, gone, count = memory.latest(name), 0, 0
        if known is not None and known.key is key:
            gone = int((known.numbers < memory.first).sum())
            count = len(known.numbers) - gone
            holds = known.numbers[gone:].equal(numbers[:count]) and known.noise[gone:].equal(noise[:count])
            count = count if holds else 0
        new = compute(count) if count < len(numbers) else [part[:0] for part in known.values]
        values, total = tuple(new), new[-1].T @ new[-1] if summed else None
        if count:
            values = tuple(torch.cat((old[gone:], part)) for old, part in zip(known.values, new, strict=True))
            if total is not None:
                total = total.add_(known.total).addmm_(
                    known.values[-1][:gone].T, known.values[-1][:gone], alpha=-1
                )
        return memory.keep(name, _Carried(key, numbers, noise, values, total))

    def _loose_cells(self) -> tuple[Tensor, Cells, Scales]:
        """The loose rows in some order, their cells in that order, and the scales of all centres."""
        pool, loose, rows, settled = self.pool, self.loose_rows, self.settled_rows, self.settled
        step, first = max(settled.size // _UNMERGED_RATIO, 1), self.training.memory.first
        oldest, newest = rows.start % step, (len(pool) - rows.stop) % step
        inner = loose[oldest : len(loose) - newest]
        ends = torch.cat((loose[:oldest], loose[len(loose) - newest :]))
        cells = self.training.memory.recall(
            "inner cells",
            (settled, first + oldest, len(inner)),
            [pool.noise[inner]],
            lambda: cells_for_designs(pool.subset(inner), 0) if len(inner) else None,
        )
        single = Cells.of_single_rows(pool.subset(ends))
        cells, order = single if cells is None else cells.followed_by(single), torch.cat((inner, ends))
        centres = settled.scales.pool.of_points(pool.at(order[cells.centres]))
        return order, cells, settled.scales.followed_by(centres)

    def readings(self, values: Tensor, loose_only: bool = False) -> tuple[Tensor, Tensor, Tensor, Scales]:
        """For all cells: the central rows, the noise, the means of ``values`` ``(n, k)``, and the scales.

        :param loose_only: Whether the values are zero in the settled rows.
        """
        settled, rows = self.settled, self.settled_rows
        noise, width = settled.centres.noise, values.shape[-1]
        means = values.new_zeros(len(noise), width) if loose_only else settled.cell_means(values[rows])
        found = settled.cells.centres + rows.start, noise, means
        if not len(self.loose_rows):
            return *found, settled.scales
        order, cells, scales = self._recall("loose cells", [], self._loose_cells)
        later = order[cells.centres], *cells.readings(self.pool.noise[order], values[order])[:2]
        centres, noise, means = map(torch.cat, zip(found, later, strict=True))
        return centres, noise, means, scales

    def _features_at(self, rows: Tensor, merged: bool = False) -> Tensor:
        """The features of any rows; or those of the settled cells that they are the centres of."""
        start, stop = self.settled_rows.start, self.settled_rows.stop
        settled = self.settled.merged_features if merged else self.settled.features
        features = rows_at(settled, (rows - start).clamp(0, len(settled) - 1))
        if len(loose := self._loose_features) and features.shape[-1]:
            is_loose = (rows < start) | (rows >= stop)
            features[is_loose] = loose[rows.where(rows < start, rows - len(settled))[is_loose]]
        return features

    @cached_property
    def _loose_features(self) -> Tensor:
        settled, loose = self.settled, self.loose_rows
        if not (len(loose) and settled.rank.pivots.rank):
            return self.pool.points.new_empty(len(loose), settled.rank.pivots.rank)
        return self.for_loose_rows(
            "features", settled, lambda place: (settled.features_of(self.pool.at(loose[place:])),)
        ).values[0]

    def _new_terms(self, place: int) -> _Terms:
        """The terms of the loose rows from a place on. Each is given some rows nearer to the settled ones."""
        pool, settled, loose, start = self.pool, self.settled, self.loose_rows, self.settled_rows.start
        points, count = pool.at(loose), self.training.neighbours
        remainder, found = Remainder(pool.covariance, points.shape[-1]), []
        for part in spans(place, len(loose), designs_per_tile(2 * count, loose.device)):
            near = settled.scales.pool.most_correlated(points[part], min(count, len(settled.centres)))
            rows = loose[part, None]
            is_inner = torch.where(
                rows < start, (rows < loose) & (loose < start), (start < loose) & (loose < rows)
            )
            likeness = pool.covariance.between(points[part], points).abs().where(is_inner, -1)
            likeness, inner = torch.nn.functional.pad(likeness, (0, count), value=-1).topk(count // 2)
            inner = inner.where(likeness >= 0, 0)
            rows = torch.cat(
                (settled.cells.centres[near] + start, loose[inner].where(likeness >= 0, -1), rows), -1
            )
            used, rows = rows >= 0, rows.where(rows >= 0, start)
            among = self._features_at(rows)
            weights = last_whitening_rows(
                remainder, torch.cat((pool.at(rows), among), -1), pool.noise[rows], used
            )
            found.append(
                (rows + self.training.memory.first, weights, (weights.unsqueeze(-2) @ among).squeeze(-2))
            )
        return _Terms(*map(torch.cat, zip(*found, strict=True)))

    @cached_property
    def _terms(self) -> tuple[_Terms, Tensor]:
        """The terms of the loose rows, and the products of the features' errors in them."""
        key = self.settled.kept("terms", object, self.training.neighbours)
        carried = self.for_loose_rows("terms", key, self._new_terms, summed=True)
        assert carried.total is not None
        return _Terms(*carried.values), carried.total

    def _solved(self, columns: Tensor) -> tuple[Tensor, FarPart]:
        """The ``information`` of some columns, and the low-rank part given them."""
        settled, training, rank = self.settled, self.training, self.settled.rank.pivots.rank

        def solve() -> tuple[Tensor, Tensor, Tensor]:
            products = settled.products(columns[self.settled_rows], training.neighbours, training.ranks)
            if not len(self.loose_rows):
                return without_weights(products, rank)
            terms, among_features = self._terms
            errors = (
                terms.weights.unsqueeze(-1) * rows_at(columns, terms.numbers - training.memory.first)
            ).sum(-2)
            products[:rank, :rank] += among_features
            products[:rank, rank:] += terms.errors.T @ errors
            products[rank:, rank:] += errors.T @ errors
            return without_weights(products, rank)

        products, lower, means = self._recall(f"{columns.shape[-1]} solved", [columns], solve)
        return products, FarPart(settled.features_of, self._features_at, lower, means)

    def information(self, residuals: Tensor) -> Tensor:
        """``residuals' B^-1 residuals`` for the noisy Gram matrix ``B``."""
        return self._solved(residuals.detach())[0]

    def far_part(self, residuals: Tensor) -> FarPart | None:
        """The posterior of the low-rank part for each column of residuals, if there is such a part."""
        return self._solved(residuals.detach())[1] if self.settled.rank.pivots.rank else None
