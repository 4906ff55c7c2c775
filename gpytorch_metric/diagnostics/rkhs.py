"""Norms in the reproducing kernel Hilbert space (Definition A.1)."""

import math
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.models import GP
from torch import Tensor

from ..compute.host import reads_in_float64
from ..inference.moments import Moments
from ..inference.protocols import StoredPosterior
from ..inputs.labels import aligned
from ..inputs.pairs import axes_of_points
from ..linalg.cholesky import CholeskyFactor, FactorizationError, require_factor_memory
from ..models import ExactGP
from ..models.priors import UnsupportedPriorError
from .process import Process, values_on

_RIDGE_STEP = 30
# The share of the squared bound that may go to allow for the rounding of the values.
_ALLOWANCE = 0.01


class NormGrowth(NamedTuple):
    """Lower bounds on a function's RKHS norm. No finite set can bound it from above."""

    #: The bound from all points.
    lower_bound: float
    #: ``(N,)``. Entry ``n - 1`` is the bound from the first ``n`` points. They never fall.
    bounds: Tensor
    #: The factor by which the second half of the points raised the bound. It tends to 1 in the RKHS.
    growth: float
    #: The variance that stood for rounding on the Gram matrix's diagonal. It can only lower the bounds.
    ridge: float


def require_kernel(kernel: Any) -> None:
    """Refuse anything but a kernel."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Expected a kernel, such as model.covar_module, but got a {type(kernel).__name__}.")


def noisy_factor(moments: Moments, noise: Tensor) -> CholeskyFactor:
    """The Cholesky factor of a covariance plus noise, whose leading rows are that of the first points."""
    require_factor_memory(len(noise), torch.Size(), noise)
    return CholeskyFactor(torch.Size()).extended(moments.with_noise(noise))


def exact_posterior(model: GP) -> StoredPosterior | None:
    """The posterior behind one of this library's exact models, or ``None`` if it holds no data."""
    if not isinstance(model, ExactGP):
        raise TypeError(
            f"This needs the observations' weights, which a {type(model).__name__} does not give. Pass a "
            "MetricGP, or another subclass of gpytorch_metric.ExactGP."
        )
    try:
        posterior = model.current_posterior()
    except UnsupportedPriorError:
        raise TypeError("This needs a pointwise kernel, without inducing points or a grid.") from None
    if posterior is not None and (
        posterior.covariance.batch_shape or posterior.observations.residual.dim() > 1
    ):
        raise ValueError("This is for one model. Pass one without batches.")
    return posterior


@torch.no_grad()
@reads_in_float64
def posterior_mean_norm(model: GP) -> float:
    """The RKHS norm of the posterior mean less the prior mean: ``sqrt(a' K a)``, ``a = B^-1 (y - m)``.

    :param model: A ``MetricGP`` or another ``ExactGP``, without batches.
    :return: The norm.
    :raises TypeError: For a model that is not exact.
    :raises ValueError: For a model with batches.
    """
    posterior = exact_posterior(model)
    if posterior is None:
        return 0.0
    sites, _, residual = posterior.observations
    # `a' (y - m) - a' noise a` would be cheaper, but cancels where the noise outweighs the signal.
    square = posterior.regression(torch.stack((posterior.moments(sites).mean(), residual), -1)).information()[
        0, 1
    ]
    return math.sqrt(max(float(square), 0))


def centred_values(function: Any, mean: Any, points: Tensor) -> tuple[Tensor, Tensor]:
    """``function - mean`` in float64, and how far rounding may have moved each of these values."""
    given, prior = values_on(function, points, "function"), values_on(mean, points, "mean")
    first, second = (values.double().abs() * torch.finfo(values.dtype).eps for values in (given, prior))
    return given.double() - prior.double(), first + second


@torch.no_grad()
@reads_in_float64
def rkhs_norm(kernel: Kernel, points: Any, function: Any, *, mean: Any = 0.0) -> NormGrowth:
    """Lower bounds on the RKHS norm of ``function - mean``, as the points are added in order.

    :param kernel: A GPyTorch kernel with one output.
    :param points: The points ``(N, D)`` that stand for the set.
    :param function: A function of the points, or its values there, free of noise.
    :param mean: The prior mean: a number, a function, or its values.
    :return: A :class:`NormGrowth`, whose ``lower_bound`` is that from all points.
    :raises ValueError: If there is not one value for each point, or the kernel is zero at all of them.
    :raises FactorizationError: If the kernel is not positive definite on the points.
    """
    require_kernel(kernel)
    process = Process(kernel, points)
    axes = axes_of_points(points)
    values, errors = centred_values(
        aligned(function, axes, "function"), aligned(mean, axes, "mean"), process.points
    )
    scale, rounding = float(process.scale), process.moments.rounding
    if not scale > 0:
        raise ValueError("The kernel is zero at all these points. Pass points at which it has a variance.")
    # Without a ridge, rounding in the values or the matrix would pass for roughness and void the bound.
    slack, largest = errors.square().cumsum(0), float(values.square().max())
    ridge = max(
        16 * torch.finfo(process.points.dtype).eps,
        16 * process.size * rounding,
        min(float(slack[-1]) / (_ALLOWANCE * largest), 1.0) if largest else 0.0,
    )
    while True:
        try:
            # Factoring with half the ridge shows that the whole outweighs any error in the matrix.
            noisy_factor(process.moments, values.new_full(values.shape, ridge * scale / 2))
            break
        except FactorizationError:
            # Tabulated kernels are less exact than their float type.
            if (ridge := ridge * _RIDGE_STEP) > rounding**0.4:
                raise FactorizationError(
                    "The kernel is not positive definite on these points, so it has no RKHS. "
                    "check_positive_definite(kernel) names valid ones."
                ) from None
    factor = noisy_factor(process.moments, values.new_full(values.shape, ridge * scale))
    squares = factor.solve(values.unsqueeze(-1)).squeeze(-1).square().cumsum(0)
    # For f + e, these squares are at most |f|^2 in the RKHS plus |e|^2 / ridge.
    bounds = (squares - slack / (ridge * scale)).clamp_min(0).cummax(0).values.sqrt()
    half, whole = bounds[(process.size - 1) // 2].item(), bounds[-1].item()
    growth = whole / half if half else math.inf if whole else 1.0
    return NormGrowth(whole, bounds.to(process.points.dtype), growth, ridge * scale)
