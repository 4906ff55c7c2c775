"""What the filter holds fixed: the layout of the state, and the two parts that differ between objects."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .geometry import BodyAxes
from .scans import Layout, Scan
from .state import Given, Outcome, Rows, Settings, State

# The most that an acceleration rises by adapting, as a factor.
_MOST_FACTOR = 4.0


class Body(ABC):
    """The shape of an object, and how a sensor sees it. Lengths are in the unit of the points."""

    #: The least variance of a point about the outline, however precise the sensor.
    least_noise = 0.0
    #: How far inside the outline the returns of a side lie.
    inset = 0.0
    #: The error of the boundary that no number of scans removes.
    lasting_error = 0.0
    #: The height of the lowest part of the body, which gives no points.
    clearance = 0.0
    #: The length beyond which the body's ends get no rounder.
    longest_rounded = math.inf
    #: The prior deviation of the stretch along each axis, if the first shape weights stretch the body.
    stretch_deviations: tuple[float, ...] = ()
    #: Whether the first point tells the size.
    knows_size = False
    #: Whether ``assign`` looks for an object that has left its gate.
    is_sought = True

    def layout(self, dim: int, columns: list[str] | None) -> Layout:
        """The points that a tracker of this body takes."""
        return Layout(dim, False, columns)

    def state_widths(self) -> dict[str, int]:
        """The number of columns in the fields of ``State`` that only this body fills."""
        return {}

    @abstractmethod
    def first_state(self, model: Model, given: Given, scan: Scan) -> State:
        """The prior for a first scan."""

    @abstractmethod
    def update(self, model: Model, given: Given, prior: State, scan: Scan) -> tuple[State, Outcome]:
        """The prior, with a new shape where the scan refutes the old one; and what the points make of it."""

    @abstractmethod
    def outer_radius(self, model: Model, state: State) -> Tensor:
        """``(B, 1)``, the largest radius of each object."""

    @abstractmethod
    def common_variance(self, noise: Tensor) -> Tensor:
        """The variance of the error that all points on one side of a scan share."""

    def stretches(self, model: Model, state: State, mean: Tensor) -> tuple[Tensor, Tensor] | None:
        """The factors ``(B, dim)`` on the template, and their derivatives in their weights."""
        return None

    def has_sides(self, state: State) -> Tensor | bool:
        """``(B, 1)``, whether the outermost points measure the boundary."""
        return True

    def further_rows(
        self, model: Model, state: State, scan: Scan, mean: Tensor, members: Tensor
    ) -> Sequence[Rows]:
        """What a scan measures beside the ends and the boundary."""
        return ()

    def categories(self, state: State) -> dict[str, Tensor] | None:
        """The probabilities ``(B,)`` of each class of object, if the body has classes."""
        return None

    def centre_variance(self, model: Model, state: State) -> Tensor:
        """``(B, dim)``, along the body's axes: the variance of its centre that the Gaussian leaves out."""
        return torch.zeros_like(state.anchor)


class Motion:
    """How an object moves between scans. This base keeps its velocity and its angular velocity."""

    def least_factors(self, settings: Settings) -> tuple[float, float]:
        """The most that the linear and the angular acceleration fall by adapting."""
        # Points that fill a body place it so loosely that the start of a turn would go unnoticed for long.
        return (1.0, 1.0) if settings.interior == 1 else (0.25, 1.0)

    def adapting(self, settings: Settings) -> list[bool]:
        """Whether the linear and the angular acceleration adapt."""
        relative = settings.relative_acceleration, settings.relative_angular_acceleration
        return [settings.adaptive and each for each in relative]

    def noise_shares(self, axes: BodyAxes) -> Sequence[float]:
        """The share of the acceleration along each coordinate of the pose."""
        return [1.0] * (axes.dim + axes.angles)

    def speed_scale(self, state: State) -> Tensor:
        """``(B, 1)``, the length that speeds and accelerations are in proportion to."""
        return state.size

    def moved(
        self, model: Model, state: State, free: State, jacobian: Tensor, noise: Tensor, dt: float
    ) -> tuple[State, Tensor, Tensor]:
        """The state, the kinematic Jacobian and the noise's root after ``dt``, from those of a free move."""
        return free, jacobian, noise

    def size_shift(self, model: Model, state: State) -> Tensor | None:
        """``(B, dim, dim)``, how the centre follows the stretch weights as they drift."""
        return None

    def constrained(self, model: Model, outcome: Outcome, scan: Scan) -> State:
        """The state after a scan, with what this kind of motion implies."""
        return outcome.state

    def rates(self, model: Model, state: State) -> Tensor:
        """The expected velocity and angular velocity."""
        return state.mean[:, model.pose : model.kinematic]


