"""Whether a track moves, or stands while the part of it that is in view slides.

The visible part of a wall moves with the sensor, and the filter alone would follow it. So each track's points
are laid on the same sensor's earlier scans, and its earlier points on this one, once at rest and once at
the filter's velocity. A point without a counterpart is unlikely where the other scan saw empty space, and
less so where that scan's view was blocked. The ratio of the two likelihoods updates the odds of sliding.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..scene.clustering import Flags, Floats, Indices
from ..scene.records import Sweep

#: In seconds, the age of the oldest scan that one is compared with.
RECALL_TIME = 0.45
#: In seconds, that age for a creeping track.
CREEPING_TIME = 2.2
#: In seconds, that age for the last scan of a slow sensor.
LONGEST_RECALL = 2.5
#: The odds that a new track only slides, if the filter gives it a velocity: most things on a street stand.
FIRST_ODDS = 2.0
# The bounds on those odds, so that a few scans can overturn them.
_LEAST_ODDS = 1e-3
_MOST_ODDS = 100.0
# How far apart two scans' returns from one place may lie, in gaps between objects.
_MATCH = 0.6
# What a point without a counterpart counts just behind a return, which may be of the body itself.
# In empty space it counts as one.
_IF_BLOCKED = 0.3
# What it counts behind something that is farther off than the body has moved.
_IF_HIDDEN = 0.02
# How far a motion must carry the body to show for certain, in those gaps.
_SHOWING = 1.8
# What it counts where the ray had no return at all, which dark paint or the end of the field may cause too.
_IF_SILENT = 0.5
# A body that moves both arrives somewhere and leaves somewhere, and a change of view does one of the two.
# So the weaker of the two signs of motion has this share in the evidence.
_WEAKER_SHARE = 0.85
# Under the right motion, about this share of the points have no counterpart, as leaves and rays shift.
_STRAY_SHARE = 0.02
# The number of such points that even the smallest object has.
_STRAY_POINTS = 0.5
# The density of the number of such points falls with this power.
_TAIL = 2.0
# In m/s, the change of velocity that full braking makes from one scan to the next.
_SUDDEN_CHANGE = 1.0
# The log-odds against a motion that is large enough to show, for each scan in which it does not.
_UNSHOWN = 0.5
# The log-odds for the preferred velocity against any other.
_PREFERENCE = 2.0


def _unmatched(sweep: Sweep, points: Floats, tracks: Indices, distances: Floats) -> Floats:
    """For each track, the weighted number of its points that a scan has no return for.

    :param distances: How far each track may have moved between the two scans.
    """
    missing = np.isinf(sweep.cells.query(points, distance_upper_bound=_MATCH * sweep.gap)[0])
    points, tracks, weights = points[missing], tracks[missing], np.full(missing.sum(), _IF_BLOCKED)
    if sweep.horizon is not None:
        clearance = sweep.horizon.clearance(points)
        weights[clearance < -distances[tracks] - _SHOWING * sweep.gap] = _IF_HIDDEN
        weights[clearance > _MATCH * sweep.gap] = 1.0
        weights[np.isinf(clearance)] = _IF_SILENT
        weights *= sweep.horizon.covers(points, sweep.coverage)
    return np.bincount(tracks, weights, len(distances)).astype(float)


def _cells_of(sweep: Sweep, identity: Indices) -> tuple[Floats, Indices]:
    """The cells that these tracks had in a scan, and the place of the track of each."""
    rows, order = np.flatnonzero(np.isin(sweep.labels, identity)), identity.argsort()
    return sweep.cells.data[rows], order[np.searchsorted(identity, sweep.labels[rows], sorter=order)]


def _log_ratios(identity: Indices, velocities: Floats, now: Sweep, earlier: Sequence[Sweep]) -> Floats:
    """The log-likelihood ``(V, B)`` of each of a track's velocities, less that of standing."""
    count, ratios, present = len(identity), np.zeros(velocities.shape[:2]), _cells_of(now, identity)
    for then in (*earlier[:1], *earlier[1:][-1:]):
        signs, distances = [], np.linalg.norm(velocities, axis=-1).max(0) * (now.time - then.time)
        for (points, tracks), other, way in ((present, then, -1), (_cells_of(then, identity), now, 1)):
            usual = _STRAY_POINTS + _STRAY_SHARE * np.bincount(tracks, minlength=count)
            moved = points + way * (now.time - then.time) * velocities[:, tracks]
            at_rest, *in_motion = (
                usual + _unmatched(other, each, tracks, distances) for each in (points, *moved)
            )
            signs.append(_TAIL * np.log(at_rest / np.array(in_motion)))
        weaker, stronger = np.sort(signs, axis=0)
        ratios += stronger + _WEAKER_SHARE * (weaker - stronger)
    return ratios


def _displacements(identity: Indices, default: Floats, now: Sweep, then: Sweep) -> Floats:
    """The velocity of the mean of each track's cells between two scans, if it is in both."""
    means = []
    for points, tracks in (_cells_of(now, identity), _cells_of(then, identity)):
        counts, *sums = (np.bincount(tracks, each, len(identity)) for each in (None, *points.T))
        means.append(np.transpose(sums) / np.where(counts > 0, counts, np.nan)[:, None])
    velocity = (means[0] - means[1]) / (now.time - then.time)
    return np.where(np.isnan(velocity), default, velocity)


def likeliest_motion(
    identity: Indices,
    filtered: Floats,
    predicted: Floats,
    variance: Floats,
    unmeasured: Flags,
    now: Sweep,
    earlier: Sequence[Sweep],
) -> tuple[Floats, Floats]:
    """Each track's velocity if it moves, and the log-likelihood of that less that of standing.

    The filter takes a part that comes into view for a leap, and learns nothing of the velocity while it
    changes the class. So its velocity competes with the ``predicted`` one, and with that of the points' mean.

    :param variance: Of the prediction.
    :param unmeasured: The tracks whose velocity the filter does not know yet, and their mean tells better.
    """
    older = [each for each in earlier if earlier[-1].time - each.time >= RECALL_TIME]
    earlier = earlier[len(older) :]
    velocities = np.stack((filtered, predicted, _displacements(identity, filtered, now, earlier[-1])))
    ratios = _log_ratios(identity, velocities, now, earlier)
    surprise = np.square(velocities - predicted).sum(-1) / (variance + _SUDDEN_CHANGE**2)
    scores = ratios - _TAIL * np.log1p(surprise / (2 * _TAIL))
    scores[np.where(unmeasured, 2, 0), np.arange(len(identity))] += _PREFERENCE
    best = scores.argmax(0), np.arange(len(identity))
    velocity, ratio = velocities[best], ratios[best]
    shows = np.linalg.norm(velocity, axis=1) * (now.time - earlier[0].time) > _SHOWING * now.gap
    if older and (slow := ~shows & ~unmeasured).any():
        # An older scan can show creeping but not refute it, since the body may have set off or turned since.
        ratio[slow] += _log_ratios(identity[slow], velocity[None, slow], now, older[:1])[0].clip(min=0)
    return velocity, ratio - _UNSHOWN * shows


def updated_odds(odds: Floats, stopped: Floats, ratio: Floats) -> Floats:
    """The odds of sliding after a scan, whose log-likelihood ``ratio`` is in favour of motion.

    :param stopped: The probability that a track has come to rest since the last one, and so is as a new one.
    """
    sliding = odds / (1 + odds)
    sliding += stopped * (FIRST_ODDS / (1 + FIRST_ODDS) - sliding)
    return (sliding / (1 - sliding) * np.exp(-ratio)).clip(_LEAST_ODDS, _MOST_ODDS)
