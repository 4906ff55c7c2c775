"""A drop-in ``ExactGP`` that is exact at every size, and adds and drops observations in O(n^2)."""

from __future__ import annotations

import inspect
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self, cast

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import Likelihood
from gpytorch.models.exact_prediction_strategies import (
    DefaultPredictionStrategy,
    InterpolatedPredictionStrategy,
)
from torch import Tensor

from ..compute.batches import concatenate
from ..compute.host import reads_in_float64, writes_in_float64
from ..compute.precision import safe_dtype
from ..compute.stamp import Stamp
from ..compute.transforms import is_traced, is_transformed, outside_transforms
from ..inference.binding import is_pointwise
from ..inference.covariances import Covariance
from ..inference.functionals import SLOPE
from ..inference.gpytorch_internals import overrides_prior, training_prior_of
from ..inference.module_copies import independent_copy
from ..inference.moments import ConditionalMoments
from ..inference.noise import check_new_noise, per_point_noise
from ..inference.protocols import Cache, StoredPosterior
from ..inference.rows import Functionals
from ..inputs import Average, Gradient, data, paired
from ..inputs.data import Inputs
from ..inputs.missing import has_missing
from ..inputs.pairs import paired_vectors
from ..inputs.rows import at_rows, reordering, row_labels
from ..inputs.schema import Schema
from ..predictions.distribution import Prediction
from ..predictions.strategy import prediction_strategy
from ..solvers.dense.forks import Fork, next_fork
from ..solvers.dense.posterior import DenseCache
from ..solvers.dense.solution import Slack
from .base import Model
from .columns import introduce_columns
from .conditioning import for_transforms, rests_on_constants, solver_for, with_trend
from .dataset import Dataset
from .functionals import FunctionalPriors
from .likelihoods import NoiseFunction, PerPointNoise, task_count
from .measurements import average_data, gradient_data
from .priors import Prior, Query, Rows, UnsupportedPriorError, read_prior
from .row_noise import (
    KIND_LIKELIHOODS,
    add_kind_likelihoods,
    noise_groups,
    noise_of_kind,
    noise_of_training_rows,
    row_noise,
)
from .transaction import change_data, lock_of

_INDIRECT = (
    "Gradients and averages need a model with one output, whose forward calls one pointwise kernel on x as "
    "it is. Put a transform of the points in an ExtrinsicKernel, and add or multiply kernels, not matrices."
)


