"""The priors of gradients and averages, from a model's prior of values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..compute.batches import concatenate, unexpand
from ..compute.sizes import chunk_entries, spans
from ..inference.covariances import picked
from ..inference.functionals import FunctionalCovariance
from ..inference.rows import Functionals
from ..kernels.invariant import InvariantKernel
from ..predictions.distribution import ExactNormal
from ..special.followed import require_followed
from ..special.jets import Tangents
from ..special.tangent_frames import Frame
from .measurements import frame_at
from .priors import Prior, Query, Tangent

# A product with the covariance takes at least this many averages, since each product has a fixed cost.
_FEWEST_AVERAGES_AT_ONCE = 24


class FunctionalPriors(NamedTuple):
    """For a solver that takes slopes and averages as sites."""

    model: nn.Module
    #: Gives the prior of the values at some points, whose sites are those points.
    of_values: Callable[[Tensor], Prior]
    #: What the training rows measure. The covariances know their averages too.
    held: Functionals | None

    def of_rows(self, x: Tensor, functionals: Functionals) -> Prior:
        """The prior of what some rows measure."""

        def levels(points: Tensor) -> Tensor:
            return _levels(plain if points is x else self.of_values(points))

        x = unexpand(x, 2)
        plain = self.of_values(x)
        if self.held is not None and functionals is not self.held:
            functionals = functionals.after(self.held)
        measured, seen = functionals.of(levels, x), functionals.on_columns(plain.columns)
        return plain._replace(
            mean=measured[..., 0],
            covariance=FunctionalCovariance(plain.covariance, seen.terms, plain.points.dtype),
            points=seen.sites(plain.points),
            direct=False,
            exact_points=True,
            features=None if plain.features is None else measured[..., 1:],
        )

    def of_gradient(self, x: Tensor) -> tuple[Prior, Tensor, Functionals]:
        """The prior of the gradient's components, and their rows."""
        frame = self.frame(x, x)
        rows, slopes = Functionals.slopes(x, frame.velocities)
        components = self.of_rows(rows, slopes)
        with torch.no_grad():
            # A kernel without derivatives is refused now, and not when a lazy result is first read.
            components.covariance.variance(components.covariance.prepare(components.points[..., -1:, :]))
        return components._replace(tangent=Tangent(frame, components)), rows, slopes

    def frame(self, given: Tensor, x: Tensor) -> Frame:
        """The frames at the ``given`` points, which are ``x`` in the model's float type."""
        plain = self.of_values(x)
        frame = frame_at(plain.covariance, plain.columns, given)
        points, velocities = torch.broadcast_tensors(x.unsqueeze(-2), frame.velocities.to(x.dtype))
        self._require_followed(plain, Tangents(points, velocities))
        return frame

    @torch.no_grad()
    def column_places(self, x: Tensor) -> Tensor:
        """A number for each column, the same for those that one lengthscale or one curved space measures."""
        places = list(range(x.shape[-1]))
        kernels = [part for part in self.model.modules() if isinstance(part, Kernel)]
        if all(part.active_dims is None and (part.ard_num_dims or 1) == 1 for part in kernels):
            return x.new_zeros(len(places), dtype=torch.long)
        plain = self.of_values(x[..., :1, :])
        for columns, space in plain.covariance.factors(picked(places[:], plain.columns)):
            for column in () if space.is_flat else columns:
                places[column] = places[columns[0]]
        return torch.tensor(places, device=x.device).unique(return_inverse=True)[1]

    @torch.no_grad()
    def _require_followed(self, plain: Prior, moving: Tangents) -> None:
        """Refuse functions of the user's whose slopes autograd would take for zero."""
        require_followed(lambda x: _levels(self.of_values(x)), moving, "the mean or its trend")
        if any(isinstance(part, InvariantKernel) and part.matrices is None for part in self.model.modules()):
            seen = moving if plain.columns is None else moving.columns(plain.columns)
            seen = Tangents(*(part.to(plain.points.dtype) for part in seen))
            require_followed(plain.covariance.prepare, seen, "each symmetry of an InvariantKernel")


def _levels(prior: Prior) -> Tensor:
    """The mean, and any features of a trend, as columns."""
    mean = prior.mean.unsqueeze(-1).to(prior.points.dtype)
    return mean if prior.features is None else concatenate((mean, prior.features.to(mean.dtype)), -1, 2)


def averages_of_values(query_at: Callable[[Tensor], Query], points: Tensor, weights: Tensor) -> ExactNormal:
    """For any joint posterior: the sums over points ``(..., k, m, D)`` with weights ``(..., k, m)``."""
    batches = zip(
        points.reshape(-1, *points.shape[-3:]), weights.reshape(-1, *weights.shape[-2:]), strict=True
    )
    means, covariances = zip(*(_averages(query_at, *batch) for batch in batches), strict=True)
    shape = weights.shape[:-1]
    return ExactNormal(torch.stack(means).view(shape), torch.stack(covariances).view(*shape, -1))


def _averages(query_at: Callable[[Tensor], Query], points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    owners, places = weights.nonzero().unbind(-1)
    query = query_at(points[owners, places])
    (mean, moments), count, weights = query.moments(), len(weights), weights[owners, places, None]
    if moments.shape[-1] != len(owners):
        raise TypeError("An Average is of one latent function. Average the samples of model(x) instead.")

    def sums(values: Tensor) -> Tensor:
        return values.new_zeros(count, values.shape[-1]).index_add(0, owners, weights * values)

    step = max(chunk_entries(weights.device) // len(owners), _FEWEST_AVERAGES_AT_ONCE)
    numbers = torch.arange(count, device=weights.device)
    columns = (weights * (owners.unsqueeze(-1) == numbers[part]) for part in spans(0, count, step))
    covariance = torch.cat([sums(moments.times(part)) for part in columns], -1)
    mean, covariance = sums(mean.double().unsqueeze(-1))[:, 0], (covariance + covariance.T) / 2
    return mean.to(query.dtype), covariance.to(query.dtype)
