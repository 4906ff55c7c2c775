"""Gaussian noise of four kinds. None has an absolute floor, so data may be in any units."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from linear_operator.operators import DiagLinearOperator, LinearOperator
from torch import Tensor

from ..compute.batches import unexpand
from ..inference.gpytorch_internals import NoiseHook
from ..inference.noise import require_variances
from ..inputs import as_floats
from ..inputs.data import as_noise, values_at


def _one_variance(value: Any, like: Tensor) -> Tensor:
    variance = as_floats(value, "noise", like.device)
    require_variances(variance, "noise")
    return variance.double()


class KnownNoise(NoiseHook):
    """The common part: a ``noise=`` argument, of any array type, stands in for the likelihood's own."""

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
        if options.get("noise") is not None:
            options["noise"] = as_noise(options["noise"], function_dist.mean.unsqueeze(-1))
            require_variances(options["noise"], "noise")
        return super().marginal(
            function_dist, *(inputs or getattr(function_dist, "inputs", None) or ()), **options
        )


class LearnedNoise(KnownNoise, GaussianLikelihood):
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


class FixedNoise(KnownNoise):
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


class PerPointNoise(KnownNoise, FixedNoiseGaussianLikelihood):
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
        variances = as_noise(value, self.noise.unsqueeze(-1))
        require_variances(variances, "noise")
        self.noise_covar.noise = variances.to(self.noise)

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


class NoiseFunction(KnownNoise):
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


def likelihood_for(noise: Any, x: Tensor | None, batch_shape: Sequence[int] = ()) -> KnownNoise:
    """The likelihood for a model's ``noise`` argument, given its training points."""
    if noise is None:
        return LearnedNoise(batch_shape)
    if callable(noise):
        return NoiseFunction(noise)
    variances = as_floats(noise, "noise", None if x is None else x.device)
    if variances.dim() == 0:
        return FixedNoise(variances)
    return PerPointNoise(as_noise(variances, variances.new_empty(0, 1) if x is None else x).clone())
