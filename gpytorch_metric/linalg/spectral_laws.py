"""Random frequencies ``w`` for which the mean of ``cos(w . x)`` is a given function of ``|x|``."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .sampling import directions, stratified

# The transform's terms grow with the dimension, and cancel.
LARGEST_TRANSFORM_DIMENSION = 8
# Cosines of higher frequencies than this are noise at any distance, and phases must stay finite.
_HIGHEST = 1e30


def normal_mixture(variances: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    """A normal vector for each variance."""
    return rng.standard_normal((len(variances), dim)) * np.sqrt(variances).clip(max=_HIGHEST)[:, None]


def gamma_variables(shape: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Gamma variables of mean one."""
    return (rng.standard_gamma(shape, count) / shape).clip(_HIGHEST**-2)


def stable_variables(index: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Positive ``s`` for which the mean of ``exp(-t s)`` is ``exp(-t^index)``, by Kanter's formula."""
    if index == 1:
        return np.ones(count)
    angles = np.pi * stratified(count, rng)
    ratios = np.sin((1 - index) * angles) / rng.standard_exponential(count)
    logs = np.log(np.sin(index * angles)) + ((1 - index) * np.log(ratios) - np.log(np.sin(angles))) / index
    return np.exp(logs.clip(max=2 * math.log(_HIGHEST)))


def compact_frequencies(
    profile: Callable[[Tensor], Tensor], count: int, dim: int, rng: np.random.Generator
) -> np.ndarray:
    """Frequencies for a profile that is zero from one on, by a numerical Hankel transform."""
    from scipy.special import jv, roots_legendre

    nodes, weights = roots_legendre(400)
    r, half = (nodes + 1) / 2, dim / 2
    lengths = np.geomspace(1e-2, 1e3, 600)
    terms = weights / 2 * profile(torch.from_numpy(r)).numpy() * r ** (half - 1)
    below = jv(half, np.outer(lengths, r)) @ terms * lengths**half / (2 ** (half - 1) * math.gamma(half))
    below = np.maximum.accumulate(np.append(0, below)).clip(max=1)
    shares = stratified(count, rng)
    # A kink at zero leaves a tail that falls like one over the frequency.
    tail = lengths[-1] * (1 - below[-1]) / (1 - shares)
    drawn = np.where(shares < below[-1], np.interp(shares, below, np.append(0, lengths)), tail)
    return directions(count, dim, rng) * drawn[:, None]
