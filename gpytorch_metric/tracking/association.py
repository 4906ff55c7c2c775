"""Which object each point of a scan belongs to."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..linalg.sizes import chunk_entries, spans
from . import recovery
from .measurement import Residuals, is_young, overshoot, position_doubt, residuals, spread
from .scans import padded
from .state import Model, State

# The search for a group among unclaimed points starts from at most this many of them.
_SEEDS = 64
# So many clutter points may lie together on an outline by chance.
_CHANCE = 4
# The weight of a point at the edge of the gate.
_COUNTED = 1 / 17


def against(model: Model, state: State, points: Tensor, filled: bool) -> Iterator[Residuals]:
    """The residuals of the same points against every object, a chunk at a time."""
    for rows in spans(0, max(len(points), 1), chunk_entries(points.device) // 4 // state.mean.numel()):
        yield residuals(model, state, state.mean, points[rows] - state.mean[:, None, model.position], filled)


def assign(model: Model, state: State, points: Tensor) -> Tensor:
    """The likeliest object of each point, or -1."""
    chunks = against(model, state, points, model.settings.interior == 1)
    labels = torch.cat([_likeliest(model, state, found) for found in chunks])

    # An object that has swerved out of its gate leaves more points unclaimed nearby than it got.
    claimed = torch.bincount(labels + 1, minlength=len(state.mean) + 1)[1:]
    spare = (labels < 0).nonzero()[:, 0]
    offsets = points[spare] - state.mean[:, None, model.position]
    near = torch.linalg.vector_norm(offsets, dim=-1) < recovery.reach(model, state)
    starved = (near.sum(1) > claimed) & (state.starts > 0)
    for index in starved.nonzero()[:, 0].tolist():
        rows = spare[near[index] & (labels[spare] < 0)]
        own = (labels == index).nonzero()[:, 0]
        labels[_after_manoeuvre(model, state.of(slice(index, index + 1)), points, own, rows)] = index
    return labels


def _likeliest(model: Model, state: State, found: Residuals) -> Tensor:
    """Each cost is minus twice the log-density of a point."""
    dim, started = model.geometry.dim, (state.starts > 0)[:, None]
    variance = found.variance + spread(found, state.root)
    surprise = overshoot(model, found).square() / variance
    boundary = 2 * (dim - 1) * math.pi * state.size ** (dim - 1)
    on_outline = surprise + (2 * math.pi * variance).log() + 2 * boundary.log()

    # An outline that is vague or far off says little, so such an object counts as a Gaussian blob. All its
    # points share one displacement, which need not exceed the distance to the nearest object.
    doubt, lost = position_doubt(model, state)
    distance = found.error + found.radius
    nearest = torch.where(started, distance, torch.inf).amin(0)
    blur = (state.size.square() + doubt.minimum(nearest).square()) / dim
    in_blob = distance.square() / blur + dim * (2 * math.pi * blur).log()

    cost = torch.where(lost | is_young(model, state), in_blob, on_outline)
    gated = (surprise <= model.settings.gate**2) & started
    return torch.where(gated.any(0), torch.where(gated, cost, torch.inf).argmin(0), -1)


def _after_manoeuvre(model: Model, state: State, points: Tensor, own: Tensor, spare: Tensor) -> Tensor:
    """Those of the rows ``spare`` that one object explains by a manoeuvre."""
    if len(spare) <= len(own):
        return spare[:0]
    seeds = points[spare[:: math.ceil(len(spare) / _SEEDS)]]
    radii = state.mean[0, model.kinematic :] @ model.table[:, :-2].mT + model.table[:, -2]
    together = torch.linalg.vector_norm(seeds[:, None] - points[spare], dim=-1) < 2 * radii.max() * state.size
    group = spare[together[together.sum(1).argmax()]]
    if len(group) <= max(len(own), _CHANCE):
        return spare[:0]
    outcome = recovery.update(model, None, state, padded([points[torch.cat((group, own))]]))
    return group[(outcome.weights[0, : len(group)] > _COUNTED) & (outcome.state.jolt != state.jolt).any()]
