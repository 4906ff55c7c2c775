"""Sets with a metric."""

from . import custom, discrete, functional
from .base import Space, as_space
from .circle import Circle
from .custom import *  # noqa: F403
from .discrete import *  # noqa: F403
from .euclidean import Euclidean
from .functional import *  # noqa: F403
from .hyperbolic import Hyperbolic
from .projective import ProjectiveSpace
from .rotations import SpecialOrthogonal
from .sphere import Sphere
from .torus import Torus

__all__ = [
    "Circle",
    "Euclidean",
    "Hyperbolic",
    "ProjectiveSpace",
    "Space",
    "SpecialOrthogonal",
    "Sphere",
    "Torus",
    "as_space",
]
__all__ += custom.__all__
__all__ += discrete.__all__
__all__ += functional.__all__
