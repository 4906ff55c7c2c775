"""Merge readings that a covariance cannot tell apart under their noise.

Where points are repeated, crowded or very noisy, a hundred neighbours see only a tiny region. The weighted
mean of such a group says nearly all that its members do, so neighbours are sought among the means instead.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.sizes import spans, tile_entries
from .pool import Pool

# Of the function's variation in a cell, this share of a smooth slope counts. Other cells show the slope too.
_SLOPE_SHARE = 1 / 64
# Lengths that agree to this share are equal. Rounding must not choose between a pair, or on a grid.
_TIE = 1e-4
# Merging costs a few percent of the posterior's standard deviation at this tolerance.
_DESIGN_TOLERANCE = 0.25
# It costs next to nothing at this one, which is for solves on all the cells at once.
_FINE_TOLERANCE = 0.03
_FEWEST_CELLS = 256
_FEWEST_FINE_CELLS = 2000


class Cells(NamedTuple):
    """A partition of the rows of a pool. Each cell's weighted mean counts as a reading at its central row."""

    #: The central row of each cell, ascending, ``(C,)``.
    centres: Tensor
    #: The cell of each row, ``(n,)``.
    labels: Tensor
    #: The factor on the noise of each cell's mean that allows for the function's variation in it, ``(C,)``.
    inflation: Tensor

    @classmethod
    def of_single_rows(cls, pool: Pool) -> Cells:
        rows = torch.arange(len(pool), device=pool.points.device)
        return cls(rows, rows, pool.points.new_ones(len(pool)))

    def followed_by(self, later: Cells) -> Cells:
        """These cells, and then those of the rows that come after theirs."""
        shifted = later.centres + len(self.labels), later.labels + len(self.centres), later.inflation
        return Cells(*map(torch.cat, zip(self, shifted, strict=True)))

    def centres_of(self, pool: Pool) -> Pool:
        """The centres, with the noise of the cells' means."""
        return pool.subset(self.centres).with_noise(self.readings(pool.noise, pool.points[:, :0]).noise)

    def readings(self, noise: Tensor, values: Tensor) -> Readings:
        """The cells' means of ``values`` ``(n, k)`` that have the variances ``noise`` ``(n,)``."""
        count = len(self.centres)
        if count == len(noise):
            return Readings(noise, values, noise.new_ones(()).expand(count))
        weights = noise.where(noise > 0, 1).reciprocal()
        shares = weights / _sums(weights, self.labels, count)[self.labels]
        means = _sums(shares.unsqueeze(-1) * values, self.labels, count)
        return Readings((shares * noise)[self.centres] * self.inflation, means, shares)


class Readings(NamedTuple):
    """One reading for each cell."""

    #: Its variance about the function at the cell's centre, ``(C,)``.
    noise: Tensor
    #: ``(C, k)``
    values: Tensor
    #: Each row's weight in its cell's reading, ``(n,)``.
    shares: Tensor


def _sums(values: Tensor, labels: Tensor, count: int) -> Tensor:
    # `index_add` sums in a varying order on a GPU, and a last bit can decide which cells there are.
    totals = values.new_zeros(count, *values.shape[1:])
    if values.is_cpu:
        return totals.scatter_add_(0, labels.view(-1, *[1] * (values.dim() - 1)).expand_as(values), values)
    return totals.index_put_((labels,), values, accumulate=True)


def _least(values: Tensor, labels: Tensor, count: int) -> Tensor:
    return values.new_empty(count).scatter_reduce_(0, labels, values, "amin", include_self=False)


