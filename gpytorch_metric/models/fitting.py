"""Maximum likelihood, or maximum a posteriori where there are priors."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gpytorch
import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from tqdm.auto import tqdm

from ..inference.distribution import ExactNormal
from ..inference.module_copies import independent_copy
from . import data
from .conditioned import task_count
from .coordinates import Coordinates
from .exact import ExactGP
from .metric_gp import MetricGP
from .recursive import RecursiveGP
from .starting_values import Guess, guesses_for, spread

# Multiples of the typical distance. From too long a lengthscale, fine structure is mistaken for noise.
_LENGTHSCALE_TRIALS = (1.0, 0.3, 0.1, 0.03, 0.01)
# The largest gradient of the log-likelihood per point, in log-scales, that the optimiser stops at.
_GRADIENT_TOLERANCE = 1e-5
# The largest one that counts as converged when rounding, not the tolerance, has ended the search.
_STALLED_TOLERANCE = 1e-2
# The least learned noise as a share of the prior variance, and in roundings of the solve. Above it, more
# data can always be added, duplicates included.
_LEAST_NOISE, _LEAST_NOISE_ROUNDINGS = 1e-9, 2e3
_GPYTORCH_NOISE_FLOOR = 1e-4
# A scale this many powers of ten from the data's may be on a plateau, and is left for this gain per point.
_PLATEAU_DECADES, _PLATEAU_GAIN, _RESTARTS = 2, 1e-6, 3
_PROGRESS_DELAY_SECONDS = 2.0
_RECURSIVE_FIT_POINTS = 3000


class ConvergenceWarning(UserWarning):
    """``fit`` stopped before it reached an optimum."""


@dataclass(frozen=True)
class FitResult:
    """How a fit ended."""

    converged: bool
    #: The log marginal likelihood of all the data, plus the log-density of any priors.
    log_likelihood: float
    iterations: int
    evaluations: int
    #: Trial steps at which the covariance could not be factored; the search backed off from them.
    failed_evaluations: int
    message: str


class _Objective:
    """The negative log-likelihood per point, shifted so that it does not depend on the units of y."""

    def __init__(self, model: gpytorch.models.ExactGP, guesses: list[Guess], bar: tqdm) -> None:
        self.model, self.bar = model, bar
        self.noises = [
            guess
            for guess in guesses
            if guess.name == "raw_noise"
            and guess.parameter.requires_grad
            and not task_count(model.likelihood)
        ]
        rounding = torch.finfo(getattr(model, "solve_dtype", torch.float64)).eps
        self.least_noise = max(_LEAST_NOISE, _LEAST_NOISE_ROUNDINGS * rounding)
        self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        # Targets in float64 keep the loss of a float32 model from being rounded.
        self.targets = model.train_targets.detach().double()
        self.offset = spread(self.targets.flatten()).log().item()
        self.evaluations = self.failures = 0
        self.last_failure = ""
        self.log_likelihood = math.nan

    def __call__(self) -> Tensor:
        self.evaluations += 1
        inputs = self.model.train_inputs
        prior = self.model(*inputs)
        if type(prior) is gpytorch.distributions.MultivariateNormal and not isinstance(self.model, ExactGP):
            prior = ExactNormal(prior.mean, prior.lazy_covariance_matrix)
        targets = self.targets if isinstance(prior, ExactNormal) else self.model.train_targets
        per_batch = self.mll(prior, targets, *inputs)
        loss = -per_batch.mean() - self.offset
        if not loss.isfinite():
            raise NanError("The log-likelihood is not finite. Check the hyperparameters and their priors.")
        self.log_likelihood = per_batch.sum().item() * prior.event_shape.numel()
        self.bar.set_postfix(log_likelihood=f"{self.log_likelihood:.7g}", refresh=False)
        self.bar.update()
        return loss + self._barrier(prior)

    def _barrier(self, prior: gpytorch.distributions.MultivariateNormal) -> Tensor | float:
        """Zero, until noise-free data drives a learned noise towards the rounding of the prior variance."""
        if len(self.noises) != 1 or not isinstance(prior, ExactNormal):
            return 0.0
        least = self.least_noise * prior.lazy_covariance_matrix.diagonal().double().mean(-1, keepdim=True)
        return (least / self.noises[0].module.noise).clamp_min(1).log().square().mean()

    def or_infinity(self, compute: Callable[[], float]) -> float:
        """The result of ``compute``, or infinity where the covariance cannot be factored."""
        try:
            return compute()
        except (NotPSDError, NanError) as error:
            self.failures, self.last_failure = self.failures + 1, str(error)
            return math.inf


@torch.no_grad()
def _choose_start(guesses: list[Guess], objective: _Objective) -> None:
    unset = [guess for guess in guesses if guess.unset]
    for guess in unset:
        guess.apply()
    lengthscales = [guess for guess in unset if guess.is_lengthscale]
    if not lengthscales:
        return

    def loss_at(factor: float) -> float:
        for guess in lengthscales:
            guess.apply(factor)
        return objective.or_infinity(lambda: objective().item())

    best = min(_LENGTHSCALE_TRIALS, key=loss_at)
    for guess in lengthscales:
        guess.apply(best)


@torch.no_grad()
def _leave_plateau(guesses: list[Guess], objective: _Objective) -> bool:
    """Move scales that lie far from the data's back towards them, if that is better, and say so.

    In logarithms the likelihood is flat where a scale is negligible, whether or not it should grow. A
    model that was first fitted to a few points would otherwise keep a noise of zero for good.
    """
    far = [(guess, ratio) for guess in guesses if abs(ratio := guess.log_ratio()) > _PLATEAU_DECADES]
    moves = [[(guess, 0.0) for guess, _ in far]] if len(far) > 1 else []
    for guess, ratio in far:
        moves += [
            [(guess, math.copysign(decades, ratio))] for decades in range(0, min(int(abs(ratio)), 6), 2)
        ]
    if not moves:
        return False
    reached = [(guess.parameter, guess.parameter.clone()) for guess, _ in far]

    def loss_after(move: list[tuple[Guess, float]]) -> float:
        for parameter, value in reached:
            parameter.copy_(value)
        for guess, decades in move:
            guess.apply(10**decades)
        return objective.or_infinity(lambda: objective().item())

    best = min([[], *moves], key=lambda move: loss_after(move) + _PLATEAU_GAIN * bool(move))
    loss_after(best)
    return bool(best)


def _minimize(coordinates: Coordinates, objective: _Objective, max_iterations: int) -> FitResult:
    # SciPy's optimisers take longer to import than the rest of this library.
    from scipy.optimize import Bounds, minimize

    lower, upper = coordinates.bounds()
    best_loss, best_position, best_gradient = math.inf, np.zeros_like(lower), np.zeros_like(lower)
    likelihood = math.nan
    gradient = best_gradient

    def evaluate(position: np.ndarray) -> float:
        nonlocal best_loss, best_position, best_gradient, gradient, likelihood
        coordinates.move_to(position)
        loss = objective()
        gradient = coordinates.gradient(loss)
        if not np.isfinite(gradient).all():
            raise NanError("The gradient of the log-likelihood is not finite. Check the kernel and the mean.")
        if loss.item() < best_loss:
            best_loss, best_position, best_gradient = loss.item(), position.copy(), gradient
            likelihood = objective.log_likelihood
        return loss.item()

    def loss_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
        if np.array_equal(position, best_position):
            return best_loss, best_gradient
        loss = objective.or_infinity(lambda: evaluate(position))
        if loss < math.inf:
            return loss, gradient
        # L-BFGS-B gives up at infinity. The far side of a parabola makes it halve the step instead.
        return best_loss + 1e-3 * abs(best_gradient @ (position - best_position)), -best_gradient

    # A start that cannot be factored is the user's to mend, so its error passes.
    evaluate(best_position)
    options = {"maxiter": max_iterations, "gtol": _GRADIENT_TOLERANCE, "ftol": 1e-10, "maxcor": 20}
    result = minimize(
        loss_and_gradient,
        best_position,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(lower, upper),
        options=options,
    )
    coordinates.move_to(best_position)
    slope = np.abs(np.clip(best_position - best_gradient, lower, upper) - best_position).max()
    out_of_steps = result.status == 1
    converged = bool(slope <= (_GRADIENT_TOLERANCE if out_of_steps else _STALLED_TOLERANCE))
    if converged:
        message = "converged"
    elif out_of_steps:
        message = f"stopped after {result.nit} iterations; call fit again, or raise max_iterations"
    else:
        message = f"stalled with a gradient of {slope:.2g} per point"
        if objective.failures:
            message += f", before values that cannot be factored ({objective.last_failure})"
    return FitResult(converged, likelihood, result.nit, objective.evaluations, objective.failures, message)


def _fit(model: gpytorch.models.ExactGP, bar: tqdm, max_iterations: int) -> FitResult:
    guesses = guesses_for(model)
    objective = _Objective(model, guesses, bar)
    _choose_start(guesses, objective)
    coordinates = Coordinates(model, guesses)
    if not coordinates.parts:
        objective()
        return FitResult(True, objective.log_likelihood, 0, 1, 0, "nothing to fit")
    result = _minimize(coordinates, objective, max_iterations)
    for _ in range(_RESTARTS):
        if not (result.converged and _leave_plateau(guesses, objective)):
            break
        again = _minimize(Coordinates(model, guesses), objective, max_iterations)
        result = replace(again, iterations=result.iterations + again.iterations)
    if any(map(_held_by_default_floor, objective.noises)):
        message = (
            f"ended on GPyTorch's least noise variance, {_GPYTORCH_NOISE_FLOOR:g}, which is large for data "
            "in these units; build the likelihood with noise_constraint=gpytorch.constraints.Positive(), "
            "or use MetricGP"
        )
        return replace(result, converged=False, message=message)
    return result


def _held_by_default_floor(noise: Guess) -> bool:
    floor = noise.module.raw_noise_constraint.lower_bound.max().item()
    is_default = math.isclose(floor, _GPYTORCH_NOISE_FLOOR, rel_tol=1e-6)
    return is_default and bool(((noise.module.noise < 1.1 * floor) & (noise.value < 10 * floor)).any())


def _fit_recursive(model: RecursiveGP, x: Any, y: Any, **options: Any) -> FitResult:
    if model.count:
        raise ValueError("A RecursiveGP is fitted before it streams. Call model.reset() first.")
    if x is None or y is None:
        raise ValueError("A RecursiveGP keeps no data. Call fit(model, x, y).")
    (x,), y = data.as_observations(x, y, (model.basis,), model.basis.device)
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
    """Fit the trainable hyperparameters of an exact GP, and leave it in evaluation mode.

    Hyperparameters that are still at GPyTorch's defaults start from the data's scales, and the search runs
    on logarithms, so the result does not depend on units. If it raises, the model is as it was.

    :param model: Any ``ExactGP``, ours or GPyTorch's, or a ``RecursiveGP`` that has not streamed yet.
    :param x: With ``y``, the first data of a ``RecursiveGP``. The exact likelihood of up to 3,000 of these
        points is maximised, and then the model observes them all.
    :param max_iterations: The most L-BFGS-B steps to take.
    :param progress: Whether to show a progress bar once the fit has taken two seconds.
    """
    if isinstance(model, RecursiveGP):
        return _fit_recursive(model, x, y, max_iterations=max_iterations, progress=progress)
    if x is not None or y is not None:
        raise TypeError("This model holds its own data. Call fit(model), after observe or set_train_data.")
    if not isinstance(model, gpytorch.models.ExactGP):
        raise TypeError(
            f"fit takes an ExactGP, not a {type(model).__name__}. Train it with a torch optimiser."
        )
    if model.train_inputs is None or model.train_targets.numel() == 0:
        raise ValueError("The model has no data to fit. Add some with observe or set_train_data first.")
    data.as_targets(model.train_targets, model.train_inputs[0], tasks=task_count(model.likelihood))
    saved = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    modes = [(module, module.training) for module in model.modules()]
    bar = tqdm(
        desc="Fitting", unit=" steps", delay=_PROGRESS_DELAY_SECONDS, leave=False, disable=not progress
    )
    try:
        model.train()
        with bar, torch.enable_grad():
            result = _fit(model, bar, max_iterations)
    except BaseException:
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)
        for module, mode in modes:
            module.training = mode
        raise
    model.eval()
    if not result.converged:
        warnings.warn(f"The fit {result.message}.", ConvergenceWarning, stacklevel=2)
    return result
