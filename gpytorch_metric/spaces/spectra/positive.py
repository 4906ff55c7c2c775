"""2 x 2 and 3 x 3 positive definite matrices, with the affine-invariant Laplacian shifted to start at zero.

A heat kernel is a Gaussian of the distance times an amplitude, which varies slowly with the time and with
the traces of ``X^-1 Y`` and ``Y^-1 X``. One polynomial in those, fitted once, serves all times. A Matern
kernel is then a short sum of products: a mixture of Gaussians, and a polynomial in the traces.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import Tensor

from ...compute.transforms import kept_constants
from ...special.spline import polynomial_table
from .. import affine_invariant
from ..pairing import Pairing
from . import positive_heat
from .base import Features, Matern, MaternWeights, on_device
from .higher_rank import HigherRankMatern, on_pairs
from .positive_waves import random_features
from .radial import HeatTable, HomogeneousSpace, MixedSpectrum, flat_heat

# The numbers of Chebyshev polynomials in the time and in each gap, and the middles of their ranges.
_TIME_TERMS, _GAP_TERMS = 14, 15
_MIDDLE_TIME, _MIDDLE_GAP = 13.0, 17.0
# The samples that they are fitted to. Beyond the widest gap, every heat kernel is below 1e-9.
_TIMES, _GAPS, _WIDEST = 21, 30, {2: 110.0, 3: 60.0}
_RIDGE = 1e-12


def _time_basis(times: np.ndarray) -> np.ndarray:
    return chebvander((times - _MIDDLE_TIME) / (times + _MIDDLE_TIME), _TIME_TERMS - 1)


def _gap_basis(logs: Tensor) -> Tensor:
    """Polynomials ``(gaps, terms, ...)`` in smooth stand-ins for the gaps between log-eigenvalues.

    :param logs: The logarithms of the mean eigenvalue and of the mean inverse one, ``(n - 1, ...)``.
    """
    gaps = 2 * logs if len(logs) == 1 else 2 * logs - logs.flip(0)
    z = (gaps - _MIDDLE_GAP) / (gaps + _MIDDLE_GAP)
    terms = [torch.ones_like(z), z]
    while len(terms) < _GAP_TERMS:
        terms.append(torch.addcmul(-terms[-2], z, terms[-1], value=2))
    return torch.stack(terms, 1)


def _products(basis: Tensor) -> Tensor:
    """The symmetric products of the gaps' polynomials: swapping the two points swaps the gaps."""
    if len(basis) == 1:
        return basis[0]
    first, second = basis
    return torch.cat(
        [torch.addcmul(first[low] * second[low:], second[low], first[low:]) for low in range(_GAP_TERMS)]
    )


