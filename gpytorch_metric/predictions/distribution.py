"""A ``MultivariateNormal`` whose density, variances and samples are exact under any GPyTorch setting."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from linear_operator.operators import (
    ConstantDiagLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    RootLinearOperator,
)
from torch import Tensor

from ..compute.batches import broadcast, fits_in
from ..compute.norms import masked_power
from ..compute.transforms import may_differentiate
from ..inference.gpytorch_internals import OperatorOnDemand, initialize_lazily
from ..inference.moments import Moments, OperatorMoments
from ..inputs import as_floats, require_finite
from ..inputs.axes import Axes
from ..inputs.query_labels import QueryLabels
from ..linalg.semidefinite import square_root
from ..solvers.choice import log_density

_NO_LABELS = QueryLabels()


class OwnNoise(NamedTuple):
    """The noise of rows that are not all values. This library's likelihoods add it in place of theirs."""

    #: ``(..., 1)`` or ``(..., rows)``
    variances: Tensor
    #: Whether a ``noise=`` comes on top of it, and not in its place.
    is_nugget: bool = False
    #: What the model's likelihood would add instead, if that is a stock one, which does not ask.
    stock: Tensor | None = None

    def of_diagonal(self, added: Tensor, is_constant: bool) -> Tensor:
        """``added``, unless a stock likelihood gave it. Its one variance comes as a constant operator."""
        if self.stock is None or not added.shape[-1]:
            return added
        is_stock = (is_constant or self.stock.shape[-1] > 1) and bool((added == self.stock).all())
        return self.variances if is_stock else added

    def at(self, shape: torch.Size, index: Any) -> OwnNoise:
        """The noise of some of the rows, of which there are ``shape``."""
        stock = None if self.stock is None else self.stock.expand(shape)[index]
        return OwnNoise(self.variances.expand(shape)[index], self.is_nugget, stock)


class ExactCovariance(OperatorOnDemand):
    """``moments`` plus a diagonal of ``noise``, handed out in ``dtype`` and expanded to ``shape``."""

    own_noise: OwnNoise | None = None
    labels = _NO_LABELS
    #: Where the batches are the rows of one grid, gives the covariance of all its points.
    whole_grid: Callable[[], ExactCovariance] | None = None

    def __init__(
        self, moments: Moments, shape: torch.Size, dtype: torch.dtype, noise: Tensor | None = None
    ) -> None:
        super().__init__(shape + shape[-1:], dtype, moments.like.device)
        self.moments, self.noise = moments, noise
        # What is computed later must have the graph that it would have had at once.
        self.tracking = torch.is_grad_enabled()

    @cached_property
    def _variances(self) -> Tensor:
        with torch.set_grad_enabled(self.tracking):
            values = self.moments.variance() if self.noise is None else self.moments.variance() + self.noise
            return values.to(self.dtype).expand(self.shape[:-1]).contiguous()

    @cached_property
    def _precise(self) -> Tensor:
        with torch.set_grad_enabled(self.tracking):
            matrix = self.moments.covariance()
            return matrix if self.noise is None else matrix + torch.diag_embed(self.noise)

    def variances(self) -> Tensor:
        return self._variances

    def to_dense(self) -> Tensor:
        with torch.set_grad_enabled(self.tracking):
            return self._precise.to(self.dtype).expand(self.shape)

    def principal_block(self, rows: slice) -> LinearOperator:
        with torch.set_grad_enabled(self.tracking):
            moments = self.moments.part(rows)
            noise = None if self.noise is None else self.noise[..., rows]
            return ExactCovariance(moments, self.batch_shape + moments.shape[-1:], self.dtype, noise)

    def in_components(self) -> ExactCovariance:
        """The covariance of the numbers that noise is added to."""
        return self

    def __add__(self, other: Any) -> LinearOperator:
        total = self._added_to(other)
        if self.labels is not _NO_LABELS:
            total.labels = self.labels
        return total

    def _added_to(self, other: Any) -> LinearOperator:
        if not isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        return self._on_same_grid(self.with_noise(self._noise_of(other.diagonal(), other)), other.diagonal())

    def _noise_of(self, added: Tensor, source: LinearOperator) -> Tensor:
        of_rows, is_constant = self.in_components().own_noise, isinstance(source, ConstantDiagLinearOperator)
        return added if of_rows is None else of_rows.of_diagonal(added, is_constant)

    def with_noise(self, noise: Tensor) -> ExactCovariance:
        """This covariance with more independent ``noise``, for each row of :meth:`in_components`."""
        noise = noise.to(self.moments.like.dtype, copy=True)
        shape = broadcast(self.shape[:-1], noise.shape)
        noise = noise.expand(*noise.shape[:-1], shape[-1])
        noisy = ExactCovariance(
            self.moments, shape, self.dtype, noise if self.noise is None else self.noise + noise
        )
        noisy.own_noise = self.own_noise
        return noisy

    def _on_same_grid(self, noisy: ExactCovariance, noise: Tensor) -> ExactCovariance:
        whole = self.whole_grid
        if whole is not None and fits_in(noise.shape, self.shape[:-1]):
            flat = DiagLinearOperator(noise.expand(self.shape[:-1]).flatten().clone())
            noisy.whole_grid = partial(_plus, whole, flat)
        return noisy

    def observed_log_density(self, residual: Tensor, observed: Tensor) -> Tensor:
        return self.log_density(residual.to(self.moments.like.dtype), observed).to(residual.dtype)

    def log_density(self, residual: Tensor, observed: Tensor | None = None) -> Tensor:
        """The log-density of a zero-mean normal with this covariance, at all rows or the ``observed``."""
        noise = self.moments.like.new_zeros(self.shape[-1]) if self.noise is None else self.noise
        return log_density(*self.moments.density_terms(noise, residual, observed))

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        if self.shape[-1] == 0:
            return RootLinearOperator(self.to_dense())
        root = square_root(self._precise, self.moments.prior_variance().amax(-1), self.moments.rounding)
        return RootLinearOperator(root.to(self.dtype).expand(self.shape))

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        with torch.set_grad_enabled(self.tracking and torch.is_grad_enabled()):
            draws = self.moments.sample(num_samples) if self.moments.shape == self.shape[:-1] else None
        if draws is not None:
            noisy = draws if self.noise is None else draws + self.noise.sqrt() * torch.randn_like(draws)
            return noisy.to(self.dtype)
        root = self.root_decomposition().root.to_dense()
        draws = torch.randn(*self.shape[:-1], num_samples, dtype=self.dtype, device=self.device)
        return (root @ draws).movedim(-1, 0).contiguous()


