"""Ready-made models with several outputs at each point: the tasks of a stock kernel, or a tangent vector."""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean, Mean, MultitaskMean
from torch import Tensor

from ..compute.batches import unexpand
from ..inference.binding import bind, kernel_inputs
from ..inference.tasks import bind_tasks
from ..inputs import as_floats, require_finite
from ..kernels.vector_field import VectorFieldKernel, field_sites
from ..spaces import Space, Sphere
from ..special.tangent_frames import Frame
from .likelihoods import likelihood_for
from .means import Trend
from .priors import Prior, Tangent


class OutputMean(Mean):
    """A function from points ``(..., n, D)`` to ``(..., n, outputs)``, or one constant for each output."""

    def __init__(self, mean: Any, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.function: Callable[[Tensor], Any] | None = mean if callable(mean) else None
        if not callable(mean):
            constant = as_floats(mean, "mean").detach().clone()
            require_finite(constant, "mean")
            if constant.shape not in ((), (outputs,)):
                raise ValueError(f"mean must be one number, {outputs} numbers or a function of the points.")
            self.register_buffer("constant", constant)

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.outputs)
        if self.function is None:
            return self.constant.expand(shape)
        values = as_floats(self.function(x), "the result of the mean function", x.device)
        if values.shape[-len(shape) :] != shape:
            raise ValueError(
                f"For points of shape {tuple(x.shape)}, the mean returned shape {tuple(values.shape)}. The "
                f"kernel has {self.outputs} outputs, so it must return {shape}."
            )
        require_finite(values, "the result of the mean function")
        return values


def _fields_of(kernel: kernels.Kernel) -> list[VectorFieldKernel] | None:
    """The vector kernels of which this is a weighted sum, if it is one."""
    if isinstance(kernel, VectorFieldKernel):
        return [kernel]
    if type(kernel) is kernels.ScaleKernel:
        return _fields_of(kernel.base_kernel)
    if type(kernel) is not kernels.AdditiveKernel:
        return None
    parts = [_fields_of(part) if part.active_dims is None else None for part in kernel.kernels]
    return None if None in parts else [field for part in parts for field in part or ()]


def field_space(kernel: kernels.Kernel) -> Space | None:
    """The space whose tangent vectors the kernel models, if it does."""
    fields = _fields_of(kernel)
    return None if fields is None else fields[0].space


def output_count(kernel: kernels.Kernel) -> int | None:
    """The number of outputs at each point, or ``None`` for a scalar kernel."""
    parts, fields = list(kernel.modules()), _fields_of(kernel)
    if any(isinstance(part, VectorFieldKernel) for part in parts):
        if fields is None or any(field.space != fields[0].space for field in fields):
            raise TypeError(
                "A VectorFieldKernel may be scaled, or added to others on the same space without "
                "active_dims, but not combined in other ways."
            )
        return fields[0].space.width
    tasks = next((part.num_tasks for part in parts if isinstance(part, kernels.MultitaskKernel)), None)
    point = torch.zeros(1, 1, device="cpu")
    if tasks is None and kernel.num_outputs_per_input(point, point) != 1:
        raise TypeError(
            f"{type(kernel).__name__} has several outputs at each point. For derivatives, use a scalar "
            "kernel and observe gm.Gradient(x); for several tasks, use a MultitaskKernel."
        )
    return tasks


def output_likelihood(kernel: kernels.Kernel, outputs: int, noise: Any) -> Any:
    """Tasks learn a noise each, as they may differ in units. A vector's components share theirs."""
    if noise is None and field_space(kernel) is None:
        return MultitaskGaussianLikelihood(
            outputs, batch_shape=kernel.batch_shape, noise_constraint=GreaterThan(0.0), has_global_noise=False
        )
    likelihood = likelihood_for(noise, kernel)
    likelihood.num_tasks = outputs
    return likelihood


def noise_components(kernel: kernels.Kernel, outputs: int) -> int:
    """How many variances a user may give for a point: one for each task, coordinate or map component."""
    if (space := field_space(kernel)) is None or space.is_flat:
        return outputs
    return 2 if _is_globe(space) else 1


def _is_globe(space: Space) -> bool:
    return isinstance(space, Sphere) and space.dim == 2


def output_mean(kernel: kernels.Kernel, outputs: int, mean: Any) -> Mean:
    """By default a learned constant for each task, and zero for a field, where no constant is tangent."""
    if isinstance(mean, Trend):
        raise TypeError("A Trend is for one output. Pass mean=None, numbers or a function of the points.")
    if mean is None and field_space(kernel) is None:
        mean = ConstantMean(batch_shape=kernel.batch_shape)
    if isinstance(mean, Mean) and not isinstance(mean, (MultitaskMean, OutputMean)):
        return MultitaskMean(mean, outputs)
    return mean if isinstance(mean, Mean) else OutputMean(0.0 if mean is None else mean, outputs)


def field_frame(kernel: kernels.Kernel, x: Tensor) -> tuple[Tensor, Frame]:
    """The columns of ``x`` that a vector kernel reads, in float64, and the tangent frames there."""
    space = field_space(kernel)
    assert space is not None
    points = unexpand(kernel_inputs(kernel, x), 2).double()
    space.check_points(points.detach())
    frame = space.chordal.tangent_frame(points)
    if not _is_globe(space):
        return points, frame
    # Error bars are to the east and the north. The turn is held constant, as it has no derivative at a pole.
    x, y, _ = points.detach().unbind(-1)
    lon = torch.atan2(y, x)
    east = torch.stack((-lon.sin(), lon.cos(), torch.zeros_like(lon)), -1)
    turn = (
        torch.stack((east, torch.linalg.cross(space.prepare(points.detach()), east)), -2)
        @ frame.axes.detach().mT
    )
    return points, Frame(*(turn @ part for part in frame))


def component_prior(mean: Mean, kernel: kernels.Kernel, x: Tensor, dtype: torch.dtype) -> Prior:
    """The prior of several outputs, with a row for each task or for each component of a tangent vector.

    Of a field's mean, only the tangent part counts.
    """
    if field_space(kernel) is None:
        return _task_prior(mean, kernel, x, dtype)
    points, frame = field_frame(kernel, x)
    level = frame.components(mean(unexpand(x, 2)))
    sites = field_sites(points, frame.velocities).to(dtype)
    prior = Prior(level.flatten(-2), bind(kernel, sites), sites, tasks=level.shape[-1], exact_points=True)
    return prior._replace(tangent=Tangent(frame, prior))


def _task_prior(mean: Mean, kernel: kernels.Kernel, x: Tensor, dtype: torch.dtype) -> Prior:
    tasks = output_count(kernel) or 1
    with gpytorch.settings.lazily_evaluate_kernels(True):
        bound = bind_tasks(kernel(x), tasks, dtype)
    if bound is None:
        raise TypeError(
            "This model takes a MultitaskKernel or an LCMKernel as it is. Put scales, sums and products "
            "inside it."
        )
    return Prior(mean(x).flatten(-2), *bound, tasks=tasks, exact_points=True)
