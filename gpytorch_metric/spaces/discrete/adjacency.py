"""Read the edges of an undirected graph from the matrices and lists that users have."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def upper_triangle(matrix: Any, name: str) -> Any:
    """The edges in a symmetric matrix, dense or sparse, as a SciPy CSR array above the diagonal."""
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
    entries = sparse.csr_array(matrix, dtype=np.float64, copy=True).tocoo()
    if name == "lengths":
        entries.data[entries.data == np.inf] = 0
    absent = "Use positive values, and 0 where there is no edge."
    require_entries(np.isfinite(entries.data), entries, name, "is not finite in column {column}. " + absent)
    require_entries(entries.data >= 0, entries, name, "is negative in column {column}: {value:g}. " + absent)
    matrix = entries.tocsr()
    excess = (abs(matrix - matrix.T) - SYMMETRY_TOLERANCE * matrix.maximum(matrix.T)).tocoo()
    require_entries(
        excess.data <= 0,
        excess,
        name,
        "is not symmetric: entry ({row}, {column}) differs from entry ({column}, {row}). The graph is "
        "undirected; give each edge both ways, or use Graph.from_edges.",
    )
    upper = sparse.triu(matrix, 1, format="csr")
    upper.eliminate_zeros()
    upper.sort_indices()
    return upper


def symmetric_matrix(edges: np.ndarray, values: np.ndarray, size: int) -> Any:
    """The SciPy CSR array with each of ``values`` on both sides of the diagonal. Repeats add up."""
    from scipy import sparse

    # SciPy's searches take 32-bit indices.
    upper = sparse.csr_array((values, tuple(edges.T.astype(np.int32))), (size, size))
    return upper + upper.T


def shortest_edges(edges: np.ndarray, lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of nodes once, in order and with the lower node first, and its smallest length."""
    keys, places = np.unique(edges.min(1) * size + edges.max(1), return_inverse=True)
    shortest = np.full(len(keys), np.inf)
    np.minimum.at(shortest, places, lengths)
    return np.stack(np.divmod(keys, size), 1), shortest
