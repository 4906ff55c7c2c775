"""A batch of ready-made models that share nothing, fitted one by one so that each gets its own search."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from gpytorch.means import ConstantMean

from ..inference.gpytorch_internals import drop_batch_shape
from ..inference.module_copies import independent_copy
from ..models.likelihoods import FixedNoise, LearnedNoise
from ..models.means import FixedMean, Trend
from ..models.metric_gp import MetricGP
from .result import FitResult

# Beyond this many members, one search for all is far faster.
_MOST_MEMBERS = 256


def has_independent_members(model: object) -> bool:
    """Whether a model is a batch in which every parameter belongs to one member."""
    if (
        type(model) is not MetricGP
        or not 1 < (batch := model.covar_module.batch_shape).numel() <= _MOST_MEMBERS
    ):
        return False
    mean, held = model.mean_module, model.train_functionals
    return (
        model.train_targets.shape[:-1] == batch
        and all(x.shape[:-2] in (batch, ()) for x in model.train_inputs or ())
        and all(parameter.shape[: len(batch)] == batch for parameter in model.parameters())
        and all(
            buffer.numel() == 1 or name.endswith(("active_dims", "column_places"))
            for name, buffer in model.named_buffers()
        )
        and (type(mean) in (ConstantMean, FixedMean) or (type(mean) is Trend and mean.reads_columns_alone()))
        and type(model.likelihood) in (LearnedNoise, FixedNoise)
        and not model.train_targets.isnan().any()
        and ((given := model.rows_with_given_noise()) is None or given.dim() == 1)
        and (held is None or (held.velocities.dim(), held.kinds.dim()) == (2, 1))
    )


def _member(model: MetricGP, index: tuple[int, ...]) -> MetricGP:
    (x,), y = model.train_inputs or (), model.train_targets
    member = independent_copy(model.train(), shared=(model.train_inputs, y))
    for module in member.modules():
        drop_batch_shape(module)
    for parameter in member.parameters():
        parameter.data = parameter.data[index]
    member.train_inputs, member.train_targets = (x[index] if x.dim() > 2 else x,), y[index]
    return member


def joined(labels: Sequence[str], results: Sequence[FitResult]) -> FitResult:
    """One result for independent fits, with each one's label on its estimates."""

    def total(name: str) -> float:
        return sum(getattr(result, name) for result in results)

    pairs, converged = list(zip(labels, results, strict=True)), all(result.converged for result in results)
    remarks = [
        f"output [{label}] {result.message}" for label, result in pairs if result.message != "converged"
    ]
    return FitResult(
        converged=converged,
        log_likelihood=total("log_likelihood"),
        iterations=max(result.iterations for result in results),
        evaluations=max(result.evaluations for result in results),
        failed_evaluations=int(total("failed_evaluations")),
        message="; ".join(["converged" if converged else "has not converged for every output", *remarks]),
        estimates={
            f"{name}[{label}]": estimate
            for label, result in pairs
            for name, estimate in result.estimates.items()
        },
        aic=total("aic"),
        surrogate_evaluations=int(total("surrogate_evaluations")),
        solver=results[-1].solver,
    )


def fit_members(model: MetricGP, fit: Callable[[MetricGP], FitResult]) -> FitResult:
    """Fit a copy of each member, and give the model their values."""
    indices, results = list(np.ndindex(*model.covar_module.batch_shape)), []
    for index in indices:
        results.append(fit(member := _member(model, index)))
        for whole, part in zip(model.parameters(), member.parameters(), strict=True):
            whole.detach()[index] = part.detach()
    return joined([", ".join(map(str, index)) for index in indices], results)
