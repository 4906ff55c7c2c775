"""The nearest orthogonal matrix, and the logarithm of an orthogonal or a unitary one."""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from ..compute.transforms import host_values, refuse_trace
from .batched import in_batches
from .implicit import is_followed, with_derivatives


def skew_part(matrices: Tensor) -> Tensor:
    """Half the difference of matrices and their conjugate transposes."""
    return (matrices - matrices.conj_physical().mT) / 2


def matrix_exp(matrices: Tensor) -> Tensor:
    """``torch.linalg.matrix_exp``, for any memory layout."""
    return torch.linalg.matrix_exp(matrices.contiguous())


def nearest_orthogonal(matrices: Tensor, *, proper: bool = False) -> Tensor:
    """One of the nearest orthogonal matrices, or of the nearest rotations if they must be ``proper``."""
    left, sizes, right = torch.linalg.svd(matrices.detach())
    if proper:
        sign = torch.linalg.det(left @ right).sign().unsqueeze(-1)
        signs = torch.cat((torch.ones_like(sizes[..., 1:]), sign), -1)
        left, sizes = left * signs.unsqueeze(-2), sizes * signs
    if not is_followed(matrices):
        return left @ right
    stiffness = (sizes.unsqueeze(-1) + sizes.unsqueeze(-2)) / 2
    # Where several are equally near there is no derivative, and the choice is held.
    stiffness = stiffness.masked_fill(stiffness <= 0, torch.inf)
    diagonal = left.mT @ matrices @ right.mT
    turn = with_derivatives(
        torch.zeros_like(left), lambda turn: skew_part(matrix_exp(-turn) @ diagonal) / stiffness, matrices
    )
    return left @ matrix_exp(turn) @ right


def _real_log(rotation: np.ndarray) -> np.ndarray:
    form, basis = scipy.linalg.schur(rotation)
    sines, cosines = form.diagonal(-1), form.diagonal()
    in_plane = sines != 0
    angles = np.diag(np.where(in_plane, np.arctan2(sines, cosines[1:]), 0), -1)
    # A half turn shows as two separate axes that are reversed.
    reversed_axes = np.flatnonzero((cosines < 0) & ~np.append(in_plane, False) & ~np.append(False, in_plane))
    angles[reversed_axes[1::2], reversed_axes[::2]] = np.pi
    return basis @ (angles - angles.T) @ basis.T


def _traceless_log(unitary: np.ndarray) -> np.ndarray:
    form, basis = scipy.linalg.schur(unitary)
    angles = np.angle(form.diagonal())
    # Whole turns in the sum come off the angles at that end.
    turns = round(angles.sum() / (2 * np.pi))
    angles[np.argsort(-turns * angles)[: abs(turns)]] -= 2 * np.pi * np.sign(turns)
    return (basis * (1j * angles)) @ basis.conj().T


def group_log(matrices: Tensor) -> Tensor:
    """A shortest traceless logarithm of rotations, or of unitary matrices of determinant one.

    It comes from Schur's form, which torch lacks. Eigenvectors would mix near a half turn.
    """
    refuse_trace("the logarithm of a matrix")
    log = _traceless_log if matrices.is_complex() else _real_log
    given = host_values(matrices)
    found = np.array([log(matrix) for matrix in given.reshape(-1, *given.shape[-2:])], given.dtype)
    logs = torch.from_numpy(found.reshape(given.shape)).to(matrices.device)
    if not is_followed(matrices):
        return logs
    axes = in_batches(lambda part: torch.linalg.eigh(part).eigenvectors, logs * -1j)
    inverse = axes.conj_physical().mT
    angles = (inverse @ (logs * -1j) @ axes).diagonal(dim1=-2, dim2=-1).real
    rows, columns = angles.unsqueeze(-1), angles.unsqueeze(-2)
    slopes = torch.exp((rows + columns) * -0.5j) / torch.sinc((rows - columns) / (2 * torch.pi))

    def correction(logs: Tensor) -> Tensor:
        misfit = (matrices - matrix_exp(logs)).to(axes.dtype)
        step = axes @ (slopes * (inverse @ misfit @ axes)) @ inverse
        return step if matrices.is_complex() else step.real

    return with_derivatives(logs, correction, matrices)
