"""The response of a likelihood to normal latent values: a mixture over an even grid of those values."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution

from .response import Cdf, Response

#: From latent values ``(m, k)`` at some of the points to the distributions of their readings.
Given = Callable[[Tensor, slice], Distribution]

# The reach of the grid for probabilities, in deviations.
_REACH = 5.5
# That grid has this many steps at first, and they are halved until their ripple is this small.
_FEWEST_STEPS = 14
_RIPPLE = 5e-5
# With this many steps, even a likelihood without any spread errs by under 0.2% in a probability.
_MOST_STEPS = 1792
# The grid for moments reaches farther, since an exponential link moves their weight into the tail.
_REACH_OF_MOMENTS = 24.0
_STEPS_OF_MOMENTS = 160
_ROWS_AT_ONCE = 4096
# The most probabilities of the components that are held at once.
_MOST_ENTRIES = 2**21


def _grid(reach: float, steps: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The trapezoid rule for a standard normal, which is exact but for features finer than its step."""
    nodes = torch.linspace(-reach, reach, steps + 1, dtype=like.dtype, device=like.device)
    return nodes, (nodes.square() / -2).softmax(-1)


def _on_host(function: Callable[..., object], *arguments: Tensor) -> Tensor:
    """A function of SciPy's that torch lacks."""
    return torch.as_tensor(function(*(part.cpu().numpy() for part in arguments)), device=arguments[0].device)


def _cdf(law: Distribution, t: Tensor) -> Tensor:
    """Torch's distributions of counts, and a few others, have none of their own."""
    whole = t.floor().clamp(0, 2**53)
    if isinstance(law, distributions.Bernoulli):
        return torch.where(t >= 1, 1, (1 - law.probs) * (t >= 0))
    if isinstance(law, distributions.Poisson):
        return torch.special.gammaincc(whole + 1, law.rate) * (t >= 0)
    if isinstance(law, distributions.NegativeBinomial):
        return _on_host(special.betainc, law.total_count, whole + 1, law.logits.neg().sigmoid()) * (t >= 0)
    if isinstance(law, distributions.Binomial):
        failures = (law.total_count - whole).clamp_min(1)
        below = _on_host(special.betainc, failures, whole + 1, law.logits.neg().sigmoid())
        return torch.where(t >= law.total_count, 1, below * (t >= 0))
    if isinstance(law, distributions.StudentT):
        return _on_host(special.stdtr, law.df, (t - law.loc) / law.scale)
    if isinstance(law, distributions.Beta):
        return _on_host(special.betainc, law.concentration1, law.concentration0, t.clamp(0, 1))
    least = getattr(law.support, "lower_bound", -torch.inf)
    try:
        return law.cdf(t.where(t >= least, least + 1)) * (t >= least)
    except NotImplementedError:
        raise NotImplementedError(
            f"{type(law).__name__} has no cdf, which quantiles, probabilities and scores need. Give it one, "
            "or use the response's mean, variance and sample."
        ) from None


def latent_response(given: Given, mean: Tensor, variance: Tensor) -> Response:
    """The response where the latent values have these moments, in float64."""
    centres, deviations = mean.reshape(-1, 1), variance.sqrt().reshape(-1, 1)

    def laws(nodes: Tensor, rows: slice) -> Distribution:
        return given(centres[rows] + deviations[rows] * nodes, rows)

    def moments(rows: slice) -> Tensor:
        nodes, weights = _grid(_REACH_OF_MOMENTS, _STEPS_OF_MOMENTS, mean)
        law = laws(nodes, rows)
        expected = law.mean @ weights
        return torch.stack(
            (expected, (law.variance + (law.mean - expected.unsqueeze(-1)).square()) @ weights)
        )

    def cdf_of(rows: slice) -> Cdf:
        steps = _FEWEST_STEPS
        while True:
            nodes, weights = _grid(_REACH, steps, mean)
            law = laws(nodes, rows)
            # Components `g` deviations apart leave a ripple of `exp(-2 pi^2 / g^2)` of their weight.
            overlaps = (law.stddev[:, 1:] + law.stddev[:, :-1]) / (2 * law.mean.diff())
            ripples = weights[1:] * (-2 * (math.pi * overlaps).square()).exp()
            if steps >= _MOST_STEPS or not (ripples > _RIPPLE).any():
                break
            steps *= 2
        step = max(_MOST_ENTRIES // law.mean.numel(), 1)
        return lambda t: torch.cat([_cdf(law, part.unsqueeze(-1)) @ weights for part in t.split(step)])

    def draw(count: int) -> Tensor:
        return laws(mean.new_empty(len(centres), count).normal_(), slice(None)).sample().T

    starts = range(0, max(len(centres), 1), _ROWS_AT_ONCE)
    expected, spread = torch.cat([moments(slice(start, start + _ROWS_AT_ONCE)) for start in starts], -1)
    is_discrete = getattr(laws(mean.new_zeros(1), slice(1)).support, "is_discrete", False)
    return Response(expected.view_as(mean), spread.view_as(mean), cdf_of, draw, is_discrete)


def class_response(probabilities: Tensor) -> Response:
    """The response whose readings are the labels from 0 on, with these probabilities ``(..., m, C)``."""
    flat = probabilities.flatten(0, -2)
    labels = torch.arange(flat.shape[-1], dtype=flat.dtype, device=flat.device)
    mean = probabilities @ labels

    def cdf_of(rows: slice) -> Cdf:
        return lambda t: (flat[rows] * (labels <= t.unsqueeze(-1))).sum(-1)

    variance = (probabilities * (labels - mean.unsqueeze(-1)).square()).sum(-1)
    return Response(mean, variance, cdf_of, lambda count: flat.multinomial(count, True).T.double(), True)
