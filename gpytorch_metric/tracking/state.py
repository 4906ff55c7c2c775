"""What the filter holds fixed, and what it knows at one moment. All of it is float64, with a batch."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..linalg.filtering import RootGaussian, information_update, root_of_sum
from .geometry import BodyAxes

#: The standard deviation of a road user's length, width and height, as shares of those of its class.
SIZE_DEVIATIONS = (0.1, 0.07, 0.1)
#: However precise the sensor, its points scatter about a road user's outline by this variance, in square
#: metres: they come from bumpers, bonnets, windows and wheels.
LEAST_ROAD_NOISE = 0.08**2
# The bounds on the factors by which the linear and the angular acceleration adapt.
_LEAST_FACTORS, _LEAST_FACTORS_ON_ROAD, _MOST_FACTOR = (0.25, 1.0), (0.25, 0.25), 4.0
# On a road, the vertical acceleration as a share of the horizontal; and that of roll and pitch.
_CLIMBING, UPRIGHT = 0.2, 1e-6
_ABSENT = torch.empty(0, dtype=torch.float64, device="cpu")


class Settings(NamedTuple):
    """The options that are not learned."""

    motion: str
    symmetry: str | None
    basis: int
    interior: float
    forgetting: float
    gate: float
    iterations: int
    #: Whether the shape's prior tells the body's directions apart, by a template or a mirror.
    has_axes: bool
    #: Whether each acceleration is a default, in sizes and scan intervals.
    relative_acceleration: bool
    relative_angular_acceleration: bool
    #: The typical time between scans, if the user gave it.
    interval: float | None
    #: Whether default accelerations adapt to the object. Trackers saved by release 0.1 keep theirs.
    adaptive: bool = False
    #: Whether the objects are road users, in metres and seconds.
    on_road: bool = False


class State(NamedTuple):
    """A Gaussian over position, angle, velocity, angular velocity and shape weights, for each object."""

    #: ``(B, N)``
    mean: Tensor
    #: ``(B, N, N)``, a square root of the covariance. In the filter, the shape's rows are zero in the
    #: kinematic columns, so that a prediction need not factorise them again.
    root: Tensor
    #: See ``BodyAxes``.
    reference: Tensor
    #: ``(B, 1)``, the unit of the radius.
    size: Tensor
    #: ``(B, dim)``, from the centre to the middle of the last scan.
    anchor: Tensor
    #: ``(B, 1)``, the summed weight of the points since the start.
    seen: Tensor
    #: ``(B,)``, whether the body's x axis is known to be its nose.
    aligned: Tensor
    #: ``(B,)``, how often the object has been started; 0 before its first point.
    starts: Tensor
    #: ``(B, 1)``, the mean weight of a point in the last few scans.
    mean_weight: Tensor
    #: ``(B, 1)``, the summed weight of the points of such a scan.
    hits: Tensor
    #: ``(B, K, K)``, the covariance that a manoeuvre added to the kinematics since the last prediction.
    manoeuvre: Tensor
    #: ``(B, 2)``, the logarithms of the factors by which the two accelerations have adapted.
    agility: Tensor = _ABSENT
    #: ``(B, K / 2)``, a running sum of the standardised corrections to the rates.
    corrections: Tensor = _ABSENT
    #: ``(B, 3)``, the length, width and height of a road user's class. Other objects have no columns.
    class_size: Tensor = _ABSENT
    #: ``(B, A + 1)``, how far a road user's points have extended along each of ``road.ANGLES``, and upwards.
    spans: Tensor = _ABSENT
    #: ``(B, A)``, the log-likelihood that its sides lie at each of those angles.
    alignment: Tensor = _ABSENT

    def of(self, objects: slice | Tensor) -> "State":
        return State(*(field[objects] for field in self))

    @property
    def gaussian(self) -> RootGaussian:
        return RootGaussian(self.mean, self.root)

    @staticmethod
    def at_start(
        prior: RootGaussian,
        kinematic: int,
        reference: Tensor,
        size: Tensor,
        anchor: Tensor,
        aligned: Tensor,
        started: Tensor,
    ) -> "State":
        """That of objects which have had no update, and of which only the mask ``started`` have begun."""
        return State(
            *prior,
            reference,
            size,
            anchor,
            seen=torch.zeros_like(size),
            aligned=aligned,
            starts=started.long(),
            mean_weight=torch.ones_like(size),
            hits=torch.zeros_like(size),
            manoeuvre=size.new_zeros(len(size), kinematic, kinematic),
        ).completed()

    def conditioned(self, design: Tensor, error: Tensor, noise: Tensor) -> tuple["State", Tensor]:
        """After a Kalman update on linear measurements; and their log-density."""
        (mean, root), log_density = information_update(self.gaussian, design, error, noise, triangular=True)
        return self._replace(mean=mean, root=root), log_density

    def widened(self, *added: Tensor) -> "State":
        """After a manoeuvre, which adds each ``added @ added.mT`` to the covariance of the kinematics."""
        size, root = self.manoeuvre.shape[-1], self.root.clone()
        root[:, :size, :size] = root_of_sum(self.root[:, :size, :size], *added)
        return self._replace(root=root, manoeuvre=sum((own @ own.mT for own in added), self.manoeuvre))

    def completed(self) -> "State":
        """With neutral values for the fields that a new state, or one of release 0.1, leaves out."""
        widths = {"agility": 2, "corrections": self.manoeuvre.shape[-1] // 2}
        absent = [name for name in self._field_defaults if getattr(self, name) is _ABSENT]
        zeros = {name: self.size.new_zeros(len(self.size), widths.get(name, 0)) for name in absent}
        return self._replace(**zeros)


def is_person(class_size: Tensor) -> Tensor:
    """``(..., 1)``, whether a class is under 1 m wide: of pedestrians or riders, who have no flat sides."""
    return class_size[..., 1:2] < 1


def chosen(mask: Tensor, where_true: State, where_false: State) -> State:
    """Each object from one of two states."""
    pairs = zip(where_true, where_false, strict=True)
    return State(*(torch.where(mask.view(-1, *[1] * (a.dim() - 1)), a, b) for a, b in pairs))


def stacked(states: Sequence[State]) -> State:
    """Batches one after the other."""
    return State(*map(torch.cat, zip(*states, strict=True)))


def replaced(state: State, objects: Tensor, new: State) -> State:
    """The state with ``new`` in the rows ``objects``."""
    return State(*(old.index_copy(0, objects, rows) for old, rows in zip(state, new, strict=True)))


class Outcome(NamedTuple):
    """What a scan leads to."""

    state: State
    #: ``(B, M)``, how much each point counted.
    weights: Tensor
    #: ``(B,)``
    log_likelihood: Tensor

    def of(self, objects: Tensor) -> "Outcome":
        return Outcome(self.state.of(objects), self.weights[objects], self.log_likelihood[objects])

    def where(self, mask: Tensor, other: "Outcome") -> "Outcome":
        """This for the objects ``mask`` ``(B,)``, and the other for the rest."""
        return Outcome(
            chosen(mask, self.state, other.state),
            self.weights.where(mask[:, None], other.weights),
            self.log_likelihood.where(mask, other.log_likelihood),
        )


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Batches one after the other."""
    states, weights, log_likelihoods = zip(*outcomes, strict=True)
    return Outcome(stacked(states), torch.cat(weights), torch.cat(log_likelihoods))


