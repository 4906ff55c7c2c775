"""The low-rank part of a covariance: all that its values at a few pivots explain.

Neighbours are blind to a signal that is wide, weak or added to another. So the function is written as
``features(x) @ w`` with standard normal weights, plus a remainder, and only the remainder goes to the
neighbours (Gyger, Furrer and Sigrist, 2025). Each term of a sum has pivots of its own, or the largest would
take them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from ...compute.reads import read_together
from ...compute.sizes import chunk_entries
from ...inference.covariances import Covariance
from ...linalg.cholesky import FactorizationError
from .ordering import hashed_uniforms, scattered
from .pool import Pool
from .terms import Term, terms_of

# The values at the pivots have a noise of this share of the variance. The remainder takes it up, so the
# model stays as it is, and the pivots' matrix stays regular at any lengthscale.
_PIVOT_NOISE = 1e-9
# A point is no pivot if less than this share of its variance is left.
_LEAST_SHARE = 1e-7
# Nor is it one if all the points together could not tell this share of their noise from what is left.
_LEAST_SIGNAL = 0.01
# Pivots are chosen among this many points.
_CANDIDATES = 8192
# Each round draws this many times as many points as it may keep.
_DRAWS_PER_PIVOT = 2
_LEAST_ROUND = 16
_LARGEST_ROUND = 128
# The pivots of each term in the smallest low-rank part. Each next one has twice as many.
_FIRST_RANK = 32
# Neighbours follow the terms that have at least this share of the largest remainder.
_LEADING_SHARE = 0.03


class Pivots(NamedTuple):
    """Prepared points for each term of a covariance. They suit other hyperparameters too."""

    points: tuple[Tensor, ...]
    #: The places of the terms that the neighbours should follow, the largest remainder first.
    leading: tuple[int, ...]
    #: The mean variance that is left of the other terms.
    neglected: float = 0.0

    @property
    def rank(self) -> int:
        return sum(map(len, self.points))

    @property
    def next_growth(self) -> int:
        """The most that the next low-rank part adds. A term that fell short of its share has nothing left."""
        counts = list(map(len, self.points))
        return max(counts) * counts.count(max(counts)) or _FIRST_RANK * len(counts)

    @staticmethod
    def none(pool: Pool) -> Pivots:
        """No low-rank part."""
        return next(growing_pivots(pool))


class Features:
    """Takes prepared points ``(..., D)`` to ``(..., rank)``, differentiably in them and in the covariance."""

    def __init__(self, covariance: Covariance, pivots: Pivots) -> None:
        self.rank, self._parts = pivots.rank, []
        for term, points in zip(terms_of(covariance, pivots.points[0].shape[-1]), pivots.points, strict=True):
            if len(points):
                gram = term.matrix(points, points) + torch.diag(_pivot_noise(term.variance(points)))
                upper, failed_at = torch.linalg.cholesky_ex(gram, upper=True)
                if failed_at:
                    raise FactorizationError(
                        "The covariance matrix of some far points is not positive definite: the kernel is "
                        "not valid on this space. Choose a valid one."
                    )
                self._parts.append((term, points, upper))

    def __call__(self, points: Tensor) -> Tensor:
        if not self.rank:
            return points[..., :0]
        found = [
            torch.cat([_whitened(term.matrix(chunk, at), upper) for term, at, upper in self._parts], -1)
            for chunk in points.flatten(0, -2).split(max(chunk_entries(points.device) // self.rank, 1))
        ]
        return torch.cat(found).unflatten(0, points.shape[:-1])


def _pivot_noise(variances: Tensor) -> Tensor:
    return _PIVOT_NOISE * variances + torch.finfo(variances.dtype).tiny


def _whitened(cross: Tensor, upper: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(upper, cross, upper=True, left=False)


class _Factor:
    """A partial Cholesky factor of one term on the candidates, whose pivots are drawn by what is left.

    Always taking the largest remainder would spend the pivots on outlying points, and none on clusters.
    """

    def __init__(self, term: Term, points: Tensor, noise: Tensor, count: int) -> None:
        self._term, self._points, self._noise = term, points, noise
        self._variances = self.left = term.variance(points)
        self._least = (_LEAST_SHARE * self.left).maximum(_LEAST_SIGNAL * noise / count)
        self._columns, self.rows = points[:, :0], torch.arange(0, device=points.device)
        self._drawn = 0

    def grow(self, rank: int) -> None:
        """Add pivots up to this many, or until nothing is left."""
        while len(self.rows) < rank and (count := int((useful := self.left > self._least).sum())):
            wanted = min(rank - len(self.rows), max(len(self.rows) // 2, _LEAST_ROUND), _LARGEST_ROUND)
            # Precise readings tell more of a remainder, up to the point where that is their noise.
            chances = (self.left / (self._noise + self.left.mean())).where(useful, 0)
            clocks = hashed_uniforms(self._drawn, self._drawn + len(chances), chances.device).neg().log1p()
            self._drawn += len(chances)
            drawn = (chances / -clocks).nan_to_num().topk(min(_DRAWS_PER_PIVOT * wanted, count))
            if not self._add(drawn.indices, wanted):
                break

    def _add(self, drawn: Tensor, most: int) -> bool:
        """Keep those of the drawn rows that the others do not explain."""
        points, known = self._points[drawn], self._columns[drawn]
        gram = self._term.matrix(points, points) - known @ known.T
        gram.diagonal().add_(_pivot_noise(self._variances[drawn]))
        matrix, least = read_together(gram, self._least[drawn].min())
        upper, places, rank, _ = dpstrf(matrix, tol=float(least))
        if not (rank := min(rank, most)):
            return False
        kept = drawn.new_tensor(places[:rank] - 1)
        cross = self._term.matrix(self._points, points[kept]) - self._columns @ known[kept].T
        columns = _whitened(cross, gram.new_tensor(upper[:rank, :rank]))
        self._columns, self.rows = (
            torch.cat((self._columns, columns), -1),
            torch.cat((self.rows, drawn[kept])),
        )
        self.left = (self.left - columns.square().sum(-1)).clamp_min(0)
        return True


def _leading(remainders: Sequence[Tensor]) -> tuple[tuple[int, ...], float]:
    """``Pivots.leading`` and ``neglected``, from what is left of each term's variances."""
    left = torch.stack([remainder.mean() for remainder in remainders]).tolist()
    places = sorted(range(len(left)), key=lambda place: -left[place])
    leading = tuple(place for place in places if left[place] >= _LEADING_SHARE * max(left))
    return leading, sum(left[place] for place in places[len(leading) :])


