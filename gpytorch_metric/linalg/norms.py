"""Euclidean distances that are exactly zero at equal points, with a finite gradient there."""

from typing import Any

import torch
from torch import Tensor


class PairwiseDistance(torch.autograd.Function):
    """Distances from differences: ``|x|^2 + |y|^2 - 2 x.y`` loses half the digits between close points."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        distances = _from_differences(x, y)
        ctx.save_for_backward(x, y, distances)
        return distances

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        # The backward pass of `cdist` takes N x M x D memory on CUDA and has no derivative itself.
        x, y, distances = ctx.saved_tensors
        weights = (gradient / distances.masked_fill(distances == 0, torch.inf)).double()
        origin = x[..., :1, :].detach().double() if x.shape[-2] else 0
        x, y = x.double() - origin, y.double() - origin

        def pull(points: Tensor, others: Tensor, weights: Tensor) -> Tensor:
            return (points * weights.sum(-1, keepdim=True) - weights @ others).to(gradient.dtype)

        in_x, in_y = ctx.needs_input_grad
        return pull(x, y, weights) if in_x else None, pull(y, x, weights.mT) if in_y else None


def _from_differences(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")


def pairwise_l2(x: Tensor, y: Tensor) -> Tensor:
    """Distances between all rows of ``x``, ``(..., N, D)``, and of ``y``, ``(..., M, D)``."""
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return PairwiseDistance.apply(x, y)
    return _from_differences(x, y)


def rowwise_l2(x: Tensor, y: Tensor) -> Tensor:
    """Distances between matching rows, with broadcasting."""
    return torch.linalg.vector_norm(x - y, dim=-1)


def masked_power(values: Tensor, power: float) -> Tensor:
    """``values ** power`` for values of at least zero, with gradient zero at zero."""
    zero = values <= 0
    return values.masked_fill(zero, 1).pow(power).masked_fill(zero, 0)
