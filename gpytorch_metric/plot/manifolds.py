"""A posterior, or any function, on the circle, the sphere and the torus."""

from typing import Any

import numpy as np
import torch
from gpytorch.models import GP

from ..diagnostics.bounds import normal_multiplier
from ..diagnostics.process import (
    device_of,
    observed_points,
    observed_values,
    space_of,
)
from ..inputs import require_level, require_whole
from ..inputs.labels import aligned, axes_of
from ..models.predictions import predict
from ..spaces import Circle, Sphere, Torus
from .canvas import FLAT, VERBATIM, array, axes, colour_bar, legend, mark_samples, surface
from .cells import cells, round_the_globe
from .sources import periods_of, require_like, sample_points, values_at

_GLOBE = Sphere(2)
_MAPS = (*FLAT, "mollweide", "hammer", "aitoff", "lambert")


def _cell_centres(start: float, stop: float, count: int) -> np.ndarray:
    require_whole(count, "resolution", 2)
    return start + (np.arange(count) + 0.5) * (stop - start) / count


def _places(source: Any, samples: Any) -> np.ndarray:
    """The points of the sphere to mark."""
    points = sample_points(source, samples, 3)
    if len(points):
        _GLOBE.check_points(torch.from_numpy(points))
    return points


def circle(
    model: GP,
    *,
    ax: Any = None,
    space: Circle | None = None,
    level: float = 0.95,
    truth: Any = None,
    samples: bool = True,
    resolution: int = 400,
    title: str | None = None,
    label: str | None = None,
) -> Any:
    """The posterior mean and its pointwise interval over one period; on polar axes, round the circle.

    :param model: A model with one output, in evaluation mode.
    :param ax: The axes to draw on; by default those of a new figure.
    :param space: The circle, if the model's kernel does not name it.
    :param level: The probability of the interval.
    :param truth: A function of the points to draw beside the mean.
    :param samples: Whether to draw the model's observations.
    :param resolution: The number of points on the curve.
    :param title: The text above the picture.
    :param label: What the values are.
    :return: The axes.
    :raises ValueError: If neither the kernel nor ``space`` names the periods, or for axes of another
        projection.
    """
    require_level(level)
    require_whole(resolution, "resolution", 2)
    (period,) = periods_of(model, space, Circle())
    grid = np.linspace(0, period, resolution + 1)
    points = torch.from_numpy(grid).unsqueeze(-1)
    with torch.no_grad():
        posterior = predict(model, points.to(device_of(model)))
        mean, width = array(posterior.mean), array(posterior.stddev) * normal_multiplier(level)
    true = None if truth is None else values_at(truth, points)
    ax = axes(ax, title, (*FLAT, "polar"))
    unit = 2 * np.pi / period if ax.name == "polar" else 1
    (line,) = ax.plot(grid * unit, mean, label="posterior mean")
    style = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0, "label": f"{100 * level:g}% interval"}
    handles = [line, ax.fill_between(grid * unit, mean - width, mean + width, **style)]
    if true is not None:
        handles += ax.plot(grid * unit, true, "k--", linewidth=1, label="truth")
    if samples and (seen := observed_points(model)) is not None:
        mark_samples(
            ax, array(seen)[:, 0] % period * unit, array(model.train_targets[observed_values(model)])
        )
    ax.set_xlim(0, period * unit)
    if unit != 1:
        ticks = np.arange(8) * period / 8
        ax.set_xticks(ticks * unit, [f"{tick:g}" for tick in ticks])
    if label is not None:
        ax.set_ylabel(label, labelpad=24 if ax.name == "polar" else None, **VERBATIM)
    legend(ax, handles)
    return ax


