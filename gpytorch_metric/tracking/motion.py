"""How the state moves between scans, and the smoother that runs those moves backwards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..linalg.filtering import relaxation, root_of_sum
from .geometry import TINY
from .measurement import is_young
from .state import Model, Moment, State, chosen, is_person

# An object that moves along its nose still slips sideways: its centre is not where it pivots.
_SIDEWAYS_SHARE = 0.3
# The share of the earlier corrections that the running sum keeps at each scan.
_PERSISTENCE = 0.7
# The step in an acceleration's logarithm for each unit of excess in that sum's square, and the most excess.
_ADAPTATION, _MOST_EXCESS = 0.1, 8.0
# A direction counts for that if a scan removes more than about this share of the rates' variance there.
_RIDGE = 1e-3
# In seconds: how soon a standing road user's velocity fades, and how long a turn lasts.
_STOPPING_TIME, _TURNING_TIME = 1.0, 2.0
# A vehicle's acceleration across its course, beside that of turning, as a share of that along it; and the
# speed in m/s and the number of points from which it has a course.
_ACROSS_COURSE, _SPEED_OF_A_COURSE, _POINTS_OF_A_COURSE = 0.5, 2.0, 200
# The odds of standing at which a velocity fades half as fast.
_ODDS_TO_FADE = 20.0
# The standard deviation of a moving road user's velocity, in m/s for each metre of its size.
_SPEED_PER_SIZE = 2.5
# The size of a van. Larger vehicles are neither faster nor more agile.
_VAN_SIZE = 1.62


def _speed_scale(model: Model, state: State) -> Tensor:
    """``(B, 1)``, the length that speeds and accelerations are in proportion to."""
    return state.size.clamp_max(_VAN_SIZE) if model.settings.on_road else state.size


def transition(model: Model, state: State, dt: float) -> tuple[State, Tensor, Tensor]:
    """The state with its mean moved on by ``dt``; and the kinematic Jacobian and noise root."""
    size, root_dt = model.kinematic, math.sqrt(dt)
    terms = model.blocks.new_tensor(
        [[1, 1, dt, 0], [dt * root_dt / 3**0.5, root_dt / 2, 0, root_dt * 3**0.5 / 2]]
    )
    jacobian, noise = (terms @ model.blocks).view(2, size, size).unbind()
    scales = torch.addcmul(model.noise_otherwise, model.noise_per_size, _speed_scale(model, state))
    noise = noise * (scales * (state.agility.exp() @ model.kinds.mT)).unsqueeze(-1)
    kinematics, weights = state.mean.tensor_split([size], 1)
    mean, reference = (
        torch.cat((kinematics @ jacobian.mT, weights * relaxation(model.settings.forgetting * dt)[0]), 1),
        state.reference,
    )
    jacobian = jacobian.expand_as(noise)
    if (turn := model.axes.absorb(mean[:, model.angle], reference)) is not None:
        reference, turned, right_jacobian = turn
        mean, jacobian = mean.clone(), jacobian.clone()
        mean[:, model.angle] = 0
        jacobian[:, model.angle, model.angle] = turned.mT
        jacobian[:, model.angle, model.spin] = dt * right_jacobian
    moved = state._replace(mean=mean, reference=reference)
    if model.settings.on_road:
        return (*_on_road(model, state, moved, jacobian, dt), _on_wheels(model, state, noise))
    if model.settings.motion == "nose":
        return _along_nose(model, state, moved, jacobian, noise, dt)
    return moved, jacobian, noise


def _along_nose(
    model: Model, state: State, free: State, jacobian: Tensor, noise: Tensor, dt: float
) -> tuple[State, Tensor, Tensor]:
    """Change a free move into one that keeps the forward speed and turns the velocity with the body."""
    position, angle, velocity = model.position, model.angle, model.velocity
    rows = model.identity[: model.kinematic, : model.kinematic]
    nose, swing = model.axes.nose(state.mean[:, angle], state.reference)
    next_nose, next_swing = model.axes.nose(free.mean[:, angle], free.reference)
    given = state.mean[:, velocity, None]
    speed, nose_rows = nose.mT @ given, swing @ rows[angle]
    speed_rows = given.mT @ nose_rows + nose.mT @ rows[velocity]
    start_rows = speed * nose_rows + nose * speed_rows
    end_rows = speed * (next_swing @ jacobian[:, angle]) + next_nose * speed_rows
    forward = torch.lerp(next_nose * next_nose.mT, rows[position, position], _SIDEWAYS_SHARE)
    steering = speed * (next_swing @ noise[:, angle])

    def replaced(old: Tensor, new_position: Tensor, new_velocity: Tensor) -> Tensor:
        new = torch.cat((new_position, old[:, angle], new_velocity, old[:, velocity.stop :]), 1)
        return torch.where(state.aligned[:, None, None], new, old)

    travelled = (nose + next_nose) * speed * (dt / 2)
    mean = replaced(free.mean[..., None], state.mean[:, position, None] + travelled, next_nose * speed)
    return (
        free._replace(mean=mean.squeeze(-1)),
        replaced(jacobian, rows[position] + (start_rows + end_rows) * (dt / 2), end_rows),
        replaced(
            noise, forward @ noise[:, position] + steering * (dt / 3), forward @ noise[:, velocity] + steering
        ),
    )


def standing(model: Model, state: State, odds: float = 1.0) -> Tensor:
    """The probability ``(B, 1)`` that a road user stands still, at these odds before its scans.

    The Bayes factor is the filter's density at zero velocity over that of the velocities of moving objects.
    """
    ground = slice(model.pose, model.pose + 2)
    (x, y), rows = state.mean[:, ground].unbind(-1), state.root[:, ground]
    xx, xy, _, yy = (rows @ rows.mT).flatten(1).unbind(-1)
    determinant = (xx * yy - xy.square()).clamp_min(TINY)
    surprise = (yy * x.square() - 2 * xy * x * y + xx * y.square()) / determinant
    moving = (_SPEED_PER_SIZE * _speed_scale(model, state)[:, 0]).square()
    return torch.sigmoid((odds * moving).log() - (determinant.log() + surprise) / 2).unsqueeze(-1)


def _size_shift(model: Model, state: State) -> Tensor:
    """``(B, dim, dim)``, the centre's derivative in the stretch weights when the sides in view stay put."""
    rotation, halves = model.rotation(state), state.class_size[:, None, : model.axes.dim] / 2
    in_view = (2 * state.anchor[:, None] @ rotation / halves).clamp(-1, 1)
    return rotation * (-in_view * halves * model.size_deviations)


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


