"""Expectation propagation (Minka, 2001), with all sites updated at once.

Each target is replaced by a Gaussian pseudo-observation, its *site*. A site is right when it moves its
*cavity*, the prediction from all other sites, to the mean and variance that the target itself would give.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ...compute.sizes import spans
from ...compute.workers import share
from ...linalg.cholesky import FactorizationError
from .evidence import log_evidence, rows_at_once

_MOST_SWEEPS = 400
# Outliers would have negative precisions. A site keeps at least this share of its cavity's.
_LEAST_PRECISION = 1e-6
# No marginal may move by more than this many times the tolerance.
_WORST_RATIO = 50
# The first damping, and its factor after this many sweeps without progress.
_FIRST_STEP, _SLOWER, _PATIENCE = 0.8, 0.6, 8
# An extrapolation looks this many sweeps back, and changes a site's precision by at most this factor.
_MEMORY, _MOST_STRETCH = 4, 3.0
# A change beyond this many deviations is too far from linear to extrapolate from.
_LINEAR_RANGE = 0.3
# The marginals' last move is about this many times their remaining error.
_CONTRACTION = 5


class PropagationError(FactorizationError):
    """The sites did not settle. A fit backs off from it."""


class Normals(NamedTuple):
    """Independent normal distributions, ``(n, C)``: one for each target and each latent function."""

    mean: Tensor
    variance: Tensor

    def times(self, other: Normals) -> Normals:
        """The product of the densities."""
        gain = self.variance / (self.variance + other.variance)
        return Normals(self.mean + gain * (other.mean - self.mean), gain * other.variance)

    def at(self, rows: Tensor) -> Normals:
        return Normals(self.mean[rows], self.variance[rows])

    def change_to(self, new: Normals) -> Tensor:
        """How far each mean and each deviation moves, in deviations, ``(2, n, C)``."""
        return torch.stack(
            ((new.mean - self.mean) * new.variance.rsqrt(), (new.variance / self.variance).log() / 2)
        )

    def natural(self) -> Tensor:
        """The precision times the mean, and the precision, ``(2, n, C)``."""
        return torch.stack((self.mean, torch.ones_like(self.mean))) / self.variance


def matching_sites(likelihood: Likelihood, y: Tensor, cavities: Normals) -> Normals:
    """The sites that stand for the targets ``y`` at these cavities."""

    def slopes(rows: slice) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            moments = [part[rows].detach().clone().requires_grad_() for part in cavities]
            total = log_evidence(likelihood, y[rows].clone(), *moments).sum()
            return torch.stack(torch.autograd.grad(total, moments))

    chunks = spans(0, len(y), rows_at_once(cavities.mean))
    pull, in_variance = torch.cat(
        list(share(slopes, chunks, y.device, type(likelihood).__module__.startswith("gpytorch."))), 1
    )
    mean, variance = cavities
    curvature = pull.square() - 2 * in_variance
    noise = torch.where(curvature > 0, 1 / curvature - variance, torch.inf)
    noise = noise.minimum(variance / _LEAST_PRECISION).maximum(variance * 1e-9)
    return Normals(mean + pull * (variance + noise), noise)


def _centred(sites: Normals, cavities: Normals, offsets: Tensor) -> Normals:
    """Move the sites of several classes together, so that their marginals' mean is that of the prior.

    Labels say nothing of that mean, so this holds once the sites have settled. Left to the sweeps it is
    their slowest part by far, and under local cavities it may run away.
    """
    if offsets.shape[-1] == 1:
        return sites
    return sites._replace(mean=sites.mean - (cavities.times(sites).mean - offsets).mean(-1, True))


def _extrapolated(history: Sequence[tuple[Tensor, Tensor]]) -> Normals:
    """Anderson's mix of the latest updates, each with the change that it made, whose changes cancel best.

    Sites that say the same overshoot together, and the scale of all sites settles slowly. It mends both.
    """
    *earlier, (latest, change) = history
    mixed = latest
    if earlier:
        differences = torch.stack([change - other for _, other in earlier], -1)
        products = differences.T @ differences
        ridge = torch.diag(1e-6 * products.diagonal() + torch.finfo(products.dtype).tiny)
        weights = torch.linalg.solve_ex(products + ridge, differences.T @ change).result
        mixed = latest - torch.stack([latest - update for update, _ in earlier], -1) @ weights
        mixed = mixed.where((mixed[1] / latest[1]).log().abs() < math.log(_MOST_STRETCH), latest)
    return Normals(mixed[0] / mixed[1], 1 / mixed[1])


@torch.no_grad()
def propagate(
    likelihood: Likelihood,
    y: Tensor,
    offsets: Tensor,
    cavities_of: Callable[[Normals], Normals],
    sites: Normals,
    tolerance: float,
) -> tuple[Normals, Normals]:
    """Update the sites until they settle, and return them with their cavities.

    :param offsets: The prior means.
    :param tolerance: How far the marginals may still move in a sweep: the root mean square, in their
        standard deviations.
    :raises PropagationError: If they do not settle.
    """
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY + 1)
    step, before, least, idle = _FIRST_STEP, None, math.inf, 0
    for sweep in range(_MOST_SWEEPS):
        cavities = cavities_of(sites)
        wanted = _centred(matching_sites(likelihood, y, cavities), cavities, offsets)
        marginals = cavities.times(sites)
        change = marginals.change_to(cavities.times(wanted))
        # Many weak sites can together move the function far, though none does alone.
        drift = change if before is None else before.change_to(marginals) / _CONTRACTION
        moves = torch.maximum(change.abs(), drift.abs())
        typical, largest, most_change = torch.stack(
            (moves.square().mean().sqrt(), moves.max(), change.abs().max())
        ).tolist()
        if not math.isfinite(most_change):
            break
        if typical <= tolerance and largest <= _WORST_RATIO * tolerance and sweep:
            return sites, cavities
        least, idle = (typical, 0) if typical < least else (least, idle + 1)
        if idle == _PATIENCE:
            step, least, idle = step * _SLOWER, typical, 0
            history.clear()
        update = torch.lerp(sites.natural(), wanted.natural(), step)
        history.append((update, change.clamp(-_LINEAR_RANGE, _LINEAR_RANGE).flatten()))
        sites, before = _extrapolated(history), marginals
    raise PropagationError(
        f"Expectation propagation did not converge: after {sweep + 1} sweeps a marginal still moved by "
        f"{largest:.2g} standard deviations. The hyperparameters may be far from the data's scales; call "
        "gm.fit(model), or set the kernel's outputscale and the likelihood's noise."
    )
