"""Maximum likelihood, or maximum a posteriori where there are priors."""

import warnings
from typing import Any

import gpytorch
import torch
from tqdm.auto import tqdm

from ...inference.module_copies import independent_copy
from ...inputs import data
from ..likelihoods import task_count
from ..local import LocalGP
from ..metric_gp import MetricGP
from ..optimization import FitResult
from ..recursive import RecursiveGP
from ..transaction import change_hyperparameters
from .procedure import Procedure

_PROGRESS_DELAY_SECONDS = 2.0
_RECURSIVE_FIT_POINTS = 3000


class ConvergenceWarning(UserWarning):
    """``fit`` stopped before it reached an optimum."""


def _fit_recursive(model: RecursiveGP, x: Any, y: Any, **options: Any) -> FitResult:
    if model.count:
        raise ValueError("A RecursiveGP is fitted before it streams. Call model.reset() first.")
    if x is None or y is None:
        raise ValueError("A RecursiveGP keeps no data. Call fit(model, x, y).")
    (x,), y = data.as_observations(x, y, (model.basis,), model.basis.device, columns=model.column_names())
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = order[:_RECURSIVE_FIT_POINTS].sort().values.to(x.device)
    trial = independent_copy(model)
    exact = MetricGP(x[rows].to(model.basis), y[rows].to(model.basis), trial.covar_module, trial.mean_module)
    exact.likelihood = trial.likelihood
    result = fit(exact, **options)
    model.load_checkpoint(trial.observe(x, y).checkpoint()).eval()
    return result


def fit(
    model: Any, x: Any = None, y: Any = None, *, max_iterations: int = 200, progress: bool = True
) -> FitResult:
    """Fit the trainable hyperparameters of a GP, and leave it in evaluation mode.

    Hyperparameters that are still at GPyTorch's defaults start from the data's scales, and the search runs
    on logarithms, so the result does not depend on units. If it raises, the model is as it was.

    :param model: Any ``ExactGP``, ours or GPyTorch's; a ``RecursiveGP`` that has not streamed yet; or a
        ``LocalGP``, for which the likelihood is Vecchia's, estimated from ``model.fit_terms`` of its terms.
    :param x: With ``y``, the first data of a ``RecursiveGP``. The exact likelihood of up to 3,000 of these
        points is maximised, and then the model observes them all.
    :param max_iterations: The most L-BFGS-B steps to take.
    :param progress: Whether to show a progress bar once the fit has taken two seconds.
    """
    if isinstance(model, RecursiveGP):
        options = {"max_iterations": max_iterations, "progress": progress}
        return change_hyperparameters(model, lambda: _fit_recursive(model, x, y, **options))
    if x is not None or y is not None:
        raise TypeError("This model holds its own data. Call fit(model), after observe or set_train_data.")
    if not isinstance(model, (gpytorch.models.ExactGP, LocalGP)):
        raise TypeError(
            f"fit takes an ExactGP, a RecursiveGP or a LocalGP, not a {type(model).__name__}. Train it "
            "with a torch optimiser."
        )
    if model.train_inputs is None or model.train_targets.numel() == 0:
        raise ValueError("The model has no data to fit. Add some with observe or set_train_data first.")
    data.as_targets(model.train_targets, model.train_inputs[0], tasks=task_count(model.likelihood))
    bar = tqdm(
        desc="Fitting", unit=" steps", delay=_PROGRESS_DELAY_SECONDS, leave=False, disable=not progress
    )

    def search() -> FitResult:
        result = Procedure(model.train(), bar, max_iterations).run()
        model.eval()
        return result

    with bar:
        result = change_hyperparameters(model, search)
    if not result.converged:
        warnings.warn(f"The fit {result.message}.", ConvergenceWarning, stacklevel=2)
    return result
