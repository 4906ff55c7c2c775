"""The points of one scan, checked and padded to one tensor for all objects."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...compute.host import float64_device
from ...inputs import as_floats, as_tensor, require_finite, require_rows
from ...inputs.columns import column_names, in_column_order
from ...inputs.labels import aligned, axes_of
from .sensors import Sensor, coverage_of, point_covariances

#: Values for one object, or a sequence with those of each object of a batch.
PerObject = ArrayLike | Iterable[ArrayLike]
#: The variance of a range rate where none is given: that of a vehicle's radar, in metres and seconds.
DOPPLER_NOISE = 0.1**2
# In deviations of the noise. A larger coordinate is a marker, and would outweigh its point's tiny weight.
_LARGEST = 1e18
# The search for the densest group starts from this many points.
_SEEDS = 32
# The arguments of a step that may hold a value for each point.
_FOR_EACH_POINT = ("noise", "doppler", "doppler_noise")


class Scan(NamedTuple):
    """In float64."""

    #: ``(B, M, dim)``
    points: Tensor
    #: ``(B, M)``, one for a point and zero for padding.
    present: Tensor
    #: ``(B, M)``, the third coordinate of points that are tracked from above.
    heights: Tensor | None = None
    #: ``(B, M, dim, dim)``, each point's covariance, in place of the tracker's noise.
    noise: Tensor | None = None
    #: ``(B, M)``, range rates; NaN for a point without one.
    doppler: Tensor | None = None
    #: ``(B, M)``
    doppler_noise: Tensor | None = None
    #: ``(B, M)``, the height of the ground below each point.
    ground: Tensor | None = None
    #: ``(B, M)``, whether a point is beside a shadow or the field's edge, so that the body may go on unseen.
    cut: Tensor | None = None
    #: ``(B, 1, dim)``, or ``(B, 1, 3)`` beside heights.
    viewpoint: Tensor | None = None
    #: As ``viewpoint``.
    sensor_velocity: Tensor | None = None

    @property
    def sensor(self) -> Tensor | None:
        """``(B, 1, dim)``, the sensor's position in the tracker's dimensions."""
        return None if self.viewpoint is None else self.viewpoint[..., : self.points.shape[-1]]

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Scan":
        others = (None if field is None else change(field) for field in self[2:])
        return Scan(change(self.points), change(self.present), *others)

    def of(self, objects: slice | Tensor) -> "Scan":
        return self._mapped(lambda field: field[objects])

    def to(self, device: torch.device) -> "Scan":
        return self._mapped(lambda field: field.to(device))

    def copy(self) -> "Scan":
        """A scan that later writes to the user's arrays do not reach."""
        return self._mapped(lambda field: field.detach().clone())

    def shared_out(self, rows: Tensor) -> "Scan":
        """A scan of one object as that of a batch, whose points are ``rows`` ``(B, M)``, padded with -1."""
        index = torch.where(rows < 0, rows[:, :1], rows).clamp_min(0)
        each = (None if field is None else field[0, index] for field in self[2:-2])
        common = (None if field is None else field.expand(len(rows), -1, -1) for field in self[-2:])
        return Scan(self.points[0, index], (rows >= 0).to(self.present), *each, *common)


class Sensing(NamedTuple):
    """The keyword arguments of a step, as the user gave them."""

    sensor: Sensor | ArrayLike | None = None
    noise: PerObject | None = None
    doppler: PerObject | None = None
    sensor_velocity: ArrayLike | None = None
    doppler_noise: PerObject | None = None

    def in_order_of(self, points: PerObject) -> "Sensing":
        """With the values of each point in the order of the points' index, where both have one."""
        return self._replace(
            **{name: by_index(getattr(self, name), points, name) for name in _FOR_EACH_POINT}
        )


def by_index(values: Any, points: PerObject, name: str) -> Any:
    """Labelled values in the order of a scan's rows, or of each object's."""
    if isinstance(points, list | tuple) and isinstance(values, list | tuple) and len(points) == len(values):
        if not (points and axes_of(points[0])):
            return values
        return [by_index(each, part, name) for each, part in zip(values, points, strict=True)]
    return aligned(values, axes_of(points)[:1], name) if getattr(points, "ndim", 0) == 2 else values


