"""Graphs and meshes, through the eigenvectors of their Laplacians."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_memory
from ...linalg.eigenpairs import DENSE_LIMIT, lowest_eigenpairs, remaining_eigenvalues
from ..pairing import MATCHING, Pairing
from .base import Features, Matern, MaternWeights, Spectrum, on_device

DEFAULT_EIGENPAIRS = 1000


class Basis(NamedTuple):
    eigenvalues: Tensor
    #: A row for each node. Each column has a mean square of one.
    vectors: Tensor
    #: Values that stand for the eigenvalues that are left out, and how many each stands for.
    dropped: Tensor
    dropped_counts: Tensor


# All kernels on one space share its bases, which go when the space does and are in no pickle.
_BASES: WeakKeyDictionary[Any, dict[Any, Basis]] = WeakKeyDictionary()


def _rows(vectors: Tensor, x: Tensor) -> Tensor:
    return vectors[x[..., 0].long()].to(x.dtype)


def _weighted_rows(vectors: Tensor, roots: Tensor, x: Tensor) -> Tensor:
    return _rows(vectors, x) * roots.to(x.dtype)


@dataclass(frozen=True)
class FiniteMatern(Matern):
    """The table holds the variance of each eigenvector, ``(*batch, 1, K)``."""

    vectors: Tensor
    tables: tuple[Tensor, ...]

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        left, right = _rows(self.vectors, x), _rows(self.vectors, y)
        if pairing is MATCHING:
            return ((left * right) @ self.tables[0].mT).squeeze(-1)
        return (left * self.tables[0]) @ right.mT

    def variance(self, x: Tensor) -> Tensor:
        return self.values(x, x, MATCHING)


@dataclass(frozen=True)
class FiniteSpectrum(Spectrum):
    """A space of indices. By default a small one uses all eigenpairs, and a large one the lowest."""

    space: Any
    eigenpairs: int | None

    dimension: ClassVar[int]

    def __post_init__(self) -> None:
        if self.eigenpairs is not None and not (
            isinstance(self.eigenpairs, Integral) and self.eigenpairs > 1
        ):
            raise ValueError(f"eigenpairs must be a whole number of at least 2, not {self.eigenpairs!r}.")

    @abstractmethod
    def laplacian(self) -> tuple[Any, np.ndarray]:
        """The symmetric SciPy matrix ``L`` and the masses ``m`` of the problem ``L v = eigenvalue m v``."""

    def _key(self) -> tuple[Any, ...]:
        return tuple(value for name, value in vars(self).items() if name != "space")

    def basis(self, like: Tensor) -> Basis:
        known = _BASES.setdefault(self.space, {})
        key = self._key()
        if (key, like.device) not in known:
            twin = next((basis for (other, _), basis in known.items() if other == key), None)
            arrays = self._solve() if twin is None else [part.cpu().numpy() for part in twin]
            known[key, like.device] = Basis(*(on_device(array, like) for array in arrays))
        return known[key, like.device]

    def _solve(self) -> list[np.ndarray]:
        from scipy import sparse

        size = self.space.size
        count = min(self.eigenpairs or (size if size <= DENSE_LIMIT else DEFAULT_EIGENPAIRS), size)
        require_memory(
            4 * size * (size if size <= 3 * count else count),
            torch.empty(0, dtype=torch.float64, device="cpu"),
            f"Finding {count:,} eigenvectors of {self.space!r}",
            "Pass a smaller eigenpairs=.",
        )
        stiffness, masses = self.laplacian()
        scaling = sparse.diags(masses**-0.5)
        laplacian = sparse.csr_array(scaling @ stiffness @ scaling)
        eigenvalues, vectors = lowest_eigenpairs(laplacian, count)
        dropped = remaining_eigenvalues(laplacian, vectors)
        return [eigenvalues, vectors * np.sqrt(masses.sum() / masses)[:, None], *dropped]

    def _shares(self, weights: MaternWeights) -> Tensor:
        return (
            weights.log(self.basis(weights.lengthscale).eigenvalues, self.dimension).softmax(-1).unsqueeze(-2)
        )

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        return FiniteMatern(self.basis(weights.lengthscale).vectors, (self._shares(weights).to(dtype),))

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        return partial(_weighted_rows, self.basis(weights.lengthscale).vectors, self._shares(weights).sqrt())

    def distances(self, x: Tensor) -> Tensor:
        """The lengthscale of the slowest mode. Path lengths have other units than a graph's Laplacian."""
        eigenvalues = self.basis(x).eigenvalues
        moving = eigenvalues[eigenvalues > 0]
        return (x != x.mT) * (math.sqrt(8 / moving[0].item()) if len(moving) else 1.0)

    def dropped_variance(self, weights: MaternWeights) -> Tensor:
        basis = self.basis(weights.lengthscale)
        kept = weights.log(basis.eigenvalues, self.dimension).exp().sum(-1)
        dropped = weights.log(basis.dropped, self.dimension).exp() @ basis.dropped_counts
        return dropped / (kept + dropped)


@dataclass(frozen=True)
class GraphSpectrum(FiniteSpectrum):
    """``D - A``, or ``I - D^(-1/2) A D^(-1/2)``."""

    normalized: bool

    dimension = 0

    def laplacian(self) -> tuple[Any, np.ndarray]:
        from scipy.sparse.csgraph import laplacian

        return laplacian(self.space.weights, normed=self.normalized), np.ones(self.space.size)


@dataclass(frozen=True)
class MeshSpectrum(FiniteSpectrum):
    """The intrinsic Delaunay Laplacian, which takes boundaries and faulty meshes."""

    dimension = 2

    def laplacian(self) -> tuple[Any, np.ndarray]:
        import robust_laplacian  # type: ignore[import-untyped, unused-ignore]
        from scipy import sparse

        vertices = self.space.vertices.numpy()
        used, faces = np.unique(self.space.faces.numpy(), return_inverse=True)
        stiffness, mass = robust_laplacian.mesh_laplacian(
            np.pad(vertices[used], ((0, 0), (0, 3 - vertices.shape[1]))), faces.reshape(-1, 3)
        )
        # A vertex that is in no face is a component of its own.
        spread = sparse.csr_array(
            (np.ones(len(used)), (used, np.arange(len(used)))), (len(vertices), len(used))
        )
        masses = np.full(len(vertices), mass.diagonal().mean())
        masses[used] = mass.diagonal()
        return spread @ stiffness @ spread.T, masses
