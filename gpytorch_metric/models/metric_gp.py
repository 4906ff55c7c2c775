"""A ready-made exact GP."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from ..compute.precision import safe_dtype
from ..inference.binding import NotPointwiseError
from ..inference.module_copies import independent_copy
from ..inference.noise import training_noise
from ..inputs import as_matching_floats, data
from ..inputs.data import Inputs
from ..linalg.cholesky import require_factor_memory
from .dataset import Dataset
from .exact import ExactGP
from .likelihoods import likelihood_for
from .means import mean_for
from .priors import Prior, bound_at, pointwise_prior


class MetricGP(ExactGP):
    """An exact GP with a ``mean_module``, a ``covar_module`` and a ``likelihood``.

    The model takes the float type and the device of its data, and moves ``kernel`` and ``mean`` there.

    :param x: Points ``(..., n, D)``, as a tensor, an array or a data frame; ``None`` to start without data.
    :param y: Targets ``(..., n)``.
    :param kernel: Any GPyTorch kernel. A learned mean and noise take its batch shape.
    :param mean: ``None`` for a learned constant, a number, a function of the points, or a GPyTorch mean.
    :param noise: The noise *variance*: ``None`` to learn it, a number, one number for each point, or a
        function of the points.
    :param window: The most observations to keep. The oldest are dropped, from ``x`` and ``y`` too.
    :param solve_dtype: The precision of the kernel and the solves, whatever the model's own.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel,
        mean: Any = None,
        noise: Any = None,
        *,
        window: int | None = None,
        solve_dtype: torch.dtype = torch.float64,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"Expected a kernel such as ChordalKernel(space, Matern(1.5)), but got {kernel!r}."
            )
        columns = data.column_names(x)
        if x is not None and y is not None:
            x, y = (tensor.clone() for tensor in as_matching_floats(x=x, y=y))
            x = data.as_inputs((x,), None, None)[0]
            y = data.as_targets(y, x)
        super().__init__(
            x, y, likelihood_for(noise, x, kernel.batch_shape), window=window, solve_dtype=solve_dtype
        )
        self.mean_module: Mean = (
            ConstantMean(batch_shape=kernel.batch_shape) if mean is None else mean_for(mean)
        )
        self.covar_module, self._columns = kernel, columns
        if x is not None:
            self._check_new_points((x,))
            self.to(x.device, x.dtype)
            with torch.no_grad():
                training_noise(self.likelihood, self.train_inputs or ())

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior at ``x``."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def _prior(self, inputs: Inputs, options: dict[str, Any], noisy_points: int = 0) -> Prior:
        # Building GPyTorch's lazy distribution, only to take it apart, would be a third of a small update.
        if type(self).forward is MetricGP.forward and len(inputs) == 1 and not options:
            with suppress(NotPointwiseError):
                dtype = safe_dtype(self.solve_dtype, inputs[0].device)
                return pointwise_prior(self.mean_module, self.covar_module, inputs[0], dtype)
        return super()._prior(inputs, options, noisy_points)

    def _float_tensors(self) -> list[Tensor]:
        tensors = (*self.parameters(), *self.buffers(), *(self.train_inputs or ()))
        return [tensor for tensor in tensors if tensor.is_floating_point()]

    def _append(self, new: Dataset, options: dict[str, Any]) -> None:
        if not self._has_data():
            # The first data decides the float type, as in the constructor.
            x, targets = as_matching_floats(x=new.inputs[0], y=new.targets)
            new = new._replace(inputs=(x,), targets=targets)
            if any(tensor.dtype != x.dtype or tensor.device != x.device for tensor in self._float_tensors()):
                # A cast cannot be taken back, so a copy tries the data first.
                ExactGP._append(independent_copy(self).to(x.device, x.dtype), new, options)
                self.to(x.device, x.dtype)
        super()._append(new, options)

    def _check_new_points(self, inputs: Inputs) -> None:
        check_training_points(self.covar_module, inputs[0], self.solve_dtype, self.window)


@torch.no_grad()
def check_training_points(kernel: Kernel, x: Tensor, dtype: torch.dtype, window: int | None = None) -> None:
    """Refuse points that the kernel does not take, or too many of them for an exact GP."""
    with suppress(NotPointwiseError):
        covariance, points, _ = bound_at(kernel, x, dtype)
        covariance.prepare(points)
        require_factor_memory(min(x.shape[-2], window or x.shape[-2]), x.shape[:-2], points)
