"""GPs whose targets are not Gaussian."""

from .model import LatentGP, LatentLeaveOneOut

__all__ = ["LatentGP", "LatentLeaveOneOut"]
