"""Multitask priors and kernels of the whole set, which go through GPyTorch's own solvers."""

from collections.abc import Iterator
from contextlib import contextmanager

import gpytorch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from ..inference.gpytorch_internals import is_interleaved


@contextmanager
def cholesky_only() -> Iterator[None]:
    """Switch GPyTorch's approximations off for the duration."""
    with gpytorch.settings.fast_computations(False, False, False), gpytorch.settings.fast_pred_var(False):
        yield


class ExactMultitaskNormal(MultitaskMultivariateNormal):
    """A multitask distribution whose density is computed by Cholesky at every size."""

    def log_prob(self, value: Tensor) -> Tensor:
        with cholesky_only():
            return super().log_prob(value)


def with_exact_density(distribution: MultivariateNormal) -> MultivariateNormal:
    """A multitask distribution as an ``ExactMultitaskNormal``, and any other as it is."""
    if not isinstance(distribution, MultitaskMultivariateNormal):
        return distribution
    covariance = distribution.lazy_covariance_matrix
    return ExactMultitaskNormal(distribution.mean, covariance, interleaved=is_interleaved(distribution))
