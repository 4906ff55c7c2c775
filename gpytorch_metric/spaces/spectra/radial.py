"""Matern kernels as mixtures of heat kernels, from a table over times and distances that is built once.

The Matern kernel is proportional to the integral of ``s^(nu + n/2 - 1) exp(-2 nu s / l^2) P_s`` over the time
``s``, with ``P_s`` the heat kernel. No series is cut off, so short lengthscales are as accurate as long ones.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.recompute import needing_gradients
from ...compute.transforms import is_transformed, kept_constants
from ...special.gamma_mixture import gamma_nodes
from ...special.jets import Jet, Tangents, autograd_jet
from ...special.spline import STEP, Grid, b_spline_weights, correlation_table, look_up, polynomial_table
from ...special.squares import NoDerivativeError, Radial, once_differentiable, twice_differentiable
from ..pairing import MATCHING, Pairing
from .base import Matern, MaternWeights, Spectrum, UnresolvedLengthscaleError, on_device
from .slopes import heat_slopes

# The number of the table's rows that a time is interpolated from.
_STENCIL = 16
# The shortest lengthscale that each table serves, in units of the radius.
_LEVELS = (1e-3, 1e-6, 1e-9, 1e-12)
_LONGEST = 1e100
# The grid turns from geometric to even at this share of the shortest lengthscale.
_OFFSET_SHARE = 2e-4
# The logarithm of the share of the slope that is left out at short times, and the furthest reach for it.
_SLOPE_TAIL, _SLOPE_REACH = 25.0, 600.0
ROUGH = (
    "an intrinsic kernel with nu <= 1 is too rough to have derivatives. Use a larger nu, such as 2.5, and "
    "keep a learned one above 1 with nu_constraint=GreaterThan(1.1)."
)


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
        [np.poly(rest)[::-1] / np.prod(place - rest) for place, rest in zip(places, others, strict=True)], 1
    )


def mixture(weights: MaternWeights, dimension: int, slope: bool = False) -> tuple[Tensor, Tensor]:
    """Log-times and log-weights ``(*batch, J)`` with which ``s^(n/2) P_s`` adds up to the kernel.

    :param slope: Reach the shorter times that the derivative in the squared distance needs.
    """
    log_time = weights.time.log()
    if weights.nu is None:
        return log_time, torch.zeros_like(log_time)
    # In the hyperbolic plane, short times gain weight as the lengthscale grows.
    earlier = log_time[..., 0].clamp_min(0) / (2 * weights.nu)
    # A torus splits its kernel by time, and the parts of the slope add up only at the nodes of the values.
    extension = (_SLOPE_TAIL / (weights.nu - 1)).clamp_max(_SLOPE_REACH) if slope else None
    nodes, log_weights = gamma_nodes(weights.nu, dimension / 2, earlier, extension)
    return log_time + nodes, log_weights


def _row_weights(table: HeatTable, weights: MaternWeights, dimension: int, slope: bool) -> Tensor:
    """How much of each row of the table the kernel holds, or its ``slope`` does, ``(*batch, rows)``."""
    log_times, log_weights = mixture(weights, dimension, slope)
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
    log_shares = (log_weights + (lagrange * diagonal[rows]).sum(-1) + beyond).log_softmax(-1)
    # Before the first row, a heat kernel's slope goes on growing like 1 / s.
    shares = (log_shares + (inside - position).clamp_min(0) * table.step if slope else log_shares).exp()
    spread = shares.unsqueeze(-1) * lagrange
    # On a GPU, scatter_add sums in a varying order. Equal hyperparameters must give equal bits, or every
    # update takes the factor for stale.
    return spread.new_zeros(*spread.shape[:-1], len(diagonal)).scatter(-1, rows, spread).sum(-2)


@kept_constants(12)
def _heat_table(geometry: HomogeneousSpace, shortest: float, device: torch.device, slope: bool) -> HeatTable:
    """The heat kernels, or with ``slope`` their derivatives in the squared distance."""
    grid = Grid(shortest * _OFFSET_SHARE, geometry.reach)
    # Before the first time, the heat has not reached the second knot.
    margin = _STENCIL // 2 * geometry.time_step
    first = 2 * math.log(grid.offset * STEP / 10) - margin
    times = np.exp(np.arange(first, math.log(geometry.settled) + margin, geometry.time_step))
    with np.errstate(under="ignore"):
        log_diagonal, shapes = geometry.heat(times, grid.knots())
        weights = b_spline_weights(heat_slopes(times, grid, shapes) if slope else shapes)
    # Products with subnormal numbers are slow.
    weights[abs(weights) < 1e-30] = 0
    parts = log_diagonal, weights, geometry.modes(times)
    return HeatTable(first, geometry.time_step, grid, *(on_device(part, device) for part in parts))


def flat_heat(times: np.ndarray, distances: np.ndarray, until: float = math.inf) -> np.ndarray:
    """Euclidean heat kernels that are one at zero, in a row for each time; zeros from ``until`` on."""
    return np.exp(-(distances**2) / (4 * times[:, None])) * (times[:, None] < until)


class HomogeneousSpace:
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
    #: What the table of the slope is mixed from, if a derivative ever needs it.
    weights: MaternWeights

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (*self.tables, *(tensor for tensor in self.weights if tensor is not None))

    @cached_property
    def _radial(self) -> Radial:
        smooth = self.weights.nu is None or bool((self.weights.nu > 1).all())
        # A bound method would keep this object, and its graph, in a reference cycle.
        slope = partial(_slope, self.spectrum, self.weights, self.tables[0].dtype) if smooth else None
        return Radial(partial(look_up, table=self.tables[0], grid=self.grid), slope, self.tables[:1], True)

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        def tabulated(function: Callable[[Tensor], Tensor], pairs: Tensor) -> Tensor:
            return function(pairs.unsqueeze(-1)).squeeze(-1) if pairing is MATCHING else function(pairs)

        def smooth(x: Tensor, y: Tensor) -> Tensor:
            return tabulated(self._radial, self.spectrum.squared(x, y, pairing))

        if is_transformed() and self._radial.is_smooth:
            return smooth(x, y)
        distances = self.spectrum.measure(x, y, pairing)
        values = tabulated(partial(look_up, table=self.tables[0], grid=self.grid), distances)
        if not needing_gradients((x, y)):
            return values
        if self._radial.is_smooth:
            return twice_differentiable(values, smooth, x, y, self.sources)
        return once_differentiable(values, distances, x, y, pairing.l2, ROUGH)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        if not self._radial.is_smooth:
            raise NoDerivativeError(f"A gradient was asked for, but {ROUGH}")
        return self.spectrum.squared_jet(x, y).then(self._radial)

    def magnitude(self, distances: Tensor) -> Tensor:
        """The table's absolute value at the spectrum's distances."""
        return look_up(distances.contiguous(), self.tables[0], self.grid).abs()


def _slope(spectrum: MixedSpectrum, weights: MaternWeights, dtype: torch.dtype) -> Radial:
    """The kernel's derivative in the squared distance. That of its own spline is too noisy near zero."""
    # It is kept, so it needs its graph whatever autograd's mode is at the first call.
    with torch.inference_mode(False), torch.enable_grad():
        table, rows = spectrum.mixed_rows(weights, slope=True)
        return Radial(partial(look_up, table=polynomial_table(table.mixed(rows)).to(dtype), grid=table.grid))


