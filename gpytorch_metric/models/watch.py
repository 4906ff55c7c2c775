"""The posterior at fixed points, kept current at O(n m) per observation."""

from typing import Any, cast

import torch
from torch import Tensor

from ..inference.moments import ConditionalMoments
from ..inference.protocols import StoredPosterior
from ..solvers.dense.solution import Slack
from .priors import UnsupportedPriorError
from .stored import StoredModel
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

    def __init__(self, model: StoredModel, points: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        with torch.inference_mode(False):
            self.points = tuple(x.detach().clone() for x in model.read_points(*points))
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

    @torch.no_grad()
    def _marginals(self) -> tuple[Tensor, Tensor]:
        model = self.model
        with lock_of(model):
            inputs = model.model_inputs([x.to(model.data_device()) for x in self.points])
            try:
                prior, posterior, dtype = model.query_at(*inputs, **self.options)
            except UnsupportedPriorError:
                found = model(*inputs, **self.options)
                return model.user_outputs(found.mean, found.variance)
            if posterior is None:
                mean, variance = prior.mean.clone(), prior.moments().variance()
            else:
                slack = 0.0 if prior.direct or prior.exact_points else Slack.of(prior.mean.dtype)
                # Until it has caught up, an interruption must not leave a half-updated state behind.
                last, self._last = self._last, None
                self._last = moments = cast(StoredPosterior, posterior).followed(prior.sites, last, slack)
                mean, variance = prior.mean + moments.mean(), moments.variance()
        both = (moment.to(dtype) for moment in torch.broadcast_tensors(mean, variance))
        mean, variance = (
            moment.unflatten(-1, (-1, prior.tasks)) if prior.tasks else moment for moment in both
        )
        return model.user_outputs(mean, variance)
