"""Gaussian noise of five kinds. None has an absolute floor, so data may be in any units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    Likelihood,
    MultitaskGaussianLikelihood,
)
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from linear_operator.operators import DiagLinearOperator, LinearOperator
from torch import Tensor

from ..compute.batches import unexpand
from ..inference.gpytorch_internals import NoiseHook
from ..inference.noise import as_variances, per_point_noise, require_variances
from ..inputs import as_floats
from ..inputs.data import values_at
from ..inputs.labels import aligned
from ..predictions.distribution import ExactCovariance


def _one_variance(value: Any, like: Tensor) -> Tensor:
    variance = as_floats(value, "noise", like.device)
    require_variances(variance, "noise")
    return variance.double()


class IndependentNoise(NoiseHook):
    """The common part: a ``noise=`` argument, of any array type, stands in for the likelihood's own."""

    #: The outputs at each point, if there are several. They share that point's variance.
    num_tasks: int | None = None

    def variances(self, shape: torch.Size, *inputs: Any) -> Tensor:
        """The likelihood's own variances, in a shape that broadcasts to ``shape``."""
        raise NotImplementedError

    def training_noise(self, inputs: Sequence[Tensor]) -> Tensor:
        """The variances at the training inputs."""
        return self.variances(inputs[0].shape[:-1], unexpand(inputs[0], 2))

    def noise_operator(self, shape: torch.Size, *inputs: Any, noise: Any = None, **_: Any) -> LinearOperator:
        variances = self.variances(shape, *inputs) if noise is None else noise
        return DiagLinearOperator(variances.expand(*variances.shape[:-1], shape[-1]))

    def marginal(self, function_dist: MultivariateNormal, *inputs: Any, **options: Any) -> MultivariateNormal:
        several = isinstance(function_dist, MultitaskMultivariateNormal)
        rows = function_dist.mean if several else function_dist.mean.unsqueeze(-1)
        axes = getattr(function_dist, "axes", ())
        covariance, known, count = function_dist.lazy_covariance_matrix, options.get("noise"), rows.shape[-2]
        components = covariance.in_components() if isinstance(covariance, ExactCovariance) else None
        each = 1 if components is None else components.shape[-1] // max(count, 1)
        if known is not None:
            known = aligned(known, axes, "noise")
            options["noise"] = known = as_variances(known, rows, each if several else None)
        given = per_point_noise(self) if known is None else known
        if several and components is not None and given is not None and given.shape[-1] > count:
            variances = given + getattr(self, "second_noise", 0)
            return type(function_dist)(function_dist.mean, covariance.with_noise(variances))
        if (
            components is not None
            and (of_rows := components.own_noise)
            and (known is None or of_rows.is_nugget)
        ):
            variances = (
                of_rows.variances if known is None else of_rows.variances + known.repeat_interleave(each, -1)
            )
            return type(function_dist)(function_dist.mean, covariance.with_noise(variances))
        inputs = inputs or getattr(function_dist, "inputs", None) or ()
        if not several:
            noisy = super().marginal(function_dist, *inputs, **options)
            noisy.axes = axes
            return noisy
        variances = self.noise_operator(rows.shape[:-1], *inputs, **options).diagonal()
        noise = DiagLinearOperator(variances.repeat_interleave(rows.shape[-1], -1))
        return type(function_dist)(rows, function_dist.lazy_covariance_matrix + noise)


class LearnedNoise(IndependentNoise, GaussianLikelihood):
    """One variance for all points, as a hyperparameter."""

    def __init__(self, batch_shape: Sequence[int] = ()) -> None:
        # Unlike `Positive`, this honours the bound that comes with a stock model's state_dict.
        GaussianLikelihood.__init__(
            self, noise_constraint=GreaterThan(0.0), batch_shape=torch.Size(batch_shape)
        )

    @property
    def noise(self) -> Tensor:
        return self.noise_covar.noise

    @noise.setter
    def noise(self, value: Any) -> None:
        variance = _one_variance(value, self.raw_noise)
        if not (variance > 0).all():
            raise ValueError("A learned noise variance must be above zero. For none, build with noise=0.0.")
        self.noise_covar.noise = variance

    def variances(self, shape: torch.Size, *inputs: Any) -> Tensor:
        return self.noise


class FixedNoise(IndependentNoise):
    """One variance for all points, which training leaves alone."""

    def __init__(self, variance: Any) -> None:
        super().__init__(noise_covar=None)
        self.register_buffer("variance", torch.zeros(1, dtype=torch.float64, device="cpu"))
        self.noise = variance

    @property
    def noise(self) -> Tensor:
        return self.variance

    @noise.setter
    def noise(self, value: Any) -> None:
        self.variance.copy_(_one_variance(value, self.variance).detach())

    def variances(self, shape: torch.Size, *inputs: Any) -> Tensor:
        return self.variance


