"""Every use of a private name of GPyTorch, linear_operator or torch.nn. Their versions are bounded for it."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import InducingPointKernel
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.module import Module
from gpytorch.variational import _VariationalStrategy
from linear_operator.operators import DenseLinearOperator, LinearOperator, MaskedLinearOperator
from torch import Tensor
from torch.nn.modules.module import _WrappedHook

from ..compute.batches import broadcast

WrappedHook = _WrappedHook


def copy_wrapped_hook(hook: _WrappedHook, copy: Callable[[Any], Any]) -> _WrappedHook:
    """A module hook that is bound to the copy of its module. ``deepcopy`` takes twenty times as long."""
    twin = object.__new__(_WrappedHook)
    if getattr(hook.hook, "__func__", None) is Module._load_state_hook_ignore_shapes:
        # As a bound method it would tie the copy into a cycle, which only the garbage collector frees.
        function, owner = hook.hook.__func__, hook.hook.__self__  # type: ignore[attr-defined]
    else:
        function, owner = copy(hook.hook), hook.module() if hook.with_module else None
    twin.hook, twin.with_module = function, owner is not None
    if owner is not None:
        twin.module = weakref.ref(copy(owner))
    return twin


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dictionaries in which a module keeps its children, its parameters and its buffers."""
    return module._modules, module._parameters, module._buffers


