"""An exact posterior on any root of the noisy covariance, whose marginals may have a quicker way.

Whatever needs more than marginals, a joint covariance or a gradient, whitens the queries' covariances with
the observations, as the dense solver does.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compute.batches import broadcast, inner
from ..compute.recompute import accumulate_gradients, in_pieces, needing_gradients
from ..compute.sizes import chunk_entries
from ..compute.stamp import Stamp
from ..compute.transforms import is_transformed
from ..inference.covariances import SAMPLE_COLUMNS, NoisyGram
from ..inference.functionals import FunctionalCovariance
from ..inference.moments import Blocks, ConditionalMoments, Moments, PosteriorMoments, PriorMoments
from ..inference.protocols import Cache, LeftOut, Observations, StoredPosterior
from ..inputs import require_finite
from ..linalg.cholesky import Root
from ..linalg.held_out import held_out_errors
from ..linalg.semidefinite import without_rounding
from ..linalg.whitening import Whitener
from .base import Solver
from .dense.posterior import DenseCache, means_by_weights
from .dense.solver import DenseSolver

# From this many rows on, a posterior gives up the dense factor, and one that grows is reviewed this often.
_REVIEWED_ROWS = 2048

Graph = Callable[[], Tensor]


class _KnownValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, graphs: tuple[Graph, Graph], *sources: Tensor) -> Tensor:
        ctx.graphs, ctx.sources = graphs, sources
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        graph = ctx.graphs[torch.is_grad_enabled()]
        return None, None, *accumulate_gradients([(graph, gradient)], ctx.sources)


def with_graph(value: Tensor, sources: Sequence[Tensor], graph: Graph, whole: Graph | None = None) -> Tensor:
    """``value``, with the gradient of ``graph()``, which runs only in a backward pass.

    :param whole: What runs in its place where the gradient is to be differentiated again.
    """
    tracked = needing_gradients(sources)
    return _KnownValue.apply(value, (graph, whole or graph), *tracked) if tracked else value


def is_plain(matrix: NoisyGram) -> bool:
    """Whether it is a single matrix of values, in float64, at points that need no gradient."""
    like, covariance = matrix.like, matrix.covariance
    if matrix.batch_shape or matrix.stored or like.requires_grad or like.dtype != torch.float64:
        return False
    if isinstance(covariance, FunctionalCovariance):
        return matrix.points_at(slice(1)).shape[-1] == covariance.prepared_width
    return not is_transformed()


def keeps_dense_factor(matrix: NoisyGram, previous: Cache | None) -> bool:
    """Whether these very rows have a dense factor, so that ordinary predictions look for no structure."""
    if not isinstance(previous, DenseCache):
        return False
    solution = previous.solution
    grew_past = solution.factor.size // _REVIEWED_ROWS < matrix.size // _REVIEWED_ROWS
    return not grew_past and solution.is_under(matrix.covariance)


class MatrixStamp:
    """The covariance, the points and the noise that a root was made from."""

    def __init__(self, matrix: NoisyGram) -> None:
        self.size = matrix.size
        self._stamp = Stamp(*self._described(matrix))

    @torch.no_grad()
    def _described(self, matrix: NoisyGram) -> tuple[list[Tensor], object]:
        covariance = matrix.covariance
        values = [*covariance.parameters, matrix.like[: self.size], matrix.noise[: self.size]]
        if covariance.opaque:
            values.append(covariance.sample(matrix.points_at(slice(min(self.size, SAMPLE_COLUMNS)))))
        return values, (covariance.definition, torch.is_inference_mode_enabled())

    def begins(self, matrix: NoisyGram) -> bool:
        """Whether the stamped matrix is the first rows of this one."""
        return self._stamp.holds(*self._described(matrix))


class Side(NamedTuple):
    """The sites of a table, or its times."""

    #: For each point, which of them it has. Times are numbered in order.
    numbers: Tensor
    #: The covariance of the sites; ``None`` for times.
    covariance: Tensor | None
    length: int


class RootedSolver(Solver):
    """A solver whose ``whiten`` has first derivatives. Batches and second ones go to the dense solver."""

    fewest_rows = _REVIEWED_ROWS

    @property
    @abstractmethod
    def work(self) -> float:
        """About how long ``whiten`` takes, in the units of ``solvers.work``."""

    @abstractmethod
    def sides(self) -> tuple[Side, Side]:
        """The table's two sides. The points at some of each are a table again."""

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        dense = DenseSolver(self.matrix).log_density
        if residual.dim() > 1 or (features is not None and features.dim() > 2):
            return dense(residual, features)
        given = [residual.view_as(residual)] + ([] if features is None else [features.view_as(features)])
        density = super().log_density(*given)
        sources = (*self.matrix.sources, *given)
        return with_graph(density.detach(), sources, lambda: density, lambda: dense(*given))


