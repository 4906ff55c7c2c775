"""The exact posterior: equations (2) and (3) of Koepernik and Pfaff, through a Cholesky factor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...compute.batches import broadcast, concatenate, inner
from ...compute.recompute import in_pieces, needing_gradients
from ...compute.sizes import chunk_entries
from ...inference.covariances import Covariance, NoisyGram
from ...inference.moments import ConditionalMoments, PosteriorMoments, PriorMoments
from ...inference.protocols import Cache, LeftOut, Observations, StoredPosterior
from ...linalg.cholesky import factor_corner, require_sound
from ...linalg.held_out import held_out_errors
from ...linalg.whitening import Whitener
from .following import FollowedMoments
from .solution import Slack, Solution, agree, leading, solve


@dataclass(frozen=True)
class DenseCache(Cache):
    """The trunk's factor, and what the branch has in common with it."""

    solution: Solution
    #: The branch's prepared sites, and the whitened covariance of the trunk with them.
    branch: tuple[Tensor, Tensor] | None = None

    def without(self, rows: Sequence[int]) -> DenseCache | None:
        factored = [row for row in rows if row < self.solution.factor.size]
        solution = self.solution.without(factored) if factored else self.solution
        return DenseCache(solution) if solution and solution.factor.size and not solution.stored else None

    def relaid(self, wide: bool) -> DenseCache:
        """This factor of values, whose sites gain or lose the zero velocity and kind of functionals."""

        def relaid(rows: Tensor) -> Tensor:
            width = rows.shape[-1]
            return pad(rows, (0, width + 1)) if wide else rows[..., : width // 2].contiguous()

        solution = self.solution
        observations = solution.observations._replace(sites=relaid(solution.observations.sites))
        return DenseCache(
            replace(solution, observations=observations, prepared_points=relaid(solution.prepared_points))
        )


class DensePosterior(StoredPosterior):
    """The posterior under any covariance, from the ``solution`` of its ``trunk``. See ``DenseSolver``."""

    cache: DenseCache
    sources: list[Tensor]

    def __init__(
        self,
        covariance: Covariance,
        observations: Observations,
        solution: Solution,
        split: tuple[Observations, Observations | None],
        known: DenseCache | None,
        slack: Slack,
    ) -> None:
        self.covariance, self.solution, self.slack, (trunk, branch) = covariance, solution, slack, split
        self.cache, self.observations, self.residual = DenseCache(solution), observations, trunk.residual
        tracked = needing_gradients([trunk.sites])
        self.points = covariance.prepare(trunk.sites) if tracked else solution.prepared_points
        self.matrix = NoisyGram(covariance, self.points, trunk.noise)
        self.whitener = Whitener(solution.factor, self.matrix)
        self.sources = [*self.matrix.sources, self.residual]
        sites, noise, residual = observations
        self.batch_shape = broadcast(
            self.matrix.batch_shape, noise.shape[:-1], residual.shape[:-1], sites.shape[:-2]
        )
        self.size = sites.shape[-2]
        self.branch: Observations | None = None
        if branch is not None:
            self.branch = branch._replace(sites=covariance.prepare(branch.sites))
            self.sources += self.branch
            self.cache = self._with_branch(self.branch.sites.detach(), known)
            with torch.no_grad():
                self._branch_rows(self.branch)

    def moments(self, sites: Tensor) -> PosteriorMoments:
        points = self.covariance.prepare(sites)
        return PosteriorMoments(self, PriorMoments(self.covariance, points), points, self.cross_covariances)

    def followed(self, sites: Tensor, earlier: ConditionalMoments | None, slack: float) -> FollowedMoments:
        return FollowedMoments(self.moments(sites), self.covariance, self._whole(), earlier, slack)

    def regression(self, residuals: Tensor) -> DenseRegression:
        return DenseRegression(self, residuals)

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        return LeftOut(*held_out_errors(self._whole().factor, residuals, groups))

    def _whole(self) -> Solution:
        """One factor for all observations."""
        if self.branch is None:
            return self.solution
        return solve(self.covariance, self.observations, self.solution, self.slack)

    @torch.no_grad()
    def _with_branch(self, points: Tensor, previous: DenseCache | None) -> DenseCache:
        factor, links = self.solution.factor, []
        if previous is not None and previous.branch is not None and previous.solution.factor is factor:
            old_points, old_link = previous.branch
            count = old_points.shape[-2]
            if count <= points.shape[-2] and agree(old_points, leading(points, -2, count)):
                if count == points.shape[-2]:
                    return DenseCache(self.solution, previous.branch)
                links.append(old_link)
        added = points[..., links[0].shape[-1] :, :] if links else points
        links.append(factor.solve(self.covariance.matrix(self.points, added)))
        return DenseCache(self.solution, (points, concatenate(links, -1, 2)))

    def _branch_rows(self, branch: Observations) -> tuple[Tensor, Tensor]:
        """The rows that the branch adds to the factor: their left part, transposed, and their corner."""
        link = self.cache.branch[1]  # type: ignore[index]
        if needing_gradients(self.sources):
            link = self.whitener.whiten(self.covariance.matrix(self.points, branch.sites), link)
        block = NoisyGram(self.covariance, branch.sites, branch.noise).corner(slice(None))
        corner, sound = factor_corner(block - inner(link, link), block.detach().diagonal(dim1=-2, dim2=-1))
        require_sound(sound, self.matrix.size, block.dtype)
        return link, corner

    def cross_covariances(self, points: Tensor) -> list[Tensor]:
        """The prior covariances of the trunk, and of the branch if there is one, with prepared points."""
        parts = [self.points] if self.branch is None else [self.points, self.branch.sites]
        return [self.covariance.matrix(rows, points) for rows in parts]

    def split_rows(self, columns: Tensor) -> list[Tensor]:
        """The trunk's rows of ``(..., n, k)``, and the branch's if there is one."""
        rows = self.matrix.size
        return [columns] if self.branch is None else [columns[..., :rows, :], columns[..., rows:, :]]

    def whiten(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """``L^-1 columns``, for columns that are split as by ``split_rows``."""
        whitened = self.whitener.whiten(parts[0])
        if self.branch is None:
            return [whitened]
        return [whitened, _whiten_branch(*self._branch_rows(self.branch), parts[1], whitened)]

    def _whitened_residual(self) -> Tensor:
        return self.whitener.whiten(self.residual.unsqueeze(-1), self.solution.whitened)

    def explain(self, crosses: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The posterior mean, and matrices ``V`` such that the covariance falls by the sum of ``V' V``."""
        roots, residuals = [self.whitener.whiten(crosses[0])], [self._whitened_residual()]
        if self.branch is not None:
            link, corner = self._branch_rows(self.branch)
            roots.append(_whiten_branch(link, corner, crosses[1], roots[0]))
            residuals.append(_whiten_branch(link, corner, self.branch.residual.unsqueeze(-1), residuals[0]))
        return _products(roots, residuals).squeeze(-1), roots

    def mean(self, crosses: Sequence[Tensor]) -> Tensor:
        """The posterior mean alone, in O(n) per point where there is no branch."""
        if self.branch is not None:
            return self.explain(crosses)[0]
        return inner(crosses[0], self.weights()).squeeze(-1)

    def direct_mean(self, points: Tensor) -> Tensor | None:
        """The mean at prepared points, if the covariance has a way to it without cross-covariances."""
        multiply = self.covariance.multiplier(points, self.points, self.residual.shape[:-1].numel())
        return None if multiply is None or self.branch is not None else multiply(self.weights()).squeeze(-1)

    def weights(self) -> Tensor:
        return self.whitener.unwhiten(self._whitened_residual(), self.solution.weights)


def _whiten_branch(link: Tensor, corner: Tensor, columns: Tensor, whitened_trunk: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(corner, columns - inner(link, whitened_trunk), upper=False)


def _products(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    return reduce(torch.add, map(inner, left, right))


class DenseRegression:
    """The ``Regression`` of a dense posterior."""

    def __init__(self, posterior: DensePosterior, residuals: Tensor) -> None:
        self.posterior, self.residuals = posterior, residuals.view_as(residuals)
        self.whitened = posterior.whiten(posterior.split_rows(residuals))

    @cached_property
    def _weights(self) -> Tensor:
        return self.posterior.solution.factor.solve_transposed(self.whitened[0])

    def information(self) -> Tensor:
        return _products(self.whitened, self.whitened)

    def __call__(self, sites: Tensor) -> Tensor:
        posterior, points = self.posterior, self.posterior.covariance.prepare(sites)
        if posterior.branch is not None:
            return _products(posterior.whiten(posterior.cross_covariances(points)), self.whitened)
        whitener, whitened, weights = posterior.whitener, self.whitened[0], self._weights
        if multiply := posterior.covariance.multiplier(points, posterior.points, weights[..., :1, :].numel()):
            return multiply(whitener.unwhiten(whitened, weights))
        return means_by_weights(
            posterior.matrix, whitener, (self.residuals, whitened.detach(), weights), points
        )


def means_by_weights(
    matrix: NoisyGram, whitener: Whitener, columns: tuple[Tensor, Tensor, Tensor], points: Tensor
) -> Tensor:
    """The means ``(..., m, k)`` at prepared points, with their graph and in bounded memory.

    :param columns: The residuals; and, without a graph, ``L^-1`` and ``(L L')^-1`` times them.
    """
    residuals, whitened, weights = columns

    def piece(rows: slice) -> Tensor:
        solved = whitener.unwhiten(whitener.whiten(residuals, whitened), weights)
        return inner(matrix.covariance.matrix(matrix.points, points[..., rows, :]), solved)

    per_point = broadcast(points.shape[:-2], weights.shape[:-2]).numel() * max(weights.shape[-2:])
    step = chunk_entries(points.device) // per_point
    if points.requires_grad and step >= points.shape[-2]:
        # Recomputing would take the gradient in the hyperparameters too, which has no second derivative.
        return piece(slice(None))
    # A matrix that finds its sources without autograd would keep too few of them.
    sources = matrix.sources if torch.is_grad_enabled() else ()
    return in_pieces(piece, points.shape[-2], step, -2, (points, residuals, *sources))
