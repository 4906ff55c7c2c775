"""What the spaces of matrices share: flat rows, orthonormal columns and symmetric coordinates."""

from typing import Any

import torch
from torch import Tensor

from ..compute.precision import safe_dtype
from ..compute.transforms import is_readable
from ..inputs import as_floats, require_finite, require_rows
from .tolerance import TOLERANCE, tolerance

#: Subspaces of up to this many dimensions are embedded as projectors, which take its square in memory.
LARGEST_PROJECTOR = 24

FROM_MATRIX = "Convert matrices with from_matrix. "


def flat_rows(matrices: Any, rows: int, columns: int, space: object) -> Tensor:
    """Matrices ``(..., rows, columns)`` as row-major points. One matrix makes one row."""
    matrices = as_floats(matrices, "the matrices")
    if matrices.shape[-2:] != (rows, columns):
        raise ValueError(
            f"{space!r} needs matrices of shape (..., {rows}, {columns}), not {tuple(matrices.shape)}."
        )
    return torch.atleast_2d(matrices.flatten(-2))


def orthonormal_columns(x: Tensor, columns: int, remedy: str) -> Tensor:
    """Flat rows as the nearest matrices with orthonormal columns. More than rounding is refused."""
    if not x.is_complex() and safe_dtype(x.dtype, x.device) != x.dtype:
        return orthonormal_columns(x.double(), columns, remedy).to(x.dtype)
    shape = x.shape[-1] // columns, columns
    matrices = x.contiguous().view(-1, *shape)
    identity = torch.eye(columns, dtype=x.dtype, device=x.device)
    # Each Newton-Schulz step squares the error, and unlike an SVD it has a gradient at the solution.
    for step in range(3):
        correction = torch.baddbmm(identity, matrices.mH, matrices, beta=1.5, alpha=-0.5)
        if not step and is_readable(x):
            _require_orthonormal(x, 2 * (correction.detach() - identity).abs().amax((-2, -1)), remedy)
        matrices = matrices.bmm(correction)
    return matrices.view(*x.shape[:-1], *shape)


def _require_orthonormal(x: Tensor, errors: Tensor, remedy: str) -> None:
    if not (errors <= 2 * TOLERANCE).all():
        errors = errors.view(x.shape[:-1])
        require_finite(x, "the points", row_dims=1)
        require_rows(
            errors <= 2 * tolerance(torch.cat((x.real, x.imag), -1) if x.is_complex() else x),
            "the points",
            lambda index: (
                f"does not have orthonormal columns: X'X is off the identity by {errors[index].item():.3g}. "
                f"{remedy}"
            ),
        )


def as_rows(matrices: Tensor) -> Tensor:
    """Complex matrices as real rows, with each entry's two parts side by side."""
    return torch.stack((matrices.real, matrices.imag), -1).flatten(-3)


def without_phase(matrices: Tensor) -> Tensor:
    """The nearest multiples of unitary matrices that have determinant one."""
    # The second derivatives of `det` are NaN where singular values repeat, as all do here.
    phases = torch.linalg.slogdet(matrices).sign.angle()
    return matrices * torch.exp(phases * (-1j / matrices.shape[-1]))[..., None, None]
