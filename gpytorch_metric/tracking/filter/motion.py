"""How the state moves between scans, and the smoother that runs those moves backwards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...linalg.filtering import relaxation, root_of_sum
from .measurement import is_young
from .model import Model
from .state import Moment, State, chosen

# The share of the earlier corrections that the running sum keeps at each scan.
_PERSISTENCE = 0.7
# The step in an acceleration's logarithm for each unit of excess in that sum's square.
_ADAPTATION = 0.1
# The most excess that one scan counts for.
_MOST_EXCESS = 8.0
# A direction counts for that if a scan removes more than about this share of the rates' variance there.
_RIDGE = 1e-3


def transition(model: Model, state: State, dt: float) -> tuple[State, Tensor, Tensor]:
    """The state with its mean moved on by ``dt``; and the kinematic Jacobian and noise root."""
    size, root_dt = model.kinematic, math.sqrt(dt)
    terms = model.blocks.new_tensor(
        [[1, 1, dt, 0], [dt * root_dt / 3**0.5, root_dt / 2, 0, root_dt * 3**0.5 / 2]]
    )
    jacobian, noise = (terms @ model.blocks).view(2, size, size).unbind()
    scales = torch.addcmul(model.noise_otherwise, model.noise_per_size, model.motion.speed_scale(state))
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
    return model.motion.moved(
        model, state, state._replace(mean=mean, reference=reference), jacobian, noise, dt
    )


def adapted(model: Model, prior: State, state: State) -> State:
    """Raise each default acceleration if the scans keep correcting the rates one way, and else lower it.

    With the right acceleration the standardised corrections are white, and their running sum has variance 1.
    """
    if not model.settings.adaptive:
        return state
    rates, kinds = slice(model.pose, model.kinematic), model.kinds[: model.pose]
    before, after = (each.root[:, rates] @ each.root[:, rates].mT for each in (prior, state))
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
    if (shift := model.motion.size_shift(model, state)) is not None:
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
    kinematic, shared = torch.bmm(jacobian, rows).tensor_split([model.kinematic], 2)
    return moved._replace(
        root=torch.cat((torch.cat((root_of_sum(kinematic, noise), shared), 2), shape_rows), 1)
    )


def smoothed(model: Model, state: State, dt: float, later: State) -> State:
    """One step of the Rauch-Tung-Striebel smoother: a filtered state, given the smoothed one ``dt`` later."""
    # A new start has another body frame, which says nothing about the old one.
    continued = state.starts == later.starts
    if dt == 0:
        return chosen(continued, later, state)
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
    return chosen(continued, earlier._replace(categories=later.categories, sliding=later.sliding), state)


def smooth(model: Model, history: Sequence[Moment], last: State) -> list[State]:
    """A smoothed state for each moment, and ``last``."""
    states = [last]
    for state, dt, *_ in reversed(history):
        unstarted = last._replace(starts=torch.zeros_like(last.starts))
        states.append(unstarted if state is None else smoothed(model, state, dt, states[-1]))
    return states[::-1]
