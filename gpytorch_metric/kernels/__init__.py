"""GPyTorch kernels on spaces."""

from .metric import ChordalKernel, GeodesicKernel, MetricKernel

__all__ = ["ChordalKernel", "GeodesicKernel", "MetricKernel"]
