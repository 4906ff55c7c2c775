"""Local GPs: a small design for each query."""

from .marginals import MarginalNormal
from .model import LocalDesigns, LocalGP

__all__ = ["LocalDesigns", "LocalGP", "MarginalNormal"]
