"""The data's scales, from which the search takes its starts, its range and its units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from torch import Tensor, nn

from ..compute.norms import pairwise_l2
from ..inference.binding import kernel_inputs
from ..inference.hyperparameters import set_within_bounds
from ..inference.module_copies import snapshot
from ..kernels.base import SpaceKernel
from ..kernels.nonstationary import NonstationaryKernel
from ..kernels.theorems import child_kernels
from ..kernels.vector_field import VectorFieldKernel
from ..solvers.neighbours.ordering import scattered
from .periodogram import likely_periods

# Among m of n points, the closest pairs are as close as neighbours among all once m^2 is a few times n.
_SAMPLE_PAIRS_PER_POINT = 24
_LEAST_SAMPLE = 128
_LARGEST_SAMPLE = 1500
# The shortest distance that counts is one that about this share of the points have to their neighbour.
_CLOSEST_SHARE = 0.1
# The share of the residuals' variance that a noise starts from.
_NOISE_SHARE = 0.1
# Fewer values than this say less about the variance than slopes do.
_ENOUGH_VALUES = 5
# A slope holds over this share of a usual distance.
_SLOPE_REACH = 0.3
#: Variances that differ by more than this factor are in different units.
FAR_RATIO = 30
_USUAL_NU = 1.5
# The weight of a rotation against a position is tried within this factor of an equal spread.
_WEIGHT_RANGE = 20
# Their lengthscale is a ratio, not a distance.
_UNITLESS_LENGTHSCALE = (kernels.PeriodicKernel, kernels.ArcKernel, kernels.HammingIMQKernel)
_AMPLITUDES = {
    kernels.ScaleKernel: "raw_outputscale",
    NonstationaryKernel: "raw_outputscale",
    kernels.LinearKernel: "raw_variance",
    kernels.ConstantKernel: "raw_constant",
}


class Term(NamedTuple):
    """A kernel, and points as its ``forward`` gets them."""

    kernel: kernels.Kernel
    x1: Tensor


def has_chosen_period(module: nn.Module) -> bool:
    """Whether a module trains a period that is neither at its default nor where a search has left it."""
    if not isinstance(module, (kernels.PeriodicKernel, kernels.CosineKernel)):
        return False
    raw = module.raw_period_length
    return bool(raw.requires_grad and raw.any()) and getattr(module, "_found_period", None) != raw.tolist()


def release_period(module: nn.Module) -> None:
    """Have the next fit search for a kernel's period, unless it is set anew."""
    module._found_period = module.raw_period_length.tolist()  # type: ignore[assignment, operator]


@dataclass
class Guess:
    """A value for the constrained form of a raw parameter, which stands for the data's scale."""

    module: gpytorch.Module
    name: str
    value: Tensor
    #: For a distance, the shortest and the longest in the data. They are NaN if all points are equal.
    span: tuple[Tensor, Tensor] | None = None
    #: For a distance in a term of a sum, the raw scale of that term.
    amplitude: nn.Parameter | None = None
    #: False for a parameter whose raw value does not tell whether the user has set it.
    starts_at_zero: bool = True
    #: For a period, the values that the data suggests.
    candidates: Tensor | None = None
    unset: bool = field(init=False)
    #: Whether it is a period that the user has not chosen: at its default, or where a fit has left it.
    open_period: bool = field(init=False)

    def __post_init__(self) -> None:
        # GPyTorch starts every raw parameter at zero.
        self.unset = self.starts_at_zero and self.parameter.requires_grad and not self.parameter.any()
        self.open_period = self.name == "raw_period_length" and (
            self.parameter.requires_grad and not has_chosen_period(self.module)
        )

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.module, self.name)

    def remember(self) -> None:
        """Mark an open period's value as a fit's, so that it does not bind the next fit."""
        if self.open_period:
            release_period(self.module)

    def apply(self) -> None:
        """Set the parameter to the value, or as near to it as its constraint allows."""
        set_within_bounds(self.module, self.name, self.value)


def spread(values: Tensor) -> Tensor:
    """The standard deviation along the last dimension; failing that the size, or else one."""
    squares = (values - values.nanmean(-1, keepdim=True)).square()
    deviation, size = squares.nanmean(-1).sqrt(), values.nan_to_num().abs().amax(-1)
    varies = deviation > size * torch.finfo(torch.float32).eps ** 2
    return torch.where(varies, deviation, torch.where(size > 0, size, 1))


def per_batch(statistic: Tensor, parameter: Tensor, event_dims: int) -> Tensor:
    """A statistic for each batch of the data, averaged unless the parameter has the same batches."""
    matches = statistic.shape == parameter.shape[: parameter.dim() - event_dims]
    return statistic[(..., *[None] * event_dims)] if matches else statistic.mean()


