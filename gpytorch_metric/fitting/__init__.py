"""Maximum likelihood, or maximum a posteriori where there are priors."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gpytorch
import torch

from ..compute import sizes
from ..compute.host import HOST, device_without_float64, moved_to_host
from ..compute.progress import optional_bar
from ..inference.module_copies import independent_copy
from ..inputs import data, paired, require_whole
from ..inputs.missing import masks_missing
from ..models.base import Model
from ..models.latent import LatentGP
from ..models.likelihoods import targets_for
from ..models.manifold_valued import ManifoldValuedGP
from ..models.metric_gp import MetricGP
from ..models.neighbour_model import NeighbourModel
from ..models.recursive import RecursiveGP
from ..models.transaction import change_hyperparameters
from ..solvers.neighbours.ordering import scattered
from .chosen_periods import with_best_periods
from .coordinates import is_on_manifold
from .copies import latent_without_copies, without_copies
from .fields import clear_fields, with_fields
from .fully_bayesian import FullyBayesian as FullyBayesian
from .gaussian import GaussianPlan
from .heavy_tails import with_lighter_tails
from .latent import LatentPlan
from .manifold_valued import fit_parts
from .members import fit_members, has_independent_members
from .objectives import Effort
from .procedure import maximise
from .result import ConvergenceWarning, FitResult

_RECURSIVE_FIT_POINTS = 3000
_MANIFOLD_RESTARTS = 10
# A restart that gains fewer nats than this is the last.
_RESTART_GAIN = 0.01


def _fit_latent(model: LatentGP, effort: Effort) -> FitResult:
    clear_fields(model)
    result = with_lighter_tails(model, maximise(LatentPlan(model, effort)), effort)
    return with_fields(model, result, effort)


def _fit(model: gpytorch.models.GP, effort: Effort) -> FitResult:
    if model.train_inputs is None or model.train_targets.numel() == 0:
        raise ValueError("The model has no data to fit. Add some with observe or set_train_data first.")
    targets_for(model.likelihood, model.train_targets, model.train_inputs[0])
    if isinstance(model, LatentGP):
        return latent_without_copies(model, lambda each: _fit_latent(each, effort))
    clear_fields(model)
    if has_independent_members(model):
        return fit_members(model, lambda member: _fit(member, effort))
    result = maximise(plan := GaussianPlan(model, effort))
    # Steps are taken in the tangent spaces of the start, which reach only part of a manifold.
    on_manifold = any(is_on_manifold(each) and each.requires_grad for each in model.parameters())
    for _ in range(_MANIFOLD_RESTARTS if on_manifold else 0):
        if not result.converged:
            break
        before, result = result, maximise(GaussianPlan(model, effort))
        result = replace(result, iterations=before.iterations + result.iterations)
        if result.log_likelihood < before.log_likelihood + _RESTART_GAIN:
            break
    result = with_best_periods(model, result, effort)
    settled = without_copies(plan.structure, result, effort)
    return with_fields(model, settled, effort, has_copies=settled is not result)


def _fit_recursive(model: RecursiveGP, x: Any, y: Any, effort: Effort) -> FitResult:
    if model.count:
        raise ValueError("A RecursiveGP is fitted before it streams. Call model.reset() first.")
    if x is None or y is None:
        raise ValueError("A RecursiveGP keeps no data. Call fit(model, x, y).")
    x, y, _ = paired(x, y)
    model.meet_columns(x)
    (points,) = model.read_points(x)
    targets = data.as_targets(y, points)
    rows = scattered(len(points), points.device)[:_RECURSIVE_FIT_POINTS].sort().values
    dtype = model.basis.dtype if len(model.basis) else torch.result_type(points, targets)
    trial = independent_copy(model.to(points.device))
    exact = MetricGP(points[rows].to(dtype), targets[rows].to(dtype), trial.covar_module, trial.mean_module)
    exact.likelihood = trial.likelihood.to(dtype)
    result = _fit(exact, effort)
    model.load_checkpoint(trial.observe(x, y).checkpoint())
    if coarseness := model.coarseness(x):
        warnings.warn(f"The {coarseness}.", stacklevel=5)
        return replace(result, message=f"{result.message}; the {coarseness}")
    return result


def _idle_device(model: Any) -> torch.device | None:
    """The device of a model whose fit is too small to pay for its launches there."""
    inputs = getattr(model, "train_inputs", None)
    if not inputs or inputs[0].is_cpu or model.train_targets is None or getattr(model, "distributed", False):
        return None
    numbers = sum(tensor.numel() for tensor in (*inputs, *model.parameters()))
    is_small = model.train_targets.numel() <= sizes.MOST_HOST_ROWS and numbers <= sizes.tile_entries(HOST)
    return inputs[0].device if is_small else None


def fit(
    model: Any, x: Any = None, y: Any = None, *, max_iterations: int = 200, progress: bool = True
) -> FitResult:
    r"""Fit the trainable hyperparameters of a GP, and leave it in evaluation mode.

    It maximises the marginal likelihood, plus any priors. Every lengthscale is tried over all the scales in
    the data, so neither starting values nor units matter. If it raises, the model is as it was.

    With the residuals :math:`r = y - m(X)` and their covariance :math:`B = K + \Sigma`, the likelihood is

    .. math:: \log p(y) = -\tfrac12 r^\top B^{-1} r - \tfrac12 \log \det B - \tfrac{n}{2} \log 2 \pi.

    Models for large data take Vecchia's approximation of it, as in `Guinness (2018)
    <https://arxiv.org/abs/1609.05372>`__. Under a ``Trend`` with many covariates for its data, the restricted
    likelihood is maximised, and this one is reported at its optimum.

    >>> x = gm.Sphere(2).random(100)
    >>> y = (3 * x[:, 0]).sin() + 0.1 * torch.randn(100)
    >>> model = gm.MetricGP(x, y, ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(2.5))))
    >>> result = gm.fit(model)  # print it for a table
    >>> value, error = result.estimates["lengthscale"]
    >>> result.converged
    True

    :param model: Any model of this library, or any ``ExactGP`` of GPyTorch's. A ``RecursiveGP`` must not have
        streamed yet.
    :param x: With ``y``, the first data of a ``RecursiveGP``, ``(n, D)``. The exact likelihood of up to 3,000
        of these points is maximised, and then the model observes them all.
    :param y: Their targets, ``(n,)``.
    :param max_iterations: The most steps of each local search.
    :param progress: Whether to show a progress bar once the fit has taken two seconds.
    :return: The likelihood, the estimates with their standard errors, and how the search ended. One that has
        not converged also gives a ``ConvergenceWarning``.
    :raises ValueError: For a model without data, collinear covariates, or a kernel that needs a
        ``ScaleKernel``.
    :raises FactorizationError: If the covariance is singular at every trial, as for duplicates without noise.
    :raises TypeError: For another kind of model, or for ``x`` and ``y`` beside a model that holds its own
        data.
    """
    if isinstance(model, FullyBayesian):
        raise TypeError("A FullyBayesian needs no fit: it draws its hyperparameters when it is called.")
    require_whole(max_iterations, "max_iterations", smallest=0)
    if not isinstance(model, RecursiveGP) and (x is not None or y is not None):
        raise TypeError("This model holds its own data. Call fit(model), after observe or set_train_data.")
    if not isinstance(model, (gpytorch.models.ExactGP, NeighbourModel, RecursiveGP, ManifoldValuedGP)):
        raise TypeError(
            f"fit takes an ExactGP or a model of this library, not a {type(model).__name__}. Train it "
            "with a torch optimiser."
        )
    effort = Effort(max_iterations, optional_bar(progress, "Fitting", "steps"))

    def search(away_from: torch.device | None) -> FitResult:
        with moved_to_host(away_from, model, x, y) as (_, points, targets):
            if isinstance(model, RecursiveGP):
                result = _fit_recursive(model, points, targets, effort)
            elif isinstance(model, ManifoldValuedGP):
                result = fit_parts(model, lambda part: _fit(part, effort))
            else:
                result = _fit(model, effort)
        model.eval()
        return result

    # GPyTorch's marginal likelihood skips gaps under this policy alone.
    has_gaps = not masks_missing() and any(
        isinstance(part, Model) and part.has_gaps() for part in model.modules()
    )
    with effort.bar, gpytorch.settings.observation_nan_policy("mask") if has_gaps else nullcontext():
        result, required = None, device_without_float64((model, x))
        if required is None and (device := _idle_device(model)):
            # A user's function may hold tensors of the device, and then the fit stays there.
            with suppress(RuntimeError):
                result = change_hyperparameters(model, partial(search, device))
        result = result or change_hyperparameters(model, partial(search, required))
    if not result.converged:
        warnings.warn(f"The fit {result.message}.", ConvergenceWarning, stacklevel=2)
    return result
