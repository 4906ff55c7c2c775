"""The directed edges of a graph, on which a function is a flow."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.transforms import outside_transforms
from ...inputs import as_floats, require_choice, require_rows
from ..spectra.hodge import HodgeSpectrum
from .graph import Graph
from .indexed import ComponentSpace

_PARTS = ("gradient", "curl", "harmonic")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class GraphEdges(ComponentSpace):
    """The edges of a graph, for flows such as traffic or currents. A point is ``(tail, head)``.

    ``IntrinsicMaternKernel`` takes the Hodge Laplacian of the graph with its triangles (Yang, Borovitskiy and
    Isufi, 2024), which ignores the weights. A flow changes its sign when an edge is turned round. The
    distance is the shortest path between the edges' midpoints, whatever their directions.

    Every flow is the sum of a gradient of values at the nodes, a curl that circles triangles, and a harmonic
    flow round holes. Add up a ``ScaleKernel`` for each ``part`` to learn how much there is of each.

    :param graph: A ``Graph``, or a networkx graph.
    :param triangles: The triples of nodes ``(T, 3)`` that are filled in, as points of the graph. By default
        all that three edges join.
    :param part: ``"gradient"``, ``"curl"`` or ``"harmonic"`` for only those flows. It takes a dense
        eigendecomposition, so suits a few thousand edges.
    :raises ValueError: Naming the row of a triangle that lacks an edge.
    """

    graph: Graph
    #: As indices into the graph's ``nodes``, in rising order.
    triangles: Tensor
    part: str | None

    size_class = "finite"

    def __init__(self, graph: Any, triangles: Any = None, *, part: str | None = None) -> None:
        require_choice(part, "part", (*_PARTS, None))
        self._define(graph=graph if isinstance(graph, Graph) else Graph(graph), part=part)
        if not self.size:
            raise ValueError(f"{self.graph!r} has no edges.")
        if triangles is None:
            self._define(triangles=torch.from_numpy(self._cliques()))
            return
        corners = as_floats(triangles, "triangles").cpu().double()
        if corners.numel() and corners.shape[1:] != (3,):
            raise ValueError(f"triangles must have shape (T, 3), not {tuple(corners.shape)}.")
        corners = self.graph.prepare(corners.reshape(-1, 3, 1))[..., 0].long().sort().values
        complete = (self._numbers(corners, corners.roll(1, 1)) >= 0).all(1)
        require_rows(complete, "triangles", lambda _: "lacks an edge. Add it to the graph.")
        self._define(triangles=corners.unique(dim=0) if len(corners) else corners)

    @property
    def size(self) -> int:
        """The number of edges."""
        return len(self.graph.edges)

    @property
    def width(self) -> int:
        return 2

    def all_points(self) -> Tensor:
        """Every edge once, in the order and the direction of the graph's ``edges``.

        :return: ``(size, 2)``, in float64 on the CPU.
        """
        return self.graph.all_points()[self.graph.edges, 0]

    @cached_property
    def _keys(self) -> Tensor:
        with outside_transforms(), torch.inference_mode(False):
            return self.graph.edges[:, 0] * self.graph.size + self.graph.edges[:, 1]

    def _numbers(self, tails: Tensor, heads: Tensor) -> Tensor:
        """The edge between each two nodes, or -1."""
        keys, known = (
            tails.minimum(heads) * self.graph.size + tails.maximum(heads),
            self._keys.to(tails.device),
        )
        places = torch.searchsorted(known, keys.contiguous()).clamp_max(self.size - 1)
        return places.where(known[places] == keys, -1)

    def _cliques(self) -> np.ndarray:
        from scipy import sparse

        first, second = self.graph.edges.numpy().T
        later = sparse.csr_array((np.ones(self.size), (first, second)), (self.graph.size,) * 2)
        edges, third = (later[first] * later[second]).nonzero()
        return np.stack((first[edges], second[edges], third), 1)

    def incidence(self) -> tuple[Any, Any]:
        """The matrices that give a flow's net inflow at each node, and its circulation round each triangle.

        :return: Two SciPy arrays, with a column for each row of ``all_points()``.
        """
        from scipy import sparse

        def signed(columns: np.ndarray, signs: list[float], width: int) -> Any:
            rows = np.arange(len(columns)).repeat(len(signs))
            return sparse.csr_array(
                (np.tile(signs, len(columns)), (rows, columns.ravel())), (len(columns), width)
            )

        sides = self._numbers(self.triangles, self.triangles.roll(-1, 1)).numpy()
        return signed(self.graph.edges.numpy(), [-1, 1], self.graph.size).T, signed(
            sides, [1, 1, -1], self.size
        )

    def prepare(self, x: Tensor) -> Tensor:
        """The edge's number, and -1 if it is turned round or else 1.

        :meta private:
        """
        self._check_width(x, "A point is the two nodes of an edge. ")
        tails, heads = map(self.graph.prepare, x.detach().chunk(2, -1))
        numbers = self._numbers(tails[..., 0].long(), heads[..., 0].long()).to(x.dtype)
        require_rows(numbers >= 0, "the points", lambda row: f"holds {x[row].tolist()}, which no edge joins.")
        return torch.cat((numbers.unsqueeze(-1), (heads - tails).sign()), -1)

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        i, j = x[..., 0].long(), y[..., 0].long()
        ends, lengths = self.graph.edges.to(x), self.graph.edge_lengths.to(x)
        between = self.graph.prepared_distance(ends[i][..., None, None], ends[j][..., None, :, None])
        return (between.amin((-2, -1)) + (lengths[i] + lengths[j]) / 2) * (i != j)

    def random(self, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        rows = torch.randint(self.size, (n,), **options)
        return self.all_points().to(rows.device, self.graph.random(0, dtype=dtype).dtype)[rows]

    def spectrum(self, eigenpairs: int | None = None) -> HodgeSpectrum:
        """The Hodge Laplacian, for ``IntrinsicMaternKernel``.

        :param eigenpairs: How many of the lowest eigenpairs to keep; by default nothing is truncated.
        :meta private:
        """
        if eigenpairs is not None and self.part is not None:
            raise ValueError("A part of the flows has all its eigenvectors. Leave out eigenpairs=.")
        return HodgeSpectrum(self, eigenpairs)

    def __repr__(self) -> str:
        part = f", part={self.part!r}" if self.part else ""
        return f"GraphEdges(<{self.size:,} edges, {len(self.triangles):,} triangles>{part})"
