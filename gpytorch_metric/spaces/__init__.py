"""Sets with a metric."""

from .base import Space, as_space
from .circle import Circle
from .euclidean import Euclidean
from .sphere import Sphere

__all__ = ["Circle", "Euclidean", "Space", "Sphere", "as_space"]
