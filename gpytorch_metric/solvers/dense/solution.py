"""What is kept between calls, and the one rule for when it may be used again: equal values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.batches import fits_in
from ...compute.stamp import Stamp
from ...inference.covariances import SAMPLE_COLUMNS, Covariance, NoisyGram
from ...inference.protocols import Observations
from ...inputs import require_finite
from ...linalg.cholesky import CholeskyFactor
from ...linalg.kronecker import KroneckerRoot
from ...linalg.removal import Removal

# Vectorised code rounds a point's result differently by its position in the batch.
_ROUNDINGS = 32
# Removing one row takes about as long as factoring this many again.
_ROWS_PER_REMOVAL = 128
_REMOVALS_KEPT = 16


#: Gives a root of a matrix through its structure, if it has that.
StructuredRoot = Callable[[NoisyGram], KroneckerRoot | None]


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


class Lineage(NamedTuple):
    """How a factor came about, for those who follow one model's factor from call to call."""

    #: One object for as long as rows are only appended or removed one by one.
    origin: object
    removed: int = 0
    latest: tuple[Removal, ...] = ()

    def removals_since(self, earlier: Lineage) -> tuple[Removal, ...] | None:
        """The removals after an earlier state, or ``None`` if they are not known."""
        count = self.removed - earlier.removed
        known = self.origin is earlier.origin and 0 <= count <= len(self.latest)
        return self.latest[len(self.latest) - count :] if known else None


@dataclass(frozen=True)
class Solution:
    """A factorised set of observations. It is immutable and holds no graph, so models can share it."""

    #: The covariance's definition and hyperparameters.
    stamp: Stamp
    #: Some prepared points, and an opaque covariance's values on them.
    sample: tuple[Tensor, Tensor] | None
    observations: Observations
    prepared_points: Tensor
    factor: CholeskyFactor | KroneckerRoot
    #: ``L^-1 residual``, ``(..., n, 1)``.
    whitened: Tensor
    lineage: Lineage
    #: Whether the points are row numbers, which mean nothing once a row is gone.
    stored: bool

    @cached_property
    def weights(self) -> Tensor:
        """``(L L')^-1 residual``."""
        return self.factor.solve_transposed(self.whitened)

    def descends_from(self, earlier: Solution) -> bool:
        """Whether the factor came from that one's by adding and removing rows."""
        return self.lineage.origin is earlier.lineage.origin

    def is_under(self, covariance: Covariance) -> bool:
        """Whether the factor was made under this definition and these hyperparameters."""
        return self.stamp.holds(*_described(covariance))

    @cached_property
    def _whole_stamp(self) -> Stamp:
        return Stamp((*self.stamp.tensors, *self.observations), self.stamp.settings, copy=False)

    def is_start_of(self, covariance: Covariance, observations: Observations) -> bool:
        """Whether rows were only added. A card waits once for this usual case, and thrice for ``begins``."""
        count, (parameters, settings) = self.factor.size, _described(covariance)
        sites, noise, residual = observations
        if count > sites.shape[-2] or self.whitened.is_inference() > torch.is_inference_mode_enabled():
            return False
        first = leading(sites, -2, count), leading(noise, -1, count), leading(residual, -1, count)
        return self._whole_stamp.holds((*parameters, *first), settings) and (
            self.sample is None or _same_sample(covariance, *self.sample)
        )

    def begins(self, covariance: Covariance, observations: Observations, slack: Slack) -> bool:
        """Whether the factor is that of the first rows of ``observations`` under ``covariance``."""
        old, count = self.observations, self.factor.size
        points, noise, _ = observations
        return (
            count <= points.shape[-2]
            and (old.sites.dtype, old.sites.device) == (points.dtype, points.device)
            and (old.sites.shape[:-2], old.noise.shape[:-1]) == (points.shape[:-2], noise.shape[:-1])
            and (torch.is_inference_mode_enabled() or not self.whitened.is_inference())
            and self.is_under(covariance)
            and agree(old.sites, leading(points, -2, count), slack.points, (-2,))
            and agree(old.noise, leading(noise, -1, count), slack.noise)
            and (self.sample is None or _same_sample(covariance, *self.sample))
        )

    @torch.no_grad()
    def without(self, rows: Sequence[int]) -> Solution | None:
        """The solution for the other rows, or for those before the first if refactoring is faster."""
        factor, whitened, lineage = self.factor, self.whitened, self.lineage
        if isinstance(factor, KroneckerRoot):
            return None
        first = min(rows)
        kept = torch.ones(factor.size, dtype=torch.bool, device=whitened.device)
        if len(rows) > 2 + (factor.size - first) // _ROWS_PER_REMOVAL:
            kept[first:] = False
            factor, whitened, lineage = factor.leading(first), whitened[..., :first, :], Lineage(object())
        else:
            for row in sorted(rows, reverse=True):
                kept[row] = False
                removal = Removal.of(factor, row)
                factor, whitened = removal.from_factor(factor), whitened.clone()
                whitened = whitened[..., : removal.apply_in_place(whitened), :]
                lineage = Lineage(
                    lineage.origin, lineage.removed + 1, (*lineage.latest[-_REMOVALS_KEPT:], removal)
                )
        index = kept.nonzero().squeeze(-1)
        return replace(
            self,
            observations=self.observations.rows(index),
            prepared_points=self.prepared_points[..., index, :],
            factor=factor,
            whitened=whitened,
            lineage=lineage,
        )


