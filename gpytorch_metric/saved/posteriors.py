"""Predictions are pickled as the covariance and the data that they came from, and name no solver."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ..compute.ranks import Ranks
from ..inference.covariances import Covariance
from ..inference.moments import ConditionalMoments
from ..inference.protocols import Observations, Posterior
from ..inference.trend import TrendPosterior
from ..linalg.filtering import RootGaussian
from ..predictions.classes import ClassPosteriors
from ..solvers.basis import BasisPosterior, WhitenedBasis
from ..solvers.choice import condition
from ..solvers.neighbours.joint import VecchiaPosterior
from ..solvers.neighbours.solver import JointNeighbours
from ..solvers.neighbours.storage import Storage
from ..solvers.neighbours.training import TrainingPoints


class Saveable(Posterior):
    """Any posterior, whose pickle and whose moments' pickles are solved again when they are opened."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.covariance = posterior, posterior.covariance

    def moments(self, sites: Tensor) -> ConditionalMoments:
        moments = self.posterior.moments(sites)
        moments.origin = partial(Saveable.moments, self, sites)
        return moments

    def __reduce__(self) -> tuple[Any, ...]:
        posterior: Any = self.posterior
        if isinstance(posterior, TrendPosterior):
            return with_trend, (
                Saveable(posterior.base),
                posterior.features,
                posterior.names,
                posterior.prior,
            )
        if isinstance(posterior, ClassPosteriors):
            return of_classes, tuple(map(Saveable, posterior.parts))
        if isinstance(posterior, BasisPosterior):
            basis = posterior.basis
            return on_basis, (self.covariance, basis.points, basis.projection, *posterior.weights)
        if isinstance(posterior, VecchiaPosterior):
            counts = posterior.neighbours, posterior.training.neighbours
            return from_neighbours, (self.covariance, posterior.observations, *counts)
        return exact, (self.covariance, posterior.observations)


def exact(covariance: Covariance, observations: Observations) -> Saveable:
    return Saveable(condition(covariance, observations))


def with_trend(base: Saveable, features: Tensor, names: list[str], prior: Tensor | None) -> Saveable:
    return Saveable(TrendPosterior(base.posterior, features, names, prior))  # type: ignore[arg-type]


def of_classes(*parts: Saveable) -> Saveable:
    return Saveable(ClassPosteriors([part.posterior for part in parts]))


def on_basis(
    covariance: Covariance, points: Tensor, projection: Tensor, mean: Tensor, root: Tensor
) -> Saveable:
    basis = WhitenedBasis(covariance, points, projection)
    return Saveable(BasisPosterior(basis, RootGaussian(mean, root), mean.new_zeros(())))


def from_neighbours(
    covariance: Covariance, observations: Observations, neighbours: int, fit_neighbours: int
) -> Saveable:
    storage, alone = Storage(), Ranks(False, observations.sites.device)
    pool = storage.pool(covariance, None, observations.sites, lambda: observations.noise)
    training = TrainingPoints(pool, storage.memory(pool), lambda *_: alone, fit_neighbours, False)
    return Saveable(JointNeighbours(training, neighbours).condition(observations))


#: Release 0.2 pickled a large ``VecchiaGP``'s moments as a call of their class with these arguments.
moments_at = Saveable.moments