def _rescale_rows(factor: Tensor, variance: Tensor) -> bool:
    """A task covariance starts at random, in no units. Bring its factor to the data's, if far from them."""
    current = factor.square().sum(-1)
    ratio = per_batch(variance, factor, 1).squeeze(-1) / current.where(current > 0, 1)
    far = factor.requires_grad and bool((ratio.log().abs() > math.log(FAR_RATIO)).any())
    if far:
        factor.mul_(ratio.sqrt().unsqueeze(-1))
    return far


def _extent(distances: Tensor, count: int) -> Tensor:
    """The median, about the shortest and the longest of distances among some of ``count`` points."""
    usable = distances[(distances > 0) & distances.isfinite()]
    if not usable.numel():
        return distances.new_tensor([1, math.nan, math.nan])
    closest = usable.topk(math.ceil(_CLOSEST_SHARE * len(usable) / count), largest=False).values[-1]
    return torch.stack((usable.median(), closest, usable.max()))


def _distance_guess(kernel: kernels.Kernel, name: str, points: Tensor, count: int) -> Guess:
    """From the distances between points, along each coordinate if the parameter has one for each."""
    width = getattr(kernel, name).shape[-1]
    if isinstance(kernel, SpaceKernel) and width == 1:
        extent = _extent(snapshot(kernel, points.dtype)[0].distances(points), count)
    elif width == 1:
        extent = _extent(pairwise_l2(points, points), count)
    else:
        points = kernel.space.embed(points) if isinstance(kernel, SpaceKernel) else points
        each = [_extent(pairwise_l2(column, column), count) for column in points.unsqueeze(-1).unbind(-2)]
        extent = torch.stack(each, -1) * width**0.5
        # One coordinate's closest pairs are far closer than those of the points.
        scaled = points / extent[0]
        extent[1] = extent[1].maximum(_extent(pairwise_l2(scaled, scaled), count)[1] * extent[0] / width)
    return Guess(kernel, name, extent[0], (extent[1], extent[2]))


def _kernel_guesses(
    kernel: kernels.Kernel, points: Tensor, count: int, variance: Tensor, in_sum: bool = False
) -> Iterator[Guess]:
    """Guesses that give ``kernel`` the ``variance``, from a sample of ``count`` points."""
    one, parts = torch.ones_like(variance), list(child_kernels(kernel))
    if in_sum:
        scales = amplitudes([kernel])
        for guess in _kernel_guesses(kernel, points, count, variance):
            guess.amplitude = scales[0] if guess.amplitude is None and scales else guess.amplitude
            yield guess
        return
    if isinstance(kernel, kernels.ScaleKernel):
        yield Guess(kernel, "raw_outputscale", per_batch(variance, kernel.raw_outputscale, 0))
        yield from _kernel_guesses(kernel.base_kernel, points, count, one)
        return
    if isinstance(kernel, NonstationaryKernel):
        yield Guess(kernel, "raw_outputscale", variance.mean())
        variance = one
    elif isinstance(kernel, kernels.LinearKernel):
        size = points.square().sum(-1).mean().clamp_min(torch.finfo(points.dtype).tiny ** 0.5)
        yield Guess(kernel, "raw_variance", per_batch(variance, kernel.raw_variance, 2) / size)
    elif isinstance(kernel, kernels.IndexKernel):
        guess = Guess(kernel, "raw_var", per_batch(variance, kernel.raw_var, 0) / 2)
        guess.unset = _rescale_rows(kernel.covar_factor, guess.value) and kernel.raw_var.requires_grad
        yield guess
    elif isinstance(kernel, kernels.ConstantKernel):
        yield Guess(kernel, "raw_constant", variance.mean())
    elif isinstance(kernel, (kernels.PeriodicKernel, kernels.CosineKernel)):
        yield _distance_guess(kernel, "raw_period_length", points, count)
    if kernel.has_lengthscale and not isinstance(kernel, _UNITLESS_LENGTHSCALE):
        yield _distance_guess(kernel, "raw_lengthscale", points, count)
    for name, value in kernel.natural_values(points).items() if isinstance(kernel, SpaceKernel) else ():
        span = (value / _WEIGHT_RANGE, value * _WEIGHT_RANGE) if name == "raw_rotation_weight" else None
        yield Guess(kernel, name, value, span, starts_at_zero=False)

    is_sum = isinstance(kernel, (kernels.AdditiveKernel, kernels.LCMKernel, VectorFieldKernel))
    for part in parts:
        if is_sum:
            share = variance / len(parts)
        else:
            share, variance = (variance, one) if has_scale(part) else (one, variance)
        yield from _kernel_guesses(part, kernel_inputs(part, points), count, share, is_sum)


def has_scale(kernel: kernels.Kernel) -> bool:
    """Whether some part of a kernel carries a variance."""
    return any(isinstance(part, (*_AMPLITUDES, kernels.IndexKernel)) for part in kernel.modules())


