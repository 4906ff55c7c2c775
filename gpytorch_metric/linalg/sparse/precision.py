"""A Gaussian field on nodes that is given by its sparse precision matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_memory

if TYPE_CHECKING:
    from .pattern import SparsePattern


class SparsePrecision(NamedTuple):
    """``values`` at ``rows`` and ``columns``, in both triangles."""

    rows: np.ndarray
    columns: np.ndarray
    values: Tensor
    log_determinant: Tensor
    #: It also holds each pair of nodes that one point is made of.
    pattern: SparsePattern
    #: Multiplies fields ``(nodes, k)`` by it, one factor at a time. On a smooth field the entries of a power
    #: of a Laplacian cancel to less than their own rounding.
    times: Callable[[Tensor], Tensor]

    def scaled(self, variance: Tensor) -> SparsePrecision:
        """The precision of the field with ``variance`` times the covariance."""
        log_determinant = self.log_determinant - self.pattern.size * variance.double().log()
        return self._replace(
            values=self.values / variance,
            log_determinant=log_determinant,
            times=lambda fields: self.times(fields) / variance,
        )


def stencils(points: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes and the weights, each ``(..., N, S)``, of points that are weighted sums of nodes."""
    nodes, weights = points.chunk(2, -1)
    return nodes.long(), weights


def values_at(points: Tensor, fields: Tensor) -> Tensor:
    """Fields ``(..., nodes, k)`` at points ``(..., m, 2 S)``, as ``(..., m, k)``."""
    nodes, weights = stencils(points)
    which = torch.arange(fields.shape[:-2].numel(), device=fields.device).view(*fields.shape[:-2], 1, 1)
    return (fields.reshape(which.numel(), *fields.shape[-2:])[which, nodes] * weights.unsqueeze(-1)).sum(-2)


def at_nodes(points: Tensor, columns: Tensor, size: int) -> Tensor:
    """The transpose of ``values_at``, from ``(..., n, k)`` at points ``(n, 2 S)`` to ``(size, ..., k)``."""
    (nodes, weights), columns = stencils(points), columns.movedim(-2, 0)
    count = columns.shape[1:].numel()
    require_memory(5 * size * count, columns, f"Solving for {count:,} fields", "Ask for fewer.")
    parts = (columns.reshape(len(nodes), 1, count) * weights.unsqueeze(-1)).flatten(0, 1)
    return parts.new_zeros(size, count).index_add(0, nodes.flatten(), parts).view(size, *columns.shape[1:])
