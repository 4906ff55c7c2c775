"""The exact Gaussian density of a kernel with a sparse precision matrix."""

import torch
from torch import Tensor

from ...inference.covariances import NoisyGram
from ..neighbours.vecchia import Whitened
from .dense import DenseDensity


class SparseDensity(DenseDensity):
    """A ``Density`` by one sparse factor, or by a dense one where float64 cannot hold the precision."""

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        if (gram := matrix.sparse()) is None:
            return super().whiten(matrix, columns)
        with torch.no_grad():
            fields = gram.fields(columns)
        products, log_determinant = gram.information(columns, fields), gram.log_determinant()

        def link(coefficients: Tensor, scale: float) -> Tensor:
            return -(coefficients.double() @ products @ coefficients.double() / scale + log_determinant) / 2

        return Whitened(products.detach(), log_determinant.detach(), link)
