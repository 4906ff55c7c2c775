"""The exact GP on each of a batch of small designs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries
from ...inference.covariances import Covariance
from ...linalg.batched import noisy_factor, require_sound_rows
from ...linalg.semidefinite import without_rounding


class Neighbourhoods(NamedTuple):
    """The data of a batch of designs."""

    #: The rows of the training data at which the readings are, ``(B, m)``.
    rows: Tensor
    points: Tensor
    noise: Tensor
    #: One or more sets of targets less their prior mean, ``(B, m, k)``. The model's own is the last.
    residuals: Tensor

    def select(self, chosen: Tensor) -> "Neighbourhoods":
        return Neighbourhoods(*(part[chosen] for part in self))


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


def posterior(covariance: Covariance, data: Neighbourhoods, queries: Tensor) -> Tensor:
    """The ``k`` means and then the variance, ``(B, q, k + 1)``, at each design's queries ``(B, q, D)``."""
    with torch.no_grad():
        whole = covariance.matrix if len(queries) == 1 else covariance.between
        lower, sound = noisy_factor(whole(data.points, data.points), data.noise)
        require_sound_rows(sound, data.rows)
    residuals, cross = whiten(lower, data.residuals), whiten(lower, whole(queries, data.points).mT)
    prior = covariance.variance(queries)
    variance = without_rounding(prior - cross.square().sum(-2), prior, torch.finfo(prior.dtype).eps)
    return torch.cat((cross.mT @ residuals, variance.unsqueeze(-1)), -1)
