"""The rows that stay put while observations come and go, with all that is costly to compute from them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from gpytorch.utils.warnings import NumericalWarning
from torch import Tensor

from ...compute.ranks import Ranks
from ...inference.covariances import NoisyGram
from .accuracy import MOST_DENSE_ROWS, DesignError, Rank, sufficient_rank
from .cells import Cells, cells_for_designs
from .density import Densities
from .pivots import Features, Pivots
from .pool import Pool
from .scales import Scales
from .storage import Memory

Kept = TypeVar("Kept")

# The rank grows until the means are this many posterior standard deviations from the exact ones.
_DESIGN_TOLERANCE = 0.15
# Beyond the dense solver's reach each step costs seconds, and makes every prediction slower.
_LARGE_DESIGN_TOLERANCE = 0.25
# An error is reported from this many times the tolerance on.
_WORST_RATIO = 1.25
# A user who asks for smaller designs than this wants speed, and the error may be as much larger.
_USUAL_SIZE = 96
# A design of twice the size takes five times as long.
_MOST_WIDENING = 2
# Cells may be finer for as long as the designs err by no more than this.
_SPARE_ERROR = 0.1
_FINENESSES = (1, 4, 16)
# Columns lie in the span of earlier ones if no more than this share of them is left over.
_SPAN_ROUNDING = 1e-11


class Span(NamedTuple):
    """Some columns, as an orthonormal basis times their coordinates."""

    basis: Tensor
    coordinates: Tensor
    #: Where to keep what is linear in the basis.
    memory: Memory


class Settled:
    """The rows from ``start`` to ``stop`` of all that a model has had. Each result is made on first use.

    :param size: The readings in a design.
    :param sees_far: Whether designs may be joined by a low-rank part.
    """

    def __init__(self, pool: Pool, start: int, size: int, sees_far: bool) -> None:
        self.pool, self.start, self.stop = pool, start, start + len(pool)
        self.size, self.sees_far, self._memory = size, sees_far, Memory({}, [])

    def kept(self, name: str, build: Callable[[], Kept], settings: object = None) -> Kept:
        """The result of ``build``, which is called once for these settings."""
        return self._memory.recall(name, settings, (), build)

    def _merged(self) -> tuple[Cells, Pool]:
        """Coarse cells let a design see farther. Where it sees all that matters, finer ones err less."""
        pool, size = self.pool, self.size
        if len(pool) <= size:
            return Cells.of_single_rows(pool), pool
        # On little data a low-rank part or the dense solver sees far at little cost.
        first, *finer = _FINENESSES[self.sees_far and len(pool) <= MOST_DENSE_ROWS :]
        cells = cells_for_designs(pool, size, fineness=first)
        centres = cells.centres_of(pool)

        def has_room_to_spare(centres: Pool) -> bool:
            return DesignError(centres, size)(Pivots.none(pool), 1) <= _SPARE_ERROR**2

        if self.sees_far and 2 * len(centres) <= len(pool) and has_room_to_spare(centres):
            for fineness in finer:
                trial = cells_for_designs(pool, size, fineness=fineness)
                if not has_room_to_spare(trial_centres := trial.centres_of(pool)):
                    break
                cells, centres = trial, trial_centres
        return cells, centres

    @property
    def cells(self) -> Cells:
        """The cells among which designs are chosen."""
        return self.kept("cells", self._merged)[0]

    @property
    def centres(self) -> Pool:
        """The cells' centres, with the noise of their means."""
        return self.kept("cells", self._merged)[1]

    @property
    def rank(self) -> Rank:
        """The low-rank part that the designs need."""

        def choose() -> Rank:
            if not self.sees_far:
                return Rank(Pivots.none(self.pool), 0.0)
            slack = max(_USUAL_SIZE / self.size, 1)
            tolerance = _DESIGN_TOLERANCE if len(self.pool) <= MOST_DENSE_ROWS else _LARGE_DESIGN_TOLERANCE
            error_of = DesignError(self.centres, self.size)
            rank = sufficient_rank(self.pool, error_of, (slack * tolerance) ** 2, _MOST_WIDENING)
            if (error := rank.error**0.5) > _WORST_RATIO * slack * tolerance and not rank.is_dense:
                warnings.warn(
                    f"The means are about {error:.2g} posterior standard deviations from the exact "
                    "GP's, and the deviations are wider to allow for that: no low rank within reach makes up "
                    f"for the neighbours among {len(self.pool):,} points. Raise neighbours or size.",
                    NumericalWarning,
                    stacklevel=2,
                )
            return rank

        return self.kept("rank", choose)

    def led(self, pool: Pool) -> Pool:
        """Any points, with neighbours that follow what the low-rank part leaves."""
        return pool.led_by(self.rank.pivots.leading)

    @property
    def scales(self) -> Scales:
        """The scales of the centres."""
        return self.kept("scales", lambda: Scales.of(self.led(self.centres)))

    @property
    def features_of(self) -> Features:
        return self.kept("basis", lambda: Features(self.pool.covariance, self.rank.pivots))

    @property
    def features(self) -> Tensor:
        """The low-rank part's features of each row."""
        return self.kept("features", lambda: self.features_of(self.pool.points))

    @property
    def merged_features(self) -> Tensor:
        """The features, with those of each cell's centre replaced by the cell's mean."""

        def build() -> Tensor:
            means = self.cells.readings(self.pool.noise, self.features).values
            return self.features.index_copy(0, self.cells.centres, means)

        return self.features if len(self.centres) == len(self.pool) else self.kept("merged features", build)

    def span(self, columns: Tensor) -> Span:
        """Columns ``(rows, k)``, in the basis of the last ``k`` if they lie in its span.

        A trend's columns are mixed anew at each observation, and nothing need be solved again for that.
        """
        name, columns = f"{columns.shape[-1]} columns", columns.detach()
        if (known := self._memory.latest(name)) is not None:
            coordinates = known.basis.T @ columns
            left = (columns - known.basis @ coordinates).square().sum(0)
            if (left <= _SPAN_ROUNDING**2 * coordinates.square().sum(0)).all():
                return known._replace(coordinates=coordinates)
        with torch.inference_mode(False):
            basis = torch.linalg.qr(columns).Q
        return self._memory.keep(name, Span(basis, basis.T @ columns, Memory({}, [])))

    def cell_means(self, columns: Tensor) -> Tensor:
        """The mean of each column in each cell."""
        basis, coordinates, memory = self.span(columns)
        means = memory.recall("cells", None, (), lambda: self.cells.readings(self.pool.noise, basis).values)
        return means @ coordinates

    def products(self, columns: Tensor, neighbours: int, ranks: Callable[[], Ranks]) -> Tensor:
        """``C' B^-1 C`` for the features followed by the columns, where ``B`` is the noisy remainder."""
        (basis, coordinates, memory), pool = self.span(columns), self.pool

        def compute() -> Tensor:
            # The weights' covariance is part of every variance, so its neighbours are as many as a design's.
            widening = 1 if self.rank.is_plain else _MOST_WIDENING
            build = partial(Densities(pool, neighbours).at, self.rank.pivots, ranks(), widening)
            density = self.kept("density", build, neighbours)
            matrix, features = NoisyGram(pool.covariance, pool.points, pool.noise), self.features
            return density.remainder_products(matrix, torch.cat((features, basis), -1), features.shape[-1])

        products, rank = memory.recall("products", neighbours, (), compute), self.rank.pivots.rank
        products = torch.cat((products[:, :rank], products[:, rank:] @ coordinates), -1)
        return torch.cat((products[:rank], coordinates.T @ products[rank:]))