def _plus(covariance: Callable[[], ExactCovariance], noise: DiagLinearOperator) -> ExactCovariance:
    return covariance() + noise


def _times(covariance: Callable[[], ExactCovariance], factor: float) -> LinearOperator:
    return covariance() * factor


class Prediction(MultivariateNormal):
    """What the models of this library return."""

    #: The inputs that a model was called on, for likelihoods whose noise depends on them.
    inputs: tuple[Tensor, ...] | None = None
    #: Whether this is the prior at the training inputs, where a likelihood knows its per-point noise.
    at_training_inputs = False

    @property
    def labels(self) -> QueryLabels:
        """What targets and noise are paired by. The covariance holds it, since likelihoods keep no more.

        :meta private:
        """
        return getattr(self.lazy_covariance_matrix, "labels", _NO_LABELS)

    @property
    def axes(self) -> Axes:
        """The labels of the points.

        :meta private:
        """
        return self.labels.axes

    def with_labels(self, labels: QueryLabels) -> Self:
        """This prediction, now with these ``labels``.

        :meta private:
        """
        if labels.axes or labels.outputs or labels.coordinates:
            self.lazy_covariance_matrix.labels = labels
        return self

    @property
    def stddev(self) -> Tensor:
        """The root of the variance. Where that is zero, so is the gradient."""
        variance = self.variance
        return masked_power(variance, 0.5) if may_differentiate(variance) else variance.sqrt()

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        """Two standard deviations either side. GPyTorch's doubles them in place, which breaks gradients."""
        width = 2 * self.stddev
        return self.mean - width, self.mean + width


