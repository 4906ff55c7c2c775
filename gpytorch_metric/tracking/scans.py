"""The points of one scan, checked and padded to one tensor for all objects."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..inputs import as_floats, require_finite


class Scan(NamedTuple):
    """In float64."""

    #: ``(B, M, dim)``
    points: Tensor
    #: ``(B, M)``, one for a point and zero for padding.
    present: Tensor
    #: ``(B, 1, dim)``
    sensor: Tensor | None = None

    def of(self, objects: slice) -> "Scan":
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


def padded(parts: list[Tensor]) -> Scan:
    """One object's points in each row."""
    if len(parts) == 1:
        points = parts[0].double().unsqueeze(0)
        present = points.new_ones(points.shape[:2])
    else:
        points = pad_sequence([part.double() for part in parts], batch_first=True)
        counts = points.new_tensor([part.shape[0] for part in parts])
        present = (torch.arange(points.shape[1], device=points.device) < counts[:, None]).double()
    require_finite(points[0] if len(parts) == 1 else points, "the points", row_dims=1)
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


def middle(scan: Scan) -> tuple[Tensor, Tensor]:
    """The mean ``(B, dim)`` of the points not far from the others, and their shares ``(B, M, 1)``."""
    present = scan.present.unsqueeze(-1)
    distances = torch.linalg.vector_norm(scan.points - _median(scan.points, present), dim=-1, keepdim=True)
    near = present * (distances <= 4 * _median(distances, present))
    shares = near / near.sum(1, keepdim=True).clamp_min(1)
    return (shares * scan.points).sum(1), shares