def replace_child(module: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """Set a child in a new table, so that putting back the module's attributes undoes it."""
    vars(module)["_modules"] = {**module._modules, name: child}


def own_batch_shape(kernel: Module) -> torch.Size:
    """A kernel's batch shape, without those of its parts."""
    return kernel._batch_shape


def drop_batch_shape(module: torch.nn.Module) -> None:
    """Have a module, but not its parts, declare no batches. Kernels and means keep theirs under two names."""
    vars(module).update(
        {name: torch.Size() for name in ("batch_shape", "_batch_shape") if name in vars(module)}
    )


def is_softplus(constraint: object) -> bool:
    """Whether a constraint is GPyTorch's usual one: a lower bound plus the softplus of the raw value."""
    transform = constraint._transform if type(constraint) in (Positive, GreaterThan) else None  # type: ignore[attr-defined]
    return type(transform) is torch.nn.Softplus and transform.beta == 1


def adds_loss_terms(module: torch.nn.Module) -> bool:
    """Whether evaluating this module leaves a term for the marginal likelihood."""
    return isinstance(module, Module) and bool(module._added_loss_terms)


def restore_active_dims() -> None:
    """Undo what an exception on its way through a lazy kernel evaluation would leave behind.

    ``evaluate_kernel`` sets the outermost kernel's ``active_dims`` to ``None`` and puts it back only on
    success. That kernel may be any wrapper of ours, and only the caller's frame knows it.
    """
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "evaluate_kernel" and "temp_active_dims" in frame.f_locals:
            frame.f_locals["self"].kernel.active_dims = frame.f_locals["temp_active_dims"]
        frame = frame.f_back


def inducing_owners() -> list[Module]:
    """The variational strategies and inducing-point kernels that are being called. No argument names them."""
    codes = _VariationalStrategy.__call__.__code__, InducingPointKernel.forward.__code__
    frame: Any = sys._getframe()
    owners = []
    while frame is not None:
        if frame.f_code is codes[0] or frame.f_code is codes[1]:
            owners.append(frame.f_locals["self"])
        frame = frame.f_back
    return owners


def set_parameter_table(module: Module, table: dict[str, Any]) -> None:
    """Replace the dictionary that holds a module's own parameters."""
    vars(module)["_parameters"] = table


def is_gaussian(likelihood: object) -> bool:
    """Whether a likelihood adds Gaussian noise, of whatever kind."""
    return isinstance(likelihood, _GaussianLikelihoodBase)


class NoiseHook(_GaussianLikelihoodBase):
    """A Gaussian likelihood that gives its noise through ``noise_operator``."""

    def noise_operator(self, shape: torch.Size, *inputs: Any, **options: Any) -> LinearOperator:
        raise NotImplementedError

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> LinearOperator:
        return self.noise_operator(base_shape, *params, **kwargs)


def noise_operator(likelihood: _GaussianLikelihoodBase, shape: torch.Size, inputs: Sequence[Tensor]) -> Any:
    """The noise covariance at the training inputs, which are passed as GPyTorch's strategies pass them."""
    return likelihood._shaped_noise_covar(shape, list(inputs))


def task_noise(likelihood: _GaussianLikelihoodBase) -> Tensor:
    """The covariance of a multitask likelihood's noise at one point, ``(..., T, T)``."""
    batches = [parameter.shape[:-1] for name, parameter in likelihood.named_parameters() if "raw_" in name]
    batches += [likelihood.task_noise_covar_factor.shape[:-2]] if likelihood.rank else []
    return likelihood._shaped_noise_covar(
        torch.Size((*broadcast(*batches), 1, likelihood.num_tasks))
    ).to_dense()


def prior_of(model: Module, inputs: Iterable[Tensor], options: dict[str, Any]) -> MultivariateNormal:
    """Call a model's ``forward`` once."""
    prior = Module.__call__(model, *inputs, **options)
    if not isinstance(prior, MultivariateNormal):
        raise TypeError(f"forward must return a gpytorch MultivariateNormal, not {type(prior).__name__}.")
    return prior


def overrides_prior(model: Module) -> bool:
    """Whether a model computes its prior at training or test points in another way than by ``forward``."""
    kind = type(model)
    return issubclass(kind, ExactGP) and (
        kind._get_test_prior_mean_and_covariances is not ExactGP._get_test_prior_mean_and_covariances
        or kind._get_train_prior_distribution is not ExactGP._get_train_prior_distribution
    )


def training_prior_of(model: Module, inputs: Iterable[Tensor], options: dict[str, Any]) -> MultivariateNormal:
    """The prior that GPyTorch conditions on, which a model may compute in a way of its own."""
    return model._get_train_prior_distribution(inputs, **options)


def initialize_lazily(distribution: MultivariateNormal, mean: Tensor, covariance: LinearOperator) -> None:
    """``MultivariateNormal.__init__`` for a lazy covariance, without torch's slow ``broadcast_shapes``."""
    vars(distribution).update(
        loc=mean,
        _islazy=True,
        _covar=covariance,
        _MultivariateNormal__unbroadcasted_scale_tril=None,
        _validate_args=False,
        _batch_shape=broadcast(mean.shape[:-1], covariance.shape[:-2]),
        _event_shape=mean.shape[-1:],
    )


def is_interleaved(distribution: MultivariateNormal) -> bool:
    """Whether a multitask distribution keeps each point's tasks together."""
    return bool(distribution._interleaved)


def _on_dense(name: str) -> Callable[..., Any]:
    def method(self: LinearOperator, *args: Any, **kwargs: Any) -> Any:
        return getattr(DenseLinearOperator(self.to_dense()), name)(*args, **kwargs)

    return method


class _MaskedNormal(MultivariateNormal):
    """The observed part of a normal distribution whose covariance is one of our operators."""

    def log_prob(self, value: Tensor) -> Tensor:
        masked = self.lazy_covariance_matrix
        return masked.base.observed_log_density(value - self.mean, masked.row_mask)


def _claim_mask(frame: Any) -> None:
    """Keep the stock marginal likelihood exact under ``observation_nan_policy("mask")``.

    It wraps our operator in a masked one inside a plain distribution, which would go to GPyTorch's own
    solvers. Neither has a hook, but the wrapper asks for our size while that distribution is built.
    """
    wrapper = frame.f_locals["self"]
    while frame is not None and frame.f_code is not MultivariateNormal.__init__.__code__:
        frame = frame.f_back
    is_in_likelihood = (
        frame is not None and frame.f_back.f_code is ExactMarginalLogLikelihood.forward.__code__
    )
    if is_in_likelihood and frame.f_locals["covariance_matrix"] is wrapper:
        frame.f_locals["self"].__class__ = _MaskedNormal


class OperatorOnDemand(LinearOperator):
    """A symmetric operator that becomes a dense matrix for whatever its subclass does not do itself."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self._args, self._differentiable_kwargs, self._nondifferentiable_kwargs = (), {}, {}  # type: ignore[var-annotated]
        self._shape, self._dtype, self._device = shape, dtype, device

    def variances(self) -> Tensor:
        raise NotImplementedError

    def principal_block(self, rows: slice) -> LinearOperator:
        raise NotImplementedError

    def observed_log_density(self, residual: Tensor, observed: Tensor) -> Tensor:
        """The log-density of a zero-mean normal at the rows that are ``observed``."""
        raise NotImplementedError

    def size(self, dim: int | None = None) -> Any:
        if (caller := sys._getframe(1)).f_code is MaskedLinearOperator._size.__code__:
            _claim_mask(caller)
        return self._shape if dim is None else self._shape[dim]

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def requires_grad(self) -> bool:
        return self.variances().requires_grad

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _diagonal(self) -> Tensor:
        return self.variances()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        indices = (row_index, col_index, *batch_indices)
        if all(isinstance(index, slice) for index in indices) and indices == (
            row_index,
            row_index,
            *[slice(None)] * len(batch_indices),
        ):
            return self.principal_block(row_index)
        return DenseLinearOperator(self.to_dense())._getitem(*indices)

    _bilinear_derivative = _on_dense("_bilinear_derivative")
    _expand_batch = _on_dense("_expand_batch")
    _get_indices = _on_dense("_get_indices")
    _matmul = _on_dense("_matmul")
    _permute_batch = _on_dense("_permute_batch")
    _sum_batch = _on_dense("_sum_batch")
    _unsqueeze_batch = _on_dense("_unsqueeze_batch")
    clone = _on_dense("clone")
    cpu = _on_dense("cpu")
    cuda = _on_dense("cuda")
    detach = _on_dense("detach")
    representation = _on_dense("representation")
    representation_tree = _on_dense("representation_tree")
    to = _on_dense("to")
    type = _on_dense("type")
