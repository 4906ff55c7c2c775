"""What the joint models for large data share."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..compute.sizes import chunk_entries, spans
from ..inputs import Average, require_whole
from ..predictions.distribution import ExactNormal
from ..solvers.neighbours.solver import JointNeighbours
from ..solvers.neighbours.training import TrainingPoints
from .neighbour_model import NeighbourModel

_FEWEST_AVERAGES_AT_ONCE = 24


class JointNeighbourModel(NeighbourModel):
    """A model on a ``VecchiaPosterior``, which answers ``Average`` too."""

    neighbours: int

    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The joint posterior of the latent function.

        :param inputs: Points ``(..., m, D)``, or one ``gm.Average`` of ``k`` sets of points.
        :param options: There are none.
        :return: A distribution of event shape ``(m,)``, or ``(k,)``.
        :raises ValueError: For a point off its space, one that is not finite, or a wrong width.
        """
        if len(inputs) != 1 or not isinstance(inputs[0], Average):
            return super().__call__(*inputs, **options)
        points, weights = inputs[0].read(lambda x: self.read_points(x)[0])
        sides = points.reshape(-1, *points.shape[-3:]), weights.reshape(-1, *weights.shape[-2:])
        means, covariances = zip(*map(self._averages, *sides), strict=True)
        shape = weights.shape[:-1]
        return ExactNormal(torch.stack(means).view(shape), torch.stack(covariances).view(*shape, -1))

    def _averages(self, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the covariance of the sums over points ``(k, m, D)`` with weights ``(k, m)``."""
        owners, places = weights.nonzero().unbind(-1)
        query = self.query_at(points[owners, places], conditioned=gpytorch.settings.prior_mode.off())
        (mean, moments), count, weights = query.moments(), len(weights), weights[owners, places, None]

        def sums(values: Tensor) -> Tensor:
            return values.new_zeros(count, values.shape[-1]).index_add(0, owners, weights * values)

        step = max(chunk_entries(weights.device) // len(owners), _FEWEST_AVERAGES_AT_ONCE)
        numbers = torch.arange(count, device=weights.device)
        columns = (weights * (owners.unsqueeze(-1) == numbers[part]) for part in spans(0, count, step))
        covariance = torch.cat([sums(moments.times(own)) for own in columns], -1)
        return sums(mean.double().unsqueeze(-1))[:, 0].to(query.dtype), ((covariance + covariance.T) / 2).to(
            query.dtype
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        require_whole(self.neighbours, "neighbours")

    def _neighbours(self, training: TrainingPoints) -> JointNeighbours:
        return JointNeighbours(training, self.neighbours)
