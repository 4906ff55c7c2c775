"""The distribution of a new reading at each of some points."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compute.sizes import spans
from ..inputs import as_floats, require_rows
from ..inputs.query_labels import QueryLabels

#: The distribution function at some points, from thresholds ``(k, m)`` to probabilities of that shape.
Cdf = Callable[[Tensor], Tensor]

# Points whose distribution functions are evaluated together.
_ROWS_AT_ONCE = 256
# The score is integrated between the quantiles that leave this much in each tail.
_TAIL = 1e-5
# It is integrated on this many panels, which widen away from the median from this share of the range on.
_PANELS, _FINEST_SHARE = 64, 1e-6
# This many halvings find a float64 exactly, and this many find it well enough to place panels.
_ALL_BITS, _ROUGH_BITS = 64, 22


def _in_order(bits: Tensor) -> Tensor:
    """From the bits of floats to integers in the floats' order, and back."""
    return bits.where(bits >= 0, torch.iinfo(torch.int64).min - bits)


def _quantiles(cdf: Cdf, levels: Tensor, mean: Tensor, variance: Tensor, halvings: int) -> Tensor:
    """The least thresholds ``(k, m)`` that reach the ``levels`` ``(k, 1)``.

    Halving the set of floats, and not the interval, serves every scale and lands on atoms exactly.
    """
    # Cantelli's inequality bounds any quantile.
    reach = (2 * variance / levels.minimum(1 - levels)).sqrt()
    ends = (mean - reach).nan_to_num(-1e300, neginf=-1e300), (mean + reach).nan_to_num(1e300, 1e300)
    low, high = (_in_order(end.contiguous().view(torch.int64)) for end in ends)
    for _ in range(halvings):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reached = cdf(_in_order(middle).view(torch.float64)) >= levels
        low, high = low.where(reached, middle), middle.where(reached, high)
    return _in_order(high).view(torch.float64)


class Response:
    """The distribution of a new reading at each point, in the targets' units. ``model.response`` makes it.

    Its answers come from quadrature, so they are the same at every call. They have no graph, and do not
    follow later changes of the model. With several tasks, each ``(..., m)`` below is
    ``(..., m, tasks)``.

    >>> x = gm.Sphere(2).random(50)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> model = gm.LatentGP(x, torch.poisson(3 * x[:, 2].exp()), kernel, gm.LogPoisson())
    >>> low, high = model.response(x[:4]).quantile([0.025, 0.975])
    >>> low.shape
    torch.Size([4])

    :param mean: The means ``(..., m)``, in float64.
    :param variance: The variances, of the same shape.
    :param cdf_of: Gives the distribution function at some of the flattened points.
    :param draw: Gives independent readings, ``(count, ..., m)``.
    :param is_discrete: Whether all readings are whole numbers.
    """

    #: The float type of the results.
    dtype = torch.float64
    #: The labels of the points and outputs, by which those of a threshold or a reading are matched.
    labels = QueryLabels()

    def __init__(
        self,
        mean: Tensor,
        variance: Tensor,
        cdf_of: Callable[[slice], Cdf],
        draw: Callable[[int], Tensor],
        is_discrete: bool = False,
    ) -> None:
        self._mean, self._variance = mean, variance
        self._cdf_of, self._draw, self._is_discrete = cdf_of, draw, is_discrete

    @property
    def mean(self) -> Tensor:
        """The expected readings, ``(..., m)``."""
        return self._mean.to(self.dtype, copy=True)

    @property
    def variance(self) -> Tensor:
        """Their variances, ``(..., m)``."""
        return self._variance.to(self.dtype, copy=True)

    @property
    def stddev(self) -> Tensor:
        """Their standard deviations, ``(..., m)``."""
        return self._variance.sqrt().to(self.dtype)

    @torch.no_grad()
    def quantile(self, q: Any) -> Tensor:
        """The least value that a reading stays at or below with probability ``q``.

        :param q: A probability between 0 and 1, or ``k`` of them.
        :return: ``(..., m)``, or ``(k, ..., m)``.
        :raises ValueError: For a ``q`` that is not strictly between 0 and 1.
        """
        levels = as_floats(q, "q", self._mean.device).double()
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(
                f"q must be a probability between 0 and 1, such as 0.975, not {levels.tolist()}."
            )
        return self._quantiles(levels.reshape(-1, 1)).reshape(levels.shape + self._mean.shape).to(self.dtype)

    @torch.no_grad()
    def probability_above(self, t: Any) -> Tensor:
        """The probability that a reading exceeds a threshold.

        :param t: One threshold, or one for each point.
        :return: ``(..., m)``.
        :raises ValueError: For a threshold that is NaN, or another number of them.
        """
        return self._above(self._at_points(t, "t")).view_as(self._mean).to(self.dtype)

    @torch.no_grad()
    def crps(self, y: Any) -> Tensor:
        """The continuous ranked probability score of each reading, in the targets' units. Lower is better.

        :param y: The readings, ``(..., m)``.
        :return: ``(..., m)``.
        :raises ValueError: For a reading that is NaN, or another number of them.
        """
        return self._scores(self._at_points(y, "y")).view_as(self._mean).to(self.dtype)

    @torch.no_grad()
    def sample(self, sample_shape: int | Sequence[int] = ()) -> Tensor:
        """Readings, each point's independent of the others'. For whole maps, use ``model(x).sample()``.

        :param sample_shape: How many to draw at each point: a number or a shape.
        :return: ``(*sample_shape, ..., m)``.
        """
        shape = torch.Size([sample_shape] if isinstance(sample_shape, int) else sample_shape)
        return self._draw(shape.numel()).reshape(shape + self._mean.shape).to(self.dtype)

    def _at_points(self, values: Any, name: str) -> Tensor:
        """One number for each flattened point."""
        numbers, shape = (
            as_floats(self.labels.targets(values, name), name, self._mean.device),
            self._mean.shape,
        )
        numbers = numbers.squeeze(-1) if numbers.shape == (*shape, 1) else numbers
        if numbers.numel() != 1 and numbers.shape != shape[len(shape) - numbers.dim() :]:
            raise ValueError(
                f"{name} has shape {tuple(numbers.shape)}. Pass one number, or shape {tuple(shape)}."
            )
        require_rows(~numbers.isnan(), name, lambda _: "is NaN. Drop that row, or fill in its missing value.")
        return (numbers.reshape(()) if numbers.numel() == 1 else numbers).double().expand(shape).flatten()

    def _in_chunks(self, work: Callable[[slice], Tensor], *leading: int) -> Tensor:
        parts = map(work, spans(0, self._mean.numel(), _ROWS_AT_ONCE))
        return torch.cat([self._mean.new_zeros(*leading, 0), *parts], -1)

    def _moments(self, rows: slice) -> tuple[Tensor, Tensor]:
        return self._mean.flatten()[rows], self._variance.flatten()[rows]

    def _quantiles(self, levels: Tensor) -> Tensor:
        return self._in_chunks(
            lambda rows: _quantiles(self._cdf_of(rows), levels, *self._moments(rows), _ALL_BITS), len(levels)
        )

    def _above(self, thresholds: Tensor) -> Tensor:
        finite = thresholds.clamp(-1e300, 1e300)
        return (1 - self._in_chunks(lambda rows: self._cdf_of(rows)(finite[None, rows])[0])).clamp(0, 1)

    def _scores(self, y: Tensor) -> Tensor:
        """The integral of the squared difference between the distribution function and a step at ``y``."""
        levels = y.new_tensor([_TAIL, 0.5, 1 - _TAIL]).unsqueeze(-1)
        shares = torch.linspace(0, 1, _PANELS + 1, dtype=y.dtype, device=y.device).unsqueeze(-1)

        def score(rows: slice) -> Tensor:
            cdf = self._cdf_of(rows)
            low, median, high = _quantiles(cdf, levels, *self._moments(rows), _ROUGH_BITS)
            unit = ((high - low) * _FINEST_SHARE).clamp_min(1e-300)
            first, last = (((end - median) / unit).asinh() for end in (low, high))
            edges = median + unit * torch.lerp(first, last, shares).sinh()
            edges = torch.cat((edges.round() if self._is_discrete else edges, y[None, rows])).sort(0).values
            # Two Gauss nodes on each panel.
            middles, widths = (edges[1:] + edges[:-1]) / 2, edges.diff(dim=0)
            nodes = (middles + side * widths / 12**0.5 for side in (-1, 1))
            return sum(
                ((cdf(at) - (middles > y[rows]).double()).square() * widths / 2).sum(0) for at in nodes
            )  # type: ignore[return-value]

        return self._in_chunks(score)


