"""What the models for large data share: their storage, their neighbours and their ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
from ..inference.noise import per_point_noise, training_noise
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
from .priors import Prior
from .ready_made import StoredReadyMade
from .transaction import lock_of

# These give one number for all points, so they need no chunks.
_LEVEL_MEANS = ConstantMean, FixedMean, Trend


class NeighbourModel(StoredReadyMade):
    """A model that conditions on neighbours, and is fitted by Vecchia's likelihood."""

    #: The attributes that checkpoints hold and ranks must agree on.
    settings: ClassVar[tuple[str, ...]]
    fit_neighbours: int
    fit_terms: int | None
    distributed: bool
    progress: bool

    def _build(self, x: Any, y: Any, kernel: Kernel, mean: Any, noise: Any, window: int | None) -> None:
        """The end of a constructor, once the settings are in place."""
        self._check_settings()
        self._set_window(window)
        self.train_inputs = self.train_targets = None  # type: ignore[assignment]
        self._storage = Storage()
        with torch.inference_mode(False):
            self.likelihood = self._likelihood_for(kernel, noise)
            self._assemble(kernel, mean)
            self._start(x, y, noise)
        self.eval()

    @torch.no_grad()
    def pool(self) -> Pool:
        """The training points under the current hyperparameters, as the searches see them.

        :meta private:
        """
        keep_freed_tiles()
        if not self._has_data():
            raise ValueError("The model holds no observations. Add some with observe.")
        (x,) = self.train_inputs or ()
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
        noise = [] if (known := per_point_noise(self.likelihood)) is None else [known]
        noise += [] if self._given_noise is None else [self._given_noise.nan_to_num(-1.0)]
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
        require_whole(self.fit_neighbours, "fit_neighbours")
        if self.fit_terms is not None:
            require_whole(self.fit_terms, "fit_terms, unless it is None,")

    @torch.no_grad()
    def _noise(self, x: Tensor) -> Tensor:
        if isinstance(self.likelihood, NoiseFunction):
            noise = in_chunks(lambda part: training_noise(self.likelihood, (part,)), x)
        else:
            noise = training_noise(self.likelihood, (x,))
        return unexpand(self._with_given_noise(noise), 0).to(torch.float64, copy=True).expand(len(x))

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
        mean = self.mean_module
        residual = self.train_targets.double() - (
            mean(x) if type(mean) in _LEVEL_MEANS else in_chunks(mean, x)
        )
        return self._training_points(pool), Observations(self._sites(), pool.noise, residual)

    def _neighbours(self, training: TrainingPoints) -> Neighbours:
        """What the family allows in place of the dense solver."""
        raise NotImplementedError

    def _condition(self, training: TrainingPoints, observations: Observations) -> StoredPosterior:
        """The posterior without a trend."""
        return self._neighbours(training).condition(observations)

    def _features(self) -> tuple[Tensor, list[str]] | None:
        """Those of a trend at the training points, and their names."""
        if not isinstance(trend := self.mean_module, Trend):
            return None
        features = trend.with_columns(self._columns).features(*self.train_inputs or ()).detach()
        return features, trend.names(features.shape[-1])

    def _with_own_trend(self, posterior: StoredPosterior) -> StoredPosterior:
        return posterior if (features := self._features()) is None else TrendPosterior(posterior, *features)

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        return self._with_own_trend(self._condition(*self._held()))

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        posterior = self._training_posterior(options)
        return self._fixed_prior(test[0], posterior.covariance), posterior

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
            else storage.appended("noise", old.all_noise(), new.all_noise())
        )
        inputs = (storage.appended("x", old.inputs[0], x),)
        targets = storage.appended("y", old.targets, targets)
        self._store(Dataset(inputs, targets, noise, old.tasks, labels=old.labels_with(new)))

    def _saved_state(self) -> dict[str, Any]:
        settings = {name: np.asarray(getattr(self, name)).item() for name in self.settings}
        return {**super()._saved_state(), "settings": settings}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        super()._load_state(state, device)
        self._storage = Storage()
        for name in self.settings:
            setattr(self, name, state["settings"][name])

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
            super()._apply(fn, *arguments, **options)
            before = self.train_inputs
            if before is not None:
                self.train_inputs, self.train_targets = (fn(before[0]),), fn(self.train_targets)
            if before is None or (self.train_inputs or ())[0] is not before[0]:
                self._storage = Storage()
        return self
