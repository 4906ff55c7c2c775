"""From a prior and a dataset to the observations that a solver takes, and so to the exact posterior."""

from torch import Tensor

from ..compute.batches import broadcast, unexpand
from ..inference.protocols import Cache, Observations, StoredPosterior
from ..inference.trend import TrendPosterior
from ..inputs import data
from ..inputs.missing import observed_rows
from ..solvers.choice import condition
from ..solvers.dense.forks import Fork, without_repeats
from ..solvers.dense.solution import Slack, leading
from .dataset import Dataset
from .priors import Prior


def _flat_targets(dataset: Dataset, tasks: int | None) -> Tensor:
    targets = dataset.targets
    if tasks != dataset.tasks:
        raise TypeError("A multitask prior and a MultitaskGaussianLikelihood of as many tasks go together.")
    if targets.dim() < dataset.event_dims or targets.shape[-dataset.event_dims] != dataset.size:
        data.as_targets(targets, dataset.inputs[0], tasks=tasks)
    return targets.flatten(-2) if tasks else targets


def conditioned_on(
    prior: Prior, dataset: Dataset, noise: Tensor, previous: Cache | None, fork: Fork | None
) -> StoredPosterior:
    """The posterior of a ``prior`` whose first rows are the ``dataset``'s, with this ``noise`` each."""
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
    observed = observed_rows(targets, dataset.has_gaps)
    try:
        posterior = condition(prior.covariance, observations, previous, slack, fork, observed)
    except ValueError:
        if observed is None:
            # The targets may have gaps that came outside the policy that skips them.
            data.as_targets(dataset.targets, x, tasks=dataset.tasks)
        raise
    if prior.features is None:
        return posterior
    features = without_repeats(prior.features[..., :rows, :], x.shape[:-2], 2, Slack.of(prior.mean.dtype))
    features = features if observed is None else features[..., observed, :]
    return TrendPosterior(posterior, features.to(points.dtype), prior.feature_names)
