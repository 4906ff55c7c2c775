"""Posterior functions by Matheron's rule: a prior draw, plus the posterior mean of its misfit."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.models import GP
from torch import Tensor

from ..compute.batches import broadcast, inner
from ..compute.random import drawn_seed, standard_normal
from ..compute.recompute import in_pieces
from ..compute.sizes import chunk_entries
from ..inference.covariances import Covariance, Features
from ..inference.gpytorch_internals import overrides_prior
from ..inference.module_copies import independent_copy
from ..inputs import require_whole
from ..solvers.basis import BasisPosterior
from .priors import UnsupportedPriorError

_EXAMPLE_POINTS = 64

#: From sites to what the data adds to each prior draw, ``(..., m, n)``.
Correction = Callable[[Tensor], Tensor]


class SamplePaths:
    """Fixed random functions. ``paths(x)`` has shape ``(n, ..., m)`` and is differentiable in ``x``.

    They belong to the model as it was when they were drawn, and do not follow it.
    ``model.sample_paths(n)`` makes them.

    :param model: The model to draw from.
    :param count: How many functions.
    :param features: About how many random features carry the prior.
    :param generator: The source of randomness, or ``None`` for torch's own.
    :raises ValueError: If ``count`` or ``features`` is not a whole number above zero.
    """

    def __init__(self, model: GP, count: int, features: int, generator: torch.Generator | None) -> None:
        require_whole(count, "n")
        require_whole(features, "features")
        self.count, self.feature_count = count, features
        self.model = independent_copy(model).eval().requires_grad_(False)
        # All draws come from one seed, so that the paths can be copied and saved.
        self.seed = drawn_seed(generator)
        self._drawn: tuple[Features, Tensor, Correction | None] | None = None
        # The features are suited to the first points that they meet, so those belong with the seed.
        self._example: Tensor | None = None
        known = self.model.train_inputs if model.keeps_data else (self.model.basis,)
        if known and known[0].shape[-2]:
            self._values([x[..., :_EXAMPLE_POINTS, :] for x in known])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_drawn": None}

    @torch.no_grad()
    def _draw(
        self, covariance: Covariance, example: Tensor, columns: int
    ) -> tuple[Features, Tensor, Correction | None]:
        generator = torch.Generator(example.device).manual_seed(self.seed)
        batch, posterior = covariance.batch_shape, self.model.current_posterior()
        if posterior is not None and not isinstance(posterior, BasisPosterior):
            sites, noise, residual = posterior.observations
            batch = broadcast(batch, sites.shape[:-2], noise.shape[:-1], residual.shape[:-1])
        if covariance.features_are_draws and not batch and self.count <= self.feature_count:
            features = covariance.random_features(self.count, generator, example)
            weights = example.new_full((self.count,), self.count**0.5).diag()
        else:
            features = covariance.random_features(self.feature_count, generator, example)
            width = features(example[..., :1, :]).shape[-1]
            weights = standard_normal((*batch, width, self.count), example, generator)
        if posterior is None:
            return features, weights, None
        if isinstance(posterior, BasisPosterior):
            at_basis = _prior_values(features, weights, posterior.basis.points)
            return features, weights, posterior.correction(at_basis, generator)
        points = covariance.prepare(sites[..., :columns])
        errors = standard_normal((*batch, sites.shape[-2], self.count), example, generator)
        misfit = residual.unsqueeze(-1) - _prior_values(features, weights, points)
        return features, weights, posterior.regression(misfit - errors * noise.sqrt().unsqueeze(-1))

    def __call__(self, *inputs: Any) -> Tensor:
        """The functions' values ``(n, ..., m)`` at the points ``inputs``, as a model's call takes them."""
        return self.model.user_outputs(self._values(self.model.model_inputs(inputs)))[0]

    def _values(self, inputs: Any) -> Tensor:
        if overrides_prior(self.model):
            raise UnsupportedPriorError(None)
        prior, _, dtype = self.model.query_at(*inputs, conditioned=False)
        points = prior.covariance.prepare(prior.points)
        if self._drawn is None:
            if self._example is None:
                self._example = points.detach()[..., :_EXAMPLE_POINTS, :].clone()
            self._drawn = self._draw(prior.covariance, self._example, prior.points.shape[-1])
        features, weights, correction = self._drawn
        values = _prior_values(features, weights, points) + prior.mean.unsqueeze(-1)
        if correction is not None:
            values = values + correction(prior.sites)
        values = values.movedim(-1, 0).to(dtype)
        return values.unflatten(-1, (-1, prior.tasks)) if prior.tasks else values


def _prior_values(features: Features, weights: Tensor, points: Tensor) -> Tensor:
    per_point = max(weights.shape[-2:]) * broadcast(points.shape[:-2], weights.shape[:-2]).numel()

    def piece(rows: slice) -> Tensor:
        return inner(features(points[..., rows, :]).mT, weights)

    return in_pieces(piece, points.shape[-2], chunk_entries(points.device) // per_point, -2, (points,))
