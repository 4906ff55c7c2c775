"""Euclidean distances that are exactly zero at equal points, with a finite gradient there."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .sizes import spans, tile_entries
from .transforms import is_transformed, may_differentiate

# A matrix product pays from this many coordinates, points on each side, and multiplications.
_PRODUCT_WIDTH, _PRODUCT_SIDE, _PRODUCT_WORK = 32, 4, 2**19
# A squared distance is kept if at most seven of its bits have cancelled.
_LEAST_REMAINDER = 2**-7
# Past this share, recomputing pairs one by one is slower than recomputing all.
_MOST_CLOSE_PAIRS = 0.1
_NARROW_WIDTH = 16
_SINGLE_WIDTH, _SINGLE_PAIRS = 5, 2**15


def _weighted_steps(x: Tensor, y: Tensor, weights: Tensor, wanted: tuple[bool, ...]) -> tuple[Any, Any]:
    """The gradients of the sum of ``weights[i, j] * |x[i] - y[j]|^2 / 2``, where they are wanted."""
    dtype, weights = weights.dtype, weights.double()
    origin = x[..., :1, :].detach().double() if x.shape[-2] else 0
    x, y = x.double() - origin, y.double() - origin
    return (
        (x * weights.sum(-1, keepdim=True) - weights @ y).to(dtype) if wanted[0] else None,
        (y * weights.sum(-2).unsqueeze(-1) - weights.mT @ x).to(dtype) if wanted[1] else None,
    )


class PairwiseDistance(torch.autograd.Function):
    """Distances that stay accurate between close points, where ``|x|^2 + |y|^2 - 2 x.y`` cancels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        distances = _distances(x, y)
        ctx.save_for_backward(x, y, distances)
        return distances

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        # The backward pass of `cdist` takes N x M x D memory on CUDA and has no derivative itself.
        x, y, distances = ctx.saved_tensors
        weights = gradient / torch.threshold(distances, 0, torch.inf)
        return _weighted_steps(x, y, weights, ctx.needs_input_grad)


class PairwiseSquares(torch.autograd.Function):
    """Squared distances that are as accurate, and have every derivative at equal points too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return _distances(x, y).square_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, y = ctx.saved_tensors
        return _weighted_steps(x, y, 2 * gradient, ctx.needs_input_grad)


_from_differences = partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")


def _by_coordinate(x: Tensor, y: Tensor) -> Tensor:
    rows, columns = x.unsqueeze(-2).unbind(-1), y.mT.contiguous().unsqueeze(-2).unbind(-3)
    steps = map(torch.sub, rows, columns)
    squares = next(steps).square_()
    for step in steps:
        squares.addcmul_(step, step)
    return squares.sqrt_()


def _from_products(x: Tensor, y: Tensor) -> Tensor:
    """Distances from a float64 matrix product, and from differences for the pairs in which that cancels."""
    origin = x.mean(-2, keepdim=True, dtype=torch.float64)
    rows, columns = x - origin, y - origin
    lengths = [torch.linalg.vector_norm(side, dim=-1, keepdim=True).square_() for side in (rows, columns)]
    sums = lengths[0] + lengths[1].mT
    squares = (rows.mul_(-2) @ columns.mT).add_(sums)
    # The comparison is false after an overflow too.
    close = (squares > sums.mul_(_LEAST_REMAINDER)).logical_not_().nonzero()
    if len(close) > _MOST_CLOSE_PAIRS * squares.numel():
        return _from_differences(x, y)
    distances = squares.sqrt_().to(x.dtype)
    x, y = (side.expand(*distances.shape[:-2], -1, -1) for side in (x, y))
    for part in spans(0, len(close), tile_entries(x.device) // x.shape[-1]):
        *batch, row, column = close[part].unbind(-1)
        distances[*batch, row, column] = rowwise_l2(x[*batch, row], y[*batch, column])
    return distances


def _distances(x: Tensor, y: Tensor) -> Tensor:
    # CUDA's `cdist` gives each pair a whole block of threads, which narrow points leave idle.
    if 0 < x.shape[-1] <= _NARROW_WIDTH and not x.is_cpu:
        return _by_coordinate(x, y)
    # A CPU's takes one pair at a time, and so gains nothing from float32.
    if (
        x.dtype == torch.float32
        and 0 < x.shape[-1] <= _SINGLE_WIDTH
        and x.shape[-2] * y.shape[-2] >= _SINGLE_PAIRS
    ):
        return _by_coordinate(x, y)
    # Finding the close pairs would make a GPU wait for its host in every tile.
    if x.shape[-1] >= _PRODUCT_WIDTH and x.is_cpu:
        rows, columns = x.shape[-2], y.shape[-2]
        if min(rows, columns) >= _PRODUCT_SIDE and rows * columns * x.shape[-1] >= _PRODUCT_WORK:
            return _from_products(x, y)
    return _from_differences(x, y)


def pairwise_l2(x: Tensor, y: Tensor) -> Tensor:
    """Distances between all rows of ``x``, ``(..., N, D)``, and of ``y``, ``(..., M, D)``."""
    if is_transformed():
        return masked_power(pairwise_squares(x, y), 0.5)
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return PairwiseDistance.apply(x, y)
    return _distances(x, y)


def pairwise_squares(x: Tensor, y: Tensor) -> Tensor:
    """The squares of :func:`pairwise_l2`, with their derivatives at equal points."""
    if is_transformed():
        return rowwise_squares(x.unsqueeze(-2), y.unsqueeze(-3))
    return PairwiseSquares.apply(x, y)


def rowwise_squares(x: Tensor, y: Tensor) -> Tensor:
    """The squares of :func:`rowwise_l2`, with their derivatives at equal points."""
    return (x - y).square().sum(-1)


def smooth_square(distances: Tensor, chord_squares: Tensor) -> Tensor:
    """``distances ** 2``, with the second derivatives at zero of a chord that agrees with it there."""
    return torch.where(distances > 0, distances.square(), chord_squares)


def rowwise_l2(x: Tensor, y: Tensor) -> Tensor:
    """Distances between matching rows, with broadcasting."""
    if is_transformed():
        return masked_power(rowwise_squares(x, y), 0.5)
    steps = x - y
    # The norm's second derivative at zero is NaN, and the mask keeps that from the points.
    return torch.linalg.vector_norm(
        steps.where(steps.any(-1, keepdim=True), 0) if steps.requires_grad else steps, dim=-1
    )


def masked_power(values: Tensor, power: float) -> Tensor:
    """``values ** power`` for values of at least zero, with gradient zero at zero."""
    if power > 0 and not may_differentiate(values):
        return values.relu().pow(power)
    zero = values <= 0
    return values.masked_fill(zero, 1).pow(power).masked_fill(zero, 0)


def signed_arc(x: Tensor, y: Tensor, period: float) -> Tensor:
    """``x - y``, wound to within half a period of zero."""
    gap = x - y
    return gap.sub((gap.detach() / period).round(), alpha=period)
