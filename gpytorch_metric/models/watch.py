"""The posterior at fixed points, kept current."""

import copy
from typing import Any

import torch
from gpytorch.models import GP
from torch import Tensor

from ..inference.moments import ConditionalMoments
from ..inputs.columns import column_names
from .transaction import lock_of


class Watch:
    """The latent ``mean`` and ``variance`` at fixed points, as the model would give them now.

    Reading either catches up with whatever has happened to the model. They carry no autograd graph.
    ``model.watch(points)`` makes one.

    :param model: The model to follow.
    :param points: One tensor for each of its inputs.
    :param options: Further arguments of its ``forward``.
    """

    _last: ConditionalMoments | None = None
    #: The points as they were given, if that was with named columns.
    _table: Any = None

    def __init__(self, model: GP, points: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self._read(points)
        if len(points) == 1 and column_names(points[0]):
            self._table = copy.deepcopy(points[0])
        self._marginals()

    @property
    def mean(self) -> Tensor:
        """The posterior mean, ``(..., m)``."""
        return self._marginals()[0]

    @property
    def variance(self) -> Tensor:
        """The posterior variance, ``(..., m)``."""
        return self._marginals()[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last": None}

    def _read(self, points: tuple[Any, ...]) -> None:
        with lock_of(self.model), torch.inference_mode(False):
            self.points = tuple(x.detach().clone() for x in self.model.read_points(*points))
            self._schema = self.model.column_names()

    @torch.no_grad()
    def _marginals(self) -> tuple[Tensor, Tensor]:
        model = self.model
        with lock_of(model):
            if self._table is not None and self._schema != model.column_names():
                # First data, new data or a checkpoint may have put the columns or levels in another order.
                self._read((self._table,))
            inputs = model.model_inputs([x.to(model.data_device()) for x in self.points])
            # Until it has caught up, an interruption must not leave a half-updated state behind.
            last, self._last = self._last, None
            mean, variance, self._last = model.marginals_at(inputs, self.options, last)
        return model.user_outputs(mean, variance)
