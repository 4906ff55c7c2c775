"""Exact, fast Gaussian-process regression on manifolds and metric spaces, for GPyTorch."""

from .kernels import ChordalKernel, GeodesicKernel, MetricKernel
from .linalg.cholesky import FactorizationError
from .models import ConvergenceWarning, ExactGP, FitResult, MetricGP, fit
from .profiles import (
    Askey,
    CompactProfile,
    Exponential,
    Gaussian,
    Matern,
    PoweredExponential,
    Profile,
    RationalQuadratic,
    Spherical,
    Wendland,
)
from .spaces import Circle, Euclidean, Space, Sphere, as_space
from .validity import CompactSupport, InvalidKernelError, Validity

__version__ = "0.1.0"

__all__ = [
    "Askey",
    "ChordalKernel",
    "Circle",
    "CompactProfile",
    "CompactSupport",
    "ConvergenceWarning",
    "Euclidean",
    "ExactGP",
    "Exponential",
    "FactorizationError",
    "FitResult",
    "Gaussian",
    "GeodesicKernel",
    "InvalidKernelError",
    "Matern",
    "MetricGP",
    "MetricKernel",
    "PoweredExponential",
    "Profile",
    "RationalQuadratic",
    "Space",
    "Sphere",
    "Spherical",
    "Validity",
    "Wendland",
    "as_space",
    "fit",
]
