"""Set a module's hyperparameters."""

from collections.abc import Iterable

import gpytorch
import torch
from torch import Tensor


@torch.no_grad()
def set_within_bounds(module: gpytorch.Module, name: str, value: Tensor) -> None:
    """Give the raw parameter ``name`` this constrained value, or the nearest that its constraint allows."""
    parameter, constraint = getattr(module, name), module.constraint_for_parameter_name(name)
    value = value.expand_as(parameter)
    if constraint is not None:
        lower, upper = constraint.lower_bound.double(), constraint.upper_bound.double()
        margin = torch.minimum(value.abs(), upper - lower) / 10
        value = constraint.inverse_transform(value.clamp(lower + margin, upper - margin))
    parameter.copy_(value)


@torch.no_grad()
def set_raw_values(parameters: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    """Give each parameter the matching value, such as one that it had before."""
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
