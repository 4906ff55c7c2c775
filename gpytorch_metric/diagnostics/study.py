"""The posterior's variance and error after every observation, over repeated runs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..compute.random import standard_normal
from ..compute.sizes import chunk_entries, spans
from ..inference.noise import require_variances
from ..inputs import device_of, require_whole
from ..linalg.semidefinite import without_rounding
from ..spaces import as_space
from .bounds import normal_multiplier
from .process import Process, as_points, values_on
from .rates import exponent
from .rkhs import noisy_factor, require_kernel

#: The curves that go to zero where the theorems apply.
CONVERGING = ("sup_variance", "l2_error", "sup_error")


@dataclass(frozen=True, eq=False)
class Study:
    """Curves of a convergence study. Column ``i`` is the state after ``i + 1`` observations."""

    #: ``(runs, n)``, the largest posterior variance among the evaluation points.
    sup_variance: Tensor = field(repr=False)
    #: ``(runs, n)``, the root mean square of the posterior mean's error there.
    l2_error: Tensor = field(repr=False)
    #: ``(runs, n)``, the largest absolute error.
    sup_error: Tensor = field(repr=False)
    #: ``(runs, n)``, the share of the points at which the true value lies in the 95% interval.
    coverage: Tensor = field(repr=False)

    @property
    def counts(self) -> Tensor:
        """``(n,)``, the number of observations in each column."""
        return torch.arange(1, self.sup_error.shape[-1] + 1, device=self.sup_error.device)

    def rates(self, start: int | None = None) -> dict[str, float]:
        """For each converging curve, the ``p`` with which its mean over the runs goes as ``n ** p``.

        :param start: The first ``n`` of the fit; by default a tenth of the last.
        :return: The power ``p`` by the curve's name.
        :raises ValueError: If there are fewer than two counts from ``start`` on.
        """
        last = self.sup_error.shape[-1]
        start = max(last // 10, 1) if start is None else start
        require_whole(start, "start")
        if start >= last:
            raise ValueError(f"A rate needs two counts, but would run from {start} to {last}. Study more.")
        return {name: exponent(getattr(self, name).mean(0), start, last) for name in CONVERGING}

    def __str__(self) -> str:
        runs, last = self.sup_error.shape
        rates = {name: f", rate n^{rate:.2f}" for name, rate in self.rates().items()} if last > 1 else {}
        lines = [
            f"  {name}: {float(curve[:, -1].mean()):.3g}{rates.get(name, '')}"
            for name, curve in vars(self).items()
        ]
        return "\n".join([f"After {last:,} observations, mean of {runs} runs:", *lines])


def _curves(process: Process, residual: Tensor, noise: Tensor, truth: Tensor) -> Tensor:
    """The curves of one run. The process is the prior at the samples and then the evaluation points.

    These are the rows that ``observe`` and ``watch`` add one by one. A row does not depend on later
    observations, so all are found in blocks, and running sums give the posterior at every ``n``.
    """
    count, moments = len(residual), process.moments
    factor, blocks = noisy_factor(moments.at(slice(count)), noise), moments.blocks()
    surprises = factor.solve(residual.unsqueeze(-1))
    variance, squares, error, covered = residual.new_zeros(4, count)
    for part in spans(0, len(truth), chunk_entries(truth.device) // count):
        columns = slice(count + part.start, count + part.stop)
        rows = factor.solve(blocks(slice(0, count), columns))
        errors = (rows * surprises).cumsum_(0).sub_(truth[part]).square_()
        left = rows.square_().cumsum_(0).neg_().add_(process.variance[columns])
        variance, error = variance.maximum(left.amax(-1)), error.maximum(errors.amax(-1))
        squares = squares + errors.sum(-1)
        # The last variances are the lowest, and show an indefinite kernel if any do.
        without_rounding(left[-1], process.scale, moments.rounding)
        floor = process.scale * moments.rounding
        covered = covered + (errors <= left.clamp_min_(floor).mul_(normal_multiplier(0.95) ** 2)).sum(-1)
    return torch.stack((variance, (squares / len(truth)).sqrt(), error.sqrt(), covered / len(truth)))


def _variances(noise: Any, x: Tensor, name: str) -> Tensor:
    values = values_on(noise, x, name).double()
    require_variances(values, name)
    return values


@torch.no_grad()
def _studies(
    space: Any,
    kernel: Kernel,
    function: Callable[[Tensor], Any],
    sampler: Any,
    noise: Any,
    assumptions: Callable[[Tensor, Tensor], list[Tensor]],
    n: int | None = None,
    runs: int = 5,
    points: Any = 1000,
    mean: Any = 0.0,
    generator: torch.Generator | None = None,
) -> list[Study]:
    """One study for each noise that ``assumptions`` gives for the samples and their true noise."""
    space = as_space(space)
    require_kernel(kernel)
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator must be like torch.Generator().manual_seed(0), not {generator!r}.")
    if not callable(function):
        raise TypeError(f"function must map points (N, D) to N values, but is a {type(function).__name__}.")
    fixed = None if sampler is None or callable(sampler) else as_points(sampler, kernel, "sampler")
    n = n if n is not None else 500 if fixed is None else len(fixed)
    require_whole(n, "n")
    require_whole(runs, "runs")

    def uniform(count: int, generator: torch.Generator | None) -> Tensor:
        device = device_of(kernel)
        try:
            source = device if generator is None else generator.device
            return space.random(count, generator=generator, dtype=torch.float64, device=source).to(device)
        except NotImplementedError:
            raise ValueError(f"{space!r} has no random points. Pass both sampler= and points=.") from None

    if isinstance(points, Integral):
        require_whole(points, "points")
        points = uniform(int(points), generator)
    points = as_points(points, kernel)
    dtype, points = points.dtype, points.double()
    space.check_points(points)

    def centred(x: Tensor) -> Tensor:
        return values_on(function, x, "function").double() - values_on(mean, x, "mean")

    truth, found = centred(points), []
    for _ in range(runs):
        drawn = (sampler or uniform)(n, generator) if fixed is None else fixed[:n]
        x = as_points(drawn, kernel, "the sampler's result").to(points)
        if len(x) != n:
            raise ValueError(f"The sampler gave {len(x):,} points, but n is {n:,}. It must give n rows.")
        space.check_points(x)
        variances = _variances(noise, x, "noise")
        residual = centred(x) + variances.sqrt() * standard_normal((n,), x, generator)
        process = Process(kernel, torch.cat((x, points)))
        found.append(
            torch.stack([_curves(process, residual, assumed, truth) for assumed in assumptions(x, variances)])
        )
    return [Study(*curves) for curves in torch.stack(found, -2).to(dtype)]


def convergence_study(
    space: Any,
    kernel: Kernel,
    function: Callable[[Tensor], Any],
    sampler: Any = None,
    noise: Any = 0.01,
    *,
    n: int | None = None,
    runs: int = 5,
    points: Any = 1000,
    mean: Any = 0.0,
    assumed_noise: Any = None,
    generator: torch.Generator | None = None,
) -> Study:
    """Observe ``function`` with noise, and read the posterior after every observation.

    The kernel's hyperparameters stay as they are. A run costs about as much as one fit at the last ``n``.

    :param space: The space that the points are drawn from.
    :param kernel: A GPyTorch kernel with one output.
    :param function: The truth, from float64 points ``(N, D)`` to values ``(N,)``.
    :param sampler: ``sampler(n, generator)`` gives a run's points in order. It may also be one fixed
        sequence of points; by default they are ``space.random``.
    :param noise: The noise *variance*: a number or a function of the points.
    :param n: Observations in each run; by default 500, or the whole of a fixed sequence.
    :param runs: The number of independent draws of the sites and the noise.
    :param points: The evaluation points, or how many to draw from the space.
    :param mean: The prior mean: a number or a function.
    :param assumed_noise: The variance that the model works with, if it is not the true one.
    :param generator: The source of randomness; by default torch's own.
    :return: A :class:`Study`, with curves ``(runs, n)``.
    :raises ValueError: If the sampler or the function gives another shape, or the space has no random points
        where some are needed.
    """

    def assumptions(x: Tensor, true: Tensor) -> list[Tensor]:
        return [true if assumed_noise is None else _variances(assumed_noise, x, "assumed_noise")]

    return _studies(space, kernel, function, sampler, noise, assumptions, n, runs, points, mean, generator)[0]


def wrong_noise_study(
    space: Any,
    kernel: Kernel,
    function: Callable[[Tensor], Any],
    sampler: Any = None,
    noise: Any = 0.01,
    *,
    factors: float | Iterable[float] = (0.1, 1.0, 10.0),
    **options: Any,
) -> dict[float, Study]:
    """A study for each factor by which the model misjudges the noise variance, all on the same data.

    :param space: The space that the points are drawn from.
    :param kernel: A GPyTorch kernel with one output.
    :param function: The true function of the points.
    :param sampler: What chooses the sites, as for :func:`convergence_study`.
    :param noise: The true noise variance.
    :param factors: The multiples of it that the model assumes.
    :param options: ``n``, ``runs``, ``points``, ``mean`` and ``generator``, as in :func:`convergence_study`.
    :return: A :class:`Study` by each factor.
    :raises ValueError: If a factor is not above zero, and as :func:`convergence_study` does.
    """
    scales = [float(factor) for factor in (factors if isinstance(factors, Iterable) else [factors])]
    if not scales or not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"factors must be one or more positive numbers, not {scales}.")
    studies = _studies(
        space, kernel, function, sampler, noise, lambda _, true: [true * scale for scale in scales], **options
    )
    return dict(zip(scales, studies, strict=True))
