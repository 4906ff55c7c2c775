"""How the state moves between scans, and the smoother that runs those moves backwards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..linalg.filtering import root_of_sum
from .state import Model, State, chosen

# An object that moves along its nose still slips sideways: its centre is not where it pivots.
_SIDEWAYS_SHARE = 0.3


def _decay(model: Model, dt: float) -> tuple[float, float]:
    """How much of the shape's weights is kept, and the standard deviation of what is new."""
    decay = model.settings.forgetting * dt
    return math.exp(-decay), math.sqrt(-math.expm1(-2 * decay))


def transition(model: Model, state: State, dt: float) -> tuple[State, Tensor, Tensor]:
    """The state with its mean moved on by ``dt``; and the kinematic Jacobian and noise root."""
    size, root_dt = model.kinematic, math.sqrt(dt)
    terms = model.blocks.new_tensor(
        [[1, 1, dt, 0], [dt * root_dt / 3**0.5, root_dt / 2, 0, root_dt * 3**0.5 / 2]]
    )
    jacobian, noise = (terms @ model.blocks).view(2, size, size).unbind()
    noise = noise * torch.addcmul(model.noise_otherwise, model.noise_per_size, state.size.unsqueeze(-1))
    kinematics, weights = state.mean.tensor_split([size], 1)
    mean, reference = (
        torch.cat((kinematics @ jacobian.mT, weights * _decay(model, dt)[0]), 1),
        state.reference,
    )
    jacobian = jacobian.expand_as(noise)
    if (turn := model.geometry.absorb(mean[:, model.angle], reference)) is not None:
        reference, turned, right_jacobian = turn
        mean, jacobian = mean.clone(), jacobian.clone()
        mean[:, model.angle] = 0
        jacobian[:, model.angle, model.angle] = turned.mT
        jacobian[:, model.angle, model.spin] = dt * right_jacobian
    moved = state._replace(mean=mean, reference=reference)
    if model.settings.motion == "nose":
        return _along_nose(model, state, moved, jacobian, noise, dt)
    return moved, jacobian, noise


def _along_nose(
    model: Model, state: State, free: State, jacobian: Tensor, noise: Tensor, dt: float
) -> tuple[State, Tensor, Tensor]:
    """Change a free move into one that keeps the forward speed and turns the velocity with the body."""
    position, angle, velocity = model.position, model.angle, model.velocity
    rows = model.identity[: model.kinematic, : model.kinematic]
    nose, swing = model.geometry.nose(state.mean[:, angle], state.reference)
    next_nose, next_swing = model.geometry.nose(free.mean[:, angle], free.reference)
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


def _carried(model: Model, state: State, jacobian: Tensor, noise: Tensor, dt: float) -> tuple[Tensor, Tensor]:
    """The whole state's root after a move, and the whole root of the process noise."""
    size, (kept, renewed) = model.kinematic, _decay(model, dt)
    whole_noise = (model.identity * renewed).repeat(len(noise), 1, 1)
    whole_noise[:, :size, :size] = noise
    return torch.cat((jacobian @ state.root[:, :size], kept * state.root[:, size:]), 1), whole_noise


def predict(model: Model, state: State, dt: float) -> State:
    """The state after ``dt`` without a scan."""
    if dt == 0:
        return state
    moved, jacobian, noise = transition(model, state._replace(jolt=torch.zeros_like(state.jolt)), dt)
    if model.settings.forgetting:
        reversed_roots = (root.flip(1) for root in _carried(model, state, jacobian, noise, dt))
        return moved._replace(root=root_of_sum(*reversed_roots).flip(1, 2))
    rows, shape_rows = state.root.tensor_split([model.kinematic], 1)
    own, shared = torch.bmm(jacobian, rows).tensor_split([model.kinematic], 2)
    return moved._replace(root=torch.cat((torch.cat((root_of_sum(own, noise), shared), 2), shape_rows), 1))


def smooth(model: Model, history: Sequence[tuple[State, float]], last: State) -> list[State]:
    """The Rauch-Tung-Striebel smoother, on each filtered state and the time that followed it."""
    smoothed = [last]
    for state, dt in reversed(history):
        later = earlier = smoothed[-1]
        if dt > 0:
            moved, jacobian, noise = transition(model, state, dt)
            carried, noise = _carried(model, state, jacobian, noise, dt)
            if later.jolt.any():
                variances, axes = torch.linalg.eigh(later.jolt)
                jolt = axes * variances.clamp_min(0).sqrt().unsqueeze(1)
                noise = torch.cat(
                    (noise, torch.nn.functional.pad(jolt, (0, 0, 0, model.count - model.kinematic))), 2
                )
            gain = torch.cholesky_solve(carried @ state.root.mT, root_of_sum(carried, noise)).mT
            change = later.mean - moved.mean
            change[:, model.angle] += model.geometry.between(moved.reference, later.reference)
            mean = state.mean + (gain @ change.unsqueeze(-1)).squeeze(-1)
            root = root_of_sum(state.root - gain @ carried, gain @ noise, gain @ later.root)
            earlier = model.absorbed(state._replace(mean=mean, root=root))
        # A new start has another body frame, which says nothing about the old one.
        smoothed.append(chosen(state.starts == later.starts, earlier, state))
    return smoothed[::-1]
