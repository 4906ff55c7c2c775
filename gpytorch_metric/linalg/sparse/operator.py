"""A large sparse semidefinite matrix, and the choice of how to compute functions of it."""

import math
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from ..cholesky import FactorizationError
from ..eigenpairs import breadth, require_semidefinite
from .entries import Entries, NodeSets
from .expansions import Chebyshev, Expansion, Function, NullSpace
from .factor import COMPLEX_STEP, SparseFactor
from .pattern import SparsePattern
from .resolvents import Resolvents

# The first expansion whose estimated error is below this is used, and the finest up to the second number.
_TOLERANCE, _LOOSEST = 3e-8, 1e-6
# Spacings and angles of poles, and dampings: for low powers, and for any function.
_POLES = ((0.85, 0.4, 1e-14), (0.42, math.pi / 2, 1e-11))
# Chebyshev terms: for each root of the ratio of the interval's ends, and their bounds.
_DEGREES_PER_ROOT, _FEWEST_DEGREES, _MOST_DEGREES = 14, 32, 2**14
# Eigenvalues below this share of the largest are too near rounding to tell apart.
_RESOLUTION = 1e-12
# A surface of N nodes is about 3 sqrt(N) broad, and its factor takes about 100 N^1.5 operations.
_MOST_BREADTH, _ALWAYS_NARROW, _MOST_WORK = 8, 3000, 1500
# The paths from a typical node that a power of the matrix may add up.
_MOST_PATHS = 2000


class Powers(NamedTuple):
    """The first powers of a matrix, at the entries of the highest."""

    rows: np.ndarray
    columns: np.ndarray
    #: A row for each power from zero on, and one for the identity on further nodes.
    values: np.ndarray
    pattern: SparsePattern


