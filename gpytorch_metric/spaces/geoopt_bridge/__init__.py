"""Between our spaces and geoopt's manifolds. Importing geoopt is slow, so that waits for the first use."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..base import Space, geoopt_manifold
from ..discrete.graph import Graph
from ..discrete.networks import is_network


def as_space(manifold: Any, shape: int | Sequence[int] | None = None) -> Space:
    """The space that a kernel's first argument stands for.

    :param manifold: A space, a geoopt manifold, or any other object with a broadcasting ``dist(x, y)``.
    :param shape: The shape of one point, for a manifold that does not know it.
    :return: A space with the same points and distances; a space is returned as it is.
    :raises TypeError: If ``manifold`` has no distance.
    """
    if isinstance(manifold, Space):
        return manifold
    if is_network(manifold):
        return Graph(manifold)
    if isinstance(manifold, (type, Tensor)) or not callable(getattr(manifold, "dist", None)):
        raise TypeError(
            f"Expected a space such as gpytorch_metric.Sphere(2), or a geoopt manifold, but got {manifold!r}."
        )
    from .spaces import from_geoopt

    return from_geoopt(manifold, shape)


@geoopt_manifold.register
def _flat_manifold(space: Space) -> Any:
    from .manifolds import to_geoopt

    return to_geoopt(space)
