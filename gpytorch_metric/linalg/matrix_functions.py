"""Functions of positive definite matrices, with gradients that stay finite at repeated eigenvalues."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import is_transformed
from .implicit import DerivativeLimit, with_derivatives

_REFUSAL = (
    "Autograd has only first derivatives of matrix logarithms and roots. Use torch.func, or LogCholeskySPD."
)


def _change(step: Tensor, axes: Tensor, roots: Tensor, slope: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The function's derivative along a ``step`` of the matrices. The map is its own adjoint."""
    rows, columns = roots.unsqueeze(-1), roots.unsqueeze(-2)
    slopes = slope(torch.minimum(rows, columns), torch.maximum(rows, columns))
    return axes @ (slopes * (axes.mT @ step @ axes)) @ axes.mT


class SpectralFunction(torch.autograd.Function):
    """Apply a function to the eigenvalues. The gradient comes from its divided differences.

    ``function`` and ``slope`` take the square roots of the eigenvalues, ``slope`` the smaller one first.
    """

    @staticmethod
    def forward(
        ctx: Any,
        matrices: Tensor,
        factors: Tensor,
        function: Callable[[Tensor], Tensor],
        slope: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        # The factor has the root of the condition number, so small eigenvalues stay accurate and positive.
        axes, roots, _ = torch.linalg.svd(factors)
        ctx.save_for_backward(matrices, axes, roots)
        ctx.slope = slope
        return (axes * function(roots).unsqueeze(-2)) @ axes.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        matrices, axes, roots = ctx.saved_tensors
        pulled = _change(gradient, axes, roots, ctx.slope)
        # As a factor, the refusal also reaches a derivative of this result in the gradient.
        return pulled.addcmul(pulled, DerivativeLimit.apply(matrices, 0, _REFUSAL)), None, None, None


def _apply(
    matrices: Tensor,
    factors: Tensor,
    function: Callable[[Tensor], Tensor],
    slope: Callable[[Tensor, Tensor], Tensor],
    inverse: Callable[[Tensor], Tensor],
) -> Tensor:
    """:class:`SpectralFunction`; or under a transform, Newton's steps of length zero on its ``inverse``."""
    if not is_transformed():
        return SpectralFunction.apply(matrices, factors.detach(), function, slope)
    axes, roots, _ = torch.linalg.svd(factors.detach())
    result = (axes * function(roots).unsqueeze(-2)) @ axes.mT
    return with_derivatives(result, lambda guess: _change(matrices - inverse(guess), axes, roots, slope))


def _log_slope(low: Tensor, high: Tensor) -> Tensor:
    excess = (high - low) / low
    return torch.where(excess > 0, excess.log1p() / excess, 1) * 2 / (low * (low + high))


def symmetric_log(matrices: Tensor, factors: Tensor) -> Tensor:
    """The logarithms of positive definite matrices, given their Cholesky factors too."""
    return _apply(matrices, factors, lambda roots: 2 * roots.log(), _log_slope, torch.linalg.matrix_exp)


def symmetric_root(matrices: Tensor, factors: Tensor) -> Tensor:
    """The symmetric square roots of positive definite matrices, given their Cholesky factors too."""
    return _apply(matrices, factors, lambda roots: roots, lambda a, b: 1 / (a + b), lambda root: root @ root)
