"""Greedy choice of observations by the variance that they remove.

Observing candidate ``u`` lowers the variance at a target by ``c(target, u)^2 / (v(u) + noise(u))``, where
``c`` and ``v`` are the covariance and variance given the earlier picks (Proposition 1 of Sung, Gramacy
and Haaland, with noise). Each pick adds one row to a Cholesky factor of the picks against all candidates.
"""

import torch
from torch import Tensor

from ..compute.batches import column_squares
from .cholesky import PIVOT_ROUNDINGS


def _floor(prior: Tensor) -> Tensor:
    """Below this, a candidate's variance is known to be zero, as a pivot would be."""
    return prior * (PIVOT_ROUNDINGS * torch.finfo(prior.dtype).eps)


def _divisor(variance: Tensor, noise_above_floor: Tensor, floor: Tensor) -> Tensor:
    """``variance + noise``, or infinity where that is only rounding. ``where`` would take twice as long."""
    return torch.threshold_(variance + noise_above_floor, 0, torch.inf) + floor


def _squares(cross: Tensor) -> Tensor:
    return cross.squeeze(-2).square() if cross.shape[-2] == 1 else column_squares(cross)


def reductions(cross: Tensor, variance: Tensor, noise: Tensor, prior: Tensor) -> Tensor:
    """The fall in the sum of the targets' variances that each candidate would bring, ``(..., N)``.

    :param cross: Covariances of targets and candidates, ``(..., T, N)``.
    :param prior: The candidates' prior variances, whose rounding ``variance`` carries.
    """
    floor = _floor(prior)
    return _squares(cross) / _divisor(variance, noise - floor, floor)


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
        self.variance, self.cross = variance, cross
        floor = _floor(prior)
        self.floors = noise - floor, floor
        self.divisor = _divisor(variance, *self.floors)
        self.rows = variance.new_empty(*variance.shape[:-1], steps, variance.shape[-1])
        self.count = 0

    def gains(self) -> Tensor:
        """What each candidate would remove now; without targets, its own variance."""
        if self.cross is None:
            return self.variance.clamp_min(0)
        return _squares(self.cross).div_(self.divisor)

    def pick(self, index: Tensor, covariance: Tensor) -> None:
        """Condition on one candidate in each search.

        :param index: The candidates, ``(..., 1)``.
        :param covariance: Their covariances with all candidates before any pick, ``(..., N)``.
        """
        scale = self.divisor.gather(-1, index).rsqrt_()
        earlier = self.rows[..., : self.count, :]
        chosen_row = _column(earlier, index).squeeze(-1).unsqueeze(-2)
        row = self.rows[..., self.count, :]
        known = (chosen_row @ earlier).squeeze(-2)
        torch.mul(known.sub_(covariance), -scale, out=row)
        self.count += 1
        self.divisor = _divisor(self.variance.addcmul_(row, row, value=-1), *self.floors)
        if self.cross is not None:
            self.cross.addcmul_(_column(self.cross, index) * scale.unsqueeze(-1), row.unsqueeze(-2), value=-1)


def _column(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.gather(-1, index.unsqueeze(-1).expand(*matrix.shape[:-1], 1))
