"""Hyperbolic space, with the Laplacian shifted so that its spectrum starts at zero."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...special.sampling import directions, from_density, tail_shares, wave_count, waves
from ..pairing import ALL_PAIRS, PairedSpace, Pairing
from ..search import SearchMetric
from .base import Features, MaternWeights, on_device
from .radial import HomogeneousSpace, RadialSpectrum

LARGEST_DIMENSION = 16
# The trapezoid rule for even dimensions: its step in log v, and its last v.
_ABEL_STEP, _ABEL_END = 0.18, 120.0


def _derivatives(count: int, r: np.ndarray) -> list[np.ndarray]:
    """The sizes of the first derivatives of ``r^2`` in ``z = cosh r``. Their signs alternate."""
    from scipy.special import beta, hyp2f1

    z = np.cosh(r)
    found = [2 * np.divide(r, np.sinh(r), out=np.ones_like(r), where=r > 0)]
    near, far_z = z < 2, z.clip(2)
    for order in range(2, count + 1):
        before = 2 if order == 2 else (order - 2) ** 2 * found[-2]
        # This recurrence cancels near z = 1.
        values = ((2 * order - 3) * far_z * found[-1] - before) / (far_z**2 - 1)
        at_origin = math.factorial(order - 1) * 2.0 ** (1 - order) * beta(order, 0.5)
        values[near] = at_origin * hyp2f1(order, order, order + 0.5, (1 - z[near]) / 2)
        found.append(values)
    return found


def _odd_coefficients(order: int, r: np.ndarray) -> list[np.ndarray]:
    """``c_k`` in ``(-d / d cosh r)^order exp(-a r^2) = exp(-a r^2) sum c_k a^k``, for ``k`` from one on."""
    derivatives = _derivatives(order, r)
    # These are the partial Bell polynomials of the derivatives, in which no term cancels.
    bell = derivatives
    found = [bell[-1]]
    for k in range(2, order + 1):
        bell = [
            sum(
                math.comb(m - 1, j - 1) * derivatives[j - 1] * bell[m - j - (k - 1)]
                for j in range(1, m - k + 2)
            )  # type: ignore[misc]
            for m in range(k, order + 1)
        ]
        found.append(bell[-1])
    return found


@dataclass(frozen=True)
class Saddle(HomogeneousSpace):
    """Hyperbolic space of curvature -1, by its distance."""

    dimension: int

    reach = 64.0
    settled = 1e11
    time_step = 0.16

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order, rates = self.dimension // 2, 1 / (4 * times[:, None])
        if self.dimension % 2:
            terms = _odd_coefficients(order, distances)
        else:
            terms = self._abel_integrals(rates, distances)
        # Dividing by the largest power of the rate keeps the sum in range.
        largest = np.where(rates > 1, order, 1)
        values = sum(term * rates ** (power - largest) for power, term in enumerate(terms, 1))
        assert isinstance(values, np.ndarray)
        log_diagonal = np.log(values[:, :1]) + (largest - (self.dimension - 1) / 2) * np.log(rates)
        return log_diagonal[:, 0], values / values[:, :1] * np.exp(-rates * distances**2)

    def _abel_integrals(self, rates: np.ndarray, d: np.ndarray) -> list[np.ndarray]:
        """The next dimension's terms, times ``sinh r / sqrt(cosh r - cosh d)``, over ``r^2 = d^2 + v^2``."""
        v = np.exp(np.arange(math.log(_ABEL_END), -math.log(rates.max()) / 2 - 22, -_ABEL_STEP))[:, None]
        r = np.hypot(d, v)
        measure = v**2 * np.sinh(r) / r / np.sqrt(np.sinh((r + d) / 2) * np.sinh(v**2 / (2 * (r + d))))
        decay = np.exp((-rates * v.T**2).clip(-200))
        return [decay @ (term * measure) for term in _odd_coefficients(self.dimension // 2, r)]


def _horospherical_waves(frequencies: Tensor, amplitudes: Tensor, ends: Tensor, x: Tensor) -> Tensor:
    """``(t - x . end)^(i frequency - (n - 1) / 2)``, for ends on the sphere at infinity."""
    dimension = len(ends)
    spatial = x[..., -dimension:].double()
    heights = ((1 + spatial.square().sum(-1, keepdim=True)).sqrt() - spatial @ ends).log()
    return waves(frequencies * heights, x, amplitudes * torch.exp(heights * ((1 - dimension) / 2)))


@dataclass(frozen=True)
class HyperbolicSpectrum(RadialSpectrum):
    """A prepared point is the space's own, which ends in its spatial coordinates."""

    space: PairedSpace
    geometry: Saddle
    radius: float

    def __post_init__(self) -> None:
        if not 2 <= self.geometry.dimension <= LARGEST_DIMENSION:
            raise NotImplementedError(f"its heat kernel is known here in 2 to {LARGEST_DIMENSION} dimensions")

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        distances = self.space.measure(x, y, pairing)
        return distances if self.radius == 1 else distances / self.radius

    def search_metric(self) -> SearchMetric:
        return SearchMetric(self, partial(self.measure, pairing=ALL_PAIRS))

    def squared(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return pairing.squared(self.space, x, y) / self.radius**2

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        n, count, weights = self.geometry.dimension, wave_count(count), weights.in_units_of(self.radius)

        def log_density(frequency: np.ndarray) -> np.ndarray:
            plancherel = sum(np.log(frequency**2 + shift**2) for shift in np.arange((n - 3) / 2, -0.25, -1))
            if n % 2 == 0:
                plancherel = plancherel + np.log(frequency * np.tanh(np.pi * frequency))
            return plancherel + weights.host_log(frequency**2, n)

        shortest, longest = torch.stack(weights.lengthscale.aminmax()).tolist()
        edges = np.exp(np.arange(math.log(1e-5 / longest), math.log(1e9 / min(shortest, 1)), 0.002))
        tails, amplitudes = tail_shares(count, rng)
        frequencies = from_density(log_density, edges, tails, rng)[..., None, :]
        parts = frequencies, amplitudes, directions(count, n, rng).T
        return partial(_horospherical_waves, *(on_device(part, weights.lengthscale) for part in parts))
