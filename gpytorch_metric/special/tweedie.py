"""Tweedie's distribution for powers between 1 and 2: a Poisson number of gamma-distributed amounts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints

# The density's series is summed over this many terms round its largest.
_TERMS = 64
# Numbers of amounts that are less likely than this are left out of the distribution function.
_NEGLIGIBLE = 1e-8
# So is what lies beyond this many deviations.
_DEVIATIONS = 6.0


class Tweedie(Distribution):
    """Amounts with the mean ``exp(log_mean)`` and the variance ``dispersion * mean ** power``.

    Both of its series are smooth in the number of amounts. So where that is large, every few terms stand for
    those between them, and the work does not grow.
    """

    arg_constraints: Any = {}  # noqa: RUF012
    support = constraints.nonnegative

    def __init__(self, log_mean: Tensor, dispersion: Tensor, power: Tensor) -> None:
        self.log_mean, self.dispersion, self.power = log_mean, dispersion, power
        #: The shape of each gamma-distributed amount.
        self._shape = (2 - power) / (power - 1)
        super().__init__(torch.broadcast_shapes(log_mean.shape, dispersion.shape), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.log_mean.exp()

    @property
    def variance(self) -> Tensor:
        return self.dispersion * (self.power * self.log_mean).exp()

    def _count(self) -> Tensor:
        """The expected number of amounts."""
        return ((2 - self.power) * self.log_mean).exp() / (self.dispersion * (2 - self.power))

    def _rate(self) -> Tensor:
        """The rate of each amount."""
        return ((1 - self.power) * self.log_mean).exp() / (self.dispersion * (self.power - 1))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density of a positive value, and the log-probability of zero."""
        positive, shape, power = value > 0, self._shape, self.power
        logs = value.where(positive, 1).log().unsqueeze(-1)
        with torch.no_grad():
            peak = ((2 - power) * logs).exp() / (self.dispersion * (2 - power))
            stride = ((peak / (1 + shape)).sqrt() / 2).floor().clamp_min(1)
            counts = (peak - _TERMS / 2 * stride).round().clamp_min(1) + stride * torch.arange(
                _TERMS, device=logs.device
            )
        slope = shape * (logs - (power - 1).log()) - (1 + shape) * self.dispersion.log() - (2 - power).log()
        series = (
            counts * slope - (counts + 1).lgamma() - (counts * shape).lgamma() + stride.log()
        ).logsumexp(-1)
        return (series - logs.squeeze(-1) - value * self._rate()).where(positive, 0) - self._count()

    def cdf(self, value: Tensor) -> Tensor:
        expected, scaled = torch.broadcast_tensors(self._count().clamp_min(1e-300), value * self._rate())
        # In the root of the total, both tails fall at least as fast as a normal one of this deviation.
        reach = _DEVIATIONS * (1 + self._shape).sqrt() / 2
        above = scaled.sqrt() > (expected * self._shape).sqrt() + reach
        total = expected.neg().exp().where(~above, 1)
        places = (~above & (scaled > 0) & (scaled.sqrt() > (expected * self._shape).sqrt() - reach)).nonzero(
            as_tuple=True
        )
        total[places] += self._with_amounts(expected[places], scaled[places])
        return total

    def _with_amounts(self, expected: Tensor, scaled: Tensor) -> Tensor:
        """The probability of one or more amounts that sum to at most ``scaled`` over the rate."""
        stride = (expected / (1 + self._shape)).sqrt().floor().clamp_min(1)
        count = (expected - _DEVIATIONS * expected.sqrt()).floor().clamp_min(1)
        total, rows = torch.zeros_like(scaled), torch.arange(len(scaled), device=scaled.device)
        while len(rows):
            weight = (count * expected.log() - expected - (count + 1).lgamma()).exp() * stride
            below = torch.special.gammainc(count * self._shape, scaled)
            total.index_add_(0, rows, weight * below)
            # More amounts are ever less likely to stay below.
            going = (below * weight.where(count > expected, 1) > _NEGLIGIBLE).nonzero().squeeze(-1)
            rows, expected, scaled, stride, count = (
                part[going] for part in (rows, expected, scaled, stride, count + stride)
            )
        return total

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        counts = torch.poisson(self._count().expand(self._extended_shape(torch.Size(sample_shape))))
        return Gamma(counts.clamp_min(1) * self._shape, self._rate(), validate_args=False).sample() * (
            counts > 0
        )
