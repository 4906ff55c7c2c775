"""``kron(points, tasks) + kron(I, diag(noise))``, from the eigenvectors of its two small factors."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compute.batches import as_columns
from ..compute.sizes import require_memory
from .cholesky import PIVOT_ROUNDINGS, require_sound
from .gaussian import whitened_log_density


class KroneckerGram(NamedTuple):
    """The covariance of ``T`` tasks at each of ``n`` points, in which a point's tasks lie together."""

    points: Tensor
    tasks: Tensor
    #: The variance of each task's noise, above zero.
    noise: Tensor

    def log_density(self, residual: Tensor, root: KroneckerRoot | None = None) -> Tensor:
        """The log-density of a zero-mean normal at ``residual``, ``(n T,)``. Pass any ``root`` at hand."""
        scale = self.noise.rsqrt()
        table = residual.unflatten(-1, (-1, len(scale))) * scale
        # Dividing by the noise leaves the eigenvectors as they are.
        root = copy.copy(root or KroneckerRoot(self))
        root.scale = torch.ones_like(scale)
        density = _UnitNoiseDensity.apply(self.points, self.tasks * scale * scale.unsqueeze(-1), table, root)
        return density + len(table) * scale.log().sum()


class KroneckerRoot:
    """An ``L`` with ``L @ L.mT`` equal to a ``KroneckerGram``. It solves like a ``CholeskyFactor``."""

    batch_shape = torch.Size()

    @torch.no_grad()
    def __init__(self, gram: KroneckerGram) -> None:
        count, self.scale = len(gram.points), gram.noise.rsqrt()
        require_memory(4 * count**2, gram.points, f"An exact GP on {count:,} points", "Use fewer points.")
        self.point_values, self.point_vectors = torch.linalg.eigh(gram.points)
        self.task_values, self.task_vectors = torch.linalg.eigh(gram.tasks * self.scale * self.scale[:, None])
        self.values = self.point_values.unsqueeze(-1) * self.task_values + 1
        self.size, largest = self.values.numel(), gram.points.diagonal().max() * self.task_values[-1]
        rounding = PIVOT_ROUNDINGS * torch.finfo(largest.dtype).eps * largest
        require_sound(self.values.flatten() > rounding, 0, largest.dtype)

    def _on_tables(self, operation: Any, columns: Tensor) -> Tensor:
        def on_each(flat: Tensor) -> Tensor:
            return operation(flat.mT.unflatten(-1, self.values.shape)).flatten(-2).mT

        return as_columns(on_each, columns.detach(), self.batch_shape)

    def whiten(self, tables: Tensor) -> Tensor:
        """``L^-1``, on tables ``(..., n, T)``."""
        turned = (tables * self.scale @ self.task_vectors).mT.contiguous() @ self.point_vectors
        return turned.mT * self.values.rsqrt()

    def unwhiten(self, tables: Tensor) -> Tensor:
        """``L^-T``, on tables ``(..., n, T)``."""
        turned = (tables * self.values.rsqrt()).mT.contiguous() @ self.point_vectors.mT
        return turned.mT @ self.task_vectors.mT * self.scale

    def solve(self, columns: Tensor, known: Tensor | None = None) -> Tensor:
        """``L^-1 columns``, without a graph."""
        return self._on_tables(self.whiten, columns)

    def solve_transposed(self, columns: Tensor) -> Tensor:
        """``L^-T columns``, without a graph."""
        return self._on_tables(self.unwhiten, columns)

    def substitute_rows(self, columns: Tensor, known_rows: int) -> None:
        """Turn ``columns`` into ``L^-1 columns`` in place. This root never grows, so no rows are known."""
        columns.copy_(self.solve(columns))

    def log_determinant(self) -> Tensor:
        """The logarithm of the determinant of ``L @ L.mT``."""
        return self.values.log().sum() - 2 * len(self.values) * self.scale.log().sum()

    def inverse_diagonal(self) -> Tensor:
        """The diagonal of ``(L @ L.mT)^-1``."""
        table = self.point_vectors.square() @ self.values.reciprocal() @ self.task_vectors.square().mT
        return (table * self.scale.square()).flatten()


class _UnitNoiseDensity(torch.autograd.Function):
    """The derivative of ``eigh`` is infinite at repeated eigenvalues, and that of the density is not."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, tasks: Tensor, table: Tensor, root: KroneckerRoot) -> Tensor:
        ctx.root = root
        ctx.save_for_backward(points, tasks, table)
        return whitened_log_density(root.whiten(table).reshape(-1, 1), root.log_determinant())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (points, tasks, table), root = ctx.saved_tensors, ctx.root
        if torch.is_grad_enabled():
            # Second derivatives need a graph, and take the whole matrix.
            identity = torch.eye(table.numel(), dtype=table.dtype, device=table.device)
            inverse = torch.linalg.inv(torch.kron(points.contiguous(), tasks.contiguous()) + identity)
            solved, blocks = (
                (inverse @ table.flatten()).view_as(table),
                inverse.view(*table.shape, *table.shape),
            )
            over_tasks = torch.einsum("isjt,st->ij", blocks, tasks)
            over_points = torch.einsum("isjt,ij->st", blocks, points)
        else:
            solved, inverse = root.unwhiten(root.whiten(table)), root.values.reciprocal()
            over_tasks = root.point_vectors * (inverse @ root.task_values) @ root.point_vectors.mT
            over_points = root.task_vectors * (root.point_values @ inverse) @ root.task_vectors.mT
        in_points, in_tasks = (
            solved @ tasks @ solved.mT - over_tasks,
            solved.mT @ points @ solved - over_points,
        )
        return gradient * in_points / 2, gradient * in_tasks / 2, -gradient * solved, None