def _central(coordinates: Tensor, weights: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The place of the point in each group that is closest to its weighted mean, and how close it is."""
    moments = _sums(torch.column_stack((coordinates * weights.unsqueeze(-1), weights)), labels, count)
    means = moments[:, :-1] / moments[:, -1:]
    distances = torch.linalg.vector_norm(coordinates - means.index_select(0, labels), dim=-1)
    least = _least(distances, labels, count)
    places = torch.arange(len(labels), device=labels.device)
    return _least(places.where(distances <= least[labels] * (1 + _TIE), len(labels)), labels, count), least


def _halves(offsets: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each point's side of its group's mean along the widest axis, and whether each group has two sides."""
    sizes = _sums(torch.ones_like(labels), labels, count)
    preference = 1 - _TIE * torch.arange(offsets.shape[-1], device=offsets.device)
    squares, axes = (_sums(offsets.square(), labels, count) * preference).max(-1)
    along = offsets.gather(-1, axes[labels].unsqueeze(-1)).squeeze(-1)
    upper = along > ((_sums(along, labels, count) + _TIE * squares.sqrt()) / sizes)[labels]
    above = _sums(upper.long(), labels, count)
    return upper, (above > 0) & (above < sizes)


def _increments(pool: Pool, rows: Tensor, others: Tensor) -> Tensor:
    """The variance of the function's difference between matching rows."""
    covariance, parts = pool.covariance, []
    for part in spans(0, len(rows), tile_entries(rows.device)):
        x, y = pool.at(rows[part]), pool.at(others[part])
        cross = covariance.between(x.unsqueeze(-2), y.unsqueeze(-2)).flatten()
        parts.append(covariance.variance(x) + covariance.variance(y) - 2 * cross)
    return torch.cat(parts).clamp_min(0)


def _roughness(
    squares: Tensor, increments: Tensor, weights: Tensor, labels: Tensor, off_centre: Tensor
) -> Tensor:
    """The part of each group's weighted sum of increments that is no slope.

    Under a slope the increments grow as the ``squares`` of the distances from the centre, and they cancel in
    the mean but for the distance ``off_centre``.
    """
    count, apart = len(off_centre), squares > 0
    terms = torch.stack((weights, weights * increments, weights * squares), -1)
    total, spread, extent = _sums(terms, labels, count).unbind(-1)
    steepest = -_least((-increments / squares).where(apart, 0), labels, count)
    rough = steepest * (extent + total * off_centre.square()) - spread
    # The shape of the increments shows only over a range of distances.
    visible = 4 * total * _least(squares.where(apart, torch.inf), labels, count) <= extent
    return torch.where(visible, (2 * rough).clamp(_SLOPE_SHARE * spread, spread), spread)


@torch.no_grad()
def merged_cells(pool: Pool, tolerance: float, fewest: int = 1, groups: Tensor | None = None) -> Cells:
    """Halve the points of a pool again and again, until the function hardly varies within each part.

    :param tolerance: The mean squared difference of the function from its value at a cell's centre, in units
        of the noise variance of the cell's mean, up to which a cell is left whole.
    :param fewest: Cells are halved regardless, for as long as that gives no more than this many.
    :param groups: A number for each row. Rows with different ones are never merged.
    """
    noise = pool.noise
    centres, _, inflation = Cells.of_single_rows(pool)
    # A reading without noise stays alone.
    rows = (noise > 0).nonzero().squeeze(-1)
    # Any coordinates will do to propose cells, since the covariance itself judges them.
    coordinates, weights = (pool.index.located if pool.index else pool.points)[rows], 1 / noise[rows]
    kinds, labels = (torch.zeros_like(rows) if groups is None else groups[rows]).unique(return_inverse=True)
    count, finished = len(kinds), len(pool) - len(rows)
    while len(rows):
        central, off_centre = _central(coordinates, weights, labels, count)
        central = central[labels]
        offsets = coordinates - coordinates.index_select(0, central)
        upper, divisible = _halves(offsets, labels, count)
        increments = _increments(pool, rows, rows[central])
        rough = _roughness(offsets.square().sum(-1), increments, weights, labels, off_centre)
        split = divisible & ((rough > tolerance) | (finished + count + divisible.sum() <= fewest))
        centres[rows] = rows[central]
        # About half of the roughness lies between the mean and the centre, and the rest averages out.
        inflation[rows] = (1 + rough * divisible / 2)[labels]
        goes_on = split[labels]
        halved, left = torch.stack((split.sum(), goes_on.sum())).tolist()
        kept = goes_on.nonzero_static(size=left).squeeze(-1)
        labels = (2 * (split.cumsum(0) - 1)[labels] + upper)[kept]
        rows, coordinates, weights = rows[kept], coordinates.index_select(0, kept), weights[kept]
        count, finished = 2 * halved, finished + count - halved
    is_centre = centres == torch.arange(len(pool), device=noise.device)
    places = is_centre.nonzero().squeeze(-1)
    return Cells(places, (is_centre.cumsum(0) - 1)[centres], inflation[places])


def cells_for_designs(pool: Pool, size: int, groups: Tensor | None = None, fineness: float = 1.0) -> Cells:
    """The cells among which designs of this size are chosen; with size zero, cells that join others."""
    fewest = max(2 * size, int(fineness * _FEWEST_CELLS)) if size else 1
    return merged_cells(pool, _DESIGN_TOLERANCE / fineness, fewest, groups)


def fine_cells(pool: Pool) -> Cells:
    """The cells that stand for all the readings in a joint posterior or a likelihood."""
    return merged_cells(pool, _FINE_TOLERANCE, _FEWEST_FINE_CELLS)
