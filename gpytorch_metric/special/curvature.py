"""Second derivatives of ``f(|x - y|)`` at ``x = y``, which the chain rule through the distance misses.

There the function is ``f(0) + f''(0) |x - y|^2 / 2``, and the distance has no derivative.
"""

from typing import Any

import torch
from torch import Tensor

from ..compute.norms import weighted_steps


class CurvedAtEqualPoints(torch.autograd.Function):
    """The values as they are. It does work only in a backward pass that is differentiated again."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, distances: Tensor, curvature: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        ctx.save_for_backward(distances, curvature, x, y)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, None, None, None, None
        distances, curvature, x, y = ctx.saved_tensors
        weights = gradient * curvature * (distances == 0)
        # Zeros that carry the points' derivatives.
        x, y = x - x.detach(), y - y.detach()
        return gradient, None, None, weighted_steps(x, y, weights), weighted_steps(y, x, weights.mT)


def curved_pairs(values: Tensor, distances: Tensor, curvature: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """``values = f(distances)`` of all pairs, ``(..., N, M)``, with ``f''(0)`` as ``curvature``."""
    return CurvedAtEqualPoints.apply(values, distances.detach(), curvature, x, y)


def curved_rows(values: Tensor, distances: Tensor, curvature: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The same for matching rows, ``(..., N)``."""
    steps = (x - y).masked_fill(distances.unsqueeze(-1) != 0, 0)
    return values + curvature / 2 * steps.square().sum(-1)
