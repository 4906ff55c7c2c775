"""``p(r) exp(-rate r)`` and its derivative, each in as few passes over ``r`` as torch allows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import is_transformed

# Below this size a custom backward pass costs more than it saves.
_FUSED_ENTRIES = 2**12


def decay(z: Tensor, rate: float = 1.0) -> Tensor:
    """``exp(-rate * z)``. On CPUs torch's ``exp2`` is about three times as fast as its ``exp``."""
    return (z * (-rate / math.log(2))).exp2_()


def polynomial(coefficients: Sequence[float], r: Tensor) -> Tensor:
    """Horner's rule, for a degree of at least one and the constant term first."""
    value = r if coefficients[-1] == 1 else r * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        value = (value + coefficient) * r
    return value + coefficients[0]


def _add_terms(base: Tensor, coefficients: Sequence[float], r: Tensor, factor: Tensor) -> Tensor:
    """``base + factor * (c[0] r + c[1] r^2 + ...)``."""
    if len(coefficients) == 1:
        return torch.addcmul(base, r, factor, value=coefficients[0])
    return torch.addcmul(base, polynomial(coefficients, r).mul_(r), factor)


class DampedPolynomial(torch.autograd.Function):
    """Autograd takes three times as many passes for the derivative."""

    @staticmethod
    def forward(ctx: Any, r: Tensor, coefficients: Sequence[float]) -> Tensor:
        damping = decay(r, coefficients[0])
        ctx.save_for_backward(r, damping)
        ctx.coefficients = coefficients
        ctx.set_materialize_grads(False)
        return _add_terms(damping, coefficients, r, damping)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None
        (r, damping), rate = ctx.saved_tensors, ctx.coefficients[0]
        if torch.is_grad_enabled():
            damping = decay(r, rate)
        pairs = zip(ctx.coefficients, (*ctx.coefficients[1:], 0), strict=True)
        slopes = [power * higher - rate * lower for power, (lower, higher) in enumerate(pairs, 2)]
        return _add_terms(r.new_zeros(()), slopes, r, gradient * damping), None


def damped_polynomial(r: Tensor, coefficients: Sequence[float]) -> Tensor:
    """``(1 + c[0] r + c[1] r^2 + ...) exp(-c[0] r)``, which is flat at zero."""
    if r.requires_grad and not is_transformed() and r.numel() >= _FUSED_ENTRIES:
        return DampedPolynomial.apply(r, coefficients)
    damping = decay(r, coefficients[0])
    return _add_terms(damping, coefficients, r, damping)