def amplitudes(terms: Sequence[kernels.Kernel]) -> list[nn.Parameter]:
    """Trained scales that multiply a sum of kernels if they are all multiplied; none if there are none."""
    found = []
    for kernel in terms:
        kind = type(kernel)
        if kind in _AMPLITUDES and (scale := getattr(kernel, _AMPLITUDES[kind])).requires_grad:
            found.append([scale])
        elif kind in (kernels.AdditiveKernel, VectorFieldKernel):
            found.append(amplitudes(list(child_kernels(kernel))))
        elif kind in (kernels.ScaleKernel, NonstationaryKernel, kernels.ProductKernel):
            found.append(next(filter(None, (amplitudes([part]) for part in child_kernels(kernel))), []))
        else:
            return []
    return list({id(scale): scale for scales in found for scale in scales}.values()) if all(found) else []


def suggest_periods(guesses: Sequence[Guess], term: Term, residual: Tensor) -> None:
    """Give candidates to the open periods of a term's kernels that read one column."""
    kernel, points = term
    for part in child_kernels(kernel):
        columns = points if isinstance(kernel, kernels.ScaleKernel) else kernel_inputs(part, points)
        suggest_periods(guesses, Term(part, columns), residual)
    for guess in guesses:
        searched = guess.module is kernel and guess.open_period
        if searched and guess.span and points.shape == (residual.numel(), 1) and guess.span[0] > 0:
            periods = likely_periods(points.detach()[:, 0], residual.flatten(), guess.span[0].item())
            # GPyTorch's cosine repeats after twice its period_length.
            guess.candidates = periods / 2 if isinstance(kernel, kernels.CosineKernel) else periods


def mixed_variance(terms: Sequence[Term], residual: Tensor, slopes: Tensor, sizes: Tensor) -> Tensor:
    """The function's variance, from residuals of which some are ``slopes``.

    :param sizes: The slopes' size in each of their units. Geometric means cancel those units.
    """
    levels = residual.masked_fill(slopes, torch.nan)
    if not slopes.any() or levels.isfinite().sum(-1).min() >= _ENOUGH_VALUES:
        return spread(levels).square()
    with torch.no_grad():
        one = residual.new_ones(())
        guesses = (
            guess for term in terms for guess in _kernel_guesses(term.kernel, _sample(term.x1), 1, one)
        )
        length = next(
            (guess.value.log().mean().exp() for guess in guesses if guess.name == "raw_lengthscale"), one
        )
    return (length * _SLOPE_REACH * sizes.log().mean(-1).exp()).square()


def slope_size(residual: Tensor, slopes: Tensor) -> Tensor:
    """The root mean square of some slopes, which have no constant mean to take off; failing that, one."""
    size = residual.where(slopes, torch.nan).square().nanmean(-1).sqrt()
    return size.where(size > 0, 1)


def noise_guess(module: HomoskedasticNoise, variance: Tensor) -> Guess:
    """For a learned noise on residuals of this variance."""
    return Guess(module, "raw_noise", per_batch(variance, module.raw_noise, 1) * _NOISE_SHARE)


def _sample(points: Tensor) -> Tensor:
    rows = points.detach().flatten(0, -2)
    size = min(max(math.isqrt(_SAMPLE_PAIRS_PER_POINT * len(rows)), _LEAST_SAMPLE), _LARGEST_SAMPLE)
    return rows[scattered(len(rows), rows.device)[:size].sort().values].double()


@torch.no_grad()
def guesses_for(model: nn.Module, terms: Sequence[Term], variance: Tensor) -> list[Guess]:
    """A guess for each hyperparameter whose meaning is known, whether or not the user has set it.

    :param terms: The kernels whose sum is the covariance.
    :param variance: That of the residuals, for each batch and then each task.
    """
    guesses: list[Guess] = []
    for kernel, points in terms:
        count = points.shape[-2]
        guesses += _kernel_guesses(kernel, _sample(points), count, variance / len(terms), len(terms) > 1)
    for module in model.modules():
        if isinstance(getattr(module, "raw_nu", None), nn.Parameter):
            guesses.append(Guess(module, "raw_nu", variance.new_tensor(_USUAL_NU), starts_at_zero=False))
        elif isinstance(module, HomoskedasticNoise):
            guesses.append(noise_guess(module, variance))
        elif isinstance(module, MultitaskGaussianLikelihood):
            if hasattr(module, "raw_noise"):
                guesses.append(Guess(module, "raw_noise", variance.min() * _NOISE_SHARE))
            if hasattr(module, "raw_task_noises"):
                noises = per_batch(variance, module.raw_task_noises, 0) * _NOISE_SHARE
                guesses.append(Guess(module, "raw_task_noises", noises))
            if hasattr(module, "task_noise_covar_factor"):
                _rescale_rows(module.task_noise_covar_factor, variance * _NOISE_SHARE)
    return guesses
