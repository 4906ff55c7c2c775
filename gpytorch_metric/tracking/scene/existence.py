"""The probability that each track is an object: a Bernoulli filter, with a view for each sensor."""

import numpy as np

from .clustering import Flags, Floats, Indices
from .records import Assignment, Register

#: The probability that a new cluster is an object.
BIRTH = 0.2
#: The probability at which a track is first reported.
CONFIRMED = 0.9
#: The probability above which a confirmed track is reported.
REPORTED = 0.5
#: The probability at which a track ends.
ENDED = 0.05
# The probability that an object stays for one scan interval.
_SURVIVAL = 0.99
# The probability that the sensor which sees an object best has points of it in a scan, in the open.
_DETECTION = 0.9
# That probability for a point object, whose one detection drops out more often than a cluster does.
_POINT_DETECTION = 0.7
# That probability for an object behind nearer points.
_DETECTION_IF_HIDDEN = 0.15
# The least by which points on an outline raise the odds. Above that, it is their number.
_LEAST_EVIDENCE = 2.0
# The most by which one scan raises the odds.
_MOST_EVIDENCE = 20.0
# The newest scan's share in the rate at which a sensor detects a track.
_NEWEST = 0.3
# The rate of detections that is expected of a sensor which has had none of a track.
_LEAST_RATE = 0.05


def evidence(counts: Indices) -> Floats:
    """How much likelier each track's points are from an object than from clutter."""
    return counts.clip(_LEAST_EVIDENCE, _MOST_EVIDENCE).astype(float)


def point_evidence(log_density: Floats, log_clutter: Floats) -> Floats:
    """How much likelier a single detection is from its track than from clutter, with room for a miss."""
    return (
        1
        - _POINT_DETECTION
        + _POINT_DETECTION * np.exp((log_density - log_clutter).clip(max=np.log(_MOST_EVIDENCE)))
    )


def updated(
    register: Register,
    hits: Floats,
    points: Flags,
    assignment: Assignment,
    sensor: int,
    intervals: float,
    exposure: float,
) -> Register:
    """After a scan.

    :param hits: The evidence of each track's points, and zero without any.
    :param points: Which tracks are point objects.
    :param intervals: The time since the last scan, in usual intervals.
    :param exposure: The time since this sensor's last scan, likewise. Misses in quick succession are one.
    """
    prior, detected = register.existence * _SURVIVAL**intervals, register.detected.copy()
    # A lidar that has never seen a distant boat says little by missing it.
    aptness = (detected[:, sensor] + _LEAST_RATE) / (detected.max(1) + _LEAST_RATE)
    in_the_open = np.where(points, _POINT_DETECTION, _DETECTION)
    detection = in_the_open + (_DETECTION_IF_HIDDEN - in_the_open) * assignment.hidden
    detection = detection * assignment.covered * aptness
    # A second sensor sees the same bush as the first, so its outlines count only as it keeps to the track.
    ratio = np.where(hits > 0, hits ** np.where(points, 1, aptness), (1 - detection) ** min(exposure, 1))
    detected[:, sensor] += _NEWEST * ((hits > 0) - detected[:, sensor])
    return register._replace(existence=prior * ratio / (prior * ratio + 1 - prior), detected=detected)


def with_births(register: Register, identity: Indices, sensor: int) -> Register:
    """With new tracks after the old."""
    new = Register.of_new(identity, BIRTH, register.detected.shape[1])
    new.detected[:, sensor] = 1.0
    return Register._make(map(np.concatenate, zip(register, new, strict=True)))
