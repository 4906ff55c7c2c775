"""A stationary Markov process whose state is a stack of independent blocks.

A Matern of smoothness ``order - 1/2`` is white noise through ``order`` equal first-order filters, and their
outputs are its state. Over a scaled gap ``z``, state ``a`` receives ``exp(-z) z^(b - a) / (b - a)!`` of each
state ``b >= a``. The first one is the Matern itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# Nothing outlasts this scaled gap, and longer ones would give denormal numbers, which are slow.
_LONGEST_GAP = 150.0


class Block(NamedTuple):
    """A Matern of time at each of some sites. Its state is ``(order, sites)``, flattened."""

    #: The covariance of the sites.
    covariance: Tensor
    order: int = 1
    #: ``sqrt(2 nu) / lengthscale``, or ``None`` for values that never change.
    rate: Tensor | None = None

    def stationary(self) -> Tensor:
        """The covariance of one site's states, in which the first has unit variance."""
        passes = range(self.order - 1, -1, -1)
        entries = [[math.comb(p + q, p) / 2 ** (p + q) for q in passes] for p in passes]
        return self.covariance.new_tensor(entries) / entries[0][0]


class Drift(NamedTuple):
    """How one block moves over a gap in each lane."""

    start: int
    sites: int
    #: ``exp(-z)``, then ``z^k / k!`` from ``k = 1``, each ``(lanes, 1, 1)``.
    factors: Sequence[Tensor]

    def rows(self, states: Tensor) -> Tensor:
        return states.narrow(1, self.start, self.sites * len(self.factors))

    def slope(self, states: Tensor) -> Tensor:
        """The derivative in ``z`` of the block's rows of ``states`` that have just moved."""
        rows = self.rows(states)
        slope = -rows
        slope[:, : -self.sites] += rows[:, self.sites :]
        return slope


class Transition(NamedTuple):
    """The matrix ``A`` that moves the state over a gap in each lane. All methods work in place."""

    drifts: Sequence[Drift]

    def forward(self, states: Tensor, transposed: bool = False) -> Tensor:
        """``A states``, or ``A' states``, for ``(lanes, size, k)``."""
        for drift in self.drifts:
            rows, (decay, *powers) = drift.rows(states), drift.factors
            if powers:
                parts = rows.split_with_sizes([drift.sites] * len(drift.factors), 1)
                parts = parts[::-1] if transposed else parts
                for place, part in enumerate(parts):
                    for source, power in zip(parts[place + 1 :], powers, strict=False):
                        part.addcmul_(source, power)
            rows.mul_(decay)
        return states

    def both_sides(self, matrices: Tensor, transposed: bool = False) -> Tensor:
        """``A matrices A'``, or ``A' matrices A``."""
        return self.forward(self.forward(matrices, transposed).mT, transposed).mT


class Process:
    """The blocks, without their graph."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = [
            Block(covariance.detach(), order, None if rate is None else rate.detach())
            for covariance, order, rate in blocks
        ]
        self.starts, self.size = list[int](), 0
        for block in blocks:
            self.starts.append(self.size)
            self.size += block.order * len(block.covariance)

    @cached_property
    def prior(self) -> Tensor:
        """The covariance of the state at any one time, ``(1, size, size)``."""
        parts = (torch.kron(block.stationary(), block.covariance.contiguous()) for block in self.blocks)
        return torch.block_diag(*parts).unsqueeze(0)

    def transitions(self, gaps: Tensor) -> list[Transition]:
        """One for each step, from the gaps in time ``(steps, lanes)``."""
        drifts = []
        for start, block in zip(self.starts, self.blocks, strict=True):
            if block.rate is not None:
                scaled = (gaps * block.rate).clamp_max(_LONGEST_GAP)[..., None, None]
                powers = (scaled**power / math.factorial(power) for power in range(1, block.order))
                steps = zip((-scaled).exp(), *powers, strict=True)
                drifts.append([Drift(start, len(block.covariance), factors) for factors in steps])
        return [Transition(step) for step in zip(*drifts, strict=True)]

    def transition(self, gaps: Tensor) -> Transition:
        """The transition over ``gaps`` ``(lanes,)``."""
        return self.transitions(gaps.unsqueeze(0))[0]

    def covariance_gradients(self, in_prior: Tensor) -> list[Tensor]:
        """The gradients in the blocks' covariances, from a gradient ``(size, size)`` in ``prior``."""
        gradients = []
        for start, block in zip(self.starts, self.blocks, strict=True):
            shape = block.order, len(block.covariance)
            span = slice(start, start + math.prod(shape))
            corner = in_prior[span, span].unflatten(1, shape).unflatten(0, shape)
            gradients.append((corner * block.stationary()[:, None, :, None]).sum((0, 2)))
        return gradients
