"""The trackers: one filter, in two and in three dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..compute.sizes import require_memory
from ..inference.module_copies import independent_copy
from . import learning, motion, saving, shapes, starting, stepping
from .estimate import Estimate
from .geometry import Geometry, Planar, Spatial
from .options import Hyperparameters, as_choice, as_count, as_given, as_number, as_share
from .scans import Scan, as_parts, as_points, as_scan, by_label, result_type
from .state import Model, Progress, Settings, State


class Tracker(Estimate):
    """An extended Kalman filter for the pose, motion and star-convex shape of one object or of a batch.

    The radius in the body's direction ``u`` is ``template(u) + size * f(u)``, where ``f`` is a GP.

    :param noise: The variance of each coordinate of a point.
    :param kernel: The covariance of ``f``, on ``Circle`` or ``Sphere``. It is copied.
    :param objects: The number of objects in a batch; by default there is one, and no batch dimension.
    :param position: With ``orientation``, ``velocity``, ``angular_velocity`` and their ``covariance``, the
        present state, as far as it is known.
    :param size: A typical radius; by default the template's, or that of the first scan.
    :param template: The prior mean: a radius, ``box``, ``polygon`` or a function of unit vectors.
    :param symmetry: ``"mirror"`` (left and right of the x axis), ``"point"`` or ``"both"``.
    :param interior: The share of points from inside the body: 0 for its boundary, 1 if they fill it evenly.
    :param motion: ``"free"`` for constant velocity, or ``"nose"`` for motion along the body's x axis.
    :param acceleration: The standard deviation of the velocity's change in one unit of time. By default
        the velocity changes from one scan to the next by a tenth of a size per interval.
    :param angular_acceleration: The same for the angular velocity; by default 0.03 radians per interval.
    :param interval: The typical time between scans, which sets those defaults; by default the first ``dt``.
    :param forgetting: The shape's correlation over a time ``dt`` is ``exp(-forgetting * dt)``.
    :param gate: The standard deviations from the outline beyond which a point hardly counts, or ``None``.
    :param basis: The number of basis directions.
    :param iterations: The linearisations in each update. Of two, the first holds a well-known shape fixed.
    :param history: Keep every state, for ``smooth``.
    """

    _geometry: ClassVar[Geometry]
    _default_basis: ClassVar[int]

    def __init__(
        self,
        noise: float,
        kernel: Kernel | None = None,
        *,
        objects: int | None = None,
        position: Any = None,
        orientation: Any = None,
        velocity: Any = None,
        angular_velocity: Any = None,
        covariance: Any = None,
        size: Any = None,
        template: Any = None,
        symmetry: str | None = None,
        interior: float = 0.0,
        motion: str = "free",
        acceleration: float | None = None,
        angular_acceleration: float | None = None,
        interval: float | None = None,
        forgetting: float = 0.0,
        gate: float | None = 4.0,
        basis: int | None = None,
        iterations: int = 2,
        history: bool = False,
    ) -> None:
        geometry, dim = self._geometry, self._geometry.dim
        self._batched, self._objects = (
            objects is not None,
            as_count(1 if objects is None else objects, "objects"),
        )
        self._settings = Settings(
            as_choice(motion, "motion", ["free", "nose"]),
            as_choice(symmetry, "symmetry", list(shapes.SYMMETRIES)),
            as_count(self._default_basis if basis is None else basis, "basis"),
            as_share(interior, "interior"),
            as_number(forgetting, "forgetting", zero=True),
            math.inf if gate in (None, math.inf) else as_number(gate, "gate"),
            as_count(iterations, "iterations"),
            callable(template) or symmetry in ("mirror", "both"),
            acceleration is None,
            angular_acceleration is None,
            None if interval is None else as_number(interval, "interval"),
        )

        if kernel is None:
            kernel = shapes.default_kernel(dim, 0.1 if callable(template) else 0.35)
        shapes.circle_period(kernel, dim)
        scales = {
            "noise": noise,
            "acceleration": 0.1 if acceleration is None else acceleration,
            "angular_acceleration": 0.03 if angular_acceleration is None else angular_acceleration,
        }
        self.hyperparameters = Hyperparameters(
            independent_copy(kernel).double().cpu(),
            [as_number(value, name) for name, value in scales.items()],
        )
        like = self.hyperparameters.log_noise.detach()
        radii = shapes.template_radii(geometry, 1.0 if template is None else template, symmetry, like)
        self._template = radii / radii.mean()
        size = radii.mean() if size is None and template is not None else size
        self._given = as_given(
            geometry, self._objects, position, orientation, velocity, angular_velocity, size, covariance
        )
        self._history: list[tuple[State, float]] | None = [] if history else None
        self.reset()

    def reset(self) -> Self:
        """Drop all scans, after which the hyperparameters may change again."""
        self._progress = Progress()
        #: The given start, which does not yet fix the device or the hyperparameters.
        self._preview: Progress | None = None
        self._history = None if self._history is None else []
        self._frozen: list[tuple[Tensor, Tensor]] = []
        return self

    def parameters(self) -> Iterator[nn.Parameter]:
        """What ``score`` is differentiable in."""
        return self.hyperparameters.parameters()

    @property
    def kernel(self) -> Kernel:
        """The tracker's own copy of the kernel."""
        return self.hyperparameters.kernel

    @property
    def noise(self) -> float:
        """The variance of each coordinate of a point."""
        return self.hyperparameters.log_noise.exp().item()

    @property
    def started(self) -> bool:
        """Whether there is an estimate to read."""
        return self._progress.state is not None or not (
            self._given.position is None or self._given.size is None
        )

    @property
    def estimate(self) -> Estimate:
        """The present estimate, which later scans do not change."""
        return Estimate(*self._current(), self._batched, self._dtype)

    @property
    def log_likelihood(self) -> Tensor:
        """The log-density of each object's ranges so far, each scan given those before it."""
        total = self._progress.log_likelihood
        total = self._template.new_zeros(self._objects) if total is None else total.clone()
        return total if self._batched else total[0]

    @property
    def weights(self) -> Tensor:
        """How much each point of the last scan counted, from 0 (clutter or padding) to 1."""
        weights = self._progress.weights
        return self._result(self._current()[1].size[:, :0] if weights is None else weights)

    def step(self, points: Any, dt: float = 1.0, *, sensor: Any = None) -> Self:
        """Let ``dt`` pass since the last scan or the given state, and then take a scan.

        :param points: ``(M, dim)`` with ``M >= 0``; for a batch, a sequence with such points for each object.
        :param sensor: The sensor's position, if it sees only the side that faces it.
        """
        return self._advance(as_number(dt, "dt", zero=True), self._parts(points), sensor)

    def predict(self, dt: float) -> Self:
        """Let ``dt`` pass."""
        return self._advance(as_number(dt, "dt", zero=True), None, None)

    def update(self, points: Any, labels: Any = None, *, sensor: Any = None) -> Self:
        """Take a scan at the present time.

        :param labels: The object of each point, as from ``assign``, if ``points`` holds those of all objects.
        """
        if labels is None:
            return self._advance(None, self._parts(points), sensor)
        points = as_points(points, self._geometry.dim, "points", self._device())
        return self._advance(None, by_label(points, labels, self._objects), sensor)

    def smooth(self) -> list[Estimate]:
        """The estimate after each step since the start, given all scans so far."""
        if self._history is None:
            raise RuntimeError("Smoothing needs the earlier states. Build the tracker with history=True.")
        model, last = self._current()
        return [
            Estimate(model, state, self._batched, self._dtype)
            for state in motion.smooth(model, self._history, last)
        ]

    def score(self, scans: Sequence[Any], dt: Any = 1.0, *, sensors: Any = None) -> Tensor:
        """The log-likelihood of recorded scans from a fresh start, differentiable in ``parameters()``.

        :param dt: The time before each scan, or one for all.
        :param sensors: The sensor's position at each scan.
        """
        return learning.score(self, scans, dt, sensors)

    def fit(self, scans: Sequence[Any], dt: Any = 1.0, *, sensors: Any = None, steps: int = 30) -> Self:
        """Raise ``score`` over the parameters that require gradients, and ``reset``."""
        self.hyperparameters.load_state_dict(learning.best_values(self, scans, dt, sensors, steps))
        return self.reset()

    def checkpoint(self) -> dict[str, Any]:
        """The hyperparameters and the track, for ``torch.save`` and ``torch.load(weights_only=True)``."""
        self._require_unchanged()
        return saving.save(self)

    def load_checkpoint(self, state: dict[str, Any]) -> Self:
        """Take over a ``checkpoint``, with its options. If the kernel differs, raise and change nothing."""
        saving.load(self, state)
        return self

    def to(self, device: torch.device | str) -> Self:
        """Move a running track. A tracker starts on the device of its first scan."""
        saving.restore(self, self.checkpoint(), torch.device(device))
        return self

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _history=None if self._history is None else list(self._history))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "checkpoint": self.checkpoint(),
            "device": str(self._device() or "cpu"),
            "learned": [parameter.requires_grad for parameter in self.parameters()],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.hyperparameters = Hyperparameters(state["kernel"], (1.0, 1.0, 1.0))
        for parameter, learned in zip(self.parameters(), state["learned"], strict=True):
            parameter.requires_grad_(learned)
        saving.restore(
            self, state["checkpoint"], torch.device(state["device"] if torch.cuda.is_available() else "cpu")
        )

    @property
    def _dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._progress.dtype or torch.float64

    def _device(self) -> torch.device | None:
        return None if self._progress.model is None else self._progress.model.table.device

    def _current(self) -> tuple[Model, State]:
        model, state = self._progress[:2]
        if model is not None and state is not None:
            return model, state
        if not self.started:
            raise RuntimeError(
                "The tracker has not started. Give it a scan with points, or a position and a size."
            )
        if self._preview is None or not self._unchanged():
            with torch.no_grad():
                self._preview = self._begun(None)
            self._freeze()
        model, state = self._preview[:2]
        assert model is not None and state is not None
        return model, state

    def _parts(self, points: Any) -> list[Tensor]:
        objects = self._objects if self._batched else None
        return as_parts(points, self._geometry.dim, objects, self._device())

    def _built(self, device: torch.device, projection: Tensor | None = None) -> Model:
        geometry, settings, template = self._geometry, self._settings, self._template
        require_memory(
            4.0 * settings.basis * (settings.basis + len(template)), template, "The basis", "Lower basis."
        )
        table, projection = shapes.shape_table(
            geometry, self.kernel, settings.symmetry, settings.basis, self._template, projection
        )
        return Model(
            geometry,
            settings,
            table.to(device),
            projection,
            self.hyperparameters.scales().to(device),
            settings.interval,
        )

    def _unchanged(self) -> bool:
        return all(torch.equal(*pair) for pair in self._frozen)

    def _require_unchanged(self) -> None:
        if self._progress.state is not None and not self._unchanged():
            raise RuntimeError(
                "A hyperparameter has changed, and a tracker keeps no scans to apply that to. Set it back, "
                "or call reset() and give the scans again."
            )

    def _freeze(self) -> None:
        self._frozen = [(parameter, parameter.detach().clone()) for parameter in self.parameters()]

    def _advance(self, dt: float | None, parts: list[Tensor] | None, sensor: Any) -> Self:
        self._require_unchanged()
        before = self._progress
        # A kernel may cache tensors while the table is built, and those must stay usable by autograd.
        with torch.no_grad() if before.state is None else torch.inference_mode():
            self._progress = self._next(dt or 0.0, parts, sensor)
        if before.state is None:
            self._preview = None
            self._freeze()
        elif self._history is not None and dt is not None:
            filtered = starting.with_interval(before, self._given, dt).state
            assert filtered is not None
            self._history.append((filtered, dt))
        return self

    def _next(self, dt: float, parts: list[Tensor] | None, sensor: Any) -> Progress:
        progress, scan = self._progress, None if parts is None else as_scan(parts, sensor, self.noise)
        empty = scan is None or not scan.points.shape[1]
        if progress.state is None:
            if empty and not self.started:
                return progress._replace(elapsed=progress.elapsed + dt)
            dt = 0.0 if self._given.position is None else progress.elapsed + dt
            progress = self._begun(None if empty else scan)
        if parts is not None and not empty and progress.dtype is None:
            progress = progress._replace(dtype=result_type(parts, self.noise))
        progress = stepping.predicted(progress, self._given, dt)
        if scan is None:
            return progress
        return progress._replace(weights=None) if empty else stepping.updated(progress, self._given, scan)

    def _begun(self, scan: Scan | None) -> Progress:
        if scan is None:
            assert self._given.position is not None
            scan = Scan(self._given.position[:, None], torch.zeros_like(self._given.position[:, :1]))
        model = self._built(scan.points.device)
        state, waiting = starting.begin(model, self._given, scan)
        return Progress(model, state, None, waiting, scan.points.new_zeros(self._objects))


class ContourTracker(Tracker):
    """Tracks star-convex outlines, with a GP on the circle. See ``Tracker`` for the arguments."""

    _geometry, _default_basis = Planar(), 48


class SurfaceTracker(Tracker):
    """Tracks star-convex bodies in space, with a GP on the sphere. See ``Tracker`` for the arguments."""

    _geometry, _default_basis = Spatial(), 200
