"""Bayesian optimisation on manifolds with BoTorch. It needs the ``botorch`` extra."""

from .model import SingleTaskGP
from .optimize import optimize_acqf

__all__ = ["SingleTaskGP", "optimize_acqf"]
