"""The exact solver for a complete table under a product of kernels, by two sets of eigenvectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..compute.memo import TensorMemo
from ..compute.rows import distinct_rows
from ..compute.sizes import chunk_entries
from ..inference.covariances import STRUCTURED_ROWS, Covariance, NoisyGram
from ..inference.protocols import Cache, Observations
from ..inference.terms import Product, products
from ..linalg.kronecker import KroneckerGram, KroneckerRoot
from .base import Whitened, linked
from .rooted import MatrixStamp, RootedPosterior, RootedSolver, Side, is_plain, keeps_dense_factor
from .state_space.posterior import StateSpaceCache
from .state_space.solver import StateSpaceSolver
from .work import AFFORDABLE_WORK, PYTHON_STEP, dense_work

# The eigenvectors of a matrix take as long as this many of its Cholesky factors.
_EIGENVECTOR_WORK = 15
# The ways to share out more factors between the two sides are too many to try.
_MOST_FACTORS = 5


class Table(NamedTuple):
    """Points that are all pairs of a row and a column. It depends on no hyperparameter."""

    #: For the rows and for the columns, which factors of the product they have.
    factors: tuple[Sequence[int], Sequence[int]]
    #: A prepared point in each row, and one in each column.
    points: tuple[Tensor, Tensor]
    #: Each point's cell, row after row, and each cell's point.
    cells: Tensor
    order: Tensor

    @property
    def work(self) -> float:
        """About how long its root takes, in the units of ``dense_work``."""
        return (
            sum(_EIGENVECTOR_WORK * len(side) ** 3 / 3 + dense_work(len(side)) for side in self.points)
            + PYTHON_STEP
        )

    def sides(self, covariance: Covariance) -> list[Product]:
        """The covariance of the rows, which has the scale, and that of the columns."""
        (product,) = products(covariance)
        rows, columns = (tuple(product.factors[place] for place in side) for side in self.factors)
        return [Product(product.scales, rows), Product((), columns)]

    def transposed(self) -> Table:
        height, width = map(len, self.points)
        order = self.order.view(height, width).mT.flatten()
        cells = self.cells % width * height + self.cells // width
        return Table(self.factors[::-1], self.points[::-1], cells, order)


def _squarest_table(product: Product, points: Tensor) -> Table | None:
    places, tables = range(len(product.factors)), []
    # A few of the points rule out scattered ones, however many there are.
    some = points[:: math.isqrt(len(points)) // 2]
    counts = [len(distinct_rows(some[:, columns])[0]) for _, columns in product.factors]
    if min(counts) * max(counts) > len(points):
        return None
    # How many points share a side with the first is the length of the other side.
    shared = [(points[:, columns] == points[0, columns]).all(-1) for _, columns in product.factors]
    for count in places[1:]:
        for rows in itertools.combinations(places[1:], count):
            factors = rows, [place for place in places if place not in rows]
            width, height = (int(torch.stack([shared[p] for p in side]).all(0).sum()) for side in factors)
            if height * width != len(points):
                continue
            keys = (Product((), tuple(product.factors[p] for p in side)).keys(points) for side in factors)
            (row_points, row), (column_points, column) = map(distinct_rows, keys)
            if (len(row_points), len(column_points)) == (height, width):
                cells = row * width + column
                if cells.bincount().max() == 1:
                    sides = points[row_points], points[column_points]
                    tables.append(Table(factors, sides, cells, cells.argsort()))
    return min(tables, key=lambda table: table.work, default=None)


_tables = TensorMemo[Table]()


def _with_noise_by_column(table: Table, noise: Tensor) -> Table | None:
    """The table, turned so that each column has one noise, if it can be."""
    grid = noise[table.order].view(len(table.points[0]), -1)
    if not grid.min() > 0:
        return None
    return table if (grid == grid[0]).all() else table.transposed() if (grid == grid[:, :1]).all() else None


class TableRoot:
    """A ``KroneckerRoot`` for points in any order."""

    batch_shape = torch.Size()

    def __init__(self, table: Table, factors: KroneckerRoot) -> None:
        self.table, self.factors, self.size = table, factors, factors.size

    def solve(self, columns: Tensor, known: Tensor | None = None) -> Tensor:
        return self.factors.solve(columns[..., self.table.order, :])

    def solve_transposed(self, columns: Tensor) -> Tensor:
        return self.factors.solve_transposed(columns)[..., self.table.cells, :]

    def inverse_diagonal(self) -> Tensor:
        return self.factors.inverse_diagonal()[self.table.cells]


@dataclass(frozen=True)
class TableCache(Cache):
    stamp: MatrixStamp
    root: TableRoot


class TableSolver(RootedSolver):
    """O(a^3 + b^3) for ``a`` rows by ``b`` columns, with one noise in each row or in each column."""

    name = "kronecker"

    @classmethod
    def of(cls, matrix: NoisyGram, previous: Cache | None, for_density: bool) -> Self | None:
        if matrix.size <= STRUCTURED_ROWS or not is_plain(matrix):
            return None
        terms = products(matrix.covariance)
        if len(terms) > 1 or not 2 <= len(terms[0].factors) <= _MOST_FACTORS:
            return None
        grows = isinstance(previous, (TableCache, StateSpaceCache)) and previous.stamp.begins(matrix)
        if grows and isinstance(previous, TableCache) and previous.root.size == matrix.size:
            return cls(matrix, previous.root.table, previous)
        # The filter takes each further time at a constant cost.
        if keeps_dense_factor(matrix, previous) or (grows and StateSpaceSolver.of(matrix, previous, False)):
            return None
        found = _tables(
            partial(_squarest_table, terms[0], matrix.points), matrix.points, matrix.covariance.definition
        )
        table = found and _with_noise_by_column(found, matrix.noise)
        if table is None or 2 * table.work > dense_work(matrix.size):
            return None
        rival = StateSpaceSolver.of(matrix, None, for_density) if table.work > 10 * PYTHON_STEP else None
        return None if rival and rival.work < table.work else cls(matrix, table)

    def __init__(self, matrix: NoisyGram, table: Table, known: TableCache | None = None) -> None:
        super().__init__(matrix)
        self.table, self._known = table, known

    @property
    def work(self) -> float:
        return self.table.work

    @property
    def is_affordable(self) -> bool:
        return self.work <= AFFORDABLE_WORK

    def sides(self) -> tuple[Side, Side]:
        (rows, columns, _), cells = self._gram(), self.table.cells
        return Side(cells // len(columns), rows, len(rows)), Side(cells % len(columns), columns, len(columns))

    def _gram(self) -> KroneckerGram:
        table = self.table
        sides = zip(table.sides(self.matrix.covariance), table.points, strict=True)
        rows, columns = (side.matrix(points, points) for side, points in sides)
        return KroneckerGram(rows, columns, self.matrix.noise.detach()[table.order[: len(columns)]])

    def whiten(self, columns: Tensor) -> Whitened:
        gram, noise = self._gram(), self.matrix.noise
        root = TableRoot(self.table, KroneckerRoot(gram))
        whitened = root.solve(columns)

        def link(coefficients: Tensor, scale: float) -> Tensor:
            # Noises that are equal now may each have a gradient of their own.
            solved = root.solve_transposed(whitened @ coefficients.unsqueeze(-1))[:, 0]
            in_noise = (solved.square() / scale - root.inverse_diagonal()) / 2
            residual = (columns @ coefficients)[self.table.order] / scale**0.5
            return gram.log_density(residual, root.factors) + linked([noise], [in_noise], noise)

        return Whitened(whitened.mT @ whitened, root.factors.log_determinant(), link)

    def condition(self, observations: Observations) -> TablePosterior:
        with torch.no_grad():
            cache = self._known or TableCache(
                MatrixStamp(self.matrix), TableRoot(self.table, KroneckerRoot(self._gram()))
            )
        return TablePosterior(self.matrix, observations, cache)


class TablePosterior(RootedPosterior):
    """A query's covariance with the table is an outer product, so its marginals need only the two sides."""

    def __init__(self, matrix: NoisyGram, observations: Observations, cache: TableCache) -> None:
        super().__init__(matrix, observations, cache.root)
        self.cache, self.table, self.factors = cache, cache.root.table, cache.root.factors

    def quick_means(self, points: Tensor, columns: Tensor) -> Tensor:
        factors = self.factors
        whitened = self.root.solve(columns).unflatten(0, factors.values.shape)
        return self._bilinear(points, whitened * factors.values.rsqrt().unsqueeze(-1), 1)

    def quick_explained(self, points: Tensor) -> Tensor:
        return self._bilinear(points, self.factors.values.reciprocal().unsqueeze(-1), 2)[:, 0]

    def _bilinear(self, points: Tensor, weights: Tensor, power: int) -> Tensor:
        """``a' weights b``, for the powers ``a`` and ``b`` of a query's two sides in the eigenvectors."""
        table, factors, found = self.table, self.factors, []
        bases = factors.point_vectors, factors.scale.unsqueeze(-1) * factors.task_vectors
        sides = list(zip(table.sides(self.covariance), table.points, bases, strict=True))
        for part in points.split(
            max(chunk_entries(points.device) // max(len(weights), weights[0].numel()), 1)
        ):
            turned = []
            for side, known, basis in sides:
                firsts, places = distinct_rows(side.keys(part))
                turned.append(((side.matrix(part[firsts], known) @ basis) ** power, places))
            (rows, row), (columns, column) = turned
            half = (rows @ weights.flatten(1)).unflatten(1, weights.shape[1:])
            found.append((half[row] * columns[column].unsqueeze(-1)).sum(1))
        return torch.cat(found)
