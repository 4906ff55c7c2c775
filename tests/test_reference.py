"""Every public name says what it is, and what each of its parameters means."""

import enum
import importlib
import inspect
import re

import pytest

import gpytorch_metric as gm

MODULES = ("", ".design", ".diagnostics", ".plot", ".sklearn", ".testing", ".tracking")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(gm.__name__)


def methods(kind):
    """Those that this library introduces: GPyTorch's, BoTorch's and scikit-learn's are documented there."""
    foreign = [base for base in kind.__mro__ if not is_ours(base)]
    for name in dir(kind):
        if not name.startswith("_") and not any(hasattr(base, name) for base in foreign):
            member = getattr(kind, name)
            if (inspect.isroutine(member) and is_ours(member)) or isinstance(member, property):
                yield name


def faults(label, thing):
    text = inspect.getdoc(thing) or ""
    if not text:
        yield f"{label} has no docstring"
    record = isinstance(thing, type) and issubclass(thing, (tuple, enum.Enum, Exception))
    if not callable(thing) or record or (isinstance(thing, type) and not is_ours(thing.__init__)):
        return
    described = set(re.findall(r":param (\w+):", text))
    if hasattr(thing, "__dataclass_fields__"):
        for base in filter(is_ours, thing.__mro__):
            described |= set(re.findall(r"#:.*\n\s*(\w+):", inspect.getsource(base)))
    for name in inspect.signature(thing).parameters:
        if name not in {"self", *described} and not name.startswith("_"):
            yield f"{label} does not document {name}"


def undocumented(module):
    found = set()
    for name in module.__all__:
        thing = getattr(module, name)
        if callable(thing):
            found.update(faults(name, thing))
        for own in methods(thing) if isinstance(thing, type) else ():
            # An override is documented by the method that it overrides.
            versions = [getattr(base, own) for base in thing.__mro__ if own in vars(base)]
            found.update(min((list(faults(f"{name}.{own}", each)) for each in versions), key=len))
    return sorted(found)


@pytest.mark.parametrize("name", MODULES)
def test_every_parameter_is_documented(name):
    assert undocumented(importlib.import_module(gm.__name__ + name)) == []
