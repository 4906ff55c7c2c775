"""The exact GP on each of a batch of small designs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries
from ...inference.covariances import Covariance
from ...linalg.batched import noisy_factor, require_sound_rows
from ...linalg.cholesky import FactorizationError
from ...linalg.semidefinite import without_rounding


class Neighbourhoods(NamedTuple):
    """The data of a batch of designs."""

    #: The rows of the training data at which the readings are, ``(B, m)``.
    rows: Tensor
    points: Tensor
    noise: Tensor
    #: One or more sets of targets less their prior mean, ``(B, m, k)``. The model's is the last.
    residuals: Tensor

    def select(self, chosen: Tensor) -> "Neighbourhoods":
        return Neighbourhoods(*(part[chosen] for part in self))


class FarPart(NamedTuple):
    """The posterior of a low-rank part, ``features(x) @ w``."""

    features: Callable[[Tensor], Tensor]
    #: Gives the features of rows of the training data; if asked, of the readings that are merged there.
    at: Callable[[Tensor, bool], Tensor]
    #: The Cholesky factor of the weights' precision.
    lower: Tensor
    #: The weights' means for each set of targets, ``(rank, k)``.
    means: Tensor

    def variances(self, features: Tensor) -> Tensor:
        """The variance of ``features @ w``, for features ``(..., rank)``."""
        return whiten(self.lower, features.flatten(0, -2).T).square().sum(0).view(features.shape[:-1])


def designs_per_tile(size: int, device: torch.device) -> int:
    """How many designs to factor at once."""
    return max(chunk_entries(device) // (8 * size**2), 1)


def whiten(lower: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, columns, upper=False)


def log_likelihoods(covariance: Covariance, data: Neighbourhoods) -> Tensor:
    """The log-density of each design's targets up to a constant; minus infinity where it is singular."""
    lower, sound = noisy_factor(covariance.matrix(data.points, data.points), data.noise)
    terms = whiten(lower, data.residuals[..., -1:]).squeeze(-1).square() / 2
    return (terms + lower.diagonal(dim1=-2, dim2=-1).log()).sum(-1).neg().where(sound.all(-1), -torch.inf)


def last_whitening_rows(covariance: Covariance, points: Tensor, noise: Tensor, used: Tensor) -> Tensor:
    """For sets of readings ``(B, m)``, the weights that give the last one's whitened error given the others.

    :param used: False for those that only fill a set up.
    """
    gram = covariance.between(points, points)
    if not used.all():
        gram = gram * (used.unsqueeze(-1) & used.unsqueeze(-2))
    lower, sound = noisy_factor(gram, noise.where(used, 1))
    if not sound.all():
        raise FactorizationError(
            "The covariance matrix of some neighbours is not positive definite: the kernel is not valid "
            "on this space, or too inexact at short distances. Choose a valid or a rougher kernel."
        )
    last = torch.zeros_like(noise).unsqueeze(-1)
    last[:, -1] = 1
    return torch.linalg.solve_triangular(lower.mT, last, upper=True).squeeze(-1)


def posterior(
    covariance: Covariance, data: Neighbourhoods, queries: Tensor, far: FarPart | None = None
) -> Tensor:
    """The ``k`` means and then the variance, ``(B, q, k + 1)``, at each design's queries ``(B, q, D)``.

    :param far: A low-rank part. The designs then predict only what it leaves.
    """
    whole = covariance.matrix if len(queries) == 1 else covariance.between
    cross, prior = whole(queries, data.points).mT, covariance.variance(queries)
    with torch.no_grad():
        gram = whole(data.points, data.points)
    left = prior
    if far is not None:
        near, features = far.at(data.rows, False), far.features(queries)
        gram, cross = gram.baddbmm(near, near.mT, alpha=-1), cross - near @ features.mT
        left = prior - features.square().sum(-1)
    lower, sound = noisy_factor(gram, data.noise)
    require_sound_rows(sound, data.rows)
    cross = whiten(lower, cross)
    means, variance = cross.mT @ whiten(lower, data.residuals), left - cross.square().sum(-2)
    if far is not None:
        weights = torch.linalg.solve_triangular(lower.mT, cross, upper=True)
        unexplained = features - weights.mT @ far.at(data.rows, True)
        means, variance = means + unexplained @ far.means, variance + far.variances(unexplained)
    variance = without_rounding(variance, prior, torch.finfo(prior.dtype).eps)
    return torch.cat((means, variance.unsqueeze(-1)), -1)
