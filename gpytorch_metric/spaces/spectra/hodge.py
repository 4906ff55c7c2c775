"""Flows on the edges of a graph, through the Hodge Laplacian ``B1' B1 + B2 B2'``."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...compute.sizes import require_host_memory
from .finite import FiniteSpectrum, Laplacian

# An eigenvalue below this share of the largest is a rounded zero.
_ZERO = 1e-11


@dataclass(frozen=True)
class HodgeSpectrum(FiniteSpectrum):
    """All flows, or only those of the space's ``part``."""

    def _stencils(self, x: Tensor) -> tuple[Tensor, Tensor]:
        edges, signs = self.space.prepare(x).chunk(2, -1)
        return edges, signs

    def laplacian(self) -> Laplacian:
        divergence, curl = self.space.incidence()
        size = self.space.size
        return Laplacian(divergence.T @ divergence + curl.T @ curl, np.ones(size), np.arange(size))

    @property
    def _has_basis(self) -> bool:
        return self.space.part is not None or super()._has_basis

    def _solve(self) -> list[np.ndarray]:
        if (part := self.space.part) is None:
            return super()._solve()
        size, (divergence, curl) = self.space.size, self.space.incidence()
        require_host_memory(5 * size**2, f"Finding the {part} flows of {self.space!r}", "Leave out part=.")
        halves = {"gradient": [divergence], "curl": [curl], "harmonic": [divergence, curl]}[part]
        values, vectors = np.linalg.eigh(np.sum([(half.T @ half).toarray() for half in halves], 0))
        positive = values > _ZERO * values[-1]
        if not (kept := ~positive if part == "harmonic" else positive).any():
            raise ValueError(f"{self.space!r} has no {part} flows. Leave that kernel out.")
        return [(values * positive)[kept], vectors[:, kept], np.zeros(0), np.zeros(0), np.zeros(size)]
