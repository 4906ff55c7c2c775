"""A posterior, or any values, on the nodes of a graph and the vertices of a mesh."""

from typing import Any

import numpy as np
import torch
from matplotlib.collections import LineCollection

from ..diagnostics.process import space_of
from ..inputs import require_finite
from ..spaces import Graph, Mesh
from ..spaces.base import point_set
from ..spaces.discrete.indexed import IndexedSpace, host_indices, require_indices
from .canvas import FLAT, array, axes, colour_bar, mark_samples, surface
from .layout import layout
from .sources import sample_points, values_at


def _positions(positions: Any, size: int, widths: tuple[int, ...]) -> np.ndarray:
    places = array(positions, "positions")
    if places.shape not in [(size, width) for width in widths]:
        shapes = " or ".join(f"({size}, {width})" for width in widths)
        raise ValueError(f"positions must have shape {shapes}, not {places.shape}.")
    require_finite(torch.from_numpy(places), "positions", row_dims=1)
    return places


def _read(
    kind: type[IndexedSpace], space: Any, source: Any, quantity: str, samples: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The value at each point of a graph or a mesh, and the indices to mark."""
    if not isinstance(space, kind):
        raise TypeError(
            f"Pass the {kind.__name__} first and then what to draw on it, not a {type(space).__name__}."
        )
    modelled, size = space_of(source), space.size
    if (
        modelled is not None
        and isinstance(modelled := point_set(modelled), IndexedSpace)
        and modelled.size != size
    ):
        raise ValueError(
            f"The model is on {modelled.size:,} points, but {space!r} has {size:,}. Pass its own space."
        )
    rows = sample_points(source, samples, 1)
    if space.ids is None:
        require_indices(torch.from_numpy(rows), size, "samples", "an index")
    seen = host_indices(space.prepare(torch.from_numpy(rows)))
    return values_at(source, space.all_points(), quantity), seen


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

    :param space: The graph.
    :param source: A model, a function of the node indices ``(N, 1)``, or one value for each node.
    :param quantity: A model's ``"mean"``, ``"stddev"`` or ``"variance"``.
    :param ax: The axes to draw on; by default those of a new figure.
    :param positions: Where to draw the nodes, ``(N, 2)``; by default so as to resemble the shortest paths.
    :param samples: Nodes to mark, or ``True`` for the model's own.
    :param title: The text above the picture.
    :param label: The text beside the colour bar.
    :param colorbar: Whether to add a colour bar.
    :param style: Arguments of ``scatter``.
    :return: The axes.
    :raises ValueError: If the source or the positions are not of the space's size.
    """
    values, seen = _read(Graph, space, source, quantity, samples)
    places = layout(space) if positions is None else _positions(positions, space.size, (2,))
    ax = axes(ax, title)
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

    :param space: The mesh.
    :param source: A model, a function of the vertex indices ``(V, 1)``, or one value for each vertex.
    :param quantity: A model's ``"mean"``, ``"stddev"`` or ``"variance"``.
    :param ax: The axes to draw on; by default those of a new figure.
    :param positions: Other places for the vertices, such as an unrolled sheet ``(V, 2)`` or an inflated
        cortex ``(V, 3)``. Three columns need 3-D axes.
    :param samples: Vertices to mark, or ``True`` for the model's own.
    :param title: The text above the picture.
    :param label: The text beside the colour bar.
    :param colorbar: Whether to add a colour bar.
    :param style: ``cmap``, ``vmin``, ``vmax`` and other arguments of Matplotlib's drawing call.
    :return: The axes.
    :raises ValueError: If the source or the positions are not of the space's size.
    """
    values, seen = _read(Mesh, space, source, quantity, samples)
    places = _positions(space.vertices if positions is None else positions, space.size, (2, 3))
    faces, solid = space.faces.numpy(), places.shape[1] == 3
    ax = axes(ax, title, ("3d",) if solid else FLAT)
    if solid:
        image = surface(ax, places[faces], values[faces].mean(1), style)
    else:
        image = ax.tripcolor(*places.T, values, triangles=faces, **{"shading": "gouraud", **style})
        ax.set(aspect="equal", xticks=[], yticks=[], xmargin=0, ymargin=0)
    mark_samples(ax, *places[seen].T)
    return colour_bar(ax, image, label, colorbar)
