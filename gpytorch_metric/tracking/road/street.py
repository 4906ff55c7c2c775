"""The scene model of a street: the ground, structures, and things that stand."""

import numpy as np
import torch
from scipy.spatial import KDTree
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
_LONGEST = 60.0
_WIDEST = 3.2
# In metres. A longer cluster is one vehicle only if it shows an end, or a long vehicle is expected there.
_LONGEST_FLAT = 27.0
# In metres, the width of the narrowest such end.
_NARROWEST_END = 2.0
# In metres, the least height of a road user's points.
_FLATTEST = 0.3
# In metres, the most that a person's points extend on the ground, and the least in any direction.
_STRIDE = 1.0
_TRUNK = 0.1
# In metres, the least that they extend upwards.
_UPRIGHT = 1.0
# The number of points on a person from which the rays are close enough to show half a gap.
_DENSE_PERSON = 30
# In metres above the ground, where branches and awnings begin. A lorry is tracked on what lies below.
_CEILING = 2.75
# In m/s, how much the range rates of neighbouring points of one road user differ.
_RATE_SPREAD = 1.5
# A road user is tracked on at most this many of its points.
_MOST_POINTS = 96
# A vehicle gets a new shape if the sensor sees through more than this share of its box.
_SEEN_THROUGH = 0.3
# In m/s, the speed below which a track moves too little between the kept scans to be tested.
_CREEPING = 0.15
# In m/s, how well the scans tell the velocity of a track that stands.
_STANDING_SPEED = 0.3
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
_STRUCTURE = 0.5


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


def _earlier(recent: tuple[Sweep, ...], now: Sweep) -> list[Sweep]:
    return [each for each in recent if each.time < now.time and each.coverage.is_of_sensor(now.coverage)]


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

    def single(self, groups: Clusters, state: State | None, boxes: Boxes | None) -> Flags:
        length, width = groups.spans.T
        fits = (length < _LONGEST) & (width < _WIDEST)
        # The part of a wall that is in view keeps pace with the sensor, just as a road train beside it does.
        flat = np.flatnonzero(fits & (length > _LONGEST_FLAT) & (width < _NARROWEST_END))
        fits[flat] = False
        if len(flat) and state is not None and boxes is not None:
            long = np.flatnonzero(self.reported(state) & (2 * boxes.halves[:, 0] > _LONGEST_FLAT / 2))
            tracks, rows = np.repeat(long, len(flat)), np.tile(flat, len(long))
            fits[rows[boxes.outside(tracks, groups.centre[rows]) < boxes.margin[tracks]]] = True
        return fits

    def split(self, groups: Clusters, tree: KDTree, cells: Cells, cloud: Cloud, gap: float) -> Clusters:
        # People keep less distance than vehicles. One who stands free by half the gap is set apart, and so is
        # one who stands out that far from a wall.
        if cloud.heights is None:
            return groups
        in_wall = (groups.spans[groups.of_cell, 0] > classes.SHORTEST_WALL) & (abs(groups.aside) < gap / 2)
        pieces = clustering.described(tree.data, clustering.pieces(tree, gap / 2, in_wall))
        count, (length, width) = len(pieces.sizes), pieces.spans.T
        tops = clustering.limits(cloud.heights[cells.highest], pieces.of_cell, count)[1]
        bottoms = clustering.limits(cloud.heights[cells.lowest], pieces.of_cell, count)[0]
        people = (length > gap / 2) & (length < _STRIDE) & (width > _TRUNK) & (tops - bottoms > _UPRIGHT)
        people &= np.bincount(pieces.of_cell[cells.of_point]) >= _DENSE_PERSON
        labels = np.where(
            people[pieces.of_cell] & ~in_wall, len(groups.sizes) + pieces.of_cell, groups.of_cell
        )
        return clustering.described(tree.data, np.unique(labels, return_inverse=True)[1])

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
        stopped = host_array(driving.standing(model, state))[:, 0]
        tested = seen & ((np.linalg.norm(filtered, axis=1) > _CREEPING) | unmeasured)
        earlier = _earlier(recent, now)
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
        deviation = np.where(stands, _STANDING_SPEED, _MATCHED_SPEED)[:, None]
        error, noise = (
            state.mean.new_tensor(each)[rows] for each in (-velocity * stands[:, None], deviation**2)
        )
        return replaced(state, rows, state.of(rows).conditioned(model.identity[level], error, noise)[0])

    def decided(
        self, model: Model, state: State, identity: Indices, now: Sweep, recent: tuple[Sweep, ...]
    ) -> Flags:
        speed = np.linalg.norm(host_array(state.mean[:, model.velocity]), axis=1)
        borne_out = (speed < _WALKING) | (host_array(state.sliding[:, 0]) < _LIKELY_MOVING)
        # Motion shows only between one sensor's scans. It takes two earlier ones, or one of a slow sensor.
        shown = sum(
            np.isin(identity, each.labels) * (1 + (now.time - each.time > standing.RECALL_TIME))
            for each in _earlier(recent, now)
        )
        return borne_out & (shown >= 2)

    def remembered(self, recent: tuple[Sweep, ...], now: Sweep) -> tuple[Sweep, ...]:
        # A sensor's scans grow old only by its own later ones, so a slow sensor keeps its last.
        kept, last = [], -np.inf
        for sweep in recent:
            age = now.time - sweep.time
            # Of the older scans, which show creeping, a few are enough.
            recall = (
                standing.CREEPING_TIME if sweep.time - last > standing.RECALL_TIME else standing.RECALL_TIME
            )
            if not sweep.coverage.is_of_sensor(now.coverage):
                kept += [sweep] * (age < standing.LONGEST_RECALL)
            elif 0 < age < recall:
                kept.append(sweep)
                last = sweep.time
        return (*kept, now)

    def are_two(self, state: State, boxes: Boxes, lower: Indices, higher: Indices) -> Flags:
        moves = host_array(state.sliding[:, 0]) < _LIKELY_MOVING
        passing = np.linalg.norm(boxes.velocity[lower] - boxes.velocity[higher], axis=1) > _PASSING
        return passing | (moves[lower] & ~moves[higher])

    def possible(self, boxes: Boxes) -> Flags:
        length, width = 2 * boxes.halves.T
        return (length < _LONGEST + _GAP) & (width < _WIDEST + _GAP)

    def reported(self, state: State) -> Flags:
        return host_array(classes.probabilities(state)[:, -1]) < _STRUCTURE
