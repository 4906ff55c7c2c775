"""GPyTorch kernels on spaces, and the check that a kernel is one."""

from ..spaces.spectra.base import UnresolvedLengthscaleError
from .check import DefinitenessReport, check_positive_definite
from .extrinsic import ExtrinsicKernel
from .intrinsic import IntrinsicMaternKernel
from .invariant import InvariantKernel
from .metric import ChordalKernel, GeodesicKernel, MetricKernel
from .nonstationary import NonstationaryKernel
from .vector_field import VectorFieldKernel

__all__ = [
    "ChordalKernel",
    "DefinitenessReport",
    "ExtrinsicKernel",
    "GeodesicKernel",
    "IntrinsicMaternKernel",
    "InvariantKernel",
    "MetricKernel",
    "NonstationaryKernel",
    "UnresolvedLengthscaleError",
    "VectorFieldKernel",
    "check_positive_definite",
]
