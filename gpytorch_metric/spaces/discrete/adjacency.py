"""Read the edges of an undirected graph from the matrices and lists that users have."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_host_memory
from ...inputs import require_rows
from .indexed import host_floats

#: How far, relatively, two entries that should be equal may differ: a few roundings in float32.
SYMMETRY_TOLERANCE = 1e-6


def require_entries(good: np.ndarray, entries: Any, name: str, fault: str) -> None:
    """Refuse a sparse matrix in coordinate form, naming its first entry that is not ``good``."""
    rows = np.ones(entries.shape[0], bool)
    rows[entries.row[~good]] = False

    def describe(index: tuple[int, ...]) -> str:
        first = np.flatnonzero(~good & (entries.row == index[0]))[0]
        return fault.format(column=entries.col[first], value=entries.data[first], row=index[0])

    require_rows(torch.from_numpy(rows), name, describe)


def square_entries(matrix: Any, name: str) -> Any:
    """What a square matrix stores, dense or sparse, as a new SciPy array in coordinate form."""
    from scipy import sparse

    if isinstance(matrix, Tensor) and matrix.layout != torch.strided:
        matrix = matrix.detach().cpu().to_sparse_coo().coalesce()
        matrix = sparse.coo_array((matrix.values().numpy(), tuple(matrix.indices().numpy())), matrix.shape)
    elif not sparse.issparse(matrix):
        matrix = host_floats(matrix, name).numpy()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(
            f"{name} must be a square matrix with a row for each node, but has shape {matrix.shape}. "
            "For a list of edges, use Graph.from_edges."
        )
    require_host_memory(8 * matrix.shape[0], f"A matrix of {matrix.shape[0]:,} rows", "Use from_edges.")
    return sparse.csr_array(matrix, dtype=np.float64, copy=True).tocoo()


def require_symmetric(matrix: Any, name: str, remedy: str) -> None:
    excess = (abs(matrix - matrix.T) - SYMMETRY_TOLERANCE * abs(matrix).maximum(abs(matrix.T))).tocoo()
    fault = "is not symmetric: entry ({row}, {column}) differs from entry ({column}, {row}). "
    require_entries(excess.data <= 0, excess, name, fault + remedy)


def upper_triangle(matrix: Any, name: str) -> tuple[Any, Any]:
    """The edges in a symmetric matrix, dense or sparse, as a SciPy CSR array above the diagonal.

    A second array marks the zeros that are stored on purpose.
    """
    from scipy import sparse

    entries = square_entries(matrix, name)
    zeros = sparse.csr_array((entries.data == 0, entries.coords), entries.shape)
    # A matrix that was put together from dense blocks stores zeros that are no edges, on its diagonal too.
    padded = getattr(matrix, "format", None) in ("bsr", "dia") or zeros.diagonal().any()
    if name == "lengths":
        entries.data[entries.data == np.inf] = 0
    absent = "Use positive values, and 0 where there is no edge."
    require_entries(np.isfinite(entries.data), entries, name, "is not finite in column {column}. " + absent)
    require_entries(entries.data >= 0, entries, name, "is negative in column {column}: {value:g}. " + absent)
    matrix = entries.tocsr()
    require_symmetric(
        matrix, name, "The graph is undirected; give each edge both ways, or use Graph.from_edges."
    )
    upper = sparse.triu(matrix, 1, format="csr")
    upper.eliminate_zeros()
    upper.sort_indices()
    return upper, sparse.triu(zeros * zeros.T, 1, format="csr") > int(padded)


def symmetric_matrix(edges: np.ndarray, values: np.ndarray, size: int) -> Any:
    """The SciPy CSR array with ``values`` on both sides of the diagonal. Repeats add up; zeros are kept."""
    from scipy import sparse

    # SciPy's searches take 32-bit indices.
    ends = np.concatenate((edges, edges[:, ::-1])).T.astype(np.int32)
    return sparse.csr_array((np.tile(values, 2), tuple(ends)), (size, size))


def merged_edges(
    edges: np.ndarray, lengths: np.ndarray, size: int, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair of nodes once, in order and with the lower first; its least length and its total weight."""
    keys, places = np.unique(edges.min(1) * size + edges.max(1), return_inverse=True)
    shortest = np.full(len(keys), np.inf)
    np.minimum.at(shortest, places, lengths)
    return np.stack(np.divmod(keys, size), 1), shortest, np.bincount(places, weights)


def merged_directions(
    edges: np.ndarray, lengths: np.ndarray, size: int, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``merged_edges`` for directed edges. A street's two directions are one, so the larger total counts."""
    rising = edges[:, 0] < edges[:, 1]
    pairs, shortest, upward = merged_edges(edges, lengths, size, np.where(rising, weights, 0))
    downward = merged_edges(edges, lengths, size, np.where(rising, 0, weights))[2]
    return pairs, shortest, np.maximum(upward, downward)
