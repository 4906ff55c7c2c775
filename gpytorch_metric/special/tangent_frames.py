"""Orthonormal bases of tangent spaces, which turn a tangent vector into independent numbers and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.batches import concatenate


class Frame(NamedTuple):
    """``d`` orthonormal directions at each of some points with ``D`` coordinates. All are ``(..., d, D)``."""

    #: The rates at which the coordinates change, per unit of distance along each direction.
    velocities: Tensor
    #: The tangent vectors of length one that users write for those directions.
    axes: Tensor
    #: Their products with a tangent vector are its components.
    duals: Tensor

    @staticmethod
    def orthonormal(axes: Tensor, length: float = 1.0) -> Frame:
        """For a metric that is ``length`` times that of the coordinates."""
        return Frame(axes if length == 1 else axes / length, axes, axes)

    @staticmethod
    def flat(x: Tensor) -> Frame:
        """The coordinates' own directions."""
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return Frame.orthonormal(identity.expand(*x.shape[:-1], -1, -1))

    @staticmethod
    def riemannian(axes: Tensor, radius: float = 1.0) -> Frame:
        """For any other metric. The ``axes`` are orthonormal in it at a radius of one."""
        basis, triangle = torch.linalg.qr(axes.mT)
        return Frame(axes / radius, axes, torch.linalg.solve_triangular(triangle, basis.mT, upper=True))

    @staticmethod
    def of_product(parts: Sequence[tuple[Sequence[int], Frame]], width: int) -> Frame:
        """The frames of several factors, each with its columns among ``width``."""
        identity = torch.eye(width, dtype=parts[0][1].axes.dtype, device=parts[0][1].axes.device)
        placed = ([vector @ identity[list(columns)] for vector in frame] for columns, frame in parts)
        return Frame(*(concatenate(blocks, -2, 2) for blocks in zip(*placed, strict=True)))

    def components(self, vectors: Tensor) -> Tensor:
        """``(..., d)`` from tangent vectors ``(..., D)``; NaN for those that need a missing coordinate."""
        missing = (vectors.isnan().unsqueeze(-2) & (self.duals != 0)).any(-1)
        return (self.duals * vectors.nan_to_num().unsqueeze(-2)).sum(-1).masked_fill(missing, torch.nan)

    def vectors(self, components: Tensor) -> Tensor:
        """The inverse of :meth:`components`."""
        return (self.axes * components.unsqueeze(-1)).sum(-2)

    def coordinate_velocities(self) -> Tensor:
        """``(..., D, D)``: the slope along row ``j`` is coordinate ``j`` of a gradient."""
        return self.axes.mT @ self.velocities


def complement(columns: Tensor) -> Tensor:
    """Orthonormal rows ``(..., n - k, n)`` at right angles to orthonormal ``columns`` ``(..., n, k)``."""
    basis = torch.eye(columns.shape[-2], dtype=columns.dtype, device=columns.device)
    for column in columns.unbind(-1):
        # The Householder reflection that takes the column to the last of the remaining axes.
        unit = (basis @ column.unsqueeze(-1)).squeeze(-1)
        rest, last = unit[..., :-1], unit[..., -1:]
        sign = torch.where(last < 0, -1, 1)
        mirror = column + sign * basis[..., -1, :]
        basis = basis[..., :-1, :] - (rest / (1 + sign * last)).unsqueeze(-1) * mirror.unsqueeze(-2)
    return basis


def matrix_basis(size: int, like: Tensor, *, skew: bool) -> Tensor:
    """An orthonormal basis ``(d, size, size)`` of the skew or of the symmetric matrices."""
    rows, columns = torch.tril_indices(size, size, -1 if skew else 0, device=like.device)
    identity = torch.eye(size, dtype=like.dtype, device=like.device)
    units = identity[rows].unsqueeze(-1) * identity[columns].unsqueeze(-2)
    basis = units - units.mT if skew else units + units.mT
    return basis / torch.linalg.matrix_norm(basis, keepdim=True)
