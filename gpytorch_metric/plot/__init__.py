"""Pictures of posteriors, diagnostics and tracks. Each function takes ``ax=`` and returns the axes."""

from . import tracks
from .curves import calibration, convergence, smallest_eigenvalue
from .discrete import graph, mesh
from .fields import field
from .manifolds import circle, globe, sphere_map, torus
from .tracks import *  # noqa: F403
from .variograms import variogram
from .winds import wind

__all__ = [
    "calibration",
    "circle",
    "convergence",
    "field",
    "globe",
    "graph",
    "mesh",
    "smallest_eigenvalue",
    "sphere_map",
    "torus",
    "variogram",
    "wind",
]
__all__ += tracks.__all__
