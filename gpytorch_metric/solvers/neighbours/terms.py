"""The terms of a sum of covariances, and what a low-rank part leaves of a covariance."""

from __future__ import annotations

from itertools import accumulate

from torch import Tensor

from ...inference.covariances import SUM, CombinedCovariance, Covariance, ScaledCovariance


class Term(Covariance):
    """One term of a sum, as a function of the whole's prepared points, of which it reads some ``columns``."""

    def __init__(self, base: Covariance, columns: slice) -> None:
        self.base, self.columns = base, columns
        self.parameters, self.opaque = base.parameters, base.opaque

    def _sides(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        # Kernels are exact on the diagonal only when both arguments are one tensor.
        left = x[..., self.columns]
        return left, left if y is x else y[..., self.columns]

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.base.between(*self._sides(x, y))

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        return self.base.matrix(*self._sides(x, y))

    def variance(self, x: Tensor) -> Tensor:
        return self.base.variance(x[..., self.columns]).expand(x.shape[:-1])


def terms_of(covariance: Covariance, width: int, start: int = 0) -> list[Term]:
    """The terms of a covariance whose prepared points are ``width`` columns from ``start`` on."""
    if isinstance(covariance, ScaledCovariance):
        terms = terms_of(covariance.base, width, start)
        return [Term(ScaledCovariance(term.base, covariance.scale), term.columns) for term in terms]
    if isinstance(covariance, CombinedCovariance) and covariance.combine is SUM:
        parts = zip(
            covariance.parts, covariance.widths, accumulate([start, *covariance.widths]), strict=False
        )
        return [term for part in parts for term in terms_of(*part)]
    return [Term(covariance, slice(start, start + width))]


class Remainder(Covariance):
    """A covariance less the inner products of some features. Points end in those, after ``width`` columns."""

    def __init__(self, covariance: Covariance, width: int) -> None:
        self.whole, self._width = Term(covariance, slice(width)), width
        self.opaque = covariance.opaque

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.whole.between(x, y) - x[..., self._width :] @ y[..., self._width :].mT

    def variance(self, x: Tensor) -> Tensor:
        return self.whole.variance(x) - x[..., self._width :].square().sum(-1)
