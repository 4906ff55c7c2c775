"""GPs whose targets are not Gaussian."""

from .counts import LogNegativeBinomial, LogPoisson
from .model import LatentGP, LatentLeaveOneOut

__all__ = ["LatentGP", "LatentLeaveOneOut", "LogNegativeBinomial", "LogPoisson"]
