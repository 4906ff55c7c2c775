"""Points inside the faces of a mesh, by their barycentric weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.norms import rowwise_l2
from ...inputs import as_floats, keeps_labels, require_rows
from ..euclidean import Manifold
from ..spectra.finite import SurfaceSpectrum
from .indexed import ComponentSpace, require_indices

# How far weights may be from adding up to one, and below zero: what a file's six digits leave.
_WEIGHT_SLACK = 1e-4


@dataclass(frozen=True, repr=False)
class MeshSurface(ComponentSpace, Manifold):
    """The whole surface of a mesh, as ``mesh.surface`` gives it. A point is ``(face, w0, w1, w2)``.

    The weights are those of the face's three vertices. ``IntrinsicMaternKernel`` gives the mesh's functions,
    linear in each face, and ``chordal`` is the straight-line distance in space. The distance along the
    surface is straight within a face; a path to another leaves and arrives through corners, so it can be too
    long by the two faces' sizes.

    :param mesh: A ``Mesh``.
    """

    mesh: Any

    obeys_triangle_inequality = False

    @property
    def width(self) -> int:
        return 4

    @property
    def embedding_width(self) -> int:
        return self.mesh.embedding_width

    @keeps_labels
    def points(self, faces: Any, weights: Any) -> Tensor:
        """Points from what a closest-point or ray query returns.

        :param faces: The row of each point's face in the mesh's ``faces``, ``(..., n)``.
        :param weights: Its barycentric weights, ``(..., n, 3)``, which add up to one.
        :return: ``(..., n, 4)``, in float64.
        :raises ValueError: Naming the row of a face that does not exist, or of weights outside their face.
        """
        weights = as_floats(weights, "weights").double()
        faces = as_floats(faces, "faces").to(weights)
        if weights.shape != (*faces.shape, 3):
            raise ValueError(
                f"faces has shape {tuple(faces.shape)}, so weights needs {(*faces.shape, 3)}, not "
                f"{tuple(weights.shape)}. Give one face and three weights for each point."
            )
        points = torch.cat((faces.unsqueeze(-1), weights), -1)
        self.check_points(points)
        return points

    @keeps_labels
    def at_vertices(self, vertices: Any) -> Tensor:
        """The points at some of the mesh's vertices.

        :param vertices: Their numbers, ``(..., n)``.
        :return: ``(..., n, 4)``, in float64.
        :raises ValueError: Naming the row of a vertex that is in no face.
        """
        vertices = torch.atleast_1d(as_floats(vertices, "vertices"))
        require_indices(vertices.unsqueeze(-1), self.mesh.size, "vertices", "a vertex index")
        corners = self._first_corners.to(vertices.device)[vertices.long()]
        require_rows(corners >= 0, "vertices", lambda _: "is in no face, so not on the surface. Drop it.")
        return self.points(
            corners // 3, (corners % 3).unsqueeze(-1) == torch.arange(3, device=corners.device)
        )

    @cached_property
    def _first_corners(self) -> Tensor:
        corners = np.full(self.mesh.size, -1)
        used, first = np.unique(self.mesh.faces.numpy(), return_index=True)
        corners[used] = first
        return torch.from_numpy(corners)

    def prepare(self, x: Tensor) -> Tensor:
        """The three vertices, and then their weights.

        :meta private:
        """
        self._check_width(x, "A point is a face and three weights; see points() and at_vertices(). ")
        faces, weights = x[..., :1], x[..., 1:]
        require_indices(faces, len(self.mesh.faces), "the points", "a face index")
        total = weights.sum(-1, keepdim=True)
        require_rows(
            ((weights >= -_WEIGHT_SLACK) & ((total - 1).abs() <= _WEIGHT_SLACK)).all(-1),
            "the points",
            lambda row: f"has the weights {weights[row].tolist()}. They must be at least 0 and add up to 1.",
        )
        return torch.cat((self.mesh.faces.to(x)[faces[..., 0].long()], weights / total), -1)

    def _corners(self, x: Tensor) -> Tensor:
        return self.mesh.embed_prepared(x[..., :3, None])

    def embed_prepared(self, x: Tensor) -> Tensor:
        return (self._corners(x) * x[..., 3:, None]).sum(-2)

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        here, there = self.embed_prepared(x), self.embed_prepared(y)
        leaving = rowwise_l2(here.unsqueeze(-2), self._corners(x)).unsqueeze(-1)
        arriving = rowwise_l2(there.unsqueeze(-2), self._corners(y)).unsqueeze(-2)
        between = self.mesh.prepared_distance(
            x[..., :3, None, None].detach(), y[..., None, :3, None].detach()
        )
        one_face = (x[..., :3] == y[..., :3]).all(-1)
        return torch.where(one_face, rowwise_l2(here, there), (leaving + arriving + between).amin((-2, -1)))

    def random(self, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        # Uniform by area.
        draws = torch.rand(n, 3, dtype=torch.float64, **options)
        corners = torch.nn.functional.pad(self.mesh.vertices, (0, 3 - self.embedding_width))[self.mesh.faces]
        areas = (
            torch.linalg.cross(*(corners[:, 1:] - corners[:, :1]).unbind(1)).norm(dim=1).cumsum(0).to(draws)
        )
        cuts = torch.nn.functional.pad(draws[:, 1:].sort().values, (1, 0))
        weights = cuts.diff(append=torch.ones_like(cuts[:, :1]))
        points = self.points(torch.searchsorted(areas, draws[:, 0] * areas[-1]), weights)
        return points.to(dtype or torch.get_default_dtype())

    def spectrum(self, eigenpairs: int | None = None) -> SurfaceSpectrum:
        """The mesh's Laplacian, for ``IntrinsicMaternKernel``.

        :param eigenpairs: How many of the lowest eigenpairs to keep; by default nothing is truncated.
        :meta private:
        """
        return SurfaceSpectrum(self, eigenpairs)

    def __repr__(self) -> str:
        return f"{self.mesh!r}.surface"
