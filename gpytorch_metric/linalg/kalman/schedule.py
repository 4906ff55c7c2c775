"""Which rows a filter takes at each of its steps, and what they read of the state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .lanes import add_product, arranged, product

# The covariances of all lanes together have at most this many entries, which a processor's cache holds.
_LANE_ENTRIES = 2**17
# Fewer lanes do not repay the second pass that they take.
_FEWEST_LANES = 8
# Lanes pay where a step has at most this many products, so that its time is that of its calls.
_LIGHT_STEP = 50_000
# A lane has at least this many rows for each state, so that the scan costs no more than the steps.
_ROWS_PER_STATE = 4
# A step may take this many rows, however small the state.
_WIDE_STEP = 64


class Rows(NamedTuple):
    """Observations, of which each is a weighted sum of a few entries of the state at its time."""

    times: Tensor
    #: ``(n, w)``
    places: Tensor
    #: ``(n, w)``, or ``None`` for ones.
    weights: Tensor | None

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        times, places, weights = zip(*parts, strict=True)
        return Rows(torch.cat(times), torch.cat(places), None if weights[0] is None else torch.cat(weights))


class DenseReading(NamedTuple):
    """The matrix ``H`` of one step, ``(lanes, rows, size)``."""

    matrix: Tensor

    def read(self, states: Tensor) -> Tensor:
        """``H states``."""
        return product(self.matrix, states)

    def spread(self, states: Tensor, values: Tensor) -> None:
        """``states += H' values``."""
        add_product(states, self.matrix.mT, values)


class SparseReading(NamedTuple):
    """The matrix ``H`` of one step of a single lane, by each row's places and weights."""

    places: Sequence[Tensor]
    weights: Sequence[Tensor | None]

    def read(self, states: Tensor) -> Tensor:
        """``H states``."""
        total = None
        for places, weights in zip(self.places, self.weights, strict=True):
            if states.stride(1) == 1:
                part = states[0].mT.index_select(1, places).mT
            else:
                part = states[0].index_select(0, places)
            part = part if weights is None else part.mul_(weights)
            total = part if total is None else total.add_(part)
        return total.unsqueeze(0)  # type: ignore[union-attr]

    def spread(self, states: Tensor, values: Tensor) -> None:
        """``states += H' values``."""
        for places, weights in zip(self.places, self.weights, strict=True):
            part = values[0] if weights is None else values[0] * weights
            if states.stride(1) == 1:
                states[0].mT.scatter_add_(1, places.expand(part.shape[::-1]), part.mT)
            else:
                states[0].index_add_(0, places, part)


Reading = DenseReading | SparseReading


def lane_count(rows: int, steps: int, size: int) -> int:
    """Into how many stretches to cut so many steps of a state of this ``size``."""
    length = max(math.sqrt(steps) / 8, _ROWS_PER_STATE * size * steps / rows, 4)
    lanes = min(int(steps / length), _LANE_ENTRIES // size**2)
    return lanes if lanes >= _FEWEST_LANES and rows * size**2 <= _LIGHT_STEP * steps else 1


class Schedule:
    """Rows in the order of time, in steps of equal times. It depends on no hyperparameter.

    :param size: The number of entries in the state.
    :param splits: Whether the rows of one time may take several steps, which needs noise on all of them.
    """

    def __init__(self, rows: Rows, size: int, splits: bool) -> None:
        self.rows, self.size, self.count = rows, size, len(rows.times)
        times, order = rows.times.sort(stable=True)
        distinct, moment, counts = times.unique_consecutive(return_inverse=True, return_counts=True)
        self.first_time, self.last_time = distinct[[0, -1]].tolist()
        lanes = lane_count(self.count, len(distinct), size)
        width = max(size, _WIDE_STEP) if lanes == 1 else math.ceil(self.count / len(distinct) - 0.25)
        width = min(width if splits else self.count, int(counts.max()))
        slots = (torch.arange(self.count, device=times.device) - (counts.cumsum(0) - counts)[moment]) % width
        steps, times = (slots == 0).cumsum(0) - 1, times[slots == 0]
        length = math.ceil(len(times) / lanes)
        self.lanes = lanes = math.ceil(len(times) / length)
        #: The time of each step, lane after lane. The last lane ends in steps without rows.
        self.times = torch.cat((times, times[-1:].expand(length * lanes - len(times))))
        self.readings: Sequence[Reading]
        if lanes == 1:
            self._order, self._widths = order, steps.bincount().tolist()
            self._places = order.argsort()
            self.readings = self._sparse_readings()
        else:
            self._places = torch.empty_like(order)
            self._places[order] = (steps % length * width + slots) * lanes + steps // length
            self._order = order.new_full((length * width * lanes,), self.count)
            self._order[self._places] = torch.arange(self.count, device=order.device)
            self._widths = [width] * length
            weights = times.new_ones(rows.places.shape) if rows.weights is None else rows.weights
            matrix = times.new_zeros(self.count, size).scatter_(1, rows.places, weights)
            self.readings = [DenseReading(arranged(step, size)) for step in self.by_step(matrix)]

    def _sparse_readings(self) -> list[SparseReading]:
        _, places, weights = self.rows
        columns = places[self._order].mT.contiguous().split(self._widths, 1)
        if weights is None:
            return [SparseReading(step.unbind(), [None] * len(step)) for step in columns]
        factors = weights[self._order].mT.unsqueeze(-1).split(self._widths, 1)
        return [SparseReading(step.unbind(), by.unbind()) for step, by in zip(columns, factors, strict=True)]

    def by_step(self, columns: Tensor, padding: float = 0.0) -> Sequence[Tensor]:
        """Columns ``(n, k)`` as each step takes them, ``(lanes, rows, k)``."""
        if self.lanes == 1:
            return columns[self._order].unsqueeze(0).split(self._widths, 1)
        padded = torch.cat((columns.mT, columns.new_full((columns.shape[1], 1), padding)), 1)
        ordered = padded.gather(1, self._order.expand(len(padded), -1))
        return ordered.view(len(padded), -1, self.lanes).permute(2, 1, 0).split(self._widths, 1)

    def by_row(self, steps: Sequence[Tensor]) -> Tensor:
        """The reverse of ``by_step``."""
        if self.lanes == 1:
            return torch.cat(tuple(steps), 1)[0][self._places]
        ordered = torch.cat([step.permute(2, 1, 0) for step in steps], 1).flatten(1)
        return ordered.gather(1, self._places.expand(len(ordered), -1)).mT
