"""What the filter holds fixed, and what it knows at one moment. All of it is float64, with a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg.filtering import RootGaussian, information_update, root_of_sum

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
    #: Whether the objects are road users. Only the choice of the parts reads this.
    on_road: bool = False
    #: By how much a scan may be late, if the user gave it.
    lateness: float | None = None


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
    #: ``(B, A + 1)``, how far a road user's points have extended along each trial heading, and upwards.
    spans: Tensor = _ABSENT
    #: ``(B, A)``, the log-likelihood that its sides lie at each of those angles.
    alignment: Tensor = _ABSENT
    #: ``(B, C + 1)``, the probabilities that its points give each class of road user, and a wall.
    categories: Tensor = _ABSENT
    #: ``(B, 2)``, the odds that it stands and only the part in view slides: now, and the least so far.
    sliding: Tensor = _ABSENT
    #: ``(B, 2)``, whether one of its ends has ever faced a sensor, and whether both were clear of shadows.
    ends_shown: Tensor = _ABSENT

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
        widths: Mapping[str, int],
    ) -> "State":
        """The state before any update. Only the objects in the mask ``started`` have begun."""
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
        ).completed(widths)

    def conditioned(self, design: Tensor, error: Tensor, noise: Tensor) -> tuple["State", Tensor]:
        """After a Kalman update on linear measurements; and their log-density."""
        (mean, root), log_density = information_update(self.gaussian, design, error, noise, triangular=True)
        return self._replace(mean=mean, root=root), log_density

    def widened(self, *added: Tensor) -> "State":
        """After a manoeuvre, which adds each ``added @ added.mT`` to the covariance of the kinematics."""
        size, root = self.manoeuvre.shape[-1], self.root.clone()
        root[:, :size, :size] = root_of_sum(self.root[:, :size, :size], *added)
        return self._replace(root=root, manoeuvre=sum((part @ part.mT for part in added), self.manoeuvre))

    def completed(self, widths: Mapping[str, int]) -> "State":
        """With zeros for the fields that a new state, or one of an earlier release, leaves out."""
        widths = {"agility": 2, "corrections": self.manoeuvre.shape[-1] // 2, **widths}
        absent = [name for name in self._field_defaults if getattr(self, name) is _ABSENT]
        zeros = {name: self.size.new_zeros(len(self.size), widths.get(name, 0)) for name in absent}
        return self._replace(**zeros)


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


class Rows(NamedTuple):
    """Linearised measurements of how far the points reach beyond the boundary, each ``(B, R)``."""

    error: Tensor
    #: ``(B, R, N)``
    design: Tensor
    #: The noise variance of one of the outermost points, and their number.
    noise: Tensor
    number: Tensor
    #: How far inside the boundary the points are expected if they reach it, and that distance's variance.
    gap: Tensor
    gap_variance: Tensor
    #: The prior probability that they reach it, and else the range of depths at which they may stop.
    reached: Tensor
    depth: Tensor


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


class Moment(NamedTuple):
    """An entry of the history: what was known before a call, and the time that the call let pass."""

    state: State | None
    dt: float
    time: float
    scanned: bool
    last_seen: Tensor | None = None
