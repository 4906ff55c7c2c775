"""Give results that NumPy computes on the host a place in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

#: From the gradient of a result to those of its sources.
Pullback = Callable[[np.ndarray], Sequence[np.ndarray]]
HostMap = Callable[[np.ndarray], np.ndarray]


def host_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class _FromHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: np.ndarray, pullback: Pullback, *sources: Tensor) -> Tensor:
        ctx.pullback = pullback
        return sources[0].new_tensor(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient.new_tensor(own) for own in ctx.pullback(host_array(gradient)))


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
