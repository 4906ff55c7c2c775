"""Spheres and their quotients: the circle, projective spaces and the rotations of three dimensions."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...special.jets import Jet, Tangents, squared_chord_jet
from ...special.sampling import from_density, planes, tail_shares, wave_count, waves
from ..pairing import ALL_PAIRS, Pairing
from ..search import TREE_WIDTH, SearchMetric
from ..symmetric import line_coordinates
from .base import Features, MaternWeights, on_device
from .radial import HomogeneousSpace, RadialSpectrum

LARGEST_DIMENSION = 50
# Before this time the series is long, and the short-time expansion is good to about 1e-11.
_SHORT_TIME = 4e-5
# Degrees are drawn one by one up to here, and from bins of one part in this many beyond.
_SINGLE_DEGREES = 500


def _log_multiplicity(degrees: np.ndarray, dimension: int) -> np.ndarray:
    """The logarithm of the number of harmonics of each degree on the sphere."""
    if dimension == 1:
        return np.log(2) * (degrees > 0)
    binomial = sum(np.log1p(degrees / index) for index in range(1, dimension - 1))
    return np.log1p(2 * degrees / (dimension - 1)) + binomial


def _zonal_harmonics(count: int, dimension: int, versines: np.ndarray) -> np.ndarray:
    """Gegenbauer polynomials that are one at zero, from ``1 - cos(angle)`` to keep small angles."""
    values, step = np.ones((count, len(versines))), -versines
    for degree in range(1, count):
        values[degree] = values[degree - 1] + step
        step = (degree * step - (2 * degree + dimension - 1) * versines * values[degree]) / (
            degree + dimension - 1
        )
    return values


@dataclass(frozen=True)
class Round(HomogeneousSpace):
    """The unit sphere by its chord; or, with antipodes identified, by the sine of the angle."""

    dimension: int
    antipodal: bool

    settled = 30.0

    @property
    def reach(self) -> float:  # type: ignore[override]
        return 1.0 if self.antipodal else 2.0

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        angles = np.arcsin(distances / self.reach) * self.reach
        short = times < _SHORT_TIME
        late, late_shapes = self._series(times[~short], angles)
        early, early_shapes = self._expansion(np.append(times[short], times[~short][0]), angles)
        # The expansion's next term, which matters in high dimensions, is fitted to where the series starts.
        early = early[:-1] + (late[0] - early[-1]) * (times[short] / times[~short][0]) ** 2
        return np.concatenate((early, late)), np.concatenate((early_shapes[:-1], late_shapes))

    def _series(self, times: np.ndarray, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy.special import logsumexp

        n, stride = self.dimension, 2 if self.antipodal else 1
        count = math.ceil((math.sqrt(n / 2) + 5.5) / math.sqrt(times[0]))
        degrees = np.arange(0.0, count, stride)
        terms = _log_multiplicity(degrees, n) - times[:, None] * degrees * (degrees + n - 1)
        totals = logsumexp(terms, 1)
        shares = np.exp((terms - totals[:, None]).clip(-80))
        shapes = shares @ _zonal_harmonics(count, n, 2 * np.sin(angles / 2) ** 2)[::stride]
        flat_limit = math.lgamma(n / 2) - math.lgamma(n) - math.log(stride)
        return totals + n / 2 * np.log(times) - flat_limit, shapes

    def _expansion(self, times: np.ndarray, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        half = (self.dimension - 1) / 2
        # Beyond the clip, the Gaussian is zero.
        near, times = angles.clip(1e-3, 1), times[:, None]
        bend = np.where(angles > 1e-3, (1 - near / np.tan(near)) / near**2 - 1 / 3, angles**2 / 45)
        spreading = -half * np.log(np.sinc(angles.clip(0, 1) / np.pi))
        shapes = np.exp(spreading - angles**2 / (4 * times) - times * half * (half - 1) * bend)
        return times[:, 0] * half * (2 * half + 1) / 3, shapes


def _beams(degrees: Tensor, log_norms: Tensor, first: Tensor, second: Tensor, x: Tensor) -> Tensor:
    """The harmonics ``(x . (first + i second))^degree``, which take no recurrence however high the degree."""
    real, imaginary = x.double() @ first, x.double() @ second
    amplitudes = torch.exp(degrees * torch.hypot(real, imaginary).clamp_max(1).log() + log_norms)
    return waves(degrees * torch.atan2(imaginary, real), x, amplitudes)


@dataclass(frozen=True)
class RoundSpectrum(RadialSpectrum):
    """The spectrum of a space whose prepared points are unit vectors."""

    space: Any
    geometry: Round
    radius: float = 1.0

    def __post_init__(self) -> None:
        if self.geometry.dimension > LARGEST_DIMENSION:
            raise NotImplementedError(f"its heat kernel is accurate only up to dimension {LARGEST_DIMENSION}")

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        chord = pairing.l2(x, y)
        return chord * pairing.l2(x, -y) / 2 if self.geometry.antipodal else chord

    def search_metric(self) -> SearchMetric:
        if not self.geometry.antipodal:
            return SearchMetric(self)
        if math.comb(self.geometry.dimension + 2, 2) <= TREE_WIDTH:
            return SearchMetric(self, embed=line_coordinates)
        return SearchMetric(self, partial(self.measure, pairing=ALL_PAIRS))

    def squared(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        square = pairing.squared_l2(x, y)
        return square * pairing.squared_l2(x, -y) / 4 if self.geometry.antipodal else square

    def squared_jet(self, x: Tangents, y: Tangents) -> Jet:
        square = squared_chord_jet(x, y)
        if not self.geometry.antipodal:
            return square
        return square * squared_chord_jet(x, Tangents(-y.points, -y.velocities)) * 0.25

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        from scipy.special import betaln

        n, stride, count = self.geometry.dimension, 2 if self.geometry.antipodal else 1, wave_count(count)
        weights = weights.in_units_of(self.radius)

        def log_density(index: np.ndarray) -> np.ndarray:
            degrees = stride * (index - 0.5)
            return _log_multiplicity(degrees, n) + weights.host_log(degrees * (degrees + n - 1), n)

        highest = math.log(1e9 / min(weights.lengthscale.min().item(), 1))
        edges = np.unique(np.exp(np.arange(-1, highest, 1 / _SINGLE_DEGREES)).round())
        tails, amplitudes = tail_shares(count, rng)
        degrees = stride * np.floor(from_density(log_density, edges, tails, rng))[..., None, :]
        # The mean of |x . (first + i second)|^(2 degree) over the sphere is a ratio of beta functions.
        half = (n - 1) / 2
        log_norms = (betaln(1, half) - betaln(degrees + 1, half)) / 2 if half else np.zeros(1)
        first, second = planes(count, n + 1, rng)
        parts = (degrees, log_norms + np.log(amplitudes), first.T, second.T)
        return partial(_beams, *(on_device(part, weights.lengthscale) for part in parts))


class CircleSpectrum(RoundSpectrum):
    """The spectrum of a space whose embedding is a circle of the given radius."""

    def prepare(self, x: Tensor) -> Tensor:
        return self.space.embed_prepared(self.space.prepare(x)) / self.radius
