"""Variances and square roots of covariance matrices that may be singular, but not indefinite."""

import torch
from torch import Tensor

from ..compute.transforms import is_readable
from .batched import eigh
from .cholesky import FactorizationError


def without_rounding(values: Tensor, scale: Tensor, rounding: float) -> Tensor:
    """Raise values that rounding has put below zero to zero, and refuse those that it cannot explain.

    :param values: Variances or eigenvalues, as differences of numbers of size ``scale``.
    :param rounding: The relative rounding of those numbers, which a solve amplifies.
    """
    checked = is_readable(values) and values.numel()
    if checked and not values.min().item() >= 0 and (values < scale * -(rounding**0.4)).any():
        raise FactorizationError(
            f"A variance came out as {float(values.detach().min()):.3g}, more negative than rounding "
            "explains. The kernel is not positive definite on these points, or the noise "
            "variance is too small for this precision. Choose a valid kernel, or a larger noise variance."
        )
    return values.clamp_min(0)


def square_root(matrix: Tensor, scale: Tensor, rounding: float) -> Tensor:
    """An ``R`` with ``R @ R.mT == matrix``: the Cholesky factor where there is one.

    :param scale: The size, for each batch, of the numbers whose rounding ``matrix`` carries.
    """
    lower, failed_at = torch.linalg.cholesky_ex(matrix)
    if not failed_at.any():
        return lower
    values, vectors = eigh(matrix.detach())
    scale = scale.detach().unsqueeze(-1) + values[..., -1:]
    values = without_rounding(values, scale, rounding)
    resolved = values > scale * rounding
    roots = torch.where(resolved, values.sqrt(), 0)
    # The symmetric root is the same in any eigenbasis. Its derivative solves dR R + R dR = dM, which
    # stays finite at repeated eigenvalues, unlike the derivative of `eigh`.
    sums = roots.unsqueeze(-1) + roots.unsqueeze(-2)
    change = vectors.mT @ (matrix - matrix.detach()) @ vectors * torch.where(sums > 0, 1 / sums, 0)
    return vectors @ (torch.diag_embed(roots) + change) @ vectors.mT
