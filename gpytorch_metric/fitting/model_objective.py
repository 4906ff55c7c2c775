"""The likelihood that a model computes itself, for one that ``fit`` cannot take apart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from ..models.base import Model
from ..predictions.distribution import ExactCovariance, ExactNormal
from ..solvers.choice import choose_solver
from .objectives import Objective, Point, Problem


class ModelObjective(Objective):
    """:param by_task: Whether the problem's noises are those of the tasks."""

    def __init__(self, problem: Problem, inputs: Sequence[Tensor], by_task: bool) -> None:
        super().__init__(problem)
        self._inputs, self._by_task = inputs, by_task
        self._per_point = ExactMarginalLogLikelihood(problem.model.likelihood, problem.model)

    def _prior(self) -> MultivariateNormal:
        model = self.problem.model
        prior = model(*self._inputs)
        is_stock = type(prior) is MultivariateNormal and not isinstance(model, Model)
        return ExactNormal(prior.mean, prior.lazy_covariance_matrix) if is_stock else prior

    def _evaluate(self, position: np.ndarray, rescale: bool) -> Point:
        problem, prior = self.problem, self._prior()
        is_exact, targets = isinstance(prior, ExactNormal), problem.model.train_targets
        # Targets in float64 keep the loss of a float32 model from being rounded.
        per_point = self._per_point(prior, targets.double() if is_exact else targets, *self._inputs)
        value = per_point.sum() * prior.event_shape.numel()
        loss = -value
        if is_exact and len(problem.noise):
            variances = prior.variance
            flat = variances.flatten(len(prior.batch_shape))
            means = variances.mean(-2) if self._by_task else flat.mean(-1, True)
            loss = loss + problem.barrier(problem.learned_noise(), means)
        gradient = self.coordinates.gradient(loss) if torch.is_grad_enabled() else np.empty(0)
        return Point(position, loss.item(), gradient, value.item(), None, loss.item() > -value.item())

    @torch.no_grad()
    def solver(self) -> str:
        # Estimating a trend leaves the model predicting.
        self.problem.model.train()
        covariance = self.problem.model.likelihood(self._prior(), *self._inputs).lazy_covariance_matrix
        if not isinstance(covariance, ExactCovariance):
            return "gpytorch"
        rows = covariance.in_components()
        noise = rows.moments.like.new_zeros(rows.shape[-1]) if rows.noise is None else rows.noise
        return choose_solver(rows.moments.with_noise(noise), for_density=True).name
