"""Local predictions of several tasks or of a tangent vector, whose rows at one point share a design."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..inference.moments import Moments, OperatorMoments
from ..predictions.distribution import Prediction, exact_normal
from ..predictions.marginals import MarginalTasks, UnknownCovariance
from ..predictions.tangent import from_pair_sums, pair_sums, tangent_normal
from ..solvers.neighbours.local import LocalPosterior
from .priors import Prior


def several_outputs(prior: Prior, posterior: LocalPosterior, dtype: torch.dtype) -> Prediction:
    """The prediction of the rows of ``prior``, from one design at each point."""

    def predict(sites: Tensor, together: int) -> tuple[Tensor, Tensor]:
        found = posterior.predict(posterior.observations.residual.unsqueeze(-1), sites, together)
        mean, variance = found.unflatten(-2, (-1, together)).unbind(-1)
        return prior.mean.unflatten(-1, (-1, count)) + mean[..., :count], variance

    count = prior.tasks or 1
    if prior.tangent is None:
        return MarginalTasks.from_moments(
            *(part.to(dtype).contiguous() for part in predict(prior.sites, count))
        )
    sums = pair_sums(prior.tangent.frame)
    mean, variances = predict(prior.combined(sums).sites, sums.shape[-2])
    mean, along = mean.flatten(-2), partial(_moments_along, from_pair_sums(variances, count))
    components = exact_normal(mean, along(sums[..., :count, :]), torch.Size(), dtype, None)
    return tangent_normal(components, mean, prior.tangent.frame, along)


def _moments_along(covariances: Tensor, weights: Tensor) -> Moments:
    variances = (weights @ covariances * weights).sum(-1).clamp_min(0)
    return OperatorMoments(UnknownCovariance(variances.flatten(-2)), variances.dtype)
