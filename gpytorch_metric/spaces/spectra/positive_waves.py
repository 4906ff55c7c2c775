"""Eigenfunctions on positive definite matrices: powers of the pivots of a matrix in a rotated basis.

A weighted sum of their products is positive definite whichever of them it holds (Azangulov et al., 2023).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.recompute import in_pieces
from ...compute.sizes import chunk_entries, require_memory
from ...compute.transforms import kept_constants
from ...inputs import require_rows
from ...linalg.minors import pivots
from ...special import sampling
from ...special.jets import Jet, Tangents, product_jet
from ...special.squares import NoDerivativeError
from .. import affine_invariant
from ..pairing import MATCHING, Pairing
from .base import Features, Matern, MaternWeights, Spectrum, UnresolvedLengthscaleError, on_device
from .radial import ROUGH

WAVES = 4096
# The logarithms of the frequencies' lengths have a logistic distribution of this scale.
_SPREAD = 0.8
# The lengthscale that the kernel's own waves suit best, and the fewest that may carry another.
_MIDDLE, _FEWEST = 0.7, 32


def _rho(n: int) -> np.ndarray:
    return (2 * np.arange(n) + 1 - n) / 4


class Waves(NamedTuple):
    """Frequencies from a law that does not depend on the hyperparameters, which only weight them."""

    #: From a flat matrix to its entries in each basis, ``(n^2, n, n, W)``.
    bases: Tensor
    frequencies: Tensor
    #: The logarithm of Plancherel's density over the one that the frequencies come from.
    log_ratios: Tensor

    @staticmethod
    def drawn(n: int, count: int, lengthscale: float, shift: np.ndarray | float, like: Tensor) -> "Waves":
        """From Sobol's points, moved round the unit cube by ``shift``."""
        from scipy.special import logit, ndtri

        dimension = math.comb(n + 1, 2)
        with torch.device("cpu"):
            cube = torch.quasirandom.SobolEngine(1 + dimension).draw(count, dtype=torch.float64).numpy()
        cube = (cube + shift) % 1
        # The eigenvectors and eigenvalues of a normal symmetric matrix are a basis and a direction.
        triangles = np.zeros((count, n, n))
        triangles[:, *np.tril_indices(n)] = ndtri(cube[:, 1:])
        directions, bases = np.linalg.eigh(triangles * np.sqrt(1 + np.eye(n)))
        lengths = math.sqrt(dimension) / lengthscale * np.exp(_SPREAD * logit(cube[:, 0]))
        frequencies = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
        high, low = np.tril_indices(n, -1)
        log_ratios = np.log(np.tanh(np.pi * (frequencies[:, high] - frequencies[:, low])).clip(1e-300)).sum(1)
        log_ratios += dimension * np.log(lengths) - np.log(cube[:, 0] * (1 - cube[:, 0]))
        bases = np.einsum("wai,wbj->abijw", bases, bases).reshape(n * n, n, n, count)
        return Waves(*(on_device(part, like) for part in (bases, frequencies.T, log_ratios)))

    def shares(self, weights: MaternWeights) -> Tensor:
        """Each wave's share of the variance, ``(*batch, W)``."""
        dimension = math.comb(len(self.frequencies) + 1, 2)
        return (weights.log(self.frequencies.square().sum(0), dimension) + self.log_ratios).softmax(-1)

    def at(self, prepared: Tensor) -> Tensor:
        """The cosines and then the sines, ``(..., N, 2 W)``, at the space's prepared points."""
        n, count = self.frequencies.shape
        rho = on_device(_rho(n), prepared)

        def piece(rows: slice) -> Tensor:
            log_scales, factors = affine_invariant.scales_and_factors(prepared[..., rows, :].double())
            rotated = ((factors @ factors.mT).flatten(-2) @ self.bases.flatten(1)).unflatten(
                -1, (n, n, count)
            )
            logs = pivots(rotated.movedim((-3, -2), (0, 1))).log().movedim(0, -2)
            phases = torch.addcmul((logs * self.frequencies).sum(-2), log_scales, self.frequencies.sum(0))
            return sampling.waves(phases, prepared, (rho @ logs).exp())

        step = chunk_entries(prepared.device) // (self.bases[0].numel() * max(prepared.shape[:-2].numel(), 1))
        return in_pieces(piece, prepared.shape[-2], step, -2, (prepared,))


