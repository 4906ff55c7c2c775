"""A prediction that has a variance at each point, and no covariance between points."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator.operators import DiagLinearOperator, LinearOperator, RootLinearOperator
from torch import Tensor

from ..inference.gpytorch_internals import OperatorOnDemand, initialize_lazily
from .distribution import Prediction


class UnknownCovariance(OperatorOnDemand):
    """A matrix of which only the diagonal is known."""

    def __init__(self, variances: Tensor) -> None:
        super().__init__(variances.shape + variances.shape[-1:], variances.dtype, variances.device)
        self._variances = variances

    def variances(self) -> Tensor:
        return self._variances

    def principal_block(self, rows: slice) -> LinearOperator:
        return UnknownCovariance(self._variances[..., rows])

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, UnknownCovariance):
            raise NotImplementedError(
                "A LocalGP has no covariance between points, so the variance of a sum of its predictions is "
                "unknown. Use a VecchiaGP and gm.Average(x, weights), or add their .mean alone."
            )
        if not isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        return UnknownCovariance(self._variances + other.diagonal().to(self.dtype))

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return UnknownCovariance(self._variances * other.unsqueeze(-1))

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return RootLinearOperator(self.to_dense().sqrt())

    def to_dense(self) -> Tensor:
        if self.shape[-1] > 1:
            raise NotImplementedError(
                "A LocalGP predicts each point from its own design, so it has no covariance between points, "
                "no joint samples and no joint density. Use .mean and .variance; .marginals() to sample or "
                "score each point on its own; or a VecchiaGP, which is one joint GP."
            )
        return torch.diag_embed(self._variances)


class MarginalNormal(Prediction):
    """What a ``LocalGP`` returns. Whatever needs the covariance between points raises.

    :param mean: The means, ``(..., m)``.
    :param covariance_matrix: An operator that knows only its diagonal.
    :param validate_args: Ignored.
    """

    def __init__(self, mean: Tensor, covariance_matrix: LinearOperator, validate_args: bool = False) -> None:
        initialize_lazily(self, mean, covariance_matrix)

    @classmethod
    def from_moments(cls, mean: Tensor, variance: Tensor) -> MarginalNormal:
        """A prediction with these marginals.

        :param mean: The means, ``(..., m)``.
        :param variance: The variances, of the same shape.
        :meta private:
        """
        return cls(mean, UnknownCovariance(variance))

    @property
    def variance(self) -> Tensor:
        """The marginal variances, without GPyTorch's absolute floor."""
        return self.lazy_covariance_matrix.diagonal()

    def marginals(self) -> torch.distributions.Normal:
        """The distribution at each point on its own, to score or to sample it.

        :return: A ``torch.distributions.Normal`` of the mean's shape.
        """
        return torch.distributions.Normal(self.mean, self.stddev, validate_args=False)

    def __getitem__(self, index: Any) -> MarginalNormal:
        return self.from_moments(*torch.atleast_1d(self.mean[index], self.variance[index]))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_moments, (self.mean, self.variance), {"inputs": self.inputs}


class MarginalTasks(MultitaskMultivariateNormal, MarginalNormal):
    """A ``MarginalNormal`` of event shape ``(m, tasks)``."""

    @classmethod
    def from_moments(cls, mean: Tensor, variance: Tensor) -> MarginalTasks:
        return cls(mean, UnknownCovariance(variance.flatten(-2)))
