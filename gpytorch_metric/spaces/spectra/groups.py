"""The compact groups SO(n) and SU(n), with their bi-invariant Laplacians.

Until the heat has gone round, its kernel is a Gaussian of the distance over the root of the exponential map's
Jacobian: the first term of the Poisson sum of Weyl's character formula. Later, few characters count.
"""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.recompute import in_pieces
from ...compute.sizes import chunk_entries
from ...compute.transforms import host_values, is_traced, kept_constants
from ...linalg.minors import SumOfMinors, pivots
from ...special import sampling
from ...special.spline import polynomial_table
from ..pairing import MATCHING, PairedSpace, Pairing
from .base import Features, Matern, MaternWeights, on_device
from .higher_rank import HigherRankMatern, on_pairs
from .radial import HomogeneousSpace, MixedSpectrum, flat_heat, mixture
from .root_systems import RootSystem

LARGEST_RANK = 5
# Before this time, the Gaussian is below 1e-10 where a second geodesic becomes as short as the first.
ROUND_TRIP = 0.1
# The share of the heat kernel that the characters leave out at that time.
_TAIL = 1e-9
# The highest power of the angles in the logarithm of the Jacobian.
_ORDER = 12
_METROPOLIS_STEPS = 300


@cache
def representations(group: RootSystem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The degrees, dimensions and eigenvalues of those that count after the round trip."""
    from scipy.special import gammainccinv

    # At the time t, t |weight|^2 has nearly a gamma distribution.
    radius = math.sqrt(gammainccinv(group.dimension / 2, _TAIL) / ROUND_TRIP)
    degrees = group.degrees_within(radius)
    squares = np.square(group.weights(degrees)).sum(1)
    degrees, squares = degrees[squares < radius**2], squares[squares < radius**2]
    return degrees, np.exp(group.log_dimensions(degrees)), squares - group.rho @ group.rho


def late_terms(group: RootSystem, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each determinant's weight in the heat kernels, ``(times, K)``, and their values at the identity."""
    degrees, dimensions, eigenvalues = representations(group)
    terms = dimensions * np.exp((-times[:, None] * eigenvalues).clip(-200))
    return terms, terms @ (dimensions * group.copies(degrees))


@dataclass(frozen=True)
class CompactGroup(HomogeneousSpace):
    """Its table holds the Gaussians of the times before the round trip."""

    group: RootSystem

    reach = math.pi * 1.25
    settled = 15.0

    @property
    def dimension(self) -> int:  # type: ignore[override]
        return self.group.dimension

    def log_diagonal(self, times: np.ndarray) -> np.ndarray:
        found = times.clip(max=ROUND_TRIP) * (self.group.rho @ self.group.rho)
        late = np.append(ROUND_TRIP, times[times > ROUND_TRIP])
        totals = np.log(late_terms(self.group, late)[1]) + self.dimension / 2 * np.log(late)
        found[times > ROUND_TRIP] += totals[1:] - totals[0]
        return found

    def heat(self, times: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.log_diagonal(times), flat_heat(times, distances, ROUND_TRIP)


class Constants(NamedTuple):
    """What turns the characteristic polynomial of a pair into its heat kernels."""

    #: The number of polynomials ``phi_m``.
    degrees: int
    #: From their sums over the eigenvalues to those of ``angle^2 - chord^2``, and of the angles' powers.
    powers: Tensor
    #: The quadratic form in the latter that gives the Jacobian's terms beyond the second order.
    jacobian: Tensor
    characters: SumOfMinors


def _fitted_powers(group: RootSystem, count: int) -> np.ndarray:
    """Trigonometric polynomials for those functions of an angle, as accurate as the Gaussian needs."""
    angles = np.linspace(-math.pi, math.pi, 801)
    basis = group.polynomials(count, angles)
    basis = np.hstack((basis.real, basis.imag)) if np.iscomplexobj(basis) else basis
    wanted = np.column_stack((angles**2 - 4 * np.sin(angles / 2) ** 2, np.vander(angles, _ORDER + 1, True)))
    weights = np.exp(-(angles[:, None] ** 2) / (4 * ROUND_TRIP)) + 1e-9
    return np.linalg.lstsq(basis * weights, wanted * weights, rcond=1e-14)[0].T


@kept_constants(8)
def _constants(group: RootSystem, device: torch.device) -> Constants:
    from scipy.special import zeta

    degrees, jacobian = representations(group)[0], np.zeros((_ORDER + 1, _ORDER + 1))
    # The series of -log(sin(x) / x), at half of each root.
    for power in range(4, _ORDER + 1, 2):
        orders, factor = np.arange(power + 1), zeta(power) / (power / 2 * (2 * math.pi) ** power)
        jacobian[orders, power - orders] = factor * group.root_powers(power)
    count = int(degrees.max()) + 1
    characters = SumOfMinors.of(degrees[:, -group.rank :], device)
    return Constants(
        count, on_device(_fitted_powers(group, count), device), on_device(jacobian, device), characters
    )


@kept_constants(8)
def _late_rows(group: RootSystem, first: float, step: float, rows: int, device: torch.device) -> Tensor:
    """The weights of the determinants in those rows of a heat table that lie after the round trip."""
    times = np.exp(first + step * np.arange(rows))
    terms, totals = late_terms(group, times[times >= ROUND_TRIP])
    return on_device(terms / totals[:, None], device)


def _products(group: RootSystem, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
    """``X* Y`` for each pair."""
    first, second = group.matrices(x).conj_physical(), group.matrices(y)
    if pairing is MATCHING:
        return first.mT @ second
    # With the matrices' own indices outermost in memory, their traces are sums of long rows.
    rows, columns = first.movedim(-1, -3).unsqueeze(-3), second.movedim(-1, -3).unsqueeze(-4)
    return (rows @ columns.mT).movedim((-4, -3), (-2, -1))


@dataclass(frozen=True)
class GroupMatern(HigherRankMatern):
    """The tables are the mixture of the early Gaussians, and the form that sums the late characters."""

    group: RootSystem
    #: What `_terms` needs beside the tables.
    constants: Any

    def evaluate(self, x: Tensor, y: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
        chords = pairing.squared_l2(x, y) * self.group.chord_scale
        return on_pairs(self._in_pieces, (self._invariants(x, y, pairing), chords), pairing, y is x), chords

    def _invariants(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """What decides a pair's angles, beside its chord: the characteristic polynomial."""
        return self.group.characteristic(_products(self.group, x, y, pairing))

    @property
    def _depth(self) -> int:
        """About how many numbers a pair takes at once."""
        return 2 * (self.constants.degrees * self.group.angles + self.tables[1].shape[-2])

    def _in_pieces(self, invariants: Tensor, chords: Tensor) -> Tensor:
        step = chunk_entries(chords.device) // max(self._depth * chords.shape[:-1].numel(), 1)
        if is_traced() or chords.shape[-1] <= step:
            return self._at(invariants, chords)

        def piece(part: slice) -> Tensor:
            return self._at(invariants[..., part], chords[..., part])

        return in_pieces(piece, chords.shape[-1], step, -1, (invariants, chords, *self.sources))

    def _terms(self, invariants: Tensor, chords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The squared distance less the squared chord, the Jacobian's higher terms, and the late times."""
        group, (count, powers, jacobian, characters) = self.group, self.constants
        polynomials = invariants.flatten(1)
        remainders = group.remainders(polynomials, count)
        sums = remainders[:, 0] * group.angles
        for power, total in enumerate(group.power_sums(polynomials), 1):
            sums.addcmul_(remainders[:, power], total)
        sums = powers @ (torch.cat((sums.real, sums.imag)) if sums.is_complex() else sums)
        excess, bend = sums[0].view_as(chords), (jacobian @ sums[1:] * sums[1:]).sum(0).view_as(chords)
        remainders = remainders[:, -group.rank :].unflatten(-1, chords.shape)
        return excess, bend, characters.real_values(self.tables[1], remainders)

    def _at(self, invariants: Tensor, chords: Tensor) -> Tensor:
        group, (excess, bend, late) = self.group, self._terms(invariants, chords)
        # These bounds always hold. They keep rounding from close pairs, and the fits' ends from far ones.
        least = chords.square() / 12
        squares = chords + excess.clamp(least / group.angles, least * (1 + chords))
        near = squares.clamp_max(self.grid.end**2)
        log_factor = group.coxeter * near / 24 + bend.relu().minimum(group.coxeter * near.square() / 1000)
        return self._radial(squares.unsqueeze(-1)).squeeze(-1) * log_factor.exp() + late


def _drawn_degrees(group: RootSystem, times: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Representations with their shares of the heat kernels at these times, by Metropolis's walk."""
    widths = np.sqrt(1 / (2 * times))[..., None]

    def log_share(degrees: np.ndarray) -> np.ndarray:
        return 2 * group.log_dimensions(degrees) - times * np.square(group.weights(degrees)).sum(-1)

    degrees = np.arange(group.angles) * np.ceil(widths)
    current = log_share(degrees)
    for _ in range(_METROPOLIS_STEPS):
        tried = degrees + np.round(rng.standard_normal(degrees.shape) * (0.4 + widths / 2))
        found = log_share(tried)
        taken = found - current > -rng.standard_exponential(found.shape)
        degrees, current = np.where(taken[..., None], tried, degrees), np.where(taken, found, current)
    return degrees


def _beams(group: RootSystem, flags: Tensor, highest: Tensor, log_norms: Tensor, x: Tensor) -> Tensor:
    """Matrix entries of representations between highest weights: products of powers of leading minors."""

    def piece(rows: slice) -> Tensor:
        matrices = group.matrices(x[..., rows, :].double()).flatten(-2).to(flags.dtype)
        blocks = (matrices @ flags.flatten(1)).unflatten(-1, flags.shape[1:]).movedim((-3, -2), (0, 1))
        logs = (pivots(blocks).log().movedim(0, -1) * highest).sum(-1)
        beams = sampling.waves(logs.imag, x, torch.exp(logs.real + log_norms))
        # A beam is narrow, so the sum of their squares scatters widely round the variance of one.
        return torch.nn.functional.normalize(beams, dim=-1)

    step = chunk_entries(x.device) // (flags[0].numel() * max(x.shape[:-2].numel(), 1))
    return in_pieces(piece, x.shape[-2], step, -2, (x,))


@dataclass(frozen=True)
class GroupSpectrum(MixedSpectrum):
    """A prepared point is the matrix. The distance is the l2 norm of the angles."""

    space: PairedSpace
    group: RootSystem

    radius = 1.0

    def __post_init__(self) -> None:
        if self.group.rank > LARGEST_RANK:
            raise NotImplementedError("its characters are summed only up to SO(11) and SU(6)")

    @property
    def geometry(self) -> CompactGroup:
        return CompactGroup(self.group)

    def distances(self, x: Tensor) -> Tensor:
        return self.space.chordal.pairwise(x, x)

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        table, rows = self.mixed_rows(weights)
        constants = _constants(self.group, rows.device)
        late = _late_rows(self.group, table.first, table.step, rows.shape[-1], rows.device)
        tables = (
            polynomial_table(table.mixed(rows)),
            constants.characters.form(rows[..., -len(late) :] @ late),
        )
        return GroupMatern(self, table.grid, tables, weights.viewed(), self.group, constants)

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        group, (tails, amplitudes) = self.group, sampling.tail_shares(sampling.wave_count(count), rng)
        log_times, log_weights = map(host_values, mixture(weights, group.dimension))
        nodes = sampling.choose(log_weights + self.geometry.log_diagonal(np.exp(log_times)), tails)
        degrees = _drawn_degrees(group, np.exp(np.take_along_axis(log_times, nodes, -1)), rng)
        log_norms = group.log_dimensions(degrees) / 2 + np.log(amplitudes)
        # The last minor of a unitary matrix has the power zero.
        left, right = group.frames(len(tails), rng)[..., : group.rank]
        flags = torch.einsum("wai,wbj->abijw", left.conj(), right).flatten(0, 1).contiguous()
        parts = group.highest(degrees)[..., None, :, : group.rank], log_norms[..., None, :]
        like = weights.lengthscale
        return partial(_beams, group, flags.to(like.device), *(on_device(part, like) for part in parts))
