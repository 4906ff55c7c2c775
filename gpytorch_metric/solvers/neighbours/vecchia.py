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
    own: int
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
        return lower, sound, torch.linalg.solve_triangular(lower, self.taken(columns), upper=False)

    def sums(self, lower: Tensor, whitened: Tensor) -> Tensor:
        """The products of the columns, flattened, followed by the log-determinant."""
        own = whitened[..., -self.own :, :]
        products = (own * self.weights[:, None, None]).flatten(-3, -2).mT @ own.flatten(-3, -2)
        pivots = lower.diagonal(dim1=-2, dim2=-1)[..., -self.own :]
        return torch.cat((products.flatten(-2), 2 * pivots.log().sum(-1) @ self.weights[:, None]), -1)

    def slopes(self, lower: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients in the Gram matrices and in the residuals, from the whitened residuals.

        With ``U`` the last columns of ``L^-T``, ``e`` the last errors, ``u = U e``, and ``a`` the neighbours'
        solution alone, the first is ``(u (u + 2 a)' - U U') / 2``, up to an antisymmetric part.
        """
        own, size = self.own, lower.shape[-1]
        if own == size and len(lower) == 1:
            # Without neighbours, `U U'` is the inverse, which takes a quarter of the work.
            solved = torch.linalg.solve_triangular(lower.mT, errors[..., None], upper=True)
            half = self.weights[:, None, None] / 2
            in_gram = torch.cholesky_inverse(lower).mT.baddbmm_(solved, solved.mT, beta=-1).mul_(half)
            return in_gram, solved.squeeze(-1) * -self.weights[:, None]
        sides = lower.new_zeros(len(lower), own + 1, size).mT
        sides[:, -own:, :own].diagonal(dim1=-2, dim2=-1).fill_(1)
        sides[:, :-own, -1] = errors[:, :-own]
        solved = torch.linalg.solve_triangular(lower.mT, sides, upper=True)
        contrast = (solved[..., :own] @ errors[:, -own:, None]).squeeze(-1)
        weighted = contrast * self.weights[:, None]
        left = solved * (self.weights[:, None, None] / -2)
        left[..., -1] = weighted / 2
        solved[..., -1].mul_(2).add_(contrast)
        return left @ solved.mT, -weighted


class VecchiaDensity:
    """The product of the terms of some levels, which workers and ranks share.

    :param plans: The levels of one or more orders. Several give the mean of their log-densities.
    """

    def __init__(self, plans: Sequence[Sequence[Level]], ranks: Ranks) -> None:
        keep_freed_tiles()
        self.ranks, self._tiles = ranks, []
        self.thinning = max(sum(level.total * level.own for level in own) / term_count(own) for own in plans)
        alike = defaultdict(list)
        for levels in plans:
            for level in levels:
                alike[level.rows.shape[-1], level.own].append(level)
        for (size, own), same in alike.items():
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
            self._tiles += [_Tile(rows[cut], own, weights[cut]) for cut in spans(part.start, part.stop, step)]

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

        def work(index: int) -> Tensor:
            tile = self._tiles[index]
            gram, noise, found = tile.gram(matrix), tile.taken(matrix.noise), []
            step = chunk_entries(gram.device) // (_TILES_PER_CHUNK * gram.numel())
            for part in spans(0, len(signals), step):
                lower, sound, whitened = tile.factor(
                    gram * signals[part, None, None, None], noise + extra_noise[part, None, None], columns
                )
                found.append(tile.sums(lower, whitened).where(sound.flatten(1).all(-1, True), torch.inf))
            return torch.cat(found)

        width = columns.shape[-1]
        total = self._each(work, matrix, columns.new_zeros(len(signals), width**2 + 1))
        return total[:, :-1].unflatten(-1, (width, width)), total[:, -1]

    def whiten(self, matrix: NoisyGram, columns: Tensor) -> Whitened:
        """Factor every block."""
        noise, fixed = matrix.noise.detach(), columns.detach()
        sources = [own for own in needing_gradients(matrix.sources) if own is not matrix.noise]
        kept: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

        def factored(index: int, tracked: bool) -> tuple[Tensor, Tensor, Tensor]:
            tile = self._tiles[index]
            with torch.set_grad_enabled(tracked and bool(sources)):
                gram = tile.gram(matrix)
            lower, sound, whitened = tile.factor(gram.detach().clone(), tile.taken(noise), fixed)
            require_sound_rows(sound, tile.rows)
            return gram, lower, whitened

        def forward(index: int) -> Tensor:
            _, lower, whitened = parts = factored(index, index < _KEPT_TILES)
            if index < _KEPT_TILES:
                kept[index] = parts
            return self._tiles[index].sums(lower, whitened)

        def link(coefficients: Tensor, scale: float) -> Tensor:
            def backward(index: int) -> tuple[Sequence[Tensor | None], Tensor, Tensor]:
                gram, lower, whitened = kept.pop(index) if index in kept else factored(index, True)
                in_gram, in_residual = self._tiles[index].slopes(
                    lower, whitened @ (coefficients / scale**0.5)
                )
                in_sources: Sequence[Tensor | None] = [None] * len(sources)
                if gram.requires_grad:
                    in_sources = torch.autograd.grad(gram, sources, in_gram, True, allow_unused=True)
                return in_sources, in_gram.diagonal(dim1=-2, dim2=-1).flatten(), in_residual.flatten()

            totals = [torch.zeros_like(source) for source in sources]
            in_noise, in_residuals = noise.new_zeros(2, len(noise))
            results = share(backward, range(len(self._tiles)), noise.device, self._suits_workers(matrix))
            for tile, (in_sources, own_noise, own_residuals) in zip(self._tiles, results, strict=True):
                for total, own in zip(totals, in_sources, strict=True):
                    if own is not None:
                        total += own
                in_noise.index_add_(0, tile.rows.flatten(), own_noise)
                in_residuals.index_add_(0, tile.rows.flatten(), own_residuals, alpha=scale**-0.5)
            tensors = (*sources, matrix.noise, columns @ coefficients)
            return linked(tensors, (*totals, in_noise, in_residuals), noise)

        width = columns.shape[-1]
        total = self._each(forward, matrix, fixed.new_zeros(width**2 + 1))
        return Whitened(total[:-1].view(width, width), total[-1], link)
