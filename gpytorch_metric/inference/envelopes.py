"""What a covariance tells a neighbour search about how it falls with distance."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..compute.norms import pairwise_l2


class Envelope(NamedTuple):
    """A metric ``d`` on embedded points, and a non-increasing ``bound`` with ``|k| <= bound(d)``."""

    #: Envelopes with equal keys have the same metric.
    key: object
    bound: Callable[[Tensor], Tensor]
    #: One over the distance in which the covariance falls. It weighs this metric against others.
    inverse_lengthscale: Tensor
    #: From prepared points to those that ``distance`` takes, if they differ.
    embed: Callable[[Tensor], Tensor] | None = None
    distance: Callable[[Tensor, Tensor], Tensor] = pairwise_l2
    #: Whether the covariance is a function of the metric, and not just bounded by one.
    ranks: bool = True
    #: The hyperparameters that the metric depends on.
    settings: Sequence[Tensor] = ()


def stretched_envelope(
    profile: Callable[[Tensor], Tensor],
    inverse_lengthscales: Tensor,
    coordinates: Callable[[Tensor], Tensor] | None = None,
    settings: Sequence[Tensor] = (),
) -> Envelope:
    """The envelope of a falling profile of ``coordinates``, each of which has a lengthscale."""
    scales = inverse_lengthscales.flatten()

    def embed(x: Tensor) -> Tensor:
        return (x if coordinates is None else coordinates(x)) * scales

    return Envelope(object(), profile, scales.new_ones(()), embed, settings=(scales, *settings))
