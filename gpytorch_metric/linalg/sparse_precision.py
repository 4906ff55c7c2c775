"""A Gaussian field on nodes that is given by its sparse precision matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from .sparse_pattern import SparsePattern


class SparsePrecision(NamedTuple):
    """``values`` at ``rows`` and ``columns``, in both triangles."""

    rows: np.ndarray
    columns: np.ndarray
    values: Tensor
    log_determinant: Tensor
    #: It also holds each pair of nodes that one point is made of.
    pattern: SparsePattern

    def scaled(self, variance: Tensor) -> SparsePrecision:
        """The precision of the field with ``variance`` times the covariance."""
        log_determinant = self.log_determinant - self.pattern.size * variance.double().log()
        return self._replace(values=self.values / variance, log_determinant=log_determinant)


def stencils(points: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes and the weights, each ``(..., N, S)``, of points that are weighted sums of nodes."""
    nodes, weights = points.chunk(2, -1)
    return nodes.long(), weights