class PerPointNoise(IndependentNoise, FixedNoiseGaussianLikelihood):
    """A known variance for each training point. Other points need ``noise=``."""

    def __init__(self, variances: Tensor) -> None:
        require_variances(variances, "noise")
        FixedNoiseGaussianLikelihood.__init__(self, noise=variances.new_ones(1))
        # GPyTorch's constructor would raise small variances to its floor.
        self.noise_covar.noise = variances

    @property
    def noise(self) -> Tensor:
        return self.noise_covar.noise

    @noise.setter
    def noise(self, value: Any) -> None:
        self.noise_covar.noise = as_variances(value, self.noise.unsqueeze(-1)).to(self.noise)

    def variances(self, shape: torch.Size, *inputs: Any) -> Tensor:
        if self.noise.shape[-1] != shape[-1]:
            raise ValueError(
                f"The likelihood holds {self.noise.shape[-1]} noise variances, and there are {shape[-1]} "
                "points. Pass noise= with one for each point."
            )
        return self.noise

    def marginal(self, function_dist: MultivariateNormal, *inputs: Any, **options: Any) -> MultivariateNormal:
        if options.get("noise") is None and not getattr(function_dist, "at_training_inputs", False):
            raise ValueError(
                "This model has a noise variance for each training point and none for other points. Call "
                "likelihood(model(x), noise=variances)."
            )
        return super().marginal(function_dist, *inputs, **options)


class NoiseWithNugget(PerPointNoise):
    """A known variance for each point plus one learned one, ``second_noise``. ``noise`` is their sum."""

    def __init__(self, variances: Tensor, batch_shape: Sequence[int] = ()) -> None:
        super().__init__(variances)
        self.second_noise_covar = HomoskedasticNoise(
            noise_constraint=GreaterThan(0.0), batch_shape=torch.Size(batch_shape)
        )

    @property
    def noise(self) -> Tensor:
        return self.noise_covar.noise + self.second_noise

    @noise.setter
    def noise(self, value: Any) -> None:
        raise AttributeError("This noise has two parts. Set the learned one as likelihood.second_noise.")

    def noise_operator(self, shape: torch.Size, *inputs: Any, noise: Any = None, **_: Any) -> LinearOperator:
        return super().noise_operator(shape, noise=None if noise is None else noise + self.second_noise)


@dataclass(frozen=True, eq=False)
class KnownNoise:
    r"""A ``noise=`` for data with error bars: each point's own variance plus one learned one, the nugget.

    Reported errors leave out what varies between neighbouring points. Without a nugget the kernel has to
    explain that, and its lengthscale collapses. ``observe(noise=)`` and ``likelihood(noise=)`` then take
    the known part, and the nugget is ``model.likelihood.second_noise``.

    The noise of observation :math:`i` has the variance :math:`\sigma_i^2 + \tau^2`, where only :math:`\tau^2`
    is learned. `Koepernik and Pfaff (2021), JMLR 22(244) <https://jmlr.org/papers/v22/>`__ cover noise that
    varies from point to point.

    >>> x, errors = gm.Sphere(2).random(20), 0.1 + 0.3 * torch.rand(20)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> model = gm.MetricGP(x, x[:, 2], kernel, noise=gm.KnownNoise(errors**2))
    >>> model = model.observe([0.0, 0.0, 1.0], 0.9, noise=0.2**2)

    :param variances: The squared error of each target, ``(..., n)``; ``[]`` for a model without data.
    :raises ValueError: When a model takes it, if a variance is negative, or there is not one for each target.
    """

    variances: Any


class NoiseFunction(IndependentNoise):
    """A variance that is a function of the point. If the function is a module, it is trained too."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__(noise_covar=None)
        self.function = function

    def variances(self, shape: torch.Size, *inputs: Any) -> Tensor:
        if not inputs:
            raise ValueError("The noise depends on the points. Call likelihood(distribution, x).")
        x = inputs[0] if isinstance(inputs[0], Tensor) else inputs[0][0]
        values = values_at(self.function, x, "the noise function")
        require_variances(values, "the result of the noise function")
        return values


def likelihood_for(noise: Any, batch_shape: Sequence[int] = ()) -> IndependentNoise:
    """The likelihood for a model's ``noise`` argument. Per-point variances come later, with the data."""
    if noise is None:
        return LearnedNoise(batch_shape)
    if callable(noise):
        return NoiseFunction(noise)
    none_yet = torch.empty(0, dtype=torch.float64, device="cpu")
    if isinstance(noise, KnownNoise):
        return NoiseWithNugget(none_yet, batch_shape)
    variances = as_floats(noise, "noise")
    return FixedNoise(variances) if variances.dim() == 0 else PerPointNoise(none_yet)


def task_count(likelihood: Likelihood) -> int | None:
    """The number of outputs at each point, where the likelihood is a multitask one."""
    several = isinstance(likelihood, (MultitaskGaussianLikelihood, IndependentNoise))
    return likelihood.num_tasks if several else None
