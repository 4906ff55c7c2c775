"""Pick rows of points, and find those that repeat or come in runs."""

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


def distinct_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct one among ``values`` ``(n, D)``, and each row's number among those.

    ``torch.unique`` with a ``dim`` compares rows one by one, which is far slower.
    """
    numbers, count = values.new_zeros(len(values), dtype=torch.long), min(len(values), 1)
    rows, firsts = torch.arange(len(values), device=values.device), numbers[:count]
    for column in values.unbind(-1):
        if not column.equal(column[firsts][numbers]):
            levels = column.unique(return_inverse=True)[1]
            kinds, numbers = (levels * count + numbers).unique(return_inverse=True)
            count = len(kinds)
            firsts = rows.new_full((count,), len(values)).scatter_reduce_(0, numbers, rows, "amin")
    return firsts, numbers
