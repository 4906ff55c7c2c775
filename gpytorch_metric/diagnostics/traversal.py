"""Farthest-point traversal in a space's metric or a process's Dudley metric, without the full matrix."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.models import GP
from torch import Tensor

from ..compute.sizes import spans, tile_entries
from ..inputs import require_rows
from ..linalg.semidefinite import without_rounding
from ..spaces import Space, as_space
from .process import Process, as_points

# This many of the farthest points compete among themselves before all points are measured again.
_SHORTLIST = 1024
# A squared Dudley distance below this many roundings of the prior variance is that of equal points.
_ROUNDINGS = 16


class Metric(ABC):
    """Distances among fixed points, through keys that rise with the distance and may be cheaper."""

    points: Tensor
    #: Points whose key is no larger than this are the same.
    resolution = 0.0

    @abstractmethod
    def keys(self, rows: slice | Tensor, columns: slice) -> Tensor:
        """The keys of a block of pairs."""

    def distances(self, keys: Tensor) -> Tensor:
        """The distances that some keys stand for."""
        return keys

    def nearest(self, rows: Tensor, count: int, rank: int = 1) -> Tensor:
        """For each of the first ``count`` points, the key of its ``rank``-th nearest among ``rows``."""
        found = []
        # Narrow tiles would spend their time on gathering the rows.
        for columns in spans(0, count, max(tile_entries(rows.device) // len(rows), 64)):
            keys = self.keys(rows, columns)
            found.append(keys.amin(0) if rank == 1 else keys.kthvalue(rank, 0).values)
        return torch.cat(found)


class SpaceMetric(Metric):
    """A space's own distance, in float64."""

    def __init__(self, space: Space, points: Any) -> None:
        self.space, self.points = space, as_points(points, space)
        self.prepared = space.prepare(self.points.double())
        # Between components, prepared distances hold a large number in place of infinity.
        widest, row = self.keys(slice(0, 1), slice(None)).squeeze(0).max(0, keepdim=True)
        apart = space.pairwise(self.points[:1].double(), self.points[row].double()).isinf().item()
        self.infinity = widest.item() if apart else torch.inf

    def keys(self, rows: slice | Tensor, columns: slice) -> Tensor:
        return self.space.prepared_pairwise(self.prepared[rows], self.prepared[columns])

    def distances(self, keys: Tensor) -> Tensor:
        fault = "is at a distance that is negative or not a number. Check the space's distance function."
        require_rows(keys >= 0, "the points", lambda _: fault)
        return keys.masked_fill(keys >= self.infinity, torch.inf)


class DudleyMetric(Metric):
    """``sqrt(k(s, s) + k(t, t) - 2 k(s, t))``. The keys are its squares."""

    def __init__(self, process: Process) -> None:
        process.moments.require_room_for_blocks()
        self.process, self.points, self.blocks = process, process.points, process.moments.blocks()
        self.resolution = _ROUNDINGS * process.moments.rounding * process.scale.item()

    def keys(self, rows: slice | Tensor, columns: slice) -> Tensor:
        variance = self.process.variance
        return (variance[rows].unsqueeze(-1) + variance[columns]).sub_(self.blocks(rows, columns), alpha=2)

    def distances(self, keys: Tensor) -> Tensor:
        squares = without_rounding(keys, self.process.scale, self.process.moments.rounding)
        return squares.masked_fill_(squares <= self.resolution, 0).sqrt_()


def metric_of(source: Any, points: Any) -> Metric:
    """The Dudley metric of a kernel or a model, or the distance of a space."""
    if isinstance(source, (Kernel, GP)):
        return DudleyMetric(Process(source, points))
    return SpaceMetric(as_space(source), points)


def traverse(metric: Metric, gaps: Tensor, count: int, enough: float = 0.0) -> tuple[Tensor, Tensor]:
    """Pick up to ``count`` centres, each the point that is farthest from all earlier ones.

    A pick only shrinks gaps, so the best of a shortlist is the best of all for as long as it beats the
    widest gap outside the list. All other points are then measured against many new centres at once.

    :param gaps: The key from each of the first points to its nearest centre so far.
    :param enough: Stop when no gap is wider than this distance.
    :return: The centres, and the widest gap before each pick and after the last, as distances.
    """
    centres: list[int] = []
    widest: list[float] = []
    while len(centres) < count and metric.distances(gaps).max() > enough:
        listed, shortlist = gaps.topk(min(_SHORTLIST, len(gaps)))
        outside = listed[-1].item() if len(listed) < len(gaps) else 0.0
        rows, known = shortlist.tolist(), len(centres)
        while len(centres) < count:
            best, place = listed.max(0)
            key, row = best.item(), rows[int(place)]
            if len(centres) > known and (key < outside or metric.distances(best) <= enough):
                break
            centres.append(row)
            widest.append(key)
            listed = listed.minimum(metric.keys(shortlist, slice(row, row + 1)).squeeze(-1))
            listed[place] = 0
        new = shortlist.new_tensor(centres[known:])
        gaps = gaps.minimum(metric.nearest(new, len(gaps)))
        gaps[new] = gaps[new].clamp_max(0)
    radii = torch.cat((metric.distances(gaps.new_tensor(widest)), metric.distances(gaps).max().unsqueeze(0)))
    return torch.tensor(centres, dtype=torch.long, device=gaps.device), radii
