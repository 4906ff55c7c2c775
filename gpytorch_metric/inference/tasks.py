"""Several outputs as one: a process on pairs of a point and a task, the task in a last column."""

from collections.abc import Callable

import torch
from gpytorch import kernels
from linear_operator.operators import BlockInterleavedLinearOperator, LinearOperator
from torch import Tensor

from ..linalg.kronecker import KroneckerGram
from ..linalg.semidefinite import square_root
from .binding import bind, bind_terms, gram_terms
from .covariances import PRODUCT, STRUCTURED_ROWS, SUM, CombinedCovariance, Covariance, Features, NoisyGram

# Up to this many tasks are prepared as rows of indicators, whose products are faster than look-ups.
_FEW_TASKS = 32
# With fewer, one Cholesky factor of all rows is faster than the eigenvectors of the points' Gram matrix.
_KRONECKER_TASKS = 3


class TaskCovariance(Covariance):
    """A covariance matrix between tasks. Its points are task numbers."""

    definition = "tasks"

    def __init__(self, matrix: Tensor) -> None:
        self.values, self.parameters, self.batch_shape = matrix, (matrix,), matrix.shape[:-2]
        self.count = matrix.shape[-1]

    def prepare(self, points: Tensor) -> Tensor:
        return _indicators(points, self.count) if self.count <= _FEW_TASKS else points

    def _rows(self, x: Tensor) -> Tensor:
        return x if self.count <= _FEW_TASKS else _indicators(x, self.count)

    def numbers(self, x: Tensor) -> Tensor:
        """The task of each prepared point."""
        return x.argmax(-1) if self.count <= _FEW_TASKS else x[..., 0].long()

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        if self.count > _FEW_TASKS and not self.batch_shape:
            return self.values[x.long(), y.long().mT]
        return self._rows(x) @ self.values @ self._rows(y).mT

    def variance(self, x: Tensor) -> Tensor:
        if self.count > _FEW_TASKS and not self.batch_shape:
            return self.values.diagonal()[self.numbers(x)]
        return (self._rows(x) @ self.values * self._rows(x)).sum(-1)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        root = square_root(self.values, self.values.amax((-2, -1)), torch.finfo(self.values.dtype).eps)
        return lambda x: self._rows(x) @ root


class SeparableTasks(CombinedCovariance):
    """The product of a covariance of the points and a ``TaskCovariance``."""

    def kronecker(self, matrix: NoisyGram) -> Callable[[], KroneckerGram] | None:
        (base, tasks), rows = self.parts, matrix.size
        count = tasks.count
        if count < _KRONECKER_TASKS or rows <= STRUCTURED_ROWS or rows % count or matrix.batch_shape:
            return None
        points, task_rows = (part.unflatten(0, (-1, count)) for part in matrix.points.split(self.widths, -1))
        noises = matrix.noise.unflatten(0, (-1, count))
        every_task = (tasks.numbers(task_rows) == torch.arange(count, device=points.device)).all()
        if not every_task & (points == points[:, :1]).all() & ((noises == noises[0]) & (noises > 0)).all():
            return None
        first = points[:, 0]
        return lambda: KroneckerGram(base.matrix(first, first), tasks.values, noises[0])


class IndependentTasks(Covariance):
    """A batch of covariances, whose last batch dimension has become the task."""

    def __init__(self, base: Covariance, tasks: int) -> None:
        self.base, self.tasks = base, tasks
        self.parameters, self.opaque, self.batch_shape = base.parameters, base.opaque, base.batch_shape[:-1]
        self.definition = ("independent tasks", base.definition)

    def prepare(self, points: Tensor) -> Tensor:
        return torch.cat((self.base.prepare(points[..., :-1]), _indicators(points[..., -1:], self.tasks)), -1)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The points, with room for the tasks as a batch, and which task each has, ``(..., T, N)``."""
        return x[..., : -self.tasks].unsqueeze(-3), x[..., -self.tasks :].mT

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        (rows, row_tasks), (columns, column_tasks) = self._split(x), self._split(y)
        return (self.base.between(rows, columns) * row_tasks.unsqueeze(-1) * column_tasks.unsqueeze(-2)).sum(
            -3
        )

    def variance(self, x: Tensor) -> Tensor:
        points, tasks = self._split(x)
        return (self.base.variance(points) * tasks).sum(-2)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        base: Callable[[Tensor], Tensor] = self.base.random_features(
            count, generator, self._split(prepared_like)[0]
        )

        def features(x: Tensor) -> Tensor:
            points, tasks = self._split(x)
            return (base(points) * tasks.unsqueeze(-1)).movedim(-3, -2).flatten(-2)

        return features


def _indicators(tasks: Tensor, count: int) -> Tensor:
    return (tasks == torch.arange(count, device=tasks.device)).to(tasks.dtype)


def with_tasks(points: Tensor, tasks: int) -> Tensor:
    """The sites of all tasks at each point."""
    numbers = torch.arange(tasks, dtype=points.dtype, device=points.device).repeat(points.shape[-2])
    repeated = points.repeat_interleave(tasks, -2)
    return torch.cat((repeated, numbers.expand(repeated.shape[:-1]).unsqueeze(-1)), -1)


def _bind_multitask(kernel: kernels.MultitaskKernel, points: Tensor) -> Covariance:
    no_points, width = points[..., :0, :], points.shape[-1] - 1
    index = kernel.task_covar_module
    factor, variances = index.covar_factor.to(points.dtype), index.var.to(points.dtype)
    parts: list[tuple[Covariance, list[int] | None]] = [
        (bind(kernel.data_covar_module, no_points[..., :width]), list(range(width))),
        (TaskCovariance(factor @ factor.mT + torch.diag_embed(variances)), [width]),
    ]
    return SeparableTasks(PRODUCT, parts, no_points)


def bind_tasks(operator: LinearOperator, tasks: int, dtype: torch.dtype) -> tuple[Covariance, Tensor] | None:
    """The covariance and the points of an interleaved multitask operator, if its structure is known."""
    if type(operator) is BlockInterleavedLinearOperator:
        terms = gram_terms(operator.base_linear_op)
        if terms is None or any(term.x1.dim() > 2 for term in terms):
            return None
        covariance, points = bind_terms(terms, dtype)
        return IndependentTasks(covariance, tasks), with_tasks(points, tasks)
    terms = gram_terms(operator)
    if terms is None or len(terms) > 1:
        return None
    kernel = terms[0].kernel
    summands = list(kernel.covar_module_list) if type(kernel) is kernels.LCMKernel else [kernel]
    if any(type(summand) is not kernels.MultitaskKernel for summand in summands):
        return None
    points = with_tasks(terms[0].x1.to(dtype), tasks)
    parts = [_bind_multitask(summand, points) for summand in summands]
    if len(parts) == 1:
        return parts[0], points
    return CombinedCovariance(SUM, [(part, None) for part in parts], points[..., :0, :]), points