class SparseOperator:
    """A symmetric positive semidefinite matrix, with all that is worth keeping about it.

    :param constant: A positive vector that the matrix maps to zero on those components where any does.
    :param neighbours: Pairs ``(2, E)`` at which entries of functions are wanted along with the diagonal.
    :param surface: Whether the factors are known to stay sparse.
    """

    def __init__(
        self, matrix: sparse.csr_array, constant: np.ndarray, neighbours: np.ndarray, surface: bool
    ) -> None:
        self.matrix, self.constant, self.neighbours, self.surface = matrix, constant, neighbours, surface
        self.size: int = matrix.shape[0]
        self.node_sets = NodeSets()
        self._entries: dict[int, Entries] = {}
        self._powers: dict[tuple[int, int], Powers | None] = {}
        self._shifted: dict[float, tuple[float, float, float]] = {}
        self._lock = threading.RLock()

    @cached_property
    def null(self) -> NullSpace:
        components = connected_components(self.matrix != 0, connection="strong")[1]
        moved = abs(self.matrix @ self.constant) > 1e-12 * (abs(self.matrix) @ self.constant)
        scales = (np.bincount(components, moved) == 0) / np.sqrt(np.bincount(components, self.constant**2))
        return NullSpace(components, self.constant * scales[components])

    @cached_property
    def structure(self) -> sparse.csr_array:
        """Ones on the diagonal, at the matrix's entries, and at the neighbours."""
        named = sparse.coo_array((np.ones(self.neighbours.shape[1]), self.neighbours), self.matrix.shape)
        return sparse.csr_array(abs(self.matrix) + named + named.T + sparse.eye_array(self.size)).sign()

    @cached_property
    def pattern(self) -> SparsePattern | None:
        """The analysis for sparse factors, unless the graph is so widely connected that they fill."""
        if self.surface:
            return SparsePattern(self.structure)
        largest = self.null.components == np.bincount(self.null.components).argmax()
        if breadth(self.structure[largest][:, largest]) > max(_MOST_BREADTH * self.size**0.5, _ALWAYS_NARROW):
            return None
        pattern = SparsePattern(self.structure)
        return pattern if pattern.work <= _MOST_WORK * self.size**1.5 else None

    def powers(self, highest: int, size: int) -> Powers | None:
        """The powers, padded to ``size`` nodes, unless hubs make the highest one dense."""
        with self._lock:
            if (highest, size) not in self._powers:
                self._powers[highest, size] = self._new_powers(highest, size)
            return self._powers[highest, size]

    def _new_powers(self, highest: int, size: int) -> Powers | None:
        reach, powers = self.structure, [sparse.eye_array(self.size, format="csr"), self.matrix]
        for _ in range(highest - 1):
            if np.diff(reach.indptr) @ np.diff(self.structure.indptr).astype(float) > _MOST_PATHS * size:
                return None
            reach = reach @ self.structure
            powers.append(powers[-1] @ self.matrix)
        rows, columns = np.array(reach.nonzero(), np.int32)
        further = np.arange(self.size, size, dtype=rows.dtype)
        values = np.zeros((highest + 2, len(rows) + len(further)))
        values[:-1, : len(rows)], values[-1, len(rows) :] = [power[rows, columns] for power in powers], 1
        rows, columns = np.append(rows, further), np.append(columns, further)
        stored = sparse.coo_array((np.ones(len(rows)), (rows, columns)), (size, size))
        return Powers(rows, columns, values, SparsePattern(stored))

    @property
    def has_traces(self) -> bool:
        """Whether an expansion has been used, whose traces then serve every function."""
        return any("traces" in vars(entries.expansion) for entries in list(self._entries.values()))

    def shifted_sums(self, time: float) -> tuple[float, float, float]:
        """The log-determinant of ``A = I + time * matrix`` and the traces of ``A^-1`` and ``A^-2``.

        They take one factor, where an expansion takes one for each pole.
        """
        with self._lock:
            if time not in self._shifted:
                # The inverse of `A + i step I` has the imaginary part `-step A^-2`.
                shifted = time * self.matrix + (1 + 1j * COMPLEX_STEP) * sparse.eye_array(self.size)
                factor = SparseFactor(shifted, self.pattern)
                trace = factor.selected_inverse(*[np.arange(self.size)] * 2).sum()
                self._shifted[time] = factor.log_determinant, trace.real, -trace.imag / COMPLEX_STEP
            return self._shifted[time]

    def shifted_draws(self, time: float, power: int, white: np.ndarray) -> np.ndarray:
        """Draws with the covariance ``(I + time * matrix)^-power``, from standard normal ones."""
        factor = SparseFactor(time * self.matrix + sparse.eye_array(self.size), self.pattern)
        draws = factor.sample(white) if power % 2 else white
        for _ in range(power // 2):
            draws = factor.solve(draws)
        return draws

    def _largest(self, multiply: Callable[[np.ndarray], np.ndarray], tolerance: float, vectors: int) -> float:
        """The largest eigenvalue outside the null space of a symmetric map that commutes with the matrix."""

        def outside(vector: np.ndarray) -> np.ndarray:
            return vector - self.null.part_of(vector)

        operator = LinearOperator(
            self.matrix.shape, lambda vector: outside(multiply(outside(vector))), dtype=float
        )
        start = np.random.default_rng(0).standard_normal(self.size)
        return eigsh(operator, 1, which="LA", v0=start, ncv=vectors, maxiter=200, tol=tolerance)[0].item()

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """Numbers a little below and above the eigenvalues outside the null space. The first may be zero."""
        high = (abs(self.matrix) @ self.constant / self.constant).max()
        if self.null.dimension == self.size or not high:
            return 1.0, 2.0
        floor = _RESOLUTION * high
        if self.pattern is None:
            high = min(high, 1.02 * self._largest(self.matrix.dot, 1e-3, 20))
            try:
                low = high - self._largest(lambda vector: high * vector - self.matrix @ vector, 1e-8, 40)
            except ArpackNoConvergence:
                low = 0.0
        else:
            try:
                factor = SparseFactor(self.matrix + floor * sparse.eye_array(self.size), self.pattern)
                low = 1 / self._largest(factor.solve, 1e-2, 8) - floor
            except FactorizationError:
                low = -high
        require_semidefinite(low > -1e-6 * high)
        return 0.95 * low if low > floor else 0.0, high

    def _expansions(self) -> list[Callable[[], Expansion]]:
        """From the cheapest to the most accurate."""
        low, high = self.bounds
        if self.pattern is not None:
            interval = low or _RESOLUTION * high, high
            return [
                partial(Resolvents, self.matrix, self.null, self.pattern, *interval, *poles, not low)
                for poles in _POLES
            ]
        # No lengthscale is slower to converge than an infinite one, whose rate the interval alone decides.
        enough = _DEGREES_PER_ROOT * math.sqrt(high / max(low, _RESOLUTION * high))
        shares = (*(4.0**-power for power in range(12, -1, -1)), 3)
        degrees = {int(np.clip(enough * share, _FEWEST_DEGREES, _MOST_DEGREES)) for share in shares}
        return [partial(Chebyshev, self.matrix, self.null, low, high, count) for count in sorted(degrees)]

    def entries_for(self, function: Function, like: Tensor, steep: bool) -> Entries | None:
        """The entries of the cheapest expansion that is accurate for ``function``, if any is.

        :param steep: Whether it falls too fast for the poles that suit powers.
        """
        error = math.inf
        with self._lock:
            for level, make in enumerate(self._expansions()):
                if steep and level == 0 and self.pattern is not None:
                    continue
                if level not in self._entries:
                    self._entries[level] = Entries(make(), self.node_sets, self.neighbours)
                if (error := self._entries[level].expansion.error(function, like)) <= _TOLERANCE:
                    break
            return self._entries[level] if error <= _LOOSEST else None
