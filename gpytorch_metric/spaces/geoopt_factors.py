"""The place at which older pickles look for these classes."""

from .geoopt_bridge.factors import (
    AffineInvariantFactor,
    CurvatureError,
    EuclideanFactor,
    Factor,
    LogEuclideanFactor,
    LorentzFactor,
    SphereFactor,
    StereographicFactor,
    StiefelFactor,
)

__all__ = [
    "AffineInvariantFactor",
    "CurvatureError",
    "EuclideanFactor",
    "Factor",
    "LogEuclideanFactor",
    "LorentzFactor",
    "SphereFactor",
    "StereographicFactor",
    "StiefelFactor",
]
