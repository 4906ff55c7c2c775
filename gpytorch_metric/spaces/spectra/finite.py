"""Spaces with finitely many nodes and a sparse Laplacian: graphs, meshes and users' own operators."""

from __future__ import annotations

import threading
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_host_memory
from ...compute.transforms import host_values, may_differentiate, outside_transforms, refuse_trace
from ...linalg.eigenpairs import lowest_eigenpairs, peak_entries, remaining_eigenvalues
from .base import Features, MaternWeights, Spectrum, on_device
from .finite_matern import Basis, EigenMatern, ExpandedMatern
from .given import lengthscales_between

if TYPE_CHECKING:
    from ...linalg.sparse.operator import SparseOperator

# Up to these sizes all eigenvectors are found: of any graph, and of one whose sparse factor would fill.
DENSE_NODES, _DENSE_WIDE_NODES = 2000, 6000
# The least that a kernel without eigenvectors holds for each node.
_NUMBERS_PER_NODE = 250


class Laplacian(NamedTuple):
    """The problem ``stiffness v = eigenvalue masses v``."""

    #: A symmetric SciPy matrix.
    stiffness: Any
    masses: np.ndarray
    #: The node of each of the space's indices. Nodes past the matrix stand alone, with unit variance.
    nodes: np.ndarray
    #: The positive vector that the stiffness maps to zero, if not a constant one.
    null_vector: np.ndarray | float = 1.0
    #: Pairs of nodes ``(2, E)`` that one point may lie between.
    neighbours: np.ndarray | None = None


