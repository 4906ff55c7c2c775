"""What the filter holds fixed, and what it knows at one moment. All of it is float64, with a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.filtering import RootGaussian
from .geometry import Geometry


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


class State(NamedTuple):
    """A Gaussian over position, angle, velocity, angular velocity and shape weights, for each object."""

    #: ``(B, N)``
    mean: Tensor
    #: ``(B, N, N)``, a square root of the covariance. In the filter, the shape's rows are zero in the
    #: kinematic columns, so that a prediction need not factorise them again.
    root: Tensor
    #: See ``Geometry``.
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
    usual: Tensor
    #: ``(B, 1)``, the summed weight of the points of such a scan.
    hits: Tensor
    #: ``(B, K, K)``, the covariance that a manoeuvre added to the kinematics since the last prediction.
    jolt: Tensor

    def of(self, objects: slice | Tensor) -> "State":
        return State(*(field[objects] for field in self))

    @property
    def gaussian(self) -> RootGaussian:
        return RootGaussian(self.mean, self.root)


def chosen(mask: Tensor, where_true: State, where_false: State) -> State:
    """Each object from one of two states."""
    pairs = zip(where_true, where_false, strict=True)
    return State(*(torch.where(mask.view(-1, *[1] * (a.dim() - 1)), a, b) for a, b in pairs))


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
    state = State(*map(torch.cat, zip(*states, strict=True)))
    return Outcome(state, torch.cat(weights), torch.cat(log_likelihoods))


class Model:
    """The shape table, the noise and the layout of the state.

    :param scales: The noise variance, the acceleration and the angular acceleration.
    :param interval: The typical time between scans, or ``None`` before any time has passed.
    """

    def __init__(
        self,
        geometry: Geometry,
        settings: Settings,
        table: Tensor,
        projection: Tensor,
        scales: Tensor,
        interval: float | None,
    ) -> None:
        self.geometry, self.settings, self.table, self.projection = geometry, settings, table, projection
        self.scales, self.interval = scales, interval
        self.noise, linear, angular = scales.unbind()
        dim, pose = geometry.dim, geometry.dim + geometry.angles
        self.position, self.angle = slice(0, dim), slice(dim, pose)
        self.velocity, self.spin = slice(pose, pose + dim), slice(pose + dim, 2 * pose)
        self.pose, self.kinematic, self.count = pose, 2 * pose, 2 * pose + table.shape[-1] - 2

        self.identity = torch.eye(self.count, dtype=table.dtype, device=table.device)
        index, identity = torch.arange(2 * pose, device=table.device), self.identity[: 2 * pose, : 2 * pose]
        poses = identity * (index < pose)
        shift = poses.roll(pose, 1)
        #: Each transition, and each root of the process noise, is a combination of these.
        self.blocks = torch.stack((poses, identity - poses, shift, shift.mT)).flatten(1)
        lengths, per_scan = (index % pose < dim)[:, None], (interval or 1.0) ** -1.5
        relative = lengths & settings.relative_acceleration
        angular = angular * per_scan if settings.relative_angular_acceleration else angular
        self.noise_per_size = relative * linear * per_scan
        self.noise_otherwise = torch.where(lengths, ~relative * linear, angular)
        self.prior_variance = (
            torch.linalg.matrix_norm(table[:, :-2]).square() / len(table) + table[:, -1].mean()
        )
        #: The table with room for the kinematic columns, so that a design matrix needs no copy.
        self.wide_table = torch.nn.functional.pad(table, (self.kinematic, 0))
        #: The coefficients of the table's last two columns.
        self.last_coefficients = self.identity[:1, :2]

    def outer_radius(self, state: State) -> Tensor:
        """The largest radius of each object, ``(B, 1)``."""
        radii = state.mean[:, self.kinematic :] @ self.table[:, :-2].mT + self.table[:, -2]
        return radii.amax(-1, keepdim=True) * state.size

    def with_interval(self, interval: float) -> "Model":
        return Model(self.geometry, self.settings, self.table, self.projection, self.scales, interval)

    def absorbed(self, state: State) -> State:
        """The same state with its angle moved into the reference, where there is one."""
        angle = state.mean[:, self.angle]
        if (turn := self.geometry.absorb(angle, state.reference)) is None:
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
    #: That of the first points.
    dtype: torch.dtype | None = None
    #: The points so far of each object that has too few to know its size.
    waiting: dict[int, Tensor] | None = None
    log_likelihood: Tensor | None = None
    weights: Tensor | None = None
    #: The time that has passed before the start.
    elapsed: float = 0.0
