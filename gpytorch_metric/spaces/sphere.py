"""Spheres of any dimension, and latitude and longitude on the 2-sphere."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.batches import fits_in
from ..compute.norms import pairwise_l2, rowwise_l2
from ..compute.transforms import is_readable
from ..inputs import as_floats, as_matching_floats, require_finite, require_rows
from ..inputs.axes import labelled
from ..inputs.grids import broadcast_by_label, grid_axes
from ..inputs.labels import aligned, aligned_vectors, axes_of
from ..special.tangent_frames import Frame, complement
from ..validity import CompactSupport, Validity
from .arguments import require_count, require_length
from .euclidean import IsometricManifold
from .geodesics.base import Geodesics
from .geodesics.round import GreatCircles
from .spectra.round import Round, RoundSpectrum
from .tolerance import TOLERANCE, tolerance

# What files write for a missing longitude.
_MISSING_LONGITUDES = (999.0, 999.9, 999.99, 9999.0, 9999.9, 32767.0, 32768.0, 99999.0, 999999.0)


def unit_vectors(x: Tensor, name: str, remedy: str) -> Tensor:
    """Project rows that have unit length up to rounding onto the sphere, and refuse any others."""
    # The order of a sum follows the memory layout, and equal points must stay equal.
    x = x.contiguous()
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    # These two operations clear nearly all points, at half the cost of the test itself.
    checked = is_readable(lengths) and lengths.numel()
    if checked and not torch.linalg.vector_norm(lengths.log(), math.inf).item() <= TOLERANCE / 2:
        require_finite(x, name, row_dims=1)
        require_rows(
            (lengths.squeeze(-1) - 1).abs() <= tolerance(x),
            name,
            lambda index: f"has length {lengths[index].item():.6g}, but must be a unit vector. {remedy}",
        )
    return x / lengths


def half_angle(x: Tensor, y: Tensor, l2: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Half the angle between unit vectors. The arccosine loses half the digits near 0 and near pi."""
    return torch.atan2(l2(x, y), l2(x, -y))


def _require_degrees(lat: Tensor, lon: Tensor) -> None:
    require_finite(lat, "lat")
    require_finite(lon, "lon")
    require_rows(
        lat.abs() <= 90 + TOLERANCE,
        "lat",
        lambda index: (
            f"is {lat[index].item():.8g}, outside -90 to 90 degrees. "
            + (
                "Are lat and lon swapped?"
                if lat[index].abs() <= 360
                else "If it is a fill value, drop that row."
            )
        ),
    )
    sizes = lon.detach().abs()
    if (wound := sizes > 720).any():
        codes = torch.tensor(_MISSING_LONGITUDES, dtype=torch.float32, device=lon.device)
        fills = torch.isin(sizes.float(), codes) | (sizes > 1e15)
        # A track that winds round the globe passes through those numbers too.
        require_rows(
            ~fills | (wound & ~fills).any() & (sizes <= 1e15),
            "lon",
            lambda index: f"is {lon[index].item():g}, a file's fill value for a missing one. Drop that row.",
        )


def _at_pole(x: Tensor) -> Tensor:
    return (x[..., :2] == 0).all(-1, keepdim=True)


def _require_one_each(values: Tensor, x: Tensor, name: str) -> None:
    shape, rows = values.shape, x.shape[:-1]
    if not (fits_in(shape, rows) or shape[len(shape) - len(rows) :] == rows or rows.numel() == 1):
        raise ValueError(
            f"There are points in the shape {tuple(rows)}, and {name} in the shape {tuple(shape)}. Give one "
            "for each point."
        )


def _warn_of_meridians(x: Tensor, vectors: Tensor) -> None:
    """A grid repeats each pole, and gives its one vector in the components of every meridian."""
    for side in (x[..., 2] > 0, x[..., 2] < 0):
        at_pole = vectors.detach()[side & _at_pole(x).squeeze(-1)]
        if len(at_pole) > 1 and (at_pole - at_pole[0]).abs().max() > TOLERANCE * at_pole.abs().max():
            warnings.warn(
                "Several rows lie at one pole, and their components are all read along the prime meridian. "
                "If each is along its own meridian, as on a grid, pass lon= too.",
                stacklevel=3,
            )


