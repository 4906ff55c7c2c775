"""Predict groups of rows of a Gaussian vector from all the others, through blocks of its precision."""

from collections.abc import Callable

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

    def precision(rows: Tensor) -> Tensor:
        units = weights.new_zeros(factor.size, rows.numel()).scatter_(0, rows.view(1, -1), 1)
        roots = factor.solve(units).mT.unflatten(-2, rows.shape)
        return roots @ roots.mT

    return errors_in_groups(weights, groups, factor.batch_shape, factor.inverse_diagonal, precision)


def errors_in_groups(
    weights: Tensor,
    groups: Tensor | None,
    batch_shape: torch.Size,
    diagonal: Callable[[], Tensor],
    precision: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Held-out errors from the precision times the columns, its diagonal and its blocks ``(g, size)``."""
    if groups is None:
        variance = diagonal().reciprocal()
        return weights * variance.unsqueeze(-1), variance, weights * variance.sqrt().unsqueeze(-1)

    errors, whitened = torch.empty_like(weights), torch.empty_like(weights)
    variance = weights.new_empty(*batch_shape, len(groups))
    order = groups.argsort(stable=True)
    sizes, per_row = groups.bincount()[groups[order]], batch_shape.numel() * len(groups)
    for size in sizes.unique().tolist():
        require_memory(4 * per_row * size, weights, f"Leaving out {size:,} points", "Pass smaller groups.")
        alike = order[sizes == size].view(-1, size)
        for rows in alike.split(max(chunk_entries(weights.device) // (per_row * size), 1)):
            lower = torch.linalg.cholesky(precision(rows))
            solved = torch.linalg.solve_triangular(lower, weights[..., rows, :], upper=False)
            whitened[..., rows, :] = solved
            errors[..., rows, :] = torch.linalg.solve_triangular(lower.mT, solved, upper=True)
            variance[..., rows] = torch.cholesky_inverse(lower).diagonal(dim1=-2, dim2=-1)
    return errors, variance, whitened
