"""A Student-t likelihood whose tails take the function's roughness for noise, and leave it too smooth."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from gpytorch.likelihoods import StudentTLikelihood
from torch import Tensor

from ..inference.hyperparameters import set_raw_values, set_within_bounds
from ..linalg.cholesky import FactorizationError
from ..models.latent import LatentGP
from .coordinates import Coordinates
from .gaussian import GaussianPlan
from .latent import LatentPlan
from .objectives import Effort
from .procedure import maximise
from .result import FitResult

# Below this, a Student-t's degrees of freedom describe no noise.
_FEWEST_DEGREES = 2.5
# GPyTorch's default degrees of freedom.
_USUAL_DEGREES = 7.0
# A gross error is this many times the upper quartile of the errors.
_GROSS_QUARTILES = 7.0
# The largest share of gross errors that the usual degrees of freedom can bear.
_MOST_GROSS = 0.05
# The first fit picks the rows on which the two are compared, which favours it by about this factor.
_SELECTION_BIAS = 1.03


def with_lighter_tails(model: LatentGP, result: FitResult, effort: Effort) -> FitResult:
    """``result``; or, if its tails are the heaviest, that of lighter ones if they predict no worse."""
    likelihood = model.likelihood
    if not (
        isinstance(likelihood, StudentTLikelihood)
        and all(parameter.requires_grad for parameter in likelihood.parameters())
        and not list(likelihood.named_priors())
        and likelihood.deg_free.item() < _FEWEST_DEGREES
    ):
        return result
    values = [parameter.detach().clone() for parameter in model.parameters()]
    if reweighted := _reweighted(model, result, effort):
        return reweighted
    set_raw_values(model.parameters(), values)
    return result


def _reweighted(model: LatentGP, robust: FitResult, effort: Effort) -> FitResult | None:
    """Take the kernel and the mean from a Gaussian fit without the gross errors (Rousseeuw and Leroy, 1987).

    :return: ``None`` where that fails or predicts worse. The parameters may have moved even then.
    """

    def errors() -> Tensor:
        return (model.leave_one_out().mean - model.train_targets).abs()

    before, likelihood = errors(), model.likelihood
    kept = before <= _GROSS_QUARTILES * before.kthvalue(math.ceil(0.75 * len(before))).values
    if (gross := int((~kept).sum())) > _MOST_GROSS * len(kept):
        return None
    try:
        stand_in = model.gaussian_stand_in(kept)
        gaussian = maximise(GaussianPlan(stand_in, effort))
        with torch.no_grad():
            set_within_bounds(likelihood, "raw_noise", likelihood.noise.maximum(stand_in.likelihood.noise))
            set_within_bounds(
                likelihood, "raw_deg_free", torch.full_like(likelihood.deg_free, _USUAL_DEGREES)
            )
        held = [parameter for parameter in model.parameters() if parameter is not likelihood.raw_noise]
        result = maximise(LatentPlan(model, effort, Coordinates(model, [], {}, held)))
        is_worse = errors()[kept].square().sum() > _SELECTION_BIAS * before[kept].square().sum()
    except (ValueError, FactorizationError):
        # The rows that are left may not determine a trend, and lighter tails may not settle.
        return None
    if is_worse or not (gaussian.converged and result.converged):
        return None
    return replace(
        result,
        iterations=robust.iterations + result.iterations,
        evaluations=robust.evaluations + result.evaluations,
        message=f"{result.message}; the likelihood was highest under the heaviest tails, so deg_free is held "
        f"at {likelihood.deg_free.item():.3g} and the kernel is fitted without {gross} gross errors",
        estimates=gaussian.estimates | result.estimates,
        aic=robust.aic + 2 * (robust.log_likelihood - result.log_likelihood),
    )
