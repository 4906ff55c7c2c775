"""Changes to a model that happen whole or not at all, one thread at a time, and to no other model."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..compute.host import TRAVEL_LOCK, call_on_host, device_without_float64
from ..inference.gpytorch_internals import module_tables
from ..inference.module_copies import independent_copy
from .dataset import Dataset

Result = TypeVar("Result")

# A lock can be neither pickled nor copied, so models do not hold their own.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()
#: From a parameter to a weak reference to the model whose answers rest on its value.
_OWNERS = WeakIdKeyDictionary()


def lock_of(model: nn.Module) -> threading.RLock:
    """The lock that guards a model's state."""
    if device_without_float64((model,)) is not None:
        return TRAVEL_LOCK
    return _LOCKS.get(model) or _LOCKS.setdefault(model, threading.RLock())


def _put_back(table: dict, content: dict) -> None:
    table.clear()
    table.update(content)


def change_data(model: nn.Module, change: Callable[..., Result], *arguments: Any) -> Result:
    """Run ``change(*arguments)``, which only assigns attributes of the model and of its likelihood's noise.

    These are functions and not context managers, since Ctrl-C can strike between a generator and its block.
    """
    if (device := device_without_float64((model, *arguments))) is not None:
        return call_on_host(change_data, device, True, model, change, *arguments)
    with lock_of(model):
        owners = (model, getattr(model.likelihood, "noise_covar", None) or model)
        saved = [(vars(owner), dict(vars(owner))) for owner in owners]
        try:
            return change(*arguments)
        except BaseException:
            for table, content in saved:
                _put_back(table, content)
            raise


def change_hyperparameters(model: nn.Module, change: Callable[[], Result], claim: bool = True) -> Result:
    """Run a ``change`` that may write, cast or replace anything in the model, with autograd at hand.

    :param claim: Whether the model is to keep the values that it ends with; see ``claim_values``.
    """
    with lock_of(model), torch.inference_mode(False), torch.no_grad():
        _release_others(model)
        _replace_inference_tensors(model)
        tables = [table for module in model.modules() for table in (vars(module), *module_tables(module))]
        saved = [(table, dict(table)) for table in tables]
        tensors = [
            (each, each.data, each.clone(), each.grad) for each in (*model.parameters(), *model.buffers())
        ]
        try:
            with torch.enable_grad():
                result = change()
            if claim:
                claim_values(model)
            return result
        except BaseException:
            for table, content in saved:
                _put_back(table, content)
            for tensor, storage, value, gradient in tensors:
                tensor.data = storage.copy_(value)
                tensor.grad = gradient
            raise


def claim_values(model: nn.Module) -> None:
    """Have the model take copies of its modules before another model changes them."""
    for parameter in model.parameters():
        _OWNERS[parameter] = weakref.ref(model)


def _release_others(model: nn.Module) -> None:
    """The earlier owner gets the copies, so that the user's own kernel object shows the latest fit."""
    parameters = {id(parameter): parameter for parameter in model.parameters()}
    references = [_OWNERS.get(parameter) for parameter in parameters.values()]
    owners = {reference() for reference in references if reference is not None} - {None, model}
    for owner in owners - set(model.modules()):
        if any(module is model for module in owner.modules()):
            continue
        with lock_of(owner):
            shared = {
                name: child
                for name, child in owner.named_children()
                if any(id(parameter) in parameters for parameter in child.parameters())
            }
            copies = independent_copy(nn.ModuleList(shared.values()))
            module_tables(owner)[0].update(zip(shared, copies, strict=True))
            claim_values(owner)


def _replace_inference_tensors(model: nn.Module) -> None:
    """Tensors that were made under ``torch.inference_mode`` can be neither trained nor written outside it."""
    twins: dict[int, Tensor] = {}

    def ordinary(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(ordinary, value))
        if isinstance(value, Dataset):
            return value.mapped(ordinary)
        if not (isinstance(value, Tensor) and value.is_inference()):
            return value
        if id(value) not in twins:
            twin = value.detach().clone()
            twins[id(value)] = (
                nn.Parameter(twin, value.requires_grad) if type(value) is nn.Parameter else twin
            )
        return twins[id(value)]

    tables = [table for module in model.modules() for table in (vars(module), *module_tables(module))]
    # The old tensors stay alive until all are replaced, so that no `id` is used twice.
    changes = [{name: ordinary(value) for name, value in table.items()} for table in tables]
    for table, change in zip(tables, changes, strict=True) if twins else ():
        table.update(change)
