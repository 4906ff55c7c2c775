"""The one place where users' containers become tensors."""

from .checks import require_choice, require_finite, require_level, require_rows, require_whole
from .containers import as_floats, as_matching_floats, as_tensor, device_of
from .functionals import Average, Gradient
from .labels import keeps_labels
from .pairs import paired

__all__ = [
    "Average",
    "Gradient",
    "as_floats",
    "as_matching_floats",
    "as_tensor",
    "device_of",
    "keeps_labels",
    "paired",
    "require_choice",
    "require_finite",
    "require_level",
    "require_rows",
    "require_whole",
]
