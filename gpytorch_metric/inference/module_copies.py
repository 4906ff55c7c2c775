"""Copies of module trees, at a small share of what ``copy.deepcopy`` takes."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any, TypeVar

import torch
from gpytorch.mlls import AddedLossTerm
from linear_operator import LinearOperator
from torch import Tensor, nn

from .gpytorch_internals import WrappedHook, copy_wrapped_hook

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_IMMUTABLE = frozenset(
    {NoneType, bool, int, float, str, type, FunctionType, BuiltinFunctionType, torch.Size, torch.dtype}
)
_MUTABLE_CONTAINERS = frozenset({dict, OrderedDict, list, set})


class _TreeCopier:
    """Copies modules and containers itself, and leaves tensors and other objects to its subclass."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo = memo

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def copy_other(self, value: Any) -> Any:
        raise NotImplementedError

    def copy_module(self, module: nn.Module) -> nn.Module:
        twin = self.memo[id(module)] = object.__new__(type(module))
        # Most attributes of a module are flags and empty hook tables, which need no further call.
        state = {
            name: value
            if (kind := type(value)) in _IMMUTABLE
            else kind()
            if kind in _MUTABLE_CONTAINERS and not value
            else self(value)
            for name, value in vars(module).items()
        }
        object.__setattr__(twin, "__dict__", state)
        return twin

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind in _IMMUTABLE:
            return value
        if id(value) in self.memo:
            return self.memo[id(value)]
        twin: Any
        if kind is dict or kind is OrderedDict:
            twin = self.memo[id(value)] = kind()
            for key, item in value.items():
                twin[key] = self(item)
        elif kind is WrappedHook:
            twin = copy_wrapped_hook(value, self)
        elif kind is MethodType:
            twin = MethodType(value.__func__, self(value.__self__))
        elif isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            twin = self.copy_module(value)
        elif isinstance(value, Tensor):
            twin = self.copy_tensor(value)
        elif kind is tuple or kind is list:
            twin = kind(map(self, value))
        elif isinstance(value, tuple) and hasattr(value, "mapped"):
            twin = value.mapped(self)
        else:
            twin = self.copy_other(value)
        self.memo[id(value)] = twin
        return twin


class _IndependentCopier(_TreeCopier):
    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) is nn.Parameter:
            return nn.Parameter(tensor.data.clone(), tensor.requires_grad)
        if type(tensor) is Tensor and not (tensor.requires_grad and tensor.is_leaf):
            return tensor.clone()
        return self.copy_other(tensor)

    def copy_other(self, value: Any) -> Any:
        # GPyTorch's caches hold graphs, which cannot be copied, and are replaced rather than changed.
        return (
            value if isinstance(value, (LinearOperator, AddedLossTerm)) else copy.deepcopy(value, self.memo)
        )


class _Snapshotter(_TreeCopier):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__({})
        self.dtype = dtype
        self.tensors: list[Tensor] = []

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor.to(self.dtype if tensor.is_floating_point() else tensor.dtype, copy=True))
        return self.tensors[-1]

    def copy_other(self, value: Any) -> Any:
        return value


class _Sharer(_TreeCopier):
    def copy_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def copy_other(self, value: Any) -> Any:
        return value


def independent_copy(module: AnyModule, shared: tuple[Any, ...] = ()) -> AnyModule:
    """A deep copy that holds the very objects in ``shared``. Computed tensors keep their graph."""
    copier: Callable[[Any], Any] = _IndependentCopier({id(value): value for value in shared})
    tracking = torch.is_grad_enabled()
    # Slopes take autograd even in inference mode, and it cannot use parameters that were made there.
    with torch.inference_mode(False), torch.set_grad_enabled(tracking):
        return copier(module)


def snapshot(module: AnyModule, dtype: torch.dtype) -> tuple[AnyModule, list[Tensor]]:
    """A copy in ``dtype`` whose gradients reach ``module``, and the copy's tensors."""
    copier = _Snapshotter(dtype)
    return copier(module), copier.tensors


def shallow_copy(module: AnyModule) -> AnyModule:
    """A copy of the modules that holds the very same tensors."""
    return _Sharer({})(module)
