"""The filter over one run of rows, and its passes forward and back.

With ``Pinf`` the prior covariance of the state and ``P`` the filter's, it carries ``explained = Pinf - P``,
as a Cholesky factor would. Going back, it carries the gradient of the later rows' log-density in the state's
mean, the ``pull``, and minus its Hessian, the ``information``: the r and N of Durbin and Koopman (2012).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..cholesky import PIVOT_ROUNDINGS, require_sound
from .lanes import add_product, arranged, cholesky, covariance_scan, divided, linear_scan, product
from .process import Process, Transition
from .schedule import Reading, Schedule


class Step(NamedTuple):
    """The rows of one time in each lane. The methods change the states that they are given."""

    transition: Transition
    reading: Reading
    #: The Cholesky factor of the rows' covariance, given all earlier ones.
    lower: Tensor
    #: ``lower^-1`` times their covariance with the state.
    gain: Tensor

    def filter(self, mean: Tensor, columns: Tensor) -> Tensor:
        """Take ``mean`` from the last step through this one, and return the whitened ``columns``."""
        whitened = divided(self.lower, columns - self.reading.read(self.transition.forward(mean)))
        add_product(mean, self.gain.mT, whitened)
        return whitened

    def explain(self, explained: Tensor) -> None:
        """Take ``explained`` from the last step through this one."""
        add_product(self.transition.both_sides(explained), self.gain.mT, self.gain)

    def pull(self, pull: Tensor, whitened: Tensor) -> Tensor:
        """Add these rows to ``pull``, and return their rows of ``matrix^-1 columns``."""
        solved = divided(self.lower.mT, whitened - product(self.gain, pull), upper=True)
        self.reading.spread(pull, solved)
        return solved

    def inform(self, information: Tensor) -> tuple[Tensor, Tensor]:
        """Add these rows to ``information``, as ``H' Y + Y' H``.

        :return: Their diagonal of ``matrix^-1``, and ``Y``.
        """
        lower = self.lower
        weights = divided(lower.mT, self.gain, upper=True)
        change = product(weights, information)
        inverse = lower.pow(-2) if lower.shape[1] == 1 else torch.cholesky_inverse(lower)
        inverse = add_product(inverse, change, weights.mT)
        self.reading.spread(change.neg_().mT, inverse / 2)
        self.reading.spread(information, change)
        self.reading.spread(information.mT, change)
        return inverse.diagonal(dim1=1, dim2=2).unsqueeze(-1), change


class Segment:
    """Some rows, none of them earlier than those that ``explained`` the state up to the time ``since``.

    :param explained: ``(1, size, size)``
    :param first_row: The number of the first of these rows in the whole matrix.
    :param keeps_slopes: Whether ``gradients`` will be asked for.
    :raises FactorizationError: If the matrix is singular.
    """

    def __init__(
        self,
        process: Process,
        schedule: Schedule,
        noise: Tensor,
        explained: Tensor,
        since: float,
        first_row: int,
        keeps_slopes: bool = False,
    ) -> None:
        self.process, self.schedule, self.since = process, schedule, since
        self.rows, self.lanes = slice(first_row, first_row + schedule.count), schedule.lanes
        self.gaps = schedule.times.diff(prepend=noise.new_full((1,), since)).view(self.lanes, -1).mT
        self._noises = schedule.by_step(noise.unsqueeze(-1), padding=1.0)
        self._transitions = process.transitions(self.gaps.contiguous())
        #: What is explained where each lane begins.
        self.explained = explained if self.lanes == 1 else self._join_lanes(explained)
        #: For each step and each block that moves, the derivative of ``explained`` in the scaled gap.
        self._slopes: list[list[Tensor]] = []
        explained = self.copied(self.explained)
        self.steps = list(self._factor(explained, keeps_slopes))
        self.explained_at_end = explained[-1:]
        if self.lanes > 1:
            # The maps from a known state would give these too, but lose digits under little noise.
            self._response, self._information = self._lane_maps(self.steps)
        pivots = schedule.by_row([step.lower.diagonal(dim1=1, dim2=2).unsqueeze(-1) for step in self.steps])
        self.log_determinant = 2 * pivots.log().sum()
        _, places, weights = schedule.rows
        variances = process.prior[0].diagonal()[places]
        variances = (variances if weights is None else variances * weights.square()).sum(-1) + noise
        rounding = PIVOT_ROUNDINGS * torch.finfo(noise.dtype).eps
        require_sound(pivots[:, 0].square() > rounding * variances, first_row, noise.dtype)

    def copied(self, states: Tensor) -> Tensor:
        """States for a pass to work on, from those of each lane or from one for all."""
        return arranged(states.expand(self.lanes, -1, -1), self.process.size)

    def _factor(self, explained: Tensor, keeps_slopes: bool = False) -> Iterator[Step]:
        prior = self.process.prior if self.lanes == 1 else self.copied(self.process.prior)
        for transition, reading, noise in zip(
            self._transitions, self.schedule.readings, self._noises, strict=True
        ):
            transition.both_sides(explained)
            if keeps_slopes:
                self._slopes.append([drift.slope(explained) for drift in transition.drifts])
            cross = reading.read(prior).sub_(reading.read(explained))
            covariance = reading.read(cross.mT)
            covariance.diagonal(dim1=1, dim2=2).add_(noise[..., 0])
            lower = cholesky(covariance)
            gain = divided(lower, cross)
            add_product(explained, gain.mT, gain)
            yield Step(transition, reading, lower, gain)

    def _lane_maps(self, steps: Iterable[Step]) -> tuple[Tensor, Tensor]:
        """How the mean at a lane's end depends on that at its start, and its rows' information about that."""
        response = self.copied(torch.ones_like(self.process.prior[:, 0]).diag_embed())
        information, nothing = torch.zeros_like(response), response.new_zeros(())
        for step in steps:
            whitened = step.filter(response, nothing)
            add_product(information, whitened.mT, whitened)
        return response.contiguous(), information.contiguous()

    def _join_lanes(self, explained: Tensor) -> Tensor:
        """Filter each lane from a known state, which shows what it does to any other."""
        prior = self.process.prior
        response, information = self._lane_maps(self._factor(at_end := self.copied(prior)))
        return prior - covariance_scan(
            response, (prior - at_end).contiguous(), information, prior - explained
        )

    def filter(self, mean: Tensor, columns: Tensor) -> Filtered:
        """Whiten ``columns``, given the ``mean`` ``(1, size, k)`` that the earlier rows have left."""
        steps = list(zip(self.steps, self.schedule.by_step(columns), strict=True))
        if self.lanes > 1:
            offsets = self.copied(torch.zeros_like(mean))
            for step, values in steps:
                step.filter(offsets, values)
            mean = linear_scan(self._response, offsets.contiguous(), mean)
        moving = self.copied(mean)
        whitened = [step.filter(moving, values) for step, values in steps]
        return Filtered(self.schedule, mean, whitened, moving[-1:])

    def pulls_at_ends(self, pull: Tensor, whitened: Sequence[Tensor]) -> Tensor:
        """The pull where each lane ends, from that at the end of all."""
        if self.lanes > 1:
            offsets = self.copied(torch.zeros_like(pull))
            for step, values in zip(self.steps[::-1], whitened[::-1], strict=True):
                step.pull(offsets, values)
                step.transition.forward(offsets, transposed=True)
            pull = linear_scan(self._response.mT.flip(0), offsets.contiguous().flip(0), pull).flip(0)
        return self.copied(pull)

    def information_at_ends(self, information: Tensor) -> Tensor:
        """The information where each lane ends, from that at the end of all."""
        if self.lanes > 1:
            maps = self._response.mT.flip(0), self._information.flip(0)
            information = linear_scan(*maps, information, two_sided=True).flip(0)
        return self.copied(information)

    def solve_transposed(self, pull: Tensor, whitened: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The pull at the start, and the rows of ``matrix^-1 columns``."""
        pull, solved = self.pulls_at_ends(pull, whitened), []
        for step, values in zip(self.steps[::-1], whitened[::-1], strict=True):
            solved.append(step.pull(pull, values))
            step.transition.forward(pull, transposed=True)
        return pull[:1], self.schedule.by_row(solved[::-1])

    def inverse_diagonal(self, information: Tensor) -> tuple[Tensor, Tensor]:
        """The information at the start, and the rows' diagonal of ``matrix^-1``."""
        information, diagonals = self.information_at_ends(information), []
        for step in self.steps[::-1]:
            diagonals.append(step.inform(information)[0])
            step.transition.both_sides(information, transposed=True)
        return information[:1], self.schedule.by_row(diagonals[::-1])[:, 0]

    def gradients(self, filtered: Filtered) -> Gradients:
        """The gradients of the log-density of one column, where this segment has all the rows."""
        mean, mean_slopes = self.copied(filtered.start), []
        for step, whitened in zip(self.steps, filtered.whitened, strict=True):
            step.transition.forward(mean)
            mean_slopes.append([drift.slope(mean) for drift in step.transition.drifts])
            add_product(mean, step.gain.mT, whitened)
        pull = self.pulls_at_ends(torch.zeros_like(filtered.end), filtered.whitened)
        information = self.information_at_ends(torch.zeros_like(self.process.prior))
        in_prior, in_gaps, solved, diagonals = torch.zeros_like(information), [], [], []
        for number, step in reversed(list(enumerate(self.steps))):
            later_pull = pull.clone()
            solved.append(step.pull(pull, filtered.whitened[number]))
            diagonal, change = step.inform(information)
            diagonals.append(diagonal)
            step.reading.spread(in_prior, change.addcmul_(solved[-1], (pull + later_pull).mT, value=-0.5))
            for drift, of_mean, of_explained in zip(
                step.transition.drifts, mean_slopes[number], self._slopes[number], strict=True
            ):
                along_pull = drift.rows(pull) * (of_mean - product(of_explained, pull))
                in_gaps.append(along_pull.sum((1, 2)) + (drift.rows(information) * of_explained).sum((1, 2)))
            step.transition.forward(pull, transposed=True)
            step.transition.both_sides(information, transposed=True)
        in_rates = torch.stack(in_gaps).view(len(self.steps), -1, self.lanes) * self.gaps.flip(0).unsqueeze(1)
        weights, inverse = (self.schedule.by_row(steps[::-1])[:, 0] for steps in (solved, diagonals))
        in_covariances = self.process.covariance_gradients(-in_prior.sum(0))
        return Gradients(in_covariances, in_rates.sum((0, 2)), (weights.square() - inverse) / 2, -weights)


@dataclass(frozen=True)
class Filtered:
    """Some columns after a segment's filter."""

    schedule: Schedule
    #: The state's mean where each lane begins, ``(lanes, size, k)``.
    start: Tensor
    whitened: Sequence[Tensor]
    #: The state's mean after the last row, ``(1, size, k)``.
    end: Tensor

    @cached_property
    def by_row(self) -> Tensor:
        """The whitened columns, ``(n, k)``."""
        return self.schedule.by_row(self.whitened)

    def times(self, mixing: Tensor) -> Filtered:
        """The result for ``columns @ mixing``."""
        mixings = mixing.expand(len(self.start), -1, -1)
        whitened = [product(step, mixings) for step in self.whitened]
        return Filtered(self.schedule, self.start @ mixing, whitened, self.end @ mixing)


class Gradients(NamedTuple):
    """The gradients of a log-density in all that it is made from."""

    #: One for each block, of which only the symmetric part means anything.
    covariances: Sequence[Tensor]
    #: One for each block that moves.
    rates: Tensor
    noise: Tensor
    residual: Tensor
