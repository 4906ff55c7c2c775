"""Unit quaternions, scalar first, and the rotations of 3-D space that they stand for."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require_order(names: Sequence[str] | None, scalar_first: bool) -> None:
    """Refuse columns with names such as ``qw`` or ``pose.x`` that contradict ``scalar_first``."""
    places = zip(*(name.lower() for name in names or ()), strict=False)
    letters = next(("".join(place) for place in places if len(set(place)) > 1), "")
    if sorted(letters) == list("wxyz") and letters != (expected := "wxyz" if scalar_first else "xyzw"):
        raise ValueError(
            f"The quaternions have the columns {names}, but scalar_first={scalar_first} stands for the "
            f"order {', '.join(expected)}. Change it, or put the columns in that order."
        )


def with_scalar_first(quaternions: Tensor, scalar_first: bool) -> Tensor:
    """Quaternions in either order as ``(w, x, y, z)``."""
    return quaternions if scalar_first else quaternions.roll(1, -1)


def to_rotations(quaternions: Tensor) -> Tensor:
    """Row-major rotation matrices, ``(..., 9)``. Either sign gives the same bits."""
    w, x, y, z = quaternions.unbind(-1)
    xx, yy, zz, xy, xz, yz, wx, wy, wz = x * x, y * y, z * z, x * y, x * z, y * z, w * x, w * y, w * z
    rows = (
        (0.5 - yy - zz, xy - wz, xz + wy),
        (xy + wz, 0.5 - xx - zz, yz - wx),
        (xz - wy, yz + wx, 0.5 - xx - yy),
    )
    return 2 * torch.stack([entry for row in rows for entry in row], -1)


def from_rotations(rotations: Tensor) -> Tensor:
    """The quaternions of row-major rotation matrices, each with its largest entry positive."""
    a, b, c, d, e, f, g, h, i = rotations.unbind(-1)
    wx, wy, wz, xy, xz, yz = h - f, c - g, d - b, b + d, c + g, f + h
    rows = (
        (1 + a + e + i, wx, wy, wz),
        (wx, 1 + a - e - i, xy, xz),
        (wy, xy, 1 - a + e - i, yz),
        (wz, xz, yz, 1 - a - e + i),
    )
    # This is 4 q q'. Its longest row is far from zero at every angle.
    outer = torch.stack([entry for row in rows for entry in row], -1).unflatten(-1, (4, 4))
    longest = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)
    row = outer.gather(-2, longest[..., None, None].expand(*longest.shape, 1, 4)).squeeze(-2)
    return row / torch.linalg.vector_norm(row, dim=-1, keepdim=True)


def from_rotation_vectors(vectors: Tensor) -> Tensor:
    """The quaternions of axes times angles in radians."""
    half = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) / 2
    return torch.cat((half.cos(), vectors * torch.sinc(half / torch.pi) / 2), -1)
