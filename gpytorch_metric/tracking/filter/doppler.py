"""The update on range rates."""

import torch
from torch import Tensor

from ...special.normal import log_normal
from .geometry import TINY
from .measurement import explained, noise_along, state_variance
from .model import Model
from .scans import Scan
from .state import Outcome

# The share of range rates that are not the body's: wheels, legs and reflections.
_STRAY = 0.05
# Stray rates are spread over this many standard deviations of the noise.
_STRAY_RANGE = 100.0
# The passes in which each rate is weighted by its chance of not being stray.
_REWEIGHTINGS = 3


def _rays(scan: Scan) -> tuple[Tensor, Tensor]:
    """Unit vectors from the sensor to the points, in 3-D if both have heights, and the ranges."""
    assert scan.viewpoint is not None
    points = scan.points if scan.heights is None else torch.cat((scan.points, scan.heights[..., None]), -1)
    width = min(points.shape[-1], scan.viewpoint.shape[-1])
    sight = points[..., :width] - scan.viewpoint[..., :width]
    distance = torch.linalg.vector_norm(sight, dim=-1, keepdim=True) + TINY
    return (sight / distance)[..., : scan.points.shape[-1]], distance


def over_ground(scan: Scan) -> tuple[Tensor, Tensor]:
    """The rays, and the range rates that a sensor at rest would have measured."""
    assert scan.doppler is not None
    rays = _rays(scan)[0]
    if scan.sensor_velocity is None:
        return rays, scan.doppler
    return rays, scan.doppler + (rays * scan.sensor_velocity[..., : rays.shape[-1]]).sum(-1)


def update(model: Model, outcome: Outcome, scan: Scan) -> Outcome:
    """Condition on the range rates ``ray . (v + omega x (z - c) - v_sensor)`` of the object's points."""
    assert scan.doppler is not None and scan.doppler_noise is not None
    state, (rays, distance) = outcome.state, _rays(scan)
    rotation = model.rotation(state)
    arms = (scan.points - state.mean[:, None, model.position]) @ rotation
    rates = torch.cat((rays, model.axes.moment(arms, rays @ rotation)), -1)
    design = torch.nn.functional.pad(rates, (model.pose, model.count - model.kinematic))
    error = over_ground(scan)[1].nan_to_num() - explained(design, state.mean)
    relative = state.mean[:, None, model.velocity]
    if scan.sensor_velocity is not None:
        relative = relative - scan.sensor_velocity[..., : model.axes.dim]
    # An error in a point's bearing turns some of the motion across its ray into a range rate.
    across = (relative - rays * (rays * relative).sum(-1, keepdim=True)) / distance
    unknown = torch.linalg.matrix_norm(state.root[:, model.velocity]).square()[:, None, None] / model.axes.dim
    bearing = model.noise if scan.noise is None else scan.noise.diagonal(0, -2, -1).sum(-1)
    variance = (
        scan.doppler_noise
        + noise_along(model, across, scan.noise)
        + bearing * (unknown / distance.square())[..., 0]
    )

    weights = outcome.weights * ~scan.doppler.isnan()
    updated = state
    stray = _STRAY / _STRAY_RANGE * variance.rsqrt()
    for _ in range(_REWEIGHTINGS):
        total = variance + state_variance(design, updated.root)
        squares = (error - explained(design, updated.mean - state.mean)).square()
        # Heavy tails, so that after a sudden change the rates still pull the velocity their way.
        noise = variance * (1 + squares / (4 * total)) / (weights + TINY)
        updated, log_density = state.conditioned(design, error, noise)
    squares = (error - explained(design, updated.mean - state.mean)).square()
    mixture = torch.logaddexp(log_normal(squares, variance), stray.log()) * ~scan.doppler.isnan()
    log_likelihood = outcome.log_likelihood + log_density + (mixture - log_normal(squares, noise)).sum(-1)
    return Outcome(model.absorbed(updated), outcome.weights, log_likelihood)
