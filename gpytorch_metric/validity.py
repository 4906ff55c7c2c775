"""What a metric guarantees about kernels built on it."""

from enum import IntEnum
from typing import NamedTuple


class Validity(IntEnum):
    """The class of a metric ``d``, ordered so that a higher class admits every profile of a lower one.

    By Schoenberg's theorem ``exp(-s * D)`` is positive definite for every ``s > 0`` exactly when ``D`` is
    conditionally negative definite.
    """

    #: Nothing is known.
    UNKNOWN = 0
    #: ``d`` is known not to be of negative type.
    NEITHER = 1
    #: ``d`` is conditionally negative definite.
    NEGATIVE_TYPE = 2
    #: ``d**2`` is conditionally negative definite: ``d`` is a distance in a Hilbert space.
    HILBERTIAN = 3


class CompactSupport(NamedTuple):
    """A space's promise that profiles valid on ``R^dimension`` are valid on it, up to a support radius."""

    #: The dimension of the Euclidean space whose profiles carry over.
    dimension: int
    #: The largest radius of their support.
    largest: float


class InvalidKernelError(ValueError):
    """No theorem makes this pair of space and profile positive definite at every lengthscale."""
