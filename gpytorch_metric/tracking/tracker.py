"""The trackers: one filter, in two and in three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from torch import Tensor

from ..inference.module_copies import independent_copy
from ..inputs import require_choice
from .base import Filter
from .estimate import Estimate, Snapshot
from .files import saving
from .filter import learning, motion, shapes, starting, stepping
from .filter.geometry import BodyAxes, Planar, Spatial
from .filter.model import Progress
from .filter.options import Hyperparameters, as_count, as_given, as_number, as_share
from .filter.scans import PerObject, Sensing
from .filter.state import Moment, Settings
from .filter.stepping import Setup
from .parts import body_and_motion
from .road import classes


class Tracker(Filter, Estimate):
    r"""An extended Kalman filter for the pose, motion and star-convex shape of one object or of a batch.

    A point on the boundary, in the body's direction :math:`u`, is

    .. math:: z = c + R u \, (\operatorname{template}(u) + \operatorname{size} \cdot f(u)) + \text{noise},

    with the position :math:`c`, the rotation :math:`R` and a GP :math:`f`, as in `Wahlström and Özkan (2015)
    <https://doi.org/10.1109/TSP.2015.2424194>`__.

    :param noise: The variance of each coordinate of a point.
    :param kernel: The covariance of ``f``, on ``Circle`` or ``Sphere``. It is copied.
    :param objects: The number of objects in a batch; by default there is one, and no batch dimension.
    :param position: ``(dim,)``, the present position, if it is known. This and the next five may also be
        given for each object.
    :param orientation: In 2-D a scalar angle in radians, in 3-D a rotation matrix ``(3, 3)``.
    :param velocity: ``(dim,)``, in world axes.
    :param angular_velocity: In 2-D a scalar, in 3-D a vector ``(3,)`` in body axes.
    :param covariance: That of the four above, in their order: ``(6, 6)`` in 2-D, and ``(12, 12)`` in 3-D.
    :param size: A typical radius, as a scalar; by default the template's, or that of the first scan.
    :param template: The prior mean: a radius, ``box``, ``polygon`` or a function of unit vectors.
    :param symmetry: ``"mirror"`` (left and right of the x axis), ``"point"`` or ``"both"``.
    :param interior: The share of points from inside the body: 0 for its boundary, 1 if they fill it evenly.
    :param motion: ``"free"`` for constant velocity, or ``"nose"`` for motion along the body's x axis.
    :param acceleration: The standard deviation of the velocity's change in one unit of time. By default
        it adapts to each object.
    :param angular_acceleration: The same for the angular velocity.
    :param interval: The typical time between scans, which sets where those defaults start; by default the
        first ``dt``.
    :param forgetting: The shape's correlation over a time ``dt`` is ``exp(-forgetting * dt)``.
    :param gate: The standard deviations from the outline beyond which a point hardly counts, or ``None``.
    :param basis: The number of basis directions.
    :param iterations: The linearisations in each update. Of two, the first holds a well-known shape fixed.
    :param history: Keep every state, for ``smooth``.
    :raises ValueError: If an option is out of range or has the wrong shape.
    """

    _axes: ClassVar[BodyAxes]
    _default_basis: ClassVar[int]

    def __init__(
        self,
        noise: float,
        kernel: Kernel | None = None,
        *,
        objects: int | None = None,
        position: ArrayLike | None = None,
        orientation: ArrayLike | None = None,
        velocity: ArrayLike | None = None,
        angular_velocity: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        size: ArrayLike | None = None,
        template: shapes.Template | None = None,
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
        axes, objects = self._axes, None if objects is None else as_count(objects, "objects")
        require_choice(motion, "motion", ("free", "nose"))
        require_choice(symmetry, "symmetry", list(shapes.SYMMETRIES))
        settings = Settings(
            motion,
            symmetry,
            as_count(self._default_basis if basis is None else basis, "basis"),
            as_share(interior, "interior"),
            as_number(forgetting, "forgetting", zero=True),
            math.inf if gate is None or gate == math.inf else as_number(gate, "gate"),
            as_count(iterations, "iterations"),
            callable(template) or symmetry in ("mirror", "both"),
            acceleration is None,
            angular_acceleration is None,
            None if interval is None else as_number(interval, "interval"),
            adaptive=acceleration is None or angular_acceleration is None,
        )

        if kernel is None:
            kernel = shapes.default_kernel(axes.dim, 0.1 if callable(template) else 0.35)
        shapes.circle_period(kernel, axes.dim)
        scales = {
            "noise": noise,
            "acceleration": 0.1 if acceleration is None else acceleration,
            "angular_acceleration": 0.03 if angular_acceleration is None else angular_acceleration,
        }
        hyperparameters = Hyperparameters(
            independent_copy(kernel).double().cpu(),
            [as_number(value, name) for name, value in scales.items()],
        )
        like = hyperparameters.log_noise.detach()
        radii = shapes.template_radii(axes, 1.0 if template is None else template, symmetry, like)
        size = radii.mean() if size is None and template is not None else size
        given = as_given(
            axes, objects or 1, position, orientation, velocity, angular_velocity, size, covariance
        )
        self._setup = Setup(
            axes, settings, *body_and_motion(settings), hyperparameters, radii / radii.mean(), given, objects
        )
        self._history: list[Moment] | None = [] if history else None
        self.reset()

    @classmethod
    def on_road(
        cls,
        noise: float,
        size: ArrayLike | None = None,
        heading: ArrayLike | None = None,
        *,
        objects: int | None = None,
        history: bool = False,
    ) -> Self:
        """A tracker for vehicles, cyclists and pedestrians, in metres and seconds.

        The axes are fixed to the ground, with z up. The body is a rounded box whose length and width are
        estimated, plus the GP. It stays upright, moves about along its heading, and stays put when it stands.
        Give each step the ``sensor``. From above, the tracker takes points ``(M, 2)`` or ``(M, 3)``; their
        heights help to tell the class.

        >>> car = gm.tracking.ContourTracker.on_road(0.05**2, size=(4.2, 1.8), heading=0.0)
        >>> rear = [[10.0, y / 10] for y in range(-9, 10)]
        >>> round(car.update(rear, sensor=[0, 0]).centroid[0].item())
        12

        :param noise: The variance of each coordinate of a point. Less than ``0.08**2`` counts as that.
        :param size: The ``(length, width)`` or ``(length, width, height)`` of the object's class, or a row
            for each object. By default the class is told from the points, from a pedestrian to a bus.
        :param heading: The first heading in radians, anticlockwise from the x axis, or one for each object.
            By default it is told from the points and the motion.
        :param objects: The number of objects in a batch.
        :param history: Keep every state, for ``smooth``.
        :return: The tracker.
        :raises ValueError: If a size is not above zero, or a shape is wrong.
        """
        dim = cls._axes.dim
        kernel = shapes.default_kernel(dim, classes.SHAPE_DEVIATION)
        tracker = cls(
            noise, kernel, objects=objects, history=history, basis=classes.BASIS[dim], **classes.OPTIONS
        )
        setup = tracker._setup
        settings = setup.settings._replace(
            relative_acceleration=True, adaptive=True, on_road=True, interval=1.0
        )
        body, movement = body_and_motion(settings)
        given = classes.as_given(size, heading, setup.objects or 1)
        tracker._setup = setup._replace(settings=settings, body=body, motion=movement, given=given)
        return tracker

    def reset(self) -> Self:
        """Drop all scans, after which the hyperparameters may change again.

        :return: The tracker.
        """
        self._progress, self._frozen = Progress(), []
        self._row, self._shared = 0 if self._setup.objects is None else None, None
        #: The given start, which does not yet fix the device or the hyperparameters.
        self._preview: Progress | None = None
        self._history = None if self._history is None else []
        return self

    @property
    def started(self) -> bool:
        """Whether there is an estimate to read."""
        return self._progress.state is not None or self._setup.has_start

    @property
    def estimate(self) -> Estimate:
        """The present estimate, which later scans do not change."""
        return Estimate(self._now(), self._row)

    @property
    def log_likelihood(self) -> Tensor:
        """A scalar for each object: the log-density of its ranges and range rates so far."""
        total = self._progress.log_likelihood
        total = self._setup.template.new_zeros(self._setup.objects or 1) if total is None else total.clone()
        return total if self._row is None else total[0]

    @property
    def weights(self) -> Tensor:
        """``(M,)``, how much each point of the last scan counted, from 0 (clutter or padding) to 1."""
        weights = self._progress.weights
        return self._result(lambda _, state: state.size[:, :0] if weights is None else weights)

    def step(
        self,
        points: PerObject,
        dt: float = 1.0,
        *,
        sensor: ArrayLike | None = None,
        noise: PerObject | None = None,
        doppler: PerObject | None = None,
        sensor_velocity: ArrayLike | None = None,
        doppler_noise: PerObject | None = None,
    ) -> Self:
        """Let ``dt`` pass since the last scan or the given state, and then take a scan.

        For a batch, what belongs to the points is one number or a sequence with an entry for each object.

        :param points: ``(M, dim)`` with ``M >= 0``, or a data frame with the columns x, y and z; for a batch,
            a sequence with such points for each object.
        :param dt: The time that passes first.
        :param sensor: ``(dim,)``, the sensor's position. It sees only the side of the body that faces it.
        :param noise: For this scan: a variance, or a covariance matrix ``(dim, dim)``, or either for each
            point.
        :param doppler: ``(M,)``, each point's range rate, positive away from ``sensor``; NaN where unknown.
        :param sensor_velocity: ``(dim,)``, the sensor's velocity, if it moves and ``doppler`` is relative to
            it.
        :param doppler_noise: The variance of a range rate, or one for each; by default 0.01.
        :return: The tracker.
        :raises ValueError: If a value is not finite or has the wrong shape. The track is unchanged then.
        """
        sensing = Sensing(sensor, noise, doppler, sensor_velocity, doppler_noise)
        return self._advance(as_number(dt, "dt", zero=True), points, sensing)

    def predict(self, dt: float) -> Self:
        """Let time pass without a scan.

        :param dt: How much.
        :return: The tracker.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        :raises ValueError: If ``dt`` is negative or not finite.
        """
        return self._advance(as_number(dt, "dt", zero=True), [], None)

    def update(
        self,
        points: PerObject,
        labels: ArrayLike | None = None,
        *,
        sensor: ArrayLike | None = None,
        noise: PerObject | None = None,
        doppler: PerObject | None = None,
        sensor_velocity: ArrayLike | None = None,
        doppler_noise: PerObject | None = None,
    ) -> Self:
        """Take a scan at the present time.

        :param points: As in ``step``, or with ``labels`` the points ``(M, dim)`` of all objects.
        :param labels: ``(M,)``, the object of each point or -1, as from ``assign``.
        :param sensor: As in ``step``.
        :param noise: As in ``step``.
        :param doppler: As in ``step``.
        :param sensor_velocity: As in ``step``.
        :param doppler_noise: As in ``step``.
        :return: The tracker.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        :raises ValueError: As ``step`` does, or for a label that is not an object's.
        """
        return self._advance(
            0.0, points, Sensing(sensor, noise, doppler, sensor_velocity, doppler_noise), labels
        )

    def smooth(self) -> list[Estimate]:
        """The estimates given all scans so far.

        :return: One for each call of ``step`` or ``update``. Those before the first points hold NaN.
        :raises RuntimeError: If the tracker was built without ``history=True``, or has had no points.
        """
        if self._history is None:
            raise RuntimeError("Smoothing needs the earlier states. Build the tracker with history=True.")
        now = self._now()
        moments = [*self._history, Moment(now.state, 0.0, now.time, self._progress.scanned)]
        return [
            Estimate(now._replace(state=state, time=moment.time), self._row)
            for state, moment in zip(motion.smooth(now.model, self._history, now.state), moments, strict=True)
            if moment.scanned
        ]

    def score(
        self, scans: Sequence[PerObject], dt: ArrayLike = 1.0, *, sensors: ArrayLike | None = None
    ) -> Tensor:
        """Run the filter on recorded scans from a fresh start. The track is unchanged.

        :param scans: The points ``(M, dim)`` of each scan.
        :param dt: The time before each scan, ``(T,)``, or one for all.
        :param sensors: The sensor's position at each scan, ``(T, dim)``.
        :return: The log-likelihood, a scalar that is differentiable in ``parameters()``.
        """
        return learning.score(self._setup, scans, dt, sensors)

    def fit(
        self,
        scans: Sequence[PerObject],
        dt: ArrayLike = 1.0,
        *,
        sensors: ArrayLike | None = None,
        steps: int = 30,
    ) -> Self:
        """Raise ``score`` over the parameters that require gradients, and ``reset``.

        :param scans: As in ``score``.
        :param dt: As in ``score``.
        :param sensors: As in ``score``.
        :param steps: The number of runs through the scans.
        :return: The tracker.
        """
        self.hyperparameters.load_state_dict(learning.best_values(self._setup, scans, dt, sensors, steps))
        return self.reset()

    @property
    def _kind(self) -> str:
        return f"tracker in {self._axes.dim}-D"

    def _contents(self) -> dict[str, Any]:
        return saving.contents(self._setup, self._progress, self._history)

    def _restore(self, hyperparameters: Hyperparameters, saved: saving.Saved, device: torch.device) -> None:
        self._setup, progress, history = saving.restored(self._axes, hyperparameters, saved, device)
        self._history = None
        self.reset()._freeze()
        self._progress, self._history = progress, history

    def _now(self) -> Snapshot:
        progress = self._progress
        if not self.started:
            raise RuntimeError(
                "The tracker has not started. Give it a scan with points, or a position and a size."
            )
        if progress.state is None:
            if self._preview is None or not self._unchanged():
                with torch.no_grad():
                    self._preview = stepping.begun(self._setup, progress, None)
                self._freeze()
            progress = self._preview
        assert progress.model is not None and progress.state is not None
        dtype = progress.dtype or torch.float64
        return Snapshot(progress.model, progress.state, dtype, progress.time, None, progress.columns)

    def _advance(
        self, dt: float, points: PerObject, sensing: Sensing | None, labels: ArrayLike | None = None
    ) -> Self:
        self._require_unchanged()
        setup, before, scan = self._setup, self._progress, None
        with self._without_gradients():
            if sensing is not None:
                before, scan = stepping.read(setup, before, points, sensing, labels)
            after = stepping.advanced(setup, before, dt, scan)
        if before.state is None:
            self._preview = None
            self._freeze()
        if self._history is not None:
            filtered = starting.with_interval(before, setup.given, dt).state
            self._history.append(Moment(filtered, dt, before.time, before.scanned))
        self._progress = after
        return self


class ContourTracker(Tracker):
    __doc__ = f"""Tracks star-convex outlines, with a GP on the circle.

    >>> tracker = gm.tracking.ContourTracker(noise=0.05**2)
    >>> for time in range(10):
    ...     tracker = tracker.step(gm.Sphere(1).random(30) + torch.tensor([0.5 * time, 0]), dt=1.0)
    >>> round(tracker.velocity[0].item(), 1), tracker.outline(90).shape
    (0.5, torch.Size([90, 2]))

    {Tracker.__doc__}"""

    _axes, _default_basis = Planar(), 48


class SurfaceTracker(Tracker):
    __doc__ = f"""Tracks star-convex bodies in space, with a GP on the sphere.

    >>> tracker = gm.tracking.SurfaceTracker(noise=0.05**2).update(gm.Sphere(2).random(200))
    >>> tracker.contains([[0.5, 0.0, 0.0], [1.5, 0.0, 0.0]])
    tensor([ True, False])

    {Tracker.__doc__}"""

    _axes, _default_basis = Spatial(), 200
