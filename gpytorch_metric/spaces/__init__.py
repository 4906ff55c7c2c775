"""Sets with a metric."""

from . import custom, discrete, functional
from .base import Space
from .circle import Circle
from .custom import *  # noqa: F403
from .discrete import *  # noqa: F403
from .euclidean import Euclidean
from .frames import Grassmann, Stiefel
from .functional import *  # noqa: F403
from .geoopt_bridge import as_space
from .hyperbolic import Hyperbolic
from .poses import SpecialEuclidean
from .projective import ProjectiveSpace
from .rotations import SpecialOrthogonal
from .simplex import Simplex
from .spd import SPD, BuresWassersteinSPD, LogCholeskySPD, LogEuclideanSPD
from .sphere import Sphere
from .torus import Torus
from .unitary import SpecialUnitary

__all__ = [
    "SPD",
    "BuresWassersteinSPD",
    "Circle",
    "Euclidean",
    "Grassmann",
    "Hyperbolic",
    "LogCholeskySPD",
    "LogEuclideanSPD",
    "ProjectiveSpace",
    "Simplex",
    "Space",
    "SpecialEuclidean",
    "SpecialOrthogonal",
    "SpecialUnitary",
    "Sphere",
    "Stiefel",
    "Torus",
    "as_space",
]
__all__ += custom.__all__
__all__ += discrete.__all__
__all__ += functional.__all__
