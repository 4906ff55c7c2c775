"""Maximise an acquisition function over a manifold, from many starts."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction, OneShotAcquisitionFunction
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.optim.utils import get_X_baseline
from torch import Tensor

from ..compute.host import reads_in_float64
from ..inputs import require_whole
from ..inputs.data import points_for
from .ascent import ascend
from .regions import Factor, RandomSource, Spaces, factors, joined

# Batches of this many candidate sets keep Monte Carlo acquisition functions within memory.
_SETS_AT_ONCE = 256


def _values(acquisition: AcquisitionFunction, sets: Tensor) -> Tensor:
    values = torch.cat([acquisition(chunk) for chunk in sets.split(_SETS_AT_ONCE)])
    return values.masked_fill(values.isnan(), -torch.inf)


def _raw_points(region: Sequence[Factor], pool: Tensor | None, count: int, random: RandomSource) -> Tensor:
    picked, parts = None if pool is None else random.rows(pool, count), []
    for factor in region:
        points, inside = factor.confined(factor.draw(count) if picked is None else picked[:, factor.columns])
        if not inside.any():
            raise ValueError(
                f"No point was found within the bounds on the columns {factor.columns}. Widen them so that "
                "they meet the space, and the ball round the data; or pass a larger radius=, or candidates=."
            )
        points = torch.where(inside.unsqueeze(-1), points, random.rows(points[inside], count))
        # Each factor's points come in an order of their own kind, which must not pair them up.
        parts.append(points if pool is not None else points[random.uniform(count)[:, 0].argsort()])
    return joined(region, parts)


def _one_by_one(
    acquisition: AcquisitionFunction, best_point: Callable[[], tuple[Tensor, Tensor]], count: int
) -> tuple[Tensor, Tensor]:
    """Each point with the earlier ones pending, or from a function sample of its own."""
    found: list[tuple[Tensor, Tensor]] = []
    pending = getattr(acquisition, "X_pending", None)
    try:
        while len(found) < count:
            if found and isinstance(acquisition, PathwiseThompsonSampling):
                acquisition.redraw(batch_size=1)
            elif found:
                earlier = [points for points, _ in found]
                acquisition.set_X_pending(torch.cat(earlier if pending is None else [pending, *earlier], -2))
            found.append(best_point())
    finally:
        if getattr(acquisition, "X_pending", None) is not pending:
            acquisition.set_X_pending(pending)
    points, values = zip(*found, strict=True)
    return torch.cat(points), torch.stack(values)


@torch.no_grad()
@reads_in_float64
def optimize_acqf(
    acq_function: AcquisitionFunction,
    space: Spaces,
    q: int = 1,
    num_restarts: int = 8,
    raw_samples: int = 512,
    *,
    bounds: Any = None,
    radius: float | None = None,
    sequential: bool = False,
    steps: int = 80,
    candidates: Any = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Maximise an acquisition function over a manifold, or over a product such as sphere x interval.

    >>> from botorch.acquisition import PosteriorMean
    >>> x = gm.Sphere(2).random(15, dtype=torch.float64)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(2.5)))
    >>> model = gm.botorch.SingleTaskGP(x, x[:, 2], covar_module=kernel)
    >>> point, value = gm.botorch.optimize_acqf(PosteriorMean(model), gm.Sphere(2))
    >>> point.shape
    torch.Size([1, 3])

    :param acq_function: Any of BoTorch's acquisition functions that has a ``model``.
    :param space: One of this library's manifolds, a geoopt one, or a list of them in the columns' order.
    :param q: How many points to choose.
    :param num_restarts: How many of the best raw samples are improved by gradient steps.
    :param raw_samples: How many random sets of ``q`` points are tried.
    :param bounds: Lower and upper bounds, ``(2, D)`` with ``inf`` where there is none, or ``(2, k)`` for the
        ``k`` Euclidean columns. Columns after those of ``space`` count as Euclidean.
    :param radius: How far from the most central of the model's points to search, in each manifold's own
        distance. By default, a compact manifold has no limit, and any other a ball that just holds the
        model's points and ``candidates``. Euclidean columns with two bounds ignore it.
    :param sequential: Choose the points one by one, each with the earlier ones pending, and not jointly.
    :param steps: The most steps that a restart takes.
    :param candidates: Points to draw the raw samples from, in place of random points and points
        between the model's own.
    :param generator: The source of randomness, or ``None`` for torch's own.
    :return: The points ``(q, D)`` and the function's value there; if ``sequential``, each one's, ``(q,)``.
    :raises ValueError: If the space, the bounds and the model's points do not fit together.
    """
    for name, count in {"q": q, "num_restarts": num_restarts, "raw_samples": raw_samples}.items():
        require_whole(count, name)
    if num_restarts > raw_samples:
        raise ValueError(f"Need num_restarts <= raw_samples, not {num_restarts} and {raw_samples}.")
    if radius is not None and not radius > 0:
        raise ValueError(f"radius must be above 0, or math.inf for no limit, not {radius!r}.")
    model = acq_function.model
    # The function's own baseline may be pruned to a few good points.
    like, known = next(model.parameters()), get_X_baseline(SimpleNamespace(model=model))
    pool = None if candidates is None else points_for(model, candidates, "candidates").to(like)
    if pool is not None:
        known = pool if known is None else torch.cat((known, pool))
    random = RandomSource(generator, like)
    region = factors(space, bounds, radius, known, random)

    def best_set(count: int) -> tuple[Tensor, Tensor]:
        one_shot = isinstance(acq_function, OneShotAcquisitionFunction)
        size = acq_function.get_augmented_q_batch_size(count) if one_shot else count
        sets = _raw_points(region, pool, raw_samples * size, random).unflatten(0, (raw_samples, size))
        if one_shot:
            # Each fantasy's own maximiser starts at the best posterior mean, not at random.
            singles = sets[:, :1]
            sets[:, count:] = singles[model.posterior(singles).mean.flatten(1).mean(-1).argmax()]
        starts = sets[_values(acq_function, sets).topk(num_restarts).indices]
        found, values = ascend(partial(_values, acq_function), region, starts, steps)
        best = found[values.argmax()]
        return (acq_function.extract_candidates(best) if one_shot else best), values.max()

    return _one_by_one(acq_function, lambda: best_set(1), q) if sequential else best_set(q)
