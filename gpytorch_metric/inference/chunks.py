"""Functions of very many points, in little memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..compute.sizes import chunk_entries
from .covariances import Covariance


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One number for each row of ``x``, from a function whose memory may grow with the rows that it gets."""
    parts = x.flatten(0, -2).split(max(chunk_entries(x.device) // (32 * x.shape[-1]), 1))
    try:
        values = [function(part) for part in parts]
    except ValueError:
        # Name the row among all the points, not within a chunk.
        function(x)
        raise
    if values[0].dim() > 1:
        raise ValueError("This model takes a mean and a noise without batches: one number for each point.")
    whole = [value.expand(len(part)) for value, part in zip(values, parts, strict=True)]
    return torch.cat(whole).view(x.shape[:-1])


@torch.no_grad()
def require_points(covariance: Covariance, points: Tensor) -> None:
    """Refuse what the covariance does not take, in little memory."""
    in_chunks(lambda part: covariance.prepare(part.double()).new_zeros((), dtype=torch.bool), points)
