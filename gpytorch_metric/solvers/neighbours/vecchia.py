"""Vecchia's likelihood: the density of each block of points given its neighbours.

It is the likelihood of the models for large data, and the exact model's cheap stand-in. With one block that
holds every point, it is the exact likelihood.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...compute.ranks import Ranks
from ...compute.recompute import needing_gradients
from ...compute.rows import rows_at
from ...compute.sizes import chunk_entries, keep_freed_tiles, require_memory, spans
from ...compute.workers import share
from ...inference.covariances import NoisyGram
from ...linalg.batched import require_sound_rows
from ...linalg.cholesky import factor_corner
from ..base import Whitened, linked
from .blocks import Level, term_count
from .pivots import Features, Pivots, without_weights

_TILES_PER_CHUNK = 12
# Up to this many tiles keep their factors and graphs for the gradient. The others are factored again.
_KEPT_TILES = 10


class Density(Protocol):
    """A zero-mean Gaussian density, exact or approximate."""

    #: How many times as many terms it stands for as it evaluates.
    thinning: float
    ranks: Ranks

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        """Factor the matrix. It raises ``FactorizationError`` where that fails."""


class _Tile(NamedTuple):
    """Blocks of one shape that are factored together."""

    rows: Tensor
    members: int
    weights: Tensor

    def taken(self, values: Tensor) -> Tensor:
        return rows_at(values, self.rows)

    def gram(self, matrix: NoisyGram) -> Tensor:
        # A user's kernel need not take batches to be fitted exactly.
        points = self.taken(matrix.points).squeeze(0)
        return matrix.covariance.between(points, points).reshape(*self.rows.shape, -1)

    def factor(self, gram: Tensor, noise: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Overwrite ``gram``. Gives the factors, whether each pivot is sound, and the whitened columns."""
        diagonal = gram.diagonal(dim1=-2, dim2=-1).add_(noise)
        lower, sound = factor_corner(gram.mT, diagonal)
        return lower, sound, torch.linalg.solve_triangular(lower, columns, upper=False)

    def sums(self, lower: Tensor, whitened: Tensor) -> Tensor:
        """The products of the columns, flattened, followed by the log-determinant."""
        errors = whitened[..., -self.members :, :]
        products = (errors * self.weights[:, None, None]).flatten(-3, -2).mT @ errors.flatten(-3, -2)
        pivots = lower.diagonal(dim1=-2, dim2=-1)[..., -self.members :]
        return torch.cat((products.flatten(-2), 2 * pivots.log().sum(-1) @ self.weights[:, None]), -1)

    def slopes(self, lower: Tensor, whitened: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients in the Gram matrices and in the columns, of the mean log-density of ``columns @ c``.

        With ``A`` the whitened columns, ``E`` their last rows, ``W`` the last rows of ``L^-1``, and ``P`` the
        matrix ``E moments A'`` with its neighbours' columns doubled and one taken off its members' diagonal,
        the first is ``W' P L^-1 / 2``, up to an antisymmetric part.

        :param moments: The mean of ``c c'``.
        """
        count, size, weights = self.members, lower.shape[-1], self.weights[:, None, None]
        if count == size and len(lower) == 1:
            # Without neighbours, `W' W` is the inverse, which takes a quarter of the work.
            solved = torch.linalg.solve_triangular(lower.mT, whitened, upper=True)
            pulls = solved @ moments
            in_gram = torch.cholesky_inverse(lower).mT.baddbmm_(pulls, solved.mT, beta=-1)
            return in_gram.mul_(weights / 2), pulls * -weights
        pulls = whitened[:, -count:] @ moments * weights
        sides = lower.new_zeros(len(lower), 2 * count, size)
        sides[:, :count, -count:].diagonal(dim1=-2, dim2=-1).fill_(1)
        sides[:, count:] = pulls @ whitened.mT
        sides[:, count:, -count:].diagonal(dim1=-2, dim2=-1).sub_(weights[..., 0])
        sides[:, count:, -count:].div_(2)
        last, spread = torch.linalg.solve_triangular(lower.mT, sides.mT, upper=True).split(count, -1)
        return last @ spread.mT, last @ -pulls


def _less_features(gram: Tensor, columns: Tensor, rank: int) -> Tensor:
    """A copy of Gram matrices, less the inner products of the first ``rank`` of their rows' columns."""
    features = columns[..., :rank]
    return gram.baddbmm(features, features.mT, alpha=-1) if rank else gram.clone()


class VecchiaDensity:
    """The product of the terms of some levels, which workers and ranks share.

    :param plans: The levels of one or more orders. Several give the mean of their log-densities.
    :param pivots: The pivots of a low-rank part, which joins by Woodbury's identity. It needs all the terms.
    """

    def __init__(self, plans: Sequence[Sequence[Level]], ranks: Ranks, pivots: Pivots | None = None) -> None:
        keep_freed_tiles()
        self.ranks, self.pivots, self._tiles = ranks, pivots, []
        self.thinning = max(
            sum(level.total * level.members for level in plan) / term_count(plan) for plan in plans
        )
        alike = defaultdict(list)
        for levels in plans:
            for level in levels:
                alike[level.rows.shape[-1], level.members].append(level)
        for (size, members), same in alike.items():
            rows = torch.cat([level.rows for level in same])
            weights = torch.cat(
                [
                    rows.new_full((len(one.rows),), one.weight / len(plans), dtype=torch.float64)
                    for one in same
                ]
            )
            require_memory(8 * size**2, weights, f"A block of {size:,} points", "Pass fewer fit_neighbours.")
            part = ranks.share(len(rows))
            step = chunk_entries(rows.device) // (_TILES_PER_CHUNK * size**2)
            cuts = spans(part.start, part.stop, step)
            self._tiles += [_Tile(rows[cut], members, weights[cut]) for cut in cuts]

    def _features(self, matrix: NoisyGram) -> Tensor:
        points = matrix.points
        return (
            points[:, :0].detach()
            if self.pivots is None
            else Features(matrix.covariance, self.pivots)(points)
        )

    def _suits_workers(self, matrix: NoisyGram) -> bool:
        """On little work, workers mostly wait for each other's hold on the interpreter."""
        entries = sum(tile.rows.numel() * tile.rows.shape[-1] for tile in self._tiles)
        return not matrix.covariance.opaque and 4 * entries > chunk_entries(matrix.like.device)

    def _each(self, work: Callable[[int], Tensor], matrix: NoisyGram, zero: Tensor) -> Tensor:
        """The sum of ``work`` over the tiles of all ranks."""
        tiles, safe = range(len(self._tiles)), self._suits_workers(matrix)
        return self.ranks.total(lambda: sum(share(work, tiles, zero.device, safe), zero))

    @torch.no_grad()
    def variants(
        self, matrix: NoisyGram, columns: Tensor, signals: Tensor, extra_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Products and log-determinants for several multiples of the kernel, each with some more noise.

        They share the kernel's values. The log-determinant is infinite where the factorisation fails.
        """
        features = self._features(matrix)
        rank, joint = features.shape[-1], torch.cat((features, columns), -1)

        def work(index: int) -> Tensor:
            tile = self._tiles[index]
            taken, noise, found = tile.taken(joint), tile.taken(matrix.noise), []
            gram = _less_features(tile.gram(matrix), taken, rank)
            step = chunk_entries(gram.device) // (_TILES_PER_CHUNK * gram.numel())
            for part in spans(0, len(signals), step):
                lower, sound, whitened = tile.factor(
                    gram * signals[part, None, None, None], noise + extra_noise[part, None, None], taken
                )
                found.append(tile.sums(lower, whitened).where(sound.flatten(1).all(-1, True), torch.inf))
            return torch.cat(found)

        width = joint.shape[-1]
        total = self._each(work, matrix, columns.new_zeros(len(signals), width**2 + 1))
        scales = columns.new_ones(len(signals), width)
        scales[:, :rank] = signals.sqrt().unsqueeze(-1)
        joint_products = total[:, :-1].unflatten(-1, (width, width)) * scales[:, None] * scales[..., None]
        products, lower, _ = without_weights(joint_products, rank)
        return products, total[:, -1] + 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def _factored(
        self, index: int, matrix: NoisyGram, joint: Tensor, rank: int, tracked: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A tile's Gram matrices, the factors of their noisy remainders, and the whitened columns."""
        tile = self._tiles[index]
        with torch.set_grad_enabled(tracked):
            gram = tile.gram(matrix)
        taken, noise = tile.taken(joint), tile.taken(matrix.noise.detach())
        lower, sound, whitened = tile.factor(_less_features(gram.detach(), taken, rank), noise, taken)
        require_sound_rows(sound, tile.rows)
        return gram, lower, whitened

    @torch.no_grad()
    def remainder_products(self, matrix: NoisyGram, joint: Tensor, rank: int) -> Tensor:
        """``joint' B^-1 joint``, where ``B`` is what the first ``rank`` columns leave of the matrix."""

        def work(index: int) -> Tensor:
            return self._tiles[index].sums(*self._factored(index, matrix, joint, rank, False)[1:])

        width = joint.shape[-1]
        return self._each(work, matrix, joint.new_zeros(width**2 + 1))[:-1].view(width, width)

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        """Factor every block."""
        features, noise = self._features(matrix), matrix.noise.detach()
        rank, joint = features.shape[-1], torch.cat((features, columns), -1).detach()
        sources = [source for source in needing_gradients(matrix.sources) if source is not matrix.noise]
        kept: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

        def forward(index: int) -> Tensor:
            is_kept = index < _KEPT_TILES
            _, lower, whitened = parts = self._factored(index, matrix, joint, rank, is_kept and bool(sources))
            if is_kept:
                kept[index] = parts
            return self._tiles[index].sums(lower, whitened)

        width = joint.shape[-1]
        total = self._each(forward, matrix, joint.new_zeros(width**2 + 1))
        products, weight_factor, weight_means = without_weights(total[:-1].view(width, width), rank)

        def link(coefficients: Tensor, scale: float) -> Tensor:
            # The gradient is the posterior mean, over the weights, of the gradient at given weights.
            mean = torch.cat((-weight_means @ coefficients, coefficients.new_ones(1)))
            moments = torch.outer(mean, mean) / scale
            moments[:rank, :rank] += torch.cholesky_inverse(weight_factor)

            def backward(index: int) -> tuple[Sequence[Tensor | None], Tensor, Tensor]:
                tile = self._tiles[index]
                parts = kept.pop(index, None) or self._factored(index, matrix, joint, rank, bool(sources))
                gram, lower, whitened = parts
                errors = whitened[..., rank:] @ coefficients.unsqueeze(-1)
                in_gram, in_columns = tile.slopes(
                    lower, torch.cat((whitened[..., :rank], errors), -1), moments
                )
                if rank:
                    in_columns[..., :rank] -= (in_gram + in_gram.mT) @ tile.taken(joint)[..., :rank]
                in_sources: Sequence[Tensor | None] = [None] * len(sources)
                if gram.requires_grad:
                    in_sources = torch.autograd.grad(gram, sources, in_gram, True, allow_unused=True)
                return in_sources, in_gram.diagonal(dim1=-2, dim2=-1).flatten(), in_columns.flatten(0, 1)

            totals = [torch.zeros_like(source) for source in sources]
            in_noise, in_joint = torch.zeros_like(noise), noise.new_zeros(len(noise), rank + 1)
            results = share(backward, range(len(self._tiles)), noise.device, self._suits_workers(matrix))
            for tile, (in_sources, in_diagonal, in_columns) in zip(self._tiles, results, strict=True):
                for total, slope in zip(totals, in_sources, strict=True):
                    if slope is not None:
                        total += slope
                in_noise.index_add_(0, tile.rows.flatten(), in_diagonal)
                in_joint.squeeze(-1).index_add_(0, tile.rows.flatten(), in_columns.squeeze(-1))
            tensors = (*sources, matrix.noise, features, columns @ coefficients)
            return linked(tensors, (*totals, in_noise, in_joint[:, :rank], in_joint[:, rank]), noise)

        return Whitened(products, total[-1] + 2 * weight_factor.diagonal().log().sum(), link)