class RootedPosterior(StoredPosterior, ABC):
    """The posterior through a ``root`` of ``matrix``."""

    branch = None

    def __init__(self, matrix: NoisyGram, observations: Observations, root: Root) -> None:
        require_finite(observations.residual, "the targets minus the prior mean")
        self.matrix, self.covariance, self.observations = matrix, matrix.covariance, observations
        self.root, self.whitener = root, Whitener(root, matrix)
        self.size, self.batch_shape = matrix.size, observations.residual.shape[:-1]
        self.residual = observations.residual.unsqueeze(-1)

    @property
    def sources(self) -> list[Tensor]:
        """All that the moments are differentiable in, besides their own points."""
        return [*self.matrix_sources, self.residual]

    @property
    def matrix_sources(self) -> Sequence[Tensor]:
        """The matrix's sources, if gradients are on: finding them prepares all its points."""
        return self.matrix.sources if torch.is_grad_enabled() else ()

    def whitened(self, columns: Tensor) -> Tensor:
        """``root.solve(columns)``, for the columns of a regression."""
        return self.root.solve(columns)

    def suits_quick_ways(self, points: Tensor) -> bool:
        """Whether prepared points are values, and need no gradient."""
        are_values = not isinstance(self.covariance, FunctionalCovariance)
        return are_values and points.numel() > 0 and not needing_gradients([points])

    @abstractmethod
    def quick_means(self, points: Tensor, columns: Tensor) -> Tensor | None:
        """The means ``(m, k)`` at prepared points ``(m, D)``, if there is a quicker way to them."""

    @abstractmethod
    def quick_explained(self, points: Tensor) -> Tensor | None:
        """What the observations take off the variances there, if there is a quicker way to it."""

    def quick_draws(self, points: Tensor, count: int) -> Tensor | None:
        """Draws with mean zero ``(m, count)``, if there is a quicker way than a root of the covariance."""
        return None

    def crosses(self, points: Tensor) -> list[Tensor]:
        """The prior covariance of the observations with prepared points."""
        return [self.covariance.matrix(self.matrix.points, points)]

    @cached_property
    def _whitened_residual(self) -> Tensor:
        return self.whitened(self.residual)

    def explain(self, crosses: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The posterior mean, and the ``V`` whose ``V' V`` comes off the covariance."""
        root = self.whitener.whiten(crosses[0])
        return inner(root, self.whitener.whiten(self.residual, self._whitened_residual)).squeeze(-1), [root]

    def mean(self, crosses: Sequence[Tensor]) -> Tensor:
        """The posterior mean alone."""
        return self.explain(crosses)[0]

    def direct_mean(self, points: Tensor) -> Tensor:
        """The posterior mean at prepared points."""
        return RootedRegression(self, self.residual).at(points).squeeze(-1)

    def moments(self, sites: Tensor) -> RootedMoments:
        return RootedMoments(self, self.covariance.prepare(sites))

    def regression(self, residuals: Tensor) -> RootedRegression:
        return RootedRegression(self, residuals)

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        return LeftOut(*held_out_errors(self.root, residuals, groups))


class RootedRegression:
    """The ``Regression`` of a ``RootedPosterior``."""

    def __init__(self, posterior: RootedPosterior, residuals: Tensor) -> None:
        self.posterior, self.residuals = posterior, residuals.view_as(residuals)

    @cached_property
    def _whitened(self) -> Tensor:
        return self.posterior.whitened(self.residuals)

    @cached_property
    def _weights(self) -> Tensor:
        return self.posterior.root.solve_transposed(self._whitened)

    def information(self) -> Tensor:
        posterior, residuals, whitened = self.posterior, self.residuals, self._whitened

        def graph() -> Tensor:
            tracked = posterior.whitener.whiten(residuals, whitened)
            return inner(tracked, tracked)

        return with_graph(inner(whitened, whitened), (residuals, *posterior.matrix_sources), graph)

    def __call__(self, sites: Tensor) -> Tensor:
        return self.at(self.posterior.covariance.prepare(sites))

    def at(self, points: Tensor) -> Tensor:
        """The means at prepared points."""
        posterior, residuals, means = self.posterior, self.residuals, None
        if residuals.dim() == 2 and posterior.suits_quick_ways(points):
            with torch.no_grad():
                means = posterior.quick_means(points.flatten(0, -2), residuals)
        if means is None:
            return self._by_weights(points)
        sources = (residuals, *posterior.matrix_sources)
        return with_graph(means.unflatten(0, points.shape[:-1]), sources, lambda: self._by_weights(points))

    def _by_weights(self, points: Tensor) -> Tensor:
        columns = self.residuals, self._whitened, self._weights
        return means_by_weights(self.posterior.matrix, self.posterior.whitener, columns, points)


class RootedMoments(ConditionalMoments):
    """A ``RootedPosterior`` at prepared points."""

    def __init__(self, posterior: RootedPosterior, points: Tensor) -> None:
        self.posterior, self.like, self.prior = posterior, points, PriorMoments(posterior.covariance, points)
        self.shape = broadcast(posterior.batch_shape, points.shape[:-2]) + points.shape[-2:-1]

    def _whitening(self) -> PosteriorMoments:
        return PosteriorMoments(self.posterior, self.prior, self.like, self.posterior.crosses)

    def mean(self) -> Tensor:
        return self.posterior.direct_mean(self.like)

    def prior_variance(self) -> Tensor:
        return self.prior.variance()

    def variance(self) -> Tensor:
        points, whitening, quick = self.like, self._whitening, self.posterior.suits_quick_ways(self.like)
        with torch.no_grad():
            explained = self.posterior.quick_explained(points.flatten(0, -2)) if quick else None
            prior = self.prior.variance()
        if explained is None:
            return whitening().variance()
        variance = without_rounding(prior - explained.view(points.shape[:-1]), prior, self.rounding)
        return with_graph(variance.expand(self.shape), self.posterior.sources, lambda: whitening().variance())

    def covariance(self) -> Tensor:
        return self._whitening().covariance()

    def blocks(self) -> Blocks:
        return self._whitening().blocks()

    def times(self, columns: Tensor) -> Tensor:
        """The prior's product, less the posterior mean that the product's own readings would give."""
        posterior, points, columns = self.posterior, self.like, columns.view_as(columns)
        if len(self.shape) > 1:
            return super().times(columns)

        def readings(rows: slice) -> Tensor:
            return posterior.covariance.matrix(posterior.matrix.points[rows], points) @ columns

        step, sources = (
            chunk_entries(points.device) // len(points),
            (points, columns, *posterior.matrix_sources),
        )
        regression = RootedRegression(posterior, in_pieces(readings, posterior.size, step, 0, sources))
        return self.prior.times(columns) - regression.at(points)

    def require_room_for_blocks(self) -> None:
        self._whitening().require_room_for_blocks()

    def at(self, rows: slice) -> Moments:
        return RootedMoments(self.posterior, self.like[..., rows, :])

    def sample(self, count: int) -> Tensor | None:
        if len(self.shape) > 1 or not self.posterior.suits_quick_ways(self.like):
            return None
        with torch.no_grad():
            draws = self.posterior.quick_draws(self.like, count)
        return None if draws is None else with_graph(draws.mT, self.posterior.sources, _refuse_gradient)


def _refuse_gradient() -> Tensor:
    raise NotImplementedError(
        "Samples at this many points are not differentiable in the hyperparameters. Sample at fewer."
    )
