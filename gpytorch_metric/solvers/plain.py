"""The exact posterior in torch's own operations, which every transform and trace can follow.

It multiplies by the inverse of a root: under ``vmap``, a triangular solve would copy the root for each batch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..compute.batches import broadcast, column_squares, inner
from ..compute.sizes import require_memory
from ..compute.transforms import is_readable, outside_transforms
from ..inference.covariances import Covariance, NoisyGram
from ..inference.moments import ConditionalMoments, Moments, PriorMoments
from ..inference.protocols import LeftOut, Observations, StoredPosterior
from ..linalg.cholesky import factor_corner, require_sound
from ..linalg.gaussian import plain_log_density
from ..linalg.semidefinite import without_rounding
from ..linalg.whitening import Whitener
from .base import Solver, Whitened
from .dense.posterior import DensePosterior
from .rooted import RootedPosterior

# A model that is larger runs on a structured solver, and would stall here for minutes.
_MOST_ROWS = 10_000
_ONLY_PREDICTS = "A transform or a trace takes predictions and densities. Call this outside it."


class PlainMoments(ConditionalMoments):
    """A ``PlainPosterior`` at prepared points."""

    def __init__(self, posterior: PlainPosterior, points: Tensor) -> None:
        self.posterior, self.prior, self.like = posterior, PriorMoments(posterior.covariance, points), points
        self.crosses = posterior.covariance.matrix(posterior.points, points)
        batch = broadcast(self.crosses.shape[:-2], posterior.weights.shape[:-2])
        self.shape = batch + points.shape[-2:-1]

    @cached_property
    def _root(self) -> Tensor:
        return inner(self.posterior.inverse_root.mT, self.crosses)

    def mean(self) -> Tensor:
        return inner(self.crosses, self.posterior.weights).squeeze(-1)

    def prior_variance(self) -> Tensor:
        return self.prior.variance()

    def variance(self) -> Tensor:
        prior = self.prior.variance()
        return without_rounding(prior - column_squares(self._root), prior, self.rounding)

    def covariance(self) -> Tensor:
        matrix = self.prior.covariance() - inner(self._root, self._root)
        return matrix.diagonal_scatter(self.variance().expand(matrix.shape[:-1]), 0, -2, -1)

    def at(self, rows: slice) -> Moments:
        return PlainMoments(self.posterior, self.like[..., rows, :])


class PlainRegression:
    """The ``Regression`` of a ``PlainPosterior``."""

    def __init__(self, posterior: PlainPosterior, residuals: Tensor) -> None:
        self.posterior, self.whitened = posterior, posterior.inverse_root @ residuals
        self.weights = inner(posterior.inverse_root, self.whitened)

    def __call__(self, sites: Tensor) -> Tensor:
        covariance = self.posterior.covariance
        return inner(covariance.matrix(self.posterior.points, covariance.prepare(sites)), self.weights)

    def information(self) -> Tensor:
        return inner(self.whitened, self.whitened)


class PlainPosterior(StoredPosterior):
    """The posterior given observations at prepared ``points``, whose noisy Gram matrix is ``L L'``.

    :param weights: ``(L L')^-1 residual``, ``(..., n, 1)``.
    :param invert: Gives ``L^-1``, which the mean does not need.
    """

    def __init__(
        self,
        covariance: Covariance,
        observations: Observations,
        points: Tensor,
        weights: Tensor,
        invert: Callable[[], Tensor],
    ) -> None:
        self.covariance, self.observations, self.points = covariance, observations, points
        self.weights, self._invert = weights, invert

    @cached_property
    def inverse_root(self) -> Tensor:
        return self._invert()

    def moments(self, sites: Tensor) -> PlainMoments:
        return PlainMoments(self, self.covariance.prepare(sites))

    def regression(self, residuals: Tensor) -> PlainRegression:
        return PlainRegression(self, residuals)

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        raise NotImplementedError(_ONLY_PREDICTS)


class PlainSolver(Solver):
    """O(n^3) at every call, and differentiable in everything. It keeps nothing."""

    name = "plain"

    def _require_room(self) -> None:
        size = self.matrix.size
        if size > _MOST_ROWS:
            raise TypeError(
                f"It would take a dense solve of {size:,} observations, and the limit is {_MOST_ROWS:,}. "
                "Under a transform or a trace, use fewer or a RecursiveGP; torch.autograd.grad takes any."
            )
        purpose = f"Transforming, tracing or freezing an exact GP on {size:,} points"
        remedy = "Use fewer points or a RecursiveGP, or differentiate the model with torch.autograd.grad."
        require_memory(4 * self.matrix.batch_shape.numel() * size**2, self.matrix.like, purpose, remedy)

    def whiten(self, columns: Tensor) -> Whitened:
        raise NotImplementedError(_ONLY_PREDICTS)

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        self._require_room()
        return plain_log_density(self.matrix, residual, features)

    def condition(self, observations: Observations) -> PlainPosterior:
        self._require_room()
        covariance, points = self.matrix.covariance, self.matrix.points
        gram = covariance.matrix(points, points) + torch.diag_embed(self.matrix.noise)
        lower, sound = factor_corner(gram, gram.diagonal(dim1=-2, dim2=-1))
        if is_readable(sound):
            require_sound(sound, 0, gram.dtype)
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        weights = inner(inverse, inverse @ observations.residual.unsqueeze(-1))
        return PlainPosterior(covariance, observations, points, weights, lambda: inverse)


def _inverted_outside(whitener: Whitener, tracking: bool) -> Tensor:
    with outside_transforms(), torch.set_grad_enabled(tracking):
        return whitener.inverse_root()


def in_plain_form(posterior: StoredPosterior, covariance: Covariance) -> PlainPosterior:
    """An exact posterior without a fork, from its own factor if it has one.

    :param covariance: The posterior's, as the queries are to evaluate it.
    """
    observations = posterior.observations
    if isinstance(posterior, (DensePosterior, RootedPosterior)):
        whitener = posterior.whitener
        weights = whitener.unwhiten(whitener.whiten(observations.residual.unsqueeze(-1)))
        invert = partial(_inverted_outside, whitener, torch.is_grad_enabled())
        return PlainPosterior(covariance, observations, posterior.matrix.points, weights, invert)
    matrix = NoisyGram.at_sites(posterior.covariance, observations.sites, observations.noise)
    plain = PlainSolver(matrix).condition(observations)
    plain.covariance = covariance
    return plain
