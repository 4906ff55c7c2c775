"""Flat tori. Until the heat has gone round, its kernel is radial; later it is a product over the axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.norms import signed_arc
from ...compute.sizes import tile_entries
from ...compute.transforms import host_values, is_traced
from ...special import sampling
from ...special.jets import Jet, Tangents, autograd_jet
from ...special.spline import polynomial_table
from ..pairing import MATCHING, Pairing
from .base import Features, Matern, MaternWeights, on_device
from .radial import HomogeneousSpace, RadialMatern, RadialSpectrum, flat_heat, mixture

LARGEST_DIMENSION = 50
# On the unit circle, only the nearest image counts before this time, and only this many modes after it.
ROUND_TRIP, _MODES = 0.1, 16
NEGLIGIBLE = 1e-13


def mode_weights(times: np.ndarray, modes: int = _MODES) -> np.ndarray:
    """The weights of ``cos(m t)`` in the unit circle's heat kernel, ``(..., modes)``."""
    degrees = np.arange(modes)
    return np.exp((-times[..., None] * degrees**2).clip(-80)) * np.where(degrees > 0, 2, 1)


@dataclass(frozen=True)
class Flat(HomogeneousSpace):
    """A product of circles, the smallest of radius one. Its table holds the radial times only."""

    radii: tuple[float, ...]

    reach = math.pi * 1.25

    @property
    def dimension(self) -> int:  # type: ignore[override]
        return len(self.radii)

    @property
    def settled(self) -> float:  # type: ignore[override]
        return 30 * max(self.radii) ** 2

    def log_diagonal(self, times: np.ndarray) -> np.ndarray:
        scaled = (times[..., None] / np.square(self.radii)).clip(ROUND_TRIP)
        return np.log(mode_weights(scaled).sum(-1) * np.sqrt(scaled / np.pi)).sum(-1)

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.log_diagonal(times), flat_heat(times, distances, ROUND_TRIP)


class Axis(NamedTuple):
    """One circle's heat kernels at the later times, as sums of a few Gaussians and cosines."""

    #: Minus the rate, in base two, of the Gaussian at each time before this circle's round trip, ``(G, 1)``.
    rates: Tensor
    #: The weight of each Gaussian and each cosine at each time, ``(times, G + modes)``.
    weights: Tensor

    @staticmethod
    def at(times: np.ndarray, like: Tensor) -> "Axis":
        from scipy.linalg import block_diag

        early, modes = times[times < ROUND_TRIP], mode_weights(times[times >= ROUND_TRIP])
        weights = block_diag(np.eye(len(early)), modes / modes.sum(1, keepdims=True))
        return Axis(
            *(on_device(part, like).to(like) for part in (-1 / math.log(16) / early[:, None], weights))
        )

    def basis(self, gaps: Tensor) -> Tensor:
        """The Gaussians and cosines, ``(..., G + modes, P)``, of differences of angles ``(..., P)``."""
        # Chebyshev's recurrence is several times as fast as a cosine for each mode.
        cosines = [torch.ones_like(gaps), gaps.cos()]
        for mode in range(2, _MODES):
            half = mode // 2
            cosines.append(torch.addcmul(-cosines[mode % 2], cosines[half], cosines[mode - half], value=2))
        stacked = torch.stack(cosines, -2)
        if not len(self.rates):
            return stacked
        squares = signed_arc(gaps, gaps.new_zeros(()), 2 * math.pi).square().unsqueeze(-2)
        return torch.cat((torch.exp2((squares * self.rates).clamp_min(-100)), stacked), -2)


