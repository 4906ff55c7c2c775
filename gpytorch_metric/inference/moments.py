"""Covariance matrices of priors and posteriors that are computed only as far as they are asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import call
from typing import Any, Protocol, SupportsIndex

import torch
from linear_operator.operators import ConstantMulLinearOperator, LinearOperator
from torch import Tensor

from ..compute.batches import broadcast, column_squares, inner
from ..compute.recompute import in_pieces
from ..compute.sizes import chunk_entries, require_memory, spans
from ..linalg.semidefinite import without_rounding
from .covariances import Covariance, NoisyGram, StoredCovariance
from .gpytorch_internals import OperatorOnDemand

#: Up to this many points, reading the factor from memory is the whole cost, and it is read once.
FEW_POINTS = 16
_SMALL_FACTOR = 64

#: From rows, as a slice or as indices, and a slice of columns to that block of a covariance matrix.
Blocks = Callable[[slice | Tensor, slice], Tensor]


class Moments(ABC):
    """The second moments of a process at some points, in the precision of the solve."""

    #: ``(*batch, m)``
    shape: torch.Size
    like: Tensor
    #: Makes these moments again. Where there is one, a pickle holds it in their place.
    origin: Callable[[], Moments] | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return super().__reduce_ex__(protocol) if self.origin is None else (call, (self.origin,))

    def part(self, rows: slice) -> Moments:
        """``at``, with an ``origin`` if these have one."""
        moments = self.at(rows)
        moments.origin = self.origin and partial(Moments.part, self, rows)
        return moments

    @property
    def rounding(self) -> float:
        """The relative rounding of the numbers that the moments are computed from."""
        return torch.finfo(self.like.dtype).eps

    @abstractmethod
    def variance(self) -> Tensor:
        """The variances, in a shape that broadcasts to ``shape``."""

    @abstractmethod
    def covariance(self) -> Tensor:
        """The whole matrix."""

    @abstractmethod
    def at(self, rows: slice) -> Moments:
        """The moments at some of the points."""

    def blocks(self) -> Blocks:
        """A function that gives any block of the covariance, after one preparation for all."""
        matrix = self.covariance()
        return lambda rows, columns: matrix[..., rows, columns]

    def times(self, columns: Tensor) -> Tensor:
        """The covariance times ``columns``, ``(m, k)``, without the whole matrix."""
        block, count = self.blocks(), self.shape[-1]
        parts = spans(0, count, chunk_entries(columns.device) // self.shape.numel())
        return torch.cat([block(rows, slice(None)) @ columns for rows in parts], -2)

    def sample(self, count: int) -> Tensor | None:
        """Draws with mean zero, ``(count, *shape)``, if there is a faster way than a root of the matrix."""
        return None

    def prior_variance(self) -> Tensor:
        """The size of the numbers whose rounding the covariance carries."""
        return self.variance()

    def with_noise(self, noise: Tensor) -> NoisyGram:
        """The covariance plus a diagonal, ready to be factored."""
        stored = StoredCovariance(self.covariance())
        return NoisyGram(stored, stored.all_points(), noise)

    def density_terms(
        self, noise: Tensor, residual: Tensor, observed: Tensor | None = None
    ) -> tuple[NoisyGram, Tensor, Tensor | None]:
        """The matrix, residual and trend's features of a density at all points, or the ``observed`` ones."""
        return self.with_noise(noise).among(observed), residual, None

    def require_room_for_blocks(self) -> None:  # noqa: B027
        """Refuse now if ``blocks`` would not fit in memory."""


class ConditionalMoments(Moments):
    """The moments of a posterior."""

    @abstractmethod
    def mean(self) -> Tensor:
        """The posterior mean, less the prior's."""


class PriorMoments(Moments):
    """A covariance function at prepared points."""

    def __init__(self, covariance: Covariance, points: Tensor) -> None:
        self.function, self.points, self.like = covariance, points, points
        self.shape = broadcast(covariance.batch_shape, points.shape[:-2]) + points.shape[-2:-1]

    def variance(self) -> Tensor:
        return self.function.variance(self.points)

    def covariance(self) -> Tensor:
        return self.function.matrix(self.points, self.points)

    def at(self, rows: slice) -> Moments:
        return PriorMoments(self.function, self.points[..., rows, :])

    def blocks(self) -> Blocks:
        function, points = self.function, self.points
        return lambda rows, columns: function.matrix(points[..., rows, :], points[..., columns, :])

    def with_noise(self, noise: Tensor) -> NoisyGram:
        return NoisyGram(self.function, self.points, noise)


class OperatorMoments(Moments):
    """Any linear operator, in ``dtype``."""

    def __init__(self, operator: LinearOperator, dtype: torch.dtype) -> None:
        self.operator, self.shape = operator, operator.shape[:-1]
        self.like = torch.empty(0, dtype=dtype, device=operator.device)

    @property
    def rounding(self) -> float:
        return torch.finfo(self.operator.dtype).eps

    def variance(self) -> Tensor:
        return self.operator.diagonal().to(self.like.dtype)

    def covariance(self) -> Tensor:
        return self.operator.to_dense().to(self.like.dtype)

    def sample(self, count: int) -> Tensor | None:
        """A multiple of a prediction is drawn as the prediction is."""
        operator, factor = self.operator, self.like.new_ones(())
        while isinstance(operator, ConstantMulLinearOperator):
            operator, factor = operator.base_linear_op, factor * operator.expanded_constant[..., 0]
        if not isinstance(operator, OperatorOnDemand):
            return None
        return operator.zero_mean_mvn_samples(count) * factor.sqrt()

    def at(self, rows: slice) -> Moments:
        return OperatorMoments(self.operator[..., rows, rows], self.like.dtype)


