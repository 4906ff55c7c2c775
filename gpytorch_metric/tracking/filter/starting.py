"""The state that an object starts from: what the user gave, and the rest from its first points."""

import torch
from torch import Tensor

from ...linalg.filtering import RootGaussian
from .model import Model, Progress
from .scans import Scan, middle, padded
from .state import Given, State, chosen

# Standard deviations of position, angle and velocity, in sizes, radians and scan intervals.
_GIVEN = (0.05, 0.02, 0.1)
_GUESSED = (0.2, 0.3, 5.0)
# The standard deviation of the first angular velocity, in radians for each scan interval.
_SPIN = 0.05
# Fewer points say too little about the size, so they are kept, and the object starts again with more.
_POINTS_TO_START = 5
# First steps that together are this many times shorter than the next were a lag between sensors.
_STAGGERED = 4.0
# In seconds, the longest such lag.
_LONGEST_LAG = 0.02
# In seconds, the interval of the slowest sensor that such a lag is looked for with.
_SLOWEST = 2.0


def _principal_axes(model: Model, offsets: Tensor, shares: Tensor) -> Tensor:
    """The rotation whose x axis is along the longest extent."""
    axes = torch.linalg.eigh((offsets * shares).mT @ offsets).eigenvectors.flip(-1)
    if model.axes.dim == 2:
        return model.axes.facing(axes[..., 0])
    return torch.cat((axes[..., :2], torch.linalg.cross(axes[..., 0], axes[..., 1]).unsqueeze(-1)), -1)


def first_state(model: Model, given: Given, scan: Scan, sure_of_rotation: bool = True) -> State:
    """The prior of an unknown shape for a first scan."""
    axes, objects, has_axes = model.axes, len(scan.points), model.settings.has_axes
    given = given.to(scan.points.device)
    dim, identity, interval = axes.dim, model.identity, model.interval or 1.0
    centre, shares = middle(scan)
    offsets = scan.points - centre[:, None]
    size = None if given.size is None else given.size.expand(objects, 1)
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
            # One side lies about half as far from its part middle as from the body's.
            size = size * 2
        size = torch.maximum(size, 3 * model.noise.sqrt())

    rotation = given.rotation
    if rotation is None:
        rotation = (
            _principal_axes(model, offsets, shares)
            if has_axes
            else identity[:dim, :dim].expand(objects, -1, -1)
        )
    angle, reference = axes.from_rotation(rotation)

    position = given.position
    if position is None:
        position = centre
        if scan.sensor is not None and model.settings.interior < 1:
            towards = torch.nn.functional.normalize(scan.sensor - centre[:, None], dim=-1)
            depth = axes.read(model.table[:, -2:-1], size.new_ones(objects, 1, 1), towards, angle, reference)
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
    aligned, started = torch.full_like(seen, known[1]), seen | (known[0] and given.size is not None)
    return State.at_start(
        RootGaussian(mean, root), model.kinematic, reference, size, anchor, aligned, started, {}
    )


def _too_few(model: Model, given: Given, points: dict[int, Tensor]) -> dict[int, Tensor]:
    knows_size = model.body.knows_size or given.size is not None or given.position is not None
    needed = 1 if knows_size else _POINTS_TO_START
    return {index: part for index, part in points.items() if len(part) < needed}


def _points_of_each(scan: Scan) -> list[Tensor]:
    return [row[:count] for row, count in zip(scan.points, scan.present.sum(-1).long().tolist(), strict=True)]


def begin(model: Model, given: Given, scan: Scan) -> tuple[State, dict[int, Tensor]]:
    """The prior for a first scan, and no points yet for each object that will need more than these."""
    few = (
        {}
        if given.position is not None and given.size is not None
        else _too_few(model, given, dict(enumerate(_points_of_each(scan))))
    )
    return model.body.first_state(model, given, scan), {index: points[:0] for index, points in few.items()}


def with_interval(progress: Progress, given: Given, dt: float) -> Progress:
    """Take the first time step as the typical one, unless it turns out to be the lag between two sensors."""
    model, state = progress[:2]
    if model is None or state is None or model.settings.interval is not None or dt == 0:
        return progress
    rates = slice(model.pose, model.kinematic)
    if model.interval is None:
        # Until now the priors of the rates assumed an interval of 1.
        if given.covariance_root is None:
            root = state.root.slice_scatter(state.root[:, rates] / dt, 1, rates.start, rates.stop)
            state = state._replace(root=root)
    elif model.interval < _LONGEST_LAG and _STAGGERED * (progress.time - progress.start_time) < dt < _SLOWEST:
        # The priors of the rates were far too wide, so the right ones enter as measurements.
        speed = (_GUESSED if given.velocity is None else _GIVEN)[2] * state.size
        deviations = torch.cat((speed, torch.full_like(speed, _SPIN)), -1) @ model.kinds[rates].mT / dt
        expected = torch.zeros_like(state.mean)
        for part, value in ((model.velocity, given.velocity), (model.spin, given.angular_velocity)):
            expected[:, part] = 0.0 if value is None else value.to(expected)
        errors = (expected - state.mean)[:, rates]
        state = model.absorbed(state.conditioned(model.identity[rates], errors, deviations.square())[0])
    else:
        return progress
    return progress._replace(model=model.with_interval(dt), state=state)


def with_more_points(
    model: Model, given: Given, state: State, waiting: dict[int, Tensor], scan: Scan
) -> tuple[State, dict[int, Tensor]]:
    """Start the waiting objects that have new points again, from all their points so far."""
    new = _points_of_each(scan)
    pooled = [torch.cat((waiting[i], part)) if i in waiting else part for i, part in enumerate(new)]
    again = state.aligned.new_tensor([i in waiting and len(part) > 0 for i, part in enumerate(new)])
    # A given position is out of date by now.
    so_far = scan if model.body.knows_size else padded(pooled)._replace(viewpoint=scan.viewpoint)
    fresh = model.body.first_state(model, given._replace(position=None), so_far)
    state = chosen(again, fresh._replace(starts=state.starts + 1), state)
    return state, _too_few(model, given._replace(position=None), {index: pooled[index] for index in waiting})


def restarted(model: Model, given: Given, state: State, scan: Scan) -> State:
    """The prior for a scan that the shape no longer suits. It keeps only the heading and the rates."""
    rotation = model.rotation(state)
    if model.settings.has_axes and given.rotation is None:
        centre, shares = middle(scan)
        guess = _principal_axes(model, scan.points - centre[:, None], shares)
        rotation = torch.where(state.aligned[:, None, None], rotation, guess)
    known = Given(None, rotation, None, None, None if given.size is None else state.size, None)
    fresh = first_state(model, known, scan, sure_of_rotation=False)
    rates = model.pose, model.kinematic
    mean = fresh.mean.slice_scatter(state.mean[:, slice(*rates)], 1, *rates)
    return fresh._replace(mean=mean, aligned=state.aligned, starts=state.starts + 1)


def relocated(model: Model, given: Given, state: State, scan: Scan) -> State:
    """The prior for a scan after so long a gap that only the shape is still known."""
    size, fresh = model.kinematic, restarted(model, given._replace(size=state.size), state, scan)
    mean, root = state.mean.clone(), state.root.clone()
    mean[:, : model.pose], mean[:, model.pose : size] = fresh.mean[:, : model.pose], 0
    root[:, :size] = fresh.root[:, :size]
    return state._replace(
        mean=mean, root=root, reference=fresh.reference, anchor=fresh.anchor, starts=fresh.starts
    )
