"""The motion of a road user: about along its heading, upright, and at rest while it stands."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..filter.geometry import TINY, BodyAxes
from ..filter.model import Model, Motion
from ..filter.scans import Scan
from ..filter.state import Outcome, Settings, State
from .classes import SLIP, SLIP_PER_SPEED, UPRIGHT, heading_of, is_person, speeds_by_heading

# In seconds, how soon a standing road user's velocity fades.
_STOPPING_TIME = 1.0
# In seconds, how long a turn lasts.
_TURNING_TIME = 2.0
# A vehicle's acceleration across its course, beside that of turning, as a share of that along it.
_ACROSS_COURSE = 0.5
# The vertical acceleration as a share of the horizontal.
_CLIMBING = 0.2
# In m/s, the speed from which a vehicle has a course.
_SPEED_OF_A_COURSE = 2.0
# The number of points after which a track's course is trusted.
_POINTS_OF_A_COURSE = 200
# In m/s, the standard deviation below which a speed counts as measured.
_MEASURED_SPEED = 1.5
# The odds of standing at which a velocity fades half as fast.
_ODDS_TO_FADE = 20.0
# The standard deviation of a moving road user's velocity, in m/s for each metre of its size.
_SPEED_PER_SIZE = 2.5
# In metres, the size of a van. Larger vehicles are neither faster nor more agile.
_VAN_SIZE = 1.62


class RoadMotion(Motion):
    """Moves about along the heading, or stands."""

    def least_factors(self, settings: Settings) -> tuple[float, float]:
        return 0.25, 0.25

    def adapting(self, settings: Settings) -> list[bool]:
        return [True, True]

    def noise_shares(self, axes: BodyAxes) -> Sequence[float]:
        return [1, 1, 1] if axes.dim == 2 else [1, 1, _CLIMBING, UPRIGHT, UPRIGHT, 1]

    def speed_scale(self, state: State) -> Tensor:
        return state.size.clamp_max(_VAN_SIZE)

    def moved(
        self, model: Model, state: State, free: State, jacobian: Tensor, noise: Tensor, dt: float
    ) -> tuple[State, Tensor, Tensor]:
        return (*_steered(model, state, free, jacobian, dt), _on_wheels(model, state, noise))

    def size_shift(self, model: Model, state: State) -> Tensor:
        return _size_shift(model, state)

    def constrained(self, model: Model, outcome: Outcome, scan: Scan) -> State:
        return _without_slip(model, outcome.state, outcome.weights.amax(-1, keepdim=True))

    def rates(self, model: Model, state: State) -> Tensor:
        # A mean of standing and of a wrong association's speed would be neither, so the likelier is chosen.
        moves = (1 - standing(model, state, _odds_by_scans(state))) * (state.sliding[:, :1] < 1)
        return super().rates(model, state) * moves


def _odds_by_scans(state: State) -> Tensor:
    """``(B,)``, how far earlier scans that show a motion lower the odds of standing."""
    sliding = state.sliding[:, 0]
    # Odds of zero mean that no scans are compared.
    return torch.where(sliding > 0, sliding.clamp_max(1), 1)


def standing(model: Model, state: State, odds: Tensor | float = 1.0) -> Tensor:
    """The probability ``(B, 1)`` that a road user stands still, at these odds before its scans.

    The Bayes factor is the filter's density at zero velocity over that of the velocities of moving objects.
    """
    ground = slice(model.pose, model.pose + 2)
    (x, y), rows = state.mean[:, ground].unbind(-1), state.root[:, ground]
    xx, xy, _, yy = (rows @ rows.mT).flatten(1).unbind(-1)
    determinant = (xx * yy - xy.square()).clamp_min(TINY)
    surprise = (yy * x.square() - 2 * xy * x * y + xx * y.square()) / determinant
    moving = (_SPEED_PER_SIZE * model.motion.speed_scale(state)[:, 0]).square()
    factor = moving * determinant.rsqrt() * torch.exp(-surprise / 2)
    return (1 - 1 / (1 + odds * factor)).unsqueeze(-1)


def _on_wheels(model: Model, state: State, noise: Tensor) -> Tensor:
    """The noise's root, with less of it across a vehicle's course: that changes mostly by turning."""
    ground = slice(model.pose, model.pose + 2)
    velocity = state.mean[:, ground]
    # A slow or unsure velocity gives no course, and that of a young track may still be far off.
    settled = (state.seen / _POINTS_OF_A_COURSE).clamp_max(1)
    unsure = _SPEED_OF_A_COURSE**2 + torch.linalg.matrix_norm(state.root[:, ground]).square()[:, None]
    left = torch.stack((-velocity[:, 1], velocity[:, 0]), -1) * settled * ~is_person(state.class_size)
    across = left[:, :, None] * left[:, None] / (velocity.square().sum(-1, keepdim=True) + unsure)[..., None]
    kept, noise = model.identity[:2, :2] - (1 - _ACROSS_COURSE) * across, noise.clone()
    for rows in (slice(0, 2), ground):
        noise[:, rows] = kept @ noise[:, rows].clone()
    return noise


def _steered(model: Model, state: State, free: State, jacobian: Tensor, dt: float) -> tuple[State, Tensor]:
    """Change a free move into one whose velocity turns with the body, and fades if the object stands."""
    x, y, yaw_rate = model.pose, model.pose + 1, model.kinematic - 1
    # Fading the velocity of a slow object would make it seem to stand for good, so that takes clear odds.
    still = standing(model, state, _odds_by_scans(state) / _ODDS_TO_FADE)
    lasting = math.exp(-dt / _TURNING_TIME)
    turn = state.mean[:, yaw_rate, None] * (1 - still) * (_TURNING_TIME * (1 - lasting))
    cosine, sine, (forward, left) = turn.cos(), turn.sin(), state.mean[:, x : y + 1].split(1, -1)
    turned = torch.cat((cosine * forward - sine * left, sine * forward + cosine * left), -1)
    # A standing object covers the way of its fading velocity only.
    kept = 1 - still * -math.expm1(-dt / _STOPPING_TIME)
    duration = dt + still * (-_STOPPING_TIME * math.expm1(-dt / _STOPPING_TIME) - dt)
    mean, jacobian = free.mean.clone(), jacobian.clone()
    mean[:, :2] = state.mean[:, :2] + (state.mean[:, x : y + 1] + turned) / 2 * duration
    mean[:, model.position] += (
        _size_shift(model, state) @ (free.mean - state.mean)[:, model.stretch, None]
    ).squeeze(-1)
    mean[:, x : y + 1] = turned * kept
    mean[:, yaw_rate, None] = free.mean[:, yaw_rate, None] * kept * lasting
    swing = torch.cat((-turned[:, 1:], turned[:, :1]), -1) * (1 - still) * (_TURNING_TIME * (1 - lasting))
    jacobian[:, x : y + 1, yaw_rate], jacobian[:, :2, yaw_rate] = swing, swing * (dt / 2)
    jacobian[:, x : y + 1, x : y + 1] = torch.cat((cosine, -sine, sine, cosine), -1).view(-1, 2, 2)
    jacobian[:, yaw_rate, yaw_rate] = lasting
    return free._replace(mean=mean), jacobian


def _size_shift(model: Model, state: State) -> Tensor:
    """``(B, dim, dim)``, the centre's derivative in the stretch weights when the sides in view stay put."""
    rotation, halves = model.rotation(state), state.class_size[:, None, : model.axes.dim] / 2
    in_view = (2 * state.anchor[:, None] @ rotation / halves).clamp(-1, 1)
    return rotation * (-in_view * halves * model.size_deviations)


def _without_slip(model: Model, state: State, seen: Tensor) -> State:
    """Condition the objects ``seen`` ``(B, 1)`` on moving about along their heading."""
    heading = heading_of(model, state)
    forward, sideways, total = speeds_by_heading(model, state, heading)
    # Until the sideways speed has been measured, it is the test of a guessed heading.
    seen = seen * (state.aligned[:, None] | (total < _MEASURED_SPEED**2))
    design = state.mean.new_zeros(len(heading), 1, model.count)
    design[:, :, model.pose - 1] = -forward
    design[:, :, model.pose], design[:, :, model.pose + 1] = -heading.sin(), heading.cos()
    # Heavy tails, since a wrong heading must not stop the object.
    noise = (SLIP**2 + (SLIP_PER_SPEED * forward).square()) * (1 + (sideways.square() / total).square())
    return model.absorbed(state.conditioned(design, -sideways, 4 * noise / (seen + TINY))[0])
