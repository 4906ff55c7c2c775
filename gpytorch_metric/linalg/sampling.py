"""Random frequencies, which are drawn once on the host so that a seed means the same on every device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def host_generator(generator: torch.Generator | None) -> np.random.Generator:
    """A NumPy generator that is seeded from ``generator``, or from torch's global one."""
    device = "cpu" if generator is None else generator.device
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=device)))


def stratified(count: int, rng: np.random.Generator) -> np.ndarray:
    """One uniform number from each of ``count`` equal parts of the unit interval, in random order."""
    return (rng.permutation(count) + rng.random(count)) / count


def choose(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices ``(..., count)`` along the last axis, with probabilities in proportion to the weights."""
    totals = np.exp(log_weights - log_weights.max(-1, keepdims=True)).cumsum(-1)
    found = [
        row.searchsorted(stratified(count, rng) * row[-1]) for row in totals.reshape(-1, totals.shape[-1])
    ]
    return np.reshape(found, (*totals.shape[:-1], count))


def from_density(
    log_density: Callable[[np.ndarray], np.ndarray], edges: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Numbers ``(..., count)`` from a density that hardly varies between neighbouring ``edges``."""
    widths = np.diff(edges)
    bins = choose(log_density(edges[:-1] + widths / 2) + np.log(widths), count, rng)
    return edges[bins] + widths[bins] * rng.random(bins.shape)


def directions(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform unit vectors, ``(count, dim)``."""
    vectors = rng.standard_normal((count, dim))
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def wave_count(features: int) -> int:
    """How many waves, each a cosine and a sine, make about that many features."""
    if features < 1:
        raise ValueError(f"The number of features must be at least 1, not {features}.")
    return (features + 1) // 2


def waves(phases: Tensor, like: Tensor, amplitudes: Tensor | None = None) -> Tensor:
    """Features whose inner product is the mean over waves of ``a(x) a(y) cos(phase(x) - phase(y))``."""
    scale = phases.shape[-1] ** -0.5 if amplitudes is None else amplitudes * phases.shape[-1] ** -0.5
    return torch.cat((phases.cos() * scale, phases.sin() * scale), -1).to(like.dtype)


def plane_waves(frequencies: Tensor, x: Tensor) -> Tensor:
    """Fourier features ``(..., N, 2 W)`` for frequencies ``(..., D, W)`` in float64."""
    return waves(x.double() @ frequencies, x)
