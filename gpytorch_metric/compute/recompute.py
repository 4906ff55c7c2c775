"""Evaluate in pieces and recompute each piece in the backward pass, so that memory stays bounded.

``torch.utils.checkpoint`` does the same for one piece, but keeps a graph for every piece and
imports the compiler stack on first use.

Functions given to this module close over their ``sources``. No source may be computed from another,
or its gradient would be counted twice; a fresh view or copy of each tensor makes sure of that.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .batches import broadcast
from .sizes import keep_freed_tiles, require_memory, spans, tile_entries_like
from .transforms import is_traced, is_transformed


def accumulate_gradients(
    pieces: Iterable[tuple[Callable[[], Tensor], Tensor]], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    """Sum the gradients of ``(piece() * weight).sum()`` in ``sources``, holding one graph at a time."""
    totals: list[Tensor | None] = [None] * len(sources)
    differentiable = torch.is_grad_enabled()
    for piece, weight in pieces:
        with torch.enable_grad():
            value = piece()
        if not value.requires_grad:
            continue
        gradients = torch.autograd.grad(
            value,
            sources,
            weight.sum_to_size(value.shape),
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
        for index, (total, gradient) in enumerate(zip(totals, gradients, strict=True)):
            if gradient is not None:
                totals[index] = gradient if total is None else total + gradient
    return totals


def needing_gradients(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that autograd would track in the current mode. Under a transform, any of them may be."""
    if is_transformed():
        return list(tensors)
    return [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []


def hidden_sources(sample: Tensor, known: Iterable[Tensor]) -> list[Tensor]:
    """The trainable leaves that ``sample`` depends on other than through ``known``."""
    known = list(known)
    seen: set[Any] = {tensor.grad_fn for tensor in known} | {None}
    pending, leaves = [sample.grad_fn], []
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable") and all(node.variable is not tensor for tensor in known):
                leaves.append(node.variable)
    return leaves


def _assemble(piece: Callable[[slice], Tensor], parts: Sequence[slice], dim: int) -> Tensor:
    first = piece(parts[0])
    if len(parts) == 1:
        return first
    keep_freed_tiles()
    shape = list(first.shape)
    shape[dim] = parts[-1].stop
    whole = first.new_empty(shape)
    for part in parts:
        whole.narrow(dim, part.start, part.stop - part.start).copy_(piece(part) if part.start else first)
    return whole


class Recomputed(torch.autograd.Function):
    """Concatenate ``piece(part)`` over ``parts``, keeping nothing for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, piece: Callable[[slice], Tensor], parts: Sequence[slice], dim: int, *sources: Tensor
    ) -> Tensor:
        ctx.piece, ctx.parts, ctx.dim, ctx.sources = piece, parts, dim, sources
        ctx.set_materialize_grads(False)
        return _assemble(piece, parts, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (3 + len(ctx.sources))
        pieces = (
            (lambda part=part: ctx.piece(part), gradient.narrow(ctx.dim, part.start, part.stop - part.start))
            for part in ctx.parts
        )
        return None, None, None, *accumulate_gradients(pieces, ctx.sources)


def in_pieces(
    piece: Callable[[slice], Tensor], length: int, step: int, dim: int, sources: Iterable[Tensor]
) -> Tensor:
    """Concatenate ``piece`` along ``dim`` over slices of ``0:length``, differentiably in ``sources``."""
    if is_traced():
        return piece(slice(0, length))
    parts = list(spans(0, length, step)) or [slice(0, 0)]
    if is_transformed():
        return torch.cat([piece(part) for part in parts], dim)
    tracked = needing_gradients(sources)
    return Recomputed.apply(piece, parts, dim, *tracked) if tracked else _assemble(piece, parts, dim)


def tiled_pairs(
    pairs: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    batch_shape: Sequence[int] = (),
    depth: int = 1,
    sources: Sequence[Tensor] | None = None,
) -> Tensor:
    """Evaluate ``pairs(x, y)``, of shape ``(..., N, M)``, in tiles of rows.

    :param batch_shape: The batch shape that ``pairs`` adds to those of the points.
    :param depth: How many numbers ``pairs`` holds at once for each pair of points.
    :param sources: What else ``pairs`` is differentiable in; by default, a trial call finds out.
    """
    if is_traced():
        return pairs(x, y)
    row_entries = broadcast(x.shape[:-2], y.shape[:-2], batch_shape).numel() * y.shape[-2]
    step = max(tile_entries_like(x) // max(row_entries * depth, 1), 1)
    if step >= x.shape[-2]:
        return pairs(x, y)
    require_memory(
        row_entries * x.shape[-2],
        x,
        f"A matrix of {x.shape[-2]:,} x {y.shape[-2]:,} pairs of points",
        "Pass fewer points at a time.",
    )
    x, y = x.view_as(x), y.view_as(y)
    if sources is None:
        sources = hidden_sources(pairs(x[..., :1, :], y[..., :1, :]), (x, y))
    return in_pieces(lambda rows: pairs(x[..., rows, :], y), x.shape[-2], step, -2, (x, y, *sources))
