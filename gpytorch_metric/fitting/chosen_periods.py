"""Periods that the user has set. A descent only refines one, since the likelihood's peaks are narrow."""

import math
from dataclasses import replace

import gpytorch

from ..inference.hyperparameters import set_raw_values
from ..inference.module_copies import independent_copy
from .gaussian import GaussianPlan
from .objectives import Effort
from .procedure import maximise
from .result import FitResult
from .starting_values import has_chosen_period, release_period

# The best of n frequencies gains about log n nats on mere noise. Another period must gain this many more.
_CLEAR_GAIN = 3.0


def with_best_periods(model: gpytorch.models.GP, result: FitResult, effort: Effort) -> FitResult:
    """``result``; or that of a search over all periods, if it is clearly better than the chosen ones."""
    if not any(map(has_chosen_period, model.modules())):
        return result
    rival = independent_copy(model)
    for module in filter(has_chosen_period, rival.modules()):
        release_period(module)
    searched = maximise(GaussianPlan(rival, effort))
    gain = searched.log_likelihood - result.log_likelihood
    if not gain > math.log(model.train_targets.numel()) + _CLEAR_GAIN:
        return result
    set_raw_values(model.parameters(), rival.parameters())
    remark = f"a search over all periods beat those that were set by {gain:.1f} nats"
    return replace(searched, message=f"{searched.message}; {remark}")
