"""Straight lines across a few triangles of a mesh, found by unfolding those triangles into the plane."""

import numpy as np

from ...compute.sizes import spans
from .adjacency import merged_edges

# A line crosses at most this many edges. Errors fall with its square, and a search slows in proportion.
_CROSSINGS = 10
_CORNERS_AT_ONCE = 2**16


def sides(faces: np.ndarray) -> np.ndarray:
    """The ends of every side, ``(3 F, 2)``. Side ``3 f + k`` lies opposite corner ``k`` of face ``f``."""
    return faces[:, [[1, 2], [2, 0], [0, 1]]].reshape(-1, 2)


def twins_of(ends: np.ndarray, size: int) -> np.ndarray:
    """For each side, the same edge in the next face round it, or -1 on the boundary."""
    keys = ends.min(1) * size + ends.max(1)
    order = np.argsort(keys, kind="stable")
    ranks, keys = np.arange(len(keys)), keys[order]
    following = np.where(np.append(keys[1:] == keys[:-1], False), ranks + 1, np.searchsorted(keys, keys))
    twins = np.empty_like(order)
    twins[order] = np.where(following == ranks, -1, order[following])
    return twins


def _apex(vertices: np.ndarray, first: np.ndarray, second: np.ndarray, apex: np.ndarray) -> np.ndarray:
    """Where a triangle's apex lies in the complex plane, with its base from 0 to 1 and the apex below."""
    base, leg = vertices[second] - vertices[first], vertices[apex] - vertices[first]
    return ((base * leg).sum(1) - 1j * np.linalg.norm(np.cross(base, leg), axis=1)) / (base * base).sum(1)


def _turns_left(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a.conj() * b).imag > 0


def straight_lines(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of vertices that see each other along the surface, edges included, and their distances."""
    ends, corners, size = sides(faces), faces.ravel(), len(vertices)
    twins = twins_of(ends, size)
    edge_lengths = np.linalg.norm(vertices[ends[:, 0]] - vertices[ends[:, 1]], axis=1)
    pairs, lengths = [ends], [edge_lengths]
    # Each line is found from both ends, unless more than two faces share an edge.
    found_twice = ((twins < 0) | (twins[twins] == np.arange(len(twins)))).all()
    # An edge of no length has no direction to unfold about.
    twins[edge_lengths == 0] = -1
    for part in spans(0, len(corners), _CORNERS_AT_ONCE):
        side = part.start + np.flatnonzero(twins[part] >= 0)
        source, (first, second) = corners[side], ends[side].T
        # From the origin, the source looks through the side from `a` to `b`, between rays `low` and `high`.
        a = -_apex(vertices, first, second, source).conj() * edge_lengths[side]
        b = a + edge_lengths[side]
        low, high = a, b
        for _ in range(_CROSSINGS):
            open_ = (twins[side] >= 0) & _turns_left(low, high)
            side, source, first, second, a, b, low, high = (
                values[open_] for values in (twins[side], source, first, second, a, b, low, high)
            )
            apex = corners[side]
            c = a + (b - a) * _apex(vertices, first, second, apex)
            after_low, before_high = _turns_left(low, c), _turns_left(c, high)
            seen = after_low & before_high & (source < apex if found_twice else source != apex)
            pairs.append(np.stack((source[seen], apex[seen]), 1))
            lengths.append(abs(c[seen]))
            one, other = (side - side % 3 + (side + step) % 3 for step in (1, 2))
            opposite_second = np.where(corners[one] == second, one, other)
            opposite_first = one + other - opposite_second
            lower = opposite_second, source, first, apex, a, c, low, np.where(before_high, c, high)
            upper = opposite_first, source, apex, second, c, b, np.where(after_low, c, low), high
            side, source, first, second, a, b, low, high = (
                np.concatenate((below[after_low], above[before_high]))
                for below, above in zip(lower, upper, strict=True)
            )
    return merged_edges(np.concatenate(pairs), np.concatenate(lengths), size)[:2]
