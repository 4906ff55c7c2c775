"""Gaussian-process models for any pointwise GPyTorch kernel."""

from .exact import ExactGP
from .fitting import ConvergenceWarning, fit
from .leave_one_out import LeaveOneOut
from .likelihoods import KnownNoise
from .local import LocalDesigns, LocalGP, MarginalNormal
from .means import Trend
from .metric_gp import MetricGP
from .optimization import FitResult
from .paths import SamplePaths
from .recursive import RecursiveGP
from .watch import Watch

__all__ = [
    "ConvergenceWarning",
    "ExactGP",
    "FitResult",
    "KnownNoise",
    "LeaveOneOut",
    "LocalDesigns",
    "LocalGP",
    "MarginalNormal",
    "MetricGP",
    "RecursiveGP",
    "SamplePaths",
    "Trend",
    "Watch",
    "fit",
]
