"""Climb from many starts at once by L-BFGS, with each start's own memory and trust radius.

Points are sets ``(starts, q, D)`` in the rows' own coordinates. A step is turned into the tangent space and
retracted, so the memory needs no transport.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .regions import Factor, joined

# The first step, as a share of the typical way between two points of the region.
_FIRST_STEP = 0.1
# A start has arrived when its next step is shorter than this share.
_LAST_STEP = 1e-4
_MEMORY = 8


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-2, -1), keepdim=True)


def _by_factor(region: Sequence[Factor], method: str, *rows: Tensor) -> list[Tensor]:
    return [getattr(factor, method)(*(part[..., factor.columns] for part in rows)) for factor in region]


def _direction(
    slopes: Tensor,
    pairs: Sequence[tuple[Tensor, Tensor, Tensor]],
    velocity: Callable[[Tensor], Tensor],
    rate: Tensor,
) -> Tensor:
    """The two-loop recursion, over steps, their falls in slope, and one over the products of the two."""
    shares = []
    for step, fall, weight in reversed(pairs):
        shares.append(weight * _dot(step, slopes))
        slopes = slopes - shares[-1] * fall
    direction = rate * velocity(slopes)
    for (step, fall, weight), share in zip(pairs, reversed(shares), strict=True):
        direction = direction + (share - weight * _dot(fall, direction)) * step
    return direction


def ascend(
    function: Callable[[Tensor], Tensor], region: Sequence[Factor], starts: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """The best set that each start has reached within so many ``steps``, and its value."""

    def each(method: str, *rows: Tensor) -> Tensor:
        return joined(region, _by_factor(region, method, *rows))

    def length(x: Tensor, step: Tensor) -> Tensor:
        return torch.stack(_by_factor(region, "squared_share", x, step)).sum(0).amax(-1).sqrt()[:, None, None]

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            values = function(x := x.clone().requires_grad_())
            slopes = torch.autograd.grad(values.sum(), x)[0].nan_to_num(0, 0, 0)
        return values.detach()[:, None, None], slopes

    x, (values, slopes) = starts, evaluate(starts)
    free = each("free_slopes", x, slopes)
    radius = torch.full_like(values, _FIRST_STEP)
    # Until a curvature is known, a step goes as far as the radius allows.
    reach = torch.full_like(values, torch.inf)
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_MEMORY)
    for _ in range(steps):
        steepest = each("velocity", x, free)
        rate = reach.minimum(radius / length(x, steepest)).nan_to_num(0, 0, 0)
        direction = _direction(free, pairs, partial(each, "velocity", x), rate)
        # A column that a bound holds has no slope, and stays where it is.
        direction = direction.where(_dot(direction, free) > 0, rate * steepest)
        direction = direction.masked_fill((free == 0) & (slopes != 0), 0)
        wanted = length(x, direction)
        if not ((taken := wanted.minimum(radius)) > _LAST_STEP).any():
            break
        trial = each("moved", x, direction * (taken / wanted).nan_to_num(0, 0, 0))
        trial_values, trial_slopes = evaluate(trial)
        trial_free = each("free_slopes", trial, trial_slopes)
        step, fall = trial - x, free - trial_free
        bend = _dot(step, fall)
        is_concave = (bend > 0) & trial_values.isfinite()
        pairs.append((step, fall, bend.reciprocal().where(is_concave, 0).nan_to_num(0, 0, 0)))
        reach = (bend / _dot(fall, each("velocity", x, fall))).where(is_concave, torch.inf)
        better = trial_values > values
        radius = torch.where(better, radius.maximum(2 * taken), taken / 4)
        x, values = trial.where(better, x), trial_values.where(better, values)
        slopes, free = trial_slopes.where(better, slopes), trial_free.where(better, free)
    return x, values.flatten()
