"""A GP that predicts each point from a small design of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor
from tqdm.auto import tqdm

from ...compute.batches import unexpand
from ...compute.sizes import chunk_entries, require_memory, spans
from ...inference.binding import is_pointwise
from ...inference.distribution import ExactNormal
from ...inference.module_copies import snapshot
from ...inference.noise import check_new_noise, training_noise
from ...inputs import as_matching_floats, data, require_finite, require_whole
from .. import checkpoints
from ..likelihoods import NoiseFunction, PerPointNoise, likelihood_for
from ..means import mean_for
from ..neighbours.pool import Pool
from ..priors import bound_at
from . import kriging
from .kriging import Neighbourhoods
from .lengthscales import LocalLengthscales
from .marginals import MarginalNormal
from .ranks import Ranks
from .searches import Search, check_search
from .storage import Storage, prepared

_PROGRESS_DELAY_SECONDS = 2.0
_WITNESS_PARTNERS = 100_000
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


class LocalGP(gpytorch.models.GP):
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
    :param progress: Whether to show a progress bar once a prediction has taken two seconds.
    """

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
        progress: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(kernel, Kernel) or kernel.batch_shape or not is_pointwise(kernel):
            raise TypeError(
                "LocalGP takes one pointwise kernel without batches, such as ChordalKernel(space, "
                f"Matern(1.5)), but got {kernel!r}."
            )
        self.size, self.search, self.candidates, self.start = size, search, candidates, start
        self.local_lengthscale, self.distributed, self.progress = local_lengthscale, distributed, progress
        self.fit_neighbours, self.fit_terms, self.seed = fit_neighbours, fit_terms, seed
        self._check_settings()
        if x is None or y is None:
            raise ValueError("LocalGP starts from at least one observation. Pass x and y.")
        self._columns = data.column_names(x)
        x, y = (tensor.detach().clone() for tensor in as_matching_floats(x=x, y=y))
        x = data.as_inputs((x,), None, None)[0]
        self.train_inputs, self.train_targets = (x,), data.as_targets(y, x)
        _check_observations(x, self.train_targets)
        if len(x) == 0:
            raise ValueError("LocalGP starts from at least one observation, but x has no rows.")
        self.likelihood = likelihood_for(noise, x)
        self.mean_module: Mean = ConstantMean() if mean is None else mean_for(mean)
        self.covar_module, self._storage = kernel, Storage()
        # A cast of the user's kernel cannot be taken back, so the points are checked first.
        _check_points(self._preparer(), x)
        self.to(x.device, x.dtype).eval()
        self._noise()
        self.pool()

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior at ``x``."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, x: Any) -> MarginalNormal | ExactNormal:
        """The mean and variance of the latent function, differentiable in ``x`` at fixed designs."""
        given = self._as_queries(x)
        own = given.to(self.train_targets.dtype)
        prediction: MarginalNormal | ExactNormal
        if gpytorch.settings.prior_mode.on():
            prior = self.forward(own)
            prediction = ExactNormal(prior.mean, prior.lazy_covariance_matrix)
        else:
            prediction = self._marginals(given, own)
        # A noise function reads the points later, when the caller may have reused their memory.
        prediction.inputs = (own.clone() if isinstance(self.likelihood, NoiseFunction) else own,)
        return prediction

    def _marginals(self, given: Tensor, own: Tensor) -> MarginalNormal:
        tracked, prior_mean = torch.is_grad_enabled() and given.requires_grad, self.mean_module
        if tracked:
            # The residuals have no graph, so a gradient in the mean's parameters would be only a part.
            with torch.no_grad():
                prior_mean = snapshot(prior_mean, own.dtype)[0]
        with torch.set_grad_enabled(tracked):
            moments = self._for_each(given, designs=False)
            mean = moments[..., 0] + _in_chunks(prior_mean, own)
        dtype = given.dtype if given.is_floating_point() else own.dtype
        return MarginalNormal.from_moments(mean.to(dtype), moments[..., 1].to(dtype).contiguous())

    @torch.no_grad()
    def designs(self, x: Any) -> LocalDesigns:
        """The training points that the prediction at each of ``x`` rests on."""
        found = self._for_each(self._as_queries(x), designs=True)
        factors = found[..., -1].to(self.train_targets.dtype, copy=True)
        return LocalDesigns(found[..., :-2].long(), found[..., -2].long(), factors)

    @torch.no_grad()
    def observe(self, x: Any, y: Any, noise: Any = None) -> Self:
        """Add observations in place. The next prediction indexes only these, and a few recent ones.

        :param noise: Their noise variances, if and only if the model has one for each point.
        """
        (known,) = self.train_inputs
        (x,), y = data.as_observations(x, y, self.train_inputs, known.device, columns=self._columns)
        (x,) = data.like_inputs((x,), self.train_inputs)
        noise = None if noise is None else data.as_noise(noise, x)
        _check_observations(x, y, noise)
        check_new_noise(self.likelihood, noise)
        self._preparer()(x)
        self.mean_module(x)
        storage = self._storage
        if noise is None:
            training_noise(self.likelihood, (x,))
        else:
            self.likelihood.noise_covar.noise = storage.appended("noise", self.likelihood.noise, noise)
        self.train_targets = storage.appended("y", self.train_targets, y)
        self.train_inputs = (storage.extend_inputs(known, x),)
        return self

    def checkpoint(self) -> dict[str, Any]:
        """Hyperparameters, data and settings, for ``torch.save`` and ``torch.load(weights_only=True)``."""
        per_point = isinstance(self.likelihood, PerPointNoise)
        return {
            **checkpoints.header("local", self),
            "inputs": [checkpoints.stored(x) for x in self.train_inputs],
            "targets": checkpoints.stored(self.train_targets),
            "noise": checkpoints.stored(self.likelihood.noise) if per_point else None,
            "columns": self._columns,
            "settings": {name: np.asarray(getattr(self, name)).item() for name in _SETTINGS},
            "witness": self._witness(),
        }

    def load_checkpoint(self, state: dict[str, Any]) -> Self:
        """Take over a ``checkpoint``, whatever data this model holds; or raise and change nothing."""

        def apply(model: LocalGP) -> None:
            checkpoints.require_same_noise(model, state)
            checkpoints.load_hyperparameters(model, state)
            device = model.train_targets.device
            x, y = (tensor.to(device, copy=True) for tensor in (*state["inputs"], state["targets"]))
            model.train_inputs, model.train_targets = (x,), data.as_targets(y, x)
            if state["noise"] is not None:
                model.likelihood.noise_covar.noise = data.as_noise(state["noise"].to(device, copy=True), x)
            model._storage, model._columns = Storage(), state["columns"]
            for name in _SETTINGS:
                setattr(model, name, state["settings"][name])
            checkpoints.require_same_values(state["witness"], model._witness())

        checkpoints.load_whole(self, state, "local", apply)
        return self

    def _witness(self) -> dict[str, Tensor]:
        return checkpoints.witness(self, (self.train_inputs[0][:_WITNESS_PARTNERS],), self.forward)

    @torch.no_grad()
    def pool(self) -> Pool:
        """The training points under the current hyperparameters. For the searches and ``fit``."""
        kriging.keep_freed_tiles()
        (x,) = self.train_inputs
        covariance, _, columns = bound_at(self.covar_module, x[:1], torch.float64)
        if not isinstance(self.likelihood, NoiseFunction):
            _check_observations(x[:0], self.train_targets[:0], training_noise(self.likelihood, (x,)))
        return self._storage.pool(covariance, columns, x, self._noise)

    @torch.no_grad()
    def _noise(self) -> Tensor:
        (x,) = self.train_inputs
        if isinstance(self.likelihood, NoiseFunction):
            return _in_chunks(lambda part: training_noise(self.likelihood, (part,)), x).double()
        return unexpand(training_noise(self.likelihood, (x,)), 0).double().expand(len(x))

    def neighbourhoods(self, points: Tensor, rows: Tensor) -> Neighbourhoods:
        """The data in some ``rows``, given all prepared ``points``. For predictions and ``fit``."""
        x = self.train_inputs[0][rows.flatten()]
        per_point = isinstance(self.likelihood, PerPointNoise)
        noise = self.likelihood.noise[rows] if per_point else training_noise(self.likelihood, (x,))
        residual = self.train_targets[rows].double() - self.mean_module(x).reshape(rows.shape)
        return Neighbourhoods(rows, points[rows], noise.double().reshape(rows.shape), residual)

    def ranks(self, *queries: Tensor) -> Ranks:
        """The processes that share a job, once they are known to have the same one."""
        self._check_settings()
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in queries)
        ranks = Ranks(self.distributed and not tracked, self.train_targets.device)
        noise = [self.likelihood.noise] if isinstance(self.likelihood, PerPointNoise) else []
        values = (*queries, *self.train_inputs, self.train_targets, *noise, *self.state_dict().values())
        ranks.require_same(values, [getattr(self, name) for name in _SETTINGS])
        return ranks

    def _check_settings(self) -> None:
        check_search(self.search, self.size, self.candidates, self.start)
        require_whole(self.fit_neighbours, "fit_neighbours")
        require_whole(self.seed, "seed", smallest=0)
        if self.fit_terms is not None:
            require_whole(self.fit_terms, "fit_terms, unless it is None,")

    def _as_queries(self, x: Any) -> Tensor:
        return data.as_inputs((x,), self.train_inputs, self.train_targets.device, self._columns)[0]

    @torch.no_grad()
    def _preparer(self) -> Callable[[Tensor], Tensor]:
        covariance, _, columns = bound_at(self.covar_module, self.train_inputs[0][:1], torch.float64)
        return partial(prepared, covariance, columns)

    def _for_each(self, x: Tensor, designs: bool) -> Tensor:
        """For each query, the mean less the prior's and the variance; or its ``LocalDesigns`` in a row."""
        ranks, prepare, flat = self.ranks(x), self._preparer(), x.flatten(0, -2)
        _check_points(prepare, x)

        def own_share() -> Tensor:
            search = Search(self.pool(), self.search, self.size, self.candidates, self.start, self.seed)
            require_memory(4 * search.size**2, search.pool.points, "A design", "Pass a smaller size.")
            refit = self.local_lengthscale and LocalLengthscales(self.covar_module, self.train_inputs[0][:1])
            results = flat.new_zeros(len(flat), search.size + 2 if designs else 2, dtype=torch.float64)
            work = self._describe if designs else self._predict
            for part in self._chunks(ranks, len(flat), search.queries_per_chunk):
                results[part] = work(search, refit or None, prepare(flat[part]))
            return results

        return ranks.total(own_share).unflatten(0, x.shape[:-1])

    def _chunks(self, ranks: Ranks, count: int, step: int) -> Iterator[slice]:
        own = ranks.share(count)
        with tqdm(
            total=own.stop - own.start,
            desc="Predicting",
            unit=" points",
            delay=_PROGRESS_DELAY_SECONDS,
            leave=False,
            disable=not self.progress or ranks.rank > 0,
        ) as bar:
            for part in spans(own.start, own.stop, step):
                yield part
                bar.update(part.stop - part.start)

    def _tiles(self, search: Search, rows: Tensor) -> Iterator[tuple[slice, Neighbourhoods]]:
        """The data of some designs at a time; or of just one, if all are the same."""
        step = len(rows) if search.takes_all else kriging.designs_per_tile(search.size, rows.device)
        for part in spans(0, len(rows), step):
            with torch.no_grad():
                own = self.neighbourhoods(search.pool.points, rows[:1] if search.takes_all else rows[part])
            yield part, own

    def _predict(self, search: Search, refit: LocalLengthscales | None, queries: Tensor) -> Tensor:
        posterior = refit.posterior if refit else partial(kriging.posterior, search.pool.covariance)
        moments = [
            posterior(own, queries[part].unflatten(0, (len(own.rows), -1))).flatten(0, 1)
            for part, own in self._tiles(search, search(queries.detach())[0])
        ]
        return torch.cat(moments)

    def _describe(self, search: Search, refit: LocalLengthscales | None, queries: Tensor) -> Tensor:
        rows, examined = search(queries)
        factors = queries.new_ones(len(queries))
        if refit:
            for part, own in self._tiles(search, rows):
                factors[part] = refit.factors(own)
        return torch.column_stack((rows, examined, factors))

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        self.train_inputs, self.train_targets = (fn(self.train_inputs[0]),), fn(self.train_targets)
        self._storage = Storage()
        return super()._apply(fn, *arguments, **options)


def _in_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One number for each row of ``x``, from a function whose memory may grow with the rows that it gets."""
    parts = x.flatten(0, -2).split(max(chunk_entries(x.device) // (32 * x.shape[-1]), 1))
    try:
        values = [function(part) for part in parts]
    except ValueError:
        # Name the row among all the points, not within a chunk.
        function(x)
        raise
    if values[0].dim() > 1:
        raise ValueError("LocalGP takes a mean and a noise without batches: one number for each point.")
    return torch.cat([own.expand(len(part)) for own, part in zip(values, parts, strict=True)]).view(
        x.shape[:-1]
    )


@torch.no_grad()
def _check_points(prepare: Callable[[Tensor], Tensor], x: Tensor) -> None:
    _in_chunks(lambda part: prepare(part).new_zeros((), dtype=torch.bool), x)


def _check_observations(x: Tensor, y: Tensor, noise: Tensor | None = None) -> None:
    if x.dim() > 2 or y.dim() > 1 or (noise is not None and noise.dim() > 1):
        raise ValueError(
            "LocalGP takes points of shape (n, D), and targets and noise of shape (n,): no batch."
        )
    require_finite(y, "y")
