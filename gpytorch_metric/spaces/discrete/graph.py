"""Undirected graphs, with the shortest-path distance and the square root of the resistance."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_host_memory, spans
from ...inputs import keeps_labels, require_rows, require_whole
from ...inputs.labels import aligned, axes_of
from ...validity import Validity
from ..base import Space
from ..spectra.finite import GraphSpectrum
from .adjacency import merged_directions, merged_edges, require_entries, symmetric_matrix, upper_triangle
from .indexed import TabulatedSpace, host_floats
from .networks import is_network, read_network
from .node_labels import Labels, listed, numbering, numbers_of, read_edges

# Right-hand sides in one sparse solve: more fall out of the cache.
_SOLVE_COLUMNS = 16
# What the matrices and one search hold for a node without edges.
_NUMBERS_PER_NODE = 16


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Graph(TabulatedSpace):
    """The nodes of an undirected graph. The distance is the length of the shortest path.

    Between components it is infinite, and kernels are zero. ``chordal`` is the square root of the effective
    resistance. Where the nodes are whole numbers, those are the points; for other labels see :meth:`points`.

    The intrinsic kernel takes the Laplacian :math:`D - W` of the weights :math:`W`, whose row sums are on the
    diagonal of :math:`D`, as in `Borovitskiy et al. (2021) <https://arxiv.org/abs/2010.15538>`__.

    >>> roads = gm.Graph.from_edges([("mill", "bridge"), ("bridge", "inn")], lengths=[120.0, 340.0])
    >>> roads.distance(roads.points(["mill"]), roads.points(["inn"])).item()
    460.0

    :param network: A networkx graph. Of two opposite edges, the shorter length and the larger weight count.
    :param weights: How strongly each edge connects: its conductance. By default, one over its length. It is
        a symmetric matrix, dense or sparse, with 0 for no edge; with a ``network``, the name of an attribute
        of its edges, by default ``"weight"`` if they have that.
    :param lengths: The length of each edge, likewise, by default ``"length"`` or one over its weight. A zero
        that a sparse matrix stores both ways is an edge of length zero, unless its diagonal stores zeros too.
    :raises ValueError: For a matrix that is not symmetric, or a value that is negative or not finite.
    :raises TypeError: If a matrix is passed without its name, or beside a networkx graph.
    """

    size: int
    #: Each edge once, ``(E, 2)``, as indices into ``nodes`` with the lower first.
    edges: Tensor
    edge_weights: Tensor
    edge_lengths: Tensor
    labels: Labels | None = None

    obeys_triangle_inequality = True

    def __init__(self, network: Any = None, *, weights: Any = None, lengths: Any = None) -> None:
        if network is None and is_network(weights) and lengths is None:
            network, weights = weights, None
        if is_network(network):
            self._define(
                **_read_list(**read_network(network, weights, lengths), directed=network.is_directed())
            )
            return
        if network is not None or (weights is None and lengths is None):
            raise TypeError(
                "Graph takes a networkx graph, or matrices by name: weights=, lengths= or both. For a list "
                "of edges, use from_edges."
            )
        self._define(**_read_matrices(weights, lengths))

    @classmethod
    def from_edges(
        cls,
        edges: Any,
        *,
        weights: Any = None,
        lengths: Any = None,
        size: int | None = None,
        nodes: Any = None,
    ) -> Graph:
        """A graph from a list of its edges, each listed once.

        Of parallel edges, the weights add up and the shortest length counts. The nodes are those that occur,
        except that numbers which fill half of the range from 0 count as indices, with the gaps as lone nodes.

        :param edges: Pairs of nodes ``(E, 2)``: whole numbers of any size, or any labels that can be hashed.
        :param weights: A number, or one for each edge. By default, one over the length.
        :param lengths: Likewise; by default one over the weight, or else one. An edge of length zero and no
            weight makes its ends one node to kernels.
        :param size: The number of nodes, if they are numbered from 0 and some have no edges.
        :param nodes: All the nodes, if they have labels and some have no edges.
        :return: The graph.
        :raises ValueError: Naming the row of an unknown node, a weight that is not positive, or a length
            that is negative.
        :raises MemoryError: If there are too many nodes to hold.
        """
        if is_network(edges):
            return cls(edges, weights=weights, lengths=lengths)
        if size is not None:
            require_whole(size, "size")
            require_host_memory(_NUMBERS_PER_NODE * size, f"A graph of {size:,} nodes", "Leave out size=.")
        graph = cls.__new__(cls)
        graph._define(**_read_list(edges, nodes, weights, lengths, size))
        return graph

    @property
    def nodes(self) -> list[Hashable]:
        """The nodes' labels, in the order of ``all_points()`` and of the rows of ``weights``."""
        return list(range(self.size)) if self.labels is None else listed(self.labels)

    @keeps_labels
    def points(self, nodes: Any) -> Tensor:
        """The points that stand for some nodes.

        :param nodes: Their labels, in a list or a column.
        :return: ``(n, 1)``, in float64 on the CPU.
        :raises ValueError: Naming the row of a label that is not a node.
        :raises TypeError: For one label that is not in a list.
        """
        if isinstance(nodes, str):
            raise TypeError(f"Pass a list of nodes, such as [{nodes!r}].")
        return self.all_points()[numbers_of(listed(nodes), self._numbers, "the nodes")[:, 0]]

    @cached_property
    def _numbers(self) -> dict[Hashable, int]:
        return numbering(self.nodes)

    @cached_property
    def ids(self) -> Tensor | None:
        return torch.from_numpy(self.labels.astype(float)) if isinstance(self.labels, np.ndarray) else None

    def prepare(self, x: Tensor) -> Tensor:
        try:
            return super().prepare(x)
        except ValueError as error:
            if isinstance(self.labels, tuple):
                raise ValueError(
                    f"{error} This graph's nodes have labels: pass graph.points(labels)."
                ) from None
            raise

    def circuit(self) -> tuple[np.ndarray, Any]:
        """Each node's number once edges of infinite weight are contracted, and the weights then.

        :meta private:
        """
        from scipy.sparse.csgraph import connected_components

        edges, weights = self.edges.numpy(), self.edge_weights.numpy()
        shorted = symmetric_matrix(edges[np.isinf(weights)], weights[np.isinf(weights)], self.size)
        count, nodes = connected_components(shorted, directed=False)
        apart = nodes[edges[:, 0]] != nodes[edges[:, 1]]
        return nodes.astype(np.int64), symmetric_matrix(nodes[edges[apart]], weights[apart], count)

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
        """The number of each node's connected component, ``(size,)``."""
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
        """The Laplacian of the weights, for ``IntrinsicMaternKernel``.

        :param normalized: Whether to divide by the degrees.
        :param eigenpairs: How many of the lowest eigenpairs to keep; by default nothing is truncated.
        :meta private:
        """
        return GraphSpectrum(self, eigenpairs, normalized)

    @cached_property
    def _lengths(self) -> Any:
        return self.lengths

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        from scipy.sparse.csgraph import dijkstra

        return dijkstra(self._lengths, indices=sources)[:, targets]

    def __repr__(self) -> str:
        return f"Graph(<{self.size:,} nodes, {len(self.edges):,} edges>)"


