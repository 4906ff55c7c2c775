"""Each observation predicted from all the others, from the diagonal of one inverse."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs.missing import observed_rows
from ..linalg.semidefinite import without_rounding
from .conditioned import ConditionedGP


class LeaveOneOut(NamedTuple):
    """Tensors of the targets' shape, with NaN where a target is missing. Each task is left out alone."""

    mean: Tensor
    #: The variance of the latent function, as ``model(x)`` would give it.
    variance: Tensor
    #: That plus the observation's noise: what ``(y - mean) ** 2`` is to be compared with.
    predictive_variance: Tensor


@torch.no_grad()
def leave_one_out(model: ConditionedGP, options: dict[str, Any]) -> LeaveOneOut:
    """See ``ExactGP.leave_one_out``."""
    dataset = model._dataset()
    if dataset is None or dataset.size == 0:
        raise ValueError("The model holds no observations to leave out. Add some with observe.")
    solution = model._posterior(model._training_prior(options), forked=False).solution
    predictive = solution.factor.inverse_diagonal().reciprocal()
    latent = without_rounding(
        predictive - solution.observations.noise, predictive, torch.finfo(predictive.dtype).eps
    )
    targets = dataset.targets.flatten(-dataset.event_dims)
    observed = observed_rows(targets)
    rows = slice(None) if observed is None else observed
    mean = targets[..., rows] - solution.weights.squeeze(-1) * predictive

    def shaped(values: Tensor) -> Tensor:
        full = targets.new_full((*mean.shape[:-1], targets.shape[-1]), torch.nan)
        full[..., rows] = values.to(full.dtype)
        return full.unflatten(-1, dataset.targets.shape[-dataset.event_dims :])

    mean = shaped(mean)
    return LeaveOneOut(
        *model._user_outputs(mean, shaped(latent)), model._user_outputs(mean, shaped(predictive))[1]
    )
