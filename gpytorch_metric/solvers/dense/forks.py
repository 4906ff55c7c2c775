"""Fantasies with batches or gradients of their own, on top of one shared factor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.batches import broadcast, first_copy, fits_in
from ...compute.recompute import needing_gradients
from ...inference.protocols import Observations
from .solution import Slack, Solution, agree

# Beyond this many rows, a branch that only carries gradients costs more than it saves.
_LONGEST_UNBATCHED_BRANCH = 128


class Fork(NamedTuple):
    """Where fantasies begin that have batches or gradients which the earlier observations lack.

    The earlier rows, the trunk, keep one factor for all batches. The later rows, the branch, are
    conditioned on under autograd. A batch shape that does not fit the data only costs time.
    """

    #: Counted in the data, missing targets included.
    rows: int
    batch_shape: torch.Size
    #: Whether the trunk's points need no gradient, although the tensor that holds all points may.
    constant_inputs: bool

    def among(self, observed: Tensor) -> Fork:
        """This fork, counted in the ``observed`` rows."""
        return self._replace(rows=int((observed < self.rows).sum()))


def next_fork(
    fork: Fork | None,
    rows: int,
    solution: Solution,
    inputs: Sequence[Tensor],
    noise: Tensor | None,
    constant_inputs: bool,
) -> Fork | None:
    """The fork after new ``inputs`` and ``noise`` join the ``rows`` that ``solution`` was made for."""
    if fork is not None:
        return fork
    batch_shape = solution.factor.batch_shape
    batches = [x.shape[:-2] for x in inputs] + ([] if noise is None else [noise.shape[:-1]])
    if all(fits_in(batch, batch_shape) for batch in batches) and not needing_gradients(inputs):
        return None
    return Fork(rows, batch_shape, constant_inputs)


def without_repeats(tensor: Tensor, batch_shape: Sequence[int], event_dims: int, slack: float) -> Tensor:
    """Drop the batch dimensions that ``batch_shape`` lacks, if the values only repeat along them."""
    if tensor.dim() == event_dims:
        return tensor
    single = first_copy(tensor, batch_shape, event_dims)
    return single if agree(single, tensor, slack, (-2,) if event_dims == 2 else ()) else tensor


def split_at(
    observations: Observations, fork: Fork | None, slack: Slack
) -> tuple[Observations, Observations | None]:
    """The trunk, and the branch if one is worth having."""
    if fork is None or not 0 < fork.rows < observations.sites.shape[-2]:
        return observations, None
    batch_shape = broadcast(observations.sites.shape[:-2], observations.noise.shape[:-1])
    long = observations.sites.shape[-2] - fork.rows > _LONGEST_UNBATCHED_BRANCH
    if long and fits_in(batch_shape, fork.batch_shape):
        return observations, None
    points, noise, residual = observations.rows(slice(fork.rows))
    trunk = Observations(
        without_repeats(
            points.detach() if fork.constant_inputs else points, fork.batch_shape, 2, slack.points
        ),
        without_repeats(noise, fork.batch_shape, 1, slack.noise),
        residual,
    )
    return trunk, observations.rows(slice(fork.rows, None))
