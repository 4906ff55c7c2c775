"""One call of a model's ``forward``, taken apart into a mean, a covariance function and its points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from ..compute.batches import concatenate
from ..compute.transforms import is_readable
from ..inference.binding import (
    NotPointwiseError,
    active_columns,
    bind_terms,
    bound_at,
    gram_terms,
    is_pointwise,
)
from ..inference.covariances import Covariance, StoredCovariance
from ..inference.gpytorch_internals import is_interleaved, prior_of, task_noise
from ..inference.module_copies import snapshot
from ..inference.moments import Moments, PriorMoments
from ..inference.protocols import Posterior
from ..inference.tasks import bind_tasks
from ..inference.trend import TrendPriorMoments
from ..inputs.columns import at_columns
from ..special.tangent_frames import Frame
from .row_noise import NoiseGroup


class Prior(NamedTuple):
    """The prior at some inputs."""

    mean: Tensor
    covariance: Covariance
    #: What the covariance is a function of, in a fresh tensor of the solve's dtype.
    points: Tensor
    #: Whether the points are the first input as it is, or some of its ``columns``.
    direct: bool = False
    columns: list[int] | None = None
    #: The outputs at each input, if there are several. Each has its own row, and an input's lie together.
    tasks: int | None = None
    #: Whether the points are free of rounding, although they are not direct.
    exact_points: bool = False
    #: The features of a ``Trend``, ``(..., n, p)``.
    features: Tensor | None = None
    feature_names: Sequence[str] = ()
    #: For a tangent vector at each input.
    tangent: "Tangent | None" = None

    @property
    def sites(self) -> Tensor:
        """What a posterior is asked at."""
        return self.points if self.features is None else concatenate((self.points, self.features), -1, 2)

    def moments(self) -> Moments:
        """The second moments. A trend adds none, but enters the density."""
        points = self.covariance.prepare(self.points)
        if self.features is None:
            return PriorMoments(self.covariance, points)
        return TrendPriorMoments(self.covariance, points, self.features.to(points.dtype), self.feature_names)

    def combined(self, weights: Tensor) -> "Prior":
        """For the ``d`` components of each tangent vector, the prior of ``k`` sums with ``(..., n, k, d)``.

        Their sites begin with a point and a velocity, in which they are linear.
        """

        def by_vector(rows: Tensor) -> Tensor:
            return rows.unflatten(-2, (weights.shape[-3], weights.shape[-1]))

        def sums(rows: Tensor) -> Tensor:
            return weights.to(rows.dtype) @ by_vector(rows)

        width = self.points.shape[-1] // 2
        moving = torch.arange(self.points.shape[-1], device=weights.device) // width == 1
        return self._replace(
            mean=sums(self.mean.unsqueeze(-1)).flatten(-3),
            points=sums(self.points).where(moving, by_vector(self.points)[..., :1, :]).flatten(-3, -2),
            features=None if self.features is None else sums(self.features).flatten(-3, -2),
            tasks=self.tasks and weights.shape[-2],
        )

    def points_of(self, x: Tensor) -> Tensor:
        """The points for some rows of a direct prior's input, free of the other rows' batches and graph."""
        return at_columns(x, self.columns).to(self.points.dtype, copy=True)


class Tangent(NamedTuple):
    """Tangent vectors by their components in a frame, of which there may be fewer than coordinates."""

    frame: Frame
    components: Prior


class Query(NamedTuple):
    """A model at some points."""

    #: The prior at those points.
    prior: Prior
    #: ``None`` where the model has no data, or is asked for its prior.
    posterior: Posterior | None
    #: The float type of the results.
    dtype: torch.dtype

    def moments(self) -> tuple[Tensor, Moments]:
        """The mean and the second moments."""
        if self.posterior is None:
            return self.prior.mean, self.prior.moments()
        moments = self.posterior.moments(self.prior.sites)
        return self.prior.mean + moments.mean(), moments


class Rows(NamedTuple):
    """Training data that is not one value at each point, as one number in each row. For ``fit``."""

    #: ``(..., rows)``
    targets: Tensor
    #: These three follow the hyperparameters.
    prior: Callable[[], Prior]
    covariance: Callable[[], Covariance]
    noise: Callable[[], Tensor]
    #: How many rows each point has.
    per_point: int = 1
    #: Which rows are slopes, whose units are not the function's; ``None`` without slopes and averages.
    slopes: Tensor | None = None
    #: Where there are several learned noises, each one with its rows.
    noises: Sequence[NoiseGroup] = ()


class UnsupportedPriorError(NotImplementedError):
    """The prior has to take GPyTorch's own path."""

    def __init__(self, prior: MultivariateNormal | None) -> None:
        super().__init__(
            "This needs a pointwise kernel, not inducing points, a grid or random features; and a model "
            "whose prior at training and test points is that of its forward."
        )
        self.prior = prior


