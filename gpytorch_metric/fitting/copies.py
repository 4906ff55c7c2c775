"""Records that stand in the data twice, with the same point and the same target.

Under any noise such a pair has probability zero, so the likelihood grows without bound as the noise vanishes,
and an optimum that interpolates everything beats the real one.
"""

import math
from dataclasses import replace

import gpytorch
import torch
from torch import Tensor

from ..inference.hyperparameters import set_raw_values
from ..inference.module_copies import independent_copy
from ..models.base import Model
from .gaussian import GaussianPlan
from .objectives import Effort
from .procedure import maximise
from .result import FitResult

# The optimum of all records is the same one if it keeps this share of the distinct ones' noise.
_KEPT_NOISE = 0.25


def _copied_rows(model: gpytorch.models.GP) -> Tensor | None:
    """Which rows repeat an earlier record, if any does."""
    inputs, targets = model.train_inputs, model.train_targets
    if targets.dim() > 1 or any(x.dim() > 2 for x in inputs) or getattr(model, "train_functionals", None):
        return None
    records = torch.column_stack([part.detach().double() for part in (*inputs, targets)])
    distinct, places = records.nan_to_num().unique(dim=0, return_inverse=True)
    rows = torch.arange(len(records), device=records.device)
    first = rows.new_full((len(distinct),), len(rows)).scatter_reduce_(0, places, rows, "amin")
    return None if len(distinct) == len(records) else (first[places] != rows) & ~targets.isnan()


def without_copies(model: gpytorch.models.GP, result: FitResult, effort: Effort) -> FitResult:
    """``result``; or, if its noise has vanished and there are copies, the optimum that they do not make."""
    noise = result.estimates.get("noise")
    if (
        noise is None
        or not math.isnan(noise[1])
        or (copies := _copied_rows(model)) is None
        or not copies.any()
    ):
        return result
    distinct = independent_copy(model)
    if isinstance(distinct, Model):
        distinct.forget(copies)
    else:
        distinct.set_train_data([x[~copies] for x in model.train_inputs], model.train_targets[~copies], False)
    result, remark = (
        maximise(GaussianPlan(distinct, effort)),
        f"{int(copies.sum()):,} exact copies of other records were left out",
    )
    set_raw_values(model.parameters(), distinct.parameters())
    whole = maximise(GaussianPlan(model, effort, nearby=True))
    if whole.estimates["noise"][0] >= _KEPT_NOISE * result.estimates["noise"][0]:
        return replace(whole, message=f"{whole.message}; {remark} of the search")
    set_raw_values(model.parameters(), distinct.parameters())
    return replace(result, message=f"{result.message}; {remark} of the likelihood")
