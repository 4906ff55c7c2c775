"""Axes, text and colours that all pictures share. Text is never read as mathematics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..inputs import as_floats

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from mpl_toolkits.mplot3d.art3d import Poly3DCollection  # type: ignore[import-untyped]
except ImportError as error:
    raise ImportError(
        'Plots need matplotlib. Install it with pip install "gpytorch_metric[plot]".'
    ) from error


#: Options that make matplotlib show a text as it is written, whatever its settings are.
VERBATIM = {"parse_math": False, "usetex": False}
FLAT = ("rectilinear",)


def axes(ax: Any, title: str | None, projections: Sequence[str] = FLAT) -> Any:
    """``ax``, which must have one of the projections, or a new figure's axes with the first of them."""
    if ax is None:
        ax = plt.figure(layout="constrained").add_subplot(projection=projections[0])
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, such as axes[0], not a {type(ax).__name__}.")
    elif ax.name not in projections:
        raise ValueError(f"This picture needs axes with a projection among {projections}, not {ax.name!r}.")
    if title is not None:
        ax.set_title(title, **VERBATIM)
    return ax


def array(values: Any, name: str = "values") -> np.ndarray:
    """Numbers from any device, as a float64 array."""
    return as_floats(values, name).detach().to("cpu", torch.float64).numpy()


def legend(ax: Any, handles: Sequence[Any]) -> None:
    """Add ``handles`` to the legend, with their labels as they are."""
    old = ax.get_legend()
    known = [] if old is None else list(zip(old.legend_handles, old.get_texts(), strict=True))
    texts = [
        {"text": text.get_text(), "parse_math": text.get_parse_math(), "usetex": text.get_usetex()}
        for _, text in known
    ]
    texts += [{"text": handle.get_label(), **VERBATIM} for handle in handles]
    # matplotlib would drop a label that begins with an underscore.
    box = ax.legend([*(handle for handle, _ in known), *handles], ["."] * len(texts), fontsize="small")
    for text, options in zip(box.get_texts(), texts, strict=True):
        text.set(**options)


def colour_bar(ax: Any, image: Any, label: str | None, wanted: bool) -> Any:
    """Put a colour bar beside ``ax``, with arrows where values pass its ends. Return ``ax``."""
    if wanted:
        values, (low, high) = image.get_array(), image.get_clim()
        extend = ("neither", "min", "max", "both")[bool(values.min() < low) + 2 * bool(values.max() > high)]
        bar = ax.figure.colorbar(image, ax=ax, shrink=0.8, extend=extend)
        bar.set_label("" if label is None else label, **VERBATIM)
    return ax


def mark_samples(ax: Any, *coordinates: np.ndarray) -> None:
    """Dots where the observations are, smaller where there are many."""
    size = float(np.clip(40 / np.sqrt(len(coordinates[0]) + 1), 1.5, 4))
    ax.plot(*coordinates, "ko", markersize=size, markeredgecolor="w", markeredgewidth=size / 7, zorder=5)


def colours(collection: Any, values: np.ndarray, style: dict[str, Any]) -> Any:
    """Colour a collection by ``values``, with the ``vmin``, ``vmax`` and other options of an image."""
    options = dict(style)
    limits = options.pop("vmin", None), options.pop("vmax", None)
    collection.set(array=np.ma.masked_invalid(values), **options)
    collection.set_clim(*limits)
    collection.autoscale_None()
    return collection


def surface(ax: Any, polygons: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> Any:
    """Draw polygons ``(F, corners, 3)`` to scale on 3-D axes, each in the colour of its value."""
    image = colours(Poly3DCollection(polygons, linewidths=0, antialiaseds=False), values, style)
    ax.add_collection3d(image)
    low, high = polygons.min((0, 1)), polygons.max((0, 1))
    middle, reach = (low + high) / 2, np.maximum(high - low, (high - low).max() / 100) / 2
    ax.set(**{f"{name}lim": (at - by, at + by) for name, at, by in zip("xyz", middle, reach, strict=True)})
    ax.set_box_aspect(reach, zoom=1.15)
    ax.set_axis_off()
    return image
