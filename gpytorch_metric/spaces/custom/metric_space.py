"""A space from a function, from a matrix or from a list of objects."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...compute.batches import broadcast
from ...inputs import as_matching_floats, require_rows
from ...validity import Validity
from ..arguments import require_count
from ..base import Space
from .matrix import DistanceMatrix
from .objects import ObjectSpace
from .square_root import hilbertian_form


def _check_arguments(distance: Any, validity: Any) -> None:
    if not callable(distance):
        raise TypeError(
            f"Expected a function of two points, but got a {type(distance).__name__}. For precomputed "
            "distances, use MetricSpace.from_matrix."
        )
    if not isinstance(validity, Validity):
        raise TypeError(
            f"validity must be one such as gpytorch_metric.Validity.NEGATIVE_TYPE, not {validity!r}."
        )


class MetricSpace(Space, nn.Module):
    """Rows of numbers, with the distance that a function gives.

    >>> city = gm.MetricSpace(lambda x, y: (x - y).abs().sum(-1), gm.Validity.NEGATIVE_TYPE)
    >>> gm.MetricKernel(city, gm.Exponential())(torch.rand(5, 2)).shape
    torch.Size([5, 5])

    :param distance: A torch function that broadcasts, ``(..., D), (..., D) -> (...)``. The parameters of a
        ``torch.nn.Module`` become the kernel's, and are trained with it.
    :param validity: The class of the metric, if a theorem gives it. ``chordal`` is the square root of a
        metric of negative type.
    :param width: The number ``D`` of coordinates, to have it checked.
    :raises TypeError: If ``distance`` cannot be called, or ``validity`` is not a
        :class:`~gpytorch_metric.Validity`.
    """

    def __init__(
        self,
        distance: Callable[[Tensor, Tensor], Tensor],
        validity: Validity = Validity.UNKNOWN,
        *,
        width: int | None = None,
    ) -> None:
        super().__init__()
        _check_arguments(distance, validity)
        self.function, self.validity, self._width = distance, validity, width
        if width is not None:
            require_count(self, "width")

    @staticmethod
    def from_matrix(distances: Any) -> DistanceMatrix:
        """The space whose points are the row numbers of a symmetric matrix, classified exactly.

        Groups of points may be infinitely far from each other; kernels are zero between them.

        :param distances: The matrix ``(N, N)``, with zeros on its diagonal.
        :return: The space.
        :raises ValueError: For a matrix that is not symmetric, or has a negative entry.
        """
        return DistanceMatrix(distances)

    @staticmethod
    def from_objects(
        objects: Iterable[Any], distance: Callable[[Any, Any], float], validity: Validity | None = None
    ) -> ObjectSpace:
        """The space whose points are positions in ``objects``; its ``indices`` method looks them up.

        :param objects: A sequence of anything that ``distance`` takes.
        :param distance: A symmetric function of two objects that returns a number.
        :param validity: By default all pairs are computed and classified exactly. With a declared class only
            the pairs in use are, and ``indices`` takes new objects too.
        :return: The space, whose ``indices(objects)`` gives the points of a list of objects.
        :raises TypeError: If ``distance`` cannot be called.
        """
        _check_arguments(distance, Validity.UNKNOWN if validity is None else validity)
        return ObjectSpace(objects, distance, validity)

    @property
    def width(self) -> int | None:
        return self._width

    @property
    def chordal(self) -> Space:
        return hilbertian_form(self)

    def _call(self, x: Tensor, y: Tensor) -> Any:
        """The function, with a module's tensors in the float type of the points."""
        if isinstance(self.function, nn.Module):
            tensors = (*self.function.named_parameters(), *self.function.named_buffers())
            cast = {
                name: t.to(x.dtype) for name, t in tensors if t.is_floating_point() and t.dtype != x.dtype
            }
            if cast:
                return torch.func.functional_call(self.function, cast, (x, y))
        return self.function(x, y)

    def distance(self, x: Any, y: Any) -> Tensor:
        x, y = as_matching_floats(x=x, y=y)
        distances, shape = self._call(x, y), broadcast(x.shape[:-1], y.shape[:-1])
        if not isinstance(distances, Tensor) or distances.shape != shape:
            found = f"shape {tuple(distances.shape)}" if isinstance(distances, Tensor) else type(distances)
            raise ValueError(
                f"For points of shapes {tuple(x.shape)} and {tuple(y.shape)}, the distance must return a "
                f"tensor of shape {tuple(shape)}, not {found}. Reduce only the last dimension, as in "
                "(x - y).abs().sum(-1). For a function of one pair, use MetricSpace.from_objects."
            )
        return distances.to(x.dtype)

    def pairwise(self, x: Any, y: Any) -> Tensor:
        return super().pairwise(*as_matching_floats(x=x, y=y))

    def prepare(self, x: Tensor) -> Tensor:
        x = super().prepare(x)
        with torch.no_grad():
            diagonal = self.distance(x, x)
            # Check the metric on one pair for each point here, so that the tiles need no checks.
            others = self.distance(x, x.roll(1, -2)) if x.dim() > 1 else diagonal
        require_rows(
            ~diagonal.isnan() & (others >= 0),
            "the points",
            lambda row: (
                f"is at distance {diagonal[row].item():g} from itself and {others[row].item():g} from the "
                "row before. A distance is never negative or NaN: correct the function, or drop the point."
            ),
        )
        return x

    def __repr__(self) -> str:
        return f"MetricSpace({getattr(self.function, '__name__', type(self.function).__name__)})"
