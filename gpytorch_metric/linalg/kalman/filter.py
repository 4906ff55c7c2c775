"""A root of the covariance of a Markov process's readings, which takes later ones at a constant cost."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.batches import as_columns
from .process import Process
from .schedule import Rows, Schedule
from .segment import Filtered, Segment

# This many segments of as many additions each become one, so that a stream leaves few of them.
_MERGED_SEGMENTS = 16
# The filter remembers this many sets of columns: the residuals, and a trend's features.
_REMEMBERED = 3
# Sets of more columns are the covariances of queries, which do not come again.
_REMEMBERED_COLUMNS = 64
# Columns are a mixture of remembered ones if they differ from it by this share of their size.
_MIXTURE_ROUNDING = 1e-13
_LARGEST_MIXING = 10.0


class Pass(NamedTuple):
    """``columns``, filtered by each of the ``segments``."""

    columns: Tensor
    segments: Sequence[Segment]
    parts: Sequence[Filtered]


class Innovations:
    """Columns ``(n, k)`` after the filter: those of a pass, times ``mixing`` if there is one."""

    def __init__(self, basis: Pass, mixing: Tensor | None = None) -> None:
        self.basis, self.mixing, self.segments = basis, mixing, basis.segments

    def part(self, number: int) -> Filtered:
        """What one segment made of the columns."""
        part = self.basis.parts[number]
        return part if self.mixing is None else part.times(self.mixing)

    @property
    def end(self) -> Tensor:
        """The state's mean after all rows, ``(1, size, k)``."""
        end = self.basis.parts[-1].end
        return end if self.mixing is None else end @ self.mixing

    @cached_property
    def whitened(self) -> Tensor:
        """``L^-1 columns``."""
        whitened = torch.cat([part.by_row for part in self.basis.parts])
        return whitened if self.mixing is None else whitened @ self.mixing


