"""The heat kernels of SU(3), as polynomials in the one complex trace that decides a pair's angles.

A pair then takes two products of rows and a few dozen real terms, and no matrix product or minor.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...compute.transforms import kept_constants
from ...special.spline import polynomial_table
from ..pairing import MATCHING, Pairing
from .base import Matern, MaternWeights, on_device
from .groups import ROUND_TRIP, GroupMatern, GroupSpectrum, late_terms, representations
from .root_systems import Unitary

_GROUP = Unitary(3)
# The Chebyshev polynomials in the squared chord, and in the square of the trace's imaginary part.
_CHORD_TERMS, _IMAGINARY_TERMS = 24, 12
# The largest values of those two.
_LONGEST_CHORD, _LARGEST_IMAGINARY = 9.0, 6.75
# The polynomials are fitted on a grid of angles with this many steps a side.
_STEPS = 64


def _chebyshev(shares: Tensor, count: int) -> Tensor:
    """The first polynomials ``(..., count, P)`` on [0, 1], at ``(..., P)``."""
    first = 2 * shares - 1
    twice, rows = 2 * first, [torch.ones_like(first), first]
    while len(rows) < count:
        rows.append((twice * rows[-1]).sub_(rows[-2]))
    return torch.stack(rows, -2)


def _bases(chords: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    return (
        _chebyshev(chords / _LONGEST_CHORD, _CHORD_TERMS),
        _chebyshev(imaginary.square() / _LARGEST_IMAGINARY, _IMAGINARY_TERMS),
    )


@cache
def _grid() -> tuple[np.ndarray, np.ndarray]:
    """Angles ``(P, 3)`` that cover all traces, none with two alike; and each product of polynomials there."""
    gaps = (np.column_stack(np.triu_indices(_STEPS)) + np.array([0.25, 0.75])) * (2 * math.pi / _STEPS)
    angles = np.pad(gaps, ((0, 0), (1, 0)))
    angles -= angles.mean(1, keepdims=True)
    traces = np.exp(1j * angles).sum(1)
    rows, columns = _bases(*map(torch.from_numpy, (6 - 2 * traces.real, traces.imag)))
    return angles, (columns.unsqueeze(1) * rows).flatten(0, 1).T.numpy()


def _fitted(values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """The coefficients ``(K, terms)`` of functions with the ``values`` ``(P, K)`` on the grid."""
    return np.linalg.lstsq(_grid()[1] * weights, values * weights, rcond=1e-14)[0].T


@kept_constants(8)
def _early_forms(device: torch.device) -> Tensor:
    """The squared distance less the squared chord, and the Jacobian's terms beyond the second order."""
    angles = _grid()[0]
    squares = np.square(angles).sum(1)
    excess = squares - 4 * np.square(np.sin(angles / 2)).sum(1)
    bend = -np.log(np.sinc(angles @ _GROUP.roots.T / (2 * math.pi))).sum(1) - _GROUP.coxeter * squares / 24
    # Neither is smooth at the cut locus, where the Gaussians that they belong to have vanished.
    weights = np.exp(-squares[:, None] / (4 * ROUND_TRIP)) + 1e-9
    return on_device(_fitted(np.column_stack((excess, bend)), weights).reshape(-1, _CHORD_TERMS), device)


@kept_constants(8)
def _late_forms(first: float, step: float, rows: int, device: torch.device) -> Tensor:
    """The coefficients of those rows of a heat table that lie after the round trip, by Weyl's formula."""
    times = np.exp(first + step * np.arange(rows))
    terms, totals = late_terms(_GROUP, times[times >= ROUND_TRIP])
    degrees, angles = representations(_GROUP)[0], _grid()[0]
    powers = np.exp(1j * angles[..., None] * np.arange(degrees.max() + 1))
    minors = np.cross(powers[..., :1], powers, axis=1).swapaxes(1, 2) @ powers
    characters = (minors[:, degrees[:, 1], degrees[:, 2]] / minors[:, 1, 2, None]).real
    return on_device(_fitted(characters @ (terms / totals[:, None]).T), device)


@dataclass(frozen=True)
class TraceMatern(GroupMatern):
    """The second table holds the coefficients of the late times, and the constants those of the early."""

    def _invariants(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The imaginary part of the trace of ``X* Y``. The chord gives its real part."""
        turned = torch.stack((y[..., 1::2], -y[..., ::2]), -1).flatten(-2)
        return (x * turned).sum(-1) if pairing is MATCHING else x @ turned.mT

    @property
    def _depth(self) -> int:
        return _CHORD_TERMS

    def _terms(self, invariants: Tensor, chords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = _bases(chords, invariants)
        excess, bend = (self.constants @ rows).chunk(2, -2)
        late = self.tables[1] @ rows
        return (excess * columns).sum(-2), (bend * columns).sum(-2), (late * columns).sum(-2)


class TraceSpectrum(GroupSpectrum):
    """The spectrum of SU(3)."""

    def tabulate(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        table, rows = self.mixed_rows(weights)
        late = _late_forms(table.first, table.step, rows.shape[-1], rows.device)
        form = (rows[..., -len(late) :] @ late).unflatten(-1, (-1, _CHORD_TERMS))
        tables = polynomial_table(table.mixed(rows)), form
        return TraceMatern(self, table.grid, tables, weights.viewed(), self.group, _early_forms(rows.device))
