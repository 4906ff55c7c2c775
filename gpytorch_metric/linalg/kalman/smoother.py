"""The posterior mean and variance of many values of the process, in one pass forward and one back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries
from .filter import Innovations, KalmanFilter
from .lanes import add_product
from .process import Transition
from .segment import Filtered, Segment


class Queries(NamedTuple):
    """Values of the process, each of them known through the state at its own time."""

    times: Tensor
    #: The weights of the state in the value's best prediction from it, ``(q, size)``.
    weights: Tensor
    #: The prior covariance of the value with the state, ``(q, size)``.
    cross: Tensor


def first_segment(kalman: KalmanFilter, time: float) -> int:
    """The number of the first segment that has rows after this time. Smoothing visits no earlier one."""
    return sum(segment.schedule.last_time <= time for segment in kalman.segments)


def _times_lanes(vectors: Tensor, matrices: Tensor, lanes: Tensor) -> Tensor:
    """Each row of ``vectors`` times the matrix of its lane."""
    if len(matrices) == 1:
        return vectors @ matrices[0]
    step = max(chunk_entries(vectors.device) // matrices[0].numel(), 1)
    parts = zip(vectors.split(step), lanes.split(step), strict=True)
    return torch.cat([(part.unsqueeze(1) @ matrices[which]).squeeze(1) for part, which in parts])


class _Smoother:
    """Each query waits for the first step after its time: the filter passes it, and then the smoother."""

    def __init__(self, kalman: KalmanFilter, queries: Queries, innovations: Innovations | None) -> None:
        self.process, self.innovations, self.queries = kalman.process, innovations, queries
        self.segments, self.first = kalman.segments, first_segment(kalman, float(queries.times.min()))
        count = 1 if innovations is None else innovations.end.shape[2]
        self.found = queries.times.new_zeros(len(queries.times), count)

    def run(self) -> Tensor:
        times, last, innovations = self.queries.times, self.segments[-1], self.innovations
        ends = times.new_tensor([segment.schedule.last_time for segment in self.segments])
        homes = torch.bucketize(times.contiguous(), ends, right=True)
        after = (homes == len(ends)).nonzero()[:, 0]
        weights, _ = self._weights(after, times[after] - last.schedule.last_time)
        if innovations is None:
            self.found[after] = (weights @ last.explained_at_end[0] * weights).sum(-1, keepdim=True)
        else:
            self.found[after] = weights @ innovations.end[0]
        if self.first < len(ends):
            later = torch.zeros_like(self.process.prior if innovations is None else innovations.end)
            for number in reversed(range(self.first, len(ends))):
                part = None if innovations is None else innovations.part(number)
                later = self._segment(self.segments[number], part, (homes == number).nonzero()[:, 0], later)
        return self.found

    def _weights(self, which: Tensor, gaps: Tensor) -> tuple[Tensor, Transition]:
        """The weights of the state that was ``gaps`` earlier, and the transition since."""
        since = self.process.transition(gaps.clamp_min(0))
        weights = since.forward(self.queries.weights[which].unsqueeze(-1), transposed=True)
        return weights.squeeze(-1), since

    def _segment(self, segment: Segment, part: Filtered | None, which: Tensor, later: Tensor) -> Tensor:
        """Answer the queries ``which``, and take the ``later`` rows' pull or information to the start."""
        grid, length = segment.schedule.times, len(segment.steps)
        spots = torch.bucketize(self.queries.times[which], grid, right=True)
        steps, order = (spots % length).sort()
        which, spots = which[order], spots[order]
        times, lanes, counts = self.queries.times[which], spots // length, steps.bincount().tolist()
        before = torch.cat((grid.new_full((1,), segment.since), grid))[spots]
        weights, since = self._weights(which, times - before)
        found, known = self.found[which], torch.empty_like(weights)
        groups = list(zip(*(each.split(counts) for each in (weights, lanes, known, found)), strict=True))
        self._forward(segment, part, groups if len(which) else [])
        # The covariance of each query with the next step's state, given the rows before that step.
        cross = self.queries.cross[which].unsqueeze(-1) - since.forward(known.unsqueeze(-1))
        weights.copy_(self.process.transition(grid[spots] - times).forward(cross).squeeze(-1))
        later = self._backward(segment, part, groups if len(which) else [], later)
        self.found[which] = found
        return later

    def _forward(self, segment: Segment, part: Filtered | None, groups: Sequence[Sequence[Tensor]]) -> None:
        explained = segment.copied(segment.explained)
        mean = None if part is None else segment.copied(part.start)
        for number, (weights, lanes, known, found) in enumerate(groups):
            if number:
                (step := segment.steps[number - 1]).explain(explained)
                if part is not None and mean is not None:
                    add_product(step.transition.forward(mean), step.gain.mT, part.whitened[number - 1])
            if len(lanes):
                known.copy_(_times_lanes(weights, explained, lanes))
                if mean is None:
                    found += (known * weights).sum(-1, keepdim=True)
                else:
                    found += _times_lanes(weights, mean, lanes)

    def _backward(
        self, segment: Segment, part: Filtered | None, groups: Sequence[Sequence[Tensor]], later: Tensor
    ) -> Tensor:
        later = (
            segment.information_at_ends(later)
            if part is None
            else segment.pulls_at_ends(later, part.whitened)
        )
        for number, step in reversed(list(enumerate(segment.steps))):
            if part is None:
                step.inform(later)
            else:
                step.pull(later, part.whitened[number])
            if number < len(groups) and len(groups[number][0]):
                cross, lanes, _, found = groups[number]
                moved = _times_lanes(cross, later, lanes)
                found += (moved * cross).sum(-1, keepdim=True) if part is None else moved
            (step.transition.both_sides if part is None else step.transition.forward)(later, transposed=True)
        return later[:1]


@torch.no_grad()
def smoothed_means(kalman: KalmanFilter, queries: Queries, innovations: Innovations) -> Tensor:
    """The posterior means ``(q, k)`` for each of the filtered columns."""
    return _Smoother(kalman, queries, innovations).run()


@torch.no_grad()
def explained_variances(kalman: KalmanFilter, queries: Queries) -> Tensor:
    """What the rows take off each query's prior variance."""
    return _Smoother(kalman, queries, None).run()[:, 0]
