"""A posterior, or any values, on the nodes of a graph and the vertices of a mesh."""

from typing import Any

import numpy as np
import torch
from matplotlib.collections import LineCollection

from ..diagnostics import cover
from ..inputs import require_finite
from ..spaces import Graph, Mesh
from ..spaces.discrete.indexed import require_indices
from .canvas import array, axes, colour_bar, mark_samples, surface
from .sources import sample_points, values_at

_LANDMARKS = 50


def _all_points(size: int) -> torch.Tensor:
    return torch.arange(size, dtype=torch.float64, device="cpu").unsqueeze(-1)


def _positions(positions: Any, size: int, widths: tuple[int, ...]) -> np.ndarray:
    places = array(positions, "positions")
    if places.shape not in [(size, width) for width in widths]:
        shapes = " or ".join(f"({size}, {width})" for width in widths)
        raise ValueError(f"positions must have shape {shapes}, not {places.shape}.")
    require_finite(torch.from_numpy(places), "positions", row_dims=1)
    return places


def _sampled_rows(source: Any, samples: Any, size: int) -> np.ndarray:
    rows = sample_points(source, samples, 1)
    require_indices(torch.from_numpy(rows), size, "samples", "an index")
    return rows[:, 0].astype(int)


def _component_layout(space: Graph, nodes: torch.Tensor) -> np.ndarray:
    """Classical scaling of the shortest paths to a few landmarks, within the unit square."""
    if len(nodes) < 3:
        return np.linspace((0, 0.5), (1, 0.5), len(nodes))
    landmarks = cover(space, nodes, _LANDMARKS).indices
    squares = array(space.pairwise(nodes[landmarks], nodes)).T ** 2
    squares -= squares.mean(0)
    vectors, sizes, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    places = vectors[:, :2] * np.sqrt(sizes[:2])
    return (places - places.min(0)) / np.ptp(places, axis=0).max()


def _layout(space: Graph) -> np.ndarray:
    """Positions of the nodes, with the components in rows, the largest first."""
    groups = np.split(np.argsort(space.components), np.cumsum(np.bincount(space.components))[:-1])
    places, points, row_width = np.empty((space.size, 2)), _all_points(space.size), 1.4 * space.size**0.5
    left = top = bottom = 0.0
    for nodes in sorted(groups, key=len, reverse=True):
        side = len(nodes) ** 0.5
        if left + side > row_width:
            left, top = 0.0, bottom - 1
        places[nodes] = _component_layout(space, points[nodes]) * side + (left, top - side)
        left, bottom = left + side + 1, min(bottom, top - side)
    return places


def graph(
    space: Graph,
    source: Any,
    quantity: str = "mean",
    *,
    ax: Any = None,
    positions: Any = None,
    samples: Any = False,
    title: str | None = None,
    label: str | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Any:
    """The edges, and the nodes in the colours of their values. Sampled nodes get a ring.

    :param source: A model, a function of the node indices ``(N, 1)``, or one value for each node.
    :param positions: Where to draw the nodes, ``(N, 2)``; by default so as to resemble the shortest paths.
    :param style: Arguments of ``scatter``. The rest is as for :func:`sphere_map`.
    """
    if not isinstance(space, Graph):
        raise TypeError(f"Pass the Graph first and then what to draw on it, not a {type(space).__name__}.")
    values = values_at(source, _all_points(space.size), quantity)
    places = _layout(space) if positions is None else _positions(positions, space.size, (2,))
    seen, ax = _sampled_rows(source, samples, space.size), axes(ax, title)
    ax.add_collection(
        LineCollection(list(places[space.edges.numpy()]), colors="0.7", linewidths=0.7, zorder=1)
    )
    style = {"s": float(np.clip(6000 / space.size, 4, 80)), "zorder": 2, **style}
    image = ax.scatter(*places.T, c=values, **style)
    ax.scatter(*places[seen].T, s=2 * np.mean(style["s"]), facecolors="none", edgecolors="k", zorder=3)
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_axis_off()
    return colour_bar(ax, image, label, colorbar)


def mesh(
    space: Mesh,
    source: Any,
    quantity: str = "mean",
    *,
    ax: Any = None,
    positions: Any = None,
    samples: Any = False,
    title: str | None = None,
    label: str | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Any:
    """The triangles in the colours of their vertices' values.

    :param source: A model, a function of the vertex indices ``(V, 1)``, or one value for each vertex.
    :param positions: Other places for the vertices, such as an unrolled sheet ``(V, 2)`` or an inflated
        cortex ``(V, 3)``. Three columns need 3-D axes. The rest is as for :func:`sphere_map`.
    """
    if not isinstance(space, Mesh):
        raise TypeError(f"Pass the Mesh first and then what to draw on it, not a {type(space).__name__}.")
    values, faces = values_at(source, _all_points(space.size), quantity), space.faces.numpy()
    places = _positions(space.vertices if positions is None else positions, space.size, (2, 3))
    seen, solid = _sampled_rows(source, samples, space.size), places.shape[1] == 3
    if ax is not None and (ax.name == "3d") != solid:
        raise ValueError('Positions with three columns, and only those, go on axes with projection="3d".')
    ax = axes(ax, title, "3d" if solid else None)
    if solid:
        image = surface(ax, places[faces], values[faces].mean(1), style)
    else:
        image = ax.tripcolor(*places.T, values, triangles=faces, **{"shading": "gouraud", **style})
        ax.set(aspect="equal", xticks=[], yticks=[], xmargin=0, ymargin=0)
    mark_samples(ax, *places[seen].T)
    return colour_bar(ax, image, label, colorbar)
