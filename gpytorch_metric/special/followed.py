"""Whether autograd follows a user's function. Where it does not, it gives a slope of zero and no error."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .jets import Tangents

_CHECKED_ROWS = 12
# The function's own scale is unknown, so steps shrink from this share of the coordinates, by this ratio.
_LONGEST_STEP, _RATIO = 1e-2, 7.0
# Differences count as a slope where they agree to the first share. Autograd may miss it by the second.
_STEADY, _TOLERANCE = 0.01, 0.05


@torch.no_grad()
def require_followed(function: Callable[[Tensor], Tensor], x: Tangents, name: str) -> bool:
    """Compare some slopes of ``function``, from points ``(n, D)`` to ``(..., n, c)``, with differences.

    :return: Whether any of the points moved.
    :raises ValueError: If they clearly differ. Jumps, kinks and rounding decide nothing.
    """
    points, velocities = (part.detach().flatten(0, -2) for part in torch.broadcast_tensors(*x))
    moving = velocities.any(-1).nonzero().squeeze(-1)
    if not len(moving):
        return False
    # Neighbouring rows are the directions at one point.
    rows = torch.cat((moving[: _CHECKED_ROWS // 2], moving[:: max(2 * len(moving) // _CHECKED_ROWS, 1)]))
    some = Tangents(points[rows], velocities[rows])
    message = (
        f"A Gradient needs the derivative of {name}, but autograd cannot follow all of it. Write it with "
        "torch operations, without NumPy, detach, item or no_grad."
    )
    try:
        slopes = some.pushed(function).velocities
    except RuntimeError as error:
        function(some.points)
        raise ValueError(message) from error
    try:
        differences = _steady_differences(function, some, points.abs().amax(0))
    except ValueError:
        # A step has left the function's domain.
        return True
    if ((differences - slopes).abs() > _TOLERANCE * differences.abs()).any():
        raise ValueError(message)
    return True


def _steady_differences(function: Callable[[Tensor], Tensor], x: Tangents, sizes: Tensor) -> Tensor:
    """Slopes by the shortest two steps at which both sides agree, and NaN where there are none."""
    points, velocities = x
    count = int(math.log(_LONGEST_STEP / torch.finfo(points.dtype).eps ** (2 / 3), _RATIO)) + 1
    shares = _LONGEST_STEP / _RATIO ** torch.arange(count, dtype=points.dtype, device=points.device)
    reach = (velocities.abs() * sizes.where(sizes > 0, 1)).sum(-1) / velocities.square().sum(-1)
    times = (torch.stack((shares, -shares), -1).unsqueeze(-1) * reach).unsqueeze(-1)
    values = function(torch.cat((points, (points + times * velocities).flatten(0, -2))))
    here, there = values[..., : len(points), :], values[..., len(points) :, :].unflatten(-2, times.shape[:-1])
    quotients = (there - here[..., None, None, :, :]) / times
    found = torch.full_like(here, torch.nan)
    for longer in range(count - 1):
        low, high = quotients[..., longer : longer + 2, :, :, :].flatten(-4, -3).aminmax(dim=-3)
        found = ((low + high) / 2).where(high - low < _STEADY * high.abs(), found)
    return found
