"""How wrong the posterior mean can be, anywhere on a set of points."""

import math
import textwrap
from dataclasses import dataclass, field
from functools import reduce
from statistics import NormalDist
from typing import Any

import torch
from gpytorch.models import GP
from torch import Tensor

from ..compute.host import reads_in_float64
from ..compute.random import standard_normal
from ..compute.sizes import chunk_entries, require_memory, spans
from ..inference.protocols import StoredPosterior
from ..inputs import require_level, require_whole
from ..linalg.semidefinite import square_root, without_rounding
from ..solvers.dense.posterior import DensePosterior
from .covering import DEFAULT_CENTRES, covering_in
from .process import Process
from .rkhs import NormGrowth, exact_posterior
from .traversal import DudleyMetric

#: The ``c`` of equations (21) and (24), for natural logarithms and balls centred in the set.
CHAINING_CONSTANT = 8 * math.sqrt(2)

_MOST_SIMULATED_POINTS = 10_000
_BISECTIONS = 50
_PRIOR_DRAWS = "a function drawn from the prior (given the data, from the posterior), not a fixed function"


def _scope(subject: str, how: str, count: int) -> str:
    return (
        f"Holds for {subject}; {how} the {count:,} given points, not on the continuum between them; and for "
        "a kernel, mean and noise that are right and were not fitted to these observations."
    )


@dataclass(frozen=True)
class UniformBounds:
    """Bounds on the largest of ``|f(t) - mean(t)|`` over the points."""

    #: The probability with which the tail bounds hold.
    level: float
    #: Equation (21), a bound on the expectation: ``sqrt(v(t0)) + c J``, with the best ``t0``.
    dudley: float
    #: The union bound on the expectation: ``sqrt(2 log(2 N) max v)``.
    union: float
    #: Equation (24), a bound that holds with probability ``level``: ``dudley / (1 - level)``.
    markov: float
    #: The bound by Gaussian concentration: ``expected + sqrt(2 max v log(1 / (1 - level)))``.
    concentration: float
    #: The union bound: the error at which the points' tail probabilities sum to ``1 - level``.
    union_tail: float
    #: The upper end of the Dudley integral ``J``.
    dudley_integral: float
    #: What the bounds hold for.
    covers: str

    @property
    def expected(self) -> float:
        """The best bound on the expected largest error."""
        return min(self.dudley, self.union)

    @property
    def bound(self) -> float:
        """The best bound that holds with probability ``level``."""
        return min(self.markov, self.concentration, self.union_tail)

    def __str__(self) -> str:
        return (
            f"Expected largest error: at most {self.expected:.3g} "
            f"(equation (21): {self.dudley:.3g}, union: {self.union:.3g}).\n"
            f"With probability {self.level:g}: at most {self.bound:.3g} (equation (24): {self.markov:.3g}, "
            f"concentration: {self.concentration:.3g}, union: {self.union_tail:.3g}).\n"
            + textwrap.fill(self.covers, 100)
        )


@dataclass(frozen=True, eq=False)
class Band:
    """``mean`` plus or minus ``half_width`` at each point, with probability ``level``."""

    #: The probability with which it holds.
    level: float
    #: ``(N,)``, its centre at each point.
    mean: Tensor = field(repr=False)
    #: ``(N,)``, how far it reaches on either side.
    half_width: Tensor = field(repr=False)
    #: How many standard deviations of the random part of the error it allows for.
    multiplier: float
    #: What the band holds for.
    covers: str

    @property
    def lower(self) -> Tensor:
        """``(N,)``, the lower edge at each point."""
        return self.mean - self.half_width

    @property
    def upper(self) -> Tensor:
        """``(N,)``, the upper edge at each point."""
        return self.mean + self.half_width


@dataclass(frozen=True, eq=False)
class FixedFunctionBand(Band):
    """A band whose half-width is ``bias + multiplier * noise_stddev``."""

    #: ``(N,)``, the most that the mean can be off on average over the noise.
    bias: Tensor = field(repr=False)
    #: ``(N,)``, the standard deviation that the noise gives the mean.
    noise_stddev: Tensor = field(repr=False)

    @property
    def rmse(self) -> Tensor:
        """``(N,)``, a bound on the root mean squared error at each point."""
        return self.bias.hypot(self.noise_stddev)


