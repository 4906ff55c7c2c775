"""A shortlist from a low-rank copy of the kernel, searched exactly: Theorem 2 of Sung et al.

With features ``C`` from which the earlier picks are projected out, a point's gain is about
``|C(x)|^2 cos^2`` of its angle with the query. The points in the narrowest double cone survive each step.
"""

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, require_memory, spans
from ...linalg.selection import reductions
from ..basis import WhitenedBasis
from .ordering import scattered
from .pool import Pool

_LANDMARKS = 128
# The measured peak of the search's temporaries, with the gaps that they leave in the heap.
_CHUNKS_AT_WORK = 24


class FeatureSearch:
    """Nystrom features of all points, from landmarks that are drawn among them."""

    def __init__(self, pool: Pool, seed: int) -> None:
        points = pool.points
        purpose = f"The feature search among {len(pool):,} points"
        chunk = min(chunk_entries(points.device), len(pool) * _LANDMARKS)
        require_memory(
            len(pool) * (_LANDMARKS + 16) + _CHUNKS_AT_WORK * chunk, points, purpose, 'Use search="greedy".'
        )
        landmarks = scattered(len(pool), points.device, int(seed))[:_LANDMARKS]
        self.pool, self.basis = pool, WhitenedBasis(pool.covariance, points[landmarks])
        self.features = points.new_empty(len(pool), self.basis.projection.shape[-1])
        self.noise, self.lengths = pool.noise.clone(), points.new_empty(len(pool))
        for rows in spans(0, len(pool), self.basis.chunk_rows(points)):
            features = self.features[rows] = self.basis.features(points[rows])
            self.lengths[rows] = features.square().sum(-1)
            # What the features miss counts as noise.
            self.noise[rows] += self.basis.rest(points[rows], features)
        self.prior = pool.covariance.variance(points)

    def survivors(self, queries: Tensor, size: int, count: int) -> Tensor:
        """``count`` distinct rows for each query: its most correlated points, and each step's best."""
        per_step = count // (2 * size)
        # Features cannot tell apart the points that are closer together than the landmarks.
        nearest = self.pool.most_correlated(queries, count - per_step * size)
        if per_step == 0:
            return nearest
        parts = spans(0, len(queries), chunk_entries(queries.device) // len(self.pool))
        return torch.cat([self._extended(queries[part], nearest[part], size, per_step) for part in parts])

    def _extended(self, queries: Tensor, nearest: Tensor, size: int, per_step: int) -> Tensor:
        features, kept = self.features, [nearest]
        target = self.basis.features(queries)
        cross, variance = target @ features.T, self.lengths.repeat(len(queries), 1)
        directions = target.new_zeros(len(queries), size, target.shape[-1])
        picks = nearest[:, :0]
        for step in range(size):
            gains = reductions(cross.unsqueeze(-2), variance, self.noise, self.prior).scatter_(-1, picks, -1)
            gain, best = gains.max(-1, keepdim=True)
            kept.append(gains.scatter_(-1, torch.cat(kept, -1), -1).topk(per_step).indices)
            picks, picked = torch.cat((picks, best), -1), features[best]
            # The pick's feature, less its part along the earlier ones, gives its covariance with all points.
            scale = torch.where(gain > 0, (variance.gather(-1, best) + self.noise[best]).rsqrt(), 0)
            directions[:, step] = (picked - picked @ directions.mT @ directions).squeeze(-2) * scale
            row = directions[:, step] @ features.T
            variance.addcmul_(row, row, value=-1)
            cross.addcmul_(cross.gather(-1, best) * scale, row, value=-1)
        return torch.cat(kept, -1)
