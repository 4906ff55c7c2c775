"""Tell whether a model's prior depends on nothing but its modules, without calling its ``forward``.

Most users' ``forward`` passes the points to a mean and a kernel. The names, constants and operators in its
code show this in any version of Python.
"""

from __future__ import annotations

from opcode import opmap
from types import FunctionType

import gpytorch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, ZeroMean
from torch import nn

from ..inference.gpytorch_internals import module_tables
from .means import FixedMean

CONSTANT_MEANS = (ConstantMean, FixedMean, ZeroMean)
_GLOBALS = {"gpytorch": gpytorch, "MultivariateNormal": MultivariateNormal}
_ATTRIBUTES = {"distributions", *_GLOBALS}
# Arithmetic needs no name, and may leave the points at hand as they are, as `x * x` does zeros and ones.
_OPERATORS = {number for name, number in opmap.items() if name.startswith(("BINARY_", "UNARY_", "COMPARE_"))}


def uses_only_modules(model: nn.Module) -> bool:
    """Whether ``forward`` can reach only its one input, the model's kernels and its constant means."""
    forward = type(model).forward
    if type(forward) is not FunctionType:
        return False
    code, children = forward.__code__, module_tables(model)[0]

    def is_plain(name: str) -> bool:
        if name in _ATTRIBUTES:
            usual = _GLOBALS.get(name)
            return forward.__globals__.get(name, usual) is usual and not hasattr(model, name)
        child = children.get(name)
        hidden = name in forward.__globals__ or name in vars(model) or hasattr(type(model), name)
        return not hidden and (isinstance(child, Kernel) or type(child) in CONSTANT_MEANS)

    return (
        (code.co_argcount, code.co_kwonlyargcount, code.co_freevars) == (2, 0, ())
        and _OPERATORS.isdisjoint(code.co_code[::2])
        and all(constant is None or constant is forward.__doc__ for constant in code.co_consts)
        and all(map(is_plain, code.co_names))
    )
