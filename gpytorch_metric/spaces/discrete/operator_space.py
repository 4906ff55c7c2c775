"""A finite space that is given by a user's own Laplacian."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...inputs import require_rows
from ..spectra.finite import Laplacian, OperatorSpectrum
from .adjacency import require_entries, require_symmetric, square_entries
from .indexed import TabulatedSpace, host_floats


def checked_dimension(dimension: Any) -> float:
    if not (isinstance(dimension, Real) and 0 <= float(dimension) < np.inf):
        raise ValueError(
            f"dimension must be a number of at least 0, such as 2 for a surface, not {dimension!r}."
        )
    return float(dimension)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class OperatorSpace(TabulatedSpace):
    """The rows of a sparse operator, by index, for ``IntrinsicMaternKernel``.

    Its eigenpairs solve ``operator v = eigenvalue masses v``, as for finite elements on a volume, a point
    cloud's Laplacian, or one with fixed boundaries. The distance is the number of steps between two rows
    through entries that are not zero.

    :param operator: A symmetric positive semidefinite matrix, sparse or dense, such as ``D - A``.
    :param masses: The volume that each row stands for, ``(N,)``, or a diagonal matrix. By default ones.
    :param dimension: The ``d`` in the kernel's power ``nu + d / 2``: 0 for a graph, 3 for a volume.
    :raises ValueError: Naming the row where the operator is not symmetric or a mass is not positive.
    """

    operator: Any
    masses: Tensor
    dimension: float

    obeys_triangle_inequality = True

    def __init__(self, operator: Any, masses: Any = None, *, dimension: float = 0) -> None:
        entries = square_entries(operator, "operator")
        require_entries(np.isfinite(entries.data), entries, "operator", "is not finite in column {column}.")
        matrix = entries.tocsr()
        require_symmetric(matrix, "operator", "For D^-1 L, pass L with masses=D.")
        require_rows(
            torch.from_numpy(matrix.diagonal() >= 0),
            "operator",
            lambda _: "is negative on the diagonal. It must be positive semidefinite: change its sign.",
        )
        size = matrix.shape[0]
        if len(getattr(masses, "shape", ())) == 2 and masses.shape[1] > 1:
            # Summing its rows lumps a full mass matrix.
            masses = square_entries(masses, "masses").sum(1)
        masses = host_floats(np.ones(size) if masses is None else masses, "masses").flatten()
        if len(masses) != size:
            raise ValueError(f"The operator has {size:,} rows, but there are {len(masses):,} masses.")
        require_rows(
            (masses > 0) & masses.isfinite(), "masses", lambda row: f"is {masses[row]:g}. Make it positive."
        )
        self._define(operator=(matrix + matrix.T) / 2, masses=masses, dimension=checked_dimension(dimension))

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of nodes."""
        return len(self.masses)

    @cached_property
    def validity(self) -> Any:  # type: ignore[override]
        return self._classified()

    def laplacian(self) -> Laplacian:
        """The operator, as a sparse matrix.

        :meta private:
        """
        return Laplacian(self.operator, self.masses.numpy(), np.arange(self.size))

    def spectrum(self, eigenpairs: int | None = None) -> OperatorSpectrum:
        """The operator, for ``IntrinsicMaternKernel``.

        :param eigenpairs: How many of the lowest eigenpairs to keep; by default nothing is truncated.
        :meta private:
        """
        return OperatorSpectrum(self, eigenpairs)

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        from scipy.sparse.csgraph import dijkstra

        return dijkstra(abs(self.operator), indices=sources, unweighted=True)[:, targets]

    def __repr__(self) -> str:
        return f"OperatorSpace(<{self.size:,} rows>)"
