"""The place at which older pickles look for these classes."""

from .geoopt_bridge.spaces import (
    ConvertedSpectrum,
    ForeignManifold,
    GeooptSpace,
    LearnedGeooptSpace,
    ManifoldModule,
    PicklableScaled,
)

__all__ = [
    "ConvertedSpectrum",
    "ForeignManifold",
    "GeooptSpace",
    "LearnedGeooptSpace",
    "ManifoldModule",
    "PicklableScaled",
]
