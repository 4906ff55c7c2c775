"""Local predictions of several tasks or of a tangent vector, whose rows at one point share a design."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor

from ..inference.module_copies import snapshot
from ..inference.moments import Moments, OperatorMoments
from ..inference.protocols import Observations, StoredPosterior
from ..inputs.data import Inputs
from ..predictions.distribution import Prediction, exact_normal
from ..predictions.marginals import MarginalNormal, UnknownCovariance
from ..predictions.tangent import from_pair_sums, pair_sums, tangent_normal
from ..solvers.neighbours.local import LocalPosterior
from ..solvers.neighbours.pool import Pool
from ..solvers.neighbours.training import TrainingPoints
from .likelihoods import task_count
from .neighbour_model import NeighbourModel
from .outputs import component_prior
from .priors import Prior


class MarginalTasks(MultitaskMultivariateNormal, MarginalNormal):
    """A ``MarginalNormal`` of event shape ``(m, tasks)``."""

    @classmethod
    def from_moments(cls, mean: Tensor, variance: Tensor) -> MarginalTasks:
        return cls(mean, UnknownCovariance(variance.flatten(-2)))


class SeveralOutputs(NeighbourModel):
    """With a kernel of several outputs, the pool has a row for each task or component of each point."""

    takes_outputs = True

    def _rows_per_point(self) -> int:
        return self._component_prior((self.train_inputs or ())[0][:1]).tasks or 1

    @torch.no_grad()
    def pool(self) -> Pool:
        """The training points under the current hyperparameters, as the searches see them.

        :meta private:
        """
        if not (task_count(self.likelihood) and self._has_data()):
            return super().pool()
        (x,) = self.train_inputs or ()
        first = self._component_prior(x[:1])
        return self._storage.pool(
            first.covariance,
            None,
            x,
            lambda: self._training_noise(first.tasks).double().detach(),
            lambda points: self._component_prior(points).points,
        )

    @torch.no_grad()
    def _held(self) -> tuple[TrainingPoints, Observations]:
        if not task_count(self.likelihood):
            return super()._held()
        self._check_settings()
        training, (x,) = self._training_points(self.pool()), self.train_inputs or ()

        def sites_and_residual() -> tuple[Tensor, Tensor]:
            prior, targets = self._component_prior(x), self.train_targets.double()
            components = targets if prior.tangent is None else prior.tangent.frame.components(targets)
            return prior.points, components.flatten() - prior.mean

        known = [x, self.train_targets, self.mean_module(x)]
        sites, residual = training.memory.recall("outputs", None, known, sites_and_residual)
        return training, Observations(sites, training.pool.noise, residual)

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        if not task_count(self.likelihood):
            return super()._query(test, options, forked)
        posterior, (x,) = self._training_posterior(options), test
        with torch.no_grad():
            # The residuals have no graph, so a gradient in the mean's parameters would be only a part.
            mean = snapshot(self.mean_module, x.dtype)[0]
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            prior = component_prior(mean, self.covar_module, x, torch.float64)
        return prior._replace(covariance=posterior.covariance), posterior


def several_outputs(prior: Prior, posterior: LocalPosterior, dtype: torch.dtype) -> Prediction:
    """The prediction of the rows of ``prior``, from one design at each point."""

    def predict(sites: Tensor, together: int) -> tuple[Tensor, Tensor]:
        found = posterior.predict(posterior.observations.residual.unsqueeze(-1), sites, together)
        mean, variance = found.unflatten(-2, (-1, together)).unbind(-1)
        return prior.mean.unflatten(-1, (-1, count)) + mean[..., :count], variance

    count = prior.tasks or 1
    if prior.tangent is None:
        return MarginalTasks.from_moments(
            *(own.to(dtype).contiguous() for own in predict(prior.sites, count))
        )
    sums = pair_sums(prior.tangent.frame)
    mean, variances = predict(prior.combined(sums).sites, sums.shape[-2])
    mean, along = mean.flatten(-2), partial(_moments_along, from_pair_sums(variances, count))
    components = exact_normal(mean, along(sums[..., :count, :]), torch.Size(), dtype, None)
    return tangent_normal(components, mean, prior.tangent.frame, along)


def _moments_along(covariances: Tensor, weights: Tensor) -> Moments:
    variances = (weights @ covariances * weights).sum(-1).clamp_min(0)
    return OperatorMoments(UnknownCovariance(variances.flatten(-2)), variances.dtype)
