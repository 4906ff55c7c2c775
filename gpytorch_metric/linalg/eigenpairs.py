"""The lowest eigenpairs of a sparse Laplacian, and an estimate of the eigenvalues above them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..compute.progress import progress_bar

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from tqdm.auto import tqdm

#: Up to this size a dense solver, which finds everything, is the faster one.
DENSE_LIMIT = 4000
# Lanczos costs the square of the number of eigenpairs, so they are found in slices of the spectrum.
_SLICE = 120
# Eigenvalues closer than this, relatively, belong to one eigenspace, which is kept or dropped whole.
_SAME_EIGENVALUE = 1e-6
# A sparse factor holds a dense block as wide as the graph, and there is one factor for each slice.
_WIDEST = 5000
# From this size on, even the first eigenvectors take seconds.
_SLOW_SIZE = 3000
# Fits often end at `max_dropped_variance`, so other probes would put saved models past that limit.
_PROBES, _LANCZOS_STEPS = 3, 100
# An eigenvalue below this share of the largest entry is a rounded zero.
_ZERO = 1e-13


def _gaps(values: np.ndarray) -> np.ndarray:
    """The numbers of leading eigenvalues that split no eigenspace."""
    return 1 + np.flatnonzero(np.diff(values) > _SAME_EIGENVALUE * values[1:])


def require_semidefinite(holds: bool) -> None:
    if not holds:
        raise ValueError(
            "The operator has a negative eigenvalue. It must be semidefinite, as D - A is: check its sign."
        )


def _dense(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    return np.linalg.eigh(matrix.toarray())


def breadth(matrix: csr_array) -> int:
    """About how wide a dense block the factor of a connected graph holds.

    That is the most nodes at one number of hops from the first, or the number of cycles if there are fewer.
    """
    from scipy.sparse.csgraph import shortest_path

    hops = shortest_path(abs(matrix), unweighted=True, indices=0)
    return int(min(np.bincount(hops.astype(int)).max(), (matrix.nnz - 3 * matrix.shape[0]) // 2))


def _nearest(
    matrix: csr_array, shift: float, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The ``count`` eigenpairs nearest to ``shift`` or more, with every copy of all but the farthest.

    Lanczos sees only one vector of an eigenspace, but for rounding. So it runs again outside the vectors
    that it has found, until it finds nothing nearer than the farthest of the first run.
    """
    from scipy import sparse
    from scipy.sparse.linalg import LinearOperator, eigsh, splu

    size = matrix.shape[0]
    factor = splu(sparse.csc_array(matrix - shift * sparse.eye_array(size)))
    values, vectors, radius = np.zeros(0), np.zeros((size, 0)), np.inf

    def outside(vector: np.ndarray) -> np.ndarray:
        return vector - vectors @ (vector @ vectors)

    inverse = LinearOperator(matrix.shape, lambda vector: outside(factor.solve(outside(vector))), dtype=float)
    while count := min(count, (size - len(values)) // 2):
        start = outside(rng.standard_normal(size))
        found, modes = eigsh(matrix, count, sigma=shift, OPinv=inverse, v0=start, tol=1e-12)
        missed = abs(found - shift) < radius
        count = 2 * missed.sum() if len(values) else 1
        values, vectors = np.append(values, found[missed]), np.column_stack((vectors, modes[:, missed]))
        radius = abs(values - shift).max() * (1 - _SAME_EIGENVALUE)
    order = np.argsort(values)
    return values[order], vectors[:, order]


def _sliced(matrix: csr_array, count: int, bar: tqdm) -> tuple[np.ndarray, np.ndarray]:
    """The lowest eigenpairs of a connected graph, past the first ``count`` if an eigenspace ends there."""
    if breadth(matrix) > _WIDEST:
        raise ValueError(
            "This graph is too widely connected for a sparse eigensolver. Leave out eigenpairs=: the kernel "
            "then needs no eigenvectors."
        )
    size, rng = matrix.shape[0], np.random.default_rng(0)
    values, vectors = [], []
    known, width, batch, found = -np.inf, 0.0, min(_SLICE, count + 8), 0
    while found <= count:
        if 3 * batch > size:
            return _dense(matrix)
        shift = known + 0.43 * width if found else -1e-9 * np.median(matrix.diagonal())
        near, modes = _nearest(matrix, shift, batch, rng)
        radius = abs(near - shift).max()
        # The slice holds every eigenvalue within its radius; an eigenspace on the rim may be incomplete.
        rim = shift + radius * (1 - _SAME_EIGENVALUE)
        new = (near > known) & (near < rim)
        if found and shift - radius >= known:
            width = min(2 * radius, width / 2)
        elif not new.any():
            if found + batch > count + 1:
                # The next eigenspace is too large to keep.
                break
            batch *= 2
        else:
            values.append(near[new])
            vectors.append(modes[:, new])
            found += new.sum()
            bar.update(new.sum())
            known, width = (near[new][-1] + rim) / 2, 2 * radius if found > new.sum() else radius
    return np.concatenate(values), np.concatenate(vectors, 1)


def _is_dense(size: int, count: int) -> bool:
    return size <= max(min(DENSE_LIMIT, 20 * count), 3 * count)


def peak_entries(size: int, count: int) -> int:
    """The measured peak of :func:`lowest_eigenpairs` and of a first use of its vectors, in numbers."""
    return size * (5 * size + 2 * count if _is_dense(size, count) else 7 * count)


def lowest_eigenpairs(laplacian: csr_array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest ``count`` eigenvalues, less any that would split an eigenspace, and orthonormal vectors.

    An eigenvalue that is zero but for rounding is exactly zero, and each vector lies within one component.
    """
    from scipy.sparse.csgraph import connected_components

    labels = connected_components(laplacian != 0, directed=False)[1]
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    parts = []
    with progress_bar("Finding eigenvectors", count, at_once=max(map(len, members)) > _SLOW_SIZE) as bar:
        for nodes in members:
            block = laplacian[nodes][:, nodes]
            block.eliminate_zeros()
            of_block, modes = _dense(block) if _is_dense(len(nodes), count) else _sliced(block, count, bar)
            scale = abs(block).max()
            require_semidefinite(of_block[0] >= -1e-6 * scale)
            parts.append(
                (np.where(of_block > _ZERO * scale, of_block, 0)[: count + 1], modes[:, : count + 1])
            )
    values = np.concatenate([of_block for of_block, _ in parts])
    order = np.argsort(values, kind="stable")[: count + 1]
    if len(order) > count:
        gaps = _gaps(values[order])
        order = order[: gaps[-1] if len(gaps) else count]
    places = np.full(len(values), -1)
    places[order] = np.arange(len(order))
    vectors, start = np.zeros((len(labels), len(order))), 0
    for nodes, (of_block, modes) in zip(members, parts, strict=True):
        columns = places[start : start + len(of_block)]
        vectors[np.ix_(nodes, columns[columns >= 0])] = modes[:, columns >= 0]
        start += len(of_block)
    return values[order], vectors


def remaining_eigenvalues(laplacian: csr_array, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and counts that stand for the eigenvalues outside ``vectors``: stochastic Lanczos quadrature."""
    from scipy.linalg import eigh_tridiagonal

    size, missing = len(vectors), len(vectors) - vectors.shape[1]
    if not missing:
        return np.zeros(0), np.zeros(0)

    def outside(block: np.ndarray) -> np.ndarray:
        return block - (block @ vectors) @ vectors.T

    current = outside(np.random.default_rng(0).choice((-1.0, 1.0), (_PROBES, size)))
    current /= np.linalg.norm(current, axis=1, keepdims=True)
    previous, length, diagonal, beside = np.zeros_like(current), np.zeros((_PROBES, 1)), [], []
    for _ in range(min(_LANCZOS_STEPS, missing)):
        step = (laplacian @ current.T).T - length * previous
        diagonal.append((step * current).sum(1, keepdims=True))
        step = outside(step - diagonal[-1] * current)
        length = np.linalg.norm(step, axis=1, keepdims=True)
        if (length <= 1e-10 * diagonal[0]).any():
            break
        beside.append(length)
        previous, current = current, step / length
    rules = [
        eigh_tridiagonal(
            np.array(diagonal)[:, probe, 0], np.array([b[probe, 0] for b in beside[: len(diagonal) - 1]])
        )
        for probe in range(_PROBES)
    ]
    nodes = np.concatenate([places for places, _ in rules]).clip(0)
    return nodes, np.concatenate([modes[0] ** 2 for _, modes in rules]) * missing / _PROBES
