"""Other explanations of a scan that the ordinary update explains badly. The likeliest one is kept.

A gate alone would take the points of an object that has swerved, or come out of hiding, for clutter.
"""

import math

import torch
from torch import Tensor

from ..linalg.filtering import root_of_sum
from . import measurement, starting
from .scans import Scan, middle
from .starting import Given
from .state import Model, Outcome, State, joined

# A scan is explained badly if its points count less than this share of the usual,
_POOR = 0.75
# or if it moves the object by this many times the prediction's root mean square error.
_SURPRISING = 2.5
# Fewer points fit an outline by chance.
_POINTS_TO_MOVE, _POINTS_TO_START = 3, 10
# A manoeuvre may reverse the velocity, and go this many sizes and standard deviations further.
_REACH = 4.0
# The least manoeuvre, in sizes; and the standard deviation of a sudden turn, in radians.
_SHIFT, _TURN = 0.3, 0.5
# Minus the logarithms of the prior odds against the ordinary update.
_ELSEWHERE, _MANOEUVRE, _NEW_SHAPE = 2.0, 4.0, 10.0
# A new shape must explain this share of the boundary points.
_CLEAN = 0.85


def update(model: Model, given: Given | None, prior: State, scan: Scan) -> Outcome:
    """Condition on a scan, and look again for each object that it does not suit.

    :param given: What a new start would know; without it there is none.
    """
    outcome = measurement.update(model, prior, scan)
    count = scan.present.sum(-1, keepdim=True)
    step = torch.linalg.vector_norm(
        (outcome.state.mean - prior.mean)[:, model.position], dim=-1, keepdim=True
    )
    deviation = _deviation(model, prior, model.position)
    suspect = _is_poor(prior, count, outcome) | (step > _SURPRISING * deviation)
    # After a gap, the points may be from another part of the body than the last ones.
    suspect |= (deviation > measurement.UNSETTLED * prior.size) & (prior.seen > 2 * count)
    if not suspect.any():
        return outcome
    rows = (suspect & (count >= _POINTS_TO_MOVE) & (prior.seen > 0))[:, 0].nonzero()[:, 0]
    if not len(rows):
        return outcome
    best = _likeliest(model, given, prior.of(rows), scan.of(rows), outcome.of(rows))
    order = torch.arange(len(count), device=rows.device)
    return joined([outcome, best]).of(order.index_put((rows,), order[: len(rows)] + len(order)))


def reach(model: Model, state: State) -> Tensor:
    """How far from the prediction a manoeuvre may take each object, ``(B, 1)``."""
    speed = torch.linalg.vector_norm(state.mean[:, model.velocity], dim=-1, keepdim=True)
    return _REACH * (state.size + measurement.position_doubt(model, state)[0]) + 2 * speed * (
        model.interval or 0.0
    )


def _is_poor(prior: State, count: Tensor, outcome: Outcome) -> Tensor:
    return outcome.weights.sum(-1, keepdim=True) < _POOR * prior.usual * count


def _deviation(model: Model, state: State, part: slice) -> Tensor:
    """The root mean square error ``(B, 1)`` of a part of the kinematics, if the shape were known."""
    return torch.linalg.matrix_norm(state.root[:, part, : model.kinematic]).unsqueeze(-1)


def _jolted(model: Model, state: State, shift: Tensor, turn: float) -> State:
    """The prior after a manoeuvre of about this size. The rates widen in proportion to the pose."""
    size = model.kinematic
    own = state.root[:, :size, :size]
    lengths = (torch.arange(size, device=own.device) % model.pose < model.geometry.dim)[:, None]
    linear = own * lengths * (shift / _deviation(model, state, model.position)).unsqueeze(-1)
    angular = own * ~lengths * (turn / _deviation(model, state, model.angle)).unsqueeze(-1)
    root = state.root.clone()
    root[:, :size, :size] = root_of_sum(own, linear, angular)
    return state._replace(root=root, jolt=state.jolt + linear @ linear.mT + angular @ angular.mT)


def _likeliest(model: Model, given: Given | None, prior: State, scan: Scan, ordinary: Outcome) -> Outcome:
    objects, young = len(prior.mean), measurement.is_young(model, prior)
    here, centre = prior.mean[:, model.position], middle(scan)[0]
    farthest, count = reach(model, prior), scan.present.sum(-1, keepdim=True)
    outcomes, scores = [ordinary], [ordinary.log_likelihood]

    def distance(position: Tensor) -> Tensor:
        return torch.linalg.vector_norm(position - here, dim=-1, keepdim=True)

    def consider(outcome: Outcome, penalty: float, allowed: Tensor) -> None:
        allowed = allowed & (distance(outcome.state.mean[:, model.position]) < farthest)
        outcomes.append(outcome._replace(log_likelihood=outcome.log_likelihood - penalty))
        scores.append(torch.where(allowed[:, 0], outcomes[-1].log_likelihood, -math.inf))

    def best() -> Outcome:
        index = torch.stack(scores).argmax(0)
        return joined(outcomes).of(index * objects + torch.arange(objects, device=index.device))

    # The points may be from the same part of the body as the last ones, or from all of it.
    same_part = centre - prior.anchor
    if young.any():
        jolted = _jolted(model, prior, distance(same_part).maximum(_SHIFT * prior.size), 0.0)
        outcome = measurement.update(model, jolted, scan)
        consider(outcome, _MANOEUVRE, young & ~_is_poor(prior, count, outcome))
    if not young.all():
        guesses = [(prior, here, 0.0, _ELSEWHERE)]
        for position in (here, same_part, centre):
            shift = distance(position).maximum(_SHIFT * prior.size)
            guesses.append((_jolted(model, prior, shift, 0.0), position, 0.0, _MANOEUVRE))
        turned = _jolted(model, prior, shift, _TURN)
        for angle in (0.0, -1.0, 1.0) if model.geometry.dim == 2 else (0.0,):
            guesses.append((turned, centre, angle, 2 * _MANOEUVRE))
        priors = State(*map(torch.cat, zip(*(guess[0] for guess in guesses), strict=True)))
        start = priors.mean.clone()
        start[:, model.position] = torch.cat([guess[1] for guess in guesses])
        start[:, model.angle] += start.new_tensor([guess[2] for guess in guesses]).repeat_interleave(objects)[
            :, None
        ]
        rows = torch.arange(len(start), device=start.device)
        found = measurement.update(model, priors, scan.of(rows % objects), start)
        for guess, own in zip(guesses, rows.split(objects), strict=True):
            outcome = found.of(own)
            consider(outcome, guess[3], ~young & ~_is_poor(prior, count, outcome))

    misshapen = _is_poor(prior, count, best()) & (count >= _POINTS_TO_START)
    # Points that fill a body look no different from clutter.
    if given is not None and model.settings.interior < 1 and misshapen.any():
        fresh = starting.afresh(model, given, prior, scan)
        # At full precision, a new outline passes through the points of an object but not through clutter.
        trial = measurement.update(model, fresh._replace(seen=fresh.seen + math.inf), scan, fresh.mean)
        clean = trial.weights.sum(-1, keepdim=True) > _CLEAN * (1 - model.settings.interior) * count
        outcome = measurement.update(model, fresh, scan)
        consider(outcome._replace(log_likelihood=trial.log_likelihood), _NEW_SHAPE, misshapen & clean)
    return best()
