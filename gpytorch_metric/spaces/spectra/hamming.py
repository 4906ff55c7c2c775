"""Hamming graphs, whose heat kernel is a power of the number of places that differ."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...special.gamma_mixture import gamma_nodes
from ...special.sampling import choose, plane_waves, tail_shares, wave_count
from ..pairing import MATCHING, Pairing
from .base import Features, Matern, MaternWeights, Spectrum, on_device


@dataclass(frozen=True)
class HammingMatern(Matern):
    """The table holds the kernel at each distance."""

    space: Any
    tables: tuple[Tensor, ...]

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        (table,) = self.tables
        starts = torch.arange(0, table.numel(), table.shape[-1], device=table.device).view(
            *table.shape[:-1], 1
        )
        if pairing is MATCHING:
            return table.take(self.space.prepared_distance(x, y).long() + starts)
        return table.take(self.space.prepared_pairwise(x, y).long() + starts.unsqueeze(-1))


@dataclass(frozen=True)
class HammingSpectrum(Spectrum):
    """As in GeometricKernels, the word length counts as the dimension in the Matern exponent."""

    space: Any
    normalized: bool

    @property
    def _rate(self) -> float:
        """The eigenvalue that each place of a word adds."""
        degree = self.space.dim * (self.space.symbols - 1)
        return self.space.symbols / (degree if self.normalized else 1)

    def _mixture(self, weights: MaternWeights) -> tuple[Tensor, Tensor, Tensor]:
        """Times in units of the rate; at each, the odds that a place is not constant, and the log-weight."""
        times, log_weights = weights.time * self._rate, torch.zeros_like(weights.time)
        if weights.nu is not None:
            shape = weights.nu + self.space.dim / 2
            # The highest eigenvalue draws weight to earlier times, by no more than the words' number can.
            pull = self.space.dim * math.log(self.space.symbols) / shape
            earlier = (times[..., 0] * self.space.dim / weights.nu).log1p().minimum(pull + (2 * pull).sqrt())
            nodes, log_weights = gamma_nodes(shape, earlier=earlier)
            times = times * (shape / weights.nu).unsqueeze(-1) * nodes.exp()
        odds = (self.space.symbols - 1) * torch.exp(-times)
        return times, odds, log_weights + self.space.dim * odds.log1p()

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        times, odds, log_weights = self._mixture(weights)
        distances = torch.arange(self.space.dim + 1, device=times.device)
        shapes = (-torch.expm1(-times) / (1 + odds)).unsqueeze(-1) ** distances
        table = (log_weights.softmax(-1).unsqueeze(-2) @ shapes).squeeze(-2)
        return HammingMatern(self.space, ((table / table[..., :1]).to(dtype),))

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        from scipy.special import betaln

        dim, symbols = self.space.dim, self.space.symbols
        degrees = np.arange(dim, -1, -1.0)
        log_counts = degrees * math.log(symbols - 1) - betaln(degrees + 1, dim - degrees + 1)
        tails, amplitudes = tail_shares(wave_count(count), rng)
        drawn = degrees[choose(log_counts + weights.host_log(degrees * self._rate, dim), tails)]
        varies = rng.random((dim, len(tails))).argsort(0) < drawn[..., None, :]
        frequencies = varies * rng.integers(1, symbols, varies.shape) * (2 * math.pi / symbols)
        return partial(
            plane_waves, *(on_device(part, weights.lengthscale) for part in (frequencies, amplitudes))
        )

    def distances(self, x: Tensor) -> Tensor:
        # At this lengthscale the heat kernel has fallen to about 1 / e at the distance.
        return (2 / self._rate * (self.space.pairwise(x, x) * self.space.symbols).log1p()).sqrt()
