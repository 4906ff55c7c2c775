"""A scan's points as radial residuals, and the iterated update on them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.sizes import spans, tile_entries
from ..linalg.filtering import RootGaussian, information_update, updated_mean
from .geometry import NUDGE
from .scans import Scan, middle
from .state import Model, Outcome, State, joined

# No outline is known better than this share of its size, however precise the sensor.
_RESOLUTION = 0.003
# A position that is less sure than this share of the size may be too far off to linearise at.
UNSETTLED = 0.4
_SETTLING_ITERATIONS = 4
# So is a shape with fewer points than this per basis direction.
_YOUNG = 3.0
# After this many points per basis direction, of this mean weight, a scan hardly moves the shape.
_KNOWN, _WELL_EXPLAINED = 20.0, 0.85
# The newest scan's share in the usual weight of a point.
_MEMORY = 0.1
# A scan's middle is off by at least this many sizes.
_ROUGH = 0.1
# Beyond this many standard deviations, it is set aside.
_PLAUSIBLE = 4.0
# The share of points that is taken to be clutter in the likelihood, spread over one size of range.
_CLUTTER = 0.01
# A batch is updated in parts of this many tiles, which stay in the cache.
_TILES = 4
# The first points count as noisier by this many prior variances of the radius, so that clutter among them
# cannot become a feature that the pose then locks on to. That decays with the points per basis direction.
_EARLY_NOISE, _EARLY_RATE = 3.0, 1.2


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
    model: Model, state: State, mean: Tensor, offsets: Tensor, filled: bool = False, rigid: bool = False
) -> Residuals:
    """Linearise at ``mean``, for points at ``offsets`` from its centre.

    :param filled: Whether the points fill the body evenly, so that their share of the radius is Beta(dim, 1).
    :param rigid: Whether the design is to hold the pose's columns only.
    """
    dim, offsets = model.geometry.dim, offsets + NUDGE
    unit = state.size * (dim / (dim + 1)) if filled else state.size
    distance = torch.linalg.vector_norm(offsets, dim=-1, keepdim=True)
    rays = offsets / distance
    coefficients = torch.cat((mean, model.last_coefficients.expand(len(mean), 2)), -1) * unit
    values, radius, slope, turn = model.geometry.read(
        model.wide_table,
        coefficients.unsqueeze(-1),
        rays,
        mean[:, model.angle],
        state.reference,
        -1 if rigid else 0,
    )
    # Inside the body the exact derivative grows without bound towards the centre, and would pin it there.
    normal = torch.addcdiv(rays, slope, torch.maximum(distance, radius.unsqueeze(-1)), value=-1)
    rest = (values[..., -1] + _RESOLUTION**2) * unit.square()
    if rigid:
        design = torch.cat((normal, turn), -1)
    else:
        design = values.mul_(unit.unsqueeze(-1))[..., :-2]
        design[..., model.position], design[..., model.angle] = normal, turn
    variance = torch.addcmul(rest, torch.linalg.vector_norm(normal, dim=-1).square(), model.noise)
    if filled:
        unsure = (design[..., model.kinematic :] @ state.root[:, model.kinematic :]).square().sum(-1)
        variance = variance + (radius.square() + unsure + rest) / (dim * (dim + 2))
    return Residuals(distance.squeeze(-1) - radius, design, variance, rest, radius, normal)


def spread(found: Residuals, root: Tensor) -> Tensor:
    """The variance that an uncertain state adds to each error."""
    return torch.bmm(found.design, root).square().sum(-1)


def _explained(found: Residuals, change: Tensor) -> Tensor:
    """The part of each error that a change of the state accounts for."""
    # A batch of rows times matrices is five times faster than one of matrices times columns.
    return torch.bmm(change.unsqueeze(1), found.design.mT).squeeze(1)


def overshoot(model: Model, found: Residuals) -> Tensor:
    """The part of each error that no point on or, if there are such, in the body explains."""
    if model.settings.interior == 1:
        return (found.error - found.radius / model.geometry.dim).clamp_min(0)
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
        weights = weights * boundary / (boundary + inside + NUDGE / state.size)
    if scan.sensor is not None and settings.interior < 1:
        sight = scan.sensor - scan.points
        facing = torch.nn.functional.cosine_similarity(found.normal, sight, dim=-1, eps=NUDGE)
        # The far side is hidden, so a point there is on the roof. The margin allows for a wrong normal.
        weights = weights * torch.sigmoid((facing + 0.5) * 10)
    return weights


def _weighed(
    model: Model, state: State, scan: Scan, mean: Tensor, first: bool
) -> tuple[Residuals, Tensor, Tensor | None]:
    """The residuals under the prior when linearised at ``mean``, their weights, and maybe their spread."""
    found = residuals(
        model, state, mean, scan.points - mean[:, None, model.position], model.settings.interior == 1
    )
    early = torch.exp(state.seen * (-_EARLY_RATE / model.settings.basis)) * state.size.square()
    variance = torch.addcmul(found.variance, early, model.prior_variance, value=_EARLY_NOISE)
    # Only a prediction may be far from the points; later iterates have been fitted to them.
    rows = torch.bmm(found.design, state.root) if first else None
    doubt = variance if rows is None else variance + torch.linalg.vector_norm(rows, dim=-1).square()
    weights, error = _weights(model, state, scan, found, doubt), found.error
    if mean is not state.mean:
        error = error + _explained(found, mean - state.mean)
    return found._replace(error=error, variance=variance), weights, rows


def _refined(model: Model, state: State, scan: Scan, mean: Tensor, iterations: int) -> Tensor:
    """Gauss-Newton steps from ``mean``, to a place to linearise at."""
    for iteration in range(iterations):
        found, weights, rows = _weighed(model, state, scan, mean, first=iteration == 0)
        rows = torch.bmm(found.design, state.root) if rows is None else rows
        error, noise = found.error, found.variance / (weights + NUDGE)
        # With fewer large arrays alive, the allocator reuses their memory instead of mapping new pages.
        del found
        mean = updated_mean(state.gaussian, rows, error, noise)
    return mean


def _placed(model: Model, state: State, scan: Scan) -> Tensor:
    """One Gauss-Newton step that holds the shape fixed, at a fraction of the cost of a whole one."""
    kinematics, shape = state.mean.tensor_split([model.kinematic], 1)
    given_shape = RootGaussian(kinematics, state.root[:, : model.kinematic, : model.kinematic])
    found = residuals(model, state, state.mean, scan.points - kinematics[:, None, model.position], rigid=True)
    rows = torch.bmm(found.design, given_shape.root[:, : model.pose])
    weights = _weights(
        model, state, scan, found, found.variance + torch.linalg.vector_norm(rows, dim=-1).square()
    )
    return torch.cat(
        (updated_mean(given_shape, rows, found.error, found.variance / (weights + NUDGE)), shape), 1
    )


def position_doubt(model: Model, state: State) -> tuple[Tensor, Tensor]:
    """The position's root mean square error ``(B, 1)``, and whether that is too much to linearise at."""
    doubt = torch.linalg.matrix_norm(state.root[:, model.position]).unsqueeze(-1)
    return doubt, doubt > UNSETTLED * state.size


