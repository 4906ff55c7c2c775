"""Batches of small matrices, ``(lanes, rows, columns)``: a lane for each stretch of a long series.

All lanes take their steps together, so Python loops only over the steps of one stretch. A scan carries
values from each stretch to the next.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Matrices up to this size are stored with the lanes innermost, and multiplied entry by entry.
_TINY = 6


def arranged(matrices: Tensor, size: int) -> Tensor:
    """A copy in the order in memory that suits a state of this ``size``."""
    if size > _TINY or len(matrices) == 1:
        return matrices.clone(memory_format=torch.contiguous_format)
    return matrices.permute(2, 1, 0).clone(memory_format=torch.contiguous_format).permute(2, 1, 0)


def _is_entrywise(left: Tensor) -> bool:
    return left.shape[2] == 1 or (left.stride(0) == 1 and len(left) > 1 and left.shape[2] <= _TINY)


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``."""
    if not _is_entrywise(left):
        return left @ right
    result = left[:, :, :1] * right[:, :1]
    for inner in range(1, left.shape[2]):
        result.addcmul_(left.narrow(2, inner, 1), right.narrow(1, inner, 1))
    return result


def add_product(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``target += left @ right``."""
    if not _is_entrywise(left):
        return target.baddbmm_(left, right)
    for inner in range(left.shape[2]):
        target.addcmul_(left.narrow(2, inner, 1), right.narrow(1, inner, 1))
    return target


def cholesky(matrices: Tensor) -> Tensor:
    """The lower factors. One that fails has NaN on its diagonal."""
    if matrices.shape[1] == 1:
        return matrices.sqrt()
    lower, failed_at = torch.linalg.cholesky_ex(matrices)
    lower.diagonal(dim1=1, dim2=2).masked_fill_(failed_at.unsqueeze(-1) > 0, torch.nan)
    return lower


def divided(triangle: Tensor, columns: Tensor, upper: bool = False) -> Tensor:
    """``triangle^-1 columns``."""
    if triangle.shape[1] == 1:
        return columns / triangle
    return torch.linalg.solve_triangular(triangle, columns, upper=upper)


def scan(
    maps: Sequence[Tensor],
    first: Tensor,
    compose: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    apply: Callable[[Sequence[Tensor], Tensor], Tensor],
) -> Tensor:
    """The value that enters each lane, where a lane's map takes its own value to the next one's.

    :param maps: The parts of the maps, each with a leading dimension of lanes.
    :param first: What enters the first lane, with a leading dimension of one.
    :param compose: From an earlier and a later map, the one that does both.
    """
    count = len(maps[0])
    if count == 1:
        return first
    earlier = [part[: count - 1 : 2] for part in maps]
    pairs = compose(earlier, [part[1::2] for part in maps])
    if count % 2:
        pairs = [torch.cat((pair, part[-1:])) for pair, part in zip(pairs, maps, strict=True)]
    values = first.new_empty(count, *first.shape[1:])
    values[::2] = scan(pairs, first, compose, apply)
    values[1::2] = apply(earlier, values[: count - 1 : 2])
    return values


def linear_scan(factors: Tensor, offsets: Tensor, first: Tensor, two_sided: bool = False) -> Tensor:
    """``scan`` of the maps ``F x + offset``, or of ``F x F' + offset`` if they are ``two_sided``."""

    def apply(lane: Sequence[Tensor], value: Tensor) -> Tensor:
        return torch.baddbmm(lane[1], lane[0], value @ lane[0].mT if two_sided else value)

    def compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        return later[0] @ earlier[0], apply(later, earlier[1])

    return scan((factors, offsets), first, compose, apply)


def covariance_scan(transitions: Tensor, added: Tensor, information: Tensor, first: Tensor) -> Tensor:
    """``scan`` of the maps ``A (P^-1 + information)^-1 A' + added``, which a filter applies to ``P``.

    See Saerkkae and Garcia-Fernandez (2021), Temporal parallelization of Bayesian smoothers.
    """

    def apply(lane: Sequence[Tensor], value: Tensor) -> Tensor:
        return torch.baddbmm(lane[1], lane[0] @ _unlearned(value, lane[2]), value @ lane[0].mT)

    def compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        kept = _unlearned(earlier[1], later[2])
        onward = later[0] @ kept
        return (
            onward @ earlier[0],
            torch.baddbmm(later[1], onward, earlier[1] @ later[0].mT),
            torch.baddbmm(earlier[2], earlier[0].mT, later[2] @ kept @ earlier[0]),
        )

    return scan((transitions, added, information), first, compose, apply)


def _unlearned(covariance: Tensor, information: Tensor) -> Tensor:
    """``(I + covariance information)^-1``: what is left of an error after this information."""
    matrix = covariance @ information
    matrix.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.inv_ex(matrix).inverse
