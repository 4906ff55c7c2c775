"""The local ground in a scan, from the lowest point of each square metre."""

import numpy as np
from scipy.spatial import KDTree

from ..scene.clustering import Flags, Floats, Indices, limits
from .classes import GROUND_CLEARANCE

# In metres, the side of a cell.
_CELL = 1.0
# The steepest rise of a road, or of the verge beside it.
_STEEPEST = 0.25
# The rise that is allowed for between the lowest points of objects, where the ground itself is not seen.
_USUAL_SLOPE = 0.1
# In metres, the side of a cell of that rougher estimate.
_COARSE_CELL = 4.0
# In metres, the height of a kerb. Cells of the ground may differ by this much beside their slope.
_KERB = 0.15
# In metres, the height from which points over a cell are of branches or a bridge, and do not stand on it.
_HEADROOM = 2.0
# In metres, the side of the column in which something must bear a point above that height.
_COLUMN = 0.25
# A cell is compared with this many neighbours, and its plane is fitted to as many.
_NEIGHBOURS = 20
# This many of them may be reflections from below the road.
_REFLECTIONS = 2
# The rounds in which a plane's outliers lose their weight.
_REWEIGHTINGS = 2
# A scan shows the ground if at least this share of its low cells are bare.
_BARE_SHARE = 0.4
# The ground is an area: round some of its cells, the nearest others spread this far in every direction,
# as a share of their longest spread. Round a point on a side or a rail they do not.
_ROUNDNESS = 0.5
# The number of such cells that make a ground. It is more than the roof of a bus has.
_LEAST_AREA = 40


def _cells(points: Floats, heights: Floats, side: float) -> tuple[Indices, Indices]:
    """The row of each cell's lowest point, and the cell of each point."""
    grid = np.floor((points - points[:1]) / side)
    keys, cell = np.unique(grid[:, 0] * 2.0**26 + grid[:, 1], return_inverse=True)
    lowest, rows = (
        np.empty(len(keys), np.intp),
        np.flatnonzero(heights == limits(heights, cell, len(keys))[0][cell]),
    )
    lowest[cell[rows]] = rows
    return lowest, cell


def _nearest(places: Floats, queries: Floats) -> tuple[Floats, Indices]:
    count = min(_NEIGHBOURS, len(places))
    distances, near = KDTree(places, balanced_tree=False).query(queries, count)
    return distances.reshape(-1, count), near.reshape(-1, count)


def _planes(offsets: Floats, heights: Floats) -> Floats:
    """The level and the two slopes ``(C, 3)`` of a robust fit to each cell's neighbours ``(C, K, 2)``."""
    design = np.concatenate((np.ones_like(offsets[..., :1]), offsets), -1)
    # Across a single ring of returns the slope is unknown, and is taken to be level.
    ridge = np.diag([0, 1, 1]) * (_KERB / _STEEPEST) ** 2
    weights = np.ones_like(heights)
    for _ in range(_REWEIGHTINGS + 1):
        weighted = (design * weights[..., None]).transpose(0, 2, 1)
        planes = np.linalg.solve(weighted @ design + ridge, weighted @ heights[..., None])
        weights = 1 / (1 + np.square((heights - (design @ planes)[..., 0]) / _KERB))
    return planes[..., 0]


def _is_area(offsets: Floats) -> Flags:
    centred = offsets - offsets.mean(1, keepdims=True)
    (xx, xy), (_, yy) = (centred.transpose(0, 2, 1) @ centred).transpose(1, 2, 0)
    middle, half = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    return middle - half > _ROUNDNESS**2 * (middle + half)


def ground_below(points: Floats, heights: Floats) -> Floats | None:
    """The height of the ground at each point ``(M, 2)``, or ``None`` if the scan does not show it."""
    lowest, cell = _cells(points, heights, _CELL)
    places, levels = points[lowest], heights[lowest]
    rise = heights - levels[cell]
    standing = (rise > GROUND_CLEARANCE + _STEEPEST * _CELL / 2) & (rise < _HEADROOM)
    bare = np.bincount(cell[standing], minlength=len(lowest)) == 0
    if bare.sum() < _LEAST_AREA:
        return None
    distances, near = _nearest(places, places)
    low = (levels[near] < levels[:, None] - _KERB - _STEEPEST * distances).sum(1) <= _REFLECTIONS
    seeds = np.flatnonzero(bare & low)
    if len(seeds) < max(_BARE_SHARE * low.sum(), _LEAST_AREA):
        return None
    near = seeds[_nearest(places[seeds], places)[1]]
    offsets = places[near] - places[:, None]
    if _is_area(offsets[seeds]).sum() < _LEAST_AREA:
        return None
    planes = _planes(offsets, levels[near])[cell]
    return planes[:, 0] + np.einsum("pi,pi->p", planes[:, 1:], points - places[cell])


def floor_below(points: Floats, heights: Floats) -> Floats:
    """About the height of the ground at each point of a scan without it, from the lowest points nearby."""
    lowest, cell = _cells(points, heights, _COARSE_CELL)
    distances, near = _nearest(points[lowest], points[lowest])
    return (heights[lowest][near] + _USUAL_SLOPE * distances).min(1)[cell] - GROUND_CLEARANCE


def overhangs(points: Floats, heights: Floats) -> Flags:
    """Which points have nothing below them but headroom, given their heights above the ground."""
    lowest, column = _cells(points, heights, _COLUMN)
    return heights[lowest][column] > _HEADROOM
