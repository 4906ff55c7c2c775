"""A covariance times a factor at each point."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..special.jets import Jet, Tangents, product_jet
from .covariances import Covariance, Factors, Features, picked


class ModulatedCovariance(Covariance):
    """``a(x) a(y) base(x, y)``. A prepared point ends in its ``a``.

    :param prepare: Gives the prepared points.
    :param definition: All that it depends on.
    :param peak: A bound on the covariance, as a multiple of the base's envelope.
    :param columns: Those of the points that the base reads.
    """

    def __init__(
        self,
        base: Covariance,
        prepare: Callable[[Tensor], Tensor],
        definition: Any,
        peak: Tensor,
        columns: list[int] | None,
    ) -> None:
        self.base, self._prepare, self.peak, self.columns = base, prepare, peak, columns
        self.parameters, self.definition = base.parameters, ("modulated", base.definition, definition)
        self.opaque, self.rank, self.is_light = base.opaque, base.rank, base.is_light
        self.features_are_draws = base.features_are_draws

    def prepare(self, points: Tensor) -> Tensor:
        return self._prepare(points)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        left = x[..., :-1]
        return self.base.between(left, left if y is x else y[..., :-1]) * x[..., -1:] * y[..., -1:].mT

    def variance(self, x: Tensor) -> Tensor:
        return self.base.variance(x[..., :-1]) * x[..., -1].square()

    def root(self, x: Tensor) -> Tensor:
        return self.base.root(x[..., :-1]) * x[..., -1:]

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        factors = product_jet(*(side.columns(slice(-1, None)) for side in (x, y)))
        return self.base.jet(*(side.columns(slice(-1)) for side in (x, y))) * factors

    def factors(self, columns: list[int]) -> Factors:
        return self.base.factors(picked(columns, self.columns))

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        features = self.base.random_features(count, generator, prepared_like[..., :-1])
        return lambda x: features(x[..., :-1]) * x[..., -1:]
