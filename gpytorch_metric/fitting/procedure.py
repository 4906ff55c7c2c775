"""One fit from start to end: which objectives a model gets, and what is reported."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import gpytorch
import numpy as np
import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from tqdm.auto import tqdm

from ..compute.ranks import Ranks
from ..inference.functionals import FunctionalCovariance
from ..models.base import Model
from ..models.neighbour_model import NeighbourModel
from ..models.ready_made import ReadyMade
from ..predictions.distribution import ExactNormal
from ..solvers.neighbours.blocks import Level
from ..solvers.neighbours.vecchia import Density, VecchiaDensity
from .axes import axes_of
from .coordinates import Coordinates
from .estimates import bound_sides, entries, fit_result, parameter_names, tabulate, trend_estimates
from .exact_density import ExactDensity
from .linear_terms import LinearTerms, with_priors
from .newton import Descent
from .objectives import FEW_OBSERVATIONS, ModelObjective, Objective, Problem
from .regression import Regression, RegressionObjective
from .result import Estimate, FitResult
from .search import Search
from .stages import Optimum, Stage, refine, with_signal_restored
from .structure import Structure
from .surrogates import Surrogates

# For the exact model's stand-in: its neighbours, and the terms that give the Hessian.
_NEIGHBOURS, _HESSIAN_TERMS = 30, 8000
_SEARCH_TERMS = 1024
# Up to this many rows with slopes among them, a light search on the exact likelihood is faster.
_FEW_SLOPES = 1000
# A sample is worth a stage of its own if it is at most this share of the next.
_WORTHWHILE_SHARE = 0.6
# At least one in this many of the last stage's terms give the Hessian.
_HESSIAN_RATIO = 8
_GPYTORCH_NOISE_FLOOR = 1e-4
# With fewer observations for each coefficient, plain maximum likelihood takes over 4% off the variances.
_OBSERVATIONS_PER_COEFFICIENT, _MOST_RESTRICTED = 25, 3000


class Procedure:
    """The fit of a model that holds its data.

    :param nearby: Whether to keep to the optimum next to the current values, and try no other scales.
    """

    def __init__(self, model: gpytorch.models.GP, bar: tqdm, max_steps: int, nearby: bool = False) -> None:
        # An earlier pass may have left it predicting, and the likelihood would then be under the posterior.
        self.model, self.max_steps, self.nearby = model.train(), max_steps, nearby
        self.ranks = (
            model.ranks() if isinstance(model, NeighbourModel) else Ranks(False, model.train_targets.device)
        )
        bar.disable |= self.ranks.rank > 0
        self.structure = structure = Structure(model)
        structure.require_scale()
        self.held, self.why_held = structure.undetermined()
        for guess in structure.guesses:
            if guess.unset:
                guess.apply()
        present = structure.targets.isfinite()
        self.observed: Tensor | slice = slice(None) if present.all() else present
        self.linear = LinearTerms(structure, self.observed) if structure.is_regression else None
        left_out = [
            *(guess.parameter for guess in self.held),
            *(self.linear.parameters if self.linear else ()),
        ]
        self.coordinates = Coordinates(model, structure.guesses, structure.units, left_out)
        self.noises = [own.parameter for own in structure.guesses if own.name == "raw_noise"]
        self.groups = structure.noise_groups()
        if self.groups:
            self.noises = [module.raw_noise for module, _ in self.groups]
        single = (len(self.noises) == 1 and not structure.has_tasks) or (self.groups and self.linear)
        floored = self.noises if single else []
        #: Whether each task learns a noise of its own, which has no floor but the one that is set here.
        self.by_task = isinstance(model, ReadyMade) and hasattr(model.likelihood, "raw_task_noises")
        floored = [model.likelihood.raw_task_noises] if self.by_task else floored
        signal, noise = map(self.coordinates.places_of, (structure.signal, floored))
        self.problem = Problem(model, self.coordinates, int(present.sum()), signal, noise, bar)
        #: The likelihood to report, where the search is on another.
        self._reported: Objective | None = None

    def run(self) -> FitResult:
        """Move the hyperparameters to the best optimum."""
        best = self._own_likelihood() if self.linear is None else self._regression(self.linear)
        if not self.nearby:
            best = with_signal_restored(best, axes_of(self.structure.guesses, self.coordinates))
        if self._reported is not None:
            value = self._reported.at(best.position, gradient=False, rescale=False).log_likelihood
            point = best.descent.point._replace(log_likelihood=value)
            best = best._replace(descent=best.descent._replace(point=point))
        self.coordinates.move_to(best.position)
        result = self._result(best)
        self.ranks.agree_on(self.model.parameters())
        for guess in self.structure.guesses:
            guess.remember()
        return result

    def _search(self, objective: Objective, thorough: bool = True) -> Search:
        return Search(objective, () if self.nearby else self.structure.guesses, self.max_steps, thorough)

    def _directly(self, objective: Objective, thorough: bool) -> Optimum:
        best = refine(self._search(objective, thorough), None, lambda _: objective, self._search)
        assert best is not None
        return best

    def _own_likelihood(self) -> Optimum:
        model, inputs, problem = self.model, self.structure.inputs, self.problem

        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

        def exact() -> tuple[Tensor, Tensor | None]:
            prior = model(*inputs)
            if type(prior) is gpytorch.distributions.MultivariateNormal and not isinstance(model, Model):
                prior = ExactNormal(prior.mean, prior.lazy_covariance_matrix)
            ours = isinstance(prior, ExactNormal)
            # Targets in float64 keep the loss of a float32 model from being rounded.
            per_point = mll(prior, model.train_targets.double() if ours else model.train_targets, *inputs)
            variances = None
            if ours and len(problem.noise):
                variances = (
                    prior.variance.mean(-2)
                    if self.by_task
                    else prior.variance.flatten(len(prior.batch_shape)).mean(-1, True)
                )
            return per_point.sum() * prior.event_shape.numel(), variances

        objective = ModelObjective(problem, exact)
        return self._directly(objective, thorough=problem.count <= FEW_OBSERVATIONS)

    def _is_scalable(self, data: Regression) -> bool:
        """Whether the learned scales multiply the whole covariance, and nothing else depends on them.

        Without noise they would, but the rounding of another factor can make a singular matrix of it.
        """
        problem = self.problem
        if not (len(problem.signal) and len(problem.noise)):
            return False
        with_prior = with_priors(self.model, [*self.structure.signal, *self.noises])
        if self.groups:
            learned = sum(module.noise * own[self.observed] for module, own in self.groups)
        else:
            learned = problem.learned_noise()
        return not with_prior and bool((data.noise() == learned).all())

    def _has_many_coefficients(self, linear: LinearTerms) -> bool:
        """Whether a trend absorbs so much of the noise that the plain likelihood would find too little."""
        count, rank = self.problem.count, linear.rank
        is_fixed_trend = self.structure.trend is not None and not linear.varies
        return (
            is_fixed_trend
            and max(count / _OBSERVATIONS_PER_COEFFICIENT, 1) < rank < count <= _MOST_RESTRICTED
        )

    def _restricted(self, data: Regression, objective: Callable[[Density], Objective], rank: int) -> Optimum:
        """The optimum of the restricted likelihood. The plain one is reported, since it can compare means."""
        alone, count = Ranks(False, data.points.device), self.problem.count
        restricted, self._reported = (
            objective(ExactDensity(alone, restricted=True)),
            objective(ExactDensity(alone)),
        )
        restricted.count -= rank
        few = count <= FEW_OBSERVATIONS
        if few or not data.suits_blocks() or data.covariance().sparse_precision(count) is not None:
            return self._directly(restricted, thorough=few)
        return self._in_stages(data, objective, restricted)

    def _regression(self, linear: LinearTerms) -> Optimum:
        model, problem, count, observed = self.model, self.problem, self.problem.count, self.observed
        structure, groups = self.structure, [own[observed] for _, own in self.groups]
        if self.by_task and len(problem.noise):
            tasks = torch.arange(model.train_targets.numel(), device=model.train_targets.device)
            groups = [(tasks % len(problem.noise) == task)[observed] for task in range(len(problem.noise))]
        sites, columns = structure.sites()[observed], (linear.columns, linear.varies)
        data = Regression(structure.covariance, sites, lambda: structure.noise()[observed], *columns, groups)
        objective = partial(RegressionObjective, problem, data, scalable=self._is_scalable(data))
        if self._has_many_coefficients(linear):
            return self._restricted(data, objective, linear.rank)
        exact = not isinstance(model, NeighbourModel) or model.is_exact()
        density: Density = ExactDensity(Ranks(False, data.points.device))
        covariance = data.covariance()
        if isinstance(covariance, FunctionalCovariance) and (
            len(covariance.terms.points) or count <= _FEW_SLOPES
        ):
            # Neighbours cannot stand in for an average.
            return self._directly(objective(density), thorough=count <= FEW_OBSERVATIONS)
        if exact and covariance.sparse_precision(count) is not None:
            # Neighbours would need the kernel's entries, which cost more than the exact likelihood.
            return self._directly(objective(density), thorough=False)
        if exact and count <= FEW_OBSERVATIONS:
            everything = Level(torch.arange(count, device=data.points.device).unsqueeze(0), count, 1)
            return self._directly(objective(VecchiaDensity([[everything]], density.ranks)), thorough=True)
        whole = objective(density)
        if exact and not data.suits_blocks():
            return self._directly(whole, thorough=False)
        return self._in_stages(data, objective, whole if exact else None)

    def _in_stages(
        self, data: Regression, objective: Callable[[Density], Objective], whole: Objective | None
    ) -> Optimum:
        """Search on ever more of Vecchia's terms, and end on the ``whole`` likelihood if there is one."""
        model, problem, observed, rows = self.model, self.problem, self.observed, self.structure.rows
        per_point, exact = 1 if rows is None else rows.per_point, whole is not None
        measured = isinstance(data.covariance(), FunctionalCovariance)
        neighbours, wanted = (
            (_NEIGHBOURS, _HESSIAN_TERMS) if exact else (model.fit_neighbours, model.fit_terms)
        )
        # Rows with gaps between them, and slopes, are ordered one by one.
        together = per_point if isinstance(observed, slice) else 1
        neighbours *= 2 if measured else per_point // together
        surrogates = Surrogates(
            problem, data, objective, neighbours, self.ranks, wanted is not None, together
        )

        def at_most(size: int, finer: int) -> int:
            return size if size <= _WORTHWHILE_SHARE * finer else finer

        def stage(size: int) -> Stage:
            return partial(surrogates.at, terms=size)

        middle = at_most(max(wanted or _HESSIAN_TERMS, surrogates.terms // _HESSIAN_RATIO), surrogates.terms)
        first = surrogates.for_all_scales(
            axes_of(self.structure.guesses, self.coordinates), at_most(_SEARCH_TERMS, middle)
        )
        last = stage(surrogates.terms) if whole is None else (lambda _: whole)
        try:
            best = refine(self._search(first), stage(middle), last, self._search)
        except NotPSDError:
            if not exact:
                raise
            best = None
        if best is not None:
            return best
        if whole is None:
            raise problem.error
        # Without noise, blocks can be factored at lengthscales where the whole matrix cannot.
        return self._directly(whole, thorough=False)

    def _result(self, best: Optimum) -> FitResult:
        (point, steps, trouble), problem, names = best.descent, self.problem, parameter_names(self.model)
        sides = bound_sides(self.coordinates, point.position)
        if point.on_floor:
            sides[problem.noise[point.position[problem.noise].argmin()]] = -1
        estimates, notes = tabulate(self.model, self.coordinates, best.hessian, sides)
        for guess in self.held:
            value = guess.module.constraint_for_parameter_name(guess.name).transform(guess.parameter.detach())
            estimates.update(entries(names[id(guess.parameter)], value, [math.inf] * value.numel()))
        if self.held:
            listed = ", ".join(names[id(guess.parameter)] for guess in self.held)
            notes.append(f"{self.why_held}, so the data does not determine {listed}")
        if self.linear and point.coefficients:
            solved, count = list(self.linear.settle(point.coefficients, names)), self.linear.rank
        else:
            count = len(solved := list(trend_estimates(self.model)))
        for name, estimate in solved:
            estimates[f"{name} (mean)" if name in estimates else name] = estimate
        count, value, thinning = count + self.coordinates.size, point.log_likelihood, best.objective.thinning
        if thinning > 1:
            terms = round(problem.count / thinning)
            notes.append(f"the likelihood is estimated from {terms:,} of its {problem.count:,} terms")
            # Each parameter gains half a nat on the sample, which the weights have multiplied.
            value -= (thinning - 1) * count / 2
            estimates = {
                name: Estimate(own, error * thinning**0.5) for name, (own, error) in estimates.items()
            }
        descent = Descent(point._replace(log_likelihood=value), steps, trouble or self._floor_trouble(sides))
        return fit_result(best.objective, descent, estimates, notes, count)

    def _floor_trouble(self, sides: np.ndarray) -> str:
        for guess in self.structure.guesses:
            part = self.coordinates.scale_of(guess.parameter)
            if part is None or part.constraint is None or guess.name not in ("raw_noise", "raw_task_noises"):
                continue
            floor = part.constraint.lower_bound.max().item()
            binds = (sides[part.places] < 0).any() and (guess.value < 10 * floor).any()
            if binds and math.isclose(floor, _GPYTORCH_NOISE_FLOOR, rel_tol=1e-6):
                return (
                    f"ended on GPyTorch's least noise variance, {_GPYTORCH_NOISE_FLOOR:g}, which is large "
                    "for data in these units; build the likelihood with "
                    "noise_constraint=gpytorch.constraints.Positive(), or use MetricGP"
                )
        return ""
