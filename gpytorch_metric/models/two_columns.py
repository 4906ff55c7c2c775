"""Likelihoods whose targets have two columns."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from torch import Tensor, distributions
from torch.special import log_ndtr

from ..inference.hyperparameters import set_checked
from ..inference.target_kinds import TargetLikelihood
from ..inputs import as_floats, require_finite, require_rows
from ..special.normal import log_normal

# An interval narrower than this many deviations has the density at its middle; a difference would cancel.
_NARROW = 1e-4


class Binomial(TargetLikelihood):
    r"""Successes among a known number of trials, with the probability :math:`1 / (1 + e^{-f(x)})`.

    Targets are ``(n, 2)``: the successes, and then the trials. ``model.response(x, trials=k)`` gives the
    successes among ``k`` new trials. By default there is one, and the mean is then the probability.

    >>> x = gm.Sphere(2).random(40)
    >>> y = torch.stack(((20 * (2 * x[:, 2]).sigmoid()).round(), torch.full((40,), 20)), -1)
    >>> model = gm.LatentGP(x, y, ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5))), gm.Binomial())
    >>> model.response([[0.0, 0.0, -1.0], [0.0, 0.0, 1.0]]).mean.round()
    tensor([0., 1.], dtype=torch.float64)
    """

    target_width = 2

    def forward(
        self, function_samples: Tensor, *args: Any, trials: Any = 1, **kwargs: Any
    ) -> distributions.Binomial:
        """The distribution of the successes in ``trials`` at the latent values ``function_samples``."""
        return distributions.Binomial(trials, logits=function_samples)

    def log_given(self, latent: Tensor, y: Tensor) -> Tensor:
        return self.forward(latent, trials=y[:, 1]).log_prob(y[:, 0])

    def require_targets(self, y: Tensor) -> None:
        y = y.masked_fill(y.isnan().any(-1, True), 0)
        require_finite(y, "y", row_dims=1)
        require_rows(
            ((y >= 0) & (y % 1 == 0)).all(-1),
            "y",
            lambda index: (
                f"is {y[index].tolist()}, but successes and trials are whole numbers from 0 on. Pass "
                "counts, and not shares."
            ),
        )
        require_rows(
            y[..., 0] <= y[..., 1],
            "y",
            lambda index: (
                f"has {y[index][0].item():g} successes in {y[index][1].item():g} trials. The columns are the "
                "successes and then all trials, not the failures."
            ),
        )

    def rough_latent(self, y: Tensor) -> Tensor:
        return ((y[:, 0] + 0.5) / (y[:, 1] + 1)).logit()

    def open_sides(self, y: Tensor) -> Tensor:
        return (y[:, 0] == y[:, 1]).to(y.dtype) - (y[:, 0] == 0).to(y.dtype)


def as_trials(trials: Any, like: Tensor) -> Tensor:
    """A user's numbers of trials, one for each entry of ``like``."""
    counts = as_floats(trials, "trials", like.device).double()
    if counts.dim() and counts.shape != like.shape:
        raise ValueError(
            f"trials has shape {tuple(counts.shape)}. Pass one number, or shape {tuple(like.shape)}."
        )
    require_rows(
        (counts >= 0) & (counts % 1 == 0),
        "trials",
        lambda index: f"is {counts[index].item():g}. Pass whole numbers from 0 on.",
    )
    return counts.expand_as(like)


class Censored(TargetLikelihood):
    """Readings with Gaussian noise, of which some are known only to lie between two bounds.

    Targets are ``(n, 2)``: a lower and an upper bound. They are equal for an exact reading, and infinite
    where open, so ``(-inf, limit)`` is a reading below a detection limit. The variance ``noise`` is learned.
    ``model.response(x)`` is the distribution of a reading that is not censored.

    >>> x = gm.Sphere(2).random(40)
    >>> lower, upper = x[:, 2].where(x[:, 2] > 0, -torch.inf), x[:, 2].clamp_min(0)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> model = gm.LatentGP(x, torch.stack((lower, upper), -1), kernel, gm.Censored())
    >>> bool(model([0.0, 0.0, -1.0]).mean < 0)
    True
    """

    target_width = 2

    def __init__(self) -> None:
        super().__init__()
        self.raw_noise = torch.nn.Parameter(torch.zeros(1))
        self.register_constraint("raw_noise", Positive())

    @property
    def noise(self) -> Tensor:
        """The variance of a reading about the latent function, ``(1,)``. It may be set."""
        return self.raw_noise_constraint.transform(self.raw_noise)

    @noise.setter
    def noise(self, value: Any) -> None:
        set_checked(self, "noise", value)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> distributions.Normal:
        """The distribution of a reading that is not censored, at the latent values ``function_samples``."""
        return distributions.Normal(function_samples, self.noise.sqrt())

    def log_evidence(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        lower, upper = y.unbind(-1)
        total = variance + self.noise
        deviation, width = total.sqrt(), (upper - lower)
        narrow = width < _NARROW * deviation
        middle = (lower + width / 2).where(narrow, 0)
        density = log_normal((middle - mean).square(), total) + width.where(narrow & (width > 0), 1).log()
        # Each interval is mirrored to the lower side, where the tail has all its digits. Masks keep the
        # infinite bounds out of the gradient.
        mirrored = lower + upper > 2 * mean
        sign = 1 - 2 * mirrored.to(mean.dtype)
        near, far = lower.where(mirrored, upper), upper.where(mirrored, lower)
        has_near, has_far = near.isfinite(), far.isfinite() & ~narrow
        below_near = log_ndtr(sign * (near.where(has_near, 0) - mean) / deviation).where(has_near, 0)
        below_far = log_ndtr(sign * (far.where(has_far, 0) - mean) / deviation)
        share = (below_far - below_near).where(has_far, -torch.inf).expm1().neg()
        return density.where(narrow, below_near + share.log())

    def require_targets(self, y: Tensor) -> None:
        require_finite(y.nan_to_num(0, 0, 0), "y", row_dims=1)
        lower, upper = y.unbind(-1)
        require_rows(
            ~((lower > upper) | (lower == torch.inf) | (upper == -torch.inf)),
            "y",
            lambda index: (
                f"has the bounds {y[index].tolist()}, between which no reading lies. The lower bound "
                "comes first, and is -inf where it is open."
            ),
        )

    def open_sides(self, y: Tensor) -> Tensor:
        return y[:, 1].isinf().to(y.dtype) - y[:, 0].isinf().to(y.dtype)

    def rough_latent(self, y: Tensor) -> Tensor:
        bounds = y.where(y.isfinite(), torch.nan)
        return bounds.nanmean(-1).nan_to_num(bounds.nanmean().nan_to_num().item())