def _weighted(waves: Tensor, roots: Tensor) -> Tensor:
    """Features of unit length: the waves' own lengths are one only on average."""
    return torch.nn.functional.normalize(waves * roots.to(waves.dtype), dim=-1, eps=0.0)


def _roots(shares: Tensor) -> Tensor:
    return (shares + 1e-300).sqrt().tile(2).unsqueeze(-2)


def random_features(n: int, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
    """About ``count`` features of the space's prepared points, for the exact kernel."""
    middle, shift = weights.lengthscale.log().mean().exp().item(), rng.random(1 + math.comb(n + 1, 2))
    waves = Waves.drawn(n, sampling.wave_count(count), middle, shift, weights.lengthscale)
    roots = _roots(waves.shares(weights))
    return lambda x: _weighted(waves.at(x), roots)


@kept_constants(4)
def _fixed_waves(n: int, device: torch.device) -> Waves:
    return Waves.drawn(n, WAVES, _MIDDLE, 0.5 / WAVES, torch.empty(0, device=device))


@dataclass(frozen=True)
class WaveMatern(Matern):
    """Its table is the root of each wave's share."""

    tables: tuple[Tensor]
    nu: Tensor | None

    def features(self, x: Tensor) -> Tensor:
        return _weighted(x, self.tables[0])

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if pairing is MATCHING:
            return (self.features(x) * self.features(y)).sum(-1)
        # The columns may be all the points, so they are not copied.
        shares = self.tables[0].square().to(x.dtype)
        lengths = (shares @ y.square().mT).sqrt()
        return self.features(x) * self.tables[0].to(x.dtype) @ y.mT / lengths

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        if self.nu is not None and not (self.nu > 1).all():
            raise NoDerivativeError(f"A gradient was asked for, but {ROUGH}")
        return product_jet(x.pushed(self.features), y.pushed(self.features))


@dataclass(frozen=True)
class WaveSpectrum(Spectrum):
    """Matrices above 3 x 3, whose kernel is a fixed sum of waves. A prepared point holds all of those."""

    space: Any

    smallest_nu = 0.5

    @property
    def reach(self) -> float:
        """The distance from the multiples of the identity at which one wave drowns all others."""
        rho = _rho(self.space.n)
        return math.sqrt((math.log(WAVES) + 3) * (math.comb(self.space.n + 1, 2) - 1) / (4 * rho @ rho))

    def prepare(self, x: Tensor) -> Tensor:
        prepared = self.space.prepare(x)
        distances = affine_invariant.distance_from_scalars(prepared.detach())
        require_rows(
            distances <= self.reach,
            "the points",
            lambda index: (
                f"lies {distances[index].item():.3g} from the nearest multiple of the identity, and the "
                f"intrinsic kernel of {self.space!r} reaches {self.reach:.3g}. Replace each matrix X by "
                "A X A', with A the inverse Cholesky factor of their mean, which keeps all distances; or use "
                "ChordalKernel, which takes any matrices."
            ),
        )
        purpose = f"The intrinsic kernel of {self.space!r} at {distances.numel():,} points"
        require_memory(3 * 2 * WAVES * distances.numel(), x, purpose, "Use fewer points, or ChordalKernel.")
        return _fixed_waves(self.space.n, x.device).at(prepared)

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> WaveMatern:
        shares = _fixed_waves(self.space.n, weights.lengthscale.device).shares(weights)
        if not (shares.detach().square().sum(-1) <= 1 / _FEWEST).all():
            raise UnresolvedLengthscaleError(
                f"Too few waves of the intrinsic kernel of {self.space!r} suit the lengthscale "
                f"{weights.lengthscale.tolist()}. Set one between 0.05 and 5, or use ChordalKernel."
            )
        return WaveMatern((_roots(shares),), weights.nu)

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        """The kernel's own, whatever ``count`` is."""
        return self.matern(weights, torch.float64).features
