"""Euclidean coordinates of symmetric matrices."""

import math

import torch
from torch import Tensor


def below_diagonal(matrices: Tensor) -> Tensor:
    """The entries below the diagonal, row by row."""
    size = matrices.shape[-1]
    rows, columns = torch.tril_indices(size, size, -1, device=matrices.device)
    return matrices[..., rows, columns]


def symmetric_coordinates(matrices: Tensor) -> Tensor:
    """The diagonal, then the entries below it, scaled so that the l2 norm is the Frobenius norm."""
    return torch.cat((matrices.diagonal(dim1=-2, dim2=-1), below_diagonal(matrices) * math.sqrt(2)), -1)


def line_coordinates(x: Tensor) -> Tensor:
    """The projectors on unit vectors, scaled so that their distance is the sine of the lines' angle."""
    return symmetric_coordinates(x.unsqueeze(-1) * x.unsqueeze(-2)) * math.sqrt(0.5)
