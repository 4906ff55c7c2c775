"""Which object each point of a scan belongs to."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...compute.sizes import chunk_entries, spans
from . import recovery
from .measurement import Residuals, is_young, overshoot, position_error, residuals, state_variance
from .model import Model
from .scans import densest, padded
from .state import State

# Up to this many clutter points may lie together on an outline by chance.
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

    if not model.body.is_sought:
        return labels

    # An object that has swerved out of its gate leaves more points unclaimed nearby than it got.
    claimed = torch.bincount(labels + 1, minlength=len(state.mean) + 1)[1:]
    spare = (labels < 0).nonzero()[:, 0]
    offsets = points[spare] - state.mean[:, None, model.position]
    near = torch.linalg.vector_norm(offsets, dim=-1) < recovery.reach(model, state)
    short_of_points = (near.sum(1) > claimed) & (state.starts > 0)
    for index in short_of_points.nonzero()[:, 0].tolist():
        rows = spare[near[index] & (labels[spare] < 0)]
        held = (labels == index).nonzero()[:, 0]
        labels[_after_manoeuvre(model, state.of(slice(index, index + 1)), points, held, rows)] = index
    return labels


def _likeliest(model: Model, state: State, found: Residuals) -> Tensor:
    """The likeliest object of each point. A cost is minus twice a log-density."""
    dim, size, variance = (
        model.axes.dim,
        state.size,
        found.variance + state_variance(found.design, state.root),
    )
    surprise = overshoot(model, found).square() / variance
    gated = (surprise <= model.settings.gate**2) & (state.starts > 0)[:, None]
    boundary = 2 * (dim - 1) * math.pi * size ** (dim - 1)
    on_outline = surprise + (2 * math.pi * variance).log() + 2 * boundary.log()

    # An outline that is rough or far off has no use as a curve, so the object counts as a Gaussian region.
    # Only the nearest of these competes for a point, or else the smallest would take its neighbours' points.
    vague = position_error(model, state)[1] | is_young(model, state)
    outside = torch.where(gated & vague, found.error, torch.inf)
    in_region = dim * ((1 + outside / size).clamp_min(0).square() + (2 * math.pi / dim * size.square()).log())
    cost = torch.where(vague, torch.where(outside == outside.amin(0), in_region, torch.inf), on_outline)
    return torch.where(gated.any(0), torch.where(gated, cost, torch.inf).argmin(0), -1)


def _after_manoeuvre(model: Model, state: State, points: Tensor, held: Tensor, spare: Tensor) -> Tensor:
    """The rows among ``spare`` that one object explains by a manoeuvre."""
    if len(spare) <= len(held):
        return spare[:0]
    group = spare[densest(padded([points[spare]]), model.body.outer_radius(model, state))[1][0]]
    if len(group) <= max(len(held), _CHANCE):
        return spare[:0]
    outcome = recovery.update(model, None, state, padded([points[torch.cat((group, held))]]))
    return group[
        (outcome.weights[0, : len(group)] > _COUNTED) & (outcome.state.manoeuvre != state.manoeuvre).any()
    ]
