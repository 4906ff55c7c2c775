"""A finite metric that is given as its matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_memory
from ...inputs import as_floats, require_rows
from ...validity import Validity
from ..base import Space
from ..discrete.adjacency import SYMMETRY_TOLERANCE
from ..discrete.classification import classify, groups
from ..discrete.indexed import TabulatedSpace, host_floats
from .square_root import hilbertian_form

_MATRICES_TO_CLASSIFY = 7


def _require_entries(good: Tensor, matrix: Tensor, fault: str) -> None:
    def describe(index: tuple[int, ...]) -> str:
        row, column = index[0], int(good[index].int().argmin())
        return fault.format(row=row, column=column, value=matrix[row, column], mirror=matrix[column, row])

    require_rows(good.all(1), "the distances", describe)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class DistanceMatrix(TabulatedSpace):
    """The rows of a matrix of distances, by index. See :meth:`MetricSpace.from_matrix`."""

    distances: Tensor
    #: The relative error of the entries, from the float type in which they came.
    rounding: float

    def __init__(self, distances: Any) -> None:
        given = as_floats(distances, "the distances")
        matrix = host_floats(given, "the distances")
        if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1] or not len(matrix):
            raise ValueError(
                f"The distances must be a square matrix, not shape {tuple(matrix.shape)}. Expand a condensed "
                "one with scipy.spatial.distance.squareform."
            )
        _require_entries(matrix >= 0, matrix, "is negative or NaN in column {column}: {value:g}. Correct it.")
        finite = matrix.isfinite()
        extent, rounding = matrix.where(finite, 0).amax(1), torch.finfo(given.dtype).eps
        slack = max(SYMMETRY_TOLERANCE, 64 * rounding) * extent
        # Distances from inner products, as torch.cdist's are, have the root of a rounding on their diagonal.
        _require_entries(
            (matrix.diagonal() <= slack.maximum(8 * rounding**0.5 * extent)).diag()
            | ~torch.ones_like(finite[0]).diag(),
            matrix,
            "has {value:g} on the diagonal, which must be 0. Pass distances, not similarities.",
        )
        _require_entries(
            (matrix == matrix.T) | ((matrix - matrix.T).abs() <= slack.minimum(slack[:, None])),
            matrix,
            "is not symmetric: entry ({row}, {column}) is {value:.9g}, and entry ({column}, {row}) is "
            "{mirror:.9g}. If both are estimates, pass (D + D.T) / 2.",
        )
        labels = torch.from_numpy(groups(matrix.numpy()))
        _require_entries(
            finite | (labels[:, None] != labels),
            matrix,
            "is infinite in column {column}, although other points link the two. Fill in that distance.",
        )
        _require_entries(
            ~finite | (labels[:, None] == labels),
            matrix,
            "is finite in column {column}, but the two reach different points. Fill in those distances.",
        )
        symmetric = ((matrix + matrix.T) / 2).fill_diagonal_(0)
        self._define(distances=symmetric, rounding=rounding)

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.distances)

    @cached_property
    def validity(self) -> Validity:  # type: ignore[override]
        """Exact, up to the rounding of the entries."""
        purpose = f"Classifying {self.size:,} points"
        require_memory(_MATRICES_TO_CLASSIFY * self.size**2, self.distances, purpose, "Pass fewer points.")
        return classify(self._matrix, self.rounding)

    @property
    def chordal(self) -> Space:
        return hilbertian_form(self)

    @property
    def _is_dense(self) -> bool:
        return True

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.distances.numpy()

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._matrix[np.ix_(sources, targets)]

    def __repr__(self) -> str:
        return f"MetricSpace.from_matrix(<{self.size:,} points>)"
