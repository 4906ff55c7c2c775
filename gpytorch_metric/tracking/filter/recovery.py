"""Other explanations of a scan without a sensor that the update explains badly. The likeliest one is kept.

A gate alone would take the points of an object that has swerved, or come out of hiding, for clutter.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import measurement, starting
from .model import Model
from .scans import Scan, densest
from .state import Given, Outcome, State, chosen, joined, stacked

# A scan is explained badly if its points count less than this share of the usual.
_POOR = 0.75
# A scan is surprising if it moves the object by this many times the prediction's root mean square error.
_SURPRISING = 2.5
# The fewest points that may move an object far. Fewer can fit by chance.
_POINTS_TO_MOVE = 3
# The fewest points that may give an object a new shape.
_POINTS_TO_START = 10
# A body that is free to move can be fitted to about this many points of clutter.
_BEYOND_CHANCE = 6.0
# With each scan that is set aside, an object is expected to give fewer points by this factor.
_FADING = 0.97
# That factor if all of the scan's few points fit the outline.
_FADING_IF_ALL_FIT = 0.5
# A manoeuvre may reverse the velocity, and go this many sizes and standard deviations further.
_REACH = 4.0
# A prediction that is off by this many sizes says nothing, and would drown the scan in rounding.
_LOST_SIZES = 1e3
# The least manoeuvre, in sizes.
_SHIFT = 0.3
# In radians, the standard deviation of a sudden turn.
_TURN = 0.5
# The log-odds against another part of the body being in view.
_ELSEWHERE = 2.0
# The log-odds against a manoeuvre.
_MANOEUVRE = 4.0
# The log-odds against the shape being wrong.
_NEW_SHAPE = 10.0
# A new shape must explain this share of the boundary points.
_CLEAN = 0.85
# Points that spread over less than this many sizes are not enough to move an object far.
_LEAST_EXTENT = 0.2


def update(model: Model, given: Given | None, prior: State, scan: Scan) -> Outcome:
    """Condition on a scan, and look again for each object that it does not suit.

    :param given: What a new start would know; without it there is none.
    """
    outcome = measurement.update(model, prior, scan)
    count = scan.present.sum(-1, keepdim=True)
    step = _distance(model, prior, outcome.state.mean[:, model.position])
    deviation = _deviation(model, prior, model.position)
    misfit = _is_poor(prior, count, outcome) | (step > _SURPRISING * deviation)
    # After a gap, the points may be from another part of the body than the last ones.
    suspect = misfit | (deviation > measurement.UNSETTLED * prior.size)
    if not suspect.any():
        return outcome
    lost = (deviation > _LOST_SIZES * prior.size) & (count > 0)
    if given is not None and lost.any():
        prior = chosen(lost, starting.relocated(model, given, prior, scan), prior)
        outcome = measurement.update(model, prior, scan)
    # The second scan is uncertain only because the velocity is unknown, which the ordinary update handles.
    rows = (suspect & (misfit | lost | (prior.seen > 2 * count)) & (count > 0) & (prior.seen > 0))[
        :, 0
    ].nonzero()[:, 0]
    if not len(rows):
        return outcome
    best = _likeliest(model, given, prior.of(rows), scan.of(rows), outcome.of(rows))
    order = torch.arange(len(count), device=rows.device)
    return joined([outcome, best]).of(order.index_put((rows,), order[: len(rows)] + len(order)))


def reach(model: Model, state: State) -> Tensor:
    """How far from the prediction a manoeuvre may take each object, ``(B, 1)``."""
    speed = torch.linalg.vector_norm(state.mean[:, model.velocity], dim=-1, keepdim=True)
    reversal = 2 * speed * (model.interval or 0.0)
    return reversal + _REACH * (state.size + measurement.position_error(model, state)[0])


def _is_poor(prior: State, count: Tensor, outcome: Outcome) -> Tensor:
    return outcome.weights.sum(-1, keepdim=True) < _POOR * prior.mean_weight * count


def _has_enough_hits(prior: State, outcome: Outcome) -> Tensor:
    return outcome.weights.sum(-1, keepdim=True) > (_POOR * prior.hits).clamp_min(_BEYOND_CHANCE)


def _is_found(prior: State, count: Tensor, outcome: Outcome) -> Tensor:
    """Whether the object explains most of the scan or, amid clutter, about as many points as usual."""
    return ~_is_poor(prior, count, outcome) | _has_enough_hits(prior, outcome)


def _extent(scan: Scan, weights: Tensor) -> Tensor:
    """The root mean square distance ``(B, 1)`` of the points that count from their mean."""
    shares = (weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)).unsqueeze(-1)
    offsets = scan.points - (shares * scan.points).sum(1, keepdim=True)
    return (shares * offsets.square()).sum((1, 2)).sqrt()[:, None]


def _deviation(model: Model, state: State, part: slice) -> Tensor:
    """The root mean square error ``(B, 1)`` of a part of the kinematics, if the shape were known."""
    return torch.linalg.matrix_norm(state.root[:, part, : model.kinematic]).unsqueeze(-1)


def _widened(model: Model, state: State, shift: Tensor, turn: float) -> State:
    """The prior after a manoeuvre of about this size. The rates widen in proportion to the pose."""
    size = model.kinematic
    root = state.root[:, :size, :size]
    lengths = (torch.arange(size, device=root.device) % model.pose < model.axes.dim)[:, None]
    linear = root * lengths * (shift / _deviation(model, state, model.position)).unsqueeze(-1)
    angular = root * ~lengths * (turn / _deviation(model, state, model.angle)).unsqueeze(-1)
    return state.widened(linear, angular)


def _distance(model: Model, prior: State, position: Tensor) -> Tensor:
    return torch.linalg.vector_norm(position - prior.mean[:, model.position], dim=-1, keepdim=True)


def _moves(model: Model, prior: State, scan: Scan) -> Iterator[tuple[Outcome, float, Tensor]]:
    """The present shape in other places: each outcome, its penalty, and the objects that it applies to."""
    young, here = measurement.is_young(model, prior), prior.mean[:, model.position]
    centre = densest(scan, model.body.outer_radius(model, prior))[0]
    # The points may be from the same part of the body as the last ones, or from all of it.
    same_part = centre - prior.anchor

    def widened(position: Tensor, turn: float = 0.0) -> State:
        return _widened(model, prior, _distance(model, prior, position).maximum(_SHIFT * prior.size), turn)

    if young.any():
        yield measurement.update(model, widened(same_part), scan), _MANOEUVRE, young
    if young.all():
        return
    guesses = [(prior, here, 0.0, _ELSEWHERE)]
    guesses += [(widened(position), position, 0.0, _MANOEUVRE) for position in (here, same_part, centre)]
    turned, angles = widened(centre, _TURN), (0.0, -1.0, 1.0) if model.axes.dim == 2 else (0.0,)
    guesses += [(turned, centre, angle, 2 * _MANOEUVRE) for angle in angles]
    priors, positions, turns, penalties = zip(*guesses, strict=True)
    together = stacked(priors)
    start = together.mean.clone()
    start[:, model.position] = torch.cat(positions)
    start[:, model.angle] += start.new_tensor(turns).repeat_interleave(len(here))[:, None]
    rows = torch.arange(len(start), device=start.device)
    found = measurement.update(model, together, scan.of(rows % len(here)), start)
    for each, penalty in zip(rows.split(len(here)), penalties, strict=True):
        yield found.of(each), penalty, ~young


def _new_shape(model: Model, given: Given, prior: State, scan: Scan) -> tuple[Outcome, Tensor]:
    """A new start from this scan, and whether the scan looks like one object."""
    fresh = starting.restarted(model, given, prior, scan)
    # At full precision, a new outline passes through the points of an object but not through clutter.
    trial = measurement.update(model, fresh._replace(seen=fresh.seen + math.inf), scan, fresh.mean)
    clean = trial.weights.sum(-1) > _CLEAN * (1 - model.settings.interior) * scan.present.sum(-1)
    return measurement.update(model, fresh, scan)._replace(log_likelihood=trial.log_likelihood), clean[
        :, None
    ]


def _likeliest(model: Model, given: Given | None, prior: State, scan: Scan, best: Outcome) -> Outcome:
    count, young = scan.present.sum(-1, keepdim=True), measurement.is_young(model, prior)
    enough, farthest = count >= _POINTS_TO_MOVE, reach(model, prior)

    def better(best: Outcome, other: Outcome, penalty: float, allowed: Tensor) -> Outcome:
        other = other._replace(log_likelihood=other.log_likelihood - penalty)
        near = _distance(model, prior, other.state.mean[:, model.position]) < farthest
        return other.where(
            (allowed & enough & near)[:, 0] & (other.log_likelihood > best.log_likelihood), best
        )

    # An object that got its usual number of points may only move so that it keeps them. Any other may move
    # far only to points that are spread out, since a small cluster such as a pole fits any outline.
    seen = ~young & _has_enough_hits(prior, best)
    ordinary, held = best.state, best.weights
    for outcome, penalty, allowed in _moves(model, prior, scan):
        step = _distance(model, ordinary, outcome.state.mean[:, model.position])
        keeps_points = held.minimum(outcome.weights).sum(-1, keepdim=True) > _POOR * held.sum(
            -1, keepdim=True
        )
        spread_out = _extent(scan, outcome.weights) > _LEAST_EXTENT * prior.size
        credible = young | torch.where(seen, keeps_points, (step < prior.size) | spread_out)
        best = better(best, outcome, penalty, allowed & credible & _is_found(prior, count, outcome))

    misshapen = _is_poor(prior, count, best) & (count >= (prior.hits / 2).clamp_min(_POINTS_TO_START))
    # After a gap a poor fit is put down to the position. With filled bodies, a new shape cannot be told from
    # clutter, so none is tried.
    misshapen = misshapen & (young | ~measurement.position_error(model, prior)[1])
    if given is not None and model.settings.interior < 1 and misshapen.any():
        outcome, clean = _new_shape(model, given, prior, scan)
        best = better(best, outcome, _NEW_SHAPE, misshapen & clean)

    # While an object is hidden, its gate widens until some clutter fits. So a scan in which far fewer points
    # fit than before is taken to be clutter.
    hits = best.weights.sum(-1, keepdim=True)
    hidden = ~young & (hits < (prior.hits / 3).clamp_max(_BEYOND_CHANCE))
    fading = torch.where(
        enough & ~_is_poor(prior, count, best), _FADING_IF_ALL_FIT, torch.full_like(hits, _FADING)
    )
    as_clutter = (count * measurement.clutter_density(model, prior).log())[:, 0]
    missed = Outcome(prior._replace(hits=prior.hits * fading), torch.zeros_like(best.weights), as_clutter)
    return missed.where(hidden[:, 0], best)