def _on_road(model: Model, state: State, free: State, jacobian: Tensor, dt: float) -> tuple[State, Tensor]:
    """Change a free move into one whose velocity turns with the body, and fades if the object stands."""
    x, y, yaw_rate = model.pose, model.pose + 1, model.kinematic - 1
    # Fading the velocity of a slow object would make it seem to stand for good, so that takes clear odds.
    still, lasting = standing(model, state, 1 / _ODDS_TO_FADE), math.exp(-dt / _TURNING_TIME)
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


def adapted(model: Model, prior: State, state: State) -> State:
    """Raise each default acceleration if the scans keep correcting the rates one way, and else lower it.

    With the right acceleration the standardised corrections are white, and their running sum has variance 1.
    """
    if not model.settings.adaptive:
        return state
    rates, kinds = slice(model.pose, model.kinematic), model.kinds[: model.pose]
    before, after = (own.root[:, rates] @ own.root[:, rates].mT for own in (prior, state))
    before = before + state.manoeuvre[:, rates, rates]
    # The correction's covariance is what the scan removed. The ridge leaves out directions that it did not
    # see.
    removed, total = (before - after) * (kinds @ kinds.mT), before.diagonal(0, 1, 2) @ kinds
    ridge = (_RIDGE * total) @ kinds.mT
    lower = torch.linalg.cholesky_ex(removed + ridge.diag_embed()).L
    inverse = torch.linalg.solve_triangular(lower, model.identity[: model.pose, : model.pose], upper=False)
    correction = (inverse @ (state.mean - prior.mean)[:, rates, None]).squeeze(-1)
    expected = (1 - inverse.square().sum(1) * ridge) @ kinds
    corrections = _PERSISTENCE * prior.corrections + math.sqrt(1 - _PERSISTENCE**2) * correction
    # Large corrections that do not persist are the fault of the noise, so the sum must exceed those too.
    level = (correction.square() @ kinds).maximum(expected) - expected / math.e
    excess = ((corrections.square() @ kinds - level) / expected.clamp_min(1)).clamp(-2, _MOST_EXCESS)
    sudden = (state.manoeuvre != 0).flatten(1).any(1, keepdim=True) & ~is_young(model, prior)
    excess = torch.where(sudden, _MOST_EXCESS, excess)
    seen = (
        (state.seen > prior.seen) & (state.starts == prior.starts)[:, None] & excess.isfinite().all(1, True)
    )
    agility = torch.add(prior.agility, torch.where(seen, excess, 0), alpha=_ADAPTATION)
    return state._replace(
        agility=agility.clamp(model.least_agility, model.most_agility),
        corrections=torch.where(seen, corrections.clamp(-3, 3), prior.corrections),
    )


