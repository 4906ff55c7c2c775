"""Points as radial residuals, and the iterated update on a scan that may come from all sides of the body."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.sizes import spans, tile_entries
from ...linalg.filtering import RootGaussian, updated_mean
from ...special.normal import log_normal
from .geometry import TINY
from .model import Model
from .scans import Scan, middle
from .state import Outcome, State, joined

# No outline is known better than this share of its size, however precise the sensor.
_RESOLUTION = 0.003
# A position that is less sure than this share of the size may be too far off to linearise at.
UNSETTLED = 0.4
# The iterations that refine the pose of an object that its prediction has lost.
_SETTLING_ITERATIONS = 4
# A shape is too vague to linearise at until it has had this many points per basis direction.
_YOUNG = 3.0
# After this many points per basis direction, a scan hardly moves the shape.
_KNOWN = 20.0
# The mean weight of the points from which a shape counts as right.
_WELL_EXPLAINED = 0.85
# The newest scan's share in the running mean weight of a point.
_MEMORY = 0.1
# The least error of a scan's middle as a measure of the position, in sizes.
_ROUGH = 0.1
# A middle that is this many standard deviations from the prediction is not used.
_PLAUSIBLE = 4.0
# The share of points that is taken to be clutter in the likelihood, spread over one size of range.
_CLUTTER = 0.01
# A batch is updated in parts of this many tiles, which stay in the cache.
_TILES = 4
# The first points count as noisier by this many prior variances of the radius, so that clutter among
# them cannot become a feature that the pose then locks on to.
_EARLY_NOISE = 3.0
# The rate at which that noise decays with the points per basis direction.
_EARLY_RATE = 1.2


class Residuals(NamedTuple):
    """Each point's distance beyond the place where it is expected, along its ray from the centre."""

    #: ``(B, M)``
    error: Tensor
    #: ``(B, M, N)``, minus the error's derivative in the state.
    design: Tensor
    #: ``(B, M)``, the error's variance at a known state.
    variance: Tensor
    #: ``(B, M)``, the share of the variance that is the shape between the basis directions.
    rest: Tensor
    #: ``(B, M)``, the expected distance from the centre.
    radius: Tensor
    #: ``(B, M, dim)``, the outward normal, scaled to be the error's derivative in the point.
    normal: Tensor


def residuals(
    model: Model,
    state: State,
    mean: Tensor,
    offsets: Tensor,
    filled: bool = False,
    rigid: bool = False,
    noise: Tensor | None = None,
) -> Residuals:
    """Linearise at ``mean``, for points at ``offsets`` from its centre.

    :param filled: Whether the points fill the body evenly, so that their share of the radius is Beta(dim, 1).
    :param rigid: Whether the design is to hold the pose's columns only.
    :param noise: See ``Scan``.
    """
    dim, offsets, stretch = model.axes.dim, offsets + TINY, model.body.stretches(model, state, mean)
    unit = state.size * (dim / (dim + 1)) if filled else state.size
    distance = torch.linalg.vector_norm(offsets, dim=-1, keepdim=True)
    rays = offsets / distance
    if stretch is not None:
        # The GP lives on the body before it is stretched. `gain` is what each ray's length gains by that.
        rotation = model.axes.rotation(mean[:, model.angle], state.reference)
        stretches, stretch_slopes = stretch
        unstretch, body_rays = (rotation / stretches[:, None]) @ rotation.mT, rays @ rotation
        rays = rays @ unstretch
        gain = 1 / torch.linalg.vector_norm(rays, dim=-1, keepdim=True)
        rays = rays * gain
    coefficients = torch.cat((mean, model.last_coefficients.expand(len(mean), 2)), -1) * unit
    values, radius, slope, turn = model.axes.read(
        model.wide_table,
        coefficients.unsqueeze(-1),
        rays,
        mean[:, model.angle],
        state.reference,
        -1 if rigid else 0,
    )
    if stretch is not None:
        normal = (rays - slope / radius.maximum(_RESOLUTION * unit).unsqueeze(-1)) @ unstretch * gain
        radius, unit = radius * gain[..., 0], unit * gain[..., 0]
        arms, body_normal = body_rays * radius.unsqueeze(-1), normal @ rotation
        turn = model.axes.moment(arms, body_normal)
    else:
        # Inside the body the exact derivative grows without bound towards the centre, and would pin it there.
        normal = torch.addcdiv(rays, slope, torch.maximum(distance, radius.unsqueeze(-1)), value=-1)
    rest = (values[..., -1] + _RESOLUTION**2) * unit.square()
    if rigid:
        design = torch.cat((normal, turn), -1)
    else:
        design = values.mul_(unit.unsqueeze(-1))[..., :-2]
        design[..., model.position], design[..., model.angle] = normal, turn
        if stretch is not None:
            design[..., model.stretch] = arms * body_normal * (stretch_slopes / stretches)[:, None]
    variance = rest + noise_along(model, normal, noise)
    if filled:
        unsure = (design[..., model.kinematic :] @ state.root[:, model.kinematic :]).square().sum(-1)
        variance = variance + (radius.square() + unsure + rest) / (dim * (dim + 2))
    return Residuals(distance.squeeze(-1) - radius, design, variance, rest, radius, normal)


