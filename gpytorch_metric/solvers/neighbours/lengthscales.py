"""Refit the lengthscale on each query's own design."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ...inference.binding import bound_at
from ...inference.covariances import Covariance
from ...inference.hyperparameters import set_within_bounds
from ...inference.module_copies import independent_copy
from ...spaces.spectra.base import UnresolvedLengthscaleError
from .kriging import Neighbourhoods, log_likelihoods, posterior

# Factors are 2^(level / 8). Designs at one level share a covariance, so any kernel will do.
_LEVELS_PER_DOUBLING, _FARTHEST_LEVEL = 8, 32
_MOVES = ((-32, -16, 16, 32), (-8, 8), (-4, 4), (-2, 2), (-1, 1))


class LocalLengthscales:
    """A kernel with all its trainable lengthscales times one factor, from 1/16 to 16."""

    def __init__(self, kernel: Kernel, example: Tensor) -> None:
        self._kernel, self._example = independent_copy(kernel).double(), example
        self._lengthscales = [
            (part, part.lengthscale.detach())
            for part in self._kernel.modules()
            if getattr(part, "has_lengthscale", False) and part.raw_lengthscale.requires_grad
        ]
        if not self._lengthscales:
            raise ValueError("The kernel has no trainable lengthscale. Leave out local_lengthscale=True.")
        self._covariances: dict[int, Covariance] = {}

    @torch.no_grad()
    def _covariance(self, level: int) -> Covariance:
        if level not in self._covariances:
            for part, lengthscale in self._lengthscales:
                set_within_bounds(part, "raw_lengthscale", lengthscale * 2 ** (level / _LEVELS_PER_DOUBLING))
            self._covariances[level] = bound_at(self._kernel, self._example, torch.float64)[0]
        return self._covariances[level]

    def _log_likelihoods(self, data: Neighbourhoods, levels: Tensor) -> Tensor:
        values = torch.full_like(data.noise[:, 0], -torch.inf)
        for level in levels[levels.abs() <= _FARTHEST_LEVEL].unique().tolist():
            try:
                chosen = levels == level
                values[chosen] = log_likelihoods(self._covariance(level), data.select(chosen))
            except UnresolvedLengthscaleError:
                continue
        return values

    @torch.no_grad()
    def best_levels(self, data: Neighbourhoods) -> Tensor:
        """The level of highest likelihood for each design, from coarse to fine."""
        levels = torch.zeros_like(data.rows[:, 0])
        highest = self._log_likelihoods(data, levels)
        for moves in _MOVES:
            for trial in [levels + move for move in moves]:
                values = self._log_likelihoods(data, trial)
                levels, highest = trial.where(values > highest, levels), values.fmax(highest)
        return levels

    def factors(self, data: Neighbourhoods) -> Tensor:
        """The best factor for each design."""
        return torch.exp2(self.best_levels(data).double() / _LEVELS_PER_DOUBLING)

    def posterior(self, data: Neighbourhoods, queries: Tensor) -> Tensor:
        """``kriging.posterior``, with each design at its best factor."""
        levels = self.best_levels(data)
        moments = queries.new_empty(*queries.shape[:-1], data.residuals.shape[-1] + 1)
        for level in levels.unique().tolist():
            chosen = levels == level
            moments[chosen] = posterior(self._covariance(level), data.select(chosen), queries[chosen])
        return moments
