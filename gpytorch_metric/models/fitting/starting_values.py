"""Starting values from the data's scales, for the hyperparameters that the user has not set."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import gpytorch
import torch
from gpytorch import kernels, means
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from torch import Tensor, nn

from ...compute.norms import pairwise_l2
from ...inference.binding import active_columns, gram_terms
from ...inference.module_copies import snapshot
from ...kernels.base import SpaceKernel
from ...kernels.theorems import child_kernels
from ..hyperparameters import set_within_bounds

# Distances among this many points give their scale closely enough.
_SAMPLE_SIZE = 256
_NOISE_SHARE = 0.1
_FAR_RATIO = 30
# Terms of a sum that start alike stay alike, so each starts at this multiple of the last one's lengthscale.
_NEXT_TERM = 0.25
# Their lengthscale is a ratio, not a distance.
_UNITLESS_LENGTHSCALE = (kernels.PeriodicKernel, kernels.ArcKernel, kernels.HammingIMQKernel)


@dataclass
class Guess:
    """A value for the constrained form of a raw parameter, which stands for the data's scale."""

    module: gpytorch.Module
    name: str
    value: Tensor
    #: For an offset, the spread of the data that it is the offset of.
    unit: Tensor | None = None
    unset: bool = field(init=False)

    def __post_init__(self) -> None:
        # GPyTorch starts every raw parameter at zero.
        self.unset = self.parameter.requires_grad and not self.parameter.any()

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.module, self.name)

    @property
    def is_lengthscale(self) -> bool:
        return self.name == "raw_lengthscale"

    @property
    def factor_if_noisy(self) -> float:
        """What the value is multiplied by if signal and noise trade their shares of the variance."""
        return {"raw_noise": 1 / _NOISE_SHARE, "raw_outputscale": _NOISE_SHARE}.get(self.name, 1.0)

    @torch.no_grad()
    def log_ratio(self) -> float:
        """The farthest that a positive scale now lies from the value, in powers of ten; zero for others."""
        constraint = self.module.constraint_for_parameter_name(self.name)
        if constraint is None or not self.parameter.requires_grad or isinstance(self.module, means.Mean):
            return 0.0
        ratios = (constraint.transform(self.parameter) / self.value).log10().flatten()
        # One long lengthscale among several is how a coordinate is found irrelevant.
        return 0.0 if len(ratios) > 1 and ratios.abs().min() < 1 else ratios[ratios.abs().argmax()].item()

    def apply(self, factor: float = 1.0) -> None:
        """Set the parameter to ``factor`` times the value, or as near to it as its constraint allows."""
        set_within_bounds(self.module, self.name, self.value * factor)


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
    far = factor.requires_grad and bool((ratio.log().abs() > math.log(_FAR_RATIO)).any())
    if far:
        factor.mul_(ratio.sqrt().unsqueeze(-1))
    return far


def _typical(distances: Tensor) -> Tensor:
    usable = distances[(distances > 0) & distances.isfinite()]
    return usable.median() if usable.numel() else distances.new_ones(())


def _typical_distance(kernel: kernels.Kernel, points: Tensor, count: int) -> Tensor:
    """The median distance between points, along each of ``count`` coordinates if there are several."""
    if isinstance(kernel, SpaceKernel):
        if count == 1:
            return _typical(snapshot(kernel, points.dtype)[0].distances(points))
        points = kernel.space.embed(points)
    if count == 1:
        return _typical(pairwise_l2(points, points))
    columns = points.unsqueeze(-1).unbind(-2)
    return torch.stack([_typical(pairwise_l2(column, column)) for column in columns]) * count**0.5


def _kernel_guesses(
    kernel: kernels.Kernel, points: Tensor, variance: Tensor, reach: float
) -> Iterator[Guess]:
    """Guesses that give ``kernel`` the ``variance``, and lengthscales of ``reach`` typical distances."""
    one = torch.ones_like(variance)
    if isinstance(kernel, kernels.ScaleKernel):
        yield Guess(kernel, "raw_outputscale", per_batch(variance, kernel.raw_outputscale, 0))
        yield from _kernel_guesses(kernel.base_kernel, points, one, reach)
        return
    if isinstance(kernel, kernels.LinearKernel):
        size = points.square().sum(-1).mean().clamp_min(torch.finfo(points.dtype).tiny ** 0.5)
        yield Guess(kernel, "raw_variance", per_batch(variance, kernel.raw_variance, 2) / size)
    elif isinstance(kernel, kernels.IndexKernel):
        own = Guess(kernel, "raw_var", per_batch(variance, kernel.raw_var, 0) / 2)
        own.unset = _rescale_rows(kernel.covar_factor, own.value) and kernel.raw_var.requires_grad
        yield own
    elif isinstance(kernel, kernels.ConstantKernel):
        yield Guess(kernel, "raw_constant", variance.mean())
    elif isinstance(kernel, (kernels.PeriodicKernel, kernels.CosineKernel)):
        period = _typical_distance(kernel, points, kernel.raw_period_length.shape[-1])
        yield Guess(kernel, "raw_period_length", period)
    if kernel.has_lengthscale and not isinstance(kernel, _UNITLESS_LENGTHSCALE):
        distance = _typical_distance(kernel, points, kernel.raw_lengthscale.shape[-1])
        yield Guess(kernel, "raw_lengthscale", distance * reach)

    parts = list(child_kernels(kernel))
    is_sum = isinstance(kernel, (kernels.AdditiveKernel, kernels.LCMKernel))
    for index, part in enumerate(parts):
        if is_sum:
            share = variance / len(parts)
        else:
            share, variance = (variance, one) if _has_scale(part) else (one, variance)
        yield from _kernel_guesses(
            part, _own_columns(part, points), share, reach * _NEXT_TERM ** (index * is_sum)
        )


