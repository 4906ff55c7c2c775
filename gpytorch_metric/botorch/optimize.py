"""Maximise an acquisition function over a manifold, by geoopt's Riemannian Adam from many starts."""

from typing import Any

import geoopt
import torch
from botorch.acquisition import AcquisitionFunction, OneShotAcquisitionFunction
from botorch.optim.utils import get_X_baseline
from torch import Tensor

from ..inputs.data import points_for
from ..spaces import as_space
from ..spaces.geoopt_bridge.factors import matrix_size
from ..spaces.geoopt_bridge.manifolds import FlatManifold

# Batches of this many candidate sets keep Monte Carlo acquisition functions within memory.
_SETS_AT_ONCE = 256
# The first and the last step, as shares of the typical way from a start to the data.
_FIRST_STEP, _LAST_STEP = 0.05, 1e-4


def _flat_manifold(space: Any, known: Tensor | None) -> FlatManifold:
    if not isinstance(space, geoopt.Manifold) or isinstance(space, FlatManifold) or known is None:
        return as_space(space).to_geoopt()
    # geoopt's manifolds do not know the shape of a point, but the model's data shows it.
    width = known.shape[-1]
    shape = (matrix_size(width),) * 2 if space.ndim == 2 else (width,)
    return FlatManifold(as_space(space, shape), space, shape)


def _values(acquisition: AcquisitionFunction, sets: Tensor) -> Tensor:
    return torch.cat([acquisition(chunk) for chunk in sets.split(_SETS_AT_ONCE)]).nan_to_num(-torch.inf)


def _ascend(
    acquisition: AcquisitionFunction, manifold: geoopt.Manifold, starts: Tensor, steps: int, reach: float
) -> tuple[Tensor, Tensor]:
    """The best set that each start has passed through, and its value."""
    points = geoopt.ManifoldParameter(starts.clone(), manifold=manifold)
    # Adam's default epsilon would stop it wherever the acquisition's values are small.
    optimizer = geoopt.optim.RiemannianAdam([points], betas=(0.8, 0.9), eps=1e-30, stabilize=1)
    best, best_values = starts.clone(), starts.new_full(starts.shape[:1], -torch.inf)
    for step in range(steps + 1):
        current = points.detach().as_subclass(Tensor).clone().requires_grad_()
        values = _values(acquisition, current)
        better = values.detach() > best_values
        best = torch.where(better[:, None, None], current.detach(), best)
        best_values = torch.where(better, values.detach(), best_values)
        if step < steps:
            points.grad = -torch.autograd.grad(values.sum(), current)[0].nan_to_num(0, 0, 0)
            optimizer.param_groups[0]["lr"] = (
                reach * _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** ((step / steps) ** 2)
            )
            optimizer.step()
    return best, best_values


def optimize_acqf(
    acq_function: AcquisitionFunction,
    space: Any,
    q: int = 1,
    num_restarts: int = 8,
    raw_samples: int = 512,
    *,
    steps: int = 80,
    candidates: Any = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The ``q`` points of ``space`` that maximise an acquisition function, ``(q, D)``, and its value there.

    :param space: One of this library's manifolds, or a geoopt one. There are no bounds: on a space that is
        not compact, the search may go as far as its steps carry it.
    :param num_restarts: How many of the best raw samples are improved by gradient steps.
    :param raw_samples: How many random sets of ``q`` points are tried.
    :param candidates: Points to draw the raw samples from, in place of random points and points
        between the model's own.
    """
    if not 1 <= num_restarts <= raw_samples or q < 1:
        raise ValueError(
            f"Need q >= 1 and 1 <= num_restarts <= raw_samples, not {q}, {num_restarts} and {raw_samples}."
        )
    like, known = next(acq_function.model.parameters()), get_X_baseline(acq_function)
    manifold = _flat_manifold(space, known)
    space = manifold.space
    spanning = known if known is not None and len(known) > 1 else None
    one_shot = isinstance(acq_function, OneShotAcquisitionFunction)
    size = acq_function.get_augmented_q_batch_size(q) if one_shot else q
    source = like.device if generator is None else generator.device

    pool = None if candidates is None else points_for(acq_function.model, candidates, "candidates").to(like)

    def pick(points: Tensor, count: int) -> Tensor:
        return points[torch.randint(len(points), (count,), generator=generator, device=source)]

    def draw(count: int) -> Tensor:
        if pool is not None:
            return pick(pool, count)
        points = space.random(count, generator=generator, dtype=like.dtype, device=source).to(like.device)
        if spanning is not None:
            # On a space that is not compact, its random points may all be far from the data.
            origins, ends = pick(spanning, count // 2), pick(spanning, count // 2)
            shares = torch.rand(count // 2, 1, generator=generator, device=source).to(like)
            ways = manifold.proju(origins, ends - origins)
            points[: count // 2] = manifold.retr(origins, shares * ways)
        return points

    with torch.no_grad():
        sets = draw(raw_samples * size).unflatten(0, (raw_samples, size))
        if one_shot:
            # Each fantasy's own maximiser starts at the best posterior mean, not at random.
            singles = sets[:, :1]
            sets[:, q:] = singles[acq_function.model.posterior(singles).mean.flatten(1).mean(-1).argmax()]
        starts = sets[_values(acq_function, sets).topk(num_restarts).indices]
        region = spanning if pool is None else pool
        region = draw(64) if region is None else region
        origins, ends = pick(starts.flatten(0, 1), 256), pick(region, 256)
        # Steps are measured by the optimiser's manifold, which knows nothing of a radius.
        reach = manifold.norm(origins, manifold.proju(origins, ends - origins)).median().item()
    with torch.enable_grad():
        found, values = _ascend(acq_function, manifold, starts, steps, reach)
    best = found[values.argmax()]
    return (acq_function.extract_candidates(best) if one_shot else best), values.max()
