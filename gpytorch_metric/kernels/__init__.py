"""GPyTorch kernels on spaces, and the check that a kernel is one."""

from .check import DefinitenessReport, check_positive_definite
from .extrinsic import ExtrinsicKernel
from .invariant import InvariantKernel
from .metric import ChordalKernel, GeodesicKernel, MetricKernel

__all__ = [
    "ChordalKernel",
    "DefinitenessReport",
    "ExtrinsicKernel",
    "GeodesicKernel",
    "InvariantKernel",
    "MetricKernel",
    "check_positive_definite",
]
