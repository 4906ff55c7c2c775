"""Read the covariance function and its points out of what a model's ``forward`` returned."""

from typing import Any

import torch
from gpytorch import kernels
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import LinearOperator, SumLinearOperator
from torch import Tensor

from ..compute.batches import concatenate
from ..inputs.columns import at_columns
from .covariances import (
    PRODUCT,
    SUM,
    CombinedCovariance,
    Covariance,
    ForeignCovariance,
    LinearCovariance,
    LineMaternCovariance,
    ScaledCovariance,
)
from .gpytorch_internals import adds_loss_terms

_WHOLE_SET_KERNELS = (
    kernels.GridKernel,
    kernels.InducingPointKernel,
    kernels.MultiDeviceKernel,
    kernels.RFFKernel,
)
_COMBINERS = {kernels.AdditiveKernel: SUM, kernels.ProductKernel: PRODUCT}
#: Stands in ``active_dims`` for a column that is known only by name. No points are this wide.
UNPLACED = 2**31 - 1


class NotPointwiseError(Exception):
    """The kernel's value at a pair of points depends on the other points, or it has a solver of its own."""


def is_pointwise(kernel: kernels.Kernel) -> bool:
    """Whether the kernel can be evaluated tile by tile."""
    return not any(isinstance(part, _WHOLE_SET_KERNELS) or adds_loss_terms(part) for part in kernel.modules())


def active_columns(kernel: kernels.Kernel) -> list[int] | None:
    """The columns that calling the kernel selects, or ``None`` for all."""
    columns = None if kernel.active_dims is None else kernel.active_dims.tolist()
    if columns and columns[0] == UNPLACED:
        raise ValueError(
            "The kernel's active_dims name columns, but it has met no points with names. Give its model a "
            "data frame, or give active_dims as numbers."
        )
    return columns


def bind(kernel: kernels.Kernel, points: Tensor) -> Covariance:
    """The covariance that ``kernel.forward`` computes now, in the dtype of ``points``.

    A kernel may offer a faster form than its ``forward`` through a method ``as_covariance(points)``.
    """
    kind = type(kernel)
    if kind is kernels.ScaleKernel:
        return ScaledCovariance(
            bind(kernel.base_kernel, points), kernel.outputscale.to(points.dtype, copy=True)
        )
    if kind in _COMBINERS:
        no_points = points[..., :0, :]
        parts = []
        for part in kernel.kernels:
            columns = active_columns(part)
            parts.append((bind(part, at_columns(no_points, columns)), columns))
        return CombinedCovariance(_COMBINERS[kind], parts, no_points)
    offered: Covariance | None = kernel.as_covariance(points) if hasattr(kind, "as_covariance") else None
    if offered is not None:
        return offered
    if kind is kernels.LinearKernel:
        return LinearCovariance(kernel, points.dtype, points.shape[-1])
    if kind is kernels.MaternKernel and points.shape[-1] == 1:
        return LineMaternCovariance(kernel, points.dtype)
    if not is_pointwise(kernel):
        raise NotPointwiseError
    return ForeignCovariance(kernel, points.dtype)


def kernel_inputs(kernel: kernels.Kernel, x: Tensor) -> Tensor:
    """What calling the kernel on ``x`` passes to its ``forward``."""
    return at_columns(x, active_columns(kernel))


def bound_at(
    kernel: kernels.Kernel, x: Tensor, dtype: torch.dtype
) -> tuple[Covariance, Tensor, list[int] | None]:
    """The covariance of ``kernel(x)``, its points, and the columns of ``x`` that they are."""
    columns = active_columns(kernel)
    points = at_columns(x, columns).to(dtype, copy=True)
    return bind(kernel, points), points, columns


def gram_terms(operator: LinearOperator) -> list[Any] | None:
    """The unevaluated Gram matrices whose sum ``operator`` is, if it is such a sum."""
    terms = operator.linear_ops if type(operator) is SumLinearOperator else (operator,)
    plain = all(
        type(term) is LazyEvaluatedKernelTensor
        and not (term.last_dim_is_batch or term.params)
        and (term.x1 is term.x2 or term.x1.equal(term.x2))
        for term in terms
    )
    return list(terms) if plain else None


def bind_terms(terms: list[Any], dtype: torch.dtype) -> tuple[Covariance, Tensor]:
    """The covariance function of a sum of Gram matrices, and a fresh copy of its points."""
    features = [term.x1.to(dtype, copy=True) for term in terms]
    if len(terms) == 1:
        return bind(terms[0].kernel, features[0]), features[0]
    parts, start = [], 0
    for term, columns in zip(terms, features, strict=True):
        parts.append((bind(term.kernel, columns), list(range(start, start + columns.shape[-1]))))
        start += columns.shape[-1]
    points = concatenate(features, -1, 2)
    return CombinedCovariance(SUM, parts, points[..., :0, :]), points