def _carried(model: Model, state: State, jacobian: Tensor, noise: Tensor, dt: float) -> tuple[Tensor, Tensor]:
    """The whole state's root after a move, and the whole root of the process noise."""
    size, (kept, renewed) = model.kinematic, relaxation(model.settings.forgetting * dt)
    whole_noise = (model.identity * renewed).repeat(len(noise), 1, 1)
    whole_noise[:, :size, :size] = noise
    carried = torch.cat((jacobian @ state.root[:, :size], kept * state.root[:, size:]), 1)
    if model.settings.on_road:
        shift = _size_shift(model, state)
        carried[:, model.position] += shift @ state.root[:, model.stretch] * (kept - 1)
        whole_noise[:, model.position, model.stretch] = shift * renewed
    return carried, whole_noise


def predict(model: Model, state: State, dt: float) -> State:
    """The state after ``dt`` without a scan."""
    if dt == 0:
        return state
    moved, jacobian, noise = transition(
        model, state._replace(manoeuvre=torch.zeros_like(state.manoeuvre)), dt
    )
    if model.settings.forgetting:
        reversed_roots = (root.flip(1) for root in _carried(model, state, jacobian, noise, dt))
        return moved._replace(root=root_of_sum(*reversed_roots).flip(1, 2))
    rows, shape_rows = state.root.tensor_split([model.kinematic], 1)
    own, shared = torch.bmm(jacobian, rows).tensor_split([model.kinematic], 2)
    return moved._replace(root=torch.cat((torch.cat((root_of_sum(own, noise), shared), 2), shape_rows), 1))


def smooth(model: Model, history: Sequence[Moment], last: State) -> list[State]:
    """The Rauch-Tung-Striebel smoother: a state for each moment, and ``last``."""
    smoothed = [last]
    for state, dt, *_ in reversed(history):
        later = earlier = smoothed[-1]
        if state is None:
            smoothed.append(later._replace(starts=torch.zeros_like(later.starts)))
            continue
        if dt > 0:
            moved, jacobian, noise = transition(model, state, dt)
            carried, noise = _carried(model, state, jacobian, noise, dt)
            if later.manoeuvre.any():
                variances, axes = torch.linalg.eigh(later.manoeuvre)
                widening = axes * variances.clamp_min(0).sqrt().unsqueeze(1)
                noise = torch.cat(
                    (noise, torch.nn.functional.pad(widening, (0, 0, 0, model.count - model.kinematic))), 2
                )
            gain = torch.cholesky_solve(carried @ state.root.mT, root_of_sum(carried, noise)).mT
            change = later.mean - moved.mean
            change[:, model.angle] += model.axes.between(moved.reference, later.reference)
            mean = state.mean + (gain @ change.unsqueeze(-1)).squeeze(-1)
            root = root_of_sum(state.root - gain @ carried, gain @ noise, gain @ later.root)
            earlier = model.absorbed(state._replace(mean=mean, root=root))
        # A new start has another body frame, which says nothing about the old one.
        smoothed.append(chosen(state.starts == later.starts, earlier, state))
    return smoothed[::-1]
