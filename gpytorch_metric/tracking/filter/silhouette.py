"""The update on a scan from a known sensor, which sees the near outline and some of what lies within it.

Such a scan is reduced to a few measurements, so that a thousand points with one common error count as that:

- In each sector round the centre, the outermost points are on the boundary if that faces the sensor and
  nothing hides it. Otherwise they only say that the body reaches at least that far.
- Along each of the body's axes, the last points are its end if the sensor can see that end, or its outline
  against the background. Otherwise they too are a lower bound.

A lower bound moves the mean where it is violated, and never lowers the variance. So a side that is not seen
stays uncertain, and can grow later.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...linalg.filtering import updated_mean
from ...special.normal import log_normal
from .geometry import TINY
from .measurement import explained, log_mixture, noise_along, residuals, state_variance, with_scan_counted
from .model import Model
from .scans import Scan, median
from .state import Outcome, Rows, State

# The outermost points are those within this many deviations of the noise from the last one.
_LAYER = 1.5
# A side comes into view over about this range of the cosine between its normal and the line of sight.
_GRAZING = 0.03
# The probability that a dense scan reaches an end that faces the sensor.
_NEAR_END = 0.9
# The probability that a dense scan reaches an end across the line of sight.
_SIDE_END = 0.6
# A scan of up to this many points is sparse.
_SPARSE = 4
# How far the points typically stop short of an end that does not face the sensor, in half lengths.
_SHORTFALL = 0.08
# An end is smoothed over this share of the body's half length, so that it does not jump between corners.
_END_SMOOTHING = 0.03
# The fewest points outside the gate that are taken for a manoeuvre.
_POINTS_TO_MOVE = 3
# This share of a scan before the body, where it would hide it, shows that the body has moved.
_SHARE_IN_FRONT = 0.3


class _Offsets(NamedTuple):
    """As ``Residuals``, but along the boundary's normal, which is a unit vector."""

    error: Tensor
    design: Tensor
    variance: Tensor
    normal: Tensor


def extents(
    model: Model, state: State, mean: Tensor, smoothing: float = _END_SMOOTHING
) -> tuple[Tensor, Tensor]:
    """How far ``(B, 2 dim)`` the body reaches along +x, +y, ..., -x, ..., and the derivative in the shape."""
    directions, table = model.probes
    sides = torch.cat((directions, -directions), -1).mT
    radii = torch.addmm(table[:, -2], mean, table[:, :-2].mT).clamp_min(0)
    reach = radii[:, None] * sides
    shares = torch.softmax(reach / smoothing, -1)
    unit_extents, design = (shares * reach).sum(-1), (shares * sides) @ table[:, :-2]
    if (stretch := model.body.stretches(model, state, mean)) is None:
        return unit_extents * state.size, design * state.size[..., None]
    stretches, slopes = (values.repeat(1, 2) * state.size for values in stretch)
    weight_rows = model.identity[model.stretch].repeat(2, 1)
    design = design * stretches[..., None] + weight_rows * (unit_extents * slopes)[..., None]
    return unit_extents * stretches, design


def bounding_box(model: Model, state: State, smoothing: float = _END_SMOOTHING) -> tuple[Tensor, Tensor]:
    """The centre and the size, each ``(B, dim)``, of the smallest box along the body's axes."""
    ahead, behind = extents(model, state, state.mean, smoothing)[0].tensor_split(2, -1)
    offset = model.rotation(state) @ ((ahead - behind) / 2).unsqueeze(-1)
    return state.mean[:, model.position] + offset.squeeze(-1), ahead + behind


