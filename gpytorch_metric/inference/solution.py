"""What is kept between calls, and the one rule for when it may be used again: equal values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import require_finite
from ..linalg.batches import fits_in
from ..linalg.cholesky import CholeskyFactor
from .covariances import Covariance, NoisyGram

# Vectorised code rounds a point's result differently by its position in the batch.
_ROUNDINGS = 32


class Observations(NamedTuple):
    """All that a posterior depends on besides the covariance function, in tensors of its own."""

    points: Tensor
    noise: Tensor
    #: Targets minus the prior mean.
    residual: Tensor

    def rows(self, rows: slice) -> Observations:
        return Observations(self.points[..., rows, :], self.noise[..., rows], self.residual[..., rows])


class Slack(NamedTuple):
    """The relative differences in computed values that count as rounding rather than as a change."""

    points: float = 0.0
    noise: float = 0.0

    @staticmethod
    def of(dtype: torch.dtype) -> float:
        return _ROUNDINGS * torch.finfo(dtype).eps


def agree(old: Tensor, new: Tensor, slack: float = 0.0, scale_dims: tuple[int, ...] = ()) -> bool:
    """Whether ``old``, broadcast, equals ``new``, up to ``slack`` times the largest along ``scale_dims``."""
    if old.shape != new.shape:
        if not fits_in(old.shape, new.shape):
            return False
        old, new = torch.broadcast_tensors(old, new)
    if old.equal(new):
        return True
    if slack == 0:
        return False
    size = old.abs().amax(scale_dims, keepdim=True) if scale_dims else old.abs()
    return bool(((old - new).abs() <= slack * size).all())


def leading(tensor: Tensor, dim: int, count: int) -> Tensor:
    """The first ``count`` entries along ``dim``."""
    return tensor if tensor.shape[dim] == count else tensor.narrow(dim, 0, count)


@dataclass(frozen=True)
class Solution:
    """A factorised set of observations. It is immutable and holds no graph, so models can share it."""

    definition: Any
    parameters: Sequence[Tensor]
    sample: Tensor | None
    observations: Observations
    prepared_points: Tensor
    factor: CholeskyFactor
    #: ``L^-1 residual``, ``(..., n, 1)``.
    whitened: Tensor
    #: Whether no earlier factor could be used.
    from_scratch: bool

    @cached_property
    def weights(self) -> Tensor:
        """``(L L')^-1 residual``."""
        return self.factor.solve_transposed(self.whitened)

    def begins(self, covariance: Covariance, observations: Observations, slack: Slack) -> bool:
        """Whether the factor is that of the first rows of ``observations`` under ``covariance``."""
        old, count = self.observations, self.factor.size
        points, noise, _ = observations
        parameters = () if covariance.stored else covariance.parameters
        return (
            count <= points.shape[-2]
            and (old.points.dtype, old.points.device) == (points.dtype, points.device)
            and (old.points.shape[:-2], old.noise.shape[:-1]) == (points.shape[:-2], noise.shape[:-1])
            and (torch.is_inference_mode_enabled() or not self.whitened.is_inference())
            and self.definition == (covariance.definition, covariance.batch_shape, len(parameters))
            and all(map(torch.equal, self.parameters, parameters))
            and agree(old.points, leading(points, -2, count), slack.points, (-2,))
            and agree(old.noise, leading(noise, -1, count), slack.noise)
        )


@torch.no_grad()
def solve(
    covariance: Covariance, observations: Observations, previous: Solution | None, slack: Slack
) -> Solution:
    """Factor the observations, doing only the work that ``previous`` has not done."""
    points, noise, residual = observations
    if previous is not None and not previous.begins(covariance, observations, slack):
        previous = None
    known = 0 if previous is None else previous.factor.size
    grown = previous is None or known < points.shape[-2]

    if previous is None:
        prepared = covariance.prepare(points.detach())
    elif grown:
        added = points.narrow(-2, known, points.shape[-2] - known)
        prepared = torch.cat((previous.prepared_points, covariance.prepare(added)), -2)
        points = torch.cat((previous.observations.points, added), -2) if slack.points else points
    else:
        prepared, points = previous.prepared_points, previous.observations.points

    sample = covariance.sample(prepared) if covariance.opaque else None
    if previous is not None and previous.sample is not None and sample is not None:
        rows, columns = previous.sample.shape[-2:]
        if not agree(previous.sample, sample[..., :rows, :columns], Slack.of(sample.dtype), (-2, -1)):
            return solve(covariance, observations, None, slack)

    whitened = None
    if previous is not None and agree(previous.observations.residual, leading(residual, -1, known)):
        if not grown:
            return previous
        whitened = previous.whitened
    require_finite(residual, "the targets minus the prior mean")

    matrix = NoisyGram(covariance, prepared, noise)
    factor = (CholeskyFactor(matrix.batch_shape) if previous is None else previous.factor).extended(matrix)
    parameters = [] if covariance.stored else [parameter.detach() for parameter in covariance.parameters]
    return Solution(
        (covariance.definition, covariance.batch_shape, len(parameters)),
        parameters,
        sample,
        Observations(points.detach(), noise.detach(), residual.detach()),
        prepared,
        factor,
        factor.solve(residual.unsqueeze(-1), whitened),
        previous is None,
    )
