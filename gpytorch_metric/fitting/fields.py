"""The fit of a model whose deviation, lengthscale or noise may vary.

The fields start from the stationary optimum, and are learned on Vecchia's likelihood. The other parameters
then go to the optimum of the model's own likelihood under those fields.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import gpytorch
import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..compute.workers import one_thread
from ..inference.binding import bound_at
from ..inference.hyperparameters import set_raw_values
from ..inference.trend import standardizer
from ..inputs.columns import at_columns
from ..kernels import NonstationaryKernel
from ..kernels.theorems import child_kernels, parts_of_forward, parts_with_columns
from ..models.latent import LatentGP
from ..models.likelihoods import VaryingNoise
from .coordinates import Coordinates
from .copies import distinct_records
from .field_modes import Varying
from .field_search import FieldSearch, Readings
from .gaussian import GaussianPlan
from .heavy_tails import with_lighter_tails
from .latent import LatentPlan
from .newton import MOST_DENSE
from .objectives import Effort, Problem
from .procedure import maximise
from .regression import Regression
from .result import FitResult
from .stages import Route
from .structure import Structure

# A field's variation is reported between the quantiles that leave this share of the data on each side.
_REPORTED_TAIL = 0.05
_REPORTED_POINTS = 4096


class _NearbyPlan(GaussianPlan):
    """A plan that starts close to its optimum, and so skips the likelihoods that serve a search.

    :param stationary: The model's plan from before it had fields.
    """

    def __init__(
        self, model: gpytorch.models.GP, effort: Effort, stationary: _NearbyPlan | None = None
    ) -> None:
        super().__init__(model, effort, nearby=True)
        self._follows_search = stationary is not None
        # Fields multiply the signal and the noise, and so keep any common factor of those.
        self._has_factor: bool = (
            stationary._has_factor
            if stationary
            else self.linear is not None and super()._is_scalable(self._regression(self.linear))
        )

    def _is_scalable(self, data: Regression) -> bool:
        return self._has_factor

    def routes(self) -> Iterator[Route]:
        for route in super().routes():
            if stages := route.stages:
                first = stages[0](self.problem.coordinates.start)
                yield Route(first, stages=stages[-1:], is_close=self._follows_search)
            else:
                yield route

    def readings(self) -> Readings | None:
        """The data, if it is a regression, or several complete ones under one covariance."""
        structure, observed = self.structure, self._observed
        if self.linear is None and not (structure.has_one_covariance and isinstance(observed, slice)):
            return None
        sites = structure.sites()
        owners = torch.arange(len(sites), device=sites.device) // structure.per_point
        if self.linear is None:
            each = _columns_of_outputs(structure)
            return Readings(
                structure.covariance, sites, owners, lambda: [structure.noise()] * len(each), lambda: each
            )
        data = self._regression(self.linear)
        return Readings(
            data.covariance,
            sites[observed],
            owners[observed],
            lambda: [data.noise()],
            lambda: [data.columns()],
        )


@torch.no_grad()
def _columns_of_outputs(structure: Structure) -> list[Tensor]:
    """For each output of a batch, the features of any trend and then the residuals."""
    residuals = structure.residual().flatten(0, -2)
    features = residuals.T[:, :0]
    if structure.trend is not None:
        features = structure.trend_features()
        features = features @ standardizer(features, structure.trend.names(features.shape[-1]))
    return [torch.column_stack((features, residual)) for residual in residuals]


@torch.no_grad()
def _pseudo_observations(model: LatentGP) -> Readings:
    """The settled sites of a latent GP, at which the gradient of its likelihood is theirs."""
    held, (x,) = model.latent_data(), model.train_inputs or ()
    approximation, tolerance = model.approximation(held)
    approximation.settle(held, tolerance)
    each = [held.observations(approximation.sites, function) for function in range(held.offsets.shape[-1])]
    features = (
        held.points[:, :0] if held.features is None else held.features[0] @ standardizer(*held.features)
    )
    columns = [torch.column_stack((features, observations.residual)) for observations in each]
    return Readings(
        lambda: bound_at(model.covar_module, x[:1], torch.float64)[0],
        held.points,
        torch.arange(len(x), device=x.device),
        lambda: [observations.noise for observations in each],
        lambda: columns,
    )


def _varying(
    model: gpytorch.models.GP, terms: Sequence[tuple[gpytorch.kernels.Kernel, Tensor]]
) -> list[Varying]:
    """The fields of a model, from each of its kernels with the points that its ``forward`` gets."""
    found = {}
    for kernel, points in terms:
        for part, columns in parts_of_forward(kernel, None):
            if isinstance(part, NonstationaryKernel):
                found[part] = Varying(part.fields, part.base_kernel, at_columns(points, columns))
    if isinstance(model.likelihood, VaryingNoise):
        found[model.likelihood] = Varying(
            model.likelihood.fields, next(child_kernels(model)), model.train_inputs[0]
        )
    return list(found.values())


@torch.no_grad()
def _variation(varying: Varying) -> Iterator[str]:
    """A remark on each field."""
    fields, x = varying.fields, varying.x
    logs = fields(x[:: -(-len(x) // _REPORTED_POINTS)].double())
    low, high = logs.quantile(logs.new_tensor([_REPORTED_TAIL, 1 - _REPORTED_TAIL]), 0).exp().tolist()
    for column, name in enumerate(fields.names):
        if fields.is_constant and not any(
            part.has_lengthscale for part, _ in parts_with_columns(varying.kernel)
        ):
            yield f"the {name} is constant over the points, as a kernel without a lengthscale has no space"
        elif fields.is_constant or not fields.weights[:, column].any():
            yield f"the {name} is constant, as the data shows no variation"
        else:
            yield f"the {name} varies, mostly from {low[column]:.2g} to {high[column]:.2g} times its level"


def _with_fields(
    model: gpytorch.models.GP, stationary: FitResult, effort: Effort
) -> tuple[FitResult, list[str]]:
    """The fit with the fields that the data supports, and a remark on each."""
    # Making a plan moves the mean.
    values, result = [parameter.detach().clone() for parameter in model.parameters()], stationary
    readings: Readings | None
    if isinstance(model, LatentGP):
        readings, others = _pseudo_observations(model), Coordinates(model.covar_module, [], {})
        problem = Problem(model, others, len(readings.sites), effort, model.ranks())
        varying = _varying(model, [(model.covar_module, readings.sites)])
    else:
        plan = _NearbyPlan(model, effort)
        if (readings := plan.readings()) is None:
            set_raw_values(model.parameters(), values)
            return stationary, [
                "the fields are constant: they are learned for one pointwise kernel without batches, and "
                "a batch of targets without gaps"
            ]
        problem, terms = plan.problem, plan.structure.terms
        varying = _varying(model, terms)
    if problem.coordinates.size > MOST_DENSE:
        problem = replace(problem, coordinates=Coordinates(model, [], {}, model.parameters()))
    remarks: list[str] = []
    try:
        with torch.no_grad(), one_thread():
            search = FieldSearch(varying, readings, problem)
            is_found = search.run()
        problem.ranks.agree_on([*model.parameters(), *(each.fields.weights for each in varying)])
        if is_found:
            if isinstance(model, LatentGP):
                result = with_lighter_tails(model, maximise(LatentPlan(model, effort)), effort)
            else:
                result = maximise(_NearbyPlan(model, effort, plan))
            steps = stationary.iterations + search.steps + result.iterations
            result = replace(result, iterations=steps, aic=result.aic + 2 * search.freedom)
    except NotPSDError:
        remarks = ["the fields are constant, as the covariance is almost singular; allow some noise"]
    # The model's own likelihood has the last word.
    if not result.aic < stationary.aic:
        result = stationary
        set_raw_values(model.parameters(), values)
        for each in varying:
            each.fields.clear()
    return result, remarks or [remark for each in varying for remark in _variation(each)]


def _owners(model: gpytorch.models.GP) -> list[NonstationaryKernel | VaryingNoise]:
    return [module for module in model.modules() if isinstance(module, (NonstationaryKernel, VaryingNoise))]


def clear_fields(model: gpytorch.models.GP) -> None:
    """Make a model stationary, which is where every fit starts."""
    for owner in _owners(model):
        owner.fields.clear()


def with_fields(
    model: gpytorch.models.GP, stationary: FitResult, effort: Effort, has_copies: bool = False
) -> FitResult:
    """Go on from a ``stationary`` fit to that of the model's fields, if it has any.

    :param has_copies: Whether copies of records would take the noise to zero.
    """
    if not (owners := _owners(model)):
        return stationary
    if has_copies:
        distinct = distinct_records(model)
        result = with_fields(distinct, maximise(_NearbyPlan(distinct, effort)), effort)
        model.load_state_dict(distinct.state_dict())
        return replace(result, message=f"{result.message}; copies of other records were left out")
    result, remarks = _with_fields(model, stationary, effort)
    reasons = (owner.why_one_lengthscale() for owner in owners if isinstance(owner, NonstationaryKernel))
    remarks += [
        f"the lengthscale is constant, as no theorem lets it vary: {reason}" for reason in reasons if reason
    ]
    return replace(result, message="; ".join([result.message, *dict.fromkeys(remarks)]))