def _outermost(reach: Tensor, deviation: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's share ``(B, R, M)`` in the outermost layer of a row, and that layer's count ``(B, R)``."""
    last = torch.where(allowed, reach, -math.inf).amax(-1, keepdim=True)
    layer = (allowed & (reach >= last - _LAYER * deviation)).to(reach)
    count = layer.sum(-1)
    return layer / count.clamp_min(1).unsqueeze(-1), count


def _ends(model: Model, state: State, scan: Scan, mean: Tensor, members: Tensor) -> Rows:
    """The measurements of the body's ends."""
    dim, rotation = model.axes.dim, model.axes.rotation(mean[:, model.angle], state.reference)
    outward = torch.cat((model.identity[:dim, :dim], -model.identity[:dim, :dim]))
    normals, body = outward @ rotation.mT, (scan.points - mean[:, None, model.position]) @ rotation
    reach = outward @ body.mT
    noise = model.noise.expand(1, 1, 1)
    if scan.noise is not None:
        noise = noise_along(model, normals[:, :, None], scan.noise[:, None]) + TINY
    shares, count = _outermost(reach, noise.sqrt(), members[:, None])
    last, noise = shares @ body, (shares * noise).sum(-1)
    ends, design = extents(model, state, mean)
    kinematic = torch.cat((normals, model.axes.moment(last, outward[None])), -1)
    design = design.slice_scatter(kinematic, 2, 0, model.pose)
    length, total = ends + ends.roll(dim, -1), members.sum(-1, keepdim=True)

    facing, across = torch.full_like(ends, 0.5), torch.ones_like(ends)
    if scan.sensor is not None:
        sight = (scan.sensor - mean[:, None, model.position]) @ rotation
        distance = torch.linalg.vector_norm(sight, dim=-1) + TINY
        cosine = (sight @ outward.mT)[:, 0] / distance
        facing = torch.sigmoid((cosine - ends / distance) / _GRAZING - 2)
        # From beside a long body, its far side is hidden however aslant its centre lies.
        nearest = sight[:, 0].clamp(-ends[:, dim:], ends[:, :dim])
        across = 1 - torch.nn.functional.normalize(sight[:, 0] - nearest, dim=-1).square().repeat(1, 2)
    # Of n points spread over a length, the last is about 1 / (n + 1) of it from the end.
    sparse = length / (total + 1)
    rounded = length.clamp_max(model.body.longest_rounded)
    gap = (1 - facing) * (sparse + _SHORTFALL / 2 * rounded) + facing * sparse * model.settings.interior
    gap_variance = gap.square()
    # In a sparse scan, that distance is uncertain enough to allow for a hidden part too.
    side_end = _SIDE_END + (_NEAR_END - _SIDE_END) * (_SPARSE / total.clamp_min(_SPARSE).to(ends))
    reached = torch.lerp(side_end * across, torch.full_like(ends, _NEAR_END), facing)
    # A scan with fewer points than those before it has probably lost a part of the body.
    reached = reached * ((total + _SPARSE) / (state.hits + _SPARSE)).clamp_max(1).square()
    upright = outward[:, 2:].sum(-1)
    if scan.cut is not None:
        reached = reached * (1 - (shares * scan.cut[:, None]).sum(-1) * (upright == 0)).clamp_min(0)
    gap = gap + model.body.inset * facing + model.body.clearance * (upright < 0)
    reached = reached * (model.body.has_sides(state) | (upright != 0))
    error = (last * outward).sum(-1) - ends
    return Rows(error, design, noise, count, gap, gap_variance, reached, length)


def _across_boundary(model: Model, state: State, scan: Scan, mean: Tensor) -> _Offsets:
    found = residuals(model, state, mean, scan.points - mean[:, None, model.position], noise=scan.noise)
    scale = 1 / torch.linalg.vector_norm(found.normal, dim=-1, keepdim=True)
    error, variance = found.error * scale[..., 0], found.variance * scale[..., 0].square()
    return _Offsets(error, found.design * scale, variance, found.normal * scale)


def _sectors(model: Model, state: State, scan: Scan, mean: Tensor, found: _Offsets, members: Tensor) -> Rows:
    """The measurements of the boundary in each sector."""
    error, design, variance, normal = found
    rotation = model.axes.rotation(mean[:, model.angle], state.reference)
    body = (scan.points - mean[:, None, model.position]) @ rotation
    if (stretch := model.body.stretches(model, state, mean)) is not None:
        body = body / stretch[0][:, None]
    sector = (body @ model.sectors.mT).argmax(-1)
    allowed = (sector[:, None] == torch.arange(len(model.sectors), device=sector.device)[:, None]) & members[
        :, None
    ]
    # Where no point comes from within the body, all of them are the outermost.
    thickness = (
        variance.sqrt()[:, None] if model.settings.interior else torch.full_like(state.size, 1e300)[..., None]
    )
    shares, count = _outermost(error[:, None], thickness, allowed)
    facing = torch.full_like(error, 0.5)
    if scan.sensor is not None:
        cosine = torch.nn.functional.cosine_similarity(normal, scan.sensor - scan.points, dim=-1, eps=TINY)
        facing = torch.sigmoid(cosine / _GRAZING + (-1 if model.settings.interior else 1))
    error, noise, facing = (shares @ torch.stack((error, variance, facing), -1)).unbind(-1)
    design = shares @ design
    # The sectors of one side share one error. Giving each that variance times their number has its effect.
    normals = design[..., model.position]
    alike = (normals @ normals.mT).clamp_min(0).square().sum(-1)
    gap_variance = model.body.common_variance(noise) * (alike - 1).clamp_min(0)
    reached = facing * min(1 - model.settings.interior, 0.99) * model.body.has_sides(state)
    gap = torch.full_like(error, model.body.inset)
    return Rows(error, design, noise, count, gap, gap_variance, reached, state.size.expand_as(error))


def _precisions(model: Model, rows: Rows, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The precision of each row as a measurement and as a violated bound, and the bound's error."""
    variance = rows.noise / rows.number.clamp_min(1) + model.body.common_variance(rows.noise) + TINY
    spread = state_variance(rows.design, root)
    total = variance + rows.gap_variance + spread
    surprise = (rows.error + rows.gap).square() / total
    on_boundary = rows.reached * torch.exp(-surprise / 2) * (2 * math.pi * total).rsqrt()
    # The constant keeps a little density for points that are outside by more than chance allows.
    inside = torch.special.ndtr(-rows.error * (variance + spread).rsqrt()) + 0.01
    weight = on_boundary / (on_boundary + (1.001 - rows.reached) * inside / (rows.depth + TINY))
    # Noise alone puts some inner points outside.
    excess = rows.error - (rows.noise / rows.number.clamp_min(1) + TINY).sqrt()
    used = rows.number > 0
    return (
        used * weight / (variance + rows.gap_variance),
        used * (excess > 0) * (rows.reached < 1) * (1 - weight) / variance,
        excess,
    )


def _members(model: Model, scan: Scan, found: _Offsets, root: Tensor) -> Tensor:
    """Which points may be the object's: those inside it, or outside by less than the gate."""
    error, design, variance, _ = found
    variance = variance + model.body.common_variance(variance) + state_variance(design, root)
    return (scan.present > 0) & (error < 0.75 * model.settings.gate * variance.sqrt())


def _jump(state: State, scan: Scan, found: _Offsets, members: Tensor) -> Tensor:
    """``(B, 1)``, about how far each object has left its gate, or zero."""
    outside = (scan.present > 0) & ~members
    inliers, outliers = members.sum(-1, keepdim=True), outside.sum(-1, keepdim=True)
    moved = (outliers > inliers) & (inliers < state.hits / 2)
    if scan.sensor is not None:
        in_front = (
            torch.nn.functional.cosine_similarity(found.normal, scan.sensor - scan.points, dim=-1) > 0.5
        )
        in_front = outside & in_front & (found.error < 2 * state.size)
        moved = moved | (in_front.sum(-1, keepdim=True) > _SHARE_IN_FRONT * (inliers + outliers))
    moved = moved & (outliers >= (state.hits / 4).clamp_min(_POINTS_TO_MOVE))
    return moved * median(found.error, outside) if moved.any() else 0 * state.size


def _widened(model: Model, state: State, jump: Tensor) -> State:
    """The prior with room for a jump of the position, and for the change of velocity that made it."""
    size = model.kinematic
    root = state.root[:, :size, :size]
    added = root * model.kinds[:, :1] * jump[..., None]
    return state.widened(added / torch.linalg.matrix_norm(root[:, model.position], keepdim=True))


def update(model: Model, state: State, scan: Scan) -> Outcome:
    """Condition on a scan."""
    found = _across_boundary(model, state, scan, state.mean)
    members = _members(model, scan, found, state.root)
    jump = _jump(state, scan, found, members)
    if jump.any():
        state = _widened(model, state, jump)
        members = _members(model, scan, found, state.root)

    # The ends come first and alone: they are linear in the position, so they find the body from far off.
    mean, root = state.gaussian
    for iteration in range(model.settings.iterations + 1):
        if iteration:
            found = _across_boundary(model, state, scan, mean)
            members = _members(model, scan, found, root)
        parts = [
            _ends(model, state, scan, mean, members),
            *model.body.further_rows(model, state, scan, mean, members),
        ]
        if iteration:
            parts.append(_sectors(model, state, scan, mean, found, members))
        rows = Rows(*(torch.cat(fields, 1) for fields in zip(*parts, strict=True)))
        measured, bounded, excess = _precisions(model, rows, root)
        linear_part = explained(rows.design, mean - state.mean)
        error, noise = rows.error + rows.gap + linear_part, 1 / (measured + TINY)
        posterior, log_density = state.conditioned(rows.design, error, noise)
        excess = excess - explained(rows.design, posterior.mean - mean)
        spread = rows.design @ posterior.root
        last, mean, root = (
            mean,
            updated_mean(posterior.gaussian, spread, excess, 1 / (bounded + TINY)),
            posterior.root,
        )

    # As without a sensor: the update's own density of its rows gives way to the mixture's of the points.
    fitted = log_normal((error - explained(rows.design, posterior.mean - state.mean)).square(), noise)
    squares = (found.error - explained(found.design, mean - last)).square()
    mixture = scan.present * log_mixture(model, state, squares, found.variance)
    weights = members.to(mean)
    state = with_scan_counted(model, state._replace(mean=mean, root=root), scan, weights, None)
    return Outcome(state, weights, log_density - fitted.sum(-1) + mixture.sum(-1))
