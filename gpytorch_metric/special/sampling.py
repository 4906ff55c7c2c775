"""Random frequencies, which are drawn once on the host so that a seed means the same on every device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..compute.random import drawn_seed

# Down to this share of the prior's variance, each decade of the spectrum's tail gets as many waves.
_DEEPEST_TAIL = 1e-7


def host_generator(generator: torch.Generator | None) -> np.random.Generator:
    """A NumPy generator that is seeded from ``generator``, or from torch's global one."""
    return np.random.default_rng(drawn_seed(generator))


def stratified(count: int, rng: np.random.Generator) -> np.ndarray:
    """One uniform number from each of ``count`` equal parts of the unit interval, in random order."""
    return (rng.permutation(count) + rng.random(count)) / count


def tail_shares(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rising numbers that crowd at zero, and amplitudes whose squares weight them to be uniform up to one.

    Each is the share of the spectrum beyond one wave. Data pin the low frequencies down, so the posterior's
    variance lies in a tail that plain draws would reach seldom or never.
    """
    even, span = -(-count // 2), math.log1p(1 / _DEEPEST_TAIL)
    tails = np.append(stratified(even, rng), _DEEPEST_TAIL * np.expm1(span * stratified(count - even, rng)))
    tails.sort()
    return tails, np.sqrt(count / (even + (count - even) / (span * (tails + _DEEPEST_TAIL))))


def choose(log_weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The indices ``(..., count)`` along the last axis at which the weights have added up to each share."""
    totals = np.exp(log_weights - log_weights.max(-1, keepdims=True)).cumsum(-1)
    found = [row.searchsorted(shares * row[-1]) for row in totals.reshape(-1, totals.shape[-1])]
    return np.reshape(found, (*totals.shape[:-1], len(shares)))


def from_density(
    log_density: Callable[[np.ndarray], np.ndarray],
    edges: np.ndarray,
    tails: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Numbers ``(..., count)`` with these tails, for a density that hardly varies between two ``edges``."""
    starts, widths = edges[-2::-1], np.diff(edges)[::-1]
    bins = choose(log_density(starts + widths / 2) + np.log(widths), tails)
    return starts[bins] + widths[bins] * rng.random(bins.shape)


def normal_lengths(tails: np.ndarray, dim: int) -> np.ndarray:
    """The lengths that a standard normal vector exceeds with these probabilities."""
    from scipy.special import chdtri

    return np.sqrt(chdtri(dim, tails))


def split_tails(tails: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two independent uniform numbers for each, whose product is small where it is."""
    from scipy.special import gammainccinv

    exponents, shares = gammainccinv(2, tails), stratified(len(tails), rng)
    return np.exp(-exponents * shares), np.exp(-exponents * (1 - shares))


def kronecker_sequence(count: int, start: np.ndarray) -> np.ndarray:
    """Points ``(count, dim)`` of the unit cube from ``start`` on, of which any run covers it evenly."""
    # The golden ratio of this many dimensions.
    dim, ratio = len(start), 1.0
    for _ in range(40):
        ratio = (1 + ratio) ** (1 / (dim + 1))
    return (start + np.outer(np.arange(count), ratio ** -np.arange(1, dim + 1))) % 1


def _evenly(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Such points ``(dim, count)`` from a random start, which makes each uniform."""
    return kronecker_sequence(count, rng.random(dim)).T


def _on_the_sphere(turns: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The map from the unit square that keeps shares of area."""
    rings, angles = 2 * np.sqrt(heights * (1 - heights)), 2 * np.pi * turns
    return np.stack((rings * np.cos(angles), rings * np.sin(angles), 2 * heights - 1), -1)


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def directions(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform unit vectors, ``(count, dim)``. In two and three dimensions, neighbours avoid each other."""
    if dim == 2:
        return _on_the_sphere(_evenly(count, 1, rng)[0], np.full(count, 0.5))[:, :2]
    if dim == 3:
        return _on_the_sphere(*_evenly(count, 2, rng))
    return _normalised(rng.standard_normal((count, dim)))


def planes(count: int, dim: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two orthonormal vectors ``(count, dim)`` for each of some uniform planes through the origin.

    In three and four dimensions, neighbours in the list avoid each other.
    """
    first, second = rng.standard_normal((2, count, dim))
    if dim == 3:
        normals = directions(count, dim, rng)
        first, second = np.cross(normals, first), np.cross(normals, second)
    if dim == 4:
        # Such a plane holds the quaternions that turn one axis into another.
        u, v = (_on_the_sphere(*square) for square in np.split(_evenly(count, 4, rng), 2))
        first = np.column_stack((1 + (u * v).sum(1), np.cross(v, u)))
        second = np.pad(u + v, ((0, 0), (1, 0)))
    first = _normalised(first)
    return first, _normalised(second - first * (first * second).sum(1, keepdims=True))


def wave_count(features: int) -> int:
    """How many waves, each a cosine and a sine, make about that many features."""
    if features < 1:
        raise ValueError(f"The number of features must be at least 1, not {features}.")
    return (features + 1) // 2


def waves(phases: Tensor, like: Tensor, amplitudes: Tensor) -> Tensor:
    """Features whose inner product is the mean over waves of ``a(x) a(y) cos(phase(x) - phase(y))``."""
    scale = amplitudes * phases.shape[-1] ** -0.5
    return torch.cat((phases.cos() * scale, phases.sin() * scale), -1).to(like.dtype)


def plane_waves(frequencies: Tensor, amplitudes: Tensor, x: Tensor) -> Tensor:
    """Fourier features ``(..., N, 2 W)`` of the first ``D`` columns, for frequencies ``(..., D, W)``."""
    return waves(x[..., : frequencies.shape[-2]].double() @ frequencies, x, amplitudes)
