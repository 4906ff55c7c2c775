"""The state that an object starts from: what the user gave, and the rest from its first points."""

from typing import NamedTuple

import torch
from torch import Tensor

from .measurement import update
from .scans import Scan, middle, padded
from .state import Model, Progress, State, chosen

# Standard deviations of position, angle and velocity, in sizes, radians and scan intervals.
_GIVEN = (0.05, 0.02, 0.1)
_GUESSED = (0.2, 0.3, 5.0)
_SPIN = 0.05
# Fewer points say too little about the size, so they are kept, and the object starts again with more.
_POINTS_TO_START = 5


class Given(NamedTuple):
    """What the user knows of each object at the first scan."""

    position: Tensor | None
    rotation: Tensor | None
    velocity: Tensor | None
    angular_velocity: Tensor | None
    size: Tensor | None
    covariance_root: Tensor | None

    def to(self, device: torch.device) -> "Given":
        return Given(*(None if value is None else value.to(device) for value in self))


def _principal_axes(model: Model, offsets: Tensor, shares: Tensor) -> Tensor:
    """The rotation whose x axis is along the longest extent."""
    axes = torch.linalg.eigh((offsets * shares).mT @ offsets).eigenvectors.flip(-1)
    if model.geometry.dim == 2:
        return model.geometry.facing(axes[..., 0])
    return torch.cat((axes[..., :2], torch.linalg.cross(axes[..., 0], axes[..., 1]).unsqueeze(-1)), -1)


def _first_state(model: Model, given: Given, scan: Scan, sure_of_rotation: bool = True) -> State:
    """The prior for a first scan."""
    geometry, objects, has_axes = model.geometry, len(scan.points), model.settings.has_axes
    given = given.to(scan.points.device)
    dim, identity, interval = geometry.dim, model.identity, model.interval or 1.0
    centre, shares = middle(scan)
    offsets = scan.points - centre[:, None]
    size = given.size
    if size is None:
        around = offsets
        if given.position is not None:
            few = scan.present.sum(-1)[:, None, None] < _POINTS_TO_START
            around = torch.where(
                few | (scan.sensor is not None), scan.points - given.position[:, None], offsets
            )
        size = (shares * torch.linalg.vector_norm(around, dim=-1, keepdim=True)).sum(1)
        if model.settings.interior == 1:
            size = size * ((dim + 1) / dim)
        elif scan.sensor is not None and given.position is None:
            # One side lies about half as far from its own middle as from the body's.
            size = size * 2
        size = torch.maximum(size, 3 * model.noise.sqrt())

    rotation = given.rotation
    if rotation is None:
        rotation = (
            _principal_axes(model, offsets, shares)
            if has_axes
            else identity[:dim, :dim].expand(objects, -1, -1)
        )
    angle, reference = geometry.from_rotation(rotation)

    position = given.position
    if position is None:
        position = centre
        if scan.sensor is not None and model.settings.interior < 1:
            towards = torch.nn.functional.normalize(scan.sensor - centre[:, None], dim=-1)
            depth = geometry.read(
                model.table[:, -2:-1], size.new_ones(objects, 1, 1), towards, angle, reference
            )
            position = centre - 0.8 * size * depth.radius * towards[:, 0]

    known = [value is not None for value in (given.position, given.rotation, given.velocity)]
    place, turn, speed = ((_GIVEN if flag else _GUESSED)[index] for index, flag in enumerate(known))
    turn = turn if sure_of_rotation else _GUESSED[1]
    if not has_axes and model.settings.motion != "nose":
        # Nothing tells the angle from the shape, so the first one is the definition of the body's axes.
        turn = 1e-3
    ones, zeros = torch.ones_like(angle), torch.zeros_like(position)
    deviations = (zeros + place * size, turn * ones, zeros + speed * size / interval, _SPIN * ones / interval)
    root = identity.repeat(objects, 1, 1)
    root[:, : model.kinematic, : model.kinematic] = (
        torch.diag_embed(torch.cat(deviations, -1))
        if given.covariance_root is None
        else given.covariance_root
    )
    velocity = zeros if given.velocity is None else given.velocity
    spin = 0 * ones if given.angular_velocity is None else given.angular_velocity
    mean = torch.cat(
        (position, angle, velocity, spin, zeros.new_zeros(objects, model.count - model.kinematic)), -1
    )
    seen = scan.present.sum(-1) > 0
    anchor = torch.where(seen[:, None], centre - position, 0)
    return State(
        mean,
        root,
        reference,
        size,
        anchor,
        torch.zeros_like(size),
        torch.full_like(seen, known[1]),
        (seen | (known[0] and given.size is not None)).long(),
        torch.ones_like(size),
        torch.zeros_like(size),
        size.new_zeros(objects, model.kinematic, model.kinematic),
    )


