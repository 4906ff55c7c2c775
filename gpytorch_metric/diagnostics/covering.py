"""How large a set of points is, and how well it has been sampled."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compute.host import reads_in_float64
from ..compute.sizes import require_memory
from ..inputs import require_whole
from .process import Process, as_points
from .rates import exponent
from .traversal import DudleyMetric, Metric, metric_of, traverse

DEFAULT_CENTRES = 2000
# Fewer centres than this see the set's overall shape; cells with fewer points see the sample's spacing.
_FEWEST_CENTRES, _POINTS_PER_CELL = 6, 8
# The most centres of a fit are at least this many times its least.
_LEAST_RANGE = 10
# The farthest point of a sample falls short of the farthest place, by about this share of the sample's
# spacing. It was set by simulation on spheres, tori and SO(3) of one to four dimensions.
_SHORTFALL, _REFINEMENTS = 1 / 3, 12


class Bracket(NamedTuple):
    """Two numbers that enclose a quantity which is too hard to find exactly."""

    #: The quantity is at least this.
    lower: float
    #: It is at most this.
    upper: float


@dataclass(frozen=True, eq=False)
class Covering:
    """A farthest-point traversal. It describes the points that were given, not the continuum between them."""

    #: ``(centres,)``, the rows of the centres, in the order of their choice.
    indices: Tensor
    #: ``(centres,)``. Entry ``m - 1`` is the largest distance from a point to the nearest of the first ``m``
    #: centres.
    radii: Tensor
    #: The number of points that were covered.
    size: int

    def covering_number(self, radius: float) -> Bracket:
        """The least number of balls of this radius, centred on points, that cover all points.

        The first ``m`` centres give the upper end. The first ``m + 1`` are ``radii[m - 1]`` apart, so that
        no ball of less than half that radius holds two: this gives the lower end.

        :param radius: In the units of the covering's metric.
        :return: Its ``lower`` and ``upper`` end.
        :raises ValueError: If ``radius`` is negative.
        """
        if not radius >= 0:
            raise ValueError(f"radius must be zero or more, not {radius!r}.")
        lower, upper = (int((self.radii > reach).sum()) + 1 for reach in (2 * radius, radius))
        return Bracket(lower, upper if upper <= len(self.radii) else self.size)

    def dudley_integral(self) -> Bracket:
        """The integral of ``sqrt(log N(eps))`` over ``eps`` (Definition 5).

        Below the last radius ``r``, every point may need its own ball: that adds ``r sqrt(log size)``.

        :return: Its ``lower`` and ``upper`` end.
        :raises ValueError: If some points are infinitely far apart.
        """
        radii = self.radii.double()
        if radii[0].isinf():
            raise ValueError(
                "Some points are infinitely far apart, so the integral is infinite. Cover each component of "
                "the space alone, or pass a kernel for its Dudley metric."
            )
        counts = torch.arange(2, len(radii) + 1, dtype=radii.dtype, device=radii.device)
        body, last = float(-radii.diff() @ counts.log().sqrt()), float(radii[-1])
        least, most = (body + last * math.sqrt(math.log(count)) for count in (len(radii) + 1, self.size))
        return Bracket(least / 2, most)

    def dimension(self, centres: tuple[int, int] | None = None) -> float:
        """The slope of ``log N(eps)`` against ``-log eps``: an estimate of the Minkowski dimension.

        It is that of the set which the points were drawn from, in this metric (Definition B.1).

        :param centres: The least and the most centres of the fit. By default it runs between the scale of
            the whole set and that of the spacing of the points.
        :return: The estimate, which is too low for a set with a boundary.
        :raises ValueError: If there are too few distinct points, or ``centres`` are not two rising counts.
        """
        positive = int((self.radii > 0).sum())
        distinct = self.size if positive == len(self.radii) else positive + 1
        if centres is None:
            first = _FEWEST_CENTRES + int(self.radii.isinf().sum())
            last = min(positive, distinct // _POINTS_PER_CELL)
            if last < _LEAST_RANGE * first:
                raise ValueError(
                    f"A dimension needs at least {_LEAST_RANGE * first * _POINTS_PER_CELL} distinct points "
                    f"and {_LEAST_RANGE * first} centres, but has {distinct:,} and {len(self.radii):,}. "
                    "Pass more of them."
                )
        else:
            first, last = centres
            for count in centres:
                require_whole(count, "Each end of centres")
            if not 1 <= first < last <= positive or self.radii[first - 1].isinf():
                raise ValueError(
                    f"centres must be two rising counts up to {positive} with finite radii, not {centres}."
                )
        slope = exponent(self.radii, first, last)
        if slope > -1e-6:
            raise ValueError(
                f"The radius does not fall between {first} and {last} centres, so there is no slope. The "
                "points are all equally far apart at this scale; pass a denser set."
            )
        shares = torch.arange(1, len(self.radii) + 1, device=self.radii.device) / distinct
        for _ in range(_REFINEMENTS):
            # The spacing is to the radius of m centres as (m / N) ** (1 / dimension).
            corrected = exponent(self.radii / (1 - _SHORTFALL * shares**-slope), first, last)
            slope = corrected if corrected < 0 else slope
        return -1 / slope


class Fill(NamedTuple):
    """How far the points are from the samples."""

    #: The largest distance from a point to the samples.
    distance: float
    #: ``(places,)``, the rows of the emptiest places. Each is the farthest from the samples and the places
    #: before it.
    indices: Tensor
    #: ``(places, D)``, those rows.
    points: Tensor
    #: ``(places,)``, those distances.
    gaps: Tensor


@torch.no_grad()
@reads_in_float64
def dudley_metric(source: Any, points: Any, others: Any = None) -> Tensor:
    """The standard deviation of ``f(s) - f(t)`` for all pairs (Definition 5).

    :param source: A kernel for the prior's metric, or a model for the posterior's.
    :param points: The points ``(N, D)`` that stand for the set.
    :param others: The points ``(M, D)`` of the columns; by default those of the rows.
    :return: A matrix ``(N, M)``.
    :raises ValueError: For points off the space, or two sets of different widths.
    """
    rows = as_points(points, source)
    both = rows if others is None else _joined(rows, as_points(others, source, "others"))
    columns = slice(0 if others is None else len(rows), len(both))
    metric = DudleyMetric(Process(source, both))
    entries = 4 * len(rows) * (columns.stop - columns.start)
    require_memory(entries, metric.process.variance, "This matrix", "cover() does without the matrix.")
    distances = metric.distances(metric.keys(slice(0, len(rows)), columns))
    return (distances.fill_diagonal_(0) if others is None else distances).to(rows.dtype)


def _joined(points: Tensor, others: Tensor) -> Tensor:
    if points.shape[-1] != others.shape[-1]:
        raise ValueError(
            f"One set has rows of {points.shape[-1]} numbers and the other of {others.shape[-1]}. Pass "
            "points of the same space."
        )
    return torch.cat((points, others.to(points.device)))


def covering_in(metric: Metric, centres: int | None, radius: float = 0.0) -> Covering:
    """See :func:`cover`."""
    size = len(metric.points)
    if centres is not None:
        require_whole(centres, "centres")
    if not radius >= 0:
        raise ValueError(f"radius must be zero or more, not {radius!r}.")
    first = metric.points.new_zeros(1, dtype=torch.long)
    gaps = metric.nearest(first, size)
    gaps[0] = 0
    later, radii = traverse(metric, gaps, (centres or size) - 1, radius)
    return Covering(torch.cat((first, later)), radii.to(metric.points.dtype), size)


@torch.no_grad()
@reads_in_float64
def cover(
    source: Any, points: Any, centres: int | None = DEFAULT_CENTRES, *, radius: float = 0.0
) -> Covering:
    """Cover points by balls, starting from the first, in ``O(N centres)`` distances.

    :param source: A space for its distance, a kernel for the prior's Dudley metric, or a model for the
        posterior's.
    :param points: The points ``(N, D)`` that stand for the set.
    :param centres: The most centres to choose; ``None`` for no limit.
    :param radius: Stop when balls of this radius cover all points.
    :return: A :class:`Covering`.
    :raises ValueError: For points off the space, or a negative radius.
    """
    return covering_in(metric_of(source, points), centres, radius)


@torch.no_grad()
@reads_in_float64
def fill_distance(source: Any, samples: Any, points: Any, *, places: int = 5, visits: int = 1) -> Fill:
    """The largest distance from one of ``points`` to the ``samples``, and where the holes are.

    Samples of a compact set are recurrently dense if this goes to zero for every number of ``visits``.

    :param source: A space, a kernel or a model, as for :func:`cover`.
    :param samples: The points that have been sampled, ``(n, D)``.
    :param points: Points that stand for the whole set.
    :param places: The most places to list. Places without a gap are left out.
    :param visits: Measure to the sample of this rank: with 2, a place that was sampled once is still empty.
    :return: A :class:`Fill`.
    :raises ValueError: If there are fewer samples than ``visits``.
    """
    require_whole(places, "places", 0)
    require_whole(visits, "visits")
    points, samples = as_points(points, source), as_points(samples, source, "samples")
    if visits > len(samples):
        raise ValueError(f"{visits} visits need as many samples, but there are {len(samples)}.")
    metric = metric_of(source, _joined(points, samples))
    rows = torch.arange(len(points), len(metric.points), device=points.device)
    indices, radii = traverse(metric, metric.nearest(rows, len(points), visits), places)
    return Fill(float(radii[0]), indices, points[indices], radii[:-1].to(points.dtype))
