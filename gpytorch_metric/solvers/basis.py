"""A process on basis points: ``f(x) = features(x) @ w + rest(x)``, with whitened weights ``w``."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..compute.random import standard_normal
from ..compute.recompute import in_pieces
from ..compute.sizes import chunk_entries, require_memory, spans
from ..inference.covariances import Covariance
from ..inference.moments import Blocks, ConditionalMoments, Moments, PriorMoments
from ..inference.protocols import Observations, Posterior
from ..linalg.filtering import RootGaussian, information_update
from ..linalg.selection import GreedySelection
from ..linalg.semidefinite import without_rounding

# Directions with a smaller share of the largest eigenvalue are mostly rounding, and go to `rest`.
_SMALLEST_EIGENVALUE = 1e-12


class WhitenedBasis:
    """Features from the eigenvectors of the basis's Gram matrix, which is never inverted.

    :param points: Prepared basis points.
    :param projection: The result of an earlier decomposition, to keep its choice of directions.
    """

    def __init__(self, covariance: Covariance, points: Tensor, projection: Tensor | None = None) -> None:
        self.covariance, self.points = covariance, points
        if projection is None:
            gram = covariance.matrix(points, points)
            values, vectors = torch.linalg.eigh(gram.detach())
            values = without_rounding(values, values[-1], torch.finfo(values.dtype).eps)
            kept = values > _SMALLEST_EIGENVALUE * values[-1]
            projection = vectors[:, kept] * values[kept].rsqrt()
            if gram.requires_grad:
                # The derivative of `eigh` is infinite at the repeated eigenvalues of a regular grid. Any
                # change that keeps the weights white will do, and this is the symmetric one.
                projection = (
                    projection - projection @ (projection.mT @ (gram - gram.detach()) @ projection) / 2
                )
        self.projection = projection

    def features(self, points: Tensor) -> Tensor:
        """``(..., m, N)`` for prepared points."""
        return self.covariance.matrix(points, self.points) @ self.projection

    def rest(self, points: Tensor, features: Tensor) -> Tensor:
        """The prior variance that the features do not carry."""
        prior = self.covariance.variance(points)
        return without_rounding(
            prior - features.square().sum(-1), prior, torch.finfo(prior.dtype).eps ** 0.75
        )

    def extended(self, points: Tensor, allowed: Tensor, most: int) -> tuple[WhitenedBasis, Tensor]:
        """Add up to ``most`` of some prepared points, until none has a larger ``rest`` than is ``allowed``.

        The earlier features stay as they are. Gives the new basis, and the rows that were added.
        """
        features = self.features(points)
        rest = self.rest(points, features)
        rows = (rest > allowed).nonzero().squeeze(-1)
        points, features, allowed, most = points[rows], features[rows], allowed[rows], min(most, len(rows))
        if not most:
            return self, rows[:0]
        unexplained = self.covariance.matrix(points, points) - features @ features.mT
        search = GreedySelection(rest[rows], torch.zeros_like(allowed), rest[rows], most)
        picks: list[Tensor] = []
        while len(picks) < most and (worst := (search.gains() / allowed).max(-1, keepdim=True)).values > 1:
            picks.append(worst.indices)
            search.pick(worst.indices, unexplained[worst.indices].squeeze(0))
        chosen = torch.cat(picks)
        identity = torch.eye(len(picks), dtype=points.dtype, device=points.device)
        inverse = torch.linalg.solve_triangular(search.rows[: len(picks), chosen], identity, upper=True)
        projection = torch.block_diag(self.projection, inverse)
        projection[: -len(picks), -len(picks) :] = -self.projection @ (features[chosen].mT @ inverse)
        grown = WhitenedBasis(self.covariance, torch.cat((self.points, points[chosen])), projection)
        return grown, rows[chosen]

    def chunk_rows(self, points: Tensor) -> int:
        """How many points to take at a time."""
        return chunk_entries(points.device) // max(len(self.points) * points.shape[:-2].numel(), 1)


class BasisPosterior(Posterior):
    """A Gaussian over the basis's weights, and no observations.

    What the basis cannot represent counts as independent noise in each observation.
    """

    def __init__(self, basis: WhitenedBasis, weights: RootGaussian, log_density: Tensor) -> None:
        self.basis, self.weights, self.log_density = basis, weights, log_density
        self.covariance = basis.covariance

    def moments(self, sites: Tensor) -> BasisMoments:
        return BasisMoments(
            self.basis, *self.weights, self.covariance.prepare(sites.to(self.basis.points.dtype, copy=True))
        )

    def extend(self, observations: Observations) -> BasisPosterior:
        """The posterior given these observations too. This one is unchanged."""
        basis, weights, total = self.basis, self.weights, self.log_density
        points = self.covariance.prepare(observations.sites.to(basis.points.dtype))
        for rows in spans(0, len(points), basis.chunk_rows(points)):
            features = basis.features(points[rows])
            variances = observations.noise[rows] + basis.rest(points[rows], features)
            errors = observations.residual[rows] - features @ weights.mean
            weights, log_density = information_update(weights, features, errors, variances)
            total = total + log_density
        return BasisPosterior(basis, weights, total)

    def correction(self, draws: Tensor, generator: torch.Generator | None) -> Callable[[Tensor], Tensor]:
        """What turns prior functions with these ``draws`` at the basis, ``(N, k)``, into posterior ones."""
        basis, (mean, root) = self.basis, self.weights
        white = standard_normal((root.shape[-1], draws.shape[-1]), draws, generator)
        change = mean.unsqueeze(-1) + root @ white - basis.projection.mT @ draws
        return lambda sites: basis.features(self.covariance.prepare(sites.to(draws.dtype))) @ change


class BasisMoments(ConditionalMoments):
    """The process at prepared points when the weights are ``N(weights, root @ root.mT)``."""

    def __init__(self, basis: WhitenedBasis, weights: Tensor, root: Tensor, points: Tensor) -> None:
        self.basis, self.weights, self.root, self.points, self.like = basis, weights, root, points, points
        self.prior, self.shape = PriorMoments(basis.covariance, points), points.shape[:-1]

    def mean(self) -> Tensor:
        basis, points, combined = self.basis, self.points, self.basis.projection @ self.weights

        def piece(rows: slice) -> Tensor:
            return basis.covariance.matrix(points[..., rows, :], basis.points) @ combined

        return in_pieces(piece, self.shape[-1], basis.chunk_rows(points), -1, (points,))

    def variance(self) -> Tensor:
        basis, points, root = self.basis, self.points, self.root

        def piece(rows: slice) -> Tensor:
            features = basis.features(points[..., rows, :])
            return basis.rest(points[..., rows, :], features) + (features @ root).square().sum(-1)

        return in_pieces(piece, self.shape[-1], basis.chunk_rows(points), -1, (points,))

    def prior_variance(self) -> Tensor:
        return self.prior.variance()

    def blocks(self) -> Blocks:
        prior, features = self.prior.blocks(), self.basis.features(self.points)
        spread = features @ self.root

        def block(rows: slice | Tensor, columns: slice) -> Tensor:
            rest = prior(rows, columns) - features[..., rows, :] @ features[..., columns, :].mT
            return rest + spread[..., rows, :] @ spread[..., columns, :].mT

        return block

    def covariance(self) -> Tensor:
        purpose = f"The joint covariance of {self.shape[-1]:,} points"
        require_memory(3 * self.shape.numel() * self.shape[-1], self.like, purpose, "Pass fewer points.")
        return self.blocks()(slice(None), slice(None)).diagonal_scatter(self.variance(), 0, -2, -1)

    def at(self, rows: slice) -> Moments:
        return BasisMoments(self.basis, self.weights, self.root, self.points[..., rows, :])