def is_young(model: Model, state: State) -> Tensor:
    """Whether the shape is too vague to place the object by, ``(B, 1)``."""
    return state.seen < _YOUNG * model.settings.basis


def _steadied(model: Model, state: State, scan: Scan) -> tuple[State, Tensor, Tensor | float]:
    """Where shape or position is too vague for the residuals, take the scan's middle as a rough position.

    :return: The state, the mean to linearise at, and what the move costs in log-likelihood.
    """
    doubt, lost = position_doubt(model, state)
    vague = lost | is_young(model, state)
    if not vague.any():
        return state, state.mean, 0.0
    centre, shares = middle(scan)
    jump = centre - state.anchor - state.mean[:, model.position]
    variance = state.size.square() * (shares.square().sum(1) / model.geometry.dim + _ROUGH**2)
    plausible = jump.square().sum(-1, keepdim=True) < _PLAUSIBLE**2 * (doubt.square() + variance)
    # The first scan has placed the object already.
    used = vague & plausible & (shares.sum(1) > 0) & (lost | (state.seen > 0))
    noise = variance / (used + NUDGE)
    (mean, root), log_density = information_update(
        state.gaussian, model.identity[model.position], jump, noise, triangular=True
    )
    state = state._replace(mean=mean, root=root)
    lost = lost & (shares.sum(1) > 0)
    if lost.any():
        mean = torch.where(lost, _refined(model, state, scan, mean, _SETTLING_ITERATIONS), mean)
    cost = log_density + (2 * math.pi * noise[:, 0]).log() * (model.geometry.dim / 2)
    return state, mean, cost - _PLAUSIBLE**2 / 2 * (vague & ~plausible & (shares.sum(1) > 0))[:, 0]


