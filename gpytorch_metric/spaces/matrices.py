"""What the spaces of matrices share: flat rows, orthonormal columns and symmetric coordinates."""

from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import is_readable
from ..inputs import as_floats, require_finite, require_rows
from .sphere import TOLERANCE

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
    matrices = x.contiguous().unflatten(-1, (-1, columns))
    identity = torch.eye(columns, dtype=x.dtype, device=x.device)
    excess = matrices.mH @ matrices - identity
    if is_readable(x) and not ((errors := excess.detach().abs().amax((-2, -1))) <= 2 * TOLERANCE).all():
        require_finite(x, "the points", row_dims=1)
        require_rows(
            errors <= 2 * TOLERANCE,
            "the points",
            lambda index: (
                f"does not have orthonormal columns: X'X is off the identity by {errors[index].item():.3g}. "
                f"{remedy}"
            ),
        )
    # Each Newton-Schulz step squares the error, and unlike an SVD it has a gradient at the solution.
    for _ in range(2):
        matrices = matrices - matrices @ excess / 2
        excess = matrices.mH @ matrices - identity
    return matrices - matrices @ excess / 2
