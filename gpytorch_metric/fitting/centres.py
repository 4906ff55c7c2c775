"""Averages over small regions as values at their centres, on which a search is far cheaper."""

from __future__ import annotations

import copy

import torch

from ..inference.functionals import SLOPE, VALUE, FunctionalCovariance
from .regression import Regression

# A region is small if its radius is at most this share of that of all the points.
_SMALL_REGION = 0.2


@torch.no_grad()
def at_centres(data: Regression) -> Regression | None:
    """The data with each average at the most central of its points, if all are over small regions."""
    covariance = data.covariance()
    if not isinstance(covariance, FunctionalCovariance) or not len(covariance.terms.points):
        return None
    kinds, width = data.points[:, -1].long(), covariance.prepared_width
    averages = (kinds > VALUE).nonzero().squeeze(-1)
    points, weights, owners = terms = covariance.terms.of(kinds[averages])
    if (kinds == SLOPE).any() or (weights < 0).any() or not len(averages):
        return None
    totals = terms.sums(torch.ones_like(weights), len(averages), 0)
    means = terms.sums(points, len(averages), 0) / totals.unsqueeze(-1)
    squares = (points - means[owners]).square().sum(-1)
    if squares.mean() > _SMALL_REGION**2 * data.points[:, :width].var(0).sum():
        return None
    # A mean of points need not be a point of their space.
    order = squares.argsort(stable=True)
    order = order[owners[order].argsort(stable=True)]
    central = order[torch.searchsorted(owners, torch.arange(len(averages), device=owners.device))]
    sizes = data.points.new_ones(len(kinds)).index_put((averages,), totals)
    simpler = copy.copy(data)
    simpler.points = data.points[:, :width].index_put((averages,), points[central])
    simpler.covariance = lambda: data.covariance().base  # type: ignore[attr-defined]
    simpler.noise = lambda: data.noise() / sizes.square()
    simpler.columns = lambda: data.columns() / sizes.unsqueeze(-1)
    return simpler