class Layout(NamedTuple):
    """The points that a tracker takes."""

    dim: int
    #: Whether points in the plane may come with a height.
    heights: bool = False
    #: See ``Progress``.
    columns: list[str] | None = None

    def by_name(self, values: ArrayLike) -> ArrayLike:
        """The columns x, y and z of a data frame or a row, or else those of the first data frame."""
        labels = list(getattr(values, "columns", getattr(values, "keys", tuple)()))
        names = [str(label).strip().lower() for label in labels]
        wanted = [axis for axis in "xyz"[: self.dim + self.heights] if names.count(axis) == 1]
        if wanted[: self.dim] == list("xyz"[: self.dim]):
            return values[[labels[names.index(axis)] for axis in wanted]]  # type: ignore[index, call-overload]
        return in_column_order(values, self.columns)

    def points(self, values: ArrayLike, name: str, device: torch.device | None) -> Tensor:
        """Points ``(M, dim)``, not yet checked for NaN. One point may be flat, and none may be ``[]``."""
        points, widths = as_floats(self.by_name(values), name, device), (self.dim, self.dim + self.heights)
        if points.dim() == 1 and len(points) in (0, *widths):
            return points.reshape(-1, len(points) or self.dim)
        if points.dim() != 2 or points.shape[1] not in widths:
            raise ValueError(
                f"{name} must have shape (M, {self.dim}){' or (M, 3)' * self.heights}, not "
                f"{tuple(points.shape)}. Give one row for each point; for several objects, build the "
                "tracker with objects= and give each its own points."
            )
        return points

    def parts(self, values: PerObject, objects: int | None, device: torch.device | None) -> list[Tensor]:
        """The points of each object of a batch, or of the only one."""
        if objects is None:
            return [self.points(values, "points", device)]  # type: ignore[arg-type]
        parts: Sequence = list(values) if isinstance(values, Iterable) else [values]
        if parts and (len(parts) != objects or getattr(values, "ndim", 3) == 2):
            raise ValueError(
                f"The tracker has {objects} objects. Give a sequence with the points of each, or share "
                "out one scan with update(points, assign(points))."
            )
        parts = parts or [[]] * objects
        return [self.points(part, f"The points of object {i}", device) for i, part in enumerate(parts)]


def first_columns(values: PerObject) -> list[str] | None:
    """The column names of a scan, or of the first data frame among the objects' points."""
    parts = values if isinstance(values, list | tuple) else [values]
    return next((column_names(part) for part in parts if hasattr(part, "columns")), None)


def rows_by_label(labels: ArrayLike, count: int, objects: int, device: torch.device) -> Tensor:
    """``(objects, M)``, the rows of each object's points, padded with -1. The label -1 is no object's."""
    labels = as_tensor(labels, "labels").to(device)
    if labels.shape != (count,):
        raise ValueError(f"There are {count} points, but labels has shape {tuple(labels.shape)}.")
    known = (labels >= -1) & (labels < objects) & (labels == labels.long())
    require_rows(known, "labels", lambda i: f"is {labels[i]}. Give -1, or an object below {objects}.")
    counts = torch.bincount(labels.long() + 1, minlength=objects + 1).tolist()
    return pad_sequence(list(labels.argsort(stable=True).split(counts))[1:], True, -1)


def _each_point(values: PerObject, name: str, parts: list[Tensor], batched: bool) -> list[Tensor]:
    """What is given for the whole scan, or for each object, as a tensor for each object."""
    each: Sequence = [values] * len(parts)
    if (
        batched
        and isinstance(values, Sized)
        and isinstance(values, Iterable)
        and getattr(values, "ndim", True)
    ):
        each = list(values)
        if len(each) != len(parts):
            raise ValueError(f"{name} must be one number, or have an entry for each of {len(parts)} objects.")
    return [as_floats(entry, name).detach().to(parts[0].device).double() for entry in each]


def _numbers(values: Tensor, count: int, name: str) -> Tensor:
    if values.shape not in ((), (count,)):
        raise ValueError(f"There are {count} points, but {name} has shape {tuple(values.shape)}.")
    return values.expand(count)


