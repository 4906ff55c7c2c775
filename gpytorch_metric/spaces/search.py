"""What a space tells a neighbour search about its distance."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..compute.norms import pairwise_l2

#: Beyond this many coordinates, a k-d tree is slower than a scan.
TREE_WIDTH = 20


class SearchMetric(NamedTuple):
    """A distance that obeys the triangle inequality, and is never longer than the space's own."""

    #: Metrics with equal keys are the same.
    key: object
    #: Between all pairs of embedded points.
    distance: Callable[[Tensor, Tensor], Tensor] = pairwise_l2
    #: From prepared points to those that ``distance`` takes, if they differ.
    embed: Callable[[Tensor], Tensor] | None = None
    #: Whether it puts pairs in the same order as the space's own distance does.
    ranks: bool = True
    #: Whether it is the square root of the space's distance.
    is_root: bool = False
