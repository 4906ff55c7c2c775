"""Join the copies of a vertex that STL files and texture seams make, and drop faces that add nothing."""

from typing import NamedTuple

import numpy as np

from .adjacency import symmetric_matrix
from .unfolding import sides, twins_of

# On open edges, vertices within this share of the median edge are one: the two ends of a seam round apart.
_SEAM_GAP = 1e-5


class Welded(NamedTuple):
    """A mesh's surface, in the user's vertex numbers."""

    #: For each vertex, the first one at its place.
    same: np.ndarray
    #: Each triangle once, of such first vertices.
    faces: np.ndarray
    #: The user's number of each of those faces.
    rows: np.ndarray


def _first_equal(rows: np.ndarray) -> np.ndarray:
    """For each row, the first that equals it."""
    order = np.lexsort(rows.T)
    fresh = np.append(True, (rows[order[1:]] != rows[order[:-1]]).any(1))
    first = np.empty_like(order)
    first[order] = order[fresh][fresh.cumsum() - 1]
    return first


def _with_vertices(same: np.ndarray, faces: np.ndarray) -> Welded:
    corners = np.sort(same[faces], 1)
    rows = np.flatnonzero(np.diff(corners).all(1) & (_first_equal(corners) == np.arange(len(faces))))
    return Welded(same, same[faces[rows]], rows)


def welded(vertices: np.ndarray, faces: np.ndarray, join: bool) -> Welded:
    """The distinct faces, after vertices at one place are joined if ``join`` is set."""
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    surface = _with_vertices(_first_equal(vertices) if join else np.arange(len(vertices)), faces)
    if not (join and len(surface.faces)):
        return surface
    ends = sides(surface.faces)
    rim = np.unique(ends[twins_of(ends, len(vertices)) < 0])
    gap = _SEAM_GAP * np.median(np.linalg.norm(vertices[ends[:, 0]] - vertices[ends[:, 1]], axis=1))
    pairs = rim[KDTree(vertices[rim]).query_pairs(gap, output_type="ndarray")]
    if not len(pairs):
        return surface
    places = connected_components(symmetric_matrix(pairs, np.ones(len(pairs)), len(vertices)))[1]
    return _with_vertices(_first_equal(places[:, None])[surface.same], faces)