def _least_squares(design: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """With a slight ridge, since far points say nothing about short times."""
    from scipy.linalg import qr, solve_triangular

    size = design.shape[1]
    stacked = np.vstack((np.column_stack((design, wanted)), _RIDGE * np.eye(size, size + 1)))
    upper = qr(stacked, mode="r", overwrite_a=True, check_finite=False)[0]
    return solve_triangular(upper[:size, :size], upper[:size, size])


@cache
def _coefficients(n: int) -> np.ndarray:
    """Rows that turn the products into the amplitude's terms in time, and two for the squared distance."""
    axis = 3 * np.sinh(np.arcsinh(_WIDEST[n] / 3) * (np.arange(_GAPS) + 0.2) / _GAPS)
    gaps = np.array(list(combinations_with_replacement(axis, n - 1)))
    eigenvalues = np.pad(gaps.cumsum(1), ((0, 0), (1, 0)))
    eigenvalues -= eigenvalues.mean(1, keepdims=True)
    logs = np.log1p(np.expm1([eigenvalues, -eigenvalues]).mean(-1))[: n - 1]
    squares, total = np.square(eigenvalues).sum(1), logs.sum(0)
    basis = _products(_gap_basis(torch.from_numpy(np.pad(logs, ((0, 0), (1, 0)))))).numpy().T
    origin, basis, decay = basis[0], basis[1:], np.exp(-total / 2)

    nodes = np.cos(np.pi * (np.arange(_TIMES) + 0.5) / _TIMES)
    times = _MIDDLE_TIME * (1 + nodes) / (1 - nodes)
    weights = np.exp(-squares / (4 * times[:, None])) * decay
    # Fitting the change from equal points keeps the variance at exactly one.
    changes, misfits = (basis - origin)[:, 1:], positive_heat.heat_shapes(times, gaps).T - weights
    rows, wanted = [], []
    for in_time, weight, misfit in zip(_time_basis(times), weights, misfits, strict=True):
        upper = np.asarray(np.linalg.qr(np.column_stack((changes * weight[:, None], misfit)), mode="r"))
        upper = upper[np.linalg.norm(upper, axis=1) > _RIDGE]
        rows.append(np.kron(in_time, upper[:, :-1]))
        wanted.append(upper[:, -1])
    terms = _least_squares(np.vstack(rows), np.concatenate(wanted)).reshape(_TIME_TERMS, -1)
    constants = (np.eye(_TIME_TERMS)[0] - terms @ origin[1:]) / origin[0]
    # As a sum of multiples of two small numbers, the square keeps its relative accuracy at close points.
    multiples = np.hstack((basis, basis * ((logs[0] - logs[-1]) ** 2 / total)[:, None]))
    stretch = _least_squares(multiples * decay[:, None], squares / total * decay).reshape(2, -1)
    return np.vstack((np.column_stack((constants, terms)), stretch))


@kept_constants(8)
def _coefficients_on(n: int, device: torch.device) -> Tensor:
    return on_device(_coefficients(n), device)


@dataclass(frozen=True)
class PositiveCone(HomogeneousSpace):
    """Its table holds plain Gaussians, and its modes are the amplitude's polynomials in time."""

    n: int

    # The logarithm of a determinant is below 2,200 in float64.
    reach = 3000.0
    settled = 1e17
    time_step = 0.16

    @property
    def dimension(self) -> int:  # type: ignore[override]
        return self.n * (self.n + 1) // 2

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return positive_heat.log_diagonal(self.n, times), flat_heat(times, distances)

    def modes(self, times: np.ndarray) -> np.ndarray:
        return _time_basis(times)


@dataclass(frozen=True)
class PositiveMatern(HigherRankMatern):
    """Its table has one more batch dimension, with a mixture of Gaussians for each term in time."""

    n: int

    def evaluate(self, x: Tensor, y: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        size, excesses = affine_invariant.size_and_traces(x, y, pairing)
        return on_pairs(self._at, (size, excesses), pairing, y is x), size.square() + excesses.sum(0)

    def _at(self, size: Tensor, excesses: Tensor) -> Tensor:
        logs = (excesses / self.n).log1p()
        fitted = torch.tensordot(
            _coefficients_on(self.n, size.device), _products(_gap_basis(logs[: self.n - 1])), 1
        )
        total = logs.sum(0) * ((self.n - 1) / 2)
        shape = torch.addcmul(total * fitted[-2], (logs[0] - logs[1]).square(), fitted[-1])
        # The bound always holds. Far out, where the kernel has long vanished, the fit would break it.
        squares = size.square() + shape.maximum(total.square() / 2 - 1)
        mixtures = self._radial(squares[..., None, None, :]).squeeze(-2)
        return (mixtures * fitted[:-2].movedim(0, -2)).sum(-2) * torch.exp(-total / 2)


@dataclass(frozen=True)
class PositiveSpectrum(MixedSpectrum):
    """A prepared point is the space's own."""

    space: Any

    radius = 1.0

    @property
    def geometry(self) -> PositiveCone:
        return PositiveCone(self.space.n)

    def mixed_rows(self, weights: MaternWeights, slope: bool = False) -> tuple[HeatTable, Tensor]:
        table, rows = super().mixed_rows(weights, slope)
        return table, rows.unsqueeze(-2) * table.modes.T

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        table, rows = self.mixed_rows(weights)
        return PositiveMatern(
            self, table.grid, (polynomial_table(table.mixed(rows)),), weights.viewed(), self.space.n
        )

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        return random_features(self.space.n, weights, count, rng)
