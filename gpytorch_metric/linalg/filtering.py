"""Kalman updates of a Gaussian that is kept as a mean and a square root of its covariance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class RootGaussian(NamedTuple):
    """``N(mean, root @ root.mT)``, which rounding cannot make indefinite."""

    #: ``(..., N)``
    mean: Tensor
    #: ``(..., N, N)``
    root: Tensor


def _orthogonal_factor(matrix: Tensor) -> Tensor:
    """The Cholesky factor of ``matrix' matrix``, without the product."""
    upper = torch.linalg.qr(matrix, mode="reduced" if matrix.requires_grad else "r").R
    return upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def _gram_factor(matrix: Tensor) -> Tensor:
    """The Cholesky factor of ``I + matrix' matrix``, which exists whatever the scale of ``matrix``."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    gram = (matrix.mT @ matrix).add_(identity)
    lower, failed_at = torch.linalg.cholesky_ex(gram)
    pivots = lower.diagonal(dim1=-2, dim2=-1)
    # Forming the product rounds away the identity once the data is a million times more precise.
    if not (failed_at.any() | (gram.diagonal(dim1=-2, dim2=-1) > 1e6 * pivots.square()).any()):
        return lower
    return _orthogonal_factor(torch.cat((matrix, identity.expand(*matrix.shape[:-2], -1, -1)), -2))


def _weighted_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """``rows.mT @ weights``, for one column. For a batch, torch takes five times as long that way."""
    return (weights.mT @ rows).mT


def information_update(
    state: RootGaussian, design: Tensor, residual: Tensor, noise: Tensor, *, triangular: bool = False
) -> tuple[RootGaussian, Tensor]:
    """Condition on ``m`` linear measurements with independent noise, in ``O(m N^2)``.

    :param design: The measurements' rows ``H``, ``(..., m, N)``.
    :param residual: The measurements minus ``H @ mean``, ``(..., m)``.
    :param noise: Their variances, above zero.
    :param triangular: Keep the zeros of a (block) upper triangular root, at a further ``O(N^3)``.
    :return: The new state, and the log-density of the measurements under the old one.
    """
    scale = noise.rsqrt().expand_as(residual).unsqueeze(-1)
    rows, errors = (design @ state.root).mul_(scale), residual.unsqueeze(-1) * scale
    count, size = rows.shape[-2:]
    if triangular or count >= size:
        lower = _gram_factor(rows)
        # With threads, a batch of small solves from the right is ten times slower than from the left.
        root = torch.linalg.solve_triangular(lower, state.root.mT, upper=False).mT
        projected = torch.linalg.solve_triangular(lower, _weighted_rows(rows, errors), upper=False)
        step, misfit = root @ projected, errors.square().sum(-2) - projected.square().sum(-2)
    else:
        # The same update through the smaller Gram matrix, in Andrews' square-root form.
        lower = _gram_factor(rows.mT)
        gain = torch.linalg.solve_triangular(lower.mT, state.root @ rows.mT, upper=True, left=False)
        whitened = torch.linalg.solve_triangular(lower, errors, upper=False)
        shifted = lower + torch.eye(count, dtype=lower.dtype, device=lower.device)
        root = state.root - gain @ torch.linalg.solve_triangular(shifted, rows, upper=False)
        step, misfit = gain @ whitened, whitened.square().sum(-2)
    log_determinant = 2 * (lower.diagonal(dim1=-2, dim2=-1).log().sum(-1) - scale.log().sum((-2, -1)))
    log_density = -(misfit.squeeze(-1) + log_determinant + count * math.log(2 * math.pi)) / 2
    return RootGaussian(state.mean + step.squeeze(-1), root), log_density


def updated_mean(state: RootGaussian, spread: Tensor, residual: Tensor, noise: Tensor) -> Tensor:
    """The mean of ``information_update`` alone, from ``spread = design @ state.root``."""
    scale = noise.rsqrt().unsqueeze(-1)
    rows, errors = spread * scale, residual.unsqueeze(-1) * scale
    if rows.shape[-2] >= rows.shape[-1]:
        whitened = torch.cholesky_solve(_weighted_rows(rows, errors), _gram_factor(rows))
    else:
        whitened = rows.mT @ torch.cholesky_solve(errors, _gram_factor(rows.mT))
    return state.mean + (state.root @ whitened).squeeze(-1)


def relaxation(decay: float) -> tuple[float, float]:
    """The share of a whitened state that an Ornstein-Uhlenbeck step keeps, and the deviation that it adds."""
    return math.exp(-decay), math.sqrt(-math.expm1(-2 * decay))


def relaxed(state: RootGaussian, decay: float) -> RootGaussian:
    """Let a whitened state drift back to ``N(0, I)``: its mean shrinks by ``exp(-decay)``."""
    if decay == 0:
        return state
    kept, renewed = relaxation(decay)
    return RootGaussian(state.mean * kept, _gram_factor(state.root.mT * (kept / renewed)) * renewed)


def root_of_sum(*roots: Tensor) -> Tensor:
    """A lower triangular root of the sum of each ``root @ root.mT``."""
    stacked = torch.cat(roots, -1)
    lower, failed_at = torch.linalg.cholesky_ex(stacked @ stacked.mT)
    return _orthogonal_factor(stacked.mT) if failed_at.any() else lower
