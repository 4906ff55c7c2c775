"""Records that stand in the data twice, with the same point and the same target up to rounding.

Under any noise such a pair has probability zero, so the likelihood grows without bound as the noise vanishes,
and an optimum that interpolates everything beats the real one.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import gpytorch
import torch
from torch import Tensor

from ..compute.rows import distinct_rows
from ..inference.hyperparameters import set_raw_values
from ..inference.module_copies import independent_copy, snapshot
from ..models.base import Model
from ..models.latent import LatentGP
from ..solvers.propagation.targets import has_density, on_latent_scale, require_variety
from .gaussian import GaussianPlan
from .objectives import Effort
from .procedure import maximise
from .result import FitResult
from .starting_values import spread
from .structure import Structure

# Copies are within this share of the spacing that the points would have if they lay evenly on a line.
_SAME_POINT = 0.1
# Their targets are within this share of the targets' spread.
_SAME_TARGET = 0.01
# A noise below this share of the residuals' variance has vanished.
_VANISHED_NOISE = _SAME_TARGET**2
# Copies are found in the cells of grids with these shifts, since one grid's edges would part some of them.
_SHIFTS = (0.21, 0.54, 0.87)
# Copies have misled a fit if the distinct records gain this many nats by leaving its values.
_HARM = 2.0
# The optimum of all records is the same one if it keeps this share of the distinct ones' noise.
_KEPT_NOISE = 0.25
# Targets are not alike by chance if their usual error is this many times ``_SAME_TARGET``.
_BEYOND_CHANCE = 3.0


def _copied_rows(structure: Structure) -> Tensor | None:
    """Which rows repeat an earlier record, if any does."""
    model, inputs = structure.model, [term.x1 for term in structure.terms] or structure.inputs
    targets = model.train_targets.detach()
    if (
        targets.dim() > 1 + (structure.has_tasks or structure.per_point > 1)
        or any(x.dim() > 2 for x in inputs)
        or getattr(model, "train_functionals", None)
    ):
        return None
    copies = _repeats(torch.column_stack(list(inputs)).detach().double(), targets.double())
    return copies if copies.any() else None


def _repeats(points: Tensor, targets: Tensor) -> Tensor:
    """Which rows have the point and the targets of an earlier one. A row with a gap never does."""
    targets = targets.view(len(targets), -1)
    extents = points.amax(0) - points.amin(0)
    cells = torch.cat((extents * _SAME_POINT / len(points), spread(targets.mT) * _SAME_TARGET))
    records = (torch.cat((points, targets), -1) / cells).nan_to_num(0, 0, 0)
    rows = torch.arange(len(records), device=records.device)
    copies = torch.zeros_like(rows, dtype=torch.bool)
    for shift in _SHIFTS:
        firsts, numbers = distinct_rows((records + shift).floor())
        copies |= firsts[numbers] != rows
    return copies & ~targets.isnan().any(-1)


def _noises(result: FitResult) -> Tensor:
    """The learned noises, in rows of a value and its error."""
    names = [name for name in result.estimates if name.partition("[")[0] in ("noise", "task_noises")]
    return torch.tensor([result.estimates[name] for name in names], dtype=torch.float64, device="cpu").view(
        -1, 2
    )


def _has_vanished(result: FitResult, structure: Structure) -> bool:
    return any(
        math.isnan(error) or value < _VANISHED_NOISE * structure.variance.min().item()
        for value, error in _noises(result).tolist()
    )


def _without(model: gpytorch.models.GP, rows: Tensor) -> gpytorch.models.GP:
    rest = independent_copy(model)
    if isinstance(rest, Model):
        return rest.forget(rows)
    rest.set_train_data([x[~rows] for x in model.train_inputs], model.train_targets[~rows], False)
    return rest


def distinct_records(model: gpytorch.models.GP) -> gpytorch.models.GP:
    """A copy of the model that holds each record once."""
    copies = _copied_rows(Structure(model.train()))
    return independent_copy(model) if copies is None else _without(model, copies)


def without_copies(structure: Structure, result: FitResult, effort: Effort) -> FitResult:
    """``result``; or, if its noise has vanished and there are copies, the optimum that they do not make."""
    if not _has_vanished(result, structure) or (copies := _copied_rows(structure)) is None:
        return result
    model, distinct = structure.model, _without(structure.model, copies)
    unmoved = maximise(GaussianPlan(distinct, effort._replace(max_steps=0), nearby=True))
    apart = maximise(GaussianPlan(distinct, effort))
    if apart.log_likelihood < unmoved.log_likelihood + _HARM:
        # The data has no noise, or the records are alike by chance.
        return result
    least = _KEPT_NOISE * _noises(apart)[:, 0]
    remark = f"{int(copies.sum()):,} copies of other records were left out"
    set_raw_values(model.parameters(), distinct.parameters())
    whole = maximise(GaussianPlan(model, effort, nearby=True))
    if (_noises(whole)[:, 0] >= least).all():
        return replace(whole, message=f"{whole.message}; {remark} of the search")
    set_raw_values(model.parameters(), distinct.parameters())
    return replace(apart, message=f"{apart.message}; {remark} of the likelihood")


def latent_without_copies(model: LatentGP, fit: Callable[[LatentGP], FitResult]) -> FitResult:
    """The ``fit`` of a latent GP; or, if it has copies, that of its distinct records.

    Here the copies are looked for first, since the propagation crawls where the noise vanishes.
    """
    (x,), y = model.train_inputs or (), model.train_targets.double()
    require_variety(model.likelihood, y, fitting=True)
    if not (dense := has_density(model.likelihood, y)).any():
        return fit(model)
    points = x.detach().double()
    readings = on_latent_scale(snapshot(model.likelihood, torch.float64)[0], y, points.new_zeros(len(y)))
    copies = _repeats(points, readings)
    # Where most readings at a point that is read again differ, those show the noise.
    if not copies[dense].any() or 2 * copies[dense].sum() <= _repeats(points, 0 * readings)[dense].sum():
        return fit(model)
    apart = fit(distinct := _without(model, copies))
    errors = (distinct.leave_one_out().mean - readings[~copies]).abs()
    if errors.median() < _BEYOND_CHANCE * _SAME_TARGET * spread(readings):
        return fit(model)
    model.load_state_dict(distinct.state_dict())
    remark = f"{int(copies.sum()):,} copies of other records were left out of the likelihood"
    return replace(apart, message=f"{apart.message}; {remark}")