def clutter_density(model: Model, state: State) -> Tensor:
    """The density in range ``(B, 1)`` of the points that are not on the outline."""
    return max(_CLUTTER, model.settings.interior % 1) / state.size


def _log_normal(squares: Tensor, variance: Tensor) -> Tensor:
    return torch.addcdiv((variance * (2 * math.pi)).log(), squares, variance) * -0.5


def _linearised_at(model: Model, state: State, scan: Scan, mean: Tensor) -> Tensor:
    """The mean for the last iteration."""
    settings = model.settings
    if settings.iterations != 2 or settings.interior or settings.forgetting:
        return _refined(model, state, scan, mean, settings.iterations - 1)
    known = (state.seen > _KNOWN * settings.basis) & (state.usual > _WELL_EXPLAINED)
    if mean is not state.mean:
        known = known & (mean == state.mean).all(1, keepdim=True)
    if known.all():
        return _placed(model, state, scan)
    mean = _refined(model, state, scan, mean, 1)
    return torch.where(known, _placed(model, state, scan), mean) if known.any() else mean


def _update(model: Model, state: State, scan: Scan, start: Tensor | None) -> Outcome:
    settings = model.settings
    if start is None:
        state, mean, cost = _steadied(model, state, scan)
        mean = _linearised_at(model, state, scan, mean)
    else:
        mean, cost = _refined(model, state, scan, start, _SETTLING_ITERATIONS), 0.0
    found, weights, _ = _weighed(model, state, scan, mean, first=settings.iterations == 1)
    # A point without weight gets a variance so large that it changes nothing.
    noise = found.variance / (weights + NUDGE)
    (mean, root), log_density = information_update(
        state.gaussian, found.design, found.error, noise, triangular=True
    )

    # The update took each error to be Gaussian with variance `noise`. At the posterior mean, exchange that
    # density for the mixture of the object's points and the others.
    squares = (found.error - _explained(found, mean - state.mean)).square()
    other = max(_CLUTTER, settings.interior % 1)
    own = _log_normal(squares, found.variance) + math.log1p(-other)
    mixture = (
        own
        if settings.gate == math.inf and other == _CLUTTER
        else torch.logaddexp(own, clutter_density(model, state).log())
    )
    log_likelihood = log_density + cost + (scan.present * mixture - _log_normal(squares, noise)).sum(-1)

    count = weights.sum(-1, keepdim=True)
    offsets = torch.bmm(weights.unsqueeze(1), scan.points - mean[:, None, model.position]).squeeze(1)
    # The old anchor counts as one point, which keeps it through a scan of nothing but clutter. A young
    # object keeps its first, or else the centre could drift to the boundary.
    anchor = (offsets + state.anchor) / (count + 1)
    anchor = torch.where(is_young(model, state), state.anchor, anchor)
    total = scan.present.sum(-1, keepdim=True)
    # A plain mean at first, and an empty scan changes nothing.
    newest = (total / (state.seen + total).clamp_min(1)).maximum(_MEMORY * total.sign())
    usual, hits = state.usual.lerp(count / total.clamp_min(1), newest), state.hits.lerp(count, newest)
    state = state._replace(
        mean=mean, root=root, anchor=anchor, seen=state.seen + count, usual=usual, hits=hits
    )
    return Outcome(model.absorbed(state), weights, log_likelihood)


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
