"""Predict groups of rows of a Gaussian vector from all the others, through blocks of its precision."""

import torch
from torch import Tensor

from ..compute.sizes import chunk_entries, require_memory
from .cholesky import Root


@torch.no_grad()
def held_out_errors(factor: Root, columns: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The errors ``(..., n, k)``, their variances ``(..., n)``, and the errors whitened within each group.

    :param groups: Each row's group, numbered from zero; ``None`` for a group of each row.
    """
    weights = factor.solve_transposed(factor.solve(columns))
    if groups is None:
        variance = factor.inverse_diagonal().reciprocal()
        return weights * variance.unsqueeze(-1), variance, weights * variance.sqrt().unsqueeze(-1)

    errors, whitened = torch.empty_like(weights), torch.empty_like(weights)
    variance = weights.new_empty(*factor.batch_shape, factor.size)
    order = groups.argsort(stable=True)
    sizes, per_row = groups.bincount()[groups[order]], factor.batch_shape.numel() * factor.size
    for size in sizes.unique().tolist():
        require_memory(4 * per_row * size, weights, f"Leaving out {size:,} points", "Pass smaller groups.")
        alike = order[sizes == size].view(-1, size)
        for rows in alike.split(max(chunk_entries(weights.device) // (per_row * size), 1)):
            units = weights.new_zeros(factor.size, rows.numel()).scatter_(0, rows.view(1, -1), 1)
            roots = factor.solve(units).mT.unflatten(-2, rows.shape)
            lower = torch.linalg.cholesky(roots @ roots.mT)
            own = torch.linalg.solve_triangular(lower, weights[..., rows, :], upper=False)
            whitened[..., rows, :] = own
            errors[..., rows, :] = torch.linalg.solve_triangular(lower.mT, own, upper=True)
            variance[..., rows] = torch.cholesky_inverse(lower).diagonal(dim1=-2, dim2=-1)
    return errors, variance, whitened
