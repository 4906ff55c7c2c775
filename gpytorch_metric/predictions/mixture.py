"""The prediction of a model whose hyperparameters are averaged over."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor


class NormalMixture:
    """A mixture, in equal parts, of the posteriors under some draws of the hyperparameters.

    With several tasks, each ``(..., m)`` below is ``(..., m, tasks)``.

    :param components: Those posteriors, at the same points.
    """

    def __init__(self, components: Sequence[MultivariateNormal]) -> None:
        self.components = list(components)

    @cached_property
    def _means(self) -> Tensor:
        return torch.stack([part.mean for part in self.components])

    @property
    def mean(self) -> Tensor:
        """The means, ``(..., m)``."""
        return self._means.mean(0)

    @property
    def variance(self) -> Tensor:
        """The variances within and between the components, ``(..., m)``."""
        return (
            torch.stack([part.variance for part in self.components]) + (self._means - self.mean).square()
        ).mean(0)

    @property
    def stddev(self) -> Tensor:
        """The standard deviations, ``(..., m)``."""
        return self.variance.sqrt()

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariances within and between the components, ``(..., m, m)``."""
        errors = (self._means - self.mean).flatten(-len(self.components[0].event_shape)).movedim(0, -1)
        return sum((part.covariance_matrix for part in self.components), errors @ errors.mT) / len(
            self.components
        )

    def sample(self, sample_shape: int | Sequence[int] = ()) -> Tensor:
        """Joint draws of the function, each under a component of its own choosing.

        :param sample_shape: How many: a number or a shape.
        :return: ``(*sample_shape, ..., m)``.
        """
        shape = torch.Size([sample_shape] if isinstance(sample_shape, int) else sample_shape)
        draws = self._means.new_empty(shape.numel(), *self._means.shape[1:])
        chosen = torch.randint(len(self.components), (len(draws),), device=draws.device)
        for place, count in zip(*(part.tolist() for part in chosen.unique(return_counts=True)), strict=True):
            draws[chosen == place] = self.components[place].sample(torch.Size([count]))
        return draws.view(shape + draws.shape[1:])
