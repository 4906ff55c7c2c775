"""A GP on fixed basis points, whose time and memory per observation are constant."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor
from torch.func import functional_call

from ..compute.sizes import spans
from ..inference.basis import BasisMoments, WhitenedBasis
from ..inference.binding import is_pointwise
from ..inference.distribution import exact_normal
from ..inference.module_copies import independent_copy
from ..inference.noise import require_variances, training_noise
from ..inputs import as_floats, data, require_rows
from ..linalg.filtering import RootGaussian, information_update, relaxed
from . import checkpoints
from .likelihoods import likelihood_for
from .means import mean_for
from .priors import bound_at


class _Stream(NamedTuple):
    """What the observations have left behind, in float64 whatever the model's own type."""

    #: A copy of the kernel that no later cast rounds.
    kernel: Kernel
    basis_points: Tensor
    projection: Tensor
    weights_mean: Tensor
    weights_root: Tensor
    log_likelihood: Tensor
    observed: int
    #: The model's parameters and buffers when it began to stream.
    hyperparameters: list[Tensor]


_TENSORS = _Stream._fields[1:6]


class RecursiveGP(gpytorch.models.GP):
    """A GP that keeps a Gaussian over its values at ``basis``, and no data.

    What the basis cannot represent counts as independent noise in each observation, and stays in the
    predicted variance. Where all observations lie on basis points, the posterior is the exact one.

    :param kernel: Any pointwise GPyTorch kernel, without batches.
    :param basis: Points ``(N, D)``, at most about a lengthscale apart. Dense or repeated ones are harmless.
    :param mean: As for ``MetricGP``.
    :param noise: The noise variance: ``None`` to learn it in ``fit``, a number or a function of the points.
    :param forgetting: The rate at which the function changes: its correlation over a time ``dt`` is
        ``exp(-forgetting * dt)``.
    """

    _columns: list[str] | None = None

    def __init__(
        self, kernel: Kernel, basis: Any, mean: Any = None, noise: Any = None, *, forgetting: float = 0.0
    ) -> None:
        super().__init__()
        if not isinstance(kernel, Kernel) or kernel.batch_shape or not is_pointwise(kernel):
            raise TypeError(
                f"RecursiveGP takes one pointwise GPyTorch kernel without batches, not {kernel!r}."
            )
        points = data.as_inputs((as_floats(basis, "basis"),), None, None)[0]
        if points.dim() != 2 or len(points) == 0:
            raise ValueError(
                f"The basis must have shape (N, D) with N of at least 1, not {tuple(points.shape)}."
            )
        if not (noise is None or callable(noise)) and as_floats(noise, "noise").dim():
            raise ValueError("RecursiveGP keeps no data. Pass each observation's own noise to observe.")
        self.forgetting = _duration(forgetting, "forgetting")
        self.likelihood = likelihood_for(noise, None)
        self.mean_module: Mean = ConstantMean() if mean is None else mean_for(mean)
        covariance, example, _ = bound_at(kernel, points, torch.float64)
        covariance.prepare(example)
        self.covar_module, self._columns = kernel, data.column_names(basis)
        self.register_buffer("basis", points.detach().clone())
        self._stream: _Stream | None = None
        self.to(points.device, points.dtype).eval()

    @property
    def count(self) -> int:
        """The number of observations so far."""
        return 0 if self._stream is None else self._stream.observed

    @property
    def log_likelihood(self) -> float:
        """The log-density of the observations so far, each given those before it."""
        return 0.0 if self._stream is None else self._stream.log_likelihood.item()

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior at ``x``."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, x: Any) -> MultivariateNormal:
        """The posterior of the latent function, differentiable in ``x``."""
        given = data.as_inputs((x,), (self.basis,), self.basis.device, self._columns)[0]
        stream, x = self._current(), given.to(self.basis.dtype)
        basis, points = _bind(stream, given)
        moments = BasisMoments(basis, stream.weights_root, points)
        # The weights hold the residuals of a fixed mean, so a gradient in its parameters would be partial.
        fixed = {name: parameter.detach() for name, parameter in self.mean_module.named_parameters()}
        prior = (
            functional_call(self.mean_module, fixed, (x,)) if torch.is_grad_enabled() else self.mean_module(x)
        )
        mean = prior + moments.mean(stream.weights_mean)
        distribution = exact_normal(
            mean, moments, x.shape[:-2], given.dtype if given.is_floating_point() else x.dtype, None
        )
        distribution.inputs = (x,)
        return distribution

    @torch.no_grad()
    def observe(self, x: Any, y: Any, noise: Any = None, *, dt: float | None = None) -> Self:
        """Let ``dt`` pass, and then add observations, in ``O(N^2)`` each.

        :param noise: Their noise variances, in place of the model's.
        :param dt: The time since the last observations, which a model that forgets needs.
        """
        (x,), y = data.as_observations(x, y, (self.basis,), self.basis.device, columns=self._columns)
        if x.dim() > 2 or y.dim() > 1:
            raise ValueError(
                "RecursiveGP takes points of shape (m, D) and targets of shape (m,), with no batch."
            )
        own = x.to(self.basis.dtype)
        noise = training_noise(self.likelihood, (own,)) if noise is None else data.as_noise(noise, x)
        require_variances(noise, "noise")
        require_rows(
            noise > 0, "noise", lambda _: "is zero, and RecursiveGP needs some. Pass a small variance."
        )
        stream = self._current()
        basis, points = _bind(stream, x)
        if dt is None and self.forgetting and self.count:
            raise ValueError("The model forgets with time. Pass dt=, the time since the last observations.")
        residual, total = y.double() - self.mean_module(own), stream.log_likelihood
        state = RootGaussian(stream.weights_mean, stream.weights_root)
        state = relaxed(state, self.forgetting * _duration(dt or 0.0, "dt"))
        for rows in spans(0, len(y), basis.chunk_rows(points)):
            features = basis.features(points[rows])
            variances = noise[rows] + basis.rest(points[rows], features)
            state, log_density = information_update(
                state, features, residual[rows] - features @ state.mean, variances
            )
            total = total + log_density
        if stream.observed + len(y):
            self._stream = stream._replace(
                weights_mean=state.mean,
                weights_root=state.root,
                log_likelihood=total,
                observed=stream.observed + len(y),
            )
        return self

    def advance(self, dt: float) -> Self:
        """Let ``dt`` pass without an observation."""
        return self.observe(self.basis[:0], self.basis[:0, 0], dt=dt)

    def get_fantasy_model(
        self, inputs: Any, targets: Any, noise: Any = None, *, dt: float | None = None
    ) -> Self:
        """A new model with more observations; this one is unchanged."""
        return independent_copy(self, shared=(self._stream,)).observe(inputs, targets, noise, dt=dt)

    def reset(self) -> Self:
        """Drop all observations, after which the hyperparameters may change again."""
        self._stream = None
        return self

    def checkpoint(self) -> dict[str, Any]:
        """The hyperparameters and the state, for ``torch.save`` and ``torch.load(weights_only=True)``."""
        stream = None if self._stream is None else _plain(self._current())
        witness = checkpoints.witness(self, (self.basis,), self.forward)
        return {
            **checkpoints.header("recursive", self),
            "forgetting": self.forgetting,
            "columns": self._columns,
            "stream": stream,
            "witness": witness,
        }

    def load_checkpoint(self, state: dict[str, Any]) -> Self:
        """Take over a ``checkpoint``, with its basis. If it does not match, raise and change nothing."""

        def apply(model: RecursiveGP) -> None:
            model.basis = state["state_dict"]["basis"].to(model.basis.device, copy=True)
            checkpoints.load_hyperparameters(model, state)
            checkpoints.require_same_values(
                state["witness"], checkpoints.witness(model, (model.basis,), model.forward)
            )
            model.forgetting, model._columns = state["forgetting"], state.get("columns")
            model.train(state["training"])._restore(state["stream"])

        checkpoints.load_whole(self, state, "recursive", apply)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("covar_module", "mean_module", "likelihood") and self.__dict__.get("_stream"):
            raise RuntimeError(f"A RecursiveGP keeps no data to apply another {name} to. Call reset() first.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        stream = self._stream and self._stream._asdict()
        return {**super().__getstate__(), "_stream": stream}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_stream": state["_stream"] and _Stream(**state["_stream"])})

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        saved = None if self._stream is None else _plain(self._current())
        super()._apply(fn, *arguments, **options)
        self._restore(saved)
        return self

    def _hyperparameters(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def _frozen_kernel(self) -> Kernel:
        return independent_copy(self.covar_module).double().requires_grad_(False).eval()

    def _restore(self, saved: dict[str, Any] | None) -> None:
        self._stream = None
        if saved is not None:
            kernel = self._frozen_kernel()
            kernel.load_state_dict(saved["kernel"])
            tensors = {name: saved[name].to(self.basis.device, copy=True) for name in _TENSORS}
            values = [tensor.detach().clone() for tensor in self._hyperparameters()]
            self._stream = _Stream(kernel, observed=saved["count"], hyperparameters=values, **tensors)

    @torch.no_grad()
    def _current(self) -> _Stream:
        """The stream so far, or the prior if there is none."""
        values = self._hyperparameters()
        if self._stream is not None:
            known = self._stream.hyperparameters
            if len(known) != len(values) or not all(map(torch.equal, known, values)):
                raise RuntimeError(
                    "A hyperparameter has changed, and a RecursiveGP keeps no data to apply that to. Set it "
                    "back, or call reset() and observe again."
                )
            return self._stream
        kernel, basis_points = self._frozen_kernel(), self.basis.to(torch.float64, copy=True)
        covariance, points, _ = bound_at(kernel, basis_points, torch.float64)
        projection = WhitenedBasis(covariance, covariance.prepare(points)).projection
        size = projection.shape[-1]
        identity = torch.eye(size, dtype=points.dtype, device=points.device)
        zeros, copies = points.new_zeros(size), [tensor.clone() for tensor in values]
        return _Stream(kernel, basis_points, projection, zeros, identity, points.new_zeros(()), 0, copies)


def _bind(stream: _Stream, x: Tensor) -> tuple[WhitenedBasis, Tensor]:
    """The stream's basis, and ``x`` as prepared points."""
    covariance, basis_points, columns = bound_at(stream.kernel, stream.basis_points, torch.float64)
    points = covariance.prepare((x if columns is None else x[..., columns]).to(torch.float64, copy=True))
    return WhitenedBasis(covariance, covariance.prepare(basis_points), stream.projection), points


def _plain(stream: _Stream) -> dict[str, Any]:
    kernel = {name: checkpoints.stored(value) for name, value in stream.kernel.state_dict().items()}
    return {
        "kernel": kernel,
        "count": stream.observed,
        **{name: checkpoints.stored(getattr(stream, name)) for name in _TENSORS},
    }


def _duration(value: float, name: str) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least zero, not {value!r}.")
    return float(value)
