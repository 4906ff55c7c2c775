"""Every public name documents its parameters, result, shapes and errors, and every example runs."""

import ast
import doctest
import enum
import importlib.util
import inspect
import re
import textwrap
from functools import cached_property

import gpytorch
import pytest
import torch

import gpytorch_metric as gm

from .processes import ROOT, run_python

MODULES = ("", ".design", ".diagnostics", ".plot", ".sklearn", ".testing", ".tracking")
#: These also have a formula, an example and a link to their source.
MAIN = {
    *("ExactGP", "MetricGP", "LocalGP", "VecchiaGP", "LatentGP", "RecursiveGP", "fit"),
    *("Trend", "KnownNoise", "Gradient", "Average"),
    *(name for name in gm.__all__ if name.endswith("Kernel")),
    *("Euclidean", "Circle", "Sphere", "Torus", "SpecialOrthogonal", "Hyperbolic", "SPD", "Graph", "Mesh"),
    *("ContourTracker", "SurfaceTracker", "MultiTracker"),
}
ARRAY = re.compile(r"^(?!.*Callable).*(Tensor|ndarray|ArrayLike)")
#: A shape such as ``(..., n, D)``, or words that give one.
SHAPE = re.compile(r"``[^`]*\([^`]*\)``|\b(shape|scalar|[Aa]s for|[Aa]s in|for each)\b")
FIELD = re.compile(r"^:(\w+) ?(\w*):(.*(?:\n .*)*)", re.MULTILINE)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith(gm.__name__)


def members(kind):
    """Those that this library introduces: GPyTorch's, BoTorch's and scikit-learn's are documented there."""
    foreign = [base for base in kind.__mro__ if not is_ours(base)]
    for name in dir(kind):
        if name.startswith("_") or any(hasattr(base, name) for base in foreign):
            continue
        member = getattr(kind, name)
        if isinstance(member, property | cached_property) or (inspect.isroutine(member) and is_ours(member)):
            # The reference shows the nearest docstring.
            versions = [getattr(base, name) for base in kind.__mro__ if name in vars(base)]
            shown = next((each for each in versions if each.__doc__), member)
            if ":meta private:" not in (shown.__doc__ or ""):
                yield name, shown


def public(module):
    """Each name of the reference, what it stands for, and the class that it is reached through."""
    for name in module.__all__:
        thing = getattr(module, name)
        if callable(thing):
            yield name, thing, thing
        for own, member in members(thing) if isinstance(thing, type) else ():
            yield f"{name}.{own}", member, thing


def syntax(function):
    return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))


def raised(function):
    """The errors that a function raises itself. ``NotImplementedError`` marks a method to override."""
    calls = (node.exc for node in syntax(function) if isinstance(node, ast.Raise))
    names = {call.func.id for call in calls if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)}
    return {name for name in names if name.endswith("Error")} - {"NotImplementedError"}


def can_raise(function, owner, depth=3):
    """Whether a function of ours raises, or one of the functions and methods that it calls."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not (inspect.isfunction(function) and is_ours(function)) or "<" in function.__code__.co_filename:
        return False
    calls = [node.func for node in syntax(function) if isinstance(node, ast.Call)]
    called = [function.__globals__.get(call.id) for call in calls if isinstance(call, ast.Name)]
    for call in calls:
        if isinstance(call, ast.Attribute) and ast.unparse(call.value) in ("self", "super()"):
            called += [vars(base).get(call.attr) for base in getattr(owner, "__mro__", ())]
    return bool(raised(function)) or (depth > 0 and any(can_raise(f, owner, depth - 1) for f in called))


def attribute_comments(kind):
    sources = (inspect.getsource(base) for base in kind.__mro__ if is_ours(base))
    found = (pair for source in sources for pair in re.findall(r"((?:\s*#:.*\n)+)\s*(\w+):", source))
    return {("param", name): comment for comment, name in found}


def gaps(thing, owner):
    text = inspect.getdoc(thing) or ""
    if not text:
        yield "a docstring"
    if isinstance(thing, property | cached_property):
        getter = thing.fget if isinstance(thing, property) else thing.func
        if ARRAY.search(str(getattr(getter, "__annotations__", {}).get("return"))) and not SHAPE.search(text):
            yield "its shape"
        return
    if not callable(thing):
        return
    fields = {(kind, name): body for kind, name, body in FIELD.findall(text)}
    code = [thing]
    if isinstance(thing, type):
        if issubclass(thing, enum.Enum | Exception) or not (
            is_ours(thing.__init__) or issubclass(thing, tuple)
        ):
            return
        fields = attribute_comments(thing) | fields
        code = [thing.__init__, getattr(thing, "__post_init__", None)]
    signature = inspect.signature(thing)
    for name, parameter in signature.parameters.items():
        if name == "self" or name.startswith("_"):
            continue
        if ("param", name) not in fields:
            yield f"the parameter {name}"
        elif ARRAY.search(str(parameter.annotation)) and not SHAPE.search(fields["param", name]):
            yield f"the shape of {name}"
    result = str(signature.return_annotation)
    if not isinstance(thing, type) and result != "None":
        if ("return", "") not in fields:
            yield "its result"
        elif ARRAY.search(result) and not SHAPE.search(fields["return", ""]):
            yield "the shape of its result"
    errors = {name for kind, name in fields if kind == "raises"}
    for function in (function for function in code if can_raise(function, owner)):
        yield from sorted(raised(function) - errors) or ([] if errors else ["its errors"])


def main_gaps(thing):
    marks = {"a formula": "math:", "an example": ">>> ", "a link to its source": "<https://"}
    return [what for what, mark in marks.items() if mark not in (thing.__doc__ or "")]


def undocumented(module):
    found = []
    for name, thing, owner in public(module):
        missing = [*gaps(thing, owner), *(main_gaps(thing) if name in MAIN else ())]
        found += [f"{name} lacks {what}" for what in missing]
    return found


def failed_examples(module):
    """Examples may use the imports that the reference states on its first page."""
    runner, parser = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), doctest.DocTestParser()
    for text, name in {inspect.getdoc(thing) or "": name for name, thing, _ in public(module)}.items():
        assert "code-block" not in text, f"Write the example of {name} with >>>, so that it runs."
        names = {"gm": gm, "gpytorch": gpytorch, "torch": torch, "ScaleKernel": gpytorch.kernels.ScaleKernel}
        torch.manual_seed(0)
        runner.run(parser.get_doctest(text, names, name, None, None))
    return runner.failures


@pytest.mark.parametrize("name", MODULES)
def test_reference_is_complete(name):
    assert undocumented(importlib.import_module(gm.__name__ + name)) == []


@pytest.mark.parametrize("name", MODULES)
def test_examples_run(name):
    assert failed_examples(importlib.import_module(gm.__name__ + name)) == 0


@pytest.mark.parametrize("name", ["", ".tracking"])
def test_pages_list_every_name(name):
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    listed = set(re.findall(r":: (\w+)$", pages, re.MULTILINE))
    module = importlib.import_module(gm.__name__ + name)
    assert {own for own in module.__all__ if callable(getattr(module, own))} <= listed


@pytest.mark.skipif(importlib.util.find_spec("botorch") is None, reason="needs the botorch extra")
def test_botorch_in_its_own_process():
    """Importing BoTorch changes GPyTorch's settings."""
    checks = "assert not (found := undocumented(gm.botorch)), found; assert not failed_examples(gm.botorch)"
    run_python("-c", f"from tests.test_reference import *; {checks}")
