"""What ``model.freeze()`` reads from a model, and which models it refuses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..inference.binding import kernel_inputs
from ..inference.functionals import FunctionalCovariance
from .dataset import Dataset
from .frozen import Expansion, FrozenGP, expansion_of
from .frozen_priors import ForwardPrior, PartsPrior
from .likelihoods import task_count
from .priors import UnsupportedPriorError

_WHAT_FREEZES = (
    "freeze() takes a MetricGP, a subclass of ExactGP with one input, or a RecursiveGP, whose mean and "
    "kernel are pointwise and made of torch operations. Those of large graphs and meshes are not."
)
# A frozen `forward` may differ from the model's by this share of the largest mean or deviation.
_TOLERANCE = 1e-3


def _refusal(model: Any, cause: str) -> TypeError:
    return TypeError(f"This {type(model).__name__} cannot be frozen: {cause}. {_WHAT_FREEZES}")


def _prior_of(model: Any) -> PartsPrior | ForwardPrior:
    tasks = task_count(model.likelihood)
    if model.is_made_of_parts():
        return PartsPrior(model.mean_module, model.covar_module, tasks)
    shell, first = model._twin(), model._dataset().select(slice(0, 1))
    vars(shell).update(_held_data=Dataset(first.inputs, first.targets), _cache=None, _fork=None)
    return ForwardPrior(shell, tasks)


def _units(model: Any, posterior: Any) -> tuple[Tensor | None, Tensor | None]:
    """The offset and the gain of a BoTorch model's outcome transform."""
    if not hasattr(model, "outcome_transform"):
        return None, None
    zero = torch.zeros_like(posterior.observations.residual[..., :1])
    below, offset, above = (model.user_outputs(zero + step)[0] for step in (-1, 0, 1))
    if not ((above + below - 2 * offset).abs() <= _TOLERANCE * (above - below).abs()).all():
        raise _refusal(model, "its outcome transform is not linear")
    return offset, above - offset


def _require_same(frozen: FrozenGP, model: Any, example: Tensor) -> None:
    """A ``forward`` that reads all its points at once, as to centre them, is no function of one."""
    mean, variance = model.user_outputs(*model.marginals_at(model.model_inputs((example,)), {}, None)[:2])
    allowed = _TOLERANCE * (mean.abs().max() + variance.max().sqrt())
    if not (frozen.mean(example) - mean).abs().max() <= allowed:
        raise _refusal(model, "its forward gives a point other values among other points")


@torch.inference_mode(False)
@torch.no_grad()
def freeze(model: Any) -> FrozenGP:
    """The model's posterior as it is now, in any mode."""
    if not model.takes_transforms:
        raise _refusal(model, "it chooses neighbours for each point")
    # In training mode, a BoTorch model holds the points as its user gives them.
    known = model._twin().train().train_inputs if model.keeps_data else (model.basis,)
    if not known or not known[0].shape[-2]:
        raise ValueError("The model holds no points to be frozen on. Add some with observe.")
    if len(known) > 1:
        raise _refusal(model, "it has several inputs")
    example, model = known[0].flatten(0, -2)[:1], model._twin().eval() if model.training else model
    try:
        posterior = model.current_posterior()
    except UnsupportedPriorError:
        raise _refusal(model, "its kernel has a solver of its own") from None
    covariance = posterior and posterior.covariance
    if covariance and covariance.stored:
        raise _refusal(model, "its covariance is a whole matrix, and no function of two points")
    single = [x.float() for x in model.model_inputs((example,))]
    rounds = model.query_at(*single, conditioned=False).dtype == torch.float32
    prior, (offset, gain) = _prior_of(model), _units(model, posterior)
    terms = covariance.given_terms if isinstance(covariance, FunctionalCovariance) else None
    sites = None if model.keeps_data else kernel_inputs(model.covar_module, model.basis).double()
    try:
        # The prior alone shows most faults, before an inverse is paid for.
        FrozenGP(prior, example, Expansion(), None, rounds, model.solve_dtype)
        expansion = expansion_of(posterior, sites)._replace(offset=offset, gain=gain)
        frozen = FrozenGP(prior, example, expansion, terms, rounds, model.solve_dtype)
    except (RuntimeError, TypeError) as error:
        raise _refusal(model, str(error).partition(". ")[0].rstrip(".")) from error
    if isinstance(prior, ForwardPrior):
        _require_same(frozen, model, example)
    return frozen
