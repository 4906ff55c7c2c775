"""Whether ``torch.func``, forward mode or a trace is at work, and what the numerics may do under them.

Tiles, caches and custom backward passes serve ordinary autograd alone. Under a transform, each gives way to
torch's own operations, which have every derivative and every batching rule. A custom autograd function
defines no ``setup_context`` and no ``jvp``, so one that a transform does reach raises.

All uses of the private names of ``torch.func`` are here.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_is_recording: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


class _Mode(threading.local):
    #: Whether a frozen model is being evaluated.
    frozen = False
    #: Whether work on constants has stepped outside the transforms.
    outside = False


_mode = _Mode()


def is_traced() -> bool:
    """Whether operations are being recorded, to run later on other values and at other sizes."""
    return _mode.frozen or is_exporting() if is_compiling() else _is_recording()


def is_transformed() -> bool:
    """Whether tensors may be traced or batched, or carry derivatives that ``requires_grad`` does not show."""
    return (
        is_traced()
        or _are_functorch_transforms_active()
        or (forward_ad._current_level >= 0 and not _mode.outside)
    )


def may_differentiate(tensor: Tensor) -> bool:
    """``requires_grad``, for code that must be right under transforms too."""
    return tensor.requires_grad or is_transformed()


def derivative_order() -> int:
    """How many derivatives the transforms at work take, one of another."""
    if is_compiling():
        return 0
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    is_dual = forward_ad._current_level >= 0
    return kinds.count(_functorch.TransformType.Grad) + max(
        kinds.count(_functorch.TransformType.Jvp), is_dual
    )


def has_tangent(tensor: Tensor) -> bool:
    """Whether the innermost forward mode moves the tensor."""
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_constant(tensor: Tensor) -> bool:
    """Whether no transform has touched the tensor."""
    return not (_functorch.is_functorch_wrapped_tensor(tensor) or has_tangent(tensor))


def is_vectorised(gradient: Tensor) -> bool:
    """Whether an ordinary backward pass has been handed many gradients as one, or runs under a transform."""
    return _functorch.is_legacy_batchedtensor(gradient) or is_transformed()


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on the values. Checks of input are skipped where it may not."""
    if _mode.frozen:
        return False
    if is_compiling():
        return not is_exporting()
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return True


def as_frozen(function: Callable[[Tensor], Result], x: Tensor) -> Result:
    """``function(x)``, with no check of any value."""
    before, _mode.frozen = _mode.frozen, True
    try:
        return function(x)
    finally:
        _mode.frozen = before


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Compute from constants as ordinary code would, so that the results may be kept."""
    before, _mode.outside = _mode.outside, True
    try:
        with temporarily_clear_interpreter_stack():
            yield
    finally:
        _mode.outside = before


def host_values(tensor: Tensor) -> np.ndarray:
    """The values as an array, without their derivatives, also from within ``torch.func``."""
    if not _are_functorch_transforms_active():
        return tensor.detach().cpu().numpy()
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_batchedtensor(tensor):
        raise NotImplementedError(
            "This kernel is computed in NumPy, which vmap cannot follow. Pass the points as one batch."
        )
    with outside_transforms():
        return tensor.detach().cpu().numpy()


def kept_constants(count: int) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """``lru_cache`` for tensors, which are then of use in every mode, whichever the first call was in."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def build(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
            with outside_transforms(), torch.inference_mode(False):
                return function(*arguments, **named)

        return lru_cache(count)(build)  # type: ignore[return-value]

    return decorate


def refuse_trace(work: str) -> None:
    """Raise under a trace, which would keep the result of this ``work`` for all later points."""
    if is_traced():
        raise NotImplementedError(
            f"A trace would keep {work} as it is for these points, and be wrong at others. Trace or export "
            "model.freeze(), of an exact model or a RecursiveGP whose kernel is made of torch operations."
        )