class Model:
    """The shape table, the noise and the layout of the state.

    :param scales: The noise variance, the acceleration and the angular acceleration.
    :param interval: The typical time between scans, or ``None`` before any time has passed.
    """

    def __init__(
        self,
        axes: BodyAxes,
        settings: Settings,
        table: Tensor,
        projection: Tensor,
        scales: Tensor,
        interval: float | None,
    ) -> None:
        self.axes, self.settings, self.table, self.projection = axes, settings, table, projection
        self.scales, self.interval = scales, interval
        self.noise = scales[0].clamp_min(LEAST_ROAD_NOISE * settings.on_road)
        dim, pose = axes.dim, axes.dim + axes.angles
        self.position, self.angle = slice(0, dim), slice(dim, pose)
        self.velocity, self.spin = slice(pose, pose + dim), slice(pose + dim, 2 * pose)
        #: A road user's first shape weights stretch it along its axes. The others are the GP's.
        self.stretch = slice(2 * pose, 2 * pose + dim * settings.on_road)
        self.pose, self.kinematic, self.count = pose, 2 * pose, self.stretch.stop + table.shape[-1] - 2
        self.size_deviations = table.new_tensor(SIZE_DEVIATIONS[:dim])

        self.identity = torch.eye(self.count, dtype=table.dtype, device=table.device)
        index, identity = torch.arange(2 * pose, device=table.device), self.identity[: 2 * pose, : 2 * pose]
        poses = identity * (index < pose)
        shift = poses.roll(pose, 1)
        #: Each transition, and each root of the process noise, is a combination of these.
        self.blocks = torch.stack((poses, identity - poses, shift, shift.mT)).flatten(1)
        lengths = index % pose < dim
        #: ``(K, 2)``, which kinematic rows are lengths and which are angles.
        self.kinds = torch.stack((lengths, ~lengths), -1).to(table)
        self._set_accelerations()
        self.prior_variance = (
            torch.linalg.matrix_norm(table[:, :-2]).square() / len(table) + table[:, -1].mean()
        )
        #: The table with room for the other columns of the state, so that a design matrix needs no copy.
        self.wide_table = torch.nn.functional.pad(table, (self.stretch.stop, 0))
        #: The coefficients of the table's last two columns.
        self.last_coefficients = self.identity[:1, :2]

    def _set_accelerations(self) -> None:
        """The process noise of each kinematic row, and the range in which it adapts.

        A default acceleration is a change per unit of time squared. An agile object needs the scan interval
        for that unit, and a steady one a second however fast the sensor is. Each starts halfway between.
        """
        settings, interval = self.settings, self.interval or 1.0
        relative = self.table.new_tensor(
            [settings.relative_acceleration, settings.relative_angular_acceleration]
        )
        slack = max(interval, 1.0) / interval if settings.adaptive and not settings.on_road else 1.0
        per_unit = relative * (interval**-1.5 * slack**-0.75) + (1 - relative)
        noise = self.kinds @ (self.scales[1:] * per_unit)
        if settings.on_road and self.axes.dim == 3:
            noise = noise * noise.new_tensor([1, 1, _CLIMBING, UPRIGHT, UPRIGHT, 1] * 2)
        per_size = self.kinds[:, 0] * relative[0]
        self.noise_per_size, self.noise_otherwise = noise * per_size, noise * (1 - per_size)
        adapts = torch.ones_like(relative) if settings.on_road else relative * settings.adaptive
        least = _LEAST_FACTORS_ON_ROAD if settings.on_road else _LEAST_FACTORS
        # Points that fill a body place it so loosely that the start of a turn would go unnoticed for long.
        least = (1.0, 1.0) if settings.interior == 1 else least
        self.least_agility = adapts * (adapts.new_tensor(least) * slack**-0.75).log()
        self.most_agility = adapts * math.log(max(_MOST_FACTOR, slack**0.75))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Model, (self.axes, self.settings, self.table, self.projection, self.scales, self.interval)

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        """Release 0.1 pickled the attributes."""
        names = ("geometry", "settings", "table", "projection", "scales", "interval")
        Model.__init__(self, *(saved[name] for name in names))

    @cached_property
    def sectors(self) -> Tensor:
        """``(S, dim)``, the middles of the sectors in which a scan's outermost points are sought."""
        return self.axes.spread(max(self.settings.basis, 16 * (self.axes.dim - 1) ** 2), self.table)

    @cached_property
    def probes(self) -> tuple[Tensor, Tensor]:
        """Unit vectors ``(P, dim)`` in body axes, and the rows of ``wide_table`` there."""
        dim = self.axes.dim
        identity = self.identity[:dim, :dim]
        directions = torch.cat((self.axes.spread(48 * (dim - 1) ** 2, self.table), identity, -identity))
        nothing = self.table.new_zeros(1, self.count + 2, 1)
        reading = self.axes.read(
            self.wide_table, nothing, directions[None], *self.axes.from_rotation(identity[None])
        )
        return directions, reading.values[0]

    def stretches(self, state: State, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The factors ``(B, dim)`` on a road user's template, and their derivatives in their weights."""
        typical = state.class_size[:, : self.axes.dim] / (2 * state.size * self.table[0, -2])
        slope = typical * self.size_deviations
        return torch.addcmul(typical, slope, mean[:, self.stretch]).maximum(typical / 4), slope

    def rotation(self, state: State) -> Tensor:
        """The matrices from body to world axes."""
        return self.axes.rotation(state.mean[:, self.angle], state.reference)

    def outer_radius(self, state: State) -> Tensor:
        """The largest radius of each object, ``(B, 1)``."""
        if self.settings.on_road:
            return state.size * torch.linalg.vector_norm(self.stretches(state, state.mean)[0], 2, -1, True)
        radii = state.mean[:, self.kinematic :] @ self.table[:, :-2].mT + self.table[:, -2]
        return radii.amax(-1, keepdim=True) * state.size

    def with_interval(self, interval: float) -> "Model":
        return Model(self.axes, self.settings, self.table, self.projection, self.scales, interval)

    def absorbed(self, state: State) -> State:
        """The same state with its angle moved into the reference, where there is one."""
        angle = state.mean[:, self.angle]
        if (turn := self.axes.absorb(angle, state.reference)) is None:
            return state
        ends = self.angle.start, self.angle.stop
        return state._replace(
            mean=state.mean.slice_scatter(torch.zeros_like(angle), 1, *ends),
            root=state.root.slice_scatter(turn[2] @ state.root[:, self.angle], 1, *ends),
            reference=turn[0],
        )


class Given(NamedTuple):
    """What the user knows of each object at the first scan."""

    position: Tensor | None = None
    rotation: Tensor | None = None
    velocity: Tensor | None = None
    angular_velocity: Tensor | None = None
    size: Tensor | None = None
    covariance_root: Tensor | None = None
    class_size: Tensor | None = None

    def to(self, device: torch.device) -> "Given":
        return Given(*(None if value is None else value.to(device) for value in self))


class Progress(NamedTuple):
    """All that scans change. A call replaces it whole, or not at all."""

    model: Model | None = None
    state: State | None = None
    #: That of the first points.
    dtype: torch.dtype | None = None
    #: The points so far of each object that has too few to know its size.
    waiting: dict[int, Tensor] | None = None
    log_likelihood: Tensor | None = None
    weights: Tensor | None = None
    #: The sum of every ``dt`` so far.
    time: float = 0.0
    #: The time at which the state was made.
    start_time: float = 0.0
    #: Whether the last call took a scan.
    scanned: bool = False
    #: The names of the coordinates in the first data frame.
    columns: list[str] | None = None


class Moment(NamedTuple):
    """An entry of the history: what was known before a call, and the time that the call let pass."""

    state: State | None
    dt: float
    time: float
    scanned: bool
