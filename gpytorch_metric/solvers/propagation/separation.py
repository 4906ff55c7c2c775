"""Covariates that separate the targets: a level with only zeros, or a line between the classes.

The likelihood then rises without end along some combination of a trend's coefficients, and under a flat prior
there is no posterior. A row that alone determines a coefficient, as the only one of its level does, has no
cavity under a flat prior. So the trend gets a weak prior at these two kinds of row, and at no others.
"""

from functools import lru_cache

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ...inference.trend import standardizer
from .targets import is_location, on_latent_scale, open_sides

# The prior deviation of a separated effect about the trend's mean, on the scale of a logarithm or a logit.
_DEVIATION = 2.5
# A row is separated if a direction moves it by more than this, among features of unit size.
_LEAST_MARGIN = 1e-6
# A row determines a coefficient alone if its leverage is this close to one.
_LEAST_SHARED = 1e-6
# Unless such a row is separated, its target suffices. Its prior is this much wider, and so shrinks nothing.
_WIDENING = 10.0


@lru_cache(maxsize=2)
def _separated(table: bytes, width: int) -> np.ndarray:
    """Which rows some direction takes towards their open side while it takes none away (Konis, 2007).

    :param table: Each row's features, followed by its side. A fit asks for the same at every step.
    """
    # SciPy's optimisers take longer to import than the rest of this library.
    from scipy.optimize import linprog

    rows, places = np.unique(np.frombuffer(table).reshape(-1, width + 1), axis=0, return_inverse=True)
    is_open, found = rows[:, -1] != 0, np.zeros(len(rows), bool)
    signed, pinned = rows[:, :-1] * rows[:, -1:], np.linalg.qr(rows[~is_open, :-1], mode="r")
    if len(pinned) and np.linalg.matrix_rank(pinned, _LEAST_MARGIN) == width:
        return found[places]
    while len(left := signed[is_open & ~found]):
        best = linprog(-left.mean(0), -left, np.zeros(len(left)), pinned, np.zeros(len(pinned)), (-1, 1))
        if best.x is None or not (moved := (signed @ best.x > _LEAST_MARGIN) & ~found).any():
            break
        found |= moved
    return found[places]


def _deviation(likelihood: Likelihood, y: Tensor) -> float:
    """``_DEVIATION``, unless the latent values are in the targets' units."""
    if is_location(likelihood):
        return _DEVIATION * on_latent_scale(likelihood, y, torch.zeros_like(y)).std().item()
    lower, higher = likelihood.forward(y.new_tensor([10.0, 20.0])).mean
    is_softplus = 1.5 * lower < higher < 3 * lower
    return max(_DEVIATION, y.mean().item()) if is_softplus else _DEVIATION


@torch.no_grad()
def separation_prior(likelihood: Likelihood, y: Tensor, features: Tensor, names: list[str]) -> Tensor | None:
    """Rows ``(k, p)`` whose products with the coefficients are standard normal, if any row needs a prior."""
    if features.shape[-1] == 1 or len(y) < features.shape[-1]:
        return None
    transform = standardizer(features, names) * len(y) ** 0.5
    standard, sides = features @ transform, open_sides(likelihood, y)
    separated = torch.zeros_like(sides, dtype=torch.bool)
    if sides.any():
        table = torch.column_stack((standard, sides)).cpu().numpy()
        separated = torch.as_tensor(_separated(table.tobytes(), features.shape[-1]), device=y.device)
    if not (rows := separated | (standard.square().sum(-1) > (1 - _LEAST_SHARED) * len(y))).any():
        return None
    effects = (features - features.mean(0))[rows]
    # With their leverages as weights, the rows of each level count once together.
    basis, values, _ = torch.linalg.svd(effects @ transform, full_matrices=False)
    weights = basis[:, values > _LEAST_MARGIN * values[0]].norm(dim=-1, keepdim=True)
    weights = weights.where(separated[rows, None], weights / _WIDENING)
    return torch.linalg.qr(effects * weights).R / _deviation(likelihood, y)
