"""Broadcasting over batch dimensions without copying the operand that is shared."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from .sizes import tile_entries
from .transforms import is_traced, is_transformed


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    """The shape that the given ones broadcast to. It raises ``ValueError`` if there is none."""
    found: Sequence[int] = ()
    for shape in shapes:
        if not found:
            found = shape
        elif shape and shape != found:
            # NumPy's takes a tenth of the time of torch's.
            return torch.Size((torch if is_traced() else np).broadcast_shapes(*map(tuple, shapes)))
    return torch.Size(found)


def fits_in(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether ``shape`` broadcasts to ``target``, leading dimensions of size one aside."""
    padded = (1,) * (len(shape) - len(target)) + tuple(target)
    return all(size in (1, room) for size, room in zip(reversed(shape), reversed(padded), strict=False))


def concatenate(parts: Sequence[Tensor], dim: int, event_dims: int) -> Tensor:
    """Concatenate along one of the last ``event_dims`` dimensions, broadcasting those before them."""
    batches = [part.shape[:-event_dims] for part in parts]
    if any(batch != batches[0] for batch in batches):
        batch = broadcast(*batches)
        parts = [part.expand(*batch, *part.shape[-event_dims:]) for part in parts]
    return torch.cat(tuple(parts), dim)


def unexpand(tensor: Tensor, event_dims: int) -> Tensor:
    """Undo ``expand`` on the batch dimensions, and drop leading ones of size one."""
    for dim in range(tensor.dim() - event_dims):
        if tensor.stride(dim) == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    while tensor.dim() > event_dims and tensor.shape[0] == 1:
        tensor = tensor.squeeze(0)
    return tensor


def first_copy(tensor: Tensor, batch_shape: Sequence[int], event_dims: int) -> Tensor:
    """Keep index zero of each batch dimension that ``batch_shape`` lacks."""
    padded = (1,) * tensor.dim() + tuple(batch_shape)
    for back in range(1, tensor.dim() - event_dims + 1):
        if padded[-back] == 1:
            tensor = tensor.narrow(-back - event_dims, 0, 1)
    return unexpand(tensor, event_dims)


def inner(left: Tensor, right: Tensor) -> Tensor:
    """``left.mT @ right``. Unlike ``matmul``, ``einsum`` does not copy an operand to broadcast it."""
    if left.shape[:-2] == right.shape[:-2]:
        return left.mT @ right
    return torch.einsum("...ki,...kj->...ij", left, right)


def along_rows(pairs: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, batch_dims: int) -> Tensor:
    """The diagonal of ``pairs(x, y)`` alone, for a function that has ``batch_dims`` of its own."""
    # Each pair of rows becomes a batch of its own, in front of all the other batch dimensions.
    rank = max(x.dim(), y.dim(), batch_dims + 2)
    x, y = (side[(None,) * (rank - side.dim())].movedim(-2, 0).unsqueeze(-2) for side in (x, y))
    return pairs(x, y)[..., 0, 0].movedim(0, -1)


def column_squares(matrix: Tensor) -> Tensor:
    """``matrix.square().sum(-2)``, without a second matrix of that size."""
    if is_transformed():
        return matrix.square().sum(-2)
    if matrix.stride(-2) == 1 or matrix.numel() == 0:
        return (
            matrix.square().sum(-2)
            if matrix.requires_grad
            else torch.linalg.vector_norm(matrix, dim=-2).square()
        )
    rows = max(tile_entries(matrix.device) // matrix[..., 0, :].numel(), 32)
    return reduce(torch.add, (block.square().sum(-2) for block in matrix.split(rows, -2)))


def _batches_behind_rows(matrix: Tensor, batch_shape: torch.Size) -> tuple[Tensor, list[int]]:
    """Move the batch dimensions that ``batch_shape`` lacks between the rows and the columns."""
    full = broadcast(matrix.shape[:-2], batch_shape)
    padded = (1,) * (len(full) - len(batch_shape)) + tuple(batch_shape)
    extra = [dim for dim, size in enumerate(padded) if size == 1]
    return matrix.expand(*full, -1, -1).movedim(extra, list(range(-1 - len(extra), -1))), extra


def fold_into_columns(matrix: Tensor, batch_shape: torch.Size) -> Tensor:
    """Bring ``matrix`` to ``batch_shape``, taking its other batches as further columns."""
    if matrix.shape[:-2] == batch_shape:
        return matrix
    moved, extra = _batches_behind_rows(matrix, batch_shape)
    return moved.reshape(*batch_shape, matrix.shape[-2], math.prod(moved.shape[-1 - len(extra) :]))


def as_columns(operation: Callable[[Tensor], Tensor], matrix: Tensor, batch_shape: torch.Size) -> Tensor:
    """Apply a column-wise operation of the given batch shape to a matrix of any batch shape."""
    result = operation(fold_into_columns(matrix, batch_shape))
    if matrix.shape[:-2] == batch_shape:
        return result
    moved, extra = _batches_behind_rows(matrix, batch_shape)
    return result.reshape(moved.shape).movedim(list(range(-1 - len(extra), -1)), extra)