class KalmanFilter:
    """An ``L`` with ``L @ L.mT`` the noisy covariance of some rows. It solves like a ``CholeskyFactor``.

    :param additions: For each segment, how many calls of ``extended`` it has absorbed.
    """

    batch_shape = torch.Size()

    def __init__(
        self, segments: Sequence[Segment], additions: Sequence[int] = (0,), passes: Sequence[Pass] = ()
    ) -> None:
        self.segments, self._additions, self._passes = segments, additions, deque(passes, _REMEMBERED)
        self.process, self.size = segments[0].process, segments[-1].rows.stop

    @staticmethod
    @torch.no_grad()
    def of(process: Process, schedule: Schedule, noise: Tensor, keeps_slopes: bool = False) -> KalmanFilter:
        """The filter of the schedule's rows. ``Segment`` has the arguments."""
        # Any earlier time will do for the prior. A lane that starts from a known state needs a gap, or noise.
        nothing, since = torch.zeros_like(process.prior), 2 * schedule.first_time - schedule.last_time
        return KalmanFilter([Segment(process, schedule, noise, nothing, since, 0, keeps_slopes)])

    @torch.no_grad()
    def extended(self, rows: Rows, noise: Tensor) -> KalmanFilter:
        """The filter with more rows. Segments that end after the earliest of them are filtered again.

        :param noise: The variances of all rows, old and new.
        """
        segments, additions, redone, count = list(self.segments), list(self._additions), [rows], 1
        earliest = float(rows.times.min())
        while segments:
            merges = additions[1 - _MERGED_SEGMENTS :] == [count] * (_MERGED_SEGMENTS - 1)
            if not merges and segments[-1].schedule.last_time <= earliest:
                break
            for _ in range(_MERGED_SEGMENTS - 1 if merges else 1):
                redone.insert(0, segments.pop().schedule.rows)
                count += additions.pop()
        start = segments[-1].rows.stop if segments else 0
        schedule = Schedule(Rows.joined(redone), self.process.size, bool((noise[start:] > 0).all()))
        if not segments:
            return KalmanFilter.of(self.process, schedule, noise)
        before = segments[-1].explained_at_end, segments[-1].schedule.last_time
        segments.append(Segment(self.process, schedule, noise[start:], *before, start))
        return KalmanFilter(segments, [*additions, count], tuple(self._passes))

    def log_determinant(self) -> Tensor:
        """The logarithm of the determinant of ``L @ L.mT``."""
        return torch.stack([segment.log_determinant for segment in self.segments]).sum()

    @torch.no_grad()
    def innovations(self, columns: Tensor) -> Innovations:
        """Filter ``columns`` ``(n, k)``, only from the row where a remembered pass leaves off."""
        columns = columns.detach()
        for known in reversed(tuple(self._passes)):
            shared = sum(old is new for old, new in zip(known.segments, self.segments, strict=False))
            if not shared or known.columns.shape[1] != columns.shape[1]:
                continue
            old = known.columns[: self.segments[shared - 1].rows.stop]
            if old.equal(columns[: len(old)]):
                mixing, added = None, columns[len(old) :]
            elif (mixing := _mixing(old, columns[: len(old)])) is not None:
                added = torch.linalg.solve(mixing, columns[len(old) :], left=False)
            else:
                continue
            if len(added):
                known = self._remembered(self._pass(torch.cat((old, added)), known.parts[:shared]))
            return Innovations(known, mixing)
        if columns.shape[1] > _REMEMBERED_COLUMNS:
            return Innovations(self._pass(columns))
        return Innovations(self._remembered(self._pass(columns.clone())))

    def _remembered(self, found: Pass) -> Pass:
        self._passes.append(found)
        return found

    def _pass(self, columns: Tensor, known: Sequence[Filtered] = ()) -> Pass:
        parts = list(known)
        for segment in self.segments[len(parts) :]:
            mean = parts[-1].end if parts else columns.new_zeros(1, self.process.size, columns.shape[1])
            parts.append(segment.filter(mean, columns[segment.rows]))
        return Pass(columns, self.segments, parts)

    @torch.no_grad()
    def solve(self, columns: Tensor, known: Tensor | None = None) -> Tensor:
        """``L^-1 columns``, without a graph."""
        return as_columns(lambda flat: Innovations(self._pass(flat)).whitened, columns, self.batch_shape)

    @torch.no_grad()
    def solve_transposed(self, columns: Tensor) -> Tensor:
        """``L^-T columns``, without a graph."""
        return as_columns(self._solve_transposed, columns, self.batch_shape)

    def _solve_transposed(self, columns: Tensor) -> Tensor:
        pull, solved = columns.new_zeros(1, self.process.size, columns.shape[1]), []
        for segment in reversed(self.segments):
            pull, rows = segment.solve_transposed(pull, segment.schedule.by_step(columns[segment.rows]))
            solved.append(rows)
        return torch.cat(solved[::-1])

    @torch.no_grad()
    def inverse_diagonal(self) -> Tensor:
        """The diagonal of ``(L @ L.mT)^-1``."""
        information, diagonals = torch.zeros_like(self.process.prior), []
        for segment in reversed(self.segments):
            information, rows = segment.inverse_diagonal(information)
            diagonals.append(rows)
        return torch.cat(diagonals[::-1])


def _mixing(old: Tensor, new: Tensor) -> Tensor | None:
    """The ``M`` with ``old @ M == new``, if there is one. A trend's columns are mixed anew for each row."""
    sizes = old.norm(dim=0)
    units, wanted = old / sizes, new / sizes
    mixing = torch.linalg.solve_ex(units.mT @ units, units.mT @ wanted).result
    inverse = torch.linalg.inv_ex(mixing).inverse
    error = torch.addmm(wanted, units, mixing, alpha=-1).norm()
    if not (error < _MIXTURE_ROUNDING) & (torch.maximum(mixing.abs(), inverse.abs()).max() < _LARGEST_MIXING):
        return None
    return mixing * sizes / sizes.unsqueeze(-1)
