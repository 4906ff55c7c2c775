"""Vecchia's approximation of the latent function (Katzfuss and Guinness, 2021).

In max-min order, each value is conditioned on its most correlated predecessors. The training points come
first and the queries after them. The noise plays no part in that, so it may be as large as it likes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...compute.ranks import Ranks
from ...compute.sizes import require_memory, spans
from ...compute.workers import share
from ...linalg.autoregression import Autoregression, NoisyAutoregression, weight_matrix
from .kriging import designs_per_tile, last_whitening_rows
from .ordering import Separations, max_min_order, scattered
from .pool import Pool, first_distinct
from .predecessors import predecessors
from .scales import Scales
from .terms import Remainder

# This share of each reading's noise counts as part of the latent value, which leaves the model as it is and
# keeps a smooth kernel's matrices regular. The second number is the least, as a share of the variance.
_NUGGET_SHARE, _LEAST_NUGGET = 1e-4, 1e-10
# The error that a solve may leave in a mean or in a draw, in posterior standard deviations; and in a
# covariance, as a share of it.
_MEAN_ERROR, _DRAW_ERROR, _COVARIANCE_ERROR = 1e-3, 0.1, 1e-4
# A query's neighbours are this share of its own spacing apart, but for one in this many: the nearest.
# All the nearest would lie on one side of a gap, or on one track.
_NEIGHBOUR_SPACING, _NEAREST_RATIO = 0.7, 5
# The queries that lie farthest from all else carry the covariance across a gap, and the others interpolate
# them. This many, or one in this many, get this many more neighbours.
_COARSE_QUERIES, _COARSE_RATIO, _COARSE_EXTRA = 1024, 32, 72
_COLUMNS_PER_SOLVE = 24
# The numbers that each pair of a point and a neighbour takes at the peak.
_NUMBERS_PER_NEIGHBOUR = 10


def _coarse_to_fine(pool: Pool, limits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The max-min order, and how far each point is from those before it, or its limit if that is less."""
    order, spacings = max_min_order(pool)
    spacings = spacings if limits is None else spacings.minimum(limits[order])
    # On a grid, equal spacings would follow each other along its rows, in chains too long to solve quickly.
    jittered = spacings * (1 + 0.1 * scattered(len(order), order.device) / len(order))
    spacings, places = jittered.sort(descending=True, stable=True)
    return order[places], spacings


def _variances(pool: Pool) -> Tensor:
    """The prior variance of each point, or the mean one where that is larger."""
    # A remainder carries the rounding of the whole.
    covariance = pool.covariance.whole if isinstance(pool.covariance, Remainder) else pool.covariance
    variances = covariance.variance(pool.points).expand(len(pool))
    return variances.maximum(variances.mean())


class _Conditionals(NamedTuple):
    weights: sparse.csr_array
    variances: np.ndarray


def _conditionals(
    pool: Pool, nuggets: Tensor, wanted: range, count: int, search: Callable[[Tensor], Tensor], ranks: Ranks
) -> _Conditionals:
    """The distribution of each ``wanted`` row of a pool, given some earlier ones.

    :param search: From some rows to the ``count`` that each is conditioned on, filled up with -1.
    """
    purpose = f"A joint posterior at {len(wanted):,} points"
    require_memory(_NUMBERS_PER_NEIGHBOUR * count * len(wanted), nuggets, purpose, "Use a LocalGP.")

    def regress(rows: Tensor) -> Tensor:
        taken = rows.clamp_min(0)
        weights = last_whitening_rows(pool.covariance, pool.at(taken), nuggets[taken], rows >= 0)
        return torch.column_stack((rows[:, :-1], weights[:, :-1] / -weights[:, -1:], weights[:, -1] ** -2))

    def this_ranks_share() -> Tensor:
        found, mine = nuggets.new_zeros(len(wanted), 2 * count + 1), ranks.share(len(wanted))
        places = torch.arange(wanted.start + mine.start, wanted.start + mine.stop, device=nuggets.device)
        rows = torch.column_stack((search(places), places))
        parts = list(spans(0, len(rows), designs_per_tile(count + 1, rows.device)))
        results = share(regress, (rows[part] for part in parts), rows.device, not pool.covariance.opaque)
        for part, values in zip(parts, results, strict=True):
            found[mine][part] = values
        return found

    found = ranks.total(this_ranks_share).cpu().numpy()
    weights = weight_matrix(found[:, :count].astype(np.int32), found[:, count:-1], len(pool))
    return _Conditionals(weights, found[:, -1].copy())


