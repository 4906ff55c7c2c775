"""Whether ``torch.func``, forward mode or a trace is at work, and what the numerics may do under them.

Tiles, caches and custom backward passes serve ordinary autograd alone. Under a transform, each gives way to
torch's own operations, which have every derivative and every batching rule. A custom autograd function
defines no ``setup_context`` and no ``jvp``, so one that a transform does reach raises.

All uses of the private names of ``torch.func`` are here.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting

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
    """Whether no transform at work batches the tensor or takes a derivative through it."""
    if not _are_functorch_transforms_active():
        return not has_tangent(tensor)
    innermost = retrieve_current_functorch_interpreter()
    if _functorch.maybe_get_level(tensor) == innermost.level():
        is_forward = innermost.key() == _functorch.TransformType.Jvp
        if (
            _functorch.is_batchedtensor(tensor)
            or tensor.requires_grad
            or (is_forward and has_tangent(tensor))
        ):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    with innermost.lower():
        return is_constant(tensor)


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
        if is_compiling() or not _is_recording():
            return function(x)
        with warnings.catch_warnings():
            # The tracer warns of each check of a width. Freezing has shown that no branch reads a value.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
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


def pushforward(function: Callable[[Tensor], Tensor], x: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
    """``function(x)`` and its derivative along the ``velocity``, within any transform or export."""
    if is_traced():
        if not is_compiling():
            raise TypeError("torch.jit cannot trace a kernel's own derivatives. Use torch.export.")
        # An export would keep the sizes in a backward pass as they are.
        return torch.func.jvp(function, (x.clone(),), (velocity.clone(),))[:2]
    # Forward mode cannot be nested in that of `torch.autograd.forward_ad`, and two backward passes can.
    image, pull = torch.func.vjp(function, x)[:2]
    return image, torch.func.vjp(pull, torch.zeros_like(image))[1]((velocity,))[0]


def entrywise_slope(function: Callable[..., Tensor], place: int = 0) -> Callable[..., Tensor]:
    """The derivative of each value in its own entry of one argument, in a way that transforms follow."""

    def slope(*arguments: Tensor) -> Tensor:
        def moved(argument: Tensor) -> Tensor:
            return function(*arguments[:place], argument, *arguments[place + 1 :])

        return pushforward(moved, arguments[place], torch.ones_like(arguments[place]))[1]

    return slope


def host_values(tensor: Tensor) -> np.ndarray:
    """The values as an array, without their derivatives, also from within ``torch.func``."""
    if not _are_functorch_transforms_active():
        return tensor.detach().cpu().numpy()
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_batchedtensor(tensor):
        raise TypeError(
            "This kernel is computed in NumPy, which vmap cannot follow. Pass the points as one batch."
        )
    with outside_transforms():
        return tensor.detach().cpu().numpy()


def kept_constants(count: int) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Keep the last ``count`` results, whose tensors serve in every mode, whichever they were made in."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        # The compiler reads a dictionary, but would trace through `lru_cache`.
        results: dict[Hashable, Result] = {}

        @wraps(function)
        def remembered(*arguments: Hashable) -> Result:
            if (result := results.get(arguments)) is None:
                with outside_transforms(), torch.inference_mode(False):
                    result = function(*arguments)
                if not is_compiling():
                    results[arguments] = result
                    for oldest in list(results)[:-count]:
                        results.pop(oldest, None)
            return result

        return remembered

    return decorate


def refuse_trace(work: str) -> None:
    """Raise under a trace, which would keep the result of this ``work`` for all later points."""
    if is_traced():
        raise TypeError(
            f"A trace would keep {work} as it is for these points, and be wrong at others. Trace or export "
            "model.freeze(), of an exact model or a RecursiveGP whose kernel is made of torch operations."
        )
