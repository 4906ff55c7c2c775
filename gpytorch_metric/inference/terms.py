"""A covariance as a sum of products, which is how a solver finds its structure."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .covariances import PRODUCT, CombinedCovariance, Covariance, ScaledCovariance
from .functionals import FunctionalCovariance


class Factor(NamedTuple):
    """A covariance of some ``columns`` of the prepared points."""

    covariance: Covariance
    columns: slice


class Product(NamedTuple):
    """The product of some numbers and some factors. Without any it is one."""

    scales: tuple[Tensor, ...] = ()
    factors: tuple[Factor, ...] = ()

    def keys(self, points: Tensor) -> Tensor:
        """The columns of the prepared points that the product depends on."""
        return torch.cat([points[:, :0], *(points[:, factor.columns] for factor in self.factors)], -1)

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        """The values at all pairs of prepared points ``(n, D)`` and ``(m, D)``."""
        matrices = []
        for covariance, columns in self.factors:
            rows = x[:, columns]
            matrices.append(covariance.matrix(rows, rows if y is x else y[:, columns]))
        return reduce(torch.mul, (*(matrices or [x.new_ones(len(x), len(y))]), *self.scales))


def has_factor(covariance: Covariance, is_wanted: Callable[[Covariance], object]) -> bool:
    """Whether a covariance is made with a wanted one, by sums, products and scales."""
    if isinstance(covariance, (ScaledCovariance, FunctionalCovariance)):
        return has_factor(covariance.base, is_wanted)
    if isinstance(covariance, CombinedCovariance):
        return any(has_factor(part, is_wanted) for part in covariance.parts)
    return bool(is_wanted(covariance))


def products(
    covariance: Covariance,
    opens: Callable[[Covariance], bool] = lambda _: False,
    columns: slice = slice(0, None),
    is_factor: bool = False,
) -> list[Product]:
    """The terms of a covariance without batches, between values.

    :param opens: Whether to multiply out a sum that is a factor of a product.
    """
    if isinstance(covariance, FunctionalCovariance):
        return products(covariance.base, opens, columns, is_factor)
    if isinstance(covariance, ScaledCovariance):
        terms = products(covariance.base, opens, columns, is_factor)
        return [Product((*term.scales, covariance.scale), term.factors) for term in terms]
    if isinstance(covariance, CombinedCovariance):
        edges = itertools.accumulate(covariance.widths, initial=columns.start)
        parts = zip(covariance.parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        if covariance.combine is PRODUCT:
            choices = itertools.product(*(products(part, opens, span, True) for part, span in parts))
            return [Product(*(sum(sides, ()) for sides in zip(*choice, strict=True))) for choice in choices]
        if not is_factor or opens(covariance):
            return [term for part, span in parts for term in products(part, opens, span, is_factor)]
    return [Product((), (Factor(covariance, columns),))]
