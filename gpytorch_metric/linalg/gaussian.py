"""The Gaussian log-density and its gradient, in the memory of one matrix."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compute.batches import fold_into_columns
from ..compute.recompute import needing_gradients
from ..compute.sizes import keep_freed_tiles, tile_entries
from .cholesky import CholeskyFactor, require_factor_memory
from .symmetric import SymmetricMatrix, WholeMatrix, backpropagate

# Up to this size, keeping the matrix's graph is cheaper than evaluating it again.
_KEPT_TILES = 2


def whitened_log_density(whitened: Tensor, log_determinant: Tensor, size: int | None = None) -> Tensor:
    """The log-density from ``L^-1 residual``, ``(..., n, 1)``, and the matrix's log-determinant.

    :param size: The matrix's, where another root than a square one gives more rows than that.
    """
    constant = (size or whitened.shape[-2]) * math.log(2 * math.pi)
    return -(whitened.square().sum((-2, -1)) + log_determinant + constant) / 2


def less_trend(whitened: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """What least squares on whitened ``features`` leaves of ``whitened``, and its coefficients."""
    coefficients = torch.linalg.solve(features.mT @ features, features.mT @ whitened)
    return whitened - features @ coefficients, coefficients


def plain_log_density(matrix: SymmetricMatrix, residual: Tensor, features: Tensor | None) -> Tensor:
    """The log-density with a whole graph behind it, which second derivatives and transforms need."""
    lower = torch.linalg.cholesky(matrix.corner(slice(0, matrix.size)))
    whitened = torch.linalg.solve_triangular(lower, residual.unsqueeze(-1), upper=False)
    if features is not None:
        whitened = less_trend(whitened, torch.linalg.solve_triangular(lower, features, upper=False))[0]
    return whitened_log_density(whitened, 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1))


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def matrix_gradients(
    matrix: SymmetricMatrix, factor: CholeskyFactor, solved: Tensor, weight: Tensor, sources: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """The gradient of ``weight`` times the log-density in the matrix's sources, given ``B^-1 residual``."""
    sides = solved, solved * weight[..., None, None]
    left, right = (fold_into_columns(side, matrix.batch_shape) for side in sides)
    total = weight.sum_to_size(matrix.batch_shape)[..., None, None]

    def weights() -> Iterator[tuple[slice, Tensor]]:
        for columns, inverse in factor.inverse_columns():
            outer = left[..., : columns.stop, :] @ right[..., columns, :].mT
            yield columns, outer.addcmul_(inverse, total, value=-1)

    return backpropagate(matrix, weights(), sources) if sources else ()


class LogDensity(torch.autograd.Function):
    """Its gradient in the matrix ``B`` is ``(a a' - B^-1) / 2``, with ``a = B^-1 residual``."""

    @staticmethod
    def forward(
        ctx: Any, matrix: SymmetricMatrix, residual: Tensor, features: Tensor | None, *sources: Tensor
    ) -> Tensor:
        factor = CholeskyFactor(matrix.batch_shape).extended(matrix)
        whitened, coefficients = factor.solve(residual.unsqueeze(-1)), None
        if features is not None:
            # At the best coefficients, their own change has no effect on the gradient.
            whitened, coefficients = less_trend(whitened, factor.solve(features))
        # Saved tensors are released by the backward pass; attributes would live as long as the loss.
        ctx.save_for_backward(residual, features, coefficients, whitened, *factor.tensors())
        ctx.matrix, ctx.sources = matrix, sources
        return whitened_log_density(whitened, factor.log_determinant())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        residual, features, coefficients, whitened, *panel_tensors = ctx.saved_tensors
        matrix = ctx.matrix
        if torch.is_grad_enabled():
            aliases = [_alias(residual)] if features is None else [_alias(residual), _alias(features)]
            value = plain_log_density(matrix, aliases[0], None if features is None else aliases[1])
            inputs = (*aliases, *ctx.sources)
            found = torch.autograd.grad(value, inputs, gradient, create_graph=True, allow_unused=True)
            return None, found[0], None if features is None else found[1], *found[len(aliases) :]

        factor = CholeskyFactor.from_tensors(matrix.batch_shape, panel_tensors)
        solved = factor.solve_transposed(whitened)
        scaled = solved * gradient[..., None, None]
        in_sources = matrix_gradients(matrix, factor, solved, gradient, ctx.sources)
        in_features = None if features is None else (scaled @ coefficients.mT).sum_to_size(features.shape)
        return None, -scaled.squeeze(-1).sum_to_size(residual.shape), in_features, *in_sources


def log_density(matrix: SymmetricMatrix, residual: Tensor, features: Tensor | None = None) -> Tensor:
    """The log-density of ``N(0, matrix)`` at ``residual``, of shape ``(..., n)``.

    :param features: Columns ``(..., n, p)`` of like size. The mean is then their likeliest combination.
    """
    if matrix.size == 0:
        return residual.sum(-1) + residual.new_zeros(matrix.batch_shape)
    if matrix.batch_shape.numel() * matrix.size**2 <= _KEPT_TILES * tile_entries(matrix.like.device):
        matrix = WholeMatrix(matrix.corner(slice(0, matrix.size)))
    keep_freed_tiles()
    sources = needing_gradients(matrix.sources)
    require_factor_memory(matrix.size, matrix.batch_shape, matrix.like, triangles=2 if sources else 1)
    return LogDensity.apply(matrix, residual.view_as(residual), features, *sources)
