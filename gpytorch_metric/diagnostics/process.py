"""A kernel's prior or a model's posterior at a set of points, and the checks of the usual arguments."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.models import GP
from torch import Tensor

from ..inference.binding import NotPointwiseError, bound_at
from ..inference.functionals import VALUE
from ..inference.moments import Moments, OperatorMoments, PriorMoments
from ..inputs import as_floats, data, device_of, require_finite
from ..kernels.base import SpaceKernel
from ..kernels.theorems import parts_with_columns
from ..models.predictions import moments_of, predict
from ..spaces import Space


def as_points(points: Any, owner: Any, name: str = "points") -> Tensor:
    """One set of points ``(N, D)``, not empty, for a space, a kernel or a model."""
    rows = data.points_for(owner, points, name, device_of(owner)).detach()
    if rows.numel() == 0:
        raise ValueError(f"{name} is empty. Pass at least one point, in shape (N, D).")
    if rows.dim() == 1 and len(rows) == getattr(owner, "width", None):
        rows = rows.unsqueeze(0)
    require_finite(rows, name, row_dims=int(rows.dim() > 1))
    rows = data.as_inputs((rows,), getattr(owner, "train_inputs", None), None)[0]
    if rows.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(rows.shape)}. Pass one set of shape (N, D), and no batch.")
    return rows


def observed_values(model: GP) -> Tensor:
    """Which of a model's targets are values at their points: not missing, slopes or averages."""
    present, functionals = ~model.train_targets.isnan(), getattr(model, "train_functionals", None)
    return present if functionals is None else present & (functionals.kinds == VALUE)


def observed_points(model: GP) -> Tensor | None:
    """The points that a model holds a value for, if there are any."""
    inputs, targets = getattr(model, "train_inputs", None), getattr(model, "train_targets", None)
    if not inputs:
        return None
    x = inputs[0][observed_values(model)] if targets is not None and targets.dim() == 1 else inputs[0]
    return x if x.numel() else None


def values_on(values: Any, points: Tensor, name: str) -> Tensor:
    """One number for each point, from a function of the points, from one number, or from one each."""
    if callable(values):
        return data.values_at(values, points, name).detach().expand(len(points))
    found = as_floats(values, name, points.device).detach()
    found = data.as_targets(found.expand(len(points)) if found.dim() == 0 else found, points, name)
    if found.dim() > 1:
        raise ValueError(f"{name} has shape {tuple(found.shape)}. Pass one number for each point.")
    return found


def space_of(source: Any) -> Space | None:
    """The one space that a kernel, or a model's ``covar_module``, reads all its columns as."""
    kernel = getattr(source, "covar_module", source)
    if not isinstance(kernel, Kernel):
        return None
    found = [
        part.space if columns is None else None
        for part, columns in parts_with_columns(kernel)
        if isinstance(part, SpaceKernel)
    ]
    return found[0] if found and all(space == found[0] for space in found) else None


class Process:
    """The ``mean``, ``variance`` and other ``moments`` at ``points``, in the precision of the solve.

    :param source: A kernel for its prior, or a model for its posterior.
    """

    def __init__(self, source: Any, points: Any) -> None:
        self.points = points = as_points(points, source)
        self.size = len(points)
        if isinstance(source, Kernel):
            self.moments, mean = _prior_moments(source, points), points.new_zeros(self.size)
        else:
            posterior = predict(source, points)
            self.moments, mean = moments_of(posterior), posterior.mean
        if self.moments.shape != (self.size,):
            raise ValueError("This is for one kernel with one output. Pass one without batches or tasks.")
        self.variance = self.moments.variance().expand(self.size)
        self.mean = mean.to(self.variance.dtype)
        #: The size of the numbers whose rounding the covariances carry.
        self.scale = self.moments.prior_variance().max()


def _prior_moments(kernel: Kernel, points: Tensor) -> Moments:
    try:
        covariance, sites, _ = bound_at(kernel, points, torch.float64)
    except NotPointwiseError:
        return OperatorMoments(kernel(points), torch.float64)
    if kernel.num_outputs_per_input(points, points) != 1:
        raise ValueError("This is for a kernel with one output. Pass the kernel of a single task.")
    return PriorMoments(covariance, covariance.prepare(sites))
