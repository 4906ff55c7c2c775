"""Functions of a large sparse matrix as sums of fixed terms, whose entries need no eigenvectors.

Only the coefficients depend on the function, so entries of the terms serve every kernel on one space.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...compute.progress import progress_bar
from ...compute.sizes import spans
from ..host_autograd import from_host, host_array

#: From eigenvalues ``(m,)`` to the values there of a batch of smooth, positive functions ``(*batch, m)``.
Function = Callable[[Tensor], Tensor]
#: The number of a term, some of the columns, and the term's entries in those columns.
Piece = tuple[int, slice, np.ndarray]

_PROBES = 64
# On a narrower interval, the polynomials would grow too fast at zero for the null space to be kept out.
_LEAST_RATIO = 25
# The iterates of the recurrence stay in the cache at about this many numbers.
_ITERATE_ENTRIES = 2**18


class NullSpace(NamedTuple):
    """Known null vectors, at most one on each connected component."""

    components: np.ndarray
    #: All the vectors added up. Each has unit length.
    entries: np.ndarray

    @property
    def dimension(self) -> int:
        return round(self.entries @ self.entries)

    def projector(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Entries of the projector onto the null space. The indices broadcast."""
        return (
            self.entries[rows] * self.entries[columns] * (self.components[rows] == self.components[columns])
        )

    def part_of(self, vectors: np.ndarray) -> np.ndarray:
        basis = sparse.csr_array((self.entries, self.components, np.arange(len(self.entries) + 1)))
        return basis @ (basis.T @ vectors)