def normal_multiplier(level: float, count: int = 1) -> float:
    """Sidak's: ``count`` normal errors all stay within this many deviations, whatever their correlation."""
    return -NormalDist().inv_cdf(-math.expm1(math.log(level) / count) / 2)


def _union_tail(stddev: Tensor, risk: float) -> float:
    stddev = stddev[stddev > 0]
    if not len(stddev):
        return 0.0
    low, high = stddev.new_zeros(()), stddev.max() * -NormalDist().inv_cdf(risk / (2 * len(stddev)))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = torch.erfc(middle / (stddev * math.sqrt(2))).sum() <= risk
        low, high = low.where(enough, middle), middle.where(enough, high)
    return float(high)


@torch.no_grad()
@reads_in_float64
def uniform_bounds(
    source: Any, points: Any, level: float = 0.95, *, centres: int | None = DEFAULT_CENTRES
) -> UniformBounds:
    """Bounds on the largest error over ``points``, for a function drawn from the prior.

    :param source: A model, or a kernel for the error before any data.
    :param points: The points ``(N, D)`` that stand for the set.
    :param level: The probability with which it is to hold.
    :param centres: The most centres of the cover behind the Dudley integral.
    :return: :class:`UniformBounds`, whose ``bound`` is the best that holds with probability ``level``.
    :raises ValueError: If ``level`` is not between 0 and 1, or for points off the space.
    """
    require_level(level)
    process, risk = Process(source, points), 1 - level
    integral = covering_in(DudleyMetric(process), centres).dudley_integral().upper
    stddev = process.variance.sqrt()
    least, most = map(float, stddev.aminmax())
    dudley, union = least + CHAINING_CONSTANT * integral, most * math.sqrt(2 * math.log(2 * process.size))
    concentration = min(dudley, union) + most * math.sqrt(-2 * math.log(risk))
    covers = _scope(_PRIOR_DRAWS, "at once on", process.size)
    return UniformBounds(
        level, dudley, union, dudley / risk, concentration, _union_tail(stddev, risk), integral, covers
    )