def _variances(values: Tensor, count: int, name: str) -> Tensor:
    values = _numbers(values, count, name)
    require_rows(
        (values > 0) & values.isfinite(), name, lambda i: f"is {values[i]:g}. Give a variance above 0."
    )
    return values


def _covariances(values: Tensor, points: Tensor, dim: int) -> Tensor:
    count, width = points.shape
    if values.dim() < 2:
        identity = torch.eye(dim, dtype=values.dtype, device=values.device)
        return _variances(values, count, "noise")[:, None, None] * identity
    if values.shape[-2:] not in ((dim, dim), (width, width)) or values.shape[:-2] not in ((), (count,)):
        raise ValueError(
            f"noise must be a variance or a {dim} x {dim} covariance matrix, for the scan or for each of its "
            f"{count} points, not of shape {tuple(values.shape)}."
        )
    values = values[..., :dim, :dim].expand(count, dim, dim)
    symmetric = torch.linalg.matrix_norm(values - values.mT) <= 1e-5 * torch.linalg.matrix_norm(values)
    valid = symmetric & (torch.linalg.cholesky_ex(values).info == 0)
    require_rows(valid, "noise", lambda _: "is no covariance. Give a symmetric, positive definite matrix.")
    return values


def _range_rates(values: Tensor, count: int) -> Tensor:
    values = _numbers(values, count, "doppler")
    require_rows(~values.isinf(), "doppler", lambda _: "is infinite. Give NaN for a point without a rate.")
    return values


def _sensor_vector(values: ArrayLike | None, name: str, layout: Layout, scan: Scan) -> Tensor | None:
    if values is None:
        return None
    vector = as_floats(layout.by_name(values), name)
    width = 3 if layout.heights and vector.shape[-1:] == (3,) else layout.dim
    return per_object(vector, (width,), len(scan.points), name)[:, None].to(scan.points.device)


def _with_sensor(scan: Scan, sensing: Sensing, layout: Layout, noise: float) -> tuple[Scan, float]:
    """The scan with what its sensor tells, and the variance of that sensor's range rates."""
    sensor, velocity, doppler_noise = sensing.sensor, sensing.sensor_velocity, DOPPLER_NOISE
    position = sensor.position if isinstance(sensor, Sensor) else sensor
    scan = scan._replace(viewpoint=_sensor_vector(position, "sensor", layout, scan))
    if isinstance(sensor, Sensor) and scan.sensor is not None:
        offsets = scan.points - scan.sensor
        scan = scan._replace(
            noise=point_covariances(sensor, offsets, noise), cut=coverage_of(sensor).at_edge(offsets)
        )
        velocity = sensor.velocity if velocity is None else velocity
        doppler_noise = doppler_noise if sensor.doppler_deviation is None else sensor.doppler_deviation**2
    return scan._replace(
        sensor_velocity=_sensor_vector(velocity, "sensor_velocity", layout, scan)
    ), doppler_noise


def as_scan(parts: list[Tensor], sensing: Sensing, layout: Layout, noise: float, batched: bool) -> Scan:
    """Check and pad the points, whose coordinates have about the variance ``noise``."""
    dim, limit = layout.dim, _LARGEST * math.sqrt(noise)
    width = min((part.shape[1] for part in parts if len(part)), default=dim) if layout.heights else dim
    scan = padded([p if p.shape[1] == width else p[:, :width].reshape(len(p), width) for p in parts])
    points = scan.points[0] if len(parts) == 1 else scan.points
    if not torch.linalg.vector_norm(points.detach()).item() < limit:
        require_finite(points, "the points", row_dims=1)
        require_rows(
            (points.abs() < limit).all(-1),
            "the points",
            lambda i: f"is {points[i].tolist()}, too large for a measurement. Drop the missing returns.",
        )
    if width > dim:
        scan = scan._replace(points=scan.points[..., :dim], heights=scan.points[..., dim])
    scan, doppler_noise = _with_sensor(scan, sensing, layout, noise)
    if sensing.noise is not None:
        each = zip(_each_point(sensing.noise, "noise", parts, batched), parts, strict=True)
        scan = scan._replace(
            noise=pad_sequence([_covariances(entry, part, dim) for entry, part in each], True)
        )
    if sensing.doppler is None:
        return scan
    if sensing.sensor is None:
        raise ValueError(
            "A range rate is measured along the ray from the sensor. Give sensor= with doppler=."
        )
    counts = [len(part) for part in parts]
    rates = map(_range_rates, _each_point(sensing.doppler, "doppler", parts, batched), counts)
    given = doppler_noise if sensing.doppler_noise is None else sensing.doppler_noise
    each_noise = zip(_each_point(given, "doppler_noise", parts, batched), counts, strict=True)
    return scan._replace(
        doppler=pad_sequence(list(rates), True, math.nan),
        doppler_noise=pad_sequence([_variances(*pair, "doppler_noise") for pair in each_noise], True, 1.0),
    )


