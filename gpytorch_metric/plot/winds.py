"""A tangent vector field on the globe: its speed in colour, and arrows along it."""

from typing import Any

import numpy as np
import torch
from gpytorch.models import GP

from ..diagnostics.process import observed_points, space_of
from ..inputs import as_floats, device_of, require_whole
from ..models.predictions import require_evaluation_mode
from ..spaces import Sphere
from .canvas import FLAT, array
from .manifolds import sphere_map
from .sources import require_like

_GLOBE = Sphere(2)


@torch.no_grad()
def _vectors_at(source: Any, points: torch.Tensor) -> torch.Tensor:
    if isinstance(source, GP):
        require_evaluation_mode(source)
    if not callable(source):
        raise TypeError("Pass a model with a VectorFieldKernel, or a function from points to vectors.")
    found = source(points.to(device_of(source)))
    vectors = as_floats(found.mean if isinstance(source, GP) else found, "the vectors").to(points)
    if vectors.shape != points.shape:
        raise ValueError(
            f"Expected a vector at each point, in shape {tuple(points.shape)}, not {tuple(vectors.shape)}. "
            "Pass a model with a VectorFieldKernel; for one number at each point, use sphere_map."
        )
    return vectors


def wind(source: Any, *, ax: Any = None, arrows: int = 400, samples: Any = False, **options: Any) -> Any:
    """A map of a vector field on the sphere: its speed in colour, and arrows whose length shows it too.

    :param source: A model with a ``VectorFieldKernel``, whose mean is drawn, or a function from points
        ``(n, 3)`` to tangent vectors ``(n, 3)``.
    :param ax: Ordinary or geographic axes; by default those of a new figure.
    :param arrows: About how many arrows to draw.
    :param samples: Points to mark, or ``True`` for the model's own.
    :param options: ``lat``, ``lon``, ``title``, ``label``, ``cmap`` and the rest of :func:`sphere_map`. The
        arrows keep to the region of ``lat`` and ``lon``.
    :return: The axes.
    :raises ValueError: If the source does not give a vector at each point of the sphere.
    """
    require_like(space_of(source), _GLOBE)
    require_whole(arrows, "arrows")
    if samples is True:
        samples = observed_points(source)
    options = {"cmap": "YlGnBu", "vmin": 0, **options}
    ax = sphere_map(lambda x: _vectors_at(source, x).norm(dim=-1), ax=ax, samples=samples, **options)

    (south, north), (west, east) = (
        whole if options.get(name) is None else np.sort(array(options[name]))[[0, -1]]
        for name, whole in (("lat", (-90, 90)), ("lon", (-180, 180)))
    )
    rows = max(round((arrows * (north - south) / max(east - west, 1e-9)) ** 0.5), 1)
    shares = [(np.arange(count) + 0.5) / count for count in (min(rows, arrows), max(arrows // rows, 1))]
    lat, lon = (
        side.ravel()
        for side in np.meshgrid(south + (north - south) * shares[0], west + (east - west) * shares[1])
    )
    points = _GLOBE.from_latlon(lat=lat, lon=lon)
    eastward, northward = map(array, _GLOBE.to_east_north(points, _vectors_at(source, points)))
    # An arrow points along the flow as the map shows it, where a degree of longitude shrinks polewards.
    angles, speeds = np.arctan2(northward * np.cos(np.radians(lat)), eastward), np.hypot(eastward, northward)
    place = (lon, lat) if ax.name in FLAT else np.radians(((lon + 180) % 360 - 180, lat))
    scale = len(shares[1]) * (np.nanmax(speeds) or 1) / 1.5
    steps = speeds * np.cos(angles), speeds * np.sin(angles)
    ax.quiver(*place, *steps, angles="xy", pivot="middle", scale=scale, scale_units="width", width=0.002)
    return ax
