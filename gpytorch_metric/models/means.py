"""Prior means that are given as a number or a function."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.means import Mean
from torch import Tensor

from ..inputs import as_floats, require_finite
from ..inputs.data import values_at


class FixedMean(Mean):
    """A constant that training leaves alone."""

    def __init__(self, constant: Tensor) -> None:
        super().__init__()
        self.register_buffer("constant", constant)

    def forward(self, x: Tensor) -> Tensor:
        return self.constant.expand(x.shape[:-1])


class FunctionMean(Mean):
    """A function of the points. If it is a module, it is trained too."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        values = values_at(self.function, x, "the mean function")
        return values.expand(torch.broadcast_shapes(values.shape, x.shape[:-1]))


def mean_for(mean: Any) -> Mean:
    """The module for a model's ``mean`` argument."""
    if isinstance(mean, Mean):
        return mean
    if callable(mean):
        return FunctionMean(mean)
    constant = as_floats(mean, "mean")
    if constant.dim():
        raise ValueError("mean must be None, one number, a function of the points or a GPyTorch mean.")
    require_finite(constant, "mean")
    return FixedMean(constant.detach().clone())
