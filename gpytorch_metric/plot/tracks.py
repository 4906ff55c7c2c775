"""Pictures of tracked objects. Each function takes a tracker or one of its estimates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..inputs import as_floats
from ..tracking import Estimate
from ..tracking.filter.scans import Layout, PerObject

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

__all__ = ["animate_scene", "animate_track", "contour", "scene", "surface", "track"]


def _rows(values: ArrayLike, dims: int) -> np.ndarray:
    """An array with one leading dimension for the objects, and ``dims`` more."""
    array = as_floats(values, "the points").detach().cpu().numpy()
    return array.reshape(-1, *array.shape[-dims:])


def _axes(dim: int, ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure().add_subplot(projection="3d" if dim == 3 else None)


def _axes_for(estimate: Estimate, dim: int, ax: Axes | None) -> Axes:
    if estimate.position.shape[-1] != dim:
        raise ValueError("Draw a ContourTracker with contour, and a SurfaceTracker with surface.")
    return _axes(dim, ax)


def _scatter(ax: Axes, points: PerObject | None, dim: int, size: float = 2.5) -> None:
    """Draw one scan, or a sequence with the points of each object. From above, heights are left out."""
    if points is None:
        return
    parts: Sequence = [points]
    if isinstance(points, list | tuple) and any(np.ndim(part) == 2 for part in points):
        parts = points
    for scan in parts:
        array = as_floats(Layout(dim).by_name(scan), "points").detach().cpu().numpy()
        if array.size and array.shape[-1] not in (dim, 3):
            raise ValueError(f"The points must have {dim} columns, but their shape is {array.shape}.")
        ax.plot(*array[..., :dim].reshape(-1, dim).T, ".", color="0.15", markersize=size)


def _require_pairs(estimates: Sequence[object], scans: Sequence[object] | None) -> None:
    if not len(estimates):
        raise ValueError("There are no estimates to draw. Keep them after each step.")
    if scans is not None and len(scans) != len(estimates):
        raise ValueError(
            f"There are {len(estimates)} estimates and {len(scans)} scans. Give one scan for each estimate."
        )


def _animation(ax: Axes, draw: Callable[[int], object], frames: int, interval: float) -> FuncAnimation:
    """Each frame keeps what is on the axes now, and replaces what ``draw`` added."""
    from matplotlib.animation import FuncAnimation

    kept = set(ax.get_children())

    def redraw(index: int) -> list[Artist]:
        for artist in set(ax.get_children()) - kept:
            artist.remove()
        draw(index)
        return []

    return FuncAnimation(ax.figure, redraw, frames, interval=interval)  # type: ignore[arg-type]


def _frame(ax: Axes, points: Sequence[np.ndarray]) -> None:
    """Fix the view so that it holds these points ``(n, 2)``, unless the user has set its limits."""
    for each in points:
        ax.update_datalim(each)
    ax.autoscale_view()
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())


def contour(
    estimate: Estimate,
    points: PerObject | None = None,
    *,
    level: float | None = 0.95,
    color: ColorType = "C0",
    ax: Axes | None = None,
) -> Axes:
    """Draw a 2-D outline with its band, its centre and a scan.

    :param estimate: A ``ContourTracker`` or one of its estimates.
    :param points: A scan, as ``step`` takes it.
    :param level: The band's probability, or ``None`` for no band.
    :param color: That of the outline.
    :param ax: The axes to draw on; by default those of a new figure.
    :return: The axes.
    :raises ValueError: For an estimate in 3-D.
    """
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


def surface(
    estimate: Estimate, points: PerObject | None = None, *, color: ColorType = "C0", ax: Axes | None = None
) -> Axes:
    """Draw a 3-D surface and a scan.

    :param estimate: A ``SurfaceTracker`` or one of its estimates.
    :param points: A scan, as ``step`` takes it.
    :param color: That of the surface.
    :param ax: The 3-D axes to draw on; by default those of a new figure.
    :return: The axes.
    :raises ValueError: For an estimate in 2-D.
    """
    ax = _axes_for(estimate, 3, ax)
    vertices, faces = estimate.mesh(800)
    for body in _rows(vertices, 2):
        if not np.isnan(body).any():
            ax.plot_trisurf(*body.T, triangles=faces.cpu().numpy(), color=color, alpha=0.6, linewidth=0)  # type: ignore[attr-defined]
    _scatter(ax, points, 3)
    ax.set_aspect("equal")
    return ax


def track(
    estimates: Sequence[Estimate],
    scans: Sequence[PerObject] | None = None,
    *,
    every: int = 10,
    color: ColorType = "C0",
    ax: Axes | None = None,
) -> Axes:
    """Draw the centre's path, and the shape and the scan at some of its places.

    :param estimates: Those after each step, or from ``smooth``.
    :param scans: One for each estimate.
    :param every: The number of estimates from one drawn shape to the next.
    :param color: That of the path and the shapes.
    :param ax: The axes to draw on; by default those of a new figure.
    :return: The axes.
    :raises ValueError: If there is not one scan for each estimate, or ``every`` is below 1.
    """
    _require_pairs(estimates, scans)
    if every < 1:
        raise ValueError(f"every must be at least 1, not {every}.")
    dim = estimates[0].position.shape[-1]
    ax = _axes(dim, ax)
    for index in range((len(estimates) - 1) % every, len(estimates), every):
        points = None if scans is None else scans[index]
        (contour if dim == 2 else surface)(estimates[index], points, color=color, ax=ax)
    for path in np.stack([_rows(estimate.position, 1) for estimate in estimates], 1):
        ax.plot(*path.T, color=color, linewidth=0.8, linestyle="--")
    ax.set_aspect("equal")
    return ax


def animate_track(
    estimates: Sequence[Estimate],
    scans: Sequence[PerObject] | None = None,
    *,
    interval: float = 100.0,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate a 2-D track.

    :param estimates: Those after each step, or from ``smooth``.
    :param scans: One for each estimate.
    :param interval: The milliseconds between estimates.
    :param ax: The axes to draw on; by default those of a new figure.
    :return: The animation, to ``save`` or show.
    :raises ValueError: If there is not one scan for each estimate, or the track is in 3-D.
    """
    _require_pairs(estimates, scans)
    ax = _axes_for(estimates[0], 2, ax)
    _frame(ax, [_rows(estimate.band()[1], 1) for estimate in estimates])

    def draw(index: int) -> None:
        track(
            estimates[: index + 1], None if scans is None else scans[: index + 1], every=len(estimates), ax=ax
        )

    return _animation(ax, draw, len(estimates), interval)


