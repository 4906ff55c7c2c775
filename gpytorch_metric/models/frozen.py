"""A posterior as a plain function of its points, for control loops, compilers and other runtimes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..compute.batches import concatenate
from ..compute.sizes import tile_entries
from ..compute.transforms import as_frozen, is_traced
from ..inference.covariances import Covariance
from ..inference.functionals import FunctionalCovariance
from ..inference.protocols import Posterior
from ..inference.rows import Terms
from ..inference.trend import TrendPosterior
from ..solvers.basis import BasisPosterior
from ..solvers.low_rank import LowRankPosterior
from .conditioning import for_transforms
from .frozen_priors import ForwardPrior, PartsPrior, Sites

# The product with the inverse root runs at full speed from this many points on.
_FEWEST_AT_ONCE = 128


class Expansion(NamedTuple):
    """A posterior in terms of ``k``: a site's covariances with some ``sites``, or else the kernel's features.

    With a trend's features ``h``, the mean is ``weights k + coefficients h``. The variance is
    ``prior - |explained k|^2 + |spread k + trend_spread h|^2``, without the first two terms for features.
    """

    sites: Tensor | None = None
    weights: Tensor | None = None
    explained: Tensor | None = None
    spread: Tensor | None = None
    coefficients: Tensor | None = None
    trend_spread: Tensor | None = None
    #: They turn the function into the units of the user's targets, if those are others.
    offset: Tensor | None = None
    gain: Tensor | None = None


def _with_trend(posterior: TrendPosterior) -> Expansion:
    base, width = _expansion(posterior.base), len(posterior.names)
    fitted: Any = posterior.regression(posterior.observations.residual.unsqueeze(-1))
    of_features, of_residual = fitted.joint.weights.split((width, 1), -1)
    whiten = partial(torch.linalg.solve_triangular, fitted.lower, upper=False)
    spread, trend_spread = -whiten(of_features.mT), whiten(fitted.standardizer.mT)
    if base.spread is not None:
        spread = concatenate((base.spread, spread), -2, 2)
        trend_spread = nn.functional.pad(trend_spread, (0, 0, base.spread.shape[-2], 0))
    return base._replace(
        weights=(of_residual - of_features @ fitted.correction).mT,
        spread=spread,
        coefficients=(fitted.standardizer @ (fitted.rough + fitted.correction)).mT,
        trend_spread=trend_spread,
    )


def _expansion(posterior: Any) -> Expansion:
    if isinstance(posterior, TrendPosterior):
        return _with_trend(posterior)
    if isinstance(posterior, LowRankPosterior):
        weights = posterior.regression(posterior.observations.residual.unsqueeze(-1)).weights
        identity = torch.eye(weights.shape[-2], dtype=weights.dtype, device=weights.device)
        return Expansion(None, weights.mT, None, posterior.gram.spread(identity))
    return Expansion(posterior.observations.sites, posterior.weights.mT, posterior.inverse_root)


def expansion_of(posterior: Posterior | None, basis_sites: Tensor | None) -> Expansion:
    """The expansion of an exact posterior, or of one on a basis at ``basis_sites``."""
    if posterior is None:
        return Expansion()
    if isinstance(posterior, BasisPosterior):
        projection, (mean, root) = posterior.basis.projection, posterior.weights
        return Expansion(basis_sites, (projection @ mean).unsqueeze(0), projection.mT, (projection @ root).mT)
    return _expansion(for_transforms(posterior, posterior.covariance))  # type: ignore[arg-type]


class _Bound(NamedTuple):
    """What follows from the buffers, and is made again when they change."""

    covariance: Covariance
    #: From prepared sites ``(..., m, D)`` to the columns ``k`` of an ``Expansion``, ``(..., n, m)``.
    columns: Callable[[Tensor], Tensor]
    #: The buffers again: a module takes a microsecond to look one up.
    expansion: Expansion
    sites: Callable[[Tensor], Sites]
    #: That of the model's points, and that of the arithmetic.
    dtypes: tuple[torch.dtype, torch.dtype]
    width: int
    points_at_once: int


def _features(covariance: Covariance, points: Tensor) -> Tensor:
    return covariance.root(points).mT


def _squares(columns: Tensor) -> Tensor:
    return (columns * columns).sum(-2)


def _bind_again(frozen: FrozenGP, _: object) -> None:
    frozen._bind()


class FrozenGP(nn.Module):
    """The posterior mean and variance of one moment, as a module of buffers. ``model.freeze()`` makes it.

    It checks no input, and does not follow its model. It runs under ``torch.func``, ``torch.compile``,
    ``torch.export`` and ONNX. A mean takes O(n) operations, and a variance O(n^2).

    >>> x = gm.Sphere(2).random(30)
    >>> frozen = gm.MetricGP(x, x[:, 2], gm.ChordalKernel(gm.Sphere(2), gm.Matern(2.5))).freeze()
    >>> torch.func.vmap(torch.func.jacrev(frozen.mean))(x[:5]).shape
    torch.Size([5, 1, 3])

    :param prior: The model's mean and kernel.
    :param example: One of its points, ``(1, D)``.
    :param expansion: Its posterior.
    :param terms: The points of its averages, if it has observed gradients or averages.
    :param rounds: Whether results may be rounded to float32 for points of that type.
    :param dtype: The float type to compute in.
    """

    example: Tensor
    #: It shows the float type of the arithmetic, through any cast.
    zero: Tensor
    sites: Tensor
    term_points: Tensor
    term_weights: Tensor
    term_owners: Tensor
    _bound: _Bound

    def __init__(
        self,
        prior: PartsPrior | ForwardPrior,
        example: Tensor,
        expansion: Expansion,
        terms: Terms | None,
        rounds: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.prior, self.tasks, self.rounds = prior, prior.tasks, rounds
        averages = {f"term_{name}": terms and getattr(terms, name) for name in Terms._fields}
        held = {"example": example, "zero": example.new_zeros((), dtype=dtype), **averages}
        for name, tensor in (held | expansion._asdict()).items():
            if tensor is None:
                # `torch.export` miscounts buffers that are None.
                setattr(self, name, None)
            else:
                self.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))
        self.register_load_state_dict_post_hook(_bind_again)
        self.eval()._bind()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the latent function.

        :param x: A tensor of points ``(..., m, D)``, or one point.
        :return: ``(mean, variance)``, each ``(..., m)``; or ``(..., m, outputs)`` for tasks and vectors.
        """
        mean, variance = as_frozen(partial(self._in_chunks, True), x)
        return mean, variance

    def mean(self, x: Tensor) -> Tensor:
        """The mean alone, which is faster.

        :param x: A tensor of points ``(..., m, D)``, or one point.
        :return: ``(..., m)``, or ``(..., m, outputs)``.
        """
        return as_frozen(partial(self._in_chunks, False), x)[0]

    def _in_chunks(self, with_variance: bool, x: Tensor) -> list[Tensor]:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"A frozen model takes a tensor, not a {type(x).__name__}. Pass one with the columns of "
                "model.train_inputs[0], in their order."
            )
        bound = self._bound
        x = x if x.dim() > 1 else x.reshape(-1, bound.width)
        if is_traced():
            # A clone has no labels, whose methods would make the trace of a grid differ from its check.
            return self._moments(with_variance, x.clone())
        if x.shape[-2] <= bound.points_at_once:
            return self._moments(with_variance, x)
        parts = (self._moments(with_variance, part) for part in x.split(bound.points_at_once, -2))
        return [torch.cat(pieces, -2 if self.tasks else -1) for pieces in zip(*parts, strict=True)]

    def _moments(self, with_variance: bool, x: Tensor) -> list[Tensor]:
        covariance, columns_at, expansion, sites, (given, working), _, _ = self._bound
        _, weights, explained, spread, coefficients, trend_spread, offset, gain = expansion
        mean, rows, features = sites(x if x.dtype == given else x.to(given))
        points = covariance.prepare(rows if rows.dtype == working else rows.to(working))
        if weights is None:
            mean = mean + torch.zeros_like(points[..., 0])
        else:
            columns = columns_at(points)
            mean = mean + (weights @ columns).squeeze(-2)
        if coefficients is not None and features is not None:
            features = features.to(working).mT
            mean = mean + (coefficients @ features).squeeze(-2)
        moments = [mean if offset is None or gain is None else torch.addcmul(offset, gain, mean)]
        if with_variance:
            has_prior = spread is None or explained is not None
            variance = covariance.variance(points) if has_prior else points.new_zeros(())
            if explained is not None:
                variance = (variance - _squares(explained @ columns)).clamp_min(0)
            if spread is not None:
                root = spread @ columns
                variance = variance + _squares(
                    root if trend_spread is None or features is None else root + trend_spread @ features
                )
            variance = variance if gain is None else variance * gain.square()
            moments.append(variance.expand_as(moments[0]))
        if self.tasks:
            moments = [moment.unflatten(-1, (-1, self.tasks)) for moment in moments]
        rounded = x.dtype != working and x.is_floating_point() and self.rounds
        return [moment.to(x.dtype) for moment in moments] if rounded else moments

    @torch.inference_mode(False)
    @torch.no_grad()
    def _bind(self) -> None:
        example, dtype = self.example, self.zero.dtype
        expansion = Expansion(*(getattr(self, name) for name in Expansion._fields))
        covariance = as_frozen(partial(self.prior.covariance, dtype=dtype), example)
        columns: Callable[[Tensor], Tensor] = partial(_features, covariance)
        if self.term_points is not None:
            terms = Terms(self.term_points, self.term_weights, self.term_owners)
            columns = FunctionalCovariance(covariance, terms, dtype).with_values(self.sites)
        elif expansion.sites is not None:
            columns = partial(covariance.between, covariance.prepare(expansion.sites))
        size = 1 if expansion.weights is None else expansion.weights.shape[-1] * (self.tasks or 1)
        at_once = max(tile_entries(example.device) // size, _FEWEST_AT_ONCE // (self.tasks or 1), 1)
        self._bound = _Bound(
            covariance,
            columns,
            expansion,
            self.prior.sites,
            (example.dtype, dtype),
            example.shape[-1],
            at_once,
        )
        # This builds the tables that transforms use, and raises if the kernel branches on a point's value.
        torch.func.vmap(self.forward)(example.unsqueeze(0))

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, also within a module that is trained.

        :meta private:
        """
        return super().train(False)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        super()._apply(*arguments, **options)
        self._bind()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_bound"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bind()
