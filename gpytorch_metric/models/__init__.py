"""Gaussian-process models for any pointwise GPyTorch kernel."""

from .exact import ExactGP
from .fitting import ConvergenceWarning, FitResult, fit
from .leave_one_out import LeaveOneOut
from .metric_gp import MetricGP
from .paths import SamplePaths
from .recursive import RecursiveGP
from .watch import Watch

__all__ = [
    "ConvergenceWarning",
    "ExactGP",
    "FitResult",
    "LeaveOneOut",
    "MetricGP",
    "RecursiveGP",
    "SamplePaths",
    "Watch",
    "fit",
]
