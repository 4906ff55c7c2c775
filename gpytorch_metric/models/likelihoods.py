"""Gaussian noise of six kinds. None has an absolute floor, so data may be in any units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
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
from ..compute.host import reads_in_float64, writes_in_float64
from ..inference.gpytorch_internals import NoiseHook
from ..inference.module_copies import independent_copy
from ..inference.noise import as_variances, per_point_noise, require_variances
from ..inference.target_kinds import target_width
from ..inputs import as_floats
from ..inputs.data import as_targets, values_at
from ..kernels.smooth_fields import Covariates, SmoothFields
from ..predictions.distribution import ExactCovariance, Prediction


def _one_variance(value: Any, like: Tensor) -> Tensor:
    variance = as_floats(value, "noise", like.device)
    require_variances(variance, "noise")
    return variance.double()


def _learned_variance(value: Any, like: Tensor) -> Tensor:
    variance = _one_variance(value, like)
    if not (variance > 0).all():
        raise ValueError("A learned noise variance must be above zero. For none, build with noise=0.0.")
    return variance


class IndependentNoise(NoiseHook):
    """The common part: a ``noise=`` argument, of any array type, stands in for the likelihood's own."""

    #: The outputs at each point, if there are several. They share that point's variance.
    num_tasks: int | None = None

    def variances(self, shape: torch.Size, *inputs: Any) -> Tensor:
        """The likelihood's own variances, in a shape that broadcasts to ``shape``.

        :meta private:
        """
        raise NotImplementedError

    def training_noise(self, inputs: Sequence[Tensor]) -> Tensor:
        """The variances at the training inputs.

        :meta private:
        """
        return self.variances(inputs[0].shape[:-1], unexpand(inputs[0], 2))

    def noise_operator(self, shape: torch.Size, *inputs: Any, noise: Any = None, **_: Any) -> LinearOperator:
        """The noise that ``marginal`` adds.

        :meta private:
        """
        variances = self.variances(shape, *inputs) if noise is None else noise
        return DiagLinearOperator(variances.expand(*variances.shape[:-1], shape[-1]))

    @reads_in_float64
    def marginal(self, function_dist: MultivariateNormal, *inputs: Any, **options: Any) -> MultivariateNormal:
        if not isinstance(function_dist, Prediction):
            return self._marginal(function_dist, *inputs, **options)
        labels = function_dist.labels
        if "noise" in options:
            options["noise"] = labels.noise(options["noise"])
        return self._marginal(function_dist, *inputs, **options).with_labels(labels)

    def _marginal(
        self, function_dist: MultivariateNormal, *inputs: Any, **options: Any
    ) -> MultivariateNormal:
        several = isinstance(function_dist, MultitaskMultivariateNormal)
        rows = function_dist.mean if several else function_dist.mean.unsqueeze(-1)
        covariance, known, count = function_dist.lazy_covariance_matrix, options.get("noise"), rows.shape[-2]
        components = covariance.in_components() if isinstance(covariance, ExactCovariance) else None
        each = 1 if components is None else components.shape[-1] // max(count, 1)
        if known is not None:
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
            return super().marginal(function_dist, *inputs, **options)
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
    @writes_in_float64
    def noise(self, value: Any) -> None:
        self.noise_covar.noise = _learned_variance(value, self.raw_noise)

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
    @writes_in_float64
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


class VaryingNoise(NoiseFunction):
    r"""A ``noise=`` whose logarithm is a smooth field over the kernel's space, plus terms in covariates.

    ``gm.fit`` learns the field as it does those of a :class:`NonstationaryKernel`, and leaves the noise
    constant unless the data shows it to vary. A model takes a copy, which becomes ``model.likelihood``.

    >>> x = torch.rand(400, 1)
    >>> y = (5 * x[:, 0]).sin() + (0.02 + 0.5 * x[:, 0]) * torch.randn(400)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(2.5)))
    >>> model = gm.MetricGP(x, y, kernel, noise=gm.VaryingNoise())
    >>> result = gm.fit(model)
    >>> quiet, loud = model.likelihood.noise_at([0.1, 0.9])
    >>> bool(10 * quiet < loud)
    True

    :param covariates: A function from points ``(..., n, D)`` to covariates ``(..., n, p)``, or a list of the
        points' columns, by name or by number. Beyond its range in the data, a covariate has no more effect.
    :raises TypeError: For another kind of covariates, or in a model whose kernel has batches.
    """

    def __init__(self, covariates: Covariates = None) -> None:
        level = HomoskedasticNoise(noise_constraint=GreaterThan(0.0))
        super(NoiseFunction, self).__init__(noise_covar=level)
        self.fields = SmoothFields(["noise"], covariates)

    @property
    def noise(self) -> Tensor:
        """The variance where the field is zero, ``(1,)``. It may be set."""
        return self.noise_covar.noise

    @noise.setter
    @writes_in_float64
    def noise(self, value: Any) -> None:
        self.noise_covar.noise = _learned_variance(value, self.noise_covar.raw_noise)

    def noise_at(self, x: Any) -> Tensor:
        """The noise variance.

        :param x: Points ``(..., m, D)``, with all the model's columns.
        :return: ``(..., m)``.
        :raises ValueError: For points that are not finite or not on the space.
        """
        return self.function(self.fields.read(x, self.noise_covar.raw_noise.device))

    def function(self, x: Tensor) -> Tensor:
        """:meth:`noise_at`, for points that have been read.

        :param x: Points ``(..., m, D)``.
        :meta private:
        """
        return self.noise * self.fields(x.double())[..., 0].exp().to(x.dtype)


def likelihood_for(noise: Any, kernel: Kernel) -> IndependentNoise:
    """The likelihood for a model's ``noise`` argument. Per-point variances come later, with the data."""
    batch_shape = kernel.batch_shape
    if noise is VaryingNoise:
        raise TypeError("noise is the class VaryingNoise. Pass VaryingNoise().")
    if isinstance(noise, VaryingNoise):
        if batch_shape:
            raise TypeError("VaryingNoise takes a kernel without batches. Build one model for each output.")
        # Its field follows the spaces of one model.
        return independent_copy(noise, shared=(noise.fields.function,))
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


def target_columns(likelihood: Likelihood) -> int | None:
    """The columns of the targets: one for each output, or the two that make one target."""
    return task_count(likelihood) or target_width(likelihood)


def targets_for(likelihood: Likelihood, y: Any, x: Tensor, **options: Any) -> Tensor:
    """``as_targets``, in the form that a likelihood takes."""
    are_pairs = target_width(likelihood) is not None
    return as_targets(y, x, tasks=target_columns(likelihood), allow_infinite=are_pairs, **options)