class Discretization:
    """All that kernels on one Laplacian share. Its matrix is the stiffness, scaled to unit masses."""

    def __init__(self, laplacian: Laplacian, surface: bool) -> None:
        from scipy import sparse

        from ...linalg.sparse.operator import SparseOperator

        stiffness, self.masses, self.nodes, null_vector, neighbours = laplacian
        self.size, self.total = len(self.masses), int(self.nodes.max()) + 1
        scaling = sparse.diags_array(self.masses**-0.5)
        self.operator: SparseOperator = SparseOperator(
            sparse.csr_array(scaling @ stiffness @ scaling),
            null_vector * self.masses**0.5,
            np.zeros((2, 0), int) if neighbours is None else neighbours,
            surface,
        )
        #: What gives an eigenvector of the matrix a mean square of one, at each node.
        self.scales = np.append(np.sqrt(self.masses.sum() / self.masses), np.ones(self.total - self.size))
        self.bases: dict[tuple[int | None, torch.device], Basis] = {}
        self._by_index: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def by_index(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The node of each of the space's indices, and that node's scale."""
        if device not in self._by_index:
            with outside_transforms():
                self._by_index[device] = (
                    on_device(self.nodes, device),
                    on_device(self.scales[self.nodes], device),
                )
        return self._by_index[device]

    @cached_property
    def is_small(self) -> bool:
        return self.size <= DENSE_NODES or (self.size <= _DENSE_WIDE_NODES and self.operator.pattern is None)


# They go when their space does, and are in no pickle.
_SHARED: WeakKeyDictionary[Any, dict[Any, Discretization]] = WeakKeyDictionary()
_LOCK = threading.RLock()


@dataclass(frozen=True)
class FiniteSpectrum(Spectrum):
    """A prepared point is a weighted sum of ``S`` nodes: their numbers, and then their weights."""

    space: Any
    #: How many eigenvectors to keep, if not all.
    eigenpairs: int | None

    def __post_init__(self) -> None:
        if self.eigenpairs is not None and not (
            isinstance(self.eigenpairs, Integral) and self.eigenpairs > 1
        ):
            raise ValueError(f"eigenpairs must be a whole number of at least 2, not {self.eigenpairs!r}.")

    @property
    def dimension(self) -> float:
        return 0

    @abstractmethod
    def laplacian(self) -> Laplacian: ...

    def _owner(self) -> tuple[Any, Any]:
        """The space whose Laplacian this is, and which of its Laplacians."""
        return self.space, None

    def _stencils(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The indices ``(..., N, S)`` that checked points are sums of, and their weights."""
        indices = self.space.prepare(x)
        return indices, torch.ones_like(indices)

    @cached_property
    def discretization(self) -> Discretization:
        owner, kind = self._owner()
        with _LOCK:
            known = _SHARED.setdefault(owner, {})
            if kind not in known:
                purpose = f"An intrinsic kernel on {owner!r}"
                require_host_memory(_NUMBERS_PER_NODE * owner.size, purpose, "Use fewer nodes.")
                known[kind] = Discretization(self.laplacian(), isinstance(self, MeshSpectrum))
            return known[kind]

    def prepare(self, x: Tensor) -> Tensor:
        (indices, weights), shared = self._stencils(x), self.discretization
        nodes, scales = (table[indices.long()].to(x.dtype) for table in shared.by_index(x.device))
        if not self._has_basis:
            refuse_trace("the solves on a large graph or mesh")
            shared.operator.node_sets.add(host_values(nodes.long() * (nodes < shared.size)))
        return torch.cat((nodes, weights * scales), -1)

    @property
    def _has_basis(self) -> bool:
        return self.eigenpairs is not None or self.discretization.is_small

    def basis(self, like: Tensor) -> Basis:
        known = self.discretization.bases
        with _LOCK, outside_transforms():
            if (self.eigenpairs, like.device) not in known:
                twin = next((basis for (count, _), basis in known.items() if count == self.eigenpairs), None)
                arrays = self._solve() if twin is None else map(host_values, twin)
                known[self.eigenpairs, like.device] = Basis(*(on_device(array, like) for array in arrays))
            return known[self.eigenpairs, like.device]

    def _solve(self) -> list[np.ndarray]:
        shared = self.discretization
        matrix, size = shared.operator.matrix, shared.size
        # Each further component has a constant of its own, which would use up the others' eigenvectors.
        count = min((self.eigenpairs or size) + max(shared.operator.null.dimension - 1, 0), size)
        require_host_memory(
            peak_entries(size, count),
            f"Finding {count:,} eigenvectors of {self.space!r}",
            "Leave out eigenpairs=, or pass a smaller number.",
        )
        eigenvalues, vectors = lowest_eigenpairs(matrix, count)
        # What the kept vectors leave of each node tells where the dropped variance lies.
        left = (1 - np.einsum("ij,ij->i", vectors, vectors)).clip(0) * shared.masses
        return [eigenvalues, vectors, *remaining_eigenvalues(matrix, vectors), left / (left.sum() or 1)]

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> EigenMatern | ExpandedMatern:
        shared = self.discretization
        if self._has_basis:
            return EigenMatern(self.basis(weights.lengthscale), shared.total, weights, self.dimension, dtype)
        return ExpandedMatern(shared.operator, shared.total, weights, self.dimension)

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        return self.matern(weights, torch.float64).features(count, rng)

    def distances(self, x: Tensor) -> Tensor:
        operator = self.discretization.operator
        if self._has_basis:
            eigenvalues = self.basis(x).eigenvalues
            positive = eigenvalues[eigenvalues > 0].tolist() or [1.0]
            lowest, highest = positive[0], positive[-1]
        else:
            lowest, highest = operator.bounds[0] or operator.bounds[1] / operator.size, operator.bounds[1]
        typical = np.median(operator.matrix.diagonal())
        return lengthscales_between(x, lowest, np.clip(typical, lowest, highest).item())

    def dropped_variance(self, weights: MaternWeights) -> Tensor:
        if self.eigenpairs is None:
            return super().dropped_variance(weights)
        return self.basis(weights.lengthscale).shares(weights, self.dimension)[1].squeeze(-1)


@dataclass(frozen=True)
class GraphSpectrum(FiniteSpectrum):
    """``D - A``, or ``I - D^(-1/2) A D^(-1/2)``."""

    normalized: bool

    def _owner(self) -> tuple[Any, Any]:
        return self.space, self.normalized

    def laplacian(self) -> Laplacian:
        from scipy.sparse.csgraph import laplacian

        nodes, weights = self.space.circuit()
        if not self.normalized:
            return Laplacian(laplacian(weights), np.bincount(nodes).astype(float), nodes)
        degrees = weights.sum(1)
        return Laplacian(
            laplacian(weights, normed=True), np.ones(len(degrees)), nodes, np.sqrt(degrees + (degrees == 0))
        )


@dataclass(frozen=True)
class MeshSpectrum(FiniteSpectrum):
    """The intrinsic Delaunay Laplacian, which takes boundaries and faulty meshes."""

    @property
    def dimension(self) -> float:
        return 2

    def laplacian(self) -> Laplacian:
        return self.space.laplacian()


@dataclass(frozen=True)
class SurfaceSpectrum(MeshSpectrum):
    """A mesh's, with functions that are linear in each face."""

    def _owner(self) -> tuple[Any, Any]:
        return self.space.mesh, "faces"

    def laplacian(self) -> Laplacian:
        laplacian = self.space.mesh.laplacian()
        corners = laplacian.nodes[self.space.mesh.faces.numpy()]
        ends = np.stack((corners.ravel(), np.roll(corners, 1, 1).ravel()))
        return laplacian._replace(neighbours=ends[:, ends.max(0) < len(laplacian.masses)])

    def _stencils(self, x: Tensor) -> tuple[Tensor, Tensor]:
        corners, weights = self.space.prepare(x).chunk(2, -1)
        if not may_differentiate(weights):
            # A corner without weight would cost a solve for nothing.
            corners = corners.where(weights != 0, corners.gather(-1, weights.argmax(-1, keepdim=True)))
        return corners, weights


@dataclass(frozen=True)
class OperatorSpectrum(FiniteSpectrum):
    """The spectrum of a space which has the Laplacian and its dimension."""

    @property
    def dimension(self) -> float:
        return self.space.dimension

    def laplacian(self) -> Laplacian:
        return self.space.laplacian()