class Model:
    """The shape table, the noise and the layout of the state.

    :param scales: The noise variance, the acceleration and the angular acceleration.
    :param interval: The typical time between scans, or ``None`` before any time has passed.
    """

    def __init__(
        self,
        axes: BodyAxes,
        settings: Settings,
        body: Body,
        motion: Motion,
        table: Tensor,
        projection: Tensor,
        scales: Tensor,
        interval: float | None,
    ) -> None:
        self.axes, self.settings, self.table, self.projection = axes, settings, table, projection
        self.body, self.motion, self.scales, self.interval = body, motion, scales, interval
        self.noise = scales[0].clamp_min(body.least_noise)
        dim, pose = axes.dim, axes.dim + axes.angles
        self.position, self.angle = slice(0, dim), slice(dim, pose)
        self.velocity, self.spin = slice(pose, pose + dim), slice(pose + dim, 2 * pose)
        self.size_deviations = table.new_tensor(body.stretch_deviations[:dim])
        #: The shape weights that stretch the body along its axes. The others are the GP's.
        self.stretch = slice(2 * pose, 2 * pose + len(self.size_deviations))
        self.pose, self.kinematic, self.count = pose, 2 * pose, self.stretch.stop + table.shape[-1] - 2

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
        slack = max(interval, 1.0) / interval if settings.adaptive else 1.0
        per_unit = relative * (interval**-1.5 * slack**-0.75) + (1 - relative)
        shares = self.table.new_tensor(self.motion.noise_shares(self.axes)).repeat(2)
        noise = self.kinds @ (self.scales[1:] * per_unit) * shares
        per_size = self.kinds[:, 0] * relative[0]
        self.noise_per_size, self.noise_otherwise = noise * per_size, noise * (1 - per_size)
        adapts, least = (
            relative.new_tensor(self.motion.adapting(settings)),
            self.motion.least_factors(settings),
        )
        self.least_agility = adapts * (adapts.new_tensor(least) * slack**-0.75).log()
        self.most_agility = adapts * math.log(max(_MOST_FACTOR, slack**0.75))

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

    def rotation(self, state: State) -> Tensor:
        """The matrices from body to world axes."""
        return self.axes.rotation(state.mean[:, self.angle], state.reference)

    def with_body(self, body: Body) -> Model:
        """For objects of the same batch that a sensor sees in another way."""
        twin = copy.copy(self)
        twin.body = body
        return twin

    def with_interval(self, interval: float) -> Model:
        return Model(
            self.axes,
            self.settings,
            self.body,
            self.motion,
            self.table,
            self.projection,
            self.scales,
            interval,
        )

    def absorbed(self, state: State) -> State:
        """The state with its angle moved into the reference, where there is one."""
        angle = state.mean[:, self.angle]
        if (turn := self.axes.absorb(angle, state.reference)) is None:
            return state
        ends = self.angle.start, self.angle.stop
        return state._replace(
            mean=state.mean.slice_scatter(torch.zeros_like(angle), 1, *ends),
            root=state.root.slice_scatter(turn[2] @ state.root[:, self.angle], 1, *ends),
            reference=turn[0],
        )


class Progress(NamedTuple):
    """All that scans change. A call replaces it whole, or not at all."""

    model: Model | None = None
    state: State | None = None
    #: The type of the first points.
    dtype: torch.dtype | None = None
    #: The points so far of each object that has too few to know its size.
    waiting: dict[int, Tensor] | None = None
    log_likelihood: Tensor | None = None
    weights: Tensor | None = None
    #: The time of the latest scan, or the sum of every ``dt`` so far.
    time: float = 0.0
    #: The time at which the state was made.
    start_time: float = 0.0
    #: Whether the last call took a scan.
    scanned: bool = False
    #: The names of the coordinates in the first data frame.
    columns: list[str] | None = None
    #: ``(B,)``, the time of each object's last points, or NaN.
    last_seen: Tensor | None = None
    #: Where results go: the device of the first points. The model and the state may be on the host.
    device: torch.device | None = None