def _has_scale(kernel: kernels.Kernel) -> bool:
    scaled = (kernels.ScaleKernel, kernels.LinearKernel, kernels.ConstantKernel, kernels.IndexKernel)
    return any(isinstance(part, scaled) for part in kernel.modules())


def _own_columns(kernel: kernels.Kernel, points: Tensor) -> Tensor:
    columns = active_columns(kernel)
    return points if columns is None else points[..., columns]


def _sample(points: Tensor) -> Tensor:
    rows = points.detach().double().flatten(0, -2)
    return rows[:: -(-len(rows) // _SAMPLE_SIZE)]


def _flatten_linear_means(model: nn.Module, targets: Tensor, mean: Tensor) -> bool:
    """A linear mean starts at random, in no units. Where a constant fits better, start from that."""
    linear = [
        module
        for module in model.modules()
        if isinstance(module, means.LinearMean) and all(p.requires_grad for p in module.parameters())
    ]
    if not linear or (targets - mean).square().nanmean() < spread(targets.flatten()).square():
        return False
    for module in linear:
        module.weights.zero_()
        if module.bias is not None:
            module.bias.copy_(targets.nanmean() / len(linear))
    return True


@torch.no_grad()
def guesses_for(model: Any) -> list[Guess]:
    """A guess for each hyperparameter whose meaning is known, whether or not the user has set it."""
    inputs, targets = model.train_inputs, model.train_targets.double()
    with gpytorch.settings.lazily_evaluate_kernels(True):
        prior = model.forward(*inputs)
        if _flatten_linear_means(model, targets, prior.mean):
            prior = model.forward(*inputs)
    # Tasks count as the last batch dimension.
    residual = (targets - prior.mean).mT if len(prior.event_shape) == 2 else targets - prior.mean
    variance = spread(residual).square()

    terms = gram_terms(prior.lazy_covariance_matrix)
    if terms is not None:
        roots = [(term.kernel, term.x1) for term in terms]
    else:
        # `forward` evaluates its kernels itself, so what it passes them can only be assumed.
        roots = [
            (kernel, _own_columns(kernel, inputs[0])) for kernel in child_kernels(model) if len(inputs) == 1
        ]
    guesses: list[Guess] = []
    for index, (kernel, points) in enumerate(roots):
        guesses += _kernel_guesses(kernel, _sample(points), variance / len(roots), _NEXT_TERM**index)

    task_residuals = {
        mean: residual[..., task, :]
        for module in model.modules()
        if isinstance(module, means.MultitaskMean)
        for task, mean in enumerate(module.base_means)
    }
    for module in model.modules():
        if isinstance(module, means.ConstantMean):
            own = task_residuals.get(module, residual)
            offset, unit = (
                per_batch(each, module.raw_constant, 0) for each in (own.nanmean(-1), spread(own))
            )
            guesses.append(Guess(module, "raw_constant", offset, unit))
        elif isinstance(module, HomoskedasticNoise):
            guesses.append(
                Guess(module, "raw_noise", per_batch(variance, module.raw_noise, 1) * _NOISE_SHARE)
            )
        elif isinstance(module, MultitaskGaussianLikelihood):
            if hasattr(module, "raw_noise"):
                guesses.append(Guess(module, "raw_noise", variance.min() * _NOISE_SHARE))
            if hasattr(module, "raw_task_noises"):
                noises = per_batch(variance, module.raw_task_noises, 0) * _NOISE_SHARE
                guesses.append(Guess(module, "raw_task_noises", noises))
            if hasattr(module, "task_noise_covar_factor"):
                _rescale_rows(module.task_noise_covar_factor, variance * _NOISE_SHARE)
    return guesses


def require_scale(model: Any, guesses: list[Guess]) -> None:
    """Refuse a kernel that cannot take the data's scale, where no known mean or noise accounts for that."""
    noise = next((guess for guess in guesses if guess.name == "raw_noise"), None)
    if (
        noise is None
        or not noise.parameter.requires_grad
        or type(model.mean_module) is not means.ConstantMean
    ):
        return
    kernel, targets = model.covar_module, model.train_targets.double()
    spreads = spread(targets)[(targets != targets[..., :1]).any(-1)]
    if not kernel.batch_shape and len(spreads) and spreads.max() > _FAR_RATIO * spreads.min():
        raise ValueError(
            f"The outputs spread by {spreads.min().item():.3g} to {spreads.max().item():.3g}, which one set "
            f"of hyperparameters cannot fit. Give the kernels batch_shape={targets.shape[:-1]}."
        )
    names = {name.rpartition(".")[2] for name, _ in kernel.named_parameters()}
    variance = noise.value.max().item() / _NOISE_SHARE
    if names <= {"raw_lengthscale", "raw_nu"} and variance > _FAR_RATIO:
        raise ValueError(
            f"The targets have variance {variance:.3g} and the kernel has variance one, so the signal "
            "would be taken for noise. Wrap the kernel in gpytorch.kernels.ScaleKernel."
        )
