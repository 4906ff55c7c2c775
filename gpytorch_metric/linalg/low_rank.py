"""Solves with ``root @ root.mT + diag(noise)`` in O(n d^2), as Bayesian linear regression does them."""

import torch
from torch import Tensor

from ..compute.batches import concatenate, inner
from .gaussian import less_trend, whitened_log_density


class LowRankGram:
    """The matrix for a ``root`` ``(..., n, d)`` and ``noise`` ``(..., n)`` above zero, under autograd."""

    def __init__(self, root: Tensor, noise: Tensor) -> None:
        self.noise, self.scale = noise, noise.rsqrt().unsqueeze(-1)
        self.rows = root * self.scale
        identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
        # The normal equations would square the condition number of features in mixed units.
        self.orthogonal, self.upper = torch.linalg.qr(concatenate((self.rows, identity), -2, 2))

    def regress(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The weights ``(..., d, k)`` of columns, and a ``Z`` with ``Z' Z = columns' B^-1 columns``."""
        scaled = columns * self.scale
        projected = inner(self.orthogonal[..., : scaled.shape[-2], :], scaled)
        weights = torch.linalg.solve_triangular(self.upper, projected, upper=True)
        return weights, concatenate((scaled - self.rows @ weights, weights), -2, 2)

    def spread(self, root: Tensor) -> Tensor:
        """``V`` such that ``V' V`` is the posterior covariance at points with this ``root``."""
        return torch.linalg.solve_triangular(self.upper.mT, root.mT, upper=False)

    def leverages(self) -> Tensor:
        """The weight of each observation in its own fitted value."""
        return self.orthogonal[..., : self.noise.shape[-1], :].square().sum(-1)

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        """As ``gaussian.log_density``."""
        whitened = self.regress(residual.unsqueeze(-1))[1]
        if features is not None:
            whitened = less_trend(whitened, self.regress(features)[1])[0]
        return whitened_log_density(whitened, self.log_determinant(), self.noise.shape[-1])

    def log_determinant(self) -> Tensor:
        """The logarithm of the matrix's determinant."""
        pivots = self.upper.diagonal(dim1=-2, dim2=-1)
        return self.noise.log().sum(-1) + pivots.square().log().sum(-1)
