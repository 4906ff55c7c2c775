"""Likelihoods for amounts, whose latent function is the logarithm of their mean."""

from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from torch import Tensor
from torch.distributions import Gamma

from ..inference.hyperparameters import set_checked, set_within_bounds
from ..inference.target_kinds import TargetLikelihood
from ..inputs import require_rows
from ..special.tweedie import Tweedie

# Towards a power of 1 the density breaks up into spikes, and towards 2 zeros become impossible.
_POWERS = 1.02, 1.98


class _Amounts(TargetLikelihood):
    """What both have: a learned dispersion."""

    def __init__(self) -> None:
        super().__init__()
        self.raw_dispersion = torch.nn.Parameter(torch.zeros(1))
        self.register_constraint("raw_dispersion", Positive())

    @property
    def dispersion(self) -> Tensor:
        """The variance of an amount whose mean is one, ``(1,)``. It may be set."""
        return self.raw_dispersion_constraint.transform(self.raw_dispersion)

    @dispersion.setter
    def dispersion(self, value: Any) -> None:
        set_checked(self, "dispersion", value)


class LogGamma(_Amounts):
    r"""Positive amounts, gamma-distributed with the mean :math:`\mu = e^{f(x)}`.

    Their variance is :math:`\phi \mu^2`, with a learned ``dispersion`` :math:`\phi`. For amounts with exact
    zeros, use :class:`LogTweedie`.

    >>> likelihood = gm.LogGamma()
    >>> likelihood.dispersion = 0.25
    >>> round(likelihood(torch.tensor([10.0]).log()).stddev.item(), 3)
    5.0
    """

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Gamma:
        """The distribution of an amount at each of the latent values ``function_samples``."""
        shape = self.dispersion.reciprocal()
        # Far out on a grid the rate is zero or infinite, where the density is zero.
        return Gamma(shape, shape * function_samples.neg().exp(), validate_args=False)

    def require_targets(self, y: Tensor) -> None:
        def describe(index: tuple[int, ...]) -> str:
            remedy = "For exact zeros, use LogTweedie()." if y[index] == 0 else "Mend or drop that row."
            return f"is {y[index].item():g}, but LogGamma takes amounts above zero. {remedy}"

        require_rows(~(y <= 0), "y", describe)

    def rough_latent(self, y: Tensor) -> Tensor:
        return y.log()


class LogTweedie(_Amounts):
    r"""Amounts with exact zeros, such as catches or rain, with the mean :math:`\mu = e^{f(x)}`.

    An amount is the sum of a Poisson number of gamma-distributed ones. Its variance is :math:`\phi \mu^p`,
    with a learned ``dispersion`` :math:`\phi` and a learned ``power`` :math:`p` between 1.02 and 1.98. So one
    latent function says both how often an amount is zero and how large it is otherwise.

    >>> likelihood = gm.LogTweedie()
    >>> likelihood.dispersion, likelihood.power = 4.0, 1.5
    >>> round(likelihood(torch.tensor([4.0]).log()).log_prob(torch.tensor([0.0])).item(), 3)
    -1.0
    """

    def __init__(self) -> None:
        super().__init__()
        self.raw_power = torch.nn.Parameter(torch.zeros(1))
        self.register_constraint("raw_power", Interval(*_POWERS))

    @property
    def power(self) -> Tensor:
        """The power of the mean that the variance goes with, ``(1,)``. It may be set."""
        return self.raw_power_constraint.transform(self.raw_power)

    @power.setter
    def power(self, value: Any) -> None:
        set_checked(self, "power", value)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Tweedie:
        """The distribution of an amount at each of the latent values ``function_samples``."""
        return Tweedie(function_samples, self.dispersion, self.power)

    def require_targets(self, y: Tensor) -> None:
        require_rows(
            ~(y < 0),
            "y",
            lambda index: f"is {y[index].item():g}, but an amount is zero or more. Mend or drop that row.",
        )

    def rough_latent(self, y: Tensor) -> Tensor:
        # A zero stands for a small amount.
        return (y + y[y > 0].log().mean().exp() / 2).log()

    def start_from(self, y: Tensor) -> None:
        if self.raw_dispersion.requires_grad and not self.raw_dispersion.any():
            # At this dispersion, a typical amount is zero about as often as the targets are.
            count = -(((y == 0).sum() + 1) / (len(y) + 2)).log()
            exponent = 2 - self.power.double()
            set_within_bounds(
                self, "raw_dispersion", y[y > 0].log().mean().mul(exponent).exp() / (exponent * count)
            )