def growing_pivots(pool: Pool) -> Iterator[Pivots]:
    """No pivots, and then ever more, for as long as they leave anything. It takes no graph."""
    rows = scattered(len(pool), pool.points.device)[:_CANDIDATES]
    points, noise = pool.at(rows), pool.noise[rows]
    terms = terms_of(pool.covariance, points.shape[-1])
    factors, each, rank = [_Factor(term, points, noise, len(pool)) for term in terms], _FIRST_RANK, -1
    while (total := sum(len(factor.rows) for factor in factors)) > rank:
        leading = _leading([factor.left for factor in factors])
        yield Pivots(tuple(points[factor.rows] for factor in factors), *leading)
        for factor in factors:
            factor.grow(each)
        each, rank = 2 * each, total


def pivots_for_any_scale(typical: Pool, present: Pool) -> Pivots:
    """A few pivots for each term, even for one that seems to be flat, or nothing beside the noise.

    :param typical: The points under lengthscales like their distances, which spread the pivots.
    :param present: The points under the hyperparameters that the neighbours should follow.
    """
    rows = scattered(len(typical), typical.points.device)[:_CANDIDATES]
    points, found, remainders = typical.at(rows), [], []
    each = (terms_of(pool.covariance, points.shape[-1]) for pool in (typical, present))
    for spread, term in zip(*each, strict=True):
        factor = _Factor(spread, points, points.new_zeros(len(points)), len(points))
        factor.grow(_FIRST_RANK)
        found.append(points[factor.rows])
        features = Features(term, Pivots((found[-1],), ()))(points)
        remainders.append(term.variance(points) - features.square().sum(-1).minimum(term.variance(points)))
    return Pivots(tuple(found), *_leading(remainders))


def without_weights(products: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Woodbury's identity, on the products of ``rank`` features and further columns under the remainder.

    :return: The further columns' products under the whole covariance; the factor of the weights' posterior
        precision; and the weights' posterior means for each of those columns.
    """
    precision = products[..., :rank, :rank].clone()
    precision.diagonal(dim1=-2, dim2=-1).add_(1)
    lower = torch.linalg.cholesky_ex(precision).L
    explained = torch.linalg.solve_triangular(lower, products[..., :rank, rank:], upper=False)
    means = torch.linalg.solve_triangular(lower.mT, explained, upper=True)
    return products[..., rank:, rank:] - explained.mT @ explained, lower, means
