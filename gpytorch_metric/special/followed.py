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
# The function may work in float32, whatever it is given.
_ROUNDING = 8 * torch.finfo(torch.float32).eps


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
        is_wrong = _contradicted(function, some, slopes, points.abs().amax(0))
    except ValueError:
        # A step has left the function's domain.
        return True
    if is_wrong.any():
        raise ValueError(message)
    return True


def _contradicted(function: Callable[[Tensor], Tensor], x: Tangents, slopes: Tensor, sizes: Tensor) -> Tensor:
    """Where differences settle on a slope, down to the shortest step, and never on the given one."""
    points, velocities = x
    count = int(math.log(_LONGEST_STEP / torch.finfo(points.dtype).eps ** (2 / 3), _RATIO)) + 1
    shares = _LONGEST_STEP / _RATIO ** torch.arange(count, dtype=points.dtype, device=points.device)
    reach = (velocities.abs() * sizes.where(sizes > 0, 1)).sum(-1) / velocities.square().sum(-1)
    times = torch.stack((shares, -shares), -1).view(-1, 1, 1) * reach.unsqueeze(-1)
    values = function(torch.cat((points, (points + times * velocities).flatten(0, -2)))).unflatten(
        -2, (-1, len(points))
    )
    here = values[..., :1, :, :]
    quotients = (values[..., 1:, :, :] - here) / times
    rounding = _ROUNDING * (here.abs() + quotients.abs() * reach.unsqueeze(-1)) / times.abs()
    settled = confirmed = torch.zeros_like(slopes, dtype=torch.bool)
    for first in range(0, 2 * count - 2, 2):
        low, high = quotients[..., first : first + 4, :, :].aminmax(dim=-3)
        steady, allowed = high - low < _STEADY * high.abs(), _TOLERANCE * high.abs()
        later = (quotients - high.unsqueeze(-3)).abs() <= allowed.unsqueeze(-3) + rounding
        clear = (slopes == 0) | ((high - slopes).abs() > rounding[..., first + 2, :, :])
        settled = settled | (steady & clear & later[..., first:, :, :].all(-3))
        confirmed = confirmed | (steady & ((high - slopes).abs() <= allowed))
    return settled & ~confirmed
