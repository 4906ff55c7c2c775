"""The trackers: one filter, in two and in three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from torch import Tensor

from ..compute.host import handed_to
from ..compute.stamp import Stamp
from ..inference.module_copies import independent_copy
from ..inputs import require_choice
from .base import Filter
from .estimate import Estimate, Snapshot
from .files import saving
from .filter import learning, motion, shapes, starting, stepping
from .filter.geometry import BodyAxes, Planar, Spatial
from .filter.model import Progress
from .filter.numbers import Time, as_count, as_number, as_share
from .filter.options import Hyperparameters, as_given
from .filter.scans import PerObject, Sensing
from .filter.sensors import Sensor
from .filter.state import Moment, Settings, State
from .filter.stepping import Setup
from .parts import body_and_motion
from .road import classes
from .timeline import Arrival, Known, Timeline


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
    :param covariance: Of the four above, in their order: ``(6, 6)`` in 2-D, and ``(12, 12)`` in 3-D.
    :param size: A typical radius, as a scalar; by default the template's, or that of the first scan.
    :param template: The prior mean: a radius, ``box``, ``polygon`` or a function of unit vectors.
    :param symmetry: ``"mirror"`` (left and right of the x axis), ``"point"`` or ``"both"``.
    :param interior: The share of points from inside the body: 0 for its boundary, 1 if they fill it evenly.
    :param motion: ``"free"`` for constant velocity, or ``"nose"`` for motion along the body's x axis.
    :param acceleration: The standard deviation of the velocity's change in one unit of time. By default
        it adapts to each object.
    :param angular_acceleration: The standard deviation of the angular velocity's change, likewise.
    :param interval: The typical time between scans, which sets where those defaults start; by default the
        first ``dt``.
    :param forgetting: The shape's correlation over a time ``dt`` is ``exp(-forgetting * dt)``.
    :param gate: The standard deviations from the outline beyond which a point hardly counts, or ``None``.
    :param basis: The number of basis directions.
    :param iterations: The linearisations in each update. Of two, the first holds a well-known shape fixed.
    :param history: Keep every state, for ``smooth``.
    :param lateness: By how much a scan with ``time=`` may be earlier than the latest; by default ten of the
        intervals between one sensor's scans.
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
        lateness: float | None = None,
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
            lateness=None if lateness is None else as_number(lateness, "lateness", zero=True),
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
            independent_copy(kernel).cpu().double(),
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
        self._timeline = Timeline(history=() if history else None)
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
        lateness: float | None = None,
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
        :param lateness: By how many seconds a scan may be late; by default ten intervals.
        :return: The tracker.
        :raises ValueError: If a size is not above zero, or a shape is wrong.
        """
        dim = cls._axes.dim
        kernel = shapes.default_kernel(dim, classes.SHAPE_DEVIATION)
        tracker = cls(
            noise,
            kernel,
            objects=objects,
            history=history,
            lateness=lateness,
            basis=classes.BASIS[dim],
            **classes.OPTIONS,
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
        self._clear()
        self._row, self._shared = 0 if self._setup.objects is None else None, None
        #: The given start, which does not yet fix the device or the hyperparameters.
        self._preview: tuple[Stamp, Progress] | None = None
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
        return handed_to(self._device() or total.device, total if self._row is None else total[0])

    @property
    def weights(self) -> Tensor:
        """``(M,)``, how much each point of the last scan counted, from 0 (clutter or padding) to 1."""
        weights = self._timeline.last_given.progress.weights
        return self._result(lambda _, state: state.size[:, :0] if weights is None else weights)

    def step(
        self,
        points: PerObject,
        dt: float | None = None,
        *,
        time: Time | None = None,
        sensor: Sensor | ArrayLike | None = None,
        noise: PerObject | None = None,
        doppler: PerObject | None = None,
        sensor_velocity: ArrayLike | None = None,
        doppler_noise: PerObject | None = None,
    ) -> Self:
        """Let ``dt`` pass since the last scan or the given state, and then take a scan.

        For a batch, what belongs to the points is one number or a sequence with an entry for each object.

        :param points: ``(M, dim)`` with ``M >= 0``, or a data frame with the columns x, y and z; for a batch,
            a sequence with such points for each object.
        :param dt: The time that passes first; by default 1.
        :param time: The scan's own time, in place of ``dt``: a number, or a date, which counts in seconds. A
            late scan is put in its place, and the later ones are taken again.
        :param sensor: A ``Sensor``, or its position ``(dim,)``. It sees only the side that faces it.
        :param noise: For this scan: a variance, or a covariance matrix ``(dim, dim)``, or either for each
            point.
        :param doppler: ``(M,)``, each point's range rate, positive away from ``sensor``; NaN where unknown.
        :param sensor_velocity: ``(dim,)``, the sensor's velocity, if it moves and ``doppler`` is relative to
            it.
        :param doppler_noise: The variance of a range rate, or one for each; by default 0.01.
        :return: The tracker.
        :raises ValueError: If a value is not finite or has the wrong shape, or the scan is too late. The
            track is unchanged then.
        """
        sensing = Sensing(sensor, noise, doppler, sensor_velocity, doppler_noise)
        return self._take(dt, time, points, sensing)

    def predict(self, dt: float) -> Self:
        """Let time pass without a scan.

        :param dt: How much.
        :return: The tracker.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        :raises ValueError: If ``dt`` is negative or not finite.
        """
        return self._take(as_number(dt, "dt", zero=True), None, [], None)

    def update(
        self,
        points: PerObject,
        labels: ArrayLike | None = None,
        *,
        sensor: Sensor | ArrayLike | None = None,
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
        return self._take(
            0.0, None, points, Sensing(sensor, noise, doppler, sensor_velocity, doppler_noise), labels
        )

    def smooth(self) -> list[Estimate]:
        """The estimates given all scans so far.

        :return: One for each call of ``step`` or ``update``, in order of time. Those before the first points
            hold NaN.
        :raises RuntimeError: If the tracker was built without ``history=True``, or has had no points.
        """
        line = self._timeline
        if line.history is None:
            raise RuntimeError("Smoothing needs the earlier states. Build the tracker with history=True.")
        now, history = self._snapshot_of(line.present.progress), [past.moment for past in line.history]
        moments = [*history, Moment(now.state, 0.0, now.time, line.present.progress.scanned, now.last_seen)]
        return [
            Estimate(now._replace(state=state, time=moment.time, last_seen=moment.last_seen), self._row)
            for state, moment in zip(motion.smooth(now.model, history, now.state), moments, strict=True)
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

    def _restore(self, hyperparameters: Hyperparameters, saved: saving.Saved, device: torch.device) -> None:
        self._setup = saving.restored_setup(self._axes, hyperparameters, saved)
        self._row, self._shared, self._preview = 0 if self._setup.objects is None else None, None, None
        self._load_timeline(saved, device)

    def _now(self) -> Snapshot:
        return self._snapshot_of(self._progress)

    def _snapshot_of(self, progress: Progress) -> Snapshot:
        if not self.started:
            raise RuntimeError(
                "The tracker has not started. Give it a scan with points, or a position and a size."
            )
        if progress.state is None:
            if self._preview is None or not self._preview[0].holds(self.parameters(), progress.time):
                with torch.no_grad():
                    self._preview = (
                        Stamp(self.parameters(), progress.time),
                        stepping.begun(self._setup, progress, None),
                    )
            progress = self._preview[1]
        assert progress.model is not None and progress.state is not None
        dtype = progress.dtype or torch.float64
        return Snapshot(
            progress.model,
            progress.state,
            dtype,
            progress.time,
            None,
            progress.columns,
            progress.last_seen,
            progress.device,
        )

    def _advanced(self, known: Known, dt: float, arrival: Arrival) -> tuple[Known, State | None]:
        after = stepping.advanced(self._setup, known.progress, dt, arrival.time, arrival.scan)
        if self._timeline.history is None:
            return Known(after), None
        return Known(after), starting.with_interval(known.progress, self._setup.given, dt).state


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
