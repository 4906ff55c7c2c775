"""A symmetric matrix that is known only through its blocks, and is never stored whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..compute.recompute import accumulate_gradients
from ..compute.sizes import spans, tile_entries


class SymmetricMatrix(Protocol):
    """What factorisation and differentiation need of a matrix."""

    size: int
    batch_shape: torch.Size
    #: Any tensor of the matrix's dtype and device.
    like: Tensor
    #: Whether blocks are cut from a whole matrix, so that each one's gradient is as large as that matrix.
    stored: bool

    @property
    def sources(self) -> Sequence[Tensor]:
        """The tensors that the blocks are computed from; none is computed from another."""

    def block(self, rows: slice, columns: slice) -> Tensor:
        """A block that lies off the diagonal."""

    def corner(self, rows: slice) -> Tensor:
        """A square block on the diagonal."""

    def last_rows(self, start: int) -> Tensor | None:
        """The rows from ``start`` on in a new tensor, if one call gives them faster than blocks do."""


class WholeMatrix:
    """A ``SymmetricMatrix`` that is at hand, with its graph."""

    stored = True

    def __init__(self, values: Tensor) -> None:
        self.like, self.size, self.batch_shape = values, values.shape[-1], values.shape[:-2]
        self.sources: Sequence[Tensor] = (values,)

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self.like[..., rows, columns]

    def corner(self, rows: slice) -> Tensor:
        return self.like if rows == slice(0, self.size) else self.block(rows, rows)

    def last_rows(self, start: int) -> None:
        return None


def tiles_above(matrix: SymmetricMatrix, columns: slice) -> list[slice]:
    """The rows above the diagonal block at ``columns``, cut into tiles."""
    width = matrix.batch_shape.numel() * (columns.stop - columns.start)
    return list(spans(0, columns.start, tile_entries(matrix.like.device) // max(width, 1)))


def _mirrored(matrix: SymmetricMatrix, weights: Sequence[tuple[slice, Tensor]]) -> Tensor:
    if len(weights) == 1:
        return weights[0][1]
    whole = matrix.like.new_empty(*matrix.batch_shape, matrix.size, matrix.size)
    for columns, weight in weights:
        whole[..., : columns.stop, columns] = weight
        whole[..., columns, : columns.start] = weight[..., : columns.start, :].mT
    return whole


def backpropagate(
    matrix: SymmetricMatrix, weights: Iterable[tuple[slice, Tensor]], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradient of ``(matrix * W).sum() / 2`` in ``sources``, for a symmetric ``W``.

    :param weights: The upper triangle of ``W``, as pairs of ``columns`` and ``W[:columns.stop, columns]``.
    """

    if matrix.stored:
        whole = _mirrored(matrix, list(weights))
        if isinstance(matrix, WholeMatrix):
            return [whole / 2]
        weights = [(slice(0, matrix.size), whole)]

    def pieces() -> Iterator[tuple[Callable[[], Tensor], Tensor]]:
        for columns, weight in weights:
            # A vectorised backward pass has no rule for a slice that takes all rows.
            corner = weight.narrow(-2, columns.start, columns.stop - columns.start)
            yield partial(matrix.corner, columns), corner / 2
            for rows in tiles_above(matrix, columns):
                yield partial(matrix.block, rows, columns), weight[..., rows, :]

    return accumulate_gradients(pieces(), sources)
