"""Universal kriging: a linear trend with a flat prior, on top of any posterior that keeps its data.

The sites of these classes end in the ``p`` features of the trend.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..compute.batches import broadcast, column_squares, concatenate, inner
from .covariances import Covariance, NoisyGram
from .moments import Blocks, ConditionalMoments, Moments, PriorMoments
from .protocols import LeftOut, StoredPosterior

# A feature is collinear when the earlier ones leave this share of its size, which is float64's rounding.
_LEAST_SIZE = 1e-13
# A feature that was rounded to float32 is collinear when they leave this share of its spread.
_LEAST_SPREAD = 3e-7
# A group determines a coefficient alone when the others keep less than this share of its information.
_LEAST_INFORMATION = 1e-9


class CoefficientAloneError(ValueError):
    """What is left out is all that determines a coefficient."""


def standardizer(features: Tensor, names: Sequence[str]) -> Tensor:
    """A matrix ``(p, p)`` that makes the features, of which the first is constant, orthonormal.

    No result depends on it. It keeps Unix times and kilometres from costing digits.
    """
    rows = features.detach().flatten(0, -3)[0] if features.dim() > 2 else features.detach()
    count, width = rows.shape
    if count < width:
        raise ValueError(
            f"The trend has {width} coefficients, which {count} observations cannot determine. Observe more "
            "points, or use fewer covariates."
        )
    upper = torch.linalg.qr(rows, mode="r").R
    was_rounded = (rows.float() == rows).all(0)
    least = _LEAST_SPREAD * was_rounded.to(upper) * upper[1:].norm(dim=0) + _LEAST_SIZE * upper.norm(dim=0)
    if len(collinear := (upper.diagonal().abs() <= least).nonzero()):
        if not (place := int(collinear[0])):
            raise ValueError("Gradients alone do not tell a trend's intercept. Observe a value first.")
        raise ValueError(
            f"The trend's covariates are collinear: on these points, {names[place]} is a combination of "
            f"{', '.join(names[:place])}. Leave it out; or, if it is a power of coordinates, subtract an "
            "origin from them first."
        )
    identity = torch.eye(width, dtype=rows.dtype, device=rows.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


class TrendPriorMoments(PriorMoments):
    """A prior whose density is taken at the likeliest coefficients of a trend."""

    def __init__(
        self, covariance: Covariance, points: Tensor, features: Tensor, names: Sequence[str]
    ) -> None:
        super().__init__(covariance, points)
        self.features, self.names = features, names

    def at(self, rows: slice) -> Moments:
        points, features = self.points[..., rows, :], self.features[..., rows, :]
        return TrendPriorMoments(self.function, points, features, self.names)

    def density_terms(
        self, noise: Tensor, residual: Tensor, observed: Tensor | None = None
    ) -> tuple[NoisyGram, Tensor, Tensor]:
        features = self.features if observed is None else self.features[..., observed, :]
        features = features @ standardizer(features, self.names)
        rest = _detrended(features, residual.unsqueeze(-1))[0].squeeze(-1)
        return self.with_noise(noise).among(observed), rest, features


def _detrended(features: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The columns less their least-squares trend, which would cost the solves digits, and that trend."""
    rough = inner(features, columns).detach()
    return columns - features @ rough, rough


class TrendRegression:
    """The ``Regression`` of a ``TrendPosterior``."""

    def __init__(self, posterior: TrendPosterior, residuals: Tensor) -> None:
        self.standardizer, self.width = posterior.standardizer, len(posterior.names)
        features, width = posterior.features @ self.standardizer, self.width
        rest, self.rough = _detrended(features, residuals)
        self.columns = concatenate((features, rest), -1, 2)
        self.joint = posterior.base.regression(self.columns)
        self.whole = self.joint.information()
        if posterior.prior is not None:
            rows = posterior.prior @ self.standardizer
            rows = concatenate((rows, -rows @ self.rough), -1, 2)
            self.whole = self.whole + inner(rows, rows)
        self.lower = torch.linalg.cholesky(self.whole[..., :width, :width])
        self.correction = torch.cholesky_solve(self.whole[..., :width, width:], self.lower)

    def information(self) -> Tensor:
        width = self.width
        return self.whole[..., width:, width:] - self.whole[..., width:, :width] @ self.correction

    def __call__(self, sites: Tensor) -> Tensor:
        return self.mean_and_root(sites)[0]

    def mean_and_root(self, sites: Tensor) -> tuple[Tensor, Tensor]:
        """The means, and the ``V`` ``(..., p, m)`` whose ``V' V`` the trend adds to the covariance."""
        width = self.width
        features, means = sites[..., -width:] @ self.standardizer, self.joint(sites[..., :-width])
        unexplained = features - means[..., :width]
        mean = means[..., width:] + features @ self.rough + unexplained @ self.correction
        return mean, torch.linalg.solve_triangular(self.lower, unexplained.mT, upper=False)