def noise_along(model: Model, directions: Tensor, noise: Tensor | None) -> Tensor:
    """The variance of each point's inner product with its direction."""
    if noise is None:
        return torch.linalg.vector_norm(directions, dim=-1).square() * model.noise
    return (noise * directions.unsqueeze(-1) * directions.unsqueeze(-2)).sum((-2, -1))


def state_variance(design: Tensor, root: Tensor) -> Tensor:
    """The variance that an uncertain state adds to each error."""
    return torch.linalg.vector_norm(design @ root, dim=-1).square()


def explained(design: Tensor, change: Tensor) -> Tensor:
    """The part of each error that a change of the state accounts for."""
    # A batch of rows times matrices is five times faster than one of matrices times columns.
    return torch.bmm(change.unsqueeze(1), design.mT).squeeze(1)


def overshoot(model: Model, found: Residuals) -> Tensor:
    """The part of each error that no point on or, if there are such, in the body explains."""
    if model.settings.interior == 1:
        return (found.error - found.radius / model.axes.dim).clamp_min(0)
    return found.error.clamp_min(0) if model.settings.interior else found.error


def _weights(model: Model, state: State, scan: Scan, found: Residuals, variance: Tensor) -> Tensor:
    """How far each point is what the residual takes it for, rather than clutter or roof."""
    settings = model.settings
    surprise = (overshoot(model, found) if settings.interior == 1 else found.error).square() / variance
    # With a sharp gate, a part of the outline that is wrong would reject the points that can correct it.
    weights = scan.present / ((surprise * (2 / settings.gate) ** 2).square() + 1)
    if 0 < settings.interior < 1:
        boundary = torch.exp(-0.5 * surprise) * (2 * math.pi * variance).rsqrt() * (1 - settings.interior)
        inside = torch.special.ndtr(-found.error * variance.rsqrt()) * settings.interior / state.size
        weights = weights * boundary / (boundary + inside + TINY / state.size)
    return weights


def _weighed(
    model: Model, state: State, scan: Scan, mean: Tensor, first: bool
) -> tuple[Residuals, Tensor, Tensor | None]:
    """The residuals under the prior when linearised at ``mean``, their weights, and maybe their spread."""
    offsets = scan.points - mean[:, None, model.position]
    found = residuals(model, state, mean, offsets, model.settings.interior == 1, noise=scan.noise)
    early = torch.exp(state.seen * (-_EARLY_RATE / model.settings.basis)) * state.size.square()
    variance = torch.addcmul(found.variance, early, model.prior_variance, value=_EARLY_NOISE)
    # Only a prediction may be far from the points; later iterates have been fitted to them.
    rows = torch.bmm(found.design, state.root) if first else None
    uncertainty = variance if rows is None else variance + torch.linalg.vector_norm(rows, dim=-1).square()
    weights, error = _weights(model, state, scan, found, uncertainty), found.error
    if mean is not state.mean:
        error = error + explained(found.design, mean - state.mean)
    return found._replace(error=error, variance=variance), weights, rows


