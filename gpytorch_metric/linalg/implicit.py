"""Derivatives of results that were found without any, from the equations that they solve."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import derivative_order, is_transformed

# How many derivatives ordinary autograd may take, beside those of any transforms.
_AUTOGRAD_ORDER = 2
_REFUSAL = f"Autograd takes only {_AUTOGRAD_ORDER} derivatives of this. Use torch.func for more."


class DerivativeLimit(torch.autograd.Function):
    """Zeros that have ``order`` derivatives, and refuse any more, which would silently be zero."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, order: int, refusal: str) -> Tensor:
        ctx.save_for_backward(values)
        ctx.order, ctx.refusal = order, refusal
        return torch.zeros_like(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.order:
            raise NotImplementedError(ctx.refusal)
        return gradient * DerivativeLimit.apply(*ctx.saved_tensors, ctx.order - 1, ctx.refusal), None, None


def is_followed(*inputs: Tensor) -> bool:
    """Whether a derivative in any of these may be asked for."""
    return is_transformed() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs))


def with_derivatives(solution: Tensor, correction: Callable[[Tensor], Tensor], *inputs: Tensor) -> Tensor:
    """A constant ``solution`` as a function of ``inputs``.

    No decomposition is differentiated, so the derivatives are finite at repeated eigenvalues.

    :param correction: Newton's step towards the solution, with the Jacobian held at its present value. Each
        step has length zero, and makes one more derivative right.
    """
    if not is_followed(*inputs):
        return solution
    for _ in range(derivative_order() + _AUTOGRAD_ORDER):
        step = correction(solution)
        solution = solution + (step - step.detach())
    return (
        solution
        if is_transformed()
        else solution + DerivativeLimit.apply(solution, _AUTOGRAD_ORDER, _REFUSAL)
    )