class TrendPosterior:
    """A ``StoredPosterior`` of the process plus a trend.

    :param base: The posterior without the trend.
    :param features: Its values at the observations, ``(..., n, p)``.
    :param names: What errors call the features.
    :param prior: Rows ``(k, p)`` whose products with the coefficients are standard normal. By default the
        coefficients have a flat prior.
    """

    prior: Tensor | None = None

    def __init__(
        self, base: StoredPosterior, features: Tensor, names: Sequence[str], prior: Tensor | None = None
    ) -> None:
        self.base, self.features, self.names, self.prior = base, features, names, prior
        self.covariance, self.cache = base.covariance, base.cache
        sites = concatenate((base.observations.sites, features), -1, 2)
        self.observations = base.observations._replace(sites=sites)

    @cached_property
    def standardizer(self) -> Tensor:
        # A stream may start with too few points to determine the trend, so only its use is refused.
        return standardizer(self.features, self.names)

    def regression(self, residuals: Tensor) -> TrendRegression:
        return TrendRegression(self, residuals)

    @cached_property
    def _fitted(self) -> TrendRegression:
        return self.regression(self.observations.residual.unsqueeze(-1))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """The trend's coefficients ``(..., p)`` and their covariance, in the units of the features."""
        fitted, transform = self._fitted, self.standardizer
        covariance = transform @ torch.cholesky_inverse(fitted.lower) @ transform.mT
        return (transform @ (fitted.rough + fitted.correction)).squeeze(-1), covariance

    def moments(self, sites: Tensor) -> TrendMoments:
        return TrendMoments(
            self.base.moments(sites[..., : -len(self.names)]), *self._fitted.mean_and_root(sites)
        )

    def followed(self, sites: Tensor, earlier: ConditionalMoments | None, slack: float) -> TrendMoments:
        known = earlier.base if isinstance(earlier, TrendMoments) else None
        before = known if isinstance(known, ConditionalMoments) else None
        base = self.base.followed(sites[..., : -len(self.names)], before, slack)
        return TrendMoments(base, *self._fitted.mean_and_root(sites))

    def leave_out(self, residuals: Tensor, groups: Tensor | None) -> LeftOut:
        """The coefficients are solved again without each group, where the base gives what that takes."""
        fitted, width = self.regression(residuals), len(self.names)
        errors, variance, whitened = self.base.leave_out(fitted.columns, groups)
        information = fitted.whole.unsqueeze(-3)[..., :width, :]
        if whitened is not None:
            lost = whitened[..., :width].unsqueeze(-1) * whitened.unsqueeze(-2)
            if groups is not None:
                lost = torch.zeros_like(lost).index_add_(-3, groups, lost)[..., groups, :, :]
            information = information - lost
        lower, failed_at = torch.linalg.cholesky_ex(information[..., :width])
        kept = lower.diagonal(dim1=-2, dim2=-1) / fitted.lower.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
        if len(alone := ((failed_at > 0) | (kept.square() < _LEAST_INFORMATION).any(-1)).nonzero()):
            raise CoefficientAloneError(
                f"Without row {int(alone[0, -1])} and its group, the trend's covariates are collinear. "
                "Choose groups that each leave every covariate varying, or leave that covariate out."
            )
        root = torch.linalg.solve_triangular(lower, errors[..., :width].unsqueeze(-1), upper=False)
        evidence = torch.linalg.solve_triangular(lower, information[..., width:], upper=False)
        trend = (root * evidence).sum(-2)
        return LeftOut(errors[..., width:] - trend, variance + root.square().sum((-2, -1)))


class TrendMoments(ConditionalMoments):
    """The ``base`` moments plus ``root' root``, round a ``mean`` of shape ``(..., m, 1)``."""

    def __init__(self, base: Moments, mean: Tensor, root: Tensor) -> None:
        self.base, self._mean, self.root, self.like = base, mean, root, base.like
        self.shape = broadcast(base.shape, mean.shape[:-1])

    def mean(self) -> Tensor:
        return self._mean.squeeze(-1)

    def variance(self) -> Tensor:
        return self.base.variance() + column_squares(self.root)

    def prior_variance(self) -> Tensor:
        return self.base.prior_variance() + column_squares(self.root)

    def covariance(self) -> Tensor:
        return self.base.covariance() + inner(self.root, self.root)

    def blocks(self) -> Blocks:
        base, root = self.base.blocks(), self.root
        return lambda rows, columns: base(rows, columns) + inner(root[..., rows], root[..., columns])

    def times(self, columns: Tensor) -> Tensor:
        return self.base.times(columns) + inner(self.root, self.root @ columns)

    def sample(self, count: int) -> Tensor | None:
        if self.base.shape != self.shape or (draws := self.base.sample(count)) is None:
            return None
        white = torch.randn(*draws.shape[:-1], 1, self.root.shape[-2], dtype=draws.dtype, device=draws.device)
        return draws + (white @ self.root).squeeze(-2)

    def require_room_for_blocks(self) -> None:
        self.base.require_room_for_blocks()

    def at(self, rows: slice) -> Moments:
        return TrendMoments(self.base.at(rows), self._mean[..., rows, :], self.root[..., rows])
