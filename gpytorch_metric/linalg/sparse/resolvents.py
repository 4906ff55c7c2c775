"""Functions of a sparse matrix as sums of its resolvents ``(matrix + pole)^-1``, at fixed complex poles."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...compute.memory import free_bytes
from ...compute.progress import progress_bar
from ...compute.workers import one_blas_thread, share, worker_count
from .expansions import Expansion, Function, NullSpace, Piece
from .factor import PEAK_NUMBERS_PER_ENTRY, SparseFactor
from .pattern import SparsePattern

Part = TypeVar("Part")
Result = TypeVar("Result")

HOST = torch.device("cpu")

_SAMPLES_PER_POLE = 12
# All factors are kept from the start below this many bytes, and later if they take this share of memory.
_SMALL_BYTES, _MEMORY_SHARE = 2**29, 0.3


def _shared(work: Callable[[Part], Result], parts: Sequence[Part], parallel: bool = True) -> Iterator[Result]:
    """``map(work, parts)`` on all workers."""
    if not parallel or len(parts) == 1:
        yield from map(work, parts)
        return
    with one_blas_thread():
        yield from share(work, parts, HOST)


class Resolvents(Expansion):
    """The null space's projector, the identity, and the real and imaginary parts of each resolvent.

    The poles lie on a ray, evenly in the logarithm between the eigenvalues ``low`` and ``high`` and further
    apart beyond them, as Zolotarev's do. The coefficients are a weighted least-squares fit.

    :param spacing: The logarithm of the ratio of two neighbouring poles.
    :param angle: Between the ray and the real axis. Small ones suit powers, and large ones exponentials.
    :param damping: Directions of the fit that are weaker than this would only amplify the solves' rounding.
    :param from_zero: Whether unknown eigenvalues may lie below ``low``.
    """

    def __init__(
        self,
        matrix: sparse.csr_array,
        null: NullSpace,
        pattern: SparsePattern,
        low: float,
        high: float,
        spacing: float,
        angle: float,
        damping: float,
        from_zero: bool,
    ) -> None:
        super().__init__(matrix, null)
        self.pattern, self.factors = pattern, list[SparseFactor]()
        length = math.log(8 * high / low)
        count = math.ceil(length / spacing) + 1
        steps = (np.arange(count) + 0.5) * length / count
        self.poles = low / 2 * np.sinh(steps) / -np.expm1(2 * (steps - length)) * np.exp(1j * angle)
        self.count = 2 + 2 * count
        turns = np.linspace(0, np.pi / 2, _SAMPLES_PER_POLE * count)
        self.samples = low * (high / low) ** np.sin(turns) ** 2
        # An error counts for as many eigenvalues as lie below it, which a power law tells well enough.
        power = math.log(self.size) / math.log(max(np.median(matrix.diagonal()) / low, 2))
        self.below = np.exp(np.minimum(power * np.log(self.samples / low), math.log(self.size)))
        if from_zero:
            self.samples = np.append(np.linspace(0, low, 8), self.samples)
            self.below = np.append(np.ones(8), self.below)
        self.design = self._terms_at(self.samples) * self.below[:, None]
        sizes = abs(self.design).max(0)
        left, values, right = np.linalg.svd(self.design / sizes, full_matrices=False)
        damped = values / (values**2 + (damping * values[0]) ** 2)
        # Multiplied together, these two would round the fit by the problem's condition number.
        self.fit = self.below[:, None] * left, damped[:, None] * right / sizes

    def _terms_at(self, eigenvalues: np.ndarray) -> np.ndarray:
        resolvents = abs(self.poles) / (eigenvalues[:, None] + self.poles)
        return np.column_stack((np.ones(len(eigenvalues)), resolvents.view(float)))

    def coefficients(self, function: Function, like: Tensor) -> Tensor:
        fitted = (
            function(like.new_tensor(self.samples))
            @ like.new_tensor(self.fit[0])
            @ like.new_tensor(self.fit[1])
        )
        at_zero = fitted @ like.new_tensor(self._terms_at(np.zeros(1)).T)
        missing = function(like.new_zeros(1)) - at_zero if self.null.dimension else 0 * at_zero
        return torch.cat((missing, fitted), -1)

    def error(self, function: Function, like: Tensor) -> float:
        values, below = function(like.new_tensor(self.samples)), like.new_tensor(self.below)
        errors = self.coefficients(function, like)[..., 1:] @ like.new_tensor(self.design.T) - values * below
        trace = values @ below.diff(prepend=below.new_zeros(1)) + self.null.dimension
        return (errors.abs().amax(-1) / trace).max().item()

    def _factor(self, number: int) -> SparseFactor:
        if self.factors:
            return self.factors[number]
        pole = self.poles[number]
        return SparseFactor((self.matrix + pole * sparse.eye_array(self.size)) / abs(pole), self.pattern)

    def _for_each_pole(self, work: Callable[[int], Result]) -> list[Result]:
        peak = 16 * PEAK_NUMBERS_PER_ENTRY * self.pattern.entries * worker_count()
        with progress_bar("Factorising the Laplacian", len(self.poles)) as bar:
            results = _shared(work, range(len(self.poles)), peak < free_bytes(HOST)[0] / 2)
            return [(result, bar.update())[0] for result in results]

    def _keep_factors(self, budget: float) -> None:
        if not self.factors and 16 * self.pattern.entries * len(self.poles) <= budget:
            self.factors = self._for_each_pole(self._factor)

    def selected(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        self._keep_factors(_SMALL_BYTES)
        found = np.empty((len(rows), self.count))
        found[:, 0], found[:, 1] = self.null.projector(rows, columns), rows == columns

        def fill(number: int) -> None:
            found.view(complex)[:, 1 + number] = self._factor(number).selected_inverse(rows, columns)

        self._for_each_pole(fill)
        return found

    @cached_property
    def diagonals(self) -> np.ndarray:
        return self.selected(*[np.arange(self.size)] * 2)

    @cached_property
    def traces(self) -> np.ndarray:
        return self.diagonals.sum(0)

    def _solved(
        self, parts: list[slice], solve: Callable[[SparseFactor, slice], np.ndarray]
    ) -> Iterator[Piece]:
        self._keep_factors(_MEMORY_SHARE * free_bytes(HOST)[0])
        with progress_bar("Solving with the Laplacian", len(self.poles) * len(parts)) as bar:
            for number in range(len(self.poles)):
                for span, values in zip(
                    parts, _shared(partial(solve, self._factor(number)), parts), strict=True
                ):
                    yield 2 + 2 * number, span, values.real
                    yield 3 + 2 * number, span, values.imag
                    bar.update()

    def pieces(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[Piece]:
        parts = self.pattern.column_spans(len(columns))
        for span in parts:
            yield 0, span, self.null.projector(rows[:, None], columns[span])
            yield 1, span, rows[:, None] == columns[span]
        if rows is columns:
            yield from self._solved([slice(0, len(rows))], lambda factor, _: factor.inverse_among(rows))
        else:
            yield from self._solved(parts, lambda factor, span: factor.inverse_block(rows, columns[span]))

    def products(self, vectors: np.ndarray) -> Iterator[Piece]:
        parts = self.pattern.column_spans(vectors.shape[1])
        for span in parts:
            yield 0, span, self.null.part_of(vectors[:, span])
            yield 1, span, vectors[:, span]
        yield from self._solved(parts, lambda factor, span: factor.solve(vectors[:, span]))
