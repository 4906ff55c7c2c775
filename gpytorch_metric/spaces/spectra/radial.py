"""Matern kernels as mixtures of heat kernels, from a table over times and distances that is built once.

The Matern kernel is proportional to the integral of ``s^(nu + n/2 - 1) exp(-2 nu s / l^2) P_s`` over the time
``s``, with ``P_s`` the heat kernel. No series is cut off, so short lengthscales are as accurate as long ones.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.recompute import needing_gradients
from ...special.gamma_mixture import gamma_nodes
from ...special.spline import STEP, Grid, b_spline_weights, correlation_table, look_up
from ..pairing import MATCHING, Pairing
from .base import Matern, MaternWeights, Spectrum, UnresolvedLengthscaleError, on_device

# The number of the table's rows that a time is interpolated from.
_STENCIL = 16
# The shortest lengthscale that each table serves, in units of the radius.
_LEVELS = (1e-3, 1e-6, 1e-9, 1e-12)
_LONGEST = 1e100
# The grid turns from geometric to even at this share of the shortest lengthscale.
_OFFSET_SHARE = 2e-4


class HeatTable(NamedTuple):
    """Heat kernels at the times ``exp(first + step * row)``, at unit radius."""

    first: float
    step: float
    grid: Grid
    #: ``log(P_s(0) s^(n/2))``, up to a constant. It is linear in ``log s`` past either end.
    log_diagonal: Tensor
    #: The spline weights of ``P_s / P_s(0)``, in a row for each time.
    shapes: Tensor
    #: The weights of the eigenfunctions that are to be added to each shape, if any.
    modes: Tensor

    def mixed(self, rows: Tensor) -> Tensor:
        """The spline weights of a sum of the heat kernels. Most have no part in it."""
        used = rows.detach().reshape(-1, rows.shape[-1]).any(0).nonzero()
        first, last = used[[0, -1], 0].tolist()
        return rows[..., first : last + 1] @ self.shapes[first : last + 1]


@cache
def _lagrange_polynomials() -> np.ndarray:
    """Row ``p`` has the coefficient of ``z^p`` in each row's weight, with ``z = 0`` the stencil's middle."""
    places = np.arange(_STENCIL) - (_STENCIL - 1) / 2
    others = [np.delete(places, index) for index in range(_STENCIL)]
    return np.stack(
        [np.poly(rest)[::-1] / np.prod(own - rest) for own, rest in zip(places, others, strict=True)], 1
    )


def mixture(weights: MaternWeights, dimension: int) -> tuple[Tensor, Tensor]:
    """Log-times and log-weights ``(*batch, J)`` with which ``s^(n/2) P_s`` adds up to the kernel."""
    log_time = weights.time.log()
    if weights.nu is None:
        return log_time, torch.zeros_like(log_time)
    # In the hyperbolic plane, short times gain weight as the lengthscale grows.
    nodes, log_weights = gamma_nodes(
        weights.nu, dimension / 2, log_time[..., 0].clamp_min(0) / (2 * weights.nu)
    )
    return log_time + nodes, log_weights


def _row_weights(table: HeatTable, weights: MaternWeights, dimension: int) -> Tensor:
    """How much of each row of the table the kernel holds, ``(*batch, rows)``."""
    log_times, log_weights = mixture(weights, dimension)
    diagonal, half = table.log_diagonal, _STENCIL // 2
    position = (log_times - table.first) / table.step
    last = len(diagonal) - half - 1
    inside = position.clamp(half - 1, last)
    below = inside.detach().floor()
    offset = (inside - below - 0.5).unsqueeze(-1)
    stencil = torch.arange(_STENCIL, device=offset.device)
    lagrange = offset**stencil @ on_device(_lagrange_polynomials(), offset)
    rows = below.long().unsqueeze(-1) + (stencil - (half - 1))
    beyond = (position - last).clamp_min(0) * (diagonal[-1] - diagonal[-2])
    shares = (log_weights + (lagrange * diagonal[rows]).sum(-1) + beyond).softmax(-1)
    spread = (shares.unsqueeze(-1) * lagrange).flatten(-2)
    return spread.new_zeros(*spread.shape[:-1], len(diagonal)).scatter_add(-1, rows.flatten(-2), spread)


@lru_cache(maxsize=12)
def _heat_table(geometry: Any, shortest: float, device: torch.device) -> HeatTable:
    grid = Grid(shortest * _OFFSET_SHARE, geometry.reach)
    # Before the first time, the heat has not reached the second knot.
    margin = _STENCIL // 2 * geometry.time_step
    first = 2 * math.log(grid.offset * STEP / 10) - margin
    times = np.exp(np.arange(first, math.log(geometry.settled) + margin, geometry.time_step))
    with np.errstate(under="ignore"):
        log_diagonal, shapes = geometry.heat(times, grid.knots())
        weights = b_spline_weights(shapes)
    # Products with subnormal numbers are slow.
    weights[abs(weights) < 1e-30] = 0
    like = torch.empty(0, device=device)
    parts = log_diagonal, weights, geometry.modes(times)
    return HeatTable(first, geometry.time_step, grid, *(on_device(part, like) for part in parts))


class Geometry:
    """A homogeneous space of unit radius. Subclasses are frozen dataclasses, under which tables are kept."""

    dimension: int
    #: The largest distance, or one beyond which every heat kernel is zero.
    reach: float
    #: The time after which the heat kernel keeps its shape.
    settled: float

    @property
    def time_step(self) -> float:
        """The table's spacing in log time. Heat fills a compact space more abruptly in high dimensions."""
        return 0.2 / (1 + math.log(self.dimension + 1) * 0.8)

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``log(P_s(0) s^(n/2))`` up to a constant, and ``P_s(d) / P_s(0)`` with a row for each time."""
        raise NotImplementedError

    def modes(self, times: np.ndarray) -> np.ndarray:
        """Where the heat kernel is not radial, the weights of the eigenfunctions that make up the rest."""
        return np.zeros((len(times), 0))


@dataclass(frozen=True)
class RadialMatern(Matern):
    """A tabulated function of the spectrum's distance."""

    spectrum: RadialSpectrum
    grid: Grid
    tables: tuple[Tensor, ...]

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        distances = self.spectrum.measure(x, y, pairing)
        if pairing is MATCHING:
            return look_up(distances.unsqueeze(-1), self.tables[0], self.grid).squeeze(-1)
        return look_up(distances, self.tables[0], self.grid)

    def magnitude(self, distances: Tensor) -> Tensor:
        """The table's absolute value at the spectrum's distances."""
        return look_up(distances.contiguous(), self.tables[0], self.grid).abs()


