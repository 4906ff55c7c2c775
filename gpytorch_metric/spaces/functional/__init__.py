"""Spaces whose points are functions or probability distributions."""

from .discrepancies import MMD, CramerVonMises, EnergyDistance
from .functions import Functions
from .gaussians import DiagonalGaussianWasserstein, GaussianWasserstein
from .jensen_shannon import JensenShannon
from .wasserstein import SlicedWasserstein, Wasserstein1D

__all__ = [
    "MMD",
    "CramerVonMises",
    "DiagonalGaussianWasserstein",
    "EnergyDistance",
    "Functions",
    "GaussianWasserstein",
    "JensenShannon",
    "SlicedWasserstein",
    "Wasserstein1D",
]
