"""The scene model of a street: the ground, structures, and things that stand."""

import numpy as np
import torch
from scipy.special import logit

from ...linalg.host_autograd import host_array
from ..filter.model import Model
from ..filter.scans import Scan
from ..filter.state import State, replaced
from ..scene import clustering
from ..scene.clustering import Boxes, Cells, Clusters, Flags, Floats, Indices
from ..scene.open_scene import OpenScene
from ..scene.records import Assignment, Cloud, Grouping, Sweep
from . import classes, driving, ground, standing

# In seconds, the usual time between scans.
_INTERVAL = 0.1
# In metres, the gap between objects.
_GAP = 0.5
# In metres, the length and the width of the largest cluster that is one vehicle.
_LONGEST = 27.0
_WIDEST = 3.2
# In metres, the least height of a road user's points.
_FLATTEST = 0.3
# In metres above the ground, where branches and awnings begin. A lorry is tracked on what lies below.
_CEILING = 2.75
# In m/s, how much the range rates of neighbouring points of one road user differ.
_RATE_SPREAD = 1.5
# A road user is tracked on at most this many of its points.
_MOST_POINTS = 96
# A vehicle gets a new shape if the sensor sees through more than this share of its box.
_SEEN_THROUGH = 0.3
# In m/s, the speed below which a track moves too little between the kept scans to be tested.
_CREEPING = 0.3
# In m/s, how well matching a track's points in two scans tells its velocity.
_MATCHED_SPEED = 3.0
# The odds of sliding from which the filter is told that a track stands.
_CLEAR_ODDS = 20.0
# In m/s. A new track that seems faster than this is confirmed only once the scans bear that out.
_WALKING = 1.5
# The odds of sliding below which they do.
_LIKELY_MOVING = 0.5
# In m/s, a difference of velocity that two tracks on one vehicle do not have.
_PASSING = 3.0
# The probability above which a track may be standing.
_MAY_STAND = 0.01
# The probability from which a standing track is left out as a wall or a rail.
_STRUCTURE = 0.9


def _is_slice(points: Floats, heights: Floats, sensor: Floats | None, is_radar: bool) -> bool:
    """Whether the points lie in one plane, which may be tilted, and that plane is not a bare ground."""
    middle, level = points.mean(0), heights.mean()
    offsets, rises = points - middle, heights - level
    slope = np.linalg.lstsq(offsets.T @ offsets, offsets.T @ rises, rcond=None)[0]
    if np.ptp(rises - offsets @ slope) > _FLATTEST:
        return False
    is_below = (
        sensor is not None
        and len(sensor) == 3
        and sensor[2] - level - (sensor[:2] - middle) @ slope > _FLATTEST
    )
    return is_radar or not is_below or ground.ground_below(points, heights) is None


def _thinned(owner: Indices, cells: Cells, heights: Floats | None) -> Indices:
    """Each track's lowest point in each cell, or in some if there are many; and its highest point."""
    order = np.argsort(owner, kind="stable")
    order = order[owner[order] >= 0]
    tracks, counts = owner[order], np.bincount(owner[order])
    place = np.arange(len(order)) - (counts.cumsum() - counts)[tracks]
    share = _MOST_POINTS / counts[tracks]
    kept = cells.lowest[order[np.floor(place * share) > np.floor((place - 1) * share)]]
    if heights is None:
        return kept
    tops = cells.highest[order]
    return np.union1d(kept, tops[clustering.cheapest(tracks, -heights[tops])])


