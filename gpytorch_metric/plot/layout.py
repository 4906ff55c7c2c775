"""Places in the plane for the nodes of a graph, whose distances resemble the shortest paths."""

import numpy as np
import torch
from scipy.spatial.distance import cdist

from ..diagnostics import cover
from ..spaces import Graph
from .canvas import array

_LANDMARKS = 50
# A step of relaxing takes all pairs of nodes.
_MOST_RELAXED, _STEPS = 1000, 100


def _in_unit_square(places: np.ndarray) -> np.ndarray:
    return (places - places.min(0)) / (np.ptp(places, axis=0).max() or 1)


def _scaled(space: Graph, nodes: torch.Tensor) -> np.ndarray:
    """Classical scaling of the shortest paths to a few landmarks, with coincident nodes moved apart."""
    landmarks = cover(space, nodes, _LANDMARKS).indices
    squares = array(space.pairwise(nodes[landmarks], nodes)).T ** 2
    squares -= squares.mean(0)
    vectors, sizes, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    places = _in_unit_square(vectors[:, :2] * np.sqrt(sizes[:2]))
    _, spots, counts = np.unique(places.round(6), axis=0, return_inverse=True, return_counts=True)
    shifts = np.random.default_rng(0).normal(size=places.shape) / (3 * len(nodes) ** 0.5)
    return places + shifts * (counts[spots.ravel(), None] > 1)


def _relaxed(places: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Stress majorisation. Scaling keeps only the long distances, and piles up the branches of a tree."""
    distances = np.maximum(distances / distances.max(), 1e-3)
    weights = distances**-2 * (1 - np.eye(len(places)))
    # The constant makes the Laplacian regular, and only centres the result.
    inverse, pull = np.linalg.inv(np.diag(weights.sum(1)) - weights + 1), weights * distances
    for _ in range(_STEPS):
        ratios = pull / np.maximum(cdist(places, places), 1e-9)
        before, places = places, inverse @ (ratios.sum(1, keepdims=True) * places - ratios @ places)
        if np.abs(places - before).max() < 1e-4:
            break
    return places


def _component_layout(space: Graph, nodes: torch.Tensor) -> np.ndarray:
    """Positions within the unit square."""
    if len(nodes) < 3:
        return np.linspace((0, 0.5), (1, 0.5), len(nodes))
    places = _scaled(space, nodes)
    if len(nodes) <= _MOST_RELAXED:
        places = _relaxed(places, array(space.pairwise(nodes, nodes)))
    return _in_unit_square(places)


def layout(space: Graph) -> np.ndarray:
    """Positions of the nodes, with the components in rows, the largest first."""
    groups = np.split(np.argsort(space.components), np.cumsum(np.bincount(space.components))[:-1])
    places, points, row_width = np.empty((space.size, 2)), space.all_points(), 1.4 * space.size**0.5
    left = top = bottom = 0.0
    for nodes in sorted(groups, key=len, reverse=True):
        side = len(nodes) ** 0.5
        if left + side > row_width:
            left, top = 0.0, bottom - 1
        places[nodes] = _component_layout(space, points[nodes]) * side + (left, top - side)
        left, bottom = left + side + 1, min(bottom, top - side)
    return places
