"""The points of one scan, checked and padded to one tensor for all objects."""

import math
import warnings
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..inputs import as_floats, as_tensor, require_finite, require_rows

# In deviations of the noise. A larger coordinate is a marker, and would outweigh its point's tiny weight.
_LARGEST = 1e18
# The search for the densest group starts from this many points.
_SEEDS = 32


class Scan(NamedTuple):
    """In float64."""

    #: ``(B, M, dim)``
    points: Tensor
    #: ``(B, M)``, one for a point and zero for padding.
    present: Tensor
    #: ``(B, 1, dim)``
    sensor: Tensor | None = None

    def of(self, objects: slice | Tensor) -> "Scan":
        return Scan(
            self.points[objects],
            self.present[objects],
            self.sensor if self.sensor is None else self.sensor[objects],
        )

    def to(self, device: torch.device) -> "Scan":
        return Scan(
            self.points.to(device),
            self.present.to(device),
            self.sensor if self.sensor is None else self.sensor.to(device),
        )


def as_points(values: Any, dim: int, name: str, device: torch.device | None) -> Tensor:
    """Points ``(M, dim)``, not yet checked for NaN. One point may be flat, and none may be ``[]``."""
    points = as_floats(values, name, device)
    if points.shape in ((0,), (dim,)):
        return points.reshape(-1, dim)
    if points.dim() != 2 or points.shape[1] != dim:
        raise ValueError(
            f"{name} must have shape (M, {dim}), not {tuple(points.shape)}. Give one row for each point; for "
            "several objects, build the tracker with objects= and give each its own points."
        )
    return points


def as_parts(points: Any, dim: int, objects: int | None, device: torch.device | None) -> list[Tensor]:
    """The points of each object of a batch, or of the only one."""
    if objects is None:
        return [as_points(points, dim, "points", device)]
    points = points if hasattr(points, "__len__") else list(points)
    if not len(points):
        points = [[]] * objects
    if len(points) != objects or getattr(points, "ndim", 3) == 2:
        raise ValueError(
            f"The tracker has {objects} objects. Give a sequence with the points of each, or share "
            "out one scan with update(points, assign(points))."
        )
    return [as_points(part, dim, f"The points of object {i}", device) for i, part in enumerate(points)]


def by_label(points: Tensor, labels: Any, objects: int) -> list[Tensor]:
    """The points of each object, without those that have the label -1."""
    require_finite(points, "the points", row_dims=1)
    labels = as_tensor(labels, "labels").to(points.device)
    if labels.shape != points.shape[:1]:
        raise ValueError(f"There are {len(points)} points, but labels has shape {tuple(labels.shape)}.")
    known = (labels >= -1) & (labels < objects) & (labels == labels.long())
    require_rows(known, "labels", lambda i: f"is {labels[i]}. Give -1, or an object below {objects}.")
    counts = torch.bincount(labels.long() + 1, minlength=objects + 1).tolist()
    return list(points[labels.argsort(stable=True)].split(counts))[1:]


def as_scan(parts: list[Tensor], sensor: Any, noise: float) -> Scan:
    """Check and pad the points, whose coordinates have the variance ``noise``."""
    scan, limit = padded(parts), _LARGEST * math.sqrt(noise)
    points = scan.points[0] if len(parts) == 1 else scan.points
    if not torch.linalg.vector_norm(points.detach()).item() < limit:
        require_finite(points, "the points", row_dims=1)
        require_rows(
            (points.abs() < limit).all(-1),
            "the points",
            lambda i: f"is {points[i].tolist()}, too large for a measurement. Drop the missing returns.",
        )
    if sensor is None:
        return scan
    sensor = per_object(sensor, points.shape[-1:], len(parts), "sensor")
    return scan._replace(sensor=sensor[:, None].to(points.device))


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


def per_object(values: Any, shape: tuple[int, ...], objects: int, name: str) -> Tensor:
    """One value for all objects, or one for each, as ``(objects, *shape)``."""
    tensor = as_floats(values, name).detach().double()
    if tensor.shape not in (shape, (objects, *shape)):
        raise ValueError(
            f"{name} must have shape {shape}, or {(objects, *shape)} for each object its own, not "
            f"{tuple(tensor.shape)}."
        )
    require_finite(tensor, name, row_dims=len(shape))
    return tensor.expand(objects, *shape).clone()


def _median(values: Tensor, present: Tensor) -> Tensor:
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
    distances = torch.linalg.vector_norm(scan.points - _median(scan.points, present), dim=-1, keepdim=True)
    near = present * (distances <= 4 * _median(distances, present))
    shares = near / near.sum(1, keepdim=True).clamp_min(1)
    return (shares * scan.points).sum(1), shares
