"""The noise variances that a Gaussian likelihood puts on the training points."""

from collections.abc import Sequence

from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..compute.batches import unexpand
from ..inputs import require_finite, require_rows
from ..inputs.data import as_noise
from .gpytorch_internals import noise_operator


def per_point_noise(likelihood: Likelihood) -> Tensor | None:
    """The fixed variances of a likelihood that keeps one for each training point."""
    return likelihood.noise_covar.noise if isinstance(likelihood, FixedNoiseGaussianLikelihood) else None


def training_noise(likelihood: Likelihood, inputs: Sequence[Tensor]) -> Tensor:
    """One variance for each training point, ``(..., n)``, with no batch dimension that it does not need.

    A likelihood may offer them through a method ``training_noise(inputs)``.
    """
    count = inputs[0].shape[-2]
    if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.noise.shape[-1] != count:
        raise ValueError(
            f"The likelihood holds {likelihood.noise.shape[-1]} noise variances for {count} training "
            "points. Give one for each point."
        )
    if type(likelihood) is GaussianLikelihood:
        noise = likelihood.noise
    elif hasattr(type(likelihood), "training_noise"):
        noise = likelihood.training_noise(inputs)
    else:
        operator = noise_operator(likelihood, unexpand(inputs[0], 2).shape[:-1], inputs)
        if not isinstance(operator, DiagLinearOperator):
            raise TypeError(
                f"{type(likelihood).__name__} gives correlated noise. Put that covariance in the kernel, "
                "and keep only independent noise in the likelihood."
            )
        noise = operator.diagonal()
    noise = unexpand(noise, 1)
    return noise.expand(*noise.shape[:-1], count)


def require_variances(noise: Tensor, name: str) -> None:
    """Refuse noise variances that are negative or not finite."""
    require_finite(noise, name)
    require_rows(
        noise >= 0,
        name,
        lambda index: f"is negative: {noise[index].item():g}. Noise is a variance; pass zero or more.",
    )


def as_variances(noise: object, x: Tensor, components: int | None = None) -> Tensor:
    """A user's noise as ``as_noise`` reads it, and checked."""
    variances = as_noise(noise, x, components)
    require_variances(variances, "noise")
    return variances


def check_new_noise(likelihood: Likelihood, noise: Tensor | None) -> None:
    """Refuse the ``noise`` of new observations unless the likelihood keeps one variance for each point."""
    per_point = isinstance(likelihood, FixedNoiseGaussianLikelihood)
    if per_point and noise is None:
        raise ValueError("This model has a noise variance for each point. Pass noise= for the new points.")
    if noise is not None:
        if not per_point:
            raise ValueError(
                "This model's likelihood sets the noise of every point, so noise= would be ignored. Leave it "
                "out, or build the model with one noise variance for each point."
            )
        require_variances(noise, "noise")
