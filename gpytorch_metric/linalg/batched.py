"""Decompositions of many small matrices, in the forms that cuSOLVER takes as one batch.

It loops over the matrices of a QR decomposition, and over those of an SVD above 32 x 32. Its ``eigh`` takes
any size, but fails on some 32,000 matrices at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..compute.sizes import largest_batched_svd
from .cholesky import factor_corner, require_sound

_MATRICES_AT_ONCE = 2**14


def in_batches(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """``function(matrices)``, for one that calls ``eigh`` and treats each matrix on its own."""
    batch = matrices.shape[:-2]
    if batch.numel() <= _MATRICES_AT_ONCE:
        return function(matrices)
    parts = matrices.flatten(0, -3).split(_MATRICES_AT_ONCE)
    return torch.cat([function(part) for part in parts]).unflatten(0, batch)


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """``torch.linalg.eigh`` of any number of real matrices."""

    def stacked(part: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(part)
        return torch.cat((values.unsqueeze(-2), vectors), -2)

    both = in_batches(stacked, matrices)
    return both[..., 0, :], both[..., 1:, :]


def noisy_factor(gram: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factors of ``gram + diag(noise)``, and whether each pivot is sound."""
    noisy = gram.clone()
    diagonal = noisy.diagonal(dim1=-2, dim2=-1).add_(noise)
    return factor_corner(noisy, diagonal)


def require_sound_rows(sound: Tensor, rows: Tensor) -> None:
    """Raise the error of a whole factor, with the first of the data's ``rows`` whose pivot is not sound."""
    if not sound.all():
        require_sound(sound.new_zeros(1), int(rows[~sound][0]), torch.float64)


def _dilation(matrices: Tensor) -> Tensor:
    """``[[0, M], [M', 0]]``, whose eigenvalues are plus and minus the singular values, as accurately."""
    zeros = torch.zeros_like(matrices)
    return torch.cat((torch.cat((zeros, matrices), -1), torch.cat((matrices.mH, zeros), -1)), -2)


def singular_values(matrices: Tensor) -> Tensor:
    """The singular values of square matrices, in descending order."""
    size = matrices.shape[-1]
    if size <= largest_batched_svd(matrices.device):
        return torch.linalg.svdvals(matrices)
    return in_batches(torch.linalg.eigvalsh, _dilation(matrices))[..., size:].flip(-1).abs()


def polar_factors(matrices: Tensor) -> Tensor:
    """The nearest orthogonal matrices to invertible real ones."""
    size = matrices.shape[-1]
    if size <= largest_batched_svd(matrices.device):
        left, _, right = torch.linalg.svd(matrices)
        return left @ right
    left, right = eigh(_dilation(matrices))[1][..., size:].flip(-1).split(size, -2)
    # Rounding mixes the eigenvectors of small singular values with those of their negatives.
    return orthonormalised(left) @ orthonormalised(right).mT


def orthonormalised(matrices: Tensor) -> Tensor:
    """Gram-Schmidt on the columns, which makes standard normal matrices uniform."""
    basis = matrices[..., :0]
    for column in matrices.split(1, -1):
        # The second pass removes what rounding left of the earlier columns.
        for _ in range(2):
            column = column - basis @ (basis.mH @ column)
            column = column / column.abs().amax(-2, keepdim=True)
        basis = torch.cat((basis, column / torch.linalg.vector_norm(column, dim=-2, keepdim=True)), -1)
    return basis
