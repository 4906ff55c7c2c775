"""Pick rows of points, and find those that come in runs, as the components of a vector do."""

import numpy as np
import torch
from torch import Tensor


def rows_at(values: Tensor, rows: Tensor) -> Tensor:
    """``values[rows]``, in half the time."""
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def run_length(points: Tensor) -> int:
    """The largest ``d`` such that rows ``(..., N, D)`` are equal in groups of ``d``, in every batch."""
    differ = (points[..., 1:, :] != points[..., :-1, :]).any(-1)
    starts = torch.atleast_2d(differ).flatten(0, -2).any(0).cpu().numpy().nonzero()[0] + 1
    return int(np.gcd.reduce(starts, initial=points.shape[-2]))
