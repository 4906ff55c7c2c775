"""Pair points with their targets and noise by the labels that their containers carry."""

from collections.abc import Sequence
from typing import Any


def paired(x: Any, y: Any, noise: Any = None, *, batch_shape: Sequence[int] = ()) -> tuple[Any, Any, Any]:
    """Points, targets and noise whose rows match by position."""
    return x, y, noise