def sphere_map(
    source: Any,
    quantity: str = "mean",
    *,
    ax: Any = None,
    lat: Any = None,
    lon: Any = None,
    mask: Any = None,
    samples: Any = False,
    title: str | None = None,
    label: str | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Any:
    """A map in latitude and longitude; on ``"mollweide"`` or other geographic axes, in their projection.

    :param source: A model, a function of the points, or values of shape ``(len(lat), len(lon))``.
    :param quantity: A model's ``"mean"``, ``"stddev"`` or ``"variance"``.
    :param ax: The axes to draw on; by default those of a new figure.
    :param lat: The degrees of the grid's rows; by default 2 degrees apart.
    :param lon: The degrees of its columns.
    :param mask: True at the cells to draw.
    :param samples: Points to mark, or ``True`` for the model's own.
    :param title: The text above the picture.
    :param label: The text beside the colour bar.
    :param colorbar: Whether to add a colour bar.
    :param style: ``cmap``, ``vmin``, ``vmax`` and other arguments of ``pcolormesh``.
    :return: The axes.
    :raises ValueError: If ``lat`` and ``lon`` are not two axes, or the values or the mask do not fit their
        grid.
    """
    require_like(space_of(source), _GLOBE)
    lat = _cell_centres(-90, 90, 90) if lat is None else array(lat, "lat")
    lon = _cell_centres(-180, 180, 180) if lon is None else array(lon, "lon")
    if lat.ndim != 1 or lon.ndim != 1 or not lat.size * lon.size:
        raise ValueError(f"lat and lon are the grid's two axes, but have shapes {lat.shape} and {lon.shape}.")
    grid = _GLOBE.from_latlon(lat=lat[:, None], lon=lon[None, :])
    values = values_at(aligned(source, axes_of(grid), "source"), grid, quantity)
    if mask is not None:
        shown = array(aligned(mask, axes_of(grid), "mask"), "mask") != 0
        if shown.shape != values.shape or not shown.any():
            raise ValueError(f"mask must have shape {values.shape}, and be true somewhere.")
        values = np.where(shown, values, np.nan)
    seen, ax = _places(source, samples), axes(ax, title, _MAPS)
    flat = ax.name in FLAT
    unit, west = (1, (lon.min() + lon.max()) / 2 - 180) if flat else (np.pi / 180, -180)
    (parallels, rows), (meridians, columns) = cells(lat), cells(lon)
    if not flat:
        meridians, columns = round_the_globe(meridians, columns)
    # The index -1, of a cell that the grid leaves out, finds this border.
    values = np.pad(values, (0, 1), constant_values=np.nan)[np.ix_(rows, columns)]
    edges = meridians * unit, parallels.clip(-90, 90) * unit
    image = ax.pcolormesh(*edges, values, **{"rasterized": True, **style})
    ax.set_facecolor("0.85")
    if flat:
        ax.set(xlabel="Longitude", ylabel="Latitude", aspect="equal", xlim=ax.get_xlim(), ylim=ax.get_ylim())
    else:
        ax.set_xticklabels([])
    if len(seen):
        north, east = map(array, _GLOBE.to_latlon(seen))
        mark_samples(ax, ((east - west) % 360 + west) * unit, north * unit)
    return colour_bar(ax, image, label, colorbar)


def globe(
    source: Any,
    quantity: str = "mean",
    *,
    ax: Any = None,
    lat: float = 20.0,
    lon: float = 0.0,
    resolution: int = 200,
    samples: Any = False,
    title: str | None = None,
    label: str | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Any:
    """The half of the sphere that is seen from far above ``lat`` and ``lon``, on ordinary axes.

    :param source: A model or a function of the points.
    :param quantity: A model's ``"mean"``, ``"stddev"`` or ``"variance"``.
    :param ax: The axes to draw on; by default those of a new figure.
    :param lat: The latitude of the picture's centre, in degrees.
    :param lon: Its longitude.
    :param resolution: The number of cells across.
    :param samples: Points to mark, or ``True`` for the model's own.
    :param title: The text above the picture.
    :param label: The text beside the colour bar.
    :param colorbar: Whether to add a colour bar.
    :param style: ``cmap``, ``vmin``, ``vmax`` and other arguments of Matplotlib's drawing call.
    :return: The axes.
    :raises ValueError: For an unknown quantity, or a source that is not on ``Sphere(2)``.
    """
    require_like(space_of(source), _GLOBE)
    towards = array(_GLOBE.from_latlon(lat=float(lat), lon=float(lon)))[0]
    east = array(_GLOBE.from_latlon(lat=0.0, lon=lon + 90.0))[0]
    frame = np.stack((east, np.cross(towards, east), towards))
    across, up = np.meshgrid(*[_cell_centres(-1, 1, resolution)] * 2)
    # Pixels outside the disc take the value at its rim, so that the clipped edge is smooth.
    local = np.stack((across, up, np.sqrt(np.maximum(1 - across**2 - up**2, 0))), -1)
    local /= np.linalg.norm(local, axis=-1, keepdims=True)
    values = values_at(source, torch.from_numpy(local @ frame), quantity)
    seen, ax = _places(source, samples), axes(ax, title)
    image = ax.imshow(values, extent=(-1, 1, -1, 1), origin="lower", **style)
    turn = np.linspace(0, 2 * np.pi, 361)
    (rim,) = ax.fill(np.cos(turn), np.sin(turn), fill=False, linewidth=0.8)
    image.set_clip_path(rim)

    def visible(points: np.ndarray) -> np.ndarray:
        seen = points @ frame.T
        return np.where(seen[:, 2:] >= 0, seen[:, :2], np.nan).T

    degrees = np.degrees(turn)
    lines = [_GLOBE.from_latlon(lat=float(north), lon=degrees) for north in range(-60, 90, 30)]
    lines += [_GLOBE.from_latlon(lat=degrees / 2 - 90, lon=float(side)) for side in range(0, 360, 30)]
    for line in lines:
        ax.plot(*visible(array(line)), color="k", alpha=0.25, linewidth=0.5)
    if len(seen):
        mark_samples(ax, *visible(seen))
    ax.set(xlim=(-1.02, 1.02), ylim=(-1.02, 1.02))
    ax.set_axis_off()
    return colour_bar(ax, image, label, colorbar)


def torus(
    source: Any,
    quantity: str = "mean",
    *,
    ax: Any = None,
    space: Torus | None = None,
    resolution: int = 80,
    samples: Any = False,
    title: str | None = None,
    label: str | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Any:
    """The two-dimensional torus as a rectangle whose opposite sides are joined; on 3-D axes, as a ring.

    :param source: A model, or a function of the points.
    :param quantity: A model's ``"mean"``, ``"stddev"`` or ``"variance"``.
    :param ax: The axes to draw on; by default those of a new figure.
    :param space: The torus, if the model's kernel does not name it.
    :param resolution: The number of cells along each side.
    :param samples: Points to mark, or ``True`` for the model's own.
    :param title: The text above the picture.
    :param label: The text beside the colour bar.
    :param colorbar: Whether to add a colour bar.
    :param style: ``cmap``, ``vmin``, ``vmax`` and other arguments of Matplotlib's drawing call.
    :return: The axes.
    :raises ValueError: If neither the kernel nor ``space`` names the periods, or for axes of another
        projection.
    """
    periods = np.array(periods_of(source, space, Torus(2)))
    centres = np.stack(np.meshgrid(*(_cell_centres(0, period, resolution) for period in periods)), -1)
    values = values_at(source, torch.from_numpy(centres), quantity)
    seen, ax = sample_points(source, samples, 2) % periods, axes(ax, title, (*FLAT, "3d"))
    if ax.name != "3d":
        extent = (0, periods[0], 0, periods[1])
        image = ax.imshow(values, extent=extent, origin="lower", **{"aspect": "auto", **style})
        ax.set(xlabel="first coordinate", ylabel="second coordinate")
        mark_samples(ax, *seen.T)
        return colour_bar(ax, image, label, colorbar)

    def ring(around: np.ndarray, through: np.ndarray) -> np.ndarray:
        reach = 2.2 + np.cos(through)
        return np.stack((reach * np.cos(around), reach * np.sin(around), np.sin(through)), -1)

    corners = ring(*np.meshgrid(*[np.linspace(0, 2 * np.pi, resolution + 1)] * 2))
    cells = np.stack((corners[:-1, :-1], corners[:-1, 1:], corners[1:, 1:], corners[1:, :-1]), -2)
    image = surface(ax, cells.reshape(-1, 4, 3), values.ravel(), style)
    mark_samples(ax, *ring(*(seen * 2 * np.pi / periods).T).T)
    return colour_bar(ax, image, label, colorbar)
