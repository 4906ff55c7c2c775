"""A GP that predicts each point from a small design of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ...compute.ranks import Ranks
from ...compute.sizes import keep_freed_tiles
from ...inference.distribution import Prediction
from ...inference.noise import per_point_noise, training_noise
from ...inference.protocols import StoredPosterior
from ...inference.trend import TrendPosterior
from ...inputs import data, require_whole
from ...inputs.data import Inputs
from ..base import Query
from ..dataset import Dataset
from ..likelihoods import NoiseFunction
from ..means import Trend
from ..neighbours.pool import Pool
from ..priors import Prior, bound_at
from ..ready_made import StoredReadyMade, in_chunks
from ..transaction import lock_of
from .kriging import Neighbourhoods
from .lengthscales import LocalLengthscales
from .marginals import MarginalNormal
from .posterior import LocalData, LocalPosterior
from .searches import Search, check_search
from .storage import Storage

_SETTINGS = (
    "size",
    "search",
    "candidates",
    "start",
    "local_lengthscale",
    "fit_neighbours",
    "fit_terms",
    "seed",
)


class LocalDesigns(NamedTuple):
    """The design of each query."""

    #: Rows of the training data, ``(..., size)``, in the order of their choice.
    indices: Tensor
    #: How many candidates each design was chosen from with the exact kernel.
    examined: Tensor
    #: What the kernel's lengthscales are multiplied by; one without ``local_lengthscale``.
    lengthscale_factors: Tensor


class LocalGP(StoredReadyMade):
    """A GP for 10^4 to 10^7 points, which conditions each query on ``size`` of them.

    ``x``, ``y``, ``kernel``, ``mean`` and ``noise`` are as for ``MetricGP``, without batches. The other
    arguments are attributes too, and may be changed between calls.

    :param size: The points in each design. With ``size >= n`` the model is the exact GP.
    :param search: ``"nearest"`` takes the most correlated points. ``"greedy"`` picks, one at a time, the
        candidate that most lowers the variance at the query. ``"max_distance"`` gives the designs of a
        greedy search among all points, skipping those that a bound rules out. ``"features"`` shortlists
        the candidates with a low-rank copy of the kernel.
    :param candidates: For ``"greedy"`` and ``"features"``: a number, or ``"all"``; by default ``8 * size``.
    :param start: A greedy design begins with this many of the most correlated points; laGP's with 6.
    :param local_lengthscale: Whether to refit the lengthscale on each design.
    :param fit_neighbours: The points that each term of the likelihood in ``fit`` is conditioned on.
    :param fit_terms: About how many terms ``fit`` samples; ``None`` for all.
    :param seed: Decides the order and the sample of those terms, and the landmarks of ``"features"``.
    :param distributed: Whether the ranks of ``torch.distributed`` share the work. Every rank must then hold
        the same model and make the same calls. A lone process works alone.
    :param window: The most observations to keep. The oldest are dropped, from ``x`` and ``y`` too.
    :param progress: Whether to show a progress bar once a prediction has taken two seconds.
    """

    checkpoint_kind = "local"

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel,
        mean: Any = None,
        noise: Any = None,
        size: int = 120,
        search: str = "nearest",
        *,
        candidates: int | str | None = None,
        start: int = 0,
        local_lengthscale: bool = False,
        fit_neighbours: int = 30,
        fit_terms: int | None = 8000,
        seed: int = 0,
        distributed: bool = False,
        window: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__()
        self.size, self.search, self.candidates, self.start = size, search, candidates, start
        self.local_lengthscale, self.distributed, self.progress = local_lengthscale, distributed, progress
        self.fit_neighbours, self.fit_terms, self.seed = fit_neighbours, fit_terms, seed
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
    def designs(self, x: Any) -> LocalDesigns:
        """The training points that the prediction at each of the points ``x`` rests on."""
        with lock_of(self):
            (queries,), posterior = self._read_queries((x,))[1], self._local_posterior()
        found = posterior.designs(self._fixed_prior(queries, posterior.covariance).points)
        factors = found[..., -1].to(queries.dtype, copy=True)
        return LocalDesigns(found[..., :-2].long(), found[..., -2].long(), factors)

    @torch.no_grad()
    def pool(self) -> Pool:
        """The training points under the current hyperparameters. For the searches and ``fit``."""
        keep_freed_tiles()
        held = self._held()
        covariance, _, columns = bound_at(self.covar_module, held.x[:1], torch.float64)
        return self._storage.pool(covariance, columns, held.x, held.noise)

    def neighbourhoods(self, points: Tensor, rows: Tensor) -> Neighbourhoods:
        """The data in some ``rows``, given all prepared ``points``. For ``fit``."""
        return self._held().neighbourhoods(points, rows)

    def ranks(self, *queries: Tensor) -> Ranks:
        """The processes that share a job, once they are known to have the same one."""
        self._check_settings()
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in queries)
        ranks = Ranks(self.distributed and not tracked, self.train_targets.device)
        noise = [] if (known := per_point_noise(self.likelihood)) is None else [known]
        values = (
            *queries,
            *(self.train_inputs or ()),
            self.train_targets,
            *noise,
            *self.state_dict().values(),
        )
        ranks.require_same(values, [getattr(self, name) for name in _SETTINGS])
        return ranks

    def _check_settings(self) -> None:
        check_search(self.search, self.size, self.candidates, self.start)
        require_whole(self.fit_neighbours, "fit_neighbours")
        require_whole(self.seed, "seed", smallest=0)
        if self.fit_terms is not None:
            require_whole(self.fit_terms, "fit_terms, unless it is None,")

    def _held(self) -> LocalData:
        if (dataset := self._dataset()) is None or not dataset.size:
            raise ValueError("The model holds no observations. Add some with observe.")
        return LocalData(dataset.inputs[0], dataset.targets, dataset.noise, self.mean_module, self.likelihood)

    def _local_posterior(self) -> LocalPosterior:
        self._check_settings()
        held = self._held()
        search = Search(self.pool(), self.search, self.size, self.candidates, self.start, self.seed)
        refit = LocalLengthscales(self.covar_module, held.x[:1]) if self.local_lengthscale else None
        return LocalPosterior(held, search, refit, self.ranks, self.progress)

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        posterior, trend = self._local_posterior(), self.mean_module
        if not isinstance(trend, Trend):
            return posterior
        features = trend.with_columns(self._columns).features(posterior.data.x).detach()
        return TrendPosterior(posterior, features, trend.names(features.shape[-1]))

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        posterior = self._training_posterior(options)
        return self._fixed_prior(test[0], posterior.covariance), posterior

    def _prediction(self, query: Query, batch_shape: torch.Size) -> Prediction:
        if query.posterior is None:
            return super()._prediction(query, batch_shape)
        with torch.set_grad_enabled(torch.is_grad_enabled() and query.prior.sites.requires_grad):
            mean, moments = query.moments()
            variance = moments.variance()
        return MarginalNormal.from_moments(mean.to(query.dtype), variance.to(query.dtype).contiguous())

    @torch.no_grad()
    def _check_noise_and_mean(self, x: Tensor) -> None:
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
            if old.noise is None or new.noise is None
            else storage.appended("noise", old.noise, new.noise)
        )
        inputs = (storage.extend_inputs(old.inputs[0], x),)
        self._store(Dataset(inputs, storage.appended("y", old.targets, targets), noise, None))

    def _saved_state(self) -> dict[str, Any]:
        settings = {name: np.asarray(getattr(self, name)).item() for name in _SETTINGS}
        return {**super()._saved_state(), "settings": settings}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        super()._load_state(state, device)
        self._storage = Storage()
        for name in _SETTINGS:
            setattr(self, name, state["settings"][name])

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
            super()._apply(fn, *arguments, **options)
            if self.train_inputs is not None:
                self.train_inputs, self.train_targets = (fn(self.train_inputs[0]),), fn(self.train_targets)
            self._storage = Storage()
        return self
