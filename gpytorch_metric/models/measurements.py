"""Read a ``Gradient`` or an ``Average``, with its targets, into rows that each measure one number."""

from typing import Any

import torch
from torch import Tensor

from ..compute.batches import unexpand
from ..compute.sizes import require_memory
from ..inference.covariances import Covariance, picked
from ..inference.noise import as_variances
from ..inference.rows import Functionals
from ..inputs import as_floats, data, require_rows
from ..spaces.tolerance import TOLERANCE
from ..special.tangent_frames import Frame
from .dataset import Dataset

# A vector that should be zero is all rounding, and points anywhere.
_ROUNDING = 1e-14
_EARLIER_NUMBERS = 1024
# The frames, the sites and their prepared form hold about this many D x D matrices for each point.
_FRAME_COPIES = 16


def frame_at(covariance: Covariance, columns: list[int] | None, x: Tensor) -> Frame:
    """The tangent frames of the kernel's spaces at ``x``. Columns that no curved space takes are flat."""
    x, every = unexpand(x, 2).double(), list(range(x.shape[-1]))
    require_memory(
        _FRAME_COPIES * x.numel() * len(every),
        x,
        f"The gradients at {x.shape[:-1].numel():,} points of {len(every):,} coordinates",
        "Pass fewer points at a time.",
    )
    parts, flat = [], set(every)
    for factor, space in covariance.factors(picked(every, columns)):
        if not space.is_flat and flat.issuperset(factor):
            parts.append((factor, space.tangent_frame(x[..., factor])))
            flat -= set(factor)
    if flat:
        parts.append((sorted(flat), Frame.flat(x[..., sorted(flat)])))
    return Frame.of_product(parts, len(every))


@torch.no_grad()
def require_tangent(frame: Frame, vectors: Tensor, earlier: Tensor | None) -> None:
    """Refuse new ``vectors`` that point out of the space, on their own scale or that of ``earlier`` data."""
    if not vectors.numel():
        return
    stray = torch.linalg.vector_norm(vectors - frame.vectors(frame.components(vectors)), dim=-1).nan_to_num()
    lengths = torch.linalg.vector_norm(vectors.double(), dim=-1).nan_to_num().expand_as(stray)
    usual = lengths.mean()
    if earlier is not None and earlier.numel():
        usual = usual.maximum(earlier.flatten()[-_EARLIER_NUMBERS:].nan_to_num().abs().mean())
    allowed = TOLERANCE * lengths.clamp_min(usual) + _ROUNDING
    require_rows(
        stray <= allowed,
        "y",
        lambda index: (
            f"is not tangent to the space at its point: it has length {lengths[index].item():.3g}, of which "
            f"{stray[index].item():.3g} points out of it. Project it, as space.to_geoopt().proju(x, y) does; "
            "on the globe, build it with from_east_north."
        ),
    )


def gradient_data(x: Tensor, frame: Frame, y: Any, noise: Any, earlier: Tensor | None) -> Dataset:
    """A row for each component of the gradients ``y`` at ``x``, with a ``noise`` for each point if any.

    :param earlier: The slopes that the model holds.
    """
    y, (dimension, width) = as_floats(y, "y", x.device), frame.axes.shape[-2:]
    y = data.as_targets(y.unsqueeze(-1) if width == 1 and y.dim() < x.dim() else y, x, tasks=width)
    require_tangent(frame, y, earlier)
    targets = frame.components(y).flatten(-2).to(y.dtype)
    if noise is not None:
        # Only on a flat space are the directions of the rows the user's own columns.
        noise = as_variances(noise, x, width if dimension == width else 1)
        noise = noise if noise.shape[-1] > x.shape[-2] else noise.repeat_interleave(dimension, -1)
    rows, functionals = Functionals.slopes(x, frame.velocities)
    return Dataset((rows,), targets, noise, None, functionals)


def average_data(x: Tensor, weights: Tensor, y: Any, noise: Any) -> Dataset:
    """A row for each average of the points ``x`` ``(..., k, m, D)``."""
    rows, functionals = Functionals.averages(x, weights)
    y = torch.atleast_1d(as_floats(y, "y", x.device))
    if rows.shape[-2] not in y.shape[-2:]:
        raise ValueError(
            f"x makes {rows.shape[-2]} averages of {x.shape[-2]} points each, but y has shape "
            f"{tuple(y.shape)}. Pass one value for each average."
        )
    noise = None if noise is None else as_variances(noise, rows)
    return Dataset((rows,), data.as_targets(y, rows), noise, None, functionals)
