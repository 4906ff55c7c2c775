"""Several sensors, absolute times and late scans, against the same scans in order."""

import pickle
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from gpytorch_metric.tracking import ContourTracker, MultiTracker, Sensor

from ..interruptions import press_ctrl_c, run_until, stops
from . import boats, roads
from .test_saving import ellipse

START = 1.7e9


def pair(k):
    """An object, and from scan 3 on a second one."""
    return np.r_[ellipse(k), ellipse(k)[: 12 * (k >= 3)] + 20]


def fed(tracker, order, scan=pair):
    for k in order:
        tracker.step(scan(k), time=START + k / 8)
    return tracker


def many(**options):
    return MultiTracker(0.05**2, gap=2, basis=12, **options)


def test_late_scans_give_the_track_of_the_ordered_ones():
    make = partial(ContourTracker, 0.05**2, basis=12, history=True)
    late, ordered = fed(make(), [1, 0, 2, 5, 6, 3, 4], ellipse), make()
    for k in range(7):
        ordered.step(ellipse(k), k and 1 / 8)
    assert late.time == late.last_seen == START + 6 / 8
    torch.testing.assert_close(late.log_likelihood, ordered.log_likelihood)
    for ours, theirs in zip(late.smooth(), ordered.smooth(), strict=True):
        torch.testing.assert_close(ours.band(), theirs.band())
        assert ours.time - START == ours.last_seen - START == theirs.time


def test_a_late_scan_changes_no_identity_even_after_saving():
    tracker = fed(many(history=True), [0, 1, 2, 4, 5, 6, 7])
    before, ordered = list(tracker.tracks), fed(many(), range(8))
    tracker = fed(pickle.loads(pickle.dumps(tracker)), [3])
    assert list(tracker.tracks) == before and len(before) == 2
    assert tracker.labels.tolist() == np.repeat(before, 12).tolist()
    assert [list(each) for each in tracker.smooth()] == [before[:1]] * 3 + [before] * 5
    for ours, theirs in zip(tracker.tracks.values(), ordered.tracks.values(), strict=True):
        torch.testing.assert_close(ours.band(), theirs.band())


def test_a_buffer_may_be_used_again():
    tracker, buffer = ContourTracker(0.05**2, basis=12), np.zeros((12, 2))
    for k in (0, 2, 3, 1):
        buffer[:] = ellipse(k)
        tracker.step(buffer, time=START + k / 8)
    assert tracker.outline().equal(fed(ContourTracker(0.05**2, basis=12), range(4), ellipse).outline())


@pytest.mark.parametrize(("lateness", "allowed", "refused"), [(None, 3, 2.5), (0.25, 11, 10.5)])
def test_a_scan_too_late_is_refused_and_changes_nothing(lateness, allowed, refused):
    tracker = fed(many(lateness=lateness), range(14))
    before = tracker.checkpoint()["checksums"]
    for options, message in (
        ({"time": START + refused / 8}, "lateness="),
        ({"time": START, "dt": 1}, "either"),
    ):
        with pytest.raises(ValueError, match=message):
            tracker.step(pair(0), **options)
    assert tracker.checkpoint()["checksums"] == before
    assert fed(tracker, [allowed]).time == START + 13 / 8 and len(tracker.checkpoint()["steps"]) <= 12


def test_dates_are_seconds_and_a_given_position_is_at_the_first():
    tracker = ContourTracker(0.05**2, position=[0, 0], velocity=[2, 0], size=1.5, basis=12)
    tracker.step([], time=pd.Timestamp("2024-01-01T01:00:00+01:00"))
    assert tracker.step([], time=np.datetime64("2024-01-01T00:00:01.500")).time == 1704067201.5
    assert tracker.position.tolist() == [3, 0] and np.isnan(tracker.last_seen)


def test_an_interrupted_step_happens_whole_or_not_at_all():
    tracker = fed(many(history=True), [0, 2])
    ends = [each.checkpoint()["checksums"] for each in (tracker, fed(tracker.__copy__(), [1]))]
    for stop in stops(lambda: fed(tracker.__copy__(), [1]), 8):
        twin = tracker.__copy__()
        with suppress(KeyboardInterrupt):
            run_until(partial(fed, twin, [1]), stop, press_ctrl_c)
        assert twin.checkpoint()["checksums"] in ends


def test_two_threads_lose_no_scan():
    tracker = ContourTracker(0.05**2, basis=12, history=True, lateness=9)
    threads = [threading.Thread(target=fed, args=(tracker, range(k, 12, 2), ellipse)) for k in (0, 1)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [each.time for each in tracker.smooth()] == [START + k / 8 for k in range(12)]


@pytest.mark.parametrize(
    ("view", "lasts"),
    [
        ({"heading": np.pi, "field_of_view": 2.0}, True),
        ({"max_range": 20.0}, True),
        ({"max_range": 90}, False),
    ],
)
def test_a_miss_counts_only_in_the_field(view, lasts):
    tracker = many()
    for _ in range(5):
        tracker.step(ellipse(0) + np.array([40, 0]), sensor=Sensor([0, 0], name="a"))
    for _ in range(4):
        tracker.step([], sensor=Sensor([0, 0], name="a", **view))
    assert [each.last_seen for each in tracker.tracks.values()] == [5] * lasts


def test_a_sensors_deviations_and_velocity_are_those_of_the_keywords():
    scan = roads.radar_scan(*roads.radar_path(2)[1], np.random.default_rng(0))
    deviations = {"range_deviation": 0.15, "bearing_deviation": np.radians(1.5), "doppler_deviation": 0.3}
    sensor = Sensor(scan["sensor"], velocity=scan["sensor_velocity"], **deviations)
    ours = ContourTracker.on_road(0.3**2).step(scan["points"], sensor=sensor, doppler=scan["doppler"])
    theirs = ContourTracker.on_road(0.3**2).step(**scan | {"doppler_noise": 0.3**2})
    torch.testing.assert_close(ours.velocity, theirs.velocity, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.covariance, theirs.covariance, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"field_of_view": 120}, {"heading": np.nan}, {"max_range": -1}, {"position": [0, np.inf]}]
)
def test_bad_sensors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Sensor(**{"position": [0, 0]} | options)


@pytest.mark.parametrize("names", [["radar"], ["radar", "lidar"]])
def test_boats_are_tracked_as_well_as_by_a_kalman_filter(names):
    scans, errors, spare = boats.scans(names, seed=5, duration=60), [], 0
    tracker = MultiTracker(boats.DEVIATION**2, min_points=1)
    for time, points, sensor, _ in scans:
        tracks = tracker.step(points, time=time, sensor=sensor).tracks.values()
        centres = np.reshape([each.position for each in tracks], (-1, 2))
        errors.append(np.linalg.norm(boats.places(time)[:, None] - centres, axis=-1).min(1, initial=99))
        spare += len(centres) - (errors[-1] < 20).sum()
    found = np.array(errors) < 20
    assert found[len(scans) // 5 :].mean() > 0.95 and spare < 0.1 * len(scans)
    assert np.mean(np.array(errors)[found] ** 2) < 1.3 * np.mean(boats.kalman_errors(scans)[found] ** 2)


def test_a_point_that_comes_closer_gets_a_shape():
    tracker = MultiTracker(0.3**2, min_points=1, gap=2, basis=12)
    for k in range(16):
        tracker.step([[k, 0]] if k < 6 else ellipse(k))
    ((identity, estimate),) = tracker.tracks.items()
    assert identity == 0
    np.testing.assert_allclose(estimate.box().size.sort().values, [2, 4], atol=0.6)
