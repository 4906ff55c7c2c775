"""Where to measure next. A GP's variance does not depend on the measured values, so neither does this."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import GP
from torch import Tensor

from .compute.batches import concatenate
from .compute.host import reads_in_float64
from .compute.recompute import needing_gradients
from .compute.sizes import chunk_entries, require_memory, spans
from .inference.moments import Blocks
from .inference.noise import require_variances, training_noise
from .inputs import as_floats, data, device_of
from .inputs.labels import aligned, axes_of
from .inputs.schema import in_model_order
from .linalg.selection import GreedySelection, reductions
from .models.predictions import moments_of, predict, require_gaussian_noise

__all__ = ["Selection", "by_largest_variance", "by_variance_reduction", "variance_reduction"]


class Selection(NamedTuple):
    """The picks of a greedy search, in order."""

    #: ``(count,)``, rows of the candidates.
    indices: Tensor
    #: ``(count, D)``, those rows.
    points: Tensor
    #: ``(count,)``, the criterion of each pick when it was made, given the earlier ones.
    gains: Tensor


class _Problem:
    """The model's posterior at the candidates, followed by the targets if they are other points."""

    def __init__(self, model: GP, candidates: Any, targets: Any, weights: Any, noise: Any) -> None:
        known = getattr(model, "train_inputs", None)
        noise = aligned(noise, axes_of(candidates)[:1], "noise")
        weights = aligned(weights, axes_of(candidates if targets is None else targets)[:1], "weights")
        device = device_of(model)
        self.candidates = points = data.as_inputs((in_model_order(candidates, model),), known, device)[0]
        self.count = count = points.shape[-2]
        self.targets = slice(0, count)
        if targets is not None:
            others = data.as_inputs((in_model_order(targets, model),), (points,), device)[0]
            points = concatenate((points, others.to(points.dtype)), -2, 2)
            self.targets = slice(count, points.shape[-2])
        if count == 0 or self.targets.start == self.targets.stop:
            raise ValueError("There are no candidates or no targets. Pass at least one point of each.")
        posterior = predict(model, points)
        moments = moments_of(posterior)
        self.dtype, first = posterior.mean.dtype, moments.at(slice(count))
        self.blocks: Blocks = moments.blocks()
        self.variance, self.prior = first.variance().expand(count), first.prior_variance().expand(count)
        self.noise = self._noise(model, noise, self.candidates.to(self.dtype)).to(self.variance.dtype)
        self.root_weights = self._weights(weights, points[self.targets]).to(self.variance.dtype).sqrt()

    @staticmethod
    def _noise(model: GP, noise: Any, points: Tensor) -> Tensor:
        if noise is None:
            if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
                raise ValueError(
                    "This model has a noise variance for each point. Pass noise= for the candidates."
                )
            require_gaussian_noise(model, "Pass noise=, the variance that a new target is worth.")
            return training_noise(model.likelihood, (points,))
        variances = (
            data.values_at(noise, points, "the noise function")
            if callable(noise)
            else data.as_noise(noise, points)
        )
        require_variances(variances, "noise")
        return variances

    @staticmethod
    def _weights(weights: Any, targets: Tensor) -> Tensor:
        if weights is None:
            return torch.full((len(targets),), 1 / len(targets), dtype=torch.float64, device=targets.device)
        weights = data.as_targets(as_floats(weights, "weights", targets.device), targets, "weights")
        if weights.dim() > 1 or (weights < 0).any():
            raise ValueError("weights must be one number of at least zero for each target.")
        return weights

    def cross(self, columns: slice) -> Tensor:
        """The weighted covariances of the targets with some candidates."""
        return self.blocks(self.targets, columns) * self.root_weights.unsqueeze(-1)

    def column_chunks(self) -> list[slice]:
        return list(spans(0, self.count, chunk_entries(self.variance.device) // len(self.root_weights)))

    def require_room(self, rows: int) -> None:
        purpose = f"A design among {self.count:,} candidates for {len(self.root_weights):,} targets"
        require_memory(rows * self.count, self.variance, purpose, "Pass a sample of the points as targets.")

    def select(self, count: int, cross: Tensor | None, repeats: bool) -> Selection:
        if not isinstance(count, Integral) or count < 0 or (count > self.count and not repeats):
            raise ValueError(
                f"Cannot pick {count!r} of {self.count} candidates. Pass a whole number up to that, "
                "or repeats=True."
            )
        self.require_room(count)
        search = GreedySelection(self.variance.clone(), self.noise, self.prior, count, cross)
        taken = torch.zeros_like(self.variance, dtype=torch.bool)
        indices, gains = taken.new_empty(count, dtype=torch.long), self.variance.new_empty(count)
        for step in range(count):
            gains[step : step + 1], index = search.gains().masked_fill(taken, -1).max(-1, keepdim=True)
            indices[step : step + 1] = index
            taken.index_fill_(0, index, not repeats)
            search.pick(index, self.blocks(index, slice(0, self.count)).squeeze(0))
        return Selection(indices, self.candidates[indices], gains.to(self.dtype))


@reads_in_float64
def variance_reduction(
    model: GP, candidates: Any, targets: Any = None, *, weights: Any = None, noise: Any = None
) -> Tensor:
    r"""For each candidate, how far one observation there would lower the variance at the targets.

    It is differentiable in points that require gradients.

    At a target :math:`t` and a candidate :math:`u` that is :math:`c(t, u)^2 / (c(u, u) + \sigma^2(u))`, with
    the posterior covariance :math:`c`: Proposition 1 of `Sung, Gramacy and Haaland
    <https://arxiv.org/abs/1604.04980>`__, with noise.

    :param model: A GP in evaluation mode.
    :param candidates: Points ``(N, D)``.
    :param targets: One point or several; by default the candidates.
    :param weights: The weight of each target's variance; by default they are averaged.
    :param noise: The noise variance at the candidates, as a number, one number each or a function of the
        points; by default the model's.
    :return: ``(N,)``, the weighted sum over the targets.
    :raises ValueError: If the model has several outputs or batches, or a weight or a variance is negative.
    """
    tracked = needing_gradients(x for x in (candidates, targets) if isinstance(x, Tensor))
    with torch.set_grad_enabled(bool(tracked)):
        problem = _Problem(model, candidates, targets, weights, noise)
        noises = problem.noise.expand(problem.count)
        parts = [
            reductions(
                problem.cross(columns), problem.variance[columns], noises[columns], problem.prior[columns]
            )
            for columns in problem.column_chunks()
        ]
        return torch.cat(parts).to(problem.dtype)


@torch.no_grad()
@reads_in_float64
def by_variance_reduction(
    model: GP,
    candidates: Any,
    count: int,
    targets: Any = None,
    *,
    weights: Any = None,
    noise: Any = None,
    repeats: bool = False,
) -> Selection:
    """Pick ``count`` candidates, each with the largest :func:`variance_reduction` given the earlier picks.

    :param model: A GP with one output, in evaluation mode.
    :param candidates: Points ``(N, D)``.
    :param count: How many to pick.
    :param targets: One point or several; by default the candidates.
    :param weights: The weight of each target's variance; by default they are averaged.
    :param noise: The noise variance at the candidates, as a number, one number each or a function of the
        points; by default the model's.
    :param repeats: Whether a candidate may be picked again.
    :return: A :class:`Selection` of ``count`` picks.
    :raises ValueError: If there are too few candidates, or the model has several outputs or batches.
    """
    problem = _Problem(model, candidates, targets, weights, noise)
    problem.require_room(len(problem.root_weights))
    cross = problem.variance.new_empty(len(problem.root_weights), problem.count)
    for columns in problem.column_chunks():
        cross[:, columns] = problem.cross(columns)
    return problem.select(count, cross, repeats)


@torch.no_grad()
@reads_in_float64
def by_largest_variance(
    model: GP, candidates: Any, count: int, *, noise: Any = None, repeats: bool = False
) -> Selection:
    """Pick ``count`` candidates, each with the largest latent variance given the earlier picks.

    :param model: A GP with one output, in evaluation mode.
    :param candidates: Points ``(N, D)``.
    :param count: How many to pick.
    :param noise: The noise variance at the candidates, as a number, one number each or a function of the
        points; by default the model's.
    :param repeats: Whether a candidate may be picked again.
    :return: A :class:`Selection` of ``count`` picks.
    :raises ValueError: If there are too few candidates, or the model has several outputs or batches.
    """
    return _Problem(model, candidates, None, None, noise).select(count, None, repeats)
