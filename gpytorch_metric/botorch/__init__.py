"""Bayesian optimisation on manifolds with BoTorch. It needs the ``botorch`` extra."""

from . import features  # noqa: F401  It registers our kernels with BoTorch's samplers.
from .model import SingleTaskGP
from .optimize import optimize_acqf

__all__ = ["SingleTaskGP", "optimize_acqf"]