class Expansion(ABC):
    """``f(matrix)`` as a sum of terms, of which the first is the projector onto the null space."""

    #: The number of terms.
    count: int

    def __init__(self, matrix: sparse.csr_array, null: NullSpace) -> None:
        self.matrix, self.null, self.size = matrix, null, matrix.shape[0]

    @abstractmethod
    def coefficients(self, function: Function, like: Tensor) -> Tensor:
        """``(*batch, count)``, differentiable in the function's values."""

    @abstractmethod
    def error(self, function: Function, like: Tensor) -> float:
        """An estimate of the largest error of an entry, relative to the mean of the diagonal."""

    @property
    @abstractmethod
    def traces(self) -> np.ndarray:
        """The trace of each term."""

    @property
    def diagonals(self) -> np.ndarray | None:
        """Each term's diagonal, ``(N, count)``, if ``selected`` costs as much for one entry as for all."""
        return None

    @abstractmethod
    def selected(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Each term at matching rows and columns that are equal or neighbours, ``(m, count)``."""

    @abstractmethod
    def pieces(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[Piece]:
        """Each term at all pairs of ``rows`` and ``columns``, which are sorted and distinct."""

    @abstractmethod
    def products(self, vectors: np.ndarray) -> Iterator[Piece]:
        """Each term times ``vectors``."""

    def sum_of(self, pieces: Iterator[Piece], coefficients: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The sums ``(B, *shape)`` for coefficients ``(B, count)``."""
        totals = np.zeros((len(coefficients), *shape))
        for term, span, values in pieces:
            for total, coefficient in zip(totals, coefficients[:, term], strict=True):
                total[:, span] += coefficient * values
        return totals

    def times(self, coefficients: Tensor, vectors: Tensor) -> Tensor:
        """The sum for ``coefficients`` ``(count,)`` times ``vectors`` ``(N, k)``, differentiable once."""
        weights, columns = host_array(coefficients)[None], host_array(vectors)

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            slopes, adjoint = np.zeros(self.count), np.zeros(gradient.shape)
            for term, span, values in self.products(gradient):
                slopes[term] += np.einsum("ij,ij", values, columns[:, span])
                adjoint[:, span] += weights[0, term] * values
            return [slopes, adjoint]

        return from_host(
            self.sum_of(self.products(columns), weights, columns.shape)[0], pullback, coefficients, vectors
        )


class Chebyshev(Expansion):
    """Chebyshev polynomials on an interval that holds all eigenvalues outside the null space.

    They need only products with the matrix, and few of them where the interval's ends are of similar size.
    """

    def __init__(
        self, matrix: sparse.csr_array, null: NullSpace, low: float, high: float, degrees: int
    ) -> None:
        super().__init__(matrix, null)
        self.count, low = degrees + 1, min(low, high / _LEAST_RATIO)
        self.samples = (high + low) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 2 * degrees + 1))
        self.low, self.high = low, high

    @cached_property
    def _doubled(self) -> Tensor:
        """The matrix, mapped to [-2, 2]. Torch multiplies twice as fast as SciPy, and on all threads."""
        centre = (self.high + self.low) / 2 * sparse.eye_array(self.size)
        matrix = sparse.csr_array((self.matrix - centre) * (4 / (self.high - self.low))).sorted_indices()
        starts, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return torch.sparse_csr_tensor(
                starts, columns, values, matrix.shape, device="cpu", check_invariants=True
            )

    def _series(self, function: Function, like: Tensor) -> Tensor:
        values = function(like.new_tensor(self.samples))
        series = torch.fft.rfft(torch.cat((values, values[..., 1:-1].flip(-1)), -1), norm="forward").real
        return torch.cat((series[..., :1], 2 * series[..., 1:]), -1)

    def coefficients(self, function: Function, like: Tensor) -> Tensor:
        at_zero = (
            function(like.new_zeros(1))
            if self.null.dimension
            else 0 * function(like.new_tensor(self.samples[:1]))
        )
        return torch.cat((at_zero, self._series(function, like)[..., : self.count - 1]), -1)

    def error(self, function: Function, like: Tensor) -> float:
        left_out = self._series(function, like)[..., self.count - 1 :]
        # Two lower bounds on the mean of the diagonal; the second is Jensen's.
        lowest = self.samples[-1] * (not self.null.dimension)
        first, typical = function(like.new_tensor([lowest, self.matrix.diagonal().mean()])).unbind(-1)
        return (left_out.abs().sum(-1) / typical.maximum(first / self.size)).max().item()

    def _iterates(self, vectors: np.ndarray, degrees: int) -> Iterator[np.ndarray]:
        """Each term times ``vectors``. An array is written over once two more have followed."""
        yield (within := self.null.part_of(vectors))
        yield (current := vectors - within)
        previous = np.zeros_like(current)
        for degree in range(1, degrees):
            following = torch.from_numpy(previous)
            following.addmm_(self._doubled, torch.from_numpy(current), beta=-1, alpha=min(degree / 2, 1))
            previous, current = current, previous
            # Zero is outside the interval, so what rounding leaves in the null space would grow.
            if degree % 16 == 0:
                previous, current = (each - self.null.part_of(each) for each in (previous, current))
            yield current

    def _in_chunks(
        self, count: int, vectors: Callable[[slice], np.ndarray], degrees: int = 0
    ) -> Iterator[Piece]:
        with progress_bar("Multiplying by the Laplacian", count) as bar:
            for span in spans(0, count, 16 * max(_ITERATE_ENTRIES // self.size // 16, 1)):
                for term, values in enumerate(self._iterates(vectors(span), degrees or self.count - 1)):
                    yield term, span, values
                bar.update(span.stop - span.start)

    def _columns(self, columns: np.ndarray) -> Iterator[Piece]:
        everything = np.arange(self.size)[:, None]
        return self._in_chunks(len(columns), lambda span: (everything == columns[span]).astype(float))

    def products(self, vectors: np.ndarray) -> Iterator[Piece]:
        return self._in_chunks(vectors.shape[1], lambda span: np.ascontiguousarray(vectors[:, span]))

    def pieces(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[Piece]:
        if len(rows) == self.size:
            return self._columns(columns)
        return ((term, span, values.take(rows, 0)) for term, span, values in self._columns(columns))

    def selected(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self.count))
        for term, span, values in self._columns(columns):
            found[span, term] = values[rows[span]].diagonal()
        return found

    @cached_property
    def traces(self) -> np.ndarray:
        """Hutchinson's estimates from fixed probes, since exact ones would take a column for each node."""
        probes = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (self.size, _PROBES))
        degrees = self.count - 1
        # Products of two polynomials of half the degree give each, by 2 T_j T_k = T_(j+k) + T_(j-k).
        moments, previous = np.zeros(degrees + 2), np.zeros(0)
        for term, _, values in self._in_chunks(_PROBES, lambda span: probes[:, span] * 1.0, degrees // 2 + 1):
            if term > 0:
                moments[2 * term - 2] += np.einsum("ij,ij", values, values)
            if term > 1:
                moments[2 * term - 3] += np.einsum("ij,ij", values, previous)
            previous = values
        moments[2:] = 2 * moments[2:] - np.resize(moments[:2], degrees)
        return np.append(
            self.null.dimension, moments[:degrees] * (self.size - self.null.dimension) / moments[0]
        )
