"""Posterior functions by Matheron's rule: a prior draw, plus the posterior mean of its misfit."""

from typing import Any

import torch
from torch import Tensor

from ..compute.batches import broadcast, inner
from ..compute.random import drawn_seed, standard_normal
from ..compute.recompute import in_pieces
from ..compute.sizes import chunk_entries
from ..inference.module_copies import independent_copy
from ..inputs import require_whole
from .conditioned import ConditionedGP

_EXAMPLE_POINTS = 64


class SamplePaths:
    """Fixed random functions. ``paths(x)`` has shape ``(n, ..., m)`` and is differentiable in ``x``.

    They belong to the model as it was when they were drawn, and do not follow it.
    """

    def __init__(
        self, model: ConditionedGP, count: int, features: int, generator: torch.Generator | None
    ) -> None:
        require_whole(count, "n")
        require_whole(features, "features")
        self.count, self.feature_count = count, features
        self.model = independent_copy(model).eval().requires_grad_(False)
        # All draws come from one seed, so that the paths can be copied and saved.
        self.seed = drawn_seed(generator)
        self._drawn: tuple[Any, ...] | None = None
        # The features are suited to the first points that they meet, so those belong with the seed.
        self._example: Tensor | None = None
        if self.model._has_data():
            self._values([x[..., :_EXAMPLE_POINTS, :] for x in self.model.train_inputs or ()])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_drawn": None}

    @torch.no_grad()
    def _draw(self, covariance: Any, example: Tensor) -> tuple[Any, ...]:
        model, generator = self.model, torch.Generator(example.device).manual_seed(self.seed)
        features = covariance.random_features(self.feature_count, generator, example)
        width = features(example[..., :1, :]).shape[-1]
        if not model._has_data():
            return (
                features,
                standard_normal((*covariance.batch_shape, width, self.count), example, generator),
                None,
            )
        posterior = model._posterior(model._training_prior({}), forked=False)
        solution, points = posterior.solution, posterior.points
        weights = standard_normal((*posterior.batch_shape, width, self.count), example, generator)
        _, noise, residual = solution.observations
        errors = standard_normal((*posterior.batch_shape, posterior.size, self.count), example, generator)
        step = chunk_entries(points.device) // width
        drawn = in_pieces(lambda rows: features(points[..., rows, :]) @ weights, posterior.size, step, -2, ())
        misfit = residual.unsqueeze(-1) - drawn - errors * noise.sqrt().unsqueeze(-1)
        return features, weights, (points, solution.factor.solve_transposed(solution.factor.solve(misfit)))

    def __call__(self, *inputs: Any) -> Tensor:
        return self.model._user_outputs(self._values(self.model._own_inputs(inputs)))[0]

    def _values(self, inputs: Any) -> Tensor:
        given, test = self.model._test_inputs(inputs)
        prior = self.model._prior(test, {})
        covariance = prior.covariance
        points = covariance.prepare(prior.points)
        if self._drawn is None:
            if self._example is None:
                self._example = points.detach()[..., :_EXAMPLE_POINTS, :].clone()
            self._drawn = self._draw(covariance, self._example)
        features, weights, update = self._drawn

        def piece(rows: slice) -> Tensor:
            values = inner(features(points[..., rows, :]).mT, weights)
            if update is None:
                return values
            return values + inner(covariance.matrix(update[0], points[..., rows, :]), update[1])

        per_point = max(weights.shape[-2], self.count, 0 if update is None else update[0].shape[-2])
        step = chunk_entries(points.device) // (
            per_point * broadcast(points.shape[:-2], weights.shape[:-2]).numel()
        )
        values = in_pieces(piece, points.shape[-2], step, -2, (points,)) + prior.mean.unsqueeze(-1)
        values = values.movedim(-1, 0).to(self.model._output_dtype(given))
        return values.unflatten(-1, (-1, prior.tasks)) if prior.tasks else values
