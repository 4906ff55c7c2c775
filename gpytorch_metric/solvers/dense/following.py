"""A dense posterior's marginals at fixed sites, kept current at O(n m) per observation."""

import torch
from torch import Tensor

from ...compute.batches import broadcast, column_squares, inner
from ...compute.sizes import require_memory
from ...inference.covariances import Covariance
from ...inference.moments import ConditionalMoments, Moments, PosteriorMoments
from ...linalg.semidefinite import without_rounding
from .solution import Solution, agree

_GROWTH = 1.25


class _WhitenedCross:
    """``V = L^-1 K(observations, points)``, which gains a row with each observation, and its sums.

    That row is Lemma 9 of Koepernik and Pfaff, with the noise in the pivot: the variance falls by its square.
    """

    def __init__(self, solution: Solution, points: Tensor) -> None:
        self.points, self.lineage = points, solution.lineage
        batch_shape = broadcast(solution.factor.batch_shape, points.shape[:-2])
        self.buffer = points.new_empty(*batch_shape, 0, points.shape[-2])
        self.count, self.residual = 0, solution.observations.residual
        self._restart_sums(solution)

    def _restart_sums(self, solution: Solution) -> None:
        rows = self.buffer[..., : self.count, :]
        self.mean, self.explained = inner(rows, solution.whitened[..., : self.count, :]), column_squares(rows)

    def _make_room(self, size: int) -> None:
        if size > self.buffer.shape[-2]:
            shape = torch.Size((*self.buffer.shape[:-2], int(size * _GROWTH) + 16, self.buffer.shape[-1]))
            purpose = f"Watching {shape[-1]:,} points with {size:,} observations"
            require_memory(
                shape.numel(), self.buffer, purpose, "Watch fewer points, or call the model on them."
            )
            old, self.buffer = self.buffer, self.buffer.new_empty(shape)
            self.buffer[..., : self.count, :] = old[..., : self.count, :]

    def follow(self, covariance: Covariance, solution: Solution) -> bool:
        """Catch up with the solution, if it descends from the last one."""
        removals = solution.lineage.removals_since(self.lineage)
        if removals is None:
            return False
        for removal in removals:
            self.count = removal.apply_in_place(self.buffer[..., : self.count, :])
        if removals or not agree(
            self.residual[..., : self.count], solution.observations.residual[..., : self.count]
        ):
            self._restart_sums(solution)
        known, size = self.count, solution.factor.size
        if known < size:
            self._make_room(size)
            added = self.buffer[..., known:size, :]
            added.copy_(covariance.matrix(solution.prepared_points[..., known:, :], self.points))
            solution.factor.substitute_rows(self.buffer[..., :size, :], known)
            self.mean = self.mean + inner(added, solution.whitened[..., known:, :])
            self.explained = self.explained + column_squares(added)
        self.count, self.lineage, self.residual = size, solution.lineage, solution.observations.residual
        return True


class FollowedMoments(ConditionalMoments):
    """``moments``, with the marginals taken over from the ``earlier`` ones as far as they still hold."""

    def __init__(
        self,
        moments: PosteriorMoments,
        covariance: Covariance,
        solution: Solution,
        earlier: ConditionalMoments | None,
        slack: float,
    ) -> None:
        self.moments, self.shape, self.like = moments, moments.shape, moments.like
        cross = earlier.cross if isinstance(earlier, FollowedMoments) else None
        if cross is None or not (
            cross.lineage.origin is solution.lineage.origin
            and torch.is_inference_mode_enabled() >= cross.buffer.is_inference()
            and agree(cross.points, moments.source, slack, (-2,))
            and cross.follow(covariance, solution)
        ):
            cross = _WhitenedCross(solution, moments.source)
            cross.follow(covariance, solution)
        self.cross: _WhitenedCross = cross

    def mean(self) -> Tensor:
        return self.cross.mean.squeeze(-1)

    def prior_variance(self) -> Tensor:
        return self.moments.prior_variance()

    def variance(self) -> Tensor:
        prior = self.prior_variance()
        return without_rounding(prior - self.cross.explained, prior, self.rounding)

    def covariance(self) -> Tensor:
        return self.moments.covariance()

    def at(self, rows: slice) -> Moments:
        return self.moments.at(rows)