def _same_sample(covariance: Covariance, points: Tensor, values: Tensor) -> bool:
    return agree(values, covariance.sample(points), Slack.of(values.dtype), (-2, -1))


def _described(covariance: Covariance) -> tuple[Sequence[Tensor], object]:
    """A covariance as a ``Stamp`` takes it. A whole matrix grows with the data, and is compared by sample."""
    return () if covariance.stored else covariance.parameters, (covariance.definition, covariance.batch_shape)


@torch.no_grad()
def solve(
    covariance: Covariance,
    observations: Observations,
    previous: Solution | None,
    slack: Slack,
    structured: StructuredRoot | None = None,
) -> Solution:
    """Factor the observations, doing only the work that ``previous`` has not done."""
    points, noise, residual = observations
    unchanged = previous is not None and previous.is_start_of(covariance, observations)
    if previous is not None and not (unchanged or previous.begins(covariance, observations, slack)):
        previous = None
    known = 0 if previous is None else previous.factor.size
    grown = previous is None or known < points.shape[-2]
    whitened = None
    if previous is not None and (
        unchanged or agree(previous.observations.residual, leading(residual, -1, known))
    ):
        if not grown:
            return previous
        whitened = previous.whitened

    if previous is None:
        prepared = covariance.prepare(points.detach())
    elif grown:
        added = points.narrow(-2, known, points.shape[-2] - known)
        prepared = torch.cat((previous.prepared_points, covariance.prepare(added)), -2)
        points = torch.cat((previous.observations.sites, added), -2) if slack.points else points
    else:
        prepared, points = previous.prepared_points, previous.observations.sites
    require_finite(residual, "the targets minus the prior mean")

    sample = None if previous is None else previous.sample
    if covariance.opaque and (sample is None or covariance.stored or known < SAMPLE_COLUMNS):
        sampled = prepared if covariance.stored else prepared[..., :SAMPLE_COLUMNS, :]
        sample = sampled, covariance.sample(sampled)
    matrix = NoisyGram(covariance, prepared, noise)
    factor = None if previous is None else previous.factor
    if grown:
        root = structured(matrix) if structured else None
        if root is not None or not isinstance(factor, CholeskyFactor):
            # Only a Cholesky factor keeps its first rows as it grows.
            previous, whitened, factor = None, None, CholeskyFactor(matrix.batch_shape)
        factor = root or factor.extended(matrix)
    assert factor is not None
    return Solution(
        Stamp(*_described(covariance), copy=False) if previous is None else previous.stamp,
        sample,
        Observations(points.detach(), noise.detach(), residual.detach()),
        prepared,
        factor,
        factor.solve(residual.unsqueeze(-1), whitened),
        Lineage(object()) if previous is None else previous.lineage,
        covariance.stored,
    )
