"""One call of a model's ``forward``, taken apart into a mean, a covariance function and its points."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from ..inference.binding import NotPointwiseError, active_columns, bind, bind_terms, gram_terms, is_pointwise
from ..inference.covariances import Covariance, StoredCovariance
from ..inference.gpytorch_internals import prior_of
from ..inference.module_copies import snapshot


class Prior(NamedTuple):
    """The prior at some inputs."""

    mean: Tensor
    covariance: Covariance
    #: What the covariance is a function of, in a fresh tensor of the solve's dtype.
    points: Tensor
    #: Whether the points are the first input as it is, or some of its ``columns``.
    direct: bool = False
    columns: list[int] | None = None

    def points_of(self, x: Tensor) -> Tensor:
        """The points for some rows of a direct prior's input, free of the other rows' batches and graph."""
        return (x if self.columns is None else x[..., self.columns]).to(self.points.dtype, copy=True)


class UnsupportedPriorError(Exception):
    """The prior has to take GPyTorch's own path."""

    def __init__(self, prior: MultivariateNormal) -> None:
        self.prior = prior


def _forward(model: gpytorch.Module, inputs: Sequence[Tensor], options: dict[str, Any]) -> MultivariateNormal:
    with gpytorch.settings.lazily_evaluate_kernels(True):
        return prior_of(model, inputs, options)


def _selects(features: Tensor, x: Tensor, columns: list[int] | None) -> bool:
    if columns is None:
        return features is x
    picked_at_once = features.grad_fn is None or features.grad_fn.next_functions[0][0] is x.grad_fn
    return picked_at_once and max(columns) < x.shape[-1] and features.equal(x[..., columns])


def bound_at(kernel: Kernel, x: Tensor, dtype: torch.dtype) -> tuple[Covariance, Tensor, list[int] | None]:
    """The covariance of ``kernel(x)``, its points, and the columns of ``x`` that they are."""
    columns = active_columns(kernel)
    points = (x if columns is None else x[..., columns]).to(dtype, copy=True)
    return bind(kernel, points), points, columns


def pointwise_prior(mean: Mean, kernel: Kernel, x: Tensor, dtype: torch.dtype) -> Prior:
    """What ``read_prior`` finds for a ``forward`` that only calls ``mean`` and ``kernel`` on ``x``."""
    covariance, points, columns = bound_at(kernel, x, dtype)
    # `ConstantMean` spends most of its time on broadcasting a shape that it does not have.
    plain = type(mean) is ConstantMean and mean.raw_constant.dim() == 0
    return Prior(mean.constant.expand(x.shape[:-1]) if plain else mean(x), covariance, points, True, columns)


def read_prior(
    model: gpytorch.Module, inputs: Sequence[Tensor], dtype: torch.dtype, options: dict[str, Any]
) -> Prior:
    """The model's prior at ``inputs``, with the covariance in ``dtype``."""
    output = _forward(model, inputs, options)
    if isinstance(output, MultitaskMultivariateNormal):
        raise UnsupportedPriorError(output)
    terms = gram_terms(output.lazy_covariance_matrix)
    if terms is not None:
        try:
            covariance, points = bind_terms(terms, dtype)
        except NotPointwiseError:
            raise UnsupportedPriorError(output) from None
        columns = active_columns(terms[0].kernel)
        direct = len(terms) == 1 and _selects(terms[0].x1, inputs[0], columns)
        return Prior(output.mean, covariance, points, direct, columns)

    if not is_pointwise(model):
        raise UnsupportedPriorError(output)
    mean = output.mean
    if output.lazy_covariance_matrix.dtype != dtype and dtype == torch.float64:
        # `forward` has evaluated its kernels itself, in a precision that can leave the matrix indefinite.
        wide_inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        output = _forward(snapshot(model, dtype)[0], wide_inputs, options)
    stored = StoredCovariance(output.lazy_covariance_matrix.to_dense().to(dtype))
    return Prior(mean, stored, stored.all_points())
