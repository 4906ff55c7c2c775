"""Let geoopt load on a torch without ``torch.jit.script``, which 2.16 removed.

An import hook serves every ``import geoopt`` from here on: ours, the user's and that of ``pickle``.
Importing geoopt at once would do the same, but add a quarter to the time that this package takes to load.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import torch
from torch import Tensor


def _spectral_function(function: Callable[..., Tensor], **options: float) -> Callable[[Tensor], Tensor]:
    def apply(matrices: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrices, "U")
        return (vectors * function(values, **options).unsqueeze(-2)) @ vectors.mT

    return apply


class _UnscriptedLoader(SourceFileLoader):
    """Leaves geoopt's functions as Python, and torch as it was."""

    def exec_module(self, module: ModuleType) -> None:
        vars(torch.jit)["script"] = lambda function: function
        try:
            super().exec_module(module)
        finally:
            del vars(torch.jit)["script"]
        # The one function that geoopt scripts when it is called, not when it is imported.
        module.linalg.batch_linalg._sym_funcm_impl = _spectral_function


class _GeooptFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "geoopt" or hasattr(torch.jit, "script"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _UnscriptedLoader(name, spec.origin)
        return spec


def let_geoopt_load() -> None:
    """Install the hook, on a torch that needs it."""
    if not hasattr(torch.jit, "script"):
        sys.meta_path.insert(0, _GeooptFinder())
