"""Pictures of tracked objects. Each function takes a tracker or one of its estimates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..inputs import as_floats

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation

__all__ = ["animate_track", "contour", "surface", "track"]


def _rows(values: Any, dims: int) -> np.ndarray:
    """An array with one leading dimension for the objects, and ``dims`` more."""
    array = as_floats(values, "the points").detach().cpu().numpy()
    return array.reshape(-1, *array.shape[-dims:])


def _axes_for(estimate: Any, dim: int, ax: Any) -> Any:
    if estimate.position.shape[-1] != dim:
        raise ValueError("Draw a ContourTracker with contour, and a SurfaceTracker with surface.")
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure().add_subplot(projection="3d" if dim == 3 else None)


def _scatter(ax: Any, points: Any, dim: int) -> None:
    """Draw one scan, or a sequence with the points of each object."""
    if points is None:
        return
    nested = isinstance(points, (list, tuple)) and any(np.ndim(part) == 2 for part in points)
    for scan in points if nested else [points]:
        array = as_floats(scan, "points").detach().cpu().numpy()
        if array.size and array.shape[-1] != dim:
            raise ValueError(f"The points must have {dim} columns, but their shape is {array.shape}.")
        ax.plot(*array.reshape(-1, dim).T, ".", color="0.15", markersize=2.5)


def _require_pairs(estimates: Sequence[Any], scans: Any) -> None:
    if not len(estimates):
        raise ValueError("There are no estimates to draw. Keep tracker.estimate after each step.")
    if scans is not None and len(scans) != len(estimates):
        raise ValueError(
            f"There are {len(estimates)} estimates and {len(scans)} scans. Give one scan for each estimate; "
            "a track has none before its first points."
        )


def contour(
    estimate: Any, points: Any = None, *, level: float | None = 0.95, color: Any = "C0", ax: Any = None
) -> Any:
    """Draw a 2-D outline with its band at ``level``, its centre and a scan. Returns the axes."""
    ax = _axes_for(estimate, 2, ax)
    if level is not None:
        for inner, outer in zip(*(_rows(side, 2) for side in estimate.band(180, level)), strict=True):
            ring = np.concatenate((outer, outer[:1], inner[:1], inner[::-1]))
            ax.fill(*ring.T, color=color, alpha=0.25, linewidth=0)
    for outline in _rows(estimate.outline(180), 2):
        ax.plot(*np.concatenate((outline, outline[:1])).T, color=color, linewidth=1.2)
    ax.plot(*_rows(estimate.position, 1).T, "+", color=color)
    _scatter(ax, points, 2)
    ax.set_aspect("equal")
    return ax


def surface(estimate: Any, points: Any = None, *, color: Any = "C0", ax: Any = None) -> Any:
    """Draw a 3-D surface and a scan, on 3-D axes. Returns the axes."""
    ax = _axes_for(estimate, 3, ax)
    vertices, faces = estimate.mesh(800)
    for own in _rows(vertices, 2):
        if np.isnan(own).any():
            continue
        ax.plot_trisurf(*own.T, triangles=faces.cpu().numpy(), color=color, alpha=0.6, linewidth=0)
    _scatter(ax, points, 3)
    ax.set_aspect("equal")
    return ax


def track(
    estimates: Sequence[Any], scans: Any = None, *, every: int = 10, color: Any = "C0", ax: Any = None
) -> Any:
    """Draw the centre's path, and the shape and the scan at every ``every``-th estimate. Returns the axes."""
    _require_pairs(estimates, scans)
    if every < 1:
        raise ValueError(f"every must be at least 1, not {every}.")
    draw: Any = contour if estimates[0].position.shape[-1] == 2 else surface
    for index in range((len(estimates) - 1) % every, len(estimates), every):
        ax = draw(estimates[index], None if scans is None else scans[index], color=color, ax=ax)
    for path in np.stack([_rows(estimate.position, 1) for estimate in estimates], 1):
        ax.plot(*path.T, color=color, linewidth=0.8, linestyle="--")
    ax.set_aspect("equal")
    return ax


def animate_track(
    estimates: Sequence[Any], scans: Any = None, *, interval: float = 100.0, ax: Any = None
) -> FuncAnimation:
    """An animation of a 2-D track, with ``interval`` milliseconds between estimates."""
    from matplotlib.animation import FuncAnimation

    _require_pairs(estimates, scans)
    ax = _axes_for(estimates[0], 2, ax)
    kept = {*ax.lines, *ax.patches}
    track(estimates, every=1, ax=ax)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())

    def draw(index: int) -> list[Any]:
        for artist in {*ax.lines, *ax.patches} - kept:
            artist.remove()
        track(
            estimates[: index + 1], None if scans is None else scans[: index + 1], every=len(estimates), ax=ax
        )
        return []

    return FuncAnimation(ax.figure, draw, len(estimates), interval=interval)
