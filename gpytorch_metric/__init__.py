"""Exact, fast Gaussian-process regression on manifolds and metric spaces, for GPyTorch."""

import importlib
from types import ModuleType

from . import design, kernels, models, profiles, spaces
from .fitting import ConvergenceWarning, FitResult, FullyBayesian, fit
from .inputs import Average, Gradient
from .kernels import *  # noqa: F403
from .linalg.cholesky import FactorizationError
from .models import *  # noqa: F403
from .profiles import *  # noqa: F403
from .saved.moved import register_old_paths
from .spaces import *  # noqa: F403
from .validity import CompactSupport, InvalidKernelError, Validity

__version__ = "0.3.0"

__all__ = ["CompactSupport", "FactorizationError", "InvalidKernelError", "Validity", "design"]
__all__ += ["Average", "ConvergenceWarning", "FitResult", "FullyBayesian", "Gradient", "fit"]
__all__ += kernels.__all__
__all__ += models.__all__
__all__ += profiles.__all__
__all__ += spaces.__all__

# These load on first use, so that importing the package imports none of their dependencies.
_EXTRAS = ("botorch", "diagnostics", "plot", "sklearn", "testing", "tracking")

register_old_paths()


def __getattr__(name: str) -> ModuleType:
    if name in _EXTRAS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