def _reciprocal(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 1 / abs(values)


def _tensors(edges: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> dict[str, Tensor]:
    return {
        "edges": torch.from_numpy(edges.astype(np.int64)),
        "edge_weights": torch.from_numpy(weights.astype(float)),
        "edge_lengths": torch.from_numpy(lengths),
    }


def _read_list(
    edges: Any, nodes: Any, weights: Any, lengths: Any, size: int | None = None, directed: bool = False
) -> dict[str, Any]:
    """The fields of a graph, from a list of its edges."""
    rows = axes_of(edges)[:1]
    weights, lengths = aligned(weights, rows, "weights"), aligned(lengths, rows, "lengths")
    pairs, size, labels = read_edges(edges, nodes, size)
    long = None if lengths is None else _edge_values(lengths, "lengths", len(pairs), allowed=True)
    if weights is None and long is not None:
        strong = _reciprocal(long)
    else:
        shorted = False if long is None else long == 0
        strong = _edge_values(1.0 if weights is None else weights, "weights", len(pairs), shorted)
    real = pairs[:, 0] != pairs[:, 1]
    merge = merged_directions if directed else merged_edges
    merged = merge(pairs[real], (1 / strong if long is None else long)[real], size, strong[real])
    return {"size": size, "labels": labels, **_tensors(*merged)}


def _read_matrices(weights: Any, lengths: Any) -> dict[str, Any]:
    if lengths is None:
        strong = upper_triangle(weights, "weights")[0]
        return {
            "size": strong.shape[0],
            **_tensors(np.stack(strong.nonzero(), 1), 1 / strong.data, strong.data),
        }
    long, zeros = upper_triangle(lengths, "lengths")
    present = (long > 0) + zeros
    if weights is not None:
        strong = upper_triangle(weights, "weights")[0]
        if strong.shape != long.shape:
            raise ValueError(f"weights has shape {strong.shape}, and lengths {long.shape}. They must match.")
        present = (long > 0) + zeros * (strong > 0)
        odd = (present != (strong > 0)).tocoo()
        fault = "and of lengths disagree on whether there is an edge to node {column}. Give it in both."
        require_entries(~odd.data, odd, "weights", fault)
    edges = np.stack(present.sorted_indices().nonzero(), 1)
    values = long[*edges.T] if len(edges) else long.data
    return {
        "size": long.shape[0],
        **_tensors(edges, values, _reciprocal(values) if weights is None else strong.data),
    }


def _edge_values(values: Any, name: str, count: int, allowed: np.ndarray | bool) -> np.ndarray:
    """Positive numbers. Where a short circuit is ``allowed``, lengths may be zero and weights infinite."""
    values = host_floats(values, name)
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"There are {count} edges, but {name} has shape {tuple(values.shape)}. Give one for each."
        )
    numbers = values.expand(count).numpy()
    limit, faults = (0, "negative") if name == "lengths" else (np.inf, "negative, zero")
    require_rows(
        torch.from_numpy(((numbers > 0) & np.isfinite(numbers)) | ((numbers == limit) & allowed)),
        name,
        lambda row: f"is {numbers[row]:g}: {faults} or not finite. Make it positive, or drop the edge.",
    )
    return numbers


@dataclass(frozen=True, repr=False)
class RootResistance(TabulatedSpace):
    """The nodes of ``graph``, with the square root of the effective resistance between them."""

    graph: Graph

    validity = Validity.HILBERTIAN

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.graph.size

    @property
    def ids(self) -> Tensor | None:
        return self.graph.ids

    @cached_property
    def _circuit(self) -> tuple[np.ndarray, Any]:
        return self.graph.circuit()

    @property
    def _keeps_whole_rows(self) -> bool:
        # Every target costs a solve of its own.
        return False

    @cached_property
    def _factor(self) -> Any:
        """The Laplacian, made invertible by tying one node of each component to the ground."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        nodes, weights = self._circuit
        components = self.graph.components[np.unique(nodes, return_index=True)[1]]
        degrees = weights.sum(1)
        # The best connected node keeps potentials small, and so their differences accurate.
        order = np.argsort(-degrees, kind="stable")
        grounded = order[np.unique(components[order], return_index=True)[1]]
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
            currents = np.zeros((self._factor.shape[0], part.stop - part.start), order="F")
            currents[entries] = 1
            potentials = self._factor.solve(currents)
            self._own_potentials[sources[part]] = potentials[entries]
            found[part] = potentials[targets].T
        return found

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        at_itself, components = self._own_potentials, self.graph.components
        apart = components[sources, None] != components[targets]
        sources, targets = (self._circuit[0][side] for side in (sources, targets))
        mutual = self._potentials(sources, targets)
        self._potentials(targets[np.isnan(at_itself[targets])], targets[:0])
        resistance = (at_itself[sources, None] - mutual) + (at_itself[targets] - mutual)
        resistance[sources[:, None] == targets] = 0
        resistance[apart] = np.inf
        # Only rounding can make a resistance negative.
        return np.sqrt(resistance.clip(0))

    def __repr__(self) -> str:
        return f"{self.graph!r}.chordal"
