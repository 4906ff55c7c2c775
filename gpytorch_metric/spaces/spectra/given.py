"""Eigenpairs that a user gives. A prepared point is the row of the eigenfunctions' values."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..pairing import MATCHING, Pairing
from .base import Features, Matern, MaternWeights, Spectrum


def weighted_products(x: Tensor, y: Tensor, shares: Tensor, pairing: Pairing) -> Tensor:
    """The kernel of eigenfunctions with these values, and the variances ``shares`` ``(*batch, 1, K)``."""
    return ((x * y) @ shares.mT).squeeze(-1) if pairing is MATCHING else (x * shares) @ y.mT


@dataclass(frozen=True)
class GivenMatern(Matern):
    tables: tuple[Tensor, ...]

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return weighted_products(x, y, self.tables[0], pairing)

    def variance(self, x: Tensor) -> Tensor:
        return self.values(x, x, MATCHING)


@dataclass(frozen=True)
class GivenSpectrum(Spectrum):
    space: Any

    def _shares(self, weights: MaternWeights) -> Tensor:
        space, like = self.space, weights.lengthscale
        shares = weights.log(space.eigenvalues.to(like), space.dimension).softmax(-1).unsqueeze(-2)
        return shares / (shares * space.mean_squares.to(like)).sum(-1, keepdim=True)

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        return GivenMatern((self._shares(weights).to(dtype),))

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        return partial(_scaled, self._shares(weights).sqrt())

    def distances(self, x: Tensor) -> Tensor:
        return lengthscales_between(x, self.space.least_positive, self.space.eigenvalues.max().item())


def _scaled(roots: Tensor, x: Tensor) -> Tensor:
    return x * roots.to(x.dtype)


def lengthscales_between(x: Tensor, least_positive: float, fastest: float) -> Tensor:
    """In place of distances between the points, lengthscales that span the modes of these eigenvalues.

    Paths have other units than a Laplacian, and cost a search each.
    """
    ranks = torch.arange(x.shape[-2], dtype=x.dtype, device=x.device)
    shares = ((ranks.unsqueeze(-1) - ranks).abs() - 1).clamp_min(0) / max(len(ranks) - 2, 1)
    shortest, longest = math.sqrt(2 / fastest), math.sqrt(8 / least_positive)
    return (x.unsqueeze(-2) != x.unsqueeze(-3)).any(-1) * shortest * (longest / shortest) ** shares.sqrt()