class Street(OpenScene):
    """Road users on a ground that may slope, among walls and trees. Points are clustered from above."""

    has_flat_sides = True
    # The class gives a road user its shape, however few its points.
    resolved = 0.0
    least_radius = 1.0

    def dim(self, model: Model) -> int:
        return 2

    def interval(self, model: Model) -> float:
        return _INTERVAL

    def cloud(self, scan: Scan) -> tuple[Scan, Cloud]:
        points = host_array(scan.points[0])
        heights = (
            points[:, 2]
            if points.shape[1] == 3
            else None
            if scan.heights is None
            else host_array(scan.heights[0])
        )
        points, rows = points[:, :2], np.arange(len(points))
        if heights is None or not len(rows):
            return scan, Cloud(rows, points)
        sensor = None if scan.viewpoint is None else host_array(scan.viewpoint[0, 0])
        if _is_slice(points, heights, sensor, scan.doppler is not None):
            return scan, Cloud(rows, points)
        if (level := ground.ground_below(points, heights)) is None:
            above = heights - ground.floor_below(points, heights)
            kept = above < _CEILING
        else:
            scan, heights = scan._replace(ground=scan.points.new_tensor(level[None])), heights - level
            above, kept = heights, (heights > classes.GROUND_CLEARANCE) & (heights < _CEILING)
        kept[kept] = ~ground.overhangs(points[kept], above[kept])
        return scan, Cloud(rows[kept], points[kept], heights[kept])

    def gap(self, cloud: Cloud, grouping: Grouping) -> float:
        return _GAP

    def rate_spread(self, model: Model, gap: float) -> float:
        return _RATE_SPREAD

    def single(self, groups: Clusters) -> Flags:
        return (groups.spans[:, 0] < _LONGEST) & (groups.spans[:, 1] < _WIDEST)

    def solid(self, cloud: Cloud, scan: Scan, cluster: Indices, count: int) -> Flags | bool:
        # Radar and a scanner with one layer do not show how tall a thing is.
        if cloud.heights is None or scan.doppler is not None:
            return True
        return np.ptp(clustering.limits(cloud.heights, cluster, count), axis=0) > _FLATTEST

    def doubted(self, model: Model, state: State, boxes: Boxes) -> Flags:
        # What is long and may stand is as likely a piece of a wall, or a row of parked cars.
        odds = host_array(driving.standing(model, state)[:, 0] + state.sliding[:, 0])
        return (2 * boxes.halves[:, 0] > classes.SHORTEST_WALL) & (odds > _MAY_STAND)

    def used(self, owner: Indices, cells: Cells, cloud: Cloud) -> Indices:
        return _thinned(owner, cells, cloud.heights)

    def refuted(self, state: State, empty: Floats, scan: Scan) -> State:
        # Radar is too sparse to show empty space.
        wrong = (empty > _SEEN_THROUGH) & (scan.doppler is None)
        return classes.without_size_evidence(state, torch.as_tensor(wrong, device=state.mean.device))

    def compared(
        self,
        model: Model,
        prior: State,
        state: State,
        scan: Scan,
        assignment: Assignment,
        identity: Indices,
        now: Sweep,
        recent: tuple[Sweep, ...],
    ) -> State:
        odds, least = host_array(state.sliding).T.copy()
        odds[len(odds) - assignment.born :] = least[len(odds) - assignment.born :] = standing.FIRST_ODDS
        level = slice(model.pose, model.pose + 2)
        filtered, predicted = (host_array(each.mean[:, level]) for each in (state, prior))
        seen, velocity, ratio = assignment.main >= 0, filtered.copy(), np.zeros(len(odds))
        unmeasured = host_array(state.root[:, level].square().sum((1, 2))) / 2 > _MATCHED_SPEED**2
        tested = seen & ((np.linalg.norm(filtered, axis=1) > _CREEPING) | unmeasured)
        earlier = [
            each for each in recent if each.time < now.time and each.coverage.is_of_sensor(now.coverage)
        ]
        stopped = host_array(driving.standing(model, state))[:, 0]
        if scan.doppler is not None:
            # Range rates measure the motion itself, so the filter is believed.
            measured = assignment.owner[~np.isnan(host_array(scan.doppler[0])) & (assignment.owner >= 0)]
            ratio[measured] = -logit(stopped[measured].clip(max=0.5))
        elif earlier:
            spread = host_array(prior.root[:, level].square().sum((1, 2))) / 2
            velocity[tested], ratio[tested] = standing.likeliest_motion(
                identity[tested],
                filtered[tested],
                predicted[tested],
                spread[tested],
                unmeasured[tested],
                now,
                earlier,
            )
        odds = np.where(seen, standing.updated_odds(odds, stopped * ~tested, ratio), odds)
        overruled = torch.as_tensor((velocity != filtered).any(1, keepdims=True), device=state.mean.device)
        state = state._replace(
            mean=state.mean.slice_scatter(state.mean.new_tensor(velocity), 1, level.start, level.stop),
            agility=prior.agility.where(overruled, state.agility),
            corrections=state.corrections * ~overruled,
            sliding=state.sliding.new_tensor(np.c_[odds, np.minimum(least, odds + stopped)]),
        )
        # Without these two, the gate of a track whose ends are hidden would grow until it took a neighbour.
        stands = seen & (odds > _CLEAR_ODDS)
        matched = tested & unmeasured & np.isin(identity, earlier[-1].labels if earlier else [])
        if not (stands | matched).any():
            return state
        rows = torch.as_tensor(np.flatnonzero(stands | matched), device=state.mean.device)
        deviation = np.where(stands, _CREEPING, _MATCHED_SPEED)[:, None]
        error, noise = (
            state.mean.new_tensor(each)[rows] for each in (-velocity * stands[:, None], deviation**2)
        )
        return replaced(state, rows, state.of(rows).conditioned(model.identity[level], error, noise)[0])

    def decided(self, model: Model, state: State) -> Flags:
        speed = np.linalg.norm(host_array(state.mean[:, model.velocity]), axis=1)
        return (speed < _WALKING) | (host_array(state.sliding[:, 0]) < _LIKELY_MOVING)

    def remembered(self, recent: tuple[Sweep, ...], now: Sweep) -> tuple[Sweep, ...]:
        # A sensor's scans grow old only by its own later ones, so a slow sensor keeps its last.
        def is_kept(sweep: Sweep) -> bool:
            if sweep.coverage.is_of_sensor(now.coverage):
                return 0 < now.time - sweep.time < standing.RECALL_TIME
            return now.time - sweep.time < standing.LONGEST_RECALL

        return (*filter(is_kept, recent), now)

    def are_two(self, state: State, boxes: Boxes, lower: Indices, higher: Indices) -> Flags:
        moves = host_array(state.sliding[:, 0]) < _LIKELY_MOVING
        passing = np.linalg.norm(boxes.velocity[lower] - boxes.velocity[higher], axis=1) > _PASSING
        return passing | (moves[lower] & ~moves[higher])

    def possible(self, boxes: Boxes) -> Flags:
        length, width = 2 * boxes.halves.T
        return (length < _LONGEST + _GAP) & (width < _WIDEST + _GAP)

    def reported(self, state: State) -> Flags:
        return host_array(classes.probabilities(state)[:, -1]) < _STRUCTURE
