"""Models that are built from a kernel, a mean and a noise, and need no ``forward`` from the user."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel, LCMKernel, MultitaskKernel
from gpytorch.means import Mean
from torch import Tensor

from ..compute.precision import safe_dtype
from ..compute.transforms import may_differentiate
from ..inference.binding import active_columns, bound_at, is_pointwise
from ..inference.chunks import in_chunks, require_points
from ..inference.covariances import Covariance
from ..inference.module_copies import independent_copy, snapshot
from ..inference.noise import check_new_noise, per_point_noise, training_noise
from ..inference.protocols import StoredPosterior
from ..inputs import Average, Gradient, as_matching_floats, data, device_of, require_rows
from ..inputs.columns import at_columns
from ..inputs.data import Inputs
from ..inputs.missing import has_missing
from ..inputs.rows import row_labels
from ..inputs.schema import Schema
from ..kernels.smooth_fields import SmoothFields
from .base import Model
from .columns import require_no_text
from .dataset import Dataset
from .leave_one_out import LeaveOneOut, VectorsLeftOut
from .likelihoods import KnownNoise, NoiseFunction, likelihood_for, target_columns, targets_for, task_count
from .means import default_mean, mean_for
from .measurements import require_tangent
from .outputs import (
    component_prior,
    field_frame,
    field_space,
    noise_components,
    output_count,
    output_likelihood,
    output_mean,
)
from .priors import Prior, Rows, pointwise_prior
from .row_noise import row_noise
from .transaction import change_hyperparameters

# A block of neighbours grows with the square of the tasks, and the eigenvectors of the points do not.
_MOST_TASKS_IN_BLOCKS = 8
# So blocks are faster from this many points for each pair of tasks.
_POINTS_PER_PAIR = 30


class ReadyMade(Model):
    """A model with a ``mean_module``, a ``covar_module`` and a ``likelihood``.

    Its first data decides the float type and the device.
    """

    #: Whether the family takes batches, and kernels that are not pointwise.
    general: ClassVar[bool] = False
    #: Whether it takes kernels with several outputs at each point.
    takes_outputs: ClassVar[bool] = False
    mean_module: Mean
    covar_module: Kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior at the points ``x``, ``(..., n, D)``."""
        kind = MultitaskMultivariateNormal if task_count(self.likelihood) else MultivariateNormal
        return kind(self.mean_module(x), self.covar_module(x))

    def is_made_of_parts(self) -> bool:
        return type(self).forward is ReadyMade.forward

    def _likelihood_for(self, kernel: Kernel, noise: Any) -> Any:
        """Check the kernel, and make the likelihood, as yet without per-point variances."""
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"Expected a kernel such as ChordalKernel(space, Matern(1.5)), but got {kernel!r}."
            )
        if not self.general and (kernel.batch_shape or not is_pointwise(kernel)):
            raise TypeError(
                f"{type(self).__name__} takes one pointwise kernel without batches, such as "
                f"ChordalKernel(space, Matern(1.5)), but got {kernel!r}."
            )
        if (outputs := output_count(kernel)) is None:
            return likelihood_for(noise, kernel)
        if not self.takes_outputs:
            raise TypeError(
                f"{type(self).__name__} has one output, and this kernel has {outputs}. Use MetricGP or "
                "LocalGP, or one model for each output."
            )
        return output_likelihood(kernel, outputs, noise)

    def _assemble(self, kernel: Kernel, mean: Any) -> None:
        if outputs := task_count(self.likelihood):
            self.mean_module = output_mean(kernel, outputs, mean)
        else:
            self.mean_module = default_mean(kernel) if mean is None else mean_for(mean)
        self.covar_module = kernel
        device = device_of(kernel)
        self.mean_module.to(device)
        self.likelihood.to(device)

    def _adopt(self, x: Tensor, then: Callable[[], object]) -> None:
        """Take the float type and device of the first points, and go on; or raise and change nothing."""

        def change() -> None:
            self.to(x.device, x.dtype)
            with torch.set_grad_enabled(tracking):
                then()

        tracking, tensors = torch.is_grad_enabled(), (*self.parameters(), *self.buffers())
        held = (*tensors, *(self._known_inputs() or ()))
        if any(t.is_floating_point() and (t.dtype, t.device) != (x.dtype, x.device) for t in held):
            change_hyperparameters(self, change, claim=False)
        else:
            then()

    def _is_field(self) -> bool:
        several = bool(task_count(self.likelihood)) and self.is_made_of_parts()
        return several and field_space(self.covar_module) is not None

    def _component_prior(self, x: Tensor) -> Prior:
        return component_prior(self.mean_module, self.covar_module, x, safe_dtype(self.solve_dtype, x.device))

    def _in_components(self, dataset: Dataset) -> Dataset:
        if not (dataset.tasks and self._is_field()):
            return dataset
        components = field_frame(self.covar_module, dataset.inputs[0])[1].components(dataset.targets)
        return dataset._replace(targets=components, tasks=components.shape[-1])

    def _require_tangent(self, new: Dataset, earlier: Tensor | None) -> None:
        if new.tasks and self._is_field():
            with torch.no_grad():
                require_tangent(field_frame(self.covar_module, new.inputs[0])[1], new.targets, earlier)

    def _read_noise(self, noise: Any, x: Tensor) -> Tensor:
        if not (outputs := task_count(self.likelihood)):
            return super()._read_noise(noise, x)
        return data.as_noise(noise, x, noise_components(self.covar_module, outputs))

    def _holds_vectors(self) -> bool:
        return self._is_field()

    def _output_batch(self) -> torch.Size:
        return self.covar_module.batch_shape

    def _prior(self, inputs: Inputs, options: dict[str, Any]) -> Prior:
        if options:
            raise TypeError(f"{type(self).__name__} takes points alone, but got {', '.join(options)}.")
        (x,), dtype = inputs, safe_dtype(self.solve_dtype, inputs[0].device)
        if task_count(self.likelihood):
            prior = self._component_prior(x)
            return prior if prior.tangent is None else prior.combined(prior.tangent.frame.axes.mT)
        return self._with_trend(pointwise_prior(self.mean_module, self.covar_module, x, dtype), x)

    def _fixed_prior(self, x: Tensor, covariance: Covariance) -> Prior:
        """The prior beside a posterior that has no gradient in the hyperparameters, at any number of points.

        Its points are not copied, and keep their float type.
        """
        tracked, mean = torch.is_grad_enabled() and may_differentiate(x), self.mean_module
        if tracked:
            # The residuals have no graph, so a gradient in the mean's parameters would be only a part.
            with torch.no_grad():
                mean = snapshot(mean, x.dtype)[0]
        with torch.set_grad_enabled(tracked):
            columns = active_columns(self.covar_module)
            prior = Prior(in_chunks(mean, x), covariance, at_columns(x, columns), True, columns)
            return self._with_trend(prior, x)

    @torch.no_grad()
    def _check_points(self, inputs: Inputs, options: dict[str, Any]) -> None:
        (x,) = inputs
        if task_count(self.likelihood):
            prior = self._component_prior(x)
            return require_points(prior.covariance, prior.points)
        covariance, _, columns = bound_at(self.covar_module, x[..., :1, :], torch.float64)
        return require_points(covariance, at_columns(x, columns))

    def _read_observations(self, x: Any, y: Any, noise: Any, batch_of_one: bool = False) -> Dataset:
        if isinstance(x, Gradient) and not self._has_data():
            device = self.read_points(x.x)[0].device
            if self.data_device() not in (None, device):
                # Reading a gradient calls the kernel and the mean, which move only once the data is taken.
                return independent_copy(self).to(device)._read_observations(x, y, noise, batch_of_one)
        return self._usable(super()._read_observations(x, y, noise, batch_of_one))

    def _usable(self, new: Dataset) -> Dataset:
        """What a family without batches keeps of new data: a missing target is no observation."""
        self._require_tangent(new, self.train_targets if self._has_data() else None)
        if self.general:
            return new
        if new.batch_shape or (new.noise is not None and new.noise.dim() > 1):
            raise ValueError(
                f"{type(self).__name__} takes points of shape (n, D), and targets and noise of shape (n,): "
                "no batch."
            )
        missing = new.targets.isnan()
        if new.tasks:
            fault = (
                f"lacks some of its outputs, and {type(self).__name__} takes all or none. Use MetricGP."
                if task_count(self.likelihood)
                else "has only one of its two numbers. Give both; a bound that is open is -inf or inf."
            )
            require_rows(missing.all(-1) | ~missing.any(-1), "y", lambda _: fault)
            missing = missing.any(-1)
        return new.select((~missing).nonzero().squeeze(-1)) if missing.any() else new

    def _assign_targets(self, targets: Tensor | None) -> None:
        held = self._dataset()
        if self.general or held is None or targets is None or not has_missing(targets):
            return super()._assign_targets(targets)
        targets = targets_for(self.likelihood, targets, held.inputs[0])
        return self._store(self._usable(held._replace(targets=targets)))

    def _observed(self) -> None:
        if self.training:
            self.eval()

    def training_rows(self) -> Rows | None:
        if (
            (dataset := self._dataset()) is None
            or not dataset.tasks
            or (self.general and not self._is_field() and not self._suits_neighbours(dataset))
        ):
            return super().training_rows()
        (x,), targets, _, tasks, *_ = self._in_components(dataset)
        return Rows(
            targets.flatten(-2),
            partial(self._component_prior, x),
            lambda: self._component_prior(x[..., :1, :]).covariance,
            partial(row_noise, self, dataset, tasks),
            targets.shape[-1],
        )

    def _suits_neighbours(self, dataset: Dataset) -> bool:
        """Whether an exact model of several tasks is searched faster on Vecchia's likelihood than its own."""
        kernel, (x,), tasks = self.covar_module, dataset.inputs, dataset.tasks or 1
        parts = kernel.covar_module_list if type(kernel) is LCMKernel else [kernel]
        # Fields are learned on that likelihood at any size.
        is_large = tasks <= _MOST_TASKS_IN_BLOCKS and dataset.size >= _POINTS_PER_PAIR * tasks**2
        return (
            (is_large or any(isinstance(module, SmoothFields) for module in self.modules()))
            and x.dim() == dataset.targets.dim() == 2
            and all(type(part) is MultitaskKernel and not part.batch_shape for part in parts)
            and is_pointwise(kernel)
            and not getattr(self.likelihood, "rank", 0)
            and self.is_made_of_parts()
        )

    @torch.no_grad()
    def _leave_out(self, posterior: StoredPosterior, dataset: Dataset, groups: Any) -> LeaveOneOut:
        if not self._is_field():
            return super()._leave_out(posterior, dataset, groups)
        groups = range(dataset.size) if groups is None else groups
        components = super()._leave_out(posterior, self._in_components(dataset), groups)
        frame = field_frame(self.covar_module, dataset.inputs[0])[1]
        return VectorsLeftOut.of(components, frame, dataset.targets)

    def _start(self, x: Any, y: Any, noise: Any) -> None:
        """Take the constructor's data, at no more cost than checking it."""
        if (x is None) != (y is None):
            raise ValueError("Pass both inputs and targets, or None for both to start without data.")
        per_point = per_point_noise(self.likelihood) is not None
        variances = (noise.variances if isinstance(noise, KnownNoise) else noise) if per_point else None
        if x is None:
            if variances is not None:
                data.as_noise(variances, torch.empty(0, 1, device=self.data_device()))
            return
        if isinstance(x, (Average, Gradient)):
            self.observe(x, y, variances).train()
            return
        tables = x, y
        x, y, variances = self._paired(x, y, variances)
        self._name_targets(*tables)
        self._columns = Schema.of(x)
        x, y = (tensor.clone() for tensor in as_matching_floats(x=self._columns.read(x), y=y))
        (x,) = data.as_inputs((x,), None, None, self._columns, True)
        require_no_text(self.covar_module, self._columns)
        variances = None if variances is None else self._read_noise(variances, x).to(x.dtype, copy=True)
        check_new_noise(self.likelihood, variances)
        tasks = target_columns(self.likelihood)
        targets, labels = targets_for(self.likelihood, y, x), row_labels(*tables, x.shape[-2])
        first = self._usable(Dataset((x,), targets, variances, tasks, None, labels, has_missing(targets)))

        def keep() -> None:
            self._check_points(first.inputs, {})
            self._store(first if self.general else first.mapped(Tensor.detach))
            self._slide(0)
            self._check_noise_and_mean(x)

        self._adopt(x, keep)

    @torch.no_grad()
    def _check_noise_and_mean(self, x: Tensor) -> None:
        if isinstance(self.likelihood, NoiseFunction):
            training_noise(self.likelihood, (x,))

    def _begin(self, first: Dataset, options: dict[str, Any]) -> None:
        require_no_text(self.covar_module, self._columns)
        x, targets = as_matching_floats(x=first.inputs[0], y=first.targets)
        self._adopt(x, lambda: Model._begin(self, first._replace(inputs=(x,), targets=targets), options))
