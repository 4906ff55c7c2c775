"""What the models for large data share: their storage, their neighbours and their ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor

from ..compute.batches import unexpand
from ..compute.ranks import Ranks
from ..compute.sizes import keep_freed_tiles
from ..inference.binding import bound_at, kernel_inputs
from ..inference.chunks import in_chunks
from ..inference.module_copies import snapshot
from ..inference.noise import training_noise
from ..inference.protocols import Observations, StoredPosterior
from ..inference.trend import TrendPosterior
from ..inputs import data, require_whole
from ..inputs.data import Inputs
from ..solvers.neighbours.pool import Pool
from ..solvers.neighbours.solver import Neighbours
from ..solvers.neighbours.storage import Storage
from ..solvers.neighbours.training import TrainingPoints
from .dataset import Dataset
from .likelihoods import NoiseFunction, task_count
from .means import FixedMean, Trend
from .outputs import component_prior
from .priors import Prior
from .ready_made import ReadyMade
from .row_noise import row_noise, with_given_noise

# These give one number for all points, so they need no chunks.
_LEVEL_MEANS = ConstantMean, FixedMean, Trend


class NeighbourModel(ReadyMade):
    """A model that conditions on neighbours, and is fitted by Vecchia's likelihood."""

    #: The attributes that checkpoints hold and ranks must agree on.
    settings: ClassVar[tuple[str, ...]]
    fit_neighbours: int
    fit_terms: int | None
    distributed: bool
    progress: bool

    @property
    def _storage(self) -> Storage:
        if self._cache is None:
            self.__dict__["_cache"] = Storage()
        return self._cache

    def _build(self, x: Any, y: Any, kernel: Kernel, mean: Any, noise: Any, window: int | None) -> None:
        """The end of a constructor, once the settings are in place."""
        self._check_settings()
        self._set_window(window)
        with torch.inference_mode(False):
            self.likelihood = self._likelihood_for(kernel, noise)
            self._assemble(kernel, mean)
            self._start(x, y, noise)
        self.eval()

    @torch.inference_mode(False)
    @torch.no_grad()
    def pool(self) -> Pool:
        """The training points under the current hyperparameters, as the searches see them.

        :meta private:
        """
        keep_freed_tiles()
        if not self._has_data():
            raise ValueError("The model holds no observations. Add some with observe.")
        (x,) = self.train_inputs or ()
        if task_count(self.likelihood):
            # With several outputs, the pool has a row for each task or component of each point.
            first = self._component_prior(x[:1])
            noise = row_noise(self, self._dataset() or self._held_data, first.tasks).double()
            return self._storage.pool(
                first.covariance, None, x, lambda: noise, lambda points: self._component_prior(points).points
            )
        covariance, _, columns = bound_at(self.covar_module, x[:1], torch.float64)
        return self._storage.pool(covariance, columns, x, lambda: self._noise(x))

    def ranks(self, *queries: Tensor) -> Ranks:
        """The processes that share a job, once they are known to have the same one.

        :param queries: The points that the job is on, if any.
        :meta private:
        """
        self._check_settings()
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in queries)
        ranks = Ranks(self.distributed and not tracked, self.train_targets.device)
        known = (self._dataset() or self._held_data).noise
        noise = [] if known is None else [known.nan_to_num(-1.0)]
        held = (*(self.train_inputs or ()), self.train_targets, *noise, *self.state_dict().values())
        ranks.require_same((*queries, *held), [getattr(self, name) for name in self.settings])
        return ranks

    def is_exact(self, pool: Pool | None = None) -> bool:
        """Whether the model is the exact GP on its present data, so that ``fit`` takes the exact likelihood.

        :param pool: Other points to ask that of.
        :meta private:
        """
        training = self._training_points(self.pool() if pool is None else pool)
        return self._neighbours(training).chosen_solver().is_exact

    def _check_settings(self) -> None:
        if "neighbours" in self.settings:
            require_whole(self.neighbours, "neighbours")
        require_whole(self.fit_neighbours, "fit_neighbours")
        if self.fit_terms is not None:
            require_whole(self.fit_terms, "fit_terms, unless it is None,")

    @torch.no_grad()
    def _noise(self, x: Tensor) -> Tensor:
        if isinstance(self.likelihood, NoiseFunction):
            noise = in_chunks(lambda part: training_noise(self.likelihood, (part,)), x)
        else:
            noise = training_noise(self.likelihood, (x,))
        return (
            unexpand(with_given_noise(self, self._held_data, noise), 0)
            .to(torch.float64, copy=True)
            .expand(len(x))
        )

    def _training_points(self, pool: Pool) -> TrainingPoints:
        return TrainingPoints(
            pool, self._storage.memory(pool), self.ranks, self.fit_neighbours, self.progress
        )

    def _sites(self) -> Tensor:
        return kernel_inputs(self.covar_module, *self.train_inputs or ()).double()

    @torch.no_grad()
    def _held(self) -> tuple[TrainingPoints, Observations]:
        """The data as it is now, which no later change of the model reaches."""
        self._check_settings()
        pool, (x,) = self.pool(), self.train_inputs or ()
        mean, training = self.mean_module, self._training_points(pool)
        if task_count(self.likelihood):
            known = [x, self.train_targets, mean(x)]
            sites, residual = training.memory.recall("outputs", None, known, self._component_residuals)
            return training, Observations(sites, pool.noise, residual)
        residual = self.train_targets.double() - (
            mean(x) if type(mean) in _LEVEL_MEANS else in_chunks(mean, x)
        )
        return training, Observations(self._sites(), pool.noise, residual)

    def _component_residuals(self) -> tuple[Tensor, Tensor]:
        """The site and the residual of each task or component of each point."""
        prior, targets = self._component_prior(self._held_data.inputs[0]), self.train_targets.double()
        components = targets if prior.tangent is None else prior.tangent.frame.components(targets)
        return prior.points, components.flatten() - prior.mean

    def _neighbours(self, training: TrainingPoints) -> Neighbours:
        """What the family allows in place of the dense solver."""
        raise NotImplementedError

    def _condition(self, training: TrainingPoints, observations: Observations) -> StoredPosterior:
        """The posterior without a trend."""
        return self._neighbours(training).condition(observations)

    def _features(self) -> tuple[Tensor, list[str]] | None:
        """The features of a trend at the training points, and their names."""
        if not isinstance(trend := self.mean_module, Trend):
            return None
        features = trend.with_columns(self._columns).features(*self.train_inputs or ()).detach()
        return features, trend.names(features.shape[-1])

    def _with_own_trend(self, posterior: StoredPosterior) -> StoredPosterior:
        return posterior if (features := self._features()) is None else TrendPosterior(posterior, *features)

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        return self._with_own_trend(self._condition(*self._held()))

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        posterior, (x,) = self._training_posterior(options), test
        if not task_count(self.likelihood):
            prior = self._fixed_prior(x, posterior.covariance)
            if not getattr(posterior, "reads_in_chunks", False):
                # A joint posterior keeps its sites for later, when the caller may have reused their memory.
                prior = prior._replace(points=prior.points.to(torch.float64, copy=True))
            return prior, posterior
        with torch.no_grad():
            # The residuals have no graph, so a gradient in the mean's parameters would be only a part.
            mean = snapshot(self.mean_module, x.dtype)[0]
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            prior = component_prior(mean, self.covar_module, x, torch.float64)
        return prior._replace(covariance=posterior.covariance), posterior

    @torch.no_grad()
    def _check_noise_and_mean(self, x: Tensor) -> None:
        if task_count(self.likelihood):
            self.mean_module(x)
        else:
            in_chunks(self.mean_module, x)
        if isinstance(self.likelihood, NoiseFunction):
            in_chunks(lambda part: training_noise(self.likelihood, (part,)), x)

    def _extend(self, old: Dataset, new: Dataset, options: dict[str, Any]) -> None:
        """The next prediction indexes only the new points, and a few recent ones."""
        (x,), storage = data.like_inputs(new.inputs, old.inputs), self._storage
        targets = data.like_targets(new.targets, old.targets)
        self._check_points((x,), options)
        self._check_noise_and_mean(x)
        noise = (
            None
            if old.noise is None and new.noise is None
            else storage.appended("noise", old.all_noise(new), new.all_noise(old))
        )
        inputs = (storage.appended("x", old.inputs[0], x),)
        targets = storage.appended("y", old.targets, targets)
        self._store(Dataset(inputs, targets, noise, old.tasks, labels=old.labels_with(new)))

    def _saved_state(self) -> dict[str, Any]:
        settings = {name: np.asarray(getattr(self, name)).item() for name in self.settings}
        return {**super()._saved_state(), "settings": settings}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        super()._load_state(state, device)
        for name in self.settings:
            setattr(self, name, state["settings"][name])

    def _twin(self) -> Self:
        twin = super()._twin()
        twin.__dict__["_cache"] = self._storage.branched()
        return twin
