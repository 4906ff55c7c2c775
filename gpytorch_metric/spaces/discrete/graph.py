"""Undirected graphs, with the shortest-path distance and the square root of the resistance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import spans
from ...inputs import require_rows
from ...validity import Validity
from ..base import Space
from ..spectra.finite import GraphSpectrum
from .adjacency import require_entries, shortest_edges, symmetric_matrix, upper_triangle
from .indexed import TabulatedSpace, host_floats, require_indices

# Right-hand sides in one sparse solve: more fall out of the cache.
_SOLVE_COLUMNS = 16


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Graph(TabulatedSpace):
    """The nodes of an undirected graph, by index. The distance is the length of the shortest path.

    Between components it is infinite, and kernels are zero. ``chordal`` is the square root of the effective
    resistance. Both matrices are symmetric, dense or sparse, with 0 for no edge; their diagonals are ignored.

    :param weights: How strongly each edge connects: its conductance. By default, one over its length.
    :param lengths: The length of each edge. By default, one over its weight.
    """

    size: int
    #: Each edge once, ``(E, 2)``, with the lower node first.
    edges: Tensor
    edge_weights: Tensor
    edge_lengths: Tensor

    obeys_triangle_inequality = True

    def __init__(self, *, weights: Any = None, lengths: Any = None) -> None:
        if weights is None and lengths is None:
            raise TypeError("Graph needs weights=, lengths= or both. For a list of edges, use from_edges.")
        strong = None if weights is None else upper_triangle(weights, "weights")
        long = upper_triangle(lengths, "lengths") if lengths is not None else None
        if strong is not None and long is not None:
            if strong.shape != long.shape:
                raise ValueError(
                    f"weights has shape {strong.shape}, and lengths {long.shape}. They must match."
                )
            odd = ((strong > 0) != (long > 0)).tocoo()
            fault = "and of lengths disagree on whether there is an edge to node {column}. Give it in both."
            require_entries(~odd.data, odd, "weights", fault)
        given: Any = long if strong is None else strong
        self._define(
            size=given.shape[0],
            edges=torch.from_numpy(np.stack(given.nonzero(), 1).astype(np.int64)),
            edge_weights=torch.from_numpy(1 / given.data if strong is None else strong.data),
            edge_lengths=torch.from_numpy(1 / given.data if long is None else long.data),
        )

    @classmethod
    def from_edges(
        cls, edges: Any, *, weights: Any = None, lengths: Any = None, size: int | None = None
    ) -> Graph:
        """A graph from pairs of nodes ``(E, 2)``, each edge listed once, with unit lengths by default.

        Of parallel edges, the weights add up and the shortest length counts.

        :param size: The number of nodes, if the last ones have no edges.
        """
        pairs = host_floats(edges, "edges")
        if pairs.dim() != 2 or pairs.shape[1] != 2:
            raise ValueError(
                f"edges must have shape (E, 2), a pair of nodes in each row, not {tuple(pairs.shape)}."
            )
        require_indices(pairs, 2**31 - 1 if size is None else size, "edges", "a node")
        nodes = pairs.long().numpy()
        size = int(nodes.max(initial=0)) + 1 if size is None else size
        strong = _edge_values(1.0 if weights is None else weights, "weights", len(nodes))
        long = 1 / strong if lengths is None else _edge_values(lengths, "lengths", len(nodes))
        return cls(
            weights=symmetric_matrix(nodes, 1 / long if weights is None else strong, size),
            lengths=symmetric_matrix(*shortest_edges(nodes, long, size), size),
        )

    @property
    def weights(self) -> Any:
        """The symmetric matrix of weights, as a new SciPy CSR array."""
        return symmetric_matrix(self.edges.numpy(), self.edge_weights.numpy(), self.size)

    @property
    def lengths(self) -> Any:
        """The symmetric matrix of lengths, as a new SciPy CSR array."""
        return symmetric_matrix(self.edges.numpy(), self.edge_lengths.numpy(), self.size)

    @cached_property
    def components(self) -> np.ndarray:
        """The number of each node's connected component."""
        from scipy.sparse.csgraph import connected_components

        return connected_components(self._lengths, directed=False)[1]

    @cached_property
    def validity(self) -> Validity:  # type: ignore[override]
        """Exact for forests and for up to 2,500 nodes. A larger graph is refuted on a sample, or unknown."""
        if len(self.edges) == self.size - self.components.max() - 1:
            branches = np.diff(self._lengths.indptr).max() > 2
            return Validity.NEGATIVE_TYPE if branches else Validity.HILBERTIAN
        return self._classified()

    @cached_property
    def chordal(self) -> Space:
        return RootResistance(self)

    def spectrum(self, normalized: bool = False, eigenpairs: int | None = None) -> GraphSpectrum:
        """The Laplacian of the weights, for ``IntrinsicMaternKernel``."""
        return GraphSpectrum(self, eigenpairs, normalized)

    @cached_property
    def _lengths(self) -> Any:
        return self.lengths

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        from scipy.sparse.csgraph import dijkstra

        return dijkstra(self._lengths, indices=sources)[:, targets]

    def __repr__(self) -> str:
        return f"Graph(<{self.size:,} nodes, {len(self.edges):,} edges>)"


