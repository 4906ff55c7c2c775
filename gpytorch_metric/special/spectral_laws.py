"""Lengths of random frequencies ``w`` for which the mean of ``cos(w . x)`` is a given function of ``|x|``.

Each law is a function of ``tails``: uniform numbers, of which the small ones give the high frequencies.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .sampling import normal_lengths, split_tails, stratified

# The transform's terms grow with the dimension, and cancel.
LARGEST_TRANSFORM_DIMENSION = 8
# Cosines of higher frequencies than this are noise at any distance, and phases must stay finite.
_HIGHEST = 1e30
# From this smoothness on, the Matern is the Gaussian to within one part in a million.
_GAUSSIAN_NU = 1e6


def matern_lengths(nu: float, tails: np.ndarray, dim: int) -> np.ndarray:
    """Lengths for Student's distribution with ``2 nu`` degrees of freedom."""
    from scipy.special import fdtri

    if nu >= _GAUSSIAN_NU:
        return normal_lengths(tails, dim)
    return np.sqrt(dim / fdtri(2 * nu, dim, tails).clip(_HIGHEST**-2))


def rational_lengths(alpha: float, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Lengths for the rational quadratic: normal, with a gamma variance of mean one."""
    from scipy.special import gammainccinv

    wide, long = split_tails(tails, rng)
    return np.sqrt(gammainccinv(alpha, wide) / alpha) * normal_lengths(long, dim)


def stable_lengths(power: float, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Lengths for ``exp(-r^power)``: normal, with a positive stable variance from Kanter's formula."""
    index, angles = power / 2, np.pi * (1 - tails)
    if index == 1:
        return math.sqrt(2) * normal_lengths(tails, dim)
    ratios = np.sin((1 - index) * angles) / rng.standard_exponential(len(tails))
    logs = np.log(np.sin(index * angles)) + ((1 - index) * np.log(ratios) - np.log(np.sin(angles))) / index
    deviations = math.sqrt(2) * np.exp((logs / 2).clip(max=math.log(_HIGHEST)))
    return deviations * normal_lengths(stratified(len(tails), rng), dim)


def compact_lengths(profile: Callable[[Tensor], Tensor], tails: np.ndarray, dim: int) -> np.ndarray:
    """Lengths for a profile that is zero from one on, by a numerical Hankel transform."""
    from scipy.special import jv, roots_legendre

    nodes, weights = roots_legendre(400)
    r, half = (nodes + 1) / 2, dim / 2
    lengths = np.geomspace(1e-2, 1e3, 600)
    terms = weights / 2 * profile(torch.from_numpy(r)).numpy() * r ** (half - 1)
    below = jv(half, np.outer(lengths, r)) @ terms * lengths**half / (2 ** (half - 1) * math.gamma(half))
    below = np.maximum.accumulate(np.append(0, below)).clip(max=1)
    # A kink at zero leaves a tail that falls like one over the frequency.
    beyond = lengths[-1] * (1 - below[-1]) / tails
    return np.where(1 - tails < below[-1], np.interp(1 - tails, below, np.append(0, lengths)), beyond)
