"""The probability of each target when its latent values are normal: one small integral for each.

The derivatives of its logarithm in the mean and the variance give the moments that expectation propagation
matches, so a likelihood needs nothing else.
"""

from collections.abc import Callable

import torch
from gpytorch.likelihoods import (
    BernoulliLikelihood,
    Likelihood,
    NegativeBinomialLikelihood,
    SoftmaxLikelihood,
    StudentTLikelihood,
)
from torch import Tensor
from torch.special import log_ndtr

from ...compute.sizes import tile_entries
from ...inference.target_kinds import TargetLikelihood
from ...linalg.cholesky import FactorizationError
from ...special.normal import log_normal

_NODES = 40
# An integrand is cut off this many nats below its peak, which for a normal one is at six deviations.
_DEPTH, _FIRST_DEVIATIONS = 18.0, 7.5
_MOST_ZOOMS = 60
# Not far below this a softplus is zero, where GPyTorch's negative binomial has no value and no gradient.
_LEAST_LATENT = -600.0
# The weights, means and variances of the three normals that are closest to a Gumbel distribution. Class
# probabilities under them are the softmax's to 0.001.
_GUMBEL = (0.453876, 0.447630, 0.098494), (-0.246363, 0.959658, 2.634265), (0.408266, 0.904761, 2.685463)

#: From some rows, and nodes ``(rows, K)`` for them, to the logarithm of each row's integrand.
LogIntegrand = Callable[[Tensor, Tensor], Tensor]


def _log_integrals(integrand: LogIntegrand, low: Tensor, high: Tensor) -> Tensor:
    """The trapezoid rule, on grids that move and shrink from ``low`` and ``high`` until they fit the peak."""
    shares = torch.linspace(0, 1, _NODES, dtype=low.dtype, device=low.device)
    rows, low, width = torch.arange(len(low), device=low.device), low.detach(), (high - low).detach()
    result = torch.zeros_like(low)
    for _ in range(_MOST_ZOOMS):
        values, step = integrand(rows, low.unsqueeze(-1) + width.unsqueeze(-1) * shares), width / (_NODES - 1)
        inside = (values.detach() >= values.detach().amax(-1, True) - _DEPTH).byte()
        before, after = inside.argmax(-1), inside.flip(-1).argmax(-1)
        fits = (before > 0) & (after > 0) & (before + after <= _NODES // 2)
        result = result.index_put((rows[fits],), values[fits].logsumexp(-1) + step[fits].log())
        # A grid whose end is too high grows at that end, and any other end moves in.
        cuts = [torch.where(margin > 0, (margin - 1.5) * step, -width) for margin in (before, after)]
        rows, low, width = (part[~fits] for part in (rows, low + cuts[0], width - cuts[0] - cuts[1]))
        if not len(rows):
            return result
    raise FactorizationError(
        f"The likelihood of row {int(rows[0])} cannot be integrated: it is zero or undefined near the latent "
        "function's values. Check that target, and the kernel's scale."
    )


def _any_likelihood(likelihood: Likelihood, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    least = _LEAST_LATENT if type(likelihood).forward is NegativeBinomialLikelihood.forward else -torch.inf

    def log_given(latent: Tensor, targets: Tensor) -> Tensor:
        if isinstance(likelihood, TargetLikelihood):
            return likelihood.log_given(latent, targets)
        return likelihood.forward(latent).log_prob(targets)

    def integrand(rows: Tensor, latent: Tensor) -> Tensor:
        # Far out on a grid, a link function may overflow.
        given = log_given(latent.clamp_min(least).T, y[rows]).T.nan_to_num(-torch.inf, -torch.inf)
        return given + log_normal((latent - mean[rows, None]).square(), variance[rows, None])

    reach = _FIRST_DEVIATIONS * variance.sqrt()
    return _log_integrals(integrand, mean - reach, mean + reach)


def _student_t(likelihood: StudentTLikelihood, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """In the latent value the integrand can have two distant peaks, so it is taken over the precision."""
    half, noise = likelihood.deg_free / 2, likelihood.noise

    def integrand(rows: Tensor, log_precision: Tensor) -> Tensor:
        gamma = half * (log_precision - log_precision.exp() + half.log()) - half.lgamma()
        total = variance[rows, None] + noise * log_precision.neg().exp()
        return gamma + log_normal((y[rows, None] - mean[rows, None]).square(), total)

    reach = _FIRST_DEVIATIONS / half.sqrt()
    low = -((y - mean).square() / (2 * half * noise)).log1p() - reach - _DEPTH / half
    return _log_integrals(integrand, low, (reach + _DEPTH / half).log1p().expand_as(low))


def _softmax(y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """A class wins if its latent value plus Gumbel noise is the largest: one integral over that."""
    weights, shifts, spreads = mean.new_tensor(_GUMBEL)
    places = torch.arange(mean.shape[-1], device=y.device)
    own_first = ((y.long().unsqueeze(-1) + places) % len(places)).unsqueeze(-1)
    means = mean.unsqueeze(-1).gather(1, own_first) + shifts
    variances = variance.unsqueeze(-1).gather(1, own_first) + spreads

    def integrand(rows: Tensor, largest: Tensor) -> Tensor:
        squares = (largest.unsqueeze(-1) - means[rows, :1]).square()
        winner = log_normal(squares, variances[rows, :1]) + weights.log()
        scores = (means[rows, None, 1:] - largest[..., None, None]) * (2 * variances[rows, None, 1:]).rsqrt()
        below = (scores.erfc() @ (weights / 2)).clamp_min(torch.finfo(mean.dtype).tiny)
        return winner.logsumexp(-1) + below.log().sum(-1)

    reach = _FIRST_DEVIATIONS * variances[:, 0, -1].sqrt()
    return _log_integrals(integrand, means[:, 0, 1] - reach, means[:, 0, -1] + reach)


def _by_kind(likelihood: Likelihood, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    forward = type(likelihood).forward
    if forward is SoftmaxLikelihood.forward:
        return _softmax(y, mean, variance)
    mean, variance = mean.squeeze(-1), variance.squeeze(-1)
    if forward is BernoulliLikelihood.forward:
        return log_ndtr((2 * y - 1) * mean * (1 + variance).rsqrt())
    if forward is StudentTLikelihood.forward:
        return _student_t(likelihood, y, mean, variance)
    closed = likelihood.log_evidence(y, mean, variance) if isinstance(likelihood, TargetLikelihood) else None
    return _any_likelihood(likelihood, y, mean, variance) if closed is None else closed


def rows_at_once(mean: Tensor) -> int:
    """How many targets with latent means ``(n, C)`` to integrate together."""
    return max(tile_entries(mean.device) // (16 * mean.shape[-1]), 1)


def log_evidence(likelihood: Likelihood, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """``log E p(y | f)``, ``(n,)``, for independent normal latent values with these moments ``(n, C)``."""
    chunks = zip(*(part.split(rows_at_once(mean)) for part in (y, mean, variance)), strict=True)
    return torch.cat([_by_kind(likelihood, *chunk) for chunk in chunks])