def _edge_values(values: Any, name: str, count: int) -> np.ndarray:
    values = host_floats(values, name)
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"There are {count} edges, but {name} has shape {tuple(values.shape)}. Give one for each."
        )
    require_rows(
        (values > 0) & values.isfinite(),
        name,
        lambda row: (
            f"is {values[row].item():g}: negative, zero or not finite. Make it positive, or drop the edge."
        ),
    )
    return values.expand(count).numpy()


@dataclass(frozen=True, repr=False)
class RootResistance(TabulatedSpace):
    """The nodes of ``graph``, with the square root of the effective resistance between them."""

    graph: Graph

    validity = Validity.HILBERTIAN

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.graph.size

    @property
    def _keeps_whole_rows(self) -> bool:
        # Every target costs a solve of its own.
        return False

    @cached_property
    def _factor(self) -> Any:
        """The Laplacian, made invertible by tying one node of each component to the ground."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        weights = self.graph.weights
        degrees = weights.sum(1)
        # The best connected node keeps potentials small, and so their differences accurate.
        order = np.argsort(-degrees, kind="stable")
        grounded = order[np.unique(self.graph.components[order], return_index=True)[1]]
        degrees[grounded] = np.where(degrees[grounded] > 0, 2 * degrees[grounded], 1)
        laplacian = sparse.csc_array(sparse.diags(degrees) - weights)
        return splu(laplacian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    @cached_property
    def _own_potentials(self) -> np.ndarray:
        return np.full(self.size, np.nan)

    def _potentials(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The potential at each target when a unit current enters at each source."""
        found = np.empty((len(sources), len(targets)))
        for part in spans(0, len(sources), _SOLVE_COLUMNS):
            entries = sources[part], np.arange(part.stop - part.start)
            currents = np.zeros((self.size, part.stop - part.start), order="F")
            currents[entries] = 1
            potentials = self._factor.solve(currents)
            self._own_potentials[sources[part]] = potentials[entries]
            found[part] = potentials[targets].T
        return found

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        own, components = self._own_potentials, self.graph.components
        mutual = self._potentials(sources, targets)
        self._potentials(targets[np.isnan(own[targets])], targets[:0])
        resistance = (own[sources, None] - mutual) + (own[targets] - mutual)
        resistance[sources[:, None] == targets] = 0
        resistance[components[sources, None] != components[targets]] = np.inf
        # Only rounding can make a resistance negative.
        return np.sqrt(resistance.clip(0))

    def __repr__(self) -> str:
        return f"{self.graph!r}.chordal"
