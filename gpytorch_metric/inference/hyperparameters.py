"""Set a module's hyperparameters."""

from collections.abc import Iterable
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..compute.host import writes_in_float64
from ..inputs import as_floats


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


@writes_in_float64
def set_checked(module: gpytorch.Module, name: str, value: Any) -> None:
    """Give the positive parameter behind the property ``name`` a user's value, or refuse that."""
    # GPyTorch would pass a Python number through float32.
    parameter, constraint = getattr(module, f"raw_{name}"), getattr(module, f"raw_{name}_constraint")
    value = as_floats(value, name, parameter.device).double()
    raw = constraint.inverse_transform(value)
    if not (raw.isfinite().all() and (value > 0).all()):
        raise ValueError(
            f"The {name} must be positive and strictly within {constraint}, but is {value.tolist()}."
        )
    module.initialize(**{f"raw_{name}": raw.to(parameter)})
