"""The fit of a latent GP, by the marginal likelihood of expectation propagation."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from gpytorch.likelihoods import StudentTLikelihood
from torch import Tensor
from tqdm.auto import tqdm

from ..inference.hyperparameters import set_raw_values, set_within_bounds
from ..inference.trend import standardizer
from ..linalg.cholesky import FactorizationError
from ..models.latent import LatentGP
from ..solvers.neighbours.ordering import scattered
from ..solvers.propagation.approximation import LatentData
from ..solvers.propagation.targets import class_count, require_variety
from .chosen_periods import with_best_periods
from .coordinates import Coordinates
from .estimates import bound_sides, fit_result, tabulate, trend_estimates
from .latent_objective import LatentObjective
from .newton import Descent, descend
from .objectives import Point, Problem
from .procedure import Procedure
from .result import FitResult

# The last step promises fewer nats than this times n^2, within limits. The approximations err by more.
_TOLERANCE_PER_PAIR, _LEAST_TOLERANCE, _MOST_TOLERANCE = 4e-9, 1e-3, 3.0
# On large data the first steps take this many patches of near points, and a third as many points at random.
_PATCHES, _PATCH_SIZE = 12, 256
# In logarithms of scales: after a longer way than this, neighbours and Hessians no longer suit.
_FAR = 1.5
# A start's signal is at least this share of the targets' variance, and for classes at most this many times
# what a regression finds.
_LEAST_SIGNAL, _MOST_SHARPENING = 0.01, 20.0
# Below the first number, a Student-t's degrees of freedom describe no noise. The second is GPyTorch's own.
_FEWEST_DEGREES, _USUAL_DEGREES = 2.5, 7.0
# A gross error is this many times the upper quartile of the errors. Seven degrees bear this share of them.
_GROSS_QUARTILES, _MOST_GROSS = 7.0, 0.05
# The first fit picks the rows on which the two are compared, which favours it by about this factor.
_SELECTION_BIAS = 1.03


def _start(model: LatentGP, bar: tqdm, max_steps: int) -> Coordinates:
    """Unless the user has set the kernel, search all its scales with a regression on the targets."""
    stand_in = model.gaussian_stand_in()
    means = [own.detach().clone() for own in model.mean_module.parameters()]
    procedure = Procedure(stand_in, bar, max_steps)
    kernel = set(map(id, model.covar_module.parameters()))
    structure = procedure.structure
    is_new = any(guess.unset for guess in structure.guesses if id(guess.parameter) in kernel)
    if is_new:
        with_best_periods(stand_in, procedure.run(), lambda own: Procedure(own, bar, max_steps).run())
    else:
        set_raw_values(model.mean_module.parameters(), means)
    with torch.no_grad():
        noise, scale = stand_in.likelihood.noise.double(), getattr(model.likelihood, "raw_noise", None)
        if scale is not None and scale.requires_grad and not scale.any():
            set_within_bounds(model.likelihood, "raw_noise", noise.maximum(structure.variance * 1e-4))
    # The working targets of a rare class spread far more widely than its latent function does.
    spread = max(structure.variance.sqrt().item(), 1) if class_count(model.likelihood) else 1
    units = {key: unit / spread for key, unit in structure.units.items()}
    coordinates = Coordinates(model, structure.guesses, units, [guess.parameter for guess in procedure.held])
    if is_new:
        start, signal = coordinates.start.copy(), coordinates.places_of(structure.signal)
        # The clearer the labels, the farther the latent function goes beyond their regression.
        sharpening = (
            np.clip((structure.variance / noise).item() ** 2, 1, _MOST_SHARPENING)
            if class_count(model.likelihood)
            else 1
        )
        start[signal] = np.maximum(start[signal] + math.log(sharpening), math.log(_LEAST_SIGNAL))
        coordinates.start = coordinates.clip(start)
    coordinates.move_to(coordinates.start)
    return coordinates


@torch.no_grad()
def _patches(model: LatentGP, held: LatentData) -> Tensor | None:
    """On large data, a sample of the rows that shows both short and long ranges, and any trend."""
    pool = held.pool
    if len(pool) <= 3 * _PATCHES * _PATCH_SIZE or model.is_exact(pool):
        return None
    order = scattered(len(pool), pool.points.device)
    near = pool.most_correlated(pool.at(order[:_PATCHES]), _PATCH_SIZE).flatten()
    rows = torch.cat((near, order[: len(near) // 3])).unique()
    if held.features is None:
        return rows
    features = (held.features[0] @ standardizer(*held.features))[rows]
    return rows if torch.linalg.matrix_rank(features, rtol=1e-3) == features.shape[-1] else None


def _descend(
    objective: LatentObjective, start: np.ndarray | Point, max_steps: int, hessian: np.ndarray | None
) -> Descent:
    tolerance = np.clip(_TOLERANCE_PER_PAIR * objective.count**2, _LEAST_TOLERANCE, _MOST_TOLERANCE)
    descent = descend(objective, start, tolerance, max_steps, hessian)
    if descent.point.loss == math.inf:
        raise objective.problem.error
    return descent


def fit_latent(model: LatentGP, bar: tqdm, max_steps: int) -> FitResult:
    """Move the hyperparameters to an optimum."""
    require_variety(model.likelihood, model.train_targets, fitting=True)
    result = _maximise(model, _start(model, bar, max_steps), bar, max_steps)
    if not _tails_ran_away(model):
        return result
    values = [own.detach().clone() for own in model.parameters()]
    if reweighted := _reweighted(model, result, bar, max_steps):
        return reweighted
    set_raw_values(model.parameters(), values)
    return result


def _tails_ran_away(model: LatentGP) -> bool:
    likelihood = model.likelihood
    return (
        isinstance(likelihood, StudentTLikelihood)
        and all(own.requires_grad for own in likelihood.parameters())
        and not list(likelihood.named_priors())
        and likelihood.deg_free.item() < _FEWEST_DEGREES
    )


def _reweighted(model: LatentGP, robust: FitResult, bar: tqdm, max_steps: int) -> FitResult | None:
    """Take the kernel and the mean from a Gaussian fit without the gross errors (Rousseeuw and Leroy, 1987).

    The heaviest tails also take the function's own roughness for noise, and leave the kernel too smooth.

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
        gaussian = Procedure(stand_in, bar, max_steps).run()
        with torch.no_grad():
            set_within_bounds(likelihood, "raw_noise", likelihood.noise.maximum(stand_in.likelihood.noise))
            set_within_bounds(
                likelihood, "raw_deg_free", torch.full_like(likelihood.deg_free, _USUAL_DEGREES)
            )
        held = [own for own in model.parameters() if own is not likelihood.raw_noise]
        result = _maximise(model, Coordinates(model, [], {}, held), bar, max_steps)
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


