"""The square root of a metric of negative type, which is Hilbertian."""

from typing import Any

from torch import Tensor, nn

from ...compute.norms import masked_power
from ...validity import InvalidKernelError, Validity
from ..base import Space
from ..geoopt_bridge import as_space


class SquareRoot(Space, nn.Module):
    """The points of ``space``, with the square root of its distance. Every Matern and the Gaussian are valid.

    The kernels are rough: the Gaussian of the root is the exponential of the distance.

    :param space: A space whose distance is of negative type.
    :raises InvalidKernelError: If it is not known to be.
    """

    validity = Validity.HILBERTIAN

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.space = as_space(space)
        if self.space.validity < Validity.NEGATIVE_TYPE:
            raise InvalidKernelError(
                f"A square root is Hilbertian only if the metric is of negative type, and the validity of "
                f"{self.space!r} is {self.space.validity.name}. Declare it if a theorem says so, or use the "
                "space's chordal form."
            )

    @property
    def is_proven(self) -> bool:
        return self.space.is_proven

    @property
    def width(self) -> int | None:
        return self.space.width

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return masked_power(self.space.distance(x, y), 0.5)

    def pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return masked_power(self.space.pairwise(x, y), 0.5)

    def check_points(self, x: Tensor) -> None:
        self.space.check_points(x)

    def random(self, n: int, **options: Any) -> Tensor:
        return self.space.random(n, **options)

    def prepare(self, x: Tensor) -> Tensor:
        return self.space.prepare(x)

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return masked_power(self.space.prepared_distance(x, y), 0.5)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return masked_power(self.space.prepared_pairwise(x, y), 0.5)

    def __repr__(self) -> str:
        return f"SquareRoot({self.space!r})"


def hilbertian_form(space: Space) -> Space:
    """The chordal form of a space of which only the class is known."""
    if space.validity < Validity.NEGATIVE_TYPE:
        raise NotImplementedError(
            f"{space!r} has no chordal form, because its validity is {space.validity.name}. Use MetricKernel."
        )
    return space if space.validity == Validity.HILBERTIAN else SquareRoot(space)
