"""A GP that predicts each point from a small design of its own."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..compute.host import reads_in_float64, writes_in_float64
from ..inference.protocols import Observations, StoredPosterior
from ..inputs import Average, Gradient, require_whole
from ..predictions.distribution import Prediction
from ..predictions.marginals import MarginalNormal
from ..solvers.neighbours.lengthscales import LocalLengthscales
from ..solvers.neighbours.local import DesignSettings, LocalPosterior
from ..solvers.neighbours.searches import check_search
from ..solvers.neighbours.solver import LocalNeighbours
from ..solvers.neighbours.training import TrainingPoints
from .likelihoods import task_count
from .local_outputs import several_outputs
from .neighbour_model import NeighbourModel
from .priors import Query
from .transaction import lock_of


class LocalDesigns(NamedTuple):
    """The design of each query."""

    #: Rows of the training data, ``(..., size)``, in the order of their choice. Merged readings are
    #: named by their central row.
    indices: Tensor
    #: ``(...)``, how many candidates each design was chosen from with the exact kernel.
    examined: Tensor
    #: ``(...)``, what the kernel's lengthscales are multiplied by; one without ``local_lengthscale``.
    lengthscale_factors: Tensor


class LocalGP(NeighbourModel):
    r"""A GP for 10^4 to 10^7 points, which conditions each query on ``size`` of them.

    Its predictions are marginal: for covariances and samples, use ``VecchiaGP``. The arguments from ``size``
    on are attributes too, and may be changed between calls.

    With the design :math:`N(x)` of a query, :math:`p(f(x) \mid y) \approx p(f(x) \mid y_{N(x)})`. The greedy
    searches are those of `Sung, Gramacy and Haaland <https://arxiv.org/abs/1604.04980>`__.

    >>> x = gm.Sphere(2).random(2000)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> model = gm.LocalGP(x, x[:, 2] + 0.1 * torch.randn(2000), kernel)
    >>> result = gm.fit(model)
    >>> model(x[:5]).variance.shape
    torch.Size([5])

    :param x: Points ``(n, D)``, or ``None`` to start without data.
    :param y: Their targets ``(n,)``.
    :param kernel: Any pointwise kernel without batches.
    :param mean: As for ``MetricGP``: by default a learned constant; or a number, a function or a ``Trend``.
    :param noise: As for ``MetricGP``: by default a learned variance; or given ones, or a ``KnownNoise``.
    :param size: The points in each design. With ``size >= n`` the model is the exact GP.
    :param search: ``"auto"`` is exact where the data's structure makes that cheap, as on a graph or for
        stations by times. Elsewhere it is ``"multiscale"``, with a low-rank part as far as that is needed.
        ``"multiscale"`` merges readings that the kernel cannot tell apart, and takes the most correlated of
        them and a few at each longer range. ``"nearest"`` takes the most correlated points as they are.
        ``"greedy"`` picks, one at a time, the candidate that most lowers the variance at the query.
        ``"max_distance"`` gives the designs of a greedy search among all points, skipping those that
        a bound rules out. ``"features"`` shortlists the candidates with a low-rank copy of the kernel.
    :param candidates: For ``"greedy"`` and ``"features"``: a number, or ``"all"``; by default ``8 * size``.
    :param start: A greedy design begins with this many of the most correlated points; laGP's with 6.
    :param local_lengthscale: Whether to refit the lengthscale on each design.
    :param fit_neighbours: The points that each term of the likelihood in ``fit`` is conditioned on.
    :param fit_terms: About how many terms the first steps of ``fit`` sample. The last take all, up to a
        million points; with ``None``, at any size.
    :param seed: Decides the landmarks of ``"features"``.
    :param distributed: Whether the ranks of ``torch.distributed`` share the work. Every rank must then hold
        the same model and make the same calls. A lone process works alone.
    :param window: The most observations to keep. The oldest are dropped, from ``x`` and ``y`` too.
    :param progress: Whether to show a progress bar once a prediction has taken two seconds.
    :raises ValueError: For data that ``MetricGP`` would refuse, batches, or a setting out of its range.
    :raises TypeError: For a kernel with batches.
    """

    checkpoint_kind, takes_outputs = "local", True
    settings = (*DesignSettings._fields, "local_lengthscale", "fit_neighbours", "fit_terms")

    @writes_in_float64
    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel,
        mean: Any = None,
        noise: Any = None,
        size: int = 120,
        search: str = "auto",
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
        self._build(x, y, kernel, mean, noise, window)

    @torch.no_grad()
    @reads_in_float64
    def designs(self, x: Any) -> LocalDesigns:
        """The training points that each prediction rests on.

        :param x: Points ``(..., m, D)``.
        :return: For each of them its design, ``(..., m, size)``; a shorter one if there are fewer readings.
        :raises TypeError: With several outputs, where each design is simply of the nearest points.
        """
        if task_count(self.likelihood):
            raise TypeError("With several outputs, each design is simply of the `size` nearest points.")
        with lock_of(self):
            (queries,), (training, observations) = self._read_queries((x,))[1], self._held()
            posterior = self._neighbours(training).local_posterior(observations)
        found = posterior.designs(self._fixed_prior(queries, posterior.covariance).points)
        factors = found[..., -1].to(queries.dtype, copy=True)
        return LocalDesigns(found[..., :-2].long(), found[..., -2].long(), factors)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_search(self._design_search(), self.size, self.candidates, self.start)
        require_whole(self.seed, "seed", smallest=0)

    def _predict_functional(
        self, functional: Gradient | Average, options: dict[str, Any], conditioned: bool
    ) -> Prediction:
        if isinstance(functional, Average):
            raise TypeError("A LocalGP has no covariance between points, and so no Average. Use a VecchiaGP.")
        return super()._predict_functional(functional, options, conditioned)

    def _design_search(self) -> str:
        return "multiscale" if self.search == "auto" else self.search

    def _neighbours(self, training: TrainingPoints) -> LocalNeighbours:
        settings = DesignSettings(self._design_search(), self.size, self.candidates, self.start, self.seed)
        if task_count(self.likelihood):
            if settings.search not in ("multiscale", "nearest") or self.local_lengthscale:
                raise ValueError(
                    "Several outputs are predicted from the nearest points. Leave out search= and "
                    "local_lengthscale=."
                )
            rows_per_point = len(training.pool) // len(self.train_targets)
            settings = DesignSettings("nearest", self.size * rows_per_point)
        (x,) = self.train_inputs or ()
        refit = LocalLengthscales(self.covar_module, x[:1]) if self.local_lengthscale else None
        is_required = self.search != "auto" or refit is not None or bool(task_count(self.likelihood))
        return LocalNeighbours(training, settings, refit, is_required)

    def _condition(self, training: TrainingPoints, observations: Observations) -> StoredPosterior:
        neighbours = self._neighbours(training)
        # The rows of several outputs are predicted together, which takes designs even on little data.
        return (neighbours.local_posterior if task_count(self.likelihood) else neighbours.condition)(
            observations
        )

    def _prediction(self, query: Query, batch_shape: torch.Size) -> Prediction:
        if query.posterior is None:
            return super()._prediction(query, batch_shape)
        with torch.set_grad_enabled(torch.is_grad_enabled() and query.prior.sites.requires_grad):
            if query.prior.tasks:
                return several_outputs(query.prior, cast(LocalPosterior, query.posterior), query.dtype)
            mean, moments = query.moments()
            variance = moments.variance()
        return MarginalNormal.from_moments(mean.to(query.dtype), variance.to(query.dtype).contiguous())
