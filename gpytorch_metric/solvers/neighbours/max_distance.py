"""Exhaustive greedy search that looks at only a ball round each query: Theorem 1 of Sung et al.

A search runs among the closest points. If, at each of its steps, no point outside that ball could have
gained as much as the pick did, the design is that of a search among all. If not, the ball grows.
"""

import torch
from torch import Tensor

from ...linalg.batched import noisy_factor
from .geometry import CovarianceGeometry
from .greedy import greedy_designs, queries_per_search
from .index import MetricIndex
from .kriging import designs_per_tile, whiten
from .pool import Pool

# The first ball holds this many designs' worth of points.
_FIRST_BALL = 8
# A ball with more than one in this many points saves too little.
_LARGEST_BALL = 3
# A bound must stay under this share of the gain, which is far more room than rounding needs.
_MARGIN, _FIRST_MARGIN = 0.99, 1 - 1e-6
# The next radius is sought within this many doublings, and then stretched, as its design may differ.
_DOUBLINGS, _BISECTIONS, _STRETCH = 8, 9, 1.08


class GainBound:
    """For each step of some designs, the most that a point at a given distance from the query could gain.

    With ``w = B^-1 k`` for the noisy Gram matrix ``B`` of the earlier picks, ``lam`` at most its least
    eigenvalue, and ``e_i`` a bound on the point's covariance with pick ``i``, the gain is at most
    ``(envelope(r) + sum |w_i| e_i)^2 / (least noise + max(0, variance - sum e_i^2 / lam))``.
    Theorem 1 takes the largest ``e_i`` for all; the triangle inequality gives each pick its own.
    """

    def __init__(
        self,
        pool: Pool,
        index: MetricIndex,
        queries: Tensor,
        designs: Tensor,
        start: int,
        least_noise: Tensor,
    ) -> None:
        self.geometry: CovarianceGeometry = index.geometry
        self.least_noise, self.variance = least_noise, self.geometry.envelope(queries.new_zeros(1, 1))
        located = self.geometry.locate(queries).unsqueeze(-2)
        self.offsets = self.geometry.distance(located, index.located[designs]).squeeze(-2)
        points = pool.points[designs]
        lower, sound = noisy_factor(pool.covariance.between(points, points), pool.noise[designs])
        inverse = whiten(lower, torch.eye(designs.shape[-1], dtype=lower.dtype, device=lower.device))
        cross = pool.covariance.between(points, queries.unsqueeze(-2))
        whitened = inverse @ cross
        #: The first picks are made by their covariance with the query.
        self.start, self.first_covariances = start, cross[:, :start, 0].abs()
        #: What each pick did gain; zero where rounding leaves that unknown.
        self.gains = whitened.squeeze(-1).square().where(sound.all(-1, keepdim=True), 0)
        self.weights = _sum_of_earlier(whitened * inverse).abs()
        # The trace of the inverse is at least its largest eigenvalue.
        traces = _sum_of_earlier(inverse.square().sum(-1, keepdim=True)).squeeze(-1)
        self.inverse_eigenvalues = traces.minimum(1 / least_noise)

    def __call__(self, radii: Tensor) -> Tensor:
        """The bounds ``(Q, size)`` for points at ``radii`` ``(Q, 1)`` and beyond."""
        reach = self.geometry.envelope((radii - self.offsets).clamp_min(0)).unsqueeze(-1)
        cross = self.geometry.envelope(radii) + (self.weights @ reach).squeeze(-1)
        explained = _sum_of_earlier(reach.square()).squeeze(-1) * self.inverse_eigenvalues
        return cross.square() / (self.least_noise + (self.variance - explained).clamp_min(0))

    def excludes(self, radii: Tensor) -> Tensor:
        """Whether no point that far away could have been picked, ``(Q, 1)``."""
        first = self.geometry.envelope(radii) < _FIRST_MARGIN * self.first_covariances
        later = (self(radii) < _MARGIN * self.gains)[:, self.start :]
        return torch.cat((first, later), -1).all(-1, keepdim=True)

    def least_radius(self, too_small: Tensor) -> Tensor:
        """About the smallest radius that ``excludes``."""
        radii = too_small * 2**_DOUBLINGS
        for step in range(1, _BISECTIONS + 1):
            shorter = radii / 2 ** (_DOUBLINGS / 2**step)
            radii = shorter.where(self.excludes(shorter), radii)
        return radii


def _sum_of_earlier(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows[..., :-1, :], (0, 0, 1, 0)).cumsum(-2)


def pruned_designs(pool: Pool, queries: Tensor, size: int, start: int) -> tuple[Tensor, Tensor]:
    """The designs of a greedy search among all points, and how many points each search examined."""
    designs = queries.new_empty(len(queries), size, dtype=torch.long)
    counts = torch.full_like(designs[:, 0], _FIRST_BALL * size)
    pending = torch.ones_like(counts, dtype=torch.bool)
    index, least_noise = pool.index, pool.noise.min()
    while index and len(worthwhile := (pending & (counts * _LARGEST_BALL <= len(pool))).nonzero()[:, 0]):
        # Queries that need about as many points are searched together.
        needed, order = counts[worthwhile].sort(descending=True, stable=True)
        count = int(needed[0])
        group = worthwhile[order[: queries_per_search(count, size, queries.device)]]
        group = group[: designs_per_tile(size, queries.device)]
        chunk = queries[group]
        located = index.geometry.locate(chunk)
        distances, rows = index.closest(located, count)
        designs[group] = greedy_designs(pool, chunk, size, start, rows)
        bound, edge = GainBound(pool, index, chunk, designs[group], start, least_noise), distances[:, -1:]
        unproven = ~bound.excludes(edge).squeeze(-1)
        pending[group], counts[group] = unproven, count
        if unproven.any():
            radii = _STRETCH * bound.least_radius(edge).squeeze(-1)
            wider = index.count_within(located[unproven], radii[unproven])
            counts[group[unproven]] = wider.clamp_min(count + count // 2)
    designs[pending] = greedy_designs(pool, queries[pending], size, start, None)
    return designs, counts.masked_fill(pending, len(pool))
