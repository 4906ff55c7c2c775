"""Take a model apart for a fit: its kernels, its mean, what that leaves of the targets, and their scales."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_dense
from torch import Tensor, nn

from ..inference.binding import bind_terms, gram_terms, is_pointwise, kernel_inputs
from ..inference.covariances import Covariance
from ..inference.gpytorch_internals import is_gaussian
from ..inference.noise import per_point_noise, training_noise
from ..inference.trend import standardizer
from ..kernels.theorems import child_kernels
from ..linalg.gaussian import less_trend
from ..models.base import Model
from ..models.likelihoods import LearnedNoise
from ..models.means import Trend
from ..models.outputs import field_space
from ..models.ready_made import ReadyMade
from ..models.row_noise import NoiseGroup
from .mean_parameters import MeanParameters
from .starting_values import (
    FAR_RATIO,
    Guess,
    Term,
    amplitudes,
    guesses_for,
    has_scale,
    mixed_variance,
    noise_guess,
    slope_size,
    spread,
    suggest_periods,
)

Part = TypeVar("Part")

# Residuals within this many roundings of the targets are zero.
_ROUNDINGS = 16
# Under a kernel of variance one, targets with less variance than this are taken for a flat function.
_TINY_VARIANCE = 1e-4


class Structure:
    """The parts of a model in training mode. Finding them moves the mean to least squares."""

    def __init__(self, model: gpytorch.models.GP) -> None:
        self.model, self.inputs = model, tuple(model.train_inputs)
        #: The data, where it is not one value at each point.
        self.rows = rows = model.training_rows() if isinstance(model, Model) else None
        #: How many rows each point has.
        self.per_point = 1 if rows is None else rows.per_point
        self._given = model.rows_with_given_noise() if isinstance(model, Model) else None
        #: Each learned noise with its rows, unless there is one for all.
        self._noises = rows.noises if rows else ()
        if rows is None and self._given is not None and isinstance(model.likelihood, LearnedNoise):
            self._noises = [NoiseGroup(model.likelihood.noise_covar, ~self._given)]
        given = model.train_targets if rows is None else rows.targets
        self.targets = given.detach().double()
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        prior = self._prior()
        shape = prior.mean.shape if rows is None else (*prior.batch_shape, 1)
        self._shape = torch.broadcast_shapes(shape, self.targets.shape)
        #: Whether there are several outputs that may differ in their units.
        self.has_tasks = len(prior.event_shape) == 2 and (rows is None or not field_space(model.covar_module))
        found = gram_terms(prior.lazy_covariance_matrix)
        # Where `forward` evaluates its kernels itself, what it passes them can only be assumed.
        assumed = child_kernels(model) if found is None and len(self.inputs) == 1 else ()
        self.terms = [Term(term.kernel, term.x1) for term in found or ()]
        self.terms += [Term(kernel, kernel_inputs(kernel, self.inputs[0])) for kernel in assumed]
        #: Whether all outputs have one covariance, that of ``terms`` at fixed points, with Gaussian noise.
        self.has_one_covariance = (
            found is not None
            and len(prior.lazy_covariance_matrix.shape) == 2
            and (len(self._shape) == 1 or (rows is None and len(prior.event_shape) == 1))
            and not any(term.x1.requires_grad for term in self.terms)
            and is_pointwise(model)
            and self._has_independent_noise()
        )
        #: Whether, beyond that, there is one output.
        self.is_regression = self.has_one_covariance and len(self._shape) == 1

        self.mean = MeanParameters(lambda: self.prior_mean().flatten(), self.trained)
        self.units = self.mean.start(self.targets.expand(self._shape).flatten())
        self.trend = self._trend()
        residual = self.residual()
        rounding = _ROUNDINGS * torch.finfo(given.dtype if given.is_floating_point() else torch.float64).eps
        flat = residual.nan_to_num().abs() <= rounding * self.targets.nan_to_num().abs().max()
        #: Whether the mean alone gives every target.
        self.explained = bool(flat.all())
        residual, flat, targets = map(self._by_task, (residual, flat, self.targets.expand(self._shape)))
        residual = targets.where(flat.all(-1, keepdim=True), residual)
        #: Of the residuals, for each batch and then each task.
        self.variance = spread(residual).square()
        slopes = None if rows is None else rows.slopes
        of_slopes = [group for group in self._noises if slopes is not None and (slopes & group.rows).any()]
        if slopes is not None:
            sizes = [slope_size(residual, group.rows) for group in of_slopes] or [
                slope_size(residual, slopes)
            ]
            self.variance = mixed_variance(self.terms, residual, slopes, torch.stack(sizes, -1))
        self.guesses = guesses_for(model, self.terms, self.variance)
        for term in self.terms:
            suggest_periods(self.guesses, term, residual)
        for group in of_slopes:
            guess = next(guess for guess in self.guesses if guess.module is group.module)
            guess.value = guess.value.expand_as(guess.parameter).clone()
            value = noise_guess(group.module, slope_size(residual, group.rows).square()).value
            guess.value[..., group.place, None] = value
        self.signal = amplitudes([term.kernel for term in self.terms])

    def _by_task(self, values: Tensor) -> Tensor:
        """With the points along the last dimension, after any tasks."""
        if not self.has_tasks:
            return values
        return (values if self.rows is None else values.unflatten(-1, (-1, self.rows.per_point))).mT

    def _prior(self) -> MultivariateNormal:
        with gpytorch.settings.lazily_evaluate_kernels(True):
            return self.model.forward(*self.inputs)

    def prior_mean(self) -> Tensor:
        """At the observations, without a trend."""
        if self.rows is not None:
            return self._solved_in(torch.float64, self.rows.prior).mean.expand(self._shape)
        plain = isinstance(self.model, Model) and self.model.is_made_of_parts()
        return (self.model.mean_module(*self.inputs) if plain else self._prior().mean).expand(self._shape)

    def noise(self) -> Tensor:
        """The variance of each observation."""
        if self.rows is not None:
            return self.rows.noise().double()
        if self._given is not None:
            return self.model.noise_of_observations().double()
        return training_noise(self.model.likelihood, self.inputs).double()

    def covariance(self, dtype: torch.dtype = torch.float64) -> Covariance:
        """The covariance of a regression, at the current hyperparameters."""
        if self.rows is not None:
            return self._solved_in(dtype, self.rows.covariance)
        return bind_terms([Term(kernel, points[:1]) for kernel, points in self.terms], dtype)[0]

    def sites(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """What that covariance is a function of."""
        if self.rows is not None:
            return self._solved_in(dtype, self.rows.prior).points
        return bind_terms(self.terms, dtype)[1]

    def _solved_in(self, dtype: torch.dtype, part: Callable[[], Part]) -> Part:
        """A part of ``rows``, which the model makes in its ``solve_dtype``."""
        before, vars(self.model)["solve_dtype"] = self.model.solve_dtype, dtype
        try:
            return part()
        finally:
            vars(self.model)["solve_dtype"] = before

    def trend_features(self) -> Tensor:
        """At the observations."""
        assert self.trend is not None
        measured = None if self.rows is None else self._solved_in(torch.float64, self.rows.prior).features
        return self.trend.features(self.inputs[0]) if measured is None else measured

    def noise_groups(self) -> list[NoiseGroup]:
        """Each of several learned noises that some observation has, with its rows."""
        return [group for group in self._noises if group.rows.any()]

    def _has_independent_noise(self) -> bool:
        try:
            return is_gaussian(self.model.likelihood) and self.noise().dim() == 1
        except TypeError:
            return False

    def _trend(self) -> Trend | None:
        trends = [module for module in self.model.modules() if isinstance(module, Trend)]
        if not trends:
            return None
        if not isinstance(self.model, Model) or trends != [getattr(self.model, "mean_module", None)]:
            raise TypeError(
                "A Trend's coefficients are solved for by this library's models alone. Subclass gm.ExactGP, "
                "and make the Trend its mean_module."
            )
        return trends[0].with_columns(self.model.column_names())

    @torch.no_grad()
    def residual(self) -> Tensor:
        """What the mean and any trend leave of the targets."""
        residual = self.targets - self.prior_mean()
        if self.trend is None:
            return residual
        observed = residual.isfinite().reshape(-1, residual.shape[-1]).all(0)
        features = self.trend_features()[..., observed, :]
        features = features @ standardizer(features, self.trend.names(features.shape[-1]))
        rest = residual[..., observed, None]
        # The second pass takes out the rounding of the first.
        for _ in range(2):
            rest = less_trend(rest, features)[0]
        residual[..., observed] = rest.squeeze(-1)
        return residual

    def undetermined(self) -> tuple[list[Guess], str]:
        """The scales that the data says nothing about, and why. The likelihood would take them to zero."""
        trained = [guess for guess in self.guesses if guess.parameter.requires_grad]
        if self.explained:
            return trained, "the mean alone gives every target"
        distances = [guess for guess in self.guesses if guess.span is not None and guess.starts_at_zero]
        blind = [guess for guess in distances if guess.span and guess.span[1].isnan().all()]
        held = {id(guess.parameter) for guess in blind}
        if blind and len(blind) == len(distances) and (self.mean.used or self.trend):
            held |= {
                *map(id, self.signal),
                *(id(guess.parameter) for guess in trained if not guess.starts_at_zero),
            }
        if not held and self._noises:
            unused = {group.module for group in self._noises} - {
                group.module for group in self.noise_groups()
            }
            why = "a kind of observation is absent" if self.rows else "each observation came with its noise"
            return [guess for guess in trained if guess.module in unused], why
        return [guess for guess in trained if id(guess.parameter) in held], "all readings are at one site"

    def require_scale(self) -> None:
        """Refuse, or for a user's own class point out, a kernel that cannot take the data's scale."""
        ready_made, kernels = isinstance(self.model, ReadyMade), [term.kernel for term in self.terms]
        if self.explained or not kernels:
            return
        if ready_made and not (kernels[0].batch_shape or self.has_tasks or self.rows):
            self._require_like_outputs()
        if any(map(has_scale, kernels)) or _variance_is_trained(self.terms):
            return
        with torch.no_grad():
            level = sum(_variances(term).mean().item() for term in self.terms)
            known = per_point_noise(self.model.likelihood)
            known = getattr(self.model.likelihood, "variance", None) if known is None else known
        variance = self.variance.max().item()
        advice = (
            f"The targets have variance {variance:.3g} and the kernel has variance {level:.3g}, so the "
            "signal would be {}. Wrap the kernel in gpytorch.kernels.ScaleKernel."
        )
        if variance - (0 if known is None else known.mean().item()) > FAR_RATIO * level:
            if ready_made:
                raise ValueError(advice.format("taken for noise"))
            warnings.warn(advice.format("taken for noise"), stacklevel=7)
        elif variance < _TINY_VARIANCE * level:
            warnings.warn(advice.format("given too long a lengthscale"), stacklevel=7)

    def _require_like_outputs(self) -> None:
        learned = any(guess.name == "raw_noise" and guess.parameter.requires_grad for guess in self.guesses)
        spreads = self.variance.sqrt()[(self.targets != self.targets[..., :1]).any(-1)]
        if learned and len(spreads) and spreads.max() > FAR_RATIO * spreads.min() and self.mean.used:
            raise ValueError(
                f"The outputs spread by {spreads.min().item():.3g} to {spreads.max().item():.3g}, which "
                "one set of hyperparameters cannot fit. Give the kernels "
                f"batch_shape={self.targets.shape[:-1]}."
            )


def _variances(term: Term) -> Tensor:
    points = term.x1[..., :16, :]
    return to_dense(term.kernel.forward(points, points, diag=True))


def _variance_is_trained(terms: Sequence[Term]) -> bool:
    """Whether a user's own kernel has a parameter for its variance."""
    others: list[nn.Parameter] = [
        parameter
        for term in terms
        for name, parameter in term.kernel.named_parameters()
        if parameter.requires_grad and not name.endswith(("raw_lengthscale", "raw_nu"))
    ]
    if not others:
        return False
    total = torch.stack([_variances(term).mean() for term in terms]).sum()
    slopes = torch.autograd.grad(total, others, materialize_grads=True) if total.requires_grad else ()
    return any(slope.abs().max() > 1e-4 * total for slope in slopes)
