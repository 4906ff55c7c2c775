"""What every way of conditioning a Gaussian process offers to the models and their features.

A *site* says what is observed or asked for: a point, one task of a point, or a linear functional. Sites are
rows of a tensor ``(..., n, D)``, and a posterior's covariance is a function of two such rows. All
posteriors are of a process with mean zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .covariances import Covariance
from .moments import ConditionalMoments


class Observations(NamedTuple):
    """All that a posterior depends on besides the covariance function, in tensors of its own."""

    sites: Tensor
    noise: Tensor
    #: Targets minus the prior mean.
    residual: Tensor

    def rows(self, rows: slice | Tensor) -> Observations:
        return Observations(self.sites[..., rows, :], self.noise[..., rows], self.residual[..., rows])


class Posterior(Protocol):
    """A process given some observations."""

    #: The prior's.
    covariance: Covariance

    def moments(self, sites: Tensor) -> ConditionalMoments:
        """The mean, the variances and, where they are known, the covariances at ``sites``."""


class Regression(Protocol):
    """The posterior means that other residuals ``(..., n, k)`` would give at the same sites and noise."""

    def __call__(self, sites: Tensor) -> Tensor:
        """The means ``(..., m, k)``."""

    def information(self) -> Tensor:
        """``residuals' B^-1 residuals``, ``(..., k, k)``, for the noisy Gram matrix ``B``."""


class LeftOut(NamedTuple):
    """Each observation against its prediction from the groups that it is not in."""

    #: Residuals less their predictions, ``(..., n, k)``.
    errors: Tensor
    #: The variance of those errors, noise included, ``(..., n)``.
    variance: Tensor
    #: The errors made independent within each group, where their covariance is known.
    whitened: Tensor | None = None


class Cache:
    """What a posterior leaves for the next one. It is immutable and holds no graph, so models share it."""

    def without(self, rows: Sequence[int]) -> Cache | None:
        """What is still of use once these observations are gone."""
        return None

    def __deepcopy__(self, memo: dict[int, object]) -> Cache:
        return self


class StoredPosterior(Posterior, Protocol):
    """A posterior that keeps its observations."""

    #: The rows that it is conditioned on, without the missing ones.
    observations: Observations
    #: What ``condition`` takes as ``previous``.
    cache: Cache | None = None

    def regression(self, residuals: Tensor) -> Regression:
        """Condition on ``k`` other sets of residuals ``(..., n, k)``."""

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        """Predict ``residuals`` ``(..., n, k)`` group by group, or row by row, from all the others.

        :param groups: Each row's group, numbered from zero without gaps.
        """

    def followed(self, sites: Tensor, earlier: ConditionalMoments | None, slack: float) -> ConditionalMoments:
        """Like ``moments``, for sites whose marginals are asked for after every change.

        :param earlier: The last result, which this call may use up.
        :param slack: The relative difference from its sites that counts as rounding.
        """
        return self.moments(sites)
