"""Run on the host what a device cannot compute, or is slower at, and return the results to the device.

A call that only reads runs on a twin of its modules, through which gradients reach the device. A call that
changes its modules moves them to the host and back. Solvers' caches and lazy results stay on the host.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import cache, partial, wraps
from operator import is_
from types import MethodType
from typing import Any, ClassVar, TypeVar, cast

import torch
from linear_operator import LinearOperator
from torch import Tensor, nn
from torch.distributions import Distribution

from .random import drawn_seed

Function = TypeVar("Function", bound=Callable[..., Any])

HOST = torch.device("cpu")
_WITH_FLOAT64 = frozenset({"cpu", "cuda", "meta"})
#: The one kind of device, beside the CPU, that this torch is built for.
_ACCELERATOR = (torch.accelerator.current_accelerator() or HOST).type
_TABLES = ("_modules", "_parameters", "_buffers")
_OPERATORS = "call getitem add radd sub mul rmul truediv matmul rmatmul repr dir"

#: Guards all modules on devices without float64, which travel. With a lock for each, two threads could jam.
TRAVEL_LOCK = threading.RLock()
#: For the ``id`` of each module that is on the host for a change, its device and the thread that changes it.
_away: dict[int, tuple[torch.device, int]] = {}


@cache
def refuses_float64(device: torch.device) -> bool:
    """Whether float64 is missing on a device, as on Apple's MPS."""
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return True
    return False


def _lacks_float64(device: torch.device) -> bool:
    return device.type not in _WITH_FLOAT64 and refuses_float64(device)


def float64_device(device: torch.device) -> torch.device:
    """Where the float64 work on tensors of a ``device`` runs."""
    return HOST if _lacks_float64(device) else device


def handed_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A result on a device, in float32 if that has no float64."""
    is_too_wide = tensor.dtype == torch.float64 and _lacks_float64(device)
    return (tensor.float() if is_too_wide else tensor).to(device)


def _device_of(value: Any) -> torch.device:
    if isinstance(value, Tensor):
        return value.device
    if isinstance(value, nn.Module) and "_parameters" in vars(value):
        if _away and (entry := _away.get(id(value))) and entry[1] != threading.get_ident():
            return entry[0]
        inputs = getattr(value, "train_inputs", None)
        first = inputs[0] if inputs else next(value.parameters(), None)
        return HOST if first is None else first.device
    return HOST


def device_without_float64(values: Iterable[Any]) -> torch.device | None:
    """The device of the first of some tensors and modules that is on such a device."""
    if _ACCELERATOR in _WITH_FLOAT64:
        return None
    for value in values:
        if _lacks_float64(device := _device_of(value)):
            return device
    return None


def _rebuilt(value: Any, move: Callable[[Any], Any]) -> Any:
    """A container with its items moved. It is the same object if they all are."""
    old = list(value.values() if isinstance(value, dict) else value)
    if all(map(is_, new := [move(item) for item in old], old)):
        return value
    if isinstance(value, dict):
        return type(value)(zip(value, new, strict=True))
    moved = type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
    if hasattr(value, "__dict__"):
        vars(moved).update(_rebuilt(vars(value), move))
    return moved


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module).get(name, {}) for name in _TABLES]


def _is_state(value: Any) -> bool:
    """Whether an attribute of a module follows the module's device. Caches are of other types."""
    return isinstance(value, (Tensor, Distribution)) or type(value) is tuple or hasattr(type(value), "mapped")