class NormalResponse(Response):
    """A normal one, whose answers have closed forms."""

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        deviation = variance.sqrt().clamp_min(1e-300)
        self._centres, self._deviations = mean.flatten(), deviation.flatten()

        def cdf_of(rows: slice) -> Cdf:
            return lambda t: torch.special.ndtr((t - self._centres[rows]) / self._deviations[rows])

        def draw(count: int) -> Tensor:
            return mean + deviation * mean.new_empty(count, *mean.shape).normal_()

        super().__init__(mean, variance, cdf_of, draw)

    def _quantiles(self, levels: Tensor) -> Tensor:
        return self._centres + self._deviations * torch.special.ndtri(levels)

    def _above(self, thresholds: Tensor) -> Tensor:
        return ((thresholds - self._centres) / (self._deviations * math.sqrt(2))).erfc() / 2

    def _scores(self, y: Tensor) -> Tensor:
        return normal_crps(y - self._centres, self._deviations)


def normal_crps(errors: Tensor, deviations: Tensor) -> Tensor:
    """The continuous ranked probability score of normal predictions."""
    scores = errors / (deviations * math.sqrt(2))
    bell = math.sqrt(2) * torch.exp(-scores.square()) - 1
    return errors * scores.erf() + deviations * bell / math.sqrt(math.pi)


def mixture_of(responses: Sequence[Response]) -> Response:
    """The mixture, in equal parts, of responses at the same points."""
    first, means = responses[0], torch.stack([part._mean for part in responses])
    variance = torch.stack([part._variance for part in responses]).mean(0) + means.var(0, correction=0)

    def cdf_of(rows: slice) -> Cdf:
        parts = [part._cdf_of(rows) for part in responses]
        return lambda thresholds: sum(cdf(thresholds) for cdf in parts) / len(parts)  # type: ignore[return-value]

    def draw(count: int) -> Tensor:
        found = means.new_empty(count, *means.shape[1:])
        chosen = torch.randint(len(responses), found.shape, device=found.device)
        for place, part in enumerate(responses):
            found = part._draw(count).where(chosen == place, found)
        return found

    mixture = Response(means.mean(0), variance, cdf_of, draw, first._is_discrete)
    mixture.dtype, mixture.labels = first.dtype, first.labels
    return mixture