class RadialSpectrum(Spectrum):
    """A space whose heat kernel is a function of one distance."""

    smallest_nu = 0.5
    geometry: Any
    #: The length, in the space's units, that is one in the geometry's.
    radius: float

    @abstractmethod
    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The distance that the geometry's heat kernels are functions of."""

    def mixed_rows(self, weights: MaternWeights) -> tuple[HeatTable, Tensor]:
        """The table that resolves these weights, and how much of each of its rows their kernel holds."""
        weights = weights.in_units_of(self.radius)
        shortest, longest = torch.stack(weights.lengthscale.detach().aminmax()).tolist()
        if not _LEVELS[-1] <= shortest <= longest <= _LONGEST:
            raise UnresolvedLengthscaleError(
                f"The intrinsic kernel of {self.space!r} takes lengthscales from "
                f"{_LEVELS[-1] * self.radius:.3g} to {_LONGEST * self.radius:.3g}, not "
                f"{weights.lengthscale.mul(self.radius).tolist()}. "
                "Set one of the size of the distances between the points."
            )
        level = next(level for level in _LEVELS if level <= shortest)
        table = _heat_table(self.geometry, level, weights.lengthscale.device)
        return table, _row_weights(table, weights, self.geometry.dimension)

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        """:meth:`matern`, computed afresh."""
        table, rows = self.mixed_rows(weights)
        return RadialMatern(self, table.grid, (correlation_table(table.mixed(rows)).to(dtype),))

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        given = [tensor for tensor in weights if tensor is not None]
        if needing_gradients(given):
            return self.tabulate(weights, dtype)
        values = torch.stack(given)
        return _remembered(self, tuple(values.flatten().tolist()), values.shape, values.device, dtype)


@lru_cache(maxsize=8)
def _remembered(
    spectrum: Any, values: tuple[float, ...], shape: torch.Size, device: torch.device, dtype: torch.dtype
) -> Matern:
    """Between fits the hyperparameters rest, and mixing their table would be most of a small update."""
    with torch.inference_mode(False):
        lengthscale, *nu = torch.tensor(values, dtype=torch.float64, device=device).view(shape)
        return spectrum.tabulate(MaternWeights(lengthscale, nu[0] if nu else None), dtype)
