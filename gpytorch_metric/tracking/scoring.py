"""How well the tracks of a recording match its labelled objects."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..linalg.host_autograd import host_array
from .estimate import Estimate
from .filter.numbers import as_number

if TYPE_CHECKING:
    import pandas as pd

_BOX = ["length", "width", "heading"]
_VELOCITY = ["vx", "vy"]
# The number of points on an outline from which its overlap with a box is computed.
_OUTLINE_POINTS = 360


class Scores(NamedTuple):
    """The result of ``score``. A figure is NaN if the truth lacks its columns, or nothing was matched."""

    #: The root mean square over the scans of GOSPA, with order 2 and alpha 2, in the unit of length.
    gospa: float
    #: The share of the true objects, over all scans, that have a track.
    recall: float
    #: The mean number of tracks in a scan that match no object.
    false_tracks: float
    #: How often an object's track has another identity than its last.
    switches: int
    #: The mean intersection over union of outline and box, from above.
    iou: float
    #: The root mean square error of the velocity in the plane.
    velocity_rmse: float


def _area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def _iou(estimate: Estimate, centre: np.ndarray, length: float, width: float, heading: float) -> float:
    from scipy.spatial import ConvexHull

    outline = host_array(estimate.outline(_OUTLINE_POINTS))
    if outline.shape[1] == 3:
        corners = outline[ConvexHull(outline[:, :2]).vertices, :2]
        shares = np.linspace(0, 1, _OUTLINE_POINTS // 10, endpoint=False)[:, None]
        outline = (corners[:, None] + shares * (np.roll(corners, -1, 0) - corners)[:, None]).reshape(-1, 2)
    cosine, sine, halves = math.cos(heading), math.sin(heading), np.array([length, width]) / 2
    outline = (outline - centre) @ np.array([[cosine, -sine], [sine, cosine]])
    # What lies outside the box falls on to its edges, and so encloses nothing.
    shared = _area(outline.clip(-halves, halves))
    return shared / (_area(outline) + length * width - shared)


def _table(truth: Any, scans: int) -> pd.DataFrame:
    import pandas as pd

    table = pd.DataFrame(truth)
    groups = [group for group in (_BOX, _VELOCITY) if set(group) & set(table)]
    if missing := [
        name for group in (["frame", "id", "x", "y"], *groups) for name in group if name not in table
    ]:
        raise ValueError(f"The truth lacks the column {missing[0]}. It has {list(table.columns)}.")
    if (wrong := ~table["frame"].isin(range(scans))).any():
        raise ValueError(
            f"The truth has frame {table['frame'][wrong].iloc[0]}, but there are {scans} scans. Number "
            "them from 0."
        )
    if not np.isfinite(table[["x", "y"]].to_numpy(float)).all():
        raise ValueError("A position in the truth is not finite. Drop that row.")
    if (twice := table.duplicated(["frame", "id"])).any():
        raise ValueError(f"The truth has object {table['id'][twice].iloc[0]} twice in a frame. Keep one row.")
    return table.reindex(columns=["frame", "id", "x", "y", *_BOX, *_VELOCITY])


def _mean(values: Sequence[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan


def score(
    tracks: Sequence[Mapping[int, Estimate]], truth: pd.DataFrame | Mapping[str, Any], cutoff: float = 2.0
) -> Scores:
    """Match the tracks of each scan one to one with the true objects, by their centres in the plane.

    The matching is that of GOSPA, `Rahmathullah, García-Fernández and Svensson
    <https://arxiv.org/abs/1601.05585>`__: it makes the sum of the squared distances least, and a missed
    object or a false track costs ``cutoff**2 / 2``.

    >>> tracker = gm.tracking.MultiTracker(0.1**2, min_points=1)
    >>> tracks = [tracker.step([[0.5 * time, 0.0]]).tracks for time in range(10)]
    >>> truth = {"frame": range(10), "id": "boat", "x": [0.5 * time for time in range(10)], "y": 0.0}
    >>> gm.tracking.score(tracks, truth).recall
    0.8

    :param tracks: A ``MultiTracker``'s ``tracks`` after each scan, or the result of its ``smooth``.
    :param truth: A table with a row for each object in each scan, and the columns ``frame`` (the place in
        ``tracks``), ``id``, ``x`` and ``y``. It may have ``length``, ``width`` and ``heading``, and ``vx``
        and ``vy``, with NaN where they are unknown.
    :param cutoff: The distance from which a track and an object do not match.
    :return: GOSPA, recall, false tracks, identity switches, IoU and the velocity's error.
    :raises ValueError: If a column is missing, or a row has no scan or no position.
    :raises TypeError: If ``tracks`` is not a sequence of mappings.
    """
    if not all(isinstance(each, Mapping) for each in tracks):
        raise TypeError(
            "tracks must hold a dict of estimates for each scan. Keep tracker.tracks after each step."
        )
    table, cutoff = _table(truth, len(tracks)), as_number(cutoff, "cutoff")
    frames, last = dict(iter(table.groupby("frame"))), dict[Hashable, int]()
    costs, ious, squares, false, switches = [], [], [], [], 0
    for frame, estimates in enumerate(tracks):
        objects, names = frames.get(frame, table[:0]), list(estimates)
        centres, boxes, velocities = (
            objects[group].to_numpy(float) for group in (["x", "y"], _BOX, _VELOCITY)
        )
        found = np.reshape([host_array(each.centroid[:2]) for each in estimates.values()], (-1, 2))
        distances = np.square(centres[:, None] - found).sum(-1).clip(max=cutoff**2)
        pairs = [
            pair
            for pair in zip(*linear_sum_assignment(distances), strict=True)
            if distances[pair] < cutoff**2
        ]
        unmatched = len(objects) + len(names) - 2 * len(pairs)
        costs.append(sum(distances[pair] for pair in pairs) + unmatched * cutoff**2 / 2)
        false.append(len(names) - len(pairs))
        for row, column in pairs:
            label, name = objects["id"].iloc[row], names[column]
            switches, last[label] = switches + (last.get(label, name) != name), name
            squares.append(np.square(host_array(estimates[name].velocity[:2]) - velocities[row]).sum())
            if np.isfinite(boxes[row]).all():
                ious.append(_iou(estimates[name], centres[row], *boxes[row]))
    recall = len(squares) / len(table) if len(table) else math.nan
    return Scores(_mean(costs) ** 0.5, recall, _mean(false), switches, _mean(ious), _mean(squares) ** 0.5)