def scene(
    tracks: Mapping[int, Estimate],
    points: ArrayLike | None = None,
    *,
    level: float | None = 0.95,
    ahead: float = 0.5,
    ax: Axes | None = None,
) -> Axes:
    """Draw the 2-D tracks of a ``MultiTracker``, each with its identity, its own colour and its velocity.

    :param tracks: The tracker's ``tracks``.
    :param points: A scan ``(M, 2)`` or ``(M, 3)``, as ``step`` takes it.
    :param level: The bands' probability, or ``None`` for no bands.
    :param ahead: Each object's line leads to where it will be after this time.
    :param ax: The axes to draw on; by default those of a new figure.
    :return: The axes.
    :raises ValueError: For tracks in 3-D.
    """
    ax = _axes(2, ax)
    _scatter(ax, points, 2, size=1.0)
    for identity, estimate in tracks.items():
        color = f"C{identity % 10}"
        contour(estimate, level=level, color=color, ax=ax)
        centre, velocity = _rows(estimate.position, 1)[0], _rows(estimate.velocity, 1)[0]
        ax.plot(*np.stack((centre, centre + ahead * velocity)).T, color=color)
        top = _rows(estimate.outline(180), 1)[:, 1].max()
        ax.text(
            centre[0], top, str(identity), color=color, fontsize=8, ha="center", va="bottom", clip_on=True
        )
    ax.set_aspect("equal")
    return ax


def animate_scene(
    tracks: Sequence[Mapping[int, Estimate]],
    scans: Sequence[ArrayLike] | None = None,
    *,
    interval: float = 100.0,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate the 2-D tracks of a ``MultiTracker``.

    :param tracks: The tracker's ``tracks`` after each step.
    :param scans: Points ``(M, 2)`` for each step.
    :param interval: The milliseconds between steps.
    :param ax: The axes to draw on, whose limits are kept if you have set them; by default those of a new
        figure.
    :return: The animation, to ``save`` or show.
    :raises ValueError: If there is not one scan for each step, or a track is in 3-D.
    """
    _require_pairs(tracks, scans)
    ax = _axes(2, ax)
    _frame(ax, [_rows(estimate.outline(180), 1) for now in tracks for estimate in now.values()])
    return _animation(
        ax, lambda k: scene(tracks[k], None if scans is None else scans[k], ax=ax), len(tracks), interval
    )
