"""The one place where users' containers become tensors."""

from .containers import as_floats, as_matching_floats, as_tensor, require_finite, require_rows, require_whole
from .pairs import paired

__all__ = [
    "as_floats",
    "as_matching_floats",
    "as_tensor",
    "paired",
    "require_finite",
    "require_rows",
    "require_whole",
]
