"""Copies of a model's mean and kernel that turn points into sites, with no check and no new binding."""

from __future__ import annotations

from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from linear_operator import LinearOperator
from torch import Tensor, nn

from ..compute.batches import concatenate
from ..inference.binding import active_columns, gram_terms
from ..inference.covariances import Covariance
from ..inference.module_copies import AnyModule, independent_copy, shallow_copy
from ..inference.tasks import with_tasks
from ..inputs.columns import at_columns
from ..kernels.vector_field import field_sites
from .means import FixedMean, Trend
from .outputs import component_prior, field_space
from .priors import pointwise_prior


class Sites(NamedTuple):
    """The prior at some points, with one row for each output of each point."""

    #: The prior mean, in a shape that broadcasts to ``(..., rows)``.
    level: Tensor
    #: What the covariance is a function of, ``(..., rows, D)``.
    rows: Tensor
    #: A trend's features, ``(..., rows, p)``.
    features: Tensor | None = None


def as_buffers(module: AnyModule) -> AnyModule:
    """The module in evaluation mode, with buffers of the same names in place of its parameters."""
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(part, name)
            part.register_buffer(name, parameter.detach().as_subclass(Tensor))
    return module.eval()


class PartsPrior(nn.Module):
    """The prior of a model that is made of a mean and a kernel, with ``tasks`` outputs if it has several."""

    def __init__(self, mean: Mean, kernel: Kernel, tasks: int | None) -> None:
        super().__init__()
        if type(mean) is ConstantMean and not mean.batch_shape:
            # GPyTorch's takes as long to broadcast its constant as a small kernel does to evaluate.
            mean = FixedMean(mean.constant.detach())
        self.mean, self.kernel = (as_buffers(independent_copy(part)) for part in (mean, kernel))
        self.tasks, self.columns, self.field = tasks, active_columns(kernel), field_space(kernel)

    def covariance(self, example: Tensor, dtype: torch.dtype) -> Covariance:
        if self.tasks:
            return component_prior(self.mean, self.kernel, example, dtype).covariance
        return pointwise_prior(self.mean, self.kernel, example, dtype).covariance

    def sites(self, x: Tensor) -> Sites:
        mean, points = self.mean, at_columns(x, self.columns)
        if self.field is not None:
            points = points.double()
            frame = self.field.chordal.tangent_frame(points)
            level = frame.vectors(frame.components(mean(x)))
            return Sites(level.flatten(-2), field_sites(points, frame.coordinate_velocities()))
        if self.tasks:
            return Sites(mean(x).flatten(-2), with_tasks(points, self.tasks))
        if isinstance(mean, FixedMean):
            return Sites(mean.constant, points)
        return Sites(mean(x), points, mean.features(x) if isinstance(mean, Trend) else None)


class _Called(LinearOperator):
    """The points that kernels were called on, in place of their sum of Gram matrices."""

    def __init__(self, points: list[Tensor], size: int) -> None:
        self.points, self.rows = points, size

    def __add__(self, other: _Called) -> _Called:
        return _Called(self.points + other.points, self.rows)

    def _size(self) -> torch.Size:
        return torch.Size((self.rows, self.rows))

    def _matmul(self, rhs: Tensor) -> Tensor:
        raise NotImplementedError

    def _transpose_nonbatch(self) -> _Called:
        return self


class _Recorder(nn.Module):
    """Stands in for a kernel under ``torch.compile``, which cannot trace GPyTorch's lazy matrices."""

    def __init__(self, kernel: Kernel, outputs: int) -> None:
        super().__init__()
        self.columns, self.outputs = active_columns(kernel), outputs

    def forward(self, x: Tensor) -> _Called:
        return _Called([at_columns(x, self.columns)], x.shape[-2] * self.outputs)


class ForwardPrior(nn.Module):
    """The prior of a model with a ``forward`` of its own, of which it takes a copy without a cache."""

    #: The model with a ``_Recorder`` for each kernel. It is no child, and shares the model's buffers.
    _recording: Any

    def __init__(self, model: Any, tasks: int | None) -> None:
        super().__init__()
        self.model, self.tasks = as_buffers(model), tasks

    def covariance(self, example: Tensor, dtype: torch.dtype) -> Covariance:
        self.model.solve_dtype, recording = dtype, shallow_copy(self.model)
        for name, child in list(recording.named_children()):
            if isinstance(child, Kernel):
                setattr(recording, name, _Recorder(child, self.tasks or 1))
        vars(self)["_recording"] = recording
        return self.model.query_at(*self.model.model_inputs((example,)), conditioned=False).prior.covariance

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_recording"}

    def sites(self, x: Tensor) -> Sites:
        (x,), trend = self.model.model_inputs((x,)), getattr(self.model, "mean_module", None)
        if torch.compiler.is_dynamo_compiling():
            output = self._recording.forward(x)
            parts = output.lazy_covariance_matrix.points
        else:
            with gpytorch.settings.lazily_evaluate_kernels(True):
                output = self.model.forward(x)
            operator = output.lazy_covariance_matrix
            parts = [term.x1 for term in gram_terms(getattr(operator, "base_linear_op", operator)) or ()]
        points = concatenate(parts, -1, 2)
        if self.tasks:
            return Sites(output.loc, with_tasks(points, self.tasks))
        return Sites(output.loc, points, trend.features(x) if isinstance(trend, Trend) else None)