def _refined(model: Model, state: State, scan: Scan, mean: Tensor, iterations: int) -> Tensor:
    """Gauss-Newton steps from ``mean``, to a place to linearise at."""
    for iteration in range(iterations):
        found, weights, rows = _weighed(model, state, scan, mean, first=iteration == 0)
        rows = torch.bmm(found.design, state.root) if rows is None else rows
        error, noise = found.error, found.variance / (weights + TINY)
        # With fewer large arrays alive, the allocator reuses their memory instead of mapping new pages.
        del found
        mean = updated_mean(state.gaussian, rows, error, noise)
    return mean


def _placed(model: Model, state: State, scan: Scan) -> Tensor:
    """One Gauss-Newton step that holds the shape fixed, at a fraction of the cost of a whole one."""
    kinematics, shape = state.mean.tensor_split([model.kinematic], 1)
    given_shape = RootGaussian(kinematics, state.root[:, : model.kinematic, : model.kinematic])
    offsets = scan.points - kinematics[:, None, model.position]
    found = residuals(model, state, state.mean, offsets, rigid=True, noise=scan.noise)
    rows = torch.bmm(found.design, given_shape.root[:, : model.pose])
    weights = _weights(
        model, state, scan, found, found.variance + torch.linalg.vector_norm(rows, dim=-1).square()
    )
    return torch.cat(
        (updated_mean(given_shape, rows, found.error, found.variance / (weights + TINY)), shape), 1
    )


def position_error(model: Model, state: State) -> tuple[Tensor, Tensor]:
    """The position's root mean square error ``(B, 1)``, and whether that is too much to linearise at."""
    uncertainty = torch.linalg.matrix_norm(state.root[:, model.position]).unsqueeze(-1)
    return uncertainty, uncertainty > UNSETTLED * state.size


def is_young(model: Model, state: State) -> Tensor:
    """Whether the shape is too vague to place the object by, ``(B, 1)``."""
    return state.seen < _YOUNG * model.settings.basis


def _roughly_placed(model: Model, state: State, scan: Scan) -> tuple[State, Tensor, Tensor | float]:
    """Where shape or position is too vague for the residuals, take the scan's middle as a rough position.

    :return: The state, the mean to linearise at, and what the move costs in log-likelihood.
    """
    uncertainty, lost = position_error(model, state)
    vague = lost | is_young(model, state)
    if not vague.any():
        return state, state.mean, 0.0
    centre, shares = middle(scan)
    jump = centre - state.anchor - state.mean[:, model.position]
    variance = state.size.square() * (shares.square().sum(1) / model.axes.dim + _ROUGH**2)
    if scan.noise is not None:
        variance = variance + (shares.square() * scan.noise.diagonal(0, -2, -1)).sum(1).mean(-1, keepdim=True)
    plausible = jump.square().sum(-1, keepdim=True) < _PLAUSIBLE**2 * (uncertainty.square() + variance)
    # The first scan has placed the object already.
    used = vague & plausible & (shares.sum(1) > 0) & (lost | (state.seen > 0))
    noise = variance / (used + TINY)
    state, log_density = state.conditioned(model.identity[model.position], jump, noise)
    mean = state.mean
    lost = lost & (shares.sum(1) > 0)
    if lost.any():
        mean = torch.where(lost, _refined(model, state, scan, mean, _SETTLING_ITERATIONS), mean)
    cost = log_density + (2 * math.pi * noise[:, 0]).log() * (model.axes.dim / 2)
    return state, mean, cost - _PLAUSIBLE**2 / 2 * (vague & ~plausible & (shares.sum(1) > 0))[:, 0]


def clutter_density(model: Model, state: State) -> Tensor:
    """The density in range ``(B, 1)`` of the points that are not on the outline."""
    return max(_CLUTTER, model.settings.interior % 1) / state.size


