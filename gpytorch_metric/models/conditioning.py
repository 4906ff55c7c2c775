"""From a prior and a dataset to a solver, and the observations that it takes."""

from torch import Tensor

from ..compute.batches import broadcast, unexpand
from ..compute.transforms import is_constant
from ..inference.covariances import Covariance, NoisyGram
from ..inference.protocols import Cache, Observations, StoredPosterior
from ..inference.trend import TrendPosterior
from ..inputs import data
from ..solvers.base import Solver
from ..solvers.choice import choose_solver
from ..solvers.dense.forks import Fork, without_repeats
from ..solvers.dense.solution import Slack, leading
from ..solvers.dense.solver import DenseSolver
from ..solvers.low_rank import LowRankPosterior
from ..solvers.plain import in_plain_form
from .dataset import Dataset
from .priors import Prior


def _flat_targets(dataset: Dataset, tasks: int | None) -> Tensor:
    targets = dataset.targets
    if tasks != dataset.tasks:
        raise TypeError("A multitask prior and a MultitaskGaussianLikelihood of as many tasks go together.")
    if targets.dim() < dataset.event_dims or targets.shape[-dataset.event_dims] != dataset.size:
        data.as_targets(targets, dataset.inputs[0], tasks=tasks)
    return targets.flatten(-2) if tasks else targets


def rests_on_constants(prior: Prior, dataset: Dataset, noise: Tensor) -> bool:
    """Whether no transform moves the data, its ``prior`` or its ``noise``.

    Results are examined and not parameters, since a user's function may read any tensor.
    """
    covariance = prior.covariance
    values = [prior.mean, prior.sites, dataset.targets, noise, *covariance.sources]
    if covariance.opaque:
        values.append(covariance.sample(covariance.prepare(prior.points)))
    return all(map(is_constant, values))


def for_transforms(posterior: StoredPosterior, covariance: Covariance) -> StoredPosterior:
    """A posterior from outside a transform, in a form that queries from within it can use."""
    if isinstance(posterior, TrendPosterior):
        return TrendPosterior(for_transforms(posterior.base, covariance), posterior.features, posterior.names)
    return posterior if isinstance(posterior, LowRankPosterior) else in_plain_form(posterior, covariance)


def solver_for(
    prior: Prior, dataset: Dataset, noise: Tensor, previous: Cache | None, fork: Fork | None
) -> tuple[Solver, Observations]:
    """For a ``prior`` whose first rows are the ``dataset``'s, with this ``noise`` each."""
    targets, x = _flat_targets(dataset, prior.tasks), unexpand(dataset.inputs[0], 2)
    rows = targets.shape[-1]
    if prior.direct:
        slack = Slack(noise=Slack.of(noise.dtype))
        points = prior.points if x.shape == prior.points.shape else prior.points_of(x)
    else:
        slack = Slack(0.0 if prior.exact_points else Slack.of(prior.mean.dtype), Slack.of(noise.dtype))
        batch = broadcast(*(unexpand(part, 2).shape[:-2] for part in dataset.inputs))
        points = without_repeats(prior.points[..., :rows, :], batch, 2, slack.points)
        fork = fork and fork._replace(constant_inputs=False)
    residual = targets.to(points.dtype) - leading(unexpand(prior.mean, 1), -1, rows)
    observations = Observations(points, noise.to(points.dtype, copy=True), residual)
    if fork is not None and prior.tasks:
        fork = fork._replace(rows=fork.rows * prior.tasks)
    if (observed := dataset.observed()) is not None:
        observations, fork = observations.rows(observed), fork and fork.among(observed)
    solver = choose_solver(NoisyGram.at_sites(prior.covariance, *observations[:2]), previous)
    if isinstance(solver, DenseSolver):
        solver.slack, solver.fork = slack, fork
    return solver, observations


def with_trend(posterior: StoredPosterior, prior: Prior, dataset: Dataset) -> StoredPosterior:
    """The posterior with the prior's trend, if it has one."""
    if prior.features is None:
        return posterior
    batch, observed = unexpand(dataset.inputs[0], 2).shape[:-2], dataset.observed()
    features = without_repeats(prior.features[..., : dataset.size, :], batch, 2, Slack.of(prior.mean.dtype))
    features = features if observed is None else features[..., observed, :]
    return TrendPosterior(posterior, features.to(prior.points.dtype), prior.feature_names)