class LatentField:
    """The posterior of the latent values at the points of a pool, given a reading of each."""

    def __init__(self, pool: Pool, neighbours: int, ranks: Ranks) -> None:
        variances, self.neighbours = _variances(pool), neighbours
        nuggets = (_NUGGET_SHARE * pool.noise.minimum(variances)).maximum(_LEAST_NUGGET * variances)
        self.order, self.spacings = _coarse_to_fine(pool)
        self.ordered = pool.subset(self.order)
        # Without noise to average, the nearest points are worth less.
        self.scales = Scales.of(self.ordered, in_order=True)._replace(far_ratio=3)
        #: The part of each ordered reading's noise that its latent value includes.
        self.nuggets = nuggets[self.order]
        search, rows = partial(predecessors, pool, self.order, neighbours), range(len(pool))
        prior = Autoregression(*_conditionals(self.ordered, self.nuggets, rows, neighbours, search, ranks))
        noise = (pool.noise - nuggets).maximum(nuggets * _NUGGET_SHARE)
        self.system = NoisyAutoregression(prior, noise[self.order].reciprocal().cpu().numpy())

    def means(self, readings: Tensor) -> Tensor:
        """The posterior means at the ordered points, for some columns of the pool's ``readings``."""
        # Each column is solved as if it had the prior's scale, whatever its units.
        precisions = self.system.precisions
        loads = precisions * readings[self.order].cpu().numpy()
        sizes = np.abs(loads).sum(0) / precisions.sum() / _variances(self.ordered).mean().sqrt().item()
        sizes = np.where(sizes > 0, sizes, 1)
        solution = self.system.solve(loads / sizes, absolute=_MEAN_ERROR) * sizes
        return torch.from_numpy(solution).to(readings.device)


class ExtendedField:
    """The joint posterior covariance at further points, the ``queries``.

    :param lower: The factor of the precision of a low-rank part's weights. The field is then that of the
        remainder, and all points end in their features.
    """

    def __init__(self, field: LatentField, queries: Pool, ranks: Ranks, lower: Tensor) -> None:
        self._lower, width = lower, queries.points.shape[-1] - len(lower)
        self._features, self._training_features = queries.points[:, width:], field.ordered.points[:, width:]
        count, neighbours = len(field.ordered), field.neighbours
        nearest = field.ordered.most_correlated(queries.points, 1)
        later = torch.arange(count, count + len(queries), device=nearest.device).unsqueeze(-1)
        gaps = Separations(field.ordered.followed_by(queries)).between(later, nearest).flatten()
        order, spacings = _coarse_to_fine(queries, gaps)
        pool = field.ordered.followed_by(queries.subset(order))
        mixed = torch.cat((field.spacings, _NEIGHBOUR_SPACING * spacings)).argsort(
            descending=True, stable=True
        )

        def search(size: int, rows: Tensor) -> Tensor:
            spread = predecessors(pool, mixed, size, mixed.argsort()[rows])
            near, sure = (
                field.ordered.most_correlated(pool.at(rows), min(size, count)),
                size // _NEAREST_RATIO,
            )
            both = near[:, :sure], mixed[spread].where(spread >= 0, -1), near[:, sure:]
            return first_distinct(torch.cat(both, -1), size)

        nuggets = torch.cat((field.nuggets, _LEAST_NUGGET * _variances(queries)[order]))
        coarse = min(count + max(_COARSE_QUERIES, len(queries) // _COARSE_RATIO), len(pool))
        stages = (range(count, coarse), neighbours + _COARSE_EXTRA), (range(coarse, len(pool)), neighbours)
        parts = [
            _conditionals(pool, nuggets, rows, size, partial(search, size), ranks)
            for rows, size in stages
            if rows
        ]
        weights = sparse.vstack([part.weights for part in parts], "csr")
        self._system, self._order, self._places = field.system, order, order.argsort()
        self._among = Autoregression(weights[:, count:], np.concatenate([part.variances for part in parts]))
        self._on_training = weights[:, :count]

    def _at_queries(self, training: np.ndarray, innovations: np.ndarray) -> Tensor:
        values = self._among.forward(self._on_training @ training + innovations)
        return torch.from_numpy(values).to(self._places.device)[self._places]

    def _loads_of(self, weights: Tensor) -> np.ndarray:
        """The loads of readings of the low-rank part."""
        return self._system.precisions * (self._training_features @ weights).cpu().numpy()

    def times(self, columns: Tensor) -> Tensor:
        """The covariance times ``columns``, ``(m, k)``."""
        found = []
        for part in columns.split(_COLUMNS_PER_SOLVE, -1):
            loads = self._among.backward(part[self._order].cpu().numpy())
            training = self._system.solve(self._on_training.T @ loads, relative=_COVARIANCE_ERROR)
            weights = part[:0]
            if len(self._lower):
                # The weights matter by what the remainder's posterior mean does not take over from them.
                taken_over = self._training_features.T @ part.new_tensor(self._system.precisions * training)
                weights = torch.cholesky_solve(self._features.T @ part - taken_over, self._lower)
                training = training - self._system.solve(self._loads_of(weights), relative=_COVARIANCE_ERROR)
            found.append(self._at_queries(training, self._among.variances * loads) + self._features @ weights)
        return torch.cat(found, -1)

    def sample(self, count: int) -> Tensor:
        """Draws with mean zero, ``(count, m)``, from torch's generator."""

        def white(*shape: int) -> np.ndarray:
            return torch.randn(shape, dtype=torch.float64, device=self._places.device).cpu().numpy()

        draws = self._places.new_empty(count, len(self._places), dtype=torch.float64)
        for part in draws.split(_COLUMNS_PER_SOLVE):
            loads = self._system.loads_of_draws(white(2, self._on_training.shape[1], len(part)))
            innovations = np.sqrt(self._among.variances) * white(len(self._places), len(part))
            weights = part.new_tensor(white(len(self._lower), len(part)))
            weights = torch.linalg.solve_triangular(self._lower.T, weights, upper=True)
            training = self._system.solve(loads - self._loads_of(weights), absolute=_DRAW_ERROR)
            part.copy_((self._at_queries(training, innovations) + self._features @ weights).T)
        return draws
