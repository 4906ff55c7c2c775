"""A GP on basis points, whose time and memory per observation are constant."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..compute.host import reads_in_float64, writes_in_float64
from ..compute.sizes import spans
from ..compute.stamp import Stamp
from ..compute.transforms import outside_transforms
from ..inference.binding import bound_at, kernel_inputs
from ..inference.module_copies import independent_copy
from ..inference.noise import check_new_noise, per_point_noise, require_variances, training_noise
from ..inference.protocols import Observations
from ..inputs import as_floats, data, device_of, require_rows
from ..inputs.data import Inputs
from ..inputs.labels import aligned
from ..inputs.pairs import axes_of_points
from ..linalg.filtering import RootGaussian, relaxed
from ..solvers.basis import BasisPosterior, WhitenedBasis
from ..solvers.neighbours.ordering import scattered
from . import checkpoints
from .dataset import Dataset
from .means import Trend
from .priors import Prior
from .ready_made import ReadyMade
from .transaction import change_data, change_hyperparameters, claim_values, lock_of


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
    stamp: Stamp


_TENSORS = _Stream._fields[1:6]
# A basis that the model chooses stops at this size, where an observation takes some milliseconds.
_LARGEST_BASIS = 3000
_CANDIDATES_AT_ONCE = 2048
# Such a basis takes a point where it misses more than these shares of the noise and of the signal.
_MISSED_NOISE, _MISSED_SIGNAL = 0.5, (2e-3, 0.1)
# A basis is too coarse if on average it misses this many times as much.
_COARSE_RATIO = 3


class RecursiveGP(ReadyMade):
    r"""A GP that keeps a Gaussian over its values at ``basis``, and no data.

    What the basis cannot represent counts as independent noise in each observation, and stays in the
    predicted variance. Where all observations lie on basis points, the posterior is the exact one.

    With the basis :math:`Z`, an observation is :math:`y = k(x, Z) K_{ZZ}^{-1} f(Z) + \varepsilon`. The
    variance of :math:`\varepsilon` is the noise plus :math:`k(x, x) - k(x, Z) K_{ZZ}^{-1} k(Z, x)`, as in the
    recursive GP of `Wahlström and Özkan (2015) <https://doi.org/10.1109/TSP.2015.2424194>`__.

    >>> sphere = gm.Sphere(2)
    >>> model = gm.RecursiveGP(gm.ChordalKernel(sphere, gm.Matern(2.5)), sphere.random(50), noise=0.01)
    >>> for x in sphere.random(300).split(100):
    ...     model = model.observe(x, x[:, 2])
    >>> model.count, model(x[:5]).mean.shape
    (300, torch.Size([5]))

    :param kernel: Any pointwise GPyTorch kernel, without batches.
    :param basis: Points ``(N, D)``, at most about a lengthscale apart. Dense or repeated ones are harmless.
        ``None`` lets the model choose: it adds the observed points that the basis so far represents poorly
        under the current kernel, up to 3,000.
    :param mean: As for ``MetricGP``, but no ``Trend``.
    :param noise: The noise variance: ``None`` to learn it in ``fit``, a number or a function of the points.
    :param forgetting: The rate at which the function changes: its correlation over a time ``dt`` is
        ``exp(-forgetting * dt)``.
    :raises TypeError: For a ``Trend``, or a kernel with batches or several outputs.
    :raises ValueError: For a basis of another shape, a negative rate, or a noise variance for each point.
    """

    takes_transforms = True
    checkpoint_kind = "recursive"
    keeps_data = _chooses_basis = False

    @writes_in_float64
    def __init__(
        self,
        kernel: Kernel,
        basis: Any = None,
        mean: Any = None,
        noise: Any = None,
        *,
        forgetting: float = 0.0,
    ) -> None:
        super().__init__()
        if isinstance(mean, Trend):
            raise TypeError(
                "A RecursiveGP keeps no data to solve a Trend on. Add a LinearKernel to the kernel."
            )
        self.forgetting = _duration(forgetting, "forgetting")
        self._stream: _Stream | None = None
        with torch.inference_mode(False):
            self.likelihood = self._likelihood_for(kernel, noise)
            if per_point_noise(self.likelihood) is not None and len(getattr(noise, "variances", noise)):
                raise ValueError("RecursiveGP keeps no data. Pass each observation's own noise to observe.")
            self._assemble(kernel, mean)
            self._chooses_basis = basis is None
            self.register_buffer("basis", torch.empty(0, 0, device=device_of(self)))
            if basis is not None:
                self.meet_columns(basis)
                self._take_basis(as_floats(basis, "basis"))
        self.eval()

    def _take_basis(self, basis: Tensor) -> None:
        (points,) = data.as_inputs((basis,), None, None)
        if points.dim() != 2 or len(points) == 0:
            raise ValueError(
                f"The basis must have shape (N, D) with N of at least 1, not {tuple(points.shape)}."
            )
        self.basis = points.detach().clone()
        self._adopt(points, lambda: self._check_points((points,), {}))

    @property
    def count(self) -> int:
        """The number of observations so far."""
        return 0 if self._stream is None else self._stream.observed

    @property
    def log_likelihood(self) -> float:
        """The log-density of the observations so far, each given those before it."""
        return 0.0 if self._stream is None else self._stream.log_likelihood.item()

    @writes_in_float64
    def observe(self, x: Any, y: Any, noise: Any = None, *, dt: float | None = None) -> Self:  # type: ignore[override]
        """Let ``dt`` pass, and then add observations, in ``O(N^2)`` each.

        :param x: One point, or points ``(m, D)``.
        :param y: Their targets ``(m,)``.
        :param noise: Their noise variances, in place of the model's.
        :param dt: The time since the last observations, which a model that forgets needs.
        :return: This model.
        :raises ValueError: For bad data, or noise of zero. Nothing has then changed.
        """

        def stream_in() -> None:
            new = self._take_in(x, y, noise)
            if not len(self.basis):
                if not new.size:
                    return
                self._take_basis(new.inputs[0][:1].to(torch.result_type(new.inputs[0], new.targets)))
            self._stream_in(new, dt)

        # A basis that grows replaces a buffer.
        (change_hyperparameters if self._chooses_basis else change_data)(self, stream_in)
        return self

    @torch.no_grad()
    @reads_in_float64
    def coarseness(self, x: Any, noise: Any = None) -> str:
        """Whether the basis is too coarse for observations at some points.

        :param x: The points ``(m, D)``.
        :param noise: Their noise variances, in place of the model's.
        :return: The reason, or an empty string if the basis is fine enough.
        :raises ValueError: For points or variances that ``observe`` would refuse.
        """
        noise = aligned(noise, axes_of_points(x), "noise")
        (x,), basis = self._read_queries((x,))[1], _posterior(self._current()).basis
        noise = self._noise_at(x, None if noise is None else data.as_noise(noise, x))
        rows = scattered(len(x), x.device)[:_CANDIDATES_AT_ONCE]
        points = self._prepared(basis, x[rows])
        rest = basis.rest(points, basis.features(points)).mean()
        if not rest > _COARSE_RATIO * _allowed_rest(basis, points, noise[rows]).mean():
            return ""
        remedy = "Use a LocalGP" if self._chooses_basis else "Pass more points, or basis=None"
        missed = (rest / basis.covariance.variance(points).mean()).item()
        return (
            f"basis of {len(self.basis):,} points is too coarse for the kernel's lengthscale: it misses "
            f"{missed:.0%} of the signal's variance. {remedy}"
        )

    def _prepared(self, basis: WhitenedBasis, x: Tensor) -> Tensor:
        return basis.covariance.prepare(kernel_inputs(self.covar_module, x).double())

    def _noise_at(self, x: Tensor, given: Tensor | None) -> Tensor:
        if given is None:
            return training_noise(self.likelihood, (x,))
        require_variances(given, "noise")
        return given + getattr(self.likelihood, "second_noise", 0.0)

    def _grown(self, stream: _Stream, x: Tensor, noise: Tensor) -> _Stream:
        """The stream on a basis with some of ``x`` added. The new weights are still at their prior."""
        basis, added = _posterior(stream).basis, [x[:0]]
        order = scattered(len(x), x.device)
        for part in spans(0, len(x), _CANDIDATES_AT_ONCE):
            candidates, room = x[order[part]], _LARGEST_BASIS - len(basis.points)
            if room > 0:
                points = self._prepared(basis, candidates)
                basis, rows = basis.extended(points, _allowed_rest(basis, points, noise[order[part]]), room)
                added.append(candidates[rows])
        if not (count := len(new := torch.cat(added))):
            return stream
        self.basis = torch.cat((self.basis, new))
        if len(self.basis) == _LARGEST_BASIS:
            message = (
                f"The basis has reached {_LARGEST_BASIS:,} points, and may be too coarse. Use a LocalGP."
            )
            warnings.warn(message, stacklevel=8)
        return stream._replace(
            basis_points=torch.cat((stream.basis_points, new.double())),
            projection=basis.projection,
            weights_mean=torch.nn.functional.pad(stream.weights_mean, (0, count)),
            weights_root=torch.block_diag(stream.weights_root, torch.eye(count, device=x.device).double()),
            stamp=Stamp(self._hyperparameters()),
        )

    @torch.no_grad()
    def _stream_in(self, new: Dataset, dt: float | None) -> None:
        (x,) = data.like_inputs(new.inputs, (self.basis,))
        if per_point_noise(self.likelihood) is not None:
            check_new_noise(self.likelihood, new.noise if new.size else new.targets)
        noise = self._noise_at(x, new.noise)
        require_rows(
            noise > 0, "noise", lambda _: "is zero, and RecursiveGP needs some. Pass a small variance."
        )
        stream = self._current()
        if self._chooses_basis:
            stream = self._grown(stream, x, noise)
        posterior = _posterior(stream)
        aged = relaxed(posterior.weights, self.forgetting * _duration(0.0 if dt is None else dt, "dt"))
        sites, residual = kernel_inputs(self.covar_module, x), new.targets.double() - self.mean_module(x)
        posterior = BasisPosterior(posterior.basis, aged, posterior.log_density)
        posterior = posterior.extend(Observations(sites, noise, residual))
        if dt is None and self.forgetting and self.count:
            raise ValueError("The model forgets with time. Pass dt=, the time since the last observations.")
        if stream.observed + new.size:
            if self._stream is None:
                claim_values(self)
            self._stream = stream._replace(
                weights_mean=posterior.weights.mean,
                weights_root=posterior.weights.root,
                log_likelihood=posterior.log_density,
                observed=stream.observed + new.size,
            )
        if self.training:
            self.eval()

    def advance(self, dt: float) -> Self:
        """Let time pass without an observation.

        :param dt: How much.
        :return: This model.
        :raises ValueError: If ``dt`` is negative or not finite.
        """
        return self.observe(self.basis[:0], self.basis[:0, 0], dt=dt) if len(self.basis) else self

    def reset(self) -> Self:
        """Drop all observations, after which the hyperparameters may change again.

        :return: This model.
        """
        with lock_of(self):
            self._stream = None
            if self._chooses_basis:
                self.basis = self.basis[:0]
        return self

    def _known_inputs(self) -> Inputs | None:
        return (self.basis,) if self.basis.shape[-1] else None

    def _fingerprint_inputs(self) -> Inputs | None:
        return (self.basis,) if len(self.basis) else None

    def _has_data(self) -> bool:
        return self._stream is not None

    def _prior(self, inputs: Inputs, options: dict[str, Any]) -> Prior:
        # As the posterior has none, the prior has no gradient in the hyperparameters.
        with outside_transforms():
            fixed = self._twin().requires_grad_(False)
        return ReadyMade._prior(fixed, inputs, options)

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, BasisPosterior]:
        posterior = _posterior(self._current())
        return self._fixed_prior(test[0], posterior.covariance), posterior

    def _saved_state(self) -> dict[str, Any]:
        stream = None if self._stream is None else _plain(self._current())
        return {"forgetting": self.forgetting, "stream": stream, "chooses_basis": self._chooses_basis}

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        self.basis = state["state_dict"]["basis"].to(device, copy=True)
        checkpoints.load_hyperparameters(self, state)
        self.forgetting, self._chooses_basis = state["forgetting"], state.get("chooses_basis", False)
        self._restore(state["stream"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("covar_module", "mean_module", "likelihood") and self.__dict__.get("_stream"):
            raise RuntimeError(f"A RecursiveGP keeps no data to apply another {name} to. Call reset() first.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        stream = self._stream and self._stream._asdict()
        if stream:
            stream["hyperparameters"] = stream.pop("stamp").tensors
        return {**super().__getstate__(), "_stream": stream}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if stream := state["_stream"]:
            fields = {name: value for name, value in stream.items() if name != "hyperparameters"}
            stream = _Stream(**fields, stamp=Stamp(stream["hyperparameters"], copy=False))
        super().__setstate__({**state, "_stream": stream})

    def _twin(self) -> Self:
        return independent_copy(self, (self._stream,))

    def _check_new_noise(self, noise: Tensor | None) -> None:
        """Any observation may bring its variance; ``_stream_in`` checks it."""

    def _training_posterior(self, options: dict[str, Any]) -> Any:
        return _posterior(self._current())

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Self:
        with lock_of(self):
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
            self._stream = _Stream(
                kernel, observed=saved["count"], stamp=Stamp(self._hyperparameters()), **tensors
            )

    @torch.no_grad()
    def _current(self) -> _Stream:
        """The stream so far, or the prior if there is none."""
        values = self._hyperparameters()
        if self._stream is not None:
            if not self._stream.stamp.holds(values):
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
        zeros = points.new_zeros(size)
        return _Stream(
            kernel, basis_points, projection, zeros, identity, points.new_zeros(()), 0, Stamp(values)
        )


def _allowed_rest(basis: WhitenedBasis, points: Tensor, noise: Tensor) -> Tensor:
    """The variance that a basis may miss at each point."""
    signal = basis.covariance.variance(points)
    return (_MISSED_NOISE * noise.double()).clamp(*(share * signal for share in _MISSED_SIGNAL))


def _posterior(stream: _Stream) -> BasisPosterior:
    covariance, points, _ = bound_at(stream.kernel, stream.basis_points, torch.float64)
    basis = WhitenedBasis(covariance, covariance.prepare(points), stream.projection)
    return BasisPosterior(
        basis, RootGaussian(stream.weights_mean, stream.weights_root), stream.log_likelihood
    )


def _plain(stream: _Stream) -> dict[str, Any]:
    kernel = {name: checkpoints.stored(value) for name, value in stream.kernel.state_dict().items()}
    return {
        "kernel": kernel,
        "count": stream.observed,
        **{name: checkpoints.stored(getattr(stream, name)) for name in _TENSORS},
    }


def _duration(value: float, name: str) -> float:
    # `float` would take NumPy's durations for their count of nanoseconds.
    if not 0 <= float(value if isinstance(value, float) else as_floats(value, name)) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least zero, not {value!r}.")
    return float(value)
