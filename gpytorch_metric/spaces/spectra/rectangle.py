"""Tori of two similar periods, whose heat kernel is a radial part plus a matrix product of a few modes.

As in Ewald's sum, the radial part ends before half the shorter period and the rest is smooth. Fitting the two
together by least squares takes a quarter of the modes that a split by time would.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import Tensor

from ...special.jets import Jet, Tangents, product_jet
from ...special.spline import polynomial_table
from ..pairing import MATCHING, Pairing
from .base import Matern, MaternWeights, on_device
from .radial import RadialMatern
from .torus import NEGLIGIBLE, ROUND_TRIP, Flat, TorusSpectrum, mode_weights

#: The number of modes grows with the ratio of the periods. Beyond this, a product over the axes is faster.
LONGEST_ASPECT = 4
# The highest frequency, and the radial part's degree in the squared distance, for an error of 3e-10.
_BAND, _DEGREE = 7, 30
# The fit's points along half of the shorter circle.
_POINTS = 40


def _radial_basis(distances: np.ndarray) -> np.ndarray:
    shares = (distances / math.pi).clip(max=1)
    return chebvander(2 * shares**2 - 1, _DEGREE) * (shares < 1)[:, None]


@lru_cache(maxsize=12)
def _frequencies(radii: tuple[float, ...]) -> np.ndarray:
    """The modes within the band, ``(2, W)``: one of ``m`` and ``-m``."""
    first, second = (int(_BAND * radius) for radius in radii)
    m, n = np.mgrid[: first + 1, -second : second + 1]
    kept = (np.hypot(m / radii[0], n / radii[1]) <= _BAND) & ((m > 0) | (n >= 0))
    return np.stack((m[kept], n[kept]))


@lru_cache(maxsize=1)
def _split(radii: tuple[float, ...], times: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each time, the weights of the radial basis and of the modes; zero before the round trip."""
    late = np.array(times) >= ROUND_TRIP
    degrees, places, twins = np.unique(
        abs(_frequencies(radii)), axis=1, return_inverse=True, return_counts=True
    )
    angles = [np.linspace(0, math.pi, round(_POINTS * radius)) for radius in radii]
    heat, cosines, exact = [], [], []
    for radius, turns, kept in zip(radii, angles, degrees, strict=True):
        weights = mode_weights(np.array(times)[late] / radius**2, math.ceil(20 * radius))
        weights /= weights.sum(1, keepdims=True)
        every = np.cos(np.outer(turns, np.arange(weights.shape[1])))
        heat.append(every @ weights.T)
        cosines.append(every[:, kept])
        exact.append(weights[:, kept].T)
    values, modes = ((a[:, None] * b).reshape(-1, a.shape[1]) for a, b in (heat, cosines))
    radial = _radial_basis(np.hypot(angles[0][:, None] * radii[0], angles[1] * radii[1]).ravel())
    # Only what lies outside the band is fitted, so that late times keep their exact series.
    series = exact[0] * exact[1]
    fitted = np.zeros((_DEGREE + 1 + len(series), len(times)))
    fitted[:, late] = np.linalg.lstsq(np.hstack((radial, modes)), values - modes @ series, rcond=1e-13)[0]
    fitted[_DEGREE + 1 :, late] += series
    return fitted[: _DEGREE + 1].T, (fitted[_DEGREE + 1 :].T / twins)[:, places.ravel()]


class Rectangle(Flat):
    """Two circles. Its table holds the radial part at every time."""

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_diagonal, early = super().heat(times, distances)
        return log_diagonal, early + _split(self.radii, tuple(times))[0] @ _radial_basis(distances).T

    def modes(self, times: np.ndarray) -> np.ndarray:
        return _split(self.radii, tuple(times))[1]


class RectangleMatern(RadialMatern):
    """The tables are the radial part and the variance of each cosine and sine, ``(*batch, 1, 2 W)``."""

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        radial, left, right = super().values(x, y, pairing), x[..., 2:] * self.tables[1], y[..., 2:]
        return ((left * right).sum(-1) if pairing is MATCHING else left @ right.mT).add_(radial)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        weighted = Tangents(*(part[..., 2:] * self.tables[1] for part in x))
        return super().jet(x, y) + product_jet(weighted, y.columns(slice(2, None)))


@dataclass(frozen=True)
class RectangleSpectrum(TorusSpectrum):
    """A prepared point holds its two angles, then the cosine and the sine of each mode."""

    @cached_property
    def geometry(self) -> Rectangle:
        return Rectangle(super().geometry.radii)

    def prepare(self, x: Tensor) -> Tensor:
        angles = super().prepare(x)
        phases = angles.double() @ on_device(_frequencies(self.geometry.radii), x)
        return torch.cat((angles, phases.cos().to(x.dtype), phases.sin().to(x.dtype)), -1)

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        table, rows = self.mixed_rows(weights)
        radial, modes = polynomial_table(table.mixed(rows)), (rows @ table.modes).unsqueeze(-2)
        if modes.detach().abs().max() < NEGLIGIBLE:
            return RadialMatern(self, table.grid, (radial.to(dtype),), weights.viewed())
        variance = radial[..., :1, :1] + modes.sum(-1, keepdim=True)
        tables = (radial / variance).to(dtype), (modes / variance).tile(2).to(dtype)
        return RectangleMatern(self, table.grid, tables, weights.viewed())
