"""What users pass to ``exp``, ``log`` and ``mean``, checked and in float64."""

from typing import Any

import torch
from torch import Tensor

from ...inputs import as_floats, require_finite, require_rows
from ...inputs.labels import aligned
from ...inputs.pairs import axes_of_points
from ..tolerance import tolerance
from .base import Geodesics

# A vector may stray from the tangent space by this many roundings of its point.
_ROUNDINGS = 64


def require_matching(x: Tensor, other: Tensor, name: str) -> None:
    """Refuse rows that are not one for each point."""
    pairs = zip(x.shape[::-1], other.shape[::-1], strict=False)
    if x.shape[-1] != other.shape[-1] or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, and {name} has shape {tuple(other.shape)}. Give a row of "
            f"{x.shape[-1]} numbers, in the points' own coordinates, for each point or one for all."
        )


def tangent_velocities(geodesics: Geodesics, x: Tensor, vectors: Tensor) -> Tensor:
    """The velocities of tangent vectors at float64 points. More than rounding out of the space is refused."""
    require_matching(x, vectors, "v")
    require_finite(vectors, "v", row_dims=1)
    given = vectors.double() / geodesics.units(x)
    velocities = geodesics.tangent_part(x, given)
    stray, length, size = (rows.detach().norm(dim=-1) for rows in (given - velocities, given, x))
    require_rows(
        stray <= 4 * tolerance(vectors) * length + _ROUNDINGS * torch.finfo(vectors.dtype).eps * size,
        "v",
        lambda _: (
            "is not tangent at its point. Take vectors from space.log, or from components by "
            "space.tangent_frame(x).vectors(components)."
        ),
    )
    return velocities


def shares(weights: Any, given: Any, x: Tensor) -> Tensor:
    """Weights ``(..., n, 1)`` that sum to one, for the points ``x`` that were read from ``given``."""
    if not x.shape[-2]:
        raise ValueError("A mean needs at least one point, but x has none.")
    if weights is None:
        return torch.full_like(x[..., :1], 1 / x.shape[-2])
    weights = as_floats(aligned(weights, axes_of_points(given), "weights"), "weights", x.device).double()
    pairs = zip(x.shape[-2::-1], weights.shape[::-1], strict=False)
    if weights.shape[-1:] != x.shape[-2:-1] or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, and the weights have shape {tuple(weights.shape)}. Give one "
            "weight for each point."
        )
    require_finite(weights, "weights")
    require_rows(weights >= 0, "weights", lambda _: "is negative. A mean takes weights of at least zero.")
    totals = weights.sum(-1, keepdim=True)
    require_rows(totals[..., 0] > 0, "weights", lambda _: "sums to zero. Give some point a positive weight.")
    return (weights / totals).unsqueeze(-1)