def _forward(model: gpytorch.Module, inputs: Sequence[Tensor], options: dict[str, Any]) -> MultivariateNormal:
    try:
        with gpytorch.settings.lazily_evaluate_kernels(True):
            return prior_of(model, inputs, options)
    except RuntimeError as error:
        if inputs[0].is_floating_point() and any(p.dtype != inputs[0].dtype for p in model.parameters()):
            error.add_note(
                f"The data is {inputs[0].dtype} and a parameter is not. Try model.to({inputs[0].dtype})."
            )
        raise


def _selects(features: Tensor, x: Tensor, columns: list[int] | None) -> bool:
    if columns is None:
        return features is x
    if not is_readable(x):
        return False
    picked_at_once = features.grad_fn is None or features.grad_fn.next_functions[0][0] is x.grad_fn
    return picked_at_once and max(columns) < x.shape[-1] and features.equal(x[..., columns])


def pointwise_prior(mean: Mean, kernel: Kernel, x: Tensor, dtype: torch.dtype) -> Prior:
    """What ``read_prior`` finds for a ``forward`` that only calls ``mean`` and ``kernel`` on ``x``."""
    covariance, points, columns = bound_at(kernel, x, dtype)
    # `ConstantMean` spends most of its time on broadcasting a shape that it does not have.
    plain = type(mean) is ConstantMean and mean.raw_constant.dim() == 0
    return Prior(mean.constant.expand(x.shape[:-1]) if plain else mean(x), covariance, points, True, columns)


def _bind_output(output: MultivariateNormal, x: Tensor, dtype: torch.dtype) -> Prior | None:
    """The prior from an unevaluated covariance of a known structure."""
    operator = output.lazy_covariance_matrix
    if isinstance(output, MultitaskMultivariateNormal):
        bound = bind_tasks(operator, output.num_tasks, dtype) if is_interleaved(output) else None
        if bound is None:
            return None
        exact = is_readable(x) and bound[1][..., :: output.num_tasks, :-1].equal(x.to(dtype))
        return Prior(output.loc, *bound, tasks=output.num_tasks, exact_points=exact)
    if (terms := gram_terms(operator)) is None:
        return None
    columns = active_columns(terms[0].kernel)
    direct = len(terms) == 1 and _selects(terms[0].x1, x, columns)
    return Prior(output.mean, *bind_terms(terms, dtype), direct, columns)


def _interleaved_matrix(output: MultivariateNormal) -> Tensor:
    matrix = output.lazy_covariance_matrix.to_dense()
    if not isinstance(output, MultitaskMultivariateNormal) or is_interleaved(output):
        return matrix
    order = torch.arange(matrix.shape[-1], device=matrix.device).view(output.num_tasks, -1).T.flatten()
    return matrix[..., order, :][..., order]


def _noise_between_tasks(likelihood: Likelihood, noisy_points: int, like: Tensor) -> Tensor:
    """The off-diagonal noise of the first points, as a matrix of ``like``'s size."""
    block = task_noise(likelihood).to(like.dtype)
    block = block - torch.diag_embed(block.diagonal(dim1=-2, dim2=-1))
    noisy = torch.arange(like.shape[-1] // block.shape[-1], device=like.device) < noisy_points
    return torch.kron(torch.diag(noisy.to(like.dtype)), block.contiguous())


def read_prior(
    model: gpytorch.Module,
    inputs: Sequence[Tensor],
    dtype: torch.dtype,
    options: dict[str, Any],
    noisy_points: int = 0,
) -> Prior:
    """The model's prior at ``inputs``, with the covariance in ``dtype``.

    :param noisy_points: How many leading inputs are observed. The solver takes independent noise only,
        so their covariance includes whatever the noise of their tasks has in common.
    """
    output = _forward(model, inputs, options)
    tasks = output.num_tasks if isinstance(output, MultitaskMultivariateNormal) else None
    correlated = bool(tasks and noisy_points and getattr(model.likelihood, "rank", 0))
    try:
        if not correlated and (prior := _bind_output(output, inputs[0], dtype)) is not None:
            return prior
    except NotPointwiseError:
        raise UnsupportedPriorError(output) from None
    if not is_pointwise(model):
        raise UnsupportedPriorError(output)

    mean = output.mean.flatten(-2) if tasks else output.mean
    if output.lazy_covariance_matrix.dtype != dtype and dtype == torch.float64:
        # `forward` evaluates its kernels itself, in a precision that can leave the matrix indefinite.
        wide_inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        output = _forward(snapshot(model, dtype)[0], wide_inputs, options)
    matrix = _interleaved_matrix(output).to(dtype)
    if correlated:
        matrix = matrix + _noise_between_tasks(model.likelihood, noisy_points, matrix)
    stored = StoredCovariance(matrix)
    return Prior(mean, stored, stored.all_points(), tasks=tasks, exact_points=True)