def _linearised_at(model: Model, state: State, scan: Scan, mean: Tensor) -> Tensor:
    """The mean for the last iteration."""
    settings = model.settings
    if settings.iterations != 2 or settings.interior or settings.forgetting:
        return _refined(model, state, scan, mean, settings.iterations - 1)
    known = (state.seen > _KNOWN * settings.basis) & (state.mean_weight > _WELL_EXPLAINED)
    if mean is not state.mean:
        known = known & (mean == state.mean).all(1, keepdim=True)
    if known.all():
        return _placed(model, state, scan)
    mean = _refined(model, state, scan, mean, 1)
    return torch.where(known, _placed(model, state, scan), mean) if known.any() else mean


def _update(model: Model, state: State, scan: Scan, start: Tensor | None) -> Outcome:
    settings = model.settings
    if start is None:
        state, mean, cost = _roughly_placed(model, state, scan)
        mean = _linearised_at(model, state, scan, mean)
    else:
        mean, cost = _refined(model, state, scan, start, _SETTLING_ITERATIONS), 0.0
    found, weights, _ = _weighed(model, state, scan, mean, first=settings.iterations == 1)
    # A point without weight gets a variance so large that it changes nothing.
    noise = found.variance / (weights + TINY)
    updated, log_density = state.conditioned(found.design, found.error, noise)
    squares = (found.error - explained(found.design, updated.mean - state.mean)).square()
    # The update took each error to be Gaussian with variance `noise`. At the posterior mean, exchange that
    # density for the mixture of the object's points and the others.
    exchanged = scan.present * log_mixture(model, state, squares, found.variance) - log_normal(squares, noise)
    # A young object keeps its first anchor, or else the centre could drift to the boundary.
    state = with_scan_counted(model, updated, scan, weights, is_young(model, state))
    return Outcome(state, weights, log_density + cost + exchanged.sum(-1))


def log_mixture(model: Model, state: State, squares: Tensor, variance: Tensor) -> Tensor:
    """The log-density of each range, as a point of the outline or as any other."""
    other = max(_CLUTTER, model.settings.interior % 1)
    on_outline = log_normal(squares, variance) + math.log1p(-other)
    if model.settings.gate == math.inf and other == _CLUTTER:
        return on_outline
    return torch.logaddexp(on_outline, clutter_density(model, state).log())


def with_scan_counted(
    model: Model, state: State, scan: Scan, weights: Tensor, keep_anchor: Tensor | None
) -> State:
    """An updated state, with the scan in its running counts and its angle absorbed."""
    count = weights.sum(-1, keepdim=True)
    offsets = torch.bmm(weights.unsqueeze(1), scan.points - state.mean[:, None, model.position]).squeeze(1)
    # The old anchor counts as one point, which keeps it through a scan of nothing but clutter.
    anchor = (offsets + state.anchor) / (count + 1)
    total = scan.present.sum(-1, keepdim=True)
    # A plain mean at first, and an empty scan changes nothing.
    newest = (total / (state.seen + total).clamp_min(1)).maximum(_MEMORY * total.sign())
    counted = state._replace(
        anchor=anchor if keep_anchor is None else torch.where(keep_anchor, state.anchor, anchor),
        seen=state.seen + count,
        mean_weight=state.mean_weight.lerp(count / total.clamp_min(1), newest),
        hits=state.hits.lerp(count, newest),
    )
    return model.absorbed(counted)


def update(model: Model, state: State, scan: Scan, start: Tensor | None = None) -> Outcome:
    """Condition on a scan.

    :param start: A mean to search for the object from, in place of the prediction and the scan's middle.
    """
    objects, count = scan.present.shape
    together = _TILES * tile_entries(scan.points.device) // (max(count, model.count) * model.count)
    parts = math.ceil(objects / max(together, 1))
    if parts == 1:
        return _update(model, state, scan, start)
    return joined(
        [
            _update(model, state.of(rows), scan.of(rows), None if start is None else start[rows])
            for rows in spans(0, objects, math.ceil(objects / parts))
        ]
    )
