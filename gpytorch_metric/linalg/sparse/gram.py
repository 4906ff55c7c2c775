"""Noisy observations of a field with a sparse precision ``Q``, through the factor of ``Q + A' W A``.

``A`` has the weights of each point's nodes, and ``W`` is one over the noise. The noisy Gram matrix
``B = A Q^-1 A' + W^-1`` is never formed.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_memory
from ..cholesky import FactorizationError
from .precision import SparsePrecision, at_nodes, stencils, values_at

if TYPE_CHECKING:
    from .autograd import FactoredMatrix

# The most by which rounding the matrix's entries may move its log-determinant.
_ROUNDING_ALLOWED = 1e-3


def _pairs(points: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Each ordered pair of nodes within a point, flat, and their weights' products ``(..., N, S^2)``."""
    nodes, weights = stencils(points)
    corners = nodes.cpu().numpy().astype(np.int32)
    rows, columns = np.broadcast_arrays(corners[..., None], corners[..., None, :])
    return rows.ravel(), columns.ravel(), (weights.unsqueeze(-1) * weights.unsqueeze(-2)).flatten(-2)


class SparseGram:
    """Differentiable once, in float64.

    :param points: ``(n, 2 S)``, as ``stencils`` reads them.
    :param noise: ``(n,)``, above zero.
    :param previous: An earlier ``matrix``, whose factor is used again if this one only adds rows to it.
    :raises FactorizationError: If float64 cannot hold the precision, as with few observations of a very
        smooth field. The covariance then can.
    """

    def __init__(
        self, prior: SparsePrecision, points: Tensor, noise: Tensor, previous: FactoredMatrix | None = None
    ) -> None:
        # SciPy's sparse solvers take a while to import, and few models need them.
        from .autograd import FactoredMatrix, entries
        from .updates import UpdatedFactor

        self.prior, self.points, self.noise = prior, points.double(), noise.double()
        rows, columns, products = _pairs(self.points)
        rows, columns = np.concatenate((prior.rows, rows)), np.concatenate((prior.columns, columns))
        values = torch.cat((prior.values, (products / self.noise.unsqueeze(-1)).flatten()))
        known, count = None, 0 if previous is None else len(previous.rows)
        if previous is not None and previous.stamp().holds(
            entries(rows[:count], columns[:count], values[:count])
        ):
            known = previous.factor
            if added := (len(rows) - count) // products.shape[-1]:
                readings = *stencils(self.points[-added:]), self.noise[-added:]
                known = UpdatedFactor.of(known, *(part.detach().cpu().numpy() for part in readings))
        self.matrix = FactoredMatrix(rows, columns, values, prior.pattern, known)
        if not self.matrix.factor.rounding < _ROUNDING_ALLOWED:
            raise FactorizationError("The sparse precision matrix is too ill-conditioned for float64.")

    def _pulls(self, columns: Tensor) -> Tensor:
        return at_nodes(self.points, columns.double() / self.noise.unsqueeze(-1), self.prior.pattern.size)

    def _times(self, fields: Tensor) -> Tensor:
        return self.prior.times(fields) + self._pulls(values_at(self.points, fields))

    def fields(self, columns: Tensor) -> Tensor:
        """The posterior means at all nodes ``(..., nodes, k)``, for residuals ``(..., n, k)``."""
        pulls = self._pulls(columns)
        return self.matrix.solve(pulls.flatten(1), self._times).view_as(pulls).movedim(0, -2)

    def information(self, columns: Tensor, fields: Tensor) -> Tensor:
        """``columns' B^-1 columns``, as the sum of two squares that the columns' ``fields`` minimise."""
        # At a minimum, the fields' own derivative does not count.
        fields = fields.detach()
        misfit, by_node = columns - values_at(self.points, fields), fields.movedim(-2, 0)
        pushed = self.prior.times(by_node.flatten(1)).view(by_node.shape).movedim(0, -2)
        products = misfit.mT @ (misfit / self.noise.unsqueeze(-1)) + fields.mT @ pushed
        return (products + products.mT) / 2

    def log_determinant(self) -> Tensor:
        """Of ``B``."""
        return self.matrix.log_determinant() - self.prior.log_determinant + self.noise.log().sum()

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        """As ``gaussian.log_density``."""
        residual = residual.double().unsqueeze(-1)
        if features is not None:
            with torch.no_grad():
                basis = features.double()
                solved = (basis - values_at(self.points, self.fields(basis))) / self.noise.unsqueeze(-1)
                trend = torch.linalg.solve(solved.mT @ basis, solved.mT @ residual)
            residual = residual - features.double() @ trend
        with torch.no_grad():
            fields = self.fields(residual)
        square = self.information(residual, fields)[..., 0, 0]
        return -(square + self.log_determinant() + len(self.noise) * math.log(2 * math.pi)) / 2

    def variance(self, points: Tensor) -> Tensor:
        """The posterior variance at points ``(..., m, 2 S)``."""
        rows, columns, products = _pairs(points)
        return (self.matrix.selected_inverse(rows, columns).view(products.shape) * products).sum(-1)

    def covariance(self, x: Tensor, y: Tensor) -> Tensor:
        """The posterior covariance ``(..., m, m')`` between two sets of points."""
        (rows, left), (columns, right) = _renumbered(x), _renumbered(y)
        require_memory(
            6 * len(rows) * len(columns),
            self.noise,
            f"The joint covariance of {max(len(rows), len(columns)):,} nodes",
            "The mean, the variance and samples need little memory. Pass fewer points.",
        )
        return values_at(left, values_at(right, self.matrix.inverse_block(columns, rows)).mT)

    def draws(self, points: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Posterior draws less their mean, ``(*batch, m, k)`` for a ``shape`` of ``(*batch, k)``."""
        white = torch.randn(self.prior.pattern.size, *shape, dtype=torch.float64, device=points.device)
        return values_at(points, self.matrix.sample(white).movedim(0, -2))


def sparse_gram(
    prior: SparsePrecision, points: Tensor, noise: Tensor, previous: FactoredMatrix | None = None
) -> SparseGram | None:
    """The ``SparseGram``, unless these observations need the dense one."""
    if points.dim() != 2 or noise.dim() != 1 or not (len(points) and (noise > 0).all()):
        return None
    try:
        return SparseGram(prior, points, noise, previous)
    except FactorizationError:
        return None


def _renumbered(points: Tensor) -> tuple[np.ndarray, Tensor]:
    """The distinct nodes of the points, and the points with the nodes' places among those."""
    nodes, weights = stencils(points)
    distinct, places = nodes.unique(return_inverse=True)
    return distinct.cpu().numpy(), torch.cat((places.to(weights.dtype), weights), -1)