class Factored(Protocol):
    """What ``PosteriorMoments`` needs of a dense posterior."""

    batch_shape: torch.Size
    size: int

    @property
    def sources(self) -> list[Tensor]: ...

    @property
    def branch(self) -> object: ...

    def explain(self, crosses: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]: ...

    def mean(self, crosses: Sequence[Tensor]) -> Tensor: ...

    def direct_mean(self, points: Tensor) -> Tensor | None: ...


def _explained(roots: Sequence[Tensor]) -> Tensor:
    return reduce(torch.add, map(column_squares, roots))


def _mean_and_explained(posterior: Factored, crosses: Sequence[Tensor]) -> Tensor:
    mean, roots = posterior.explain(crosses)
    return torch.stack((mean, _explained(roots).expand_as(mean)))


class PosteriorMoments(ConditionalMoments):
    """A posterior at points that are known through their prior moments and cross-covariances.

    :param source: One row for each point.
    :param crosses: Gives ``DensePosterior.cross_covariances`` for some rows of ``source``.
    """

    def __init__(
        self,
        posterior: Factored,
        prior: Moments,
        source: Tensor,
        crosses: Callable[[Tensor], Sequence[Tensor]],
    ) -> None:
        self.posterior, self.prior, self.source, self.crosses = posterior, prior, source, crosses
        self.shape = broadcast(posterior.batch_shape, prior.shape[:-1]) + prior.shape[-1:]
        self.like = source
        self.step = chunk_entries(source.device) // max(self.shape[:-1].numel() * posterior.size, 1)
        # Gradients in the points are seldom asked for idly, and recomputing would double their cost.
        self.at_once = self.step >= self.shape[-1] and (source.requires_grad or not torch.is_grad_enabled())

    @property
    def rounding(self) -> float:
        return self.prior.rounding

    def _in_chunks(self, function: Callable[[Factored, Sequence[Tensor]], Tensor], dim: int = -1) -> Tensor:
        # The graph keeps `piece`, and `self` keeps the graph, so `piece` must not keep `self`.
        posterior, source, crosses = self.posterior, self.source, self.crosses

        def piece(rows: slice) -> Tensor:
            return function(posterior, crosses(source.narrow(-2, rows.start, rows.stop - rows.start)))

        return in_pieces(piece, self.shape[-1], self.step, dim, (source, *posterior.sources))

    @cached_property
    def _crosses(self) -> Sequence[Tensor]:
        return self.crosses(self.source)

    @cached_property
    def _whole(self) -> tuple[Tensor, list[Tensor]]:
        return self.posterior.explain(self._crosses)

    @cached_property
    def _chunked(self) -> Tensor:
        return self._in_chunks(_mean_and_explained)

    def _roots(self) -> list[Tensor]:
        if self.at_once or self.posterior.branch is not None:
            return self._whole[1]
        # Each point's numbers lie together, as they come from the solve and as `blocks` gathers them.
        return [self._in_chunks(lambda posterior, crosses: posterior.explain(crosses)[1][0].mT, -2).mT]

    def mean(self) -> Tensor:
        # With a small factor, the graph of a second way to the mean costs more than the solve.
        small = self.source.requires_grad and self.posterior.size <= _SMALL_FACTOR
        if small or self.shape.numel() <= FEW_POINTS or self.posterior.branch is not None:
            return self._whole[0] if self.at_once else self._chunked[0]
        if (
            isinstance(self.prior, PriorMoments)
            and (mean := self.posterior.direct_mean(self.source)) is not None
        ):
            return mean
        return (
            self.posterior.mean(self._crosses) if self.at_once else self._in_chunks(type(self.posterior).mean)
        )

    def prior_variance(self) -> Tensor:
        return self.prior.variance()

    def variance(self) -> Tensor:
        explained = _explained(self._whole[1]) if self.at_once else self._chunked[1]
        prior = self.prior.variance()
        return without_rounding(prior - explained, prior, self.rounding)

    def covariance(self) -> Tensor:
        count = self.shape[-1]
        require_memory(
            self.shape.numel() * (3 * count + 2 * self.posterior.size),
            self.like,
            f"The joint covariance of {count:,} points",
            "The mean and the variance need little memory; for joint samples, pass fewer points.",
        )
        matrix = self.prior.covariance()
        for root in self._roots():
            matrix = matrix - inner(root, root)
        diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        variances = without_rounding(diagonal, self.prior.variance(), self.rounding)
        return matrix.diagonal_scatter(variances, 0, -2, -1)

    def at(self, rows: slice) -> Moments:
        return PosteriorMoments(self.posterior, self.prior.at(rows), self.source[..., rows, :], self.crosses)

    def blocks(self) -> Blocks:
        prior, roots = self.prior.blocks(), self._roots()

        def block(rows: slice | Tensor, columns: slice) -> Tensor:
            matrix = prior(rows, columns)
            for root in roots:
                matrix = matrix - inner(root.mT[..., rows, :].mT, root[..., columns])
            return matrix

        return block

    def require_room_for_blocks(self) -> None:
        # They keep one number for each pair of an observation and a point.
        count, copies = self.posterior.size, 1 if self.posterior.branch is None else 2
        purpose = f"Comparing {self.shape[-1]:,} points under {count:,} observations"
        require_memory(copies * count * self.shape[-1], self.like, purpose, "Pass fewer points.")
