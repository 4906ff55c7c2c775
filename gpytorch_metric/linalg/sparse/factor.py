"""The factor ``L D L'`` of a sparse symmetric matrix, and the parts of the inverse that follow from it.

It is kept in dense blocks, on which solves and the selected inverse are matrix products.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from ...compute.progress import progress_bar
from ...compute.sizes import require_host_memory
from .fronts import factored
from .pattern import SparsePattern

#: The blocks, the fronts that wait, and the places of the matrix's entries.
PEAK_NUMBERS_PER_ENTRY = 2.5
#: The imaginary step of a derivative, relative to the matrix: its square is far below rounding.
COMPLEX_STEP = 1e-30
# So many operations take seconds.
_SLOW_WORK = 5e10


class SparseFactor:
    """A factorised matrix on the host. It is immutable.

    :param matrix: A SciPy matrix that is real and positive definite, or complex, equal to its transpose,
        and with semidefinite real and imaginary parts of which one is definite.
    :param pattern: The analysis of any matrix that stores at least these entries. Keep it between calls.
    :raises FactorizationError: If the matrix is singular or indefinite.
    """

    def __init__(self, matrix: sparse.sparray, pattern: SparsePattern | None = None) -> None:
        self.pattern = pattern = pattern or SparsePattern(matrix)
        require_host_memory(
            PEAK_NUMBERS_PER_ENTRY * pattern.entries * (1 + np.iscomplexobj(matrix)),
            f"The sparse factor of {pattern.size:,} unknowns",
            "Use a smaller graph or a coarser mesh.",
        )
        self._diagonal = matrix.diagonal()
        with progress_bar(f"Factorising {pattern.size:,} unknowns", at_once=pattern.work > _SLOW_WORK):
            #: For each supernode ``[I; -L_later] L_first^-1``, which eliminates it in one product.
            self.blocks, self.pivots = factored(matrix, pattern)

    @property
    def log_determinant(self) -> float:
        return float(np.log(abs(self.pivots)).sum())

    @cached_property
    def rounding(self) -> float:
        """About how far rounding the entries moves the log-determinant, from one draw of the inverse.

        It also bounds the relative error of a solve.
        """
        draw = self.sample(np.random.default_rng(0).standard_normal(self.pattern.size))
        return float(np.finfo(float).eps * self._diagonal @ draw**2)

    def _backward(self, values: np.ndarray, numbers: list[int] | range) -> None:
        """Replace ``values`` by ``L'^-1 values``, in these supernodes."""
        for number in reversed(numbers):
            start, stop, rows, _ = self.pattern.supernodes[number]
            values[start:stop] = self.blocks[number].T @ values.take(rows, 0)

    def _columns(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.pattern.size, -1).astype(np.result_type(values, self.pivots), copy=False)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """``matrix^-1 rhs``, for ``rhs`` of shape ``(N, ...)``."""
        values, every = self._columns(rhs)[self.pattern.order], range(len(self.blocks))
        for (start, stop, rows, _), block in zip(self.pattern.supernodes, self.blocks, strict=True):
            product = block @ values[start:stop]
            values[start:stop] = product[: stop - start]
            values[rows[stop - start :]] += product[stop - start :]
        values /= self.pivots[:, None]
        self._backward(values, every)
        return values[self.pattern.places].reshape(rhs.shape)

    def sample(self, white: np.ndarray) -> np.ndarray:
        """Draws with the covariance ``matrix^-1``, from standard normal ones of shape ``(N, ...)``."""
        values = self._columns(white) / np.sqrt(self.pivots)[:, None]
        self._backward(values, range(len(self.blocks)))
        return values[self.pattern.places].reshape(white.shape)

    def _eliminated_units(self, places: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """The blocks of ``L^-1 I[:, places]`` that are not zero, with their rows and their columns.

        :param places: Sorted, so that those below one supernode are consecutive.
        """
        pattern, waiting = self.pattern, dict[int, list[tuple[int, int, np.ndarray]]]()
        for number in pattern.reached_from(places):
            start, stop, rows, parent = pattern.supernodes[number]
            width, children = stop - start, waiting.pop(number, [])
            inside, last = places.searchsorted((start, stop))
            first = children[0][1] if children else inside
            front = np.zeros((len(rows), last - first), self.pivots.dtype)
            front[places[inside:last] - start, np.arange(inside, last) - first] = 1
            for child, offset, update in children:
                front[pattern.in_parent[child], offset - first : offset - first + update.shape[1]] = update
            product = self.blocks[number] @ front[:width]
            waiting.setdefault(parent, []).append((number, first, front[width:] + product[width:]))
            yield slice(start, stop), slice(first, last), product[:width]

    def inverse_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The inverse at all pairs of ``rows`` and ``columns``. It holds ``N`` numbers for each column."""
        rows, columns = self.pattern.places[rows], self.pattern.places[columns]
        order = np.argsort(columns)
        values = np.zeros((self.pattern.size, len(columns)), self.pivots.dtype)
        for pivot_rows, span, block in self._eliminated_units(columns[order]):
            values[pivot_rows, order[span]] = block / self.pivots[pivot_rows, None]
        self._backward(values, self.pattern.reached_from(rows))
        return values.take(rows, 0)

    def inverse_among(self, nodes: np.ndarray) -> np.ndarray:
        """The inverse at all pairs of ``nodes``, as ``Y' D^-1 Y`` for the sparse ``Y = L^-1 I[:, nodes]``."""
        places = self.pattern.places[nodes]
        found = np.zeros((len(nodes), len(nodes)), self.pivots.dtype)
        for pivot_rows, span, block in self._eliminated_units(np.sort(places)):
            whitened = block / np.sqrt(self.pivots[pivot_rows, None])
            found[span, span] += whitened.T @ whitened
        ranks = np.argsort(np.argsort(places))
        return found.take(ranks, 0).take(ranks, 1)

    def selected_inverse(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The inverse at matching ``rows`` and ``columns``, by Takahashi's recursion from the root down.

        It costs about as much as the factor, however many entries are asked for.

        :raises ValueError: If an entry is outside the pattern.
        """
        return (
            self._inverse_diagonal[rows] if np.array_equal(rows, columns) else self._selected(rows, columns)
        )

    @cached_property
    def _inverse_diagonal(self) -> np.ndarray:
        return self._selected(*[np.arange(self.pattern.size)] * 2)

    def _selected(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        pattern = self.pattern
        rows, columns = pattern.places[rows], pattern.places[columns]
        later, earlier = np.maximum(rows, columns), np.minimum(rows, columns)
        order = np.argsort(earlier, kind="stable")
        later, earlier = later[order], earlier[order]
        found = np.empty(len(order), self.pivots.dtype)
        fronts: list[tuple[int, np.ndarray]] = []
        for number in reversed(pattern.reached_from(earlier)):
            start, stop, own_rows, parent = pattern.supernodes[number]
            width, block, inherited = stop - start, self.blocks[number], pattern.in_parent[number]
            while fronts and fronts[-1][0] != parent:
                fronts.pop()
            front = np.empty((len(block), len(block)), block.dtype)
            if fronts:
                front[width:, width:] = fronts[-1][1].take(inherited, 0).take(inherited, 1)
            front[:width, :width] = block[:width] / self.pivots[start:stop, None]
            front[width:, :width] = front[width:, width:] @ block[width:]
            front[:width, :width] = block.T @ front[:, :width]
            front[:width, width:] = front[width:, :width].T
            fronts.append((number, front))
            span = slice(*earlier.searchsorted((start, stop)))
            spots = own_rows.searchsorted(later[span])
            if (own_rows.take(spots, mode="clip") != later[span]).any():
                raise ValueError("An entry of the inverse is outside the pattern. Store a zero there.")
            found[order[span]] = front[spots, earlier[span] - start]
        return found
