"""The exponential integral ``E_1``, which torch lacks."""

import math
from typing import Any

import torch
from torch import Tensor

from ...compute.transforms import is_transformed

_EULER_GAMMA = 0.5772156649015329
# The power series below this and the continued fraction above it both reach an absolute 1e-15.
_SWITCH, _SERIES_TERMS, _FRACTION_DEPTH = 4.0, 30, 24
_SERIES = [(-1) ** (k + 1) / (k * math.factorial(k)) for k in range(_SERIES_TERMS, 0, -1)]


def _expansions(u: Tensor) -> Tensor:
    small, series, fraction = u.clamp_max(_SWITCH), torch.zeros_like(u), torch.zeros_like(u)
    for coefficient in _SERIES:
        series = (series + coefficient) * small
    for k in range(_FRACTION_DEPTH, 0, -1):
        fraction = -k * k / (fraction + u).add_(2 * k + 1)
    return torch.where(u < _SWITCH, series - u.log() - _EULER_GAMMA, (-u).exp() / (fraction + u + 1))


class ExponentialIntegral(torch.autograd.Function):
    """``E_1(u)``, the integral of ``exp(-t) / t`` from ``u > 0`` to infinity."""

    @staticmethod
    def forward(ctx: Any, u: Tensor) -> Tensor:
        ctx.save_for_backward(u)
        return _expansions(u)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (u,) = ctx.saved_tensors
        return -gradient * (-u).exp() / u


def exponential_integral(u: Tensor) -> Tensor:
    """``E_1(u)``. Transforms differentiate its expansions."""
    return _expansions(u) if is_transformed() else ExponentialIntegral.apply(u)
