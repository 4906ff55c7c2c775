"""The plan for a model with Gaussian noise: which likelihoods it is searched on, and which it ends on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import gpytorch
import torch
from torch import Tensor

from ..compute.precision import safe_dtype
from ..compute.ranks import Ranks
from ..inference.functionals import FunctionalCovariance
from ..models.neighbour_model import NeighbourModel
from ..models.ready_made import ReadyMade
from ..solvers.choice import choose_solver
from ..solvers.dense.solver import DenseSolver
from ..solvers.neighbours.accuracy import MOST_DENSE_ROWS
from ..solvers.neighbours.blocks import Level
from ..solvers.neighbours.vecchia import Density, VecchiaDensity
from ..solvers.rooted import RootedSolver
from .axes import axes_of
from .centres import at_centres
from .coordinates import Coordinates
from .exact_density import ExactDensity
from .linear_terms import LinearTerms, with_priors
from .model_objective import ModelObjective
from .objectives import FEW_OBSERVATIONS, Effort, Objective, Point, Problem
from .procedure import Plan
from .regression import Regression, RegressionObjective
from .result import Estimate
from .stages import RECHECKED_OBSERVATIONS, Optimum, Route, Stage
from .structure import Structure
from .subtables import subtables
from .surrogates import Surrogates

# The neighbours of the likelihood that stands in for an exact one.
_NEIGHBOURS = 30
# With several outputs at each point, all scales are tried with neighbours of this many rows in all.
_NEIGHBOUR_ROWS = 20
_FEWEST_NEIGHBOURS = 6
# Before exact steps on several outputs, a neighbour is taken for this many points for each pair of outputs.
_POINTS_PER_ENTRY = 10
# The terms on which all scales are tried.
_SEARCH_TERMS = 1024
# The least terms that give the Hessian.
_HESSIAN_TERMS = 8000
# At least one in this many of the last stage's terms give the Hessian.
_HESSIAN_RATIO = 8
# A sample is worth a stage if it is at most this share of the next.
_WORTHWHILE_SHARE = 0.6
# Up to this many rows with slopes among them, a light search on the exact likelihood is faster.
_FEW_SLOPES = 1000
# With fewer observations for each coefficient, plain maximum likelihood takes over 4% off the variances.
_OBSERVATIONS_PER_COEFFICIENT = 25
# The restricted likelihood takes a dense factor of at most this many observations.
_MOST_RESTRICTED = 3000


class GaussianPlan(Plan):
    """Makes the likelihoods of one fit.

    :param nearby: Whether to keep to the optimum next to the current values, and try no other scales.
    :param rough: Whether the fit only starts another, so that any approximation will do for its last steps.
    """

    def __init__(
        self, model: gpytorch.models.GP, effort: Effort, nearby: bool = False, rough: bool = False
    ) -> None:
        # An earlier pass may have left it predicting, and the likelihood would then be under the posterior.
        self.model = model.train()
        self._rough = rough
        self._alone = Ranks(False, model.train_targets.device)
        ranks = model.ranks() if isinstance(model, NeighbourModel) else self._alone
        effort.bar.disable |= ranks.rank > 0
        self.structure = structure = Structure(model)
        structure.require_scale()
        self.guesses, (self.held, self.why_held) = structure.guesses, structure.undetermined()
        self._searched = () if nearby else self.guesses
        for guess in self.guesses:
            if guess.unset:
                guess.apply()
        present = structure.targets.isfinite()
        self._observed: Tensor | slice = slice(None) if present.all() else present
        self.linear = LinearTerms(structure, self._observed) if structure.is_regression else None
        solved = self.linear.parameters if self.linear else []
        left_out = [*(guess.parameter for guess in self.held), *solved]
        coordinates = Coordinates(model, self.guesses, structure.units, left_out)
        self._groups = structure.noise_groups()
        self._noises = list(dict.fromkeys(group.module.raw_noise for group in self._groups)) or [
            guess.parameter for guess in self.guesses if guess.name == "raw_noise"
        ]
        is_plain = (len(self._noises) == 1 and not structure.has_tasks) or (self._groups and self.linear)
        floored = self._noises if is_plain else []
        #: Whether each task learns its noise, which has no floor but the one that is set here.
        self._by_task = isinstance(model, ReadyMade) and hasattr(model.likelihood, "raw_task_noises")
        floored = [model.likelihood.raw_task_noises] if self._by_task else floored
        signal, noise = map(coordinates.places_of, (structure.signal, floored))
        self.problem = Problem(model, coordinates, int(present.sum()), effort, ranks, signal, noise)
        #: The likelihood to report, where the search is on another.
        self._reported: Objective | None = None

    def routes(self) -> Iterator[Route]:
        model, count, linear = self.model, self.problem.count, self.linear
        few = count <= FEW_OBSERVATIONS
        if linear is None:
            yield Route(
                ModelObjective(self.problem, self.structure.inputs, self._by_task), self._searched, few
            )
            return
        data = self._regression(linear)
        objective = partial(RegressionObjective, self.problem, data, scalable=self._is_scalable(data))
        restricted = self._has_many_coefficients(linear)
        if isinstance(model, NeighbourModel) and not (restricted or model.is_exact()):
            yield self._by_neighbours(data, objective, None)
            return
        whole = objective(ExactDensity(self._alone, restricted))
        with torch.no_grad():
            solver = choose_solver(data.matrix(), for_density=True)
        is_dense = solver.name == DenseSolver.name
        dtype = safe_dtype(getattr(model, "solve_dtype", torch.float64), data.points.device)
        if is_dense and not few and dtype != torch.float64:
            # Only the large factors gain from a narrower type.
            narrow, is_scalable = self._regression(linear, dtype), whole.scales is not None
            whole = RegressionObjective(self.problem, narrow, whole.density, is_scalable)
        if restricted:
            # The plain likelihood is reported, since it can compare means.
            self._reported = objective(ExactDensity(self._alone))
            whole.count -= linear.rank
        elif few and is_dense and not isinstance(solver.matrix.covariance, FunctionalCovariance):
            # One block of all the rows is exact too, and tries many noises on one Gram matrix.
            everything = Level(torch.arange(count, device=data.points.device).unsqueeze(0), count, 1)
            whole = objective(VecchiaDensity([[everything]], self._alone), is_exact=True)
        if isinstance(solver, RootedSolver):
            yield self._by_subtables(solver, objective, whole)
        # A structure is faster than neighbours, but for that of a few outputs at each point.
        elif not few and (is_dense or self.structure.per_point > 1):
            simpler = at_centres(data) or data
            if self._suits_neighbours(simpler):
                rough = partial(RegressionObjective, self.problem, simpler, scalable=whole.scales is not None)
                yield self._by_neighbours(simpler, rough, whole)
        # Without noise, blocks can be factored at lengthscales where the whole matrix cannot.
        yield Route(whole, self._searched, thorough=solver.is_quick)

    def reported(self, best: Optimum) -> Point:
        if self._reported is None or self._reported is best.objective:
            return best.point
        plain = self._reported.at(best.position, gradient=False, rescale=False)
        return best.point if plain.loss == math.inf else plain

    def solved_for(self, point: Point) -> tuple[list[tuple[str, Estimate]], int]:
        if self.linear is None or point.coefficients is None:
            return super().solved_for(point)
        return list(self.linear.settle(point.coefficients)), self.linear.rank

    def _regression(self, linear: LinearTerms, dtype: torch.dtype = torch.float64) -> Regression:
        structure, observed, tasks = self.structure, self._observed, len(self.problem.noise)
        groups = [group.rows[observed] for group in self._groups if group.rows[observed].any()]
        if self._by_task and tasks:
            places = torch.arange(self.model.train_targets.numel(), device=self.model.train_targets.device)
            groups = [(places % tasks == task)[observed] for task in range(tasks)]
        return Regression(
            partial(structure.covariance, dtype),
            structure.sites(dtype)[observed],
            lambda: structure.noise()[observed].to(dtype),
            lambda: linear.columns().to(dtype),
            linear.varies,
            groups,
        )

    def _is_scalable(self, data: Regression) -> bool:
        """Whether the learned scales multiply the whole covariance, and nothing else depends on them.

        Without noise they would, but the rounding of another factor can make a singular matrix of it.
        """
        problem = self.problem
        if not (len(problem.signal) and len(problem.noise)):
            return False
        with_prior = with_priors(self.model, [*self.structure.signal, *self._noises])
        if self._groups:
            learned = sum(module.noise[place] * rows[self._observed] for module, rows, place in self._groups)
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

    def _suits_neighbours(self, data: Regression) -> bool:
        """Whether neighbours can stand in for the exact likelihood. They cannot for a wide average."""
        covariance = data.covariance()
        if isinstance(covariance, FunctionalCovariance) and (
            len(covariance.terms.points) or self.problem.count <= _FEW_SLOPES
        ):
            return False
        return data.suits_blocks()

    def _by_subtables(
        self, solver: RootedSolver, objective: Callable[[Density], Objective], whole: Objective
    ) -> Route:
        """Ever larger parts of a table, and then the ``whole``."""
        lengthscales = len(axes_of(self._searched, self.problem.coordinates))
        if not (parts := subtables(solver, self._alone, lengthscales)):
            return Route(whole, self._searched, True)
        middle = objective(parts[1]) if len(parts) > 1 else whole
        stages = (lambda _: middle), (lambda _: whole)
        return Route(objective(parts[0]), self._searched, True, stages, remeasures=middle is not whole)

    def _by_neighbours(
        self, data: Regression, objective: Callable[[Density], Objective], whole: Objective | None
    ) -> Route:
        """Ever more of Vecchia's terms, and then the ``whole`` likelihood if there is one."""
        model, problem, per_point = self.model, self.problem, self.structure.per_point
        neighbours, wanted = (
            (model.fit_neighbours, model.fit_terms) if whole is None else (_NEIGHBOURS, _HESSIAN_TERMS)
        )
        # Rows with gaps between them, and slopes, are ordered one by one.
        together = per_point if isinstance(self._observed, slice) else 1
        neighbours *= 2 if isinstance(data.covariance(), FunctionalCovariance) else per_point // together
        fewest = min(max(_NEIGHBOUR_ROWS // together, _FEWEST_NEIGHBOURS), neighbours)
        if whole is not None and together > 1:
            # Several outputs make costly blocks, which must stay far cheaper than the whole.
            neighbours = min(max(problem.count // (_POINTS_PER_ENTRY * together**3), fewest), neighbours)
        surrogates = Surrogates(problem, data, objective, neighbours, wanted is not None, together)

        def at_most(size: int, finer: int) -> int:
            return size if size <= _WORTHWHILE_SHARE * finer else finer

        middle = at_most(max(wanted or _HESSIAN_TERMS, surrogates.terms // _HESSIAN_RATIO), surrogates.terms)
        axes = axes_of(self.guesses, problem.coordinates)
        if together == 1:
            first = surrogates.for_all_scales(axes, at_most(_SEARCH_TERMS, middle))
        else:
            small_blocks = Surrogates(problem, data, objective, fewest, True, together)
            small_blocks.terms = middle
            first = small_blocks.for_all_scales(axes, at_most(_SEARCH_TERMS // 2, middle))
        stages: list[Stage] = [partial(surrogates.at, terms=middle)]
        if whole is None or (problem.count > RECHECKED_OBSERVATIONS and per_point == 1):
            stages.append(partial(surrogates.far, axes=axes, terms=middle))
        if whole is not None:
            stages.append(lambda _: whole)
        elif not self._rough:
            exact = objective(ExactDensity(self._alone)) if problem.count <= MOST_DENSE_ROWS else None
            stages.append(partial(surrogates.sufficient, exact=exact))
            # Neighbours leave a few nats of chance in the value, by which close models would be misranked.
            self._reported = exact
        return Route(first, self._searched, True, stages)
