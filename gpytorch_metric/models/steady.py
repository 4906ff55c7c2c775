"""A ready-made model's posterior, kept for as long as one comparison shows that nothing has changed.

Up to about a thousand points, reading the hyperparameters and comparing each with the stored factor's takes
longer than the arithmetic of an update.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import NamedTuple

import torch
from gpytorch.means import ConstantMean
from torch import Tensor, nn

from ..inference.dense import DenseCache, DensePosterior
from ..inference.gpytorch_internals import module_tables, packed
from ..inference.protocols import Observations
from .likelihoods import FixedNoise, LearnedNoise
from .means import FixedMean
from .priors import Prior

# Beyond this many numbers in the parameters and buffers, packing them costs more than it saves.
_MOST_NUMBERS = 4096
# A user's own class may compute its values from anything.
_KNOWN_PACKAGES = ("gpytorch.", "gpytorch_metric.", "torch.nn.modules.")


class Parts(NamedTuple):
    """Every attribute of a model's modules by identity, and its hyperparameters as live tensors."""

    tables: list[dict[str, object]]
    attributes: list[object]
    tensors: list[Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> Parts | None:
        """``None`` if the attributes and tensors might not be all that the model's prior depends on."""
        tables = [module_tables(model)[0]]
        tensors: list[Tensor] = []
        modules = list(tables[0].values())
        for module in modules:
            if not type(module).__module__.startswith(_KNOWN_PACKAGES):
                return None
            children, parameters, buffers = module_tables(module)
            tables += (vars(module), children, parameters, buffers)
            modules += (child for child in children.values() if child is not None)
            tensors += (own for own in (*parameters.values(), *buffers.values()) if own is not None)
        if sum(tensor.numel() for tensor in tensors) > _MOST_NUMBERS:
            return None
        return cls(tables, list(_attributes(tables)), tensors)

    def are_of(self, model: nn.Module) -> bool:
        """Whether they are this model's, with none added, removed or replaced."""
        now = list(_attributes(self.tables))
        same = len(now) == len(self.attributes) and all(map(is_, now, self.attributes))
        return same and self.tables[0] is module_tables(model)[0]


def _attributes(tables: list[dict[str, object]]) -> chain[object]:
    return chain.from_iterable(map(dict.values, tables))


def has_constant_mean_and_noise(model: nn.Module) -> bool:
    """Whether a new observation's prior mean and noise are those of the others."""
    return type(model.mean_module) in (ConstantMean, FixedMean) and type(model.likelihood) in (
        LearnedNoise,
        FixedNoise,
    )


@dataclass(frozen=True, kw_only=True)
class SteadyCache(DenseCache):
    """A posterior without batches or a graph, and what it was made from."""

    posterior: DensePosterior
    #: Its mean is one number, and its points are of no use.
    prior: Prior
    parts: Parts
    #: The hyperparameters and the data in one vector.
    values: Tensor

    @classmethod
    def of(cls, posterior: DensePosterior, prior: Prior, parts: Parts, x: Tensor, y: Tensor) -> SteadyCache:
        values = packed([*parts.tensors, x, y])
        return cls(posterior.solution, posterior=posterior, prior=prior, parts=parts, values=values)

    def holds(self, model: nn.Module, x: Tensor, y: Tensor) -> bool:
        """Whether conditioning on ``x`` and ``y`` afresh would give this posterior, with no graph either."""
        tensors = [*self.parts.tensors, x, y]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return False
        if self.values.is_inference() > torch.is_inference_mode_enabled() or not self.parts.are_of(model):
            return False
        sound = x.dim() == 2 and y.shape == self.posterior.residual.shape and x.dtype == self.prior.mean.dtype
        return sound and x.device == y.device == self.values.device and packed(tensors).equal(self.values)

    def prior_at(self, x: Tensor) -> Prior:
        """The prior at other points."""
        prior = self.prior
        return Prior(
            prior.mean.expand(x.shape[:-1]), prior.covariance, prior.points_of(x), True, prior.columns
        )

    def extended(self, x: Tensor, y: Tensor) -> SteadyCache:
        """The same for data that begins with the old."""
        known, prior = self.posterior.size, self.prior
        sites = prior.points_of(x[known:])
        noise = self.posterior.observations.noise[:1].expand(len(sites))
        posterior = self.posterior.extend(Observations(sites, noise, y[known:].to(sites.dtype) - prior.mean))
        return self.of(posterior, prior, self.parts, x, y)