def _simulated_multiplier(
    process: Process, level: float, draws: int, generator: torch.Generator | None
) -> float:
    require_whole(draws, "At this level, draws", math.ceil(10 / (1 - level) - 1e-6))
    remedy = "Pass fewer points, or draws=None for a slightly wider band that needs no matrix."
    if process.size > _MOST_SIMULATED_POINTS:
        raise ValueError(f"A band is simulated on at most {_MOST_SIMULATED_POINTS:,} points. {remedy}")
    require_memory(5 * process.size**2, process.variance, f"A band on {process.size:,} points", remedy)
    root = square_root(process.moments.covariance(), process.scale, process.moments.rounding)
    lengths = torch.linalg.vector_norm(root, dim=-1, keepdim=True)
    root = root / lengths.where(lengths > 0, 1)
    largest = [
        (root @ standard_normal((process.size, part.stop - part.start), root, generator)).abs_().amax(0)
        for part in spans(0, draws, chunk_entries(root.device) // process.size)
    ]
    # One more draw stays below the one of this rank with at least the probability asked for.
    return float(torch.cat(largest).kthvalue(math.ceil((draws + 1) * level)).values)


@torch.no_grad()
@reads_in_float64
def credible_band(
    source: Any,
    points: Any,
    level: float = 0.95,
    *,
    draws: int | None = 10_000,
    generator: torch.Generator | None = None,
) -> Band:
    """A multiple of the standard deviation that holds the function at all ``points`` at once.

    :param source: A model, or a kernel for the prior.
    :param points: The points ``(N, D)`` that stand for the set.
    :param level: The probability with which it is to hold.
    :param draws: How many joint draws set the multiple. ``None`` takes Sidak's, which is wider, but needs
        neither randomness nor the covariance matrix.
    :param generator: The source of randomness; by default torch's own.
    :return: A :class:`Band`, with edges ``(N,)``.
    :raises ValueError: If ``level`` is not between 0 and 1, or for draws on more than 10,000 points.
    """
    require_level(level)
    process = Process(source, points)
    multiplier = (
        normal_multiplier(level, process.size)
        if draws is None
        else _simulated_multiplier(process, level, draws, generator)
    )
    mean, half_width = (
        x.to(process.points.dtype) for x in (process.mean, process.variance.sqrt() * multiplier)
    )
    return Band(level, mean, half_width, multiplier, _scope(_PRIOR_DRAWS, "at once on", process.size))


def _variance_from_noise(posterior: StoredPosterior, sites: Tensor) -> Tensor:
    """``sum w^2 sigma^2`` over the weights ``w`` that the mean at each site gives the observations."""
    noise = posterior.observations.noise
    step = chunk_entries(noise.device) // len(noise)
    if isinstance(posterior, DensePosterior):
        # One solve for each site, where any other posterior takes one for each observation.
        factor, chunks = posterior.solution.factor, posterior.covariance.prepare(sites).split(max(step, 1))
        crosses = (posterior.cross_covariances(points)[0] for points in chunks)
        return torch.cat([noise @ factor.solve_transposed(factor.solve(cross)).square() for cross in crosses])
    rows = torch.arange(len(noise), device=noise.device).unsqueeze(-1)
    errors = ((rows == rows[part].T) * noise[part].sqrt() for part in spans(0, len(noise), step))
    return reduce(torch.add, (posterior.regression(part)(sites).square().sum(-1) for part in errors))


@torch.no_grad()
@reads_in_float64
def pointwise_bound(
    model: GP, points: Any, norm: float, level: float = 0.95, *, simultaneous: bool = False
) -> FixedFunctionBand:
    """A confidence band for a fixed function ``f``, where only the noise is random.

    With weights ``w`` on the observations, the noise gives the mean the variance ``W = sum w^2 sigma^2``,
    and its bias is at most ``norm * sqrt(v - W)``.

    :param model: A ``MetricGP`` or another ``ExactGP``, in evaluation mode.
    :param points: The points ``(N, D)`` that stand for the set.
    :param norm: An *upper* bound on the RKHS norm of ``f`` less the prior mean.
    :param level: The probability with which it is to hold.
    :param simultaneous: Whether the band is to hold at all points at once, not at each alone.
    :return: A :class:`FixedFunctionBand`, with edges ``(N,)``.
    :raises TypeError: For a model that is not exact, or for the result of :func:`rkhs_norm`, which is a lower
        bound.
    :raises ValueError: If ``norm`` is negative, or ``level`` is not between 0 and 1.
    """
    require_level(level)
    if isinstance(norm, NormGrowth):
        raise TypeError("rkhs_norm bounds the norm from below. Pass a number that bounds it from above.")
    if not 0 <= norm < math.inf:
        raise ValueError(f"norm must be a finite number of at least zero, not {norm!r}.")
    posterior, process = exact_posterior(model), Process(model, points)
    from_noise = torch.zeros_like(process.variance)
    if posterior is not None:
        from_noise = _variance_from_noise(
            posterior, model.query_at(process.points, conditioned=False).prior.sites
        )
    unexplained = without_rounding(process.variance - from_noise, process.scale, process.moments.rounding)
    mean, bias, stddev = (
        x.to(process.points.dtype) for x in (process.mean, norm * unexplained.sqrt(), from_noise.sqrt())
    )
    multiplier = normal_multiplier(level, process.size if simultaneous else 1)
    subject = (
        f"every fixed function within RKHS norm {norm:g} of the prior mean, sampled at places that do not "
        "depend on the noise"
    )
    covers = _scope(subject, "at once on" if simultaneous else "separately at each of", process.size)
    return FixedFunctionBand(level, mean, bias + multiplier * stddev, multiplier, covers, bias, stddev)