def result_type(parts: list[Tensor], noise: float) -> torch.dtype:
    """The widest float type of the first points, with a warning if their rounding exceeds the noise."""
    parts = [part for part in parts if len(part)]
    spacing, dtype = max(
        ((torch.finfo(p.dtype).eps * p.abs().max().item(), p.dtype) for p in parts), key=itemgetter(0)
    )
    if spacing > math.sqrt(noise):
        warnings.warn(
            f"At these coordinates {dtype} rounds by up to {spacing:.2g}, which is more than the noise. "
            "Read the points as float64, or subtract a nearby origin before the conversion.",
            stacklevel=5,
        )
    return reduce(torch.promote_types, (part.dtype for part in parts))


def padded(parts: list[Tensor]) -> Scan:
    """One object's points in each row."""
    if len(parts) == 1:
        points = parts[0].double().unsqueeze(0)
        present = points.new_ones(points.shape[:2])
    else:
        points = pad_sequence([part.double() for part in parts], batch_first=True)
        counts = points.new_tensor([part.shape[0] for part in parts])
        present = (torch.arange(points.shape[1], device=points.device) < counts[:, None]).double()
    return Scan(points, present)


def per_object(values: ArrayLike, shape: tuple[int, ...], objects: int, name: str) -> Tensor:
    """One value for all objects, or one for each, as ``(objects, *shape)``."""
    tensor = as_floats(values, name).detach()
    tensor = tensor.to(float64_device(tensor.device)).double()
    if tensor.shape not in (shape, (objects, *shape)):
        raise ValueError(
            f"{name} must have shape {shape}, or {(objects, *shape)} for each object its own, not "
            f"{tuple(tensor.shape)}."
        )
    require_finite(tensor, name, row_dims=len(shape))
    return tensor.expand(objects, *shape).clone()


def median(values: Tensor, present: Tensor) -> Tensor:
    """Over the points that are present, along dimension 1; zero if there are none."""
    return torch.where(present > 0, values, torch.nan).nanquantile(0.5, 1, keepdim=True).nan_to_num()


def densest(scan: Scan, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The mean ``(B, dim)`` of the largest group that fits in about ``radius``, and its mask ``(B, M)``."""
    count = scan.present.sum(-1, keepdim=True).long()
    rows = torch.arange(_SEEDS, device=count.device) * count // _SEEDS
    centres = scan.points.take_along_dim(rows[..., None], 1)
    # The seeds lie on the boundary, so the first groups must span a diameter.
    for reach in (2.0, 1.3):
        distances = torch.linalg.vector_norm(centres[:, :, None] - scan.points[:, None], dim=-1)
        groups = scan.present[:, None] * (distances < reach * radius[..., None])
        sizes = groups.sum(-1, keepdim=True)
        centres = torch.where(sizes > 0, groups @ scan.points / sizes.clamp_min(1), centres)
    best = sizes.argmax(1, keepdim=True)
    return centres.take_along_dim(best, 1)[:, 0], groups.take_along_dim(best, 1)[:, 0] > 0


def middle(scan: Scan) -> tuple[Tensor, Tensor]:
    """The mean ``(B, dim)`` of the points not far from the others, and their shares ``(B, M, 1)``."""
    present = scan.present.unsqueeze(-1)
    distances = torch.linalg.vector_norm(scan.points - median(scan.points, present), dim=-1, keepdim=True)
    near = present * (distances <= 4 * median(distances, present))
    shares = near / near.sum(1, keepdim=True).clamp_min(1)
    return (shares * scan.points).sum(1), shares
