"""Gaussian-process models for any pointwise GPyTorch kernel."""

from ..predictions.marginals import MarginalNormal
from ..predictions.mixture import NormalMixture
from ..predictions.on_manifold import ManifoldNormal
from ..predictions.response import Response
from .amounts import LogGamma, LogTweedie
from .counts import LogNegativeBinomial, LogPoisson
from .exact import ExactGP
from .frozen import FrozenGP
from .latent import LatentGP, LatentLeaveOneOut
from .leave_one_out import LeaveOneOut
from .likelihoods import KnownNoise, VaryingNoise
from .local import LocalDesigns, LocalGP
from .manifold_valued import ManifoldValuedGP
from .means import Trend
from .metric_gp import MetricGP
from .paths import SamplePaths
from .recursive import RecursiveGP
from .two_columns import Binomial, Censored
from .vecchia import VecchiaGP
from .watch import Watch

__all__ = [
    "Binomial",
    "Censored",
    "ExactGP",
    "FrozenGP",
    "KnownNoise",
    "LatentGP",
    "LatentLeaveOneOut",
    "LeaveOneOut",
    "LocalDesigns",
    "LocalGP",
    "LogGamma",
    "LogNegativeBinomial",
    "LogPoisson",
    "LogTweedie",
    "ManifoldNormal",
    "ManifoldValuedGP",
    "MarginalNormal",
    "MetricGP",
    "NormalMixture",
    "RecursiveGP",
    "Response",
    "SamplePaths",
    "Trend",
    "VaryingNoise",
    "VecchiaGP",
    "Watch",
]