@dataclass(frozen=True)
class Sphere(IsometricManifold):
    r"""Unit vectors in ``R^(dim + 1)``. The distance is ``radius`` times the angle between them.

    At the radius :math:`r`, that is :math:`d(x, y) = r \arccos(x \cdot y)`, and the chordal distance is
    :math:`r \lVert x - y \rVert`. The first is of negative type, and not Hilbertian: see `Feragen, Lauze and
    Hauberg (2015) <https://arxiv.org/abs/1411.0296>`__.

    >>> earth = gm.Sphere(2, radius=6371.0)
    >>> paris, london = earth.from_latlon(lat=[48.86, 51.51], lon=[2.35, -0.13])
    >>> round(earth.distance(paris, london).item())  # km
    343

    :param dim: The dimension of the surface: 2 for the Earth.
    :param radius: It gives distances and lengthscales their unit, as 6371 gives kilometres on the Earth.
    :raises ValueError: If ``dim`` is not a whole number above zero, or ``radius`` is not above zero.
    """

    dim: int = 2
    radius: float = 1.0

    validity = Validity.NEGATIVE_TYPE
    chord_ranks_pairs = True

    def __post_init__(self) -> None:
        require_count(self, "dim")
        require_length(self, "radius")

    @property
    def width(self) -> int:
        return self.dim + 1

    @property
    def embedding_width(self) -> int:
        return self.dim + 1

    @property
    def compact_support(self) -> CompactSupport | None:
        return CompactSupport(self.dim, math.pi * self.radius) if self.dim <= 3 else None

    def prepare(self, x: Tensor) -> Tensor:
        convert = "Convert latitude and longitude with from_latlon(lat=, lon=). " if self.dim == 2 else ""
        self._check_width(x, convert)
        return unit_vectors(
            x,
            "the points",
            f"{convert}Divide Cartesian coordinates by their length, whatever the radius. Keep learned "
            "points on the sphere with geoopt.ManifoldParameter, and start inducing points on it.",
        )

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return half_angle(x, y, rowwise_l2) * (2 * self.radius)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return half_angle(x, y, pairwise_l2) * (2 * self.radius)

    def embed_prepared(self, x: Tensor) -> Tensor:
        return x if self.radius == 1 else x * self.radius

    @property
    def turn_count(self) -> int:
        return int(self.dim == 2)

    def quarter_turns(self, x: Tensor, velocities: Tensor) -> list[Tensor]:
        return [torch.linalg.cross(self.prepare(x), velocities)]

    def tangent_frame(self, x: Tensor) -> Frame:
        return Frame.orthonormal(complement(self.prepare(x).unsqueeze(-1)), self.radius)

    def spectrum(self) -> RoundSpectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        return RoundSpectrum(self, Round(self.dim, antipodal=False), self.radius)

    def geodesics(self) -> Geodesics:
        return GreatCircles(self.radius)

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.nn.functional.normalize(torch.randn(n, self.dim + 1, **options), dim=-1)

    def from_latlon(self, *, lat: Any, lon: Any) -> Tensor:
        """Points from degrees north and east.

        The points remember the index of pandas objects, and that they form a grid, so that a model pairs
        them with its targets by label and takes a gridded field as one function. Casts, moves and slices
        keep that; a clone is a plain tensor.

        :param lat: Latitudes from -90 to 90.
        :param lon: Longitudes in any winding. The two broadcast: xarray's by the names of their dimensions.
        :return: Unit vectors ``(..., 3)``, in the shape of the broadcast.
        :raises ValueError: For a missing value, a fill value or a latitude beyond a pole.
        """
        self._require_globe()
        given, axes = broadcast_by_label(lat=lat, lon=lon)
        lat, lon = as_matching_floats(**given)
        _require_degrees(lat, lon)
        try:
            north, east = torch.broadcast_tensors(lat.double(), lon.double())
        except RuntimeError:
            raise ValueError(
                f"lat has shape {tuple(lat.shape)} and lon has shape {tuple(lon.shape)}. Give one of each "
                "per point. For a grid, pass lat[:, None] and lon[None, :]; .reshape(-1, 3) then flattens it "
                "into one set of points."
            ) from None
        axes = axes if len(axes) == north.dim() else grid_axes((north, east))
        north = north.clamp(-90, 90)
        # Unwinding in degrees is exact, so 190 and -170 are one point; the sine makes each pole one point.
        east = torch.deg2rad(east - 360 * torch.floor(east / 360 + 0.5))
        from_axis = torch.deg2rad(torch.where(north < 0, 90 + north, 90 - north)).sin()
        coordinates = (from_axis * east.cos(), from_axis * east.sin(), torch.deg2rad(north).sin())
        return labelled(torch.atleast_2d(torch.stack(coordinates, -1)).to(lat.dtype), axes)

    def to_latlon(self, x: Any) -> tuple[Tensor, Tensor]:
        """Latitudes, and longitudes from -180 to 180, in degrees.

        :param x: Points ``(..., D)``.
        :return: ``(lat, lon)``, each ``(...)``.
        :raises ValueError: On another sphere than ``Sphere(2)``, or for a row that is not a point.
        """
        self._require_globe()
        first, second, up = self.prepare(as_floats(x, "the points")).unbind(-1)
        return torch.rad2deg(up.atan2(first.hypot(second))), torch.rad2deg(second.atan2(first))

    def from_east_north(self, x: Any, *, east: Any, north: Any, lon: Any = None) -> Tensor:
        """Tangent vectors from their map components, such as a wind's ``u`` and ``v``.

        :param x: The points ``(..., 3)``.
        :param east: The eastward components ``(...)``.
        :param north: The northward components ``(...)``.
        :param lon: The points' longitudes in degrees. They are read only at a pole, where east depends on
            the meridian; by default that is the prime meridian.
        :return: Vectors ``(..., 3)`` of the same lengths, NaN where a component is missing.
        :raises ValueError: If there is not one of each component for each point.
        """
        axes = axes_of(x)
        given = {name: aligned(values, axes, name) for name, values in (("east", east), ("north", north))}
        x, east, north = as_matching_floats(x=x, **given)
        eastward, northward = self._map_axes(x, aligned(lon, axes, "lon"))
        for name, values in (("east", east), ("north", north)):
            _require_one_each(values, x, name)
        vectors = east.unsqueeze(-1) * eastward + north.unsqueeze(-1) * northward
        if lon is None:
            _warn_of_meridians(x.expand_as(vectors), vectors)
        return labelled(vectors, axes)

    def to_east_north(self, x: Any, vectors: Any, *, lon: Any = None) -> tuple[Tensor, Tensor]:
        """The map components of tangent vectors.

        :param x: The points ``(..., 3)``.
        :param vectors: A vector at each, ``(..., 3)``, after any dimensions for samples.
        :param lon: As for :meth:`from_east_north`.
        :return: ``(east, north)``, each ``(...)``.
        :raises ValueError: If there is not one vector for each point.
        """
        axes = axes_of(x)
        x, vectors = as_matching_floats(x=x, vectors=aligned_vectors(vectors, axes, "vectors"))
        eastward, northward = self._map_axes(x, aligned(lon, axes, "lon"))
        if vectors.shape[-1:] != (3,):
            raise ValueError(f"The vectors must have shape (..., 3), not {tuple(vectors.shape)}.")
        _require_one_each(vectors[..., 0], x, "vectors")
        return (vectors * eastward).sum(-1), (vectors * northward).sum(-1)

    def _map_axes(self, x: Tensor, lon: Any) -> tuple[Tensor, Tensor]:
        """The unit vectors to the east and to the north."""
        self._require_globe()
        x = self.prepare(x)
        meridian = torch.deg2rad(as_floats(0.0 if lon is None else lon, "lon", x.device)).to(x.dtype)
        _require_one_each(meridian, x, "lon")
        outward = torch.stack((meridian.cos(), meridian.sin()), -1).where(_at_pole(x), x[..., :2])
        first, second = (outward / torch.linalg.vector_norm(outward, dim=-1, keepdim=True)).unbind(-1)
        eastward = torch.stack((-second, first, torch.zeros_like(first)), -1)
        return eastward, torch.linalg.cross(x.expand_as(eastward), eastward)

    def _require_globe(self) -> None:
        if self.dim != 2:
            raise ValueError(f"Latitude and longitude describe Sphere(2), not {self!r}.")