class ExactNormal(Prediction):
    """A prediction with a joint covariance. Likelihoods keep its class, and so its ``log_prob``."""

    def __init__(
        self, mean: Tensor, covariance_matrix: Tensor | LinearOperator, validate_args: bool = False
    ) -> None:
        if not isinstance(covariance_matrix, ExactCovariance):
            operator = to_linear_operator(covariance_matrix)
            moments = OperatorMoments(operator, torch.float64)
            covariance_matrix = ExactCovariance(moments, operator.shape[:-1], mean.dtype)
            if hasattr(operator, "labels"):
                covariance_matrix.labels = operator.labels
        initialize_lazily(self, mean, covariance_matrix)

    def __getitem__(self, index: Any) -> MultivariateNormal:
        part, of_rows = super().__getitem__(index), self.lazy_covariance_matrix.own_noise
        if of_rows is not None and part.loc.dim():
            part.lazy_covariance_matrix.own_noise = of_rows.at(self.loc.shape, index)
        return part

    @property
    def variance(self) -> Tensor:
        """The marginal variances, without GPyTorch's absolute floor."""
        return self.lazy_covariance_matrix.variances().expand(self.batch_shape + self.loc.shape[-1:])

    @cached_property
    def _whole_grid(self) -> ExactNormal | None:
        """Where the batches are the rows of one grid, the distribution of all its points."""
        rows = self.lazy_covariance_matrix
        if rows.whole_grid is None:
            return None
        with torch.set_grad_enabled(rows.tracking):
            covariance = rows.whole_grid()
            return ExactNormal(self.loc.flatten().expand(covariance.shape[:-1]), covariance)

    def __mul__(self, other: float) -> MultivariateNormal:
        scaled, whole = super().__mul__(other), self.lazy_covariance_matrix.whole_grid
        if whole is not None and scaled is not self:
            scaled.lazy_covariance_matrix.whole_grid = partial(_times, whole, other**2)
        return scaled.with_labels(self.labels)

    @property
    def covariance_matrix(self) -> Tensor:
        """``(..., m, m)``; on a grid, that of all its points in the order of ``mean.flatten()``."""
        return (self._whole_grid or self).lazy_covariance_matrix.to_dense()

    def rsample(self, sample_shape: Any = (), base_samples: Tensor | None = None) -> Tensor:
        if (whole := self._whole_grid) is None:
            return super().rsample(torch.Size(sample_shape), base_samples)
        if base_samples is not None:
            sample_shape = base_samples.shape[: -self.loc.dim()]
            base_samples = base_samples.reshape(*sample_shape, *whole.loc.shape)
        return whole.rsample(sample_shape, base_samples).reshape(*sample_shape, *self.loc.shape)

    def log_prob(self, value: Any) -> Tensor:
        value = as_floats(self.labels.targets(value, "the targets"), "the targets", self.loc.device)
        if value.shape[-1:] != self.loc.shape[-1:]:
            raise ValueError(
                f"The targets have shape {tuple(value.shape)}, but there are {self.loc.shape[-1]} points. "
                "Pass one target per point, along the last dimension."
            )
        require_finite(value, "the targets")
        if (whole := self._whole_grid) is not None:
            flat = value.expand(broadcast(value.shape, self.loc.shape)).flatten(-self.loc.dim())
            return whole.log_prob(flat).reshape(flat.shape[:-1])
        covariance = self.lazy_covariance_matrix
        precise = covariance.moments.like.dtype
        density = covariance.log_density(value.to(precise) - self.loc.to(precise))
        shape = broadcast(density.shape, self.batch_shape)
        # The marginal likelihood adds its priors in place.
        return density.expand(shape).to(torch.promote_types(value.dtype, self.loc.dtype), copy=True)


class ExactMultitaskNormal(MultitaskMultivariateNormal, ExactNormal):
    """An ``ExactNormal`` with several outputs at each point."""

    def log_prob(self, value: Any) -> Tensor:
        value = as_floats(self.labels.targets(value, "the targets"), "the targets", self.loc.device)
        if value.dim() > 1 and value.shape[-2:] != self.event_shape:
            raise ValueError(
                f"The targets have shape {tuple(value.shape)}. Pass shape {tuple(self.event_shape)}: a row "
                "for each point, and a column for each output."
            )
        return super().log_prob(value)


def exact_normal(
    mean: Tensor, moments: Moments, batch_shape: torch.Size, dtype: torch.dtype, tasks: int | None
) -> ExactNormal:
    """A distribution from a flat ``mean`` and ``moments``, in which each point's tasks lie together."""
    shape = broadcast(mean.shape[:-1], moments.shape[:-1], batch_shape) + mean.shape[-1:]
    mean, covariance = mean.to(dtype).expand(shape), ExactCovariance(moments, shape, dtype)
    if tasks is None:
        return ExactNormal(mean, covariance)
    return ExactMultitaskNormal(mean.unflatten(-1, (-1, tasks)), covariance)
