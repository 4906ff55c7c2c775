"""A GP whose targets are classes, counts, or readings with outliers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from torch import Tensor

from ..compute.host import reads_in_float64, writes_in_float64
from ..inference.chunks import in_chunks
from ..inference.module_copies import snapshot
from ..inference.protocols import Posterior, StoredPosterior
from ..inference.target_kinds import target_width
from ..inputs import device_of
from ..inputs.data import Inputs
from ..inputs.labels import aligned
from ..predictions.classes import ClassMoments, ClassPosteriors
from ..predictions.distribution import Prediction, exact_normal
from ..predictions.latent_response import class_response, latent_response
from ..predictions.response import Response
from ..saved.posteriors import Saveable
from ..solvers.neighbours.joint import VecchiaPosterior
from ..solvers.neighbours.pool import Pool
from ..solvers.neighbours.solver import JointNeighbours
from ..solvers.neighbours.training import TrainingPoints
from ..solvers.propagation.approximation import Approximation, LatentData
from ..solvers.propagation.evidence import log_evidence
from ..solvers.propagation.stream import streamed_sites
from ..solvers.propagation.sweeps import Normals
from ..solvers.propagation.targets import (
    class_count,
    function_count,
    on_latent_scale,
    require_likelihood,
    require_targets,
    require_variety,
)
from .dataset import Dataset
from .means import Trend
from .neighbour_model import NeighbourModel
from .priors import Prior, Query
from .transaction import lock_of
from .two_columns import Binomial, as_trials
from .vecchia import VecchiaGP

# How far the marginals may still move in a sweep, in their standard deviations, on little data and on much.
_EXACT_TOLERANCE, _LOCAL_TOLERANCE = 1e-4, 2e-3
# The design of a cavity holds this many times the number of neighbours.
_CAVITY_DESIGN = 3
_STAND_IN_NEIGHBOURS = 20


class LatentLeaveOneOut(NamedTuple):
    """Each target's latent values given all the other targets.

    :param mean: Their means, ``(n,)``, or ``(n, C)`` for several classes.
    :param variance: Their variances, of the same shape.
    :param log_probability: The log-probability, or log-density, that they give the target, ``(n,)``.
    """

    mean: Tensor
    variance: Tensor
    log_probability: Tensor


class LatentGP(NeighbourModel):
    r"""A GP whose targets follow a GPyTorch likelihood, :math:`y_i \sim p(y \mid f(x_i))`, at any size.

    Expectation propagation replaces each target by a Gaussian pseudo-observation: see section 3.6 of
    `Rasmussen and Williams (2006) <https://gaussianprocess.org/gpml/>`__. On those the model is the exact GP
    up to 1,000 points, and a :class:`VecchiaGP` beyond. ``model(x)`` is the joint posterior of the latent
    function, and ``model.response(x)`` the distribution of a new target.

    >>> x = gm.Sphere(2).random(40)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> model = gm.LatentGP(x, x[:, 2] > 0, kernel, gpytorch.likelihoods.BernoulliLikelihood()).eval()
    >>> model.probabilities([[0.0, 0.0, -1.0], [0.0, 0.0, 1.0]]).argmax(-1)  # at the poles
    tensor([0, 1])

    :param x: Points ``(n, D)``, or ``None`` to start without data.
    :param y: Their targets ``(n,)``: labels from 0 on, counts, amounts or readings. A ``Binomial`` and a
        ``Censored`` likelihood take two columns.
    :param kernel: Any pointwise kernel without batches. Several classes share it.
    :param likelihood: One of this library's; ``BernoulliLikelihood``, ``StudentTLikelihood`` or
        ``SoftmaxLikelihood(num_classes=C, mixing_weights=False)``; or any other whose ``forward`` turns each
        latent value into the distribution of one target.
    :param mean: That of the latent function, as for ``MetricGP``. Several classes also have learned
        ``class_offsets``, from the first class to each other one.
    :param neighbours: On large data, the predecessors of each latent value and of each term in ``fit``.
    :param window: The most observations to keep. The oldest are dropped, from ``x`` and ``y`` too.
    :param progress: Whether to show a progress bar once a prediction has taken two seconds.
    :raises ValueError: For a target that the likelihood cannot give, and for labels of one class only.
    :raises FactorizationError: At a prediction, if the propagation does not converge.
    :raises TypeError: For a kernel with batches or several outputs, or a ``Trend`` with several classes.
    """

    checkpoint_kind = "latent"
    settings = ("neighbours",)
    distributed, fit_terms = False, None

    @writes_in_float64
    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel,
        likelihood: Likelihood,
        mean: Any = None,
        *,
        neighbours: int = 24,
        window: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__()
        require_likelihood(likelihood)
        self.neighbours, self.progress = neighbours, progress
        if (count := function_count(likelihood)) > 1:
            if isinstance(mean, Trend):
                raise TypeError(
                    "Several classes take no Trend. Add a LinearKernel of the covariates to the kernel."
                )
            self.class_offsets = torch.nn.Parameter(torch.zeros(count - 1, device=device_of(kernel)))
            # A mean that all classes share changes no probability.
            mean = 0.0 if mean is None else mean
        self._build(x, y, kernel, mean, likelihood, window)
        if self._has_data():
            require_variety(likelihood, self.train_targets, fitting=False)

    @property
    def fit_neighbours(self) -> int:  # type: ignore[override]
        """The neighbours of each term of the likelihood in ``fit``: the same as ``neighbours``.

        :meta private:
        """
        return self.neighbours

    @reads_in_float64
    def log_predictive(self, x: Any, y: Any) -> Tensor:
        """The log-probability, or log-density, of each target on its own, by quadrature and not by sampling.

        :param x: Points ``(m, D)``.
        :param y: Their targets ``(m,)``.
        :return: ``(m,)``. Minus its mean is the log loss.
        :raises ValueError: For a target that the likelihood cannot give.
        """
        with lock_of(self):
            new = self._read_observations(x, y, None)
        return self._log_evidence(new.targets, self(*new.inputs))

    @reads_in_float64
    def probabilities(self, x: Any) -> Tensor:
        """The probability of each class, by quadrature and not by sampling.

        :param x: Points ``(..., m, D)``.
        :return: ``(..., m, C)``, with two columns for a Bernoulli likelihood.
        :raises TypeError: If the targets are not class labels.
        """
        count = class_count(self.likelihood)
        if count is None:
            raise TypeError("The targets are not classes. Use model.response(x) or log_predictive.")
        return self._class_probabilities(self(x), count)

    def _class_probabilities(self, latent: Prediction, count: int) -> Tensor:
        shape = latent.mean.shape[: latent.mean.dim() - isinstance(self.likelihood, SoftmaxLikelihood)]
        each = [self._log_evidence(latent.mean.new_full(shape, label), latent) for label in range(count)]
        return torch.stack(each, -1).softmax(-1)

    def _response_to(self, latent: Prediction, noise: Any = None, trials: Any = None) -> Response:
        self._check_new_noise(noise)
        if trials is not None and not isinstance(self.likelihood, Binomial):
            raise TypeError(
                f"trials= goes with a Binomial, and not a {type(self.likelihood).__name__}. Leave it out."
            )
        if count := class_count(self.likelihood):
            return class_response(self._class_probabilities(latent, count).double())
        likelihood, mean = snapshot(self.likelihood, torch.float64)[0], latent.mean.double()
        if trials is None:
            return latent_response(
                lambda values, _: likelihood.forward(values), mean, latent.variance.double()
            )
        counts = as_trials(aligned(trials, latent.axes, "trials"), mean).reshape(-1, 1)
        return latent_response(
            lambda values, rows: likelihood.forward(values, trials=counts[rows]),
            mean,
            latent.variance.double(),
        )

    def _log_evidence(self, y: Tensor, latent: Prediction) -> Tensor:
        with torch.no_grad():
            likelihood, count = snapshot(self.likelihood, torch.float64)[0], function_count(self.likelihood)
        shape = y.shape[:-1] if target_width(likelihood) else y.shape
        moments = (part.double().reshape(-1, count) for part in (latent.mean, latent.variance))
        return (
            log_evidence(likelihood, y.double().reshape(-1, *y.shape[len(shape) :]), *moments)
            .view(shape)
            .to(latent.mean.dtype)
        )

    @torch.no_grad()
    @reads_in_float64
    def leave_one_out(self, groups: None = None) -> LatentLeaveOneOut:  # type: ignore[override]
        """Predict each target from all the others. The propagation has these predictions at hand.

        :param groups: Must be ``None``.
        :return: The latent moments, and the log-probability of each target.
        :raises ValueError: If the model has no data, or for ``groups``.
        """
        if groups is not None:
            raise ValueError(
                "A LatentGP leaves out single targets only. For groups, build one on the other rows and call "
                "log_predictive."
            )
        with lock_of(self):
            held = self.latent_data()
            cavities = self._settled(held)[1]
        scores = log_evidence(held.likelihood, held.targets, *cavities)
        moments = (part.squeeze(-1) for part in cavities)
        return LatentLeaveOneOut(
            *(part.to(self.train_targets.dtype, copy=True) for part in (*moments, scores))
        )

    def latent_data(self) -> LatentData:
        """The data and the hyperparameters as the propagation takes them. For ``fit``.

        :meta private:
        """
        self._check_settings()
        pool, (x,) = self.pool(), self.train_inputs or ()
        likelihood, offsets = (
            snapshot(self.likelihood, torch.float64)[0],
            self._offsets(in_chunks(self.mean_module, x)),
        )
        return LatentData(
            pool, self._sites(), likelihood, self.train_targets.double(), offsets, self._features()
        )

    def approximation(self, held: LatentData) -> tuple[Approximation, float]:
        """Sites that have yet to settle, and the tolerance to which they should. For ``fit``.

        :param held: What ``latent_data`` gave, or some of its rows.
        :meta private:
        """
        if self.is_exact(held.pool):
            return Approximation(held, None, self.neighbours), _EXACT_TOLERANCE
        return Approximation(held, _CAVITY_DESIGN * self.neighbours, self.neighbours), _LOCAL_TOLERANCE

    def is_exact(self, pool: Pool | None = None) -> bool:
        # Any noise will do to choose a solver, and the pseudo-observations have none yet.
        pool = self.pool() if pool is None else pool
        return super().is_exact(pool.with_noise(pool.points.new_ones(len(pool))))

    def gaussian_stand_in(self, rows: Tensor | None = None) -> VecchiaGP:
        """A regression on rough latent values, with this model's own kernel and mean. For ``fit``.

        :param rows: If given, the regression is on the targets themselves, in these rows.
        :meta private:
        """
        with torch.no_grad():
            held, (x,) = self.latent_data(), self.train_inputs or ()
        if rows is None:
            targets = on_latent_scale(held.likelihood, held.targets, held.offsets[:, 0].detach()).to(x.dtype)
        else:
            x, targets = x[rows], self.train_targets[rows]
        stand_in = VecchiaGP(
            x, targets, self.covar_module, self.mean_module, fit_neighbours=_STAND_IN_NEIGHBOURS
        )
        stand_in._columns = self._columns
        return stand_in

    def _offsets(self, mean: Tensor) -> Tensor:
        """The prior mean of each latent function, in a further dimension."""
        mean = mean.double().unsqueeze(-1)
        if function_count(self.likelihood) == 1:
            return mean
        return mean + torch.nn.functional.pad(self.class_offsets.double(), (1, 0))

    @torch.no_grad()
    def _settled(self, held: LatentData) -> tuple[Normals, Normals]:
        """The sites after a propagation over all the data, and their cavities."""

        def settle() -> tuple[Normals, Normals]:
            require_targets(self.likelihood, held.targets)
            approximation, tolerance = self.approximation(held)
            approximation.settle(held, tolerance)
            return approximation.sites, approximation.cavities

        values = [
            held.targets,
            held.offsets,
            *self.likelihood.state_dict().values(),
            *(held.features or ())[:1],
        ]
        memory = self._storage.memory(held.pool)
        return memory.recall("sites", (self.neighbours, type(self.likelihood), memory.first), values, settle)

    def _posteriors_given(
        self, held: LatentData, sites: Normals, joint: bool = True
    ) -> list[StoredPosterior]:
        posteriors = []
        for function in range(held.offsets.shape[-1]):
            observations = held.observations(sites, function)
            training = self._training_points(held.pool.with_noise(observations.noise))
            training = replace(training, memory=training.memory.within(str(function)))
            posterior = self._condition(training, observations)
            if not joint and isinstance(posterior, VecchiaPosterior):
                posterior = posterior.marginal
            posteriors.append(held.with_trend(posterior))
        return posteriors

    def _posteriors(self) -> list[StoredPosterior]:
        with torch.no_grad():
            held = self.latent_data()
        if self.is_exact(held.pool):
            return self._posteriors_given(held, self._settled(held)[0])
        memory, settings = self._storage.memory(held.pool), (self.neighbours, type(self.likelihood))
        # Cavities come from designs, as in a propagation. That takes half the time of the joint means.
        marginals = partial(self._posteriors_given, joint=False)
        sites = streamed_sites(held, memory, settings, lambda: self._settled(held)[0], marginals)
        return self._posteriors_given(held, sites)

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        if function_count(self.likelihood) > 1:
            raise TypeError(
                "This needs one latent function, but the model has one for each class. For draws, use "
                "model(x).sample()."
            )
        return self._posteriors()[0]

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, Posterior]:  # type: ignore[override]
        first, *others = posteriors = self._posteriors()
        prior = self._fixed_prior(test[0], first.covariance)
        prior = prior._replace(points=prior.points.to(torch.float64, copy=True))
        return prior, ClassPosteriors(posteriors) if others else first

    def _prediction(self, query: Query, batch_shape: torch.Size) -> Prediction:
        if (count := function_count(self.likelihood)) == 1:
            return super()._prediction(query, batch_shape)
        prior = query.prior
        with torch.set_grad_enabled(torch.is_grad_enabled() and query.posterior is None):
            offsets = self._offsets(prior.mean.new_zeros(()))
        mean = (prior.mean.unsqueeze(-1) + offsets).flatten(-2)
        if query.posterior is None:
            return exact_normal(
                mean, ClassMoments([prior.moments()] * count), batch_shape, query.dtype, count
            )
        moments = Saveable(query.posterior).moments(prior.sites)
        return exact_normal(mean + moments.mean(), moments, batch_shape, query.dtype, count)

    def _neighbours(self, training: TrainingPoints) -> JointNeighbours:
        return JointNeighbours(training, self.neighbours)

    def _likelihood_for(self, kernel: Kernel, noise: Any) -> Likelihood:
        super()._likelihood_for(kernel, None)
        return noise

    def _check_new_noise(self, noise: Tensor | None) -> None:
        if noise is not None:
            raise ValueError(
                "A LatentGP's likelihood says how its targets scatter, so noise= would be ignored. Leave it "
                "out; for Gaussian targets with error bars, use MetricGP or VecchiaGP with KnownNoise."
            )

    def _usable(self, new: Dataset) -> Dataset:
        if new.targets.dim() == new.event_dims:
            require_targets(self.likelihood, new.targets)
        return super()._usable(new)