class ExactGP(Model, gpytorch.models.ExactGP):
    r"""Subclass this in place of ``gpytorch.models.ExactGP``; ``forward`` and training stay as they are.

    Its posterior is that of :class:`MetricGP`, with the mean
    :math:`m(x) + k(x, X) (K + \Sigma)^{-1} (y - m(X))`: equations (2) and (3) of `Koepernik and Pfaff (2021),
    JMLR 22(244) <https://jmlr.org/papers/v22/>`__. It is exact at every size, whatever GPyTorch's solver
    settings.

    >>> class MyGP(gm.ExactGP):
    ...     def __init__(self, x, y):
    ...         super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
    ...         self.kernel = ScaleKernel(gpytorch.kernels.RBFKernel())
    ...
    ...     def forward(self, x):
    ...         return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))
    >>> x = torch.rand(20, 2)
    >>> model = MyGP(x, x.sum(-1)).eval().observe([0.5, 0.5], 1.0)
    >>> model(x[:3]).mean.shape
    torch.Size([3])

    :param train_inputs: Inputs ``(..., n, D)``, a tuple of such tensors, or ``None`` for a model without
        data. It may be passed as ``train_x``.
    :param train_targets: Targets ``(..., n)``, or ``(..., n, tasks)``. It may be passed as ``train_y``.
    :param likelihood: A Gaussian likelihood.
    :param window: The most observations to keep. The oldest are dropped, from the first data too.
    :param solve_dtype: The precision of the kernel and the solves, whatever the model's own.
    :param aliases: ``train_x`` and ``train_y``.
    :raises ValueError: For data that is not finite or whose shapes differ, or another ``solve_dtype`` than
        float32 or float64.
    :raises FactorizationError: In a call, if the covariance is singular. No jitter is added.
    """

    checkpoint_kind = "exact"
    takes_transforms = True
    prediction_strategy: DefaultPredictionStrategy | None
    _cache: Cache | None
    _fork: Fork | None = None
    #: What GPyTorch's ``prediction_strategy`` was made from, where the model needs one.
    _strategy_stamp: Stamp | None = None

    def __init__(
        self,
        train_inputs: Any = None,
        train_targets: Any = None,
        likelihood: Likelihood | None = None,
        *,
        window: int | None = None,
        solve_dtype: torch.dtype = torch.float64,
        **aliases: Any,
    ) -> None:
        inputs, targets = aliases.pop("train_x", train_inputs), aliases.pop("train_y", train_targets)
        if solve_dtype not in (torch.float32, torch.float64):
            raise ValueError(f"solve_dtype must be torch.float64 or torch.float32, not {solve_dtype!r}.")
        if (inputs is None) != (targets is None):
            raise ValueError("Pass both inputs and targets, or None for both to start without data.")
        tables = inputs, targets
        inputs, targets, _ = paired(inputs, targets)
        columns = Schema.of(inputs)
        if inputs is not None:
            inputs = data.as_inputs(
                data.separate_inputs(columns.read(inputs), self._input_count()), None, None
            )
            # GPyTorch's users build a model first and switch its NaN policy on later; each use checks.
            targets = data.as_targets(targets, inputs[0], tasks=task_count(likelihood), allow_missing=True)
        super().__init__(inputs, targets, likelihood, **aliases)
        self.solve_dtype, self._columns = solve_dtype, columns
        if inputs is not None:
            self._assign(labels=row_labels(*tables, inputs[0].shape[-2]), has_gaps=has_missing(targets))
        self._name_targets(*tables)
        self._set_window(window)
        self._slide(0)

    @reads_in_float64
    def __call__(self, *inputs: Any, **options: Any) -> MultivariateNormal:
        """The prior in training mode; in evaluation mode, the posterior of the latent function.

        :param inputs: Points ``(..., m, D)``, one argument for each input of ``forward``; or a ``Gradient``
            or an ``Average``.
        :param options: Further arguments of ``forward``.
        :return: A distribution of event shape ``(m,)``; ``(m, tasks)``; or ``(m, D)`` for vectors.
        :raises RuntimeError: In training mode, for other points than the training inputs.
        """
        if self.training and not any(isinstance(x, (Gradient, Average)) for x in inputs):
            self._require_training_inputs(inputs)
            # Training changes the hyperparameters, and needs the factor's memory.
            self._remember(None)
        try:
            return super().__call__(*inputs, **options)
        except UnsupportedPriorError as unsupported:
            if not self._is_conditioned() or gpytorch.settings.prior_mode.on():
                return unsupported.prior
        with lock_of(self):
            if overrides_prior(self):
                self._renew_strategy(options)
            return super(Model, self).__call__(*self._read_queries(inputs)[1], **options)

    @writes_in_float64
    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None, **options: Any) -> Self:
        """A new model with more observations, which shares this one's factor and leaves it unchanged.

        :param inputs: Points ``(..., m, D)``. Batch dimensions in front of the model's make a batch of
            models. Gradients reach them.
        :param targets: Their targets ``(..., m)``, likewise.
        :param noise: Their noise variances, as for ``observe``.
        :param options: Further arguments of ``forward``.
        :return: A model of this class, in O(n^2) for each new point.
        """
        with lock_of(self):
            if isinstance(self.prediction_strategy, InterpolatedPredictionStrategy):
                # GPyTorch updates a grid in constant time, but ruins the model that it copies if that fails.
                twin = independent_copy(self, shared=(self.prediction_strategy,))
                new = twin._take_in(inputs, targets, noise, batch_of_one=True)
                known_noise = {} if new.noise is None else {"noise": new.noise}
                stock = super(Model, twin).get_fantasy_model
                return stock(list(new.inputs), new.targets, **known_noise, **options)
            if self._cache is None:
                self._factorize(options)
            cache, known = self._cache, self.train_inputs
            model = self._twin()
            new = model._take_in(inputs, targets, noise, batch_of_one=True)
            if not self._has_data():
                model._begin(new, options)
                return model
            if isinstance(cache, DenseCache) and known is not None:
                constant = not any(x.requires_grad for x in known)
                model.__dict__["_fork"] = next_fork(
                    self._fork, known[0].shape[-2], cache.solution, new.inputs, new.noise, constant
                )
            model._extend(*model._with_room(new, options), options)
            grown = model._cache
            if (
                isinstance(grown, DenseCache)
                and isinstance(cache, DenseCache)
                and not grown.solution.descends_from(cache.solution)
            ):
                # Our factor may be out of date, and then every sibling would make its own.
                self._factorize(options)
            return model

    def set_train_data(
        self, inputs: Any = None, targets: Any = None, strict: bool = True, noise: Any = None
    ) -> None:
        """Replace the data, as in GPyTorch.

        :param inputs: New points, or ``None`` to keep them. Kept targets and noise follow their labels.
        :param targets: New targets, or ``None`` to keep them.
        :param strict: Whether shapes, float types and devices must stay as they are.
        :param noise: New variances, as for ``observe``.
        """
        change_data(self, self._replace_data, inputs, targets, noise, strict)

    @reads_in_float64
    def marginals_at(
        self, inputs: Any, options: dict[str, Any], earlier: ConditionalMoments | None
    ) -> tuple[Tensor, Tensor, ConditionalMoments | None]:
        try:
            prior, posterior, dtype = self.query_at(*inputs, **options)
        except UnsupportedPriorError:
            found = self(*inputs, **options)
            return found.mean, found.variance, None
        moments = None
        if posterior is None:
            mean, variance = prior.mean.clone(), prior.moments().variance()
        else:
            slack = 0.0 if prior.direct or prior.exact_points else Slack.of(prior.mean.dtype)
            moments = cast(StoredPosterior, posterior).followed(prior.sites, earlier, slack)
            mean, variance = prior.mean + moments.mean(), moments.variance()
        both = (moment.to(dtype) for moment in torch.broadcast_tensors(mean, variance))
        mean, variance = (
            moment.unflatten(-1, (-1, prior.tasks)) if prior.tasks else moment for moment in both
        )
        return mean, variance, moments

    def training_rows(self) -> Rows | None:
        dataset = self._dataset()
        if dataset is None or not (
            dataset.functionals or any(hasattr(self, name) for name in KIND_LIKELIHOODS)
        ):
            return None
        prior = partial(self._training_prior, {})
        slopes = dataset.functionals and dataset.functionals.kinds == SLOPE
        noise, groups = self.noise_of_observations, noise_groups(self, dataset)
        return Rows(dataset.targets, prior, lambda: prior().covariance, noise, slopes=slopes, noises=groups)

    # The data.

    def _read_observations(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        if isinstance(x, Gradient):
            points, y, noise = paired_vectors(x.x, self._in_output_order(x.x, y, True), noise)
            (given,), (points,) = self._read_queries((points,))
            held = self.train_functionals
            earlier = None if held is None else self.train_targets.masked_select(held.kinds == SLOPE)
            new = gradient_data(given, self._functional_priors({}).frame(given, points), y, noise, earlier)
        elif isinstance(x, Average):
            new = average_data(*x.read(lambda part: self.read_points(part)[0]), y, noise)
        else:
            return super()._read_observations(x, y, noise, batch_of_one)
        if per_point_noise(self.likelihood) is not None:
            check_new_noise(self.likelihood, new.noise)
        elif new.noise is None and isinstance(x, Average) and isinstance(self.likelihood, NoiseFunction):
            raise ValueError("This model's noise is a function of one point. Pass noise= for an Average.")
        return new._replace(has_gaps=has_missing(new.targets)) if new.size else new.select(slice(0))

    def _store(self, dataset: Dataset) -> None:
        if dataset.functionals is not None:
            add_kind_likelihoods(
                self, dataset, lambda: self._functional_priors({}).column_places(dataset.inputs[0])
            )
        if (wide := dataset.functionals is not None) != (self.train_functionals is not None):
            self._remember(self._cache.relaid(wide) if isinstance(self._cache, DenseCache) else None)
        self.__dict__["prediction_strategy"] = None
        super()._store(dataset)

    def _replace_data(self, inputs: Any, targets: Any, noise: Any, strict: bool) -> None:
        strict, tables = strict and self._has_data(), (inputs, targets)
        inputs, targets, noise = self._paired(inputs, targets, noise)
        held = self._dataset() or self._held_data
        if inputs is None:
            targets = at_rows(targets, held.labels, "y", bool(held.tasks))
            noise = at_rows(noise, held.labels, "noise", bool(held.tasks))
        else:
            given, known = data.separate_inputs(inputs, self._input_count()), self.train_inputs
            schema = self._columns.replaced_by(given[0], known[0].shape[-1] if known else None)
            # The old points do not tell which of the new levels are seen.
            self.__dict__["_columns"] = schema = introduce_columns(self, schema)
            inputs = data.as_inputs(given, known if strict else None, self.data_device(), schema, True)
            self._check_new_points(inputs)
            if self.train_functionals is not None and (strict or targets is None):
                raise ValueError(
                    "This model holds gradients or averages, which new points would turn into values. To "
                    "replace all its data by values, pass inputs, targets and strict=False."
                )
            labels = row_labels(*tables, inputs[0].shape[-2])
            keeps_some = targets is None or (noise is None and per_point_noise(self.likelihood) is not None)
            if keeps_some and (places := reordering(held.labels, labels)) is not None:
                self._store(held.select(torch.as_tensor(places, device=inputs[0].device)))
        rows = inputs or self.train_inputs
        if targets is not None and rows is not None:
            targets = data.as_targets(targets, rows[0], tasks=task_count(self.likelihood))
        if noise is not None and rows is not None:
            noise = self._read_noise(noise, rows[0])
            self._check_new_noise(noise)
        elif (
            isinstance(self.likelihood, PerPointNoise)
            and rows
            and rows[0].shape[-2] * self._held_data.noise_width != self.likelihood.noise.shape[-1]
        ):
            check_new_noise(self.likelihood, None)
        super().set_train_data(inputs, targets, strict)
        if targets is not None:
            self._assign(has_gaps=has_missing(targets))
        if noise is not None or inputs is not None:
            self._store(self._held_data._replace(noise=noise))
        if inputs is not None:
            self._fork = None
            self._assign(functionals=None, labels=labels)
            if targets is not None:
                self._slide(0)

    def _check_new_points(self, inputs: Inputs) -> None:
        """Refuse inputs that are not points of the kernel's space, where the model can know that early."""

    def _input_count(self) -> int | None:
        """How many inputs ``forward`` takes, which tells a list of inputs from a list of rows."""
        if self.train_inputs is not None:
            return len(self.train_inputs)
        parameters = inspect.signature(self.forward).parameters.values()
        positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        return 1 if len(positional) == 1 and positional[0].kind != inspect.Parameter.VAR_POSITIONAL else None

    def _extend(self, old: Dataset, new: Dataset, options: dict[str, Any]) -> None:
        self._store(old.followed_by(new))
        try:
            if self._has_data():
                with torch.no_grad():
                    self._posterior(self._training_prior(options))
        except UnsupportedPriorError:
            self._remember(None)
        except ValueError:
            # Name the row among the new points, not among all of them.
            self._check_points(data.like_inputs(new.inputs, old.inputs), options)
            raise

    def _drop(self, dataset: Dataset, rows: list[int]) -> None:
        if rows and self._cache is not None:
            self._remember(self._cache.without(_factor_rows(self._in_components(dataset), rows)))
        if self._fork is not None:
            self._fork = self._fork._replace(rows=self._fork.rows - bisect_left(rows, self._fork.rows))
        super()._drop(dataset, rows)

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        self.__dict__["_fork"] = None
        super(ExactGP, self.train())._load_state(state, device)

    def _solves_itself(self) -> bool:
        return is_pointwise(self) and not overrides_prior(self)

    # Priors.

    def _prior(self, inputs: Inputs, options: dict[str, Any], noisy_points: int = 0) -> Prior:
        """The prior at ``inputs``, of which the first ``noisy_points`` are to be conditioned on."""
        prior = read_prior(
            self, inputs, safe_dtype(self.solve_dtype, inputs[0].device), options, noisy_points
        )
        return self._with_trend(prior, inputs[0])

    def _training_prior(self, options: dict[str, Any]) -> Prior:
        inputs, _, _, _, functionals, *_ = self._held_data
        if functionals is not None:
            return self._functional_priors(options).of_rows(inputs[0], functionals)
        return self._prior(inputs, options, inputs[0].shape[-2])

    def _functional_priors(self, options: dict[str, Any]) -> FunctionalPriors:
        def of_values(x: Tensor) -> Prior:
            if task_count(self.likelihood) or self._input_count() not in (None, 1) or overrides_prior(self):
                raise TypeError(_INDIRECT)
            tracking = torch.is_grad_enabled()
            try:
                # Derivatives in the points may take autograd, which cannot use what inference mode has made.
                with torch.inference_mode(False), torch.set_grad_enabled(tracking):
                    prior = self._prior((x.view_as(x),), options)
            except UnsupportedPriorError:
                raise TypeError(_INDIRECT) from None
            if not prior.direct:
                raise TypeError(_INDIRECT)
            return prior

        return FunctionalPriors(self, of_values, self.train_functionals)

    # Posteriors.

    def _is_conditioned(self) -> bool:
        return not self.training and self._has_data()

    def _ask(
        self, given: Inputs, test: Inputs, options: dict[str, Any], conditioned: bool, forked: bool
    ) -> Query:
        if self.train_functionals is None:
            return super()._ask(given, test, options, conditioned, forked)
        # Only a call forks, and one in training mode is on the training rows.
        if self.training and forked and test[0].shape[-2] == self.train_targets.shape[-1]:
            prior = self._training_prior(options)
        else:
            prior = self._functional_priors(options).of_rows(test[0], Functionals.values(test[0]))
        posterior = self._posterior_under(prior.covariance, options, forked) if conditioned else None
        return Query(prior, posterior, self._result_dtype(given[0], test[0], prior))

    def _predict_functional(
        self, functional: Gradient | Average, options: dict[str, Any], conditioned: bool
    ) -> Prediction:
        priors = self._functional_priors(options)
        if isinstance(functional, Gradient):
            (given,), (x,) = self._read_queries((functional.x,))
            prior, rows, asked = priors.of_gradient(x)
        else:
            given, weights = functional.read(lambda part: self.read_points(part)[0])
            (x,) = data.like_inputs((given,), self._known_inputs() or (given,))
            rows, asked = Functionals.averages(x, weights)
            prior = priors.of_rows(rows, asked)
        if self.training and gpytorch.settings.prior_mode.off():
            self._require_training_inputs((rows,))
        posterior = self._posterior_under(prior.covariance, options, True) if conditioned else None
        batches = [part.shape[:-2] for part in (rows, *(self.train_inputs or ()))] if conditioned else []
        query = Query(prior, posterior, self._result_dtype(given, x, prior))
        prediction = self._prediction(query, data.common_batch(*batches), asked)
        # No one point stands for an average in a noise function.
        prediction.inputs = (x.clone(),) if isinstance(functional, Gradient) else None
        return prediction

    def _prediction(
        self, query: Query, batch_shape: torch.Size, asked: Functionals | None = None
    ) -> Prediction:
        prediction = super()._prediction(query, batch_shape)
        prediction.at_training_inputs = self.training
        dataset = self._dataset() if self.training else None
        if noise := (dataset and noise_of_training_rows(self, dataset)) or (
            asked and noise_of_kind(self, asked)
        ):
            prediction.lazy_covariance_matrix.in_components().own_noise = noise
        return prediction

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        if overrides_prior(self):
            raise UnsupportedPriorError(None)
        train = self.train_inputs or ()
        count = train[0].shape[-2]
        data.common_batch(train[0].shape[:-2], test[0].shape[:-2])
        joint = tuple(concatenate(pair, -2, 2) for pair in zip(train, test, strict=True))
        prior = self._prior(joint, options, count)
        rows = count * (prior.tasks or 1)
        at_test = prior._replace(
            mean=prior.mean[..., rows:],
            points=prior.points_of(test[0]) if prior.direct else prior.points[..., rows:, :],
            features=None if prior.features is None else prior.features[..., rows:, :].to(prior.points.dtype),
        )
        return at_test, self._posterior_for_queries(prior, options, forked)

    def _posterior_under(
        self, covariance: Covariance, options: dict[str, Any], forked: bool
    ) -> StoredPosterior:
        """The posterior for queries whose prior was made apart from that of the training data."""
        prior = self._training_prior(options)._replace(covariance=covariance)
        return self._posterior_for_queries(prior, options, forked)

    def _posterior_for_queries(self, prior: Prior, options: dict[str, Any], forked: bool) -> StoredPosterior:
        """Under a transform, the factor is made and kept outside it wherever that loses no derivative."""
        has_own_rows = (prior.direct or prior.exact_points) and not prior.covariance.stored
        if has_own_rows and is_transformed() and not is_traced():
            dataset = self._in_components(self._dataset() or self._held_data)
            if rests_on_constants(
                self._training_prior(options), dataset, row_noise(self, dataset, prior.tasks)
            ):
                with outside_transforms():
                    return for_transforms(self._training_posterior(options), prior.covariance)
        return self._posterior(prior, forked)

    def _training_posterior(self, options: dict[str, Any]) -> StoredPosterior:
        return self._posterior(self._training_prior(options), forked=False)

    def _posterior(self, prior: Prior, forked: bool = True) -> StoredPosterior:
        """Condition on the training data a prior whose first rows are at the training inputs."""
        dataset = self._in_components(self._dataset() or self._held_data)
        noise = row_noise(self, dataset, prior.tasks)
        solver, observations = solver_for(prior, dataset, noise, self._cache, self._fork if forked else None)
        try:
            posterior = solver.condition(observations)
        except ValueError:
            if dataset.observed() is None:
                # The targets may have gaps that came outside the policy that skips them.
                data.as_targets(self.train_targets, dataset.inputs[0], tasks=task_count(self.likelihood))
            raise
        self._remember(posterior.cache)
        return with_trend(posterior, prior, dataset)

    def _factorize(self, options: dict[str, Any]) -> None:
        """Bring the factor up to date with the data and the hyperparameters."""
        if self._has_data():
            with torch.no_grad(), suppress(UnsupportedPriorError):
                self._posterior(self._training_prior(options))

    def _remember(self, cache: Cache | None) -> None:
        self.__dict__["_cache"] = cache

    def _twin(self) -> Self:
        return independent_copy(self, (self._held_data, self._cache, self._fork, self._strategy_stamp))

    # GPyTorch's own path.

    def _renew_strategy(self, options: dict[str, Any]) -> None:
        """Have GPyTorch's own call use an exact solve of the current values, where the kernel allows it."""
        inputs, stamp = list(self.train_inputs or ()), self._strategy_stamp
        noise = getattr(self.likelihood, "noise", self.train_targets)
        values = [*inputs, self.train_targets, noise, *self.parameters(), *self.buffers()]
        if self.prediction_strategy and stamp and stamp.holds(values):
            return
        self.prediction_strategy, self._strategy_stamp = None, Stamp(values)
        if not is_pointwise(self):
            return
        prior = training_prior_of(self, inputs, options)
        if type(prior.lazy_covariance_matrix) is LazyEvaluatedKernelTensor:
            strategy = prediction_strategy(inputs, prior, self.train_targets, self.likelihood, self._cache)
            self.prediction_strategy = strategy
            self._remember(getattr(strategy, "cache", None))

    def _require_training_inputs(self, inputs: Any) -> None:
        known = self.train_inputs
        if known is not None and (
            gpytorch.settings.debug.off() or list(map(id, inputs)) == list(map(id, known))
        ):
            return
        if known is None or not all(map(torch.equal, self._read_queries(inputs)[1], known)):
            raise RuntimeError(
                "You must train on the training inputs! The model is in training mode; to predict, call "
                "model.eval() first."
            )


def _factor_rows(dataset: Dataset, points: list[int]) -> list[int]:
    """The rows of the factor that belong to some observations: one for each task that is not missing."""
    tasks = dataset.tasks or 1
    rows = [point * tasks + task for point in points for task in range(tasks)]
    observed = dataset.observed()
    if observed is None:
        return rows
    places = {row: place for place, row in enumerate(observed.tolist())}
    return [places[row] for row in rows if row in places]
