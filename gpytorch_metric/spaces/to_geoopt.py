"""The place at which older pickles look for these classes."""

from .geoopt_bridge.manifolds import FlatManifold, FlatSimplex, Hyperboloid, Rotations

__all__ = ["FlatManifold", "FlatSimplex", "Hyperboloid", "Rotations"]
