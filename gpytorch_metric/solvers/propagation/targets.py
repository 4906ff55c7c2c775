"""Which likelihoods a latent GP takes, and which targets each of them does."""

import math

import torch
from gpytorch.likelihoods import (
    Likelihood,
    SoftmaxLikelihood,
)
from torch import Tensor
from torch.distributions import constraints

from ...inference.gpytorch_internals import is_gaussian
from ...inference.target_kinds import TargetLikelihood
from ...inputs import require_rows
from .sweeps import Normals, matching_sites

# At the start of a fit, readings are clipped at this many median absolute deviations.
_CLIP = 8.0


def require_likelihood(likelihood: object) -> None:
    """Refuse what is no likelihood of one latent function, or of one for each class."""
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"Expected a GPyTorch likelihood, such as BernoulliLikelihood(), but got {likelihood!r}."
        )
    if is_gaussian(likelihood):
        raise TypeError(
            "A Gaussian likelihood needs no approximation. Use MetricGP, or VecchiaGP on large data."
        )
    if isinstance(likelihood, SoftmaxLikelihood):
        if likelihood.mixing_weights is not None or type(likelihood).forward is not SoftmaxLikelihood.forward:
            raise TypeError(
                "LatentGP has one latent function for each class. Pass "
                f"SoftmaxLikelihood(num_classes={likelihood.num_classes}, mixing_weights=False)."
            )
        if likelihood.num_classes < 2:
            raise ValueError("One class leaves nothing to classify. Pass num_classes of at least 2.")
    elif _given_zero(likelihood).batch_shape != (1,):
        raise TypeError(f"LatentGP takes a likelihood without batches, but got {likelihood!r}.")


def function_count(likelihood: Likelihood) -> int:
    """How many latent functions there are."""
    return likelihood.num_classes if isinstance(likelihood, SoftmaxLikelihood) else 1


def _like(likelihood: Likelihood) -> Tensor:
    return next(iter((*likelihood.parameters(), *likelihood.buffers())), torch.empty(0))


@torch.no_grad()
def _given_zero(likelihood: Likelihood) -> torch.distributions.Distribution:
    return likelihood.forward(_like(likelihood).new_zeros(1))


def _support(likelihood: Likelihood) -> constraints.Constraint:
    if isinstance(likelihood, SoftmaxLikelihood):
        return constraints.integer_interval(0, likelihood.num_classes - 1)
    return _given_zero(likelihood).support or constraints.real


def class_count(likelihood: Likelihood) -> int | None:
    """How many classes there are, if the targets are class labels."""
    if isinstance(likelihood, SoftmaxLikelihood):
        return likelihood.num_classes
    return 2 if _support(likelihood) is constraints.boolean else None


def open_sides(likelihood: Likelihood, y: Tensor) -> Tensor:
    """-1 or 1 for a target that grows ever likelier as its latent value falls or rises, and else 0."""
    if isinstance(likelihood, TargetLikelihood):
        return likelihood.open_sides(y)
    if class_count(likelihood):
        return 2 * y - 1
    is_bounded = not _support(likelihood).check(y.new_tensor(-1.0))
    return -((y == 0) & is_bounded).to(y.dtype)


def has_density(likelihood: Likelihood, y: Tensor) -> Tensor:
    """Which targets have a density, which has no upper bound, and not a probability."""
    if _support(likelihood).is_discrete:
        return y.new_zeros(len(y), dtype=torch.bool)
    return y[:, 0] == y[:, 1] if y.dim() > 1 else open_sides(likelihood, y) == 0


@torch.no_grad()
def is_location(likelihood: Likelihood) -> bool:
    """Whether a target is its latent value plus noise."""
    if _support(likelihood) is not constraints.real:
        return False
    latent = _like(likelihood).new_tensor([0.0, 1.0, 3.0])
    return bool(likelihood.forward(latent).log_prob(latent + 1).diff().abs().max() < 1e-9)


def require_targets(likelihood: Likelihood, y: Tensor) -> None:
    """Refuse targets that have probability zero whatever the latent function is. Missing ones pass."""
    if isinstance(likelihood, TargetLikelihood):
        return likelihood.require_targets(y)
    support = _support(likelihood)
    if isinstance(likelihood, SoftmaxLikelihood):
        wanted = (
            f"class labels from 0 to {likelihood.num_classes - 1}. Number the classes, or raise num_classes"
        )
    elif support is constraints.boolean:
        wanted = "the class labels 0 and 1. Recode them, or use SoftmaxLikelihood for more classes"
    elif support is constraints.nonnegative_integer:
        wanted = "counts: whole numbers from 0 on. Pass the counts themselves, and not rates"
    else:
        wanted = f"values in {support}"
    return require_rows(
        support.check(y) | y.isnan(),
        "y",
        lambda index: f"is {y[index].item():g}, but {type(likelihood).__name__} takes {wanted}.",
    )


def require_variety(likelihood: Likelihood, y: Tensor, fitting: bool) -> None:
    """Refuse one class alone; and, for a fit, any targets that are all equal."""
    if not len(y) or (y != y[0]).any():
        return
    if class_count(likelihood):
        raise ValueError(
            f"Every target is {y[0].item():g}, so there is only one class. Pass at least two classes."
        )
    if fitting:
        listed = " and ".join(f"{value:g}" for value in y[0].flatten().tolist())
        raise ValueError(f"Every target is {listed}, which determines no hyperparameter. Set them by hand.")


@torch.no_grad()
def on_latent_scale(likelihood: Likelihood, y: Tensor, offsets: Tensor) -> Tensor:
    """Rough readings of the latent function, whose regression starts a fit. All is in float64.

    :param offsets: The prior mean at each target, up to a constant.
    """
    if isinstance(likelihood, TargetLikelihood):
        return likelihood.rough_latent(y)
    if class_count(likelihood):
        chosen = y.long().bincount().argmax() if isinstance(likelihood, SoftmaxLikelihood) else 1
        # The first step of a probit regression, from the share of that class.
        labels = (y == chosen).double()
        level = torch.special.ndtri(labels.mean())
        return level + (labels - labels.mean()) * (level.square() / 2).exp() * math.sqrt(2 * math.pi)
    if is_location(likelihood):
        centre = y.median()
        deviations = (y - centre).abs()
        reach = _CLIP * deviations[deviations > 0].median()
        return y.clamp(centre - reach, centre + reach)
    # The link is unknown, so each target is inverted under a prior that follows the results. That prior is
    # round the offset, or a count of zero would say as much at a small exposure as at a large one.
    shifts = offsets - offsets.median()
    pairs, places = torch.stack((y, shifts), -1).unique(dim=0, return_inverse=True)
    level, variance = y.new_zeros(()), y.new_ones(())
    for _ in range(8):
        cavities = Normals(pairs[:, 1:] + level, variance.expand(len(pairs), 1))
        latent = cavities.times(matching_sites(likelihood, pairs[:, 0], cavities)).mean[places, 0]
        level = (latent - shifts).mean()
        variance = (4 * (latent - shifts).var()).maximum(latent.mean().abs()).clamp_min(1)
    return latent
