"""Gaussian-process models for any pointwise GPyTorch kernel."""

from .exact import ExactGP
from .fitting import ConvergenceWarning, fit
from .latent import LatentGP, LatentLeaveOneOut, LogNegativeBinomial, LogPoisson
from .leave_one_out import LeaveOneOut
from .likelihoods import KnownNoise
from .local import LocalDesigns, LocalGP, MarginalNormal
from .means import Trend
from .metric_gp import MetricGP
from .optimization import FitResult
from .paths import SamplePaths
from .recursive import RecursiveGP
from .vecchia import VecchiaGP
from .watch import Watch

__all__ = [
    "ConvergenceWarning",
    "ExactGP",
    "FitResult",
    "KnownNoise",
    "LatentGP",
    "LatentLeaveOneOut",
    "LeaveOneOut",
    "LocalDesigns",
    "LocalGP",
    "LogNegativeBinomial",
    "LogPoisson",
    "MarginalNormal",
    "MetricGP",
    "RecursiveGP",
    "SamplePaths",
    "Trend",
    "VecchiaGP",
    "Watch",
    "fit",
]
