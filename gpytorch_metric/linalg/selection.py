"""Greedy choice of observations by the variance that they remove.

Observing candidate ``u`` lowers the variance at a target by ``c(target, u)^2 / (v(u) + noise(u))``, where
``c`` and ``v`` are the covariance and variance given the earlier picks (Proposition 1 of Sung, Gramacy
and Haaland, with noise). Each pick adds one row to a Cholesky factor of the picks against all candidates.
"""

import torch
from torch import Tensor

from .batches import column_squares

# Below this many roundings of its prior variance, a candidate's variance is known to be zero.
_ROUNDINGS = 256


def _informative(total: Tensor, prior: Tensor) -> Tensor:
    return total > prior * (_ROUNDINGS * torch.finfo(total.dtype).eps)


def reductions(cross: Tensor, variance: Tensor, noise: Tensor, prior: Tensor) -> Tensor:
    """The fall in the sum of the targets' variances that each candidate would bring, ``(..., N)``.

    :param cross: Covariances of targets and candidates, ``(..., T, N)``.
    :param prior: The candidates' prior variances, whose rounding ``variance`` carries.
    """
    total = variance + noise
    informative = _informative(total, prior)
    return torch.where(informative, column_squares(cross) / total.where(informative, 1), 0)


class GreedySelection:
    """The state of a batch of independent greedy searches, each among ``N`` candidates.

    :param variance: The candidates' variances, ``(..., N)``. The search owns it, and ``cross``.
    :param noise: Their noise variances.
    :param prior: Their prior variances.
    :param steps: The most picks that will be made.
    :param cross: Their covariances with the targets, ``(..., T, N)``, if there are targets.
    """

    def __init__(
        self, variance: Tensor, noise: Tensor, prior: Tensor, steps: int, cross: Tensor | None = None
    ) -> None:
        self.variance, self.noise, self.cross = variance, noise.expand_as(variance), cross
        self.prior = prior.expand_as(variance)
        self.rows = variance.new_empty(*variance.shape[:-1], steps, variance.shape[-1])
        self.count = 0

    def gains(self) -> Tensor:
        """What each candidate would remove now; without targets, its own variance."""
        if self.cross is None:
            return self.variance.clamp_min(0)
        return reductions(self.cross, self.variance, self.noise, self.prior)

    def pick(self, index: Tensor, covariance: Tensor) -> None:
        """Condition on one candidate in each search.

        :param index: The candidates, ``(..., 1)``.
        :param covariance: Their covariances with all candidates before any pick, ``(..., N)``.
        """
        total = (self.variance + self.noise).gather(-1, index)
        scale = torch.where(_informative(total, self.prior.gather(-1, index)), total.rsqrt(), 0)
        earlier = self.rows[..., : self.count, :]
        own = earlier.take_along_dim(index.unsqueeze(-1), -1)
        row = (covariance - (own.mT @ earlier).squeeze(-2)) * scale
        self.rows[..., self.count, :] = row
        self.count += 1
        self.variance.addcmul_(row, row, value=-1)
        if self.cross is not None:
            column = self.cross.take_along_dim(index.unsqueeze(-1), -1) * scale.unsqueeze(-1)
            self.cross.addcmul_(column, row.unsqueeze(-2), value=-1)
