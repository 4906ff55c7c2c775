"""The Gaussian log-density and its gradient, in the memory of one matrix."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..compute.batches import fold_into_columns
from ..compute.recompute import needing_gradients
from ..compute.sizes import tile_entries
from .cholesky import CholeskyFactor, require_factor_memory
from .symmetric import SymmetricMatrix, WholeMatrix, backpropagate

# Up to this size, keeping the matrix's graph is cheaper than evaluating it again.
_KEPT_TILES = 2


def _from_parts(whitened: Tensor, log_determinant: Tensor) -> Tensor:
    constant = whitened.shape[-2] * math.log(2 * math.pi)
    return -(whitened.square().sum((-2, -1)) + log_determinant + constant) / 2


def _through_autograd(matrix: SymmetricMatrix, residual: Tensor) -> Tensor:
    """The same value with a whole graph behind it, which second derivatives need."""
    lower = torch.linalg.cholesky(matrix.corner(slice(0, matrix.size)))
    whitened = torch.linalg.solve_triangular(lower, residual.unsqueeze(-1), upper=False)
    return _from_parts(whitened, 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1))


class LogDensity(torch.autograd.Function):
    """Its gradient in the matrix ``B`` is ``(a a' - B^-1) / 2``, with ``a = B^-1 residual``."""

    @staticmethod
    def forward(ctx: Any, matrix: SymmetricMatrix, residual: Tensor, *sources: Tensor) -> Tensor:
        factor = CholeskyFactor(matrix.batch_shape).extended(matrix)
        whitened = factor.solve(residual.unsqueeze(-1))
        # Saved tensors are released by the backward pass; attributes would live as long as the loss.
        ctx.save_for_backward(residual, whitened, *factor.tensors())
        ctx.matrix, ctx.sources = matrix, sources
        return _from_parts(whitened, factor.log_determinant())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        residual, whitened, *panel_tensors = ctx.saved_tensors
        matrix = ctx.matrix
        if torch.is_grad_enabled():
            alias = (
                residual.view_as(residual) if residual.requires_grad else residual.detach().requires_grad_()
            )
            value = _through_autograd(matrix, alias)
            inputs = (alias, *ctx.sources)
            return None, *torch.autograd.grad(value, inputs, gradient, create_graph=True, allow_unused=True)

        factor = CholeskyFactor.from_tensors(matrix.batch_shape, panel_tensors)
        solved = factor.solve_transposed(whitened)
        scaled = solved * gradient[..., None, None]
        left, right = (fold_into_columns(side, matrix.batch_shape) for side in (solved, scaled))
        total = gradient.sum_to_size(matrix.batch_shape)[..., None, None]

        def weights() -> Iterator[tuple[slice, Tensor]]:
            for columns, inverse in factor.inverse_columns():
                outer = left[..., : columns.stop, :] @ right[..., columns, :].mT
                yield columns, outer.addcmul_(inverse, total, value=-1)

        in_sources = backpropagate(matrix, weights(), ctx.sources) if ctx.sources else ()
        return None, -scaled.squeeze(-1).sum_to_size(residual.shape), *in_sources


def log_density(matrix: SymmetricMatrix, residual: Tensor) -> Tensor:
    """The log-density of ``N(0, matrix)`` at ``residual``, of shape ``(..., n)``."""
    if matrix.size == 0:
        return residual.sum(-1) + residual.new_zeros(matrix.batch_shape)
    if matrix.batch_shape.numel() * matrix.size**2 <= _KEPT_TILES * tile_entries(matrix.like.device):
        matrix = WholeMatrix(matrix.corner(slice(0, matrix.size)))
    sources = needing_gradients(matrix.sources)
    require_factor_memory(matrix.size, matrix.batch_shape, matrix.like, triangles=2 if sources else 1)
    return LogDensity.apply(matrix, residual.view_as(residual), *sources)
