"""Likelihoods for counts whose latent function is the logarithm of their mean. GPyTorch's use a softplus."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import NegativeBinomial, Poisson

# Below this the distribution is the Poisson, and its differences of log-gammas would lose their digits.
_LEAST_DISPERSION = 1e-7


class LogPoisson(Likelihood):
    r"""Counts with the mean :math:`e^{f(x)}`, so that covariates and an exposure multiply the rate.

    >>> x = torch.cat((gm.Sphere(2).random(60), 5 + torch.randn(60, 1)), -1)  # place, and log population
    >>> counts = torch.poisson(0.1 * (x[:, 3] + x[:, 2]).exp())
    >>> place = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5), active_dims=[0, 1, 2]))
    >>> model = gm.LatentGP(x, counts, place, gm.LogPoisson(), mean=gm.Trend(offset=3))
    >>> gm.fit(model).converged
    True
    """

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Poisson:
        """The distribution of a count at each of the latent values ``function_samples``."""
        return Poisson(function_samples.exp())


class LogNegativeBinomial(Likelihood):
    r"""Counts with the mean :math:`\mu = e^{f(x)}` and the variance :math:`\mu + \alpha \mu^2`.

    The learned ``dispersion`` :math:`\alpha` is to counts what a nugget is to readings: without it the kernel
    has to explain what varies from one count to the next, and its lengthscale collapses.

    >>> likelihood = gm.LogNegativeBinomial()
    >>> likelihood.dispersion = 0.5
    >>> round(likelihood(torch.tensor([4.0]).log()).variance.item(), 3)
    12.0
    """

    def __init__(self) -> None:
        super().__init__()
        self.raw_dispersion = torch.nn.Parameter(torch.zeros(1))
        self.register_constraint("raw_dispersion", GreaterThan(_LEAST_DISPERSION))

    @property
    def dispersion(self) -> Tensor:
        """The squared relative spread of the rate from one count to the next, ``(1,)``. It may be set."""
        return self.raw_dispersion_constraint.transform(self.raw_dispersion)

    @dispersion.setter
    def dispersion(self, value: Any) -> None:
        value = torch.as_tensor(value, dtype=self.raw_dispersion.dtype, device=self.raw_dispersion.device)
        if not ((value > _LEAST_DISPERSION) & value.isfinite()).all():
            raise ValueError(
                f"dispersion must be finite and above {_LEAST_DISPERSION:g}. For none, use LogPoisson()."
            )
        self.initialize(raw_dispersion=self.raw_dispersion_constraint.inverse_transform(value))

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> NegativeBinomial:
        """The distribution of a count at each of the latent values ``function_samples``."""
        dispersion = self.dispersion
        return NegativeBinomial(dispersion.reciprocal(), logits=function_samples + dispersion.log())
