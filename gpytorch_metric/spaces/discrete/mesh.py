"""The vertices of a triangle mesh, with distances along its surface."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.sizes import require_memory
from ...inputs import require_finite, require_rows
from ...validity import Validity
from ..euclidean import Manifold
from ..spectra.finite import Laplacian, MeshSpectrum
from .adjacency import merged_edges, symmetric_matrix
from .delaunay import delaunay_laplacian
from .indexed import TabulatedSpace, host_floats, require_indices
from .surface import MeshSurface
from .unfolding import sides, straight_lines
from .welding import Welded, welded

# Exact searches from every vertex take about a second at this size.
_EXACT_DENSE_LIMIT = 500
# The peak while straight lines are collected.
_NUMBERS_PER_FACE = 400


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Mesh(TabulatedSpace, Manifold):
    r"""The vertices of a triangle mesh, by index. The distance is that along the surface.

    Between separate pieces it is infinite. ``chordal`` is the straight-line distance in space. Faces that
    repeat another or have no three distinct vertices are ignored, and a vertex in no face stands alone. For
    points inside the faces, see ``surface``.

    The intrinsic kernel, as in `Borovitskiy et al. (2020) <https://arxiv.org/abs/2006.10160>`__, takes the
    eigenpairs of :math:`L v = \lambda M v`. Here :math:`L` is the intrinsic Delaunay Laplacian of Sharp and
    Crane (2020), and :math:`M` holds the vertices' areas.

    >>> folded = gm.Mesh([(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)], faces=[(0, 1, 2), (0, 1, 3)])
    >>> round(folded.distance(2, 3).item(), 3), round(folded.chordal.distance(2, 3).item(), 3)
    (2.0, 1.414)

    :param vertices: Coordinates, ``(V, 3)`` or ``(V, 2)``.
    :param faces: Three vertex indices for each triangle, ``(F, 3)``.
    :param exact: Use libigl's exact geodesics, which are far slower. By default a path is made of straight
        pieces that each cross a few triangles; that is a true metric, and never shorter than the exact one.
    :param weld: Take vertices at one place for one, as STL files and texture seams need. Every vertex keeps
        its number. Without it, the surface is cut wherever faces share no vertex numbers.
    :raises ValueError: Naming the row of a face that names no vertex, or of a vertex that is not finite.
    """

    vertices: Tensor
    faces: Tensor
    exact: bool
    # Meshes were not welded before this field was saved.
    weld: bool = False

    obeys_triangle_inequality = False

    def __init__(self, vertices: Any, faces: Any, *, exact: bool = False, weld: bool = True) -> None:
        vertices, faces = host_floats(vertices, "vertices"), host_floats(faces, "faces")
        if vertices.dim() != 2 or vertices.shape[1] not in (2, 3):
            raise ValueError(f"vertices must have shape (V, 3) or (V, 2), not {tuple(vertices.shape)}.")
        if faces.dim() != 2 or faces.shape[1] != 3 or not len(faces):
            raise ValueError(
                f"faces must have shape (F, 3), not {tuple(faces.shape)}. Split polygons into triangles."
            )
        require_finite(vertices, "vertices", row_dims=1)
        require_indices(faces, len(vertices), "faces", "a vertex index")
        faces = faces.long().contiguous()
        self._define(vertices=vertices.contiguous(), faces=faces, exact=bool(exact), weld=bool(weld))
        if not len(self._welded.faces):
            raise ValueError(
                f"Row 0 of faces names a vertex twice, or two at one place: {faces[0].tolist()}. No face has "
                "three distinct vertices, so there is no surface."
            )
        if exact:
            self._require_surface()

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of vertices."""
        return len(self.vertices)

    @property
    def embedding_width(self) -> int:
        return self.vertices.shape[1]

    @cached_property
    def validity(self) -> Validity:  # type: ignore[override]
        """Exact for up to 2,500 vertices. A larger mesh is refuted on a sample, or unknown."""
        return self._classified()

    def spectrum(self, eigenpairs: int | None = None) -> MeshSpectrum:
        """The Laplacian of the surface, for ``IntrinsicMaternKernel``.

        :param eigenpairs: How many of the lowest eigenpairs to keep; by default nothing is truncated.
        :meta private:
        """
        return MeshSpectrum(self, eigenpairs)

    @cached_property
    def surface(self) -> MeshSurface:
        """This mesh as a :class:`MeshSurface`, whose points lie anywhere in its faces."""
        return MeshSurface(self)

    def laplacian(self) -> Laplacian:
        """The intrinsic Delaunay Laplacian of the vertices that are in a face.

        :meta private:
        """
        same, faces, _ = self._welded
        used = np.unique(faces)
        ranks = np.full(self.size, -1)
        ranks[used] = np.arange(len(used))
        alone = np.unique(same[ranks[same] < 0])
        ranks[alone] = len(used) + np.arange(len(alone))
        return Laplacian(*delaunay_laplacian(self._in_space[used], ranks[faces]), ranks[same])

    @cached_property
    def _welded(self) -> Welded:
        return welded(self._in_space, self.faces.numpy(), self.weld)

    def embed_prepared(self, x: Tensor) -> Tensor:
        return self.vertices.to(x)[x[..., 0].long()]

    @property
    def _is_dense(self) -> bool:
        return self.size <= _EXACT_DENSE_LIMIT if self.exact else super()._is_dense

    @cached_property
    def _in_space(self) -> np.ndarray:
        return np.pad(self.vertices.numpy(), ((0, 0), (0, 3 - self.embedding_width)))

    @cached_property
    def _lines(self) -> Any:
        purpose = f"Finding paths on {len(self.faces):,} faces"
        require_memory(_NUMBERS_PER_FACE * len(self.faces), self.vertices, purpose, "Use a coarser mesh.")
        same, faces, rows = self._welded
        pairs, lengths = straight_lines(self._in_space, faces)
        if len(rows) < len(self.faces):
            # A face that has collapsed to an edge still joins its ends.
            ends = same[sides(np.delete(self.faces.numpy(), rows, 0))]
            more = np.linalg.norm(self._in_space[ends[:, 0]] - self._in_space[ends[:, 1]], axis=1)
            pairs, lengths, _ = merged_edges(
                np.concatenate((pairs, ends)), np.append(lengths, more), self.size
            )
        return symmetric_matrix(pairs, lengths, self.size)

    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        from scipy.sparse.csgraph import dijkstra

        sources, targets = self._welded.same[sources], self._welded.same[targets]
        distances = dijkstra(self._lines, indices=sources)[:, targets]
        if self.exact:
            for source, row in zip(sources, distances, strict=True):
                # libigl fails on vertices that it cannot reach.
                reached = np.isfinite(row) & (targets != source)
                if reached.any():
                    row[reached] = self._exact_search(source, targets[reached])
        return distances

    def _exact_search(self, source: int, targets: np.ndarray) -> np.ndarray:
        try:
            igl = importlib.import_module("igl")
        except ImportError as error:
            raise ImportError("Mesh(exact=True) needs libigl: pip install libigl.") from error

        # libigl's tolerances are absolute.
        extent = np.ptp(self._in_space, axis=0).max()
        vertices, faces = self._in_space / extent, self._welded.faces
        return igl.exact_geodesic(vertices, faces, VS=np.array([source]), VT=targets) * extent

    def _require_surface(self) -> None:
        """libigl checks none of this, and without it can crash or return zeros."""
        faces = self.faces.numpy()
        a, b, c = self._in_space[faces.T]
        longest = np.max([((p - q) ** 2).sum(1) for p, q in ((a, b), (b, c), (c, a))], 0)
        has_area = np.linalg.norm(np.cross(b - a, c - a), axis=1) > 1e-5 * longest
        remedy = "Repair the mesh, or leave out exact=True."
        require_rows(torch.from_numpy(has_area), "faces", lambda _: f"has next to no area. {remedy}")
        sound, (_, faces, rows) = np.ones(len(faces), bool), self._welded
        _, edge, uses = np.unique(np.sort(sides(faces)), axis=0, return_inverse=True, return_counts=True)
        sound[rows] = (uses[edge].reshape(-1, 3) <= 2).all(1)
        require_rows(
            torch.from_numpy(sound),
            "faces",
            lambda _: f"has an edge that more than two faces share. {remedy}",
        )
        require_rows(
            torch.from_numpy(_fans(faces, edge.ravel(), self.size) <= 1),
            "vertices",
            lambda _: f"is a pinch: faces meet there that no edge joins. {remedy}",
        )

    def __repr__(self) -> str:
        return f"Mesh(<{self.size:,} vertices, {len(self.faces):,} faces>)"


def _fans(faces: np.ndarray, edge_of_side: np.ndarray, size: int) -> np.ndarray:
    """For each vertex, the number of groups of faces round it that shared edges hold together."""
    from scipy.sparse.csgraph import connected_components

    # Link the corner at each end of a side with that end of its edge.
    ends, corners = sides(faces), sides(np.arange(faces.size).reshape(-1, 3))
    edge_ends = faces.size + 2 * edge_of_side[:, None] + (ends > ends[:, ::-1])
    links = np.stack((corners.ravel(), edge_ends.ravel()), 1)
    labels = connected_components(symmetric_matrix(links, np.ones(len(links)), links.max() + 1))[1]
    return np.bincount(faces.ravel()[np.unique(labels[: faces.size], return_index=True)[1]], minlength=size)
