"""The exact likelihood of some rows and columns of a table, which stands in for the whole in a search."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..compute.ranks import Ranks
from ..inference.covariances import NoisyGram
from ..solvers.base import Whitened
from ..solvers.choice import choose_solver
from ..solvers.neighbours.ordering import scattered
from ..solvers.rooted import RootedSolver, Side
from ..solvers.work import dense_work
from .exact_density import ExactDensity

# A table is searched whole if its work times the square of its lengthscales is at most this.
_WHOLE_WORK = 1e9
# The work of the part on which all scales are tried: a few milliseconds.
_SEARCH_WORK = 2e8
# The part that leads to the last steps takes this share of the whole table's work.
_MIDDLE_SHARE = 1 / 16
# Each cut keeps this share of one side.
_CUT = 0.8
# No side is cut below this many sites or times.
_SHORTEST_SIDE = 16


class SubtableDensity(ExactDensity):
    """A ``Density`` of some ``rows``, weighted to stand for all."""

    def __init__(self, ranks: Ranks, matrix: NoisyGram, rows: Tensor) -> None:
        super().__init__(ranks)
        self.rows, self.points, self.thinning = rows, matrix.points[rows], matrix.size / len(rows)

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        part, weight = NoisyGram(matrix.covariance, self.points, matrix.noise[self.rows]), self.thinning
        products, log_determinant, link = super().whiten(part, columns[self.rows])
        return Whitened(weight * products, weight * log_determinant, lambda *given: weight * link(*given))


def _turns(covariance: Tensor) -> Tensor:
    """Each site's turn: a random one, then its closest, and so on. Pairs show short ranges and the noise."""
    deviations = covariance.diagonal().sqrt()
    closest = (covariance / deviations).fill_diagonal_(-math.inf).argmax(-1)
    anchors = scattered(len(covariance), covariance.device)
    order = dict.fromkeys(torch.stack((anchors, closest[anchors]), -1).flatten().tolist())
    return anchors.new_tensor(list(order)).argsort()


def _kept(side: Side, turns: Tensor | None, count: float) -> Tensor:
    """Which rows have one of about so many sites, or of so many times in stretches over the whole record."""
    if turns is not None:
        return turns[side.numbers] < count
    period = side.length / max(round(math.sqrt(count) / 3), 1)
    return side.numbers % period < period * count / side.length


@torch.no_grad()
def subtables(solver: RootedSolver, ranks: Ranks, lengthscales: int) -> list[SubtableDensity]:
    """Ever larger parts of the solver's table, each cut from the side that saves the most work.

    There are none if so many ``lengthscales`` can be tried on the whole.
    """
    if solver.work * lengthscales**2 <= _WHOLE_WORK:
        return []
    matrix, sides, found = solver.matrix, solver.sides(), list[SubtableDensity]()
    turns = [None if side.covariance is None else _turns(side.covariance) for side in sides]

    def cut(counts: list[float]) -> tuple[float, list[float], Tensor]:
        rows = torch.stack(list(map(_kept, sides, turns, counts))).all(0).nonzero()[:, 0]
        part = choose_solver(matrix.among(rows), for_density=True)
        return part.work if isinstance(part, RootedSolver) else dense_work(len(rows)), counts, rows

    work, counts, rows = solver.work, [float(side.length) for side in sides], None
    middle = [_MIDDLE_SHARE * work] if _MIDDLE_SHARE * work > 2 * _SEARCH_WORK else []
    for most in (*middle, _SEARCH_WORK):
        while work > most and (long := [at for at, count in enumerate(counts) if count > _SHORTEST_SIDE]):
            trials = ([count * _CUT ** (at == side) for at, count in enumerate(counts)] for side in long)
            work, counts, rows = min(map(cut, trials), key=lambda trial: trial[0])
        if rows is not None and len(rows) > _SHORTEST_SIDE:
            found.insert(0, SubtableDensity(ranks, matrix, rows))
    return found
