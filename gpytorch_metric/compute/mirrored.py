"""The matrix of a symmetric function of pairs of points, from the tiles on and above its diagonal."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from .batches import broadcast
from .recompute import accumulate_gradients, needing_gradients
from .sizes import keep_freed_tiles, require_memory, spans, tile_entries_like
from .transforms import is_transformed

#: Rows, columns, and a function that gives the values there.
Tile = tuple[slice, slice, Callable[[], Tensor]]


class Mirrored(torch.autograd.Function):
    """Assemble tiles and their mirror images, and recompute each tile in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tiles: Sequence[Tile], size: int, *sources: Tensor) -> Any:
        ctx.tiles, ctx.sources = tiles, sources
        whole = None
        for rows, columns, tile in tiles:
            values = tile()
            if whole is None:
                whole = values.new_empty(*values.shape[:-2], size, size)
            whole[..., rows, columns] = values
            if rows != columns:
                whole[..., columns, rows] = values.mT
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def weight(rows: slice, columns: slice) -> Tensor:
            upper = gradient[..., rows, columns]
            return upper if rows == columns else upper + gradient[..., columns, rows].mT

        pieces = ((tile, weight(rows, columns)) for rows, columns, tile in ctx.tiles)
        return None, None, *accumulate_gradients(pieces, ctx.sources)


def mirrored_pairs(
    pairs: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    then: Callable[[Tensor], Tensor] | None = None,
    batch_shape: Sequence[int] = (),
    sources: Sequence[Tensor] = (),
) -> Tensor:
    """``then(pairs(x, x))``, of shape ``(..., N, N)``, for half the work of ``tiled_pairs``.

    :param pairs: Symmetric. It may use ``sources`` only if there is no ``then``.
    :param then: An elementwise function.
    :param batch_shape: The batch shape that the functions add to that of the points.
    :param sources: What else they are differentiable in.
    """

    def whole_tile(first: Tensor, second: Tensor) -> Tensor:
        return pairs(first, second) if then is None else then(pairs(first, second))

    if is_transformed():
        return whole_tile(x, x)
    size, batch = x.shape[-2], broadcast(x.shape[:-2], batch_shape).numel()
    side = max(math.isqrt(tile_entries_like(x) // max(batch, 1)), 1)
    if side >= size:
        return whole_tile(x, x)
    # Where only `then` has a gradient, keeping half a matrix saves calling `pairs` twice.
    keep = bool(then and needing_gradients(sources)) and not x.requires_grad
    require_memory(
        batch * size**2 * (1.5 if keep else 1),
        x,
        f"A matrix of {size:,} x {size:,} pairs of points",
        "Pass fewer points at a time.",
    )
    keep_freed_tiles()
    side = math.ceil(size / math.ceil(size / side))
    # Each block is a source of its own: the gradient of a slice would be as large as all the points.
    blocks = x.split(side, -2)

    def tile(first: Tensor, second: Tensor) -> Callable[[], Tensor]:
        return partial(then, pairs(first, second)) if then and keep else partial(whole_tile, first, second)

    sides = combinations_with_replacement(zip(spans(0, size, side), blocks, strict=True), 2)
    tiles = [(rows, columns, tile(first, second)) for (rows, first), (columns, second) in sides]
    return Mirrored.apply(tiles, size, *needing_gradients((*blocks, *sources)))
