"""Where a sensor is, what it covers, and how precise it is."""

import math
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...inputs import as_floats, require_finite
from .geometry import TINY
from .numbers import as_number

# A point within this share of its range from the edge of the field may have neighbours beyond that edge.
_EDGE = 0.01


class Coverage(NamedTuple):
    """What a scan can show, apart from the sensor's position."""

    heading: float = 0.0
    field_of_view: float = 2 * math.pi
    max_range: float = math.inf
    name: str | None = None

    def depth(self, bearings: Any, ranges: Any) -> Any:
        """How far within the field each place is, as a share of its range; below zero outside."""
        within_range = self.max_range / (ranges + TINY) - 1
        if self.field_of_view >= 2 * math.pi:
            return within_range
        off_axis = abs((bearings - self.heading + math.pi) % (2 * math.pi) - math.pi)
        return within_range.clip(max=self.field_of_view / 2 - off_axis)

    def is_of_sensor(self, other: "Coverage") -> bool:
        """Whether one sensor made both scans. Without names, it has one field and looks about one way."""
        if self.name is not None or other.name is not None:
            return self.name == other.name
        turn = abs(math.remainder(self.heading - other.heading, 2 * math.pi))
        return self[1:] == other[1:] and turn <= self.field_of_view / 2

    def at_edge(self, offsets: Tensor) -> Tensor | None:
        """Which points ``(..., dim)`` from the sensor lie at the edge of the field, if that has one."""
        if self.field_of_view >= 2 * math.pi and self.max_range == math.inf:
            return None
        x, y = offsets[..., 0], offsets[..., 1]
        return self.depth(torch.atan2(y, x), torch.hypot(x, y)).abs() < _EDGE


def _vector(values: ArrayLike, name: str) -> Any:
    vector = as_floats(values, name)
    if vector.shape[-1:] not in ((2,), (3,)):
        raise ValueError(f"{name} must have 2 or 3 coordinates, not the shape {tuple(vector.shape)}.")
    require_finite(vector, name, row_dims=1)
    # A row of a data frame keeps its labels, by which the tracker orders it.
    return values.copy() if hasattr(values, "keys") else vector.detach().clone()  # type: ignore[union-attr]


class Sensor:
    """A sensor at the time of one scan. It goes where ``sensor=`` does.

    A scan is evidence that an object is absent only within the field of view and the range, and is compared
    only with earlier scans of the same sensor.

    >>> ahead = gm.tracking.Sensor([0, 0, 1.8], heading=0.0, field_of_view=1.0, max_range=80, name="front")
    >>> gm.tracking.MultiTracker.on_road(0.1**2).step([], time=12.5, sensor=ahead).time
    12.5

    :param position: ``(dim,)``, in the axes of the points. On a road it may have a height.
    :param heading: The middle of the field, in radians from the x axis towards the y axis.
    :param field_of_view: The field's whole width, in radians.
    :param max_range: How far the sensor detects objects, in the plane of x and y.
    :param name: Tells one sensor's scans from another's. Unnamed sensors are told apart by their fields.
    :param velocity: ``(dim,)``, the sensor's velocity, if the range rates are relative to it.
    :param range_deviation: The standard deviation of a point along its ray; by default the tracker's noise.
    :param bearing_deviation: The standard deviation of a point's direction, in radians.
    :param doppler_deviation: The standard deviation of a range rate.
    :raises ValueError: If a value is not finite or out of range, such as an angle in degrees.
    :raises TypeError: If the name is no text.
    """

    def __init__(
        self,
        position: ArrayLike,
        heading: float = 0.0,
        field_of_view: float = 2 * math.pi,
        max_range: float = math.inf,
        name: str | None = None,
        *,
        velocity: ArrayLike | None = None,
        range_deviation: float | None = None,
        bearing_deviation: float | None = None,
        doppler_deviation: float | None = None,
    ) -> None:
        angle = as_floats(heading, "heading")
        if angle.numel() != 1 or not angle.isfinite():
            raise ValueError(f"heading must be one finite angle in radians, not {heading!r}.")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be text, not {name!r}. Give str(name).")
        self.position, self.heading = _vector(position, "position"), angle.item()
        self.field_of_view, self.name = as_number(field_of_view, "field_of_view"), name and str(name)
        if round(self.field_of_view, 1) > round(2 * math.pi, 1):
            raise ValueError(f"field_of_view is {field_of_view}, more than a full turn. Give it in radians.")
        self.max_range = math.inf if max_range == math.inf else as_number(max_range, "max_range")
        self.velocity = None if velocity is None else _vector(velocity, "velocity")
        deviations = {"range": range_deviation, "bearing": bearing_deviation, "doppler": doppler_deviation}
        self.range_deviation, self.bearing_deviation, self.doppler_deviation = (
            None if value is None else as_number(value, f"{kind}_deviation")
            for kind, value in deviations.items()
        )

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Sensor({', '.join(given)})"


def coverage_of(sensor: object) -> Coverage:
    """A bare position, or none, sees all round."""
    if not isinstance(sensor, Sensor):
        return Coverage()
    return Coverage(sensor.heading, sensor.field_of_view, sensor.max_range, sensor.name)


def point_covariances(sensor: Sensor, offsets: Tensor, noise: float) -> Tensor | None:
    """``(..., dim, dim)`` for points at ``offsets`` from the sensor, if that has deviations of its own."""
    if sensor.range_deviation is None and sensor.bearing_deviation is None:
        return None
    ranges = torch.linalg.vector_norm(offsets, dim=-1)[..., None, None]
    along = noise if sensor.range_deviation is None else sensor.range_deviation**2
    across: Tensor | float = noise
    if sensor.bearing_deviation is not None:
        across = (ranges.square() + along) * sensor.bearing_deviation**2
    on_ray = offsets[..., None] * offsets[..., None, :] / (ranges.square() + TINY)
    identity = torch.eye(offsets.shape[-1], dtype=offsets.dtype, device=offsets.device)
    return along * on_ray + across * (identity - on_ray)
