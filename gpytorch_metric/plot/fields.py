"""The learned fields of a model whose deviation, lengthscale or noise varies."""

from typing import Any

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogFormatter
from torch import Tensor

from ..inputs import require_choice
from ..inputs.columns import at_columns
from ..inputs.data import points_for
from ..kernels import NonstationaryKernel
from ..kernels.theorems import child_kernels, parts_with_columns
from ..models import VaryingNoise
from ..spaces import Sphere
from ..spaces.base import point_set
from .canvas import VERBATIM, array, axes, colour_bar

# A constant field is drawn in the middle of a scale that spans this factor either way.
_LEAST_SPAN = 1.2


def _values(model: Any, quantity: str, x: Tensor) -> Tensor:
    if quantity == "noise":
        if not isinstance(model.likelihood, VaryingNoise):
            raise TypeError("This model's noise is no field. Build it with noise=gm.VaryingNoise().")
        return model.likelihood.noise_at(x)
    parts = (pair for kernel in child_kernels(model) for pair in parts_with_columns(kernel))
    found = [(part, columns) for part, columns in parts if isinstance(part, NonstationaryKernel)]
    if len(found) != 1:
        raise TypeError(f"This picture is of one NonstationaryKernel, and the model has {len(found)}.")
    ((kernel, columns),) = found
    if quantity == "deviation":
        return kernel.deviation(at_columns(x, columns))
    return kernel.lengthscale_at(at_columns(x, columns)).reshape(len(x), -1).log().mean(-1).exp()


def _positions(model: Any, x: Tensor) -> tuple[np.ndarray, tuple[str, ...]]:
    """Where the points are on the first space of the model's kernel, and what its axes are called."""
    parts = (pair for kernel in child_kernels(model) for pair in parts_with_columns(kernel))
    part, columns = next((pair for pair in parts if pair[0].has_lengthscale), (None, None))
    space, points = getattr(part, "space", None), at_columns(x, columns)
    if space is None or not isinstance(space := point_set(space), Sphere) or space.dim != 2:
        names = model.column_names()
        return array(points), tuple(names[place] for place in columns or range(len(names))) if names else ()
    north, east = map(array, space.to_latlon(points))
    # A region across the date line stays in one piece.
    east = east % 360 if np.ptp(east % 360) < np.ptp(east) - 90 else east
    return np.stack((east, north), -1), ("Longitude", "Latitude")


@torch.no_grad()
def field(
    model: Any,
    quantity: str = "deviation",
    *,
    x: Any = None,
    positions: Any = None,
    ax: Any = None,
    title: str | None = None,
    label: str | None = None,
    colorbar: bool = True,
    **style: Any,
) -> Any:
    """A learned field at the model's points, on a logarithmic scale: coloured dots, or a curve on one axis.

    :param model: One with a ``NonstationaryKernel`` or a ``VaryingNoise``.
    :param quantity: ``"deviation"``, ``"lengthscale"`` or ``"noise"``, which is a variance. Of several
        lengthscales, the geometric mean is drawn.
    :param x: Other points ``(m, D)`` to draw it at.
    :param positions: Where to draw each point, ``(m,)`` or ``(m, 2)``. By default at its longitude and
        latitude, or at the one or two columns that the kernel reads.
    :param ax: The axes to draw on; by default those of a new figure.
    :param title: The text above the picture.
    :param label: The text beside the scale; by default ``quantity``.
    :param colorbar: Whether to add a colour bar.
    :param style: Arguments of ``scatter``, or on one axis of ``plot``.
    :return: The axes.
    :raises TypeError: If the model has no such field.
    :raises ValueError: If there are no points, or not one or two coordinates for each.
    """
    require_choice(quantity, "quantity", ("deviation", "lengthscale", "noise"))
    if x is None and not getattr(model, "train_inputs", None):
        raise ValueError("The model keeps no points to draw the field at. Pass x=.")
    points = model.train_inputs[0] if x is None else points_for(model, x, "x", model.data_device())
    points = points.reshape(len(points), -1)
    values, label = array(_values(model, quantity, points)), quantity if label is None else label
    places, names = _positions(model, points) if positions is None else (array(positions, "positions"), ())
    if places.shape not in ((len(values),), (len(values), 1), (len(values), 2)):
        raise ValueError(
            f"The coordinates have shape {places.shape}. Pass positions= of shape ({len(values)}, 2)."
        )
    ax, places = axes(ax, title), places.reshape(len(values), -1)
    for name, write in zip(names, (ax.set_xlabel, ax.set_ylabel), strict=False):
        write(name, **VERBATIM)
    if places.shape[-1] == 1:
        order = places[:, 0].argsort()
        ax.semilogy(places[order, 0], values[order], **style)
        ax.set_ylabel(label, **VERBATIM)
        return ax
    middle = np.sqrt(values.min() * values.max())
    low, high = min(values.min(), middle / _LEAST_SPAN), max(values.max(), middle * _LEAST_SPAN)
    scale = LogNorm(style.pop("vmin", low), style.pop("vmax", high))
    size = float(np.clip(400 / np.sqrt(len(values)), 1, 30))
    dots = ax.scatter(*places.T, **{"c": values, "s": size, "norm": scale, "rasterized": True, **style})
    colour_bar(ax, dots, label, colorbar)
    if colorbar:
        dots.colorbar.formatter = dots.colorbar.minorformatter = LogFormatter(minor_thresholds=(1.5, 0.5))
    return ax
