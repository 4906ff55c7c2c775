"""Gaussian-process models for any pointwise GPyTorch kernel."""

from .exact import ExactGP
from .fitting import ConvergenceWarning, FitResult, fit
from .metric_gp import MetricGP

__all__ = ["ConvergenceWarning", "ExactGP", "FitResult", "MetricGP", "fit"]
