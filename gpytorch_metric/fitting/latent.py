"""The plan for a latent GP, whose likelihood is that of expectation propagation."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..inference.hyperparameters import set_raw_values, set_within_bounds
from ..inference.target_kinds import TargetLikelihood
from ..inference.trend import standardizer
from ..models.latent import LatentGP
from ..solvers.neighbours.density import Densities
from ..solvers.neighbours.ordering import scattered
from ..solvers.propagation.approximation import Approximation, LatentData
from ..solvers.propagation.targets import class_count, is_location, require_variety
from .chosen_periods import with_best_periods
from .coordinates import Coordinates
from .gaussian import GaussianPlan
from .latent_objective import LatentObjective
from .objectives import Effort, Objective, Problem
from .procedure import Plan, maximise
from .stages import Route
from .structure import Structure
from .tweedie_coordinates import TweedieCoordinates, learns_power

# On large data the first steps take this many patches of near points, and a third as many points at random.
_PATCHES = 12
_PATCH_SIZE = 256
# After a longer way than this, in logarithms of scales, the neighbours no longer suit.
_FAR = 1.5
# A start's signal is at least this share of the targets' variance.
_LEAST_SIGNAL = 0.01
# For classes, a start's signal is at most this many times what a regression finds.
_MOST_SHARPENING = 20.0


class LatentPlan(Plan):
    """:param coordinates: What to move, from its current values. By default all, from a regression's."""

    def __init__(self, model: LatentGP, effort: Effort, coordinates: Coordinates | None = None) -> None:
        require_variety(model.likelihood, model.train_targets, fitting=True)
        #: The parts of the regression that gave the start, if one did.
        self.structure: Structure | None = None
        if coordinates is None:
            coordinates, self.structure = _start(model, effort)
        self.model = model
        self.problem = Problem(model, coordinates, len(model.train_targets), effort, model.ranks())
        self._whole: LatentObjective | None = None

    def routes(self) -> Iterator[Route]:
        start, rows = self.problem.coordinates.start, _patches(self.model, self.model.latent_data())
        first = self._near(start) if rows is None else LatentObjective(self.problem, self.model, start, rows)
        yield Route(first, stages=(self._near, self._near))

    def _near(self, position: np.ndarray) -> Objective:
        whole = self._whole
        if whole is None or (
            np.abs(position - whole.start).max(initial=0) > _FAR and not whole.approximation.is_exact
        ):
            self._whole = whole = LatentObjective(self.problem, self.model, position)
        return whole


def _start(model: LatentGP, effort: Effort) -> tuple[Coordinates, Structure]:
    """Unless the user has set the kernel, search all its scales with a regression on the targets."""
    if isinstance(model.likelihood, TargetLikelihood):
        model.likelihood.start_from(model.train_targets.double())
    stand_in = model.gaussian_stand_in()
    means = [parameter.detach().clone() for parameter in model.mean_module.parameters()]
    plan = GaussianPlan(stand_in, effort, rough=True)
    kernel, structure = set(map(id, model.covar_module.parameters())), plan.structure
    is_new = any(guess.unset for guess in structure.guesses if id(guess.parameter) in kernel)
    if is_new:
        with_best_periods(stand_in, maximise(plan), effort)
    elif any(map(Tensor.any, means)):
        set_raw_values(model.mean_module.parameters(), means)
    with torch.no_grad():
        noise, scale = stand_in.likelihood.noise.double(), getattr(model.likelihood, "raw_noise", None)
        if scale is not None and scale.requires_grad and not scale.any():
            least = structure.variance * 1e-4
            if is_location(model.likelihood) and model.train_targets.dim() == 1:
                # Under too little noise, the kernel would bend to the outliers that were clipped.
                clipped = (model.train_targets - stand_in.train_targets).abs().mean()
                least = least.maximum((noise.sqrt() + clipped).square())
            set_within_bounds(model.likelihood, "raw_noise", noise.maximum(least))
    # The working targets of a rare class spread far more widely than its latent function does.
    spread = max(structure.variance.sqrt().item(), 1) if class_count(model.likelihood) else 1
    units = {key: unit / spread for key, unit in structure.units.items()}
    kind = TweedieCoordinates if learns_power(model.likelihood) else Coordinates
    coordinates = kind(model, structure.guesses, units, [guess.parameter for guess in plan.held])
    if is_new:
        start, signal = coordinates.start.copy(), coordinates.places_of(structure.signal)
        # The clearer the labels, the farther the latent function goes beyond their regression.
        sharpening = (
            np.clip((structure.variance / noise).item() ** 2, 1, _MOST_SHARPENING)
            if class_count(model.likelihood)
            else 1
        )
        start[signal] = np.maximum(start[signal] + math.log(sharpening), math.log(_LEAST_SIGNAL))
        coordinates.start = coordinates.clip(start)
    coordinates.move_to(coordinates.start)
    return coordinates, structure


@torch.no_grad()
def _patches(model: LatentGP, held: LatentData) -> Tensor | None:
    """On large data, a sample of the rows that shows both short and long ranges, and any trend."""
    pool = held.pool
    if len(pool) <= 3 * _PATCHES * _PATCH_SIZE or model.is_exact(pool):
        return None
    noise = Approximation(held, None, model.neighbours).sites.variance.amin(-1)
    if Densities(pool.with_noise(noise), model.neighbours).may_hide_a_signal():
        # A sample would lose it.
        return None
    order = scattered(len(pool), pool.points.device)
    near = pool.most_correlated(pool.at(order[:_PATCHES]), _PATCH_SIZE).flatten()
    rows = torch.cat((near, order[: len(near) // 3])).unique()
    if held.features is None:
        return rows
    features = (held.features[0] @ standardizer(*held.features))[rows]
    return rows if torch.linalg.matrix_rank(features, rtol=1e-3) == features.shape[-1] else None
