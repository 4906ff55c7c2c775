"""Normal distributions of tangent vectors, which have fewer dimensions than coordinates."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from linear_operator.operators import (
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    RootLinearOperator,
)
from torch import Tensor
from torch.distributions import Distribution

from ..inference.moments import Moments, OperatorMoments
from ..inputs import as_floats
from ..inputs.query_labels import QueryLabels
from ..linalg.semidefinite import square_root
from ..special.tangent_frames import Frame
from .distribution import ExactCovariance, ExactMultitaskNormal, ExactNormal


def pair_sums(frame: Frame) -> Tensor:
    """Weights ``(..., n, k, d)`` for each component and each sum of two, whose variances tell all."""
    dimension, device = frame.axes.shape[-2], frame.axes.device
    rows, columns = torch.triu_indices(dimension, dimension, 1, device=device)
    each = torch.eye(dimension, dtype=frame.axes.dtype, device=device)
    return torch.cat((each, each[rows] + each[columns])).expand(*frame.axes.shape[:-2], -1, -1)


def from_pair_sums(variances: Tensor, dimension: int) -> Tensor:
    """The covariances ``(..., d, d)`` of components, from the ``variances`` of their :func:`pair_sums`."""
    rows, columns = torch.triu_indices(dimension, dimension, 1, device=variances.device)
    upper = torch.diag_embed(variances[..., :dimension] / 2)
    upper[..., rows, columns] = (
        variances[..., dimension:] - variances[..., rows] - variances[..., columns]
    ) / 2
    return upper + upper.mT


class TangentMarginals(Distribution):
    """One normal distribution of a tangent vector for each point.

    :param covariances: Those of the components in the ``frame``, ``(..., n, d, d)``.
    """

    has_rsample = True

    def __init__(self, mean: Tensor, covariances: Tensor, frame: Frame, labels: QueryLabels) -> None:
        super().__init__(mean.shape[:-1], mean.shape[-1:], validate_args=False)
        self._mean, self._covariances, self._frame, self._labels = mean, covariances, frame, labels

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return (self._covariances @ self._frame.axes * self._frame.axes).sum(-2).to(self._mean.dtype)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        covariances = self._covariances
        root = square_root(covariances, covariances.amax((-2, -1)), torch.finfo(self._mean.dtype).eps)
        draws = torch.randn(*sample_shape, *root.shape[:-1], 1, dtype=root.dtype, device=root.device)
        return self._mean + self._frame.vectors((root @ draws).squeeze(-1)).to(self._mean.dtype)

    def log_prob(self, value: Any) -> Tensor:
        value = as_floats(self._labels.targets(value, "the targets"), "the targets", self._mean.device)
        errors = self._frame.components(value - self._mean)
        normal = torch.distributions.MultivariateNormal(
            errors.new_zeros(errors.shape[-1]), self._covariances, validate_args=False
        )
        return normal.log_prob(errors).to(self._mean.dtype)


def _of_members(values: Tensor, batch: torch.Size, members: Tensor, event_dims: int) -> Tensor:
    event = values.shape[-event_dims:]
    return values.expand(*batch, *event)[torch.unravel_index(members, batch)] if batch else values


class _MemberMoments(Moments):
    """The values of some ``members`` of a flattened ``batch``."""

    def __init__(self, whole: Moments, batch: torch.Size, members: Tensor) -> None:
        self.whole, self.batch, self.members, self.like = whole, batch, members, whole.like
        self.shape = members.shape + whole.shape[-1:]

    def variance(self) -> Tensor:
        return _of_members(self.whole.variance(), self.batch, self.members, 1)

    def prior_variance(self) -> Tensor:
        return _of_members(self.whole.prior_variance(), self.batch, self.members, 1)

    def covariance(self) -> Tensor:
        return _of_members(self.whole.covariance(), self.batch, self.members, 2)

    def at(self, rows: slice) -> Moments:
        return _MemberMoments(self.whole.at(rows), self.batch, self.members)


class TangentCovariance(ExactCovariance):
    """The covariance of ``n`` vectors' ``D`` coordinates, from that of their ``d`` components in a frame.

    Noise is tangent too, with one variance at each point.

    :param along: Gives the moments of ``k`` weighted sums of each vector's components, from the weights
        ``(..., n, k, d)``.
    """

    def __init__(self, components: ExactCovariance, frame: Frame, along: Callable[[Tensor], Moments]) -> None:
        self.components, self.frame, self.along = components, frame, along
        self.count, self.dimension, self.width = frame.axes.shape[-3:]
        shape = torch.Size((*components.batch_shape, self.count * self.width))
        super().__init__(components.moments, shape, components.dtype)

    def variances_along(self, components: Tensor) -> Tensor:
        """``(..., n, k)`` for the products with ``k`` vectors at each point, given as ``components``."""
        with torch.set_grad_enabled(self.tracking):
            shape = (*self.batch_shape, self.count, components.shape[-2])
            values = self.along(components).variance()
            values = values.expand(*values.shape[:-1], shape[-2] * shape[-1]).unflatten(-1, shape[-2:])
            if (noise := self.components.noise) is not None:
                values = values + (
                    noise.unflatten(-1, (self.count, 1, self.dimension)) * components.square()
                ).sum(-1)
            return values.to(self.dtype).expand(shape)

    @cached_property
    def _variances(self) -> Tensor:
        with torch.set_grad_enabled(self.tracking):
            return self.variances_along(self.frame.axes.mT).flatten(-2)

    def _in_coordinates(self, matrix: Tensor) -> Tensor:
        """``(..., n D, k)`` from rows of components, ``(..., n d, k)``."""
        return (self.frame.axes.mT @ matrix.unflatten(-2, (self.count, self.dimension))).flatten(-3, -2)

    @cached_property
    def _precise(self) -> Tensor:
        with torch.set_grad_enabled(self.tracking):
            return self._in_coordinates(self._in_coordinates(self.components._precise).mT)

    def principal_block(self, rows: slice) -> LinearOperator:
        start, stop, step = rows.indices(self.shape[-1])
        with torch.set_grad_enabled(self.tracking):
            if self.components.noise is None:
                moments = self.along(self.frame.axes.mT).at(slice(start, stop, step))
                return ExactCovariance(moments, self.batch_shape + moments.shape[-1:], self.dtype)
            return DenseLinearOperator(self.to_dense()[..., rows, rows])

    def in_components(self) -> ExactCovariance:
        return self.components

    def with_noise(self, noise: Tensor) -> TangentCovariance:
        return TangentCovariance(self.components.with_noise(noise), self.frame, self.along)

    def of_points(self, points: Tensor) -> TangentCovariance:
        """The covariance of the vectors at some places."""

        def rows(each: int) -> Tensor:
            return (points.unsqueeze(-1) * each + torch.arange(each, device=points.device)).flatten()

        def along(weights: Tensor) -> Moments:
            whole = weights.new_zeros(*weights.shape[:-3], self.count, *weights.shape[-2:])
            return self.along(whole.index_copy(-3, points, weights)).at(rows(weights.shape[-2]))  # type: ignore[arg-type]

        part: Any = self.components.principal_block(rows(self.dimension))  # type: ignore[arg-type]
        if (noise := self.components.own_noise) is not None:
            part.own_noise = noise.at(self.components.shape[:-1], (..., rows(self.dimension)))
        return TangentCovariance(part, Frame(*(field[..., points, :, :] for field in self.frame)), along)

    def of_members(self, members: Tensor) -> TangentCovariance:
        """The covariance of some batches, given as distinct places in the flattened batch."""
        batch, whole = self.batch_shape, self.components

        def pick(values: Tensor, event_dims: int = 1) -> Tensor:
            return _of_members(values, batch, members, event_dims)

        def along(weights: Tensor) -> Moments:
            each = weights.shape[-3:]
            given = weights.expand(*members.shape, *each).reshape(-1, *each)
            spread = weights.new_zeros(batch.numel(), *each).index_copy(0, members.flatten(), given)
            return _MemberMoments(self.along(spread.view(*batch, *each)), batch, members)

        with torch.set_grad_enabled(self.tracking):
            moments = _MemberMoments(whole.moments, batch, members)
            noise = None if whole.noise is None else pick(whole.noise)
            part = ExactCovariance(moments, moments.shape, whole.dtype, noise)
            if (of_rows := whole.own_noise) is not None:
                stock = None if of_rows.stock is None else pick(of_rows.stock)
                part.own_noise = of_rows._replace(variances=pick(of_rows.variances), stock=stock)
            return TangentCovariance(part, Frame(*(pick(field, 3) for field in self.frame)), along)

    def _added_to(self, other: Any) -> LinearOperator:
        if not isinstance(other, DiagLinearOperator):
            return super()._added_to(other)
        noise = other.diagonal()
        # A likelihood for one output takes the points for a batch.
        if noise.shape[-1] == self.shape[-1]:
            noise = noise.unflatten(-1, (self.count, self.width))
        elif noise.shape == (self.count,):
            noise = noise.unsqueeze(-1)
        if not noise.equal(noise[..., :1].expand_as(noise)):
            return DenseLinearOperator(self.to_dense() + torch.diag_embed(noise.flatten(-2)))
        noisy = self.with_noise(self._noise_of(noise[..., 0].repeat_interleave(self.dimension, -1), other))
        return self._on_same_grid(noisy, other.diagonal())

    def log_density(self, residual: Tensor, observed: Tensor | None = None) -> Tensor:
        """The log-density of the components. What is not tangent in ``residual`` does not count."""
        if observed is not None:
            whole = residual.new_full((*residual.shape[:-1], self.shape[-1]), torch.nan)
            whole[..., observed] = residual
            residual = whole
        components = self.frame.components(residual.unflatten(-1, (self.count, self.width))).flatten(-2)
        if observed is None:
            return self.components.log_density(components)
        present = ~components.isnan().reshape(-1, components.shape[-1]).any(0)
        return self.components.log_density(components[..., present], present)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        root = self._in_coordinates(self.components.root_decomposition().root.to_dense().to(self.frame.axes))
        return RootLinearOperator(
            torch.nn.functional.pad(root, (0, self.shape[-1] - root.shape[-1])).to(self.dtype)
        )

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        draws = self.components.zero_mean_mvn_samples(num_samples).unflatten(-1, (self.count, self.dimension))
        return self.frame.vectors(draws).flatten(-2).to(self.dtype)


class TangentNormal(ExactMultitaskNormal):
    """A prediction of tangent vectors, of event shape ``(n, D)``. Its mean and its samples are tangent."""

    def __getitem__(self, index: Any) -> Any:
        """Whole vectors of some points or batches stay tangent, with their noise and their density."""
        covariance, shape = self.lazy_covariance_matrix, self.mean.shape
        places = torch.arange(shape.numel(), device=self.loc.device).view(-1, *shape[-2:])
        chosen = places.view(shape)[index]
        if chosen.numel() and chosen.dim() > 1 and not isinstance(covariance.moments, OperatorMoments):
            members = chosen[..., 0, 0] // shape[-2:].numel()
            points = chosen.flatten(0, -2)[: chosen.shape[-2], 0] // shape[-1] % shape[-2]
            distinct = all(len(side.unique()) == side.numel() for side in (members, points))
            if distinct and chosen.equal(places[members][..., points, :]):
                part = covariance.of_points(points)
                if not members.equal(places.view(shape)[..., 0, 0] // shape[-2:].numel()):
                    part = part.of_members(members)
                return TangentNormal(self.mean[index], part)
        return super().__getitem__(index)

    def variance_along(self, vectors: Any) -> Tensor:
        """The variance of each vector's component along another, such as the unit vector to the east.

        :param vectors: One tangent vector at each point, ``(..., n, D)``.
        :return: ``(..., n)``, with the noise if a likelihood has added it.
        """
        covariance = self.lazy_covariance_matrix
        vectors = as_floats(self.labels.targets(vectors, "vectors"), "vectors", self.loc.device)
        if vectors.shape[-2:] != self.event_shape:
            raise ValueError(
                f"Give one vector for each point, in the shape {tuple(self.event_shape)}, and not "
                f"{tuple(vectors.shape)}."
            )
        components = covariance.frame.components(vectors.to(covariance.frame.axes.dtype))
        return covariance.variances_along(components.unsqueeze(-2)).squeeze(-1)

    def marginals(self) -> TangentMarginals:
        """One distribution for each point, of batch shape ``(..., n)``, to sample or score it on its own."""
        covariance = self.lazy_covariance_matrix
        variances = covariance.variances_along(pair_sums(covariance.frame)).to(covariance.frame.axes.dtype)
        covariances = from_pair_sums(variances, covariance.dimension)
        return TangentMarginals(self.mean, covariances, covariance.frame, self.labels)


def tangent_normal(
    components: ExactNormal, mean: Tensor, frame: Frame, along: Callable[[Tensor], Moments]
) -> TangentNormal:
    """The distribution of the vectors whose ``components`` in ``frame`` have the precise ``mean``."""
    frame = Frame(*(field.to(components.lazy_covariance_matrix.moments.like.dtype) for field in frame))
    vectors = frame.vectors(mean.unflatten(-1, frame.axes.shape[-3:-1])).to(components.loc.dtype)
    covariance = TangentCovariance(components.lazy_covariance_matrix, frame, along)
    return TangentNormal(vectors.expand(*covariance.batch_shape, -1, -1), covariance)