class _Trip:
    """The way of one call's arguments to the host, and of its results back.

    :param in_place: Whether modules are moved, and not copied.
    """

    def __init__(self, device: torch.device, in_place: bool) -> None:
        self.device, self._in_place = device, in_place
        #: By the ``id`` of each argument, that argument and what stands for it on the host.
        self._sent: dict[int, tuple[Any, Any]] = {}
        #: By the ``id`` of what stands for an argument, the argument.
        self._originals: dict[int, Any] = {}
        #: By the ``id`` of a tensor on the host, the values that it arrived with.
        self._arrived: dict[int, Tensor] = {}
        #: Each module with its twin, and the attributes that the twin started with.
        self._twins: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []
        self._moved: list[nn.Module] = []
        #: By the ``id`` of a parameter on the host, that parameter and the one on the device.
        self._stored_parameters: dict[int, tuple[Tensor, Tensor]] = {}

    def down(self, value: Any) -> Any:
        """What stands for a value on the host."""
        if isinstance(value, Returned):
            return value._on_host
        if id(value) not in self._sent:
            self._sent[id(value)] = value, value
            if (sent := self._down(value)) is not value:
                self._sent[id(value)], self._originals[id(sent)] = (value, sent), value
        return self._sent[id(value)][1]

    def _down(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._move(value) if self._in_place else self._twin(value)
        if isinstance(value, Tensor):
            return value if value.is_cpu else self._tensor(value)
        if isinstance(value, torch.Generator) and value.device != HOST:
            return torch.Generator().manual_seed(drawn_seed(value))
        if isinstance(value, (tuple, list, dict)):
            return _rebuilt(value, self.down)
        if isinstance(value, (LinearOperator, Distribution)) or is_dataclass(type(value)):
            twin = object.__new__(type(value))
            vars(twin).update(_rebuilt(vars(value), self.down))
            return twin
        return value.mapped(self.down) if hasattr(type(value), "mapped") else value

    def _tensor(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        sent = (
            _parameter_like(tensor, tensor.detach().cpu())
            if is_parameter and self._in_place
            else tensor.cpu()
        )
        if self._in_place:
            self._arrived[id(sent)] = sent.detach().clone()
        elif is_parameter:
            # GPyTorch's fantasies copy their likelihood, and torch copies no tensor that has a graph.
            vars(sent)["__deepcopy__"] = lambda _: _parameter_like(tensor, tensor.detach().cpu())
        return sent

    def _twin(self, module: nn.Module) -> nn.Module:
        twin = object.__new__(type(module))
        self._sent[id(module)] = module, twin
        state = {
            name: {key: self.down(item) for key, item in value.items()}
            if name in _TABLES
            else (self.down(value) if _is_state(value) or isinstance(value, dict) else value)
            for name, value in vars(module).items()
        }
        # These hooks refer to the module on the device, which a copy of the twin would copy too.
        state["_load_state_dict_pre_hooks"] = {}
        vars(twin).update(state)
        self._twins.append((module, twin, state))
        return twin

    def _move(self, module: nn.Module) -> nn.Module:
        _away.setdefault(id(module), (self.device, threading.get_ident()))
        self._moved.append(module)
        for table in (*_tables(module), vars(module)):
            for name, value in list(table.items()):
                if _is_state(value) or isinstance(value, nn.Module):
                    table[name] = self.down(value)
        return module

    def _stored(self, value: Any, is_done: bool) -> Any:
        """What a module keeps of a value. After an error, only what came from the device goes there."""
        is_known = id(value) in self._originals
        if not isinstance(value, Tensor):
            move = partial(self._stored, is_done=is_done)
            if is_known:
                return self._originals[id(value)]
            if type(value) is tuple:
                return _rebuilt(value, move)
            return value.mapped(move) if hasattr(type(value), "mapped") else value
        if not value.is_cpu or not (is_done or is_known) or not self._can_hold(value):
            return value
        arrived, original = self._arrived.get(id(value)), self._originals.get(id(value), value)
        fits = arrived is not None and (arrived.shape, arrived.dtype) == (value.shape, value.dtype)
        if fits and value.equal(cast(Tensor, arrived)):
            return original
        if not isinstance(value, nn.Parameter):
            return value.to(self.device)
        if fits:
            original.data.copy_(value.detach())
            return original
        if id(value) not in self._stored_parameters:
            self._stored_parameters[id(value)] = value, _set_to(original, value.detach().to(self.device))
        return self._stored_parameters[id(value)][1]

    def _can_hold(self, tensor: Tensor) -> bool:
        return tensor.dtype != torch.float64 or not _lacks_float64(self.device)

    def _bring_back(self, root: nn.Module, is_done: bool = True) -> nn.Module:
        """Move a module to the device. One in a type that the device lacks stays whole on the host."""
        if "_parameters" in vars(root) and all(map(self._can_hold, (*root.parameters(), *root.buffers()))):
            for module in root.modules():
                for table in (*_tables(module)[1:], vars(module)):
                    table.update({name: self._stored(value, is_done) for name, value in table.items()})
        return root

    def finish(self, arguments: Iterable[Any], is_done: bool) -> None:
        """Give the modules among the arguments what the call has left in them."""
        try:
            for argument in arguments if self._in_place else ():
                if isinstance(argument, nn.Module):
                    self._bring_back(argument, is_done)
        finally:
            for module in self._moved:
                _away.pop(id(module), None)
        for module, twin, start in self._twins:
            vars(module).update({k: v for k, v in vars(twin).items() if start.get(k, start) is not v})
            # A network in training keeps running statistics.
            for name, buffer in _tables(module)[2].items() if getattr(module, "momentum", None) else ():
                if buffer is not None:
                    buffer.data.copy_(_tables(twin)[2][name])

    def up(self, value: Any) -> Any:
        """A result, as if it had been computed on the device."""
        if isinstance(value, nn.Module):
            return self._originals.get(id(value)) or (self._bring_back(value) if self._in_place else value)
        if isinstance(value, Tensor):
            return handed_to(self.device, value)
        if isinstance(value, torch.device):
            return self.device
        if isinstance(value, (tuple, list, dict)):
            return _rebuilt(value, self.up)
        if isinstance(value, MethodType):
            return partial(call_on_host, value, self.device, False)
        is_ours = type(value).__module__.startswith("gpytorch")
        if is_ours or isinstance(value, (LinearOperator, Distribution)):
            return _returned(value, self.device)
        return value


def _parameter_like(parameter: Tensor, values: Tensor) -> Tensor:
    twin = values.as_subclass(type(parameter)).requires_grad_(parameter.requires_grad)
    vars(twin).update(vars(parameter))
    return twin


def _set_to(parameter: Tensor, values: Tensor) -> Tensor:
    """The parameter itself, which an optimiser may hold, unless torch cannot move it, as in ``Module.to``."""
    try:
        parameter.data = values
    except RuntimeError:
        return _parameter_like(parameter, values)
    return parameter


@contextmanager
def _travelled(trip: _Trip, values: tuple[Any, ...]) -> Iterator[list[Any]]:
    with TRAVEL_LOCK if _lacks_float64(trip.device) else nullcontext():
        is_done = False
        try:
            yield [trip.down(value) for value in values]
            is_done = True
        finally:
            trip.finish(values, is_done)


def call_on_host(
    function: Callable[..., Any], device: torch.device, changes: bool, /, *args: Any, **named: Any
) -> Any:
    """Call a function, which ``changes`` modules or only reads them, and give the ``device`` its result."""
    with _travelled(trip := _Trip(device, changes), (*args, *named.values())) as sent:
        result = function(*sent[: len(args)], **dict(zip(named, sent[len(args) :], strict=True)))
    return trip.up(result)


def _hosted(function: Function, changes: bool) -> Function:
    @wraps(function)
    def hosted(*args: Any, **named: Any) -> Any:
        if (device := device_without_float64((*args, *named.values()))) is None:
            return function(*args, **named)
        return call_on_host(function, device, changes, *args, **named)

    return cast(Function, hosted)


def reads_in_float64(function: Function) -> Function:
    """Marks a function that changes no module, to run on the host where its device has no float64."""
    return _hosted(function, False)


def writes_in_float64(function: Function) -> Function:
    """Marks a function that changes or copies modules, to run on the host where its device has no float64."""
    return _hosted(function, True)


@contextmanager
def moved_to_host(device: torch.device | None, *values: Any) -> Iterator[list[Any]]:
    """Gives the values on the host, and moves modules back to the ``device``. Without one it does nothing."""
    if device is None:
        yield list(values)
        return
    with _travelled(_Trip(device, True), values) as sent:
        yield sent


def on_host(value: Any) -> Any:
    """A value with its tensors on the host, through which gradients pass."""
    return _Trip(HOST, False).down(value)


class Returned:
    """A lazy result on the host, which takes and gives tensors of a device, and passes for its own class."""

    _kind: ClassVar[type]
    _on_host: Any
    _home: torch.device

    def __new__(cls, *args: Any, **named: Any) -> Any:
        # A likelihood builds its result from the class of its argument.
        device = device_without_float64((*args, *named.values())) or HOST
        return call_on_host(cls._kind, device, False, *args, **named)

    def __init__(self, *args: Any, **named: Any) -> None:
        pass

    def __getattribute__(self, name: str) -> Any:
        if name in ("_on_host", "_home", "__class__", "__dict__", "__reduce_ex__", "__deepcopy__"):
            return object.__getattribute__(self, name)
        return call_on_host(getattr, self._home, False, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._on_host, name, on_host(value))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _returned, (self._on_host, self._home)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _Trip(self._home, False).up(copy.deepcopy(self._on_host, memo))


@cache
def _returned_class(kind: type) -> type:
    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *args, **named: call_on_host(
            getattr(kind, name), self._home, False, self, *args, **named
        )

    names = (f"__{name}__" for name in _OPERATORS.split())
    operators = {name: forwarded(name) for name in names if any(name in vars(base) for base in kind.__mro__)}
    return type(kind.__name__, (Returned, kind), {"_kind": kind, **operators})


def _returned(value: Any, device: torch.device) -> Any:
    result: Any = object.__new__(_returned_class(cast(Any, type(value))))
    vars(result).update(_on_host=value, _home=device)
    return result
