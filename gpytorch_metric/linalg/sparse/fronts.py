"""Elimination by dense fronts: each supernode gathers its columns and its children's Schur complements."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.linalg import get_lapack_funcs

from ..cholesky import FactorizationError
from .pattern import SparsePattern

# LAPACK factors triangles up to this size. Larger ones are halved.
_LEAF = 24
# LAPACK has no LU without pivoting, and no complex symmetric Cholesky. On rows that fall this fast, it pivots
# only at a pivot that rounding has swamped.
_FALLING = 2.0 ** (-24 * np.arange(_LEAF))
_LOWER = np.tri(_LEAF)

_FAULT = "A sparse precision matrix is singular or indefinite in float64."


def _inverse_factor(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``L^-1`` and the diagonal of ``D``, for a dense ``L D L'`` with ones on the diagonal of ``L``."""
    size = len(matrix)
    if size > _LEAF:
        half, inverse = size // 2, np.zeros_like(matrix)
        block, first, rest = _eliminated(matrix, half)
        inverse[half:, half:], second = _inverse_factor(rest)
        inverse[:half, :half], inverse[half:, :half] = block[:half], inverse[half:, half:] @ block[half:]
        return inverse, np.concatenate((first, second))
    factor, invert = get_lapack_funcs(("getrf", "trtri"), dtype=matrix.dtype)
    scales = _FALLING[:size] / np.sqrt(abs(matrix.diagonal()))
    upper, swaps, failed_at = factor(matrix * scales[:, None])
    if failed_at or swaps.sum() != size * (size - 1) // 2:
        raise FactorizationError(_FAULT)
    pivots = upper.diagonal()
    return invert((upper / pivots[:, None]).T * _LOWER[:size, :size], lower=True)[0], pivots / scales


def _eliminated(front: np.ndarray, width: int, block: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """The block ``[I; -L_later] L_first^-1`` of the first columns, their pivots, and the Schur complement."""
    block = np.empty((len(front), width), front.dtype) if block is None else block
    block[:width], pivots = _inverse_factor(front[:width, :width])
    scaled = front[width:, :width] @ block[:width].T
    lower = scaled / -pivots
    np.matmul(lower, block[:width], out=block[width:])
    complement = lower @ scaled.T
    complement += front[width:, width:]
    return block, pivots, complement


def factored(matrix: sparse.sparray, pattern: SparsePattern) -> tuple[list[np.ndarray], np.ndarray]:
    """The block of each supernode, and all pivots.

    :raises FactorizationError: If the matrix is singular or indefinite.
    """
    entries = sparse.coo_array(matrix)
    kept, spots = pattern.spots(*entries.coords)
    # One allocation goes back to the system when it is freed, which thousands of small ones do not.
    room = np.zeros(pattern.entries, np.result_type(entries.data, float))
    np.add.at(room, spots, entries.data[kept])
    blocks, pivots = [], np.empty(pattern.size, room.dtype)
    waiting: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    with np.errstate(all="ignore"):
        for number, (start, stop, rows, parent) in enumerate(pattern.supernodes):
            width, height = stop - start, len(rows)
            block, room = room[: height * width].reshape(height, width), room[height * width :]
            front = np.zeros((height, height), room.dtype)
            front[:, :width] = block
            for places, complement in waiting.pop(number, ()):
                np.add.at(front.ravel(), (height * places[:, None] + places).ravel(), complement.ravel())
            _, pivots[start:stop], complement = _eliminated(front, width, block)
            waiting.setdefault(parent, []).append((pattern.in_parent[number], complement))
            blocks.append(block)
    if not (np.isfinite(pivots) & (pivots.real + pivots.imag > 0)).all():
        raise FactorizationError(_FAULT)
    return blocks, pivots
