"""Read collections of samples that differ in size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...inputs import as_floats, require_finite, require_rows


def as_ragged(rows: Any, name: str) -> list[Tensor]:
    """A list of arrays, or the rows of one array, as finite tensors."""
    # Iterating over a data frame would give its column names.
    rows = rows.to_numpy() if hasattr(rows, "columns") else rows
    tensors = [as_floats(row, f"{name}[{index}]") for index, row in enumerate(rows)]
    for index, tensor in enumerate(tensors):
        if not tensor.dim():
            raise ValueError(
                f"Row {index} of {name} is one number, but must be a whole set of them. For a single set, "
                f"pass [{name}]."
            )
        require_finite(tensor, f"{name}[{index}]", row_dims=tensor.dim() - 1)
    return tensors


def stacked(rows: list[Tensor], width: int) -> Tensor:
    """The rows as points, even if there are none."""
    return torch.stack(rows) if rows else torch.empty(0, width, dtype=torch.float64)


def weighted_samples(samples: Any, weights: Any, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each distribution, weights ``(n,)`` that sum to one and locations ``(n, dim)``."""
    samples = as_ragged(samples, "samples")
    weights = [s.new_ones(len(s)) for s in samples] if weights is None else as_ragged(weights, "weights")
    if len(weights) != len(samples):
        raise ValueError(f"There are samples of {len(samples)} distributions, and weights of {len(weights)}.")
    for index, (masses, locations) in enumerate(zip(weights, samples, strict=True)):
        locations = locations.unsqueeze(-1) if dim == 1 and locations.dim() == 1 else locations
        if locations.shape[1:] != (dim,) or not len(locations):
            raise ValueError(
                f"Row {index} of samples has shape {tuple(locations.shape)}, but must be (n, {dim}) with "
                "n >= 1. Pass a list with one such array for each distribution."
            )
        if masses.shape != locations.shape[:1]:
            raise ValueError(
                f"Row {index} of weights has shape {tuple(masses.shape)}, but there are {len(locations)} "
                "samples. Give one weight for each."
            )
        masses = normalised(masses.to(locations.device, torch.float64), f"Row {index} of weights")
        yield masses, locations


def normalised(weights: Tensor, name: str) -> Tensor:
    """Finite rows of weights, scaled to sum to one."""
    lowest, total = weights.detach().amin(-1), weights.sum(-1, keepdim=True)
    require_rows(
        (lowest >= 0) & (total.squeeze(-1) > 0),
        name,
        lambda row: (
            f"has a negative weight, {lowest[row].item():g}. Weights must be zero or more."
            if lowest[row] < 0
            else "has only zero weights. Drop that distribution."
        ),
    )
    return weights / total
