"""Independent latent functions, one for each class, as one prediction with several outputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..inference.moments import ConditionalMoments, Moments
from ..inference.protocols import Posterior
from .distribution import ExactCovariance


class ClassMoments(ConditionalMoments):
    """The moments of all classes, in which each point's lie together; or some ``rows`` of that."""

    def __init__(self, parts: Sequence[Moments], rows: Tensor | None = None) -> None:
        first = parts[0]
        self.parts, self.like = parts, first.like
        self.rows = (
            torch.arange(len(parts) * first.shape[-1], device=first.like.device) if rows is None else rows
        )
        self.shape = first.shape[:-1] + self.rows.shape

    def _interleaved(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack(tuple(values), -1).flatten(-2)[..., self.rows]

    def mean(self) -> Tensor:
        return self._interleaved([part.mean() for part in self.parts])  # type: ignore[attr-defined]

    def variance(self) -> Tensor:
        return self._interleaved([part.variance().expand(part.shape) for part in self.parts])

    def prior_variance(self) -> Tensor:
        return self._interleaved([part.prior_variance().expand(part.shape) for part in self.parts])

    def covariance(self) -> Tensor:
        points, classes = self.rows // len(self.parts), self.rows % len(self.parts)
        each = torch.stack([part.covariance() for part in self.parts], -3)
        return each[..., classes[:, None], points[:, None], points] * (classes[:, None] == classes)

    def at(self, rows: slice) -> Moments:
        return ClassMoments(self.parts, self.rows[rows])

    def sample(self, count: int) -> Tensor:
        draws = [
            ExactCovariance(part, part.shape, self.like.dtype).zero_mean_mvn_samples(count)
            for part in self.parts
        ]
        return self._interleaved(draws)


class ClassPosteriors(Posterior):
    """One posterior for each class."""

    def __init__(self, parts: Sequence[Posterior]) -> None:
        self.parts, self.covariance = parts, parts[0].covariance

    def moments(self, sites: Tensor) -> ClassMoments:
        return ClassMoments([part.moments(sites) for part in self.parts])
