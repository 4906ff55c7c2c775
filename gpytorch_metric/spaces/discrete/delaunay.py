"""The intrinsic Delaunay Laplacian of any triangle mesh (Sharp and Crane, 2020).

Each face gets a front and a back, which are glued into a closed surface even where one face or three meet
at an edge. Its edges are flipped until no cotangent weight is negative; that changes the triangles but not
the surface. Half-edge ``3 f + k`` runs from corner ``k`` of face ``f`` to the next.
"""

from typing import Any

import numpy as np

from .unfolding import sides, twins_of

# All edges grow by what keeps each triangle this share of the mean edge away from being flat.
_MOLLIFICATION = 1e-5
# An edge is flipped if its two cotangents add up to less than minus this.
_SLACK = 2e-6


def _turned(halves: np.ndarray, steps: int) -> np.ndarray:
    return halves - halves % 3 + (halves + steps) % 3


def _double_areas(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Twice the area of triangles with these sides, by Heron's formula."""
    return np.sqrt((a + b + c) * (b + c - a) * (a + c - b) * (a + b - c)) / 2


def _cotangents(lengths: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Of the angle opposite each half-edge."""
    a, b, c = (lengths[_turned(halves, steps)] for steps in range(3))
    return (b * b + c * c - a * a) / (2 * _double_areas(a, b, c))


def _two_sided(faces: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The vertex that each half-edge of the closed surface starts at, and the half-edge it is glued to."""
    ends = sides(faces)
    # Side `k` lies opposite corner `k`. The back of a face has its corners in the order 0, 2, 1.
    front = _turned(np.arange(faces.size), 1)
    back = faces.size + (np.arange(faces.size).reshape(-1, 3)[:, [1, 0, 2]]).ravel()
    rising, falling = np.where(ends[:, 0] < ends[:, 1], (front, back), (back, front))
    following = twins_of(ends, size)
    falling = np.where(following < 0, falling, falling[following])
    twins = np.empty(2 * faces.size, np.int64)
    twins[rising], twins[falling] = falling, rising
    return np.concatenate((faces.ravel(), faces[:, [0, 2, 1]].ravel())), twins


def _flip_to_delaunay(starts: np.ndarray, twins: np.ndarray, lengths: np.ndarray) -> None:
    """Flip in place, in each round as many edges as share no face."""
    rng, moved = np.random.default_rng(0), np.arange(len(starts))
    suspects, claims = np.flatnonzero(moved < twins), np.empty(len(starts) // 3, np.int64)
    while True:
        weights = _cotangents(lengths, suspects) + _cotangents(lengths, twins[suspects])
        bad = rng.permutation(suspects[(weights < -_SLACK) & (suspects // 3 != twins[suspects] // 3)])
        if not len(bad):
            return
        faces = np.stack((bad, twins[bad]), 1) // 3
        claims[faces.ravel()] = bad.repeat(2)
        chosen = (claims[faces] == bad[:, None]).all(1)
        here, there = (
            [_turned(first, steps) for steps in range(3)] for first in (bad[chosen], twins[bad[chosen]])
        )
        # Lay the two triangles out above and below their common edge.
        base = lengths[here[0]]
        along = (
            lengths[here[2]] ** 2 - lengths[here[1]] ** 2 - lengths[there[1]] ** 2 + lengths[there[2]] ** 2
        ) / 2
        across = _double_areas(*lengths[here]) + _double_areas(*lengths[there])
        lengths[here[0]] = lengths[there[0]] = np.hypot(along, across) / base
        starts[here[0]], starts[there[0]] = starts[there[2]], starts[here[2]]
        old = np.concatenate((here[2], there[1], there[2], here[1]))
        new = np.concatenate((here[1], here[2], there[1], there[2]))
        starts[new], lengths[new], moved[old] = starts[old], lengths[old], new
        partners = moved[twins[old]]
        twins[new], twins[partners] = partners, new
        suspects = np.concatenate((new, moved[bad[~chosen]]))
        suspects, moved[old] = np.unique(np.minimum(suspects, twins[suspects])), old


def delaunay_laplacian(vertices: np.ndarray, faces: np.ndarray) -> tuple[Any, np.ndarray]:
    """The stiffness matrix in SciPy's CSR form, and a third of the area round each vertex."""
    from scipy import sparse

    size = len(vertices)
    starts, twins = _two_sided(faces, size)
    lengths = np.linalg.norm(vertices[starts] - vertices[starts[twins]], axis=1)
    triples = lengths.reshape(-1, 3)
    edges = np.unique(np.minimum(starts, starts[twins]) * size + np.maximum(starts, starts[twins]), True)[1]
    lengths += max((2 * triples.max(1) - triples.sum(1)).max() + _MOLLIFICATION * lengths[edges].mean(), 0)
    _flip_to_delaunay(starts, twins, lengths)
    halves = np.flatnonzero(starts < starts[twins])
    weights = (_cotangents(lengths, halves) + _cotangents(lengths, twins[halves])) / 4
    upper = sparse.csr_array((weights, (starts[halves], starts[twins[halves]])), (size, size))
    weights = upper + upper.T
    masses = np.bincount(starts, _double_areas(*triples.T).repeat(3) / 12, size)
    return sparse.csr_array(sparse.diags_array(weights.sum(1)) - weights), masses
