"""The posterior at fixed points, kept current at O(n m) per observation."""

from typing import Any

import torch
from torch import Tensor

from ..compute.batches import broadcast, column_squares, inner
from ..compute.sizes import require_memory
from ..inference.posterior import Posterior
from ..inference.solution import Slack, Solution, agree
from ..linalg.semidefinite import without_rounding
from .conditioned import ConditionedGP
from .priors import UnsupportedPriorError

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

    def follow(self, posterior: Posterior) -> bool:
        """Catch up with the posterior, if it descends from the last one."""
        solution = posterior.solution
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
            added.copy_(posterior.covariance.matrix(posterior.points[..., known:, :], self.points))
            solution.factor.substitute_rows(self.buffer[..., :size, :], known)
            self.mean = self.mean + inner(added, solution.whitened[..., known:, :])
            self.explained = self.explained + column_squares(added)
        self.count, self.lineage, self.residual = size, solution.lineage, solution.observations.residual
        return True


class Watch:
    """The latent ``mean`` and ``variance`` at fixed points, as the model would give them now.

    Reading either catches up with whatever has happened to the model. They carry no autograd graph.
    """

    def __init__(self, model: ConditionedGP, points: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.points = tuple(x.detach().clone() for x in model._test_inputs(points)[0])
        self._cross: _WhitenedCross | None = None
        self._moments()

    @property
    def mean(self) -> Tensor:
        return self._moments()[0]

    @property
    def variance(self) -> Tensor:
        return self._moments()[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cross": None}

    @torch.no_grad()
    def _moments(self) -> tuple[Tensor, Tensor]:
        model = self.model
        given, test = model._test_inputs(model._own_inputs([x.to(model._device()) for x in self.points]))
        try:
            mean, variance, tasks = (
                self._conditioned(test) if model._has_data() else self._unconditioned(test)
            )
        except UnsupportedPriorError:
            found = model(*given, **self.options)
            return model._user_outputs(found.mean, found.variance)
        moments = (
            moment.to(model._output_dtype(given)) for moment in torch.broadcast_tensors(mean, variance)
        )
        mean, variance = (moment.unflatten(-1, (-1, tasks)) if tasks else moment for moment in moments)
        return model._user_outputs(mean, variance)

    def _unconditioned(self, test: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, int | None]:
        mean, moments, prior = self.model._prior_moments(test, self.options)
        return mean.clone(), moments.variance(), prior.tasks

    def _conditioned(self, test: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, int | None]:
        prior, points, mean = self.model._at_test_points(test, self.options)
        posterior = self.model._posterior(prior, forked=False)
        # Until it has caught up, an interruption must not leave a half-updated state behind.
        cross, self._cross = self._cross, None
        slack = 0.0 if prior.direct or prior.exact_points else Slack.of(prior.mean.dtype)
        usable = cross is not None and cross.lineage.origin is posterior.solution.lineage.origin
        if cross is None or not (
            usable and agree(cross.points, points, slack, (-2,)) and cross.follow(posterior)
        ):
            cross = _WhitenedCross(posterior.solution, points)
            cross.follow(posterior)
        self._cross = cross
        variance = prior.covariance.variance(points)
        remaining = without_rounding(variance - cross.explained, variance, torch.finfo(variance.dtype).eps)
        return mean + cross.mean.squeeze(-1), remaining, prior.tasks
