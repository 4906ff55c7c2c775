"""Give results that NumPy computes on the host a place in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .implicit import DerivativeLimit

#: From the gradient of a result to those of its sources.
Pullback = Callable[[np.ndarray], Sequence[np.ndarray]]
HostMap = Callable[[np.ndarray], np.ndarray]

_REFUSAL = "The solves on a large graph or mesh have only first derivatives. Pass eigenpairs= for more."


def host_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class _FromHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: np.ndarray, pullback: Pullback, *sources: Tensor) -> Tensor:
        ctx.pullback = pullback
        ctx.save_for_backward(*sources)
        return sources[0].new_tensor(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        slopes = [gradient.new_tensor(slope) for slope in ctx.pullback(host_array(gradient))]
        if torch.is_grad_enabled():
            inputs = sum(tensor.sum() for tensor in (gradient, *ctx.saved_tensors))
            slopes = [slope + DerivativeLimit.apply(inputs, 0, _REFUSAL) for slope in slopes]
        return None, None, *slopes


def from_host(result: np.ndarray | float, pullback: Pullback, *sources: Tensor) -> Tensor:
    """``result`` as a tensor like the first source, differentiable once in all of them."""
    return _FromHost.apply(result, pullback, *sources)


class _LinearOnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: HostMap, adjoint: HostMap, values: Tensor) -> Tensor:
        ctx.maps = adjoint, function
        return values.new_tensor(function(host_array(values)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _LinearOnHost.apply(*ctx.maps, gradient)


def linear_on_host(function: HostMap, adjoint: HostMap, values: Tensor) -> Tensor:
    """A linear ``function`` of ``values``, differentiable any number of times."""
    return _LinearOnHost.apply(function, adjoint, values)