def _too_few(given: Given, points: dict[int, Tensor]) -> dict[int, Tensor]:
    needed = _POINTS_TO_START if given.size is None and given.position is None else 1
    return {index: own for index, own in points.items() if len(own) < needed}


def _own_points(scan: Scan) -> list[Tensor]:
    return [row[:count] for row, count in zip(scan.points, scan.present.sum(-1).long().tolist(), strict=True)]


def begin(model: Model, given: Given, scan: Scan) -> tuple[State, dict[int, Tensor]]:
    """The prior for a first scan, and no points yet for each object that will need more than these."""
    few = (
        {}
        if given.position is not None and given.size is not None
        else _too_few(given, dict(enumerate(_own_points(scan))))
    )
    return _first_state(model, given, scan), {index: points[:0] for index, points in few.items()}


def with_interval(progress: Progress, given: Given, dt: float) -> Progress:
    """Take the first time step as the typical one. Until then, the rates' priors assumed 1."""
    model, state = progress[:2]
    if model is None or state is None or model.interval is not None or dt == 0:
        return progress
    if given.covariance_root is None:
        rates = state.root[:, model.pose : model.kinematic] / dt
        state = state._replace(root=state.root.slice_scatter(rates, 1, model.pose, model.kinematic))
    return progress._replace(model=model.with_interval(dt), state=state)


def with_more_points(
    model: Model, given: Given, state: State, waiting: dict[int, Tensor], scan: Scan
) -> tuple[State, dict[int, Tensor]]:
    """Start the waiting objects that have new points again, from all their points so far."""
    new = _own_points(scan)
    pooled = [torch.cat((waiting[i], own)) if i in waiting else own for i, own in enumerate(new)]
    again = state.aligned.new_tensor([i in waiting and len(own) > 0 for i, own in enumerate(new)])
    # A given position is out of date by now.
    fresh = _first_state(model, given._replace(position=None), padded(pooled)._replace(sensor=scan.sensor))
    state = chosen(again, fresh._replace(starts=state.starts + 1), state)
    return state, _too_few(given._replace(position=None), {index: pooled[index] for index in waiting})


def afresh(model: Model, given: Given, state: State, scan: Scan) -> State:
    """The prior for a scan that the shape no longer suits. It keeps only the heading and the rates."""
    rotation = model.geometry.rotation(state.mean[:, model.angle], state.reference)
    if model.settings.has_axes and given.rotation is None:
        centre, shares = middle(scan)
        guess = _principal_axes(model, scan.points - centre[:, None], shares)
        rotation = torch.where(state.aligned[:, None, None], rotation, guess)
    known = Given(None, rotation, None, None, None if given.size is None else state.size, None)
    fresh = _first_state(model, known, scan, sure_of_rotation=False)
    rates = model.pose, model.kinematic
    mean = fresh.mean.slice_scatter(state.mean[:, slice(*rates)], 1, *rates)
    return fresh._replace(mean=mean, aligned=state.aligned, starts=state.starts + 1)


def relocated(model: Model, given: Given, state: State, scan: Scan) -> State:
    """The prior for a scan after so long a gap that only the shape is still known."""
    size, fresh = model.kinematic, afresh(model, given._replace(size=state.size), state, scan)
    mean, root = state.mean.clone(), state.root.clone()
    mean[:, : model.pose], mean[:, model.pose : size] = fresh.mean[:, : model.pose], 0
    root[:, :size] = fresh.root[:, :size]
    return state._replace(
        mean=mean, root=root, reference=fresh.reference, anchor=fresh.anchor, starts=fresh.starts
    )


def with_heading(model: Model, state: State, scan: Scan, weights: Tensor) -> State:
    """Start each object without a nose again, facing its velocity, once that is clear."""
    if state.aligned.all():
        return state
    velocity = state.mean[:, model.velocity]
    clear = torch.linalg.vector_norm(velocity, dim=-1) > 4 * torch.linalg.matrix_norm(
        state.root[:, model.velocity]
    )
    found = ~state.aligned & clear & (weights.sum(-1) > 0.5)
    if not found.any():
        return state
    given = Given(None, model.geometry.facing(velocity), velocity, None, state.size, None)
    prior = _first_state(model, given, scan, sure_of_rotation=False)._replace(starts=state.starts + 1)
    return chosen(found, update(model, prior, scan)[0], state)
