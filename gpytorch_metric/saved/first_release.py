"""The intrinsic kernels of version 0.1 on graphs and meshes, by which its checkpoints are told apart.

They forgot what they truncated, counted doubled faces, and gave a vertex in no face a share of the variance.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import ScaleKernel
from torch import Tensor, nn

from ..compute.sizes import require_host_memory
from ..kernels.intrinsic import IntrinsicMaternKernel
from ..linalg.eigenpairs import lowest_eigenpairs, peak_entries
from ..spaces import EigenSpace, Graph, Mesh
from ..spaces.discrete.delaunay import delaunay_laplacian
from ..spaces.spectra.finite import Laplacian

_TRUNCATED_ABOVE, _EIGENPAIRS = 4000, 1000


class FormerSpace(NamedTuple):
    space: EigenSpace
    #: Each eigenfunction's mean square on the faces, if some vertices are in none.
    on_faces: Tensor | None


def _proper_faces(mesh: Mesh) -> np.ndarray:
    faces = mesh._welded.same[mesh.faces.numpy()]
    return faces[np.diff(np.sort(faces)).all(1)]


def has_doubled_faces(model: nn.Module) -> bool:
    """Whether a mesh has faces twice. They were glued in an arbitrary order, which cannot be repeated."""
    spaces = [module.space for module in model.modules() if isinstance(module, IntrinsicMaternKernel)]
    return any(
        isinstance(space, Mesh) and len(_proper_faces(space)) > len(space._welded.faces) for space in spaces
    )


def _mesh_laplacian(mesh: Mesh) -> tuple[Laplacian, int]:
    """With the vertices in no face last, as components of average mass; and the number of the others."""
    from scipy import sparse

    faces = _proper_faces(mesh)
    used = np.unique(faces)
    nodes = np.argsort(np.append(used, np.setdiff1d(np.arange(mesh.size), used)))
    stiffness, masses = delaunay_laplacian(mesh._in_space[used], nodes[faces])
    stiffness = sparse.csr_array(stiffness)
    stiffness.resize((mesh.size, mesh.size))
    return Laplacian(stiffness, np.pad(masses, (0, mesh.size - len(used)), "mean"), nodes), len(used)


def _former_space(kernel: IntrinsicMaternKernel) -> FormerSpace | None:
    from scipy import sparse

    space, eigenpairs = kernel.space, kernel.spectrum_options.get("eigenpairs")
    if isinstance(space, Mesh):
        laplacian, used = _mesh_laplacian(space)
    elif isinstance(space, Graph):
        laplacian = space.spectrum(bool(kernel.spectrum_options.get("normalized"))).laplacian()
        used = len(laplacian.masses)
    else:
        return None
    masses, size = laplacian.masses, len(laplacian.masses)
    count = min(eigenpairs or (size if size <= _TRUNCATED_ABOVE else _EIGENPAIRS), size)
    require_host_memory(peak_entries(size, count), "Checking a checkpoint of version 0.1", "Fit anew.")
    scaling = sparse.diags_array(masses**-0.5)
    values, vectors = lowest_eigenpairs(sparse.csr_array(scaling @ laplacian.stiffness @ scaling), count)
    on_faces = np.einsum("ij,ij->j", vectors[:used], vectors[:used]) * masses.sum() / masses[:used].sum()
    vectors *= np.sqrt(masses.sum() / masses)[:, None]

    def eigenfunctions(x: Tensor) -> Tensor:
        return x.new_tensor(vectors[laplacian.nodes[space.prepare(x)[..., 0].long().cpu().numpy()]])

    # Lone nodes can use up all eigenvectors. Equal eigenvalues give one kernel, whatever their value.
    values = values if values.any() else values + 1
    former = EigenSpace(values, eigenfunctions, dimension=2 if isinstance(space, Mesh) else 0)
    return FormerSpace(former, torch.from_numpy(on_faces) if used < size else None)


@torch.no_grad()
def revert_kernels(model: nn.Module) -> dict[str, Tensor]:
    """Give a copy of a model the former kernels.

    :return: By their names, the mean variance on the faces of those kernels for which it was not one.
    """
    variances = {}
    for name, kernel in model.named_modules():
        if isinstance(kernel, IntrinsicMaternKernel) and (former := _former_space(kernel)):
            space, weights = former.space, kernel._weights()
            kernel.space, kernel.spectrum_options = space, {}
            if former.on_faces is not None:
                shares = weights.log(space.eigenvalues.to(weights.lengthscale), space.dimension).softmax(-1)
                variances[name] = shares @ former.on_faces.to(shares)
    return variances


@torch.no_grad()
def keep_variances(model: nn.Module, variances: dict[str, Tensor]) -> None:
    """Move the variances of ``revert_kernels`` into output scales, to keep the predictions on the faces."""
    for name, variance in variances.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, ScaleKernel):
            parent.outputscale = parent.outputscale * variance.to(parent.outputscale)
        else:
            warnings.warn(
                f"In version 0.1, vertices in no face left {name} a variance of {variance.min().item():.2g} "
                "on the faces. It is now 1, which changes the predictions: fit the model again.",
                stacklevel=2,
            )