def _maximise(model: LatentGP, coordinates: Coordinates, bar: tqdm, max_steps: int) -> FitResult:
    count, nowhere = len(model.train_targets), np.empty(0, int)
    problem = Problem(model, coordinates, count, nowhere, nowhere, bar)
    start, hessian, taken = coordinates.start, None, 0
    if (rows := _patches(model, model.latent_data())) is not None:
        sample = LatentObjective(problem, model, start, rows)
        best, taken, _ = _descend(sample, start, max_steps, None)
        start, hessian = best.position, sample.hessian(best, sample.rough_hessian())
        hessian = None if hessian is None else hessian * count / len(rows)
    for _ in range(2):
        objective = LatentObjective(problem, model, start)
        best, steps, trouble = _descend(objective, start, max_steps - taken, hessian)
        distance, start, taken = np.abs(best.position - start).max(initial=0), best.position, taken + steps
        hessian = objective.hessian(best, hessian)
        if trouble or distance < _FAR or objective.approximation.is_exact:
            break
    if not trouble:
        # A guessed Hessian may have promised too little.
        best, steps, trouble = _descend(objective, best, max_steps - taken, hessian)
        taken += steps
    coordinates.move_to(best.position)
    estimates, notes = tabulate(model, coordinates, hessian, bound_sides(coordinates, best.position))
    coefficients = dict(trend_estimates(model))
    descent, parameters = Descent(best, taken, trouble), coordinates.size + len(coefficients)
    return fit_result(objective, descent, estimates | coefficients, notes, parameters)
