"""The characters of SO(n) and SU(n), as determinants of polynomials in the eigenvalues.

Weyl's formula divides ``det[phi_m(angle_i)]`` by a Vandermonde determinant, which is 0 / 0 where eigenvalues
meet. The quotient is the determinant of the ``phi_m`` modulo the characteristic polynomial. That needs only
traces, and is smooth everywhere.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ...linalg.batched import orthonormalised


@dataclass(frozen=True)
class RootSystem(ABC):
    """A representation is a set of distinct degrees ``m``; its weight plus ``rho`` is ``weights(m)``."""

    n: int

    #: ``phi_(m + 1) = (v + shift) phi_m - lag phi_(m - 1)``, where ``v`` is zero at the angle zero.
    shift: ClassVar[int]
    lag: ClassVar[int]
    #: The squared chord is this times the squared Frobenius distance.
    chord_scale: ClassVar[float]

    @property
    @abstractmethod
    def angles(self) -> int:
        """How many angles an element has."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """How many of them are free."""

    @property
    @abstractmethod
    def roots(self) -> np.ndarray:
        """The positive roots, as rows, for weights in rising order."""

    @abstractmethod
    def weights(self, degrees: np.ndarray) -> np.ndarray:
        """The shifted weights ``(..., angles)``."""

    @abstractmethod
    def degrees_within(self, radius: float) -> np.ndarray:
        """Rising degrees ``(K, angles)``, among them all whose weights are shorter than ``radius``."""

    @abstractmethod
    def copies(self, degrees: np.ndarray) -> np.ndarray:
        """How many characters each determinant is the sum of."""

    @abstractmethod
    def polynomials(self, count: int, angles: np.ndarray) -> np.ndarray:
        """The first ``phi_m``, ``(angles, count)``."""

    @abstractmethod
    def first_coefficients(self) -> np.ndarray:
        """The coefficients of the powers of ``v`` in ``phi_0`` to ``phi_angles``, in a row for each."""

    @abstractmethod
    def root_powers(self, power: int) -> np.ndarray:
        """``c`` in ``sum (root . angles)^power = sum c[m] s[m] s[power - m]``, ``s[m] = sum angle^m``."""

    @abstractmethod
    def matrices(self, x: Tensor) -> Tensor:
        """Prepared points as matrices."""

    @abstractmethod
    def frames(self, count: int, rng: np.random.Generator) -> Tensor:
        """Uniform pairs of flags ``(2, count, n, angles)``, between which a highest weight is a minor."""

    @abstractmethod
    def highest(self, degrees: np.ndarray) -> np.ndarray:
        """The highest weights, in falling order, of degrees in any order and of any sign."""

    @property
    def dimension(self) -> int:
        return self.rank + 2 * len(self.roots)

    @property
    def rho(self) -> np.ndarray:
        return self.roots.sum(0) / 2

    @property
    def coxeter(self) -> float:
        """The sum of ``(root . angles)^2`` over that of ``angle^2``."""
        return np.square(self.roots).sum() / self.rank

    def log_dimensions(self, degrees: np.ndarray) -> np.ndarray:
        """Weyl's dimension formula; minus infinity where the degrees stand for no representation."""
        with np.errstate(divide="ignore"):
            return np.log(abs(self.weights(degrees) @ self.roots.T) / (self.roots @ self.rho)).sum(-1)

    def _differences(self, sign: int) -> np.ndarray:
        axes = np.eye(self.angles)
        return np.array([high + sign * low for low, high in combinations(axes, 2)])

    def characteristic(self, products: Tensor) -> Tensor:
        """The coefficients ``(angles + 1, ...)`` in ``v`` of the matrices' characteristic polynomials."""
        half, powers = self.n // 2, [products]
        while 2 * len(powers) < half:
            powers.append(powers[-1] @ products)
        traces = [products.diagonal(dim1=-2, dim2=-1).sum(-1)]
        traces += [(powers[k // 2 - 1] * powers[(k - 1) // 2].mT).sum((-2, -1)) for k in range(2, half + 1)]
        # Newton's identities give half the coefficients in z, and the rest mirror them.
        signed = [torch.ones_like(traces[0])]
        for order in range(1, half + 1):
            signed.append(sum(map(torch.mul, reversed(signed), traces)) / -order)  # type: ignore[arg-type]
        signed += [
            (-1) ** self.n * signed[self.n - k].conj_physical() for k in range(half + 1, self.angles + 1)
        ]
        basis = torch.as_tensor(self.first_coefficients().T, dtype=products.dtype, device=products.device)
        return torch.tensordot(basis, torch.stack(signed[::-1]), 1)

    def remainders(self, characteristic: Tensor, count: int) -> Tensor:
        """The coefficients ``(count, angles, P)`` of the first ``phi_m`` modulo polynomials ``(., P)``."""
        lower = characteristic[:-1]
        first = torch.as_tensor(
            self.first_coefficients()[:, :-1, None], dtype=lower.dtype, device=lower.device
        )
        rows = [*first[:-1].expand(-1, *lower.shape), first[-1] - lower]
        while len(rows) < count:
            row = rows[-1] if self.shift == 1 else rows[-1] * self.shift
            row = torch.addcmul(row, lower, rows[-1][-1], value=-1)
            row[1:] += rows[-1][:-1]
            rows.append(row.sub_(rows[-2]) if self.lag else row)
        return torch.stack(rows)

    def power_sums(self, characteristic: Tensor) -> list[Tensor]:
        """The sums of ``v`` to ``v^(angles - 1)`` over the eigenvalues."""
        falling = characteristic[:-1].flip(0)
        sums: list[Tensor] = []
        for order in range(1, self.angles):
            sums.append(-sum(map(torch.mul, falling, reversed(sums)), order * falling[order - 1]))
        return sums


def _haar(normals: np.ndarray) -> Tensor:
    return orthonormalised(torch.from_numpy(normals))


class Orthogonal(RootSystem):
    """``v = 2 cos(angle) - 2``; ``phi_m`` is a cosine for even ``n``, and a Dirichlet kernel for odd."""

    shift, lag, chord_scale = 2, 1, 0.5

    @property
    def angles(self) -> int:
        return self.n // 2

    rank = angles

    @property
    def roots(self) -> np.ndarray:
        short = np.eye(self.angles)[: self.n % 2 * self.angles]
        return np.concatenate((self._differences(-1), self._differences(1), short))

    def weights(self, degrees: np.ndarray) -> np.ndarray:
        return degrees + self.n % 2 / 2

    def degrees_within(self, radius: float) -> np.ndarray:
        return np.array(list(combinations(range(math.ceil(radius)), self.angles)))

    def copies(self, degrees: np.ndarray) -> np.ndarray:
        # In even dimensions, a representation and its mirror image differ unless a degree is zero.
        return 1 + (self.n % 2 == 0) * (degrees[:, 0] > 0)

    def polynomials(self, count: int, angles: np.ndarray) -> np.ndarray:
        cosines = np.cos(np.outer(angles, np.arange(count))) * np.where(np.arange(count), 2, 1)
        return cosines.cumsum(1) if self.n % 2 else cosines

    def first_coefficients(self) -> np.ndarray:
        degrees = range(self.angles + 1)
        dirichlet = np.array(
            [[math.comb(m + k, 2 * k) * (2 * m + 1) / (2 * k + 1) for k in degrees] for m in degrees]
        )
        return dirichlet if self.n % 2 else np.diff(dirichlet, axis=0, prepend=0)

    def root_powers(self, power: int) -> np.ndarray:
        terms = np.array([math.comb(power, m) * (m % 2 == 0) for m in range(power + 1)], float)
        terms[0] += (self.n % 2 - 2 ** (power - 1)) / self.angles
        return terms

    def matrices(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.n, self.n))

    def frames(self, count: int, rng: np.random.Generator) -> Tensor:
        bases = _haar(rng.standard_normal((2, count, self.n, self.n)))
        # Both have the same orientation. Which one decides between a representation and its mirror image.
        bases[1, ..., 0] *= torch.linalg.det(bases).prod(0).sign().unsqueeze(-1)
        pairs = bases[..., : 2 * self.angles].unflatten(-1, (-1, 2)).contiguous()
        return torch.view_as_complex(pairs) * math.sqrt(0.5)

    def highest(self, degrees: np.ndarray) -> np.ndarray:
        return (np.sort(abs(self.weights(degrees))) - self.rho)[..., ::-1]


class Unitary(RootSystem):
    """``v = exp(i angle) - 1`` and ``phi_m = exp(i m angle)``. The lowest degree is taken as zero."""

    shift, lag, chord_scale = 1, 0, 1.0

    @property
    def angles(self) -> int:
        return self.n

    @property
    def rank(self) -> int:
        return self.n - 1

    @property
    def roots(self) -> np.ndarray:
        return self._differences(-1)

    def weights(self, degrees: np.ndarray) -> np.ndarray:
        return degrees - degrees.mean(-1, keepdims=True)

    def degrees_within(self, radius: float) -> np.ndarray:
        others = combinations(range(1, math.ceil(radius * math.sqrt(2))), self.rank)
        return np.pad(np.array(list(others)), ((0, 0), (1, 0)))

    def copies(self, degrees: np.ndarray) -> np.ndarray:
        return np.ones(len(degrees))

    def polynomials(self, count: int, angles: np.ndarray) -> np.ndarray:
        return np.exp(1j * np.outer(angles, np.arange(count)))

    def first_coefficients(self) -> np.ndarray:
        return np.array([[math.comb(m, k) for k in range(self.n + 1)] for m in range(self.n + 1)], float)

    def root_powers(self, power: int) -> np.ndarray:
        return np.array([math.comb(power, m) * (-1) ** m / 2 for m in range(power + 1)])

    def matrices(self, x: Tensor) -> Tensor:
        return torch.complex(*x.unflatten(-1, (self.n, self.n, 2)).unbind(-1))

    def frames(self, count: int, rng: np.random.Generator) -> Tensor:
        return _haar(rng.standard_normal((2, count, self.n, self.n, 2)) @ np.array([1, 1j]))

    def highest(self, degrees: np.ndarray) -> np.ndarray:
        rising = np.sort(degrees) - np.arange(self.n)
        return (rising - rising[..., :1])[..., ::-1]