@dataclass(frozen=True)
class TorusMatern(RadialMatern):
    """The tables are the radial part and the weights of the later times."""

    axes: tuple[Axis, ...]

    def _later(self, gaps: Sequence[Tensor]) -> Tensor:
        """The weighted sum over the later times of the product over the axes."""
        *others, last = (axis.basis(gap) for axis, gap in zip(self.axes, gaps, strict=True))
        weighted = self.axes[-1].weights.mT * self.tables[1].unsqueeze(-2)
        if len(others) == 1:
            # Summing over the times first leaves a small matrix between the two bases.
            return ((weighted @ self.axes[0].weights) @ others[0] * last).sum(-2)
        factors = (axis.weights @ basis for axis, basis in zip(self.axes, others, strict=False))
        return (weighted @ reduce(torch.mul, factors, last.new_ones(weighted.shape[-1], 1)) * last).sum(-2)

    def _later_values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        gaps = [one - other for one, other in zip(*pairing.columns(x, y), strict=True)]
        pairs = gaps[0].shape[-1 if pairing is MATCHING else -2 :]
        if is_traced():
            return self._later([gap.flatten(-len(pairs)) for gap in gaps]).unflatten(-1, pairs)
        # A row for each mode and pair of a whole tile would fall out of the cache.
        size = tile_entries(x.device) // 4
        pieces = zip(*(gap.flatten(-len(pairs)).split(size, -1) for gap in gaps), strict=True)
        return torch.cat([self._later(piece) for piece in pieces], -1).unflatten(-1, pairs)

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        radial = super().values(x, y, pairing)
        if not (self.tables[1].shape[-1] and radial.numel()):
            return radial
        return radial + self._later_values(x, y, pairing)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        radial = super().jet(x, y)
        if not (self.tables[1].shape[-1] and radial.value.numel()):
            return radial
        later = partial(self._later_values, pairing=MATCHING)
        return radial + autograd_jet(later, x, y, self.tables[1].shape[:-1])


@dataclass(frozen=True)
class TorusSpectrum(RadialSpectrum):
    """A prepared point holds angles in radians."""

    space: Any
    periods: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.periods) > LARGEST_DIMENSION:
            raise NotImplementedError(f"its heat kernel is accurate only up to dimension {LARGEST_DIMENSION}")

    @property
    def radius(self) -> float:  # type: ignore[override]
        return min(self.periods) / (2 * math.pi)

    @property
    def geometry(self) -> Flat:
        return Flat(tuple(period / min(self.periods) for period in self.periods))

    def prepare(self, x: Tensor) -> Tensor:
        return self.space.prepare(x) * (2 * math.pi / x.new_tensor(self.periods))

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        lengths = x.new_tensor(self.periods) / (2 * math.pi)
        angles = slice(len(self.periods))
        distances = self.space.measure(x[..., angles] * lengths, y[..., angles] * lengths, pairing)
        return distances if self.radius == 1 else distances / self.radius

    def squared(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        x, y = pairing.align(x[..., : len(self.periods)], y[..., : len(self.periods)])
        return (signed_arc(x, y, 2 * math.pi) * x.new_tensor(self.geometry.radii)).square().sum(-1)

    def squared_jet(self, x: Tangents, y: Tangents) -> Jet:
        angles = slice(len(self.periods))
        return super().squared_jet(x.columns(angles), y.columns(angles))

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        table, rows = self.mixed_rows(weights)
        times = np.exp(table.first + table.step * np.arange(rows.shape[-1]))
        used = host_values(rows.abs().reshape(-1, len(times)).amax(0)) > NEGLIGIBLE
        late = np.flatnonzero(used & (times >= ROUND_TRIP))
        radial, later = (
            polynomial_table(table.mixed(rows)).to(dtype),
            rows[..., on_device(late, rows).long()].to(dtype),
        )
        axes = tuple(Axis.at(times[late] / radius**2, later) for radius in self.geometry.radii)
        return TorusMatern(self, table.grid, (radial, later), weights.viewed(), axes)

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        from scipy.special import erf

        geometry, (tails, amplitudes) = self.geometry, sampling.tail_shares(sampling.wave_count(count), rng)
        log_times, log_weights = map(
            host_values, mixture(weights.in_units_of(self.radius), geometry.dimension)
        )
        log_weights = log_weights + geometry.log_diagonal(np.exp(log_times))
        # A frequency is high if its time is short or its normal vector is long.
        early, long = (tails, tails) if weights.nu is None else sampling.split_tails(tails, rng)
        nodes, dim = sampling.choose(log_weights, early), geometry.dimension
        normals = sampling.directions(len(tails), dim, rng).T * sampling.normal_lengths(long, dim)
        times = (
            np.exp(np.take_along_axis(log_times, nodes, -1))[..., None, :]
            / np.square(geometry.radii)[:, None]
        )
        # Each axis has a discrete Gaussian. A wide one is a rounded normal, to about one part in a million.
        totals = mode_weights(times.clip(0.02), 40).cumsum(-1)
        narrow = (totals < erf(abs(normals) / math.sqrt(2))[..., None] * totals[..., -1:]).sum(-1)
        wide = np.round(normals * np.sqrt(1 / (2 * times.clip(max=0.02)) - 1 / 12))
        modes = np.where(times > 0.02, narrow * np.sign(normals), wide)
        return partial(
            sampling.plane_waves, *(on_device(part, weights.lengthscale) for part in (modes, amplitudes))
        )