class MixedSpectrum(Spectrum):
    """A space whose Matern kernels are mixed from the rows of its geometry's table."""

    smallest_nu = 0.5
    geometry: Any
    #: The length, in the space's units, that is one in the geometry's.
    radius: float

    def mixed_rows(self, weights: MaternWeights, slope: bool = False) -> tuple[HeatTable, Tensor]:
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
        table = _heat_table(self.geometry, level, weights.lengthscale.device, slope)
        return table, _row_weights(table, weights, self.geometry.dimension, slope)

    @abstractmethod
    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        """:meth:`matern`, computed afresh."""

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        given = [tensor for tensor in weights if tensor is not None]
        if needing_gradients(given):
            return self.tabulate(weights, dtype)
        values = torch.stack(given)
        return _remembered(self, tuple(values.flatten().tolist()), values.shape, values.device, dtype)


class RadialSpectrum(MixedSpectrum):
    """A space whose heat kernel is a function of one distance."""

    @abstractmethod
    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The distance that the geometry's heat kernels are functions of."""

    @abstractmethod
    def squared(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """Its square, with right second derivatives at equal points too."""

    def squared_jet(self, x: Tangents, y: Tangents) -> Jet:
        """The square's derivatives along the velocities, for all pairs."""
        return autograd_jet(partial(self.squared, pairing=MATCHING), x, y)

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        table, rows = self.mixed_rows(weights)
        return RadialMatern(
            self, table.grid, (correlation_table(table.mixed(rows)).to(dtype),), weights.viewed()
        )


@kept_constants(8)
def _remembered(
    spectrum: MixedSpectrum,
    values: tuple[float, ...],
    shape: torch.Size,
    device: torch.device,
    dtype: torch.dtype,
) -> Matern:
    """Between fits the hyperparameters rest, and mixing their table would be most of a small update."""
    lengthscale, *nu = torch.tensor(values, dtype=torch.float64, device=device).view(shape)
    return spectrum.tabulate(MaternWeights(lengthscale, nu[0] if nu else None), dtype)
