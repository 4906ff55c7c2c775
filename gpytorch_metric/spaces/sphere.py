"""Spheres of any dimension, and latitude and longitude on the 2-sphere."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import pairwise_l2, rowwise_l2
from ..inputs import as_floats, as_matching_floats, require_finite, require_rows
from ..inputs.grids import broadcast_by_label, grid_axes
from ..inputs.labels import labelled
from ..validity import CompactSupport, Validity
from .arguments import require_count, require_length
from .euclidean import IsometricManifold
from .spectra.round import Round, RoundSpectrum

#: How far a point may lie from its manifold: well above what rounding to five decimals does.
TOLERANCE = 1e-3

# What files write for a missing longitude.
_MISSING_LONGITUDES = (999.0, 999.9, 999.99, 9999.0, 9999.9, 32767.0, 32768.0, 99999.0, 999999.0)


def unit_vectors(x: Tensor, name: str, remedy: str) -> Tensor:
    """Project rows that have unit length up to rounding onto the sphere, and refuse any others."""
    # The order of a sum follows the memory layout, and equal points must stay equal.
    x = x.contiguous()
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    shortest, longest = map(float, lengths.detach().aminmax()) if lengths.numel() else (1, 1)
    if not 1 - TOLERANCE <= shortest <= longest <= 1 + TOLERANCE:
        require_finite(x, name, row_dims=1)
        require_rows(
            ((lengths >= 1 - TOLERANCE) & (lengths <= 1 + TOLERANCE)).squeeze(-1),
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


@dataclass(frozen=True)
class Sphere(IsometricManifold):
    """Unit vectors in ``R^(dim + 1)``. The distance is ``radius`` times the angle between them."""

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
            "points on the sphere with geoopt.ManifoldParameter, or pass learn_inducing_locations=False.",
        )

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return half_angle(x, y, rowwise_l2) * (2 * self.radius)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return half_angle(x, y, pairwise_l2) * (2 * self.radius)

    def embed_prepared(self, x: Tensor) -> Tensor:
        return x if self.radius == 1 else x * self.radius

    def spectrum(self) -> RoundSpectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``."""
        return RoundSpectrum(self, Round(self.dim, antipodal=False), self.radius)

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.nn.functional.normalize(torch.randn(n, self.dim + 1, **options), dim=-1)

    def from_latlon(self, *, lat: Any, lon: Any) -> Tensor:
        """Points from degrees north and east.

        The points remember the index of pandas objects, and that they form a grid, so that a model pairs
        them with its targets by label and takes a gridded field as one function. A copy is a plain tensor.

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
        """Latitudes, and longitudes from -180 to 180, in degrees."""
        self._require_globe()
        first, second, up = self.prepare(as_floats(x, "the points")).unbind(-1)
        return torch.rad2deg(up.atan2(first.hypot(second))), torch.rad2deg(second.atan2(first))

    def _require_globe(self) -> None:
        if self.dim != 2:
            raise ValueError(f"Latitude and longitude describe Sphere(2), not {self!r}.")
