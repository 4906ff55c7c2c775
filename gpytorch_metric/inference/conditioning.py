"""The one way from a covariance and observations to their exact posterior."""

from torch import Tensor

from .covariances import Covariance
from .dense import DensePosterior
from .forks import Fork
from .low_rank import LowRankPosterior
from .protocols import Cache, Observations, StoredPosterior
from .solution import Slack
from .sparse import sparse_posterior


def condition(
    covariance: Covariance,
    observations: Observations,
    previous: Cache | None = None,
    slack: Slack = Slack(),  # noqa: B008
    fork: Fork | None = None,
    observed: Tensor | None = None,
) -> StoredPosterior:
    """Condition a process on observations, or raise if they have no density.

    :param previous: The cache of any earlier posterior. Whatever still holds in it is used again.
    :param observed: The rows to condition on, if not all.
    """
    if observed is not None:
        observations, fork = observations.rows(observed), fork and fork.among(observed)
    if covariance.is_low_rank(observations.noise):
        return LowRankPosterior(covariance, observations)
    sparse = sparse_posterior(covariance, observations, previous)
    return sparse or DensePosterior(covariance, observations, previous, slack, fork)
