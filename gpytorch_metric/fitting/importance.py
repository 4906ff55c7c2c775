"""Adaptive importance sampling from a standard normal prior times a likelihood.

Each round draws from a Student-t that is fitted to all draws so far. The likelihood enters by a power that
rises to one as fast as enough draws stay useful. Every draw is weighed against the mixture of all the rounds'
proposals, so none is wasted and no weight is extreme.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import special

# The degrees of freedom of the proposals.
_DEGREES = 8
# A round has this many draws for each dimension.
_DRAWS_PER_DIMENSION = 16
_MOST_ROUNDS = 30
# A proposal is fitted to at least this many effective draws for each dimension.
_LEAST_PER_DIMENSION = 3
# The powers of the likelihood that are tried.
_POWERS = np.append(np.geomspace(1, 1e-8, 60), 0)


class Draws(NamedTuple):
    """The result, in the order in which the likelihood was called."""

    #: They sum to one.
    weights: np.ndarray
    #: Whether they are worth as many independent draws as were wanted. If not, they follow a wider posterior.
    is_enough: bool


def _effective(weights: np.ndarray) -> np.ndarray:
    """How many independent draws some weights that sum to one are worth."""
    return 1 / np.square(weights).sum(-1)


def _log_student(points: np.ndarray, mean: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The log-density of a proposal, up to a constant that they all share."""
    squares = np.square(np.linalg.solve(root, (points - mean).T)).sum(0)
    return -np.log(root.diagonal()).sum() - (_DEGREES + len(mean)) / 2 * np.log1p(squares / _DEGREES)


def weighted_draws(
    log_likelihood: Callable[[np.ndarray], float], dimensions: int, wanted: int
) -> Draws | None:
    """Draw until the weights are worth so many independent draws. The draws are the same at every call.

    :param log_likelihood: Of a point.
    :return: ``None`` if the likelihood is zero wherever it was tried.
    """
    sobol = torch.quasirandom.SobolEngine(dimensions + 1, scramble=True, seed=0)
    count, least = (
        max(_DRAWS_PER_DIMENSION * max(dimensions, 2), wanted),
        _LEAST_PER_DIMENSION * (dimensions + 1),
    )
    proposals, points = [(np.zeros(dimensions), np.eye(dimensions))], np.empty((0, dimensions))
    values: list[float] = []
    weights = None
    for _ in range(_MOST_ROUNDS):
        (mean, root), uniforms = (
            proposals[-1],
            sobol.draw(count, dtype=torch.float64).cpu().numpy() + 2.0**-31,
        )
        stretches = np.sqrt(_DEGREES / special.chdtri(_DEGREES, uniforms[:, -1:]))
        new = mean + stretches * special.ndtri(uniforms[:, :dimensions]) @ root.T
        values += map(log_likelihood, new)
        points, possible = np.concatenate((points, new)), np.isfinite(values)
        if not possible.any():
            proposals.append((mean, 2 * root))
            continue
        mixture = np.logaddexp.reduce([_log_student(points, *proposal) for proposal in proposals])
        plain = np.where(possible, -np.square(points).sum(-1) / 2 - mixture, -np.inf)
        tempered = special.softmax(plain + np.outer(_POWERS, np.where(possible, values, 0)), -1)
        sizes = _effective(tempered)
        if sizes[0] >= wanted:
            return Draws(tempered[0], True)
        weights = tempered[np.argmax(sizes >= min(least, sizes.max()))]
        # The last proposal counts as a few draws, which keeps the next from collapsing in any direction.
        mean, share = weights @ points, 1 / (1 + _effective(weights) / (dimensions + 1) * 3)
        spread = (points - mean).T * weights @ (points - mean)
        proposals.append((mean, np.linalg.cholesky((1 - share) * spread + share * root @ root.T)))
    return None if weights is None else Draws(weights, False)
