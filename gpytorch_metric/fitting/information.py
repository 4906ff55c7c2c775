"""Vecchia's likelihood with its score and Fisher's information, for many parameters at once.

A term is the density of one reading given earlier ones. With ``u`` its row of the inverse factor, ``e`` its
whitened error and ``w`` the solution for the earlier readings alone, a change ``dK`` moves its mean by
``a = u' dK w`` deviations and the logarithm of its variance by ``b = u' dK u``. The term's score is
``e a + (e^2 - 1) b / 2``, and its information ``a a' + b b' / 2``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.rows import rows_at
from ..inference.covariances import Covariance
from ..linalg.batched import require_sound_rows
from ..linalg.cholesky import factor_corner
from ..solvers.neighbours.blocks import Level

# Blocks are taken together until they have this many entries, which stay in the cache.
_TILE_ENTRIES = 2**17


class Direction(NamedTuple):
    """How the noisy covariance changes with one number, or with a value at each row.

    A change by ``d`` at each row adds ``diag(d) G + G' diag(d)``. The kernel's part of ``G`` is the
    difference that ``covariance`` and ``points`` make, on the left side, times ``rate``.
    """

    covariance: Covariance | None
    points: Tensor
    rate: float
    #: The noise's part of ``G``, which is diagonal.
    noise: Tensor | None
    #: The change at each row for each of some weights; ``None`` for one number.
    design: Tensor | None


class _Tile(NamedTuple):
    rows: Tensor
    #: How many of a block's rows are terms.
    terms: int
    points: Tensor
    gram: Tensor
    lower: Tensor
    whitened: Tensor


class Terms:
    """The terms of some blocks at one setting of the hyperparameters.

    :param columns: The features of the mean, whose coefficients are solved for, and then the residuals.
    :raises FactorizationError: If a block is singular.
    """

    def __init__(
        self, levels: Sequence[Level], covariance: Covariance, points: Tensor, noise: Tensor, columns: Tensor
    ) -> None:
        self._tiles, whitened, pivots = [], [], []
        for blocks, count, _ in levels:
            for rows in blocks.split(max(_TILE_ENTRIES // blocks.shape[-1] ** 2, 1)):
                block = rows_at(points, rows)
                gram = covariance.between(block, block)
                noisy = gram.clone()
                diagonal = noisy.diagonal(dim1=-2, dim2=-1).add_(rows_at(noise, rows))
                lower, sound = factor_corner(noisy.mT, diagonal)
                require_sound_rows(sound, rows)
                solved = torch.linalg.solve_triangular(lower, rows_at(columns, rows), upper=False)
                self._tiles.append(_Tile(rows, count, block, gram, lower, solved))
                whitened.append(solved[:, -count:].flatten(0, 1))
                pivots.append(lower.diagonal(dim1=-2, dim2=-1)[:, -count:].flatten())
        stacked = torch.cat(whitened)
        products = stacked.T @ stacked
        # A sample of the terms may miss a rare covariate.
        trend = torch.linalg.pinv(products[:-1, :-1], hermitian=True) @ products[:-1, -1]
        self._coefficients = torch.cat((-trend, trend.new_ones(1)))
        #: Each term's whitened error.
        self.errors = stacked @ self._coefficients
        #: Up to a constant.
        self.log_likelihood = -(self.errors.square().sum() / 2 + torch.cat(pivots).log().sum()).item()

    def score_and_information(self, directions: Sequence[Direction]) -> tuple[Tensor, Tensor]:
        """For the numbers and the weights of all directions in turn."""
        score, information = self.errors.new_zeros(()), self.errors.new_zeros(())
        for tile in self._tiles:
            count, size, errors = tile.terms, tile.rows.shape[-1], tile.whitened @ self._coefficients
            places = torch.arange(size, device=errors.device)
            at_term = (places.unsqueeze(-1) == places[-count:]).expand(len(errors), -1, -1)
            earlier = errors.unsqueeze(-1) * (places.unsqueeze(-1) < places[-count:])
            # Each term's `u`, and then each term's `w`.
            solved = torch.linalg.solve_triangular(
                tile.lower.mT, torch.cat((at_term, earlier), -1), upper=True
            ).mT.contiguous()
            slopes = torch.cat([_slopes(tile, solved, one) for one in directions], -1)
            last = errors[:, -count:]
            score = score + torch.cat((last, (last.square() - 1) * 0.5**0.5), -1).flatten() @ slopes.flatten(
                0, 1
            )
            slopes[:, count:] *= _curvature(last.square().mean(-1)).sqrt()[:, None, None]
            slopes = slopes.flatten(0, 1)
            information = information + slopes.T @ slopes
        return score, information


def _curvature(ratio: Tensor) -> Tensor:
    """The factor on the information with which one step mends a variance that is off by this ratio.

    It is one where the variance is right. Plain scoring would overshoot one that is too small, and lower one
    that is too large by a factor of e at a time.
    """
    logarithm = ratio.clamp_min(1e-8).log()
    return (logarithm.expm1() / logarithm).where(logarithm != 0, 1)


def _slopes(tile: _Tile, solved: Tensor, direction: Direction) -> Tensor:
    """Each term's ``a``, and then each term's ``b / sqrt(2)``, ``(blocks, 2 terms, weights)``."""
    moved = None
    if direction.covariance is not None:
        change = direction.covariance.between(rows_at(direction.points, tile.rows), tile.points) - tile.gram
        moved = (solved @ change.mT).mul_(direction.rate)
    if direction.noise is not None:
        diagonal = solved * rows_at(direction.noise, tile.rows).unsqueeze(-2)
        moved = diagonal if moved is None else moved.add_(diagonal)
    assert moved is not None
    (inverse, earlier), (of_inverse, of_earlier) = solved.split(tile.terms, -2), moved.split(tile.terms, -2)
    in_mean = torch.addcmul(inverse * of_earlier, earlier, of_inverse)
    at_rows = torch.cat((in_mean, inverse * of_inverse * 2**0.5), -2)
    if direction.design is None:
        return at_rows.sum(-1, keepdim=True)
    return at_rows @ rows_at(direction.design, tile.rows)
